"""Checks that keep learn, forget, relabel and train from mislabelling or discarding documents."""

from pathlib import Path

import pytest

from naive_bayes import NaiveBayes, NaiveBayesError, main
from tests.helpers import CSV, ROWS, fit_model, write_files


@pytest.fixture
def saved_bytes(tiny_model):
    """Save tiny_model to model.json, and return the file's content."""
    tiny_model.save("model.json")
    return Path("model.json").read_bytes()


def read_document_counts():
    """Return the document count of each label in model.json."""
    return NaiveBayes.load("model.json").summary().documents


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "type,text\n" + CSV,
        "predicted,text\n" + CSV,
        "label,text\n" + CSV,
        "verdict,text\n" + CSV.replace("ham,", "HAM,"),
        "type,text\n" + "spam,win cash\n" * 1200 + "ham,at noon\n",
    ],
    ids=["no_header", "type", "predicted", "label", "upper_case", "after_sample"],
)
def test_learn_rejects_table_with_other_known_labels_unless_forced(saved_bytes, capsys, content):
    write_files({"rows.csv": content})
    assert main(["learn", "spam", "--file", "rows.csv"]) == 1
    assert "--force" in capsys.readouterr().err
    assert Path("model.json").read_bytes() == saved_bytes
    assert main(["learn", "spam", "--file", "rows.csv", "--force"]) == 0
    assert read_document_counts()["ham"] == 1 and read_document_counts()["spam"] > len(ROWS)


@pytest.mark.parametrize("value", ["spam", "sms", ""])
def test_learn_accepts_table_whose_other_column_has_no_conflicting_label(saved_bytes, value):
    write_files({"rows.csv": f"type,text\n{value},free pills\n{value},cheap watches\n"})
    assert main(["learn", "spam", "--file", "rows.csv"]) == 0
    assert read_document_counts() == {"ham": 1, "spam": 3}


def test_learn_does_not_mistake_id_column_for_integer_labels():
    fit_model([("win cash", 1), ("at noon", 0)]).save("model.json")
    write_files({"rows.csv": "id,text\n" + "".join(f"{index},free pills {index}\n" for index in range(6))})
    assert main(["learn", "1", "--file", "rows.csv"]) == 0
    assert read_document_counts() == {0: 1, 1: 7}


@pytest.mark.parametrize("pairs", [["ham=spam"], ["ham=Spam"], ["ham=mail", "spam=mail"]])
def test_relabel_to_single_label_requires_force(saved_bytes, capsys, pairs):
    assert main(["relabel", *pairs]) == 1
    assert "--force" in capsys.readouterr().err
    assert Path("model.json").read_bytes() == saved_bytes
    assert main(["relabel", *pairs, "--force"]) == 0
    assert list(read_document_counts().values()) == [2]


@pytest.mark.parametrize("names", [{"hma": "x"}, {"ham": "x", "Spam": "y"}, {1: "x"}])
def test_relabel_method_rejects_unknown_label(tiny_model, names):
    with pytest.raises(NaiveBayesError, match="has no label"):
        tiny_model.relabel(names)


@pytest.mark.parametrize("names", [{"spam": "junk"}, {"spam": "ham", "ham": "spam"}])
def test_train_over_model_relabelled_by_library_requires_force(tiny_model, capsys, names):
    tiny_model.relabel(names).save("model.json")
    write_files({"rows.csv": CSV})
    assert main(["train", "rows.csv"]) == 1
    assert "--force" in capsys.readouterr().err
    assert main(["train", "rows.csv", "--force"]) == 0


@pytest.mark.parametrize("labels, invalid_label", [((1, 0), True), ((0, 1), False), ((True, False), 1)])
def test_forget_rejects_equal_label_of_other_type(labels, invalid_label):
    model = NaiveBayes().fit(["win cash", "at noon"], labels)
    original_bytes = model.to_bytes()
    with pytest.raises(NaiveBayesError, match="differ in type"):
        model.forget("win cash", invalid_label)
    assert model.to_bytes() == original_bytes
