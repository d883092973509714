"""Tests of the core library: the formulas, fit, predict, validation and the model operations.

The tests of every other component are in tests/.
"""

import copy
import enum
import math
import pickle
import random
from collections import Counter
from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError, tokenize
from tests import strategies
from tests.helpers import (
    HAM_MESSAGE,
    SPAM_MESSAGE,
    fit_model,
    generate_documents,
    generate_unknown_words,
    parametrize_model_types,
    read_correction_weights,
    read_model_header,
    read_saved_counts,
    reload_model,
    save_to_bytes,
    shuffle_documents,
    train_incrementally,
)
from tests.strategies import predict_flat_probabilities, rename_labels, unzip_documents

# ---- The multinomial formula -------------------------------------------------------------------------------


def compute_exact_posteriors(documents, text, equal_priors):
    """Return the multinomial posteriors of text in label order, computed in fractions with alpha=1."""
    vocabulary = {word for document, _ in documents for word in document.split()}
    joint_probabilities = []
    for target_label in sorted({label for _, label in documents}):
        label_texts = [document for document, label in documents if label == target_label]
        label_words = " ".join(label_texts).split()
        probability = Fraction(1 if equal_priors else len(label_texts))
        for word in text.split():
            if word in vocabulary:
                probability *= Fraction(label_words.count(word) + 1, len(label_words) + len(vocabulary))
        joint_probabilities.append(probability)
    normalizer = sum(joint_probabilities)
    return [float(probability / normalizer) for probability in joint_probabilities]


@given(strategies.corpora, strategies.texts, st.booleans())
def test_multinomial_posteriors_match_exact_fractions(documents, text, equal_priors):
    model = fit_model(documents, NaiveBayes.textbook, tokenizer=str.split, equal_priors=equal_priors)
    expected = compute_exact_posteriors(documents, text, equal_priors)
    uncached, cached = model.predict_proba([text, text])
    assert uncached == cached
    assert cached == pytest.approx(expected, abs=1e-11)


@given(strategies.corpora, strategies.texts, strategies.words)
def test_appending_token_never_lowers_probability_of_its_most_likely_label(documents, text, word):
    word_posteriors = compute_exact_posteriors(documents, word, equal_priors=True)
    label_index = word_posteriors.index(max(word_posteriors))
    model = fit_model(documents, NaiveBayes.textbook, tokenizer=str.split)
    without_word, with_word = model.predict_proba([text, f"{text} {word}"])
    assert with_word[label_index] >= without_word[label_index] - 1e-11


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.floats(0.01, 10))
def test_likelihoods_sum_to_one_and_approach_uniform_as_alpha_increases(counts, alpha):
    def compute_likelihoods(smoothing):
        return [
            naive_bayes._compute_likelihood(count, sum(counts), len(counts), smoothing) for count in counts
        ]

    low_alpha_likelihoods = compute_likelihoods(alpha)
    high_alpha_likelihoods = compute_likelihoods(2 * alpha)
    assert min(low_alpha_likelihoods) > 0
    assert sum(low_alpha_likelihoods) == pytest.approx(1)
    uniform_likelihood = 1 / len(counts)
    for low_alpha_value, high_alpha_value in zip(low_alpha_likelihoods, high_alpha_likelihoods):
        assert abs(high_alpha_value - uniform_likelihood) <= abs(low_alpha_value - uniform_likelihood) + 1e-12


# ---- The calibrated formula --------------------------------------------------------------------------------


def generate_bigrams(tokens):
    return {f"{left} {right}" for left, right in zip(["<start>", *tokens], [*tokens, "<end>"])}


def extract_reference_views(text):
    """Return the four views of docs/method.md. text must be lowercase, with space-separated tokens."""
    accented_tokens = text.replace(":", " : ").split()
    tokens = [token.replace("é", "e") for token in accented_tokens]
    prefixes = [token[:4] + "-" for token in tokens if len(token) >= 4]
    word_features = {*accented_tokens, *tokens, *prefixes}

    header_features = set()
    if text.startswith("to:"):
        header_line = text.split("\n")[0]
        header_tokens = tokens[: len(header_line.split()) + 1]  # The colon is an additional token.
        header_features = {*header_tokens, *generate_bigrams(header_tokens)}

    char_ngrams = set()
    characters = "".join(tokens)
    if len(characters) < 300:
        padded_text = f" {characters} "
        char_ngrams = {padded_text[start : start + 5] for start in range(len(padded_text) - 4)}

    return [word_features, generate_bigrams(tokens), header_features, char_ngrams]


