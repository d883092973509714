"""Documentation examples, and interoperability with other libraries."""

import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError
from tests.helpers import (
    ROOT,
    SPAM_TEXT,
    capture_stdout,
    find_doc_examples,
    generate_documents,
    reload_model,
    requires_posix,
    write_files,
)

DOC_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "corpus/README.md", *ROOT.glob("docs/*.md")]


def run_python_example(substring):
    """Execute the only Python code block that contains substring, and return its namespace."""
    [example] = (example for example in find_doc_examples("python") if substring in example)
    namespace = {}
    exec(example, namespace)
    return namespace


def test_doctests_pass():
    result = doctest.testmod(naive_bayes)
    assert result.attempted and not result.failed


def test_readme_commands_print_documented_output(checkout):
    examples = re.findall(r"(?m)^\$ python naive_bayes.py (.*)\n(.*)", find_doc_examples("console")[0])
    assert len(examples) == 2
    for command, expected_line in examples:
        assert expected_line in capture_stdout(*shlex.split(command)).splitlines()


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_interactive_examples_print_documented_output(checkout, page):
    blocks = re.findall(r"(?ms)^```pycon\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"))
    examples = doctest.DocTestParser().get_doctest("\n".join(blocks), {}, page, page, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted and not result.failed


def test_api_reference_mentions_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    member_names = [name for name in vars(NaiveBayes) if not name.startswith("_")]
    for name in naive_bayes.__all__ + member_names:
        assert re.search(rf"[`.]{name}\b", reference), name


def test_command_line_reference_mentions_every_command_and_flag():
    reference = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
    for command in naive_bayes._COMMANDS:
        assert f"| `{command}" in reference
        flags = set(re.findall(r"--[a-z-]+", capture_stdout(command, "--help")))
        assert [flag for flag in flags if flag not in reference] == []


def test_architecture_page_mentions_only_existing_private_names():
    source = (ROOT / "naive_bayes.py").read_text(encoding="utf-8")
    for name in re.findall(r"`(_\w+)", (ROOT / "docs/architecture.md").read_text(encoding="utf-8")):
        assert re.search(rf"(?m)^(def |class )?{name}\b", source), name


@requires_posix
@pytest.mark.parametrize("example", find_doc_examples("sh"), ids=lambda example: str(len(example)))
def test_shell_examples_succeed(checkout, example):
    script = f'python() {{ "{sys.executable}" "$@"; }}\n{example}'
    assert b"spam" in subprocess.check_output(["sh", "-ec", script])


@pytest.mark.parametrize(
    "example",
    [
        example
        for example in find_doc_examples("python")
        if not re.search("dask|sklearn|wsgi|sqlite3", example)
    ],
    ids=len,
)
def test_python_examples_train_ham_and_spam_model(checkout, example):
    namespace = {}
    exec(example, namespace)
    assert namespace["model"].classes_ == ["ham", "spam"]


def test_textbook_probabilities_match_scikit_learn(sample_documents):
    pytest.importorskip("sklearn")
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    training_texts, training_labels = zip(*sample_documents[::2])
    test_texts = [text for text, _ in sample_documents[1::2]]
    model = NaiveBayes.textbook(CountVectorizer().build_analyzer()).fit(training_texts, training_labels)
    reference_model = make_pipeline(CountVectorizer(), MultinomialNB()).fit(training_texts, training_labels)
    actual = model.predict_proba(test_texts)
    expected = reference_model.predict_proba(test_texts)
    assert abs(expected - actual).max() < 1e-9


def test_scikit_learn_recipe_trains_accurate_model(checkout):
    pytest.importorskip("sklearn")
    namespace = run_python_example("GridSearchCV")
    assert namespace["scores"].mean() > 0.85
    assert namespace["search"].predict([SPAM_TEXT]) == ["spam"]


def test_array_subclass_recipe_supports_every_cross_val_predict_method(checkout):
    pytest.importorskip("sklearn")
    namespace = run_python_example("class ArrayNaiveBayes")
    assert namespace["probabilities"].shape == (len(namespace["texts"]), 2)
    texts, labels = zip(*generate_documents({"ham": 10, "spam": 10}))
    model = namespace["ArrayNaiveBayes"]()
    for method, expected_shape in ("decision_function", (20,)), ("predict_log_proba", (20, 2)):
        result = namespace["cross_val_predict"](model, texts, labels, cv=2, method=method)
        assert result.shape == expected_shape


def test_fit_accepts_series_and_arrays_but_rejects_dataframe():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": ["win", "noon"], "flag": [True, False], "n": [1, 0]}, index=[7, 3])
    for column, expected in ("flag", "[True, False]"), ("n", "[1, 0]"):
        model = NaiveBayes().fit(frame.text, frame[column].to_numpy())
        assert repr(reload_model(model).predict(frame.text)) == expected
    with pytest.raises(NaiveBayesError, match="DataFrame"):
        NaiveBayes().fit(frame[["text"]], frame.n)


def test_dask_recipe_matches_single_fit(checkout, sample_model_bytes):
    pytest.importorskip("distributed")
    write_files({"recipe.py": next(example for example in find_doc_examples("python") if "dask" in example)})
    subprocess.run([sys.executable, "recipe.py"], check=True, timeout=300)
    assert Path("dask.json").read_bytes() == sample_model_bytes


def test_benchmark_reports_same_error_count_in_table_and_chart():
    pytest.importorskip("sklearn")
    command = [sys.executable, ROOT / "benchmark.py", ROOT / "corpus/comments.tsv", "--chart", "chart.svg"]
    error_count = re.search(rb"\| NaiveBayes\(\) \| (\d+) \|", subprocess.check_output(command))[1]
    assert b">%s</text>" % error_count in Path("chart.svg").read_bytes()


@pytest.fixture
def benchmark_module():
    pytest.importorskip("sklearn", minversion="1.8")
    import benchmark

    return benchmark


@pytest.mark.parametrize("label_names", ["pq", "pqrst"], ids=["binary", "multiclass"])
def test_drift_scenario_is_seeded_and_changes_only_documents_with_keywords(benchmark_module, label_names):
    label_by_text = dict(generate_documents(dict.fromkeys(label_names, 100)))
    dataset = benchmark_module.Dataset(list(label_by_text), list(label_by_text.values()))
    scenario = benchmark_module.build_drift_scenario(dataset, seed=0)
    assert scenario == benchmark_module.build_drift_scenario(dataset, seed=0)
    assert scenario != benchmark_module.build_drift_scenario(dataset, seed=1)
    assert dict(zip(*scenario.training_set)).items() <= label_by_text.items()
    assert set(scenario.training_set.texts).isdisjoint(scenario.stream.texts)
    assert any(scenario.is_changed) and not all(scenario.is_changed)
    for text, label, is_changed in zip(*scenario.stream, scenario.is_changed):
        new_labels = [new for keyword, new in scenario.label_by_keyword.items() if keyword in text.split()]
        assert label == (new_labels[0] if new_labels else label_by_text[text])
        assert is_changed == (label != label_by_text[text])


def test_drift_benchmark_predicts_each_document_before_learning_it(benchmark_module):
    training_set = benchmark_module.Dataset(["cash", "lunch"], ["spam", "ham"])
    stream = benchmark_module.Dataset(["lunch", "prize", "prize", "cash"], ["ham", "spam", "spam", "ham"])
    scenario = benchmark_module.DriftScenario(training_set, stream, [False, False, False, True], {})
    result = benchmark_module.evaluate_drift(NaiveBayes.textbook(), scenario)
    assert (result.changed_error_count, result.unchanged_error_count) == (1, 1)


def test_drift_benchmark_reports_errors_of_each_online_classifier(benchmark_module):
    command = [sys.executable, ROOT / "benchmark.py", ROOT / "corpus/comments.tsv", "--drift"]
    output = subprocess.check_output(command, text=True)
    rows = re.findall(r"\| ([^|]+) \| (\d+) of (\d+) \| (\d+) of (\d+) \|", output)
    expected_names = ["NaiveBayes()", "NaiveBayes.textbook()", "SGDClassifier, passive-aggressive"]
    assert [name for name, *_ in rows] == expected_names
    for _, *counts in rows:
        changed_error_count, changed_count, unchanged_error_count, unchanged_count = map(int, counts)
        assert 0 < changed_error_count <= changed_count
        assert unchanged_error_count < unchanged_count / 2


def test_documentation_links_resolve_to_existing_pages_and_headings():
    for page in DOC_PAGES:
        links = re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8"))
        for relative_path, anchor in links:
            target_page = page.parent / relative_path if relative_path else page
            headings = re.findall("(?m)^#+ (.*)", target_page.read_text(encoding="utf-8"))
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, relative_path, anchor)
