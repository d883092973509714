"""The "--" separator and the help text of the command line."""

import json
import subprocess
import sys

import pytest

from naive_bayes import NaiveBayes, main
from tests.helpers import ROOT, capture_stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["spam", "-m", "x", "--", "-text"],
        ["-m", "x", "--", "spam", "--force"],
        ["-m", "x", "spam", "--", "-m"],
    ],
)
def test_learn_reads_argument_after_separator_as_text(arguments):
    assert main(["learn", *arguments]) == 0
    assert NaiveBayes.load("x").to_bytes() == NaiveBayes().learn(arguments[-1], "spam").to_bytes()


@pytest.mark.parametrize(
    "arguments",
    [["a", "--json", "--", "-b"], ["--json", "--", "--top", "--"], ["a", "--json", "b", "--"]],
)
def test_classify_accepts_options_between_texts_and_separator(model_file, capsys, arguments):
    assert main(["classify", *arguments]) == 0
    sources = [json.loads(line)["source"] for line in capsys.readouterr().out.splitlines()]
    assert sources == ["argument 1", "argument 2"]


@pytest.mark.parametrize("arguments", [["--help"], ["learn", "--help"]])
def test_help_is_unchanged_when_docstrings_are_stripped(arguments):
    output = subprocess.check_output([sys.executable, "-OO", ROOT / "naive_bayes.py", *arguments]).decode()
    assert "None" not in output and "Add documents to a model" in output
    assert output == capture_stdout(*arguments)