def count_view_features(documents, labels, view_index):
    """Return one Counter per label, with the document frequency of each feature in the view."""
    counters = {label: Counter() for label in labels}
    for text, label in documents:
        counters[label].update(extract_reference_views(text)[view_index])
    return list(counters.values())


def compute_relative_sizes(label_totals):
    """Return z_k of docs/method.md, with its base-2 logarithm rounded to a multiple of 1/32."""
    second_largest_total = sorted(label_totals)[-2]
    log_sizes = [math.log2((total + 1) / (second_largest_total + 1)) for total in label_totals]
    return [2 ** (round(32 * log_size) / 32) for log_size in log_sizes]


def compute_purity(normalized_counts, alpha):
    """Return f_t(alpha) of docs/method.md."""
    label_count = len(normalized_counts)
    smoothed_counts = [count + alpha for count in normalized_counts]
    max_probability = max(smoothed_counts) / sum(smoothed_counts)
    return (label_count * max_probability - 1) / (label_count - 1)


def compute_view_scores(count_vectors, label_index, alpha):
    """Return A, B and C of docs/method.md, from one vector of normalized counts per known feature."""
    low_alpha = alpha / 10
    high_alpha = 50 * alpha
    low_alpha_score = high_alpha_score = presence_count = 0
    for count_vector in count_vectors:
        count = count_vector[label_index]
        low_alpha_score += compute_purity(count_vector, low_alpha) ** 4 * math.log(1 + count / low_alpha)
        high_alpha_score += compute_purity(count_vector, high_alpha) * math.log(1 + count / high_alpha)
        if count > 0:
            presence_count += 1
    return low_alpha_score, high_alpha_score, presence_count


def compute_reference_scores(documents, text, coefficients, label_parameters, alpha=0.03):
    """Return the score of each label for text, by the formulas of docs/method.md."""
    document_counts = Counter(label for _, label in documents)
    labels = sorted(document_counts)
    log_priors = [math.log(document_counts[label]) for label in labels]
    label_size_penalty = coefficients[-1]
    scores = list(log_priors)
    has_known_feature = False

    for view_index, features in enumerate(extract_reference_views(text)):
        counters = count_view_features(documents, labels, view_index)
        label_totals = [sum(counter.values()) for counter in counters]
        relative_sizes = compute_relative_sizes(label_totals)
        count_vectors = []
        for feature in features:
            count_vector = [counter[feature] / size for counter, size in zip(counters, relative_sizes)]
            if any(count_vector):
                count_vectors.append(count_vector)
                has_known_feature = True
        known_count = len(count_vectors)
        length_norm = math.sqrt(1 + known_count + known_count**2 / (2 * len(documents)))
        view_coefficients = coefficients[3 * view_index : 3 * view_index + 3]

        for label_index, (intercept, slope, _) in enumerate(label_parameters):
            view_scores = compute_view_scores(count_vectors, label_index, alpha)
            for coefficient, view_score in zip(view_coefficients, view_scores):
                scores[label_index] += coefficient * view_score / length_norm
            if view_index == 0:
                mean_feature_count = sum(label_totals) / len(documents)
                intercept_scale = known_count / (known_count + 0.03 * mean_feature_count)
                clipped_log_size = min(max(math.log(relative_sizes[label_index]), -3), 3)
                penalized_slope = slope - label_size_penalty * clipped_log_size
                scores[label_index] += intercept * intercept_scale
                scores[label_index] += penalized_slope * known_count / length_norm

    if has_known_feature:
        return scores
    oov_intercepts = [oov_intercept for _, _, oov_intercept in label_parameters]
    return [log_prior + oov_intercept for log_prior, oov_intercept in zip(log_priors, oov_intercepts)]


