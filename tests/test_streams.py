"""Standard streams: results that do not depend on a pipe's timing, piped mail, and a broken stdout."""

import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from naive_bayes import NaiveBayes, main
from tests.helpers import (
    COMMAND,
    ENVELOPE,
    ROWS,
    build_numbered_message,
    get_file_mode,
    requires_posix,
    run_command,
    write_files,
)

JSON_OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
requires_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


class ChunkedStream(io.RawIOBase):
    """Returns at most chunk_size bytes per read, as a pipe with a slow writer does."""

    def __init__(self, data, chunk_size):
        self.source = io.BytesIO(data)
        self.chunk_size = chunk_size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.source.readinto(memoryview(buffer)[: self.chunk_size])


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 10_000])
@pytest.mark.parametrize(
    "content, flags, expected_line_count",
    [
        (json.dumps(JSON_OBJECTS), ["--text-column", "text"], 4),
        ("\ufeff\n" + json.dumps(JSON_OBJECTS, indent=2), ["--text-column", "text"], 4),
        ("id;text\r\n1;win cash\r\n2;at noon\r\n", ["--text-column", "text"], 3),
        ("win\rcash\nnoon", ["--lines"], 2),
        ("win\rcash\rnoon", ["--lines"], 3),
        ("win\r\ncash\r\nnoon\r\n", ["--lines"], 3),
        ((ENVELOPE + build_numbered_message(1) + b"\n").decode() * 2, [], 2),
    ],
    ids=["json", "indented_json", "csv", "mixed_newlines", "cr", "crlf", "mbox"],
)
def test_classify_output_from_chunked_stdin_equals_output_from_file(
    model_file, monkeypatch, capsys, content, flags, expected_line_count, chunk_size
):
    write_files({"input": content})
    assert main(["classify", *flags, "--file", "input"]) == 0
    expected_output = capsys.readouterr().out
    assert len(expected_output.splitlines()) == expected_line_count
    stdin = io.TextIOWrapper(io.BufferedReader(ChunkedStream(content.encode(), chunk_size)))
    monkeypatch.setattr(sys, "stdin", stdin)
    assert main(["classify", *flags]) == 0
    assert capsys.readouterr().out == expected_output


def test_classify_lines_answers_each_line_before_stdin_ends(model_file):
    command = [*COMMAND, "classify", "--lines"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        with ThreadPoolExecutor(1) as executor:
            try:
                for line in b"win cash\n", b"at noon\n":
                    process.stdin.write(line)
                    assert b"\t" in executor.submit(process.stdout.readline).result(timeout=60)
            finally:
                process.kill()


@pytest.mark.parametrize("header_count", [100, 500])
def test_classify_lines_reads_message_with_long_headers_as_one_document(model_file, capsys, header_count):
    write_files({"message": (b"X-Trace: " + b"a" * 80 + b"\n") * header_count + build_numbered_message(1)})
    assert main(["classify", "--lines", "--file", "message"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1


@requires_posix
@pytest.mark.parametrize("source_mode, expected_mode", [(0o600, 0o600), (0o644, 0o644)])
def test_learn_from_redirected_file_applies_its_mode_to_model(model_file, source_mode, expected_mode):
    write_files({"message.eml": build_numbered_message(1)})
    os.chmod("message.eml", source_mode)
    model_file.chmod(0o644)
    with open("message.eml", "rb") as file:
        subprocess.run([*COMMAND, "learn", "ham"], stdin=file, capture_output=True, check=True)
    assert get_file_mode(model_file) == expected_mode


@requires_posix
@pytest.mark.parametrize(
    "content, initial_mode, expected_mode",
    [
        (build_numbered_message(1), 0o644, 0o600),
        (ENVELOPE + build_numbered_message(1), 0o664, 0o600),
        (build_numbered_message(1), 0o640, 0o640),
        (b"lunch at noon\n", 0o644, 0o644),
    ],
    ids=["message", "mbox", "group_readable_model", "plain_text"],
)
def test_learn_from_pipe_restricts_world_readable_model_only_for_mail(
    model_file, content, initial_mode, expected_mode
):
    model_file.chmod(initial_mode)
    stderr = run_command("learn", "ham", stdin=content).stderr
    assert get_file_mode(model_file) == expected_mode
    assert (b"chmod 640" in stderr) == (initial_mode != expected_mode)


@requires_dev_full
@pytest.mark.parametrize(
    "arguments, expected_counts",
    [
        (["learn", "spam", "free pills"], {"ham": 1, "spam": 2}),
        (["forget", "spam", "win cash prize"], {"ham": 1}),
        (["relabel", "spam=junk"], {"ham": 1, "junk": 1}),
    ],
)
def test_command_with_full_stdout_saves_model_and_succeeds(tiny_model, arguments, expected_counts):
    tiny_model.save("model.json")
    with open("/dev/full", "wb") as stdout:
        subprocess.run([*COMMAND, *arguments], stdout=stdout, check=True)
    assert NaiveBayes.load("model.json").summary().documents == expected_counts


@requires_posix
def test_learn_with_closed_output_pipe_saves_model_and_succeeds(tiny_model):
    tiny_model.save("model.json")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        subprocess.run([*COMMAND, "learn", "news", "rain today"], stdout=pipe, stderr=pipe, check=True)
    assert NaiveBayes.load("model.json").classes_ == ["ham", "news", "spam"]
