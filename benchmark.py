"""Compare error count, log loss and speed with scikit-learn's classifiers, on any labelled data.

    pip install scikit-learn
    python benchmark.py corpus/ my_data.csv --chart errors.svg
    python benchmark.py corpus/ --drift

Each PATH is one corpus, in any format that `train` reads. Duplicate texts are removed, and
every classifier is evaluated on the same five stratified folds.

With --drift, each classifier is fitted on half of the corpus. It then predicts and learns the
documents of a stream, in which those that contain certain keywords have a different label.
This requires scikit-learn 1.8 or later.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from naive_bayes import NaiveBayes, NaiveBayesError, read_corpus, tokenize


class Classifier(Protocol):
    """The estimator methods that NaiveBayes and a scikit-learn pipeline have in common."""

    def fit(self, texts: list[str], labels: list[str], /) -> object: ...

    def predict(self, texts: list[str], /) -> Iterable[object]: ...


@runtime_checkable
class ProbabilisticClassifier(Protocol):
    """A fitted classifier that returns probabilities in the order of classes_."""

    @property
    def classes_(self) -> Iterable[object]: ...

    def predict_proba(self, texts: list[str], /) -> Iterable[Iterable[float]]: ...


class OnlineClassifier(Classifier, Protocol):
    """A classifier that can learn one more document after it is fitted."""

    def learn(self, text: str, label: str, /) -> object: ...


class Dataset(NamedTuple):
    texts: list[str]
    labels: list[str]

    def select_rows(self, indices: Sequence[int]) -> Dataset:
        return Dataset([self.texts[index] for index in indices], [self.labels[index] for index in indices])


class FoldResult(NamedTuple):
    error_count: int
    losses: list[float]  # One per test text; empty if the classifier has no predict_proba.
    batch_seconds: float  # CPU time to fit, and to predict the batch of test texts.
    latency_seconds: float  # Mean CPU time of a predict call with one text.


class BenchmarkResult(NamedTuple):
    text_count: int
    error_count: int
    log_loss: float | None  # None if the classifier has no predict_proba.
    batch_seconds: float  # Median over the folds.
    latency_seconds: float  # Median over the folds.


class DriftScenario(NamedTuple):
    training_set: Dataset  # With the original labels.
    stream: Dataset  # With the new labels.
    is_changed: list[bool]  # For each document of the stream: whether its new label differs.
    label_by_keyword: dict[str, str]  # The new label of every document that contains a keyword.


class DriftResult(NamedTuple):
    changed_error_count: int
    unchanged_error_count: int


ResultsByCorpus = dict[str, dict[str, BenchmarkResult]]  # Keyed by corpus name, then by classifier name.

FOLD_COUNT = 5
MIN_TEXT_COUNT = 4 * FOLD_COUNT
MAX_LATENCY_SAMPLE_COUNT = 50
MIN_PROBABILITY = 1e-15  # Clipping at this value keeps the log loss finite.

DRIFT_KEYWORD_COUNT = 3
DRIFT_CANDIDATE_COUNT = 20  # The keywords are sampled from this many words.
MAX_KEYWORD_FREQUENCY = 0.1  # As a fraction of the documents.
MAX_STREAM_LENGTH = 2_000

CLASSIFIER_FACTORIES: dict[str, Callable[[], Classifier]] = {
    "NaiveBayes()": NaiveBayes,
    "NaiveBayes.textbook()": NaiveBayes.textbook,
    "MultinomialNB": lambda: make_pipeline(CountVectorizer(), MultinomialNB()),
    "MultinomialNB, bigrams": lambda: make_pipeline(
        CountVectorizer(ngram_range=(1, 2), binary=True), MultinomialNB()
    ),
    "LinearSVC, tf-idf": lambda: make_pipeline(TfidfVectorizer(), LinearSVC()),
    "LinearSVC, characters": lambda: make_pipeline(
        make_union(
            TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
            TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
        ),
        LinearSVC(),
    ),
}

CHART_COLORS = {"NaiveBayes()": "#0072b2", "LinearSVC, characters": "#e69f00", "MultinomialNB": "#999999"}
# The chart's dimensions, in pixels.
CHART_WIDTH = 620
PLOT_LEFT = 130
PLOT_TOP = 60
LEGEND_SPACING = 170
CORPUS_SPACING = 48
BAR_SPACING = 13
BAR_HEIGHT = 11
MAX_BAR_WIDTH = 440


def compute_losses(model: ProbabilisticClassifier, test_set: Dataset) -> list[float]:
    """Return the negative log probability of the expected label, for each text in test_set."""
    losses = []
    for probabilities, expected_label in zip(model.predict_proba(test_set.texts), test_set.labels):
        probability_by_label = dict(zip(model.classes_, probabilities))
        probability = probability_by_label.get(expected_label, 0.0)
        losses.append(-math.log(max(probability, MIN_PROBABILITY)))
    return losses


def evaluate_fold(
    create_model: Callable[[], Classifier], training_set: Dataset, test_set: Dataset
) -> FoldResult:
    """Fit a new model on training_set, and measure it on test_set.

    Each text is timed once, either individually or in the batch, so that no timing includes a repeated text.
    """
    latency_sample_count = min(MAX_LATENCY_SAMPLE_COUNT, len(test_set.texts) // 2 + 1)
    latency_texts = test_set.texts[:latency_sample_count]
    batch_texts = test_set.texts[latency_sample_count:]

    start_time = time.process_time()
    model = create_model()
    model.fit(training_set.texts, training_set.labels)
    batch_predictions = list(model.predict(batch_texts))
    batch_seconds = time.process_time() - start_time

    start_time = time.process_time()
    predictions: list[object] = []
    for text in latency_texts:
        predictions.extend(model.predict([text]))
    latency_seconds = (time.process_time() - start_time) / latency_sample_count

    predictions.extend(batch_predictions)
    error_count = sum(predicted != expected for predicted, expected in zip(predictions, test_set.labels))
    losses = compute_losses(model, test_set) if isinstance(model, ProbabilisticClassifier) else []
    return FoldResult(error_count, losses, batch_seconds, latency_seconds)


def cross_validate_classifier(create_model: Callable[[], Classifier], dataset: Dataset) -> BenchmarkResult:
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    folds = []
    for training_indices, test_indices in splitter.split(dataset.texts, dataset.labels):
        training_set = dataset.select_rows(training_indices)
        test_set = dataset.select_rows(test_indices)
        folds.append(evaluate_fold(create_model, training_set, test_set))
    losses = [loss for fold in folds for loss in fold.losses]
    return BenchmarkResult(
        text_count=len(dataset.texts),
        error_count=sum(fold.error_count for fold in folds),
        log_loss=statistics.fmean(losses) if losses else None,
        batch_seconds=statistics.median(fold.batch_seconds for fold in folds),
        latency_seconds=statistics.median(fold.latency_seconds for fold in folds),
    )


class PassiveAggressiveModel:
    """scikit-learn's online classifier: passive-aggressive updates (PA-I) on hashed unigrams and bigrams."""

    EPOCH_COUNT = 5

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self.vectorizer = HashingVectorizer(ngram_range=(1, 2), n_features=2**18)
        self.classifier = SGDClassifier(
            loss="hinge", penalty=None, learning_rate="pa1", eta0=1.0, random_state=0
        )

    def fit(self, texts: list[str], labels: list[str]) -> None:
        # Unlike fit(), partial_fit() accepts classes that occur only in the stream.
        features = self.vectorizer.transform(texts)
        for _ in range(self.EPOCH_COUNT):
            self.classifier.partial_fit(features, labels, classes=self.classes)

    def learn(self, text: str, label: str) -> None:
        self.classifier.partial_fit(self.vectorizer.transform([text]), [label])

    def predict(self, texts: list[str]) -> Iterable[object]:
        return list(self.classifier.predict(self.vectorizer.transform(texts)))


