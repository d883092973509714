"""Tables with unusual quoting, headers or labels, and the remedies that their errors suggest."""

import csv
import json
import re

import pytest

from naive_bayes import NaiveBayesError, read_corpus
from tests.helpers import ROWS, run_command, write_files

DOCUMENTS = [*ROWS, ("Bring the slides", "ham"), ("Cheap watches here", "spam")]


def read_table(content, name="rows.csv", **options):
    """Write content to name, and return its (text, label) tuples."""
    write_files({name: content})
    return list(read_corpus(name, **options))


def read_error_message(content, name="rows.csv", **options):
    """Return the message of the NaiveBayesError that read_table() raises."""
    with pytest.raises(NaiveBayesError) as error:
        read_table(content, name, **options)
    return str(error.value)


def format_r_table(documents, delimiter):
    """Return documents as R's write.table writes them, with row names and backslash escapes."""
    rows = [("text", "label")] + [(str(number), *row) for number, row in enumerate(documents, 1)]
    return "".join(
        delimiter.join('"' + cell.replace('"', '\\"') + '"' for cell in row) + "\n" for row in rows
    )


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize(
    "text", ['a 12" pizza', 'she wrote "no"\nand hung up', '"Hello" again', 'say "yes"', 'a "b", "c" d']
)
def test_r_table_with_backslash_escaped_quote_is_read_as_written(delimiter, index, text):
    documents = [*DOCUMENTS[:index], (text, "ham"), *DOCUMENTS[index:]]
    assert read_table(format_r_table(documents, delimiter), "rows.txt") == documents


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("text", ["see, in C:\\temp\\", 'an escaped \\" quote', '\\"', "two\nlines\\"])
def test_standard_csv_with_backslash_before_quote_is_read_as_written(delimiter, text):
    documents = [*DOCUMENTS, (text, "ham"), *DOCUMENTS]
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(
            [("text", "label"), *documents]
        )
    assert list(read_corpus("rows.csv")) == documents


@pytest.mark.parametrize("template", ["{0}\t{1}\n", "{1}\t{0}\n"], ids=["text_first", "label_first"])
@pytest.mark.parametrize("enclosed_row_count", [0, 1, 4])
def test_unquoted_tsv_with_paired_quotes_keeps_every_row(template, enclosed_row_count):
    documents = [*ROWS, ('"What a week', "ham"), *ROWS[:enclosed_row_count], ('TVs up to 60"', "spam"), *ROWS]
    content = "".join(template.format(*row) for row in [("text", "label"), *documents])
    assert read_table(content, "rows.tsv") == documents


def test_quoted_tsv_cell_with_line_break_is_one_document():
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS) + '"one\ntwo"\tham\n'
    assert read_table(content, "rows.tsv") == [*ROWS, ("one\ntwo", "ham")]


@pytest.mark.parametrize("first_row", ["garden,hose", "travel,visa fees", "returns,broken"])
def test_headerless_table_with_rare_first_label_requires_label_column(first_row):
    content = f"{first_row}\n" + "".join(
        f"{label},{text} {suffix}\n"
        for label, text in [("music", "play a song"), ("weather", "will it rain")]
        for suffix in ("now", "today", "tonight", "again")
    )
    assert "--label-column" in read_error_message(content)
    documents = read_table(content, label_column=1)
    assert len(documents) == 9 and documents[0] == tuple(reversed(first_row.split(",")))


@pytest.mark.parametrize(
    "wrap_label",
    [
        lambda label: [{"id": 1, "result": [{"choices": [label]}]}],
        lambda label: {"name": label, "score": 1},
        lambda label: [[label]],
    ],
    ids=["array_of_objects", "object", "nested_array"],
)
def test_nested_json_label_is_rejected(wrap_label):
    content = json.dumps([{"text": text, "annotations": wrap_label(label)} for text, label in DOCUMENTS])
    assert "nested object" in read_error_message(content, "rows.json", label_column="annotations")


@pytest.mark.parametrize("marker", ["NA", "null"])
def test_notice_names_missing_value_label_and_its_remedy_keeps_the_rows(marker):
    content = "text,label\nrain in Oslo,EU\nsun in Rome,EU\nsnow in Ohio,{0}\nfog in Maine,{0}\n"
    write_files({"rows.csv": content.format(marker)})
    stderr = run_command("train", "rows.csv").stderr.decode()
    assert f"labelled {marker}" in stderr
    documents = read_table(content.format(re.search(r"__label__\w+", stderr)[0]))
    assert [label for _, label in documents] == ["EU", "EU", marker, marker]


