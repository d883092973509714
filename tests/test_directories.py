"""Reading files, mail stores and label directories."""

import gzip
import os
import re
import shutil
from pathlib import Path

import pytest

import naive_bayes
from naive_bayes import NaiveBayesError, mail_text, read_corpus
from tests.helpers import (
    BASE64,
    CSV,
    ENVELOPE,
    HTML,
    QUOTED,
    RANDOM_BYTES,
    ROWS,
    build_message,
    build_multipart,
    requires_posix,
    save_to_bytes,
    write_files,
)


def build_emlx(raw_message, flags=1):
    """Wrap raw_message in Apple Mail's .emlx format. Bit 1 of flags (value 2) marks it as deleted."""
    properties = f"<plist><dict><key>flags</key>\n<integer>{flags}</integer></dict></plist>\n"
    return b"%-10d\n%s<?xml version='1.0'?>\n%s" % (len(raw_message), raw_message, properties.encode())


def read_last_words(path, **options):
    """Return the last word of each document under path, and the number of skipped entries."""
    corpus = read_corpus(f"ham={path}", **options)
    return [text.split()[-1] for text, _ in corpus], sum(corpus.skipped.values())


@pytest.mark.parametrize(
    "raw_message",
    [
        build_message("one\nFrom here\n>From there", "Message-ID: <1@a>", "To: a,\n b"),
        build_message("caf=E9 mo=\nney=\n", QUOTED),
        build_multipart(f"{BASE64}\n\nd2lu", f"{HTML}\n\n<p>a\nb"),
        build_message(""),
    ],
    ids=range(4),
)
def test_message_text_is_independent_of_storage_format(raw_message):
    with_status = raw_message.replace(b"\n\n", b"\nStatus: RO\nX-Keywords: a\nContent-Length: 9\n\n", 1)
    escaped_message = re.sub(rb"\n(>*From )", rb"\n>\1", with_status)
    mbox = (ENVELOPE + escaped_message + b"\n\n") * 2
    with_verdict = b"".join(naive_bayes._set_verdict_header(ENVELOPE + raw_message, b"ham"))
    variants = [raw_message, with_status, raw_message + b"\n\n", with_verdict, mbox]
    variants += [variant.replace(b"\n", newline) for variant in variants for newline in (b"\r\n", b"\r")]
    variants += [build_emlx(raw_message), gzip.compress(raw_message), gzip.compress(mbox)]
    write_files({f"d/{index}": variant for index, variant in enumerate(variants)})
    expected_count = len(variants) + 4  # Each of the four mbox variants contains a second message.
    assert [text for text, _ in read_corpus("ham=d")] == [mail_text(raw_message)] * expected_count


def test_label_directories_yield_documents_from_files_mboxes_and_maildirs():
    mbox = ENVELOPE + build_message("one\nFrom here on\n>From there\n\n") + ENVELOPE + build_message("two")
    ignored_paths = [
        ".DS_Store",
        "README.md",
        "spam/.DS_Store",
        "ham/box/dovecot-uidlist",
        "ham/box/tmp/3",
        "x.txt",
        "ham/,2",
        "ham/popstate.dat",
    ]
    write_files({f"d/{path}": "ignored" for path in ignored_paths})
    write_files({"d/spam/2026/a.txt": "win", "d/spam/junk": mbox})
    write_files({"d/ham/box/cur/1": build_message("3"), "d/ham/box/new/2": build_message("4")})
    corpus = read_corpus(["d", "Ham=d/x.txt"])
    documents = [(text.split("example.com\n")[-1], label) for text, label in corpus]
    expected_spam = [(text, "spam") for text in ("one\nFrom here on\nFrom there", "two", "win")]
    assert documents == [("3", "ham"), ("4", "ham"), *expected_spam, ("ignored", "ham")]


