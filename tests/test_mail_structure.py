"""Mail whose footers, file names, boundaries or charsets must not remove displayed text."""

import base64

import pytest

import naive_bayes
from naive_bayes import mail_text
from tests.helpers import (
    BASE64,
    SPAM_TEXT,
    build_message,
    build_multipart,
    capture_stdout,
    encode_base64,
    fit_model,
)

ENCODED_SPAM = encode_base64(SPAM_TEXT.encode())
ENCODED_PART = f"{BASE64}\n\n{ENCODED_SPAM}"


def build_alternatives(*parts):
    """Return a multipart/alternative message. Each part is a (media type, body) tuple."""
    body = "".join(f"--b\nContent-Type: {media_type}\n\n{text}\n" for media_type, text in parts)
    return build_message(body + "--b--\n", "Content-Type: multipart/alternative; boundary=b")


def build_nested_message(depth):
    """Return a message with ENCODED_PART inside depth multipart parts."""
    part = ENCODED_PART
    for level in range(depth):
        part = f"Content-Type: multipart/mixed; boundary=n{level}\n\n--n{level}\n{part}\n--n{level}--"
    return f"From: a@example.com\nSubject: hello\n{part}\n".encode()


@pytest.mark.parametrize("first_line", ["__", "--", "-- ", "_" * 47, "-" * 70, "__\n\n--", "Dear user "])
@pytest.mark.parametrize("line_length", [4, 20, 76, 1000])
def test_base64_body_after_footer_marker_is_decoded(first_line, line_length):
    data = base64.b64encode(SPAM_TEXT.encode()).decode()
    lines = [data[start : start + line_length] for start in range(0, len(data), line_length)]
    assert SPAM_TEXT in mail_text(build_message("\n".join([first_line, *lines]), BASE64))


def test_base64_body_around_footer_marker_is_decoded():
    assert SPAM_TEXT in mail_text(build_message(ENCODED_SPAM.replace("\n", "\n__\n", 1), BASE64))


@pytest.mark.parametrize(
    "text, charset",
    [
        (SPAM_TEXT, "utf-16"),
        ("Вы выиграли денежный приз", "koi8-r"),
        ("恭喜您获得现金大奖请点击领取", "gb2312"),
        ("Вы выиграли денежный приз", "utf-8"),
    ],
    ids=["utf-16", "koi8-r", "gb2312", "utf-8"],
)
def test_short_base64_lines_after_footer_marker_are_decoded_in_declared_charset(text, charset):
    data = base64.b64encode(text.encode(charset)).decode()
    lines = [data[start : start + 20] for start in range(0, len(data), 20)]
    content_type = f"Content-Type: text/plain; charset={charset}"
    assert text in mail_text(build_message("\n".join(["__", *lines]), BASE64, content_type))


def test_list_footer_after_base64_body_is_read_as_plain_text():
    text = mail_text(build_message(f"{ENCODED_SPAM}{'_' * 40}\nGardening mailing list\n", BASE64))
    assert SPAM_TEXT in text and "Gardening mailing list" in text


@pytest.mark.parametrize(
    "headers",
    [
        "Content-Type: text/plain; name=a.html",
        'Content-Type: text/plain; name="A.HTM"',
        "Content-Type: text/plain\nContent-Disposition: inline; filename=a.shtml",
        "Content-Type: text/plain; name=a.eml",
    ],
)
def test_plain_part_is_read_as_declared_type_regardless_of_filename(headers):
    assert SPAM_TEXT in mail_text(build_multipart(f"{headers}\n\n<!-- {SPAM_TEXT} -->"))


def test_octet_stream_with_html_filename_is_parsed_as_html():
    text = mail_text(build_multipart("Content-Type: application/octet-stream; name=a.html\n\n<b>win</b> now"))
    assert "win now" in text


@pytest.mark.parametrize(
    "body",
    ["\x01" * 70 + SPAM_TEXT, "\0" * 3000 + SPAM_TEXT, SPAM_TEXT + "\x02" * 70, "\x01 " * 70 + SPAM_TEXT],
    ids=["prefix", "long_prefix", "suffix", "spaced_prefix"],
)
def test_named_text_part_with_control_bytes_keeps_its_words(body):
    assert SPAM_TEXT in mail_text(build_multipart(f"Content-Type: text/plain; name=a.txt\n\n{body}"))


