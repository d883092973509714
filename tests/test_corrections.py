"""Tests of the correction weights, and of what each model operation does to them."""

import json
import math
import random
from collections import Counter

import pytest

from naive_bayes import NaiveBayes, NaiveBayesError
from tests.helpers import (
    fit_model,
    generate_documents,
    generate_unknown_words,
    list_parsed_tables,
    parametrize_persistence,
    read_correction_weights,
    read_learning_log,
    read_saved_counts,
    reload_model,
    remove_correction_weights,
    shuffle_documents,
    train_incrementally,
)
from tests.strategies import (
    compute_accuracy,
    predict_flat_probabilities,
    rename_labels,
    select_documents,
    unzip_documents,
)

FITTED_DOCUMENTS = generate_documents(dict.fromkeys("pqr", 30), 0.4, length=6)
# The labels are random, so every ordered pair of labels gets correction weights.
LEARNED_DOCUMENTS = shuffle_documents(generate_documents(dict.fromkeys("pqr", 15), 0, seed=1, length=6))
TEST_DOCUMENTS = generate_documents(dict.fromkeys("pqr", 20), 0.2, seed=2, length=6)


@pytest.fixture(scope="module")
def corrected_model_bytes():
    return train_incrementally(LEARNED_DOCUMENTS, fit_model(FITTED_DOCUMENTS)).to_bytes()


@pytest.fixture
def corrected_model(corrected_model_bytes):
    """Return a loaded model that has correction weights for all six ordered pairs of its labels."""
    model = NaiveBayes.from_bytes(corrected_model_bytes)
    assert len({pair for weights in read_correction_weights(model).values() for pair in weights}) == 6
    return model


def remap_weights(weights_by_term, label_mapping):
    """Return the weights under new labels, without the pairs that are joined or not in label_mapping."""
    remapped_weights = {}
    for term, weights in weights_by_term.items():
        for label_pair, weight in weights.items():
            correct_label, incorrect_label = map(label_mapping.get, label_pair)
            if correct_label and incorrect_label and correct_label != incorrect_label:
                remapped_weights.setdefault(term, Counter())[correct_label, incorrect_label] += weight
    return remapped_weights


# ---- Learning and prediction -------------------------------------------------------------------------------


def generate_transactions(labels_by_payee, count_per_payee, seed):
    """Return shuffled (text, label) tuples, where the payee in each text determines its label."""
    rng = random.Random(seed)
    documents = []
    for payee, label in labels_by_payee.items():
        for _ in range(count_per_payee):
            city = rng.choice(["leeds", "york", "bath", "derby", "hull"])
            documents.append((f"card payment {payee} {city} {rng.randrange(10**4)}", label))
    return shuffle_documents(documents, seed)


@parametrize_persistence
def test_learning_only_errors_follows_changed_label_and_preserves_others(prepare_model):
    payees = [generate_unknown_words(2, seed) for seed in range(12)]
    old_labels = dict(zip(payees, ["food", "travel", "bills"] * 4))
    model = fit_model(generate_transactions(old_labels, 40, seed=0))
    moved_payee = payees[0]
    error_counts = Counter()
    for text, label in generate_transactions({**old_labels, moved_payee: "bills"}, 30, seed=1):
        if model.predict([text]) != [label]:
            error_counts["moved" if moved_payee in text else "unchanged"] += 1
            model = prepare_model(model.learn(text, label))
    assert 1 <= error_counts["moved"] <= 6
    assert error_counts["unchanged"] <= 1

    test_documents = generate_transactions({moved_payee: "bills"}, 20, seed=2)
    assert compute_accuracy(model, test_documents) >= 0.9
    assert compute_accuracy(remove_correction_weights(model), test_documents) == 0


def test_learn_adds_weights_only_for_error_or_near_error():
    model = fit_model(FITTED_DOCUMENTS)
    text = "paa pab pac pad pae paf pba pbb"
    assert read_correction_weights(model.learn(text, "p")) == {}
    weights_by_term = read_correction_weights(model.learn(text, "q"))
    assert {"paa", "paa pab"} <= weights_by_term.keys()
    assert {pair for weights in weights_by_term.values() for pair in weights} == {("q", "p")}


def test_weights_change_labels_but_never_raise_confidence(corrected_model):
    uncorrected_model = remove_correction_weights(corrected_model)
    changed_count = raised_probability_count = 0
    for text, _ in TEST_DOCUMENTS + LEARNED_DOCUMENTS:
        label, probabilities, confidence = corrected_model.assess(text)
        uncorrected_label, uncorrected_probabilities, uncorrected_confidence = uncorrected_model.assess(text)
        assert confidence <= uncorrected_probabilities[label] + 1e-12
        if label == uncorrected_label:
            assert confidence <= uncorrected_confidence + 1e-12
            raised_probability_count += probabilities[label] > uncorrected_probabilities[label]
        else:
            assert corrected_model.classify(text, threshold=0.51).unsure
            changed_count += 1
    assert changed_count > 0
    assert raised_probability_count > 0


