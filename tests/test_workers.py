"""Tests of concurrency: threads that share a model, and worker processes."""

import itertools
import multiprocessing
import operator
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError
from tests.helpers import ROOT, requires_posix, write_files

EXIT_SENTINEL = "exit"


def test_concurrent_classify_on_newly_loaded_model_matches_sequential_results(model_file, sample_documents):
    texts = [text for text, _ in sample_documents]
    shared_model = NaiveBayes.load(model_file)
    with ThreadPoolExecutor(8) as executor:
        verdicts = list(executor.map(shared_model.classify, texts))
    reference_model = NaiveBayes.load(model_file)
    assert verdicts == [reference_model.classify(text) for text in texts]


@pytest.mark.parametrize(
    "has_main_guard, tokenizer_source, expected_pattern",
    [
        (True, "None", "'a', 'b'"),
        (False, "None", "BayesError.*__main__"),
        (True, "lambda text: [text]", "BayesError.*lambda"),
    ],
)
def test_parallel_fit_with_spawn_succeeds_or_reports_cause(
    has_main_guard, tokenizer_source, expected_pattern
):
    condition = '__name__ == "__main__"' if has_main_guard else "True"
    script = f"""
import multiprocessing
from naive_bayes import NaiveBayes
if {condition}:
    multiprocessing.set_start_method("spawn", force=True)
    model = NaiveBayes(tokenizer={tokenizer_source})
    print(model.fit(["win", "noon"], ["a", "b"], jobs=2).classes_)
"""
    write_files({"script.py": script})
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    process = subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True, timeout=120)
    output_lines = (process.stdout + process.stderr).decode().splitlines()
    assert re.search(expected_pattern, output_lines[-1])


def negate_numbers(numbers):
    """Yield each number negated. Raise outside the range 0 to 999, and exit the process at EXIT_SENTINEL."""
    for number in numbers:
        if number == EXIT_SENTINEL:
            os._exit(0)
        yield -naive_bayes._validate_number(number, "it", 0, 999)


@pytest.mark.parametrize("item_count", [0, 1, 7, 500])
def test_parallel_map_preserves_order_and_bounds_prefetch(item_count):
    numbers = iter(range(item_count))
    results = naive_bayes._run_in_workers(negate_numbers, numbers, jobs=3, chunk_size=4)
    first_results = list(itertools.islice(results, 1))
    consumed_count = item_count - operator.length_hint(numbers)
    assert consumed_count <= 20
    assert first_results + list(results) == [-number for number in range(item_count)]


@pytest.mark.parametrize(
    "failing_item, expected_message", [(EXIT_SENTINEL, "a worker process died"), (-1, "got -1")]
)
@pytest.mark.parametrize("failure_index", [0, 49])
def test_parallel_map_raises_when_worker_exits_or_rejects_item(failing_item, expected_message, failure_index):
    items = [*range(failure_index), failing_item, *range(49 - failure_index)]
    with pytest.raises(NaiveBayesError, match=expected_message):
        list(naive_bayes._run_in_workers(negate_numbers, iter(items), jobs=2))


def raise_key_error(text):
    raise KeyError("missing token")


def raise_unpicklable_error(text):
    raise RuntimeError("missing token", lambda: None)


@pytest.mark.parametrize(
    "tokenizer, expected_type", [(raise_key_error, KeyError), (raise_unpicklable_error, NaiveBayesError)]
)
def test_parallel_fit_raises_tokenizer_exception_and_leaves_no_process(tokenizer, expected_type, capfd):
    with pytest.raises(expected_type, match="missing token"):
        NaiveBayes(tokenizer=tokenizer).fit(["win", "noon"], ["a", "b"], jobs=2)
    assert multiprocessing.active_children() == []
    assert capfd.readouterr().err == ""


def test_parallel_fit_in_daemon_process_reports_daemon_as_cause(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.raises(NaiveBayesError, match="daemon process.*jobs=1"):
        NaiveBayes().fit(["win", "noon"], ["a", "b"], jobs=2)


@requires_posix
@pytest.mark.parametrize(
    "statement, expected_status, expected_pattern",
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "error: a worker process died.*\n"),
        ("raise MemoryError", 1, "error: out of memory.*\n"),
        ("os.kill(multiprocessing.parent_process().pid, signal.SIGKILL); time.sleep(90)", -9, ""),
    ],
    ids=["killed_worker", "memory_error", "killed_parent"],
)
def test_process_failure_ends_busy_workers_with_at_most_one_error_line(
    model_file, statement, expected_status, expected_pattern
):
    script = f"""
import multiprocessing, os, signal, sys, time
import naive_bayes

def judge(self, text, threshold):
    if text.startswith("fail"):
        {statement}
    time.sleep(90)

naive_bayes.NaiveBayes.judge = judge
if __name__ == "__main__":
    sys.exit(naive_bayes.main(["classify", "--lines", "--file", "texts.txt", "--jobs", "2"]))
"""
    # The first worker blocks on its chunk, and the second one fails.
    texts = "block\n" * naive_bayes._CLASSIFY_CHUNK_SIZE + "fail\n"
    write_files({"script.py": script, "texts.txt": texts})
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    # The workers inherit the output pipes, so run() returns only after all of them have exited.
    process = subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True, timeout=60)
    assert process.returncode == expected_status
    assert re.fullmatch(expected_pattern, process.stderr.decode())
