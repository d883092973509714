"""Shared test utilities: model builders, synthetic documents, mail builders and a command-line runner."""

import base64
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import settings

from naive_bayes import NaiveBayes

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, str(ROOT / "naive_bayes.py")]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")
parametrize_model_types = pytest.mark.parametrize(
    "make", [NaiveBayes, NaiveBayes.textbook], ids=["default", "textbook"]
)


def fit_model(documents, make=NaiveBayes, **options):
    """Create a model with make(**options), and fit it on a list of (text, label) tuples."""
    texts = [text for text, _ in documents]
    labels = [label for _, label in documents]
    return make(**options).fit(texts, labels)


def save_to_bytes(model):
    """Save model to a temporary file, and return the file's content."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        model.save(path)
        return path.read_bytes()


def reload_model(model, **options):
    """Serialize and deserialize model, passing options to from_bytes()."""
    return NaiveBayes.from_bytes(model.to_bytes(), **options)


def generate_documents(sizes, label_word_rate=0.3, seed=0, length=12):
    """Return synthetic (text, label) tuples of length words each, grouped by label.

    sizes maps each label to its document count. label_word_rate is the probability that a word is drawn
    from the label-specific vocabulary instead of the vocabulary that all labels share.
    """
    rng = random.Random(seed)

    def generate_word(label):
        prefix = label if rng.random() < label_word_rate else "w"
        return prefix + "".join(rng.choices("abcdef", k=2))

    documents = []
    for label, document_count in sizes.items():
        for _ in range(document_count):
            text = " ".join(generate_word(label) for _ in range(length))
            documents.append((text, label))
    return documents


def write_files(files):
    """Write a mapping of paths to str or bytes content, creating parent directories as needed."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def run_command(*args, stdin=b"", status=0, **options):
    """Run the command line with args, and return the CompletedProcess.

    Assert that the exit code equals status and that stderr contains no traceback.
    """
    result = subprocess.run([*COMMAND, *map(str, args)], input=stdin, capture_output=True, **options)
    assert result.returncode == status, result.stderr
    assert b"Traceback" not in result.stderr
    return result


def generate_unknown_words(count, seed=0):
    """Return a text of count random out-of-vocabulary words."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("bcdfghjklmnpqrstvwxz", k=7)) for _ in range(count))


def train_incrementally(documents, model=None):
    """Call learn() for each document on model, or on a new model if it is None, and return the model."""
    model = model or NaiveBayes()
    for text, label in documents:
        model.learn(text, label)
    return model


def shuffle_documents(documents, seed=0):
    """Return a shuffled copy of documents."""
    return random.Random(seed).sample(documents, len(documents))


def read_model_header(model):
    """Return the "model" object of the serialized model."""
    return json.loads(model.to_bytes())["model"]


def get_file_mode(path):
    """Return the permission bits of path."""
    return os.stat(path).st_mode & 0o777


def read_saved_counts(model):
    """Return the serialized labels, table metadata and hash buckets, without calibration state."""
    payload = json.loads(model.to_bytes())
    buckets = []
    for bucket in payload["counts"]:
        # Format version 1 writes a count of 1 explicitly, and version 2 omits it.
        buckets.append({feature: re.sub(r":1\b", "", counts) for feature, counts in bucket.items()})
    return payload["model"]["labels"], payload["model"]["tables"], buckets


SPAM_MESSAGE = "subject: cash\nmessage-id: <1@example.com>\nwin a prize"
HAM_MESSAGE = "subject: lunch\nmessage-id: <2@example.com>\na table at noon"


ENVELOPE = b"From a@example.com Sat Jan  2 10:00:00 2027\n"
BASE64, QUOTED = "Content-Transfer-Encoding: base64", "Content-Transfer-Encoding: Quoted-Printable"
HTML, MULTIPART = "Content-Type: text/html", 'Content-Type: multipart/mixed;\n boundary="b"'
FORWARD, FLOWED = "Content-Type: message/rfc822", "Content-Type: text/plain; format=flowed; delsp=Yes"
RANDOM_BYTES = random.Random(0).randbytes(3001)


def build_message(body, *headers):
    """Return a Latin-1 encoded message with From, Subject and any additional header lines."""
    return "\n".join(["From: a@example.com", "Subject: hello", *headers, "", body]).encode("latin-1")


def build_multipart(*parts):
    """Return a multipart/mixed message. Each part is a str of headers, a blank line and a body."""
    return build_message("".join(f"--b\n{part}\n" for part in parts) + "--b--\n", MULTIPART)


def encode_base64(data):
    return base64.encodebytes(data).decode()


SPAM_TEXT = "You have won a free cash prize! Click here to claim your reward now, reply STOP to opt out"


def capture_stdout(*args, **options):
    """Call run_command(), and return the decoded stdout."""
    return run_command(*args, **options).stdout.decode()


def build_numbered_message(number, body="hello"):
    """Return a UTF-8 encoded message whose Message-ID is derived from number."""
    return f"From: a@example.com\nMessage-ID: <{number}@example.com>\nSubject: hello\n\n{body}\n".encode()


def find_doc_examples(language):
    """Return the fenced code blocks in README.md and docs/ that are tagged with language."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


