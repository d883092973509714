"""End-to-end tests of the command line."""

import csv
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import naive_bayes
from naive_bayes import NaiveBayes, NaiveBayesError, evaluate
from tests.helpers import (
    COMMAND,
    ENVELOPE,
    ROOT,
    SPAM_TEXT,
    build_numbered_message,
    capture_stdout,
    fit_model,
    generate_documents,
    get_file_mode,
    requires_posix,
    run_command,
    save_to_bytes,
    write_files,
)

UNLABELLED_CSV = f'id,text\n1,"{SPAM_TEXT}"\n2,\n3,"see you\nat home later"\n'
LABELLED_CSV = "label,text\nham,See you at noon\nspam,Win cash now\nham,On my way\nspam,Free pills\n"
PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)


def load_label_counts(path="model.json"):
    """Return the document count per label of the model at path."""
    return NaiveBayes.load(path).summary().documents


def write_table(path, documents):
    rows = [f"{label},{text}\n" for text, label in documents]
    write_files({path: "label,text\n" + "".join(rows)})


def test_standalone_module_trains_and_classifies(sample_model_bytes):
    command = [sys.executable, "-I", "-S", shutil.copy(ROOT / "naive_bayes.py", ".")]
    assert b"Try: " in subprocess.check_output([*command, "train", ROOT / "corpus"])
    assert Path("model.json").read_bytes() == sample_model_bytes
    output = subprocess.check_output([*command, "classify", SPAM_TEXT, "zorp"], text=True)
    assert re.fullmatch(r"spam\t[01]\.\d{3}\n\w+\t0\.\d{3}\tunsure\n", output)


@pytest.mark.parametrize("command", naive_bayes._COMMANDS)
def test_help_includes_example(command, capsys):
    with pytest.raises(SystemExit):
        naive_bayes.main([command, "--help"])
    assert re.search(rf"example: .* {command} ", capsys.readouterr().out)


@pytest.mark.parametrize("args", [["classify", "-m", "model.json", "hi"], ["filter"]])
def test_single_classification_skips_slow_imports(model_file, args):
    import_log = run_command(
        *args, stdin=build_numbered_message(1), env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    ).stderr
    assert not re.search(rb"\| +(csv|glob|multiprocessing)\n", import_log)


@pytest.mark.parametrize(
    "args, status, expected_error",
    [
        ("", 2, "COMMAND"),
        ("evaluate x --folds 3 --holdout 5", 2, "--folds"),
        ("prune other.json", 2, "-m"),
        ("merge a.json b.json", 2, "-m"),
        ("classify hi -m nothing.json", 1, "make one with train"),
        ("classify hi --top 0", 1, "--top"),
        ("classify hi --threshold 2", 1, "from 0 to 1"),
        ("classify hi --file rows.csv", 1, "pass it alone"),
        ("learn spam model.json", 1, "--file"),
        ("learn spam fine jnuk.eml", 1, "looks like a path"),
        ("learn spam --file rows.csv nothing.txt", 1, "nothing.txt: cannot read"),
        ("learn spam", 1, "no text"),
        ("learn spam --was ham zorp", 1, "nothing was changed"),
        ("forget spam zorp", 1, "nothing was changed"),
        ("forget spam zorp -m nothing.json", 1, "no such model"),
        ("train nothing.csv", 1, "nothing.csv: cannot read"),
        ("train spam=note.txt", 1, "only one label"),
        ("classify --encoding klingon hi", 1, "unknown encoding"),
    ],
)
def test_invalid_command_prints_actionable_error_and_preserves_model(
    model_file, sample_model_bytes, args, status, expected_error
):
    write_files({"rows.csv": UNLABELLED_CSV, "note.txt": "hello"})
    assert expected_error in run_command(*args.split(), status=status).stderr.decode()
    assert model_file.read_bytes() == sample_model_bytes


@pytest.mark.parametrize(
    "text",
    ["jnuk.eml", "MAIL.EML", "*.eml", "rows.csv.gz", "Junk/new/*", "Jnuk/new/*", "Junk/17", "Jnuk/", "./mail"]
    + ["../mail", "~/mail", "Jnuk/cur/17.host:2,S", "Jnuk/a.txt", "My Mail/a b.eml", "My Mail/*", "C:\\mail"]
    + ["Junk mail.eml", "Old Mail/jnuk.eml", "Jnuk/17.host:2,S"],
)
def test_text_argument_rejects_path_like_string(text):
    write_files({"Junk/1": "", "My Mail/1": ""})
    with pytest.raises(NaiveBayesError, match="looks like a path"):
        naive_bayes._parse_text_argument(text)


