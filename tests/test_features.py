"""Tests of feature extraction: views, per-document limits, numeric cells and padding."""

import random

import pytest

from naive_bayes import NaiveBayes
from tests.helpers import (
    SPAM_TEXT,
    fit_model,
    generate_documents,
    generate_unknown_words,
    measure_peak_memory,
)
from tests.strategies import compute_accuracy, count_confident_spam, select_documents


@pytest.mark.parametrize(
    "training_text, query_text",
    [
        ("lottery", "lotery"),
        ("pharmacy", "farmacy"),
        ("viagra", "v i a g r a"),
        ("free money", "freemoney"),
        ("gewinnen", "gewinnst"),
        ("скидка", "скидками"),
        ("winner", "winning " + generate_unknown_words(60)),
    ],
    ids=lambda text: text[:10],
)
def test_subword_features_match_misspellings_and_inflections(training_text, query_text):
    documents = [("see you at home", "ham"), (training_text, "spam")]
    _, spam_probability = fit_model(documents).predict_proba([query_text])[0]
    assert spam_probability > 0.52
    for options in {"views": False}, {"tokenizer": str.split}:
        assert fit_model(documents, **options).predict_proba([query_text]) == [[0.5, 0.5]]


def test_custom_tokenizer_yields_only_its_tokens_and_bigrams():
    text = "Subject: Café well-"
    model = fit_model([(text, "a"), ("other", "b")], tokenizer=str.split)
    expected_bigrams = {"<start> Subject:", "Subject: Café", "Café well-", "well- <end>"}
    features = {feature for feature, _ in model.explain(text)}
    assert features == {"Subject:", "Café", "well-", *expected_bigrams}
    assert {"Café", "well-"} <= model.vocabulary
    assert not model.explain("Cafe Subject")


def test_vocabulary_and_bag_of_words_contain_only_tokens_and_bigrams():
    model = NaiveBayes().learn("re: winning - winning", "a")
    expected_bigrams = {"<start> re", "re :", ": winning", "winning -", "- winning", "winning <end>"}
    assert model.vocabulary == {"re", ":", "winning", "-", *expected_bigrams}
    assert model.summary().vocabulary == len(model.vocabulary)
    assert model.bag_of_words("winning zorp winning") == {"winning": 2, "winning <end>": 1}


def test_informative_header_determines_label_despite_long_body():
    def generate_messages(seed):
        """Return messages whose sender determines the label, and whose topic is independent of it."""
        rng = random.Random(seed)
        messages = []
        for body, _ in generate_documents({"x": 60, "y": 60}, 0.5, seed, length=150):
            label = rng.choice(["ham", "spam"])
            noise = generate_unknown_words(30, rng.randrange(40))
            messages.append((f"from: {label}@example.com\n{body} {noise}", label))
        return messages

    model = fit_model(generate_messages(seed=0))
    assert compute_accuracy(model, generate_messages(seed=1)) > 0.98


@pytest.mark.parametrize("template", ["{}", "subject: {}", "subject: {0}\n{0}"])
@pytest.mark.parametrize("tokenizer", [None, str.split])
def test_vocabulary_growth_per_document_is_bounded(template, tokenizer):
    text = template.format(generate_unknown_words(30_000))
    model = NaiveBayes(tokenizer=tokenizer).learn(text, "spam")
    assert len(model.vocabulary) <= 6_000
    assert len(model.to_bytes()) < 400_000


@pytest.mark.parametrize("template", ["{}", "w{}"])
def test_numeric_token_ids_are_not_stripped(template):
    text = " ".join(template.format(token_id) for token_id in range(300))
    assert "299" in NaiveBayes().learn(text, "coded").vocabulary


def test_number_in_sentence_after_numeric_table_is_not_stripped():
    text = "1,2.5\n" * 200 + "failed with status 404."
    assert "404" in NaiveBayes().learn(text, "log").vocabulary


def test_numeric_table_in_spam_causes_no_confident_false_positive(sample_documents):
    rng = random.Random(0)

    def append_numeric_table(text):
        rows = [f"{rng.randrange(10_000)},{rng.random() * 100:.2f}" for _ in range(400)]
        return "\n".join([text, *rows])

    model = fit_model(sample_documents[::2]).learn(append_numeric_table(SPAM_TEXT), "spam")
    ham_documents = select_documents(sample_documents[1::10], "ham")
    verdicts = [model.classify(append_numeric_table(text), 0.99) for text, _ in ham_documents]
    assert count_confident_spam(verdicts) == 0


@pytest.mark.parametrize(
    "padding",
    [generate_unknown_words(1000), generate_unknown_words(5000), "." * 2000, ".," * 1000, "-=" * 50_000],
    ids=len,
)
@pytest.mark.parametrize("template", ["{text} {padding}", "{padding} {text}", "subject: {padding}\n{text}"])
def test_padded_spam_is_not_classified_as_confident_ham(model_file, template, padding):
    text = template.format(text=SPAM_TEXT, padding=padding)
    verdict = NaiveBayes.load(model_file).classify(text)
    assert verdict.label == "spam" or verdict.unsure


def test_phrase_repeated_more_than_twice_does_not_change_probabilities(model_file):
    # This text exceeds the length limit for character n-grams, with or without the phrase.
    long_spam = f"{SPAM_TEXT} {generate_unknown_words(50)}"
    texts = ["ok no " * repeat_count + long_spam for repeat_count in (2, 1500)]
    expected_probabilities, probabilities = NaiveBayes.load(model_file).predict_proba(texts)
    assert probabilities == expected_probabilities
    _, spam_probability = probabilities
    assert spam_probability > 0.9


def test_oversized_text_is_unsure_and_uses_bounded_memory(model_file):
    model = NaiveBayes.load(model_file)
    text = SPAM_TEXT + " 1,2 prize" * 3_000_000
    assert model.classify(text, threshold=0).unsure
    assert not model.classify(text[:200_000], threshold=0).unsure
    assert measure_peak_memory(model.classify, text) < len(text) / 2