ROWS = [("See you, at noon", "ham"), ("Win cash now", "spam"), ("On my way", "ham"), ("Free pills", "spam")]
CSV = 'ham,"See you, at noon"\nspam,Win cash now\nham,On my way\nspam,Free pills\n'


def measure_peak_memory(function, *args):
    """Return the peak number of bytes allocated during function(*args)."""
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def read_correction_weights(model):
    """Return the serialized correction weights as {term: {(correct label, incorrect label): weight}}."""
    labels = model.classes_
    # The file identifies a pair of label indices by Cantor's pairing function.
    label_pairs = {
        (first + second) * (first + second + 1) // 2 + second: (labels[first], labels[second])
        for first in range(len(labels))
        for second in range(len(labels))
    }
    weights_by_term = {}
    for bucket in json.loads(model.to_bytes())["weights"]:
        for term, vector in bucket.items():
            entries = re.findall(r"(\d+)(?::(\d+))?", vector)
            weights_by_term[term] = {
                label_pairs[int(pair_id)]: int(weight or 1) for pair_id, weight in entries
            }
    return weights_by_term


def read_learning_log(model):
    """Return the "log" array of the serialized model, which has one record per learned document."""
    return json.loads(model.to_bytes())["log"]


def edit_model_bytes(data, edit_payload):
    """Call edit_payload() on the parsed JSON of a model file, and serialize it with a valid checksum."""
    payload = json.loads(data)
    edit_payload(payload)
    encode_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode
    sections = ['"model":' + encode_json(payload["model"])]
    for name in "counts", "weights", "log":
        if name in payload:
            lines = ",\n".join(map(encode_json, payload[name]))
            sections.append(f'"{name}":[\n{lines}\n]' if lines else f'"{name}":[\n]')
    body = (",\n".join(sections) + "}\n").encode()
    return (
        b'{"format":"naive-bayes","version":%d,"checksum":%d,\n' % (payload["version"], zlib.crc32(body))
        + body
    )


def remove_correction_weights(model):
    """Return a copy of model with the same counts and calibration, and no correction weights."""

    def clear_weights(payload):
        payload["weights"] = [{}]
        payload["model"]["weights"] = {"size": 0, "totals": []}

    return NaiveBayes.from_bytes(edit_model_bytes(model.to_bytes(), clear_weights))


def list_parsed_tables(model):
    """Return the count tables and correction table of a loaded model that have been parsed into dicts."""
    tables = [*model._model.counts.get_all_tables(), model._model.corrections.table]
    return [table for table in tables if table.get_in_memory_size() > 0]


parametrize_persistence = pytest.mark.parametrize(
    "prepare_model", [lambda model: model, reload_model], ids=["in_memory", "reloaded"]
)