@pytest.mark.parametrize(
    "text",
    ["and/or", "24/7", "1/2/2027", "w/", "/s", "/r/python", "...", "./.", ":-/", "f*ck", "*sigh*", "node.js"]
    + ["https://example.com/a.txt", "www.example.com/", "example.com/a.html", "example.com", "a@example.com"]
    + ["please see report.pdf", "Junk/ is full", "old/new/used", "yes/no?", "\\o/", ""],
)
def test_text_argument_accepts_non_path_string(text):
    write_files({"Junk/1": ""})
    assert naive_bayes._parse_text_argument(text) == text


def test_unexpanded_glob_patterns_are_expanded():
    write_files(
        {
            "data [1]/a.csv": LABELLED_CSV,
            "data [1]/b.csv": LABELLED_CSV,
            "junk/1.txt": "win",
            "junk/2.txt": "cash",
        }
    )
    run_command("train", "data [1]/*.csv", "spam=junk/?.txt")
    run_command("learn", "ham", "--file", "junk/*")
    assert load_label_counts() == {"ham": 6, "spam": 6}


def test_glob_expands_under_directory_with_equals_sign():
    write_files({"year=2024/1.txt": "win", "year=2024/2.txt": "cash"})
    run_command("train", "spam=year=2024/*.txt")
    run_command("learn", "ham", "--file", "year=2024/*.txt")
    assert load_label_counts() == {"ham": 2, "spam": 2}


@pytest.mark.parametrize("command", [["relabel", "1=[1]"], ["learn", 0, "--was", "null", "win"]])
def test_non_integer_json_does_not_match_integer_label(command):
    fit_model([("win", 1), ("lunch", 0)]).save("model.json")
    run_command(*command, status=1)
    assert NaiveBayes.load("model.json").summary().documents == {0: 1, 1: 1}


@pytest.mark.parametrize("is_windows, quoted_path", [(False, "'my model.json'"), (True, '"my model.json"')])
def test_train_hint_uses_platform_shell_quoting(monkeypatch, capsys, is_windows, quoted_path):
    write_files({"t.csv": LABELLED_CSV})
    monkeypatch.setattr(naive_bayes, "_IS_WINDOWS", is_windows)
    assert naive_bayes.main(["train", "t.csv", "-m", "my model.json"]) == 0
    assert f" classify -m {quoted_path} " in capsys.readouterr().out


def test_threshold_flag_overrides_model_threshold(model_file):
    assert capture_stdout("classify", "ok see you", "--threshold", 1).split()[-1] == "unsure"
    assert "unsure" not in capture_stdout("classify", "free lunch", "--threshold", 0)


def test_json_outputs_contain_documented_keys(model_file, sample_documents):
    verdict = json.loads(capture_stdout("classify", "--json", stdin=SPAM_TEXT.encode()))
    assert verdict.keys() >= {"label", "probability", "unsure", "probabilities", "source"}
    assert (verdict["label"], verdict["probability"]) == ("spam", verdict["probabilities"]["spam"])
    info = json.loads(capture_stdout("info", "--json"))
    assert info.keys() >= {"labels", "vocabulary", "corrected", "pruned", "options", "telling"}
    assert info["labels"] == Counter(label for _, label in sample_documents)
    result = json.loads(capture_stdout("evaluate", ROOT / "corpus", "--json"))
    assert list(result) == list(naive_bayes.Evaluation._fields)
    assert result["accuracy"] > 0.85 > result["baseline"]


def test_top_lists_labels_by_descending_probability():
    documents = generate_documents({"p": 20, "q": 20, "r": 20})
    text = documents[25][0]
    model = fit_model(documents, NaiveBayes.textbook)
    model.save("model.json")
    ranking = Counter(model.judge(text)[1]).most_common()
    labels, probabilities = zip(*ranking)

    expected = f"{labels[0]}\t{probabilities[0]:.3f}\t{labels[1]}\t{probabilities[1]:.3f}"
    assert capture_stdout("classify", text, "--top", 2, "--threshold", 0).strip() == expected

    top_labels = json.loads(capture_stdout("classify", text, "--top", 9, "--json"))["top"]
    assert len(top_labels) == 3
    assert top_labels == [{"label": label, "probability": probability} for label, probability in ranking]

    write_files({"rows.csv": f"id,text\n1,{text}\n"})
    [row] = csv.DictReader(capture_stdout("classify", "--file", "rows.csv", "--top", 9).splitlines())
    assert [row["predicted"], row["predicted_2"], row["predicted_3"]] == ["q", labels[1], labels[2]]
    assert float(row["probability_2"]) == pytest.approx(probabilities[1], abs=0.001)