def compute_reference_corrections(weights_by_term, text, labels):
    """Return what the correction weights of the unigrams and bigrams of text add to each label's score."""
    word_features, bigrams, _, _ = extract_reference_views(text)
    terms = word_features | bigrams
    net_weights = Counter()
    for term in terms:
        for (correct_label, incorrect_label), weight in weights_by_term.get(term, {}).items():
            net_weights[correct_label] += weight
            net_weights[incorrect_label] -= weight
    return [net_weights[label] / 2**14 / math.sqrt(len(terms) + 1) for label in labels]


def generate_mixed_documents(label_sizes, seed):
    """Yield documents of 1 to 120 words, some with a header. The longest have no character n-grams."""
    rng = random.Random(seed)
    for text, label in shuffle_documents(generate_documents(label_sizes, seed=seed, length=120)):
        header = rng.choice(["", f"to: {text[-8:]}\n"])
        word_count = rng.choice([1, 5, 12, 120])
        body = " ".join(text.split()[:word_count])
        yield header + body, label


@pytest.mark.parametrize("train_model", [fit_model, train_incrementally])
@pytest.mark.parametrize(
    "label_sizes", [{"p": 20, "q": 9, "é": 5}, {"pp": 4, "qq": 25, "r": 12, "s": 12, "t": 1}]
)
def test_default_model_scores_match_documented_formula(train_model, label_sizes):
    documents = [*generate_mixed_documents(label_sizes, seed=0), ("zorp", min(label_sizes))]
    model = train_model(documents)
    calibration = read_model_header(model)["current"]
    weights_by_term = read_correction_weights(model)
    held_out_texts = [text for text, _ in generate_mixed_documents(label_sizes, seed=1)]
    for text in ["blick", "zorps", *held_out_texts[:14]]:
        scores = compute_reference_scores(
            documents, text, calibration["temperatures"], calibration["offsets"]
        )
        corrections = compute_reference_corrections(weights_by_term, text, model.classes_)
        scores = [score + correction for score, correction in zip(scores, corrections)]
        expected_log_odds = [score - scores[0] for score in scores]
        probabilities = model.predict_proba([text])[0]
        log_odds = [math.log(probability / probabilities[0]) for probability in probabilities]
        assert log_odds == pytest.approx(expected_log_odds, abs=0.005)


# ---- Fit and predict ---------------------------------------------------------------------------------------


@parametrize_model_types
@given(strategies.corpora, strategies.texts)
def test_posteriors_sum_to_one(make, documents, text):
    probabilities = fit_model(documents, make).predict_proba([text])[0]
    assert math.fsum(probabilities) == pytest.approx(1)


@parametrize_model_types
@given(strategies.corpora, st.randoms())
def test_fit_is_independent_of_document_order(make, documents, rng):
    shuffled_documents = rng.sample(documents, len(documents))
    assert fit_model(documents, make).to_bytes() == fit_model(shuffled_documents, make).to_bytes()


@parametrize_model_types
def test_equal_priors_removes_only_prior_term(make):
    documents = generate_documents({"p": 180, "q": 20}, 0.1)
    text, _ = documents[0]
    empirical_model = fit_model(documents, make)
    uniform_model = fit_model(documents, make, equal_priors=True)
    empirical_p, empirical_q = empirical_model.predict_proba([text])[0]
    uniform_p, uniform_q = uniform_model.predict_proba([text])[0]
    assert empirical_p / empirical_q == pytest.approx(9 * uniform_p / uniform_q)
    assert uniform_model.predict_proba(["zorp"]) == [[0.5, 0.5]]


@parametrize_model_types
def test_counts_beyond_32_bits_do_not_overflow(make):
    model = fit_model([("win", "a"), ("lunch", "b")], make)
    for _ in range(40):
        model = model.merge(model)
    model = reload_model(model)
    assert model.summary().documents == {"a": 2**40, "b": 2**40}
    assert model.predict(["win", "lunch"]) == ["a", "b"]


def test_scores_of_long_text_do_not_overflow():
    spam_texts = [generate_unknown_words(1_000, seed) for seed in range(30)]
    documents = [(text, "spam") for text in spam_texts]
    documents += [("lunch", "zebra"), ("noon", "zebra")]
    model = fit_model(documents, alpha=1e-12)
    short_text_score = model.explain(" ".join(spam_texts[:10])).score
    long_text_score = model.explain(" ".join(spam_texts)).score
    assert long_text_score == pytest.approx(short_text_score, rel=0.1)
    assert short_text_score > 0


