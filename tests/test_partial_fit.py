"""Tests of batch learning with partial_fit()."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError
from tests import strategies
from tests.helpers import (
    SPAM_MESSAGE,
    fit_model,
    generate_documents,
    parametrize_model_types,
    read_saved_counts,
    reload_model,
    shuffle_documents,
    train_incrementally,
)
from tests.strategies import compute_accuracy, compute_log_loss, unzip_documents

batches = st.lists(st.tuples(strategies.texts | strategies.messages, strategies.labels), max_size=10)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(naive_bayes, "_MAX_DOCUMENTS_PER_CHUNK", 4)


@parametrize_model_types
@given(batches, batches)
def test_partial_fit_counts_equal_learn_on_each_document(make, fitted_documents, documents):
    model = fit_model(fitted_documents, make).partial_fit(*unzip_documents(documents))
    expected_model = train_incrementally(documents, fit_model(fitted_documents, make))
    assert read_saved_counts(model) == read_saved_counts(expected_model)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("separation", [0, 10], ids=["same_chunk", "later_chunk"])
def test_repeated_message_keeps_last_label(separation):
    documents = [(SPAM_MESSAGE, "first"), *generate_documents({"p": separation}), (SPAM_MESSAGE, "last")]
    model = NaiveBayes().partial_fit(*unzip_documents(documents))
    assert model.labels_of(SPAM_MESSAGE) == ["last"]
    assert read_saved_counts(model) == read_saved_counts(train_incrementally(documents))


def test_partial_fit_on_one_document_equals_learn(tiny_model):
    expected_bytes = reload_model(tiny_model).learn("win cash", "ham").to_bytes()
    assert tiny_model.partial_fit(["win cash"], ["ham"]).to_bytes() == expected_bytes


def test_partial_fit_accepts_iterators_and_label_outside_classes(tiny_model):
    assert (
        tiny_model.partial_fit(iter(["kernel panic"]), iter(["bug"]), classes=["ham", "spam"]) is tiny_model
    )
    assert tiny_model.summary().documents == {"bug": 1, "ham": 1, "spam": 1}
    assert tiny_model.predict(["kernel panic"]) == ["bug"]


def test_empty_batch_leaves_model_unchanged(tiny_model):
    original_bytes = tiny_model.to_bytes()
    assert tiny_model.partial_fit([], []).to_bytes() == original_bytes


def test_update_saves_model_after_partial_fit():
    with NaiveBayes.update("model.json") as model:
        model.partial_fit(["win", "lunch"], ["spam", "ham"])
    assert NaiveBayes.load("model.json").summary().documents == {"ham": 1, "spam": 1}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "last_texts, last_labels, expected_message",
    [
        ([None], ["spam"], "row 10"),
        (["win"], [1], "differ in type"),
        (["win"], [""], "row 10"),
        (["win"], [], "one label per text"),
        ([], ["spam"], "one label per text"),
    ],
)
def test_invalid_row_in_later_chunk_leaves_model_unchanged(
    tiny_model, last_texts, last_labels, expected_message
):
    texts, labels = unzip_documents(generate_documents({"ham": 5, "new": 5}))
    original_bytes = tiny_model.to_bytes()
    with pytest.raises(NaiveBayesError, match=expected_message):
        tiny_model.partial_fit(iter(texts + last_texts), iter(labels + last_labels))
    assert tiny_model.to_bytes() == original_bytes


def split_or_raise(text):
    """Tokenize on whitespace, but raise RuntimeError for the text "invalid"."""
    if text == "invalid":
        raise RuntimeError("cannot tokenize 'invalid'")
    return text.split()


@pytest.mark.usefixtures("small_chunks")
@parametrize_model_types
@pytest.mark.parametrize("is_loaded", [False, True])
def test_tokenizer_error_in_later_chunk_leaves_model_unchanged(make, is_loaded):
    model = fit_model(generate_documents({"p": 10, "q": 10}), make, tokenizer=split_or_raise)
    model.learn(SPAM_MESSAGE, "p").learn("paa pab", "q")
    expected_model = reload_model(model, tokenizer=split_or_raise)
    if is_loaded:
        model = reload_model(model, tokenizer=split_or_raise)
    documents = [(SPAM_MESSAGE, "q"), *shuffle_documents(generate_documents({"p": 6, "new": 6}, 0, seed=1))]
    texts, labels = unzip_documents(documents)
    model.predict(texts)  # Populate the caches, which the failed batch must not corrupt.
    with pytest.raises(RuntimeError, match="cannot tokenize"):
        model.partial_fit([*texts, "invalid"], [*labels, "p"])
    assert model.to_bytes() == expected_model.to_bytes()
    assert model.predict_proba(texts) == expected_model.predict_proba(texts)
    assert model.partial_fit(texts, labels).to_bytes() == expected_model.partial_fit(texts, labels).to_bytes()


def test_batch_sorted_by_label_yields_same_model_as_shuffled_batch():
    documents = generate_documents(dict.fromkeys("pqrs", 40))
    sorted_model = NaiveBayes().partial_fit(*unzip_documents(documents))
    shuffled_model = NaiveBayes().partial_fit(*unzip_documents(shuffle_documents(documents)))
    assert sorted_model.to_bytes() == shuffled_model.to_bytes()


def test_partial_fit_accuracy_and_log_loss_are_close_to_fit():
    label_sizes = dict.fromkeys("pqrstu", 50)
    documents = generate_documents(label_sizes, 0.15)
    test_documents = generate_documents(label_sizes, 0.15, seed=1)
    model = NaiveBayes().partial_fit(*unzip_documents(documents))
    batch_model = fit_model(documents)
    assert compute_accuracy(model, test_documents) > compute_accuracy(batch_model, test_documents) - 0.05
    assert (
        compute_log_loss(model, test_documents) < 1.2 * compute_log_loss(batch_model, test_documents) + 0.06
    )
