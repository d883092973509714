"""Tests of join_fields(), and of reading several text columns."""

import random
import re

import pytest

from naive_bayes import NaiveBayes, NaiveBayesError, join_fields, read_corpus
from tests.helpers import read_model_header, write_files

HEADER_VIEW_INDEX = 2


@pytest.mark.parametrize(
    "fields, expected_text",
    [
        ({"body": " one\n\ntwo "}, " one\n\ntwo "),
        ({"title": "Jam", "body": "Tray 2\n\nis stuck\n"}, "title: Jam\n\nTray 2\n\nis stuck\n"),
        ({"z": "1", "a": "2", "m": "3"}, "z: 1\na: 2\n\n3"),
        ({"Ticket Title": "a\r\n\r\nb\u2028c", "body": "d"}, "ticket-title: a b c\n\nd"),
        ({"title": "", "body": ""}, "title: \n\n"),
        ({"2nd": "a", "body": "b"}, "field-2nd: a\n\nb"),
        ({"Title": "a", "title": "b", "body": "c"}, "title: a\ntitle: b\n\nc"),
    ],
)
def test_join_fields_returns_header_lines_blank_line_and_body(fields, expected_text):
    assert join_fields(fields) == expected_text


@pytest.mark.parametrize(
    "fields, expected_message",
    [
        ({}, "non-empty dict"),
        ([("title", "a")], "non-empty dict"),
        ({"title": None, "body": "b"}, "'title'"),
        ({"title": "a", "body": b"b"}, "'body'"),
        ({1: "a", "body": "b"}, "name"),
    ],
)
def test_join_fields_rejects_invalid_fields(fields, expected_message):
    with pytest.raises(NaiveBayesError, match=expected_message):
        join_fields(fields)


def count_header_features(text):
    """Return the number of features that the default model extracts from the header of text."""
    return read_model_header(NaiveBayes().fit([text], ["a"]))["tables"][HEADER_VIEW_INDEX]["size"]


@pytest.mark.parametrize("seed", range(4))
def test_no_name_or_value_adds_line_or_ends_header_early(seed):
    rng = random.Random(seed)
    fragments = [*"\n\r\t\v\f\x1c\x85\u2028\u2029\0 :-_aZ7éİß²免", "\n\n", "//", "to: ", "x" * 45]

    def generate_string():
        return "".join(rng.choices(fragments, k=rng.randrange(6)))

    for _ in range(50):
        fields = {generate_string(): generate_string() for _ in range(rng.randint(1, 4))}
        body = generate_string()
        text = join_fields({**fields, "body": body})
        header, separator, remainder = text.partition("\n\n")
        assert (separator, remainder) == ("\n\n", body)
        assert len(header.splitlines()) == len(fields)
        assert all(re.match(r"[a-z][\w-]*: ", line) for line in header.splitlines())

        # The model must read a field after these as a header line, and the body as no header line.
        feature_count = count_header_features(join_fields({**fields, "last": "one", "body": ""}))
        longer_header_text = join_fields({**fields, "last": "one two", "body": ""})
        longer_body_text = join_fields({**fields, "last": "one", "body": "cc: two"})
        assert count_header_features(longer_header_text) > feature_count, fields
        assert count_header_features(longer_body_text) == feature_count, fields


def test_message_id_in_field_value_or_body_does_not_make_text_a_message():
    line = "\nmessage-id: <1@example.com>\n"
    assert NaiveBayes().labels_of(join_fields({"title": line, "body": line})) is None


@pytest.mark.parametrize(
    "text_columns", [["Title", "Body"], ["title", "BODY"], [2, 3], ["Title", 3]], ids=str
)
def test_text_columns_selected_by_name_or_number_yield_same_text(text_columns):
    write_files({"t.csv": 'label,Title,Body\nbug,"App\ncrash",It stops\nbilling,,"Refund\nplease"\n'})
    assert list(read_corpus("t.csv", text_column=text_columns)) == [
        (join_fields({"Title": "App\ncrash", "Body": "It stops"}), "bug"),
        (join_fields({"Title": "", "Body": "Refund\nplease"}), "billing"),
    ]


def test_last_selected_text_column_is_body():
    write_files({"t.csv": "label,title,body\nbug,Crash,It stops\nbilling,Refund,Charged twice\n"})
    text, _ = next(read_corpus("t.csv", text_column=["body", "title"]))
    assert text == "body: It stops\n\nCrash"


def test_text_columns_with_equal_names_are_all_included():
    write_files({"t.csv": "label,text,text\nbug,Crash,It stops\nbilling,Refund,Charged twice\n"})
    text, _ = next(read_corpus("t.csv", text_column=[2, 3]))
    assert text == "text: Crash\n\nIt stops"