def test_every_prediction_method_includes_weights(corrected_model):
    uncorrected_model = remove_correction_weights(corrected_model)
    for text, _ in LEARNED_DOCUMENTS:
        [probabilities] = corrected_model.predict_proba([text])
        [log_probabilities] = corrected_model.predict_log_proba([text])
        [scores] = corrected_model.decision_function([text])
        verdict, probabilities_by_label = corrected_model.judge(text)
        assert probabilities != uncorrected_model.predict_proba([text])[0]
        assert list(probabilities_by_label.values()) == probabilities
        assert list(map(math.exp, log_probabilities)) == pytest.approx(probabilities)
        assert scores[1] - scores[0] == pytest.approx(log_probabilities[1] - log_probabilities[0])
        assert corrected_model.predict([text]) == [verdict.label]


def test_explain_attributes_weights_to_tokens_and_sums_to_log_odds(corrected_model):
    uncorrected_model = remove_correction_weights(corrected_model)
    compared_count = 0
    for text, _ in TEST_DOCUMENTS + LEARNED_DOCUMENTS:
        explanation = corrected_model.explain(text)
        _, probabilities = corrected_model.judge(text)
        log_odds = math.log(probabilities[explanation.label] / probabilities[explanation.rival])
        assert explanation.prior + sum(dict(explanation).values()) == pytest.approx(log_odds, abs=1e-9)
        # The prior is the remainder of the score, so it would absorb any weight that no token accounts for.
        uncorrected = uncorrected_model.explain(text)
        if (explanation.label, explanation.rival) == (uncorrected.label, uncorrected.rival):
            assert explanation.prior == pytest.approx(uncorrected.prior, abs=1e-6)
            compared_count += 1
    assert compared_count > 20


def test_textbook_model_has_no_weights_or_log():
    model = train_incrementally(LEARNED_DOCUMENTS, fit_model(FITTED_DOCUMENTS, NaiveBayes.textbook))
    expected_model = fit_model(FITTED_DOCUMENTS + LEARNED_DOCUMENTS, NaiveBayes.textbook)
    assert read_correction_weights(model) == {}
    assert read_learning_log(model) == []
    assert predict_flat_probabilities(model, TEST_DOCUMENTS) == predict_flat_probabilities(
        expected_model, TEST_DOCUMENTS
    )


@pytest.mark.parametrize("method_name", ["fit", "calibrate"])
def test_fit_or_calibrate_on_all_documents_clears_weights_and_log(corrected_model, method_name):
    documents = FITTED_DOCUMENTS + LEARNED_DOCUMENTS
    getattr(corrected_model, method_name)(*unzip_documents(documents))
    assert read_correction_weights(corrected_model) == {}
    assert read_learning_log(corrected_model) == []
    assert corrected_model.to_bytes() == fit_model(documents).to_bytes()


def test_calibrate_on_subset_preserves_weights_and_their_undo(corrected_model):
    expected_weights = read_correction_weights(corrected_model)
    corrected_model.calibrate(*unzip_documents(FITTED_DOCUMENTS))
    assert read_correction_weights(corrected_model) == expected_weights
    for text, label in LEARNED_DOCUMENTS:
        corrected_model.forget(text, label)
    assert read_correction_weights(corrected_model) == {}


# ---- Merge, prune and relabel ------------------------------------------------------------------------------


def test_merge_uses_weights_of_largest_model(corrected_model):
    # The label "a" sorts first, so the merge changes every label index.
    small_model = train_incrementally(shuffle_documents(generate_documents({"a": 5, "q": 5}, 0)))
    assert read_correction_weights(small_model)
    for merged_model in corrected_model.merge(small_model), small_model.merge(corrected_model):
        assert read_correction_weights(merged_model) == read_correction_weights(corrected_model)
    large_model = fit_model(FITTED_DOCUMENTS * 2)
    assert read_correction_weights(corrected_model.merge(large_model)) == {}


def test_prune_drops_weights_of_pruned_features_only(corrected_model):
    weights_by_term = read_correction_weights(corrected_model)
    pruned_model = corrected_model.prune(2)
    vocabulary = pruned_model.vocabulary
    expected_weights = {term: weights for term, weights in weights_by_term.items() if term in vocabulary}
    assert 0 < len(expected_weights) < len(weights_by_term)
    assert read_correction_weights(pruned_model) == expected_weights


@pytest.mark.parametrize(
    "label_mapping",
    [{"p": "z", "q": "q", "r": "a"}, {"p": "q", "q": "p", "r": "r"}, {"p": "r", "q": "q", "r": "r"}],
    ids=["rename", "swap", "join"],
)
def test_relabel_sums_weights_under_new_labels_and_forget_removes_them(corrected_model, label_mapping):
    expected_weights = remap_weights(read_correction_weights(corrected_model), label_mapping)
    model = corrected_model.relabel(label_mapping)
    assert read_correction_weights(model) == expected_weights
    for text, label in rename_labels(LEARNED_DOCUMENTS, label_mapping):
        model.forget(text, label)
    assert read_correction_weights(model) == {}
    assert read_learning_log(model) == []


