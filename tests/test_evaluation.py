"""Evaluation splits and metrics."""

import math
import random
from collections import Counter

import pytest

from naive_bayes import NaiveBayes, NaiveBayesError, evaluate
from tests.helpers import fit_model, generate_documents


class StubModel(NaiveBayes):
    """A model that parses each text as its spam probability, such as "0.8".

    A trailing "?" sets the confidence to None.
    """

    classes_ = ["ham", "spam"]

    def get_priors(self):
        return dict.fromkeys(self.classes_, 0.5)

    def assess(self, text):
        spam_probability = float(text.strip("?"))
        probabilities = {"ham": 1 - spam_probability, "spam": spam_probability}
        label = max(probabilities, key=probabilities.get)
        confidence = None if text.endswith("?") else probabilities[label]
        return label, probabilities, confidence


def test_metrics_match_worked_example():
    result = evaluate(["0.8", "0.95", "0.25", "0.005", "0.4"], ["spam", *["ham"] * 4], StubModel())
    assert result.confusion == {"ham": {"ham": 3, "spam": 1}, "spam": {"ham": 0, "spam": 1}}
    assert (result.accuracy, result.baseline, result.mcc) == pytest.approx((0.8, 0.8, 3 / math.sqrt(24)))
    assert result.log_loss == pytest.approx(-math.log(0.8 * 0.05 * 0.75 * 0.995 * 0.6) / 5)
    assert result.labels == {
        "ham": pytest.approx({"documents": 4, "precision": 1, "recall": 0.75, "f1": 6 / 7}),
        "spam": pytest.approx({"documents": 1, "precision": 0.5, "recall": 1, "f1": 2 / 3}),
    }
    expected_misclassification = {
        "label": "ham",
        "predicted": "spam",
        "probability": 0.95,
        "text": "0.95",
        "row": 1,
    }
    assert result.mistakes == [{**expected_misclassification, "loss": pytest.approx(math.log(20))}]
    assert [(row["unsure"], row["wrong"]) for row in result.thresholds] == [
        (0, 1), (1, 1), (3, 1), (4, 0), (5, 0)
    ]  # fmt: skip
    expected_bins = [(0, 1, 0.6, 1), (0.7, 2, 0.775, 1), (0.9, 1, 0.95, 0), (0.99, 1, 0.995, 1)]
    assert [tuple(row.values()) for row in result.confidence] == list(map(pytest.approx, expected_bins))


def test_each_accuracy_target_reports_lowest_sufficient_threshold():
    spam_texts = ["0.99995"] * 200 + ["0.9999?"] * 7
    misclassified_ham_texts = ["0.605"] * 20 + ["0.805"] * 5 + ["0.9925"]
    labels = ["spam"] * len(spam_texts) + ["ham"] * len(misclassified_ham_texts)
    result = evaluate(spam_texts + misclassified_ham_texts, labels, StubModel())
    assert result.targets == [
        {"target": 0.95, "threshold": 0.61, "unsure": 27, "wrong": 6},
        {"target": 0.99, "threshold": 0.81, "unsure": 32, "wrong": 1},
        {"target": 0.999, "threshold": 0.993, "unsure": 33, "wrong": 0},
    ]
    assert evaluate(["1"], ["ham"], StubModel()).targets[0]["threshold"] is None


@pytest.mark.parametrize("label_sizes", [{"p": 60, "q": 7}, {"p": 60, "q": 3}, {"p": 40, "q": 40, "r": 40}])
def test_threshold_table_unsure_counts_match_classify(label_sizes):
    model = fit_model(generate_documents(label_sizes))
    texts, labels = zip(*generate_documents(dict.fromkeys(label_sizes, 90)))
    result = evaluate(texts, labels, model)
    reachable_targets = [row for row in result.targets if row["threshold"] is not None]
    for row in result.thresholds + reachable_targets:
        assert row["unsure"] == sum(model.classify(text, row["threshold"]).unsure for text in texts)


