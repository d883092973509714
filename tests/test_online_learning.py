"""Tests of incremental training with learn(), and of online calibration."""

import json
import re

import pytest

import naive_bayes
from naive_bayes import NaiveBayes, evaluate
from tests.helpers import (
    fit_model,
    generate_documents,
    read_learning_log,
    read_model_header,
    reload_model,
    shuffle_documents,
    train_incrementally,
)
from tests.strategies import (
    compute_accuracy,
    compute_log_loss,
    count_confident_spam,
    predict_label_probability,
    select_documents,
    unzip_documents,
)


def set_correction_weights(monkeypatch, is_enabled):
    """Turn the correction weights off unless is_enabled, to test the online calibration by itself."""
    if not is_enabled:
        monkeypatch.setattr(naive_bayes, "_CORRECTION_LEARNING_RATE", 0)


def sort_hardest_first(model, documents):
    """Return documents in ascending order of the probability that model assigns to their label."""
    return sorted(documents, key=lambda document: predict_label_probability(model, *document))


def count_confident_verdicts(model, documents):
    return sum(not model.classify(text).unsure for text, _ in documents)


def test_learn_raises_coverage_quartile_of_updated_label_only(sample_documents):
    ham_documents = shuffle_documents(select_documents(sample_documents, "ham"))
    spam_documents = shuffle_documents(select_documents(sample_documents, "spam"))
    model = fit_model(ham_documents[:50] + spam_documents[:50])
    initial_ham_quartile, initial_spam_quartile = read_model_header(model)["current"]["usual"]
    train_incrementally(spam_documents[50:400], model)
    ham_quartile, spam_quartile = read_model_header(model)["current"]["usual"]
    assert ham_quartile == initial_ham_quartile
    assert spam_quartile > initial_spam_quartile + 0.05


def test_learning_only_misclassified_documents_preserves_confidence():
    label_sizes = dict.fromkeys("pqrstu", 40)
    model = fit_model(generate_documents(label_sizes, 0.25))
    test_documents = generate_documents(label_sizes, 0.25, seed=1)
    min_confident_count = 0.9 * count_confident_verdicts(model, test_documents)
    assert min_confident_count > 50

    new_documents = generate_documents(dict.fromkeys(label_sizes, 300), 0.25, seed=2)
    for text, label in shuffle_documents(new_documents):
        if model.predict([text]) != [label]:
            model.learn(text, label)
    assert count_confident_verdicts(model, test_documents) > min_confident_count


# Correction weights favour the latest documents' label, and the sample corpus has long runs of one label.
@pytest.mark.parametrize("has_correction_weights, max_log_loss", [(False, 0.45), (True, 0.75)])
def test_learn_without_fit_yields_calibrated_probabilities(
    sample_documents, monkeypatch, has_correction_weights, max_log_loss
):
    set_correction_weights(monkeypatch, has_correction_weights)
    model = train_incrementally(sample_documents[::2])
    texts, labels = unzip_documents(sample_documents[1::2])
    evaluation = evaluate(texts, labels, model)
    assert evaluation.log_loss < max_log_loss
    assert evaluation.thresholds[3]["wrong"] <= 2


@pytest.mark.parametrize(
    "label_sizes, has_correction_weights, tolerance",
    [
        ({"p": 150, "q": 150}, True, 0.06),
        (dict.fromkeys("pqrstu", 50), True, 0.06),
        ({"p": 270, "q": 30}, False, 0.06),
        # These texts share most of their words, so correction weights shift all of them to the rare label.
        ({"p": 270, "q": 30}, True, 0.23),
    ],
)
def test_online_log_loss_is_close_to_batch_log_loss(
    monkeypatch, label_sizes, has_correction_weights, tolerance
):
    set_correction_weights(monkeypatch, has_correction_weights)
    documents = shuffle_documents(generate_documents(label_sizes, 0.15))
    test_documents = generate_documents(label_sizes, 0.15, seed=1)
    online_loss = compute_log_loss(train_incrementally(documents), test_documents)
    batch_loss = compute_log_loss(fit_model(documents), test_documents)
    assert online_loss < 1.2 * batch_loss + tolerance


@pytest.mark.parametrize("is_merged", [False, True])
def test_learning_ten_hard_documents_preserves_log_loss(sample_documents, is_merged):
    training_documents = sample_documents[::2]
    if is_merged:
        model = fit_model(training_documents[::2]).merge(fit_model(training_documents[1::2]))
    else:
        model = fit_model(training_documents)
    ranked_documents = sort_hardest_first(model, sample_documents[1::2])
    test_documents = ranked_documents[10:]
    initial_loss = compute_log_loss(model, test_documents)
    train_incrementally(ranked_documents[:10], model)
    assert compute_log_loss(model, test_documents) < 1.1 * initial_loss


@pytest.mark.parametrize("has_correction_weights, max_mean_probability", [(False, 0.7), (True, 0.73)])
def test_learning_duplicates_does_not_inflate_probabilities(
    monkeypatch, has_correction_weights, max_mean_probability
):
    set_correction_weights(monkeypatch, has_correction_weights)
    label_sizes = {"p": 100, "q": 100}
    signal_fraction = 0
    documents = generate_documents(label_sizes, signal_fraction)
    model = train_incrementally(shuffle_documents(documents * 5))
    test_documents = generate_documents(label_sizes, signal_fraction, seed=1)
    probability_sum = sum(model.classify(text).probability for text, _ in test_documents)
    assert probability_sum < max_mean_probability * len(test_documents)