def select_drift_keywords(dataset: Dataset, rng: random.Random) -> dict[str, str]:
    """Sample words that are typical of one label, and map each to a different label."""
    word_counts: Counter[str] = Counter()
    word_label_counts: Counter[tuple[str, str]] = Counter()
    for text, label in zip(dataset.texts, dataset.labels):
        for word in set(tokenize(text)):
            if word.isalpha() and word == word.lower():  # Upper-case tokens are number shapes.
                word_counts[word] += 1
                word_label_counts[word, label] += 1

    candidates = []
    for (word, label), count in word_label_counts.items():
        other_count = word_counts[word] - count
        if count > other_count and word_counts[word] <= MAX_KEYWORD_FREQUENCY * len(dataset.texts):
            candidates.append((count - other_count, word, label))
    candidates = sorted(candidates, reverse=True)[:DRIFT_CANDIDATE_COUNT]

    label_by_keyword = {}
    for _, word, label in rng.sample(candidates, min(DRIFT_KEYWORD_COUNT, len(candidates))):
        label_by_keyword[word] = rng.choice(sorted(set(dataset.labels) - {label}))
    return label_by_keyword


def build_drift_scenario(dataset: Dataset, seed: int) -> DriftScenario:
    """Shuffle and split dataset, and change the labels of the stream's documents that contain a keyword."""
    rng = random.Random(seed)
    indices = rng.sample(range(len(dataset.texts)), len(dataset.texts))
    training_count = len(indices) // 2
    training_set = dataset.select_rows(indices[:training_count])
    original_stream = dataset.select_rows(indices[training_count : training_count + MAX_STREAM_LENGTH])
    label_by_keyword = select_drift_keywords(dataset, rng)

    new_labels = []
    is_changed = []
    for text, original_label in zip(original_stream.texts, original_stream.labels):
        words = set(tokenize(text))
        matching_labels = (label for keyword, label in label_by_keyword.items() if keyword in words)
        new_label = next(matching_labels, original_label)
        new_labels.append(new_label)
        is_changed.append(new_label != original_label)
    stream = Dataset(original_stream.texts, new_labels)
    return DriftScenario(training_set, stream, is_changed, label_by_keyword)