@pytest.mark.parametrize(
    "content, expected_label",
    [
        ("__label__home,garden new hose\n__label__toys red kite\n", "home,garden"),
        ("__label__home,garden new hose\n__label__toys,games red kite\n__label__art oil\n", "home,garden"),
        ("__label__home , new hose\n__label__toys , red kite\n", "home"),
        ("__label__home, new hose\n__label__toys, red kite\n", "home"),
        ("__label__home,new hose\n__label__toys,red kite\n", "home"),
    ],
)
def test_fasttext_label_keeps_inner_comma_and_drops_separator(content, expected_label):
    text, label = read_table(content, "rows.txt")[0]
    assert (text.strip(), label) == ("new hose", expected_label)


def test_multi_label_fasttext_error_suggests_no_flag():
    message = read_error_message("__label__a __label__b one two\n__label__a three\n", "rows.txt")
    assert "rows.txt:1" in message and "keep one" in message and "--" not in message


@pytest.mark.parametrize("column_name", ["comment_text", "review_body", "TweetText"])
def test_column_with_text_suffix_is_preferred_to_long_identifiers(column_name):
    content = f"key,{column_name},label\n" + "".join(
        f'QzKpLmNoRsTuVwXyAb{"abcdef"[index]},"{text}",{label}\n'
        for index, (text, label) in enumerate(DOCUMENTS)
    )
    assert read_table(content) == DOCUMENTS


@pytest.mark.parametrize(
    "column_names",
    [
        ["channel", "which_of_these_categories_describes_the_message_that_you_received_best"],
        ["channel", "very long " * 30],
        ["answer", "Answer", "two\nlines"],
        [f"rating_{number}" for number in range(15)],
    ],
    ids=["long", "very_long", "duplicate_and_multiline", "many"],
)
def test_every_suggested_label_column_selects_its_column(column_names):
    with open("rows.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", *column_names])
        for text, label in DOCUMENTS:
            writer.writerow([text, *(f"{label}{index}" for index in range(len(column_names)))])
    with pytest.raises(NaiveBayesError, match="--label-column one of: ") as error:
        list(read_corpus("rows.csv"))
    _, *selectors = str(error.value).partition("one of: ")[2].split(", ")
    assert len(selectors) == len(column_names)
    for index, selector in enumerate(selectors):
        assert next(read_corpus("rows.csv", label_column=selector.strip("'")))[1] == f"ham{index}"


def test_truncated_column_list_reports_omitted_count():
    header = "text" + "".join(f",rating_{number}" for number in range(48))
    rows = [f"some words {index}" + f",{index % 2}" * 48 for index in range(6)]
    assert "29 more" in read_error_message("\n".join([header, *rows]))


@pytest.mark.parametrize("delimiter", ["@", " :: ", "#"])
@pytest.mark.parametrize("has_commas", [False, True])
def test_unsupported_delimiter_is_reported(delimiter, has_commas):
    texts = ["Rain fell , and rivers rose", "It was dry", "Wind , hail , and snow came", "Fog , then sun"]
    content = "".join(f"{text} {day} .{delimiter}news\n" for text in texts for day in ("today", "again"))
    content = content if has_commas else content.replace(",", "")
    assert "no supported delimiter" in read_error_message(content, "rows.txt")


@pytest.mark.parametrize("encoding", ["cp1252", "windows-1252", "utf-8"])
def test_decoding_error_suggests_other_encodings_including_one_that_works(encoding):
    content = "text,label\ncafé \x81 open,ham\nwin cash,spam\n".encode("latin-1")
    suggestions = read_error_message(content, encoding=encoding).partition("--encoding ")[2].split(" or ")
    assert "latin-1" in suggestions and encoding.replace("windows-", "cp") not in suggestions
    assert len(read_table(content, encoding="latin-1")) == 2


def test_row_of_column_names_below_documents_is_not_header():
    lines = [f"bug,crash number {number} at start" for number in range(4)] + ["feedback,comment"]
    lines += [f"praise,release {number} works well" for number in range(4)]
    write_files({"rows.csv": "\n".join(lines)})
    assert len(list(read_corpus("rows.csv"))) == 9


def test_json_string_nan_is_text_and_constant_nan_is_missing():
    write_files({"rows.jsonl": '{"text": "NaN", "label": "a"}\n{"text": NaN, "label": "b"}\n'})
    assert list(read_corpus("rows.jsonl")) == [("NaN", "a")]


def test_csv_whose_name_ends_in_json_without_dot_is_read_as_csv():
    write_files({"rowsjson": "text,label\nwin cash,spam\n"})
    assert list(read_corpus("rowsjson")) == [("win cash", "spam")]


def test_first_text_with_comma_separated_column_name_does_not_change_delimiter():
    documents = [("call,text,or write", "ham"), *DOCUMENTS]
    write_files({"rows.tsv": "".join(f"{label}\t{text}\n" for text, label in documents)})
    assert list(read_corpus("rows.tsv")) == documents