def test_cache_size_does_not_exceed_capacity():
    cache = naive_bayes._BoundedCache(str, capacity=10)
    assert [cache[key] for key in range(100)] == [str(key) for key in range(100)]
    assert len(cache) <= 10
    assert cache["x" * 2000] not in cache  # A long key is charged as multiple entries.


def test_classify_is_unsure_with_under_two_labels_or_no_known_word():
    empty_model = NaiveBayes()
    assert empty_model.classify("hi") == (None, 0.0, True)
    single_label_model = NaiveBayes().learn("see you", "spam")
    assert single_label_model.classify("see you") == ("spam", 1.0, True)
    imbalanced_model = fit_model(generate_documents({"p": 99, "q": 1}))
    assert imbalanced_model.classify("zorp").unsure


@parametrize_model_types
def test_classify_is_unsure_when_threshold_exceeds_confidence(make):
    model = fit_model([("win cash prize", "spam"), ("lunch at noon", "ham")], make)
    verdict, probabilities = model.judge("cash")
    _, _, confidence = model.assess("cash")
    assert verdict == model.classify("cash")
    assert list(probabilities.values()) == model.predict_proba(["cash"])[0]
    assert confidence <= verdict.probability
    assert not model.classify("cash", confidence).unsure
    assert model.classify("cash", confidence + 1e-9).unsure


# ---- Validation --------------------------------------------------------------------------------------------


@pytest.mark.parametrize("labels", [["Bug", "bug"], [0, 1], [False, True], ["__class__", "unsure"]])
def test_labels_preserve_value_and_type_after_reload(labels):
    model = reload_model(NaiveBayes(equal_priors=True).fit(["version", "counts"], labels))
    predicted_label = model.classify("counts").label
    assert model.classes_ == labels
    assert predicted_label == labels[1]
    assert type(predicted_label) is type(labels[1])


def test_fit_converts_integral_float_labels_to_int():
    model = NaiveBayes().fit(["a", "b", "c"], [1.0, 1, 2.0])
    assert repr(model.classes_) == "[1, 2]"


@pytest.mark.parametrize("value_type, values", [(str, ["billing", "bug"]), (int, [1, 2])])
def test_enum_labels_are_converted_to_their_values(value_type, values):
    first_value, second_value = values
    first_member, second_member = enum.Enum("Team", {"A": first_value, "B": second_value}, type=value_type)
    model = NaiveBayes().fit(["refund", "crash", "invoice"], [first_member, second_member, first_member])
    model.learn("hang", second_member)
    model.forget("invoice", first_member)
    # A member compares equal to its value, so only repr() distinguishes them.
    assert repr(model.summary().documents) == repr({first_value: 1, second_value: 2})
    assert repr(model.relabel({first_member: second_member}).classes_) == repr([second_value])
    assert model.score(["refund"], [first_member]) == 1


