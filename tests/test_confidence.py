"""Tests of the confidence estimate, which determines whether a verdict is unsure."""

import math
from collections import Counter

import pytest

from tests.helpers import (
    fit_model,
    generate_documents,
    generate_unknown_words,
    read_model_header,
    reload_model,
    shuffle_documents,
    train_incrementally,
)
from tests.strategies import classify_documents, count_confident_spam, select_documents


def compute_log_odds(probability):
    return math.log(probability / (1 - probability))


def count_unsure_verdicts(model, texts):
    return sum(model.classify(text).unsure for text in texts)


@pytest.mark.parametrize(
    "label_sizes", [{"p": 100, "q": 100}, {"p": 200, "q": 12}, {"p": 9, "q": 30, "r": 20}]
)
def test_confidence_matches_documented_formula(label_sizes):
    documents = generate_documents(label_sizes, 0.4)
    model = fit_model(documents, pairs=False, tokenizer=str.split)
    coverage_quartiles = dict(zip(sorted(label_sizes), read_model_header(model)["current"]["usual"]))
    label_count = len(label_sizes)
    test_documents = generate_documents(dict.fromkeys(label_sizes, 10), 0.3, seed=1, length=6)

    for index, (text, _) in enumerate(test_documents):
        words = {*text.split(), *generate_unknown_words(index % 5).split()}
        label, probabilities, confidence = model.assess(" ".join(words))
        log_odds = compute_log_odds(probabilities[label])
        word_counts = Counter()
        for training_text, _ in select_documents(documents, label):
            word_counts.update(set(training_text.split()))

        # Rule 1 of docs/method.md: coverage below the label's lower quartile scales the log odds down.
        coverage = len(words & word_counts.keys()) / len(words)
        relative_coverage = coverage / coverage_quartiles[label]
        coverage_scale = max(relative_coverage ** (1.5 + 1 / label_count), 1 / label_count)
        if log_odds > 0:
            log_odds *= min(1, coverage_scale)

        # Rule 2: a small document count in the other labels adds a penalty and an upper bound.
        other_document_count = len(documents) - label_sizes[label]
        log_imbalance = max(0, math.log(label_sizes[label] / other_document_count))
        log_odds -= log_imbalance * 30 / (30 + other_document_count) + 4 / other_document_count
        sample_size_bound = 2 * math.log(other_document_count + 2)

        # Rule 3: the score without the label's singleton features gives another upper bound.
        ablated_text = " ".join(word for word in words if word_counts[word] != 1)
        _, ablated_probabilities, _ = model.assess(ablated_text)
        ablation_bound = 5 + 5 * compute_log_odds(ablated_probabilities[label])

        expected_log_odds = min(log_odds, ablation_bound, sample_size_bound)
        assert compute_log_odds(confidence) == pytest.approx(expected_log_odds)


# Online calibration scores its held-out examples with a smaller model, so its coverage quartile is lower.
@pytest.mark.parametrize("train_model, min_unsure_fraction", [(fit_model, 0.9), (train_incrementally, 0.5)])
def test_out_of_distribution_texts_are_mostly_unsure(train_model, min_unsure_fraction):
    label_sizes = dict.fromkeys("pqr", 100)
    model = train_model(shuffle_documents(generate_documents(label_sizes, 0.6)))
    test_texts = [text for text, _ in generate_documents(label_sizes, 0.6, seed=1)]
    assert count_unsure_verdicts(model, test_texts) < 0.15 * len(test_texts)

    outlier_texts = [f"{text[:15]} {generate_unknown_words(9, seed)}" for seed, text in enumerate(test_texts)]
    min_unsure_count = min_unsure_fraction * len(outlier_texts)
    loaded_model = reload_model(model)
    assert count_unsure_verdicts(model, outlier_texts) > min_unsure_count
    assert count_unsure_verdicts(loaded_model, outlier_texts) > min_unsure_count


@pytest.mark.parametrize(
    "update_model, label",
    [
        (lambda model: model.prune(2), "p"),
        (lambda model: train_incrementally(generate_documents({"z": 75}, 0.6), model), "z"),
    ],
    ids=["pruned", "new label"],
)
def test_in_distribution_texts_stay_confident_after_update(update_model, label):
    documents = generate_documents(dict.fromkeys("pqr", 150), 0.6)
    model = update_model(fit_model(documents))
    test_texts = [text for text, _ in generate_documents({label: 100}, 0.6, seed=1)]
    assert count_unsure_verdicts(model, test_texts) < 30