@pytest.mark.parametrize("prefix", [b"", b"\n", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("envelope", [ENVELOPE, b"From \r\n", b"From - \n", ENVELOPE + b">From x\n"])
def test_mbox_is_split_only_at_message_boundaries(prefix, envelope):
    body_suffix = "\nFrom London\nPrice: 5\n\nFrom Monday we open at 9:30\nNote: bring ID\n\n"
    messages = [envelope + build_message("word " * (index % 97) + body_suffix) for index in range(2000)]
    write_files({"box": prefix + b"".join(messages)})
    assert len(list(read_corpus("spam=box"))) == 2000


@pytest.mark.parametrize(
    "header, is_deleted",
    [
        ("Status: RO", False),
        ("Status: DELIVERED", False),
        ("Status: ROD", True),
        ("X-Status: AF", False),
        ("X-Status: D", True),
        ("X-Mozilla-Status: 0001", False),
        ("X-Mozilla-Status: 1009", True),
        ("X-Mozilla-Status2: 00800000", False),
        ("X-Mozilla-Status2: 00200000", True),
        ("X-IMAP: 1 2", True),
        ("\nX-Status: D", False),
    ],
)
def test_mbox_reader_skips_deleted_messages(header, is_deleted):
    write_files(
        {
            "box": ENVELOPE + build_message("one\n\n", header) + ENVELOPE + build_message("two"),
            "alone": build_message("one", header),
        }
    )
    assert read_last_words("box") == ((["two"], 1) if is_deleted else (["one", "two"], 0))
    assert read_last_words("alone") == (["one"], 0)


def test_maildir_reader_reads_only_undeleted_messages_in_cur_and_new():
    skipped_paths = "cur/2;2,ST cur/3!2,Ta Junk/cur/4 .Trash/cur/5 sieve/a.sieve xapian/index uidvalidity"
    write_files({f"box/{name}": build_message("other") for name in skipped_paths.split()})
    write_files(
        {
            "box/cur/1.T;2,St": build_message("one"),
            "box/new/6": gzip.compress(build_message("two")),
            "box/tmp/7": build_message("x"),
        }
    )
    assert read_last_words("box") == (["one", "two"], 7)
    with pytest.raises(NaiveBayesError, match="a Maildir has no label"):
        list(read_corpus("box"))


@pytest.mark.parametrize("lines", [False, True])
def test_apple_mail_reader_skips_attachments_and_deleted_messages(lines):
    data_directory = "In.mbox/1F/Data"
    write_files(
        {
            f"{data_directory}/Messages/1.emlx": build_emlx(build_message("d2lu", BASE64)),
            f"{data_directory}/Messages/2.emlx": build_emlx(build_message("x"), 3),
        }
    )
    write_files(
        {f"{data_directory}/Attachments/1/2/a.pdf": "%PDF-", f"{data_directory}/Messages/1.2.emlxpart": "x"}
    )
    write_files(
        {
            "In.mbox/Info.plist": "x",
            "In.mbox/Junk.mbox/2A/Data/Messages/3.emlx": build_emlx(build_message("x")),
        }
    )
    assert read_last_words("In.mbox", lines=lines) == (["win"], 5)


@requires_posix
def test_pipes_broken_links_and_removed_files_are_skipped_and_counted():
    write_files({"d/1": "one", "d/2": "two", "d/3": "three", "d/sub/4": "four"})
    os.mkfifo("d/pipe")
    os.symlink("nowhere", "d/link")
    corpus = read_corpus("ham=d")
    assert next(corpus) == ("one", "ham")
    os.rename("d/2", "d/renamed")
    shutil.rmtree("d/sub")
    assert list(corpus) == [("three", "ham")]
    assert corpus.skipped == {"pipes, devices or broken links": 2, "files that vanished": 2}


@pytest.mark.parametrize(
    "content, error_pattern",
    [(None, "cannot read"), (gzip.compress(RANDOM_BYTES)[:99], "damaged"), (b"\x1f\x8bx" * 9, "damaged")],
    ids=range(3),
)
def test_read_corpus_rejects_missing_or_corrupt_file(content, error_pattern):
    write_files({"file": content} if content else {})
    with pytest.raises(NaiveBayesError, match=f"file: .*{error_pattern}"):
        read_last_words("file")


@pytest.mark.parametrize("content", ["one\ntwo\n", "one\r\ntwo", "one\rtwo\r", "a\rone\ntwo\n"])
def test_lines_option_splits_text_files_but_not_messages(content):
    write_files({"d/a.txt": content, "d/box": ENVELOPE + build_message("three\nfour\n")})
    assert read_last_words("d", lines=True) == (["one", "two", "four"], 0)


@pytest.mark.parametrize(
    "parent_names, child_names", [("train test", "x y"), ("part1 part2", "spam ham"), ("only", "x y")]
)
def test_read_corpus_suggests_subdirectory_for_nested_labels(parent_names, child_names):
    write_files(
        {
            f"d/{parent}/{child}/1.txt": "text"
            for parent in parent_names.split()
            for child in child_names.split()
        }
    )
    with pytest.raises(NaiveBayesError, match="pass the path d."):
        list(read_corpus("d"))


@pytest.mark.parametrize(
    "paths", [["spam=d/spam", "ham=d/ham"], ["d"], ["ham=a.txt", "ham=d/ham"], ["ham=b.txt"]]
)
def test_read_corpus_rejects_labelled_path_without_documents(paths):
    write_files({"d/spam/1.txt": "win", "d/ham/.hidden": "x", "a.txt": "hello", "b.txt": " "})
    with pytest.raises(NaiveBayesError, match="(ham|b.txt): no ham documents"):
        list(read_corpus(paths))


def test_model_files_in_corpus_are_skipped_and_counted(tiny_model):
    write_files(
        {
            "d/t.csv": CSV,
            "d/model.json": save_to_bytes(tiny_model),
            "ham/model.json": save_to_bytes(tiny_model),
            "ham/a.txt": "hi",
        }
    )
    corpus = read_corpus(["d", "ham=ham"])
    assert list(corpus) == [*ROWS, ("hi", "ham")]
    assert corpus.skipped == {"model files": 2}


def test_source_is_location_of_last_yielded_document():
    write_files({"t.csv": 'label,text\nham,"a\nb"\nspam,c\n', "a.txt": "d"})
    corpus = read_corpus(["t.csv", "ham=a.txt"])
    assert [corpus.source for _ in corpus] == ["t.csv:2", "t.csv:4", "a.txt"]


@requires_posix
@pytest.mark.parametrize(
    "path, mode, expected_mode",
    [("d/t.csv", 0o444, 0o644), ("d/t.csv", 0o600, 0o600), ("d/ham/x/1", 0o640, 0o640)]
    + [("d", 0o700, 0o600), ("d/ham/x", 0o750, 0o640), ("d/ham", 0o744, 0o600), (".", 0o700, 0o644)],
)
def test_mode_for_applies_most_restrictive_source_permissions(path, mode, expected_mode):
    write_files({"d/t.csv": CSV, "d/ham/x/1": "hello"})
    for entry in [Path("d"), *Path("d").rglob("*")]:
        entry.chmod(0o755)
    os.chmod(path, mode)
    os.symlink("d/ham/x/1", "link")
    for paths in "d", ["d/t.csv", "ham=d/ham/x/1"], ["d/t.csv", "ham=link"]:
        corpus = read_corpus(paths)
        list(corpus)
        assert corpus.mode_for("model.json") == expected_mode


def test_read_corpus_rejects_split_names_as_labels():
    write_files({f"d/{split}/1.txt": "text" for split in ("train", "valid", "test")})
    with pytest.raises(NaiveBayesError, match="LABEL=PATH"):
        list(read_corpus("d"))


@pytest.mark.parametrize("directories", ["only/x", "old/spam old/ham notes", "a/x a/y b/x b/y c"])
def test_read_corpus_rejects_partially_nested_label_directories(directories):
    write_files({f"d/{directory}/1.txt": "text" for directory in directories.split()})
    with pytest.raises(NaiveBayesError, match="nested subdirectories"):
        list(read_corpus("d"))