@pytest.mark.parametrize(
    "invalid_call, expected_message",
    [
        (lambda model: model.predict("win cash"), r'as in \["a"\]'),
        (lambda model: model.fit(["a", "b"], ["x"]), "one label per text"),
        (lambda model: model.fit(["hi", math.nan, None], "xyz"), "labels must be a list"),
        (lambda model: model.fit(["hi", math.nan, None], ["x", "y", "z"]), "row 1"),
        (lambda model: model.fit(["a", "b"], [1, True]), "differ in type"),
        (lambda model: model.fit(["a", "b"], ["x", ["y"]]), "row 1"),
        (lambda model: model.classify(b"raw"), "mail_text"),
        (lambda model: model.learn("a", 1), "differ in type"),
        (lambda model: model.learn("a", "x\nX-Evil: 1"), "one line"),
        (lambda model: model.learn("a", 10**5000), "integer of 16,610 bits"),
        (lambda model: model.forget("win cash", "spam"), "never learned"),
        (lambda model: model.forget("win cash prize", "ham"), "never learned"),
        (lambda model: model.forget("", "spam"), "never learned"),
        (lambda model: model.calibrate([], []), "no texts"),
        (lambda model: model.score(["win"], [1]), "differ in type"),
        (lambda model: model.calibrate(["zorp"], ["spam"]), "never learned"),
        (lambda model: model.merge(NaiveBayes(alpha=2)), "differ in alpha"),
        (lambda model: model.merge([model]), "takes models"),
        (lambda model: model.merge(NaiveBayes(views=False)), "differ in views"),
        (lambda model: model.merge(NaiveBayes().learn("a", 1)), "differ in type"),
        (lambda model: model.relabel(["ham"]), "must be a dict"),
        (lambda model: model.relabel({"ham": 0}), "differ in type"),
        (lambda model: model.relabel({"ham": ""}), "label must be"),
        (lambda model: model.telling(0), "count"),
        (lambda model: model.classify("a", threshold=2), "threshold"),
        (lambda model: model.fit(["a"], ["x"], jobs=0), "jobs"),
        (lambda model: model.save("."), "not a regular file"),
        (lambda model: model.save("missing/model.json"), "cannot write"),
        (lambda model: NaiveBayes.load("missing.json"), "cannot read"),
        (lambda model: NaiveBayes.from_bytes("{}"), "takes bytes"),
        (lambda model: NaiveBayes.from_bytes(model.to_bytes(), str.split), "built-in tokenizer"),
        (lambda model: model.prune(0), "min_count"),
        (lambda model: model.save(None), "path"),
        (lambda model: model.score([], []), "no texts"),
        (lambda model: NaiveBayes(alpha=math.nan), "alpha"),
        (lambda model: NaiveBayes(stopwords="english"), "stopwords"),
        (lambda model: NaiveBayes(tokenizer=str.lower).learn("a", "b"), "tokenizer"),
        (lambda model: NaiveBayes().predict(["a"]), "learned nothing"),
    ],
)
def test_invalid_call_raises_error_and_leaves_model_unchanged(tiny_model, invalid_call, expected_message):
    original_bytes = save_to_bytes(tiny_model)
    with pytest.raises(NaiveBayesError, match=expected_message):
        invalid_call(tiny_model)
    assert save_to_bytes(tiny_model) == original_bytes


# ---- Explanations and summaries ----------------------------------------------------------------------------


@parametrize_model_types
@given(strategies.corpora, strategies.texts)
def test_explain_returns_sorted_contributions_that_sum_to_log_odds(make, documents, text):
    model = fit_model(documents, make)
    assume(len(model.classes_) > 1)
    explanation = model.explain(text)
    probabilities = dict(zip(model.classes_, model.predict_proba([text])[0]))
    expected_score = math.log(probabilities[explanation.label] / probabilities[explanation.rival])
    contributions = [contribution for _, contribution in explanation]
    magnitudes = [abs(contribution) for contribution in contributions]
    assert explanation.label == model.classify(text).label
    assert explanation.score == pytest.approx(expected_score, abs=1e-9)
    assert explanation.prior + sum(contributions) == pytest.approx(explanation.score, abs=1e-9)
    assert magnitudes == sorted(magnitudes, reverse=True)


@pytest.mark.parametrize(
    "text", ["Claiming frée prizzes", "subject: Wínners wanted\nsee you at lunchtime", "call 0800123 tonight"]
)
def test_explain_reports_only_source_tokens(model_file, text):
    explanation = NaiveBayes.load(model_file).explain(text)
    reported_tokens = {token for feature, _ in explanation for token in feature.split()}
    total_contribution = sum(contribution for _, contribution in explanation)
    assert reported_tokens <= {"<start>", "<end>", *tokenize(text)}
    assert explanation.prior + total_contribution == pytest.approx(explanation.score, abs=1e-9)


def test_explain_attributes_char_ngrams_to_source_token():
    model = fit_model([("see you", "ham"), ("pharmacy", "spam")])
    explanation = model.explain("zorp farmacy blick")
    assert explanation.label == "spam"
    assert explanation == [("farmacy", pytest.approx(explanation.score))]


