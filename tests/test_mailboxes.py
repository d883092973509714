"""Splitting an mbox by Content-Length, and skipping messages by X-Gmail-Labels."""

import pytest

from naive_bayes import NaiveBayes, read_corpus
from tests.helpers import ENVELOPE, build_numbered_message, run_command, write_files

QUOTED_MESSAGE = b"forwarded below\n\n" + ENVELOPE + b"From: c@example.com\nSubject: inner\n\nquoted\n"


def build_mbox_entry(number, body=b"hello\n", header=""):
    """Return an envelope line, a message with an optional additional header, and a blank line."""
    header_lines = [header, "From: a@example.com", f"Message-ID: <{number}@example.com>"]
    return ENVELOPE + "\n".join(filter(None, header_lines)).encode() + b"\n\n" + body + b"\n"


def build_takeout_mbox(*gmail_labels):
    """Return an mbox with one message for each value of X-Gmail-Labels."""
    return b"".join(
        build_mbox_entry(number, f"body{number}\n".encode(), f"X-Gmail-Labels: {value}")
        for number, value in enumerate(gmail_labels)
    )


def read_last_words(corpus):
    """Return the last word of each document."""
    return [text.split()[-1] for text, _ in corpus]


@pytest.mark.parametrize("index", [0, 1, 2])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("filler_line_count", [0, 10_000])
def test_content_length_keeps_unescaped_envelope_in_body(index, newline, filler_line_count):
    body = b"filler line\n" * filler_line_count + QUOTED_MESSAGE
    length = len(body.replace(b"\n", newline))
    entries = [build_mbox_entry(1), build_mbox_entry(2)]
    entries.insert(index, build_mbox_entry(3, body, f"Content-Length: {length}"))
    write_files({"inbox": b"".join(entries).replace(b"\n", newline)})
    expected_words = ["hello", "hello"]
    expected_words.insert(index, "quoted")
    assert read_last_words(read_corpus("ham=inbox")) == expected_words


@pytest.mark.parametrize("length", ["0", "3", "40", "150", "99999", "9" * 30, "-1", "six", ""])
def test_wrong_content_length_hides_no_message(length):
    first_entry = build_mbox_entry(0, header=f"Content-Length: {length}")
    write_files({"inbox": first_entry + build_mbox_entry(1) + build_mbox_entry(2)})
    assert read_last_words(read_corpus("ham=inbox")) == ["hello"] * 3


def test_content_length_that_spans_message_with_own_content_length_is_ignored():
    second_entry = build_mbox_entry(1, header="Content-Length: 6")
    first_entry = build_mbox_entry(0, header=f"Content-Length: {6 + len(second_entry)}")
    write_files({"inbox": first_entry + second_entry + build_mbox_entry(2)})
    assert read_last_words(read_corpus("ham=inbox")) == ["hello"] * 3


@pytest.mark.parametrize(
    "label, expected_words",
    [
        ("ham", ["body0", "body3"]),
        ("work", ["body0", "body3"]),
        ("spam", ["body1", "body2"]),
        ("Junk", ["body1", "body2"]),
    ],
)
def test_message_is_skipped_and_counted_if_gmail_spam_label_disagrees(label, expected_words):
    write_files({"all.mbox": build_takeout_mbox("Inbox", "Spam", "Unread,\n Spam", "Spam reports,Not Spam")})
    corpus = read_corpus(f"{label}=all.mbox")
    assert read_last_words(corpus) == expected_words
    [(reason, skipped_count)] = corpus.skipped.items()
    assert "Gmail" in reason and skipped_count == 2


@pytest.mark.parametrize("label, expected_word", [("ham", "body0"), ("spam", "body1")])
def test_gmail_trash_label_counts_as_deleted(label, expected_word):
    write_files({"all.mbox": build_takeout_mbox("Inbox", "Spam", "Trash,Opened", "Spam,Trash")})
    corpus = read_corpus(f"{label}=all.mbox")
    assert read_last_words(corpus) == [expected_word]
    assert corpus.skipped["messages marked deleted"] == 2


@pytest.mark.parametrize(
    "content",
    [
        b"X-Gmail-Labels: Spam,Trash\n" + build_numbered_message(1),
        build_mbox_entry(1, b"X-Gmail-Labels: Spam\nhello\n"),
    ],
    ids=["outside_mbox", "in_body"],
)
def test_gmail_labels_outside_mbox_headers_are_ignored(content):
    write_files({"inbox": content})
    assert read_last_words(read_corpus("ham=inbox")) == ["hello"]


def test_learn_skips_gmail_spam_and_classify_reads_it():
    write_files({"all.mbox": build_takeout_mbox("Inbox", "Spam", "Sent")})
    assert b"skipped 1 " in run_command("learn", "ham", "--file", "all.mbox").stderr
    assert NaiveBayes.load("model.json").summary().documents == {"ham": 2}
    assert len(run_command("classify", "--file", "all.mbox").stdout.splitlines()) == 3


def test_train_on_small_mailboxes_does_not_suggest_lines_flag():
    write_files({"a.mbox": build_mbox_entry(1) + build_mbox_entry(2), "b.mbox": build_mbox_entry(3)})
    assert b"--lines" not in run_command("train", "ham=a.mbox", "spam=b.mbox").stderr