def evaluate_drift(model: OnlineClassifier, scenario: DriftScenario) -> DriftResult:
    """Fit model on the training set, and then predict each document of the stream before learning it."""
    model.fit(scenario.training_set.texts, scenario.training_set.labels)
    changed_error_count = 0
    unchanged_error_count = 0
    for text, label, is_changed in zip(scenario.stream.texts, scenario.stream.labels, scenario.is_changed):
        [predicted_label] = model.predict([text])
        if predicted_label != label:
            if is_changed:
                changed_error_count += 1
            else:
                unchanged_error_count += 1
        model.learn(text, label)
    return DriftResult(changed_error_count, unchanged_error_count)


def measure_drift(corpus_name: str, dataset: Dataset, seed: int) -> list[str]:
    """Return one Markdown table row per online classifier, and report the keywords on stderr."""
    scenario = build_drift_scenario(dataset, seed)
    for keyword, label in scenario.label_by_keyword.items():
        print(f"documents that contain {keyword!r} get the label {label!r}", file=sys.stderr)
    changed_count = scenario.is_changed.count(True)
    unchanged_count = scenario.is_changed.count(False)
    models: dict[str, OnlineClassifier] = {
        "NaiveBayes()": NaiveBayes(),
        "NaiveBayes.textbook()": NaiveBayes.textbook(),
        "SGDClassifier, passive-aggressive": PassiveAggressiveModel(sorted(set(dataset.labels))),
    }
    rows = []
    for row_index, (classifier_name, model) in enumerate(models.items()):
        result = evaluate_drift(model, scenario)
        cells = [
            corpus_name if row_index == 0 else "",
            classifier_name,
            f"{result.changed_error_count:,} of {changed_count:,}",
            f"{result.unchanged_error_count:,} of {unchanged_count:,}",
        ]
        rows.append("| " + " | ".join(cells) + " |")
    return rows