@parametrize_model_types
def test_telling_returns_most_informative_words_per_label(make):
    documents = [("hello winning", "spam")] * 3 + [("hello cash", "spam")] * 2 + [("hello lunch", "ham")] * 4
    model = fit_model(documents, make, pairs=False, stemming=False)
    assert model.telling(2) == {"ham": ["lunch", "hello"], "spam": ["winning", "cash"]}


def test_summary_reports_counts_and_update_history(tiny_model):
    assert tiny_model.summary() == ({"ham": 1, "spam": 1}, 14, False, False, [])
    assert tiny_model.merge(tiny_model).summary().corrected
    assert tiny_model.prune(1).summary().pruned is False
    assert tiny_model.prune(2).summary().pruned is True

    tiny_model.learn("cash", "spam").learn("prize", "ham").learn("bug", "new")
    summary = reload_model(tiny_model).summary()
    assert summary.corrected is True
    assert summary.recent == [("spam", True), ("ham", False), ("new", False)]


@pytest.mark.parametrize("options", [{}, {"views": False}, {"tokenizer": str.split}, {"classic": True}])
@pytest.mark.parametrize("text", ["winning prizes", 'well-known - priz- a-":"b --'])
def test_summary_reports_vocabulary_size(options, text):
    model = fit_model([(text, "spam"), ("lunch at noon", "ham")], **options)
    loaded_model = reload_model(model, tokenizer=options.get("tokenizer"))
    assert model.summary().vocabulary == loaded_model.summary().vocabulary == len(model.vocabulary)


# ---- Learn, forget, merge, relabel, prune and copy ---------------------------------------------------------


@given(strategies.corpora, strategies.texts, st.sampled_from(["a", "A", "new"]))
def test_forget_reverts_learn(documents, text, label):
    def learn_then_forget(model):
        updated_model = reload_model(model).learn(text, label)
        return reload_model(updated_model).forget(text, label)

    default_model = fit_model(documents)
    assert learn_then_forget(default_model).to_bytes() == default_model.to_bytes()
    multinomial_model = fit_model(documents, NaiveBayes.textbook)
    assert learn_then_forget(multinomial_model).to_bytes() == multinomial_model.to_bytes()


@pytest.mark.parametrize(
    "remove_document",
    [lambda model: model.forget(SPAM_MESSAGE, "spam"), lambda model: model.learn(SPAM_MESSAGE, "ham")],
    ids=["forget", "learn"],
)
def test_removing_last_document_of_label_leaves_no_orphan_counts(remove_document):
    model = fit_model([(HAM_MESSAGE, "ham"), (SPAM_MESSAGE, "spam"), ("ha ha ha ho ha ha", "spam")])
    with suppress(NaiveBayesError):
        # This text was never learned, but its features are a subset of a training document's.
        model.forget("ha ha ha", "spam")
    remove_document(model)
    assert reload_model(model).predict(["ha ha ha ho ha ha"])[0] in model.classes_


@parametrize_model_types
@given(strategies.corpora, strategies.corpora)
def test_calibrate_after_merge_or_learn_equals_single_fit(make, first_corpus, second_corpus):
    documents = first_corpus + second_corpus
    texts, labels = unzip_documents(documents)
    expected_bytes = fit_model(documents, make).to_bytes()
    merged_model = fit_model(first_corpus, make).merge(fit_model(second_corpus, make))
    assert merged_model.calibrate(texts, labels).to_bytes() == expected_bytes
    incremental_model = train_incrementally(second_corpus, fit_model(first_corpus, make))
    assert incremental_model.calibrate(texts, labels).to_bytes() == expected_bytes


def test_merge_uses_first_threshold_and_mutates_neither_model(tiny_model):
    original_bytes = tiny_model.to_bytes()
    strict_model = fit_model([("win", "spam")], threshold=0.99)
    merged_model = strict_model.merge(tiny_model).learn("zorp", "ham")
    assert merged_model.options == strict_model.options
    assert tiny_model.to_bytes() == original_bytes
    assert strict_model.classes_ == ["spam"]


