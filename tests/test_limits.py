"""Memory use on degenerate tables, errors at the input limits, and the csv module's field size limit."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import naive_bayes
from naive_bayes import NaiveBayesError, main, read_corpus
from tests.helpers import CSV, ROWS, measure_peak_memory, write_files

TABLE = "label,text\n" + CSV
MAX_PEAK_MEMORY = 15_000_000  # bytes; format detection alone takes 11 MB on a prefix of newlines


def assert_corpus_equals(path, expected_documents):
    assert list(read_corpus(path)) == expected_documents


def assert_corpus_is_rejected(path, expected_pattern):
    with pytest.raises(NaiveBayesError, match=expected_pattern):
        list(read_corpus(path))


@pytest.mark.parametrize("empty_row", [",\r\n", "\n"])
@pytest.mark.parametrize("template", ["{table}{empty_rows}", "{empty_rows}{table}"], ids=["after", "before"])
def test_empty_rows_are_counted_in_constant_memory(empty_row, template):
    write_files({"rows.csv": template.format(table=TABLE, empty_rows=empty_row * 150_000)})
    corpus = read_corpus("rows.csv")
    assert list(corpus) == ROWS and corpus.skipped == {"empty rows": 150_000}
    assert measure_peak_memory(assert_corpus_equals, "rows.csv", ROWS) < MAX_PEAK_MEMORY


def test_file_of_newlines_is_read_in_constant_memory():
    write_files({"rows.csv": "\n" * 200_000})
    assert measure_peak_memory(assert_corpus_equals, "rows.csv", []) < MAX_PEAK_MEMORY


def test_classify_writes_back_every_empty_row(model_file, capsys):
    write_files({"rows.csv": TABLE + ",\n" * 3000 + "\n" * 50 + CSV})
    assert main(["classify", "--file", "rows.csv"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + 3050 + 2 * len(ROWS)


@pytest.mark.parametrize("limit_name, limit", [("_MAX_TEXT_LENGTH", 200_000), ("_MAX_ROW_LINE_COUNT", 1000)])
def test_unclosed_quote_error_names_line_and_limit(monkeypatch, limit_name, limit):
    monkeypatch.setattr(naive_bayes, limit_name, limit)
    write_files({"rows.csv": TABLE + 'ham,"unclosed\n' + "spam,win cash\nham,at noon\n" * 20_000})
    assert_corpus_is_rejected("rows.csv", "rows.csv:6: .*limit.*quote")


@pytest.mark.parametrize(
    "first_cell, cell",
    [("ab", "ab"), ('"ab"', '"ab"'), ('5" nail', "ab")],
    ids=["plain", "quoted", "stray_quote"],
)
def test_oversized_row_is_rejected_at_column_limit(monkeypatch, first_cell, cell):
    monkeypatch.setattr(naive_bayes, "_MAX_DELIMITER_COUNT", 10_000)
    write_files({"rows.csv": TABLE + CSV * 300 + first_cell + f",{cell}" * 50_000 + "\n"})
    assert_corpus_is_rejected("rows.csv", "limit of 5,000 columns")


def test_oversized_row_is_rejected_without_being_split():
    content = TABLE + "ab," * 2_000_000 + "\n"
    write_files({"rows.csv": content})
    peak_memory = measure_peak_memory(assert_corpus_is_rejected, "rows.csv", "limit of 5,000 columns")
    assert peak_memory < 6 * len(content)


def test_delimiters_in_quoted_cell_do_not_count_towards_column_limit(monkeypatch):
    monkeypatch.setattr(naive_bayes, "_MAX_DELIMITER_COUNT", 10_000)
    text = "ab," * 20_000 + "\n" + "cd," * 20_000
    write_files({"rows.csv": f'{TABLE}ham,"{text}"\n'})
    assert_corpus_equals("rows.csv", [*ROWS, (text, "ham")])


@pytest.mark.parametrize(
    "document",
    [{"text": "word " * 100_000, "label": "ham"}, {"rows": [{"text": "win", "label": "spam"}] * 15_000}],
    ids=["long_string", "many_rows"],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_oversized_json_object_error_names_limit(monkeypatch, document, indent):
    monkeypatch.setattr(naive_bayes, "_MAX_TEXT_LENGTH", 300_000)
    write_files({"rows.json": json.dumps(document, indent=indent)})
    assert_corpus_is_rejected("rows.json", "rows.json:1: .*limit")


def test_json_array_on_one_line_may_exceed_length_limit(monkeypatch):
    monkeypatch.setattr(naive_bayes, "_MAX_TEXT_LENGTH", 300_000)
    write_files({"rows.json": json.dumps([{"text": text, "label": label} for text, label in ROWS] * 3000)})
    assert_corpus_equals("rows.json", ROWS * 3000)


@pytest.mark.parametrize("opening, closing", [("[", "]"), ('{"a": ', "}")])
def test_classify_writes_back_json_nested_500_deep(model_file, capsys, opening, closing):
    value = opening * 500 + "1" + closing * 500
    write_files({"rows.jsonl": f'{{"text": "win cash", "extra": {value}}}\n'})
    assert main(["classify", "--file", "rows.jsonl"]) == 0
    assert value in capsys.readouterr().out


def test_classify_error_names_nesting_limit(model_file, capsys):
    write_files({"rows.jsonl": '{"text": "win cash", "extra": ' + "[" * 200_000 + "]" * 200_000 + "}\n"})
    assert main(["classify", "--file", "rows.jsonl"]) == 1
    assert "nesting limit" in capsys.readouterr().err


def test_concurrent_readers_accept_long_cells_and_restore_field_size_limit():
    original_limit = csv.field_size_limit()
    long_text = "a" * (original_limit + 1)
    write_files({"rows.csv": TABLE + (CSV * 100 + f"ham,{long_text}\n") * 3})
    expected_documents = ROWS + (ROWS * 100 + [(long_text, "ham")]) * 3
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(assert_corpus_equals, ["rows.csv"] * 8, [expected_documents] * 8))
    assert csv.field_size_limit() == original_limit


def test_field_size_limit_is_restored_between_documents_and_after_error():
    original_limit = csv.field_size_limit()
    write_files({"rows.csv": TABLE + CSV * 300 + 'ham,"unclosed\n'})
    corpus = read_corpus("rows.csv")
    next(corpus)
    assert csv.field_size_limit() == original_limit
    with pytest.raises(NaiveBayesError):
        list(corpus)
    assert csv.field_size_limit() == original_limit
