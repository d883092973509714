"""Tests of the estimator protocol against scikit-learn. They are skipped if it is not installed."""

import dataclasses
import pickle
import subprocess
import sys

import pytest

from naive_bayes import NaiveBayes
from tests.helpers import ROOT, fit_model, generate_documents, parametrize_model_types, shuffle_documents
from tests.strategies import unzip_documents

np = pytest.importorskip("numpy")
pytest.importorskip("sklearn", minversion="1.6")

from sklearn.base import clone, is_classifier  # noqa: E402
from sklearn.calibration import CalibratedClassifierCV  # noqa: E402
from sklearn.ensemble import StackingClassifier, VotingClassifier  # noqa: E402
from sklearn.exceptions import NotFittedError  # noqa: E402
from sklearn.metrics import log_loss, roc_auc_score  # noqa: E402
from sklearn.model_selection import (  # noqa: E402
    GridSearchCV,
    StratifiedKFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.multiclass import OneVsRestClassifier  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import FunctionTransformer  # noqa: E402
from sklearn.utils import Tags, get_tags  # noqa: E402
from sklearn.utils.validation import check_is_fitted  # noqa: E402

# scikit-learn reports a failed fit or score as a warning, and continues with NaN.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::sklearn.exceptions.FitFailedWarning")
parametrize_label_sets = pytest.mark.parametrize("label_names", ["pq", "pqr"], ids=["binary", "multiclass"])


class ArrayNaiveBayes(NaiveBayes):
    """Returns the arrays that some meta-estimators require, by overriding only two members."""

    def predict_proba(self, texts):
        return np.array(super().predict_proba(texts))

    @property
    def classes_(self):
        return np.array(super().classes_)


def generate_dataset(label_names="pq", label_word_rate=0.6, seed=0):
    """Return shuffled texts and labels, with 20 documents per label."""
    documents = generate_documents(dict.fromkeys(label_names, 20), label_word_rate, seed, length=8)
    return unzip_documents(shuffle_documents(documents))


def iter_folds(texts, labels):
    """Yield the fitted model, test indices, test texts and test labels of each of two stratified folds."""
    for training_indices, test_indices in StratifiedKFold(2).split(texts, labels):
        model = fit_model([(texts[index], labels[index]) for index in training_indices])
        test_documents = [(texts[index], labels[index]) for index in test_indices]
        yield model, test_indices, *unzip_documents(test_documents)


def test_protocol_methods_import_neither_sklearn_nor_numpy():
    script = """
import sys
from naive_bayes import NaiveBayes
model = NaiveBayes().set_params(alpha=1).fit(["win", "lunch"], [0, 1])
model.get_params(), model.__sklearn_tags__(), model.__sklearn_clone__(), model.__sklearn_is_fitted__()
model.decision_function(["win"]), model.predict_log_proba(["win"])
assert not {"sklearn", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_tags_describe_classifier_and_have_every_sklearn_field():
    tags = get_tags(NaiveBayes())
    assert is_classifier(NaiveBayes())
    assert {field.name for field in dataclasses.fields(Tags)} <= vars(tags).keys()
    expected_tags = get_tags(CalibratedClassifierCV())
    for name in "input_tags", "target_tags", "classifier_tags":
        assert vars(getattr(tags, name)).keys() >= dataclasses.asdict(getattr(expected_tags, name)).keys()


def test_check_is_fitted_raises_until_model_has_document():
    model = NaiveBayes()
    with pytest.raises(NotFittedError):
        check_is_fitted(model)
    check_is_fitted(model.learn("win", "spam"))


@pytest.mark.parametrize("make", [NaiveBayes, NaiveBayes.textbook, ArrayNaiveBayes])
def test_clone_returns_empty_independent_model_with_same_type_and_options(make):
    model = make(alpha=2, stopwords=["The", "a"], tokenizer=str.split).fit(*generate_dataset())
    original_bytes = model.to_bytes()
    cloned_model = clone(model)
    assert type(cloned_model) is type(model)
    assert cloned_model.get_params() == model.get_params()
    assert cloned_model.summary().documents == {}
    cloned_model.set_params(alpha=3).learn("win", "p")
    assert model.to_bytes() == original_bytes


@parametrize_model_types
def test_pipeline_predictions_match_direct_calls(make):
    texts, labels = generate_dataset()
    pipeline = make_pipeline(FunctionTransformer(list), make()).set_params(naivebayes__alpha=0.5)
    pipeline = pickle.loads(pickle.dumps(pipeline.fit(texts, labels)))
    model = make(alpha=0.5).fit(texts, labels)
    for method_name in "predict", "predict_proba", "predict_log_proba", "decision_function":
        assert getattr(pipeline, method_name)(texts) == getattr(model, method_name)(texts)
    assert pipeline.score(texts, labels) == model.score(texts, labels)
    assert pipeline.classes_ == ["p", "q"]
    assert "NaiveBayes" in repr(pipeline)


@parametrize_label_sets
@pytest.mark.parametrize("convert_sequence", [list, np.array])
def test_cross_val_score_matches_manual_stratified_folds(label_names, convert_sequence):
    texts, labels = generate_dataset(label_names, 0.2)
    expected_scores = [model.score(*test_data) for model, _, *test_data in iter_folds(texts, labels)]
    scores = cross_val_score(NaiveBayes(), convert_sequence(texts), convert_sequence(labels), cv=2)
    assert scores.tolist() == expected_scores


@parametrize_label_sets
@pytest.mark.parametrize(
    "make, method",
    [(NaiveBayes, "predict"), (ArrayNaiveBayes, "predict_proba")],
)
def test_cross_val_predict_matches_manual_stratified_folds(label_names, make, method):
    texts, labels = generate_dataset(label_names)
    labels = [label_names.index(label) for label in labels]
    predictions = cross_val_predict(make(), texts, labels, cv=2, method=method)
    for model, test_indices, test_texts, _ in iter_folds(texts, labels):
        assert predictions[test_indices].tolist() == getattr(model, method)(test_texts)


@pytest.mark.parametrize("label_values", [("ham", "spam"), (1, 0), (False, True)], ids=str)
def test_roc_auc_scorer_matches_auc_of_probabilities(label_values):
    texts, labels = generate_dataset(label_word_rate=0.3)
    labels = [label_values[label == "q"] for label in labels]
    expected_scores = [
        roc_auc_score(test_labels, [row[1] for row in model.predict_proba(test_texts)])
        for model, _, test_texts, test_labels in iter_folds(texts, labels)
    ]
    scores = cross_val_score(NaiveBayes(), texts, labels, cv=2, scoring="roc_auc")
    assert scores.tolist() == pytest.approx(expected_scores)
    assert min(scores) > 0.6


OPTION_GRID = {
    "alpha": np.array([0.01, 1.0]),
    "threshold": [0.5, 0.99],
    "equal_priors": [False, True],
    "tokenizer": [None, str.split],
    "stopwords": [False, True, ["waa", "wab"]],
    "stemming": [False, True],
    "pairs": [False, True],
    "views": [False, True],
    "classic": [False, True],
}


@pytest.mark.parametrize("name", NaiveBayes().get_params())
def test_grid_search_over_option_matches_constructor_argument(name):
    texts, labels = generate_dataset(label_word_rate=0.2)
    search = GridSearchCV(NaiveBayes(), {name: OPTION_GRID[name]}, cv=2, scoring="roc_auc").fit(texts, labels)
    for options, score in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"]):
        assert score == cross_val_score(NaiveBayes(**options), texts, labels, cv=2, scoring="roc_auc").mean()
    expected_model = NaiveBayes(**search.best_params_).fit(texts, labels)
    assert search.best_estimator_.to_bytes() == expected_model.to_bytes()
    assert search.predict(texts) == expected_model.predict(texts)


def test_grid_search_over_classic_and_views_fits_every_combination():
    grid = {"classic": [False, True], "views": [False, True]}
    search = GridSearchCV(NaiveBayes(), grid, cv=2).fit(*generate_dataset())
    assert min(search.cv_results_["mean_test_score"]) > 0.8


@parametrize_label_sets
@pytest.mark.parametrize("voting", ["hard", "soft"])
def test_voting_classifier_predicts_held_out_labels(label_names, voting):
    estimators = [("default", NaiveBayes()), ("textbook", NaiveBayes.textbook())]
    ensemble = VotingClassifier(estimators, voting=voting).fit(*generate_dataset(label_names))
    assert ensemble.score(*generate_dataset(label_names, seed=1)) > 0.9


@parametrize_label_sets
@pytest.mark.parametrize(
    "wrap_estimator",
    [
        lambda model: StackingClassifier([("default", model), ("textbook", model.textbook())], cv=2),
        OneVsRestClassifier,
        lambda model: CalibratedClassifierCV(model, cv=2),
    ],
    ids=["stacking", "one_vs_rest", "calibrated"],
)
def test_meta_estimator_with_array_subclass_predicts_held_out_labels(label_names, wrap_estimator):
    texts, labels = generate_dataset(label_names, seed=1)
    estimator = wrap_estimator(ArrayNaiveBayes()).fit(*generate_dataset(label_names))
    assert estimator.score(texts, labels) > 0.9
    assert estimator.predict_proba(texts).sum(axis=1).tolist() == pytest.approx([1] * len(texts))


@parametrize_label_sets
def test_neg_log_loss_scorer_with_array_subclass_matches_log_loss(label_names):
    texts, labels = generate_dataset(label_names)
    expected_scores = [
        -log_loss(test_labels, model.predict_proba(test_texts))
        for model, _, test_texts, test_labels in iter_folds(texts, labels)
    ]
    scores = cross_val_score(ArrayNaiveBayes(), texts, labels, cv=2, scoring="neg_log_loss")
    assert scores.tolist() == pytest.approx(expected_scores)


def test_array_subclass_supports_other_methods_with_array_arguments():
    texts, labels = map(np.array, generate_dataset("pqr"))
    model = ArrayNaiveBayes().partial_fit(texts, labels, classes=np.unique(labels))
    expected_model = NaiveBayes().partial_fit(texts.tolist(), labels.tolist())
    assert model.to_bytes() == expected_model.to_bytes()
    assert model.judge(texts[0]) == expected_model.judge(texts[0])
    assert model.predict_log_proba(texts).tolist() == expected_model.predict_log_proba(texts)
    assert model.drop_labels(model.classes_[:1]).classes_.tolist() == ["q", "r"]
