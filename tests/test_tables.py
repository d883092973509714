"""Reading tables, and writing them with prediction columns."""

import csv
import gzip
import json
import re
import tempfile
from collections import Counter
from itertools import repeat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError, read_corpus
from tests.helpers import CSV, ROWS, capture_stdout, generate_documents, write_files

JSON_RECORDS = [{"id": i, "Label": label, "Text": text} for i, (text, label) in enumerate(ROWS)]


def format_rows(template):
    """Format one line for each entry of ROWS. template may use {i} (the row index), {text} and {label}."""
    lines = [template.format(i=index, text=text, label=label) for index, (text, label) in enumerate(ROWS)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeffLABEL,Text\r\n\r\n" + CSV.replace("\n", "\r\n") + ",\r\n",
        "Exported messages\nMade on Monday, by hand.\nlabel,text\n" + CSV,
        "Etikett,Nachricht\n" + CSV,
        "0,1\n" + CSV,
        format_rows('{label}, "{text}"'),
        "SMS data,March 2024\nEtikett,Nachricht\n" + CSV,
        "My export,\nMade by Ann,\n,\n类别,内容\n" + CSV,
        "My export\nMade by Ann\n" + CSV,
        "label,text\n" + CSV + "\ufeffLabel,Text\n",
        format_rows("{text} __label__{label}"),
        "label,text\n" + CSV + "label,text\n",
        CSV.replace("\nspam,Free", "\nSpam ,Free") + "#N/A,no label\n",
        "v1,v2,,\n" + format_rows("{label},{text},,"),
        "text,label\n" + format_rows("{text},{label}"),
        format_rows("{text}\t{label}"),
        "sep=;\n" + format_rows("{label};{text}"),
        ",message,class,clean_message\n" + format_rows('{i},"{text}",{label},"{text}"'),
        format_rows("{i}\t2020-01-0{i}\t{label}\t{text}"),
        format_rows("__label__{label} {text}"),
        json.dumps(JSON_RECORDS),
        json.dumps({"name": "demo", "tags": ["a"], "rows": JSON_RECORDS}, indent=1),
        format_rows("{label}|{text}"),
        "Date,2026-01-01\nPhrase,Team\n" + format_rows('"{text}",{label}'),
        "Account,12345678\n\nDate,Payee,Amount,Type\n" + format_rows('1/{i}/2026,"{text}",-{i}.50,{label}'),
        "Konto;DE123\nAb;1.0.2026\nTag;Zweck;Betrag;Art\n" + format_rows("1.{i}.2026;{text};-{i},50;{label}"),
        format_rows("{text}\t__label__{label}"),
        "text,spam\n" + format_rows('"{text}",{label}'),
        "comments\tham\n" + format_rows("{text}\t{label}"),
        "Text,Etikett\n" + format_rows("{text},{label}"),
        CSV + "NA,no label\nham,\n",
        CSV.replace("\n", "\r"),
        "v1,v2,Unnamed: 2\n" + format_rows("{label},{text}"),
        '"text" "label"\n' + format_rows('"{i}" "{text}" "{label}"'),
        "v1\tv2\n" + format_rows("{i}\t{label}\t{text}"),
        format_rows("{i};{i},5;{label};{text}") + "5;9,5;ham;\n",
        "label,text,predicted,probability,unsure\n" + format_rows('{label},"{text}",x,0.912,false'),
        json.dumps(JSON_RECORDS, indent=2),
        json.dumps(
            {key: {f"T{i}": row[key] for i, row in enumerate(JSON_RECORDS)} for key in JSON_RECORDS[0]}
        ),
        json.dumps(dict(enumerate(JSON_RECORDS))),
        "\n".join(map(json.dumps, JSON_RECORDS)),
    ],
)
def test_table_format_variants_yield_same_documents(content):
    write_files({"data": content})
    assert [(text.strip(), label) for text, label in read_corpus("data")] == ROWS