def test_recalibration_on_hard_documents_preserves_log_loss():
    label_sizes = {"p": 150, "q": 150}
    model = fit_model(generate_documents(label_sizes, 0.15))
    test_documents = generate_documents(label_sizes, 0.15, seed=1)
    initial_loss = compute_log_loss(model, test_documents)
    initial_calibration = read_model_header(model)["current"]
    ranked_documents = sort_hardest_first(model, generate_documents(label_sizes, 0.15, seed=2))
    train_incrementally(ranked_documents[:40], model)
    assert read_model_header(model)["current"] != initial_calibration
    assert compute_log_loss(model, test_documents) < 1.25 * initial_loss


@pytest.mark.parametrize("train_model", [fit_model, train_incrementally])
def test_long_single_label_sequence_preserves_calibration(train_model):
    label_sizes = {"ham": 100, "spam": 100}
    initial_documents = shuffle_documents(generate_documents(label_sizes, 0.2))
    spam_documents = generate_documents({"spam": 1100}, 0.2, seed=1)
    test_documents = generate_documents(label_sizes, 0.2, seed=2)
    model = train_incrementally(spam_documents, train_model(initial_documents))
    ham_verdicts = [model.classify(text, 0.99) for text, _ in select_documents(test_documents, "ham")]
    assert count_confident_spam(ham_verdicts) <= 2
    batch_loss = compute_log_loss(fit_model(initial_documents + spam_documents), test_documents)
    assert compute_log_loss(model, test_documents) < 1.5 * batch_loss + 0.05


def test_learning_many_labels_keeps_file_size_and_log_loss_bounded():
    label_sizes = {prefix + suffix: 16 for prefix in "ghijklm" for suffix in "ghijklmnopq"}
    documents = shuffle_documents(generate_documents(label_sizes, 0.4, length=6))
    test_documents = generate_documents(label_sizes, 0.4, seed=1, length=6)[::4]
    online_model = train_incrementally(documents)
    batch_model = fit_model(documents)
    assert len(online_model.to_bytes()) < len(batch_model.to_bytes()) + 350 * len(documents)  # for the log
    batch_loss = compute_log_loss(batch_model, test_documents)
    assert compute_log_loss(online_model, test_documents) < 1.2 * batch_loss


def test_learning_in_label_order_biases_no_label():
    label_sizes = dict.fromkeys("ghijklmnop", 40)
    documents = generate_documents(label_sizes, 0.3)
    test_documents = generate_documents(label_sizes, 0.3, seed=1)
    model = train_incrementally(sorted(documents, key=lambda document: document[1]))
    for intercept, slope, _ in read_model_header(model)["current"]["offsets"]:
        assert intercept == 0
        assert slope == 0
    batch_accuracy = compute_accuracy(fit_model(documents), test_documents)
    assert compute_accuracy(model, test_documents) > batch_accuracy - 0.03


def record_refit_examples(monkeypatch):
    """Return a list that receives the held-out examples of each refit of the online calibration."""
    refit_examples = []
    fit_online_calibration = naive_bayes._fit_online_calibration

    def record_examples(state, default_calibration, examples_by_label, sample_size):
        refit_examples.append([example for examples in examples_by_label.values() for example in examples])
        return fit_online_calibration(state, default_calibration, examples_by_label, sample_size)

    monkeypatch.setattr(naive_bayes, "_fit_online_calibration", record_examples)
    return refit_examples


def test_learning_in_label_order_respects_held_out_example_limit(monkeypatch):
    monkeypatch.setattr(naive_bayes, "_ONLINE_EXAMPLE_COUNT", 40)
    refit_examples = record_refit_examples(monkeypatch)
    train_incrementally(generate_documents(dict.fromkeys("pqrs", 30)))
    assert 0 < max(map(len, refit_examples)) <= 40


def test_refit_excludes_oldest_held_out_examples(monkeypatch):
    monkeypatch.setattr(naive_bayes, "_ONLINE_EXAMPLE_COUNT", 20)
    refit_examples = record_refit_examples(monkeypatch)
    documents = shuffle_documents(generate_documents({"p": 100, "q": 100}))
    model = train_incrementally(documents[:100])
    old_examples = refit_examples[-1]
    train_incrementally(documents[100:], model)
    new_examples = refit_examples[-1]
    assert 0 < len(new_examples) < 50
    assert not any(example in old_examples for example in new_examples)


def test_online_calibration_stores_no_training_text():
    model = train_incrementally(shuffle_documents(generate_documents({"p": 20, "q": 20})))
    calibration_json = json.dumps([read_model_header(model), read_learning_log(model)])
    assert not re.search(r"[pqw][a-f]{2} ", calibration_json)

    private_message = "message-id: <1@a>\nswordfish"
    model.learn(private_message, "p").forget(private_message, "p")
    assert not re.search(b"swor|fish", model.to_bytes())


def test_reloading_between_learn_calls_yields_identical_model():
    documents = shuffle_documents(generate_documents({"p": 20, "q": 15, "r": 10}))
    model = NaiveBayes()
    for text, label in documents:
        model = reload_model(model.learn(text, label))
    assert model.to_bytes() == train_incrementally(documents).to_bytes()


def test_label_added_after_fit_is_predicted_only_for_its_text(sample_documents):
    bug_report = "the kernel panics when the driver loads"
    model = fit_model(sample_documents[::2]).learn(bug_report, "bug")
    test_texts = [text for text, _ in sample_documents[1::2]]
    assert model.classify(bug_report).label == "bug"
    assert "bug" not in model.predict(test_texts)