@parametrize_model_types
@given(strategies.corpora, st.dictionaries(strategies.labels, st.sampled_from("abz")))
def test_relabel_counts_equal_fit_on_renamed_labels(make, documents, label_mapping):
    model = fit_model(documents, make)
    label_mapping = {old: new for old, new in label_mapping.items() if old in model.classes_}
    expected_model = fit_model(rename_labels(documents, label_mapping), make)
    relabeled_model = model.relabel(label_mapping)
    assert read_saved_counts(relabeled_model) == read_saved_counts(expected_model)


def test_prune_removes_features_below_min_count():
    documents = [("x y y w", "a"), ("x z", "b")]
    assert fit_model(documents).prune(2).vocabulary == {"x", "<start> x"}
    assert fit_model(documents, NaiveBayes.textbook).prune(2).vocabulary == {"x", "y"}

    pruned_model = fit_model(documents, pairs=False).prune(2)
    expected_model = fit_model([("x", "a"), ("x", "b")], pairs=False)
    assert read_saved_counts(pruned_model) == read_saved_counts(expected_model)


def test_forget_after_prune_accepts_only_fully_counted_documents(sample_documents):
    model = fit_model(sample_documents).prune(2)
    original_counts = read_saved_counts(model)
    text, label = sample_documents[0]
    with pytest.raises(NaiveBayesError, match="pruned"):
        model.forget(text, label)
    model.learn(text, label).forget(text, label)
    assert read_saved_counts(model) == original_counts

    texts, labels = unzip_documents(sample_documents)
    assert model.calibrate(texts, labels).score(texts, labels) > 0.9


@pytest.mark.parametrize("prepare_model", [lambda model: model, reload_model], ids=["fitted", "loaded"])
@pytest.mark.parametrize(
    "derive_model",
    [NaiveBayes.merge, lambda model: model.relabel({"spam": "trash"})],
    ids=["merge", "relabel"],
)
def test_derived_model_shares_no_counts_with_source(tiny_model, prepare_model, derive_model):
    source_model = prepare_model(tiny_model)
    source_bytes = source_model.to_bytes()
    derived_model = derive_model(source_model)
    derived_bytes = derived_model.learn("zorp at noon", "ham").to_bytes()
    assert source_model.to_bytes() == source_bytes
    source_model.learn("blick at noon", "ham")
    assert derived_model.to_bytes() == derived_bytes


