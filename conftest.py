"""Fixtures shared by all test modules."""

import os
import shutil
from pathlib import Path

import pytest

from naive_bayes import read_corpus
from tests.helpers import ROOT, fit_model, save_to_bytes, write_files


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    """Run every test with tmp_path as its working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny_model():
    """Return a model fitted on one spam document and one ham document."""
    return fit_model([("win cash prize", "spam"), ("lunch at noon", "ham")])


@pytest.fixture(scope="session")
def sample_documents():
    """Return the (text, label) tuples of the sample corpus."""
    return list(read_corpus(ROOT / "corpus"))


@pytest.fixture(scope="session")
def sample_model_bytes(sample_documents):
    """Return the serialized default model fitted on sample_documents."""
    return save_to_bytes(fit_model(sample_documents))


@pytest.fixture
def model_file(sample_model_bytes):
    """Write sample_model_bytes to model.json in the working directory, and return its path."""
    write_files({"model.json": sample_model_bytes})
    return Path("model.json")


@pytest.fixture
def default_umask():
    """Set the umask to 0o022 for the duration of the test."""
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def checkout():
    """Copy naive_bayes.py and the sample corpus into the working directory."""
    shutil.copy(ROOT / "naive_bayes.py", ".")
    shutil.copytree(ROOT / "corpus", "corpus")
