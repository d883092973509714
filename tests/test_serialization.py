"""Tests of serialization: round trips, deterministic output and lazily loaded count tables."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError
from tests import strategies
from tests.helpers import (
    ROOT,
    fit_model,
    generate_unknown_words,
    measure_peak_memory,
    parametrize_model_types,
    reload_model,
    save_to_bytes,
    shuffle_documents,
)
from tests.strategies import unzip_documents

json_token_lists = st.lists(st.text('a,:"\\\n{}*-0\ud83d', max_size=4), max_size=40).map(json.dumps)


@given(strategies.corpora, strategies.texts, st.booleans(), st.sampled_from([True, False, ["win"]]))
def test_round_trip_preserves_options_probabilities_and_bytes(documents, text, use_bigrams, stopwords):
    model = fit_model(
        documents, alpha=0.5, threshold=0.6, stopwords=stopwords, pairs=use_bigrams, classic=not use_bigrams
    )
    loaded_model = reload_model(model)
    assert loaded_model.options == model.options
    assert loaded_model.predict_proba([text]) == model.predict_proba([text])
    assert loaded_model.to_bytes() == model.to_bytes()


@given(st.lists(st.text('a,:"\\\n{0\ud83d', max_size=4), max_size=80))
def test_round_trip_preserves_tokens_with_special_characters(tokens):
    model = NaiveBayes.textbook(json.loads).learn(json.dumps(tokens[::2]), "a")
    loaded_model = NaiveBayes.from_bytes(model.to_bytes(), json.loads)
    query_text = json.dumps(tokens)
    assert loaded_model.bag_of_words(query_text) == model.bag_of_words(query_text)
    assert loaded_model.vocabulary == model.vocabulary


@given(st.lists(json_token_lists, min_size=2))
def test_updated_loaded_model_equals_updated_in_memory_model(texts):
    in_memory_model = NaiveBayes.textbook(json.loads).learn(texts[0], "a")
    loaded_model = reload_model(in_memory_model, tokenizer=json.loads)
    for model in in_memory_model, loaded_model:
        for text in texts[1:]:
            model.learn(text, "b")
            model.predict(texts)  # Populate the caches that the next update must invalidate.
        model.forget(texts[1], "b")
    assert loaded_model.vocabulary == in_memory_model.vocabulary
    assert loaded_model.predict_proba(texts) == in_memory_model.predict_proba(texts)
    assert loaded_model.to_bytes() == in_memory_model.to_bytes()


def test_saving_partially_parsed_model_preserves_all_counts(model_file, sample_documents):
    for label in "spam", "a new label":
        loaded_model = NaiveBayes.load(model_file).learn("zorp", label)
        fitted_model = fit_model(sample_documents).learn("zorp", label)
        assert save_to_bytes(loaded_model) == save_to_bytes(fitted_model)


def test_bucket_size_stays_bounded_as_loaded_model_grows(tiny_model):
    model = reload_model(tiny_model)
    for seed in range(20):
        model.learn(generate_unknown_words(300, seed), "spam")
    bucket_sizes = [len(bucket) for table in model._model.counts.view_tables for bucket in table.buckets]
    assert max(bucket_sizes) < 5_000


def test_serializing_during_iteration_skips_no_feature():
    repeated_text = generate_unknown_words(4_000)
    unique_text = generate_unknown_words(60_000, 1)
    documents = [(repeated_text, "a"), (repeated_text, "a"), (unique_text, "a")]
    model = fit_model(documents, NaiveBayes.textbook, tokenizer=str.split)
    pruned_model = reload_model(model, tokenizer=str.split).prune(
        2
    )  # It has the bucket count of model until it is serialized.
    item_iterator = pruned_model._model.counts.view_tables[0].iter_items()
    first_item = next(item_iterator)
    pruned_model.to_bytes()
    iterated_features = {feature for feature, _ in [first_item, *item_iterator]}
    assert iterated_features == pruned_model.vocabulary
    assert pruned_model.vocabulary >= set(repeated_text.split())


def test_merge_into_small_model_does_not_deserialize_large_model():
    large_model_bytes = NaiveBayes.textbook().learn(generate_unknown_words(200_000), "a").to_bytes()
    small_model = NaiveBayes.textbook().learn("lunch", "a")
    large_model = NaiveBayes.from_bytes(large_model_bytes)
    assert measure_peak_memory(small_model.merge, large_model) < len(large_model_bytes)


@pytest.mark.parametrize("small_model_limit", [0, 10**9])
def test_loaded_model_matches_fitted_model_with_serialized_or_in_memory_tables(
    model_file, sample_documents, monkeypatch, small_model_limit
):
    monkeypatch.setattr(naive_bayes, "_MAX_PARSED_FEATURE_COUNT", small_model_limit)
    loaded_model = NaiveBayes.load(model_file)
    fitted_model = fit_model(sample_documents)
    query_texts = [text for text, _ in sample_documents] + ["zorp"]
    for label in "spam", "ham":
        assert loaded_model.predict_proba(query_texts) == fitted_model.predict_proba(query_texts)
        is_in_memory = bool(loaded_model._model.counts.view_tables[0].parsed_vectors)
        assert is_in_memory == (small_model_limit > 0)
        loaded_model.learn("zorp the prize", label)
        fitted_model.learn("zorp the prize", label)


@parametrize_model_types
def test_in_memory_row_limit_does_not_change_results(make, monkeypatch):
    documents = []
    for index in range(400):
        repeated_words = generate_unknown_words(40, index % 150)
        other_words = generate_unknown_words(40, index)
        documents.append((f"{repeated_words} {other_words}", "pqr"[index % 3]))
    documents = shuffle_documents(documents)
    texts, labels = unzip_documents(documents)
    new_text = generate_unknown_words(300)

    def run_operations():
        results = {}
        model = make().fit(iter(texts), iter(labels))
        results["streaming_fit"] = model.to_bytes()
        results["parallel_fit"] = make().fit(texts, labels, jobs=2).to_bytes()
        model = model.merge(fit_model(documents[:9], make)).prune(2)
        results["learn"] = model.learn(new_text, "a new label").to_bytes()
        results["predict_proba"] = model.predict_proba([texts[0], generate_unknown_words(9)])
        results["forget"] = model.forget(new_text, "a new label").to_bytes()
        return results

    expected_results = run_operations()
    monkeypatch.setattr(naive_bayes, "_MAX_IN_MEMORY_ENTRY_COUNT", 50)
    assert run_operations() == expected_results


def test_output_is_independent_of_hash_seed():
    script = """