def format_table(results: ResultsByCorpus) -> str:
    """Return a Markdown table with one row per corpus and classifier."""
    lines = [
        "| Corpus | Classifier | Errors | Log loss | Fit and predict, ms | One text, µs |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for corpus_name, corpus_results in results.items():
        for row_index, (classifier_name, result) in enumerate(corpus_results.items()):
            cells = [
                f"{corpus_name}, {result.text_count:,} texts" if row_index == 0 else "",
                classifier_name,
                f"{result.error_count:,}",
                "" if result.log_loss is None else f"{result.log_loss:.3f}",
                f"{result.batch_seconds * 1e3:,.0f}",
                f"{result.latency_seconds * 1e6:,.0f}",
            ]
            lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def render_rectangle(left: int, top: int, width: int, color: str) -> str:
    return f'<rect x="{left}" y="{top}" width="{width}" height="{BAR_HEIGHT}" fill="{color}"/>'


def render_legend() -> list[str]:
    elements = []
    for column_index, (classifier_name, color) in enumerate(CHART_COLORS.items()):
        left = PLOT_LEFT + LEGEND_SPACING * column_index
        elements.append(render_rectangle(left, top=35, width=BAR_HEIGHT, color=color))
        elements.append(f'<text x="{left + 16}" y="45">{classifier_name}</text>')
    return elements


def render_bar_group(corpus_name: str, corpus_results: dict[str, BenchmarkResult], top: int) -> list[str]:
    """Return the SVG elements of one corpus, with bar widths relative to its highest error count."""
    error_counts = [corpus_results[classifier_name].error_count for classifier_name in CHART_COLORS]
    max_error_count = max(1, *error_counts)
    elements = [f'<text x="{PLOT_LEFT - 10}" y="{top + 23}" text-anchor="end">{escape(corpus_name)}</text>']
    for bar_index, (error_count, color) in enumerate(zip(error_counts, CHART_COLORS.values())):
        bar_top = top + BAR_SPACING * bar_index
        bar_width = round(MAX_BAR_WIDTH * error_count / max_error_count)
        text_left = PLOT_LEFT + bar_width + 5
        elements.append(render_rectangle(PLOT_LEFT, bar_top, bar_width, color))
        elements.append(f'<text x="{text_left}" y="{bar_top + 10}" font-size="11">{error_count:,}</text>')
    return elements


def render_chart(results: ResultsByCorpus) -> str:
    """Return an SVG bar chart of the error counts of the classifiers in CHART_COLORS."""
    chart_height = PLOT_TOP + CORPUS_SPACING * len(results) + 4
    size_attributes = f'width="{CHART_WIDTH}" height="{chart_height}"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} font-family="sans-serif" font-size="13">',
        f'<rect {size_attributes} fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">Errors in {FOLD_COUNT} folds: fewer is better</text>',
        *render_legend(),
    ]
    for corpus_index, (corpus_name, corpus_results) in enumerate(results.items()):
        top = PLOT_TOP + CORPUS_SPACING * corpus_index
        elements.extend(render_bar_group(corpus_name, corpus_results, top))
    elements.append("</svg>\n")
    return "\n".join(elements)


def load_dataset(path: str, encoding: str, text_column: str | None, label_column: str | None) -> Dataset:
    """Return the distinct texts at path with their labels. Exit if they are unreadable or insufficient."""
    try:
        label_by_text = dict(read_corpus(path, encoding, text_column=text_column, label_column=label_column))
    except NaiveBayesError as error:
        sys.exit(f"error: {error}")
    text_count = len(label_by_text)
    if text_count < MIN_TEXT_COUNT:
        sys.exit(f"error: {path} must contain at least {MIN_TEXT_COUNT} distinct texts, got {text_count}")
    label_count = len(set(label_by_text.values()))
    if label_count < 2:
        sys.exit(f"error: {path} must contain at least 2 labels, got {label_count}")
    return Dataset(list(label_by_text), list(label_by_text.values()))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="+", metavar="PATH")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--text-column")
    parser.add_argument("--label-column")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--chart", type=Path, metavar="SVG", help="write a bar chart of error counts to SVG")
    mode.add_argument("--drift", action="store_true", help="count online errors after labels change")
    parser.add_argument("--drift-seed", type=int, default=0, metavar="N", help="of the split and keywords")
    return parser.parse_args()


def iter_datasets(args: argparse.Namespace) -> Iterator[tuple[str, Dataset]]:
    """Yield a distinct corpus name and the dataset for each of args.paths."""
    corpus_names = set()
    for path in args.paths:
        print(f"measuring {path}", file=sys.stderr)
        corpus_name = Path(path).stem
        if corpus_name in corpus_names:
            corpus_name = path
        corpus_names.add(corpus_name)
        yield corpus_name, load_dataset(path, args.encoding, args.text_column, args.label_column)


def run_drift_benchmark(args: argparse.Namespace) -> None:
    lines = [
        "| Corpus | Classifier | Errors on changed documents | Errors on unchanged documents |",
        "|---|---|--:|--:|",
    ]
    for corpus_name, dataset in iter_datasets(args):
        lines.extend(measure_drift(corpus_name, dataset, args.drift_seed))
    print("\n".join(lines))


def run_cross_validation_benchmark(args: argparse.Namespace) -> None:
    results: ResultsByCorpus = {}
    for corpus_name, dataset in iter_datasets(args):
        results[corpus_name] = {
            classifier_name: cross_validate_classifier(create_model, dataset)
            for classifier_name, create_model in CLASSIFIER_FACTORIES.items()
        }
    print(format_table(results))
    if args.chart:
        args.chart.write_text(render_chart(results), encoding="utf-8")


def main() -> None:
    args = parse_arguments()
    if args.drift:
        run_drift_benchmark(args)
    else:
        run_cross_validation_benchmark(args)


if __name__ == "__main__":
    main()