@pytest.mark.parametrize(
    "parameter, boundary",
    [
        (r'boundary="a\"b"', 'a"b'),
        (r'boundary="a\\b"', r"a\b"),
        (r'boundary="a\b"', r"a\b"),
        ("boundary=a b", "a b"),
        ("boundary=a b; charset=utf-8", "a b"),
        ("boundary=a (comment)", "a"),
        ('boundary="a;b"', "a;b"),
        ("boundary*=us-ascii''a%20b", "a b"),
        ("boundary*0=a; boundary*1=b", "ab"),
    ],
)
def test_base64_part_is_decoded_for_any_boundary_syntax(parameter, boundary):
    body = f"--{boundary}\n{ENCODED_PART}--{boundary}--\n"
    assert SPAM_TEXT in mail_text(build_message(body, f"Content-Type: multipart/mixed; {parameter}"))


@pytest.mark.parametrize("line", ["--", "--other", "-- "])
def test_base64_part_after_5000_dashed_preamble_lines_is_decoded(line):
    body = f"{line}\n" * 5000 + f"--b\n{ENCODED_PART}--b--\n"
    assert SPAM_TEXT in mail_text(build_message(body, "Content-Type: multipart/mixed; boundary=b"))


@pytest.mark.parametrize(
    "raw_message, expected_verdict",
    [
        (build_multipart(*["\nnoon"] * 10), "ham"),
        (build_nested_message(5), "ham"),
        (build_multipart(*["\n"] * naive_bayes._MAX_PART_COUNT, ENCODED_PART), "unsure"),
        (build_nested_message(naive_bayes._MAX_MIME_DEPTH + 1), "unsure"),
        (
            build_message(f"--{'b' * 2001}\n\nnoon", f"Content-Type: multipart/mixed; boundary={'b' * 2001}"),
            "unsure",
        ),
        (build_message("noon", "To: " + "=?utf-8?Q?noon?= " * 200), "unsure"),
    ],
    ids=["few_parts", "shallow", "part_count", "depth", "boundary_length", "header_length"],
)
def test_filter_is_unsure_only_if_message_exceeds_parsing_limit(raw_message, expected_verdict):
    documents = [(mail_text(raw_message), "ham"), ("zorp blick", "spam")]
    fit_model(documents, naive_bayes.NaiveBayes.textbook).save("model.json")
    output = capture_stdout("filter", "--threshold", 0, stdin=raw_message)
    assert output.startswith(f"X-Naive-Bayes: {expected_verdict};")


@pytest.mark.parametrize("media_type", ["text/x-amp-html", "text/watch-html", "text/calendar"])
@pytest.mark.parametrize("index", [1, 2])
def test_plain_alternative_is_reduced_to_preview_despite_third_alternative(media_type, index):
    parts = [("text/plain", "opening " + "filler " * 50 + "closing"), ("text/html", "<p>displayed")]
    parts.insert(index, (media_type, "other"))
    text = mail_text(build_alternatives(*parts))
    assert "opening" in text and "displayed" in text and "closing" not in text


def test_plain_alternative_is_read_in_full_if_no_displayed_alternative_follows():
    parts = [("text/plain", "filler " * 50 + "closing"), ("text/x-amp-html", "<p>other")]
    assert "closing" in mail_text(build_alternatives(*parts))


@pytest.mark.parametrize("charset, language", [("koi8-r", "ru"), ("windows-1251", "ru-RU"), ("utf-8", "uk")])
def test_encoded_word_with_language_suffix_is_decoded(charset, language):
    data = base64.b64encode("Скидка".encode(charset)).decode()
    assert "to: Скидка" in mail_text(build_message("", f"To: =?{charset}*{language}?B?{data}?="))


@pytest.mark.parametrize(
    "parameter, expected_filename",
    [
        ("filename=\"fish'n'chips.pdf\"", "fish'n'chips.pdf"),
        ("filename=\"'draft' 2.pdf\"", "'draft' 2.pdf"),
        ("filename*=utf-8'en'fish'n'chips.pdf", "fish'n'chips.pdf"),
        ("filename*=iso-8859-1''caf%E9.pdf", "café.pdf"),
    ],
)
def test_filename_loses_apostrophe_prefix_only_in_extended_parameter(parameter, expected_filename):
    part = f"Content-Type: application/pdf\nContent-Disposition: attachment; {parameter}\n\nx"
    assert f"attachment: {expected_filename}" in mail_text(build_multipart(part)).splitlines()


@pytest.mark.parametrize("nec_character", ['-"', "-5", "-j"])
def test_iso_2022_jp_text_around_nec_extension_is_decoded(nec_character):
    body = f"\x1b$BF|K\\{nec_character}El5~\x1b(B sale"
    text = mail_text(build_message(body, "Content-Type: text/plain; charset=iso-2022-jp"))
    assert "日本" in text and "東京 sale" in text