@given(st.lists(st.text('ab ,;\t"\n', max_size=12), min_size=2, max_size=8), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(fragments, delimiter):
    rows = [
        (f"some {fragment} more\nwords", ["ham", "spam"][index % 2])
        for index, fragment in enumerate(fragments)
    ]
    with tempfile.TemporaryDirectory() as directory:
        with open(Path(directory, "t"), "w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *rows])
        assert list(read_corpus(Path(directory, "t"))) == rows


@pytest.mark.parametrize("ham_text, spam_text", [('"ok then', "win"), ('"ok"', '"win" it')])
def test_quotes_in_tsv_do_not_merge_rows(ham_text, spam_text):
    write_files({"t.tsv": f"ham\t{ham_text}\nspam\t{spam_text}\n"})
    assert list(read_corpus("t.tsv")) == [(ham_text, "ham"), (spam_text, "spam")]


@pytest.mark.parametrize("header", ["text,spam", "Nachricht,Art", "Email,Spam", "Your opinion,Is spam?"])
def test_header_with_arbitrary_names_is_detected(header):
    write_files(
        {"t.csv": header + "\n" + "".join(f"some words {'x' * i},{'yn'[i % 2]}\n" for i in range(30))}
    )
    assert Counter(label for _, label in read_corpus("t.csv")) == {"y": 15, "n": 15}


@pytest.mark.parametrize(
    "content",
    [
        'id\ttext\tlabel\n1\t"Subject: a\nb"\tham\n2\t"c\nd"\tspam\n',
        'ham,"Subject: re\nfrom: a@example.com\nto: b"\nspam,win\n',
        'label,text\nloan,one\n"loan, title loan",two\n',
    ],
)
def test_valid_tables_resembling_malformed_input_are_accepted(content):
    write_files({"data": content})
    assert len(list(read_corpus("data"))) == 2


def test_long_cell_is_read_completely_and_csv_field_limit_is_restored():
    text, original_limit = "word " * 60_000, csv.field_size_limit()
    write_files(
        {"t.csv": f"label,text\nham,{text}\n", "t.json": json.dumps([{"text": text, "label": 1}] * 3)}
    )
    assert list(read_corpus(["t.csv", "t.json"])) == [(text, "ham"), *[(text, "1")] * 3]
    assert csv.field_size_limit() == original_limit


def test_skipped_rows_are_counted_by_reason():
    write_files({"t.csv": "My data\nlabel,text\n" + CSV + "\nham,\n,lost\n"})
    corpus = read_corpus("t.csv")
    assert list(corpus) == ROWS
    assert corpus.skipped == {"title rows": 1, "empty rows": 1, "with no text": 1, "with no label": 1}


@pytest.mark.parametrize(
    "content, error_pattern",
    [
        (b"PK\x03\x04" + bytes(40), "workbook"),
        (CSV.encode() + b"ham,caf\xe9\n", "data:5: .*--encoding"),
        (CSV.encode("utf-16-le"), "--encoding"),
        (CSV + 'ham,"never closed\nspam,win\n', "data:5: a quote"),
        (CSV + "the rest\n", "data:5: no ','"),
        ("greeting,hello there\norder,a pizza\norder,one burger\norder,two\n", "a header"),
        ("category,text,type\n" + format_rows('news,"{text}",{label}'), "--label-column"),
        (CSV + '"spam,ham",both\n', "data:5: several labels"),
        ("__label__a __label__b text\n", "data:1: several labels"),
        ('{"text": "hi", "label": ["a", "b"]}', "data:1: several labels"),
        (json.dumps(JSON_RECORDS, indent=1)[:-2], "invalid JSON"),
        ('{"text":' + "[" * 200_000, "nested too deeply"),
        ("label,text\n" + "".join(f"{i},some text\n" for i in range(30)), "nearly every value"),
        ("a,b,c\n" + format_rows('{label},"{text}","{text}"'), "--text-column one of: 'a', 'b', 'c'"),
        ("text,toxic,rude\n" + format_rows('"{text}",0,1'), "--label-column"),
        (b"\x1f\x8b\x08", "archive"),
        ("% notes\n\n@RELATION r\n@attribute text string\n@data\n'a, b',good\n", "ARFF"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), r"Outlook's \.msg"),
        (b"!BDN" + bytes(99), r"\.pst"),
        ("just some\nplain lines\n", "--lines"),
        ('{"text": ["h", "i"], "label": "a"}', "data:1: the text is a list"),
        ('{"text": ["h", "i"], "label": "a"}\n' * 2, "data:1: the text is a list"),
        ('{"text": "hi"}\n' * 1000 + '{"text": "hi", "label": "a"}', "values in the first 1,000 rows"),
        (
            '{"text": "hi", "lang": "en"}\n' * 1000 + '{"text": "hi", "label": "a"}',
            "data:1001: the key .label. first occurs",
        ),
        ("text,priority,team\n" + "hello,low,\n" * 1000 + "hi,low,sales\n", "which column is the label"),
        (json.dumps({"train": JSON_RECORDS, "test": JSON_RECORDS}), "several keys, such as 'train', 'test'"),
        (json.dumps({"v1": [label for _, label in ROWS], "v2": [text for text, _ in ROWS]}), "several keys"),
        ("id,date,text\n" + format_rows('{i},2020-01-01,"{text}"'), "no label column"),
        ("nr,sent,text\n" + format_rows('{i},3 May 2020 10:00,"{text}"'), "no label column"),
        ("text,channel,on time\n" + format_rows('"{text}",web,1'), "which column is the label"),
        ("nr,sent,text\n" + format_rows('{i},4-Jan,"{text}"'), "no label column"),
        ("nr,Order date,text\n" + format_rows('{i},45292,"{text}"'), "no label column"),
        ("label,Description,Comment\n" + format_rows('{label},"{text}",') + "ham,hi,seen\n", "--text-column"),
        ("label,Description,Content\n" + format_rows('{label},"{text}",text/plain'), "--text-column"),
        ("id,text\n" + format_rows('{i},"{text}"'), "no label column"),
        (
            "text,predicted,probability,unsure\n" + format_rows('"{text}",{label},0.912,false'),
            "no label column",
        ),
        (
            "posts\tseen\thamx\n" + format_rows("{text}\ttrue\t{label}x"),
            "which column is the label",
        ),
        (format_rows('"{text}",{label},0.9123,false'), "which column is the label"),
        (format_rows('"{text}",{label},{label},0.912,false'), "which column is the label"),
        (
            json.dumps({"text": dict.fromkeys(range(8000), "hi"), **dict.fromkeys(range(8000), {})}),
            "5,000 col",
        ),
        (
            "What did you think of it?,Is spam?\n" + "".join(f"hi {i},{'yn'[i % 2]}\n" for i in range(30)),
            "a header",
        ),
        (format_rows("{label} {text}"), "most lines have no tab"),
        ("a," * 5001 + "\n", "limit of 5,000 columns"),
        ("just some\nplain lines\n", "spam=data"),
        ("From: a@example.com\nSubject: hi\n\nhello", "spam=data"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_read_corpus_rejects_malformed_or_ambiguous_file_with_actionable_error(content, error_pattern):
    write_files({"data": content})
    with pytest.raises(NaiveBayesError, match=error_pattern):
        list(read_corpus("data"))


def test_explicit_options_resolve_ambiguous_table():
    write_files({"t.csv": ("é,B,c\n" + format_rows('{label},other words,"{text}"')).encode("utf-16")})
    assert list(read_corpus("t.csv", "utf-16", text_column=3, label_column="É")) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Price:\n1,5 Euro",
        "Menu:\nham, eggs",
        "a\nspam,b",
        "[...]",
        "[]",
        '{"a": 1}',
        "x __label__y",
        "a|b;c\td",
    ],
)
@pytest.mark.parametrize("header", [[], [("text", "label")]])
def test_valid_table_is_accepted_regardless_of_cell_content(text, header):
    rows = [(text, "ham"), *ROWS, (text, "spam")]
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows(header + rows)
    write_files({"t.json": json.dumps([{"label": label, "text": text} for text, label in rows])})
    assert list(read_corpus("t.csv")) == list(read_corpus("t.json")) == rows


@pytest.mark.parametrize(
    "content, expected",
    [
        ('ham,"say "hi" now"\nspam,win\n', [('say hi" now"', "ham"), ("win", "spam")]),
        ('"ham","open""\n"spam","win"\n', [('open"', "ham"), ("win", "spam")]),
        ('"text"\t"label"\n"1"\t"say \\"hi\\" now"\t"a"\n', [('say "hi" now', "a")]),
        (
            "text,label\nhello,ham,a note\nwin,spam\nhi,ham\nlater\n",
            [("hello", "ham"), ("win", "spam"), ("hi", "ham")],
        ),
        ("label,text\nSPAM,a\nspam,b\nspam,c\n", [("a", "spam"), ("b", "spam"), ("c", "spam")]),
        ('{"a": ["one", "two"], "b": ["three"]}', [("one", "a"), ("two", "a"), ("three", "b")]),
        (
            '{"x": [{"tag": "a", "say": ["one", "two"]}, {"tag": "b", "say": ["three"]}]}',
            [("one", "a"), ("two", "a"), ("three", "b")],
        ),
        ('{"text": "one", "label": ["a"], "spans": [{"at": 1}]}', [("one", "a")]),
        ('{"text": NaN, "label": 1}\n{"text": 5.0, "label": true}', [("5.0", "true")]),
    ],
)
def test_irregular_table_yields_expected_documents(content, expected):
    write_files({"data": content})
    assert list(read_corpus("data")) == expected


@pytest.mark.parametrize("header", ["", "label\ttext\n"])
def test_label_containing_comma_is_preserved(header):
    labels = ["Home, Garden", "Garden, Tools", "Home, Kitchen"] * 2
    write_files(
        {
            "t.txt": header
            + "".join(f"{label}\t{'word ' * (9 + index)}\n" for index, label in enumerate(labels))
        }
    )
    assert [label for _, label in read_corpus("t.txt")] == labels


def test_explicit_label_column_disables_multi_label_check():
    write_files({"t.csv": CSV + '"spam,ham",both\n'})
    assert list(read_corpus("t.csv", label_column=1))[-1] == ("both", "spam,ham")


def test_multiple_text_columns_are_joined_as_header_and_body():
    write_files({"t.csv": "subject,label,body\nHi,ham,at noon\n,spam,win\n"})
    assert list(read_corpus("t.csv", text_column=["Subject", 3])) == [
        ("subject: Hi\n\nat noon", "ham"),
        ("subject: \n\nwin", "spam"),
    ]


def test_gzipped_table_is_decompressed():
    write_files({"d/t.csv.gz": gzip.compress(CSV.encode()), "d/ham/a.txt": "hello"})
    assert list(read_corpus("d")) == [*ROWS, ("hello", "ham")]


PREDICTION_COLUMNS = ["predicted", "probability", "unsure"]


def append_predictions(content, path="t.csv", encoding="utf-8", prediction=("P", 0.9876, False), columns=()):
    """Write content to path, append prediction to every row, and return the bytes written to "out"."""
    write_files({path: content})
    added_columns = [*PREDICTION_COLUMNS, "predicted_2", "probability_2"][: len(prediction)]
    with naive_bayes._open_input(path) as input_stream, open("out", "wb") as output_stream:
        options = naive_bayes._validate_reader_options(encoding, False, columns)
        table = naive_bayes._open_table(input_stream, path, options, requires_labels=False)
        if table:
            writer = naive_bayes._TableWriter(table, encoding, added_columns)
            output_stream.writelines(writer.encode_lines(writer.format_rows(repeat(prediction), prediction)))
    return Path("out").read_bytes()


@pytest.mark.parametrize(
    "content, expected",  # H is a placeholder for PREDICTION_COLUMNS, and V for the prediction cells.
    [
        ('id,text\r\n"007","a,\r\nb"\r\n2,\r\n', 'id,text,H\r\n"007","a,\r\nb",V\r\n2,,V\r\n'),
        ("\ufefftext;id\rhello;1\rbye;2", "\ufefftext;id;H\rhello;1;V\rbye;2;V"),
        ("My export\n\nid,text\n1\n\n,\n2,a,b\n", "My export\n\nid,text,,H\n1,,,V\n\n,,,V\n2,a,b,V\n"),
        ("text\na;b\nc;d\n", "text,H\na;b,V\nc;d,V\n"),
        ('see you soon\nwin cash\n""\n', 'see you soon,V\nwin cash,V\n"",V\n'),
        ('ham\tsay "hi"\nspam\t"open\n', 'ham\tsay "hi"\tV\nspam\t"open\tV\n'),
        ('"ham","open""\n"spam","win"\n', '"ham","open""",V\n"spam","win",V\n'),
        ('"text" "n"\n"1" "a b" 5\n"2" "c" 6\n', '"" "text" "n" H\n"1" "a b" 5 V\n"2" "c" 6 V\n'),
        ("text,probability\nhello,5\n", "text,probability,H\nhello,5,V\n"),
        ("text,predicted,unsure,probability,predicted_2,label\nhi,a,1,1,b,c\n", "text,H,label\nhi,V,c\n"),
        ("text,actual,predicted\nhi,100,120\n", "text,actual,predicted,H\nhi,100,120,V\n"),
        ("text,probability,unsure\nhi,80%,yes\n", "text,probability,unsure,H\nhi,80%,yes,V\n"),
        ("1,hi you,0.912,spam\n2,see you,0.104,ham\n", "1,hi you,0.912,spam,V\n2,see you,0.104,ham,V\n"),
        ("text;by;%;paid\nhi;ann;0.250;true\n", "text;by;%;paid;H\nhi;ann;0.250;true;V\n"),
        ("Al,Where is my order\nBo,I want it back\n", "Al,Where is my order,V\nBo,I want it back,V\n"),
        ("Got your message\nsee you\n", "Got your message,V\nsee you,V\n"),
        ("T0,Call me later\nT1,see you then\n", "T0,Call me later,V\nT1,see you then,V\n"),
        ("text,predicted,probability_1\nhi,1,2\n", "text,predicted,probability_1,H\nhi,1,2,V\n"),
        ("text,probability,predicted,probability.1,unsure\nhi,5,a,1,true", "text,probability,H\nhi,5,V"),
        ("Review text\nsee you\nwin cash\n", "Review text,H\nsee you,V\nwin cash,V\n"),
        ("What they said,Our team\nsee you,\nwin,\n", "What they said,Our team,H\nsee you,,V\nwin,,V\n"),
        ("id,text\n1,hi\nid,text\n", "id,text,H\n1,hi,V\nid,text,H\n"),
        ("id;text\n1;hi you\n2\n3\n", "id;text;H\n1;hi you;V\n2;;V\n3;;V\n"),
        ("id,text\n1,hi, you\n2,ok, bye\n", "id,text,,H\n1,hi, you,V\n2,ok, bye,V\n"),
        ("Nachricht\nbis bald\nhallo du\n", "Nachricht,H\nbis bald,V\nhallo du,V\n"),
        (
            "ask;say\nwho is it;it is me as it ever was and will be\n",
            "ask;say;H\nwho is it;it is me as it ever was and will be;V\n",
        ),
        ("1/1/26,corner shop,cash\n2/1/26,tea room,\n", "1/1/26,corner shop,cash,V\n2/1/26,tea room,,V\n"),
        ("Nr,Nachricht\n1,bis bald\n2,hallo\n", "Nr,Nachricht,H\n1,bis bald,V\n2,hallo,V\n"),
        ("some long text,keep0,0.025,true\n" * 2, "some long text,keep0,0.025,true,V\n" * 2),
        ("\ufeff\ufeff\ntext\n", "\ufeff\ufeff\ntext,H\n"),
        ("", ""),
    ],
)
def test_output_table_preserves_input_and_adds_one_prediction_per_row(content, expected):
    for placeholder, cells in ("H", PREDICTION_COLUMNS), ("V", ["P", "0.9876", "false"]):
        # The character before the placeholder is the delimiter, and is repeated before each cell.
        replacement = "".join(rf"\g<1>{cell}" for cell in cells)
        expected = re.sub(f"(.){placeholder}", replacement, expected)
    output = append_predictions(content)
    assert output.decode() == expected
    if "unsure" in expected:  # Existing prediction columns are detected only by their header names.
        reclassified = append_predictions(output, prediction=("Q", 0.5, True, "R", 0.25))
        assert append_predictions(reclassified) == output


@given(
    st.lists(st.lists(st.text('ab ,;\t"\r\n', max_size=6), max_size=4), max_size=6), st.sampled_from(",;\t")
)
def test_output_table_preserves_every_cell(generated_rows, delimiter):
    rows = [["id", "text"]]
    rows += [[str(index), "some words"] for index in range(20)]
    rows += [["1", *row] for row in generated_rows]
    with open("in.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    append_predictions(Path("in.csv").read_bytes())
    with open("out", newline="") as file:
        output_rows = list(csv.reader(file, delimiter=delimiter))
    assert len(output_rows) >= len(rows)
    for input_row, output_row in zip(rows, output_rows):
        assert output_row[: len(input_row)] == input_row
        assert output_row[-1] in ("unsure", "false")


def test_cells_beyond_sampled_width_follow_prediction_columns():
    output = append_predictions("id,text\n" + "1,hello\n" * 1000 + "2,hi,extra\n")
    assert output.endswith(b"2,hi,P,0.9876,false,extra\n")


@pytest.mark.parametrize(
    "actual_encoding, declared_encoding",
    [
        ("cp1252", "cp1252"),
        ("utf-16-le", "utf-16"),
        ("utf-16-be", "utf-16"),
        ("utf-16-le", "utf-16-le"),
        ("utf-8", "utf-8-sig"),
    ],
)
def test_output_table_preserves_encoding(actual_encoding, declared_encoding):
    bom = "\ufeff" if declared_encoding == "utf-16" else ""
    output = append_predictions(f"{bom}text\ncafé\n".encode(actual_encoding), encoding=declared_encoding)
    assert output.decode(actual_encoding) == f"{bom}text,predicted,probability,unsure\ncafé,P,0.9876,false\n"


def test_table_writer_rejects_unencodable_label():
    with pytest.raises(NaiveBayesError, match="save the table as UTF-8"):
        append_predictions("text\nhi\n", encoding="cp1252", prediction=("да", 0.5, True))


@pytest.mark.parametrize(
    "label, expected_cell",
    [("=1+1", "'=1+1"), ("@a", "'@a"), ("-2+3", "'-2+3"), (" +a", "' +a"), ("-1", "-1"), ('a,"b', '"a,""b"')],
)
def test_predicted_label_is_escaped_against_formula_injection(label, expected_cell):
    output = append_predictions("text\nhi\n", prediction=(label, 1.0, True))
    assert output.decode().endswith(f"hi,{expected_cell},1.0000,true\n")
    write_files({"t.csv": f"text,label\nhi,{expected_cell}\n"})
    assert [parsed_label.lstrip("' ") for _, parsed_label in read_corpus("t.csv")] == [label.strip()]


@pytest.mark.parametrize(
    "content", ['{"T1": {"text": "hi", "n": 1}}', '{"text": {"T1": "hi"}, "n": {"T1": 1}}']
)
def test_keyed_json_rows_preserve_keys_as_ids(content):
    assert append_predictions(content, "t.json").startswith(b'{"id": "T1", "text": "hi", "n": 1, "predicted"')


def test_json_input_is_written_as_json_lines_with_values_unchanged():
    row = '{"text": "é\\ud800", "n": [1.10, 1e999, {"a": null}], "id": 12345678901234567890123'
    prediction_suffix = ', "predicted": "P", "probability": 0.9876, "unsure": false}\n'
    output = append_predictions(f'[{row}}},\n {{"probability": 2}}]', "t.json")
    assert output.decode() == row + prediction_suffix + '{"input_probability": 2' + prediction_suffix

    colliding_keys = '{"text": "a", "unsure": 1, "input_unsure": 2}'
    record = json.loads(append_predictions(colliding_keys, "t.json"))
    assert (record["input_input_unsure"], record["input_unsure"]) == (1, 2)

    reclassified = append_predictions(output, "t.json", prediction=("Q", 0.5, True, "R", 0.25))
    assert append_predictions(reclassified, "t.json") == output


@pytest.mark.parametrize(
    # An unnamed, sparsely filled label column must be selected with label_column.
    "header, row_template, label_column",
    [
        ("id,text,label\n", "{i},{text},{label}\n", None),
        ("Nr;Nachricht;Etikett\n", "{i};{text};{label}\n", None),
        ("", '{{"Satz": "{text}", "Art": "{label}"}}\n', None),
        ("id,text,\n", "{i},{text},{label}\n", 3),
        ("", "{label},{text}\n", 1),
        ("", "{text}\t{label}\n", 2),
        ("", "{i},{text},{label}\n", 3),
    ],
)
@pytest.mark.parametrize("labelled_indices", [range(60), range(2440, 2500), range(7, 2500, 83)])
def test_partially_labelled_table_yields_original_labels_before_and_after_classify(
    header, row_template, label_column, labelled_indices
):
    content = header
    expected = []
    for index, (text, _) in enumerate(generate_documents({"x": 2500}, length=4)):
        label = f"kind{index % 10}" if index in labelled_indices else ""
        content += row_template.format(i=index, text=text, label=label)
        if label:
            expected.append((text, label))
    append_predictions(content, "t.txt", prediction=("kind1", 0.75, True, "kind2", 0.125))
    for path in "t.txt", "out":
        # In the input table, a label column that precedes the text column is inferred.
        if label_column and (label_column > 1 or path == "out"):
            with pytest.raises(NaiveBayesError, match=f"--label-column one of: .*{label_column}"):
                list(read_corpus(path))
        assert list(read_corpus(path, label_column=label_column)) == expected


def test_label_column_selects_json_key_absent_from_sampled_rows():
    write_files({"t.jsonl": '{"text": "hi"}\n' * 1000 + '{"text": "win", "Team": "sales"}'})
    assert list(read_corpus("t.jsonl", label_column="team")) == [("win", "sales")]


def test_long_column_name_is_detected_as_header():
    header = "Sent,Is there anything else that you would like to tell us about your visit today?,Topic"
    documents = generate_documents({"food": 20, "staff": 20})
    rows = [f"2026/03/01 9:{index:02}:00 AM,{text},{label}" for index, (text, label) in enumerate(documents)]
    output = append_predictions("\n".join([header, *rows]))
    assert output.startswith(header.encode() + b",predicted,")
    assert list(read_corpus("t.csv")) == list(read_corpus("out")) == documents


@pytest.mark.parametrize("title", ["", "Our tickets,\n"])
def test_header_is_detected_above_many_rare_labels(title):
    documents = generate_documents({f"kind{i}": 1 if i % 2 else 4 for i in range(40)})
    rows = [f"{label},{text}\n" for text, label in documents]
    write_files({"t.csv": title + "Assigned team,What they wrote\n" + "".join(rows)})
    assert list(read_corpus("t.csv")) == documents


def test_partially_labelled_table_is_read_when_text_equals_label():
    documents = [*generate_documents({"yes": 5, "no": 5}), ("yes", "yes")]
    write_files({"t.csv": "".join(f"{text},{label}\nnot done {text},\n" for text, label in documents)})
    assert list(read_corpus("t.csv", label_column=2)) == documents


def test_classify_reads_table_without_label_column(model_file):
    write_files({"t.csv": "Title\nid,subject,body\n1,Hi,at noon\n\n2,Win,cash\n"})
    output = capture_stdout(
        "classify", "--json", "--file", "t.csv", "--text-column", "subject", "--text-column", 3
    )
    records = [json.loads(line) for line in output.splitlines()]
    model = NaiveBayes.load(model_file)
    assert [(record["source"], record["probability"]) for record in records] == [
        ("t.csv:3", model.classify("subject: Hi\n\nat noon").probability),
        ("t.csv:5", model.classify("subject: Win\n\ncash").probability),
    ]


@pytest.mark.parametrize("header, column", [("label,text\n", "label"), ("v1,v2\n", "v1"), ("", 1)])
def test_explicit_label_column_allows_many_distinct_labels(header, column):
    documents = [(f"some words {'x' * (i % 9)}y", f"kind{i % 2000}") for i in range(4000)]
    write_files({"t.csv": header + "".join(f"{label},{text}\n" for text, label in documents)})
    assert list(read_corpus("t.csv", label_column=column)) == documents


@pytest.mark.parametrize("comma", [", ", ","])
@pytest.mark.parametrize("labels", [("ham", "spam"), ("home", "work")])
def test_pipe_delimiter_is_detected_when_every_row_contains_comma(labels, comma):
    documents = [(f"Hi{comma}lunch at noon", labels[0])] * 3 + [(f"Win{comma}cash now", labels[1])] * 3
    write_files({"t.txt": "".join(f"{label}|{text}\n" for text, label in documents)})
    assert list(read_corpus("t.txt")) == documents
