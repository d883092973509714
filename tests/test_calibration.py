"""Tests of batch calibration: the objective, sampling, and the resulting probabilities."""

import math
import random

import pytest

import naive_bayes
from tests.helpers import (
    fit_model,
    generate_documents,
    generate_unknown_words,
    read_model_header,
    save_to_bytes,
    shuffle_documents,
    train_incrementally,
)
from tests.strategies import (
    classify_documents,
    compute_log_loss,
    count_confident_spam,
    select_documents,
    unzip_documents,
)


def record_calls(monkeypatch, target_class, method_name):
    """Wrap a method of target_class, and return a list that receives the arguments of each call."""
    calls = []
    original_method = getattr(target_class, method_name)

    def record_call(*args):
        calls.append(args)
        return original_method(*args)

    monkeypatch.setattr(target_class, method_name, record_call)
    return calls


def test_loss_gradient_matches_finite_differences(monkeypatch):
    compute_loss = naive_bayes._CalibrationObjective.compute_loss
    loss_calls = record_calls(monkeypatch, naive_bayes._CalibrationObjective, "compute_loss")
    source_documents = generate_documents({"p": 20, "q": 9, "r": 6, "s": 4, "t": 3}, length=9)
    documents = []
    for index, (text, label) in enumerate(source_documents):
        header = text[: index % 7]
        body = text[index % 11 :]
        documents.append((f"to: {header}\n{body}", label))
    fit_model(documents)

    regression, initial_parameters = loss_calls[0]
    rng = random.Random(0)
    parameters = [rng.uniform(-1, 1) for _ in initial_parameters]

    def compute_perturbed_loss(parameter_index, delta):
        perturbed_parameters = list(parameters)
        perturbed_parameters[parameter_index] += delta
        return compute_loss(regression, perturbed_parameters)[0]

    step_size = 1e-5
    gradient = compute_loss(regression, parameters)[1]
    for index, derivative in enumerate(gradient):
        loss_difference = compute_perturbed_loss(index, step_size) - compute_perturbed_loss(index, -step_size)
        assert derivative == pytest.approx(loss_difference / (2 * step_size), abs=1e-5)


def test_fit_is_independent_of_order_when_corpus_exceeds_sample_size():
    documents = generate_documents({"p": 4000, "q": 900}, length=4) * 2
    shuffled_documents = shuffle_documents(documents)
    assert save_to_bytes(fit_model(documents)) == save_to_bytes(fit_model(shuffled_documents))


def test_reusing_easy_examples_reduces_scoring_calls_and_preserves_log_loss(monkeypatch):
    label_sizes = {"p": 1500, "q": 600}
    documents = generate_documents(label_sizes)
    test_documents = generate_documents(label_sizes, seed=1)
    scoring_calls = record_calls(monkeypatch, naive_bayes, "_build_held_out_example")
    model = fit_model(documents)
    assert len(scoring_calls) < 0.8 * read_model_header(model)["fitted_on"]

    monkeypatch.setattr(naive_bayes, "_HIGH_MARGIN_LOG_ODDS", math.inf)
    baseline_model = fit_model(documents)
    assert compute_log_loss(model, test_documents) < 1.05 * compute_log_loss(baseline_model, test_documents)


def test_fit_accepts_large_single_label_corpus():
    model = fit_model(generate_documents({"p": 600}))
    assert model.classify("pab") == ("p", 1.0, True)


def test_mean_probability_matches_accuracy_with_many_labels():
    label_sizes = {prefix + suffix: 15 for prefix in "ghijklmn" for suffix in "ghijklmn"}

    def generate_ambiguous_documents(seed):
        """Return documents with two words from their label and two from a random label."""
        signal_documents = generate_documents(label_sizes, 1, seed, length=2)
        noise_documents = shuffle_documents(generate_documents(label_sizes, 1, seed + 9, length=2), seed)
        return [
            (f"{text} {noise}", label) for (text, label), (noise, _) in zip(signal_documents, noise_documents)
        ]

    model = fit_model(generate_ambiguous_documents(seed=0))
    predictions = classify_documents(model, generate_ambiguous_documents(seed=1))
    probability_sum = sum(verdict.probability for verdict, _ in predictions)
    correct_count = sum(verdict.label == label for verdict, label in predictions)
    assert probability_sum == pytest.approx(correct_count, rel=0.3)


def test_out_of_vocabulary_text_gets_label_with_most_out_of_vocabulary_examples():
    unique_word_documents = [(generate_unknown_words(1, seed), "p") for seed in range(40)]
    model = fit_model(unique_word_documents + generate_documents({"p": 10, "q": 50}))
    p_probability, _ = model.predict_proba(["zorp"])[0]
    assert p_probability > 0.8


def test_two_document_model_predicts_moderate_probabilities(tiny_model):
    assert 0.6 < tiny_model.classify("cash").probability < 0.9
    assert tiny_model.classify("cash lunch").probability < 0.7
    assert tiny_model.classify("win cash " * 50_000).label == "spam"
    assert tiny_model.predict_proba(["zorp blick", ""]) == [[0.5, 0.5]] * 2


