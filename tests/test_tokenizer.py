"""Tests of normalization, tokenization, stopword removal and stemming."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import naive_bayes
from naive_bayes import NaiveBayes, stem, tokenize
from tests.helpers import fit_model, parametrize_model_types


@given(st.text(st.characters()))
def test_text_pipeline_accepts_any_string(text):
    assert isinstance(stem(text), str)
    for token in tokenize(text):
        assert token
        assert not re.search(r"[\s\0-\x1f\x7f-\x9f]", token)
    assert NaiveBayes.textbook().learn(text, "a").classes_ == ["a"]


@pytest.mark.parametrize(
    "text, expected_tokens",
    [
        ("Call 08001 now!", "call NNNNN 08001 now !"),
        ("СКИДКА Straße KAZANDINIZ kazandınız İyi", "скидка strasse kazandiniz kazandiniz iyi"),
        ("मुफ़्त इनाम", "मुफ़्त इनाम"),
        ("cafe\u0301 café", "café café"),
        ("免费ok领取", "免 费 ok 领 取"),
        ("ฟรีok", "ฟ รี ok"),
        ("go💰€5 ❤\ufe0f", "go 💰 € 5 ❤"),
        ("ca\u200bsh 𝐜𝐚𝐬𝐡 ｃａｓｈ c\u0430sh ᴄᴀꜱʜ c̶a̶s̶h̶ C\u0391SH", "cash " * 7),
        ("сор скидк\x61 оса", "сор скидка оса"),
        ("٤٢ don’t", "42 don ' t"),
    ],
)
def test_tokenize_returns_normalized_tokens(text, expected_tokens):
    assert tokenize(text) == expected_tokens.split()


@pytest.mark.parametrize(
    "inflections",
    [
        "run ran runs running",
        "win won winning",
        "knife knives",
        "hope hoped hoping",
        "box boxes",
        "reply replies replied",
        "call calls called",
        "receive received receiving",
        "class classes",
    ],
)
def test_stem_maps_inflections_to_same_stem(inflections):
    stems = {stem(word) for word in inflections.split()}
    assert len(stems) == 1


def test_stemming_applies_once_regardless_of_adjacent_tokens():
    model = NaiveBayes(stemming=True).learn("released purposes £", "a")
    assert "releas purpos" in model.vocabulary


def test_preprocessing_options_determine_vocabulary():
    def build_vocabulary(model_factory, **options):
        return model_factory(**options).learn("The prizes", "a").vocabulary

    def iterate_tokens(text):
        return iter(text.split())

    assert build_vocabulary(NaiveBayes.textbook) == {"prize"}
    assert build_vocabulary(NaiveBayes.textbook, stemming=False) == {"prizes"}
    assert build_vocabulary(NaiveBayes.textbook, stopwords=["PRIZES"]) == {"the"}
    assert build_vocabulary(NaiveBayes, pairs=False) == {"the", "prizes"}
    assert build_vocabulary(NaiveBayes, stopwords=True) == {"prizes", "<start> prizes", "prizes <end>"}
    assert build_vocabulary(NaiveBayes.textbook, tokenizer=iterate_tokens) == {"The", "prizes"}


def test_long_text_yields_same_tokens_as_its_segments():
    segment = "win\ncash lunch "
    model = NaiveBayes.textbook().learn(segment, "a")
    assert model.bag_of_words(segment * 80_000) == dict.fromkeys(["win", "cash", "lunch"], 80_000)


@parametrize_model_types
@pytest.mark.parametrize(
    "training_text, query_text",
    [("is it on", "is it on"), ("Скидка", "СКИДКА"), ("免费领取奖金", "快来领取"), ("💰💰", "go💰")],
)
def test_classify_matches_training_tokens_in_any_script(make, training_text, query_text):
    model = fit_model([("lunch 🎂", "a"), (training_text, "b")], make)
    assert model.classify(query_text).label == "b"


@pytest.mark.parametrize(
    "accented_text", ["frée prïzé", "ḟŕẽē ṗřįżě", "fre\u0301e p\u0323\u0301rize", "FRÉE PRÌZE"]
)
def test_added_accents_do_not_change_prediction(model_file, accented_text):
    model = NaiveBayes.load(model_file)
    for template in "{}", "subject: {}\nclaim it":
        texts = [template.format("free prize"), template.format(accented_text)]
        unaccented_probabilities, accented_probabilities = model.predict_proba(texts)
        assert accented_probabilities == unaccented_probabilities
    assert model.classify(accented_text) == model.classify("free prize")


def test_added_accents_do_not_prevent_stemming():
    model = fit_model([("see you", "ham"), ("win a prize", "spam")], stemming=True)
    assert model.classify("winníng prizés") == model.classify("winning prizes")


def test_accents_distinguish_words_in_training_data():
    model = fit_model([("schön", "a"), ("schon", "b")])
    assert model.predict(["schön", "schon"]) == ["a", "b"]


def test_accent_stripping_is_independent_of_unicode_version(monkeypatch):
    # Simulate a Unicode database in which every character name resolves.
    monkeypatch.setattr(naive_bayes.unicodedata, "lookup", lambda name: "x")
    unaccented_characters = [naive_bayes._strip_character_accents(ord(character)) for character in "📶ƛé"]
    assert unaccented_characters == ["📶", "ƛ", "x"]