def test_mistakes_are_sorted_by_descending_loss_and_truncated():
    result = evaluate(["0.6", "0.9", "0.1", "0.7"], ["ham"] * 4, StubModel(), mistakes=2)
    assert [record["row"] for record in result.mistakes] == [1, 3]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "split, fold_count", [({"folds": 5}, 5), ({"holdout": 0.2}, 1), ({"holdout": 33}, 1)]
)
def test_splits_preserve_label_proportions(split, fold_count, seed):
    documents = generate_documents({"p": 100, "q": 50, "r": 10, "s": 5})
    random.Random(0).shuffle(documents)
    test_folds = []

    def record_folds(folds):
        test_folds.extend(folds)
        return folds

    evaluate(*zip(*documents), seed=seed, progress=record_folds, **split)
    assert len(set().union(*test_folds)) == 33 * fold_count
    for indices in test_folds:
        assert Counter(documents[index][1] for index in indices) == {"p": 20, "q": 10, "r": 2, "s": 1}


@pytest.mark.parametrize("split", [{"folds": 4}, {"holdout": 0.5}])
@pytest.mark.parametrize(
    "suffix", ["", " code {n}", " pay ${n:,}.{n}", " ref AB{n}000 at {n}pm", " 验证码{n}"]
)
def test_new_accuracy_excludes_duplicates_that_differ_in_case_or_numbers(split, suffix):
    noise = generate_documents({"p": 100, "q": 100}, label_word_rate=0)
    duplicates = noise * 3 + [(text.upper(), label) for text, label in noise]
    documents = [(text + suffix.format(n=index * 7), label) for index, (text, label) in enumerate(duplicates)]
    documents += generate_documents({"p": 100, "q": 100}, label_word_rate=0, seed=1)
    result = evaluate(*zip(*documents), **split)
    assert result.accuracy > 0.75
    assert result.new_accuracy < 0.65
    assert 0.15 < result.new_tested / result.tested < 0.35


@pytest.mark.parametrize("template", ["{code} {n}", "w{code} w{n}"])
def test_codes_and_names_with_digits_are_not_duplicates(template):
    documents = [(template.format(code=200 + n % 2, n=n), n % 2) for n in range(60)]
    assert evaluate(*zip(*documents)).new_tested == 60


def test_new_accuracy_is_none_when_all_texts_are_duplicates():
    documents = [(f"{word} {n}", word) for n in range(20) for word in ("win", "noon")]
    result = evaluate(*zip(*documents))
    assert (result.accuracy, result.new_tested, result.new_accuracy) == (1, 0, None)


def test_new_text_metrics_are_none_for_pretrained_model(tiny_model):
    assert evaluate(["win", "noon"], ["spam", "ham"], tiny_model)[-2:] == (None, None)


@pytest.mark.parametrize("labels", ["aaa", "abc"])
def test_evaluate_rejects_too_few_labels_or_documents(labels):
    with pytest.raises(NaiveBayesError, match="two labels or more, and more documents"):
        evaluate(["x", "y", "z"], list(labels))


@pytest.mark.parametrize("split", [{"folds": 5}, {"holdout": 0.3}])
def test_parallel_evaluation_matches_serial_evaluation(split):
    texts, labels = zip(*generate_documents({"p": 30, "q": 20, "r": 9}, 0.15))
    assert evaluate(texts, labels, jobs=3, **split) == evaluate(texts, labels, **split)


def test_holdout_has_requested_size_and_is_determined_by_seed(sample_documents):
    texts, labels = zip(*sample_documents[::5])
    result = evaluate(texts, labels, holdout=40, seed=1)
    assert evaluate(texts, labels, holdout=40, seed=1) == result
    assert evaluate(texts, labels, holdout=40, seed=2) != result
    assert result.tested == 40
    assert result.training_accuracy > result.accuracy