import sys
from naive_bayes import NaiveBayes
texts = [f"to: é{index % 5}\\nwin {index % 7} lunches {index}" for index in range(60)]
labels = ["pqr"[index % 3] for index in range(60)]
model = NaiveBayes().fit(texts[:30], labels[:30])
for text, label in zip(texts[30:], labels[30:]):
    model.learn(text, label)
sys.stdout.buffer.write(model.to_bytes())
sys.stdout.buffer.write(ascii([model.explain(texts[0]), model.telling()]).encode())
"""

    def run_script(hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)

    assert run_script(hash_seed="1") == run_script(hash_seed="2")


def test_from_bytes_requires_tokenizer_if_model_used_custom_tokenizer():
    model = NaiveBayes(tokenizer=list).learn('a\n"\ud83d\udcb0', "x")
    with pytest.raises(NaiveBayesError, match="custom tokenizer"):
        reload_model(model)
    assert reload_model(model, tokenizer=list).vocabulary == model.vocabulary


@pytest.mark.parametrize("buffer_type", [bytes, bytearray, memoryview])
def test_to_bytes_and_from_bytes_match_file_contents(tiny_model, buffer_type):
    loaded_model = NaiveBayes.from_bytes(buffer_type(save_to_bytes(tiny_model)))
    assert loaded_model.to_bytes() == tiny_model.to_bytes() == save_to_bytes(tiny_model)


@pytest.mark.parametrize("convert_contents", [bytes, bytes.decode])
def test_load_error_omits_model_contents_passed_as_path(sample_model_bytes, convert_contents):
    with pytest.raises(NaiveBayesError) as exception_info:
        NaiveBayes.load(convert_contents(sample_model_bytes))
    assert len(str(exception_info.value)) < 200
