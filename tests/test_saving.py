"""Saving models: permissions, crash safety, locks and concurrent writers."""

import copy
import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError
from tests.helpers import (
    ROOT,
    fit_model,
    get_file_mode,
    requires_posix,
    run_command,
    save_to_bytes,
    write_files,
)


@requires_posix
def test_save_preserves_mode_and_follows_symlink(tiny_model, model_file):
    model_file.chmod(0o640)
    Path("link.json").symlink_to(model_file)
    tiny_model.save("link.json")
    assert Path("link.json").is_symlink()
    assert model_file.read_bytes() == save_to_bytes(tiny_model)
    assert get_file_mode(model_file) == 0o640


@requires_posix
@pytest.mark.parametrize(
    "derive_model",
    [
        copy.copy,
        lambda model: model.prune(2),
        lambda model: model.relabel({}),
        lambda model: NaiveBayes().merge(model),
    ],
    ids=["copy", "prune", "relabel", "merge"],
)
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
def test_derived_model_inherits_source_file_mode(tiny_model, default_umask, derive_model, mode):
    tiny_model.save("source.json", mode)
    tiny_model.save("old.json")
    for name in "new.json", "old.json":
        derive_model(NaiveBayes.load("source.json")).save(name)
        assert get_file_mode(name) == mode


@requires_posix
def test_save_and_update_reject_read_only_file(tiny_model, model_file, sample_model_bytes):
    model_file.chmod(0o444)
    with pytest.raises(NaiveBayesError, match="read-only"):
        tiny_model.save(model_file)
    with pytest.raises(NaiveBayesError, match="read-only"), NaiveBayes.update(model_file) as model:
        model.learn("zorp", "spam")
    assert (model_file.read_bytes(), os.listdir()) == (sample_model_bytes, ["model.json"])


@requires_posix
def test_save_succeeds_when_fchmod_and_fchown_fail(tiny_model, model_file, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchmod", raise_permission_error)
    monkeypatch.setattr(os, "fchown", raise_permission_error)
    tiny_model.save(model_file)
    assert (model_file.read_bytes(), get_file_mode(model_file)) == (tiny_model.to_bytes(), 0o600)


@requires_posix
def test_write_failure_preserves_existing_model(model_file, sample_model_bytes):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))

    result = run_command("learn", "spam", "zorp", status=1, preexec_fn=limit_file_size)
    assert b"cannot write" in result.stderr
    assert model_file.read_bytes() == sample_model_bytes
    assert os.listdir() == ["model.json"]


@requires_posix
def test_sigkill_during_save_preserves_model_and_releases_lock(model_file, sample_model_bytes):
    script = """
import os, signal
import naive_bayes
os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
naive_bayes.main()
"""
    command = [sys.executable, "-c", script, "learn", "spam", "zorp", "-m", model_file.resolve()]
    assert subprocess.run(command, cwd=ROOT).returncode == -9
    assert model_file.read_bytes() == sample_model_bytes
    run_command("learn", "spam", "zorp", timeout=60)
    assert os.listdir() == ["model.json"]


@pytest.mark.parametrize(
    "derive_model",
    [lambda model: model, copy.copy, lambda model: model.prune(1)],
    ids=["same", "copy", "prune"],
)
def test_save_rejects_stale_model_and_suggests_update(tiny_model, derive_model):
    tiny_model.save("model.json")
    current_model, stale_model = NaiveBayes.load("model.json"), NaiveBayes.load("model.json")
    current_model.learn("one", "ham").save("model.json")
    current_model.learn("two", "ham").save("model.json")
    with pytest.raises(NaiveBayesError, match="NaiveBayes.update"):
        derive_model(stale_model.learn("three", "ham")).save(Path("model.json").resolve())
    assert Path("model.json").read_bytes() == current_model.to_bytes()
    stale_model.save("elsewhere.json")


def test_save_of_fitted_model_does_not_overwrite_concurrent_update(tiny_model):
    tiny_model.save("model.json")
    tiny_model.learn("local", "ham").save("model.json")
    with NaiveBayes.update("model.json") as concurrent_model:
        concurrent_model.learn("concurrent", "ham")
    with pytest.raises(NaiveBayesError, match="NaiveBayes.update"):
        tiny_model.learn("more", "ham").save("model.json")
    assert {"local", "concurrent"} <= NaiveBayes.load("model.json").vocabulary


@requires_posix
def test_concurrent_save_without_effective_lock_leaves_valid_model(tiny_model, monkeypatch):
    concurrent_model, original_fsync = fit_model([("win", "a"), ("noon", "b")]), os.fsync

    def start_concurrent_save(descriptor):
        """Run a second save that creates its temporary file but neither renames nor removes it."""
        monkeypatch.setattr(os, "fsync", original_fsync)
        with suppress(NaiveBayesError):
            monkeypatch.setattr(naive_bayes, "_replace_file", lambda *_: None)
            monkeypatch.setattr(os, "remove", lambda path: None)
            concurrent_model.save("model.json")
        monkeypatch.undo()

    path = os.path.abspath("model.json")
    monkeypatch.setattr(os, "fsync", start_concurrent_save)
    tiny_model.save(path)
    assert Path(path).read_bytes() == tiny_model.to_bytes()


@requires_posix
def test_save_ignores_estale_on_unlock(tiny_model, monkeypatch):
    import fcntl

    def fail_on_unlock(descriptor, operation):
        if operation == fcntl.LOCK_UN:
            raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(fcntl, "flock", fail_on_unlock)
    tiny_model.save("model.json")
    assert Path("model.json").read_bytes() == tiny_model.to_bytes()