@pytest.mark.parametrize(
    "label_sizes, signal_fraction, copy_count",
    [
        ({"p": 10, "q": 10}, 0.2, 1),
        ({"p": 990, "q": 10}, 0.2, 1),
        ({"p": 30, "q": 30}, 0.1, 40),
        ({"p": 200, "q": 200}, 0, 5),
        (dict.fromkeys("abcdefghijklmnopqrst", 30), 0.2, 1),
    ],
    ids=["twenty documents", "99:1", "duplicates", "noise", "twenty labels"],
)
def test_probabilities_are_not_overconfident(label_sizes, signal_fraction, copy_count):
    model = fit_model(generate_documents(label_sizes, signal_fraction) * copy_count)
    document_count = sum(label_sizes.values())
    test_sizes = {label: size * 1000 // document_count for label, size in label_sizes.items()}
    predictions = classify_documents(model, generate_documents(test_sizes, signal_fraction, seed=1))
    probability_sum = sum(verdict.probability for verdict, _ in predictions)
    correct_count = sum(verdict.label == label for verdict, label in predictions)
    assert probability_sum <= correct_count + 72
    misclassified_verdicts = [verdict for verdict, label in predictions if verdict.label != label]
    assert sum(verdict.probability >= 0.99 for verdict in misclassified_verdicts) <= 5


@pytest.mark.parametrize("label_size", [2, 10, 300])
def test_separable_labels_yield_probability_below_one_and_correct_predictions(label_size):
    short_documents = generate_documents({"p": label_size}, 1, length=4)
    long_documents = generate_documents({"q": label_size}, 1, length=30)
    model = fit_model(short_documents + long_documents)
    p_text, _ = short_documents[0]
    q_text, _ = long_documents[-1]
    assert model.classify(p_text).probability < 1 - 0.001 / label_size**2
    two_word_texts = [p_text[:7], q_text[:7]]
    assert model.predict(two_word_texts) == ["p", "q"]


def test_texts_of_single_document_label_get_no_extreme_probability(sample_documents):
    ham_documents = select_documents(sample_documents, "ham")
    spam_documents = select_documents(sample_documents, "spam")
    model = fit_model(ham_documents[::2] + spam_documents[:1], equal_priors=True)
    for text, _ in spam_documents[1:]:
        assert model.classify(text).probability < 0.99


# Without a noise term in the calibration, these cases block 96 and 47 of the 150 spam documents.
@pytest.mark.parametrize("mislabelled_count, min_blocked_count", [(4, 120), (10, 80)])
def test_spam_mislabelled_as_ham_leaves_most_spam_blocked(mislabelled_count, min_blocked_count):
    documents = generate_documents({"ham": 300, "spam": 300})
    documents += [(text, "ham") for text, _ in generate_documents({"spam": mislabelled_count}, seed=5)]
    model = fit_model(documents)
    test_documents = generate_documents({"ham": 150, "spam": 150}, seed=9)

    def count_blocked_documents(label):
        documents = select_documents(test_documents, label)
        return count_confident_spam(model.classify(text, 0.99) for text, _ in documents)

    assert count_blocked_documents("spam") >= min_blocked_count
    assert count_blocked_documents("ham") == 0


def test_label_size_penalty_stays_at_default_with_two_labels(sample_documents):
    calibration = read_model_header(fit_model(sample_documents))["fitted"]
    label_size_penalty = calibration["temperatures"][-1]
    assert label_size_penalty == pytest.approx(0.2, abs=0.002)


def test_calibrate_on_small_sample_preserves_out_of_distribution_detection_and_history():
    documents = generate_documents(dict.fromkeys("pqr", 100), 0.6)
    model = fit_model(documents).learn("paa pbb zorp", "p")
    model.calibrate(*unzip_documents(documents[::25]))
    for text, _ in documents[::10]:
        assert model.classify(f"{text[:15]} {generate_unknown_words(9)}").unsure
    assert model.summary().recent == [("p", True)]


def test_merge_uses_calibration_of_largest_model():
    small_model = fit_model(generate_documents({"p": 5, "q": 5}, seed=5))
    medium_model = fit_model(generate_documents({"p": 20, "q": 20}, seed=20))
    large_model = fit_model(generate_documents({"p": 60, "q": 60}, seed=60))
    merged_model = small_model.merge(large_model, medium_model)
    expected_calibration = read_model_header(large_model)["current"]
    assert read_model_header(merged_model)["current"] == expected_calibration
    assert read_model_header(small_model)["current"] != expected_calibration
    assert read_model_header(medium_model)["current"] != expected_calibration


def test_relabel_uses_parameters_of_largest_merged_label():
    model = fit_model(generate_documents({"ham": 100, "spam": 100, "tiny": 6}))
    label_parameters = read_model_header(model)["current"]["offsets"]
    relabeled_model = model.relabel({"tiny": "ham"})
    assert read_model_header(relabeled_model)["current"]["offsets"] == label_parameters[:2]


def test_relabel_preserves_calibration():
    model = train_incrementally(shuffle_documents(generate_documents({"p": 30, "q": 10})))
    label_mapping = {"p": 1, "q": 0}  # This mapping reverses the order of classes_.
    relabeled_model = model.relabel(label_mapping)
    for text, label in shuffle_documents(generate_documents({"p": 9, "q": 9}, seed=1)):
        expected_probabilities = model.predict_proba([text])[0]
        reversed_probabilities = relabeled_model.predict_proba([text])[0][::-1]
        assert reversed_probabilities == pytest.approx(expected_probabilities, abs=1e-3)
        model.learn(text, label)
        relabeled_model.learn(text, label_mapping[label])


def test_calibrate_rejects_swapped_labels():
    documents = generate_documents({"p": 20, "q": 20})
    model = fit_model(documents)
    expected_bytes = model.to_bytes()
    texts, labels = unzip_documents(documents)
    with pytest.raises(naive_bayes.NaiveBayesError, match="under their labels"):
        model.calibrate(texts, labels[::-1])
    assert model.to_bytes() == expected_bytes
