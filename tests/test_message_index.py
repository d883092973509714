"""Tests of the message index, which deduplicates texts that have a Message-ID header."""

import pytest

from naive_bayes import NaiveBayes, NaiveBayesError
from tests.helpers import (
    HAM_MESSAGE,
    SPAM_MESSAGE,
    fit_model,
    generate_unknown_words,
    read_saved_counts,
    reload_model,
    shuffle_documents,
)
from tests.strategies import unzip_documents


@pytest.mark.parametrize("options", [{}, {"views": False}, {"tokenizer": str.split}])
@pytest.mark.parametrize("label_sequence", ["spam", "spam spam", "ham spam", "spam ham ham spam"])
def test_learn_counts_message_once_under_latest_label(label_sequence, options):
    model = fit_model([(HAM_MESSAGE, "ham")], **options)
    for label in label_sequence.split():
        model = reload_model(model.learn(SPAM_MESSAGE, label), tokenizer=options.get("tokenizer"))
        assert model.labels_of(SPAM_MESSAGE) == [label]
    expected_model = fit_model([(HAM_MESSAGE, "ham"), (SPAM_MESSAGE, "spam")], **options)
    assert read_saved_counts(model) == read_saved_counts(expected_model)


def test_learn_is_idempotent_for_indexed_message():
    model = fit_model([(HAM_MESSAGE, "ham"), (SPAM_MESSAGE, "spam")])
    original_bytes = model.to_bytes()
    assert model.learn(SPAM_MESSAGE, "spam").to_bytes() == original_bytes


def test_index_identifies_message_by_full_text():
    model = NaiveBayes().learn(SPAM_MESSAGE, "spam").learn(SPAM_MESSAGE + "!", "ham")
    assert model.labels_of(SPAM_MESSAGE) == ["spam"]
    assert model.labels_of(SPAM_MESSAGE + "!") == ["ham"]
    assert model.labels_of(SPAM_MESSAGE + "?") == []


@pytest.mark.parametrize(
    "model_factory, text",
    [
        (NaiveBayes, "win a prize"),
        (NaiveBayes, "subject: cash\nin the body:\nmessage-id: <1@example.com>"),
        (NaiveBayes, "subject: message-id: <1@example.com>"),
        (NaiveBayes.textbook, SPAM_MESSAGE),
    ],
)
def test_unindexed_text_is_counted_on_every_occurrence(model_factory, text):
    model = fit_model([(text, "spam")] * 2, model_factory)
    model.learn(text, "spam").learn(text, "ham")
    assert model.summary().documents == {"ham": 1, "spam": 3}
    assert model.labels_of(text) is None


def test_forget_rejects_message_not_indexed_under_label():
    message_with_same_tokens = SPAM_MESSAGE.replace("win", "WIN")
    model = fit_model([(SPAM_MESSAGE, "spam"), (SPAM_MESSAGE.upper(), "ham"), (SPAM_MESSAGE.upper(), "spam")])
    for text, label in (SPAM_MESSAGE, "ham"), (message_with_same_tokens, "spam"):
        with pytest.raises(NaiveBayesError, match="never learned"):
            model.forget(text, label)
    assert model.forget(SPAM_MESSAGE, "spam").labels_of(SPAM_MESSAGE) == []
    with pytest.raises(NaiveBayesError, match="never learned"):
        model.forget(SPAM_MESSAGE, "spam")


@pytest.mark.parametrize("jobs", [1, 3])
def test_fit_counts_message_once_per_label(jobs):
    # The padding puts duplicates of a message in different chunks, and thus in different workers.
    padding = " " * 9000
    padded_documents = []
    for index in range(20):
        message = f"message-id: <{index}@a>\n{generate_unknown_words(9, index)}{padding}"
        padded_documents.append((message, "pq"[index % 2]))
    documents = [*padded_documents, (SPAM_MESSAGE, "p"), (SPAM_MESSAGE, "q")]
    texts, labels = unzip_documents(shuffle_documents(documents * 3))

    model = NaiveBayes().fit(texts, labels, jobs=jobs)
    assert model.to_bytes() == fit_model(documents).to_bytes()
    assert model.summary().documents == {"p": 11, "q": 11}
    assert model.labels_of(SPAM_MESSAGE) == ["p", "q"]

    model.learn(SPAM_MESSAGE, "q")
    expected_model = fit_model([*padded_documents, (SPAM_MESSAGE, "q")])
    assert read_saved_counts(model) == read_saved_counts(expected_model)


@pytest.mark.parametrize("label", ["spam", "ham"])
def test_message_in_two_merged_models_counts_twice_until_relearned(label):
    first_model = fit_model([(SPAM_MESSAGE, "spam")])
    second_model = fit_model([(SPAM_MESSAGE, "spam"), (HAM_MESSAGE, "ham")])
    merged_model = first_model.merge(second_model)
    assert merged_model.summary().documents == {"ham": 1, "spam": 2}

    merged_model.learn(SPAM_MESSAGE, label)
    expected_model = fit_model([(SPAM_MESSAGE, label), (HAM_MESSAGE, "ham")])
    assert read_saved_counts(merged_model) == read_saved_counts(expected_model)


def test_relearning_message_after_prune_removes_its_remaining_counts():
    model = fit_model([(SPAM_MESSAGE, "ham"), (HAM_MESSAGE, "ham")]).prune(2)
    assert "prize" not in model.vocabulary
    assert model.labels_of(SPAM_MESSAGE) == ["ham"]

    model.learn(SPAM_MESSAGE, "spam").forget(HAM_MESSAGE, "ham")
    expected_model = fit_model([(SPAM_MESSAGE, "spam")])
    assert read_saved_counts(model) == read_saved_counts(expected_model)
