"""Tests of reading and changing a model's options, and of jobs=-1."""

import inspect
import os
from pathlib import Path

import pytest

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError, evaluate
from tests.helpers import (
    CSV,
    fit_model,
    generate_documents,
    parametrize_model_types,
    read_correction_weights,
    read_saved_counts,
    reload_model,
    run_command,
    write_files,
)
from tests.strategies import predict_flat_probabilities, unzip_documents

DOCUMENTS = generate_documents({"p": 20, "q": 10})
# A non-default value of each option.
SCORING_OPTIONS = {"alpha": 2.0, "threshold": 0.1, "equal_priors": True}
FEATURE_OPTIONS = {
    "tokenizer": str.split,
    "stopwords": ["waa"],
    "stemming": True,
    "pairs": False,
    "views": False,
    "classic": True,
}
ALL_OPTIONS = {**SCORING_OPTIONS, **FEATURE_OPTIONS}

parametrize_setters = pytest.mark.parametrize(
    "set_option",
    [setattr, lambda model, name, value: model.set_params(**{name: value})],
    ids=["setattr", "set_params"],
)


def test_attributes_and_get_params_match_constructor_defaults():
    defaults = {
        name: parameter.default for name, parameter in inspect.signature(NaiveBayes).parameters.items()
    }
    model = NaiveBayes()
    assert defaults.keys() == ALL_OPTIONS.keys()
    assert model.get_params() == model.get_params(deep=False) == defaults
    assert {name: getattr(model, name) for name in defaults} == defaults


@parametrize_setters
@pytest.mark.parametrize("name, value", ALL_OPTIONS.items(), ids=list(ALL_OPTIONS))
def test_setting_option_on_empty_model_equals_constructor_argument(set_option, name, value):
    model = NaiveBayes()
    set_option(model, name, value)
    assert getattr(model, name) == value
    assert (
        model.fit(*unzip_documents(DOCUMENTS)).to_bytes() == fit_model(DOCUMENTS, **{name: value}).to_bytes()
    )


@parametrize_setters
@pytest.mark.parametrize("name, value", SCORING_OPTIONS.items())
def test_setting_scoring_option_takes_effect_and_preserves_counts_and_weights(set_option, name, value):
    model = fit_model(DOCUMENTS).learn("paa pab", "q")
    expected_state = read_saved_counts(model), read_correction_weights(model)
    original_result = model.judge("waa wab")
    set_option(model, name, value)
    assert model.judge("waa wab") != original_result
    assert (read_saved_counts(model), read_correction_weights(model)) == expected_state
    loaded_model = reload_model(model)
    assert getattr(loaded_model, name) == value
    assert loaded_model.judge("waa wab") == model.judge("waa wab")


def test_setting_alpha_on_textbook_model_equals_fitting_with_it():
    model = fit_model(DOCUMENTS, NaiveBayes.textbook)
    model.predict(["paa"])  # Populate the caches that the assignment must invalidate.
    model.alpha = 0.25
    expected_model = fit_model(DOCUMENTS, NaiveBayes.textbook, alpha=0.25)
    assert predict_flat_probabilities(model, DOCUMENTS) == predict_flat_probabilities(
        expected_model, DOCUMENTS
    )


@parametrize_setters
@pytest.mark.parametrize(
    "name, value",
    [*FEATURE_OPTIONS.items(), ("alpha", 0), ("threshold", 2), ("equal_priors", "no")],
    ids=[*FEATURE_OPTIONS, *SCORING_OPTIONS],
)
def test_feature_option_or_invalid_value_raises_and_leaves_trained_model_unchanged(
    tiny_model, set_option, name, value
):
    original_bytes = tiny_model.to_bytes()
    with pytest.raises(NaiveBayesError, match=name):
        set_option(tiny_model, name, value)
    assert tiny_model.to_bytes() == original_bytes


@pytest.mark.parametrize("name, value", [("treshold", 0.5), ("pairs", False), ("alpha", -1)])
def test_set_params_applies_no_option_if_one_is_rejected(tiny_model, name, value):
    with pytest.raises(NaiveBayesError, match=name):
        tiny_model.set_params(threshold=0.1, **{name: value})
    assert tiny_model.options == NaiveBayes().options


@parametrize_model_types
def test_set_params_with_current_values_leaves_trained_model_unchanged(make):
    model = fit_model(DOCUMENTS, make, stopwords=["Waa", "the"])
    original_bytes = model.to_bytes()
    assert model.set_params(**model.get_params()) is model
    assert model.to_bytes() == original_bytes


def test_enabling_views_on_classic_model_raises():
    with pytest.raises(NaiveBayesError, match="views"):
        NaiveBayes.textbook().views = True


def test_mutating_returned_options_does_not_change_model():
    model = NaiveBayes(stopwords=["the"])
    model.stopwords.append("win")
    model.get_params()["stopwords"].append("cash")
    assert model.stopwords == ["the"]


def test_update_saves_assigned_option(model_file):
    with NaiveBayes.update(model_file) as model:
        model.threshold = 0.75
    assert NaiveBayes.load(model_file).threshold == 0.75


# ---- jobs=-1 -----------------------------------------------------------------------------------------------


def test_jobs_minus_one_starts_one_worker_per_core_and_matches_serial_fit(monkeypatch):
    started_functions = []
    start_worker = naive_bayes._WorkerPool.start_worker

    def record_start(pool, function):
        started_functions.append(function)
        start_worker(pool, function)

    monkeypatch.setattr(naive_bayes._WorkerPool, "start_worker", record_start)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process_id: {0, 1, 2}, raising=False)
    model = NaiveBayes().fit(*unzip_documents(DOCUMENTS), jobs=-1)
    assert len(started_functions) == 3
    assert model.to_bytes() == fit_model(DOCUMENTS).to_bytes()


def test_evaluate_with_jobs_minus_one_matches_serial_evaluation():
    texts, labels = unzip_documents(DOCUMENTS)
    assert evaluate(texts, labels, folds=2, jobs=-1) == evaluate(texts, labels, folds=2)


def test_train_with_jobs_minus_one_writes_same_bytes_as_serial_train():
    write_files({"rows.csv": CSV})
    run_command("train", "rows.csv", "--jobs", -1)
    assert Path("model.json").read_bytes() == fit_model(list(naive_bayes.read_corpus("rows.csv"))).to_bytes()


@pytest.mark.parametrize("jobs", [0, -2, 1.5, "-1"])
def test_fit_rejects_invalid_jobs(jobs):
    with pytest.raises(NaiveBayesError, match="jobs"):
        NaiveBayes().fit(["win"], ["spam"], jobs=jobs)


@pytest.mark.parametrize("options", [{}, {"views": False}, {"classic": True}])
def test_tokenizer_that_is_falsy_is_used_and_reloaded(options):
    class EmptyContainerTokenizer(list):
        def __call__(self, text):
            return text.split("|")

    tokenizer = EmptyContainerTokenizer()
    model = NaiveBayes(tokenizer=tokenizer, pairs=False, **options).learn("Win Cash|now", "spam")
    assert reload_model(model, tokenizer=tokenizer).vocabulary == {"Win Cash", "now"}


def test_turning_classic_off_restores_views():
    assert NaiveBayes(classic=True).set_params(classic=False).options == NaiveBayes().options