@pytest.mark.parametrize("args", ["--file rows.csv", "--file export --text-column 2", "--text-column text"])
def test_classify_appends_prediction_columns_to_each_row(model_file, args):
    write_files({"rows.csv": UNLABELLED_CSV, "export": UNLABELLED_CSV})
    output = capture_stdout("classify", *args.split(), stdin=UNLABELLED_CSV.encode())
    rows = list(csv.reader(output.splitlines(keepends=True)))
    assert [row[:2] for row in rows] == list(csv.reader(UNLABELLED_CSV.splitlines(keepends=True)))
    header, spam_row, empty_row, ham_row = rows
    assert header[2:] == ["predicted", "probability", "unsure"]
    assert spam_row[2] == "spam"
    assert empty_row[4].lower() == "true"
    assert ham_row[2] == "ham"


def test_classify_json_emits_one_record_per_row_of_each_table(model_file):
    write_files({"a.csv": LABELLED_CSV, "b.csv": LABELLED_CSV})
    output = capture_stdout("classify", "--json", "--file", "a.csv", "b.csv")
    sources = [json.loads(line)["source"] for line in output.splitlines()]
    assert sources == [f"{stem}.csv:{line_number}" for stem in "ab" for line_number in range(2, 6)]


def test_multiple_text_columns_form_one_document():
    write_files({"t.csv": "subject,body,label\nrefund,money back,billing\ncrash,stack trace,bug\n"})
    column_args = "--text-column", "subject", "--text-column", "body"
    run_command("train", "t.csv", *column_args, "--label-column", "label")
    assert NaiveBayes.load("model.json").vocabulary >= {"refund", "trace"}
    write_files({"new.csv": "subject,body\ncrash,\n,stack trace\nrefund,\n"})
    rows = csv.DictReader(capture_stdout("classify", "--file", "new.csv", *column_args).splitlines())
    assert [row["predicted"] for row in rows] == ["bug", "bug", "billing"]


def test_classify_lines_streams_one_result_per_line(model_file):
    with subprocess.Popen([*COMMAND, "classify", "--lines"], bufsize=0, **PIPES) as process:
        for line in "hi", "", "a\x85c\u2028d":
            process.stdin.write(line.encode() + b"\n")
            assert re.match(rb"(ham|spam)\t", process.stdout.readline())
        assert process.communicate()[0] == b""


