"""Compatibility with released model formats, and detection of corrupt model files."""

import json
import re
import zlib
from pathlib import Path

import pytest

from naive_bayes import NaiveBayes, NaiveBayesError
from tests.helpers import (
    ROOT,
    SPAM_MESSAGE,
    edit_model_bytes,
    generate_documents,
    read_saved_counts,
    reload_model,
    save_to_bytes,
    shuffle_documents,
    train_incrementally,
    write_files,
)


def read_released_model(name):
    """Return the JSON of a released model. Never edit these files or their expected probabilities."""
    return (ROOT / "tests/models" / f"{name}.json").read_text(encoding="utf-8")


VERSION_1_JSON = read_released_model("1-two-labels-small")
# Expected probabilities by model name: every label except the first, for each text in PROBE_TEXTS.
VERSION_1_PROBABILITIES = {
    "1-two-labels": "0.9736 0.9257 0.9506 0.0467 0.2010 0.3871",
    "1-three-labels": "0.0050 0.9889 0.0214 0.9527 0.0119 0.9734 0.8304 0.0967 0.0087 0.0044 0.3333 0.3333",
    "1-textbook": "0.1539 0.7538 0.3539 0.4522 0.2648 0.5764 0.7748 0.0703 0.3051 0.1540 0.4444 0.3333",
    "1-corrected": "0.0071 0.9895 0.5385 0.2769 0.5385 0.2769 0.9191 0.0226 0.0426 0.0356 0.5385 0.2769",
    "1-learned-only": "0.8904 0.5000 0.8904 0.0786 0.2868 0.5000",
    "1-custom-tokenizer": "0.7497 0.4000 0.4000 0.1670 0.4000 0.4000",
}
VERSION_1_SPAM_PROBABILITIES = {
    "Win cаsh": 0.968952,
    "£750": 0.901514,
    "免费领取": 0.927573,
    "Lunch at noon!": 0.101844,
    "zorp": 0.5,
}


def test_version_1_model_reproduces_spam_probabilities():
    write_files({"v1.json": VERSION_1_JSON})
    probabilities = NaiveBayes.load("v1.json").predict_proba(VERSION_1_SPAM_PROBABILITIES.keys())
    assert [spam_probability for _, spam_probability in probabilities] == pytest.approx(
        list(VERSION_1_SPAM_PROBABILITIES.values()), abs=0.001
    )


PROBE_TEXTS = [
    "Win cаsh",
    "£750",
    "免费领取",
    "Lunch at noon!",
    "Subject: café\nthe app crashed now, winning",
    "zorp",
]


@pytest.mark.parametrize("model_name", VERSION_1_PROBABILITIES)
def test_version_1_model_reproduces_probabilities_and_supports_updates(model_name):
    content, expected = read_released_model(model_name), VERSION_1_PROBABILITIES[model_name]
    tokenizer = str.split if model_name == "1-custom-tokenizer" else None
    write_files({"v1.json": content})
    model = NaiveBayes.load("v1.json", tokenizer)
    vocabulary = model.vocabulary
    assert "zorp" in model.learn("zorp at noon", "spam").vocabulary
    model.forget("zorp at noon", "spam")
    assert model.merge(model).vocabulary == model.vocabulary == vocabulary
    for loaded_model in NaiveBayes.load("v1.json", tokenizer), reload_model(model, tokenizer=tokenizer):
        probabilities = [
            probability for row in loaded_model.predict_proba(PROBE_TEXTS) for probability in row[1:]
        ]
        assert probabilities == pytest.approx(list(map(float, expected.split())), abs=0.001)


def test_version_2_model_reproduces_probabilities_and_message_index():
    model = NaiveBayes.from_bytes(read_released_model("2-two-labels").encode())
    probabilities = [spam_probability for _, spam_probability in model.predict_proba(PROBE_TEXTS)]
    assert probabilities == pytest.approx([0.9769, 0.8643, 0.5000, 0.0312, 0.2619, 0.5000], abs=0.001)
    assert model.labels_of("message-id: <1>\nwin") == ["spam"]
    assert reload_model(model.forget("noon ok", "ham")).summary().documents == {"ham": 2, "spam": 3}