def test_confidence_penalty_decreases_smoothly_as_minority_label_grows():
    majority_documents = generate_documents({"p": 300})
    minority_documents = generate_documents({"q": 40})
    query_text, _ = generate_documents({"p": 1}, seed=1)[0]
    model = fit_model(majority_documents + minority_documents[:8])
    penalties = []
    for text, label in minority_documents[8:]:
        model.learn(text, label)
        _, probabilities, confidence = model.assess(query_text)
        penalties.append(compute_log_odds(probabilities["p"]) - compute_log_odds(confidence))
    step_sizes = [abs(current - previous) for previous, current in zip(penalties, penalties[1:])]
    assert penalties[0] > penalties[-1] > 0
    assert max(step_sizes) < penalties[0] / 4


def test_small_imbalanced_model_is_confident_on_separable_texts():
    model = fit_model(generate_documents({"info": 141, "error": 9}, 0.9))
    predictions = classify_documents(model, generate_documents({"info": 188, "error": 12}, 0.9, seed=1))
    assert sum(not verdict.unsure for verdict, _ in predictions) > 150
    assert all(verdict.label == label for verdict, label in predictions)


@pytest.mark.parametrize("train_model", [fit_model, train_incrementally])
@pytest.mark.parametrize("spam_count, ham_count", [(200, 5), (5, 5), (20, 1)])
def test_small_or_imbalanced_model_has_few_confident_false_positives(
    sample_documents, train_model, spam_count, ham_count
):
    ham_documents = shuffle_documents(select_documents(sample_documents, "ham"))
    spam_documents = shuffle_documents(select_documents(sample_documents, "spam"))
    model = train_model(shuffle_documents(spam_documents[:spam_count] + ham_documents[:ham_count]))
    verdicts = [model.classify(text, 0.99) for text, _ in ham_documents[-300:]]
    assert count_confident_spam(verdicts) <= 6


def test_signature_in_one_training_document_causes_few_confident_errors():
    label_sizes = dict.fromkeys("ghijklmnop", 40)
    signature = "\nKind regards, Marta Olsen, Northwind Logistics, Oslo"
    documents = generate_documents(label_sizes, 0.4, length=6)
    first_text, first_label = documents[0]
    documents[0] = (first_text + signature, first_label)
    model = fit_model(documents)

    test_documents = generate_documents(label_sizes, 0.4, seed=1, length=6)
    signed_documents = [(text + signature, label) for text, label in test_documents]
    predictions = classify_documents(model, signed_documents)
    misclassified_verdicts = [verdict for verdict, label in predictions if verdict.label != label]
    assert len(misclassified_verdicts) > 50
    assert sum(not verdict.unsure for verdict in misclassified_verdicts) <= 5


def test_learning_one_spam_message_makes_near_duplicates_confident(sample_documents):
    model = fit_model(sample_documents[::2])
    spam_documents = select_documents(sample_documents[1::2], "spam")
    unsure_texts = [text for text, _ in spam_documents if model.classify(text).unsure][:40]
    verdicts = []
    for text in unsure_texts:
        text_without_last_word, _, _ = text.rpartition(" ")
        model.learn(text, "spam")
        verdicts.append(model.classify(text_without_last_word + " today"))
        model.forget(text, "spam")
    min_confident_count = 0.8 * len(unsure_texts)
    assert min_confident_count > 15
    assert count_confident_spam(verdicts) >= min_confident_count


def test_verdict_is_unsure_when_punctuation_contradicts_words():
    punctuation = ":-) ... !? (;"
    ham_documents = [(f"{text} {punctuation}", label) for text, label in generate_documents({"ham": 100})]
    model = fit_model(ham_documents + generate_documents({"spam": 100}))
    verdict = model.classify(f"{punctuation} " * 40 + "spamab spamcd")
    assert verdict.label == "ham"
    assert verdict.probability > 0.9
    assert verdict.unsure


def test_punctuation_counts_as_known_word_only_in_text_without_words():
    model = fit_model([("win * / & #", "spam"), ("lunch", "ham")], threshold=0)
    assert model.classify("zorp * / & # blick").unsure
    assert not model.classify("* / & #").unsure


def test_unknown_words_with_known_punctuation_are_unsure(sample_documents):
    model = fit_model(sample_documents, threshold=0)
    assert model.classify("Выиграй приз, срочно.").unsure