@requires_posix
@pytest.mark.parametrize("status", [130, 141])
def test_sigint_and_broken_pipe_exit_without_error_output(model_file, status):
    def restore_sigint_handler():
        """Reset SIGINT, which is inherited as ignored when pytest runs as a background job."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [*COMMAND, "classify", "--lines"], bufsize=0, preexec_fn=restore_sigint_handler, **PIPES
    ) as process:
        process.stdin.write(b"hi\n")
        process.stdout.readline()
        if status == 130:
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(b"hi\n")
        assert (process.wait(60), process.stderr.read()) == (status, b"")


def test_broken_pipe_is_not_reported_as_table_error(model_file):
    write_files({"rows.csv": "id,text\n" + "1,see you at home\n" * 20_000})
    with subprocess.Popen([*COMMAND, "classify", "--file", "rows.csv"], **PIPES) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, b"")


@requires_posix
@pytest.mark.parametrize(
    "command_line, status",
    [
        ("train t.csv -m new.json <&- >&- 2>&-", 0),
        ("train t.csv -m new.json 2</dev/null", 0),  # stderr is open read-only.
        ("learn spam hi -m new.json >&- 2>&-", 0),
        ("learn spam <&-", 1),
        ("classify --lines <&-", 0),
        ("classify hi 1</dev/null", 1),
        ("classify hi -m nothing.json 2>&-", 1),
        ("filter >&-", 75),
        ("filter <&-", 75),
    ],
)
def test_closed_standard_streams_give_expected_status_without_traceback(model_file, command_line, status):
    write_files({"t.csv": LABELLED_CSV})
    result = subprocess.run(
        ["sh", "-c", f'"$@" {command_line}', "sh", *COMMAND],
        input=build_numbered_message(1),
        capture_output=True,
    )
    assert result.returncode == status
    assert not re.search(b"Traceback|Exception", result.stderr) and b"error" not in result.stdout
    if "new.json" in command_line:
        assert load_label_counts("new.json")


def test_terminal_output_contains_no_raw_control_characters(model_file, monkeypatch, capsys):
    write_files({"t.tsv": f"label\ttext\nham\t\x1b[2J\x9b{SPAM_TEXT}\nspam\tok\n"})
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for args in (
        "evaluate t.tsv -m model.json",
        "explain --file t.tsv",
        "classify --file t.tsv",
        "info -m \x1b",
        "classify -\x1b]0;x\x07",
        "\x1b]0;x\x07",
    ):
        with suppress(SystemExit):
            naive_bayes.main(args.split())
        output = "".join(capsys.readouterr())
        assert output and not re.search("[\x1b\x9b]", output)


def test_explain_chart_contributions_sum_to_score(model_file):
    explanation = NaiveBayes.load(model_file).explain(SPAM_TEXT)
    output = capture_stdout("explain", SPAM_TEXT, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    title, *rows, total = output.splitlines()
    assert re.fullmatch(r"spam, with probability [01]\.\d{3}", title)
    assert total.split()[2:] == [f"{explanation.score:+.2f}", "for", "spam", "against", "ham"]
    chart = [re.fullmatch(r"  (.+?) +([+-]\d+\.\d\d) (#*) (\w+)", row).groups() for row in rows]
    names, contributions, bars, labels = zip(*chart)
    top_tokens = [token for token, _ in explanation[:15]]
    assert names == (*top_tokens, f"({len(explanation) - 15} more)", "(prior)")
    assert sum(map(float, contributions)) == pytest.approx(explanation.score, abs=0.1)
    assert labels == tuple("spam" if value.startswith("+") else "ham" for value in contributions)
    assert max(map(len, bars)) == 24


def test_evaluate_report_matches_computed_metrics():
    documents = generate_documents({"p": 150, "q": 100}, label_word_rate=0.1)
    write_table("t.csv", documents)
    result = evaluate(*zip(*documents), holdout=0.4)
    report = " ".join(capture_stdout("evaluate", "t.csv", "--holdout", 0.4, "--mistakes", 1).split())
    top_misclassification, target = result.mistakes[0], result.targets[0]
    assert report.startswith(
        f"The model gave the correct label to {result.accuracy * 100:.0f} of 100 documents"
    )
    for expected in (
        f"training part {result.training_accuracy:.2%} majority baseline 60.00%",
        f"MCC {result.mcc:.4f} log loss {result.log_loss:.4f}",
        "q 40 {precision:.4f} {recall:.4f} {f1:.4f}".format(**result.labels["q"]),
        f" q p {result.confusion['q']['p']} ",
        f"95.0% {target['threshold']} {target['unsure'] / 100:.1%}",
        "too few to rely on",
        "0.9000 {unsure} {wrong}".format(**result.thresholds[2]),
    ):
        assert expected in report
    expected_suffix = "t.csv:{line} {label} -> {predicted} at {probability:.3f} {text}"
    assert report.endswith(
        expected_suffix.format(line=top_misclassification["row"] + 2, **top_misclassification)
    )


@pytest.mark.parametrize(
    "label_prefix", ["a_rather_long_label_that_names_one_intent_", "关于银行卡的一个很长很长很长很长的问题"]
)
def test_evaluate_report_with_many_labels_fits_80_columns(label_prefix):
    documents = generate_documents(
        {
            f"{first_letter}{second_letter}": 6
            for first_letter in "ghijklm"
            for second_letter in "nopqrstuvwx"
        },
        label_word_rate=0.2,
    )
    write_table("t.csv", [(text, label_prefix + label) for text, label in documents])
    report = capture_stdout(
        "evaluate", "t.csv", "--folds", 2, env={**os.environ, "PYTHONIOENCODING": "utf-8"}
    )
    assert "weakest of 77 labels" in report
    assert len(report.splitlines()) < 80
    # GBK encodes a double-width character as two bytes, so the byte count equals the display width.
    assert max(len(line.replace("█", "#").encode("gbk")) for line in report.splitlines()) <= 80


def test_evaluate_prints_confusion_grid_with_true_labels_as_rows():
    fit_model([("win", "spam"), ("lunch", "ham"), ("crash", "bug")]).save("model.json")
    documents = [("win", "spam")] * 12 + [("win", "ham")] * 2 + [("lunch", "ham")] * 3 + [("lunch", "bug")]
    write_table("t.csv", documents)
    lines = capture_stdout("evaluate", "t.csv", "-m", "model.json").splitlines()
    start = lines.index("confusion matrix") + 1
    grid_lines = lines[start : start + 4]
    assert [line.split() for line in grid_lines] == [
        ["true", "\\", "predicted", "bug", "ham", "spam"],
        ["bug", "0", "1", "0"],
        ["ham", "0", "3", "2"],
        ["spam", "0", "0", "12"],
    ]
    assert len(set(map(len, grid_lines))) == 1


@pytest.mark.parametrize("last_label_length, has_grid", [(6, True), (7, False)])
def test_evaluate_prints_confusion_grid_only_if_it_fits_80_columns(last_label_length, has_grid):
    labels = [letter * 6 for letter in "ghijklm"] + ["n" * last_label_length]
    write_table("t.csv", generate_documents(dict.fromkeys(labels, 4), label_word_rate=0.1))
    report = capture_stdout("evaluate", "t.csv", "--folds", 2)
    grid_widths = [len(line) for line in report.splitlines() if line.startswith("true \\ predicted")]
    assert grid_widths == ([80] if has_grid else [])
    assert "most confused" in report


def test_mistakes_report_source_lines_of_mislabelled_rows():
    labels = "ghijklmnop"
    documents = generate_documents(dict.fromkeys(labels, 40), label_word_rate=0.4)
    mislabelled_indices = random.Random(0).sample(range(400), 20)
    for index in mislabelled_indices:
        text, label = documents[index]
        label_offset = 1 + index % 9
        documents[index] = text, labels[labels.index(label) - label_offset]
    write_table("t.csv", documents)
    result = json.loads(capture_stdout("evaluate", "t.csv", "--mistakes", 20, "--json"))
    reported_sources = {record["source"] for record in result["mistakes"]}
    expected_sources = {f"t.csv:{index + 2}" for index in mislabelled_indices}
    assert len(reported_sources & expected_sources) >= 16


def test_info_reports_model_summary_and_recent_accuracy():
    documents = generate_documents({"p": 30, "q": 20})
    model = fit_model(documents)
    model.save("model.json")
    report = " ".join(capture_stdout("info").split())
    assert report.startswith(
        f"model.json: {os.path.getsize('model.json'):,} bytes label documents prior p 30 0.6000 q 20 0.4000"
    )
    assert f"vocabulary {model.summary().vocabulary} corrected False pruned False" in report
    assert "q: " + " | ".join(NaiveBayes.load("model.json").telling()["q"]) in report
    with NaiveBayes.update("model.json") as model:
        for text, label in [(documents[0][0], "q"), *documents[25:34]]:
            model.learn(text, label)
    assert json.loads(capture_stdout("info", "--json"))["recent"] == {"documents": 10, "right": 9}
    report = " ".join(capture_stdout("info").split())
    assert (
        "9 of its latest 10 documents before" in report and "4 of the first 5, and 5 of the last 5" in report
    )


def test_learn_matches_existing_labels_and_reports_new_labels(model_file):
    original_counts = load_label_counts()
    assert run_command("learn", "Spam", "-m", model_file, "zorp").stderr == b""
    move_result = run_command("learn", "sapm", "--was", "SPAM", "zorp")
    assert b"'sapm' is a new label" in move_result.stderr and b"0 added, 1 moved" in move_result.stdout
    run_command("forget", "sapm", stdin=b"zorp\n")
    assert load_label_counts() == original_counts
    NaiveBayes().fit(["a", "b"], [0, 1]).save("numbers.json")
    run_command("learn", "1", "zorp", "-m", "numbers.json")
    assert load_label_counts("numbers.json") == {0: 1, 1: 2}


def test_learn_reports_added_moved_and_known_counts():
    write_files({f"Inbox/{number}": build_numbered_message(number) for number in range(3)})
    assert "3 added, 0 moved, 0 already known" in capture_stdout("learn", "ham", "--file", "Inbox")
    write_files({"Junk/0": build_numbered_message(0), "Junk/3": build_numbered_message(3)})
    assert "1 added, 1 moved, 0 already known" in capture_stdout("learn", "spam", "--file", "Junk")
    original_bytes = Path("model.json").read_bytes()
    assert "0 added, 0 moved, 2 already known" in capture_stdout(
        "learn", "spam", "--was", "ham", "--file", "Junk"
    )
    assert Path("model.json").read_bytes() == original_bytes
    assert "1 added" in capture_stdout("learn", "ham", "--was", "spam", stdin=build_numbered_message(4))
    assert load_label_counts() == {"ham": 3, "spam": 2}


@requires_posix
def test_learn_skips_renamed_maildir_message_and_continues(model_file):
    write_files({"cur/1:2,S": build_numbered_message(1)})
    result = run_command("learn", "ham", "--file", "cur/2:2,S", "cur/1:2,S")
    assert b"1 added" in result.stdout and b"skipped 1 files that vanished" in result.stderr
    assert b"cannot read" in run_command("learn", "ham", "--file", "cru/1:2,S", status=1).stderr


def test_classify_reports_inferred_text_column(model_file):
    write_files({"t.csv": "id,Description\n1,see you at lunch\n"})
    assert b"t.csv: text column 'Description'" in run_command("classify", "--file", "t.csv").stderr


def test_learn_from_empty_directory_leaves_model_unchanged(model_file, sample_model_bytes):
    os.mkdir("Junk")
    assert capture_stdout("learn", "spam", "--file", "Junk").startswith("0 documents")
    assert model_file.read_bytes() == sample_model_bytes


def test_learn_and_forget_process_every_table_row():
    write_files({"rows.csv": UNLABELLED_CSV})
    run_command("learn", "spam", "zorp", "--file", "rows.csv")
    assert load_label_counts() == {"spam": 3}
    run_command("forget", "spam", "--text-column", "text", stdin=UNLABELLED_CSV.encode())
    assert load_label_counts() == {"spam": 1}


def test_learn_file_writes_same_bytes_as_partial_fit(model_file):
    documents = generate_documents({"ham": 15, "spam": 15, "new": 5})
    write_table("t.csv", documents)
    expected_bytes = NaiveBayes.load(model_file).partial_fit(*zip(*documents)).to_bytes()
    run_command("learn", "--file", "t.csv")
    assert model_file.read_bytes() == expected_bytes


def test_forget_file_restores_model_after_learn_file(model_file, sample_model_bytes):
    write_table("t.csv", generate_documents({"ham": 15, "spam": 15, "new": 5}))
    run_command("learn", "--file", "t.csv")
    run_command("forget", "--file", "t.csv")
    assert model_file.read_bytes() == sample_model_bytes


@pytest.mark.parametrize(
    "labels, args, expected_labels",
    [
        ("abcd", ["B", "d"], ["a", "c"]),
        ([0, 1, 2], ["1"], [0, 2]),
        ("abc", ["a", "b", "--force"], ["c"]),
    ],
)
def test_drop_removes_labels_and_marks_model_corrected(labels, args, expected_labels):
    fit_model(list(zip(["win", "noon", "lunch", "crash"], labels))).save("other.json")
    run_command("drop", *args, "-m", "other.json")
    summary = NaiveBayes.load("other.json").summary()
    assert summary.documents == dict.fromkeys(expected_labels, 1)
    assert summary.corrected


@pytest.mark.parametrize(
    "args, expected_message",
    [(["a", "zebra"], b"zebra"), (["zebra", "--force"], b"zebra"), (["a", "b"], b"--force")],
)
def test_drop_rejects_unknown_label_or_single_remaining_label_and_preserves_model(args, expected_message):
    fit_model([("win", "a"), ("noon", "b"), ("lunch", "c")]).save("model.json")
    original_bytes = Path("model.json").read_bytes()
    assert expected_message in run_command("drop", *args, status=1).stderr
    assert Path("model.json").read_bytes() == original_bytes


def test_drop_waits_for_lock_and_preserves_concurrent_update(model_file):
    with NaiveBayes.update(model_file) as model:
        process = subprocess.Popen([*COMMAND, "drop", "spam"], **PIPES)
        assert b"waiting" in process.stderr.readline().lower()
        model.learn("kernel panic", "bug")
    process.communicate()
    assert process.returncode == 0
    assert load_label_counts().keys() == {"bug", "ham"}


def test_learn_warns_when_recent_documents_have_one_label(model_file):
    input_lines = "".join(f"{text}\n" for text, _ in generate_documents({"p": 30})).encode()
    assert b"all had one label, 'spam'" in run_command("learn", "spam", "--lines", stdin=input_lines).stderr
    assert run_command("learn", "ham", "hello").stderr == b""


def test_concurrent_learn_commands_lose_no_updates():
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda index: run_command("learn", "spam", f"text {index}"), range(20)))
    assert load_label_counts() == {"spam": 20}


@pytest.mark.parametrize("command", ["learn spam hi", "train t.csv", "prune model.json", "merge model.json"])
def test_command_reports_waiting_for_lock(model_file, command):
    write_files({"t.csv": LABELLED_CSV})
    with NaiveBayes.lock(model_file):
        process = subprocess.Popen([*COMMAND, *command.split(), "-m", model_file], **PIPES)
        assert any(b"waiting" in line for line in process.stderr)
    process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize("args", [[], pytest.param(["--file", "/dev/stdin"], marks=requires_posix)])
def test_learn_does_not_hold_lock_while_reading_input(args):
    with subprocess.Popen([*COMMAND, "learn", "spam", "--lines", *args], **PIPES) as blocked_process:
        # The data exceeds the pipe buffer, so write() returns only after the process starts reading.
        blocked_process.stdin.write(b" " * 1_000_000 + b"win\n")
        assert b"waiting" not in run_command("learn", "ham", "hello", timeout=60).stderr
        blocked_process.communicate(b"cash\n")
    assert load_label_counts() == {"ham": 1, "spam": 2}


@pytest.mark.parametrize("command", ["train t.csv", "merge other.json", "prune other.json"])
@pytest.mark.parametrize("target", ["corrected.json", "merged.json", "notes.txt"])
def test_overwriting_corrected_model_or_non_model_file_requires_force(tiny_model, command, target):
    write_files({"t.csv": LABELLED_CSV, "notes.txt": "mine"})
    tiny_model.save("other.json")
    tiny_model.save("trained.json")
    run_command(*command.split(), "-m", "trained.json")
    tiny_model.merge(tiny_model).save("merged.json")
    tiny_model.learn("a correction", "ham").save("corrected.json")
    original_bytes = Path(target).read_bytes()
    assert b"--force" in run_command(*command.split(), "-m", target, status=1).stderr
    assert Path(target).read_bytes() == original_bytes
    run_command(*command.split(), "-m", target, "--force")
    assert Path(target).read_bytes() != original_bytes


@requires_posix
def test_model_built_from_private_data_has_private_mode():
    write_files({"t.csv": LABELLED_CSV})
    os.chmod("t.csv", 0o600)
    run_command("train", "t.csv", "-m", "trained.json")
    run_command("learn", "spam", "hi", "-m", "learned.json")
    run_command("prune", "trained.json", "-m", "pruned.json")
    run_command("merge", "trained.json", "learned.json", "-m", "merged.json")
    assert {get_file_mode(path) for path in Path().glob("*ed.json")} == {0o600}


@requires_posix
def test_model_derived_from_private_directory_has_private_mode():
    write_files({"private/t.csv": LABELLED_CSV})
    os.chmod("private", 0o700)
    run_command("train", "private/t.csv", "-m", "private/model.json")
    run_command("train", "private/t.csv", "-m", "trained.json")
    run_command("prune", "private/model.json", "-m", "pruned.json")
    NaiveBayes.load("private/model.json").save("copied.json")
    assert [get_file_mode(path) for path in Path().glob("*ed.json")] == [0o600] * 3


def test_merge_unifies_label_case_and_can_overwrite_input():
    fit_model([("win", "Spam"), ("noon", "ham")]).learn("lunch", "ham").save("a.json")
    fit_model([("cash", "spam"), ("prize", "spam"), ("home", "HAM")]).save("b.json")
    run_command("merge", "a.json", "b.json", "-m", "a.json")
    assert load_label_counts("a.json") == {"ham": 3, "spam": 3}


def test_parallel_train_writes_same_bytes_as_serial_fit():
    documents = generate_documents({"p": 9000, "q": 900, "r": 2}, length=3)
    write_table("t.csv", documents)
    assert b"stray row" not in run_command("train", "t.csv", "--jobs", 2).stderr
    assert Path("model.json").read_bytes() == save_to_bytes(fit_model(documents))


def test_train_warns_about_label_with_one_document():
    write_table("t.csv", [*generate_documents({"p": 30, "q": 30}), ("60", "Total")])
    result = run_command("train", "t.csv")
    assert b"61 documents (Total 1, p 30, q 30)" in result.stdout and b"stray row: 'Total'" in result.stderr


@pytest.mark.parametrize(
    "model_threshold, args, expected_verdict",
    [(0.9, [], "unsure"), (0.9, ["--threshold", 0.9], "spam"), (0.999, ["--threshold", 0], "spam")],
)
def test_filter_threshold_is_at_least_0_99_unless_overridden(model_threshold, args, expected_verdict):
    model = NaiveBayes.textbook(threshold=model_threshold).fit(["win " * 30, "noon " * 30], ["spam", "ham"])
    model.save("model.json")
    header_values = {"spam": "spam; p=0.969", "unsure": "unsure; p=0.969; likely=spam"}
    output = capture_stdout("filter", *args, stdin=build_numbered_message(1, "win"))
    assert output.startswith(f"X-Naive-Bayes: {header_values[expected_verdict]}\n")

    # This message has a spam probability of 0.99896, between 0.99 and 0.999.
    output = capture_stdout("filter", stdin=build_numbered_message(1, "win win win noon"))
    assert output.startswith("X-Naive-Bayes: " + ("spam" if model_threshold < 0.999 else "unsure"))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("envelope", [b"", b"From a@example.com Sat Jan  2 10:00:00 2027\n"])
def test_filter_replaces_forged_verdict_headers_and_preserves_other_bytes(model_file, envelope, newline):
    body = f"{SPAM_TEXT} \xff\0\nX-Naive-Bayes: in the body"
    original = b"X-Other: kept\n" + build_numbered_message(1, body)
    forged = b"X-Naive-Bayes: ham; p=1\n" + original.replace(b"Subject", b"x-naive-bayes :\n ham\nSubject")
    output = run_command("filter", "--threshold", 0, stdin=(envelope + forged).replace(b"\n", newline)).stdout
    expected = envelope + b"X-Naive-Bayes: spam\n" + original
    assert re.sub(rb"; p=[01]\.\d{3}", b"", output) == expected.replace(b"\n", newline)


def test_filtered_message_is_same_document_as_original(model_file):
    original_counts = load_label_counts()
    for raw_message in build_numbered_message(1, SPAM_TEXT), b"Subject: hi\nNote: zorp\n\nhello":
        write_files({"mail": raw_message})
        run_command("learn", "spam", "--file", "mail")
        run_command("forget", "spam", stdin=run_command("filter", stdin=raw_message).stdout)
        assert load_label_counts() == original_counts


def test_filter_passes_message_through_when_model_is_missing_or_corrupt(sample_model_bytes):
    write_files({"corrupt.json": sample_model_bytes[:200]})
    message = build_numbered_message(1)
    for path in "missing.json", "corrupt.json":
        assert run_command("filter", "-m", path, stdin=message, status=75).stdout == message


def test_filter_percent_encodes_label_in_header():
    fit_model([("hello", "très; bad"), ("noon", "ok")], NaiveBayes.textbook).save("model.json")
    output = capture_stdout("filter", "--threshold", 0, stdin=build_numbered_message(1))
    assert output.startswith("X-Naive-Bayes: tr%C3%A8s%3B%20bad; p=")


def test_oversized_input_is_rejected_by_classify_and_passed_through_by_filter(model_file):
    oversized_message = build_numbered_message(1, "a" * 102_000_000)
    assert b"100 MB" in run_command("classify", stdin=oversized_message, status=1).stderr
    assert (
        run_command("filter", stdin=oversized_message).stdout
        == b"X-Naive-Bayes: unsure; p=0.000\n" + oversized_message
    )


@requires_posix
@pytest.mark.parametrize("private_path", ["Maildir", "Maildir/cur/1"])
@pytest.mark.parametrize("initial_mode, expected_mode", [(0o644, 0o600), (0o640, 0o640)])
def test_learning_private_mail_restricts_world_readable_model(
    model_file, private_path, initial_mode, expected_mode
):
    write_files({"Maildir/cur/1": build_numbered_message(1), "Maildir/new/2": build_numbered_message(2)})
    os.chmod(private_path, 0o700)
    model_file.chmod(initial_mode)
    run_command("learn", "ham", "hello")
    assert get_file_mode(model_file) == initial_mode
    run_command("learn", "ham", stdin=build_numbered_message(3))
    assert get_file_mode(model_file) == expected_mode
    model_file.chmod(initial_mode)
    stderr = run_command("learn", "ham", "--file", "Maildir").stderr
    assert get_file_mode(model_file) == expected_mode
    assert (b"chmod 640" in stderr) == (initial_mode != expected_mode)


@pytest.mark.parametrize("command", ["classify --file ", "learn spam --file ", "train spam="])
@pytest.mark.parametrize(
    "content",
    ["id\ttext\r\n1\twin\r\n", 'My export\n"Nr";"Message"\n1;win\n', "Nr\tNachricht\n1\tja\n2\tnein\n"],
)
def test_table_with_txt_extension_requires_text_column(model_file, command, content):
    write_files({"rows.txt": content})
    assert b"--text-column" in run_command(*f"{command}rows.txt".split(), status=1).stderr


@pytest.mark.parametrize(
    "content",
    ["Review, comment, then send.\n", "\tone\n\ttwo\n\tthree\n", "Text\nhello\n", "1.\tone\n2.\ttwo\n"],
)
def test_text_with_commas_or_indentation_is_one_document(model_file, content):
    write_files({"note.txt": content})
    assert len(capture_stdout("classify", "--file", "note.txt").splitlines()) == 1


@pytest.mark.parametrize("lines", ["dull film\nbad plot\n", "so dull, a film\nbad plot, no end\n"])
def test_train_suggests_lines_flag_for_line_delimited_files(lines):
    write_files({"neg.txt": lines * 20, "pos.txt": "fine film\ngood plot\n" * 20})
    assert b"--lines" in run_command("train", "neg.txt", "pos.txt", status=1).stderr
    assert b"--lines" in run_command("train", "neg=neg.txt", "pos=pos.txt").stderr
    assert b"--lines" not in run_command("train", "neg=neg.txt", "pos=pos.txt", "--lines").stderr


def test_train_reports_messages_with_conflicting_labels():
    messages = [ENVELOPE + build_numbered_message(number) + b"\n" for number in range(5)]
    write_files({"All.mbox": b"".join(messages), "Spam.mbox": b"".join(messages[3:])})
    stderr = run_command("train", "ham=All.mbox", "spam=Spam.mbox").stderr
    assert b"2 messages came under two labels" in stderr and b"Spam.mbox#1" in stderr


@pytest.mark.parametrize(
    "args", ["--file rows.csv", "--file rows.csv --json --top 2", "--file rows.csv --lines"]
)
def test_parallel_classify_output_matches_serial_output(model_file, sample_documents, args):
    with open("rows.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("text", "n"))
        writer.writerows((text[:80], 1) for text, _ in sample_documents)
    serial_result = run_command("classify", *args.split(), "--jobs", 1)
    parallel_result = run_command("classify", *args.split(), "--jobs", 2)
    assert parallel_result.stdout == serial_result.stdout
    assert parallel_result.stderr == serial_result.stderr
    assert len(serial_result.stdout) > 10_000
