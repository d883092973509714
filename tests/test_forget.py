"""Tests that forget() undoes all of learn(): the counts, the correction weights and the calibration."""

import json
import re

import pytest

import naive_bayes
from naive_bayes import NaiveBayes
from tests.helpers import (
    fit_model,
    generate_documents,
    parametrize_persistence,
    read_correction_weights,
    read_learning_log,
    read_model_header,
    reload_model,
    shuffle_documents,
    train_incrementally,
)
from tests.strategies import (
    count_unsure_verdicts,
    predict_flat_probabilities,
    rename_labels,
    unzip_documents,
)

FITTED_DOCUMENTS = generate_documents(dict.fromkeys("pqr", 30), 0.5, length=6)
TEST_DOCUMENTS = generate_documents(dict.fromkeys("pqr", 30), 0.5, seed=1, length=6)
CORRECT_DOCUMENTS = shuffle_documents(generate_documents(dict.fromkeys("pqr", 15), 0.5, seed=2, length=6))
MISLABELLED_DOCUMENTS = rename_labels(
    shuffle_documents(generate_documents(dict.fromkeys("pqr", 20), 0.5, seed=3, length=6)),
    {"p": "q", "q": "r", "r": "p"},
)

parametrize_learning_methods = pytest.mark.parametrize(
    "learn_documents",
    [train_incrementally, lambda documents, model: model.partial_fit(*unzip_documents(documents))],
    ids=["learn", "partial_fit"],
)


def forget_documents(documents, model):
    """Call forget() for each document on model, and return the model."""
    for text, label in documents:
        model.forget(text, label)
    return model


def convert_to_messages(documents):
    """Return documents with a distinct message-id header line before each text."""
    return [
        (f"message-id: <{index}@example.com>\n{text}", label) for index, (text, label) in enumerate(documents)
    ]


def assert_equal_predictions(model, expected_model):
    """Assert that the probabilities and confidences on TEST_DOCUMENTS differ by at most 0.001."""
    assert predict_flat_probabilities(model, TEST_DOCUMENTS) == pytest.approx(
        predict_flat_probabilities(expected_model, TEST_DOCUMENTS), abs=0.001
    )
    for text, _ in TEST_DOCUMENTS:
        assert model.assess(text)[2] == pytest.approx(expected_model.assess(text)[2], abs=0.001)


@parametrize_persistence
@parametrize_learning_methods
@pytest.mark.parametrize(
    "reorder", [list, reversed, shuffle_documents], ids=["oldest_first", "newest_first", "shuffled"]
)
def test_forgetting_all_learned_documents_restores_fitted_model(prepare_model, learn_documents, reorder):
    fitted_model = fit_model(FITTED_DOCUMENTS)
    documents = [*MISLABELLED_DOCUMENTS, *MISLABELLED_DOCUMENTS[:5], FITTED_DOCUMENTS[0], ("", "p")]
    documents += [("zorp paa", "a new label"), ("zorp qaa", "a new label")]
    model = prepare_model(learn_documents(documents, reload_model(fitted_model)))
    assert read_correction_weights(model)
    assert read_model_header(model)["current"] != read_model_header(model)["fitted"]
    model = prepare_model(forget_documents(reorder(documents), model))
    assert_equal_predictions(model, fitted_model)
    assert model.to_bytes() == fitted_model.to_bytes()


@parametrize_persistence
@parametrize_learning_methods
def test_forgetting_latest_batch_restores_previous_file(prepare_model, learn_documents):
    model = learn_documents(CORRECT_DOCUMENTS, fit_model(FITTED_DOCUMENTS))
    expected_bytes = model.to_bytes()
    initial_unsure_count = count_unsure_verdicts(model, TEST_DOCUMENTS)
    model = prepare_model(learn_documents(MISLABELLED_DOCUMENTS, model))
    assert count_unsure_verdicts(model, TEST_DOCUMENTS) > 1.25 * initial_unsure_count
    forget_documents(MISLABELLED_DOCUMENTS, model)
    assert count_unsure_verdicts(model, TEST_DOCUMENTS) == initial_unsure_count
    assert model.to_bytes() == expected_bytes


def test_forgetting_all_documents_without_fit_yields_empty_model():
    model = forget_documents(CORRECT_DOCUMENTS, train_incrementally(CORRECT_DOCUMENTS))
    assert model.to_bytes() == NaiveBayes().to_bytes()


def test_reloading_between_forget_calls_yields_identical_model():
    model = train_incrementally(MISLABELLED_DOCUMENTS, fit_model(FITTED_DOCUMENTS))
    reloaded_model = reload_model(model)
    for text, label in MISLABELLED_DOCUMENTS[::5]:
        model.forget(text, label)
        reloaded_model = reload_model(reloaded_model.forget(text, label))
    assert reloaded_model.to_bytes() == model.to_bytes()


@parametrize_persistence
def test_forget_undoes_latest_occurrence_of_repeated_text(prepare_model):
    text = "paa pab pac pad"
    model = fit_model(FITTED_DOCUMENTS)
    snapshots = []
    for label in "qqrq":
        snapshots.append((label, model.to_bytes()))
        model = prepare_model(model.learn(text, label))
    for label, expected_bytes in reversed(snapshots):
        model = prepare_model(model.forget(text, label))
        assert model.to_bytes() == expected_bytes


