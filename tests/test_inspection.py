"""Tests of the priors, counts, likelihoods and scores that a model reports."""

import json
import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from naive_bayes import NaiveBayes, NaiveBayesError
from tests import strategies
from tests.helpers import (
    capture_stdout,
    fit_model,
    generate_documents,
    list_parsed_tables,
    parametrize_model_types,
    parametrize_persistence,
    reload_model,
    run_command,
)

DOCUMENTS = [("Win cash, winning cash", "spam"), ("the cash prize", "spam"), ("lunch at the café", "ham")]


@parametrize_model_types
@given(strategies.corpora, st.booleans())
def test_get_priors_matches_exact_fractions(make, documents, equal_priors):
    labels = [label for _, label in documents]
    expected_priors = [
        (label, Fraction(1, len(set(labels))) if equal_priors else Fraction(labels.count(label), len(labels)))
        for label in sorted(set(labels))
    ]
    priors = fit_model(documents, make, equal_priors=equal_priors).get_priors()
    assert list(priors.items()) == [(label, float(prior)) for label, prior in expected_priors]


@given(strategies.corpora, strategies.words, st.sampled_from([1, 0.5, 3]))
def test_textbook_counts_and_likelihoods_match_exact_fractions(documents, word, alpha):
    model = fit_model(documents, NaiveBayes.textbook, tokenizer=str.split, alpha=alpha)
    vocabulary_size = max(len({token for text, _ in documents for token in text.split()}), 1)
    expected_counts = {}
    expected_likelihoods = {}
    for label in model.classes_:
        tokens = [
            token for text, _ in strategies.select_documents(documents, label) for token in text.split()
        ]
        expected_counts[label] = tokens.count(word)
        expected_likelihoods[label] = float(
            (tokens.count(word) + Fraction(alpha)) / (len(tokens) + Fraction(alpha) * vocabulary_size)
        )
    assert model.get_counts(word) == expected_counts
    assert model.get_likelihoods(word) == pytest.approx(expected_likelihoods, rel=1e-14)


@pytest.mark.parametrize("options", [{}, {"equal_priors": True}, {"alpha": 0.1}], ids=str)
def test_priors_times_likelihoods_equal_textbook_posteriors(options):
    model = fit_model(DOCUMENTS, NaiveBayes.textbook, **options)
    words = ["Winning", "cash", "cash", "lunch"]
    joint_probabilities = [
        prior * math.prod(model.get_likelihoods(word)[label] for word in words)
        for label, prior in model.get_priors().items()
    ]
    expected = [probability / sum(joint_probabilities) for probability in joint_probabilities]
    assert model.predict_proba([" ".join(words)])[0] == pytest.approx(expected, abs=1e-11)


@parametrize_persistence
@pytest.mark.parametrize(
    "make, word, expected_counts",
    [
        (NaiveBayes.textbook, "WINS", {"ham": 0, "spam": 2}),
        (NaiveBayes.textbook, "cash", {"ham": 0, "spam": 3}),
        (NaiveBayes.textbook, "the", {"ham": 0, "spam": 0}),
        (NaiveBayes, "Cаsh", {"ham": 0, "spam": 2}),  # The second letter is Cyrillic.
        (NaiveBayes, "the", {"ham": 1, "spam": 1}),
        (NaiveBayes, "CAFÉ", {"ham": 1, "spam": 0}),
        (NaiveBayes, "zorp", {"ham": 0, "spam": 0}),
        (NaiveBayes, "", {"ham": 0, "spam": 0}),
    ],
)
def test_get_counts_normalizes_word_as_in_document(prepare_model, make, word, expected_counts):
    assert prepare_model(fit_model(DOCUMENTS, make)).get_counts(word) == expected_counts


def test_default_model_likelihoods_smooth_document_frequencies():
    model = fit_model([("a a b", "p"), ("a", "p"), ("c", "q")], alpha=0.5)
    assert model.get_likelihoods("a") == pytest.approx({"p": 5 / 9, "q": 1 / 5})


def test_counts_and_priors_reflect_learn_and_forget(tiny_model):
    tiny_model.learn("cash", "bug").learn("cash back", "bug").forget("lunch at noon", "ham")
    assert list(tiny_model.get_counts("cash").items()) == [("bug", 2), ("spam", 1)]
    assert tiny_model.get_priors() == {"bug": 2 / 3, "spam": 1 / 3}


