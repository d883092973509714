"""Check file locking, atomic saves and binary streams on Windows.

The working directory must contain naive_bayes.py and a trained model.json.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

COMMAND = [sys.executable, "-m", "naive_bayes"]
EX_TEMPFAIL = 75
UPDATE_COUNT = 8
# In text mode, Windows would translate the line endings and treat Ctrl-Z (0x1A) as end of file.
MESSAGE = (
    b"From: a@example.com\r\nSubject: Prize\r\n\r\nYou have won a free cash prize!\nClaim it now\x1a\xff\r\n"
)


def read_document_counts():
    output = subprocess.check_output([*COMMAND, "info", "--json"])
    return json.loads(output)["labels"]


def learn_ham(index):
    subprocess.run([*COMMAND, "learn", "ham", f"lunch at table {index}"], check=True)


def filter_message():
    """Return the header that filter prepends to MESSAGE, or None if it exits with EX_TEMPFAIL."""
    process = subprocess.run([*COMMAND, "filter"], input=MESSAGE, stdout=subprocess.PIPE)
    assert process.returncode in (0, EX_TEMPFAIL), f"exit status must be 0 or {EX_TEMPFAIL}, got {process}"
    assert process.stdout.endswith(MESSAGE), f"stdout must end with MESSAGE, got {process.stdout!r}"
    if process.returncode == EX_TEMPFAIL:
        return None
    return process.stdout.removesuffix(MESSAGE)


expected_counts = read_document_counts()
expected_counts["ham"] += UPDATE_COUNT
futures = []
with ThreadPoolExecutor(8) as executor:
    for index in range(UPDATE_COUNT):
        futures.append(executor.submit(learn_ham, index))
        futures.append(executor.submit(filter_message))
for future in futures:
    future.result()
actual_counts = read_document_counts()
assert actual_counts == expected_counts, f"document counts must be {expected_counts}, got {actual_counts}"

header = filter_message()
assert header.startswith(b"X-Naive-Bayes: "), f"header name must be X-Naive-Bayes, got {header!r}"
assert header.endswith(b"\r\n"), f"header must end with CRLF, got {header!r}"
print(f"All {UPDATE_COUNT} concurrent updates were saved, and filter preserved every byte of the message.")