# The models that release 3 (commit 4c1339f) saved, and its results for RELEASE_3_TEXTS.
RELEASE_3_TEXTS = [
    "paa pab wcd",
    "qaa qfe",
    "rab wab wcc",
    "pcc qdd ree waa",
    "subject: qab\nwaa wbb rcd",
    "zorp",
]
RELEASE_3_PROBABILITIES = {  # for every label except the first
    "2-learned-online": "0.2057 0.1762 0.7268 0.1277 0.5417 0.2785 0.3966 0.2281 0.5235 0.3136 0.3457 0.3206",
    "2-fitted": "0.3889 0.3721 0.2081 0.1222 0.2024 0.3721",
    "2-textbook": "0.3234 0.4000 0.4000 0.4000 0.2004 0.4000",
}
RELEASE_3_CONFIDENCES = {
    "2-learned-online": [0.5872, 0.7013, 0.5105, 0.3671, 0.4923, None],
    "2-fitted": [0.4501, None, 0.6646, 0.7891, 0.6724, None],
    "2-textbook": [0.6766, None, None, None, 0.7996, None],
}
# Each letter is the label of a learned document. It is uppercase if the document was misclassified.
RELEASE_3_RECENT_RESULTS = [
    (letter.lower(), letter.islower()) for letter in "RQRQPpQQRprPPRPqpQrqqRrppPqqppQ"
]
RELEASE_3_SUMMARIES = {
    "2-learned-online": ({"p": 18, "q": 17, "r": 14}, 342, True, False, RELEASE_3_RECENT_RESULTS),
    "2-fitted": ({"p": 14, "q": 10}, 181, False, False, []),
    "2-textbook": ({"p": 6, "q": 4}, 31, True, False, []),
}


def load_released_model(name):
    return NaiveBayes.from_bytes(read_released_model(name).encode())


def assert_release_3_results(model, model_name):
    """Assert that model has the probabilities, confidences and summary that release 3 reported."""
    probabilities = [probability for row in model.predict_proba(RELEASE_3_TEXTS) for probability in row[1:]]
    expected_probabilities = list(map(float, RELEASE_3_PROBABILITIES[model_name].split()))
    confidences = [model.assess(text)[2] for text in RELEASE_3_TEXTS]
    assert probabilities == pytest.approx(expected_probabilities, abs=0.001)
    assert confidences == pytest.approx(RELEASE_3_CONFIDENCES[model_name], abs=0.001)
    assert model.summary() == RELEASE_3_SUMMARIES[model_name]


@pytest.mark.parametrize("model_name", RELEASE_3_PROBABILITIES)
def test_release_3_model_reproduces_results_before_and_after_saving_as_version_3(model_name):
    model = load_released_model(model_name)
    assert_release_3_results(model, model_name)
    assert_release_3_results(reload_model(model), model_name)
    payload = json.loads(save_to_bytes(model))
    assert payload["version"] == 3
    assert payload["counts"] == json.loads(read_released_model(model_name))["counts"]
    assert not re.search(b'"(familiar|trials|recent)"', model.to_bytes())


@pytest.mark.parametrize("model_name", RELEASE_3_PROBABILITIES)
def test_release_3_model_learns_and_is_saved_as_version_3(model_name):
    write_files({"model.json": read_released_model(model_name)})
    documents = shuffle_documents(generate_documents({"p": 10, "q": 10, "s": 10}, 0.8, seed=2))
    with NaiveBayes.update("model.json") as model:
        train_incrementally(documents, model)
    loaded_model = NaiveBayes.load("model.json")
    assert json.loads(Path("model.json").read_bytes())["version"] == 3
    assert loaded_model.predict_proba(RELEASE_3_TEXTS) == model.predict_proba(RELEASE_3_TEXTS)
    assert loaded_model.predict([text for text, _ in documents]) == [label for _, label in documents]
    *_, old_results = RELEASE_3_SUMMARIES[model_name]
    assert loaded_model.summary().recent[: len(old_results)] == old_results


@pytest.mark.parametrize("model_name", RELEASE_3_PROBABILITIES)
def test_forgetting_new_documents_restores_release_3_results(model_name):
    documents = shuffle_documents(generate_documents({"p": 10, "q": 10}, 0, seed=2))
    model = reload_model(train_incrementally(documents, load_released_model(model_name)))
    for text, label in documents:
        model.forget(text, label)
    assert_release_3_results(model, model_name)


def test_message_learned_by_release_3_can_be_moved():
    message = "message-id: <1@example.com>\nqaa wbb"
    model = load_released_model("2-learned-online")
    assert model.labels_of(message) == ["q"]
    assert reload_model(model.learn(message, "r")).summary().documents == {"p": 18, "q": 16, "r": 15}


def test_load_accepts_reformatted_version_2_json():
    indented = json.dumps(json.loads(read_released_model("2-learned-online")), indent=2)
    assert_release_3_results(NaiveBayes.from_bytes(indented.encode()), "2-learned-online")


def test_load_accepts_reformatted_json(model_file):
    original = model_file.read_bytes()
    with_crlf = original.replace(b"\n", b"\r\n")
    indented = json.dumps(json.loads(original), indent=2, sort_keys=True)
    for content in with_crlf, indented:
        write_files({"other.json": content})
        assert save_to_bytes(NaiveBayes.load("other.json")) == original