@parametrize_model_types
def test_empty_model_reports_no_priors_counts_or_likelihoods(make):
    model = make(equal_priors=True)
    assert model.get_priors() == model.get_counts("win") == model.get_likelihoods("win") == {}


@pytest.mark.parametrize("method", [NaiveBayes.get_counts, NaiveBayes.get_likelihoods])
@pytest.mark.parametrize("token, expected_message", [("win cash", "one word.*'win cash'"), (None, "token")])
def test_lookup_rejects_several_words_or_non_string(tiny_model, method, token, expected_message):
    with pytest.raises(NaiveBayesError, match=expected_message):
        method(tiny_model, token)


def test_lookup_does_not_parse_loaded_model(model_file):
    model = NaiveBayes.load(model_file)
    model.get_priors()
    model.get_likelihoods("free")
    assert model.get_counts("free")["spam"] > 0
    assert list_parsed_tables(model) == []


# ---- Log probabilities and scores --------------------------------------------------------------------------


@parametrize_model_types
@pytest.mark.parametrize("label_names", ["pq", "pqr"])
def test_log_probabilities_and_scores_agree_with_probabilities(make, label_names):
    model = reload_model(fit_model(generate_documents(dict.fromkeys(label_names, 10)), make))
    texts = ["paa pab waa", "qaa qab", "zorp", ""]
    rows = zip(model.predict_proba(texts), model.predict_log_proba(texts), model.decision_function(texts))
    for probabilities, log_probabilities, scores in rows:
        assert log_probabilities == pytest.approx(list(map(math.log, probabilities)))
        log_odds = [log_probability - log_probabilities[0] for log_probability in log_probabilities]
        if len(label_names) == 2:
            assert scores == pytest.approx(log_odds[1])
        else:
            assert [score - scores[0] for score in scores] == pytest.approx(log_odds)


def test_log_probability_is_finite_when_probability_underflows():
    model = fit_model([("win", "spam"), ("lunch", "ham")], NaiveBayes.textbook)
    texts = ["win " * 2_000]
    assert model.predict_proba(texts) == [[0, 1]]
    assert model.predict_log_proba(texts)[0] == pytest.approx([-2_000 * math.log(2), 0])
    assert model.decision_function(texts) == pytest.approx([2_000 * math.log(2)])


@pytest.mark.parametrize("method", [NaiveBayes.predict_log_proba, NaiveBayes.decision_function])
def test_score_method_rejects_single_string_and_empty_model(tiny_model, method):
    with pytest.raises(NaiveBayesError, match="texts must be a list"):
        method(tiny_model, "win")
    with pytest.raises(NaiveBayesError, match="learned nothing"):
        method(NaiveBayes(), ["win"])


# ---- The info command --------------------------------------------------------------------------------------


@pytest.fixture
def textbook_model_file():
    documents = [("win cash", "spam"), ("win", "spam"), ("win prize", "spam"), ("lunch", "ham")]
    fit_model(documents, NaiveBayes.textbook).save("model.json")


@pytest.mark.usefixtures("textbook_model_file")
def test_info_json_reports_priors_and_each_token():
    report = json.loads(capture_stdout("info", "--json", "--token", "Winning", "--token", "zorp"))
    assert report["priors"] == {"ham": 1 / 4, "spam": 3 / 4}
    assert report["tokens"] == {
        "Winning": {"counts": {"ham": 0, "spam": 3}, "likelihoods": {"ham": 1 / 5, "spam": 4 / 9}},
        "zorp": {"counts": {"ham": 0, "spam": 0}, "likelihoods": {"ham": 1 / 5, "spam": 1 / 9}},
    }


@pytest.mark.usefixtures("textbook_model_file")
def test_info_prints_priors_and_table_for_each_token():
    output = " ".join(capture_stdout("info", "--token", "win", "--token", "lunch").split())
    assert "label documents prior ham 1 0.2500 spam 3 0.7500" in output
    assert "token win count P(token | label) ham 0 0.2 spam 3 0.4444" in output
    assert "token lunch count P(token | label) ham 1 0.4 spam 0 0.1111" in output


@pytest.mark.usefixtures("textbook_model_file")
def test_info_rejects_token_of_several_words_without_partial_report():
    result = run_command("info", "--token", "win cash", status=1)
    assert b"'win cash'" in result.stderr
    assert result.stdout == b""