def test_forgetting_fitted_document_preserves_log_and_other_weights():
    model = fit_model([*FITTED_DOCUMENTS, ("zorp paa", "r")]).learn("paa pab pac", "q")
    expected_state = read_correction_weights(model), read_learning_log(model)
    model.forget("zorp paa", "r")
    assert (read_correction_weights(model), read_learning_log(model)) == expected_state


@parametrize_persistence
def test_moving_message_equals_learning_it_under_final_label(prepare_model):
    message = "message-id: <1@example.com>\npaa pab pac"
    model = train_incrementally(CORRECT_DOCUMENTS, fit_model(FITTED_DOCUMENTS))
    expected_bytes = reload_model(model).learn(message, "p").to_bytes()
    for label in "q", "a new label", "r", "p":
        model = prepare_model(model.learn(message, label))
    assert model.to_bytes() == expected_bytes


@parametrize_persistence
@parametrize_learning_methods
def test_forgetting_moved_messages_restores_fitted_model(prepare_model, learn_documents):
    fitted_model = fit_model(FITTED_DOCUMENTS)
    messages = convert_to_messages(MISLABELLED_DOCUMENTS[:30])
    moved_messages = rename_labels(messages, {"q": "p", "r": "q", "p": "r"})
    model = prepare_model(learn_documents(messages, reload_model(fitted_model)))
    model = prepare_model(learn_documents(moved_messages, model))
    assert len(read_learning_log(model)) == len(messages)
    assert forget_documents(moved_messages, model).to_bytes() == fitted_model.to_bytes()


@parametrize_persistence
def test_file_contains_no_feature_of_forgotten_document(prepare_model):
    private_document = ("paa pab swordfish pac", "q")
    model = fit_model(FITTED_DOCUMENTS).learn(*private_document)
    assert "swordfish" in read_correction_weights(model)
    model = prepare_model(train_incrementally(MISLABELLED_DOCUMENTS[:20], model))
    assert not re.search(b"swor|fish", model.forget(*private_document).to_bytes())


@parametrize_persistence
def test_new_label_inherits_no_weights_from_forgotten_label(prepare_model):
    model = fit_model(FITTED_DOCUMENTS).learn("zorp blick", "s").learn("zorp blick", "p")
    assert ("p", "s") in read_correction_weights(model)["zorp"]
    model = prepare_model(model.forget("zorp blick", "s"))
    assert read_correction_weights(model.learn("unrelated", "t")) == {}


def test_learning_log_contains_no_text():
    model = train_incrementally(MISLABELLED_DOCUMENTS)
    strings = re.findall('"(.*?)"', json.dumps(read_learning_log(model)))
    assert len(strings) == len(MISLABELLED_DOCUMENTS)
    assert all(re.fullmatch("[0-9a-f]{16}", string) for string in strings)


def test_forget_undoes_weights_of_custom_token_that_equals_bigram():
    def split_on_commas(text):
        return text.split(",")

    model = fit_model([("a,b", "p"), ("a b,c", "p"), ("d", "q")], tokenizer=split_on_commas)
    expected_bytes = model.to_bytes()
    assert read_correction_weights(model.learn("a,b,a b", "q"))
    assert model.forget("a,b,a b", "q").to_bytes() == expected_bytes


# ---- Expiry of old records ---------------------------------------------------------------------------------

MAX_RECORD_AGE = 20


@pytest.fixture
def short_record_age(monkeypatch):
    monkeypatch.setattr(naive_bayes._LearningLog, "MAX_AGE", MAX_RECORD_AGE)


@pytest.mark.usefixtures("short_record_age")
@parametrize_persistence
def test_expired_record_keeps_only_its_weight_update(prepare_model):
    documents = shuffle_documents(CORRECT_DOCUMENTS + MISLABELLED_DOCUMENTS[:10])
    model = fit_model(FITTED_DOCUMENTS)
    for text, label in documents:
        model = prepare_model(model.learn(text, label))
    records = read_learning_log(model)
    assert MAX_RECORD_AGE < len(records) < len(documents)
    for _, _, _, update, example, *_ in records[:-MAX_RECORD_AGE]:
        assert update is not None
        assert example is None


@pytest.mark.usefixtures("short_record_age")
@parametrize_persistence
@parametrize_learning_methods
def test_forgetting_expired_documents_restores_fitted_model(prepare_model, learn_documents):
    fitted_model = fit_model(FITTED_DOCUMENTS)
    documents = shuffle_documents(CORRECT_DOCUMENTS + MISLABELLED_DOCUMENTS[:20])
    model = prepare_model(learn_documents(documents, reload_model(fitted_model)))
    forget_documents(shuffle_documents(documents, seed=1), model)
    assert_equal_predictions(model, fitted_model)
    assert model.to_bytes() == fitted_model.to_bytes()


@pytest.mark.usefixtures("short_record_age")
def test_repeated_learn_and_forget_does_not_expire_other_records():
    model = train_incrementally(CORRECT_DOCUMENTS[:10], fit_model(FITTED_DOCUMENTS))
    expected_records = read_learning_log(model)
    for _ in range(MAX_RECORD_AGE):
        model.learn("zorp", "p").forget("zorp", "p")
    assert read_learning_log(model) == expected_records
