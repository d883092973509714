"""Extracting text from raw mail messages."""

import base64
import binascii
import email.policy
import re
from email.message import EmailMessage

import pytest
from hypothesis import given
from hypothesis import strategies as st

import naive_bayes
from naive_bayes import NaiveBayes, mail_text, tokenize
from tests.helpers import (
    BASE64,
    ENVELOPE,
    FLOWED,
    FORWARD,
    HTML,
    MULTIPART,
    QUOTED,
    RANDOM_BYTES,
    build_message,
    build_multipart,
    encode_base64,
    measure_peak_memory,
)


def encode_as_latin1_str(text, codec):
    """Encode text with codec, and return the bytes as the Latin-1 str that build_message() accepts."""
    return text.encode(codec).decode("latin-1")


def extract_body_words(raw_message):
    """Return the words of mail_text(raw_message) that follow the header lines."""
    return re.sub(r"\A([a-z-]+: .*\n?)+", "", mail_text(raw_message)).split()


@pytest.mark.parametrize(
    "raw_message, expected_text, excluded_text",
    [
        (build_message("", "To: =?utf-8?B?Y2Fmww==?=\n =?utf-8?Q?=A9_x?= y"), "café x y", "=?"),
        (build_message("d2luIGNh\nc2g", BASE64), "win cash", "d2lu"),
        (build_message("d2lu IGNh\nc2 g= ", BASE64), "win cash", "d2lu"),
        (build_message("d2lu\n-- \nlist footer", BASE64), "win\n-- \nlist footer", "d2lu"),
        (build_message("not encoded at all", BASE64), "not encoded at all", "\ue0b6"),
        (
            build_message("ca=\nf=E9 mo= \t\nney", QUOTED, "Content-Type: text/plain; charset=latin1"),
            "café money",
            "=E9",
        ),
        (
            build_message("caf\xe9 \xc9", "Content-Type: text/plain; charset=x-made-up"),
            "caf\ue0e9 \ue0c9",
            "\ufffd",
        ),
        (build_message("still read", 'Content-Type: text/plain; charset="\0"'), "still read", "\ufffd"),
        (build_message("a-\\x41", "Content-Type: text/plain; charset=unicode_escape"), "a-\\x41", "\ufffd"),
        (
            build_message("mo \nney  \nnow\n> a \n> b \nc\n-- \nme", FLOWED),
            "money now\n> ab \nc\n-- \nme",
            "mo ",
        ),
        (build_message("two \nwords", "Content-Type: text/plain; format=flowed"), "two \nwords", "twowords"),
        (build_message("<!-- <script>never closed &#" + "9" * 5000, HTML), "never closed", "<script>"),
        (build_message("<meta charset=koi8-r>\xc4\xc1<!--[if !mso]><!-->", HTML), "да", "mso"),
        (build_message("<meta charset=utf-16>caf\xc3\xa9", HTML), "café", "meta"),
        (
            build_multipart(f"Content-Type: image/png; name*=utf-8''%C3%A9.png\n{BASE64}\n\nd2lu"),
            ": é.png",
            "win",
        ),
        (
            build_multipart("Content-Disposition: inline; filename*=utf-8''new; filename=old\n"),
            ": new",
            "old",
        ),
        (build_multipart('Content-Disposition: inline; filename*1="b.c"; filename*0=a\n'), ": ab.c", "b.ca"),
        (
            build_multipart(f"Content-Disposition: attachment; filename=a.txt\n{BASE64}\n\nd2lu"),
            "win",
            "d2lu",
        ),
        (build_multipart(f"{HTML}\nContent-Disposition: attachment\n\n<b>w</b>in"), "win", "<b>"),
        (build_multipart("Content-Type: application/octet-stream; name=A.HTM\n\n<b>w</b>in"), "win", "<b>"),
        (build_multipart("Content-Type: text/plain; name=a.exe\n\nMZ\0\0noise"), "a.exe", "noise"),
        (build_multipart("Content-Type: image/png\n\nnoise"), "image/png", "noise"),
        (
            build_multipart(
                f"Content-Type: text/plain; name=a\n{BASE64}\n\n" + encode_base64("win".encode("utf-16"))
            ),
            "win",
            "\0",
        ),
        (
            build_multipart(f"{FORWARD}\n{BASE64}\n\n" + encode_base64(build_multipart(f"{BASE64}\n\nd2lu"))),
            "win",
            "--b",
        ),
        (
            build_multipart(f"\nFrom: b@example.com\n{BASE64}\n\nd2lu").replace(b"mixed", b"digest"),
            "win",
            "d2lu",
        ),
        (build_message("--other\nContent-Type: text/plain\n\nwin", MULTIPART), "win", "\ufffd"),
        (build_message("d2lu", "a broken line", "X-Foo : bar", BASE64), "win\n\na broken line", "d2lu"),
        (build_message("win", "Content-Type: (a/b) text /plain"), "win", "\ufffd"),
        (build_multipart(f"{BASE64}\n\nd2lu").replace(b'"b"', b"b; boundary=c"), "win", "d2lu"),
        (build_multipart(f"{BASE64}\n\nd2lu").replace(b'="b"', b"*=us-ascii'en'b"), "win", "d2lu"),
        (build_multipart(f"{BASE64}\n\nd2lu").replace(b'="b"', b"* = ''%62"), "win", "d2lu"),
        (
            build_message("", "To: \xc3\x85sa =?utf-8?q?Bj=C3=B6?= =?utf-8?q?rk?= \xd1\x85"),
            "Åsa Björk х",
            "?",
        ),
        (build_message("d2lu=\nIGNhc2ghx", BASE64), "win cash!", "d2lu"),
        (build_multipart("\nboundary=x\n--x\nContent-Type: image/png\n\nwin"), "win", "--b"),
        (build_message("--b\npay now\n\n--b--\nfooter", MULTIPART), "pay now", "--b"),
        (build_message(f"--b\n{MULTIPART}\n\n" * 2000 + "--b\n\ndeep", MULTIPART), "deep", "\ufffd"),
        (build_message(f"{FORWARD}\n\n" * 2000 + "deep", FORWARD), "deep", "\ufffd"),
        (b"\n" + build_message("d2lu", BASE64, "X-Spam-Flag: YES"), "win", "YES"),
        (b"X-Foo/Bar: 1\n" + build_message("d2lu", BASE64), "win", "Foo"),
        (
            build_message("body", "X-Spam-Flag: YES", "x-naive-bayes: ham;\n YES", "Subject: [SPAM] YE"),
            "body",
            "YES",
        ),
        (b"From: a@\nSubject: hi\nno blank line\nPS: kept", "no blank line\nPS: kept", "\ufffd"),
        (b"Q: where?\nFrom: London\nTo: Paris\nA: by train\n", "A: by train", "from:"),
        (b"Subject: plan\nNote: bring cash\n\nsoon", "Subject: plan\nNote: bring cash\n\nsoon", "\ufffd"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_mail_text_extracts_readable_content(raw_message, expected_text, excluded_text):
    assert expected_text in mail_text(raw_message)
    assert excluded_text not in mail_text(raw_message)
    assert tokenize(mail_text(raw_message.replace(b"\n", b"\r\n"))) == tokenize(mail_text(raw_message))


@pytest.mark.parametrize(
    "markup, expected_text",
    [
        ("<style>p{}</style>c<b>a</b><!-- x -->sh&amp;<a href='http://a.example'>", "cash& http://a.example"),
        ("<!--[if !mso]><!-- -->hi", "hi"),
        ("<!DOCTYPE html><?xml x?><![endif]>hi<SCRIPT>a<b</SCRIPT >", "hi"),
        ('<img alt="Shop >">hi', "Shop > hi"),
        ('<td title="a < b">hi, 1 < 2', "hi, 1 < 2"),
        ('<a href=\n"http://a.example/\n?a=1&copy=2&amp;b">&copy', "http://a.example/?a=1&copy=2&b ©"),
        ('<a title="href=x" href=y href=z>', "y"),
        ("free<ul>money", "free money"),
        ("<styled-box>one</styled-box> two<style>x</style>", "one two"),
        (
            '<td style="font-size:0"><a href=//a.example><img src=b alt="Cheap pills"></a>',
            "//a.example b Cheap pills",
        ),
        ('<section style="color:;">one <i hidden>two</i> <b style="display:none">three', "one two three"),
    ],
)
def test_html_part_yields_all_text(markup, expected_text):
    assert extract_body_words(build_message(markup, HTML)) == expected_text.split()


UUENCODED = "".join(
    binascii.b2a_uu(RANDOM_BYTES[offset : offset + 45]).decode() for offset in range(0, len(RANDOM_BYTES), 45)
)
DATA_URI = "data:image/png;base64," + encode_base64(RANDOM_BYTES).replace("\n", "")


@pytest.mark.parametrize(
    "body, header, remaining_text",
    [
        (f'<img src="{DATA_URI}">', HTML, "data:image/png"),
        (f'<img src="data:image/png;base64,\n{encode_base64(RANDOM_BYTES)}">', HTML, "data:image/png"),
        ("<img src='data:image/svg+xml,<svg a=\"b c\"/>'>", HTML, "data:image/svg+xml"),
        (f'<p style="background:url({DATA_URI})"><style>p{{src:url({DATA_URI})}}</style>', HTML, ""),
        (f"<pre>{encode_base64(RANDOM_BYTES)}</pre>", HTML, ""),
        (DATA_URI, "X: y", "data:image/png"),
        (encode_base64(RANDOM_BYTES), "X: y", ""),
        (encode_base64(RANDOM_BYTES).replace("\n", "\n> "), "X: y", ">"),
        (base64.urlsafe_b64encode(RANDOM_BYTES).decode(), "X: y", ""),
        (RANDOM_BYTES.hex(), "X: y", ""),
        (base64.b64encode(RANDOM_BYTES).decode().replace("/", "\\/").replace("+", "%2B"), "X: y", ""),
        ("https://example.com/t/" + RANDOM_BYTES[:40].hex(), "X: y", "https://example.com"),
        (encode_base64(b"\xff" * 3000 + RANDOM_BYTES), "X: y", ""),
        (f"BEGIN PGP\n\n{encode_base64(RANDOM_BYTES[:60])}=Ab3d\nEND PGP", "X: y", "BEGIN PGP END PGP"),
        (f"begin 644 a\n{UUENCODED}`\nend", "X: y", "begin 644 a ` end"),
        (base64.a85encode(RANDOM_BYTES[:3000], wrapcol=75).decode(), "X: y", ""),
    ],
    ids=lambda value: repr(value[:25]),
)
def test_encoded_blobs_are_removed(body, header, remaining_text):
    assert extract_body_words(build_message(f"before\n{body}\nafter", header)) == [
        "before",
        *remaining_text.split(),
        "after",
    ]


@pytest.mark.parametrize(
    "line",
    ["buy-cheap-pills-" * 4, "=" * 59, "http://a.example/" + "path/to/" * 6]
    + ["http://a.example/" + "money%20" * 9, "\\Quarterly" * 9, "http://a.example/" + "文" * 150],
)
def test_long_non_blob_lines_are_preserved(line):
    assert (
        extract_body_words(build_message(encode_as_latin1_str(f"a\n{line}\n" * 2, "utf-8")))
        == ["a", line] * 2
    )


@pytest.mark.parametrize(
    "charset, codec, text",
    [
        ("shift-jis", "cp932", "①"),
        ("x-sjis", "cp932", "①"),
        ("Windows-31J", "cp932", "①"),
        ("latin1", "cp1252", "€"),
        ("iso-8859-9", "cp1254", "€ğ"),
        ("windows-949", "cp949", "똠"),
        ("ks_c_5601-1987", "cp949", "똠"),
        ("tis-620", "cp874", "€ก"),
        ("gb2312", "gbk", "镕"),
        ("iso-8859-8-i", "iso-8859-8", "א"),
        ("us-ascii", "utf-8", "é"),
        ("gb_2312-80", "gbk", "镕"),
        ("win-1251", "cp1251", "я"),
        ("cp-850", "cp850", "é"),
    ],
)
def test_charset_is_decoded_with_superset_codec(charset, codec, text):
    raw_message = build_message(
        encode_as_latin1_str(text, codec), f"Content-Type: text/plain; charset={charset}"
    )
    assert extract_body_words(raw_message) == [text]


def test_undeclared_bytes_fall_back_to_charset_declared_in_message():
    koi8_header = "Content-Type: text/plain; charset=koi8-r"
    assert "to: привет" in mail_text(
        build_message("", "To: " + encode_as_latin1_str("привет", "koi8-r"), koi8_header)
    )
    assert "to: привет" in mail_text(
        build_message("", "To: " + encode_as_latin1_str("привет", "utf-8"), koi8_header)
    )
    assert extract_body_words(
        build_message(encode_as_latin1_str("发票", "gbk"), "To: =?gb2312?B?xOO6ww==?=")
    ) == ["发票"]


@pytest.mark.parametrize("header_name", ["Return-Path", "Message-ID"])
def test_single_server_header_identifies_message(header_name):
    raw_message = header_name.encode() + b": <a@example.com>\nDelivered-To: b@example.com\n\ncaf\xe9"
    assert NaiveBayes().labels_of(mail_text(raw_message)) == []


def test_each_feature_header_yields_exactly_one_line():
    raw_message = build_message(
        "message-id: body", "To: =?utf-8?Q?a=0Ab=E2=80=A8c?=", "Received: by mx.example id 7"
    )
    expected_headers = [
        "subject: hello",
        "from: a@example.com",
        "to: a b c",
        "message-id: ",
        "received: mx.example",
    ]
    assert mail_text(raw_message).splitlines() == [*expected_headers, "", "message-id: body"]
    assert "message-id" not in mail_text(build_message("never delivered"))


def test_multipart_preamble_and_epilogue_are_ignored():
    raw_message = build_message("before\n--b\n\nshown\n--b--\nafter\n-- \nmore", MULTIPART)
    assert extract_body_words(raw_message) == ["shown"]
    assert extract_body_words(build_message("no parts at all", MULTIPART)) == ["no", "parts", "at", "all"]


@pytest.mark.parametrize(
    "multipart_subtype, second_subtype, expects_full_text",
    [("alternative", "html", False), ("alternative", "calendar", True), ("mixed", "html", True)],
)
def test_superseded_plain_alternative_is_truncated_to_preview(
    multipart_subtype, second_subtype, expects_full_text
):
    plain_part = "\nstart " + "and " * 50 + "finish"
    raw_message = build_multipart(plain_part, f"Content-Type: text/{second_subtype}\n\nshown")
    words = extract_body_words(raw_message.replace(b"mixed", multipart_subtype.encode()))
    assert "start" in words
    assert "shown" in words
    assert ("finish" in words) == expects_full_text


def test_binary_attachment_declared_as_text_yields_only_metadata():
    def extract_attachment_words(data):
        part = f"Content-Type: text/plain; name=a\n{BASE64}\n\n{encode_base64(data)}"
        return extract_body_words(build_multipart(part))

    expected_words = ["content-type:", "text/plain;", "name=a", "attachment:", "a"]
    assert extract_attachment_words(RANDOM_BYTES.replace(b"\0", b"")) == expected_words
    assert extract_attachment_words("a 一 prize".encode("utf-16"))[-3:] == ["a", "一", "prize"]


def test_long_url_is_truncated():
    assert extract_body_words(build_message("http://a.example/?" + "x%2F." * 200 + " prize"))[1:] == ["prize"]
    assert len(mail_text(build_message("http://a.example/?" + "x%2F." * 200))) < 200


def test_raw_iso_2022_subject_uses_body_charset():
    headers = b"Subject: %s\nContent-Type: text/plain; charset=iso-2022-jp\n\n" % "日本語".encode(
        "iso2022_jp"
    )
    assert mail_text(headers).startswith("subject: 日本語")


@pytest.mark.parametrize(
    "content_type", ["message/rfc822", "application/octet-stream; name=a.eml", "image/gif"]
)
def test_attachment_does_not_replace_outer_message(content_type):
    attached_message = build_message("lunch", "Message-ID: <1@a>").decode()
    attachment = f"Content-Type: {content_type}; x-spam-type=original\n\n{attached_message}"
    words = extract_body_words(build_multipart("\npills", attachment))
    assert words[0] == "pills"
    assert (words[-1] == "lunch") == (content_type != "image/gif")


@pytest.mark.parametrize(
    "padding",
    [" " * 100_000, "; a=b" * 20_000, f'; name="{";" * 100_000}"', '; a="; boundary=c"', "\n (x)" * 20_000],
    ids=range(5),
)
def test_body_is_extracted_despite_header_padding(padding):
    raw_message = build_multipart(f"Content-Type: text/plain{padding}\n{BASE64}\n\nd2lu")
    padded_message = b"X-Pad: y\n" * 20_000 + raw_message.replace(b"mixed", b"mixed" + padding.encode())
    assert extract_body_words(padded_message)[-1] == "win"


@pytest.mark.parametrize(
    "raw_message",
    [
        build_message(
            "--\n" * 100_000 + "last", f'Content-Type: multipart/mixed; boundary="{"b" * 500_000} "'
        ),
        build_multipart(*["\nword"] * 20_000, "\nlast").replace(b"mixed", b"x" * 200_000),
        build_message(
            "".join(f"--{depth}\n{MULTIPART[:-2]}{depth + 1}\n\n" for depth in range(2000)) + "last",
            MULTIPART[:-2] + "0",
        ),
        build_message("last", "To: " + "=?a?q?" * 100_000),
    ],
    ids=["boundary", "parts", "depth", "header"],
)
def test_content_beyond_parser_limits_is_read_as_plain_text(raw_message):
    assert "last" in extract_body_words(raw_message)[-2:]


def test_html_peak_memory_is_proportional_to_message_size():
    raw_message = build_message(
        "<i hidden>" + "".join(f"<x{index}>" for index in range(90)) + "<b>" * 100_000, HTML
    )
    assert measure_peak_memory(mail_text, raw_message) < 20 * len(raw_message)


def test_long_charset_names_are_not_cached():
    def parse_messages():
        for number in range(40):
            mail_text(build_message("hi", f"Content-Type: text/plain; charset={number}{'x' * 100_000}"))

    assert measure_peak_memory(parse_messages) < 2_000_000


PHRASE_STRATEGY = st.lists(st.text("abé日=-.>", min_size=1, max_size=9), min_size=1, max_size=20).map(
    " ".join
)
TRANSFER_ENCODING_STRATEGY = st.sampled_from(["8bit", "base64", "quoted-printable"])
PART_STRATEGY = st.tuples(PHRASE_STRATEGY, st.sampled_from(["utf-8", "gb18030"]), TRANSFER_ENCODING_STRATEGY)


@given(PHRASE_STRATEGY, st.lists(PART_STRATEGY, min_size=1, max_size=4), st.booleans())
def test_mail_text_matches_email_package_on_well_formed_messages(subject, parts, is_forwarded):
    message = EmailMessage()
    message["Subject"] = subject
    for index, (text, charset, transfer_encoding) in enumerate(parts):
        add_part = message.set_content if index == 0 else message.add_attachment
        add_part(text, charset=charset, cte=transfer_encoding)
    if is_forwarded:
        inner_message = message
        message = EmailMessage()
        message["Subject"] = subject
        message.add_attachment(inner_message)
    raw_message = message.as_bytes()
    oracle = email.message_from_bytes(raw_message, policy=email.policy.default)
    expected = [part.get_content() for part in oracle.walk() if part.get_content_maintype() == "text"]
    subject_line, *other_lines = mail_text(raw_message).splitlines()
    assert subject_line.split() == ["subject:", *oracle["Subject"].split()]
    body_lines = [line for line in other_lines if ":" not in line]
    assert " ".join(body_lines).split() == " ".join(expected).split()


FRAGMENT_STRATEGY = st.sampled_from(
    b"\n \n\n \r --b =? ?B? ?= < <p> <i/hidden> &# ;charset=utf-16".split(b" ")
)
FRAGMENT_STRATEGY |= st.sampled_from([f"\n{header}".encode() for header in (BASE64, HTML, MULTIPART)])
FRAGMENT_STRATEGY |= st.binary(max_size=4)


@given(st.lists(FRAGMENT_STRATEGY, max_size=30))
def test_mail_text_returns_valid_unicode_for_arbitrary_bytes(fragments):
    assert mail_text(b"From: a\nSubject: b" + b"".join(fragments)).encode().startswith(b"subject: b")


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("envelope", [b"", ENVELOPE])
def test_setting_verdict_header_replaces_forged_headers_and_preserves_other_bytes(envelope, newline):
    body = "\xff\0\nX-Naive-Bayes: in the body\n"
    forged = (
        envelope + b"X-Naive-Bayes: ham\n" + build_message(body, "X-Other: kept", "x-naive-bayes :\n ham")
    )
    for value, header in (b"spam", b"X-Naive-Bayes: spam\n"), (b"", b""):
        output = b"".join(naive_bayes._set_verdict_header(forged.replace(b"\n", newline), value))
        expected = envelope + header + build_message(body, "X-Other: kept")
        assert output == expected.replace(b"\n", newline)


def test_removing_cr_terminated_verdict_header_preserves_message():
    original = b"From: a@example.com\r\rbody\nmore\n"
    assert b"".join(naive_bayes._set_verdict_header(b"X-Naive-Bayes: ham\r" + original, b"")) == original