def update_checksum(model_json):
    """Replace the checksum on the first line of model_json with the CRC-32 of the remaining lines."""
    first_line, body = model_json.split("\n", 1)
    checksum = zlib.crc32(body.encode())
    return re.sub(r"\d+,$", f"{checksum},", first_line) + "\n" + body


@pytest.mark.parametrize(
    "content",
    ["", "{}", "[1]", b"\xff\x00", VERSION_1_JSON[:300], VERSION_1_JSON.replace("1:2", "1:3")]
    + [
        '{"naive-bayes":' + "[" * 100_000,
        update_checksum(VERSION_1_JSON.replace('"alpha":0.03', '"alpha":1e999')),
    ],
    ids=lambda content: str(len(content)),
)
def test_load_rejects_corrupt_model_with_single_line_error(content):
    write_files({"bad.json": content})
    with pytest.raises(NaiveBayesError, match="^bad.json: not a naive-bayes model.*train again$"):
        assert NaiveBayes.load("bad.json").vocabulary


def build_modified_model(key_path, value, data=None):
    """Return data, or a new model's bytes, with value at the space-separated key_path and a new checksum."""
    if data is None:
        documents = shuffle_documents(generate_documents({"p": 3, "q": 3}, length=2))
        data = train_incrementally(documents).to_bytes()
    *parent_keys, last_key = [int(key) if key.isdigit() else key for key in key_path.split()]

    def set_value(container):
        for key in parent_keys:
            container = container[key]
        container[last_key] = value

    return edit_model_bytes(data, set_value)


def test_from_bytes_accepts_externally_written_model():
    assert NaiveBayes.from_bytes(build_modified_model("model labels 1 label", "r")).classes_ == ["p", "r"]


@pytest.mark.parametrize(
    "key_path, value",
    [
        ("model options alpha", 0),
        ("model options", {"unknown_option": 1}),
        ("model labels 1 label", "q\x1b[2J"),
        ("model fitted offsets 0", [0] * 9),
        ("model weights", {}),
        ("model weights totals", [1]),
    ],
    ids=str,
)
def test_from_bytes_rejects_invalid_field_with_single_line_error(key_path, value):
    data = build_modified_model(key_path, value)
    with pytest.raises(NaiveBayesError, match="^the data: not a naive-bayes model.*train again$"):
        assert NaiveBayes.from_bytes(data).vocabulary


@pytest.mark.parametrize("key_path, value", [("model recent", [1]), ("model trials 0", [])], ids=str)
def test_from_bytes_rejects_invalid_version_2_field_with_single_line_error(key_path, value):
    original_data = read_released_model("2-learned-online").encode()
    assert NaiveBayes.from_bytes(build_modified_model("model recent", [], original_data)).vocabulary
    with pytest.raises(NaiveBayesError, match="^the data: not a naive-bayes model.*train again$"):
        NaiveBayes.from_bytes(build_modified_model(key_path, value, original_data))


def test_from_bytes_rejects_truncation_or_bit_flip_at_any_offset(tiny_model):
    data = tiny_model.to_bytes()
    for offset in range(len(data) - 1):
        truncated = data[:offset]
        bit_flipped = data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]
        for corrupt_data in truncated, bit_flipped:
            with pytest.raises(NaiveBayesError):
                NaiveBayes.from_bytes(corrupt_data)


def test_load_rejects_newer_format_version(tiny_model):
    write_files({"new.json": tiny_model.to_bytes().replace(b'"version":3', b'"version":4')})
    with pytest.raises(NaiveBayesError, match="version 4 needs a newer"):
        NaiveBayes.load("new.json")


def test_version_1_model_starts_with_empty_message_index():
    model = NaiveBayes.from_bytes(VERSION_1_JSON.encode())
    assert model.labels_of(SPAM_MESSAGE) == []
    for label in "ham", "spam", "spam":
        model.learn(SPAM_MESSAGE, label)
    model = reload_model(model)
    assert model.forget("Lunch at noon?", "ham").summary().documents == {"ham": 2, "spam": 4}


def test_unindexed_version_1_message_is_counted_again_and_forgotten_by_counts():
    model = NaiveBayes.from_bytes(VERSION_1_JSON.encode())
    original_counts = read_saved_counts(model)
    model.learn(SPAM_MESSAGE.upper(), "spam")  # Adds the same counts without a message index entry.
    assert model.learn(SPAM_MESSAGE, "spam").summary().documents["spam"] == 5
    assert (
        read_saved_counts(model.forget(SPAM_MESSAGE, "spam").forget(SPAM_MESSAGE, "spam")) == original_counts
    )
    with pytest.raises(NaiveBayesError, match="never learned"):
        model.forget(SPAM_MESSAGE, "spam")