def test_update_creates_private_model_and_saves_only_on_success(default_umask):
    with NaiveBayes.update("model.json", str.split) as model:
        model.learn("One", "a")
    with pytest.raises(KeyError), NaiveBayes.update("model.json", str.split) as model:
        model.learn("Two", "b")
        raise KeyError
    assert NaiveBayes.load("model.json", str.split).classes_ == ["a"]
    if os.name == "posix":
        assert get_file_mode("model.json") == 0o600
        assert os.listdir() == ["model.json"]


@pytest.mark.parametrize(
    "apply_operation, expects_write",
    [
        (lambda model: model.classify("win"), False),
        (lambda model: model.learn("win", "spam"), True),
        (lambda model: model.forget("win cash prize", "spam"), True),
        (lambda model: model.fit(["win"], ["spam"]), True),
    ],
)
def test_update_writes_only_modified_model(tiny_model, apply_operation, expects_write):
    tiny_model.save("model.json")
    os.utime("model.json", (0, 0))
    with NaiveBayes.update("model.json") as model:
        apply_operation(model)
    assert (os.stat("model.json").st_mtime > 0) == expects_write
    assert Path("model.json").read_bytes() == model.to_bytes()


def test_update_saves_to_locked_path_after_chdir():
    os.mkdir("elsewhere")
    path = Path("model.json").resolve()
    with NaiveBayes.update("model.json") as model:
        os.chdir("elsewhere")
        model.learn("win", "spam")
    assert (path.exists(), os.listdir()) == (True, [])


@pytest.mark.parametrize("file_exists", [True, False])
def test_nested_update_is_not_lost(tiny_model, file_exists):
    if file_exists:
        tiny_model.save("model.json")
    with suppress(NaiveBayesError), NaiveBayes.update("model.json") as outer_model:
        with NaiveBayes.update("model.json") as inner_model:
            inner_model.learn("inner", "ham")
        outer_model.learn("outer", "ham")
    assert "inner" in NaiveBayes.load("model.json").vocabulary


def test_concurrent_threads_and_processes_lose_no_updates():
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from naive_bayes import NaiveBayes
def update_model(number):
    with NaiveBayes.update(sys.argv[1]) as model:
        model.learn(f"text {number}", sys.argv[2])
list(ThreadPoolExecutor(3).map(update_model, range(12)))
"""
    command = [sys.executable, "-c", script, Path("model.json").resolve()]
    workers = [subprocess.Popen([*command, label], cwd=ROOT) for label in "abc"]
    assert [worker.wait(120) for worker in workers] == [0, 0, 0]
    assert NaiveBayes.load("model.json").summary().documents == dict.fromkeys("abc", 12)


def fail_on_wait():
    raise AssertionError("on_wait was called: the lock is already held")


def acquire_and_release_lock(path, on_wait=fail_on_wait):
    with NaiveBayes.lock(path, on_wait):
        pass


def test_lock_blocks_only_writers_of_same_model(tiny_model):
    wait_event = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with NaiveBayes.lock("model.json", fail_on_wait):
            tiny_model.save("model.json")
            pool.submit(NaiveBayes.load, "model.json").result(60)
            pool.submit(acquire_and_release_lock, "other.json").result(60)
            blocked_writer = pool.submit(acquire_and_release_lock, "model.json", wait_event.set)
            assert wait_event.wait(60) and not blocked_writer.done()
        blocked_writer.result(60)


@requires_posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_retain_lock_after_parent_releases_it():
    read_descriptor, write_descriptor = os.pipe()
    with NaiveBayes.lock("model.json"):
        child_pid = os.fork()
        if child_pid == 0:
            os.read(read_descriptor, 1)
            os._exit(0)
    try:
        acquire_and_release_lock("model.json")
    finally:
        os.write(write_descriptor, b".")
        os.waitpid(child_pid, 0)
        os.close(read_descriptor)
        os.close(write_descriptor)


@requires_posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_release_parent_lock():
    with ExitStack() as stack:
        stack.enter_context(NaiveBayes.lock("model.json"))
        child_pid = os.fork()
        if child_pid == 0:
            try:
                stack.close()
            finally:
                os._exit(0)
        os.waitpid(child_pid, 0)
        with ThreadPoolExecutor(1) as pool, pytest.raises(AssertionError, match="already held"):
            pool.submit(acquire_and_release_lock, "model.json").result(60)


@pytest.mark.parametrize(
    "name",
    [
        ".m.json.tmp-backup1",
        ".m.json.tmp-0123abcd",
        ".m.json.naive-bayes-tmp-notes",
        ".m.json.naive-bayes-tmp-0123abcd.bak",
        ".other.json.naive-bayes-tmp-0123abcd",
    ],
)
def test_save_deletes_only_its_own_temporary_files(tiny_model, name):
    write_files({name: "user data", ".m.json.naive-bayes-tmp-0123abcd": "stale"})
    tiny_model.save("m.json")
    assert set(os.listdir()) - {".m.json.lock"} == {name, "m.json"}


def test_learn_prints_no_result_if_save_fails(model_file):
    model_file.chmod(0o444)
    assert run_command("learn", "ham", "hello there", status=1).stdout == b""


@requires_posix
def test_model_derived_inside_update_of_missing_file_is_private(default_umask):
    with NaiveBayes.update("model.json") as model:
        model.learn("win cash", "junk").relabel({"junk": "spam"}).save("copy.json")
    assert get_file_mode("copy.json") == get_file_mode("model.json") == 0o600