@pytest.mark.parametrize(
    "copy_model",
    [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_copied_model_is_equal_and_independent(model_file, copy_model):
    model = NaiveBayes.load(model_file)
    copied_model = copy_model(model)
    assert save_to_bytes(copied_model) == model_file.read_bytes()
    copied_model.learn("zorp", "spam")
    assert save_to_bytes(model) == model_file.read_bytes()


# ---- The state machine -------------------------------------------------------------------------------------


document_batches = st.lists(st.tuples(strategies.texts | strategies.messages, strategies.labels), max_size=5)


def append_documents(documents, new_documents):
    """Return the documents that a model contains after it learns new_documents. A message counts once."""
    for text, label in new_documents:
        if "message-id:" in text:
            documents = [document for document in documents if document[0] != text]
        documents = [*documents, (text, label)]
    return documents


class ModelUpdateMachine(RuleBasedStateMachine):
    """Apply each operation to both a model and a list of documents, and check that their counts agree."""

    def __init__(self):
        super().__init__()
        self.model = NaiveBayes()
        self.documents = []

    @rule(text=strategies.texts, label=strategies.labels)
    def learn_text(self, text, label):
        self.model.learn(text, label)
        self.documents.append((text, label))

    @rule(message=strategies.messages, label=strategies.labels)
    def learn_message(self, message, label):
        self.model.learn(message, label)
        self.documents = append_documents(self.documents, [(message, label)])

    @rule(documents=document_batches)
    def learn_batch(self, documents):
        self.model.partial_fit(*unzip_documents(documents))
        self.documents = append_documents(self.documents, documents)

    @rule(documents=strategies.corpora, should_reload=st.booleans())
    def learn_and_forget_batch(self, documents, should_reload):
        expected_weights = read_correction_weights(self.model)
        expected_results = self.model.summary().recent
        self.model.partial_fit(*unzip_documents(documents))
        if should_reload:
            self.model = reload_model(self.model)
        for text, label in documents:
            self.model.forget(text, label)
        assert read_correction_weights(self.model) == expected_weights
        assert self.model.summary().recent == expected_results

    @precondition(lambda self: self.documents)
    @rule(data=st.data())
    def drop_label(self, data):
        dropped_label = data.draw(st.sampled_from(self.model.classes_))
        self.model = self.model.drop_labels([dropped_label])
        self.documents = [(text, label) for text, label in self.documents if label != dropped_label]

    @precondition(lambda self: self.documents)
    @rule(index=st.integers(0, 99))
    def forget_document(self, index):
        text, label = self.documents.pop(index % len(self.documents))
        self.model.forget(text, label)

    @rule(
        documents=st.lists(
            st.tuples(strategies.texts | strategies.messages, strategies.labels), max_size=3, unique=True
        )
    )
    def merge_model(self, documents):
        self.model = self.model.merge(fit_model(documents))
        self.documents += documents

    @precondition(lambda self: self.documents)
    @rule(data=st.data(), new_label=strategies.labels)
    def rename_label(self, data, new_label):
        label_mapping = {data.draw(st.sampled_from(self.model.classes_)): new_label}
        self.model = self.model.relabel(label_mapping)
        self.documents = rename_labels(self.documents, label_mapping)

    @rule()
    def round_trip_model(self):
        self.model = reload_model(self.model)

    @invariant()
    def check_counts_match_documents(self):
        single_document_models = [fit_model([document]) for document in self.documents]
        expected_model = NaiveBayes().merge(*single_document_models)
        assert read_saved_counts(self.model) == read_saved_counts(expected_model)

    @invariant()
    def check_only_counted_terms_have_weights(self):
        weighted_terms = {term for term in read_correction_weights(self.model) if not term.endswith("-")}
        assert weighted_terms <= self.model.vocabulary

    @invariant()
    def check_scores_match_uncached_model(self):
        text = "subject: win\nthe lunch at noon"
        uncached_model = reload_model(self.model)
        assert self.model.judge(text) == uncached_model.judge(text)


TestUpdatesKeepCountsAndScoresConsistent = ModelUpdateMachine.TestCase
TestUpdatesKeepCountsAndScoresConsistent.settings = settings(max_examples=25, stateful_step_count=20)


class UndoMachine(RuleBasedStateMachine):
    """Update a fitted model, and check that forgetting all learned documents restores its probabilities."""

    @initialize(documents=strategies.corpora)
    def fit_documents(self, documents):
        self.fitted_model = fit_model(documents)
        self.model = fit_model(documents)
        self.learned_documents = []

    @rule(text=strategies.texts | strategies.messages, label=strategies.labels)
    def learn_document(self, text, label):
        self.model.learn(text, label)
        self.learned_documents = append_documents(self.learned_documents, [(text, label)])

    @rule(documents=document_batches)
    def learn_batch(self, documents):
        self.model.partial_fit(*unzip_documents(documents))
        self.learned_documents = append_documents(self.learned_documents, documents)

    @precondition(lambda self: self.learned_documents)
    @rule(index=st.integers(0, 99))
    def forget_document(self, index):
        self.model.forget(*self.learned_documents.pop(index % len(self.learned_documents)))

    @rule(texts=st.lists(strategies.texts, min_size=1, max_size=3))
    def learn_and_drop_label(self, texts):
        self.model = self.model.partial_fit(texts, ["temporary"] * len(texts)).drop_labels(["temporary"])

    @rule()
    def round_trip_model(self):
        self.model = reload_model(self.model)

    @invariant()
    def check_forgetting_restores_fitted_probabilities(self):
        model = reload_model(self.model)
        for text, label in self.learned_documents:
            model.forget(text, label)
        test_documents = [("win cash", "a"), ("the lunch at noon !", "b"), ("zorp", "c")]
        assert read_correction_weights(model) == {}
        assert predict_flat_probabilities(model, test_documents) == pytest.approx(
            predict_flat_probabilities(self.fitted_model, test_documents), abs=0.001
        )


TestForgettingRestoresFittedModel = UndoMachine.TestCase
TestForgettingRestoresFittedModel.settings = settings(max_examples=20, stateful_step_count=12)
