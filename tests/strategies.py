"""Hypothesis strategies, document utilities and metrics shared by the tests of the classifier."""

import math

from hypothesis import strategies as st

words = st.sampled_from(["win", "cash", "lunch", "noon", "the", "é", "!"])
texts = st.lists(words, max_size=6).map(" ".join)
labels = st.sampled_from(["a", "b", "c"])
corpora = st.lists(st.tuples(texts, labels), min_size=1, max_size=12)
messages = st.sampled_from(["win", "é"]).map("subject: {}\nmessage-id: <1@a>\nnoon".format)


def unzip_documents(documents):
    """Return the texts and the labels of a list of (text, label) tuples, as two lists."""
    return [text for text, _ in documents], [label for _, label in documents]


def select_documents(documents, target_label):
    return [(text, label) for text, label in documents if label == target_label]


def classify_documents(model, documents):
    """Return a (verdict, expected_label) tuple for each document."""
    return [(model.classify(text), label) for text, label in documents]


def predict_label_probability(model, text, label):
    _, probabilities = model.judge(text)
    return probabilities[label]


def compute_log_loss(model, documents):
    """Return the mean negative log probability that model assigns to each document's label."""
    losses = [-math.log(predict_label_probability(model, text, label)) for text, label in documents]
    return sum(losses) / len(losses)


def compute_accuracy(model, documents):
    return model.score(*unzip_documents(documents))


def count_confident_spam(verdicts):
    return sum(verdict.label == "spam" and not verdict.unsure for verdict in verdicts)


def count_unsure_verdicts(model, documents):
    return sum(model.classify(text).unsure for text, _ in documents)


def predict_flat_probabilities(model, documents):
    """Return every label's probability for every document in one list, which pytest.approx() accepts."""
    texts, _ = unzip_documents(documents)
    return [probability for row in model.predict_proba(texts) for probability in row]


def rename_labels(documents, label_mapping):
    """Return documents with each label in label_mapping replaced."""
    return [(text, label_mapping.get(label, label)) for text, label in documents]
