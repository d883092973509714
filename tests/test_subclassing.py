"""Subclasses of NaiveBayes, and labels that are instances of a str subclass."""

import copy
import pickle

import pytest

from naive_bayes import NaiveBayes, evaluate
from tests.helpers import ROWS, fit_model


class CustomLabel(str):
    def __str__(self):
        return "overridden"


class NamedModel(NaiveBayes):
    """Has a required constructor argument and a mutable attribute."""

    def __init__(self, name):
        super().__init__(alpha=0.5)
        self.name = name
        self.notes = ["first"]


class PresetModel(NaiveBayes):
    """Has a constructor without parameters."""

    def __init__(self):
        super().__init__(alpha=0.5)
        self.notes = ["first"]


@pytest.fixture
def named_model():
    return fit_model(ROWS, NamedModel, name="inbox")


def test_str_subclass_labels_are_stored_as_plain_str():
    model = fit_model([(text, CustomLabel(label)) for text, label in ROWS])
    assert model.to_bytes() == fit_model(ROWS).to_bytes()
    model.learn("rain today", CustomLabel("news")).forget("Free pills", CustomLabel("spam"))
    assert model.classes_ == ["ham", "news", "spam"]
    assert {type(label) for label in model.classes_} == {str}


def test_subclass_with_own_constructor_fits_like_base_class(named_model):
    assert named_model.name == "inbox"
    assert named_model.to_bytes() == fit_model(ROWS, alpha=0.5).to_bytes()


@pytest.mark.parametrize(
    "derive_model",
    [
        copy.copy,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.merge(model),
        lambda model: model.prune(1),
        lambda model: model.relabel({"spam": "junk"}),
        lambda model: model.drop_labels(["spam"]),
    ],
    ids=["copy", "deepcopy", "pickle", "merge", "prune", "relabel", "drop_labels"],
)
def test_derived_model_keeps_subclass_and_attributes(named_model, derive_model):
    model = derive_model(named_model)
    assert type(model) is NamedModel
    assert (model.name, model.notes, model.alpha) == ("inbox", ["first"], 0.5)


def test_deepcopy_shares_no_mutable_attribute(named_model):
    copy.deepcopy(named_model).notes.append("second")
    assert named_model.notes == ["first"]


@pytest.mark.parametrize("subclass", [NamedModel, PresetModel])
def test_load_returns_subclass_instance_with_saved_model(tiny_model, subclass):
    tiny_model.save("model.json")
    model = subclass.load("model.json")
    assert type(model) is subclass and model.to_bytes() == tiny_model.to_bytes()


def test_update_of_missing_file_runs_subclass_constructor():
    with PresetModel.update("model.json") as model:
        assert model.notes == ["first"]
    assert NaiveBayes.load("model.json").alpha == 0.5


def test_evaluate_fits_instances_of_subclass():
    class ConstantModel(NaiveBayes):
        def assess(self, text):
            return "ham", {"ham": 1.0}, 1.0

    result = evaluate(*zip(*ROWS * 3), ConstantModel(), folds=2)
    assert result.confusion["spam"] == {"ham": 6, "spam": 0}


def test_from_bytes_propagates_type_error_from_subclass_constructor():
    class BrokenModel(NaiveBayes):
        def __init__(self):
            raise TypeError("constructor failure")

    with pytest.raises(TypeError, match="constructor failure"):
        BrokenModel.from_bytes(fit_model(ROWS).to_bytes())
