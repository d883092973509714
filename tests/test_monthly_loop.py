"""The monthly workflow on bank exports: evaluate, classify, learn, forget and relabel."""

import csv
import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from naive_bayes import NaiveBayes
from tests.helpers import (
    build_numbered_message,
    capture_stdout,
    fit_model,
    read_saved_counts,
    run_command,
    write_files,
)

PAYEES = {
    "Groceries": ["OAK LANE MARKET", "DAILY LOAF", "FRUIT BARN"],
    "Transport": ["CITY TRAMS", "QUICKCAB", "FUELSTOP"],
    "Eating out": ["LUIGI PIZZA", "CURRY CORNER", "TEA ROOM"],
}


def write_bank_export(path, row_count, seed=0, label_column="Category"):
    """Write row_count synthetic transactions to path, and return the row count per label."""
    rng = random.Random(seed)
    labels = rng.choices(list(PAYEES), k=row_count)
    lines = [f"Date,Description,Amount,{label_column}"]
    for index, label in enumerate(labels):
        description = f"{rng.choice(PAYEES[label])} {rng.randrange(9999)}"
        lines.append(f"{1 + index % 28}/03/2026,{description},-{index}.50,{label}")
    write_files({path: "\n".join(lines) + "\n"})
    return Counter(labels)


def load_label_counts():
    return Counter(NaiveBayes.load("model.json").summary().documents)


@pytest.fixture
def history_counts():
    """Train model.json on the 120 rows of history.csv, and return the row count per label."""
    label_counts = write_bank_export("history.csv", 120)
    run_command("train", "history.csv")
    return label_counts


def test_evaluate_reports_overall_and_new_text_accuracy(history_counts):
    assert "too few to measure" in " ".join(capture_stdout("evaluate", "history.csv").split())
    with open("history.csv", "a") as file:
        file.writelines(f"1/04/2026,{payee},-1.00,Transport\n" for payee in ["ZORP", "BLICK", "WUG", "DAX"])
    result = json.loads(capture_stdout("evaluate", "history.csv", "--json"))
    first_paragraph = " ".join(capture_stdout("evaluate", "history.csv").split("\n\n")[0].split())
    assert result["accuracy"] > 0.95 and result["new_tested"] == 4
    assert f"({result['accuracy']:.1%})" in first_paragraph and "too few to rely on" in first_paragraph
    assert f"4 new texts, the accuracy was {result['new_accuracy']:.1%}" in first_paragraph


def test_forget_reverts_learning_of_corrected_classify_output(history_counts):
    original_counts = read_saved_counts(NaiveBayes.load("model.json"))
    write_bank_export("month.csv", 30, seed=1, label_column="Note")
    header, *rows = csv.reader(capture_stdout("classify", "--file", "month.csv").splitlines())
    label_index = 4  # The "predicted" column.
    rows[0][label_index] = ""
    rows[1][label_index] = "Gifts"
    rows[2][label_index] = rows[2][label_index].upper()
    with open("result.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    training_args = "--file", "result.csv", "--label-column", "predicted"
    result = run_command("learn", *training_args)
    assert b"skipped 1 with no label" in result.stderr and b"'Gifts' is a new label" in result.stderr
    assert load_label_counts() == history_counts + Counter(row[label_index].capitalize() for row in rows[1:])
    run_command("learn", *training_args)
    assert sum(load_label_counts().values()) == 120 + 2 * 29
    run_command("forget", *training_args)
    run_command("forget", *training_args)
    assert read_saved_counts(NaiveBayes.load("model.json")) == original_counts


def test_learn_detects_label_column_with_standard_name(history_counts):
    month_counts = write_bank_export("month.csv", 30, seed=1)
    run_command("learn", "--file", "month.csv")
    assert load_label_counts() == history_counts + month_counts


@pytest.mark.parametrize(
    "args, error_pattern",
    [
        ("learn --file unnamed.csv", "--label-column"),
        ("learn --file month.csv unnamed.csv", "--label-column"),
        ("learn --file directory", "give a label"),
        ("learn --file mail.eml", "this is mail"),
        ("learn", "give a label"),
        ("learn Groceries --file month.csv", "labels of its own"),
        ("forget --file history.csv month.csv", "month.csv:2: .*never learned"),
        ("relabel Transport=Travel Fod=Food", "Fod"),
        ("relabel Transport", "OLD=NEW"),
        ("relabel Transport=a transport=b", "once"),
    ],
)
def test_rejected_command_leaves_model_unchanged(history_counts, args, error_pattern):
    write_bank_export("month.csv", 30, seed=1)
    write_bank_export("unnamed.csv", 30, label_column="Kind")
    write_files({"mail.eml": build_numbered_message(1), "directory/a.csv": Path("month.csv").read_bytes()})
    original_bytes = Path("model.json").read_bytes()
    assert re.search(error_pattern, run_command(*args.split(), status=1).stderr.decode())
    assert Path("model.json").read_bytes() == original_bytes


def test_learn_accepts_table_whose_labels_match_label_argument(history_counts):
    write_files({"t.csv": "text,label\nBAKERY,groceries\nBUTCHER,\n"})
    run_command("learn", "Groceries", "--file", "t.csv")
    assert load_label_counts() == history_counts + Counter(Groceries=2)


@pytest.mark.parametrize(
    "original_labels, mappings, expected_counts",
    [
        (["a", "b", "b"], "a=c", {"c": 1, "b": 2}),
        (["a", "b", "b"], "A=B", {"b": 3}),
        (["a", "b", "b"], "a=b b=a", {"b": 1, "a": 2}),
        (["a", "b", "b"], "b=B", {"a": 1, "B": 2}),
        (["a", "b", "b"], "a=x b=X", {"x": 3}),
        (["a", "a=b", "a=b"], "a=b=c", {"a": 1, "c": 2}),
        ([0, 1, 1], "0=1 1=0", {1: 1, 0: 2}),
    ],
)
def test_relabel_renames_merges_and_swaps_labels_and_marks_model_corrected(
    original_labels, mappings, expected_counts
):
    # An additional label ensures that at least two remain after a merge.
    other_label = 9 if isinstance(original_labels[0], int) else "other"
    fit_model(list(zip(["win", "noon", "lunch", "zorp"], [*original_labels, other_label]))).save("model.json")
    run_command("relabel", *mappings.split())
    assert load_label_counts() == {**expected_counts, other_label: 1}
    write_bank_export("history.csv", 30)
    assert b"--force" in run_command("train", "history.csv", status=1).stderr


@pytest.mark.parametrize("label_column, flags", [("label", []), ("Team", ["--label-column", "team"])])
def test_classify_prints_summary_of_unlabelled_rows(history_counts, label_column, flags):
    write_files({"t.csv": f"text,{label_column}\nDAILY LOAF,Groceries\nQUICKCAB,\nZORP,\nTEA ROOM,NA\n"})
    result = run_command("classify", "--file", "t.csv", *flags)
    _, *rows = csv.DictReader(result.stdout.decode().splitlines())
    assert all(re.fullmatch(r"[01]\.\d{4}", row["probability"]) for row in rows)
    summary, _, mean_probability = result.stderr.decode().splitlines()[-1].rpartition(" ")
    assert summary == "4 rows, 3 without a label: of those, 1 unsure, and a mean probability of"
    assert float(mean_probability) == pytest.approx(
        sum(float(row["probability"]) for row in rows) / 3, abs=2e-4
    )