@pytest.mark.parametrize(
    "derive_model",
    [
        NaiveBayes.merge,
        lambda model: model.prune(1),
        lambda model: model.relabel({"r": "s"}),
        lambda model: model.drop_labels(["r"]),
    ],
    ids=["merge", "prune", "relabel", "drop_labels"],
)
def test_derived_model_shares_no_weights_or_log_with_source(
    corrected_model, corrected_model_bytes, derive_model
):
    derived_model = derive_model(corrected_model).learn("paa pab pac", "q")
    derived_model.forget(*select_documents(LEARNED_DOCUMENTS, "p")[0])
    assert corrected_model.to_bytes() == corrected_model_bytes


# ---- drop_labels -------------------------------------------------------------------------------------------


@pytest.mark.parametrize("dropped_label", ["p", "q", "r"])
def test_drop_labels_removes_counts_and_weights_that_involve_label(corrected_model, dropped_label):
    label_mapping = {label: label for label in "pqr" if label != dropped_label}
    documents = [
        document for document in FITTED_DOCUMENTS + LEARNED_DOCUMENTS if document[1] != dropped_label
    ]
    model = corrected_model.drop_labels([dropped_label])
    assert read_saved_counts(model) == read_saved_counts(fit_model(documents))
    assert read_correction_weights(model) == remap_weights(
        read_correction_weights(corrected_model), label_mapping
    )
    assert model.summary().recent == [
        result for result in corrected_model.summary().recent if result[0] != dropped_label
    ]

    for text, label in LEARNED_DOCUMENTS:
        if label != dropped_label:
            model.forget(text, label)
    assert read_correction_weights(model) == {}


def test_drop_labels_marks_only_new_model_corrected(tiny_model):
    assert tiny_model.drop_labels(["spam"]).summary().corrected
    assert not tiny_model.drop_labels([]).summary().corrected
    assert not tiny_model.summary().corrected


def test_drop_labels_removes_messages_from_index():
    message = "message-id: <1@example.com>\nswordfish"
    model = fit_model(FITTED_DOCUMENTS).learn(message, "r").drop_labels(["r"])
    assert model.labels_of(message) == []
    assert b"swor" not in model.to_bytes()


def test_dropping_all_labels_yields_empty_model_that_can_learn(corrected_model):
    model = reload_model(corrected_model.drop_labels(iter("pqr")))
    assert model.classes_ == []
    assert model.learn("win", "a").learn("lunch", "b").predict(["win", "lunch"]) == ["a", "b"]


@pytest.mark.parametrize(
    "labels, expected_message",
    [(["p", "zebra"], "'zebra'"), ("pq", "labels must be a list"), ([1], "label 1")],
)
def test_drop_labels_rejects_invalid_labels_and_leaves_model_unchanged(
    corrected_model, corrected_model_bytes, labels, expected_message
):
    with pytest.raises(NaiveBayesError, match=expected_message):
        corrected_model.drop_labels(labels)
    assert corrected_model.to_bytes() == corrected_model_bytes


# ---- Persistence -------------------------------------------------------------------------------------------


def test_round_trip_preserves_corrected_probabilities(corrected_model):
    in_memory_model = train_incrementally(LEARNED_DOCUMENTS, fit_model(FITTED_DOCUMENTS))
    for text, _ in TEST_DOCUMENTS:
        assert corrected_model.assess(text) == in_memory_model.assess(text)


def test_loaded_model_classifies_and_learns_without_parsing_tables(corrected_model_bytes):
    model = NaiveBayes.from_bytes(corrected_model_bytes)
    model.classify("paa wab")
    model.explain("paa wab")
    model.summary()
    assert list_parsed_tables(model) == []
    model.learn("paa wab", "q")
    assert list_parsed_tables(model) == []


@pytest.mark.parametrize(
    "reformat",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: json.dumps(json.loads(data), indent=2, sort_keys=True).encode(),
        lambda data: json.dumps(json.loads(data)).encode(),
    ],
    ids=["crlf", "indented", "single_line"],
)
def test_reformatted_file_with_weights_and_log_loads_unchanged(corrected_model_bytes, reformat):
    assert NaiveBayes.from_bytes(reformat(corrected_model_bytes)).to_bytes() == corrected_model_bytes


@pytest.mark.parametrize("array_name", ["weights", "log"])
def test_checksum_covers_weights_and_log(corrected_model_bytes, array_name):
    payload = json.loads(corrected_model_bytes)
    payload[array_name].reverse()
    with pytest.raises(NaiveBayesError, match="truncated or edited"):
        NaiveBayes.from_bytes(json.dumps(payload).encode())
