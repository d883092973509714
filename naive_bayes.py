"""A Naive Bayes spam filter and text classifier in one file, using only the standard library.

    python naive_bayes.py train corpus/
    python naive_bayes.py classify "Claim your free prize now"

>>> model = NaiveBayes().fit(["win cash prize", "lunch at noon"], ["spam", "ham"])
>>> model.predict(["a cash prize", "noon?"])
['spam', 'ham']
>>> model.classify("zorp blick")
Verdict(label='ham', probability=0.5, unsure=True)

`NaiveBayes.textbook()` is classic multinomial Naive Bayes. The default, `NaiveBayes()`, is a calibrated
linear model over the same kind of counts. Counts are integers, so a model can `learn` and `forget` one
document exactly, and `merge` with a model that was fitted elsewhere. `help(NaiveBayes)` is the reference.

The file has two halves, and each section uses only earlier sections. To vendor only the library, delete
everything from the line that starts with "# ==== The tools" to the end.

    The library                                                      The tools
     1 Formula        likelihood, log priors and softmax             11 Mail          bytes to text
     2 Types          errors, public records and validation          12 Input         files and tables
     3 Tokenizer      text to tokens; stopwords and stemmer          13 Evaluation    splits and metrics
     4 Features       tokens to features                             14 Command line
     5 Counts         feature counts per label
     6 Scoring        counts to scores and confidence
     7 Calibration    fitting the scorer's coefficients
     8 Serialization  the model file format
     9 System         locks, atomic writes and worker processes
    10 NaiveBayes     training, and the public class

Nothing here uses the network or executes code from a file. Only section 9 writes to the disk. Modules that
are slow to import, such as email and argparse, are imported by the functions that use them.

Copyright (c) 2027 the naive-bayes authors. SPDX-License-Identifier: MIT
"""

from __future__ import annotations

import binascii
import codecs
import errno
import gc
import io
import json
import math
import os
import re
import stat
import struct
import sys
import time
import unicodedata
import zlib
from _thread import allocate_lock, get_ident
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import chain, compress, cycle, groupby, islice, repeat, takewhile, tee, zip_longest
from operator import add, attrgetter, getitem, itemgetter, mul, sub
from types import SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Any,
    BinaryIO,
    NamedTuple,
    NoReturn,
    SupportsIndex,
    TextIO,
    TypeVar,
    Union,
    cast,
)

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from multiprocessing import Process
    from multiprocessing.connection import Connection

__version__ = "4.0.0"
__all__ = ["NaiveBayes", "NaiveBayesError", "Verdict", "Explanation", "Summary"]
__all__ += ["tokenize", "stem", "STOPWORDS", "join_fields"]

# ---- 1. Formula --------------------------------------------------------------------------------------------
# Multinomial Naive Bayes counts how often each feature occurs under each label. A text's score for a label is
#
#     log P(label) + the sum, over the text's known features, of log P(feature | label)
#
# and the label with the highest score is predicted. NaiveBayes.textbook() computes exactly that.
#
# Floats are added with math.fsum() throughout this file, because sum() rounds differently from Python 3.12
# on, and every Python version must write the same model file.


def _compute_likelihood(count: int, label_total: int, vocabulary_size: int, alpha: float) -> float:
    """Return P(feature | label), with additive (Laplace) smoothing."""
    return (count + alpha) / (label_total + alpha * vocabulary_size)


def _compute_log_priors(document_counts: list[int], equal_priors: bool) -> list[float]:
    """Return log P(label) for each label, up to an additive constant."""
    if equal_priors:
        return [0.0] * len(document_counts)
    return [math.log(count) for count in document_counts]


def _compute_softmax(scores: Sequence[float]) -> list[float]:
    """Convert log-scale scores to probabilities."""
    max_score = max(scores)  # Subtracting it keeps exp() from underflowing for every label.
    exponentials = [math.exp(score - max_score) for score in scores]
    total = math.fsum(exponentials)
    return [exponential / total for exponential in exponentials]


def _compute_log_sum_exp(scores: Sequence[float]) -> float:
    """Return log(sum(exp(score))), without overflow or underflow."""
    max_score = max(scores)
    return max_score + math.log(math.fsum([math.exp(score - max_score) for score in scores]))


def _compute_log_odds(scores: list[float], label_index: int) -> float:
    """Return the log odds of one label against all others. A probability near 1 would round them away."""
    other_scores = scores[:label_index] + scores[label_index + 1 :]
    return scores[label_index] - _compute_log_sum_exp(other_scores)


def _find_best_index(scores: list[float]) -> int:
    """Return the index of the highest score. The first one wins a tie."""
    return scores.index(max(scores))


def _rank_indices(scores: list[float]) -> list[int]:
    """Return the indices of the scores from highest to lowest. Ties keep their order."""
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)


# ---- 2. Types and validation -------------------------------------------------------------------------------
# Limits, the error class, the public records, a cache, and the validation of arguments. Input is validated
# where it enters and before any count changes, so a call that raises leaves the model unchanged.

_MAX_TEXT_LENGTH = 100_000_000  # characters in a document or a table row; bytes in a message
_MAX_LABEL_COUNT = 2_000
_MAX_LABEL_LENGTH = 200
_MAX_LISTED_COUNT = 20  # items in a message
# A batch is learned in chunks of at most this size, which bounds the memory that it takes.
_MAX_DOCUMENTS_PER_CHUNK = 10_000
_MAX_CHARACTERS_PER_CHUNK = 20_000_000

# Characters that a terminal interprets, that reorder a line, or that UTF-8 cannot encode.
_CONTROL_CHARACTER_PATTERN = "[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"

_Label = Union[str, int]  # All labels of one model have the same type: str, int or bool.
_LabelLike = Union[str, SupportsIndex, Enum]  # what a caller may pass as a label
_Path = Union[str, "os.PathLike[str]"]
_Tokenizer = Callable[[str], Iterable[str]]
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class NaiveBayesError(ValueError):
    """An invalid argument, input or file. The message names the location and the remedy."""


class Verdict(NamedTuple):
    """A prediction for one text.

    Attributes:
        label: The most probable label, or None if the model has no labels.
        probability: That label's probability.
        unsure: True if the confidence is below the threshold, so the label should not be acted on.
    """

    label: _Label | None
    probability: float
    unsure: bool


class Explanation(list[tuple[str, float]]):
    """A list of (word or bigram, contribution), by decreasing magnitude.

    Attributes:
        label: The predicted label. A positive contribution favours it.
        rival: The runner-up label. A negative contribution favours it.
        prior: The part of `score` that does not come from any word.
        score: The log odds of `label` against `rival`. It equals `prior` plus all contributions.
    """

    label: _Label | None = None
    rival: _Label | None = None
    prior = 0.0
    score = 0.0


class Summary(NamedTuple):
    """A model's size and training history.

    Attributes:
        documents: The number of documents of each label.
        vocabulary: The number of known words and bigrams.
        corrected: True if the model has changed since `fit` in a way that fitting again would not reproduce.
        pruned: True if `prune` has removed features.
        recent: For each of the latest learned documents, its label and whether the model predicted it.
    """

    documents: dict[_Label, int]
    vocabulary: int
    corrected: bool
    pruned: bool
    recent: list[tuple[_Label, bool]]


class _BoundedCache(dict[_Key, _Value]):
    """Memoizes a function of one argument: cache[key] returns function(key).

    A hit is a plain dict lookup, which is twice as fast as functools.lru_cache. The cache is cleared when it
    exceeds `capacity` entries. To bound memory, a str key counts as one more entry per 128 characters.
    """

    __slots__ = ("function", "capacity", "used_capacity")

    def __init__(self, function: Callable[[_Key], _Value], capacity: int = 20_000) -> None:
        self.function = function
        self.capacity = capacity
        self.used_capacity = 0

    def __missing__(self, key: _Key) -> _Value:
        value = self.function(key)
        self.used_capacity += 1 + len(key) // 128 if isinstance(key, str) else 1
        if self.used_capacity > self.capacity:
            self.clear()
            self.used_capacity = 0
        else:
            self[key] = value
        return value


def _split_into_chunks(
    items: Iterable[_Item], get_text: Callable[[_Item], str], max_count: int, max_length: int
) -> Iterator[list[_Item]]:
    """Group a stream into lists. Each ends at `max_count` items, or once its texts exceed `max_length`."""
    chunk = []
    chunk_length = 0
    for item in items:
        chunk.append(item)
        chunk_length += len(get_text(item))
        if len(chunk) >= max_count or chunk_length > max_length:
            yield chunk
            chunk = []
            chunk_length = 0
    if chunk:
        yield chunk


def _encode_utf8(text: str) -> bytes:
    """Encode any str as UTF-8, including one that contains a lone surrogate."""
    return text.encode("utf-8", "surrogatepass")


def _format_value(value: object) -> str:
    """Return a short repr of a value, for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:  # repr() raises on very large integers.
        return f"an integer of {value.bit_length():,} bits"
    return f"{value!r:.40}"


def _format_list(items: list[str]) -> str:
    """Join the first few items with commas. A model may have 2,000 labels."""
    text = ", ".join(items[:_MAX_LISTED_COUNT])
    if len(items) > _MAX_LISTED_COUNT:
        text += f" and {len(items) - _MAX_LISTED_COUNT:,} more"
    return text


def _format_reprs(values: Iterable[object]) -> str:
    """Join the reprs of the first few values with commas."""
    return _format_list([repr(value) for value in values])


def _build_length_error(location: str) -> NaiveBayesError:
    """Return the error for an input that is longer than _MAX_TEXT_LENGTH."""
    return NaiveBayesError(
        f"{location}: exceeds the limit of {_MAX_TEXT_LENGTH // 10**6} MB; split or truncate it"
    )


def _validate_text(text: object, row_index: int | None = None, name: str = "text") -> str:
    """Return `text` if it is a str within the length limit. The other arguments are for the error message."""
    if isinstance(text, str) and len(text) <= _MAX_TEXT_LENGTH:
        return text
    if row_index is not None:
        name = f"the {name} in row {row_index}"
    if isinstance(text, str):
        raise _build_length_error(name)
    if isinstance(text, bytes):
        remedy = "decode it, or pass a message through mail_text()"
    else:
        remedy = "drop or fill missing values"
    raise NaiveBayesError(f"{name} must be a str, got {_format_value(text)}; {remedy}")


def _validate_number(value: float, name: str, minimum: float, maximum: float) -> float:
    """Return `value` as a float if it is a number within the bounds. NaN and bools are rejected."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and minimum <= value <= maximum:
            return float(value)
    raise NaiveBayesError(
        f"{name} must be a number from {minimum:g} to {maximum:g}, got {_format_value(value)}"
    )


def _validate_integer(value: int, name: str, minimum: int, maximum: int) -> int:
    """Return `value` as an int if it is a whole number within the bounds."""
    number = _validate_number(value, name, minimum, maximum)
    if not number.is_integer():
        raise NaiveBayesError(f"{name} must be a whole number, got {_format_value(value)}")
    return int(number)


def _validate_bool(value: object, name: str) -> bool:
    """Return `value` as a bool if it equals True or False, as NumPy's bools do."""
    if value not in (True, False):
        raise NaiveBayesError(f"{name} must be a bool, got {_format_value(value)}")
    return bool(value)


def _validate_label(label: Any, name: str = "label") -> _Label:
    """Return `label` as a plain str, int or bool. Enum members, NumPy scalars and whole floats convert."""
    if isinstance(label, Enum):
        label = label.value
    if getattr(label, "shape", None) == ():  # a NumPy scalar
        label = label.item()
    if isinstance(label, str):
        label = str.__str__(label)  # This converts an instance of a subclass, whatever that overrides.
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if type(label) is str and label.strip() and len(label) <= _MAX_LABEL_LENGTH:
        # isprintable() accepts most labels without compiling the pattern.
        if label.isprintable() or not re.search(_CONTROL_CHARACTER_PATTERN, label):
            return label
    if (type(label) is int or type(label) is bool) and label.bit_length() <= 64:
        return label
    raise NaiveBayesError(
        f"{name} must be a bool, a 64-bit int, or one line of up to {_MAX_LABEL_LENGTH} printable"
        f" characters, got {_format_value(label)}"
    )


def _check_label_type(label: _Label, existing_labels: Collection[_Label]) -> None:
    """Raise if `label` has another type than `existing_labels`. Lookups cannot tell True from 1."""
    existing_label = next(iter(existing_labels), label)
    if type(label) is not type(existing_label):
        raise NaiveBayesError(f"the labels {existing_label!r} and {label!r} differ in type; use one type")


def _check_label_compatibility(label: _Label, existing_labels: Collection[_Label]) -> None:
    """Raise if `label` cannot be added to `existing_labels`, because of its type or the label limit."""
    _check_label_type(label, existing_labels)
    if len(existing_labels) >= _MAX_LABEL_COUNT and label not in existing_labels:
        raise NaiveBayesError(f"label {label!r} exceeds the limit of {_MAX_LABEL_COUNT:,} labels; use fewer")


def _validate_iterable(items: Iterable[_Item], name: str) -> Iterator[_Item]:
    """Return an iterator over `items`. A str, mapping or DataFrame would yield the wrong things."""
    is_one_dimensional = getattr(items, "ndim", 1) == 1
    if is_one_dimensional and not isinstance(items, (str, bytes, Mapping)):
        try:
            return iter(items)
        except TypeError:
            pass
    raise NaiveBayesError(f'{name} must be a list or other iterable, as in ["a"], got {type(items).__name__}')


def _validate_documents(
    texts: Iterable[str], labels: Iterable[_LabelLike], existing_labels: Iterable[_Label] = ()
) -> Iterator[tuple[str, _Label]]:
    """Yield each (text, label), validated. Both iterables are read once, in step."""
    known_labels: dict[object, _Label] = {label: label for label in existing_labels}
    validated_type = None
    end_marker = object()
    rows = zip_longest(
        _validate_iterable(texts, "texts"), _validate_iterable(labels, "labels"), fillvalue=end_marker
    )
    for row_index, (text, label) in enumerate(rows):
        if text is end_marker or label is end_marker:
            shorter_name = "texts" if text is end_marker else "labels"
            raise NaiveBayesError(f"{shorter_name} ended after {row_index} rows; pass one label per text")
        # A known label is not validated again. Its type is compared too, because True == 1.
        if type(label) is not validated_type or label not in known_labels:
            validated_type = type(label)
            label = _validate_label(label, f"the label in row {row_index}")
            _check_label_compatibility(label, known_labels.values())
            known_labels[label] = label
        yield _validate_text(text, row_index), known_labels[label]


@contextmanager
def _convert_os_errors(path: object, action: str = "read") -> Iterator[None]:
    """Validate `path`, and convert an OSError in the block to a NaiveBayesError that names it."""
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise NaiveBayesError(f"path must be a str or a Path, got {_format_value(path)}")
    try:
        yield
    except OSError as error:
        raise NaiveBayesError(f"{path}: cannot {action} it: {error.strerror or error}") from error


# ---- 3. Tokenizer ------------------------------------------------------------------------------------------
# A text is normalized and split into tokens, which stopword removal and stemming may then filter.
# A saved model depends on these rules and on section 4's, so changing one requires a new _FORMAT_VERSION.

STOPWORDS = frozenset(
    """a about after again all also am an and any are as at be because been before being between
    both but by can could d did do does doing during each for from had has have having he her here
    hers him his how i if in into is it its just ll m me my of on or other our ours re s same shall
    she should so some such t than that the their theirs them then there these they this those
    through to too until us ve very was we were what when where which while who whom why will with
    would you your yours""".split()
)

# -- Stemming

# Each entry is word:stem.
_IRREGULAR_STEMS = dict(
    entry.split(":")
    for entry in """began:begin bought:buy brought:bring came:come children:child chose:choose
    chosen:choose feet:foot felt:feel found:find gave:give given:give goes:go going:go gone:go
    got:get halves:half kept:keep knew:know knives:knife known:know lost:lose made:make men:man
    met:meet mice:mouse news:news paid:pay ran:run said:say seen:see sent:send sold:sell
    spent:spend taken:take teeth:tooth thought:think told:tell took:take used:use using:use went:go
    wives:wife wolves:wolf women:woman won:win written:write wrote:write""".split()
)
_SHORT_SYLLABLE = re.compile("[^aeiou]*[aeiouy][^aeiouwxy]")  # Roots such as hop and priz keep a final e.
_VOWEL = re.compile("[aeiouy]")


def stem(word: str) -> str:
    """Return the stem that the inflections of an English word have in common.

    Args:
        word: A lower-case word.

    Raises:
        NaiveBayesError: If `word` is not a str.

    >>> [stem(word) for word in ("prizes", "winning", "won", "hoped", "replies", "knives")]
    ['prize', 'win', 'win', 'hope', 'reply', 'knife']
    """
    return _strip_inflection(_validate_text(word, name="word"))


def _strip_inflection(word: str) -> str:
    """Implement stem() for a validated word."""
    word = _IRREGULAR_STEMS.get(word, word)
    if not word.endswith(("s", "e", "ed", "ing")) or len(word) < 4 or word in _IRREGULAR_STEMS:
        return word
    if word.endswith(("ies", "ied")):  # replies -> reply, but ties -> tie
        return word[:-3] + "y" if len(word) > 4 else word[:-1]
    if word[-1] == "s" and word[-2] not in "isu":  # calls -> call, but class and bonus stay
        word = word[:-1]
    if word.endswith(("ed", "ing")) and not word.endswith("eed"):
        root = word[:-2] if word.endswith("ed") else word[:-3]
        if len(root) < 3 or not _VOWEL.search(root):  # string is not a form of str
            return word
        if len(root) > 3 and root[-1] == root[-2] and root[-1] in "bdgmnprt":  # winning -> win
            return root[:-1]
        word = root + "e"
    has_silent_e = len(word) > 3 and word[-1] == "e" and word[-2] != "e"
    if has_silent_e and not _SHORT_SYLLABLE.fullmatch(word[:-1]):
        return word[:-1]
    return word


# -- Unicode normalization. It undoes the substitutions that spam uses to evade filters.

_ASCII_EQUIVALENTS = dict(zip("İı‘’“”–—", "ii''\"\"--"))
# Cyrillic and Greek letters that look like Latin ones. The Russian ones are also replaced in reverse.
_RUSSIAN_HOMOGLYPHS = dict(zip("АВЕКМНОРСТУХаеорсух", "ABEKMHOPCTYXaeopcyx"))
_OTHER_HOMOGLYPHS = dict(zip("ЅІЈѕіјһԁԛԝкΑΒΕΖΗΙΚΜΝΟΡΤΥΧαικνορυχ", "SIJsijhdqwkABEZHIKMNOPTYXaikvopux"))
_TO_LATIN = str.maketrans(_RUSSIAN_HOMOGLYPHS | _OTHER_HOMOGLYPHS)
_TO_CYRILLIC = str.maketrans({latin: russian for russian, latin in _RUSSIAN_HOMOGLYPHS.items()})
_FIRST_GREEK_CHARACTER = "\u0370"
_FIRST_CYRILLIC_CHARACTER = "\u0400"
# These two match the start of a character's Unicode name.
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_INVISIBLE_NAME_PATTERN = "VARIATION SEL|HANGUL.* FILLER|COMBINING (GRAPHEME|.*OVERLAY|.*LOW LINE|OVERLINE)"
# unicodedata.normalize() is quadratic in a run of combining marks, so it gets a slice at a time.
_NORMALIZATION_SLICE_LENGTH = 500


def _normalize_character(code_point: int) -> str:
    """Return the replacement of one character: "", a plain equivalent, itself, or itself between spaces."""
    character = _ASCII_EQUIVALENTS.get(chr(code_point), chr(code_point))
    if character.isascii():
        return character
    category = unicodedata.category(character)
    name = unicodedata.name(character, "")
    if category in ("Cf", "Me") or re.match(_INVISIBLE_NAME_PATTERN, name):  # format and enclosing marks
        return ""
    if category in ("Cc", "Cs", "Zs", "Zl", "Zp"):  # controls, surrogates and separators
        return " "
    if category == "Nd":  # decimal digits
        return str(unicodedata.decimal(character))
    if styled_letter := re.search("LATIN (?:LETTER SMALL CAPITAL|CAPITAL LETTER) ([A-Z])$", name):
        return styled_letter[1]
    if category.startswith(("L", "M")) and not name.startswith(_UNSPACED_SCRIPTS):  # letters and marks
        return character
    # A symbol, or a letter of a script without spaces, becomes a token of its own. A combining mark belongs
    # to the previous letter, so it starts with a backspace, which _normalize_word removes with that space.
    if category.startswith("M"):
        return f"\b{character} "
    return f" {character} "


_NORMALIZED_CHARACTERS = _BoundedCache(_normalize_character)


def _replace_homoglyphs(word_match: re.Match[str]) -> str:
    """Rewrite a word that mixes Latin with Cyrillic or Greek homoglyphs in a single script, if possible."""
    word = word_match[0]
    latin_word = word.translate(_TO_LATIN)
    cyrillic_word = word.translate(_TO_CYRILLIC)
    latin_letter_count = len(re.findall("[A-Za-z]", word))
    can_be_latin = latin_letter_count > 0 and max(latin_word) < _FIRST_GREEK_CHARACTER
    can_be_cyrillic = min(cyrillic_word) >= _FIRST_CYRILLIC_CHARACTER
    is_mostly_latin = 2 * latin_letter_count >= len(word)
    if can_be_latin and (is_mostly_latin or not can_be_cyrillic):
        return latin_word
    return cyrillic_word if can_be_cyrillic else word


def _normalize_word(word: str) -> str:
    """Normalize and case-fold a run of non-space characters."""
    slices = []
    for start in range(0, len(word), _NORMALIZATION_SLICE_LENGTH):
        slices.append(unicodedata.normalize("NFKC", word[start : start + _NORMALIZATION_SLICE_LENGTH]))
    word = "".join(slices).translate(_NORMALIZED_CHARACTERS).replace(" \b", "")
    if re.search("[A-Za-z]", word) and re.search("[\u0370-\u052f]", word):  # Latin, and Greek or Cyrillic
        word = re.sub(r"[^\W\d_]+", _replace_homoglyphs, word)
    return word.casefold()


_NORMALIZED_WORDS = _BoundedCache(_normalize_word)


def _normalize_text(text: str) -> str:
    """Return `text` in lower case, without homoglyphs or invisible characters, and with symbols spaced."""
    if not text.isascii():
        text = " ".join([word if word.isascii() else _NORMALIZED_WORDS[word] for word in text.split()])
    return text.lower()


def _strip_character_accents(code_point: int) -> str:
    """Return a character's base letter, by its name: "LETTER E WITH ACUTE" becomes "LETTER E"."""
    character = chr(code_point)
    name = unicodedata.name(character, "")
    if name.startswith("COMBINING"):
        return ""
    # Unicode 16 added base characters for these two, but a model must mean the same in every Python.
    if character in "📶ƛ":
        return character
    try:
        return unicodedata.lookup(name.partition(" WITH ")[0])
    except KeyError:
        return character


_UNACCENTED_CHARACTERS = _BoundedCache(_strip_character_accents)


def _strip_accents(token: str) -> str:
    """Return `token` without accents. A token that consists only of accents is unchanged."""
    return token.translate(_UNACCENTED_CHARACTERS) or token


_UNACCENTED_TOKENS = _BoundedCache(_strip_accents)

# -- Splitting

_MAX_TOKEN_LENGTH = 40
# An ASCII letter or any non-ASCII character. _normalize_text has put spaces around non-ASCII symbols.
_LETTER_PATTERN = r"[^\0-@\[-`{-\x7f]"
# A token is letters, digits, or one ASCII symbol. In both patterns, writing out the first character of a
# run scans faster than {1,40} or {3,}.
_TOKEN = re.compile(_LETTER_PATTERN + _LETTER_PATTERN + "{0,39}|[0-9][0-9]{0,39}|[!-~]")
_LONG_NUMBER = re.compile("[0-9][0-9][0-9]+")
# A table for bytes.translate() that turns ASCII punctuation, except $, into spaces.
_PUNCTUATION_TO_SPACE = bytes(
    byte if byte > 127 or chr(byte).isalnum() or chr(byte) == "$" else ord(" ") for byte in range(256)
)
_TEXT_CHUNK_LENGTH = 10_000  # A longer text is split one chunk at a time.


def _prepend_number_shape(number: re.Match[str]) -> str:
    """Return a number after its shape, which has one N per digit: 2024 becomes "NNNN 2024"."""
    return f" {'N' * len(number[0])} {number[0]}"


def _is_number_shape(token: str) -> bool:
    """Return whether a built-in token is the shape of a number. All other tokens are in lower case."""
    return token.startswith("N")


def _split_tokens(text: str) -> list[str]:
    """Return the words, numbers, number shapes, symbols and punctuation marks of `text`."""
    return _TOKEN.findall(_LONG_NUMBER.sub(_prepend_number_shape, _normalize_text(text)))


def _split_words(text: str) -> list[str]:
    """Return the words, numbers and symbols of `text`. Dropping punctuation is 3x as fast as a regex."""
    text = _normalize_text(text).replace("$", " $ ")
    text = text.replace("won't", "will not")  # Otherwise it would be stemmed to "win".
    return text.encode().translate(_PUNCTUATION_TO_SPACE).decode().split()


def tokenize(text: str) -> list[str]:
    """Return the tokens from which the default model makes its features.

    Args:
        text: Any text.

    Returns:
        Its normalized words, numbers, symbols and punctuation marks, in order. A number of three or more
        digits is preceded by its shape.

    Raises:
        NaiveBayesError: If `text` is not a str, or is too long.

    >>> tokenize("WIN £500 ｃａｓｈ!")
    ['win', '£', 'NNN', '500', 'cash', '!']
    """
    return _split_tokens(_validate_text(text))


def _iter_tokens(split: Callable[[str], list[str]], text: str) -> Iterator[str]:
    """Apply `split` lazily to a long text, in chunks that end at whitespace."""
    chunks = re.finditer(rf"(?s).{{1,{_TEXT_CHUNK_LENGTH}}}\S{{0,1000000}}", text)
    return chain.from_iterable(split(chunk[0]) for chunk in chunks)


def _split_whole_text(split: Callable[[str], list[str]], text: str) -> list[str]:
    """Apply `split` to all of `text`. In a long text, equal tokens share one str object, to save memory."""
    if len(text) < _TEXT_CHUNK_LENGTH:
        return split(text)
    interned_tokens: dict[str, str] = {}
    return [interned_tokens.setdefault(token, token) for token in _iter_tokens(split, text)]


def _split_with_custom_tokenizer(tokenizer: _Tokenizer, max_token_count: int | None, text: str) -> list[str]:
    """Return up to `max_token_count` tokens from a user's tokenizer, validated."""
    tokens = list(islice(_validate_iterable(tokenizer(text), "the tokenizer's result"), max_token_count))
    for token in tokens:
        if not isinstance(token, str):
            raise NaiveBayesError(f"the tokenizer must return strings, got {_format_value(token)}")
    return tokens


# -- Filtering


def _is_punctuation(token: str) -> bool:
    """Return whether `token` is a single punctuation mark."""
    return len(token) == 1 and unicodedata.category(token).startswith("P")


class _TokenFilter:
    """The optional steps after splitting: stopword removal, punctuation removal and stemming."""

    def __init__(self, stopwords: frozenset[str], stemming: bool, drops_punctuation: bool) -> None:
        self.stopwords = stopwords
        self.stemming = stemming
        self.drops_punctuation = drops_punctuation
        self.is_enabled = bool(stopwords) or stemming or drops_punctuation
        self.cache = _BoundedCache(self.filter_token, capacity=250_000)

    def filter_token(self, token: str) -> str:
        """Return `token` after all steps, or "" if it is dropped."""
        if token in self.stopwords or (self.drops_punctuation and _is_punctuation(token)):
            return ""
        token = token[:_MAX_TOKEN_LENGTH]
        return _strip_inflection(token) if self.stemming else token

    def filter_tokens(self, tokens: list[str]) -> list[str]:
        """Return `tokens` after all steps. A text that has nothing but stopwords keeps them."""
        if not self.is_enabled:
            return tokens
        filtered_tokens = list(filter(None, map(self.cache.__getitem__, tokens)))
        return filtered_tokens or [token for token in tokens if token in self.stopwords]


# ---- 4. Features -------------------------------------------------------------------------------------------
# A feature extractor turns a text into tokens, and the tokens into one collection of features per view.
# A view is a group of features with its own counts and coefficients. The default model has four, because in
# a single sum, hundreds of weak words in a body would outweigh a few decisive ones in its header:
#
#     unigrams    tokens, and their prefixes
#     bigrams     adjacent tokens
#     header      the unigrams and bigrams of the `name: value` lines at the top of the text
#     characters  the character n-grams of a short text

_UNIGRAM_VIEW = 0
_BIGRAM_VIEW = 1

# With views, training counts only this many tokens of a header and of a body, so no single text dominates a
# model. On six corpora of long texts this adds no errors, whereas a limit of 1,000 adds 2%.
_MAX_TRAINING_TOKEN_COUNT = 2_000
# Prediction reads further, or padding could push a spam message's words past the limit. The prediction for a
# longer text is always unsure.
_MAX_PREDICTION_LENGTH = 250_000  # characters
_MAX_PREDICTION_TOKEN_COUNT = 250_000
# Unrelated numeric tables have numbers in common by chance, so a body with this many numbers loses those in
# table cells. Otherwise, one spam message with a table gets a tenth of the ham with tables blocked.
_NUMERIC_TABLE_MIN_COUNT = 50
_NUMERIC_CELL_PATTERN = r'(?<=[.,;|"\t\n])[0-9]+|\b[0-9]+(?=[.,]\S|[;|"\t])'
# A table for bytes.translate(), with which counting numbers is ten times as fast as with a regex.
_NON_DIGIT_TO_SPACE = bytes(byte if byte in b"0123456789" else ord(" ") for byte in range(256))
# A short text has few words, so it also gets character n-grams, across word boundaries. On eight spam
# corpora, 4-grams have the same log loss as 5-grams, but 3% more errors with ten documents per label.
_SHORT_TEXT_LENGTH = 300
_NGRAM_LENGTH = 5
_NGRAM_SLICES = [slice(start, start + _NGRAM_LENGTH) for start in range(_SHORT_TEXT_LENGTH)]
# A word's first four letters group its inflections in most languages, for 7% fewer errors on spam.
_PREFIX_LENGTH = 4
_PREFIX_MARKER = "-"
# Up to 999 `name: value` lines, each with up to 99 indented continuation lines. A URL is not a header line.
_HEADER_LINES = re.compile(r"\s*(?:[A-Za-z][\w-]{0,40}:(?!//).*\n?(?:[ \t].*\n){0,99}){0,999}")
_MAX_FIELD_NAME_LENGTH = 41  # in that pattern

_DocumentFeatures = Sequence[Collection[str]]  # one collection per view


class _DocumentTokens(NamedTuple):
    """The tokens of a text's header lines, and of the rest."""

    header: list[str]
    body: list[str]


class _Options(NamedTuple):
    """The validated arguments of NaiveBayes()."""

    alpha: float
    threshold: float
    stopwords: bool | list[str]
    equal_priors: bool
    stemming: bool
    pairs: bool
    classic: bool
    views: bool
    tokenizer: _Tokenizer | None


# Changing any other option would change what the counts mean.
_SCORING_OPTION_NAMES = {"alpha", "threshold", "equal_priors"}


def _validate_options(options: Mapping[str, Any]) -> _Options:
    """Validate the keyword arguments of NaiveBayes(), and normalize any custom stopwords."""
    tokenizer = options["tokenizer"]
    if tokenizer is not None and not callable(tokenizer):
        raise NaiveBayesError(
            f"tokenizer must be a function from a text to its tokens, got {_format_value(tokenizer)}"
        )
    stopwords = options["stopwords"]
    if not isinstance(stopwords, bool):
        words = [
            _validate_text(word, name="each stopword") for word in _validate_iterable(stopwords, "stopwords")
        ]
        if tokenizer is None:
            words = [_normalize_text(word).strip() for word in words]
        stopwords = sorted(set(words))
    classic = _validate_bool(options["classic"], "classic")
    return _Options(
        alpha=_validate_number(options["alpha"], "alpha", 1e-12, 1e12),
        threshold=_validate_number(options["threshold"], "threshold", 0, 1),
        stopwords=stopwords,
        equal_priors=_validate_bool(options["equal_priors"], "equal_priors"),
        stemming=_validate_bool(options["stemming"], "stemming"),
        pairs=_validate_bool(options["pairs"], "pairs"),
        classic=classic,
        views=_validate_bool(options["views"], "views") and not classic,
        tokenizer=tokenizer,
    )


def _extract_header(text: str) -> str:
    """Return the `name: value` lines at the top of `text`, or "" if there are none."""
    header_match = _HEADER_LINES.match(text)
    assert header_match is not None  # The pattern also matches the empty string.
    return header_match[0]


def _normalize_field_name(name: str) -> str:
    """Return a lower-case name that _HEADER_LINES accepts."""
    normalized_name = re.sub(r"[^\w-]+", "-", name.lower()).strip("-")
    if not re.match("[a-z]", normalized_name):
        normalized_name = "field-" + normalized_name
    return normalized_name[:_MAX_FIELD_NAME_LENGTH]


def join_fields(fields: Mapping[str, str]) -> str:
    r"""Join the fields of a record, such as a ticket's title and body, into one text.

    The default model weights header lines separately from the body. On issues from a bug tracker, this gives
    a tenth fewer errors than concatenating the fields.

    Args:
        fields: The name and the value of each field. The last one is the body.

    Returns:
        One `name: value` line for each other field, then a blank line and the body. Names are normalized,
        and whitespace in those values is collapsed. A single field is returned as it is.

    Raises:
        NaiveBayesError: If `fields` is not a non-empty mapping of strings.

    >>> join_fields({"Ticket title": "Printer\njam", "body": "Tray 2 is stuck."})
    'ticket-title: Printer jam\n\nTray 2 is stuck.'
    """
    if not isinstance(fields, Mapping) or not fields:
        raise NaiveBayesError(
            f"fields must be a non-empty dict of names and strings, got {_format_value(fields)}"
        )
    for name, value in fields.items():
        _validate_text(name, name="each field's name")
        _validate_text(value, name=f"field {_format_value(name)}")
    *header_fields, (_, body) = fields.items()
    header = "".join(
        f"{_normalize_field_name(name)}: {' '.join(value.split())}\n" for name, value in header_fields
    )
    return f"{header}\n{body}" if header else body


def _strip_numeric_cells(body: str) -> str:
    """Remove the numbers in table cells from a body that has many numbers."""
    if len(body) < 2 * _NUMERIC_TABLE_MIN_COUNT - 1:  # It is too short for that many numbers.
        return body
    # A number at the very start is not counted. Saved models depend on that.
    digits_only = _encode_utf8(body.lstrip("0123456789")).translate(_NON_DIGIT_TO_SPACE)
    if len(digits_only.split(None, _NUMERIC_TABLE_MIN_COUNT)) < _NUMERIC_TABLE_MIN_COUNT:
        return body
    return re.sub(_NUMERIC_CELL_PATTERN, " ", body)


def _generate_bigrams(tokens: list[str], max_count: int = sys.maxsize) -> Iterable[str]:
    """Return the first `max_count` bigrams of `tokens`, including those with <start> and <end>."""
    padded_tokens = ["<start>", *tokens[:max_count], "<end>"]
    return map(" ".join, zip(padded_tokens, padded_tokens[1 : max_count + 1]))


def _extract_prefixes(words: Iterable[str]) -> list[str]:
    """Return the prefix of each word that is long enough, marked so that it cannot equal a token."""
    return [word[:_PREFIX_LENGTH] + _PREFIX_MARKER for word in words if len(word) >= _PREFIX_LENGTH]


def _generate_char_ngrams(tokens: list[str]) -> Iterable[str]:
    """Return the n-grams of a short text's concatenated tokens, with a space at each end, in order."""
    characters = "".join(tokens[:_SHORT_TEXT_LENGTH])
    padded_characters = f" {characters} "
    ngram_count = len(padded_characters) - _NGRAM_LENGTH + 1
    if ngram_count <= 0 or len(characters) >= _SHORT_TEXT_LENGTH:
        return ()
    return map(getitem, repeat(padded_characters), _NGRAM_SLICES[:ngram_count])


class _FeatureExtractor(ABC):
    """Turns a text into tokens and features. The defaults here suit a model with a single view."""

    view_count = 1
    has_prefixes = False

    def __init__(self, options: _Options, max_token_count: int) -> None:
        self.tokenizer = options.tokenizer
        self.uses_bigrams = options.pairs
        self.max_token_count = max_token_count
        stopwords = STOPWORDS if options.stopwords is True else frozenset(options.stopwords or ())
        drops_punctuation = options.classic and options.tokenizer is None
        self.token_filter = _TokenFilter(stopwords, options.stemming, drops_punctuation)

    @abstractmethod
    def extract_features(self, tokens: _DocumentTokens) -> _DocumentFeatures:
        """Return the features of each view. A feature is counted as often as it occurs in the result."""

    def split_text(self, text: str) -> list[str]:
        """Return the tokens of `text`, before filtering."""
        if self.tokenizer is not None:
            return _split_with_custom_tokenizer(self.tokenizer, None, text)
        return _split_whole_text(_split_tokens, text)

    def tokenize_document(self, text: str) -> _DocumentTokens:
        """Return the filtered tokens of `text`. By default, all of them belong to the body."""
        return _DocumentTokens([], self.token_filter.filter_tokens(self.split_text(text)))

    def list_unigrams_and_bigrams(self, tokens: list[str]) -> list[str]:
        """Return every token, followed by the bigrams if they are enabled."""
        if self.uses_bigrams:
            return [*tokens, *_generate_bigrams(tokens, _MAX_TRAINING_TOKEN_COUNT)]
        return tokens

    def strip_token_accents(self, tokens: list[str]) -> list[str]:
        """Return the tokens without accents if this extractor ignores accents. By default it does not."""
        return tokens

    def map_features_to_tokens(self, tokens: list[str]) -> Mapping[str, list[str]]:
        """Return the source tokens of each derived feature, for explain(). Others stand for themselves."""
        return {}

    def compute_message_digest(self, text: str) -> str | None:
        """Return the hash that identifies a text with a message-id header line, or None for other texts."""
        if "message-id:" not in text or "\nmessage-id:" not in "\n" + _extract_header(text):
            return None
        from hashlib import blake2b

        return blake2b(_encode_utf8(text), digest_size=8).hexdigest()


class _MultinomialExtractor(_FeatureExtractor):
    """For classic=True: one view without punctuation, in which every occurrence counts."""

    def split_text(self, text: str) -> list[str]:
        if self.tokenizer is not None:
            return super().split_text(text)
        return _split_whole_text(_split_words, text)

    def extract_features(self, tokens: _DocumentTokens) -> _DocumentFeatures:
        return [self.list_unigrams_and_bigrams(tokens.body)]

    def compute_message_digest(self, text: str) -> str | None:
        """Return None, because the classic model counts a message each time that it is learned."""
        return None


class _SingleViewExtractor(_FeatureExtractor):
    """For views=False: one view, in which a feature counts once per document."""

    def extract_features(self, tokens: _DocumentTokens) -> _DocumentFeatures:
        return [set(self.list_unigrams_and_bigrams(tokens.body))]


class _CustomTokenExtractor(_FeatureExtractor):
    """For views with a custom tokenizer. Its tokens are opaque, so only unigrams and bigrams are made."""

    view_count = 4

    def split_text(self, text: str) -> list[str]:
        assert self.tokenizer is not None
        return _split_with_custom_tokenizer(self.tokenizer, self.max_token_count, text)

    def extract_features(self, tokens: _DocumentTokens) -> _DocumentFeatures:
        bigrams = _generate_bigrams(tokens.body, self.max_token_count) if self.uses_bigrams else ()
        return [set(tokens.body), set(bigrams), (), ()]


class _MultiViewExtractor(_FeatureExtractor):
    """The default: four views, in each of which a feature counts once per document."""

    view_count = 4
    has_prefixes = True

    def split_text(self, text: str) -> list[str]:
        """Return up to `max_token_count` tokens. In a long text, consecutive equal tokens count as one."""
        if len(text) < _TEXT_CHUNK_LENGTH:
            tokens = _split_tokens(text)
            if len(tokens) <= _MAX_TRAINING_TOKEN_COUNT:
                return tokens
        # Collapsing the repeats keeps rows of dots or dashes from using up the limit.
        repeats = groupby(_iter_tokens(_split_tokens, text))
        return [token for token, _ in islice(repeats, self.max_token_count)]

    def tokenize_document(self, text: str) -> _DocumentTokens:
        """Return the filtered tokens of the header, and those of the body without its numeric cells."""
        header = _extract_header(text)
        body = _strip_numeric_cells(text[len(header) :])
        header_tokens = self.token_filter.filter_tokens(self.split_text(header)) if header else []
        return _DocumentTokens(header_tokens, self.token_filter.filter_tokens(self.split_text(body)))

    def extract_features(self, tokens: _DocumentTokens) -> _DocumentFeatures:
        all_tokens = tokens.header + tokens.body
        unaccented_tokens = self.strip_token_accents(all_tokens)
        header_tokens = unaccented_tokens[: len(tokens.header)]

        unigrams = set(unaccented_tokens)
        unigrams.update(_extract_prefixes(unigrams))
        if unaccented_tokens is not all_tokens:  # In some languages, accents distinguish words.
            unigrams.update(all_tokens)
        bigrams: set[str] = set()
        header_features = set(header_tokens)
        if self.uses_bigrams:
            bigrams.update(_generate_bigrams(unaccented_tokens, self.max_token_count))
            if header_tokens:
                header_features.update(_generate_bigrams(header_tokens, self.max_token_count))
        return [unigrams, bigrams, header_features, set(_generate_char_ngrams(unaccented_tokens))]

    def strip_token_accents(self, tokens: list[str]) -> list[str]:
        """Return the tokens without accents, so that "frée" has every feature of "free"."""
        if "".join(tokens).isascii():
            return tokens
        unaccented_tokens = [_UNACCENTED_TOKENS[token] for token in tokens]
        if self.token_filter.is_enabled:  # The stemmer did not recognize the accented forms.
            for index, token in enumerate(unaccented_tokens):
                if token != tokens[index]:
                    unaccented_tokens[index] = self.token_filter.cache[token] or token
        return unaccented_tokens

    def map_features_to_tokens(self, tokens: list[str]) -> Mapping[str, list[str]]:
        source_tokens = defaultdict(list)
        unaccented_tokens = self.strip_token_accents(tokens)
        token_by_character = []
        for token, unaccented_token in zip(tokens, unaccented_tokens):
            for feature in {token, unaccented_token, *_extract_prefixes([unaccented_token])}:
                source_tokens[feature].append(token)
            token_by_character += [token] * len(unaccented_token)
        for feature, bigram in zip(_generate_bigrams(unaccented_tokens), _generate_bigrams(tokens)):
            source_tokens[feature].append(bigram)
        # The first n-gram starts with the padding space, at index -1.
        for start, ngram in enumerate(_generate_char_ngrams(unaccented_tokens), -1):
            source_tokens[ngram] += token_by_character[max(start, 0) : start + _NGRAM_LENGTH]
        return source_tokens


def _create_extractor(options: _Options, max_token_count: int) -> _FeatureExtractor:
    """Return the extractor that `options` select. Only those with views apply `max_token_count`."""
    if options.classic:
        return _MultinomialExtractor(options, max_token_count)
    if not options.views:
        return _SingleViewExtractor(options, max_token_count)
    if options.tokenizer is not None:
        return _CustomTokenExtractor(options, max_token_count)
    return _MultiViewExtractor(options, max_token_count)


# ---- 5. Counts ---------------------------------------------------------------------------------------------
# Counts are integers that are only added and subtracted. So a document can be removed exactly, separately
# trained models can be summed, and the order of the documents never matters.
#
# A count table is a dict from each feature to its count vector. The vector is a string with one
# label_id:count entry for each label that has the feature, in ascending order. A count of 1 is omitted:
#
#     {"cash": "0:2 1:7", "noon": "0:3", "prize": "1"}
#
# Strings are small for any number of labels, are fast cache keys, and go into a model file unchanged.
# Other sections treat vectors and entries as opaque values.

_CountVector = str
_CountEntry = str


def _parse_count_entry(entry: _CountEntry) -> tuple[int, int]:
    """Return the (label_id, count) of an entry."""
    label_id, _, count = entry.partition(":")
    return int(label_id), int(count or 1)


def _format_count_entry(label_id_and_count: tuple[int, int]) -> _CountEntry:
    """Return the entry for a (label_id, count)."""
    label_id, count = label_id_and_count
    return str(label_id) if count == 1 else f"{label_id}:{count}"


_PARSED_ENTRIES = _BoundedCache(_parse_count_entry)
_FORMATTED_ENTRIES = _BoundedCache(_format_count_entry)
_split_count_vector: Callable[[_CountVector], list[_CountEntry]] = str.split


def _parse_count_vector(vector: _CountVector) -> dict[int, int]:
    """Return the counts of a vector by label ID."""
    return dict(map(_PARSED_ENTRIES.__getitem__, vector.split()))


def _format_count_vector(counts: Mapping[int, int]) -> _CountVector:
    """Return the vector of positive counts that are given by label ID. It is "" if there are none."""
    return " ".join(map(_FORMATTED_ENTRIES.__getitem__, sorted(counts.items())))


def _is_short_vector(vector: _CountVector) -> bool:
    """Return whether a vector has only a few entries, without splitting it."""
    return len(vector) <= 20


def _get_count(vector: _CountVector, label_id: int) -> int:
    """Return one label's count, without parsing the vector's other entries."""
    padded_vector = f" {vector} "
    _, separator, remainder = padded_vector.partition(f" {label_id}:")
    if separator:
        return int(remainder.partition(" ")[0])
    return 1 if f" {label_id} " in padded_vector else 0


def _sum_joined_vectors(joined_vectors: str) -> _CountVector:
    """Add two vectors that are joined by "+". As one string, they are a cache key of known size."""
    vector, change = joined_vectors.split("+")
    counts = _parse_count_vector(vector)
    for label_id, count in map(_PARSED_ENTRIES.__getitem__, change.split()):
        total = counts.pop(label_id, 0) + count
        if total > 0:
            counts[label_id] = total
    return _format_count_vector(counts)


_VECTOR_SUMS = _BoundedCache(_sum_joined_vectors)


def _add_count_vectors(vector: _CountVector | None, change: _CountVector) -> _CountVector:
    """Return vector + change. A negative count in `change` must not exceed the count in `vector`."""
    return _VECTOR_SUMS[f"{vector}+{change}"] if vector else change


def _add_vectors_to_dict(vectors: dict[str, _CountVector], changes: Mapping[str, _CountVector]) -> None:
    """Add `changes` to `vectors` in place, and delete the vectors that become empty."""
    for feature, change in changes.items():
        if vector := _add_count_vectors(vectors.get(feature), change):
            vectors[feature] = vector
        else:
            del vectors[feature]


def _remap_count_vector(
    id_mapping: Mapping[int, int], min_count: float, vector: _CountVector
) -> _CountVector:
    """Replace the label IDs of a vector, and drop those that are not in `id_mapping`.

    The result is "" if its counts add up to less than `min_count`.
    """
    counts: dict[int, int] = {}
    for label_id, count in _parse_count_vector(vector).items():
        if label_id in id_mapping:
            new_label_id = id_mapping[label_id]
            counts[new_label_id] = counts.get(new_label_id, 0) + count
    return _format_count_vector(counts) if sum(counts.values()) >= min_count else ""


class _CountTable(ABC):
    """A mapping from features to non-empty count vectors. Section 8 has a second implementation.

    Attributes:
        size: The number of features.
        totals: The sum of all counts, by label ID.
    """

    def __init__(self, size: int, totals: Mapping[int, int]) -> None:
        self.size = size
        self.totals = Counter(totals)

    @abstractmethod
    def get_vectors(self, features: Collection[str]) -> Iterator[_CountVector | None]:
        """Return the vector of each feature, in order, or None for an unknown feature."""

    @abstractmethod
    def iter_chunks(self) -> Iterator[Mapping[str, _CountVector]]:
        """Yield all features with their vectors, in mappings that fit in memory."""

    @abstractmethod
    def store_changes(self, changes: Mapping[str, _CountVector]) -> None:
        """Add `changes` to the stored vectors, and update `size`. Callers use add_vectors()."""

    @abstractmethod
    def count_features_with_suffix(self, suffix: str) -> int:
        """Return how many features end with `suffix`."""

    @abstractmethod
    def get_in_memory_size(self) -> int:
        """Return how many features are held in a dict, rather than in serialized form."""

    @abstractmethod
    def copy(self) -> _CountTable:
        """Return an independent table with the same contents."""

    @abstractmethod
    def create_empty(self) -> _CountTable:
        """Return an empty table of the same class."""

    def get_vector(self, feature: str) -> _CountVector:
        """Return the vector of one feature. It is empty if the feature is unknown."""
        return next(self.get_vectors([feature])) or ""

    def iter_items(self) -> Iterator[tuple[str, _CountVector]]:
        """Return every (feature, vector), in no particular order."""
        return chain.from_iterable(chunk.items() for chunk in self.iter_chunks())

    def add_vectors(self, changes: Mapping[str, _CountVector]) -> None:
        """Add a vector to each feature in `changes`."""
        self.store_changes(changes)
        for change, feature_count in Counter(changes.values()).items():
            for label_id, count in _parse_count_vector(change).items():
                self.totals[label_id] += count * feature_count

    def add_counts(self, label_id: int, feature_counts: Mapping[str, int]) -> None:
        """Add to one label's count of each feature. A negative value subtracts."""
        self.add_vectors(
            {feature: _FORMATTED_ENTRIES[label_id, count] for feature, count in feature_counts.items()}
        )

    def remove_label(self, label_id: int) -> None:
        """Remove all counts of one label."""
        if self.totals[label_id]:
            changes = {}
            for feature, vector in self.iter_items():
                if count := _get_count(vector, label_id):
                    changes[feature] = -count
            self.add_counts(label_id, changes)
        del self.totals[label_id]


class _InMemoryCountTable(_CountTable):
    """A count table in a dict."""

    def __init__(self, vectors: dict[str, _CountVector], totals: Mapping[int, int]) -> None:
        super().__init__(len(vectors), totals)
        self.vectors = vectors

    @classmethod
    def from_counters(cls, counters: Iterable[Counter[str]]) -> _InMemoryCountTable:
        """Build a table from one feature counter per label, in the order of the label IDs."""
        vectors: dict[str, _CountVector] = {}
        totals = {}
        for label_id, counter in enumerate(counters):
            totals[label_id] = sum(counter.values())
            entries = {count: _FORMATTED_ENTRIES[label_id, count] for count in set(counter.values())}
            # Equal vectors share one str object, which saves memory and speeds up cache lookups.
            interned_vectors: dict[_CountVector, _CountVector] = {}
            for feature, count in counter.items():
                if vector := vectors.get(feature):
                    vector = f"{vector} {entries[count]}"
                    vectors[feature] = interned_vectors.setdefault(vector, vector)
                else:
                    vectors[feature] = entries[count]
        return cls(vectors, totals)

    def get_vectors(self, features: Collection[str]) -> Iterator[_CountVector | None]:
        return map(self.vectors.get, features)

    def iter_chunks(self) -> Iterator[Mapping[str, _CountVector]]:
        yield self.vectors

    def store_changes(self, changes: Mapping[str, _CountVector]) -> None:
        _add_vectors_to_dict(self.vectors, changes)
        self.size = len(self.vectors)

    def count_features_with_suffix(self, suffix: str) -> int:
        return sum(1 for feature in self.vectors if feature.endswith(suffix))

    def get_in_memory_size(self) -> int:
        return self.size

    def copy(self) -> _CountTable:
        return _InMemoryCountTable(self.vectors.copy(), self.totals)

    def create_empty(self) -> _CountTable:
        return _InMemoryCountTable({}, {})


def _merge_tables(
    target: _CountTable, source: _CountTable, id_mapping: Mapping[int, int], min_count: float = 1
) -> _CountTable:
    """Add `source` to `target`, and return the sum, which replaces `target`.

    `id_mapping` and `min_count` are applied to each vector of `source`, as in _remap_count_vector.
    """
    keeps_ids = all(id_mapping.get(label_id) == label_id for label_id in source.totals)
    keeps_vectors = keeps_ids and min_count == 1
    if keeps_vectors and target.size == 0:
        return source.copy()
    remapped_vectors = _BoundedCache(partial(_remap_count_vector, id_mapping, min_count))
    for chunk in source.iter_chunks():
        if not keeps_vectors:
            new_vectors = [remapped_vectors[vector] for vector in chunk.values()]
            chunk = {feature: vector for feature, vector in zip(chunk, new_vectors) if vector}
        target.add_vectors(chunk)
    return target


class _MessageIndex:
    """Records the labels under which each message is counted, so that a message counts only once."""

    def __init__(self, table: _CountTable) -> None:
        self.table = table  # Its keys are message digests.

    def get_label_ids(self, digest: str) -> list[int]:
        """Return the ID of each label that contains the message. After a merge, an ID can repeat."""
        counts = _parse_count_vector(self.table.get_vector(digest))
        return [label_id for label_id, count in counts.items() for _ in range(count)]

    def get_message_count(self, label_id: int) -> int:
        """Return how many of a label's documents are messages."""
        return self.table.totals[label_id]

    def remove_message(self, digest: str, label_id: int) -> None:
        """Remove one record of a message under a label, if there is any."""
        if label_id in self.get_label_ids(digest):
            self.table.add_counts(label_id, {digest: -1})


_UPDATE_CHECKSUM_MODULUS = 2**48


class _CountStore:
    """Everything that a model has counted.

    Attributes:
        view_tables: One count table per view.
        message_index: The labels of the counted messages.
        label_ids: Each label's number in the count vectors. It is stable while other labels come and go.
        next_label_id: The ID for the next new label. The ID of a removed label is never reused.
        document_counts: The number of documents of each label. A label exists while it has documents.
        is_pruned: Whether rare features have been removed.
        update_checksum: A checksum of the changes since the fit. It is 0 if there are none, or all cancel.
    """

    def __init__(self, view_tables: list[_CountTable], message_table: _CountTable) -> None:
        self.view_tables = view_tables
        self.message_index = _MessageIndex(message_table)
        self.label_ids: dict[_Label, int] = {}
        self.next_label_id = 0
        self.document_counts: Counter[_Label] = Counter()
        self.is_pruned = False
        self.update_checksum = 0

    def copy(self) -> _CountStore:
        """Return an independent store with the same contents and label IDs."""
        store = _CountStore([table.copy() for table in self.view_tables], self.message_index.table.copy())
        store.label_ids = self.label_ids.copy()
        store.next_label_id = self.next_label_id
        store.document_counts = self.document_counts.copy()
        store.is_pruned = self.is_pruned
        store.update_checksum = self.update_checksum
        return store

    def get_labels(self) -> list[_Label]:
        """Return the labels in sorted order, which is the order of all lists of scores."""
        return sorted(self.label_ids)

    def get_all_tables(self) -> list[_CountTable]:
        """Return the view tables, followed by the message index's table."""
        return [*self.view_tables, self.message_index.table]

    def get_vocabulary_tables(self) -> list[_CountTable]:
        """Return the tables that hold unigrams and bigrams: two of four views, or the only one."""
        return self.view_tables[: _BIGRAM_VIEW + 1]

    def get_total_count(self) -> int:
        """Return the sum of all counts in all tables."""
        return sum(sum(table.totals.values()) for table in self.get_all_tables())

    def get_message_labels(self, digest: str | None) -> list[_Label]:
        """Return the sorted labels that contain a message. A text without a digest has none."""
        if digest is None:
            return []
        label_ids = self.message_index.get_label_ids(digest)
        labels_by_id = self.get_labels_by_id() if label_ids else {}
        return sorted(labels_by_id[label_id] for label_id in label_ids)

    def get_labels_by_id(self) -> dict[int, _Label]:
        """Return the inverse of `label_ids`."""
        return {label_id: label for label, label_id in self.label_ids.items()}

    def has_canonical_ids(self) -> bool:
        """Return whether the label IDs are the indices of the sorted labels, and no other was ever used."""
        return [self.label_ids[label] for label in self.get_labels()] == list(range(self.next_label_id))

    def find_unknown_terms(self, terms: Collection[str]) -> Collection[str]:
        """Return those of `terms` that are neither a counted unigram nor a counted bigram."""
        for table in self.get_vocabulary_tables():
            terms = [term for term, vector in zip(terms, table.get_vectors(terms)) if not vector]
        return terms

    def register_label(self, label: _Label) -> int:
        """Return the ID of `label`, after assigning one if the label is new."""
        if label not in self.label_ids:
            self.label_ids[label] = self.next_label_id
            self.next_label_id += 1
        return self.label_ids[label]

    def add_to_checksum(self, change: int) -> None:
        """Record a change since the fit in `update_checksum`. Adding the negated value cancels it."""
        self.update_checksum = (self.update_checksum + change) % _UPDATE_CHECKSUM_MODULUS

    def mark_irreproducible(self) -> None:
        """Record a change that cannot be undone, and that fitting the documents again would not repeat."""
        self.add_to_checksum(1)

    def remove_document(self, features: _DocumentFeatures, digest: str | None, label: _Label) -> None:
        """Subtract one document from `label`, except for any of its features that were pruned."""
        label_id = self.label_ids[label]
        for table, feature_counts in zip(self.view_tables, self.find_counted_features(features, label)):
            table.add_counts(label_id, {feature: -count for feature, count in feature_counts.items()})
        if digest is not None:
            self.message_index.remove_message(digest, label_id)
        self.document_counts[label] -= 1
        if self.document_counts[label] == 0:
            # Counts remain only if an earlier removal was of a text that merely resembled a counted one.
            for table in self.get_all_tables():
                table.remove_label(label_id)
            del self.label_ids[label]
            del self.document_counts[label]

    def find_counted_features(self, features: _DocumentFeatures, label: _Label) -> list[dict[str, int]]:
        """Return, per view, the document's feature counts that can be subtracted from `label`."""
        label_id = self.label_ids[label]
        counted_features = []
        for table, view_features in zip(self.view_tables, features):
            feature_counts = Counter(view_features)
            subtractable_counts = {}
            for (feature, count), vector in zip(feature_counts.items(), table.get_vectors(feature_counts)):
                if vector and _get_count(vector, label_id) >= count:
                    subtractable_counts[feature] = count
            counted_features.append(subtractable_counts)
        return counted_features

    def may_contain_document(self, features: _DocumentFeatures, label: _Label) -> bool:
        """Return whether the counts allow that a text without a digest is among the documents of `label`."""
        if label not in self.label_ids:
            return False
        label_id = self.label_ids[label]
        if self.document_counts[label] <= self.message_index.get_message_count(label_id):
            return False
        view_sizes = [len(view_features) for view_features in features]
        counted_sizes = [sum(counts.values()) for counts in self.find_counted_features(features, label)]
        if counted_sizes != view_sizes:
            return False
        if self.document_counts[label] == 1:  # The only document must account for all of the label's counts.
            return view_sizes == [table.totals[label_id] for table in self.view_tables]
        return True

    def may_contain_counts(self, other: _CountStore) -> bool:
        """Return whether the documents of `other` could be among these, under the same labels."""
        if other.document_counts - self.document_counts:
            return False
        if self.is_pruned:
            return True
        id_mapping = {label_id: self.label_ids[label] for label, label_id in other.label_ids.items()}
        for table, other_table in zip(self.view_tables, other.view_tables):
            for chunk in other_table.iter_chunks():
                for vector, other_vector in set(zip(table.get_vectors(chunk), chunk.values())):
                    counts = _parse_count_vector(vector or "")
                    if any(
                        id_mapping[label_id] not in counts for label_id in _parse_count_vector(other_vector)
                    ):
                        return False
        return True

    def merge_counts(
        self, other: _CountStore, label_mapping: Mapping[_Label, _Label] | None = None, min_count: float = 1
    ) -> None:
        """Add the counts of `other`, without the features whose total is below `min_count`.

        A `label_mapping` renames the labels of `other`, and omits those that it does not contain.
        """
        id_mapping = {}
        for label, label_id in other.label_ids.items():
            new_label = label if label_mapping is None else label_mapping.get(label)
            if new_label is None:
                continue
            id_mapping[label_id] = self.register_label(new_label)
            self.document_counts[new_label] += other.document_counts[label]
        self.view_tables = [
            _merge_tables(table, other_table, id_mapping, min_count)
            for table, other_table in zip(self.view_tables, other.view_tables)
        ]
        self.message_index = _MessageIndex(
            _merge_tables(self.message_index.table, other.message_index.table, id_mapping)
        )
        self.is_pruned = self.is_pruned or other.is_pruned
        self.add_to_checksum(other.update_checksum)


def _combine_count_stores(
    stores: list[_CountStore], label_mapping: Mapping[_Label, _Label], min_count: float = 1
) -> _CountStore:
    """Return the sum of `stores`, with label IDs in sorted order. This merges, relabels and prunes.

    `label_mapping` gives the new name of every label that is kept.
    """
    labels: set[_Label] = set()
    for label in label_mapping.values():
        _check_label_compatibility(label, labels)
        labels.add(label)
    # The first store can often be copied without parsing it, so the largest goes first.
    stores = sorted(stores, key=_CountStore.get_total_count, reverse=True)
    combined_store = _CountStore(
        [table.create_empty() for table in stores[0].view_tables],
        stores[0].message_index.table.create_empty(),
    )
    for label in sorted(labels):
        combined_store.register_label(label)
    for store in stores:
        combined_store.merge_counts(store, label_mapping, min_count)
    if min_count > 1 and combined_store.get_total_count() < sum(store.get_total_count() for store in stores):
        combined_store.is_pruned = True
    return combined_store


class _CountAccumulator:
    """Counts many documents in plain Counters, which is much faster than editing count vectors."""

    def __init__(self, view_count: int) -> None:
        self.view_count = view_count
        self.document_counts: Counter[_Label] = Counter()
        self.feature_counters: dict[_Label, list[Counter[str]]] = {}  # one counter per view
        self.digest_counters: dict[_Label, Counter[str]] = defaultdict(Counter)

    def add_documents(self, label: _Label, documents: list[_DocumentFeatures]) -> None:
        """Count documents of one label. For short texts, one update() each would double the time."""
        if label not in self.feature_counters:
            self.feature_counters[label] = [Counter() for _ in range(self.view_count)]
        self.document_counts[label] += len(documents)
        for counter, view_features in zip(self.feature_counters[label], zip(*documents)):
            counter.update(chain.from_iterable(view_features))

    def add_digest(self, label: _Label, digest: str | None) -> None:
        """Record that a document of `label` is a message, unless `digest` is None."""
        if digest is not None:
            self.digest_counters[label][digest] += 1

    def get_entry_count(self) -> int:
        """Return the number of (label, feature) entries, which determines the memory in use."""
        return sum(map(len, chain.from_iterable(self.feature_counters.values())))

    def build_store(self) -> _CountStore:
        """Convert the counters to a count store. Each is released once converted, so call this only once."""
        labels = sorted(self.document_counts)
        view_tables: list[_CountTable] = []
        for _ in range(self.view_count):
            counters = (self.feature_counters[label].pop(0) for label in labels)
            view_tables.append(_InMemoryCountTable.from_counters(counters))
        message_table = _InMemoryCountTable.from_counters(self.digest_counters[label] for label in labels)
        store = _CountStore(view_tables, message_table)
        for label in labels:
            store.register_label(label)
        store.document_counts = self.document_counts
        return store


# -- Correction weights
# Counts cannot follow a changed label until new documents outnumber the old ones. So when the model gets a
# learned document wrong, or nearly so, each of its terms gains a weight for the correct label, and loses as
# much for the likeliest incorrect one.

_CORRECTION_SCALE = 2**14  # the fixed-point form of a weight of 1.0

_LabelPair = tuple[int, int]  # the IDs of a correct label and of an incorrect one


def _encode_label_pair(correct_id: int, incorrect_id: int) -> int:
    """Return the single number that stands for a pair of label IDs, by Cantor's pairing function."""
    diagonal = correct_id + incorrect_id
    return diagonal * (diagonal + 1) // 2 + incorrect_id


def _decode_label_pair(pair_id: int) -> _LabelPair:
    """Invert _encode_label_pair()."""
    diagonal = (math.isqrt(8 * pair_id + 1) - 1) // 2
    incorrect_id = pair_id - diagonal * (diagonal + 1) // 2
    return diagonal - incorrect_id, incorrect_id


_DECODED_LABEL_PAIRS = _BoundedCache(_decode_label_pair)


def _select_correction_terms(features: _DocumentFeatures) -> list[str]:
    """Return a document's unigrams and bigrams, which are the features that can have correction weights."""
    return list(chain.from_iterable(features[: _BIGRAM_VIEW + 1]))


class _CorrectionTable:
    """The correction weights, as a count table whose IDs stand for pairs of labels.

    An entry is the total weight that a term has moved from an incorrect label to a correct one. Totals are
    kept per pair, not per label, so that dropping a label can undo exactly the updates that involved it.
    Only counted terms have weights. Pairs with a removed label are ignored, and dropped by remap_labels().
    """

    def __init__(self, table: _CountTable) -> None:
        self.table = table

    def add_weights(self, weights_by_term: Mapping[str, Mapping[int, int]]) -> None:
        """Add weights, which are given by term and then by pair ID."""
        self.table.add_vectors(
            {term: _format_count_vector(weights) for term, weights in weights_by_term.items()}
        )

    def subtract_weight(self, terms: Collection[str], pair_id: int, weight: int) -> None:
        """Undo one update. A term whose weights were pruned is skipped."""
        term_counts = Counter(terms)  # A custom token can equal a bigram, and then it was updated twice.
        changes = {}
        for (term, count), vector in zip(term_counts.items(), self.table.get_vectors(term_counts)):
            if vector and _get_count(vector, pair_id) >= count * weight:
                changes[term] = -count * weight
        self.table.add_counts(pair_id, changes)

    def remove_uncounted_terms(self, terms: Collection[str], counts: _CountStore) -> None:
        """Remove all weights of those of `terms` that `counts` no longer contains."""
        vectors = {term: vector for term, vector in zip(terms, self.table.get_vectors(terms)) if vector}
        for term in counts.find_unknown_terms(vectors):
            for pair_id, weight in _parse_count_vector(vectors[term]).items():
                self.table.add_counts(pair_id, {term: -weight})

    def remap_labels(self, id_mapping: Mapping[int, int]) -> _CorrectionTable:
        """Return a copy with new label IDs. A pair is dropped if either label is, or if they are merged."""
        pair_mapping = {}
        for pair_id in self.table.totals:
            correct_id, incorrect_id = (id_mapping.get(label_id) for label_id in _decode_label_pair(pair_id))
            if correct_id is not None and incorrect_id is not None and correct_id != incorrect_id:
                pair_mapping[pair_id] = _encode_label_pair(correct_id, incorrect_id)
        return _CorrectionTable(_merge_tables(self.table.create_empty(), self.table, pair_mapping))


# -- The most informative features


def _compute_count_ratios(vector: _CountVector) -> dict[int, float]:
    """Return, by label ID, the smoothed ratio of the other labels' counts to that label's count."""
    counts = _parse_count_vector(vector)
    total = sum(counts.values())
    return {label_id: (total - count + 1) / (count + 1) for label_id, count in counts.items()}


def _rank_informative_features(
    items: Iterable[tuple[str, _CountVector]], max_count: int
) -> dict[int, list[str]]:
    """Return, by label ID, the `max_count` features with the lowest count ratio, best first."""
    from heapq import nsmallest

    count_ratios = _BoundedCache(_compute_count_ratios)
    candidates: dict[int, list[tuple[float, str]]] = defaultdict(list)
    items = iter(items)
    while chunk := list(islice(items, 20_000)):  # Selecting after each chunk bounds the memory.
        for feature, vector in chunk:
            for label_id, ratio in count_ratios[vector].items():
                candidates[label_id].append((ratio, feature))
        for label_id in candidates:
            candidates[label_id] = nsmallest(max_count, candidates[label_id])
    return {label_id: [feature for _, feature in ranking] for label_id, ranking in candidates.items()}


# ---- 6. Scoring --------------------------------------------------------------------------------------------
# A scorer turns a text's features into one score per label, in sorted label order. It caches values that
# depend on the counts, so it must be replaced whenever the counts change.
#
# _MultinomialScorer applies the formula of section 1. That formula assumes independent features, so it is
# overconfident, and many weak features outweigh a few strong ones. _CalibratedScorer, the default, is a
# linear model over three sums of feature weights per view, whose coefficients section 7 fits.
#
# The project's docs/method.md has the formulas. Error rates in comments are from its benchmark corpora.

# -- Packed vectors. Only _VectorPacker and its two subclasses depend on the bit layout.


class _VectorPacker:
    """Packs one non-negative fixed-point number per label into a single Python int, as in SIMD.

    Each label has a lane of `lane_size` bytes, with the first label in the lowest bits. Adding two packed
    ints adds all their lanes, exactly and in any order. With 77 labels, a prediction takes 56 µs in this
    form, against 290 µs with lists of floats.
    """

    def __init__(self, label_count: int, lane_size: int, fraction_bits: int) -> None:
        self.label_count = label_count
        self.lane_size = lane_size
        self.lane_bits = 8 * lane_size
        self.lane_mask = (1 << self.lane_bits) - 1
        self.packed_size = lane_size * label_count
        self.fraction_bits = fraction_bits
        self.scale = 1 << fraction_bits  # the fixed-point form of 1.0

    def encode_lane(self, value: float) -> bytes:
        """Return the lane that holds `value`."""
        return round(value * self.scale).to_bytes(self.lane_size, "little")

    def join_lanes(self, lanes: Iterable[bytes]) -> int:
        """Pack one encoded lane per label."""
        return int.from_bytes(b"".join(lanes), "little")

    def extract_lane(self, packed: int, label_index: int) -> float:
        """Return the value in one label's lane."""
        return (packed >> (self.lane_bits * label_index) & self.lane_mask) / self.scale

    def extract_lanes(self, packed: int) -> list[float]:
        """Return the values in all lanes."""
        data = packed.to_bytes(self.packed_size, "little")
        return [
            int.from_bytes(data[start : start + self.lane_size], "little") / self.scale
            for start in range(0, self.packed_size, self.lane_size)
        ]


class _SignedVectorPacker(_VectorPacker):
    """Packs signed integers. Each lane holds its value plus OFFSET, which keeps it non-negative."""

    OFFSET = 2**40

    def __init__(self, label_count: int) -> None:
        super().__init__(label_count, lane_size=8, fraction_bits=0)
        self.vector_struct = struct.Struct(f"<{label_count}Q")

    def pack_integers(self, values_by_index: Mapping[int, int]) -> int:
        """Pack a sparse vector."""
        lanes = [self.OFFSET] * self.label_count
        for label_index, value in values_by_index.items():
            lanes[label_index] += value
        return int.from_bytes(self.vector_struct.pack(*lanes), "little")

    def add_scaled_sum(self, scores: list[float], factor: float, vectors: list[int]) -> list[float]:
        """Return scores + factor * the sum of some packed vectors."""
        lanes = self.vector_struct.unpack(sum(vectors).to_bytes(self.packed_size, "little"))
        offset = self.OFFSET * len(vectors)
        return [score + factor * (lane - offset) for score, lane in zip(scores, lanes)]


class _ViewScores(NamedTuple):
    """The three sums of one view's feature weights, each packed with one lane per label."""

    low_alpha: int
    high_alpha: int
    presence: int
    feature_count: int  # how many known features were summed
    length_scale: float  # the reciprocal of the length norm, by which all three sums are multiplied


_EMPTY_VIEW_SCORES = _ViewScores(0, 0, 0, feature_count=0, length_scale=1.0)


class _ViewCoefficients(NamedTuple):
    """The non-negative multipliers of one view's three sums."""

    low_alpha: float
    high_alpha: float
    presence: float


class _WeightPacker(_VectorPacker):
    """Packs a feature's three weights into three fields of each lane, so that one sum() adds all of them.

    From the lowest bits up:

        | low_alpha  high_alpha  presence | low_alpha  high_alpha  presence | ...
                 the first label                   the second label

    A product of two fixed-point numbers has twice the fraction bits. So pack_weights() leaves each weight
    `fraction_bits` above its field, and sum_weights() shifts it back once per text, not once per feature.
    """

    MAX_WEIGHT = 256  # exclusive
    MAX_ADDEND_COUNT = 4_000  # A field can hold the sum of this many weights.
    RESULT_SCALE = 2**30  # the fixed-point form of 1.0 in combine_scores()

    def __init__(self, label_count: int, field_format: str, fraction_bits: int) -> None:
        self.lane_struct = struct.Struct(f"<3{field_format}")
        super().__init__(label_count, self.lane_struct.size, fraction_bits)
        # Reads the low 64 bits of every lane.
        self.result_struct = struct.Struct("<" + f"Q{self.lane_size - 8}x" * label_count)

        field_bits = self.lane_bits // 3
        self.low_alpha_shift = fraction_bits
        self.high_alpha_shift = fraction_bits + field_bits
        self.presence_shift = fraction_bits + 2 * field_bits
        one_in_every_lane = self.join_lanes([self.lane_struct.pack(1, 0, 0)] * label_count)
        self.first_field_mask = one_in_every_lane * (2**field_bits - 1)
        weight_mask = one_in_every_lane * (self.MAX_WEIGHT * self.scale - 1)
        self.low_alpha_mask = weight_mask << self.low_alpha_shift
        self.high_alpha_mask = weight_mask << self.high_alpha_shift
        self.presence_mask = weight_mask << self.presence_shift

    def create_buffer(self) -> bytearray:
        """Return a buffer with an all-zero lane for each label."""
        return bytearray(self.packed_size)

    def get_lane_slice(self, label_index: int) -> slice:
        """Return the position of a label's lane in a buffer."""
        return slice(label_index * self.lane_size, (label_index + 1) * self.lane_size)

    def encode_weights(self, low_alpha: float, high_alpha: float, is_present: bool) -> bytes:
        """Return the lane that holds one label's three weights."""
        presence = self.scale if is_present else 0
        return self.lane_struct.pack(round(low_alpha * self.scale), round(high_alpha * self.scale), presence)

    def pack_weights(self, buffer: bytearray, low_alpha_factor: float, high_alpha_factor: float) -> int:
        """Pack a buffer of lanes, with its first two fields multiplied by factors from 0 to 1."""
        # Each product multiplies all three fields, and a mask keeps the intended one.
        packed = int.from_bytes(buffer, "little")
        low_alpha = packed * round(low_alpha_factor * self.scale) & self.low_alpha_mask
        high_alpha = packed * round(high_alpha_factor * self.scale) & self.high_alpha_mask
        # The presence field is not multiplied, so it is read as an integer with no fraction bits.
        return low_alpha | high_alpha | (packed & self.presence_mask)

    def sum_weights(self, weights: list[int], length_scale: float) -> _ViewScores:
        """Add results of pack_weights(), and separate the three sums, so that each fills whole lanes."""
        count = len(weights)
        if count > self.MAX_ADDEND_COUNT:
            first = self.sum_weights(weights[: count // 2], length_scale)
            second = self.sum_weights(weights[count // 2 :], length_scale)
            low_alpha = first.low_alpha + second.low_alpha
            high_alpha = first.high_alpha + second.high_alpha
            return _ViewScores(low_alpha, high_alpha, first.presence + second.presence, count, length_scale)
        packed = sum(weights)
        mask = self.first_field_mask
        low_alpha = packed >> self.low_alpha_shift & mask
        high_alpha = packed >> self.high_alpha_shift & mask
        presence = (packed >> self.presence_shift & mask) << self.fraction_bits
        return _ViewScores(low_alpha, high_alpha, presence, count, length_scale)

    def extract_label_scores(self, view_scores: Iterable[_ViewScores], label_index: int) -> list[float]:
        """Return one label's three length-normalized sums for each view, as a flat list."""
        shift = self.lane_bits * label_index
        mask = self.lane_mask
        label_scores: list[float] = []
        for low_alpha, high_alpha, presence, _, length_scale in view_scores:
            unit = length_scale / self.scale
            label_scores += (
                (low_alpha >> shift & mask) * unit,
                (high_alpha >> shift & mask) * unit,
                (presence >> shift & mask) * unit,
            )
        return label_scores

    def combine_scores(
        self, view_scores: list[_ViewScores], view_coefficients: list[_ViewCoefficients]
    ) -> tuple[int, ...]:
        """Return each label's linear combination of all length-normalized sums, times RESULT_SCALE.

        Each coefficient is rounded to an integer, so that one product covers all labels. With 77 labels,
        this takes half the time of a loop over them.
        """
        packed = 0
        for scores, coefficients in zip(view_scores, view_coefficients):
            if scores.feature_count:
                scale = scores.length_scale * self.RESULT_SCALE
                packed += scores.low_alpha * round(coefficients.low_alpha * scale)
                packed += scores.high_alpha * round(coefficients.high_alpha * scale)
                packed += scores.presence * round(coefficients.presence * scale)
        return self.result_struct.unpack((packed >> self.fraction_bits).to_bytes(self.packed_size, "little"))


# -- The classic scorer


class _Assessment(NamedTuple):
    """A text's scores, and an upper bound on the confidence in the label with the highest score."""

    scores: list[float]
    max_confidence: float


class _MultinomialScorer:
    """Multinomial Naive Bayes. Lanes cannot be negative, so it packs the negated log likelihoods."""

    def __init__(self, counts: _CountStore, options: _Options) -> None:
        self.labels = counts.get_labels()
        self.label_ids = [counts.label_ids[label] for label in self.labels]
        self.table = counts.view_tables[_UNIGRAM_VIEW]
        self.label_totals = [self.table.totals[label_id] for label_id in self.label_ids]
        self.alpha = options.alpha
        document_counts = [counts.document_counts[label] for label in self.labels]
        self.log_priors = _compute_log_priors(document_counts, options.equal_priors)
        self.packer = _VectorPacker(len(self.labels), lane_size=12, fraction_bits=52)
        self.lane_cache = _BoundedCache(self.encode_likelihood)
        self.likelihood_cache = _BoundedCache(self.pack_likelihoods, 1_000_000 // (len(self.labels) + 5))

    def encode_likelihood(self, count_and_total: tuple[int, int]) -> bytes:
        """Return the lane with -log P(feature | label), given the feature's count and the label's total."""
        count, total = count_and_total
        return self.packer.encode_lane(
            -math.log(_compute_likelihood(count, total, self.table.size, self.alpha))
        )

    def pack_likelihoods(self, vector: _CountVector) -> int:
        """Return -log P(feature | label) for all labels, packed."""
        counts = _parse_count_vector(vector)
        return self.packer.join_lanes(
            [
                self.lane_cache[counts.get(label_id, 0), total]
                for label_id, total in zip(self.label_ids, self.label_totals)
            ]
        )

    def compute_scores(self, features: _DocumentFeatures) -> list[float]:
        """Return log P(label) + the sum of log P(feature | label), for each label."""
        known_vectors = filter(None, self.table.get_vectors(features[_UNIGRAM_VIEW]))
        packed_sum = sum(map(self.likelihood_cache.__getitem__, known_vectors))
        return list(map(sub, self.log_priors, self.packer.extract_lanes(packed_sum)))

    def assess_features(self, features: _DocumentFeatures) -> _Assessment:
        """Return the scores. In the classic model, the confidence equals the probability."""
        return _Assessment(self.compute_scores(features), max_confidence=1.0)

    def compute_contributions(
        self, features: _DocumentFeatures, label_index: int, runner_up_index: int
    ) -> Iterator[tuple[str, float]]:
        """Yield each known feature with its contribution to the log odds between two labels."""
        unigrams = features[_UNIGRAM_VIEW]
        for feature, vector in zip(unigrams, self.table.get_vectors(unigrams)):
            if vector:
                packed = self.likelihood_cache[vector]
                log_likelihood = -self.packer.extract_lane(packed, label_index)
                runner_up_log_likelihood = -self.packer.extract_lane(packed, runner_up_index)
                yield feature, log_likelihood - runner_up_log_likelihood


# -- The parameters of the calibrated scorer


class _LabelParameters(NamedTuple):
    """One label's calibration. The first three fields correct the small bias that smoothing gives it."""

    intercept: float = 0.0  # added once per text
    slope: float = 0.0  # added per known unigram, before length normalization
    oov_intercept: float = 0.0  # replaces both for a text with no known feature
    coverage_quartile: float = 0.0  # the lower quartile of compute_coverage() over the label's own documents


_DEFAULT_LABEL_PARAMETERS = _LabelParameters()


class _Calibration(NamedTuple):
    """The fitted parameters of the calibrated scorer."""

    view_coefficients: list[_ViewCoefficients]
    label_size_penalty: float  # A larger label knows more words of any text, which this compensates for.
    label_parameters: dict[_Label, _LabelParameters]

    @classmethod
    def from_coefficients(
        cls, coefficients: Sequence[float], label_parameters: dict[_Label, _LabelParameters]
    ) -> _Calibration:
        """Build a calibration from a list in the order of flatten_coefficients()."""
        *flat_coefficients, label_size_penalty = coefficients
        width = len(_ViewCoefficients._fields)
        view_coefficients = [
            _ViewCoefficients(*flat_coefficients[start : start + width])
            for start in range(0, len(flat_coefficients), width)
        ]
        return cls(view_coefficients, label_size_penalty, label_parameters)

    def flatten_coefficients(self) -> list[float]:
        """Return each view's three coefficients, followed by the label size penalty."""
        return [*chain.from_iterable(self.view_coefficients), self.label_size_penalty]

    def get_label_parameters(self, label: _Label) -> _LabelParameters:
        """Return a label's parameters. They are zero for a label that was added after the calibration."""
        return self.label_parameters.get(label, _DEFAULT_LABEL_PARAMETERS)


class _Hyperparameters(NamedTuple):
    """The constants of the calibrated scorer that depend on whether the model has views."""

    low_alpha_multiplier: float  # the smoothing of the low-alpha weight, as a multiple of alpha
    purity_exponent: int  # of the purity in the low-alpha weight
    size_resolution: int  # Relative label sizes are rounded to this many steps per doubling.
    field_format: str  # the struct format of one packed weight
    fraction_bits: int
    default_calibration: _Calibration


# A purity exponent of 4 trusts mainly the features of a single label, for 5% less log loss on spam than an
# exponent of 1. Sizes in steps of 2% keep cached weights valid across most calls to learn(). The default
# coefficients are typical fitted values. With 200 messages of one label and 10 of another, the label size
# penalty cuts the log loss by 85%.
_MULTI_VIEW_HYPERPARAMETERS = _Hyperparameters(
    low_alpha_multiplier=0.1,
    purity_exponent=4,
    size_resolution=32,
    field_format="I",
    fraction_bits=12,
    default_calibration=_Calibration(
        view_coefficients=[
            _ViewCoefficients(0.21, 0.3, 0.1),  # unigrams
            _ViewCoefficients(0.14, 0.2, 0.1),  # bigrams
            _ViewCoefficients(0.07, 0.1, 0.1),  # header
            _ViewCoefficients(0.07, 0.1, 0.1),  # characters
        ],
        label_size_penalty=0.2,
        label_parameters={},
    ),
)
_SINGLE_VIEW_HYPERPARAMETERS = _Hyperparameters(
    low_alpha_multiplier=1,
    purity_exponent=1,
    size_resolution=2**30,
    field_format="Q",
    fraction_bits=24,
    default_calibration=_Calibration(
        view_coefficients=[_ViewCoefficients(0.4, 0.4, 0.0)], label_size_penalty=0.0, label_parameters={}
    ),
)
_HIGH_ALPHA_MULTIPLIER = 50  # Without the high-alpha weight, film reviews have 13% more errors.


def _get_hyperparameters(options: _Options) -> _Hyperparameters:
    """Return the hyperparameters that `options` select."""
    return _MULTI_VIEW_HYPERPARAMETERS if options.views else _SINGLE_VIEW_HYPERPARAMETERS


# -- Feature weights


def _compute_relative_sizes(table: _CountTable, label_ids: list[int], resolution: int) -> dict[int, float]:
    """Return each label's total count relative to the second largest, by label ID, in the given order.

    With this reference, a rare word of a much larger label gets little weight, since the other labels had
    little opportunity to count it.
    """
    totals = {label_id: table.totals[label_id] + 1 for label_id in label_ids}
    two_largest_totals = sorted(totals.values())[-2:]
    reference_total = min(two_largest_totals, default=1)
    return {
        label_id: 2 ** (round(resolution * math.log2(total / reference_total)) / resolution)
        for label_id, total in totals.items()
    }


class _EntryWeights(NamedTuple):
    """The values that follow from one entry of a count vector."""

    label_id: int
    normalized_count: float
    lane_slice: slice
    lane: bytes  # the label's three weights, before they are multiplied by the purity


_UnscaledWeights = tuple[bytearray, dict[int, float]]  # all lanes, and the normalized counts by label ID


class _FeatureWeighter:
    """Converts one view's count vectors to packed weights. It is valid while `relative_sizes` is.

    A feature has three weights for each label that has counted it:

        low_alpha   its log likelihood with little smoothing, which trusts rare features, times its purity
        high_alpha  the same with much smoothing, which trusts only common features
        presence    1

    The purity is 0 for a feature that all labels use equally, and approaches 1 for one that only one uses.
    """

    def __init__(self, relative_sizes: dict[int, float], options: _Options, packer: _WeightPacker) -> None:
        hyperparameters = _get_hyperparameters(options)
        self.relative_sizes = relative_sizes
        self.label_count = len(relative_sizes)
        self.label_indices = {label_id: index for index, label_id in enumerate(relative_sizes)}
        self.low_alpha = options.alpha * hyperparameters.low_alpha_multiplier
        self.high_alpha = options.alpha * _HIGH_ALPHA_MULTIPLIER
        self.purity_exponent = hyperparameters.purity_exponent
        self.packer = packer
        self.entry_cache = _BoundedCache(self.compute_entry_weights)

    def compute_entry_weights(self, entry: _CountEntry) -> _EntryWeights:
        """Compute one label's unscaled weights from its count."""
        label_id, count = _PARSED_ENTRIES[entry]
        # This is the count as if all labels had the same size. With plain additive smoothing, a small label
        # would gain from every word that it has never counted.
        normalized_count = count / self.relative_sizes[label_id]
        # Each weight is the log likelihood of that count, minus the log likelihood of a count of zero.
        lane = self.packer.encode_weights(
            math.log1p(normalized_count / self.low_alpha),
            math.log1p(normalized_count / self.high_alpha),
            count > 0,
        )
        lane_slice = self.packer.get_lane_slice(self.label_indices[label_id])
        return _EntryWeights(label_id, normalized_count, lane_slice, lane)

    def compute_unscaled_weights(self, vector: _CountVector) -> _UnscaledWeights:
        """Return the weights of all labels before they are multiplied by the purity."""
        buffer = self.packer.create_buffer()
        normalized_counts = {}
        for entry in _split_count_vector(vector):
            label_id, normalized_count, lane_slice, lane = self.entry_cache[entry]
            buffer[lane_slice] = lane
            normalized_counts[label_id] = normalized_count
        return buffer, normalized_counts

    def apply_purity(self, buffer: bytearray, normalized_counts: dict[int, float]) -> int:
        """Multiply unscaled weights by the purity under each smoothing, and pack them."""
        label_count = self.label_count
        total = math.fsum(normalized_counts.values())
        # This is how far the largest count exceeds the mean of the others.
        excess = (label_count * max(normalized_counts.values()) - total) / (label_count - 1 or 1)
        low_alpha_purity = excess / (total + label_count * self.low_alpha)
        high_alpha_purity = excess / (total + label_count * self.high_alpha)
        return self.packer.pack_weights(buffer, low_alpha_purity**self.purity_exponent, high_alpha_purity)

    def compute_weights(self, vector: _CountVector) -> int:
        """Return the packed weights of a feature."""
        return self.apply_purity(*self.compute_unscaled_weights(vector))

    def compute_leave_out_weights(
        self,
        unscaled_cache: Mapping[_CountVector, _UnscaledWeights],
        excluded_counts: list[tuple[int, int]],
        vector: _CountVector,
    ) -> int:
        """Return a feature's packed weights after subtracting each (label_id, count) in `excluded_counts`.

        The result is 0 if no count remains. The purity is computed again, because reusing it gave a tenth
        more errors on news. `unscaled_cache` memoizes compute_unscaled_weights() for all labels.
        """
        if _is_short_vector(vector):  # It is cheap to recompute, and would fill the cache.
            buffer, normalized_counts = self.compute_unscaled_weights(vector)
        else:
            cached_buffer, cached_counts = unscaled_cache[vector]
            buffer = cached_buffer.copy()
            normalized_counts = cached_counts.copy()
        for label_id, excluded_count in excluded_counts:
            if label_id in normalized_counts:
                count = round(normalized_counts[label_id] * self.relative_sizes[label_id])
                weights = self.entry_cache[_FORMATTED_ENTRIES[label_id, max(count - excluded_count, 0)]]
                buffer[weights.lane_slice] = weights.lane
                normalized_counts[label_id] = weights.normalized_count
        return self.apply_purity(buffer, normalized_counts)


_WeightCache = _BoundedCache[_CountVector, int]
# The size of one view's weight cache. The first keeps a service with a large loaded model within 128 MB.
_SERIALIZED_WEIGHT_CACHE_BYTES = 5_500_000
_IN_MEMORY_WEIGHT_CACHE_BYTES = 9_000_000  # plus as much as the view's counts take
_BYTES_PER_CACHE_ENTRY = 200  # without the packed weights
_BYTES_PER_IN_MEMORY_FEATURE = 130


def _compute_cache_bytes(table: _CountTable) -> int:
    """Return how much memory the cached weights of a table may take."""
    if feature_count := table.get_in_memory_size():
        return _IN_MEMORY_WEIGHT_CACHE_BYTES + _BYTES_PER_IN_MEMORY_FEATURE * feature_count
    return _SERIALIZED_WEIGHT_CACHE_BYTES


# -- Correction scores


def _compute_net_weights(
    label_indices: Mapping[int, int], pair_weights: Iterable[tuple[int, int]]
) -> dict[int, int]:
    """Convert (pair ID, weight) to a signed weight per label index. `label_indices` is keyed by label ID."""
    net_weights: dict[int, int] = defaultdict(int)
    for pair_id, weight in pair_weights:
        correct_id, incorrect_id = _DECODED_LABEL_PAIRS[pair_id]
        if correct_id in label_indices and incorrect_id in label_indices:
            net_weights[label_indices[correct_id]] += weight
            net_weights[label_indices[incorrect_id]] -= weight
    return net_weights


def _compute_correction_unit(terms: Collection[str]) -> float:
    """Return the score that one fixed-point unit of correction weight adds to a text with these terms."""
    return 1 / (_CORRECTION_SCALE * math.sqrt(len(terms) + 1))


class _CorrectionScorer:
    """Adds correction weights to scores. It is valid while the labels and their IDs stay the same."""

    CACHE_BYTES = 2_000_000

    def __init__(self, label_ids: list[int]) -> None:
        self.label_indices = {label_id: index for index, label_id in enumerate(label_ids)}
        self.packer = _SignedVectorPacker(len(label_ids))
        capacity = self.CACHE_BYTES // (_BYTES_PER_CACHE_ENTRY + self.packer.packed_size)
        self.cache = _BoundedCache(self.pack_weights, capacity)

    def pack_weights(self, vector: _CountVector) -> int:
        """Return a term's signed weight for each label, packed."""
        return self.packer.pack_integers(
            _compute_net_weights(self.label_indices, _parse_count_vector(vector).items())
        )

    def correct_scores(
        self, scores: list[float], vectors: Iterable[_CountVector | None], unit: float
    ) -> list[float]:
        """Return `scores` plus `unit` times the weights in some vectors of the correction table."""
        weights = list(map(self.cache.__getitem__, filter(None, vectors)))
        return self.packer.add_scaled_sum(scores, unit, weights) if weights else scores


# -- The calibrated scorer

_DocumentVectors = Sequence[Iterable[Union[_CountVector, None]]]  # per view, the vector of each feature
_MAX_LOG_RELATIVE_SIZE = 3  # Beyond 20 times another's size, a label knows little more of a text.
_VERY_SHORT_TEXT_FRACTION = 0.03  # of the mean number of unigrams per document


class _CalibratedScorer:
    """The default scorer, a linear model over the sums of feature weights.

        score = log prior
              + intercept * intercept scale
              + (slope - label size penalty * log relative size) * known unigrams / length norm
              + the sum, over all views and their three sums, of coefficient * sum / length norm
              + the sum of the correction weights / sqrt(1 + the number of terms)

    A `previous` scorer of the same model passes on the cached weights that are still valid.
    """

    def __init__(
        self,
        counts: _CountStore,
        options: _Options,
        calibration: _Calibration,
        corrections: _CorrectionTable,
        previous: _CalibratedScorer | None = None,
    ) -> None:
        self.labels = counts.get_labels()
        self.label_indices = {label: index for index, label in enumerate(self.labels)}
        self.label_ids = [counts.label_ids[label] for label in self.labels]
        self.tables = counts.view_tables
        self.correction_table = corrections.table
        self.equal_priors = options.equal_priors
        self.document_counts = [counts.document_counts[label] for label in self.labels]
        self.total_document_count = max(sum(self.document_counts), 1)
        self.log_priors = _compute_log_priors(self.document_counts, options.equal_priors)
        unigram_total = sum(self.tables[_UNIGRAM_VIEW].totals.values())
        self.very_short_length = _VERY_SHORT_TEXT_FRACTION * unigram_total / self.total_document_count

        self.prepare_weights(options, previous)
        self.log_sizes = [
            min(max(math.log(size), -_MAX_LOG_RELATIVE_SIZE), _MAX_LOG_RELATIVE_SIZE)
            for size in self.weighters[_UNIGRAM_VIEW].relative_sizes.values()
        ]
        self.view_coefficients = calibration.view_coefficients
        self.label_parameters = [calibration.get_label_parameters(label) for label in self.labels]
        self.intercepts = [parameters.intercept for parameters in self.label_parameters]
        self.slopes = [
            parameters.slope - calibration.label_size_penalty * log_size
            for parameters, log_size in zip(self.label_parameters, self.log_sizes)
        ]

    def prepare_weights(self, options: _Options, previous: _CalibratedScorer | None) -> None:
        """Create the objects that compute and cache weights, or reuse those of `previous`."""
        hyperparameters = _get_hyperparameters(options)
        if previous and previous.label_ids != self.label_ids:
            previous = None
        if previous:
            self.packer: _WeightPacker = previous.packer
            self.correction_scorer: _CorrectionScorer = previous.correction_scorer
        else:
            self.packer = _WeightPacker(
                len(self.labels), hyperparameters.field_format, hyperparameters.fraction_bits
            )
            self.correction_scorer = _CorrectionScorer(self.label_ids)
        self.weighters: list[_FeatureWeighter] = []
        self.weight_caches: list[_WeightCache] = []
        for view, table in enumerate(self.tables):
            relative_sizes = _compute_relative_sizes(table, self.label_ids, hyperparameters.size_resolution)
            if previous and previous.weighters[view].relative_sizes == relative_sizes:
                weighter = previous.weighters[view]
                cache = previous.weight_caches[view]
            else:
                weighter = _FeatureWeighter(relative_sizes, options, self.packer)
                capacity = _compute_cache_bytes(table) // (_BYTES_PER_CACHE_ENTRY + self.packer.packed_size)
                cache = _BoundedCache(weighter.compute_weights, capacity)
            self.weighters.append(weighter)
            self.weight_caches.append(cache)

    def get_vectors(self, features: _DocumentFeatures) -> _DocumentVectors:
        """Look up the count vector of each feature, per view."""
        return [
            table.get_vectors(view_features) if view_features else ()
            for table, view_features in zip(self.tables, features)
        ]

    def compute_view_scores(
        self, vectors: _DocumentVectors, weight_caches: Sequence[_WeightCache] = ()
    ) -> list[_ViewScores]:
        """Sum the weights of the known features in each view. Leave-one-out passes its own caches."""
        view_scores = []
        for view_vectors, cache in zip(vectors, weight_caches or self.weight_caches):
            # This is the hot loop of prediction. A feature is unknown if it has no vector or no weights.
            weights = list(filter(None, map(cache.__getitem__, filter(None, view_vectors))))
            if not weights:
                view_scores.append(_EMPTY_VIEW_SCORES)
                continue
            # The length norm is how far such a sum varies by chance. The quadratic term is there because
            # the errors in the weights are correlated if the model has few documents.
            count = len(weights)
            length_norm = math.sqrt(1 + count + count * count / (2 * self.total_document_count))
            view_scores.append(self.packer.sum_weights(weights, 1 / length_norm))
        return view_scores

    def compute_length_terms(self, view_scores: list[_ViewScores]) -> tuple[float, float]:
        """Return the multipliers of each label's intercept and of its slope.

        The first rises from 0 towards 1 with the text's length, so that the intercept does not outweigh a
        text of one or two words. The second is the number of known unigrams over the length norm.
        """
        unigram_scores = view_scores[_UNIGRAM_VIEW]
        count = unigram_scores.feature_count
        if count == 0:
            return 0.0, 0.0
        return count / (count + self.very_short_length), count * unigram_scores.length_scale

    def combine_view_scores(self, view_scores: list[_ViewScores]) -> list[float]:
        """Return each label's score by the formula in the class docstring, without correction weights."""
        if not _has_known_features(view_scores):
            if self.equal_priors:
                return self.log_priors.copy()
            return [
                log_prior + parameters.oov_intercept
                for log_prior, parameters in zip(self.log_priors, self.label_parameters)
            ]
        intercept_scale, normalized_length = self.compute_length_terms(view_scores)
        weighted_sums = self.packer.combine_scores(view_scores, self.view_coefficients)
        unit = 1 / self.packer.RESULT_SCALE
        terms = zip(self.log_priors, self.intercepts, self.slopes, weighted_sums)
        return [
            log_prior + intercept_scale * intercept + normalized_length * slope + unit * weighted_sum
            for log_prior, intercept, slope, weighted_sum in terms
        ]

    def add_corrections(self, scores: list[float], features: _DocumentFeatures) -> list[float]:
        """Return `scores` plus the text's correction weights."""
        if self.correction_table.size == 0:
            return scores
        terms = _select_correction_terms(features)
        vectors = self.correction_table.get_vectors(terms)
        return self.correction_scorer.correct_scores(scores, vectors, _compute_correction_unit(terms))

    def compute_scores(self, features: _DocumentFeatures) -> list[float]:
        """Return each label's score."""
        view_scores = self.compute_view_scores(self.get_vectors(features))
        return self.add_corrections(self.combine_view_scores(view_scores), features)

    def compute_coverage(
        self, features: _DocumentFeatures, view_scores: list[_ViewScores], label_index: int
    ) -> float:
        """Return the fraction of a text's features, in all views, that one label has counted."""
        packed_presence = sum([scores.presence for scores in view_scores])
        presence_count = self.packer.extract_lane(packed_presence, label_index)
        return presence_count / sum(map(len, features)) if presence_count else 0.0

    def assess_features(self, features: _DocumentFeatures) -> _Assessment:
        """Return the scores, and the confidence that the counts alone support in the best label.

        So correction weights can change the predicted label, but never make a prediction confident.
        """
        vectors = [list(view_vectors) for view_vectors in self.get_vectors(features)]
        view_scores = self.compute_view_scores(vectors)
        uncorrected_scores = self.combine_view_scores(view_scores)
        scores = self.add_corrections(uncorrected_scores, features)
        label_index = _find_best_index(scores)
        robust_vectors = _select_robust_vectors(features, vectors, self.label_ids[label_index])
        robust_scores = self.combine_view_scores(self.compute_view_scores(robust_vectors))
        coverage = self.compute_coverage(features, view_scores, label_index)
        coverage_quartile = self.label_parameters[label_index].coverage_quartile
        document_count = self.document_counts[label_index]

        log_odds = _compute_log_odds(uncorrected_scores, label_index)
        log_odds = _discount_low_coverage(log_odds, coverage, coverage_quartile, len(self.labels))
        log_odds = _discount_small_sample(
            log_odds, document_count, self.total_document_count - document_count
        )
        confidence = _estimate_confidence(log_odds, _compute_log_odds(robust_scores, label_index))
        return _Assessment(scores, confidence)

    def compute_contributions(
        self, features: _DocumentFeatures, label_index: int, runner_up_index: int
    ) -> Iterator[tuple[str, float]]:
        """Yield each known feature with its contribution to the log odds between two labels."""
        view_scores = self.compute_view_scores(self.get_vectors(features))
        for view, table in enumerate(self.tables):
            length_scale = view_scores[view].length_scale
            slope_term = 0.0
            if view == _UNIGRAM_VIEW:
                slope_term = (self.slopes[label_index] - self.slopes[runner_up_index]) * length_scale
            view_features = sorted(features[view])  # Set order varies between processes.
            for feature, vector in zip(view_features, table.get_vectors(view_features)):
                if not vector:
                    continue
                feature_scores = [self.packer.sum_weights([self.weight_caches[view][vector]], length_scale)]
                differences = map(
                    sub,
                    self.packer.extract_label_scores(feature_scores, label_index),
                    self.packer.extract_label_scores(feature_scores, runner_up_index),
                )
                yield feature, slope_term + _compute_dot_product(differences, self.view_coefficients[view])

        terms = sorted(_select_correction_terms(features))
        unit = _compute_correction_unit(terms)
        for term, vector in zip(terms, self.correction_table.get_vectors(terms)):
            if vector:
                term_scores = self.correction_scorer.correct_scores([0.0] * len(self.labels), [vector], unit)
                yield term, term_scores[label_index] - term_scores[runner_up_index]


def _has_known_features(view_scores: list[_ViewScores]) -> bool:
    """Return whether any view knows a feature of the text."""
    return view_scores.count(_EMPTY_VIEW_SCORES) < len(view_scores)


def _compute_dot_product(first: Iterable[float], second: Iterable[float]) -> float:
    """Return the dot product of two vectors."""
    return math.fsum(map(mul, first, second))


# -- Confidence
# Calibrated probabilities hold only for texts like the training documents. So the confidence in a label is
# its probability after three reductions of its log odds.

_COVERAGE_EXPONENT = 1.5
_SMALL_SAMPLE_SIZE = 30  # With this many documents in the other labels, half of the prior is discounted.
_SMALL_SAMPLE_PENALTY = 4
_ROBUST_LOG_ODDS_SCALE = 5
_PUNCTUATION_AND_SPACE = " !\"#%&'()*,-./:;?@[\\]_{}"  # The space separates the tokens of a bigram.


def _select_robust_vectors(
    features: _DocumentFeatures, vectors: _DocumentVectors, label_id: int
) -> _DocumentVectors:
    """Drop the features that consist of punctuation, and those that one label has counted exactly once."""
    robust_vectors = []
    for view_features, view_vectors in zip(features, vectors):
        stripped_features = map(str.strip, view_features, repeat(_PUNCTUATION_AND_SPACE))
        word_vectors = filter(None, compress(view_vectors, stripped_features))
        robust_vectors.append([vector for vector in word_vectors if _get_count(vector, label_id) != 1])
    return robust_vectors


def _discount_low_coverage(
    log_odds: float, coverage: float, coverage_quartile: float, label_count: int
) -> float:
    """Shrink the log odds if the label has counted unusually few of the text's features.

    Such a text may be out of distribution. With two labels that is rare, so half of the log odds remain.
    Otherwise, appending random words would get any spam past the filter.
    """
    if coverage >= coverage_quartile or log_odds <= 0:
        return log_odds
    min_factor = 1 / label_count
    factor: float = (coverage / coverage_quartile) ** (_COVERAGE_EXPONENT + min_factor)
    return log_odds * max(factor, min_factor)


def _discount_small_sample(log_odds: float, label_document_count: int, other_document_count: int) -> float:
    """Lower the log odds if all other labels together have few documents."""
    # Without this discount of the prior, 20 ham and 1,000 spam messages would block 5% of ham.
    prior_log_odds = max(math.log(label_document_count / other_document_count), 0)
    prior_discount = _SMALL_SAMPLE_SIZE / (_SMALL_SAMPLE_SIZE + other_document_count)
    log_odds -= prior_log_odds * prior_discount + _SMALL_SAMPLE_PENALTY / other_document_count
    # With this cap, a confidence of 0.99 needs 8 other documents. Without it, a model of 5 ham and 5 spam
    # messages blocks up to 10% of ham.
    return min(log_odds, 2 * math.log(other_document_count + 2))


def _estimate_confidence(log_odds: float, robust_log_odds: float) -> float:
    """Convert a label's discounted log odds to the confidence that decides whether a verdict is unsure.

    Text from a single training document, such as a signature, or mere punctuation may have decided the
    label. So the log odds are capped by `robust_log_odds`, which exclude such features. Without them, the
    label needs a probability of 36% for a confidence of 0.9, and of 48% for 0.99.
    """
    capped_log_odds = min(log_odds, _ROBUST_LOG_ODDS_SCALE * (1 + robust_log_odds))
    return _compute_softmax([capped_log_odds, 0])[0]


# ---- 7. Calibration ----------------------------------------------------------------------------------------
# A model is nearly always right about documents that it has counted, so its coefficients are fitted to
# held-out examples: the view scores of documents that were not in the counts. The fit is a multinomial
# logistic regression. fit() gets its examples by leave-one-out scoring of a sample, and learn() by scoring
# each document just before counting it.
#
# Results are rounded, and depend neither on the order of fit()'s documents nor on the hash seed.

# -- Held-out examples. Model files store them, so their numbers are integers in these units.

_PERCENT = 100
_SCORE_DIFFERENCE_SCALE = 10


class _NegativeSample(NamedTuple):
    """One incorrect label of a held-out example."""

    label: _Label | None  # None if the label has since been removed
    importance_weight: int  # the number of incorrect labels that this one represents
    # For each flattened coefficient: what it multiplies for this label, minus that for the correct label.
    score_differences: Sequence[int]


class _HeldOutExample(NamedTuple):
    """The scorer's inputs for a document that was not in the counts. It contains nothing of the text."""

    label: _Label
    intercept_scale: int  # in percent
    normalized_length: int  # in percent
    coverage: int  # in percent
    negative_samples: list[_NegativeSample]  # empty if the document had no known feature


_ExamplesByLabel = Mapping[_Label, list[_HeldOutExample]]


def _sample_negative_labels(scores: list[float], label_index: int) -> Iterator[tuple[int, int]]:
    """Yield the (index, importance weight) of a few labels that represent all incorrect ones.

    Using all of many labels is slow, and using only the top ones biases the regression. So the ranking is
    cut into strata of 1, 2, 4... labels, each represented by its median. With 150 labels, this adds 1% to
    the errors.
    """
    ranking = _rank_indices(scores)
    ranking.remove(label_index)
    start = 0
    while start < len(ranking):
        stratum_size = min(start + 1, len(ranking) - start)
        yield ranking[start + (stratum_size - 1) // 2], stratum_size
        start += stratum_size


def _build_held_out_example(
    scorer: _CalibratedScorer,
    features: _DocumentFeatures,
    view_scores: list[_ViewScores],
    scores: list[float],
    label: _Label,
) -> _HeldOutExample:
    """Return the example for a document, given `view_scores` and `scores` from counts without it."""
    label_index = scorer.label_indices[label]
    intercept_scale, normalized_length = scorer.compute_length_terms(view_scores)

    def list_regression_inputs(index: int) -> list[float]:
        """Return the value that each flattened coefficient multiplies in one label's score."""
        inputs = scorer.packer.extract_label_scores(view_scores, index)
        inputs.append(-normalized_length * scorer.log_sizes[index])
        return inputs

    negative_samples = []
    if _has_known_features(view_scores):
        correct_inputs = list_regression_inputs(label_index)
        for negative_index, importance_weight in _sample_negative_labels(scores, label_index):
            differences = [
                round(_SCORE_DIFFERENCE_SCALE * (negative_input - correct_input))
                for negative_input, correct_input in zip(
                    list_regression_inputs(negative_index), correct_inputs
                )
            ]
            negative_samples.append(
                _NegativeSample(scorer.labels[negative_index], importance_weight, differences)
            )
    return _HeldOutExample(
        label=label,
        intercept_scale=round(_PERCENT * intercept_scale),
        normalized_length=round(_PERCENT * normalized_length),
        coverage=int(_PERCENT * scorer.compute_coverage(features, view_scores, label_index)),
        negative_samples=negative_samples,
    )


# -- The optimizer


def _add_scaled(vector: Iterable[float], factor: float, other: Iterable[float]) -> list[float]:
    """Return vector + factor * other."""
    return [value + factor * other_value for value, other_value in zip(vector, other)]


class _CurvaturePair(NamedTuple):
    """One past iteration of L-BFGS."""

    step: list[float]
    gradient_change: list[float]
    curvature: float  # their dot product


def _compute_search_direction(
    gradient: list[float], history: list[_CurvaturePair], initial_diagonal: list[float]
) -> list[float]:
    """Multiply `gradient` by the approximate inverse Hessian, with the two-loop recursion of L-BFGS."""
    direction = gradient
    projections = []
    for pair in reversed(history):
        projection = _compute_dot_product(pair.step, direction) / pair.curvature
        direction = _add_scaled(direction, -projection, pair.gradient_change)
        projections.append(projection)

    hessian_scale = 1.0
    if history:  # Scale the initial estimate to match the latest step.
        latest_change = history[-1].gradient_change
        scaled_change = map(mul, latest_change, initial_diagonal)
        hessian_scale = history[-1].curvature / _compute_dot_product(latest_change, scaled_change)
    direction = [value * diagonal * hessian_scale for value, diagonal in zip(direction, initial_diagonal)]

    for pair, projection in zip(history, reversed(projections)):
        correction = _compute_dot_product(pair.gradient_change, direction) / pair.curvature
        direction = _add_scaled(direction, projection - correction, pair.step)
    return direction


_MAX_ITERATION_COUNT = 100
_LOSS_TOLERANCE = 0.3  # A gain in log likelihood this small is far below its sampling noise.


def _minimize_lbfgs(
    compute_loss: Callable[[list[float]], tuple[float, list[float]]],
    point: list[float],
    initial_diagonal: list[float],
) -> list[float]:
    """Minimize a function that returns its (value, gradient), starting from `point`.

    `initial_diagonal` estimates the diagonal of the inverse Hessian.
    """
    loss, gradient = compute_loss(point)
    history: list[_CurvaturePair] = []
    for _ in range(_MAX_ITERATION_COUNT):
        direction = _compute_search_direction(gradient, history, initial_diagonal)
        if _compute_dot_product(direction, gradient) < _LOSS_TOLERANCE:
            break
        # The line search starts with a step of at most 1 on any axis, and backtracks until the loss falls.
        step_size = 1 / max(1.0, *map(abs, direction))
        while True:
            new_point = _add_scaled(point, -step_size, direction)
            new_loss, new_gradient = compute_loss(new_point)
            if new_loss <= loss or step_size <= 1e-9:
                break
            step_size /= 3
        step = [-step_size * value for value in direction]
        gradient_change = _add_scaled(new_gradient, -1, gradient)
        curvature = _compute_dot_product(step, gradient_change)
        if curvature > 0:
            history.append(_CurvaturePair(step, gradient_change, curvature))
        point, loss, gradient = new_point, new_loss, new_gradient
    return point


# -- The regression


class _RegressionParameters(NamedTuple):
    """A point of the optimizer, decoded. The last two fields have one value per label."""

    coefficients: list[float]
    centered_intercepts: list[float]
    centered_slopes: list[float]


_MIN_RELEVANT_LOG_ODDS = -6  # Most low-ranked negative samples are below this, and cannot affect the fit.
_MAX_MARGIN = 500  # math.exp() overflows above 709.
# A batch fit assumes that up to this fraction of the labels is random. A mislabelled document has a huge
# margin, and plain log loss would shrink every coefficient to reduce it: 4 spam messages among 400 ham would
# cut the spam that is blocked by over a quarter. A rate of 0.02 adds up to 3% log loss on clean data.
_MAX_LABEL_NOISE_RATE = 0.016
_LABEL_NOISE_HALF_SIZE = 150  # With this many examples of the smallest label, half of that rate applies.


class _CalibrationObjective:
    """The L2-penalized log loss of predicting each example's label against its negative samples.

    A point holds the log of each coefficient over its default, which keeps coefficients positive, then the
    centered intercepts, then the centered slopes. So the origin is the default calibration.

    The design matrix has one row per negative sample, and is stored by column. If `pilot_coefficients` from
    an earlier fit are given, the rows that they show to be irrelevant are omitted.
    """

    def __init__(
        self,
        examples: list[_HeldOutExample],
        default_coefficients: list[float],
        pilot_coefficients: list[float],
        is_online: bool,
    ) -> None:
        self.default_coefficients = default_coefficients
        self.example_count = len(examples)
        self.example_counts = Counter(example.label for example in examples)
        self.labels = sorted(self.example_counts)
        # The intercept scale and the length are correlated, which would slow the optimizer. So the slope is
        # fitted to the length's deviation from its least-squares fit on the intercept scale.
        intercept_scales = [example.intercept_scale for example in examples]
        lengths = [example.normalized_length for example in examples]
        covariance = _compute_dot_product(intercept_scales, lengths) + 1
        self.typical_length = covariance / (_compute_dot_product(intercept_scales, intercept_scales) + 1)

        self.build_design_matrix(examples, pilot_coefficients)
        # Smoothing by half an error in total keeps separable labels from getting a probability of 1.
        self.label_smoothing = 0.5 / (len(self.rows) + 1)
        self.l2_penalties = self.compute_l2_penalties(is_online)
        # Online examples are often deliberately hard cases. Treating those as noise doubles the blocked ham.
        self.noise_rate = 0.0 if is_online else self.estimate_noise_rate()

    def estimate_noise_rate(self) -> float:
        """Return the assumed fraction of random labels. It tends to 0 for a small label."""
        squared_size = min(self.example_counts.values()) ** 2
        return _MAX_LABEL_NOISE_RATE * squared_size / (squared_size + _LABEL_NOISE_HALF_SIZE**2)

    def build_design_matrix(self, examples: list[_HeldOutExample], pilot_coefficients: list[float]) -> None:
        """Set `example_indices`, `offsets`, `rows` and `columns`, which have one value per row."""
        label_indices = {label: index for index, label in enumerate(self.labels)}
        self.example_indices: list[int] = []
        self.offsets: list[float] = []
        # Each is (correct label index, negative label index, intercept scale, centered length).
        self.rows: list[tuple[int, int, float, float]] = []
        difference_rows = []
        for example_index, example in enumerate(examples):
            correct_index = label_indices[example.label]
            intercept_scale = example.intercept_scale / _PERCENT
            length = (example.normalized_length / self.typical_length - example.intercept_scale) / _PERCENT
            for label, importance_weight, differences in example.negative_samples:
                if label is None or label not in label_indices:
                    continue
                if importance_weight > 1:
                    margin = _compute_dot_product(pilot_coefficients, differences) / _SCORE_DIFFERENCE_SCALE
                    if margin + math.log(importance_weight) <= _MIN_RELEVANT_LOG_ODDS:
                        continue
                # The priors are those of the examples, so their mix of labels does not affect the fit.
                prior_ratio = self.example_counts[label] / self.example_counts[example.label]
                self.example_indices.append(example_index)
                self.offsets.append(math.log(importance_weight * prior_ratio))
                self.rows.append((correct_index, label_indices[label], intercept_scale, length))
                difference_rows.append(differences)
        # The score differences by coefficient index. All-zero columns, as of an unused view, are omitted.
        self.columns = {
            index: [difference / _SCORE_DIFFERENCE_SCALE for difference in column]
            for index, column in enumerate(zip(*difference_rows))
            if any(column)
        }

    def compute_l2_penalties(self, is_online: bool) -> list[float]:
        """Return the strength of the L2 penalty on each axis."""
        coefficient_penalties = [1.0] * len(self.default_coefficients)
        # In a batch fit with two labels, the label size penalty is collinear with the slopes and may double
        # by chance. That would be wrong once the label sizes change, so it is fixed at its default.
        if len(self.labels) == 2 and not is_online:
            coefficient_penalties[-1] = 1e4
        # With many labels the slopes are noisy. The two-label penalty adds 1% errors on news and intents.
        slope_penalty = 0.05 + 3 * (1 - 2 / len(self.labels))
        small_label_penalties = [16 / self.example_counts[label] ** 2 for label in self.labels]
        intercept_penalties = [0.3 + penalty for penalty in small_label_penalties]
        slope_penalties = [slope_penalty + penalty for penalty in small_label_penalties]
        return coefficient_penalties + intercept_penalties + slope_penalties

    def estimate_inverse_hessian(self) -> list[float]:
        """Return a diagonal estimate from typical curvatures. With a constant, fitting takes 50% longer."""
        curvatures = [0.005 * self.example_count] * len(self.default_coefficients)
        curvatures += [0.05 * self.example_counts[label] for label in self.labels]
        curvatures += [0.01 * self.example_counts[label] for label in self.labels]
        return [1 / (penalty + curvature) for penalty, curvature in zip(self.l2_penalties, curvatures)]

    def decode_point(self, point: list[float]) -> _RegressionParameters:
        """Return the parameters at a point."""
        intercepts_start = len(self.default_coefficients)
        slopes_start = intercepts_start + len(self.labels)
        return _RegressionParameters(
            [default * math.exp(value) for default, value in zip(self.default_coefficients, point)],
            point[intercepts_start:slopes_start],
            point[slopes_start:],
        )

    def compute_loss(self, point: list[float]) -> tuple[float, list[float]]:
        """Return the loss at a point, and its gradient."""
        coefficients, intercepts, slopes = self.decode_point(point)
        # A margin is the log odds of a negative sample against the correct label.
        margins = [
            offset
            + (intercepts[negative] - intercepts[correct]) * intercept_scale
            + (slopes[negative] - slopes[correct]) * length
            for offset, (correct, negative, intercept_scale, length) in zip(self.offsets, self.rows)
        ]
        for index, column in self.columns.items():
            margins = _add_scaled(margins, coefficients[index], column)
        odds = [math.exp(margin if margin < _MAX_MARGIN else _MAX_MARGIN) for margin in margins]
        # Each example's softmax denominator is the reciprocal of its correct label's probability.
        denominators = [1.0] * self.example_count
        for example_index, row_odds in zip(self.example_indices, odds):
            denominators[example_index] += row_odds
        # An example's label is either drawn from the model, or is noise and drawn uniformly.
        noise_likelihood = self.noise_rate / len(self.labels)
        likelihoods = [(1 - self.noise_rate) / denominator + noise_likelihood for denominator in denominators]
        loss = -math.fsum(map(math.log, likelihoods)) - self.label_smoothing * math.fsum(margins)

        # A residual is the derivative of the loss with respect to a margin. It is the negative label's
        # probability, times the posterior probability that the example is not noise.
        odds_factors = [
            (1 - noise_likelihood / likelihood) / denominator
            for likelihood, denominator in zip(likelihoods, denominators)
        ]
        residuals = [
            row_odds * odds_factors[example_index] - self.label_smoothing
            for example_index, row_odds in zip(self.example_indices, odds)
        ]
        gradient = self.compute_gradient(coefficients, residuals)
        penalty_gradient = list(map(mul, self.l2_penalties, point))
        penalty = _compute_dot_product(penalty_gradient, point) / 2
        return loss + penalty, list(map(add, penalty_gradient, gradient))

    def compute_gradient(self, coefficients: list[float], residuals: list[float]) -> list[float]:
        """Return the gradient of the unpenalized loss, by the chain rule from the rows' residuals."""
        coefficient_gradient = [
            coefficient * _compute_dot_product(residuals, self.columns.get(index, ()))
            for index, coefficient in enumerate(coefficients)
        ]
        intercept_gradient = [0.0] * len(self.labels)
        slope_gradient = [0.0] * len(self.labels)
        for residual, (correct, negative, intercept_scale, length) in zip(residuals, self.rows):
            intercept_gradient[negative] += residual * intercept_scale
            intercept_gradient[correct] -= residual * intercept_scale
            slope_gradient[negative] += residual * length
            slope_gradient[correct] -= residual * length
        return coefficient_gradient + intercept_gradient + slope_gradient


def _round_parameters(values: Iterable[float]) -> list[float]:
    """Round to four decimals, so that every Python saves the same bytes. Adding 0.0 turns -0.0 into 0.0."""
    return [round(value, 4) + 0.0 for value in values]


def _compute_coverage_quartile(examples: list[_HeldOutExample]) -> float:
    """Return the lower quartile of the examples' coverage."""
    coverages = sorted(example.coverage for example in examples)
    return coverages[len(coverages) // 4] / _PERCENT


def _fit_calibration(
    examples_by_label: _ExamplesByLabel, default_calibration: _Calibration, is_online: bool
) -> _Calibration | None:
    """Return the calibration that best predicts the examples, or None if they have fewer than two labels.

    `is_online` means that learn() collected the examples, while the label sizes were changing.
    """
    examples = []
    for label in sorted(examples_by_label):
        examples += [example for example in examples_by_label[label] if example.negative_samples]
    if len({example.label for example in examples}) < 2:
        return None

    # With many labels, a pilot fit on a twelfth of the examples makes the full fit three times as fast.
    stages = [examples]
    if len(examples_by_label) > 4 and len(examples) > 1_200:
        stages.insert(0, examples[::12])
    default_coefficients = default_calibration.flatten_coefficients()
    log_ratios = [0.0] * len(default_coefficients)
    coefficients: list[float] = []
    for stage_examples in stages:
        objective = _CalibrationObjective(stage_examples, default_coefficients, coefficients, is_online)
        start_point = log_ratios + [0.0] * (2 * len(objective.labels))
        point = _minimize_lbfgs(objective.compute_loss, start_point, objective.estimate_inverse_hessian())
        coefficients, centered_intercepts, centered_slopes = objective.decode_point(point)
        log_ratios = point[: len(default_coefficients)]

    label_parameters = {}
    for label, intercept, slope in zip(objective.labels, centered_intercepts, centered_slopes):
        label_examples = examples_by_label[label]
        # Estimate the label's number of out-of-vocabulary examples as if all labels had equally many
        # examples. The intercept smooths that number with a pseudocount of 4.
        oov_fraction = sum(1 for example in label_examples if not example.negative_samples) / len(
            label_examples
        )
        oov_count = oov_fraction * len(examples) / len(objective.labels)
        parameters = _LabelParameters(
            intercept=intercept - slope,
            slope=slope / objective.typical_length,
            oov_intercept=math.log1p(oov_count / 4),
            coverage_quartile=_compute_coverage_quartile(label_examples),
        )
        label_parameters[label] = _LabelParameters(*_round_parameters(parameters))
    return _Calibration.from_coefficients(_round_parameters(coefficients), label_parameters)


# -- Leave-one-out examples, for fit()

_TOKEN_SEPARATOR = "\0"
_HEADER_SEPARATOR = "\1"
_MAX_SAMPLED_DOCUMENT_SIZE = 100_000  # bytes


def _encode_tokens(tokens: _DocumentTokens) -> bytes:
    """Return tokens in a compact form, truncated to a maximum size."""
    text = _TOKEN_SEPARATOR.join(tokens.header) + _HEADER_SEPARATOR + _TOKEN_SEPARATOR.join(tokens.body)
    return _encode_utf8(text)[:_MAX_SAMPLED_DOCUMENT_SIZE]


def _decode_tokens(data: bytes) -> _DocumentTokens:
    """Return the tokens that _encode_tokens() encoded."""
    header, _, body = data.decode("utf-8", "replace").partition(_HEADER_SEPARATOR)
    return _DocumentTokens(
        header.split(_TOKEN_SEPARATOR) if header else [], body.split(_TOKEN_SEPARATOR) if body else []
    )


class _SampledDocument(NamedTuple):
    """A document of the calibration sample."""

    label: _Label
    copy_counts: list[tuple[_Label, int]]  # how often it occurs under each label
    encoded_tokens: bytes


class _BottomKSampler:
    """Samples each label's distinct documents with the lowest hashes.

    That is equivalent to a random sample, has a bounded size, and is independent of the documents' order.
    """

    # The fit depends on the misclassified examples. With more labels, fewer examples include enough of them.
    MAX_SIZE = 2_000  # per label, divided by the number of other labels; 1,000 adds 4% log loss on spam
    MIN_SIZE = 80  # per label; 40 adds 2% errors on intents
    MAX_SCORE_COUNT = 1_000_000  # Each example scores all labels, so documents times labels is bounded too.

    def __init__(self) -> None:
        # For each label and hash: the encoded tokens, and the number of copies.
        self.entries: dict[_Label, dict[int, tuple[bytes, int]]] = {}

    def get_size_per_label(self) -> int:
        """Return how many documents each label keeps. It can only shrink as labels are added."""
        label_count = len(self.entries)
        size = max(self.MAX_SIZE // (label_count - 1 or 1), self.MIN_SIZE)
        return max(min(size, self.MAX_SCORE_COUNT // label_count**2), 2)

    def add_document(self, label: _Label, tokens: _DocumentTokens) -> None:
        """Consider a document for the sample, by a hash that is the same in every process."""
        encoded_tokens = _encode_tokens(tokens)
        # Texts that differ only in their numbers are copies, unless they consist mostly of numbers.
        template = encoded_tokens.translate(None, b"0123456789N\0")
        hashed_bytes = template if 3 * len(template) > len(encoded_tokens) else encoded_tokens
        document_hash = zlib.crc32(hashed_bytes) << 32 | zlib.adler32(hashed_bytes)
        self.add_entry(label, document_hash, encoded_tokens, 1)

    def add_entry(self, label: _Label, document_hash: int, encoded_tokens: bytes, copy_count: int) -> None:
        """Add copies of a document. Of texts with equal hashes, the smallest is kept, whatever the order."""
        entries = self.entries.setdefault(label, {})
        if document_hash in entries:
            previous_tokens, previous_count = entries[document_hash]
            encoded_tokens = min(encoded_tokens, previous_tokens)
            copy_count += previous_count
        entries[document_hash] = encoded_tokens, copy_count
        if len(entries) > 2 * self.get_size_per_label():
            self.entries[label] = self.select_entries(label)

    def merge_sample(self, other: _BottomKSampler) -> None:
        """Add another sampler's documents. The result is as if one sampler had seen all of them."""
        for label, entries in other.entries.items():
            for document_hash, (encoded_tokens, copy_count) in entries.items():
                self.add_entry(label, document_hash, encoded_tokens, copy_count)

    def select_entries(self, label: _Label) -> dict[int, tuple[bytes, int]]:
        """Return the label's entries with the lowest hashes."""
        return dict(sorted(self.entries[label].items())[: self.get_size_per_label()])

    def list_documents(self) -> list[_SampledDocument]:
        """Return the sample, sorted by label and then by copy counts."""
        copy_counts: dict[int, list[tuple[_Label, int]]] = defaultdict(list)
        documents = []
        for label in sorted(self.entries):
            for document_hash, (encoded_tokens, copy_count) in self.select_entries(label).items():
                # Documents with equal hashes share this list, so later labels still extend it.
                copy_counts[document_hash].append((label, copy_count))
                documents.append(_SampledDocument(label, copy_counts[document_hash], encoded_tokens))
        return sorted(documents, key=attrgetter("label", "copy_counts"))


def _iter_leave_one_out_documents(
    sampler: _BottomKSampler, counts: _CountStore, scorer: _CalibratedScorer
) -> Iterator[tuple[_Label, _DocumentTokens, list[_WeightCache]]]:
    """Yield each sampled document with weight caches that exclude all its copies. No count is changed."""
    # A label needs a second document to be known without the first. Beyond 700 labels, even two documents
    # of each exceed MAX_SCORE_COUNT, so only the largest labels are used.
    eligible_labels = [label for label in scorer.labels if len(sampler.entries.get(label, ())) > 1]
    eligible_labels.sort(key=counts.document_counts.__getitem__, reverse=True)
    selected_labels = set(eligible_labels[: sampler.MAX_SCORE_COUNT // (2 * len(scorer.labels))])

    unscaled_caches = [
        _BoundedCache(weighter.compute_unscaled_weights, cache.capacity)
        for weighter, cache in zip(scorer.weighters, scorer.weight_caches)
    ]
    # Documents with equal copy counts have the same leave-out weights, so they share their caches.
    for copy_counts, documents in groupby(sampler.list_documents(), attrgetter("copy_counts")):
        excluded_counts = [(counts.label_ids[label], count) for label, count in copy_counts]
        weight_caches = [
            _BoundedCache(partial(weighter.compute_leave_out_weights, cache, excluded_counts), cache.capacity)
            for weighter, cache in zip(scorer.weighters, unscaled_caches)
        ]
        for document in documents:
            if document.label in selected_labels:
                yield document.label, _decode_tokens(document.encoded_tokens), weight_caches


# Most documents are clearly correct by their words alone, and their examples are very similar. Once a label
# has this many high-margin examples, they are reused for its other such documents. That saves a quarter of
# the leave-one-out time on spam.
_MAX_HIGH_MARGIN_COUNT = 250
_HIGH_MARGIN_LOG_ODDS = 2.5


def _score_leave_one_out(
    sampler: _BottomKSampler, counts: _CountStore, scorer: _CalibratedScorer, extractor: _FeatureExtractor
) -> _ExamplesByLabel:
    """Return the examples of the sampled documents, each scored as if no copy of it had been counted."""
    examples_by_label: dict[_Label, list[_HeldOutExample]] = defaultdict(list)
    high_margin_examples_by_label: dict[_Label, list[_HeldOutExample]] = defaultdict(list)
    sample_size = sampler.get_size_per_label()
    for label, tokens, weight_caches in _iter_leave_one_out_documents(sampler, counts, scorer):
        examples = examples_by_label[label]
        high_margin_examples = high_margin_examples_by_label[label]
        has_high_margin = False
        if min(sample_size, counts.document_counts[label]) > _MAX_HIGH_MARGIN_COUNT:
            word_vectors = scorer.get_vectors([{*tokens.header, *tokens.body}])
            word_scores = scorer.combine_view_scores(scorer.compute_view_scores(word_vectors, weight_caches))
            has_high_margin = (
                _compute_log_odds(word_scores, scorer.label_indices[label]) > _HIGH_MARGIN_LOG_ODDS
            )
        if has_high_margin and len(high_margin_examples) == _MAX_HIGH_MARGIN_COUNT:
            examples.append(high_margin_examples[len(examples) % _MAX_HIGH_MARGIN_COUNT])
            continue

        features = extractor.extract_features(tokens)
        view_scores = scorer.compute_view_scores(scorer.get_vectors(features), weight_caches)
        scores = scorer.combine_view_scores(view_scores)
        example = _build_held_out_example(scorer, features, view_scores, scores, label)
        examples.append(example)
        if has_high_margin:
            high_margin_examples.append(example)
    return examples_by_label


# -- Online calibration, for learn()
# The latest held-out examples are refitted periodically. The calibration in use is an average of that fit and
# the last batch fit, weighted by sample size, so a few corrections change it little.

# The weight of the default calibration. Without it, learning one label after another adds 40% log loss.
_DEFAULT_CALIBRATION_SAMPLE_SIZE = 60


class _CalibrationState(NamedTuple):
    """A model's calibrations."""

    batch: _Calibration  # the result of the last fit() or calibrate(), or else the default
    batch_example_count: int
    current: _Calibration  # the one in use


def _remap_calibration(
    calibration: _Calibration, label_mapping: Mapping[_Label, _Label], coverage_factor: float
) -> _Calibration:
    """Rename the labels in `label_mapping`, drop the others, and scale the coverage quartiles."""
    label_parameters = {}
    for label, parameters in calibration.label_parameters.items():
        if label in label_mapping:
            quartile = round(parameters.coverage_quartile * coverage_factor, 4)
            label_parameters[label_mapping[label]] = parameters._replace(coverage_quartile=quartile)
    return calibration._replace(label_parameters=label_parameters)


def _remap_calibration_state(
    state: _CalibrationState, label_mapping: Mapping[_Label, _Label], coverage_factor: float = 1
) -> _CalibrationState:
    """Apply _remap_calibration() to both calibrations. `coverage_factor` accounts for pruned counts."""
    return state._replace(
        batch=_remap_calibration(state.batch, label_mapping, coverage_factor),
        current=_remap_calibration(state.current, label_mapping, coverage_factor),
    )


def _interpolate_parameters(start: Iterable[float], end: Iterable[float], fraction: float) -> list[float]:
    """Return the rounded point at `fraction` of the way from `start` to `end`."""
    return _round_parameters(first + fraction * (last - first) for first, last in zip(start, end))


def _average_calibrations(
    batch: _Calibration, online: _Calibration, default: _Calibration, online_fraction: float
) -> _Calibration:
    """Return the weighted average of a batch calibration and an online one."""
    # People mostly correct hard cases, and those alone would shrink every coefficient. So the online fit may
    # shift weight between the coefficients, but is scaled up to a minimum total.
    batch_coefficients = batch.flatten_coefficients()
    online_coefficients = online.flatten_coefficients()
    min_total = max(1.1 * math.fsum(default.flatten_coefficients()), math.fsum(batch_coefficients))
    scale = max(1, min_total / math.fsum(online_coefficients))
    online_coefficients = [scale * coefficient for coefficient in online_coefficients]

    label_parameters = {}
    for label in batch.label_parameters | online.label_parameters:
        parameters = _interpolate_parameters(
            batch.get_label_parameters(label), online.get_label_parameters(label), online_fraction
        )
        label_parameters[label] = _LabelParameters(*parameters)
    coefficients = _interpolate_parameters(batch_coefficients, online_coefficients, online_fraction)
    return _Calibration.from_coefficients(coefficients, label_parameters)


def _fit_online_calibration(
    state: _CalibrationState,
    default_calibration: _Calibration,
    examples_by_label: _ExamplesByLabel,
    effective_sample_size: float,
) -> _Calibration:
    """Return the calibration to use, given the online examples in chronological order.

    It does not depend on `state.current`, so removing an example removes all of its effect.
    """
    calibration = state.batch
    if online_calibration := _fit_calibration(examples_by_label, default_calibration, is_online=True):
        total_sample_size = (
            effective_sample_size + state.batch_example_count + _DEFAULT_CALIBRATION_SAMPLE_SIZE
        )
        online_fraction = effective_sample_size / total_sample_size
        calibration = _average_calibrations(
            state.batch, online_calibration, default_calibration, online_fraction
        )
    # A label's coverage rises as it grows, even if no other label does, so its newer examples set it.
    label_parameters = calibration.label_parameters.copy()
    for label, examples in examples_by_label.items():
        quartile = max(
            _compute_coverage_quartile(examples[len(examples) // 2 :]),
            state.batch.get_label_parameters(label).coverage_quartile,
        )
        label_parameters[label] = calibration.get_label_parameters(label)._replace(coverage_quartile=quartile)
    return calibration._replace(label_parameters=label_parameters)


# ---- 8. Serialization --------------------------------------------------------------------------------------
# A model file is JSON with a fixed layout, which the project's docs describe in full:
#
#     {"format":"naive-bayes","version":3,"checksum":123456789,
#     "model":{...the header...},
#     "counts":[
#     {...one hash bucket of a count table...},
#     {...}
#     ],
#     "weights":[
#     {...one hash bucket of the correction table...}
#     ],
#     "log":[
#     [...the record of one learned document...]
#     ]}
#
# A loaded model keeps those lines as bytes and searches them. So a 12 MB model opens in 18 ms and 33 MB of
# memory, against 554 ms and 126 MB with json.load(). Equal models have equal bytes. Only this section
# spells the file's keys, so attributes can be renamed without changing the format. Section 12 knows just the
# signature on the first line, by which it skips model files.

_FORMAT_VERSION = 3
_FORMAT_NAME = "naive-bayes"
_FIRST_LINE_TEMPLATE = b'{"format":"naive-bayes","version":%d,"checksum":%d,\n'
_HEADER_PREFIX = b'"model":'
_LINE_END = b",\n"
_ARRAY_END = b"],\n"
_FILE_END = b"]}\n"
_ARRAY_NAMES = ["counts", "weights", "log"]  # Versions 1 and 2 have only the first.
_MAX_MODEL_SIZE = 1_000_000_000  # bytes
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"))
_JSON_DECODER = json.JSONDecoder()
_encode_json_string = json.encoder.encode_basestring

_JsonObject = dict[str, Any]


def _encode_json_line(value: object) -> bytes:
    """Return a value as one line of a model file, with sorted keys and a trailing comma."""
    return _encode_utf8(_JSON_ENCODER.encode(value)) + _LINE_END


# -- Hash buckets. A feature's bucket is its CRC-32 modulo the number of buckets, which is a power of two.
# Searching and partitioning are hot loops, so they inline _encode_utf8().

_FEATURES_PER_BUCKET = 32
_EMPTY_BUCKET = b"{},\n"


def _compute_bucket_count(feature_count: int) -> int:
    """Return the number of buckets that a table has in a model file."""
    return 1 << (feature_count // _FEATURES_PER_BUCKET).bit_length()


def _encode_bucket(vectors: Mapping[str, _CountVector]) -> bytes:
    """Return what _encode_json_line() would, a third faster. A vector has no characters to escape."""
    members = [f'{_encode_json_string(feature)}:"{vectors[feature]}"' for feature in sorted(vectors)]
    return _encode_utf8("{" + ",".join(members) + "}") + _LINE_END


def _parse_buckets(buckets: Iterable[bytes]) -> dict[str, _CountVector]:
    """Return the contents of some buckets as one dict."""
    members = [bucket[1 : -len(b"},\n")] for bucket in buckets if bucket != _EMPTY_BUCKET]
    vectors: dict[str, _CountVector] = _JSON_DECODER.raw_decode(
        "{" + b",".join(members).decode("utf-8", "surrogatepass") + "}"
    )[0]
    return vectors


def _partition_into_buckets(
    vectors: Mapping[str, _CountVector], bucket_count: int
) -> dict[int, dict[str, _CountVector]]:
    """Group features and their vectors by bucket index."""
    partitions: dict[int, dict[str, _CountVector]] = defaultdict(dict)
    for feature, vector in vectors.items():
        partitions[zlib.crc32(feature.encode("utf-8", "surrogatepass")) % bucket_count][feature] = vector
    return partitions


def _encode_buckets(chunks: Iterable[Mapping[str, _CountVector]], bucket_count: int) -> list[bytes]:
    """Serialize a table. No two of its `chunks` may have features in the same bucket."""
    buckets = [_EMPTY_BUCKET] * bucket_count
    for chunk in chunks:
        for index, vectors in _partition_into_buckets(chunk, bucket_count).items():
            buckets[index] = _encode_bucket(vectors)
    return buckets


def _rehash_buckets(buckets: list[bytes], bucket_count: int) -> list[bytes]:
    """Redistribute the contents of `buckets` into `bucket_count` buckets."""
    # Both counts are powers of two, so features move only between indices that are equal modulo the smaller.
    step = min(bucket_count, len(buckets))
    return _encode_buckets((_parse_buckets(buckets[start::step]) for start in range(step)), bucket_count)


def _search_buckets(
    buckets: list[bytes], pending_vectors: Mapping[str, _CountVector], feature: str
) -> _CountVector | None:
    """Return a feature's vector without parsing its bucket. `pending_vectors` take precedence."""
    if feature in pending_vectors:
        return pending_vectors[feature] or None
    bucket = buckets[zlib.crc32(feature.encode("utf-8", "surrogatepass")) % len(buckets)]
    # JSON escapes the quotes within a key, so with the comma before it, this can match only a whole key.
    key = f',{_encode_json_string(feature)}:"'.encode("utf-8", "surrogatepass")
    key_start = bucket.find(key)
    if key_start < 0:
        if not bucket.startswith(key[1:], 1):  # The first key follows a brace instead of a comma.
            return None
        key_start = 0
    vector_start = key_start + len(key)
    return bucket[vector_start : bucket.index(b'"', vector_start)].decode()


class _SerializedCountTable(_CountTable):
    """A count table that stays in the form of hash buckets, at about 20 bytes per feature instead of 130.

    Attributes:
        buckets: The lines of the table, as in a model file.
        pending_vectors: The new vectors of recently changed features, which override `buckets`. An empty
            vector marks a deleted feature. Serializing reads them without changing the table.
        lookup_cache: The results of recent searches.
        parsed_vectors: A parsed copy of the whole table, or None. If `may_parse` is set, it is built once
            the table has been searched so often that parsing is faster.
    """

    MAX_PENDING_COUNT = 10_000
    LOOKUP_CACHE_CAPACITY = 16_000
    BUCKETS_PER_CHUNK = 1_000
    # The table is parsed after one search per this many features, but never for just a text or two.
    FEATURES_PER_LOOKUP = 16
    MIN_LOOKUP_COUNT = 2_000

    def __init__(
        self, buckets: list[bytes], size: int, totals: Mapping[int, int], may_parse: bool = False
    ) -> None:
        super().__init__(size, totals)
        self.buckets = buckets
        self.pending_vectors: dict[str, _CountVector] = {}
        # The cache shares both containers, so they are only ever modified in place.
        search = partial(_search_buckets, self.buckets, self.pending_vectors)
        self.lookup_cache = _BoundedCache(search, self.LOOKUP_CACHE_CAPACITY)
        self.may_parse = may_parse
        self.parsed_vectors: dict[str, _CountVector] | None = None
        self.lookup_count = 0  # since the buckets were last rewritten

    def get_vectors(self, features: Collection[str]) -> Iterator[_CountVector | None]:
        if self.parsed_vectors is None:
            self.lookup_count += len(features)
            max_lookup_count = max(self.size // self.FEATURES_PER_LOOKUP, self.MIN_LOOKUP_COUNT)
            if not self.may_parse or self.lookup_count <= max_lookup_count:
                return map(self.lookup_cache.__getitem__, features)
            self.parsed_vectors = _parse_buckets(self.iter_buckets())
        return map(self.parsed_vectors.get, features)

    def iter_buckets(self) -> Iterator[bytes]:
        """Yield each bucket with its pending vectors applied."""
        partitions = _partition_into_buckets(self.pending_vectors, len(self.buckets))
        for index, bucket in enumerate(self.buckets):
            if index not in partitions:
                yield bucket
                continue
            vectors = _parse_buckets([bucket])
            for feature, vector in partitions.pop(index).items():
                if vector:
                    vectors[feature] = vector
                else:
                    vectors.pop(feature, None)
            yield _encode_bucket(vectors)

    def iter_chunks(self) -> Iterator[Mapping[str, _CountVector]]:
        buckets = self.iter_buckets()
        while chunk := list(islice(buckets, self.BUCKETS_PER_CHUNK)):
            yield _parse_buckets(chunk)

    def store_changes(self, changes: Mapping[str, _CountVector]) -> None:
        if len(self.pending_vectors) + len(changes) > self.MAX_PENDING_COUNT:
            self.rewrite_buckets(changes)
            return
        for (feature, change), old_vector in zip(changes.items(), self.get_vectors(changes)):
            new_vector = _add_count_vectors(old_vector, change)
            self.pending_vectors[feature] = new_vector
            if feature in self.lookup_cache:
                self.lookup_cache[feature] = new_vector or None
            if not old_vector:
                self.size += 1
            elif not new_vector:
                self.size -= 1
        if self.parsed_vectors is not None:
            _add_vectors_to_dict(self.parsed_vectors, changes)

    def rewrite_buckets(self, changes: Mapping[str, _CountVector]) -> None:
        """Write the pending vectors into the buckets, and then add `changes` to them."""
        if self.pending_vectors:
            for index, bucket in enumerate(self.iter_buckets()):
                self.buckets[index] = bucket
            self.pending_vectors.clear()
        self.lookup_cache.clear()
        self.parsed_vectors = None
        self.lookup_count = 0
        # A search scans a whole bucket, so buckets must stay short.
        bucket_count = _compute_bucket_count(self.size + len(changes))
        if bucket_count > 2 * len(self.buckets):
            self.buckets[:] = _rehash_buckets(self.buckets, bucket_count)
        for index, bucket_changes in _partition_into_buckets(changes, len(self.buckets)).items():
            vectors = _parse_buckets([self.buckets[index]])
            self.size -= len(vectors)
            _add_vectors_to_dict(vectors, bucket_changes)
            self.size += len(vectors)
            self.buckets[index] = _encode_bucket(vectors)

    def count_features_with_suffix(self, suffix: str) -> int:
        key_end = _encode_utf8(f'{suffix}":"')
        return sum(bucket.count(key_end) for bucket in self.iter_buckets())

    def get_in_memory_size(self) -> int:
        return len(self.parsed_vectors or ())

    def copy(self) -> _CountTable:
        table = _SerializedCountTable(self.buckets.copy(), self.size, self.totals, self.may_parse)
        table.pending_vectors.update(self.pending_vectors)
        return table

    def create_empty(self) -> _CountTable:
        return _SerializedCountTable([_EMPTY_BUCKET] * len(self.buckets), 0, {})


def _encode_table(table: _CountTable) -> Iterable[bytes]:
    """Return the buckets that `table` has in a model file."""
    bucket_count = _compute_bucket_count(table.size)
    if not isinstance(table, _SerializedCountTable):
        return _encode_buckets(table.iter_chunks(), bucket_count)
    if len(table.buckets) != bucket_count:
        return _rehash_buckets(list(table.iter_buckets()), bucket_count)
    return table.iter_buckets()


def _compact_table(table: _CountTable) -> _CountTable:
    """Return `table` in serialized form, which takes a sixth of the memory."""
    if isinstance(table, _SerializedCountTable):
        return table
    return _SerializedCountTable(list(_encode_table(table)), table.size, table.totals)


# -- The learning log


class _WeightUpdate(NamedTuple):
    """What one document added to the correction weights of each of its terms."""

    incorrect_id: int  # the label that lost the weight
    weight: int


class _LearningRecord(NamedTuple):
    """What learning one document did, apart from counting it. All labels in it are label IDs."""

    label_id: int
    document_hash: str  # of its features; empty in a record that was migrated from version 2
    is_correct: bool | None  # whether the model predicted its label; None if that is unknown
    update: _WeightUpdate | None = None
    example: _HeldOutExample | None = None
    sample_weight: float = 0.0  # of the example
    triggered_refit: bool = False  # whether the online calibration was refitted on the records up to this one

    def copy_without_example(self) -> _LearningRecord:
        """Return this record without its part in the online calibration."""
        return self._replace(example=None, sample_weight=0.0, triggered_refit=False)


def _remap_example(example: _HeldOutExample, label_mapping: Mapping[Any, _Label]) -> _HeldOutExample:
    """Translate the labels of an example. A negative label that is dropped or merged becomes None."""
    label = label_mapping[example.label]
    negative_samples = []
    for negative_label, importance_weight, score_differences in example.negative_samples:
        new_label = label_mapping.get(negative_label)
        negative_samples.append(
            _NegativeSample(None if new_label == label else new_label, importance_weight, score_differences)
        )
    return example._replace(label=label, negative_samples=negative_samples)


def _encode_record(record: _LearningRecord) -> bytes:
    """Return a record as one line of a model file."""
    encoded_example = None
    if example := record.example:
        encoded_example = [
            example.intercept_scale,
            example.normalized_length,
            example.coverage,
            example.negative_samples,
        ]
    return _encode_json_line(
        [
            record.label_id,
            record.document_hash,
            record.is_correct,
            record.update,
            encoded_example,
            record.sample_weight,
            record.triggered_refit,
        ]
    )


def _decode_record(line: bytes) -> _LearningRecord:
    """Invert _encode_record()."""
    fields = json.loads(line.removesuffix(_LINE_END))
    label_id, document_hash, is_correct, update, example, sample_weight, triggered_refit = fields
    if update:
        update = _WeightUpdate(*update)
    if example:
        intercept_scale, length, coverage, samples = example
        negative_samples = [_NegativeSample(*sample) for sample in samples]
        example = _HeldOutExample(label_id, intercept_scale, length, coverage, negative_samples)
    return _LearningRecord(
        label_id, document_hash, is_correct, update, example, sample_weight, triggered_refit
    )


_REFIT_RECORD_END = b"true]" + _LINE_END  # An encoded record ends with `triggered_refit`.


def _peek_label_id(line: bytes) -> int:
    """Return the label ID of an encoded record, without decoding the rest."""
    return int(line[1 : line.index(b",")])


class _LearningLog:
    """The records of the learned documents, oldest first. They stay encoded until they are needed.

    The online calibration is a function of this log, so removing a document's record undoes its effect. To
    bound the size, a record that is older than MAX_AGE loses its example, and is kept only for an update.

    Attributes:
        lines: The encoded records, by sequence number.
        effective_sample_size: The sum of their sample weights.
        pending_example_count: The number of examples since the last refit.
        needs_refit: Whether the calibration in use does not reflect the records yet.
    """

    MAX_AGE = 20_000  # documents

    def __init__(
        self, lines: Iterable[bytes] = (), effective_sample_size: float = 0.0, pending_example_count: int = 0
    ) -> None:
        self.lines = dict(enumerate(lines))
        self.effective_sample_size = effective_sample_size
        self.pending_example_count = pending_example_count
        self.needs_refit = False

    def add_sample_weight(self, change: float) -> None:
        """Adjust `effective_sample_size`. Weights have four decimals, so rounding makes the sum exact."""
        self.effective_sample_size = round(self.effective_sample_size + change, 4) + 0.0

    def append_record(self, record: _LearningRecord) -> None:
        """Add a record, and expire the one that becomes too old."""
        sequence_number = next(reversed(self.lines), -1) + 1
        self.lines[sequence_number] = _encode_record(record)
        self.add_sample_weight(record.sample_weight)
        if record.triggered_refit:
            self.pending_example_count = 0
        elif record.example:
            self.pending_example_count += 1
        expired_number = sequence_number - self.MAX_AGE
        if expired_number in self.lines:
            expired_record = _decode_record(self.lines[expired_number])
            self.add_sample_weight(-expired_record.sample_weight)
            if expired_record.update:
                self.lines[expired_number] = _encode_record(expired_record.copy_without_example())
            else:
                del self.lines[expired_number]

    def pop_record(self, label_id: int, document_hash: str) -> _LearningRecord | None:
        """Remove and return the latest record of a document under a label, if there is any."""
        prefix = f'[{label_id},"{document_hash}"'.encode()
        is_pending = True  # until the scan reaches the record that triggered the last refit
        for sequence_number, line in reversed(self.lines.items()):
            is_pending = is_pending and not line.endswith(_REFIT_RECORD_END)
            if not line.startswith(prefix):
                continue
            del self.lines[sequence_number]
            record = _decode_record(line)
            self.add_sample_weight(-record.sample_weight)
            if is_pending and record.example:
                self.pending_example_count -= 1
            elif record.example or record.triggered_refit:
                self.needs_refit = True
            return record
        return None

    def iter_latest_records(self, skipped_label_ids: Container[int] = ()) -> Iterator[_LearningRecord]:
        """Yield the records, newest first. The caller may add to `skipped_label_ids` while iterating."""
        for line in reversed(self.lines.values()):
            if _peek_label_id(line) not in skipped_label_ids:
                yield _decode_record(line)

    def measure_latest_run(self, max_length: int) -> tuple[int | None, int]:
        """Return the label ID of the latest record, and how many consecutive records have it."""
        latest_lines = islice(reversed(self.lines.values()), max_length)
        for label_id, run in groupby(latest_lines, _peek_label_id):
            return label_id, len(list(run))
        return None, 0

    def transform_records(
        self, transform: Callable[[_LearningRecord], _LearningRecord | None]
    ) -> _LearningLog:
        """Return a new log with the result of `transform` for each record, unless that is None."""
        log = _LearningLog()
        for line in self.lines.values():
            if record := transform(_decode_record(line)):
                log.append_record(record)
        return log

    def copy(self) -> _LearningLog:
        """Return an independent log with the same records."""
        return _LearningLog(self.lines.values(), self.effective_sample_size, self.pending_example_count)


def _remap_record(id_mapping: Mapping[int, int], record: _LearningRecord) -> _LearningRecord | None:
    """Replace the label IDs of a record, and drop whatever refers to a label that is not in `id_mapping`."""
    if record.label_id not in id_mapping:
        return None
    label_id = id_mapping[record.label_id]
    update = None
    if record.update:
        incorrect_id = id_mapping.get(record.update.incorrect_id)
        if incorrect_id is not None and incorrect_id != label_id:
            update = record.update._replace(incorrect_id=incorrect_id)
    example = _remap_example(record.example, id_mapping) if record.example else None
    return record._replace(label_id=label_id, update=update, example=example)


# -- Encoding. In a file, a label's ID is its index in the sorted labels.


class _ModelData(NamedTuple):
    """Everything that a model file holds. `corrections` and `log` use the label IDs of `counts`."""

    options: _Options
    counts: _CountStore
    corrections: _CorrectionTable
    log: _LearningLog
    calibrations: _CalibrationState


def _replace_counts(
    data: _ModelData, counts: _CountStore, label_mapping: Mapping[_Label, _Label]
) -> _ModelData:
    """Return `data` with new counts, and with its correction weights and log in their label IDs."""
    id_mapping = {}
    for label, label_id in data.counts.label_ids.items():
        if label in label_mapping:
            id_mapping[label_id] = counts.label_ids[label_mapping[label]]
    corrections = data.corrections.remap_labels(id_mapping)
    log = data.log.transform_records(partial(_remap_record, id_mapping))
    return data._replace(counts=counts, corrections=corrections, log=log)


def _encode_options(options: _Options) -> _JsonObject:
    """Return the options as a file has them. A custom tokenizer cannot be saved."""
    return {
        "alpha": options.alpha,
        "classic": options.classic,
        "equal_priors": options.equal_priors,
        "pairs": options.pairs,
        "stemming": options.stemming,
        "stopwords": options.stopwords,
        "threshold": options.threshold,
        "views": options.views,
    }


def _encode_calibration(calibration: _Calibration, labels: list[_Label]) -> _JsonObject:
    """Return a calibration as a file has it."""
    label_parameters = [calibration.get_label_parameters(label) for label in labels]
    return {
        "temperatures": calibration.flatten_coefficients(),
        "offsets": [
            [parameters.intercept, parameters.slope, parameters.oov_intercept]
            for parameters in label_parameters
        ],
        "usual": [parameters.coverage_quartile for parameters in label_parameters],
    }


def _encode_header(data: _ModelData) -> _JsonObject:
    """Return the value of a file's "model" key. `data.counts` must have canonical label IDs."""
    options, counts, corrections, log, calibrations = data
    labels = counts.get_labels()
    label_ids = counts.label_ids
    return {
        "options": _encode_options(options),
        "custom_tokenizer": options.tokenizer is not None,
        "labels": [{"label": label, "documents": counts.document_counts[label]} for label in labels],
        "tables": [
            {"size": table.size, "totals": [table.totals[label_ids[label]] for label in labels]}
            for table in counts.get_all_tables()
        ],
        "corrections": counts.update_checksum,
        "pruned": counts.is_pruned,
        "current": _encode_calibration(calibrations.current, labels),
        "fitted": _encode_calibration(calibrations.batch, labels),
        "fitted_on": calibrations.batch_example_count,
        "worth": log.effective_sample_size,
        "waiting": log.pending_example_count,
        "weights": {
            "size": corrections.table.size,
            "totals": sorted(item for item in corrections.table.totals.items() if item[1] > 0),
        },
    }


def _serialize_body(header: object, arrays: Mapping[str, Iterable[bytes]]) -> list[bytes]:
    """Return the lines after a file's first line, which are what its checksum covers."""
    lines = [_HEADER_PREFIX + _encode_json_line(header)]
    for name, items in arrays.items():
        lines.append(f'"{name}":[\n'.encode())
        lines += items
        if lines[-1].endswith(_LINE_END):  # JSON allows no comma after the last item.
            lines[-1] = lines[-1].removesuffix(_LINE_END) + b"\n"
        lines.append(_ARRAY_END)
    lines[-1] = _FILE_END
    return lines


def _compute_checksum(lines: list[bytes]) -> int:
    """Return the CRC-32 of the concatenated lines. Joining a few at a time is fast and needs no copy."""
    checksum = 0
    for start in range(0, len(lines), 256):
        checksum = zlib.crc32(b"".join(lines[start : start + 256]), checksum)
    return checksum


def _encode_model(data: _ModelData) -> list[bytes]:
    """Return the lines of a model file."""
    if not data.counts.has_canonical_ids():
        # Renumber the labels, so that the bytes do not depend on the order in which they were added.
        label_mapping = {label: label for label in data.counts.label_ids}
        data = _replace_counts(data, _combine_count_stores([data.counts], label_mapping), label_mapping)
    arrays = {
        "counts": chain.from_iterable(_encode_table(table) for table in data.counts.get_all_tables()),
        "weights": _encode_table(data.corrections.table),
        "log": data.log.lines.values(),
    }
    body = _serialize_body(_encode_header(data), arrays)
    lines = [_FIRST_LINE_TEMPLATE % (_FORMAT_VERSION, _compute_checksum(body)), *body]
    if sum(map(len, lines)) > _MAX_MODEL_SIZE:
        raise NaiveBayesError(f"the model exceeds the limit of {_MAX_MODEL_SIZE // 10**9} GB; prune it")
    return lines


# -- Decoding

# A model with fewer features than this may be parsed whole. They take about 40 MB in dicts.
_MAX_PARSED_FEATURE_COUNT = 400_000


@contextmanager
def _convert_decoding_errors(source_name: str) -> Iterator[None]:
    """Report any failure to interpret a model file as a damaged file."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise NaiveBayesError(
            f"{source_name}: not a naive-bayes model, or one that was truncated or edited;"
            " restore it or train again"
        ) from error


def _canonicalize_json(data: bytes) -> tuple[int, list[bytes]]:
    """Return the version and the original body of a model file that an editor or git has reformatted."""
    if f'"{_FORMAT_NAME}"'.encode() not in data:
        raise ValueError("the format name is missing")
    document = json.loads(data)
    version = document["version"]
    if version > _FORMAT_VERSION:
        return version, []
    arrays = {name: map(_encode_json_line, document.pop(name)) for name in _ARRAY_NAMES if name in document}
    body = _serialize_body(document.pop("model"), arrays)
    if document != {"format": _FORMAT_NAME, "version": version, "checksum": _compute_checksum(body)}:
        raise ValueError("the checksum does not match")
    return version, body


def _read_verified_body(stream: BinaryIO) -> tuple[int, list[bytes]]:
    """Return a model file's version and the lines after its first, if the checksum matches."""
    first_line = stream.readline(_MAX_TEXT_LENGTH)
    if not first_line.removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
        raise ValueError("the file is not a JSON object")
    body = stream.readlines()
    checksum = _compute_checksum(body)
    for version in range(1, _FORMAT_VERSION + 1):
        if first_line == _FIRST_LINE_TEMPLATE % (version, checksum):
            return version, body
    return _canonicalize_json(first_line + b"".join(body))


def _split_body(body: list[bytes]) -> tuple[_JsonObject, dict[str, list[bytes]]]:
    """Return the header and the arrays that _serialize_body() was given."""
    header_line, *lines = body
    lines[-1] = _ARRAY_END
    arrays = {}
    for name in _ARRAY_NAMES:
        if not lines:
            break
        end = lines.index(_ARRAY_END)
        items = lines[1:end]  # The first line holds the array's name.
        if items:
            items[-1] = items[-1].removesuffix(b"\n") + _LINE_END
        arrays[name] = items
        del lines[: end + 1]
    return json.loads(header_line.removeprefix(_HEADER_PREFIX).removesuffix(_LINE_END)), arrays


def _migrate_version_1(header: _JsonObject, arrays: dict[str, list[bytes]]) -> None:
    """Convert a file's header and arrays to version 2, in place.

    Version 1 had a single view, and no presence sum, label size penalty, examples or message index.
    """
    label_entries = header["labels"]
    offsets = [entry["offsets"] for entry in label_entries]
    calibration = {"temperatures": [*header["temperatures"], 0.0, 0.0], "offsets": offsets, "familiar": 0}
    was_calibrated = any(any(label_offsets) for label_offsets in offsets)
    sample_size = min(sum(entry["documents"] for entry in label_entries), 2_000)
    header["options"]["views"] = False
    header["tables"] = [
        {"size": header["vocabulary"], "totals": [entry["tokens"] for entry in label_entries]},
        {"size": 0, "totals": []},
    ]
    header.update(current=calibration, fitted=calibration, fitted_on=sample_size if was_calibrated else 0)
    header.update(worth=0, waiting=0, trials=[], recent=[])
    arrays["counts"].append(_EMPTY_BUCKET)


def _migrate_version_2(header: _JsonObject, arrays: dict[str, list[bytes]]) -> None:
    """Convert a file's header and arrays to version 3, in place.

    Version 2 had no correction weights. Its latest examples and results were lists without document hashes,
    so their effect cannot be undone. The calibration in use therefore becomes the batch calibration, with
    their sample size. A version-2 file may also have one coverage quartile for all labels.
    """
    calibration = header["current"]
    calibration.setdefault("usual", [calibration["familiar"]] * len(header["labels"]))
    records = []
    for label_id, intercept_scale, length, coverage, *sample_columns in header["trials"]:
        negative_samples = [_NegativeSample(*sample) for sample in zip(*sample_columns)]
        example = _HeldOutExample(label_id, intercept_scale, length, coverage, negative_samples)
        records.append(_LearningRecord(label_id, document_hash="", is_correct=None, example=example))
    for label_id, is_correct in header["recent"]:
        records.append(_LearningRecord(label_id, document_hash="", is_correct=is_correct))
    header.update(fitted=calibration, fitted_on=header["fitted_on"] + round(header["worth"]), worth=0.0)
    header.update(weights={"size": 0, "totals": []})
    arrays.update(weights=[_EMPTY_BUCKET], log=[_encode_record(record) for record in records])


def _decode_counts(header: _JsonObject, buckets: Iterator[bytes]) -> _CountStore:
    """Return the counts of a model file. The checksum rules out damage, so the buckets are not validated."""
    may_parse = sum(entry["size"] for entry in header["tables"]) < _MAX_PARSED_FEATURE_COUNT
    tables: list[_CountTable] = []
    for entry in header["tables"]:
        table_buckets = list(islice(buckets, _compute_bucket_count(entry["size"])))
        totals = dict(enumerate(entry["totals"]))
        tables.append(_SerializedCountTable(table_buckets, entry["size"], totals, may_parse))
    *view_tables, message_table = tables
    counts = _CountStore(view_tables, message_table)
    for entry in header["labels"]:
        label = _validate_label(entry["label"])  # It will be printed, so it must have no control characters.
        counts.register_label(label)
        counts.document_counts[label] = entry["documents"]
    counts.update_checksum = header["corrections"]
    counts.is_pruned = header["pruned"]
    return counts


def _decode_calibration(encoded: _JsonObject, labels: list[_Label]) -> _Calibration:
    """Invert _encode_calibration()."""
    label_parameters = {}
    for label, (intercept, slope, oov_intercept), quartile in zip(
        labels, encoded["offsets"], encoded["usual"]
    ):
        label_parameters[label] = _LabelParameters(intercept, slope, oov_intercept, quartile)
    return _Calibration.from_coefficients(encoded["temperatures"], label_parameters)


def _decode_data(
    header: _JsonObject, arrays: dict[str, list[bytes]], tokenizer: _Tokenizer | None
) -> _ModelData:
    """Return the model in a header and arrays of the current version."""
    counts = _decode_counts(header, iter(arrays["counts"]))
    labels = list(counts.label_ids)
    weight_count = header["weights"]["size"]
    weight_table = _SerializedCountTable(
        arrays["weights"],
        weight_count,
        dict(header["weights"]["totals"]),
        may_parse=weight_count < _MAX_PARSED_FEATURE_COUNT,
    )
    return _ModelData(
        options=_validate_options({**header["options"], "tokenizer": tokenizer}),
        counts=counts,
        corrections=_CorrectionTable(weight_table),
        log=_LearningLog(arrays["log"], header["worth"], header["waiting"]),
        calibrations=_CalibrationState(
            batch=_decode_calibration(header["fitted"], labels),
            batch_example_count=header["fitted_on"],
            current=_decode_calibration(header["current"], labels),
        ),
    )


def _decode_model(stream: BinaryIO, size: int, source_name: str, tokenizer: _Tokenizer | None) -> _ModelData:
    """Read a model file of `size` bytes, in any released version. `source_name` is for error messages."""
    if size > _MAX_MODEL_SIZE:
        raise NaiveBayesError(
            f"{source_name}: exceeds the limit of {_MAX_MODEL_SIZE // 10**9} GB for a model"
        )
    with _convert_decoding_errors(source_name):
        version, body = _read_verified_body(stream)
    if version > _FORMAT_VERSION:
        raise NaiveBayesError(
            f"{source_name}: format version {version} needs a newer naive_bayes.py; upgrade it"
        )
    with _convert_decoding_errors(source_name):
        header, arrays = _split_body(body)
        if version <= 1:
            _migrate_version_1(header, arrays)
        if version <= 2:
            _migrate_version_2(header, arrays)
        data = _decode_data(header, arrays, tokenizer)
        needs_tokenizer = header["custom_tokenizer"]
    if needs_tokenizer and tokenizer is None:
        raise NaiveBayesError(f"{source_name}: made with a custom tokenizer; use load(path, tokenizer=...)")
    if tokenizer is not None and not needs_tokenizer:
        raise NaiveBayesError(f"{source_name}: made with the built-in tokenizer; load it without another")
    return data


# ---- 9. System ---------------------------------------------------------------------------------------------
# File permissions, atomic writes, a lock and worker processes. Nothing here reads a model's contents.
# A file is replaced whole or not at all, so only writers need the lock.

# -- Permissions. A model contains words from its sources, so it must not be more readable than they are.

_DEFAULT_FILE_MODE = 0o666
_PRIVATE_FILE_MODE = 0o600


class _FilePermissions(NamedTuple):
    """What determines who can read a file."""

    directory: str  # the real path of the directory that contains it
    mode: int  # its read and write bits; the owner's are always set


def _read_permissions(path: _Path) -> _FilePermissions:
    """Return the permissions of the file at `path`."""
    mode = _DEFAULT_FILE_MODE
    with suppress(OSError):  # A mail client may have moved the file. The code that reads it handles that.
        mode &= os.stat(path).st_mode | _PRIVATE_FILE_MODE
    return _FilePermissions(os.path.dirname(os.path.realpath(path)), mode)


def _get_ancestor_directories(directory: str) -> set[str]:
    """Return `directory` and all directories above it."""
    ancestors = set()
    while directory not in ancestors:
        ancestors.add(directory)
        directory = os.path.dirname(directory)
    return ancestors


def _compute_directory_mode(directory: str) -> int:
    """Return the most permissive mode that a file in `directory` can effectively have."""
    try:
        directory_mode = os.stat(directory).st_mode
    except OSError:
        return _DEFAULT_FILE_MODE
    mode = _PRIVATE_FILE_MODE
    if directory_mode & stat.S_IXGRP:
        mode |= directory_mode & (stat.S_IRGRP | stat.S_IWGRP)
    if directory_mode & stat.S_IXOTH:
        mode |= directory_mode & (stat.S_IROTH | stat.S_IWOTH)
    return mode


def _compute_output_mode(sources: Iterable[_FilePermissions], output_path: _Path) -> int:
    """Return the mode with which the file at `output_path` is no more readable than any of `sources`.

    Mail is often protected only by a directory, so those above a source count unless they enclose the output.
    """
    output_ancestors = _get_ancestor_directories(_read_permissions(output_path).directory)
    mode = _DEFAULT_FILE_MODE
    for source in sources:
        mode &= source.mode
        for directory in _get_ancestor_directories(source.directory) - output_ancestors:
            mode &= _compute_directory_mode(directory)
    return mode


# -- The steps that differ between Windows and POSIX


def _retry_on_permission_error(function: Callable[[], _Result]) -> _Result:
    """Call `function`. Retry on Windows, which cannot replace an open file or open one being replaced."""
    retry_count = 100 if sys.platform == "win32" else 0
    for _ in range(retry_count):
        with suppress(PermissionError):
            return function()
        time.sleep(0.05)
    return function()


if sys.platform == "win32":

    def _replace_file(source_path: str, target_path: str) -> None:
        """Rename a file over another."""
        _retry_on_permission_error(partial(os.replace, source_path, target_path))

    def _try_acquire_lock(descriptor: int, lock_path: str, blocking: bool) -> bool:
        """Lock an open lock file, and return whether that succeeded. If `blocking`, a failure sleeps."""
        import msvcrt

        with suppress(PermissionError):
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            return True
        if blocking:
            time.sleep(0.02)
        return False

    def _release_lock(descriptor: int, lock_path: str, owner_pid: int) -> None:
        """Unlock a lock file. Windows cannot remove an open file, so it remains."""
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:

    def _replace_file(source_path: str, target_path: str) -> None:
        """Rename a file over another, and sync the directory so that the rename survives a power failure."""
        os.replace(source_path, target_path)
        with suppress(OSError):
            directory_descriptor = os.open(os.path.dirname(target_path), os.O_RDONLY)
            try:
                os.fsync(directory_descriptor)
            finally:
                os.close(directory_descriptor)

    def _try_acquire_lock(descriptor: int, lock_path: str, blocking: bool) -> bool:
        """Lock an open lock file, and return whether that succeeded."""
        import fcntl

        with suppress(OSError):
            os.fchmod(descriptor, _DEFAULT_FILE_MODE)  # Every user who may write the file must lock it.
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous owner may have removed the file that this descriptor refers to.
            return os.path.samestat(os.fstat(descriptor), os.stat(lock_path))
        return False

    def _release_lock(descriptor: int, lock_path: str, owner_pid: int) -> None:
        """Remove and unlock a lock file, except in a forked child, which only inherited the lock."""
        import fcntl

        if os.getpid() != owner_pid:
            return
        with suppress(OSError):
            os.remove(lock_path)
        with suppress(OSError):  # A network file system may report the removed file as stale.
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing alone would leave the lock with a forked child.


# -- Locking


def _build_sidecar_path(path: str, suffix: str) -> str:
    """Return the path of a hidden file next to `path`, such as .model.json.lock."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name}.{suffix}")


def _close_descriptor(descriptor: int) -> None:
    """Close a lock file. Nothing was written to it, so an error loses no data."""
    with suppress(OSError):
        os.close(descriptor)


def _acquire_lock(lock_path: str, on_wait: Callable[[], object] | None) -> ExitStack:
    """Wait for a lock file, and return the context manager that releases it."""
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    is_waiting = False
    while True:
        with ExitStack() as stack:
            descriptor = os.open(lock_path, flags, _DEFAULT_FILE_MODE)
            stack.callback(_close_descriptor, descriptor)
            if _try_acquire_lock(descriptor, lock_path, blocking=is_waiting):
                stack.callback(_release_lock, descriptor, lock_path, os.getpid())
                return stack.pop_all()
        if on_wait and not is_waiting:
            on_wait()
        is_waiting = True


_ACQUIRED_LOCKS: set[tuple[int, int, str]] = set()  # (process ID, thread ID, real path)


@contextmanager
def _lock_file(path: _Path, on_wait: Callable[[], object] | None = None) -> Iterator[str]:
    """Exclude other writers of `path`, and yield its real path. The lock is reentrant within a thread.

    The lock is on a sidecar file, because saving replaces `path`. It is released if the process dies.
    """
    with ExitStack() as stack:
        with _convert_os_errors(path, "write"):
            real_path = os.path.realpath(path)
            if os.path.exists(real_path) and not os.path.isfile(real_path):
                raise NaiveBayesError(f"{path}: not a regular file; specify a file for the model")
            lock_key = (os.getpid(), get_ident(), real_path)
            if lock_key not in _ACQUIRED_LOCKS:
                stack.enter_context(_acquire_lock(_build_sidecar_path(real_path, "lock"), on_wait))
                stack.callback(_ACQUIRED_LOCKS.discard, lock_key)
                _ACQUIRED_LOCKS.add(lock_key)
        yield real_path


# -- Atomic writes

# A temporary file is named .NAME.naive-bayes-tmp- and random hexadecimal digits, which no user's file is.
_TEMPORARY_FILE_SUFFIX = "naive-bayes-tmp-"
_RANDOM_BYTE_COUNT = 4


def _remove_stale_temporary_files(path_prefix: str) -> None:
    """Remove the temporary files of earlier writes that were killed."""
    pattern = re.compile(re.escape(path_prefix) + "[0-9a-f]{2}" * _RANDOM_BYTE_COUNT)
    with suppress(OSError):
        for entry in os.scandir(os.path.dirname(path_prefix)):
            if pattern.fullmatch(entry.path):
                os.remove(entry)


def _inherit_permissions(descriptor: int, old_status: os.stat_result, max_mode: int) -> None:
    """Give a new file the owner, group and mode of the one that it replaces, as far as that is allowed.

    A world-readable mode is usually a default and not a choice, so it is restricted to a private `max_mode`.
    """
    if sys.platform == "win32":
        return
    with suppress(OSError):
        os.fchown(descriptor, -1, old_status.st_gid)
    with suppress(OSError):
        os.fchown(descriptor, old_status.st_uid, -1)
    mode = stat.S_IMODE(old_status.st_mode)
    if mode & stat.S_IROTH and not max_mode & stat.S_IROTH:
        mode &= max_mode
    with suppress(OSError):  # Some file systems have no modes. The file then stays private.
        os.fchmod(descriptor, mode)


def _write_atomically(path: str, lines: Iterable[bytes], max_mode: int) -> None:
    """Write a temporary file, and rename it to `path`. A new file gets at most `max_mode`."""
    old_status = os.stat(path) if os.path.exists(path) else None
    # The mode is checked too, because os.access() allows root to write any file.
    if old_status and not (old_status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError("it is read-only; make it writable, or save to another file")
    path_prefix = _build_sidecar_path(path, _TEMPORARY_FILE_SUFFIX)
    _remove_stale_temporary_files(path_prefix)
    # On a network file system the lock may not exclude other machines. With unique names, a concurrent write
    # can fail because its file was removed as stale, but two writes can never mix.
    temporary_path = path_prefix + os.urandom(_RANDOM_BYTE_COUNT).hex()
    opener = partial(os.open, mode=_PRIVATE_FILE_MODE if old_status else max_mode)
    try:
        with open(temporary_path, "xb", opener=opener) as file:
            if old_status:
                _inherit_permissions(file.fileno(), old_status, max_mode)
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        _replace_file(temporary_path, path)
    finally:
        with suppress(OSError):
            os.remove(temporary_path)


# -- Write conflicts


class _FileFingerprint(NamedTuple):
    """Identifies one version of a file whose first line contains a checksum."""

    first_line: bytes
    size: int


def _read_fingerprint(file: BinaryIO) -> _FileFingerprint:
    """Return the fingerprint of a newly opened file, without consuming any of it."""
    first_line = cast(io.BufferedReader, file).peek(100)[:100].partition(b"\n")[0]
    return _FileFingerprint(first_line, os.fstat(file.fileno()).st_size)


class _FileTracker:
    """Remembers the files that some data was read from or written to, so that saving it is safe.

    A write neither overwrites another writer's change, nor makes the data more readable than its sources.
    """

    def __init__(self, trackers: Iterable[_FileTracker] = ()) -> None:
        """Start with the union of `trackers`."""
        self.fingerprints: dict[str, _FileFingerprint | None] = {}  # by real path; None for a missing file
        self.sources: set[_FilePermissions] = set()
        for tracker in trackers:
            self.fingerprints.update(tracker.fingerprints)
            self.sources.update(tracker.sources)

    def record_read(self, path: _Path, fingerprint: _FileFingerprint | None) -> None:
        """Record that the data came from `path`, or that `path` was missing if `fingerprint` is None."""
        self.fingerprints[os.path.realpath(path)] = fingerprint
        permissions = _read_permissions(path)
        if fingerprint is None:  # The source of the data is unknown, so it counts as private.
            permissions = permissions._replace(mode=_PRIVATE_FILE_MODE)
        self.sources.add(permissions)

    def has_conflict(self, real_path: str) -> bool:
        """Return whether another writer has changed a file since it was last read or written."""
        if real_path not in self.fingerprints or not os.path.exists(real_path):
            return False
        with open(real_path, "rb") as file:
            return _read_fingerprint(file) != self.fingerprints[real_path]

    def write_file(self, path: _Path, lines: list[bytes], max_mode: int) -> None:
        """Replace `path` under its lock, or raise if there is a conflict."""
        with _lock_file(path) as real_path, _convert_os_errors(path, "write"):
            if self.has_conflict(real_path):
                raise NaiveBayesError(
                    f"{path}: it has changed since this model was loaded or saved;"
                    " make the change inside `with NaiveBayes.update(path) as model:`"
                )
            _write_atomically(real_path, lines, max_mode & _compute_output_mode(self.sources, real_path))
            self.fingerprints[real_path] = _FileFingerprint(lines[0].rstrip(), sum(map(len, lines)))


# -- Worker processes
# The pools of multiprocessing and concurrent.futures need POSIX semaphores, so they fail where there is no
# /dev/shm, as on AWS Lambda. Process and Pipe work there.
#
# The parent and a worker alternate on their pipe. The worker sends the list of its results so far, and the
# parent replies with the next chunk of items. An empty chunk ends the input. The parent visits the workers in
# rotation, so results keep their order and do not accumulate.

_MAX_JOB_COUNT = 256


def _resolve_job_count(jobs: int) -> int:
    """Validate a `jobs` argument. -1 stands for the number of cores that this process may use."""
    if jobs != -1:
        return _validate_integer(jobs, "jobs", 1, _MAX_JOB_COUNT)
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(core_count or 1, _MAX_JOB_COUNT)


def _exit_with_parent() -> None:
    """In a worker process: wait until the parent has exited, and then exit at once."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _make_picklable(error: Exception) -> Exception:
    """Return `error` if it can be sent to another process, or else a NaiveBayesError that describes it."""
    import pickle

    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return NaiveBayesError(f"a worker process raised {error!r}")
    return error


def _run_worker(function: Callable[[Iterator[_Item]], Iterable[_Result]], connection: Connection) -> None:
    """In a worker process: apply `function` to the items from `connection`, and send back its results.

    After a success, the worker waits for the parent to terminate it. So any earlier exit is a failure.
    """
    from threading import Thread

    Thread(target=_exit_with_parent, daemon=True).start()
    results: list[_Result] = []

    def exchange_results() -> list[_Item]:
        connection.send(results)
        results.clear()
        chunk: list[_Item] = connection.recv()
        return chunk

    try:
        for result in function(chain.from_iterable(iter(exchange_results, []))):
            results.append(result)
        exchange_results()
        connection.recv()
    except KeyboardInterrupt:
        pass  # The parent is interrupted too, and reports it.
    except Exception as error:
        results.clear()  # This frees memory after a MemoryError.
        with suppress(OSError):
            connection.send(_make_picklable(error))


class _WorkerPool:
    """Worker processes, each with a pipe. As a context manager, it leaves no process behind."""

    def __init__(self) -> None:
        self.processes: list[Process] = []
        self.connections: list[Connection] = []

    def __enter__(self) -> _WorkerPool:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        for connection in self.connections:
            connection.close()

    def start_worker(self, function: Callable[[Iterator[_Item]], Iterable[_Result]]) -> None:
        """Start one process that runs _run_worker()."""
        from multiprocessing import Pipe, Process, current_process
        from pickle import PicklingError

        if current_process().daemon:
            raise NaiveBayesError(
                "a daemon process, such as a pool's worker, cannot start processes; use jobs=1"
            )
        parent_connection, worker_connection = Pipe()
        self.connections.append(parent_connection)
        process = Process(target=_run_worker, args=(function, worker_connection), daemon=True)
        try:
            process.start()
        except (PicklingError, AttributeError, TypeError) as error:  # pickle raises all three.
            raise NaiveBayesError(
                f"cannot send the work to a worker process ({error}); a tokenizer must be a function"
                " at the top level of a module, not a lambda"
            ) from error
        except OSError as error:
            raise NaiveBayesError(f"cannot start a worker process: {error}; use fewer jobs") from error
        finally:
            worker_connection.close()
        self.processes.append(process)

    def exchange_chunk(self, connection: Connection, chunk: list[_Item]) -> list[Any]:
        """Return one worker's results so far, and send it `chunk`. Raise as soon as any worker fails."""
        from multiprocessing.connection import wait

        connections_by_sentinel = {
            process.sentinel: process_connection
            for process, process_connection in zip(self.processes, self.connections)
        }
        ready_objects = wait([connection, *connections_by_sentinel])
        for sentinel, process_connection in connections_by_sentinel.items():
            if sentinel in ready_objects:
                connection = process_connection  # That worker has exited, so this exchange raises its error.
        try:
            message: list[Any] | Exception = connection.recv()
            if isinstance(message, list):
                connection.send(chunk)
                return message
        except (OSError, EOFError):
            raise NaiveBayesError(
                "a worker process died. It may have been killed for lack of memory; and where processes are"
                ' spawned, a script must keep its work under `if __name__ == "__main__":`'
            ) from None
        raise message


def _run_in_workers(
    function: Callable[[Iterator[_Item]], Iterable[_Result]],
    items: Iterator[_Item],
    jobs: int,
    chunk_size: int = 1,
) -> Iterator[_Result]:
    """Yield the results of `function` over `items`, which are distributed in chunks to `jobs` processes.

    Each process calls `function` once, on an iterator of its items. So `function` can either yield one
    result per item, or reduce all its items to one result. With one job, no process is started.
    """
    job_count = _resolve_job_count(jobs)
    if job_count == 1:
        yield from function(items)
        return
    with _WorkerPool() as pool:
        for _ in range(job_count):
            pool.start_worker(function)
        chunks = iter(lambda: list(islice(items, chunk_size)), [])
        # One empty chunk ends a worker's input, and a second one collects its last results.
        final_chunks: list[list[_Item]] = [[]] * (2 * job_count)
        for connection, chunk in zip(cycle(pool.connections), chain(chunks, final_chunks)):
            yield from pool.exchange_chunk(connection, chunk)


# ---- 10. NaiveBayes ----------------------------------------------------------------------------------------
# Batch counting for fit(), and online learning for learn(). Then _Model, which holds a model's state and
# implements its operations, and NaiveBayes, which validates arguments and delegates to _Model.

# -- Batch counting

# The features of this many characters fit in a CPU cache. With 100,000, short texts take 40% longer.
_MAX_CHARACTERS_PER_BATCH = 20_000
_MAX_DOCUMENTS_PER_BATCH = 1_000
_MAX_IN_MEMORY_ENTRY_COUNT = 1_000_000  # Beyond this many counts, fit() serializes them to save memory.


class _TrainingDocument(NamedTuple):
    """A validated document."""

    text: str
    label: _Label
    digest: str | None  # None unless it is a message


def _iter_distinct_documents(
    documents: Iterable[tuple[str, _Label]], extractor: _FeatureExtractor
) -> Iterator[_TrainingDocument]:
    """Yield each document with its digest. A message is yielded only once per label."""
    seen_messages = set()
    for text, label in documents:
        digest = extractor.compute_message_digest(text)
        if digest is not None:
            if (label, digest) in seen_messages:
                continue
            seen_messages.add((label, digest))
        yield _TrainingDocument(text, label, digest)


def _generate_batches(
    documents: Iterable[tuple[str, _Label]], extractor: _FeatureExtractor
) -> Iterator[list[_TrainingDocument]]:
    """Group the distinct documents into batches for _BatchCounter."""
    distinct_documents = _iter_distinct_documents(documents, extractor)
    return _split_into_chunks(
        distinct_documents, attrgetter("text"), _MAX_DOCUMENTS_PER_BATCH, _MAX_CHARACTERS_PER_BATCH
    )


def _compute_pass_size(label_count: int) -> int:
    """Return how many counts a pass of counting may hold, once the earlier ones are serialized.

    With two labels it is about a third of the first pass, to leave memory for the buckets. Merging is slower
    with more labels, so it grows linearly with them, to four times that size at 150.
    """
    return _MAX_IN_MEMORY_ENTRY_COUNT * (50 + min(label_count, 150)) // 140


class _BatchCounter:
    """Counts and samples the documents for fit() and calibrate(), in bounded memory.

    The first pass of counting ends after about `max_entry_count` counts. If documents remain, the counts
    are serialized, and each further pass is merged into them.
    """

    def __init__(self, options: _Options, max_entry_count: int) -> None:
        self.extractor = _create_extractor(options, _MAX_TRAINING_TOKEN_COUNT)
        self.needs_sample = not options.classic  # The classic model has no calibration.
        self.max_entry_count = max_entry_count
        self.sampler = _BottomKSampler()

    def count_pass(self, batches: Iterable[list[_TrainingDocument]], max_entry_count: int) -> _CountStore:
        """Count batches until they end, or there are more than `max_entry_count` counts."""
        accumulator = _CountAccumulator(self.extractor.view_count)
        for batch in batches:
            features_by_label = defaultdict(list)
            for text, label, digest in batch:
                tokens = self.extractor.tokenize_document(text)
                features_by_label[label].append(self.extractor.extract_features(tokens))
                accumulator.add_digest(label, digest)
                if self.needs_sample:
                    self.sampler.add_document(label, tokens)
            for label, documents in features_by_label.items():
                accumulator.add_documents(label, documents)
            if accumulator.get_entry_count() > max_entry_count:
                break
        return accumulator.build_store()

    def count_batches(
        self, batches: Iterator[list[_TrainingDocument]]
    ) -> Iterator[tuple[_CountStore, _BottomKSampler]]:
        """Count all batches, and yield the one result. This is the function that a worker process runs."""
        counts = self.count_pass(batches, self.max_entry_count)
        for first_batch in batches:
            counts.view_tables = [_compact_table(table) for table in counts.view_tables]
            pass_size = _compute_pass_size(len(counts.label_ids))
            counts.merge_counts(self.count_pass(chain([first_batch], batches), pass_size))
        yield counts, self.sampler


# -- Online learning
# Documents are learned in rounds. A round's documents are scored against unchanged counts, one at a time, and
# are then counted together. learn() is a round of one document.

# One update of the correction weights is a step of logistic regression with this learning rate. It is
# skipped if the likeliest incorrect label is improbable, which keeps the table sparse.
_CORRECTION_LEARNING_RATE = 1.5
_MIN_INCORRECT_PROBABILITY = 0.1
_MAX_RUN_LENGTH = 500
_RECENT_RESULT_COUNT = 500  # in Summary.recent
_MAX_PENDING_EXAMPLE_COUNT = 99
_ONLINE_EXAMPLE_COUNT = 1_000  # per refit; it is divided among the labels, so that none displaces another


def _compute_document_checksum(label: _Label, tokens: _DocumentTokens) -> int:
    """Return a document's positive term in the update checksum."""
    return 1 + zlib.crc32(_encode_utf8(" ".join([str(label), *tokens.header, *tokens.body])))


def _hash_features(features: _DocumentFeatures) -> str:
    """Return a document's key in the learning log. Texts with equal unigrams and bigrams share it."""
    from hashlib import blake2b

    terms = sorted(_select_correction_terms(features))
    return blake2b(_encode_utf8("\0".join(terms)), digest_size=8).hexdigest()


def _split_into_rounds(
    documents: list[_TrainingDocument], document_counts: Mapping[_Label, int]
) -> Iterator[list[_TrainingDocument]]:
    """Shuffle documents by their hashes, and yield them in rounds, given the counts before the first.

    A round grows the model by at most half, and at most doubles any label, so that the scores of its
    documents are close to those that they would get one by one.
    """
    queue = sorted(documents, key=lambda document: zlib.crc32(_encode_utf8(document.text)))
    label_sizes = Counter(document_counts)
    while queue:
        round_size = max(sum(label_sizes.values()) // 2, 1)
        round_documents = []
        deferred_documents = []
        added_sizes: Counter[_Label] = Counter()
        for document in queue[:round_size]:
            if added_sizes[document.label] < max(label_sizes[document.label], 1):
                added_sizes[document.label] += 1
                round_documents.append(document)
            else:
                deferred_documents.append(document)
        yield round_documents
        label_sizes.update(added_sizes)
        queue = deferred_documents + queue[round_size:]


class _LearningRound:
    """Computes the log records and the correction weights of one round. It does not change the model.

    Attributes:
        records: One record per document so far.
        weights_by_term: The weights that those documents add, by term and then by pair ID.
    """

    def __init__(self, scorer: _CalibratedScorer, log: _LearningLog, label_ids: Mapping[_Label, int]) -> None:
        self.scorer = scorer
        self.label_ids = label_ids
        self.records: list[_LearningRecord] = []
        self.weights_by_term: dict[str, dict[int, int]] = {}
        self.run_label_id, self.run_length = log.measure_latest_run(_MAX_RUN_LENGTH)

    def add_document(self, label: _Label, features: _DocumentFeatures) -> None:
        """Score a document that is not counted yet, and record its result, update and example."""
        scorer = self.scorer
        label_id = self.label_ids[label]
        self.run_length = min(self.run_length + 1, _MAX_RUN_LENGTH) if label_id == self.run_label_id else 1
        self.run_label_id = label_id
        is_only_label = scorer.labels == [label]  # A model with one label always predicts it.
        record = _LearningRecord(label_id, _hash_features(features), is_correct=is_only_label)
        if label in scorer.label_indices and len(scorer.labels) > 1:
            label_index = scorer.label_indices[label]
            terms = _select_correction_terms(features)
            view_scores = scorer.compute_view_scores(scorer.get_vectors(features))
            uncorrected_scores = scorer.combine_view_scores(view_scores)
            scores = self.add_round_weights(scorer.add_corrections(uncorrected_scores, features), terms)
            record = record._replace(
                is_correct=_find_best_index(scores) == label_index,
                update=self.update_weights(terms, scores, label_index),
            )
            # A document with full coverage is probably a copy of a counted one, and would inflate the fit.
            if scorer.compute_coverage(features, view_scores, label_index) < 1:
                example = _build_held_out_example(scorer, features, view_scores, uncorrected_scores, label)
                record = self.attach_example(record, example, scorer.document_counts[label_index])
        self.records.append(record)

    def add_round_weights(self, scores: list[float], terms: Collection[str]) -> list[float]:
        """Return `scores` plus the correction weights that earlier documents of this round have added."""
        term_weights = filter(None, map(self.weights_by_term.get, terms))
        pair_weights = chain.from_iterable(weights.items() for weights in term_weights)
        net_weights = _compute_net_weights(self.scorer.correction_scorer.label_indices, pair_weights)
        unit = _compute_correction_unit(terms)
        scores = scores.copy()
        for label_index, weight in net_weights.items():
            scores[label_index] += unit * weight
        return scores

    def update_weights(
        self, terms: Collection[str], scores: list[float], label_index: int
    ) -> _WeightUpdate | None:
        """Move weight from the likeliest incorrect label to the correct one, if the former is probable."""
        probabilities = _compute_softmax(scores)
        probabilities[label_index] = 0.0
        incorrect_index = _find_best_index(probabilities)
        probability = probabilities[incorrect_index]
        # Without the division by the run length, learning label by label gives five times the errors.
        step = _CORRECTION_LEARNING_RATE * probability / math.sqrt(len(terms) + 1) / self.run_length
        weight = round(step * _CORRECTION_SCALE)
        if probability <= _MIN_INCORRECT_PROBABILITY or weight == 0:
            return None
        incorrect_id = self.scorer.label_ids[incorrect_index]
        pair_id = _encode_label_pair(self.scorer.label_ids[label_index], incorrect_id)
        for term in terms:
            weights = self.weights_by_term.setdefault(term, {})
            weights[pair_id] = weights.get(pair_id, 0) + weight
        return _WeightUpdate(incorrect_id, weight)

    def attach_example(
        self, record: _LearningRecord, example: _HeldOutExample, label_size: int
    ) -> _LearningRecord:
        """Return `record` with a held-out example. `label_size` is its label's document count."""
        if self.run_length > min(label_size, _MAX_RUN_LENGTH - 1):
            # All of this label's documents came in one run, so it was never a negative sample for earlier
            # labels, and its intercept and slope would be biased upward. That doubles the errors when labels
            # are learned in turn. Zeroing these inputs keeps the example from affecting either parameter.
            example = example._replace(intercept_scale=0, normalized_length=0)
        # Each further document in a run of one label finds the model more skewed, so it gets less weight.
        sample_weight = round(1 / math.sqrt(self.run_length), 4)
        return record._replace(example=_remap_example(example, self.label_ids), sample_weight=sample_weight)


def _collect_online_examples(log: _LearningLog, labels_by_id: Mapping[int, _Label]) -> _ExamplesByLabel:
    """Return each label's latest examples up to the record that triggered the last refit, oldest first."""
    max_count = max(_ONLINE_EXAMPLE_COUNT // max(len(labels_by_id), 1), 2)
    examples_by_label: dict[_Label, list[_HeldOutExample]] = defaultdict(list)
    complete_label_ids: set[int] = set()
    has_reached_refit = False
    for record in log.iter_latest_records(complete_label_ids):
        has_reached_refit = has_reached_refit or record.triggered_refit
        if has_reached_refit and record.example and record.label_id in labels_by_id:
            examples = examples_by_label[labels_by_id[record.label_id]]
            examples.insert(0, _remap_example(record.example, labels_by_id))
            if len(examples) == max_count:
                complete_label_ids.add(record.label_id)
    return examples_by_label


# -- The model's state


def _create_model_data(options: _Options, counts: _CountStore | None = None) -> _ModelData:
    """Return the state of a model that has `counts`, or none, and is otherwise untrained."""
    if counts is None:
        view_count = _create_extractor(options, _MAX_TRAINING_TOKEN_COUNT).view_count
        counts = _CountAccumulator(view_count).build_store()
    calibration = _get_hyperparameters(options).default_calibration
    return _ModelData(
        options=options,
        counts=counts,
        corrections=_CorrectionTable(_InMemoryCountTable({}, {})),
        log=_LearningLog(),
        calibrations=_CalibrationState(batch=calibration, batch_example_count=0, current=calibration),
    )


class _Model:
    """The state of a NaiveBayes, and its operations on validated arguments.

    The fields of _ModelData are the whole state, and every method that changes them calls mark_changed().
    The scorer is derived from them on demand. So is the online calibration after a document is forgotten,
    so that forgetting many documents costs one refit.
    """

    def __init__(self, data: _ModelData, is_changed: bool = True) -> None:
        self.options, self.counts, self.corrections, self.log, self.calibrations = data
        self.training_extractor = _create_extractor(self.options, _MAX_TRAINING_TOKEN_COUNT)
        self.prediction_extractor = _create_extractor(self.options, _MAX_PREDICTION_TOKEN_COUNT)
        self.max_prediction_length = _MAX_PREDICTION_LENGTH if self.options.views else _MAX_TEXT_LENGTH
        self.default_calibration = _get_hyperparameters(self.options).default_calibration
        self.scorer: _MultinomialScorer | _CalibratedScorer | None = None
        self.is_scorer_current = False
        self.is_changed = is_changed  # whether it differs from the file that it was loaded from

    def get_data(self) -> _ModelData:
        """Return the state that a model file holds."""
        self.refresh_calibration()
        return _ModelData(self.options, self.counts, self.corrections, self.log, self.calibrations)

    def copy(self) -> _Model:
        """Return an independent model with the same state."""
        data = self.get_data()
        corrections = _CorrectionTable(data.corrections.table.copy())
        model = _Model(
            data._replace(counts=data.counts.copy(), corrections=corrections, log=data.log.copy()),
            self.is_changed,
        )
        model.scorer = self.scorer  # Its cached weights may still be valid.
        return model

    def replace_options(self, options: _Options) -> _Model:
        """Return a model with other options, which takes over this one's state if it has any documents."""
        changed_names = [
            name for name in _Options._fields if getattr(options, name) != getattr(self.options, name)
        ]
        if not changed_names:
            return self
        if not self.counts.label_ids:
            return _Model(_create_model_data(options))
        for name in changed_names:
            if name not in _SCORING_OPTION_NAMES:
                raise NaiveBayesError(
                    f"cannot change {name} on a trained model, because its counts depend on it;"
                    " create a new model, and fit that"
                )
        return _Model(self.get_data()._replace(options=options))

    def mark_changed(self) -> None:
        """Invalidate the scorer, and record that the model needs saving."""
        self.is_scorer_current = False
        self.is_changed = True

    def get_scorer(self) -> _MultinomialScorer | _CalibratedScorer:
        """Return the scorer for the current state."""
        if self.scorer is None or not self.is_scorer_current:
            if self.options.classic:
                self.scorer = _MultinomialScorer(self.counts, self.options)
            else:
                self.refresh_calibration()
                previous = self.scorer if isinstance(self.scorer, _CalibratedScorer) else None
                self.scorer = _CalibratedScorer(
                    self.counts, self.options, self.calibrations.current, self.corrections, previous
                )
            self.is_scorer_current = True
        return self.scorer

    # Calibration

    def refresh_calibration(self) -> None:
        """Recompute the online calibration from the log, if the log needs it."""
        if not self.log.needs_refit:
            return
        pending_records = list(
            takewhile(lambda record: not record.triggered_refit, self.log.iter_latest_records())
        )
        self.log.pending_example_count = sum(1 for record in pending_records if record.example)
        pending_weight = math.fsum(record.sample_weight for record in pending_records)
        calibration = _fit_online_calibration(
            self.calibrations,
            self.default_calibration,
            _collect_online_examples(self.log, self.counts.get_labels_by_id()),
            round(self.log.effective_sample_size - pending_weight, 4),
        )
        self.calibrations = self.calibrations._replace(current=calibration)
        self.log.needs_refit = False

    def fit_calibration(self, sampler: _BottomKSampler) -> None:
        """Fit the calibration to a sample. It stays unchanged unless two labels have held-out examples."""
        if len(sampler.entries) < 2:
            return
        scorer = _CalibratedScorer(self.counts, self.options, self.default_calibration, self.corrections)
        examples = _score_leave_one_out(sampler, self.counts, scorer, self.training_extractor)
        if calibration := _fit_calibration(examples, self.default_calibration, is_online=False):
            self.calibrations = _CalibrationState(calibration, sum(map(len, examples.values())), calibration)
            self.log = self.log.transform_records(_LearningRecord.copy_without_example)
            self.mark_changed()

    def recalibrate(self, documents: Iterable[tuple[str, _Label]]) -> None:
        """Refit the calibration on documents that the model has counted."""
        counter = _BatchCounter(self.options, _MAX_IN_MEMORY_ENTRY_COUNT)
        [(new_counts, sampler)] = counter.count_batches(_generate_batches(documents, self.training_extractor))
        counts = self.counts
        if counts.document_counts and not new_counts.document_counts:
            raise NaiveBayesError("there are no texts to calibrate on")
        if not counts.may_contain_counts(new_counts):
            raise NaiveBayesError(
                "some texts were never learned under their labels, since the model lacks their features"
                " or has fewer documents; learn them first"
            )
        has_same_documents = new_counts.document_counts == counts.document_counts
        has_same_total = new_counts.get_total_count() == counts.get_total_count()
        if has_same_documents and has_same_total and not counts.is_pruned:
            # The documents account for every count, so the result is the same as that of fit().
            counts.update_checksum = 0
            untrained_data = _create_model_data(self.options, counts)
            self.corrections = untrained_data.corrections
            self.log = untrained_data.log
            self.calibrations = untrained_data.calibrations
            self.mark_changed()
        self.fit_calibration(sampler)

    # Online learning

    def learn_documents(self, documents: Iterable[tuple[str, _Label]]) -> None:
        """Learn a chunk of documents. A message ends up under its last label only."""
        new_documents = []
        messages = {}
        for text, label in documents:
            digest = self.training_extractor.compute_message_digest(text)
            if digest is None:
                new_documents.append(_TrainingDocument(text, label, None))
            else:
                messages[digest] = _TrainingDocument(text, label, digest)
        for message in messages.values():
            old_labels = self.counts.get_message_labels(message.digest)
            if old_labels != [message.label]:
                new_documents.append(message)
                for old_label in old_labels:
                    self.forget_document(message.text, old_label)
        for round_documents in _split_into_rounds(new_documents, self.counts.document_counts):
            self.learn_round(round_documents)
        self.refresh_calibration()

    def learn_round(self, documents: list[_TrainingDocument]) -> None:
        """Score documents against the current counts, and then count them."""
        extractor = self.training_extractor
        learning_round = None
        if not self.options.classic:
            scorer = self.get_scorer()
            assert isinstance(scorer, _CalibratedScorer)
            learning_round = _LearningRound(scorer, self.log, self.counts.label_ids)
        accumulator = _CountAccumulator(extractor.view_count)
        for text, label, digest in documents:
            tokens = extractor.tokenize_document(text)
            features = extractor.extract_features(tokens)
            self.counts.register_label(label)
            self.counts.add_to_checksum(_compute_document_checksum(label, tokens))
            accumulator.add_documents(label, [features])
            accumulator.add_digest(label, digest)
            if learning_round:
                learning_round.add_document(label, features)
        if learning_round:
            self.corrections.add_weights(learning_round.weights_by_term)
            self.append_records(learning_round.records)
        self.counts.merge_counts(accumulator.build_store())
        self.mark_changed()

    def append_records(self, records: list[_LearningRecord]) -> None:
        """Add a round's records to the log, and schedule a refit if enough examples are pending."""
        new_example_count = sum(1 for record in records if record.example)
        max_pending_count = min(sum(self.counts.document_counts.values()) // 10, _MAX_PENDING_EXAMPLE_COUNT)
        if new_example_count > 0 and self.log.pending_example_count + new_example_count > max_pending_count:
            records[-1] = records[-1]._replace(triggered_refit=True)
            self.log.needs_refit = True
        for record in records:
            self.log.append_record(record)

    def forget_document(self, text: str, label: _Label) -> None:
        """Undo the learning of one document, or raise if `label` cannot contain it."""
        digest = self.training_extractor.compute_message_digest(text)
        tokens = self.training_extractor.tokenize_document(text)
        features = self.training_extractor.extract_features(tokens)
        is_counted = label in self.counts.get_message_labels(digest)
        # A model without views may come from a version-1 file, whose messages are not in the index.
        if not is_counted and (digest is None or not self.options.views):
            is_counted = self.counts.may_contain_document(features, label)
        if not is_counted:
            pruning_note = ", or one whose features were pruned" if self.counts.is_pruned else ""
            raise NaiveBayesError(f"cannot forget a text that was never learned as {label!r}{pruning_note}")

        label_id = self.counts.label_ids[label]
        self.counts.remove_document(features, digest, label)
        self.counts.add_to_checksum(-_compute_document_checksum(label, tokens))
        if not self.options.classic:
            self.undo_record(label_id, features)
        if label not in self.counts.label_ids:
            remaining_labels = {label: label for label in self.counts.label_ids}
            self.calibrations = _remap_calibration_state(self.calibrations, remaining_labels)
        self.mark_changed()

    def undo_record(self, label_id: int, features: _DocumentFeatures) -> None:
        """Remove a document's effect on the correction weights and the online calibration, if it had any."""
        terms = _select_correction_terms(features)
        record = self.log.pop_record(label_id, _hash_features(features))
        if record and record.update:
            pair_id = _encode_label_pair(label_id, record.update.incorrect_id)
            self.corrections.subtract_weight(terms, pair_id, record.update.weight)
        self.corrections.remove_uncounted_terms(terms, self.counts)

    def list_recent_results(self) -> list[tuple[_Label, bool]]:
        """Return the label of each recently learned document, and whether it was predicted, oldest first."""
        labels_by_id = self.counts.get_labels_by_id()
        results = []
        for record in islice(self.log.iter_latest_records(), _RECENT_RESULT_COUNT):
            if record.is_correct is not None and record.label_id in labels_by_id:
                results.append((labels_by_id[record.label_id], record.is_correct))
        return results[::-1]

    # Prediction

    def tokenize_query(self, text: str) -> _DocumentTokens:
        """Return the tokens by which `text` is classified."""
        return self.prediction_extractor.tokenize_document(text[: self.max_prediction_length])

    def iter_scores(self, texts: Iterable[str]) -> Iterator[list[float]]:
        """Validate each text, and yield its scores. This skips the confidence, which takes as long again."""
        scorer = self.get_scorer()
        if not scorer.labels:
            raise NaiveBayesError(
                "the model has learned nothing, so it is not fitted; call fit() or learn() first"
            )
        for row_index, text in enumerate(_validate_iterable(texts, "texts")):
            tokens = self.tokenize_query(_validate_text(text, row_index))
            yield scorer.compute_scores(self.prediction_extractor.extract_features(tokens))

    def has_known_word(self, tokens: _DocumentTokens) -> bool:
        """Return whether any token is known. Punctuation counts only in a text that has nothing else."""
        all_tokens = self.prediction_extractor.strip_token_accents(tokens.header + tokens.body)
        known_tokens = compress(all_tokens, self.counts.view_tables[_UNIGRAM_VIEW].get_vectors(all_tokens))
        if all(_is_punctuation(token) for token in all_tokens):
            return any(known_tokens)
        return any(not _is_punctuation(token) for token in known_tokens)

    def assess_text(self, text: str) -> tuple[_Label | None, dict[_Label, float], float | None]:
        """Return the predicted label, all probabilities, and the confidence."""
        tokens = self.tokenize_query(text)
        scorer = self.get_scorer()
        if len(scorer.labels) < 2:
            return next(iter(scorer.labels), None), dict.fromkeys(scorer.labels, 1.0), None
        scores, max_confidence = scorer.assess_features(self.prediction_extractor.extract_features(tokens))
        probabilities = _compute_softmax(scores)
        confidence = None
        if len(text) <= self.max_prediction_length and self.has_known_word(tokens):
            confidence = min(max(probabilities), max_confidence)
        return scorer.labels[_find_best_index(scores)], dict(zip(scorer.labels, probabilities)), confidence

    def explain_text(self, text: str) -> Explanation:
        """Attribute the log odds between the two most probable labels to the text's words and bigrams."""
        tokens = self.tokenize_query(text)
        scorer = self.get_scorer()
        if len(scorer.labels) < 2:
            return Explanation()
        features = self.prediction_extractor.extract_features(tokens)
        scores = scorer.compute_scores(features)
        label_index, runner_up_index = _rank_indices(scores)[:2]
        source_tokens = self.prediction_extractor.map_features_to_tokens(tokens.header + tokens.body)
        contributions: dict[str, float] = defaultdict(float)
        for feature, contribution in scorer.compute_contributions(features, label_index, runner_up_index):
            feature_tokens = source_tokens.get(feature) or [feature]
            for token in feature_tokens:
                contributions[token] += contribution / len(feature_tokens)

        explanation = Explanation(sorted(contributions.items(), key=lambda item: (-abs(item[1]), item[0])))
        explanation.label = scorer.labels[label_index]
        explanation.rival = scorer.labels[runner_up_index]
        explanation.score = scores[label_index] - scores[runner_up_index]
        # Rounding removes floating-point noise, and adding 0.0 turns -0.0 into 0.0.
        explanation.prior = round(explanation.score - math.fsum(contributions.values()), 12) + 0.0
        return explanation

    # Inspection

    def count_known_terms(self, text: str) -> dict[str, int]:
        """Return how often each known unigram and bigram occurs in `text`."""
        header_tokens, body_tokens = self.tokenize_query(text)
        tokens = header_tokens + body_tokens
        term_counts = Counter(tokens)
        if self.options.pairs:
            term_counts.update(_generate_bigrams(self.prediction_extractor.strip_token_accents(tokens)))
        for term in self.counts.find_unknown_terms(term_counts):
            del term_counts[term]
        return dict(term_counts)

    def get_word_counts(self, word: str) -> dict[_Label, int]:
        """Return each label's count of one word, after the same steps as in a document."""
        header_tokens, body_tokens = self.training_extractor.tokenize_document(word)
        tokens = header_tokens + body_tokens
        if self.options.tokenizer is None:
            tokens = [token for token in tokens if not _is_number_shape(token)]
        if len(tokens) > 1:
            raise NaiveBayesError(
                f"token must be one word, but {_format_value(word)} is split into {_format_reprs(tokens)}"
            )
        vector = self.counts.view_tables[_UNIGRAM_VIEW].get_vector(tokens[0]) if tokens else ""
        counts_by_id = _parse_count_vector(vector)
        return {
            label: counts_by_id.get(label_id, 0) for label, label_id in sorted(self.counts.label_ids.items())
        }

    def iter_vocabulary(self) -> Iterator[tuple[str, _CountVector]]:
        """Yield each known unigram and bigram with its vector. Prefixes, such as "priz-", are omitted."""
        unigram_table, *bigram_tables = self.counts.get_vocabulary_tables()
        has_prefixes = self.training_extractor.has_prefixes
        for feature, vector in unigram_table.iter_items():
            if not (has_prefixes and feature[_PREFIX_LENGTH:] == _PREFIX_MARKER):
                yield feature, vector
        for table in bigram_tables:
            yield from table.iter_items()

    def compute_vocabulary_size(self) -> int:
        """Return the number of items in iter_vocabulary(), without parsing a serialized table."""
        size = sum(table.size for table in self.counts.get_vocabulary_tables())
        if self.training_extractor.has_prefixes:
            unigram_table = self.counts.view_tables[_UNIGRAM_VIEW]
            size -= unigram_table.count_features_with_suffix(_PREFIX_MARKER)
            if unigram_table.get_vector(_PREFIX_MARKER):  # The marker by itself is a token.
                size += 1
        return size


def _fit_model(
    options: _Options, documents: Iterable[tuple[str, _Label]], max_entry_count: int, jobs: int
) -> _Model:
    """Count the documents in `jobs` processes, and return a calibrated model."""
    counter = _BatchCounter(options, max_entry_count)
    batches = _generate_batches(documents, counter.extractor)
    (counts, sampler), *other_results = _run_in_workers(counter.count_batches, batches, jobs)
    for other_counts, other_sampler in other_results:
        counts.merge_counts(other_counts)
        sampler.merge_sample(other_sampler)
    model = _Model(_create_model_data(options, counts))
    model.fit_calibration(sampler)
    return model


def _combine_models(
    models: list[_Model], label_mapping: Mapping[_Label, _Label], min_count: float = 1
) -> _Model:
    """Return a new model with the summed counts of `models`, and everything else from the largest.

    `label_mapping` gives the new name of each label to keep. Features below `min_count` are dropped.
    """

    def get_sort_key(data: _ModelData) -> tuple[int, list[float]]:
        """Break ties by the coefficients, so that the order of the models does not matter."""
        return sum(data.counts.document_counts.values()), data.calibrations.current.flatten_coefficients()

    source = max((model.get_data() for model in models), key=get_sort_key)
    counts = _combine_count_stores([model.counts for model in models], label_mapping, min_count)
    data = _replace_counts(source, counts, label_mapping)
    coverage_factor = 1.0
    if min_count > 1:
        coverage_factor = counts.get_total_count() / (source.counts.get_total_count() or 1)
    weighted_terms = [term for term, _ in data.corrections.table.iter_items()]
    data.corrections.remove_uncounted_terms(weighted_terms, counts)

    # Of labels that are merged, the one with the most documents keeps its calibration.
    labels_by_size = sorted(source.counts.get_labels(), key=source.counts.document_counts.__getitem__)
    source_labels = {label_mapping[label]: label for label in labels_by_size if label in label_mapping}
    calibrations = _remap_calibration_state(
        source.calibrations,
        {old_label: new_label for new_label, old_label in source_labels.items()},
        coverage_factor,
    )
    model = _Model(data._replace(options=models[0].options, calibrations=calibrations))
    # The examples of a dropped label no longer belong in the online calibration.
    model.log.needs_refit = len(data.log.lines) < len(source.log.lines)
    return model


# -- The public class


def _requires_arguments(function: Callable[..., object]) -> bool:
    """Return whether `function` has a parameter without a default."""
    from inspect import signature

    try:
        signature(function).bind()
    except TypeError:
        return True
    return False


def _create_option_property(name: str) -> property:
    """Return a property that reads one option of a NaiveBayes, and sets it through set_params()."""

    def get_option(model: NaiveBayes) -> object:
        return model.options[name]

    def set_option(model: NaiveBayes, value: object) -> None:
        model.set_params(**{name: value})

    return property(get_option, set_option, doc=f"The `{name}` option. Assigning to it calls set_params().")


class NaiveBayes:
    """A text classifier on multinomial Naive Bayes counts, with calibrated probabilities.

    Labels are str, int or bool, with one type per model. An enum member stands for its value. The class
    follows scikit-learn's estimator protocol, with lists in place of arrays.

    Every method raises NaiveBayesError for an invalid argument or file, and then leaves the model unchanged.
    Any number of threads may use a model at once, as long as none of them changes it.

    Args:
        alpha: The additive smoothing. A larger value trusts rare features less.
        threshold: The confidence, from 0 to 1, below which a verdict is unsure.
        equal_priors: Ignore how common each label was in training.
        tokenizer: A function from a text to its tokens, which replaces the built-in tokenizer.
        stopwords: True to drop STOPWORDS, or the words to drop.
        stemming: Pass each token through stem().
        pairs: Also count bigrams.
        views: Also count prefixes, header tokens and character n-grams, and weight each group separately.
        classic: Use the textbook formula, over every occurrence of a word and without calibration.
    """

    alpha = _create_option_property("alpha")
    threshold = _create_option_property("threshold")
    equal_priors = _create_option_property("equal_priors")
    tokenizer = _create_option_property("tokenizer")
    stopwords = _create_option_property("stopwords")
    stemming = _create_option_property("stemming")
    pairs = _create_option_property("pairs")
    views = _create_option_property("views")
    classic = _create_option_property("classic")

    def __init__(
        self,
        *,
        alpha: float = 0.03,
        threshold: float = 0.9,
        equal_priors: bool = False,
        tokenizer: _Tokenizer | None = None,
        stopwords: bool | Iterable[str] = False,
        stemming: bool = False,
        pairs: bool = True,
        views: bool = True,
        classic: bool = False,
    ) -> None:
        options = {
            "alpha": alpha,
            "threshold": threshold,
            "equal_priors": equal_priors,
            "tokenizer": tokenizer,
            "stopwords": stopwords,
            "stemming": stemming,
            "pairs": pairs,
            "views": views,
            "classic": classic,
        }
        self._model = _Model(_create_model_data(_validate_options(options)))
        self._file_tracker = _FileTracker()

    @classmethod
    def textbook(
        cls,
        tokenizer: _Tokenizer | None = None,
        equal_priors: bool = False,
        *,
        alpha: float = 1.0,
        threshold: float = 0.9,
        stopwords: bool | Iterable[str] | None = None,
        stemming: bool | None = None,
        pairs: bool = False,
        views: bool = True,
        classic: bool = True,
    ) -> NaiveBayes:
        """Return an empty classic model: stemmed words without stopwords, raw counts and Laplace smoothing.

        The arguments are those of the constructor. `stopwords` and `stemming` default to True with the
        built-in tokenizer, and to False with a custom one. `views` has no effect while `classic` is True.
        """
        uses_builtin_tokenizer = tokenizer is None
        return cls(
            alpha=alpha,
            threshold=threshold,
            equal_priors=equal_priors,
            tokenizer=tokenizer,
            stopwords=uses_builtin_tokenizer if stopwords is None else stopwords,
            stemming=uses_builtin_tokenizer if stemming is None else stemming,
            pairs=pairs,
            views=views,
            classic=classic,
        )

    # Training

    def fit(self, texts: Iterable[str], labels: Iterable[_LabelLike], *, jobs: int = 1) -> NaiveBayes:
        """Discard what the model has learned, count the documents, and calibrate.

        Args:
            texts: The documents. They are read once, so a generator works.
            labels: One label per text.
            jobs: The number of processes that count, or -1 for one per core. It does not affect the result.

        Returns:
            This model.

        Raises:
            NaiveBayesError: If a text or label is invalid, or their numbers differ.
        """
        max_entry_count = _MAX_IN_MEMORY_ENTRY_COUNT
        if isinstance(texts, Sized) and jobs == 1:
            max_entry_count *= 5  # A caller who holds all texts in memory can afford faster, larger tables.
        self._model = _fit_model(
            self._model.options, _validate_documents(texts, labels), max_entry_count, jobs
        )
        return self

    def learn(self, text: str, label: _LabelLike) -> NaiveBayes:
        """Count one more document, and update the correction weights and the calibration.

        If the model got the document wrong, or nearly so, its words gain correction weights for `label`. So
        a few corrections can outweigh many older documents when a label changes.

        A message, which is a text with a `message-id:` header line, counts only once: afterwards the model
        contains it under `label` and no other label.

        Args:
            text: The document.
            label: Its label, which may be new.

        Returns:
            This model.

        Raises:
            NaiveBayesError: If `text` or `label` is invalid, or `label` differs in type from the others.

        >>> message = "subject: Lunch?\\nmessage-id: <1@example.com>\\nAt noon."
        >>> model = NaiveBayes().learn(message, "spam").learn(message, "ham").learn(message, "ham")
        >>> model.summary().documents
        {'ham': 1}
        """
        text = _validate_text(text)
        valid_label = _validate_label(label)
        _check_label_compatibility(valid_label, self._model.counts.label_ids)
        self._model.learn_documents([(text, valid_label)])
        return self

    def partial_fit(
        self, texts: Iterable[str], labels: Iterable[_LabelLike], classes: Iterable[_LabelLike] | None = None
    ) -> NaiveBayes:
        """Learn a batch of documents: all of them, or none if there is an error.

        The counts are those of learn() on each document in turn, but this is much faster. Each chunk of up
        to 10,000 documents is shuffled, so a batch that is sorted by label is learned equally well.

        Args:
            texts: The documents. They are read once, so a generator works.
            labels: One label per text. A label may be new.
            classes: Ignored. It is accepted for compatibility with scikit-learn.

        Returns:
            This model.

        Raises:
            NaiveBayesError: If a text or label is invalid, or their numbers differ.
        """
        documents = _validate_documents(texts, labels, self._model.counts.label_ids)
        model = self._model.copy()
        for chunk in _split_into_chunks(
            documents, itemgetter(0), _MAX_DOCUMENTS_PER_CHUNK, _MAX_CHARACTERS_PER_CHUNK
        ):
            model.learn_documents(chunk)
        self._model = model
        return self

    def forget(self, text: str, label: _LabelLike) -> NaiveBayes:
        """Undo learn(text, label), with its effect on the correction weights and the calibration.

        If the text was learned several times, the latest is undone. A document from fit() loses its counts.

        Args:
            text: The document.
            label: The label that it was learned under.

        Returns:
            This model.

        Raises:
            NaiveBayesError: If the counts show that `text` was never learned under `label`.
        """
        text = _validate_text(text)
        valid_label = _validate_label(label)
        _check_label_type(valid_label, self._model.counts.label_ids)
        self._model.forget_document(text, valid_label)
        return self

    def calibrate(self, texts: Iterable[str], labels: Iterable[_LabelLike]) -> NaiveBayes:
        """Refit the calibration, as after a merge. No count changes.

        Given all of the model's documents, this also clears the correction weights, as fit() does.

        Args:
            texts: Some or all of the documents that the model has learned.
            labels: The label that each was learned under.

        Returns:
            This model.

        Raises:
            NaiveBayesError: If there are no texts, or the counts show that one was never learned.
        """
        self._model.recalibrate(_validate_documents(texts, labels, self._model.counts.label_ids))
        return self

    def merge(self, *others: NaiveBayes) -> NaiveBayes:
        """Add up this model and others.

        Args:
            others: Models with the same options as this one, except for the threshold.

        Returns:
            A new model with the summed counts, this model's threshold, and the calibration and correction
            weights of the model with the most documents.

        Raises:
            NaiveBayesError: If the options or the label types differ.
        """
        options = self.options
        del options["threshold"]
        for other in others:
            if not isinstance(other, NaiveBayes):
                raise NaiveBayesError(f"merge takes models, as in a.merge(b, c), got {_format_value(other)}")
            differing_names = [name for name, value in options.items() if value != other.options[name]]
            if differing_names:
                raise NaiveBayesError(f"cannot merge models that differ in {', '.join(differing_names)}")
        sources = [self, *others]
        label_mapping: dict[_Label, _Label] = {}
        for source in sources:
            for label in source._model.counts.label_ids:
                _check_label_compatibility(label, label_mapping)
                label_mapping[label] = label
        merged_model = _combine_models([source._model for source in sources], label_mapping)
        merged_model.counts.mark_irreproducible()
        return self._wrap_model(merged_model, sources)

    def prune(self, min_count: int) -> NaiveBayes:
        """Drop rare features.

        Args:
            min_count: The count, summed over all labels, that a feature needs to be kept.

        Returns:
            A new, smaller model.
        """
        valid_min_count = _validate_number(min_count, "min_count", 1, 2**32)
        label_mapping = {label: label for label in self._model.counts.label_ids}
        return self._wrap_model(_combine_models([self._model], label_mapping, valid_min_count), [self])

    def relabel(self, names: Mapping[Any, _LabelLike]) -> NaiveBayes:
        """Rename or merge labels.

        Args:
            names: The new name of each label to rename. Labels that get the same name are added up.

        Returns:
            A new model.

        Raises:
            NaiveBayesError: If an old label is unknown, or the new ones are invalid or differ in type.
        """
        if not isinstance(names, Mapping):
            raise NaiveBayesError(
                f'names must be a dict, as in {{"Spam": "spam"}}, got {_format_value(names)}'
            )
        new_labels = {self._validate_known_label(old): _validate_label(new) for old, new in names.items()}
        label_mapping = {label: new_labels.get(label, label) for label in self._model.counts.label_ids}
        return self._remap_labels(label_mapping)

    def drop_labels(self, labels: Iterable[_LabelLike]) -> NaiveBayes:
        """Remove labels.

        Args:
            labels: The labels to remove.

        Returns:
            A new model without their counts, and without any correction that involved one of them.

        Raises:
            NaiveBayesError: If the model does not have one of the labels.
        """
        dropped_labels = {self._validate_known_label(label) for label in _validate_iterable(labels, "labels")}
        label_mapping = {
            label: label for label in self._model.counts.label_ids if label not in dropped_labels
        }
        return self._remap_labels(label_mapping)

    def _remap_labels(self, label_mapping: Mapping[_Label, _Label]) -> NaiveBayes:
        """Return a new model with only the labels in `label_mapping`, under their new names."""
        model = _combine_models([self._model], label_mapping)
        if any(label_mapping.get(label) != label for label in self._model.counts.label_ids):
            model.counts.mark_irreproducible()
        return self._wrap_model(model, [self])

    def _validate_known_label(self, label: _LabelLike) -> _Label:
        """Return `label` if the model has it."""
        valid_label = _validate_label(label)
        known_labels = self._model.counts.label_ids
        if valid_label not in known_labels:
            raise NaiveBayesError(
                f"the model has no label {valid_label!r}; it has {_format_reprs(sorted(known_labels))}"
            )
        _check_label_type(valid_label, known_labels)
        return valid_label

    def _wrap_model(self, model: _Model, sources: list[NaiveBayes]) -> NaiveBayes:
        """Return a new instance for `model` that has any subclass attributes, and the files of `sources`."""
        instance = object.__new__(type(self))
        vars(instance).update(vars(self))
        instance._model = model
        instance._file_tracker = _FileTracker(source._file_tracker for source in sources)
        return instance

    # Prediction

    def classify(self, text: str, threshold: float | None = None) -> Verdict:
        """Predict one text's label, and decide whether the prediction is confident enough to act on.

        Args:
            text: The text to classify.
            threshold: The confidence below which the verdict is unsure. It defaults to the model's.

        Returns:
            A Verdict with the label, its probability, and the `unsure` flag.
        """
        verdict, _ = self.judge(text, threshold)
        return verdict

    def judge(self, text: str, threshold: float | None = None) -> tuple[Verdict, dict[_Label, float]]:
        """Classify one text, and also return all probabilities.

        Args:
            text: The text to classify.
            threshold: As for classify().

        Returns:
            The Verdict, and a dict of each label's probability.
        """
        if threshold is None:
            threshold = self._model.options.threshold
        else:
            threshold = _validate_number(threshold, "threshold", 0, 1)
        label, probabilities, confidence = self.assess(text)
        probability = 0.0 if label is None else probabilities[label]
        return Verdict(label, probability, confidence is None or confidence < threshold), probabilities

    def assess(self, text: str) -> tuple[_Label | None, dict[_Label, float], float | None]:
        """Classify one text, and return its confidence instead of comparing that with a threshold.

        Args:
            text: The text to classify.

        Returns:
            The most probable label, a dict of each label's probability, and the confidence. The confidence
            is the highest threshold at which the verdict is not unsure, and is at most the probability. It
            is None if no word is known, the text is too long, or the model has fewer than two labels.
        """
        return self._model.assess_text(_validate_text(text))

    def predict(self, texts: Iterable[str]) -> list[_Label]:
        """Predict the labels of many texts.

        Args:
            texts: The texts to classify.

        Returns:
            The most probable label of each text.

        Raises:
            NaiveBayesError: If a text is invalid, or the model has learned nothing.
        """
        labels = self._model.get_scorer().labels
        return [labels[_find_best_index(scores)] for scores in self._model.iter_scores(texts)]

    def predict_proba(self, texts: Iterable[str]) -> list[list[float]]:
        """Predict the probabilities of many texts.

        Args:
            texts: The texts to classify.

        Returns:
            For each text, the probability of each label, in the order of `classes_`.

        Raises:
            NaiveBayesError: If a text is invalid, or the model has learned nothing.
        """
        return self._match_array_type([_compute_softmax(scores) for scores in self._model.iter_scores(texts)])

    def predict_log_proba(self, texts: Iterable[str]) -> list[list[float]]:
        """Predict the log probabilities of many texts. They are finite even if a probability underflows.

        Args:
            texts: The texts to classify.

        Returns:
            For each text, the natural logarithm of each label's probability, in the order of `classes_`.

        Raises:
            NaiveBayesError: If a text is invalid, or the model has learned nothing.
        """
        log_probabilities = []
        for scores in self._model.iter_scores(texts):
            log_total = _compute_log_sum_exp(scores)
            log_probabilities.append([score - log_total for score in scores])
        return self._match_array_type(log_probabilities)

    def decision_function(self, texts: Iterable[str]) -> list[float] | list[list[float]]:
        """Compute the unnormalized scores of many texts.

        Args:
            texts: The texts to classify.

        Returns:
            With two labels, each text's log odds of `classes_[1]`. Otherwise, for each text, the score of
            each label in the order of `classes_`. If a subclass makes `classes_` an array, so is this.

        Raises:
            NaiveBayesError: If a text is invalid, or the model has learned nothing.
        """
        score_rows = self._model.iter_scores(texts)
        if len(self._model.counts.label_ids) == 2:
            return self._match_array_type(
                [second_score - first_score for first_score, second_score in score_rows]
            )
        return self._match_array_type(list(score_rows))

    def _match_array_type(self, values: list[_Item]) -> list[_Item]:
        """Return `values` as an array if a subclass has made `classes_` one, and otherwise unchanged.

        scikit-learn's meta-estimators need arrays from every method that returns scores. The module that
        defines the array type has the conversion, so NumPy is never imported here.
        """
        array_module = sys.modules.get(type(self.classes_).__module__)
        convert: Callable[[list[_Item]], list[_Item]] = getattr(array_module, "asarray", list)
        return convert(values)

    def score(self, texts: Iterable[str], labels: Iterable[_LabelLike]) -> float:
        """Measure the accuracy on labelled texts.

        Args:
            texts: The texts to classify.
            labels: The correct label of each.

        Returns:
            The fraction of the texts whose label is predicted.

        Raises:
            NaiveBayesError: If there are no texts, or the model has learned nothing.
        """
        correct_count = 0
        text_count = 0
        for text, label in _validate_documents(texts, labels, self._model.counts.label_ids):
            text_count += 1
            if self.predict([text])[0] == label:
                correct_count += 1
        if text_count == 0:
            raise NaiveBayesError("there are no texts to score")
        return correct_count / text_count

    def explain(self, text: str) -> Explanation:
        """Show which words decide between a text's two most probable labels.

        Args:
            text: The text to classify.

        Returns:
            An Explanation: a list of (word or bigram, contribution to the log odds), largest first. It is
            empty if the model has fewer than two labels.

        >>> model = NaiveBayes().fit(["win cash", "lunch at noon"], ["spam", "ham"])
        >>> [word for word, contribution in model.explain("cashing") if contribution > 0]
        ['cashing']
        """
        return self._model.explain_text(_validate_text(text))

    # Inspection

    def get_priors(self) -> dict[_Label, float]:
        """Return P(label) for each label: its fraction of the documents, or uniform with `equal_priors`."""
        document_counts = self._model.counts.document_counts
        labels = sorted(document_counts)
        if self._model.options.equal_priors:
            return {label: 1 / len(labels) for label in labels}
        total_count = sum(document_counts.values())
        return {label: document_counts[label] / total_count for label in labels}

    def get_counts(self, token: str) -> dict[_Label, int]:
        """Look up how often a word was counted.

        Args:
            token: One word. It is normalized and stemmed as it would be in a document.

        Returns:
            Each label's count, which is 0 if the label has not counted the word. A classic model counts
            occurrences, and any other model counts the documents that contain the word.

        Raises:
            NaiveBayesError: If the model's tokenizer splits `token` into several tokens.
        """
        return self._model.get_word_counts(_validate_text(token, name="token"))

    def get_likelihoods(self, token: str) -> dict[_Label, float]:
        """Compute P(token | label) with additive smoothing.

        A classic model scores with exactly these numbers, except that it ignores a word that no label has
        counted. Any other model derives its own weights from the same counts.

        Args:
            token: As for get_counts().

        Returns:
            Each label's likelihood of the word.

        Raises:
            NaiveBayesError: As get_counts() does.

        >>> model = NaiveBayes.textbook().fit(["win cash", "lunch"], ["spam", "ham"])
        >>> model.get_likelihoods("winning")
        {'ham': 0.25, 'spam': 0.4}
        """
        table = self._model.counts.view_tables[_UNIGRAM_VIEW]
        likelihoods = {}
        for label, count in self.get_counts(token).items():
            label_total = table.totals[self._model.counts.label_ids[label]]
            likelihoods[label] = _compute_likelihood(
                count, label_total, max(table.size, 1), self._model.options.alpha
            )
        return likelihoods

    def bag_of_words(self, text: str) -> dict[str, int]:
        """Count the known words and bigrams of a text.

        Args:
            text: Any text.

        Returns:
            The number of occurrences of each term that is in `vocabulary`.
        """
        return self._model.count_known_terms(_validate_text(text))

    def labels_of(self, text: str) -> list[_Label] | None:
        """Look up the labels under which a message was learned.

        Args:
            text: A message's text, as mail_text() returns it.

        Returns:
            The labels that contain it, which may be none. The result is None if `text` is not a message, or
            the model is classic, because such texts are not tracked.
        """
        digest = self._model.training_extractor.compute_message_digest(_validate_text(text))
        return None if digest is None else self._model.counts.get_message_labels(digest)

    def summary(self) -> Summary:
        """Return the model's size and training history, as a Summary."""
        counts = self._model.counts
        return Summary(
            documents=dict(sorted(counts.document_counts.items())),
            vocabulary=self._model.compute_vocabulary_size(),
            corrected=counts.update_checksum != 0,
            pruned=counts.is_pruned,
            recent=self._model.list_recent_results(),
        )

    def telling(self, count: int = 8) -> dict[_Label, list[str]]:
        """List the most informative words and bigrams of each label.

        Args:
            count: The maximum number of terms per label, up to 1,000.

        Returns:
            For each label, the terms with the highest ratio of its count to the other labels' counts.
        """
        max_count = _validate_integer(count, "count", 1, 1000)
        rankings = _rank_informative_features(self._model.iter_vocabulary(), max_count)
        label_ids = self._model.counts.label_ids
        return {label: rankings.get(label_ids[label], []) for label in sorted(label_ids)}

    @property
    def classes_(self) -> list[_Label]:
        """The labels, sorted."""
        return self._model.counts.get_labels()

    @property
    def vocabulary(self) -> frozenset[str]:
        """The known words and bigrams. A bigram is two tokens with a space between them."""
        return frozenset(feature for feature, _ in self._model.iter_vocabulary())

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that create an empty model like this one."""
        options = self._model.options._asdict()
        if isinstance(options["stopwords"], list):
            options["stopwords"] = options["stopwords"].copy()
        return options

    def __repr__(self) -> str:
        document_counts = self._model.counts.document_counts
        return f"<NaiveBayes: {len(document_counts)} labels, {sum(document_counts.values())} documents>"

    # Options, and scikit-learn's estimator protocol

    _estimator_type = "classifier"  # scikit-learn before 1.6 reads this instead of the tags.

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return `options`. There are no nested estimators, so `deep` has no effect."""
        return self.options

    def set_params(self, **options: object) -> NaiveBayes:
        """Change options.

        Args:
            options: Any of the constructor's arguments. Once the model has learned a document, only `alpha`,
                `threshold` and `equal_priors` can change. A new `alpha` does not refit the calibration.

        Returns:
            This model.

        Raises:
            NaiveBayesError: If an option is unknown or invalid, or the existing counts depend on it.
        """
        for name in options:
            if name not in _Options._fields:
                raise NaiveBayesError(
                    f"unknown option {name!r}; the options are {', '.join(_Options._fields)}"
                )
        old_options = self.options
        if old_options["classic"]:
            old_options["views"] = True  # The constructor's default applies again if `classic` is turned off.
        new_options = _validate_options({**old_options, **options})
        if options.get("views") and new_options.classic and "classic" not in options:
            raise NaiveBayesError("views=True has no effect on a classic model; set classic=False too")
        self._model = self._model.replace_options(new_options)
        return self

    def __sklearn_clone__(self) -> NaiveBayes:
        """Return an empty model with the same options, for sklearn.base.clone()."""
        return self._wrap_model(_Model(_create_model_data(self._model.options)), [])

    def __sklearn_is_fitted__(self) -> bool:
        """Return whether the model has learned any document."""
        return bool(self._model.counts.label_ids)

    def __sklearn_tags__(self) -> SimpleNamespace:
        """Describe a classifier of strings, with the attributes of sklearn.utils.Tags."""
        return SimpleNamespace(
            estimator_type="classifier",
            requires_fit=True,
            array_api_support=False,
            no_validation=False,
            non_deterministic=False,
            _skip_test=False,
            classifier_tags=SimpleNamespace(poor_score=False, multi_class=True, multi_label=False),
            regressor_tags=None,
            transformer_tags=None,
            input_tags=SimpleNamespace(
                string=True,
                one_d_array=True,
                two_d_array=False,
                three_d_array=False,
                sparse=False,
                categorical=False,
                dict=False,
                positive_only=False,
                allow_nan=False,
                pairwise=False,
            ),
            target_tags=SimpleNamespace(
                required=True,
                single_output=True,
                multi_output=False,
                one_d_labels=False,
                two_d_labels=False,
                positive_only=False,
            ),
        )

    # Persistence

    def to_bytes(self) -> bytes:
        """Return the contents of the model's file, for storage in a database or a package.

        Raises:
            NaiveBayesError: If the model exceeds 1 GB.
        """
        lines = _encode_model(self._model.get_data())
        # For a large model, growing a buffer would copy it, and join() would take 80 more bytes per line.
        buffer = io.BytesIO(bytes(sum(map(len, lines))))
        buffer.writelines(lines)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, tokenizer: _Tokenizer | None = None) -> NaiveBayes:
        """Read a model from the contents of its file.

        Args:
            data: The result of to_bytes(), or the bytes of a saved file.
            tokenizer: The custom tokenizer that the model was made with, if any.

        Returns:
            The model.

        Raises:
            NaiveBayesError: If `data` is damaged or has a newer format, or `tokenizer` does not match.
        """
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise NaiveBayesError(f"from_bytes takes bytes, got {type(data).__name__}")
        model_data = _decode_model(io.BytesIO(data), len(data), "the data", tokenizer)
        return cls._create_instance(model_data)

    def save(self, path: _Path, mode: int = 0o666) -> None:
        """Write the model as JSON, atomically: the file always holds either the old model or the new one.

        Args:
            path: The file to create or replace.
            mode: The most permissive mode for a new file. The umask applies too, and so do the permissions
                of any file that the model was loaded from.

        Raises:
            NaiveBayesError: If the file cannot be written, or another writer has changed it since this model
                was loaded from it or saved to it.
        """
        mode = _validate_integer(mode, "mode", 0, 0o7777)
        self._file_tracker.write_file(path, _encode_model(self._model.get_data()), mode)

    @classmethod
    def load(cls, path: _Path, tokenizer: _Tokenizer | None = None) -> NaiveBayes:
        """Read a saved model.

        Args:
            path: A file that this or any earlier release saved.
            tokenizer: The custom tokenizer that the model was made with, if any.

        Returns:
            The model.

        Raises:
            NaiveBayesError: If the file is unreadable, is damaged or has a newer format, or `tokenizer` does
                not match.
        """
        if isinstance(path, str) and f'"{_FORMAT_NAME}"' in path:
            raise NaiveBayesError("load takes a path; for a model's contents, use from_bytes")
        with _convert_os_errors(path):
            with _retry_on_permission_error(lambda: open(path, "rb", buffering=2**16)) as file:
                fingerprint = _read_fingerprint(file)
                model_data = _decode_model(file, fingerprint.size, str(path), tokenizer)
            instance = cls._create_instance(model_data)
            instance._file_tracker.record_read(path, fingerprint)
        return instance

    @classmethod
    @contextmanager
    def update(cls, path: _Path, tokenizer: _Tokenizer | None = None) -> Iterator[NaiveBayes]:
        """Lock, load and save a shared model: `with NaiveBayes.update(path) as model:`.

        Any number of threads and processes may do this at once. Unless the block raises, the model is saved
        if it has changed or its file is missing. merge(), prune(), relabel() and drop_labels() return a new
        model instead of changing this one. For those, use load() and save() inside `with lock(path):`.

        Args:
            path: The model file. If it is missing, the model starts empty and only its owner may read it.
            tokenizer: As for load().

        Yields:
            The model.

        Raises:
            NaiveBayesError: As load() and save() do.
        """
        with _lock_file(path) as real_path:
            if os.path.exists(real_path):
                instance = cls.load(path, tokenizer)
            else:
                instance = cls._create_instance().set_params(tokenizer=tokenizer)
                instance._file_tracker.record_read(real_path, None)
            yield instance
            if instance._model.is_changed:
                instance.save(real_path)

    @staticmethod
    def lock(path: _Path, on_wait: Callable[[], object] | None = None) -> AbstractContextManager[object]:
        """Exclude other writers of a model file: `with NaiveBayes.lock(path):`.

        Args:
            path: The model file, which need not exist.
            on_wait: A function that is called once if another writer holds the lock.

        Returns:
            A context manager, within which save() and update() work as usual.
        """
        return _lock_file(path, on_wait)

    @classmethod
    def _create_instance(cls, data: _ModelData | None = None) -> NaiveBayes:
        """Return an instance with `data`, or an empty one. A constructor that needs arguments is skipped."""
        if cls.__init__ is NaiveBayes.__init__ or not _requires_arguments(cls):
            instance = cls()
        else:
            instance = object.__new__(cls)
            NaiveBayes.__init__(instance)
        if data is not None:
            instance._model = _Model(data, is_changed=False)
        return instance

    def __getstate__(self) -> tuple[Any, ...]:
        """For pickle and copy: the file's bytes, what the file lacks, and any other attributes."""
        # Plain tuples keep the names of private classes out of a pickle.
        fingerprints = {
            path: fingerprint and tuple(fingerprint)
            for path, fingerprint in self._file_tracker.fingerprints.items()
        }
        sources = [tuple(source) for source in self._file_tracker.sources]
        attributes = [item for item in vars(self).items() if item[0] not in ("_model", "_file_tracker")]
        return (
            self.to_bytes(),
            self._model.options.tokenizer,
            fingerprints,
            sources,
            *attributes,
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, tokenizer, fingerprints, sources, *attributes = state
        vars(self).update(attributes)
        self._model = _Model(_decode_model(io.BytesIO(data), len(data), "the data", tokenizer))
        self._file_tracker = _FileTracker()
        self._file_tracker.fingerprints.update(fingerprints)
        self._file_tracker.sources.update(_FilePermissions(*source) for source in sources)


# ==== The tools =============================================================================================
# Everything from that line to the end can be deleted. It uses only the library's public names, and the
# helpers of sections 2 and 9.

__all__ += ["mail_text", "read_corpus", "Corpus", "evaluate", "Evaluation", "main"]

# ---- 11. Mail ----------------------------------------------------------------------------------------------
# The bytes of an email message become one text: its feature headers, followed by the text of every part.
#
#     _canonicalize_message -> _parse_message -> _extract_part_texts -> _strip_encoded_blobs
#
# No input makes this section raise, and its time is linear in the input. A model identifies a message by a
# hash of this text, so a change that alters a message's text makes saved models count that message again.
#
# Nothing that the sender controls, such as a file name or a line that resembles a footer, may remove text
# that a mail client displays.
#
# Patterns are kept as strings, which `re` compiles on first use, so a process compiles only those it needs.

# On some input the email package is quadratic or recurses without bound. These limits prevent that, and
# whatever exceeds them is read as plain text. That may leave text encoded, so `filter` is then unsure.
_MAX_HEADER_LENGTH = 2_000  # bytes of a header that are decoded, and bytes in a boundary
_MAX_PART_COUNT = 5_000
_MAX_MIME_DEPTH = 30  # nested parts and messages

_FEATURE_HEADERS = """subject from reply-to to cc organization x-mailer user-agent content-type
    return-path message-id received""".split()
_MIME_HEADERS = {"content-type", "content-disposition", "content-transfer-encoding"}
_MEMO_HEADERS = {"subject", "from", "to", "cc", "date", "organization"}  # Plain memos start with these too.
_VERDICT_HEADER_NAME = b"X-Naive-Bayes"
_FILTER_HEADER_PATTERN = rb"X-(?:Naive-Bayes|Spam|Bogosity)[\w-]*"
# A header's name and colon, as in RFC 5322, but without the quote and comma that indicate a table row.
_FIELD_NAME_PATTERN = rb"[!#-+\--9;-~]{1,100}:(?!//)"
# The "From " line that starts a message in an mbox. The lookbehind requires the start of a line or a BOM. It
# comes second because a pattern that starts with a literal is found faster.
_ENVELOPE_PATTERN = (
    rb"From (?<![^\r\n\xbf]From )(?:"
    # Either the line has a time and a year, and a header follows,
    rb"(?=%(text)s\d:\d\d)(?=%(text)s\d{4})%(text)s%(newline)s(?:>From |%(field)s)"
    # or it has at most an address, and two header lines follow.
    rb"|\S{0,200} ?%(newline)s%(field)s%(text)s%(newline)s(?:[ \t]|%(field)s))"
) % {b"text": rb"[^\r\n]{0,999}", b"newline": rb"(?:\r\n?|\n)", b"field": _FIELD_NAME_PATTERN}
_MAX_ENVELOPE_LENGTH = 2_000
_EMLX_LENGTH_PATTERN = rb"\d{1,9} *\r?\n"  # Apple Mail stores this length, the message, and a property list.

# -- The stored message


def _normalize_newlines(data: bytes) -> bytes:
    """Convert CRLF and CR line endings to LF."""
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _find_match_end(pattern: bytes, data: bytes, start: int = 0) -> int:
    """Return the end offset of a match of `pattern` at offset `start`, or 0 if there is none."""
    match = re.compile(pattern).match(data, start)
    return match.end() if match else 0


class _StoredMessage(NamedTuple):
    """A message's bytes, split where a new header can be inserted."""

    envelope: bytes  # what must stay first: a BOM, or an mbox's "From " line
    content: bytes
    newline: bytes


def _remove_headers(raw: bytes, name_pattern: bytes) -> _StoredMessage:
    """Remove the headers whose names match `name_pattern`, and preserve every other byte.

    Lines are delimited as a delivery agent delimits them, so line endings are not normalized.
    """
    has_cr_endings = b"\r" in raw and b"\n" not in raw.rstrip()
    lf_view = raw.replace(b"\r", b"\n") if has_cr_endings else raw  # It has the same offsets as `raw`.
    header_start = _find_match_end(b"(?:\xef\xbb\xbf)?(?:(?:>?From (?! *:)|[ \t]).*\n){0,100}", lf_view)
    newline = b"\r\n" if _find_match_end(b".*\r\n", lf_view, header_start) else b"\n"
    # The headers end at a blank line. In a message with LF endings, a CRLF line is not blank.
    header_end = _find_match_end(rb"(?ms).*?(?=^(\n|%s)|\Z)" % newline, lf_view, header_start)
    if has_cr_endings:
        newline = b"\r"
    # A header ends at a line break that no continuation line follows. A lone CR counts as a line break, or
    # the rest of the message could be removed with the header.
    header_pattern = b"(?:%s)[ \t]*:.*?(?:\r?\n(?![ \t])|\r(?!\r?\n|[ \t])|$)" % name_pattern
    line_start_pattern = b"(?<![^%s])" % newline[-1:]
    headers = re.sub(
        b"(?is)%s(?:%s)+" % (line_start_pattern, header_pattern), b"", raw[header_start:header_end]
    )
    return _StoredMessage(raw[:header_start], headers + raw[header_end:], newline)


def _set_verdict_header(raw: bytes, value: bytes) -> list[bytes]:
    """Return a message in pieces, with its X-Naive-Bayes headers replaced by `value`, or else removed."""
    message = _remove_headers(raw, _VERDICT_HEADER_NAME)
    header = _VERDICT_HEADER_NAME + b": " + value + message.newline if value else b""
    return [message.envelope, header, message.content]


def _canonicalize_message(raw: bytes) -> bytes:
    """Remove what storage and filtering add to a message, so that all of its copies are equal."""
    if prefix_length := _find_match_end(_EMLX_LENGTH_PATTERN, raw):
        raw = raw[prefix_length : prefix_length + int(raw[:prefix_length])]
    message = _normalize_newlines(raw.removeprefix(BOM_UTF8))
    # Skip envelope lines, our own header, continuation lines and blank lines.
    start = _find_match_end(b"(?:(?:>?From (?! *:).*|X-Naive-Bayes:.*|[ \t].*|)\n){0,100}", message)
    # An mbox appends blank lines, and its variants escape "From " in ways that cannot be distinguished.
    return re.sub(b"\n>>*From ", b"\nFrom ", message[start:].rstrip())


def _is_mbox(data: bytes | bytearray) -> bool:
    """Return whether `data` starts with an envelope line."""
    prefix = data[:_MAX_ENVELOPE_LENGTH].removeprefix(BOM_UTF8).lstrip()
    return prefix.startswith(b"From ") and bool(re.match(_ENVELOPE_PATTERN, prefix))


# -- MIME structure. The email package gets the message as Latin-1, so each character stands for one byte.

_PARAMETER_PATTERN = r"""(?ax)
    [;\s] ([\w-]+) (\*\d*|) \*?                 # the name, and an RFC 2231 section such as * or *0
    \s*=\s* (?: "((?:[^"\\]+|\\.)*) | ([^;\s]*) )   # a quoted or an unquoted value
"""


def _decode_percent_escapes(value: str) -> bytes:
    """Return the bytes of a parameter value that is percent-encoded, as in a URL."""
    return binascii.a2b_qp(value.replace("%", "=").encode("latin-1"))


class _MimeHeaders:
    """The unfolded headers of one MIME part, by lower-case name."""

    def __init__(self, items: Iterable[tuple[str, str]], default_media_type: str) -> None:
        self.values: dict[str, list[str]] = {}
        for name, value in items:
            self.values.setdefault(name.lower(), []).append(value.replace("\n", ""))
        # The type and subtype, without spaces and (comments).
        media_type = re.sub(r"\([^()]*\)|\s", "", self.get_first("content-type")).partition(";")[0]
        self.media_type = media_type.lower() if "/" in media_type else default_media_type

    def get_first(self, name: str) -> str:
        """Return the value of the first header with this name, or "" if there is none."""
        return self.values.get(name, [""])[0]

    def get_parameter(self, parameter_name: str, header_name: str = "content-type") -> str:
        """Return the value of a name=value parameter, in a header of any length.

        As in RFC 2231, name*= takes precedence over name=, and name*0=, name*1= and so on are concatenated.
        The email package's get_param() takes 9 s on a header of 80 KB, and raises on some short ones.
        """
        sections: dict[str, str] = {}
        for name, section, quoted_value, value in re.findall(_PARAMETER_PATTERN, self.get_first(header_name)):
            if name.lower() == parameter_name:
                sections.setdefault(section, quoted_value + value)
        if len(sections) > 1:
            sections.pop("", None)
        numeric_order = sorted(sections, key=lambda section: (len(section), section))
        return "".join(sections[section] for section in numeric_order)

    def has_extended_parameter(self, parameter_name: str, header_name: str = "content-type") -> bool:
        """Return whether a parameter has RFC 2231's extended form, as in name*=utf-8'en'a%20b."""
        return bool(re.search(rf"(?i)\b{parameter_name}\*(0\*)?\s*=", self.get_first(header_name)))

    def list_boundaries(self) -> list[str]:
        """Return the distinct ways in which mail clients read the boundary of a multipart part."""
        boundary = self.get_parameter("boundary")
        if self.has_extended_parameter("boundary"):
            boundary = _decode_percent_escapes(boundary.split("'", 2)[-1]).decode("latin-1")
        boundaries = [boundary, re.sub(r"\\(.)", r"\1", boundary)]  # without and with backslash escapes
        if unquoted_value := re.search(
            r'(?i)[;\s]boundary\s*=\s*([^";\s][^;]*)', self.get_first("content-type")
        ):
            boundaries.append(unquoted_value[1])  # up to the semicolon, instead of the first space
        return list(dict.fromkeys(boundary.rstrip() for boundary in boundaries))


class _MimePart(NamedTuple):
    """A node of a parsed message. It has either children or a body."""

    headers: _MimeHeaders
    depth: int
    children: list[_MimePart]
    body: bytes | None  # still in its transfer encoding


class _ParsingState:
    """Tracks one message, including any attached messages, against the parsing limits."""

    def __init__(self) -> None:
        self.part_count = 0
        self.is_unreliable = False  # whether it exceeds a limit, or has an ambiguous structure


class _PartLimitError(Exception):
    """Stops the email package's parser at a message with too many parts."""


def _select_boundary(headers: _MimeHeaders, delimiters: set[str], state: _ParsingState) -> str:
    """Return the reading of a part's boundary that is among the message's `delimiters`, or else the first."""
    boundaries = headers.list_boundaries()
    used_boundaries = [boundary for boundary in boundaries if boundary in delimiters]
    boundary = (used_boundaries or boundaries)[0]
    if len(used_boundaries) > 1 or len(boundary) > _MAX_HEADER_LENGTH:
        state.is_unreliable = True
    return boundary[:_MAX_HEADER_LENGTH]


@lru_cache
def _create_mime_parser() -> Callable[[bytes, int, _ParsingState], _MimePart]:
    """Return a function that parses a message at a depth. Importing email takes 12 ms, so this is lazy."""
    from email import message_from_string
    from email.message import Message

    class BoundedMessage(Message):
        """Overrides the three methods that the parser calls, to keep it within the limits."""

        def __init__(self, depth: int, delimiters: set[str], state: _ParsingState) -> None:
            super().__init__()
            self.depth = depth
            self.delimiters = delimiters
            self.state = state
            # The parser's defect reports take 400 bytes each and are not used, so they are discarded.
            self.defects = deque(maxlen=0)  # type: ignore[assignment]

        @cached_property
        def mime_headers(self) -> _MimeHeaders:
            return _MimeHeaders(self.items(), self.get_default_type())

        def attach(self, payload: Any) -> None:
            self.state.part_count += 1
            if self.state.part_count > _MAX_PART_COUNT:
                raise _PartLimitError
            payload.depth = self.depth + 1
            super().attach(payload)

        def get_content_type(self) -> str:
            """Keep the parser out of parts that are too deep, and of attached, possibly encoded messages."""
            media_type = self.mime_headers.media_type
            if self.depth >= _MAX_MIME_DEPTH or media_type.startswith("message/"):
                return "text/plain"
            return media_type[:_MAX_HEADER_LENGTH]

        def get_boundary(self, failobj: Any = None) -> Any:
            return _select_boundary(self.mime_headers, self.delimiters, self.state) or failobj

        def convert_to_part(self) -> _MimePart:
            payload: Any = self.get_payload()
            if self.is_multipart():
                return _MimePart(
                    self.mime_headers, self.depth, [child.convert_to_part() for child in payload], None
                )
            return _MimePart(self.mime_headers, self.depth, [], payload.encode("latin-1"))

    def parse_mime(message: bytes, depth: int, state: _ParsingState) -> _MimePart:
        text = message.decode("latin-1")
        delimiters = {match[1].rstrip() for match in re.finditer("\n--(.*)", text)}
        return message_from_string(text, partial(BoundedMessage, depth, delimiters, state)).convert_to_part()

    return parse_mime


def _has_message_headers(headers: _MimeHeaders) -> bool:
    """Return whether these are the headers of an email message, rather than of a memo that resembles one."""
    if headers.values.keys() & _MIME_HEADERS or "?=" in headers.get_first("subject"):
        return True
    if "@" in headers.get_first("return-path") or "@" in headers.get_first("message-id"):
        return True
    names = headers.values.keys() & {*_FEATURE_HEADERS, "date", "mime-version"}
    if len(names) < 2:
        return False
    has_address = "@" in headers.get_first("from") or "@" in headers.get_first("to")
    return has_address or names >= {"from", "subject"} or not names <= _MEMO_HEADERS


def _separate_invalid_headers(message: bytes) -> tuple[bytes, bytes]:
    """Return a message without its invalid header lines, and those lines. The parser would stop at them."""
    header_block, separator, body = message.partition(b"\n\n")
    if not separator:
        return message, b""
    invalid_line = re.compile(b"\n(?![ \t]|%s).*" % _FIELD_NAME_PATTERN)
    return invalid_line.sub(b"", header_block) + separator + body, b"".join(
        invalid_line.findall(header_block)
    )


def _parse_message(message: bytes, depth: int, state: _ParsingState) -> tuple[_MimePart | None, bytes]:
    """Return a canonical message's root part, or None if it is not email, and the bytes left unparsed."""
    if not re.match(_FIELD_NAME_PATTERN, message):
        return None, b""
    parse_mime = _create_mime_parser()
    message, unparsed_data = _separate_invalid_headers(message)
    initial_part_count = state.part_count
    try:
        root = parse_mime(message, depth, state)
    except _PartLimitError:
        # Every part starts with a "--" line, so cutting at one of those leaves few enough parts.
        state.is_unreliable = True
        state.part_count = initial_part_count
        excess_data = message.split(b"\n--", max(_MAX_PART_COUNT - initial_part_count, 1))[-1]
        root = parse_mime(message.removesuffix(excess_data), depth, state)
        unparsed_data += excess_data
    return root if _has_message_headers(root.headers) else None, unparsed_data


# The start of a mailing list's plain-text footer: a rule, or two words that are not base64 in groups of four.
_LIST_FOOTER_PATTERN = rb"(?m)^(?=--|__| *(?!\S{4} \S{4}\b)[A-Za-z]+,? [a-z]+\s)"


def _decode_base64(data: bytes) -> bytes:
    """Decode as mail clients do: ignore stray characters, padding in the middle, and an incomplete byte."""
    decoded_data = bytearray()
    for segment in re.sub(b"[^A-Za-z0-9+/=]+", b"", data).split(b"="):
        if len(segment) % 4 == 1:
            segment = segment[:-1]
        decoded_data += binascii.a2b_base64(segment + b"==")
    return bytes(decoded_data)


def _is_base64_line(line: bytes) -> bool:
    """Return whether a line is encoded data, which unlike prose has many capitals inside words."""
    if not re.search(b"[0-9]|[A-Z]{2}", line):  # CamelCase words have inner capitals too.
        return False
    inner_capital_count = len(re.findall(b"[a-z0-9][A-Z]", line))
    return inner_capital_count >= 3 and 12 * inner_capital_count >= len(re.sub(b"[^A-Za-z0-9]+", b"", line))


def _find_list_footer(body: bytes) -> int:
    """Return the offset of a plain footer that a mailing list appended to base64, or else the body's length.

    Clients decode a footer too, so it counts as one only if it comes last and decodes to nothing readable.
    """
    footer_pattern = re.compile(_LIST_FOOTER_PATTERN)
    footer = footer_pattern.search(body)
    if footer:
        data_end = footer.start()
        for line in re.compile(b".+").finditer(body, data_end):
            if _is_base64_line(line[0]):
                data_end = line.end()
        footer = footer_pattern.search(body, data_end)
    if not footer:
        return len(body)
    decoded_footer = _decode_base64(body)[len(_decode_base64(body[: footer.start()])) :]
    readable_character = "[^\0-\b\x0e-\x1f\ufffd]"
    readable_pattern = rf"{readable_character}{{20}}|^{readable_character}{{3,}}\Z"
    return (
        len(body) if re.search(readable_pattern, decoded_footer.decode(errors="replace")) else footer.start()
    )


def _decode_transfer_encoding(body: bytes, headers: _MimeHeaders) -> bytes:
    """Return a part's body without its transfer encoding."""
    transfer_encoding = headers.get_first("content-transfer-encoding").lower()
    if "quoted-printable" in transfer_encoding:
        return binascii.a2b_qp(re.sub(b"=[ \t]+\n", b"=\n", body))
    if "base64" not in transfer_encoding:
        return body
    # Mailing lists append a plain footer, with which get_payload(decode=True) loses the footer or the body.
    footer_start = _find_list_footer(body)
    footer = body[footer_start:]
    return _decode_base64(body[:footer_start]) + (b"\n" + footer if footer else b"")


# -- Charsets

# Senders often declare a charset and use a superset of it, so the WHATWG Encoding standard decodes with the
# superset. The same table covers the aliases that Python lacks.
_SUPERSET_CODECS = {
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "iso8859-11": "cp874",
    "tis-620": "cp874",
    "gb2312": "gb18030",
    "gb_2312-80": "gb18030",
    "gbk": "gb18030",
    "big5": "big5hkscs",
    "euc_kr": "cp949",
    "cseuckr": "cp949",
    "shift_jis": "cp932",
    "cp31j": "cp932",
    "euc_jp": "euc_jis_2004",
    "iso2022_jp": "iso2022_jp_ext",
    "iso2022_jp_2": "iso2022_jp_ext",
    "koi8-ru": "koi8_u",
}
# These count as no declaration: ASCII says nothing about other bytes, and the rest are not charsets.
_IGNORED_CODECS = {"ascii", "punycode", "idna", "unicode-escape", "raw-unicode-escape"}
_PRIVATE_USE_START = 0xE000
# One or more =?charset?B?...?= words of RFC 2047, with the whitespace between them.
_ENCODED_WORDS_PATTERN = r"((?:=\?[^?]*\?[bBqQ]\?.*?\?=[ \t]*)+(?<![ \t]))"


def _find_codec(charset: str) -> str:
    """Return the name of the Python codec for a declared charset, or "" if there is none."""
    name = charset[:40].partition("*")[0]  # RFC 2231 allows a language after it, as in koi8-r*ru.
    name = name.lower().strip("' ").removeprefix("x-").removesuffix("-i")
    name = re.sub("^(windows|win|cp)-", "cp", name)
    try:
        name = codecs.lookup(_SUPERSET_CODECS.get(name, name)).name
        b"test".decode(name, "replace")  # This raises for codecs such as zlib, which do not yield text.
    except (LookupError, ValueError):
        return ""
    return "" if name in _IGNORED_CODECS else _SUPERSET_CODECS.get(name, name)


class _MessageDecoder:
    """Decodes the pieces of one message by the charsets that it declares, without statistical detection."""

    def __init__(self, message: bytes, state: _ParsingState) -> None:
        self.message = message
        self.state = state

    @cached_property
    def fallback_codec(self) -> str:
        """The codec for undeclared bytes that are not UTF-8: the first non-Unicode one in the message."""
        part_charsets = re.findall(rb"""(?i)charset=["']?([\w-]+)""", self.message)
        header_charsets = re.findall(rb"=\?([\w-]+)\?", self.message)
        for charset in (part_charsets + header_charsets)[:100]:
            codec = _find_codec(charset.decode())
            if codec and not codec.startswith("utf"):
                return codec
        return "utf-8"

    def decode_text(self, data: bytes, charset: str | None = None) -> str:
        """Decode bytes. Each undecodable byte becomes a private-use character, so it is still a feature."""
        codec = _find_codec(charset) if charset else ""
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            codec = "utf-16"
        if not codec and b"\x1b$" not in data:  # ISO 2022 escapes are valid UTF-8, but never meant as such.
            with suppress(UnicodeError):
                return data.decode()
        codec = codec or self.fallback_codec
        try:
            text = data.decode(codec, "surrogateescape")
        except UnicodeError:  # surrogateescape cannot represent bytes below 128.
            text = data.decode(codec, "replace")
        return re.sub("[\ud800-\udfff]", lambda match: chr(_PRIVATE_USE_START + ord(match[0]) % 256), text)

    def decode_header(self, value: str) -> str:
        """Decode a header's value, including its encoded words."""
        if "=?" not in value:
            return self.decode_text(value.encode("latin-1"))
        from email.errors import HeaderParseError
        from email.header import decode_header

        # decode_header() gets only the encoded words, because it treats the byte 0x85 as a line break.
        segments = re.split(_ENCODED_WORDS_PATTERN, value[:_MAX_HEADER_LENGTH])
        segments[-1] += value[_MAX_HEADER_LENGTH:]
        if "?=" in value[_MAX_HEADER_LENGTH - 1 :]:
            self.state.is_unreliable = True
        texts = []
        for index, segment in enumerate(segments):
            pieces: list[tuple[bytes, str | None]] = [(segment.encode("latin-1"), None)]
            if index % 2 == 1:  # re.split() alternates between unmatched and matched text.
                with suppress(HeaderParseError):
                    pieces = decode_header(segment)
            texts += [self.decode_text(data, charset) for data, charset in pieces]
        return "".join(texts)


# -- Encoded blobs. 30 KB of base64 would be thousands of tokens, many of which any other blob also has.

# A table for bytes.translate() that gives 1 for the base64 alphabet, including its URL variant, and else 0.
_BASE64_MASK = bytes(byte in b"+/=_-" or bytes([byte]).isalnum() for byte in range(256))
_MIN_BASE64_LINE_LENGTH = 30
_MIN_BLOB_LENGTH = 60
_BASE64_BLOCK_PATTERN = (
    r"(?am)[\w+/=-]+(?:[\s>]{1,9}[\w+/=-]{30,})*"  # full lines, which may be quoted
    r"(?:\n[ \t>]{0,8}(?![A-Z]?[a-z]+$)[\w+/=]+$){0,2}"  # a short last line, and PGP's checksum
)
_ENCODED_LINES_PATTERN = (
    r"\n(?:[> ]{0,8}(?:M[ -`]{60}"  # uuencode
    r"|(?=[!-~]{60,80}\n)(?!.*(?:://|[a-z]{8})).+)\n){2,}"  # BinHex or base85: neither a URL nor a word
    r"(?:[ -`]*\n(?=[> `]*\n[> ]*end))?"  # uuencode's short last line
)


def _is_base64_blob(block: str) -> bool:
    """Return whether a run of base64 characters is encoded data, not a rule, a path or joined words."""
    # One in 32 base64 characters is a symbol, and the alternatives have far more. A mostly white image has
    # many slashes too, but it is longer than any path.
    symbols = "+/=_-" if len(block) < 300 else "+=_-"
    symbol_count = sum(block.count(symbol) for symbol in symbols)
    return len(block) >= _MIN_BLOB_LENGTH and 8 * symbol_count < len(block)


def _strip_base64_blobs(text: str) -> str:
    """Replace each block of base64 or hexadecimal data with a space."""
    # Long runs are found in a mask, because a pattern would be tried at every word.
    mask = text.encode("ascii", "replace").translate(_BASE64_MASK)
    pieces = []
    end = 0
    while (start := mask.find(b"\1" * _MIN_BASE64_LINE_LENGTH, end)) >= 0:
        if top_level_domain := re.compile(r"(?<=\.)[a-z]{2,12}(?=/)").match(text, start):
            start = top_level_domain.end()  # A URL keeps its whole host name.
        block_match = re.compile(_BASE64_BLOCK_PATTERN).match(text, start)
        assert block_match is not None  # The character at `start` is in the alphabet.
        pieces.append(text[end:start])
        pieces.append(" " if _is_base64_blob(block_match[0]) else block_match[0])
        end = block_match.end()
    pieces.append(text[end:])
    return "".join(pieces)


def _strip_encoded_blobs(text: str) -> str:
    """Remove base64, hexadecimal and uuencoded blocks from `text`, and truncate long URLs."""
    text = text.replace("\\/", "/").replace("%2F", "/").replace("%2B", "+")  # JSON and URLs escape base64.
    text = f"\n{_strip_base64_blobs(text)}\n"
    if "#" in text:  # This is a fast pre-check: all of those alphabets have it, and most messages do not.
        text = re.sub(_ENCODED_LINES_PATTERN, "\n", text)
    text = re.sub(r"(://[!-~]{100})[!-~]+", r"\1", text)  # The rest of a URL is mostly a tracking code.
    text = re.sub(r"(data:\w+/[\w.+-]{1,80})(?:;[\w=;-]{0,80})?,\S*", r"\1", text)  # Keep the media type.
    return text.strip()


# -- HTML. All text is read, whatever the styles say. html.parser raises or is quadratic on invalid markup.

# One piece of markup, as a browser delimits it. Only the search for a closing delimiter can fail, and the
# next alternative then consumes the rest of the input, so nothing is scanned more than twice.
_MARKUP_PATTERN = (
    r"(?ais)<(?:!--(?:-?>|.*?--!?>)|(style|script)(?=[\s/>]).*?</\1[^>]*>?"  # a comment, style or script
    r"|(?:!--|(?:style|script)[\s/>])(?P<unclosed>.*)"  # one of those that is never closed
    r"""|(?P<tag>/?[a-z][^>=]*(?:=\s*(?:"[^"]*"|'[^']*'|[^\s>]*)[^>=]*){,99})>?"""  # a tag
    r"|[!?/][^>]*>?)"  # a declaration
)
_ATTRIBUTE_PATTERN = r"""([^\s/>=]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]*)))?"""
_BLOCK_TAGS = frozenset(
    """address article aside blockquote br button caption center dd details dir div dl dt fieldset figcaption
    figure footer form h1 h2 h3 h4 h5 h6 header hr img legend li main menu nav ol option p pre section summary
    table td textarea th title tr ul""".split()
)


def _convert_tag_to_text(tag: str) -> str:
    """Return a tag's URL and alt text, a line break for a block tag, or "", since tags can split a word."""
    attributes: dict[str, str] = {}
    _, *attribute_matches = re.findall(_ATTRIBUTE_PATTERN, tag)  # The first match is the tag's name.
    for name, double_quoted, single_quoted, unquoted in attribute_matches:
        attributes.setdefault(name.lower(), double_quoted + single_quoted + unquoted)
    url = "".join(attributes.get("href", attributes.get("src", "")).split())
    alt_text = attributes.get("alt", "")
    if url or alt_text:
        # In an attribute, the "&copy" of "?a=1&copy=2" is not a character reference, so it is escaped.
        return re.sub(r"&(?!#|\w+;)", "&amp;", f" {url} {alt_text} ".replace("  ", " "))
    tag_name = tag.split()[0].strip("/").lower()
    return "\n" if tag_name in _BLOCK_TAGS else ""


_TAG_TEXTS = _BoundedCache(_convert_tag_to_text, capacity=10_000)


def _convert_markup_to_text(markup: re.Match[str]) -> str:
    """Return the replacement for a match of _MARKUP_PATTERN."""
    if markup["tag"]:
        return _TAG_TEXTS[markup["tag"]]
    # Mail clients disagree about an unclosed comment, style or script, so its text is kept.
    return re.sub("<[^<>]*>", "", markup["unclosed"] or "")


def _convert_html_to_text(html: str) -> str:
    """Return the text of an HTML document, with its URLs and alt texts."""
    from html import unescape

    text = re.sub(_MARKUP_PATTERN, _convert_markup_to_text, html).replace("&nbsp;", " ")
    text = re.sub(r"(?a)&#0*(\d{1,8})\d*", r"&#\1", text)  # unescape() raises on very long numbers.
    return unescape(text)


# -- The text of a message


class _PartType(Enum):
    """How a part's body is read. The values are patterns for its media type and for its file name."""

    MESSAGE = ("message/rfc822|message/global", r"\.eml$")
    HTML = (r"\S*html", r"\.[sx]?html?$")
    TEXT = ("text/|multipart/|message/", r"\.txt$")

    def __init__(self, media_type_pattern: str, filename_pattern: str) -> None:
        self.media_type_pattern = media_type_pattern
        self.filename_pattern = filename_pattern


# Every client displays an alternative of these types. Some skip others, such as a calendar.
_DISPLAYED_MEDIA_TYPES = ("text/html", "text/plain", "multipart/")
# Of a plain alternative to HTML, the recipient sees only a preview in the message list, and spammers fill
# the rest with words typical of ham. Reading all of it raises the SpamAssassin errors from 20 to 24.
_PREVIEW_LENGTH = 150
_SPAM_TAG_PATTERN = r"(?i)[\[{*]{1,5} ?(\w{1,9} )?spam[^a-z\]}*]{0,12}[\]}*]{1,5}"  # as in [SPAM 5.2]
# Lines that RFC 3676 wraps with a trailing space, at one quotation depth. "-- " starts a signature instead.
_FLOWED_LINES_PATTERN = r"(?m)^(>*)(?!>)(?:(?! ?-- \r?\n).* \r?\n\1(?!>) ?)+"


def _format_feature_header(name: str, value: str, decoder: _MessageDecoder) -> str:
    """Return one header as a decoded `name: value` line."""
    if name == "received":  # Keep the host names, and drop the timestamps and queue IDs.
        text = " ".join([word for word in re.findall(r"(?a)[\w.-]+", value) if "." in word])
    else:
        text = decoder.decode_header(value)
        if name == "subject":
            text = re.sub(_SPAM_TAG_PATTERN, "", text)
        if len(text) > 200:  # A Message-ID can look like a blob, but is shorter and must be kept.
            text = _strip_encoded_blobs(text)
    return f"{name}: {' '.join(text.split())}"


def _extract_feature_headers(headers: _MimeHeaders, decoder: _MessageDecoder) -> str:
    """Return the feature headers of a part, one per line."""
    values = headers.values
    if values.keys() & {"received", "date", "return-path"}:
        # These identify one particular message, so it gets the line that makes a model count it once.
        values = {"message-id": [""], **values}
    lines = []
    for name in _FEATURE_HEADERS:
        for value in values.get(name, ()):
            lines.append(_format_feature_header(name, value, decoder))
    return "\n".join(lines)


def _extract_filename(headers: _MimeHeaders, decoder: _MessageDecoder) -> str:
    """Return the name of an attached file, or "" for a part that has none."""
    for parameter_name, header_name in [("filename", "content-disposition"), ("name", "content-type")]:
        if filename := headers.get_parameter(parameter_name, header_name):
            fields = re.fullmatch(r"(?P<charset>[\w-]*)'[\w-]*'(?P<name>.*)", filename)
            # Some senders write utf-8''a%20b without marking the parameter as extended.
            is_extended = headers.has_extended_parameter(parameter_name, header_name)
            if fields and (is_extended or fields["charset"].lower() == "utf-8"):
                return decoder.decode_text(_decode_percent_escapes(fields["name"]), fields["charset"])
            return decoder.decode_header(filename)
    return ""


def _classify_part(media_type: str, filename: str) -> _PartType | None:
    """Return how a part is read, if at all. Clients display a text type as declared, whatever its name is."""
    for part_type in _PartType:
        if re.match(part_type.media_type_pattern, media_type):
            return part_type
    for part_type in _PartType:
        if re.search(part_type.filename_pattern, filename.lower()):
            return part_type
    return None


def _decode_html_body(body: bytes, charset: str, decoder: _MessageDecoder) -> str:
    """Return the text of an HTML part. A <meta> charset applies if the part declares no valid one."""
    # A <meta> tag that is readable as ASCII is not in UTF-16, whatever it says.
    meta_charset = re.search(rb"""(?i)<meta [^<>]*charset=["']?(?!utf-?16)([\w-]+)""", body[:2000])
    if meta_charset and not _find_codec(charset):
        charset = meta_charset[1].decode()
    return _convert_html_to_text(decoder.decode_text(body, charset))


def _strip_binary_data(text: str) -> str:
    """Reduce a binary file that was sent as text to its readable strings, as strings(1) does.

    About one in ten random bytes is a control character, and they are spread throughout the data. So random
    data practically never has 24 consecutive ASCII characters, or 150 without a control character.
    """
    control = "\0-\b\x0e-\x1a"
    sample = text[:2000]
    control_runs = re.findall(f"[{control}]+", sample)
    if 30 * sum(map(len, control_runs)) <= len(sample):
        return text
    # One or two runs of control characters are padding around a text, and not a sign of random data.
    string_pattern = "(?s).{24,}" if len(control_runs) <= 2 else f"[^{control}]{{150,}}|[\0-\x7f]{{24,}}"
    return re.sub(rf"[{control}\s]+", " ", " ".join(re.findall(string_pattern, text)))


def _extract_body_text(part: _MimePart, filename: str, decoder: _MessageDecoder, is_superseded: bool) -> str:
    """Return the text of a part without children, or "" for an image or other non-text part."""
    part_type = _classify_part(part.headers.media_type, filename)
    if part.body is None or part_type is None:
        return ""
    body = _decode_transfer_encoding(part.body, part.headers)
    charset = part.headers.get_parameter("charset")
    if part.depth >= _MAX_MIME_DEPTH:
        decoder.state.is_unreliable = True
    elif part_type is _PartType.MESSAGE:
        return _extract_text(body, decoder.decode_text, decoder.state, part.depth + 1)
    if part_type is _PartType.HTML:
        return _decode_html_body(body, charset, decoder)

    text = decoder.decode_text(body, charset)
    if filename:
        text = _strip_binary_data(text)
    if part.headers.get_parameter("delsp").lower() == "yes":
        text = re.sub(_FLOWED_LINES_PATTERN, lambda lines: re.sub(" \r?\n>* ?", "", lines[0]), text)
    return text.lstrip()[:_PREVIEW_LENGTH] if is_superseded else text


def _extract_part_texts(
    part: _MimePart, decoder: _MessageDecoder, is_superseded: bool = False
) -> Iterator[str]:
    """Yield a part's feature headers first, then its filename, its body and the texts of its children.

    A part `is_superseded` if clients display a later alternative instead of it.
    """
    yield _extract_feature_headers(part.headers, decoder)
    filename = _extract_filename(part.headers, decoder)
    if filename:
        yield f"attachment: {filename}"
    yield _extract_body_text(part, filename, decoder, is_superseded)
    displayed_index = 0
    if "alternative" in part.headers.media_type:
        for index, child in enumerate(part.children):
            if child.headers.media_type.startswith(_DISPLAYED_MEDIA_TYPES):
                displayed_index = index
    for index, child in enumerate(part.children):
        yield from _extract_part_texts(child, decoder, is_superseded=index < displayed_index)


def _extract_text(
    raw: bytes, decode_plain_text: Callable[[bytes], str], state: _ParsingState, depth: int = 0
) -> str:
    """Return the text of a message, or apply `decode_plain_text` if `raw` is not a message.

    All commands read messages through this function. An attached message recurses with a greater `depth`.
    """
    message = _canonicalize_message(raw)
    root, unparsed_data = _parse_message(message, depth, state)
    if root is None:
        stored_text = _remove_headers(raw, _FILTER_HEADER_PATTERN)  # A plain text may have been filtered too.
        if _is_mbox(raw):
            return decode_plain_text(stored_text.content)
        return decode_plain_text(stored_text.envelope.removeprefix(BOM_UTF8) + stored_text.content)
    decoder = _MessageDecoder(message, state)
    header_text, *body_texts = _extract_part_texts(root, decoder)
    body_texts.append(decoder.decode_text(unparsed_data))
    body_text = _strip_encoded_blobs("\n".join(filter(None, body_texts)).replace("\r\n", "\n"))
    # A blank line keeps a body that starts like a header from being read as one.
    separator = "\n\n" if re.match("[a-z-]+:", body_text) else "\n"
    return (header_text + separator + body_text).strip("\n")


def _extract_message_text(raw: bytes, state: _ParsingState) -> str:
    """Return the text of any bytes, and record in `state` whether they exceed a parsing limit."""
    return _extract_text(raw, _MessageDecoder(b"", state).decode_text, state)


def mail_text(raw: bytes) -> str:
    r"""Convert an email message to the text that the classifier reads.

    Args:
        raw: The message's bytes. Bytes that are not a message are decoded as plain text.

    Returns:
        Selected headers, one per line, followed by the text of all parts. The result does not depend on how
        the message was stored.

    Raises:
        NaiveBayesError: If `raw` is not bytes.

    >>> mail_text(b"From: a@example.com\nSubject: =?utf-8?Q?Caf=C3=A9?=\n\nAt noon?")
    'subject: Café\nfrom: a@example.com\nAt noon?'
    """
    if not isinstance(raw, (bytes, bytearray)):
        raise NaiveBayesError(f"mail_text takes bytes, got {type(raw).__name__}; open the file with 'rb'")
    return _extract_message_text(bytes(raw), _ParsingState())


# ---- 12. Input ---------------------------------------------------------------------------------------------
# Paths become documents: from text files, mailboxes and directories, from tables, and from labelled corpora.
#
# Input is streamed and read once, so it may be a pipe of any length. Whatever is left out is counted by
# reason in a `skipped` counter. Ambiguous input raises an error that names the option which resolves it.

_SourceLocation = str  # a file's name, name:line or name#message
_SkipCounter = Counter[str]


class _InputDocument(NamedTuple):
    """A text that was read from a file, stdin or an argument."""

    location: _SourceLocation
    text: str
    label_cells: Mapping[str, str] = {}  # for a table row: its cells in the label columns, by column name


def _normalize_name(name: object) -> str:
    """Return the form that the spellings of a label or column name share: "Spam" and "spam "; 1 and 1.0."""
    normalized_name = unicodedata.normalize("NFKC", str(name)[:500].lstrip("\ufeff"))
    normalized_name = " ".join(normalized_name.casefold().split())
    if whole_number := re.fullmatch(r"(-?\d+)(\.0+)?(e\+0+)?", normalized_name):
        return whole_number[1]
    return normalized_name.removesuffix(".") or normalized_name


@contextmanager
def _add_error_context(context: str) -> Iterator[None]:
    """Prefix the message of any NaiveBayesError in the block with `context`."""
    try:
        yield
    except NaiveBayesError as error:
        raise NaiveBayesError(f"{context}: {error}") from None


_ColumnSelector = Union[str, int]  # a name, or a number from 1


class _ReaderOptions(NamedTuple):
    """How files are to be read. Column selectors are normalized by _normalize_name."""

    encoding: str
    by_line: bool
    text_columns: list[str]
    label_column: str  # empty if it was not specified
    infers_label_column: bool = True  # whether a column's values may identify it, if no name does
    label: str | None = None  # the label that all documents get, if the user gave one


def _validate_reader_options(
    encoding: str,
    by_line: bool,
    text_column: _ColumnSelector | Sequence[_ColumnSelector] | None,
    label_column: _ColumnSelector | None = None,
) -> _ReaderOptions:
    """Validate the reading options of read_corpus() or of a command."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "?")  # An empty name would select the locale's encoding.
    except (LookupError, TypeError, ValueError):
        raise NaiveBayesError(f"unknown encoding {encoding!r}; try utf-8 or cp1252") from None
    text_columns = text_column if isinstance(text_column, (list, tuple)) else [text_column]
    return _ReaderOptions(
        encoding=encoding,
        by_line=by_line,
        text_columns=[_normalize_name(column) for column in text_columns if column is not None],
        label_column="" if label_column is None else _normalize_name(label_column),
    )


# -- Streams

_PREFIX_SIZE = 2**16  # bytes from which a stream's format is detected
_GZIP_SIGNATURE = b"\x1f\x8b"
# The first bytes of formats that cannot be read, and what the error message says of each.
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": "a workbook or zip archive; save it as CSV, or unpack it",
    rb"\xd0\xcf\x11\xe0": "in an Office format, such as .xls or Outlook's .msg; save it as CSV or .eml",
    rb"!BDN": "an Outlook .pst store; export it as mbox",
    b"(?i)([ \r\n]|%[^\n]*\n)*@relation": "Weka's ARFF; save it as CSV",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc|Rar!\x1a|\(\xb5/\xfd|.{256}\0ustar": "an archive; unpack it",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8.a|PAR1\x15|SQLite format 3\0": "not text; export it as text",
}


class _ReplayStream(io.RawIOBase):
    """Yields the bytes that were already read from a stream, and then the rest of that stream."""

    def __init__(self, prefix: bytes, source: io.BufferedIOBase) -> None:
        self.prefix_stream = io.BytesIO(prefix)
        self.source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # read1() returns what is available, so a line from a pipe is passed on as soon as it arrives.
        data = self.prefix_stream.read(len(buffer)) or self.source.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _InputStream(io.BufferedReader):
    """A binary stream whose first _PREFIX_SIZE bytes are also available as `prefix`.

    All format detection uses `prefix`, because what peek() returns depends on the timing of a pipe. If
    `is_interactive`, the prefix ends with the first line, since the sender may be waiting for an answer.
    """

    def __init__(self, source: io.BufferedIOBase, is_interactive: bool = False) -> None:
        self.prefix = source.readline(_PREFIX_SIZE) if is_interactive else source.read(_PREFIX_SIZE)
        has_ended = not is_interactive and len(self.prefix) < _PREFIX_SIZE
        # A terminal would wait for more input if it were read again after its end.
        super().__init__(_ReplayStream(self.prefix, io.BytesIO() if has_ended else source))


@contextmanager
def _open_input(path: str) -> Iterator[_InputStream]:
    """Open a file, and decompress it if it is gzipped."""
    with _convert_os_errors(path), open(path, "rb") as file:
        stream = _InputStream(file)
        if not stream.prefix.startswith(_GZIP_SIGNATURE):
            yield stream
            return
        import gzip

        try:
            yield _InputStream(gzip.GzipFile(fileobj=stream))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise NaiveBayesError(f"{path}: a damaged or truncated gzip archive; restore it") from error


def _build_decoding_error(location: _SourceLocation, encoding: str) -> NaiveBayesError:
    """Return the error for bytes that are invalid in `encoding`. Encodings are never guessed."""
    common_encodings = ["cp1252", "latin-1", "utf-16", "utf-8"]
    other_encodings = [
        name for name in common_encodings if codecs.lookup(name).name != codecs.lookup(encoding).name
    ]
    return NaiveBayesError(
        f"{location}: not {encoding} text; repair the line if a character is truncated,"
        f" or else specify the encoding, as in --encoding {' or '.join(other_encodings[:3])}"
    )


def _reject_binary_data(data: bytes, name: str, encoding: str) -> None:
    """Raise if the first bytes of a file show that it is not text in `encoding`."""
    for signature, problem in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise NaiveBayesError(f"{name}: this is {problem}")
    # UTF-16 text can be valid UTF-8, but has many NUL bytes.
    sample = data[:300]
    if sample.count(0) > 5 + len(sample) // 10 and b"\0" not in "a".encode(encoding):
        raise _build_decoding_error(name, encoding)


def _decode_file(name: str, encoding: str, data: bytes) -> str:
    """Decode the whole contents of a text file."""
    _reject_binary_data(data[:_PREFIX_SIZE], name, encoding)
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        line_number = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise _build_decoding_error(f"{name}:{line_number}", encoding) from None


def _decode_stream(
    stream: _InputStream,
    name: str,
    encoding: str,
    newline: str | None = None,
    block_length: int | None = None,
) -> Iterator[str]:
    """Yield lines as they arrive, or else blocks of `block_length`. `newline` is as for open()."""
    _reject_binary_data(stream.prefix, name, encoding)
    # Invalid bytes are escaped here and detected piece by piece, so that the error can name their line.
    reader = io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
    read_piece = (
        partial(reader.read, block_length) if block_length else partial(reader.readline, _MAX_TEXT_LENGTH + 1)
    )
    line_number = 1
    try:
        piece = read_piece().removeprefix("\ufeff")
        while piece:
            if len(piece) > _MAX_TEXT_LENGTH:
                raise _build_length_error(f"{name}:{line_number}")
            piece.encode()  # This raises if any byte was escaped.
            yield piece.replace("\0", " ")  # The csv module rejects NUL before Python 3.11.
            line_number += piece.count("\n") if block_length else 1
            piece = read_piece()
    except UnicodeError as error:
        if isinstance(error, UnicodeEncodeError):
            line_number += piece.count("\n", 0, error.start)
        raise _build_decoding_error(f"{name}:{line_number}", encoding) from None


# -- Text files and mailboxes

_DELETED_HEADER_PATTERN = (
    rb"(?im)^((X-)?Status:[ ROAFT]*D[ ROAFT]*$"  # an mbox's flag D
    rb"|X-Mozilla-Status: *\w{3}[89a-f]|X-Mozilla-Status2: *\w\w[2367abef]"  # Thunderbird's flag bits
    rb"|X-IMAP:)"  # an IMAP server's internal first message
)
_EMLX_DELETED_FLAG = 2
# A Maildir file's name ends in ":2," and its flags. On Windows, ; or ! replaces the colon.
_MAILDIR_PATH_PATTERN = r"\bcur[/\\][^/\\]*[:;!]2,[A-Za-z]*$"
_TRASHED_PATH_PATTERN = r"[:;!]2,[A-Z]*T[A-Za-z]*(\.gz)?$"
_CONTENT_LENGTH_PATTERN = rb"(?i)\nContent-Length: *(\d{1,10})\s"
_GMAIL_LABELS_PATTERN = rb"(?im)^X-Gmail-Labels:(.*(?:\n[ \t].*)*)"  # Google Takeout adds this header.
_SPAM_LABELS = {"spam", "junk"}
_DELETED_REASON = "messages marked deleted"
_FILE_NOT_FOUND_REASON = "files that vanished"


class _MboxSplitter:
    """Splits an mbox into messages, holding one at a time. Any other stream is one message.

    The mailbox module would split at any line that starts with "From ", and cannot read a pipe.
    """

    def __init__(self, stream: _InputStream, name: str) -> None:
        self.stream = stream
        self.name = name
        self.buffer = bytearray()  # It starts with the current message.

    def read_block(self) -> bool:
        """Extend the buffer, and return whether the stream had more data."""
        block = self.stream.read(_PREFIX_SIZE)
        self.buffer += block
        return bool(block)

    def find_next_envelope(self) -> int:
        """Return the offset of the envelope line after the current message's, or else of the stream's end."""
        if len(self.buffer) < _MAX_ENVELOPE_LENGTH:
            self.read_block()
        is_mbox = _is_mbox(self.buffer)
        search_start = self.buffer.find(b"From ") + 1
        while True:
            if is_mbox and (envelope := re.compile(_ENVELOPE_PATTERN).search(self.buffer, search_start)):
                return envelope.start()
            if len(self.buffer) > _MAX_TEXT_LENGTH:
                raise _build_length_error(self.name)
            # An envelope may span two blocks.
            search_start = max(search_start, len(self.buffer) - _MAX_ENVELOPE_LENGTH)
            if not self.read_block():
                return len(self.buffer)

    def apply_content_length(self, end: int) -> int:
        """Return the current message's end by its Content-Length header, if that is valid and beyond `end`.

        Dovecot writes this header, and does not escape "From " lines in the body. It is valid only if it
        points at an envelope or at the stream's end, and covers no message with such a header of its own.
        """
        blank_line = re.compile(rb"\n\r?\n").search(self.buffer, 0, end)
        content_length = re.compile(_CONTENT_LENGTH_PATTERN)
        header = blank_line and content_length.search(self.buffer, 0, blank_line.end())
        if not blank_line or not header:
            return end
        declared_end = blank_line.end() + int(header[1])
        if not end < declared_end <= _MAX_TEXT_LENGTH:
            return end
        while len(self.buffer) < declared_end + _MAX_ENVELOPE_LENGTH and self.read_block():
            pass
        following_data = self.buffer[declared_end : declared_end + _MAX_ENVELOPE_LENGTH]
        is_at_end = len(self.buffer) == declared_end + len(following_data) and not following_data.strip()
        is_at_envelope = (
            _is_mbox(following_data) and b"\n" in self.buffer[declared_end - 1 : declared_end + 2]
        )
        if (is_at_end or is_at_envelope) and not content_length.search(self.buffer, end, declared_end):
            return declared_end
        return end

    def iter_messages(self) -> Iterator[tuple[_SourceLocation, bytes]]:
        """Yield each message with its location, which has a number if there are several."""
        number = 0
        is_last = False
        while not is_last:
            number += 1
            end = self.find_next_envelope()
            if end < len(self.buffer):
                end = self.apply_content_length(end)
            message = bytes(self.buffer[:end])
            del self.buffer[:end]
            is_last = not self.buffer[:_MAX_ENVELOPE_LENGTH].strip()
            yield self.name if is_last and number == 1 else f"{self.name}#{number}", message


def _find_skip_reason(raw: bytes, label: str | None) -> str | None:
    """Return why a stored message is skipped: it is flagged as deleted, or its flags contradict `label`."""
    if re.match(_EMLX_LENGTH_PATTERN, raw):
        flags = re.search(rb"<key>flags</key>\s*<integer>(\d{1,20})", raw.rpartition(b"<plist")[2])
        return _DELETED_REASON if flags and int(flags[1]) & _EMLX_DELETED_FLAG else None
    if not _is_mbox(raw):  # Only an mbox stores flags in headers. Elsewhere, the sender wrote them.
        return None
    header_block = _normalize_newlines(raw).lstrip().partition(b"\n\n")[0]
    if re.search(_DELETED_HEADER_PATTERN, header_block):
        return _DELETED_REASON
    if gmail_header := re.search(_GMAIL_LABELS_PATTERN, header_block):
        header_value = _MessageDecoder(b"", _ParsingState()).decode_header(
            gmail_header[1].decode("latin-1").replace("\n", "")
        )
        gmail_labels = {name.strip().lower() for name in header_value.split(",")}
        if "trash" in gmail_labels:
            return _DELETED_REASON
        if label is not None and ("spam" in gmail_labels) != (_normalize_name(label) in _SPAM_LABELS):
            return f"messages whose Gmail Spam label disagrees with the label {label!r}"
    return None


def _starts_with_message(stream: _InputStream) -> bool:
    """Return whether a stream contains mail, without consuming any of it."""
    header_block, separator, _ = _canonicalize_message(stream.prefix).partition(b"\n\n")
    root, _ = _parse_message(header_block + separator, 0, _ParsingState())
    return root is not None


def _read_stream_documents(
    stream: _InputStream, name: str, options: _ReaderOptions, skipped: _SkipCounter
) -> Iterator[_InputDocument]:
    """Yield a text or a message, each message of an mbox, or each line if `options.by_line` is set."""
    if options.by_line:
        newline = "\n" if b"\n" in stream.prefix else ""  # Among LF endings, a stray CR ends no line.
        for line_number, line in enumerate(_decode_stream(stream, name, options.encoding, newline), 1):
            yield _InputDocument(f"{name}:{line_number}", line)
        return
    for location, raw in _MboxSplitter(stream, name).iter_messages():
        if skip_reason := _find_skip_reason(raw, options.label):
            skipped[skip_reason] += 1
        else:
            decode_plain_text = partial(_decode_file, location, options.encoding)
            yield _InputDocument(location, _extract_text(raw, decode_plain_text, _ParsingState()))


def _read_file_documents(
    path: str, options: _ReaderOptions, skipped: _SkipCounter
) -> Iterator[_InputDocument]:
    """Yield the documents of a file that is not a table. A file of mail is never read by line."""
    if re.search(_TRASHED_PATH_PATTERN, path):
        skipped[_DELETED_REASON] += 1
        return
    try:
        with _open_input(path) as stream:
            if options.by_line and _starts_with_message(stream):
                options = options._replace(by_line=False)
            yield from _read_stream_documents(stream, path, options, skipped)
    except NaiveBayesError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        skipped[_FILE_NOT_FOUND_REASON] += 1


# -- Directories

_HIDDEN_NAME_PATTERN = r"(?i)\.|__MACOSX"
_IGNORED_FILE_PATTERN = r"""(?ix)
    readme(\..*)? | licen[cs]e | thumbs\.db | desktop\.ini | .*~
    | .*\.msf | msgfilterrules\.dat | popstate\.dat | (filter|junk)log\.html             # Thunderbird
    | .*\.emlxpart | info\.plist | table_of_contents                                     # Apple Mail
    | (dovecot[.-]|courier(imap|pop)|cyrus\.).* | maildir(folder|size) | subscriptions   # IMAP servers
    | [,\#]\d+                                                                           # deleted by MH
"""


class _DirectoryListing(NamedTuple):
    """The sorted paths in a directory that may contain documents."""

    files: list[str]
    subdirectories: list[str]


def _list_directory(directory: str, skipped: _SkipCounter) -> _DirectoryListing:
    """List a directory, without hidden entries and the metadata of mail clients and servers."""
    with _convert_os_errors(directory):
        entries = sorted(os.scandir(directory), key=attrgetter("name"))
        directory_names = {entry.name for entry in entries if entry.is_dir()}
    is_maildir = len(directory_names & {"cur", "new", "tmp"}) > 1  # A copy may have lost an empty directory.
    is_apple_mailbox = "Messages" in directory_names or os.path.abspath(directory).endswith(".mbox")

    listing = _DirectoryListing([], [])
    for entry in entries:
        is_hidden = re.match(_HIDDEN_NAME_PATTERN, entry.name)
        if entry.name not in directory_names:
            if is_maildir or is_hidden or re.fullmatch(_IGNORED_FILE_PATTERN, entry.name):
                skipped["hidden, README or index files"] += 1
            elif os.path.isfile(entry.path):
                listing.files.append(entry.path)
            else:  # Opening a named pipe would block forever.
                skipped["pipes, devices or broken links"] += 1
        elif is_maildir and entry.name in ("cur", "new"):
            listing.subdirectories.append(entry.path)
        elif is_maildir and entry.name == "tmp":
            continue
        elif (
            is_maildir
            or is_hidden
            or (is_apple_mailbox and re.fullmatch(r"(?i)Attachments|.*\.mbox", entry.name))
        ):
            skipped["hidden or other directories"] += 1
        else:
            listing.subdirectories.append(entry.path)
    return listing


def _walk_files(path: str, skipped: _SkipCounter) -> Iterator[str]:
    """Yield `path` if it is a file, or else the files at any depth below it."""
    # The path must exist, except that a client renames a Maildir file whenever it changes a flag.
    with _convert_os_errors(path):
        os.stat(os.path.dirname(path) if re.search(_MAILDIR_PATH_PATTERN, path) else path)
    if not os.path.isdir(path):
        yield path
        return
    pending_directories = [path]
    visited_directories = set()  # Symbolic links can form a cycle.
    while pending_directories:
        directory = pending_directories.pop()
        real_path = os.path.realpath(directory)
        if not os.path.isdir(directory):
            skipped[_FILE_NOT_FOUND_REASON] += 1
        elif real_path not in visited_directories:
            visited_directories.add(real_path)
            listing = _list_directory(directory, skipped)
            pending_directories += reversed(listing.subdirectories)
            yield from listing.files


# -- Tables
# A table is read in three steps:
#
# 1. _parse_table splits the file into rows of cells, whatever its format.
# 2. _infer_schema finds the header, the text columns and the label column in a sample of the rows.
# 3. _TableReader reads every row by that schema. _TableWriter writes the rows back with predictions.
#
# Column names and labels are compared after _normalize_name, so their case and spacing never matter.

_MAX_COLUMN_COUNT = 5_000
_SAMPLE_ROW_COUNT = 1_000  # enough for each of a few hundred labels to repeat
_MAX_LOOKAHEAD_ROW_COUNT = 50_000  # including empty rows, which the sample skips
_SAMPLE_LENGTH = 100_000  # characters from which the delimiter is detected
_TEXT_COLUMN_NAMES = "text message body content sms review comment sentence tweet".split()
_LABEL_COLUMN_NAMES = "label labels class category target sentiment is_spam spam".split()
_OTHER_COLUMN_NAMES = "subject description feedback utterance predicted probability".split()
# A name that marks its row as the header. "spam" does not, because it is more often a label.
_COLUMN_NAME_PATTERN = r"(?!spam\b)(\w*_|email|review )?({})s?|id|unnamed: .*".format(
    "|".join(_TEXT_COLUMN_NAMES + _LABEL_COLUMN_NAMES + _OTHER_COLUMN_NAMES)
)
_COMMON_LABELS = {"spam", "ham", "pos", "neg", "positive", "negative", "true", "false", "0", "1"}
_PREDICTION_COLUMN_NAMES = ["predicted", "probability", "unsure"]  # The classify command adds these.
# The same, including runners-up such as predicted_2, and pandas' suffix for a duplicate name, such as ".1".
_PREDICTION_NAME_PATTERN = r"((predicted|probability)(_\d+)?|unsure)(\.\d)?"
_MISSING_VALUE_PATTERN = r"|NA|(?i:nan|null|<na>|#?n/a|#[a-z/0]+[!?])"  # from R, pandas and spreadsheets
# A date, a time, a year or a timestamp; or 4-Jan and Jan-27, as spreadsheets abbreviate dates.
_DATE_PATTERN = r"\d[-/.]\w+[-/.]\d|\d:\d\d|\b(19|20)\d\d\b|^\d{8,}$|^(\d+-[a-z]{3}|[a-z]{3}-\d\d)$"
# JSON starts with an object's key, an empty array, or an array of arrays of strings. A tab after the object
# shows that it is only the first cell of a TSV.
_JSON_START_PATTERN = r'[\s\ufeff]*(\[\s*)?(\{\s*"(?!.*\}\t)|\[\]\s*$|(?<=[\[\s])\[\s*")'
# fastText's prefix starts the file or ends its first two lines. Anywhere else, a text is quoting it.
_FASTTEXT_START_PATTERN = r"__label__|(.*\s__label__\S+ *([\r\n]+|\Z)){2}"


class _TableRow(NamedTuple):
    """One row of a table."""

    line_number: int  # from 1; the header that is generated for JSON or fastText has 0
    cells: list[str]
    source: str | dict[str, object]  # the row's lines as written, or its JSON object
    repeat_count: int = 1  # A run of identical empty rows is one _TableRow, since Excel can write a million.


def _has_table_extension(path: str) -> bool:
    """Return whether a file is named like a table."""
    return bool(re.search(r"(?i)\.([ct]sv|(nd)?jsonl?|xlsx?)(\.gz)?$", path))


def _reject_misnamed_table(path: str, options: _ReaderOptions) -> None:
    """Raise if a file that would be read as one text looks like a table, as Excel's .txt export does."""
    if options.by_line or _has_table_extension(path) or not os.path.isfile(path):
        return
    name = f'"?({_COLUMN_NAME_PATTERN})"?'
    delimiter = "[\t,;|]"
    header_pattern = rf"(.*\n){{0,2}}({name}{delimiter}\S|.*{delimiter}{name}({delimiter}|\r?\n))"
    two_tab_rows_pattern = r"[^\t\n]*\w\t.*\n[^\t\n]+\t"
    with _open_input(path) as stream:
        prefix = stream.prefix.decode(options.encoding, "ignore").lstrip("\ufeff").lower()
        if re.match(f"{header_pattern}|{two_tab_rows_pattern}", prefix) and not _starts_with_message(stream):
            raise NaiveBayesError(
                f"{path}: this looks like a table; pass --text-column to read its rows or, to train on it,"
                " pass its path without a label. On stdin it is one text"
            )


def _check_column_count(column_count: int, name: str) -> None:
    """Raise if a table is too wide, before its rows are padded to that width."""
    if column_count > _MAX_COLUMN_COUNT:
        raise NaiveBayesError(f"{name}: exceeds the limit of {_MAX_COLUMN_COUNT:,} columns; delete some")


_LineRun = tuple[str, int]  # a line, and how many times in a row it occurs


def _group_lines(lines: Iterable[str]) -> Iterator[_LineRun]:
    """Collapse identical consecutive lines."""
    for line, copies in groupby(lines):
        count = 0
        for _ in copies:
            count += 1
        yield line, count


def _take_until_length(
    items: Iterator[_Item], get_text: Callable[[_Item], str], min_length: int
) -> list[_Item]:
    """Consume and return items until their texts total more than `min_length` characters, or they end."""
    return next(_split_into_chunks(items, get_text, sys.maxsize, min_length), [])


# -- Tables, step 1: delimited text


def _quote_cell(cell: str) -> str:
    """Return a cell in CSV quotes."""
    return '"' + cell.replace('"', '""') + '"'


def _convert_backslash_escapes(line: str) -> str:
    """Replace each quote that is escaped with a backslash, as R writes it, with a doubled quote."""
    return re.sub(r"\\.", lambda escape: '""' if escape[0] == '\\"' else escape[0], line)


class _CsvFieldLimit:
    """A context manager that lifts the csv module's global field size limit while any thread is in it."""

    def __init__(self) -> None:
        self.lock = allocate_lock()
        self.user_count = 0
        self.original_limit = 0

    def __enter__(self) -> None:
        import csv

        with self.lock:
            if self.user_count == 0:
                self.original_limit = csv.field_size_limit(2 * _MAX_TEXT_LENGTH)
            self.user_count += 1

    def __exit__(self, *exception_info: object) -> None:
        import csv

        with self.lock:
            self.user_count -= 1
            if self.user_count == 0:
                csv.field_size_limit(self.original_limit)


_CSV_FIELD_LIMIT = _CsvFieldLimit()
_MAX_ROW_LINE_COUNT = 1_000_000
_MAX_DELIMITER_COUNT = 1_000_000  # outside quotes in one line; splitting more could exhaust the memory


class _Dialect(NamedTuple):
    """How a delimited table is written."""

    delimiter: str
    has_quoting: bool = True
    is_strict: bool = False  # whether invalid quoting is detected, rather than read as well as possible
    skips_initial_space: bool = False
    sample_values: frozenset[tuple[int, str]] = frozenset()  # of a TSV, for _has_unescaped_quotes


class _RowParseResult(NamedTuple):
    """One attempt to parse a row."""

    cells: list[str] | None  # None if the quoting is invalid
    lines: list[str]  # those that were consumed


class _DelimitedParser:
    """Parses delimited text with the csv module. Where the quoting is invalid, each line is one row.

    So a valid file is read as it was written, and an invalid quote never absorbs the following rows.
    """

    def __init__(self, line_runs: Iterable[_LineRun], name: str, dialect: _Dialect) -> None:
        import csv

        # A reader is created several times as fast from another reader's dialect as from keywords.
        self.strict_csv_dialect = csv.reader(
            [],
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=dialect.skips_initial_space,
            strict=True,
        ).dialect
        self.line_runs = iter(line_runs)
        self.unread_runs: list[_LineRun] = []  # a stack of lines to read before `line_runs`
        self.name = name
        self.dialect = dialect
        self.line_number = 1  # of the current row's first line
        self.row_widths: deque[int] = deque(maxlen=3)  # of the latest non-empty rows
        self.prefers_backslash_escapes = False

    def read_run(self) -> _LineRun | None:
        """Consume the next line with all its repeats, or return None at the end."""
        return self.unread_runs.pop() if self.unread_runs else next(self.line_runs, None)

    def consume_lines(self, consumed_lines: list[str]) -> Iterator[str]:
        """Yield the lines of one row while it is within the limits, and append them to `consumed_lines`."""
        row_length = 0
        quote_count = 0
        while run := self.read_run():
            line, count = run
            if count > 1:
                self.unread_runs.append((line, count - 1))
            consumed_lines.append(line)
            row_length += len(line)
            if row_length > _MAX_TEXT_LENGTH or len(consumed_lines) > _MAX_ROW_LINE_COUNT:
                raise NaiveBayesError(
                    f"{self.name}:{self.line_number}: this row exceeds the limit of"
                    f" {_MAX_TEXT_LENGTH // 10**6} MB or {_MAX_ROW_LINE_COUNT:,} lines;"
                    " close its quote, or truncate it"
                )
            if len(line) > _MAX_DELIMITER_COUNT:
                self.check_delimiter_count(line if quote_count % 2 == 0 else '"' + line)
            quote_count += line.count('"')
            yield line

    def check_delimiter_count(self, line: str) -> None:
        """Raise if a long line has far too many cells, without splitting it."""
        if self.dialect.has_quoting:  # A quote opens a quoted cell only at the start of a cell.
            line = re.sub(f'(?<![^{self.dialect.delimiter} ])"[^"]*(?:""[^"]*)*"?', "", line)
        delimiter_count = line.count(self.dialect.delimiter)
        if delimiter_count > _MAX_DELIMITER_COUNT:
            _check_column_count(delimiter_count, f"{self.name}:{self.line_number}")

    def try_parse_row(self, has_backslash_escapes: bool) -> _RowParseResult:
        """Consume and parse the next row."""
        import csv

        consumed_lines: list[str] = []
        lines = self.consume_lines(consumed_lines)
        if has_backslash_escapes:
            lines = map(_convert_backslash_escapes, lines)
        reader = csv.reader(lines, self.strict_csv_dialect, strict=self.dialect.is_strict)
        try:
            with _CSV_FIELD_LIMIT:
                return _RowParseResult(next(reader), consumed_lines)
        except csv.Error:
            return _RowParseResult(None, consumed_lines)

    def record_width(self, cell_count: int) -> None:
        """Note the width of a row. In R's output, the rows after the first have one more cell than it."""
        if not self.row_widths:
            self.row_widths.append(cell_count + 1)
        self.row_widths.append(cell_count)

    def rank_result(self, result: _RowParseResult) -> tuple[bool, bool]:
        """Return whether a result is valid, and whether it is also as wide as a recent row."""
        return result.cells is not None, len(result.cells or ()) in self.row_widths

    def parse_row(self) -> _RowParseResult:
        """Parse the next row. If it has a backslash before a quote, try both conventions for escaping."""
        result = self.try_parse_row(self.prefers_backslash_escapes)
        if all(self.rank_result(result)) or not any('\\"' in line for line in result.lines):
            return result
        self.unread_runs += [(line, 1) for line in reversed(result.lines)]
        other_result = self.try_parse_row(not self.prefers_backslash_escapes)
        if self.rank_result(other_result) > self.rank_result(result):
            self.prefers_backslash_escapes = not self.prefers_backslash_escapes
            return other_result
        self.unread_runs += [(line, 1) for line in reversed(other_result.lines)]
        return self.try_parse_row(self.prefers_backslash_escapes)

    def repair_row(self, line_number: int, line: str) -> _TableRow:
        """Parse one line from a program that does not escape the quotes inside a cell.

        A CSV row's source is quoted anew, so that any cells that are appended to it stay separate.
        """
        import csv

        delimiter = self.dialect.delimiter
        content = line.rstrip("\r\n")
        if delimiter == "\t":
            return _TableRow(line_number, content.split("\t"), line)
        if content.count('"') % 2 == 1 and not content.endswith('"'):
            raise NaiveBayesError(
                f"{self.name}:{line_number}: a quote is not closed; close it,"
                ' and write each " inside a quoted text as ""'
            )
        with _CSV_FIELD_LIMIT:
            [cells] = csv.reader([content], delimiter=delimiter)
        requoted_content = delimiter.join(_quote_cell(cell) for cell in cells)
        return _TableRow(line_number, cells, line.replace(content, requoted_content, 1))

    def parse_simple_line(self, line: str) -> list[str] | None:
        """Return the cells of a line that is a valid row by itself, or else None. This is the fast path."""
        import csv

        if '\\"' in line or len(line) > _MAX_DELIMITER_COUNT:
            return None
        try:
            return next(csv.reader([line], self.strict_csv_dialect))
        except csv.Error:
            return None

    def iter_rows(self) -> Iterator[_TableRow]:
        """Yield every row."""
        while run := self.read_run():
            line, count = run
            cells = self.parse_simple_line(line)
            if cells is None:
                self.unread_runs.append(run)
                yield from self.parse_complex_rows()
                continue
            if "".join(cells).strip():
                self.record_width(len(cells))
                for line_number in range(self.line_number, self.line_number + count):
                    yield _TableRow(line_number, cells, line)
            else:
                yield _TableRow(self.line_number, cells, line, repeat_count=count)
            self.line_number += count

    def parse_complex_rows(self) -> list[_TableRow]:
        """Return the next row or, if its quoting is invalid, one row for each of its lines."""
        cells, lines = self.parse_row()
        if cells is None or _has_unescaped_quotes(lines, len(cells), self.dialect.sample_values):
            rows = [self.repair_row(number, line) for number, line in enumerate(lines, self.line_number)]
        else:
            self.record_width(len(cells))
            rows = [_TableRow(self.line_number, cells, "".join(lines))]
        self.line_number += len(lines)
        return rows


def _mask_values(cells: list[str]) -> set[tuple[int, str]]:
    """Return the (column index, value) of each non-empty cell, with numbers masked so that IDs are equal."""
    return {(index, re.sub(r"\d+", "0", cell.strip())) for index, cell in enumerate(cells) if cell.strip()}


def _has_unescaped_quotes(lines: list[str], cell_count: int, sample_values: Set[tuple[int, str]]) -> bool:
    """Return whether a multi-line TSV row is really several rows, with quotes that only happen to pair up.

    Each line then has a complete row's cells, and in some column, two lines have values that other rows have.
    """
    if len(lines) == 1 or not sample_values:
        return False
    known_value_counts: Counter[int] = Counter()
    for line in filter(str.strip, lines):
        cells = line.split("\t")
        if len(cells) != cell_count:
            return False
        known_value_counts.update(index for index, _ in _mask_values(cells) & sample_values)
    return any(count >= 2 for count in known_value_counts.values())


def _parse_sample_rows(sample_lines: list[str], name: str, delimiter: str) -> list[_TableRow]:
    """Leniently parse a table's first lines with a candidate delimiter."""
    return list(_DelimitedParser(_group_lines(sample_lines), name, _Dialect(delimiter)).iter_rows())


class _DelimiterScore(NamedTuple):
    """How well a delimiter splits a table. Scores compare field by field, and higher is better."""

    has_text_header: bool = False
    split_quality: float = 0.0  # 0 if it splits at most half of the rows
    equal_width_count: int = 0
    negated_edge_length: int = 0  # A label or an ID makes the first or the last column short.


def _score_delimiter(sample_lines: list[str], name: str, delimiter: str) -> _DelimiterScore:
    """Score a delimiter on a table's first lines. csv.Sniffer is often wrong on texts, and is quadratic."""
    rows = [row.cells for row in _parse_sample_rows(sample_lines, name, delimiter) if row.cells]
    # A first row that still contains another delimiter is a document such as "ham<tab>call,text,or write".
    has_other_delimiter = any(re.search("[\t;|]", cell) for cell in rows[0])
    if not has_other_delimiter and any(cell.lower() in _TEXT_COLUMN_NAMES for cell in rows[0]):
        return _DelimiterScore(has_text_header=True)  # This decides it, even for a single column.
    split_rows = [cells for cells in rows if len(cells) > 1]
    if 2 * len(split_rows) <= len(rows):
        return _DelimiterScore()
    # A delimiter splits every row into equally many cells. Punctuation does not, and a space follows it.
    split_points = sum(1 if cells[1].startswith(" ") else 2 for cells in split_rows)
    first_column_length = sum(len(cells[0]) for cells in split_rows)
    last_column_length = sum(len(cells[-1]) for cells in split_rows)
    return _DelimiterScore(
        split_quality=round(split_points / len(rows), 1),
        equal_width_count=max(Counter(len(cells) for cells in split_rows).values()),
        negated_edge_length=-min(first_column_length, last_column_length),
    )


def _describe_missing_delimiter(name: str) -> str:
    """Return the error message for a file in which no delimiter separates labels from texts."""
    return (
        "no supported delimiter was found: most lines have no tab, comma, semicolon or | between a label"
        f" and a text; write each line as LABEL<tab>TEXT, or label the whole file: spam={name},"
        " with --lines if each line is a text"
    )


def _detect_delimiter(sample_lines: list[str], name: str, requires_labels: bool) -> str:
    """Return the delimiter with the best score. A single column is accepted unless it `requires_labels`."""
    candidates = "\t,;|" if ".tsv" in name else ",\t;|"  # The first one wins a tie.
    if re.match(r'\s*"[^"]*" "', "".join(sample_lines)):  # R's write.table separates with spaces.
        candidates += " "
    scores = {delimiter: _score_delimiter(sample_lines, name, delimiter) for delimiter in candidates}
    delimiter = max(scores, key=scores.__getitem__)
    if requires_labels and scores[delimiter] == _DelimiterScore():
        raise NaiveBayesError(f"{name}: {_describe_missing_delimiter(name)}")
    return delimiter


def _detect_dialect(sample_lines: list[str], name: str, delimiter: str) -> _Dialect:
    """Return the dialect of a table that starts with `sample_lines`."""
    sample = "".join(sample_lines)
    has_space_before_quote = bool(re.search(r'(?m)^\w+[,;] "(?!")', sample))  # People type: ham, "a, b"
    dialect = _Dialect(delimiter, is_strict=True, skips_initial_space=has_space_before_quote)
    if delimiter != "\t":
        return dialect
    # Most programs that write tabs never quote. One that does leaves no unescaped quote inside a cell.
    if re.search(r'[^\t\r\n"\\]"(?:"")*[^\t\r\n"]', sample):
        return _Dialect(delimiter, has_quoting=False)
    # Otherwise it is unknown. The lines without quotes show what a row looks like.
    sample_values = set()
    for row in _parse_sample_rows(sample_lines, name, delimiter):
        if '"' not in row.source:
            sample_values |= _mask_values(row.cells)
    return dialect._replace(sample_values=frozenset(sample_values))


# -- Tables, step 1: JSON and fastText

_JSON_BUFFER_GROWTH = 32  # An incomplete item is parsed again after each growth, so the steps are large.


class _JsonNumber(str):
    """A JSON number as it was written. As a float, 1.10 or 1e999 would change."""


class _ListCell(str):
    """A cell that holds a JSON array or object, with one item per line."""


class _NestedCell(_ListCell):
    """A _ListCell that holds an object with several members, or that contains other arrays or objects."""


def _convert_to_cell(value: object) -> str:
    """Return a JSON value as a table cell."""
    if isinstance(value, (dict, list)):
        items = [item for item in (value.values() if isinstance(value, dict) else value) if item is not None]
        content = "\n".join(str(item).replace("\n", " ") for item in items)
        has_containers = any(isinstance(item, (dict, list)) for item in items)
        is_nested = has_containers or (isinstance(value, dict) and len(items) > 1)
        return _NestedCell(content) if is_nested else _ListCell(content)
    # pandas writes a missing value as NaN.
    if value is None or (isinstance(value, _JsonNumber) and value == "NaN"):
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def _build_nesting_error(location: _SourceLocation) -> NaiveBayesError:
    """Return the error for JSON that exceeds Python's recursion limit."""
    return NaiveBayesError(
        f"{location}: nested too deeply, beyond the nesting limit of about"
        f" {sys.getrecursionlimit():,} levels; flatten it"
    )


def _check_json_item_length(buffer: str, location: _SourceLocation) -> None:
    """Raise if the JSON item at the start of `buffer` does not end within the length limit."""
    if len(buffer) <= _MAX_TEXT_LENGTH:
        return
    # This decoder discards what it parses, so it is several times as fast and takes far less memory.
    decoder = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)
    try:
        decoder.raw_decode(buffer[:_MAX_TEXT_LENGTH])
    except (json.JSONDecodeError, RecursionError):
        raise NaiveBayesError(
            f"{location}: this JSON value is invalid or exceeds the limit of {_MAX_TEXT_LENGTH // 10**6} MB;"
            " write one object per line"
        ) from None


def _parse_json_items(pieces: Iterator[str], name: str) -> Iterator[tuple[int, object]]:
    """Stream the (line number, item) of a JSON array or of JSON Lines, from pieces of its text.

    The json module decodes each item. The brackets and commas between items are only skipped, and the
    bracket depth at the end shows whether the file was truncated.
    """
    decoder = json.JSONDecoder(parse_int=_JsonNumber, parse_float=_JsonNumber, parse_constant=_JsonNumber)
    separator_pattern = re.compile(r"[\s,\[\]\ufeff]+")
    buffer = ""
    offset = 0
    line_number = 1
    bracket_depth = 0
    while True:
        if separator := separator_pattern.match(buffer, offset):
            offset = separator.end()
            line_number += separator[0].count("\n")
            bracket_depth += separator[0].count("[") - separator[0].count("]")
        try:
            item, end = decoder.raw_decode(buffer, offset)
        except RecursionError:
            raise _build_nesting_error(f"{name}:{line_number}") from None
        except json.JSONDecodeError as error:
            remainder = buffer[offset:]
            # An error on the buffer's last line may only mean that the item is incomplete. Growing the
            # buffer geometrically keeps the total time linear.
            if "\n" not in buffer[error.pos :].rstrip():
                added_length = min(_JSON_BUFFER_GROWTH * len(remainder), _MAX_TEXT_LENGTH - len(remainder))
                if next_pieces := _take_until_length(pieces, str, added_length):
                    buffer = remainder + "".join(next_pieces)
                    _check_json_item_length(buffer, f"{name}:{line_number}")
                    offset = 0
                    continue
            if not remainder and bracket_depth == 0:
                return
            line_number += buffer.count("\n", offset, error.pos)
            raise NaiveBayesError(f"{name}:{line_number}: invalid JSON ({error.msg}); repair it") from None
        yield line_number, item
        line_number += buffer.count("\n", offset, end)
        offset = end


def _has_text_key(json_object: Iterable[str], text_names: set[str]) -> bool:
    """Return whether any key of a JSON object names a text column."""
    return any(_normalize_name(key) in text_names for key in json_object)


def _unwrap_pandas_rows(
    document: dict[str, dict[str, object]], name: str, text_names: set[str]
) -> Iterable[object]:
    """Return the rows of an object of objects, as pandas' to_json() writes by index or by column.

    By index: {"0": {"text": "hi"}, "1": {"text": "win"}}. By column: {"text": {"0": "hi", "1": "win"}}.
    """
    largest_member = max(document.values(), key=len)
    has_more_outer_keys = len(document) > len(largest_member)
    if _has_text_key(largest_member, text_names) or (
        has_more_outer_keys and not _has_text_key(document, text_names)
    ):
        return ({"id": row_id, **row} for row_id, row in document.items())
    _check_column_count(len(document), name)
    return (
        {"id": row_id, **{column: cells.get(row_id) for column, cells in document.items()}}
        for row_id in largest_member
    )


def _unwrap_json_rows(document: dict[str, Any], name: str, text_names: set[str]) -> Iterable[object]:
    """Return the rows of a file that is a single JSON object. Besides pandas' layouts, these are accepted:

    {"text": "hi", "label": "ham"}       is itself a row, even if it also has arrays.
    {"name": "demo", "rows": [{...}]}    has the rows under one key.
    {"ham": ["hi"], "spam": ["win"]}     has an array of texts per label.
    """
    if document and all(isinstance(value, dict) for value in document.values()):
        return _unwrap_pandas_rows(document, name, text_names)
    has_text = _has_text_key(document, text_names)
    arrays = [value for value in document.values() if isinstance(value, list)]
    row_arrays = [array for array in arrays if array and isinstance(array[0], (dict, list))]
    if len(arrays) < len(document) and (has_text or not row_arrays):
        return [document]
    if len(row_arrays) == 1:
        return row_arrays[0]
    # The arrays may instead be splits or columns of the data, and then their keys are not labels.
    if row_arrays or has_text or any(_is_categorical([str(item) for item in array]) for array in arrays):
        keys = ", ".join(repr(key) for key in islice(document, 3))
        raise NaiveBayesError(
            f"{name}: the rows are in arrays under several keys, such as {keys:.100};"
            " save the rows to read as one array of objects"
        )
    return ({"label": label, "text": text} for label, texts in document.items() for text in texts)


def _parse_json_rows(
    pieces: Iterator[str], name: str, options: _ReaderOptions, requires_labels: bool
) -> Iterator[_TableRow]:
    """Yield a header with the keys of the sampled JSON objects, and then each object as a row."""
    items = _parse_json_items(pieces, name)
    sample = list(islice(items, _SAMPLE_ROW_COUNT))
    if len(sample) == 1:
        [(line_number, document)] = sample
        if isinstance(document, dict):
            text_names = {*_TEXT_COLUMN_NAMES, *options.text_columns}
            items = zip(repeat(line_number), _unwrap_json_rows(document, name, text_names))
            sample = list(islice(items, _SAMPLE_ROW_COUNT))
    normalized_keys: Mapping[str, str] = _BoundedCache(_normalize_name)
    header = {normalized_keys[key]: None for _, item in sample if isinstance(item, dict) for key in item}
    is_label_selected_by_name = _count_letters(options.label_column) > 0
    if len(sample) == _SAMPLE_ROW_COUNT and is_label_selected_by_name:
        header[options.label_column] = None  # All labelled objects may come after the sample.
    _check_column_count(len(header), name)
    has_inferred_label_key = requires_labels and not options.label_column and "label" not in header

    yield _TableRow(0, list(header), "")
    for line_number, item in chain(sample, items):
        if not isinstance(item, dict):
            raise NaiveBayesError(f'{name}:{line_number}: write each row as {{"text": ..., "label": ...}}')
        values = {normalized_keys[key]: value for key, value in item.items()}
        if has_inferred_label_key and "label" in values:
            raise NaiveBayesError(
                f"{name}:{line_number}: the key 'label' first occurs here; pass --label-column label"
            )
        try:
            cells = [_convert_to_cell(values.get(key)) for key in header]
        except RecursionError:
            raise _build_nesting_error(f"{name}:{line_number}") from None
        yield _TableRow(line_number, cells, item)


def _parse_fasttext_rows(line_runs: Iterable[_LineRun], sample_lines: list[str]) -> Iterator[_TableRow]:
    """Yield a header, and then each line such as `__label__spam win a prize` as a row."""
    # As in fastText, a label ends at whitespace, and may contain a comma. A comma that follows it is dropped.
    label_pattern = re.compile(r"__label__(\S*?)(?: ?,(?=\s|__label__|$)| ,|(?=\s|$))")
    if all(re.match(r"__label__[^\s,]*,", line) for line in sample_lines if line.strip()):
        label_pattern = re.compile(r"__label__([^\s,]*),?")  # A comma in every line is a delimiter.
    yield _TableRow(0, ["label", "text"], "")
    line_number = 1
    for line, count in line_runs:
        cells = [_convert_to_cell(label_pattern.findall(line)), label_pattern.sub("", line)]
        if line.strip():
            yield from (_TableRow(line_number + offset, cells, line) for offset in range(count))
        else:
            yield _TableRow(line_number, cells, line, count)
        line_number += count


def _parse_table(
    stream: _InputStream, name: str, options: _ReaderOptions, requires_labels: bool
) -> tuple[str, Iterator[_TableRow]]:
    """Return a table's delimiter, which is "" for JSON and fastText, and its rows.

    The content determines the format, because a table may come through a pipe or be named .txt or .xls.
    """
    if not _has_table_extension(name) and _starts_with_message(stream):
        raise NaiveBayesError(f"{name}: this is mail, not a table; give it a label, as in train spam={name}")
    prefix = stream.prefix.decode(options.encoding, "ignore")
    if re.search(r"(?i)\.(nd)?jsonl?(\.gz)?$", name) or re.match(_JSON_START_PATTERN, prefix):
        pieces = _decode_stream(stream, name, options.encoding, block_length=_SAMPLE_LENGTH)
        return "", _parse_json_rows(pieces, name, options, requires_labels)

    # A table that is only classified is written back, so it keeps its line endings.
    lines = _decode_stream(stream, name, options.encoding, newline=None if requires_labels else "")
    line_runs = _group_lines(lines)
    sample_runs = _take_until_length(line_runs, itemgetter(0), _SAMPLE_LENGTH)
    line_runs = chain(sample_runs, line_runs)
    sample_lines = [line[:_SAMPLE_LENGTH] for line, _ in sample_runs]
    sample = "".join(sample_lines).lstrip()
    if not sample:
        if any(line.strip() for line, _ in line_runs):
            raise NaiveBayesError(f"{name}: its first {_SAMPLE_LENGTH:,} characters are blank; delete them")
        return "", iter(())
    if requires_labels and re.match(_FASTTEXT_START_PATTERN, sample):
        return "", _parse_fasttext_rows(line_runs, sample_lines)
    delimiter = _detect_delimiter(sample_lines, name, requires_labels)
    return delimiter, _DelimitedParser(
        line_runs, name, _detect_dialect(sample_lines, name, delimiter)
    ).iter_rows()


# -- Tables, step 2: the header
# The user's options take precedence, then well-known names, and then the values. If those leave more than one
# answer, the error asks for an option.

_MAX_HEADER_ROW_COUNT = 10  # The header must be among this many rows.
_SMALL_TABLE_ROW_COUNT = 20  # In a table this small, a label may well occur only once.
_MIN_AMBIGUOUS_PROBABILITY = 1 / 450  # Two columns of up to 20 rows exceed this even without similar values.
# Words that settle an otherwise ambiguous row as a header, but that could be labels elsewhere.
_GENERIC_NAME_PATTERN = r"""(?x)
    intent | topic | tag | type | kind | team | group | department | queue | language | genre | author
    | output | name | title | headline | summary | query | question | request | ticket | phrase | payee
    | input | [a-z]{1,6}_?\d
"""


def _count_letters(cells: Iterable[str]) -> int:
    """Count letters, of which an ID or a date has few, however long it is."""
    return sum(map(str.isalpha, "".join(cells)))


def _count_spaces(cells: list[str]) -> int:
    """Count spaces, of which column names have few and texts have many."""
    return "".join(cells).count(" ")


def _is_categorical(values: list[str]) -> bool:
    """Return whether values could be labels: they occur twice on average, or are all common labels."""
    distinct_values = set(values)
    if all(re.search(_DATE_PATTERN, value) for value in distinct_values):  # Dates repeat too.
        return False
    return len(values) >= 2 * len(distinct_values) or distinct_values <= _COMMON_LABELS


def _is_word(cell: str) -> bool:
    """Return whether a cell could be a name or a label, rather than a number or a date."""
    return _count_letters(cell) > 0 and not re.search(_DATE_PATTERN, cell)


def _has_non_text_column(rows: list[list[str]], column_count: int) -> bool:
    """Return whether a column has only labels, numbers or dates, above which a name would stand out."""
    for cells in islice(zip_longest(*rows), column_count):
        values = [cell for cell in cells if cell]
        if _is_categorical(values) or not any(_is_word(value) for value in values):
            return True
    return False


class _HeaderDetector:
    """Finds the first row below any titles in a table's sample, and decides whether it is a header."""

    def __init__(self, raw_rows: list[list[str]], options: _ReaderOptions, requires_labels: bool) -> None:
        rows = [[_normalize_name(cell) for cell in row] for row in raw_rows]
        self.raw_rows = raw_rows
        self.rows = rows
        self.options = options
        self.requires_labels = requires_labels
        self.is_small = len(rows) <= _SMALL_TABLE_ROW_COUNT
        # Concatenated files repeat their header, so the copies of an infrequent row count once.
        self.cell_counts: Counter[str] = Counter()
        for cells, copy_count in Counter(map(tuple, rows)).items():
            is_frequent = 10 * copy_count > len(rows)
            self.cell_counts.update(cells * copy_count if is_frequent else cells)
        # A name that occurs often, such as "feedback", is a label instead.
        self.known_names = {
            cell
            for cell, count in self.cell_counts.items()
            if count < 3 and re.fullmatch(_COLUMN_NAME_PATTERN, cell)
        }
        # If most rows have a delimiter, a row with a single cell is a title.
        has_several_columns = 2 * sum(1 for row in rows if len(row) > 1) > len(rows)
        self.min_cell_count = 2 if has_several_columns else 1
        self.first_row = next(row for row in rows if len(row) >= self.min_cell_count)

    def has_selected_name(self, row: list[str]) -> bool:
        """Return whether a row has a column name that the user specified."""
        selectors = [*self.options.text_columns, self.options.label_column]
        return any(selector and not selector.isdigit() and selector in row for selector in selectors)

    def has_standard_names(self, row: list[str]) -> bool:
        """Return whether a row has two well-known names, or the numbers that pandas writes as names."""
        has_default_names = re.fullmatch(",?0,1(,2(,3)?)?", ",".join(row))
        return bool(has_default_names) or len(self.known_names.intersection(row)) > 1

    def is_short_first_row(self, row: list[str]) -> bool:
        """Return whether a row comes first, and has no spaces and at most 30 bytes, or 10 CJK characters."""
        if row is not self.first_row or (self.requires_labels and self.is_small):
            return False
        return bool(re.fullmatch(rb"\S{1,30}", "".join(row).encode()))

    def find_candidates(self) -> list[list[str]]:
        """Return the rows above the data that have a well-known name, or only words that occur nowhere else.

        Such words must also be above a non-text column, or be short and come first.
        """
        candidates = []
        for index, row in enumerate(self.rows[:_MAX_HEADER_ROW_COUNT]):
            filled_cells = [cell for cell in row if cell]
            if len(filled_cells) < self.min_cell_count and "".join(row) not in _TEXT_COLUMN_NAMES:
                continue  # It is a title.
            words = [cell for cell in row if _is_word(cell)]
            unique_words = [
                word
                for word in words
                if self.cell_counts[word] == 1 and not (self.is_small and word in _COMMON_LABELS)
            ]
            if self.known_names.intersection(row):
                candidates.append(row)
            elif unique_words == filled_cells:
                if self.is_short_first_row(row) or _has_non_text_column(self.rows[index + 1 :], len(row)):
                    candidates.append(row)
            if unique_words != words:  # A repeated word is a label, so the data has begun.
                break
        return candidates

    def estimate_document_probability(self, index: int) -> float:
        """Estimate how probable a row like this one is as a document, given the rows below it.

        Each of its cells is short and occurs only once. So each column contributes the smoothed fraction of
        its values that are as short and as rare.
        """
        probability = 1.0
        for cell, column in zip(self.raw_rows[index], zip_longest(*self.raw_rows[index + 1 :], fillvalue="")):
            values = [value.strip() for value in column if value.strip()]
            has_common_labels = {_normalize_name(value) for value in values} <= _COMMON_LABELS
            has_same_case = any(value[0].isupper() == cell.strip()[:1].isupper() for value in values)
            if (
                has_common_labels
                or not has_same_case
                or re.fullmatch(_GENERIC_NAME_PATTERN, _normalize_name(cell))
            ):
                return 0.0
            unique_values = [value for value, count in Counter(values).items() if count == 1]
            similar_count = sum(1 for value in unique_values if len(value) <= 2 * len(cell))
            probability *= (similar_count + 1) / (len(values) + 1)
        return probability

    def is_ambiguous(self, row: list[str]) -> bool:
        """Return whether a row such as `billing,refund` could be a document with a rare label."""
        if not self.requires_labels or self.known_names.intersection(row):
            return False
        index = self.rows.index(row)
        next_row = self.rows[index + 1] if index + 1 < len(self.rows) else []
        if not all(_is_word(cell) for cell in next_row if cell):  # A word above a number is a name.
            return False
        has_sentence = _count_spaces(row) > (0 if self.is_small else 4)
        return has_sentence or self.estimate_document_probability(index) > _MIN_AMBIGUOUS_PROBABILITY

    def find_first_row(self) -> tuple[int, bool]:
        """Return the index of the first row below any titles, and whether it is a header."""
        document_count = 0
        for index, row in enumerate(self.rows[:_MAX_HEADER_ROW_COUNT]):
            if self.has_selected_name(row) or (document_count < 2 and self.has_standard_names(row)):
                return index, True
            # A row with a frequent label is a document, or else one title that mentions the label.
            if len(row) - row.count("") > 1 and any(
                self.cell_counts[cell] > 2 and _is_word(cell) for cell in row
            ):
                document_count += 1
        if candidates := self.find_candidates():
            # Compared with a header, a title has fewer cells, and a document has more spaces.
            header = max(candidates, key=lambda row: (len(row) - row.count(""), -_count_spaces(row)))
            if not self.is_ambiguous(header):
                return self.rows.index(header), True
            if not self.options.label_column:  # A selector that matches no cell is a number: no header.
                raise NaiveBayesError(
                    f"is {','.join(header)!r:.100} a header? If it is, set --label-column to the label"
                    " column's name; if it is a document, set it to the column's number"
                )
        return self.rows.index(self.first_row), False


# -- Tables, step 2: the columns


class _Column(NamedTuple):
    """One column of a table's sample."""

    column_index: int  # from 0
    name: str  # normalized, or empty
    display_name: str  # for messages: its quoted name, or else its number from 1
    values: list[str]  # normalized, without the empty ones


def _prefer_named_columns(role: str, by_name: list[_Column], by_values: list[_Column]) -> list[_Column]:
    """Return the best candidates for a role, given those that qualify by their names and by their values."""
    exact_matches = [column for column in by_name if column.name == role]
    by_both = [column for column in by_name if column in by_values]
    return exact_matches or by_both or by_name or by_values


def _find_text_candidates(columns: list[_Column]) -> list[_Column]:
    """Return the columns that may be the text: by name, or by having at least half as many letters as any."""
    letter_counts = [_count_letters(set(column.values) - _COMMON_LABELS) for column in columns]
    max_letter_count = max(letter_counts, default=0)
    by_values = [column for column, count in zip(columns, letter_counts) if 2 * count >= max_letter_count]
    by_name = [column for column in columns if column.name in _TEXT_COLUMN_NAMES]
    # A name such as comment_text breaks a tie, as with a column of long IDs.
    by_suffix = [column for column in by_values if column.name.endswith(tuple(_TEXT_COLUMN_NAMES))]
    candidates = _prefer_named_columns("text", by_name, by_suffix or by_values)
    # A mostly empty "comment", or a "content" that is always text/plain, is ambiguous despite its name.
    for column in candidates:
        has_few_values = 2 * len(set(column.values)) <= len(by_values[0].values)
        if column.name != "text" and column not in by_values and has_few_values:
            return candidates + by_values
    return candidates


def _find_label_candidates(columns: list[_Column], row_count: int, uses_values: bool) -> list[_Column]:
    """Return the columns that may be the label: by name or, if `uses_values`, because their values repeat."""
    if not uses_values:
        return _prefer_named_columns(
            "label", [column for column in columns if column.name in _LABEL_COLUMN_NAMES], []
        )
    # A named column of spam and ham counts as a label's name. An unnamed one may be classify's output.
    by_name = [
        column
        for column in columns
        if column.name in _LABEL_COLUMN_NAMES or (column.name and set(column.values) == {"spam", "ham"})
    ]
    columns = [column for column in columns if not re.search(r"^id$|\bdate\b", column.name)]
    if len(columns) == 1 and any(_is_word(value) for value in columns[0].values):
        return _prefer_named_columns("label", by_name, columns)  # There may be too few rows for repeats.
    by_values = []
    for column in columns:
        # A few hundred labels may be anywhere in a long table, so a mostly empty column qualifies too.
        is_sparse = (
            bool(column.name)
            and row_count > 0.9 * _SAMPLE_ROW_COUNT
            and len(column.values) < 0.2 * _SAMPLE_ROW_COUNT
        )
        if is_sparse or _is_categorical(column.values):
            by_values.append(column)
    return _prefer_named_columns("label", by_name, by_values)


def _find_prediction_columns(names: Iterable[str]) -> list[int]:
    """Return the indices of the columns that an earlier run of classify added.

    A user may have a "probability" column too. So all three names are required, the later of two columns
    with one name is taken, and runners-up must come after them.
    """
    indices = {}
    for index, name in enumerate(names):
        if re.fullmatch(_PREDICTION_NAME_PATTERN, name):
            indices[name.partition(".")[0]] = index
    if not all(name in indices for name in _PREDICTION_COLUMN_NAMES):
        return []
    first_index = min(indices[name] for name in _PREDICTION_COLUMN_NAMES)
    return sorted(index for index in indices.values() if index >= first_index)


def _select_common_spellings(label_counts: Counter[_Item]) -> dict[str, _Item]:
    """Return the most common spelling of each label, by its normalized name."""
    return {_normalize_name(label): label for label, _ in reversed(label_counts.most_common())}


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether each row starts with a unique name that the header lacks, as in R's output."""
    if len(header) < 2:
        return False
    row_names = {row[0] for row in rows if len(row) == len(header) + 1 and " " not in row[0]}
    # A comma in every text would also add a cell to each row, but a space would follow it.
    return len(row_names) == len(rows) and any(row[-1][:1].strip() for row in rows)


def _is_split_at_punctuation(rows: list[list[str]]) -> bool:
    """Return whether rows look like sentences: they differ in width, and a space follows most delimiters."""
    later_cells = [cell for row in rows for cell in row[1:]]
    spaced_count = sum(1 for cell in later_cells if cell.startswith(" "))
    return len({len(row) for row in rows}) > 1 and 2 * spaced_count > len(later_cells)


class _ColumnChooser:
    """Chooses the text and label columns of a table's sample, or raises an error that lists the options."""

    def __init__(self, name: str, header: list[str], rows: list[list[str]]) -> None:
        self.table_name = name
        self.row_count = len(rows)
        self.columns = []
        title_counts = Counter(_normalize_name(title) for title in header)
        for index, (title, *cells) in enumerate(zip_longest(header, *rows, fillvalue="")):
            column_name = re.sub(r"^unnamed: \d+$", "", _normalize_name(title))  # pandas' blank name
            # A message shows a name only if typing it as shown selects this column.
            is_selector = title_counts[column_name] == 1 and repr(title)[1:-1] == title and len(title) <= 200
            display_name = repr(title.strip()) if column_name and is_selector else str(index + 1)
            values = [_normalize_name(cell) for cell in cells if cell]
            self.columns.append(_Column(index, column_name, display_name, values))
        # The columns that classify adds are used only if the user selects them.
        self.user_columns = [
            column for column in self.columns if not re.fullmatch(_PREDICTION_NAME_PATTERN, column.name)
        ]

    def build_error(self, role: str, problem: str) -> NaiveBayesError:
        """Return an error that asks for --text-column or --label-column."""
        choices = _format_list([column.display_name for column in self.columns])
        hint = "" if _has_table_extension(self.table_name) else ". Or, if each line is one text, use --lines"
        return NaiveBayesError(f"{problem}; pass --{role}-column one of: {choices}{hint}")

    def require_one_candidate(self, role: str, candidates: list[_Column]) -> _Column:
        """Return the only candidate for a role."""
        if not candidates:
            raise self.build_error(
                role, f"no {role} column has values in the first {_SAMPLE_ROW_COUNT:,} rows"
            )
        if len(candidates) > 1:
            raise self.build_error(role, f"cannot tell which column is the {role}")
        return candidates[0]

    def select_column(self, role: str, selector: str) -> _Column:
        """Return the column that the user selected. A column named "2" takes precedence over the second."""
        by_name = [column for column in self.columns if column.name == selector]
        by_number = [column for column in self.columns if str(column.column_index + 1) == selector]
        matches = by_name or by_number
        if len(matches) != 1:
            raise self.build_error(role, f"no single column is {selector!r}")
        return matches[0]

    def find_last_index(self, text_column: _Column) -> int:
        """Return the index of the last named column or, without names, of the last that 90% of rows fill.

        Cells beyond it are the overflow of a text that contains the delimiter.
        """
        later_columns = [
            column for column in self.user_columns if column.column_index >= text_column.column_index
        ]
        named_columns = [column for column in later_columns if column.name]
        filled_columns = [
            column for column in later_columns if len(column.values) > 0.9 * len(text_column.values)
        ]
        return max(
            (column.column_index for column in named_columns or filled_columns),
            default=text_column.column_index,
        )

    def choose_columns(
        self, options: _ReaderOptions, requires_labels: bool
    ) -> tuple[list[_Column], _Column | None, int]:
        """Return the text columns, any label column, and the table's width without overflow."""
        text_columns = [self.select_column("text", selector) for selector in options.text_columns]
        label_column = self.select_column("label", options.label_column) if options.label_column else None
        if not text_columns:
            candidates = _find_text_candidates(
                [column for column in self.user_columns if column != label_column]
            )
            text_columns = [self.require_one_candidate("text", candidates)]
        last_index = self.find_last_index(max(text_columns, key=attrgetter("column_index")))
        if label_column:
            last_index = max(last_index, label_column.column_index)
        elif requires_labels:
            other_columns = [
                column
                for column in self.user_columns
                if column.column_index <= last_index and column not in text_columns
            ]
            candidates = _find_label_candidates(other_columns, self.row_count, options.infers_label_column)
            label_column = self.require_one_candidate("label", candidates)
        return text_columns, label_column, last_index + 1


class _TableSchema(NamedTuple):
    """The layout of a table, as inferred from its sample. Column indices count from 0."""

    delimiter: str  # "" for JSON and fastText
    first_line_number: int  # The rows above this line are titles.
    header: list[str]  # as written; empty if there is none
    has_row_names: bool  # whether the header lacks a first cell, as in R's output
    expected_cell_count: int  # in a row without overflow
    columns: list[_Column]  # as many as the longest sampled row has cells
    text_columns: list[_Column]
    label_column: _Column | None
    label_indices: dict[str, int]  # of each column with a label's name; `label_column` is under "label"
    prediction_indices: list[int]  # of an earlier run's predictions, which new ones replace
    overflow_end: int | None  # A text does not overflow into this index or beyond.
    label_spellings: dict[str, str]  # the most common spelling of each sampled label, by normalized name
    has_text_lists: bool  # whether each row has one label and an array of its texts
    requires_delimiter: bool  # whether a row with a single cell is an error

    def describe_columns(self) -> str:
        """Return the choice of columns, for the user to check."""
        description = "text column " + " and ".join(column.display_name for column in self.text_columns)
        if self.label_column:
            description += f", label {self.label_column.display_name}"
        return description


def _infer_schema(
    sample: list[_TableRow], name: str, delimiter: str, options: _ReaderOptions, requires_labels: bool
) -> _TableSchema:
    """Infer a table's layout from its first non-empty rows."""
    first_index, has_header = 0, True
    if delimiter:
        detector = _HeaderDetector([row.cells for row in sample], options, requires_labels)
        first_index, has_header = detector.find_first_row()
    rows = [row.cells for row in sample[first_index:]]
    header = rows.pop(0) if has_header else []
    has_row_names = _has_row_names(header, rows)

    chooser = _ColumnChooser(name, ["", *header] if has_row_names else header, rows)
    try:
        text_columns, label_column, width = chooser.choose_columns(options, requires_labels)
    except NaiveBayesError:
        if requires_labels and delimiter and not header and _is_split_at_punctuation(rows):
            raise NaiveBayesError(_describe_missing_delimiter(name)) from None
        raise
    prediction_indices = _find_prediction_columns(column.name for column in chooser.columns)
    overflow_end = min((index for index in prediction_indices if index >= width), default=None)
    label_indices = {
        column.name: column.column_index
        for column in chooser.user_columns
        if column.name in _LABEL_COLUMN_NAMES
    }
    label_spellings = {}
    has_text_lists = False
    requires_delimiter = False
    if label_column:
        index = label_indices["label"] = label_column.column_index
        # Skip the rows without a delimiter, and those in which overflow has shifted the label.
        regular_rows = [row for row in rows if len(row) > max(index, 1) and not any(row[width:overflow_end])]
        label_spellings = _select_common_spellings(Counter(row[index] for row in regular_rows))
        has_unique_labels = len(label_spellings) == len(rows) > 1
        has_text_lists = has_unique_labels and any(isinstance(cell, _ListCell) for cell in rows[0])
        # Even 2,000 labels in random order would give only 790 distinct ones in 1,000 rows.
        is_inferred = options.infers_label_column and not options.label_column
        if is_inferred and not has_text_lists and len(label_spellings) > max(8, 0.9 * len(rows)):
            raise chooser.build_error(
                "label", f"nearly every value differs in label column {label_column.display_name}"
            )
        # Under a header and with the label after the text, a single cell is a row that is not labelled yet.
        requires_delimiter = requires_labels and not (header and index > 0)
    return _TableSchema(
        delimiter=delimiter,
        first_line_number=sample[first_index].line_number,
        header=header,
        has_row_names=has_row_names,
        expected_cell_count=width,
        columns=chooser.columns,
        text_columns=text_columns,
        label_column=label_column,
        label_indices=label_indices,
        prediction_indices=prediction_indices,
        overflow_end=overflow_end,
        label_spellings=label_spellings,
        has_text_lists=has_text_lists,
        requires_delimiter=requires_delimiter,
    )


class _Table(NamedTuple):
    """An open table."""

    name: str
    schema: _TableSchema
    rows: Iterator[_TableRow]  # all rows, including titles and the header
    first_bytes: bytes  # They show any byte order mark.


def _open_table(
    stream: _InputStream, name: str, options: _ReaderOptions, requires_labels: bool
) -> _Table | None:
    """Parse a table and infer its schema, with only a sample in memory. Return None if it is empty."""
    delimiter, all_rows = _parse_table(stream, name, options, requires_labels)
    rows, lookahead = tee(all_rows)
    sample = []
    for row_count, row in enumerate(lookahead, 1):
        if "".join(row.cells).strip():
            _check_column_count(len(row.cells), name)
            sample.append(row)
        if len(sample) == _SAMPLE_ROW_COUNT or (sample and row_count > _MAX_LOOKAHEAD_ROW_COUNT):
            break
    if not sample:
        return None
    with _add_error_context(name):
        schema = _infer_schema(sample, name, delimiter, options, requires_labels)
    return _Table(name, schema, rows, first_bytes=stream.prefix[:4])


# -- Tables, step 3: reading


class _RowType(Enum):
    """The role of a row. The values of the skipped types are their reasons in a `skipped` counter."""

    DATA = "data rows"
    EMPTY = "empty rows"
    TITLE = "title rows"
    HEADER = "repeated headers"


def _classify_row(row: _TableRow, schema: _TableSchema) -> _RowType:
    """Return the role of a row."""
    content = "".join(row.cells).lstrip("\ufeff").casefold()  # Concatenated files repeat their BOM too.
    if not content.strip():
        return _RowType.EMPTY
    if row.line_number < schema.first_line_number:
        return _RowType.TITLE
    # Concatenated files repeat their header. With one column, such a row could as well be a text.
    may_repeat_header = bool(schema.delimiter) and len(schema.header) > 1
    if content == "".join(schema.header).casefold() and (
        may_repeat_header or row.line_number == schema.first_line_number
    ):
        return _RowType.HEADER
    return _RowType.DATA


def _parse_label_cell(cell: str) -> str:
    """Return the label in a cell, or "" for a missing value."""
    if re.fullmatch(_MISSING_VALUE_PATTERN, cell.strip()):
        return ""
    # Remove fastText's prefix, or the apostrophe that keeps a spreadsheet from evaluating a formula.
    return re.sub("^__label__|^'(?=[=+@-])", "", str(cell))


def _find_columns_with_labels(schema: _TableSchema, label_names: Collection[str]) -> dict[str, int]:
    """Return the indices of the columns whose sampled values include known labels, by display name."""
    indices = {}
    for column in schema.columns:
        # Of the columns that classify adds, only "predicted" holds a document's label.
        is_prediction_detail = column.name != "predicted" and re.fullmatch(
            _PREDICTION_NAME_PATTERN, column.name
        )
        if column in schema.text_columns or is_prediction_detail:
            continue
        label_count = sum(1 for value in column.values if _parse_label_cell(value) in label_names)
        # An ID column contains the labels 0 and 1 too, but neither mostly nor repeatedly.
        if label_count > 0 and (2 * label_count > len(column.values) or _is_categorical(column.values)):
            indices[column.display_name] = column.column_index
    return indices


class _TableReader:
    """Reads the documents of a table. A column that holds `label_names` is reported as a label column too."""

    def __init__(self, table: _Table, label_names: Collection[str] = ()) -> None:
        self.table = table
        self.schema = table.schema
        self.label_indices = _find_columns_with_labels(table.schema, label_names) | table.schema.label_indices
        self.text_indices = [column.column_index for column in table.schema.text_columns]
        self.field_names: list[str] = []  # for join_fields(), which needs them to be distinct
        for column in table.schema.text_columns:
            name = column.name or f"column {column.column_index + 1}"
            self.field_names.append(
                f"{name} {len(self.field_names) + 1}" if name in self.field_names else name
            )

    def read_documents(self, skipped: _SkipCounter) -> Iterator[_InputDocument]:
        """Yield a document for each data row, and count the other rows in `skipped`."""
        schema = self.schema
        for row in self.table.rows:
            row_type = _classify_row(row, schema)
            if row_type is not _RowType.DATA:
                if row.line_number != schema.first_line_number:
                    skipped[row_type.value] += row.repeat_count
                continue
            location = f"{self.table.name}:{row.line_number}"
            # A single cell is the continuation of an unquoted text, unless it is a label without a text.
            if len(row.cells) == 1 and schema.requires_delimiter and not self.is_known_label(row.cells[0]):
                raise NaiveBayesError(
                    f"{location}: no {schema.delimiter!r} separates a label from a text;"
                    " add it, or quote a text of several lines. For texts without labels, see --lines"
                )
            cells = self.align_cells(row.cells)
            label_cells = {name: cells[index] for name, index in self.label_indices.items()}
            yield _InputDocument(location, self.extract_text(cells), label_cells)

    def is_known_label(self, cell: str) -> bool:
        """Return whether a cell holds one of the sampled labels."""
        return _normalize_name(cell) in self.schema.label_spellings

    def align_cells(self, cells: list[str]) -> list[str]:
        """Return a row with a cell for every column, and with any overflow joined to the text.

        A delimiter in an unquoted text adds a cell and shifts the later columns. But if a later label is
        still in its own column, the additional cells are something else, such as a note.
        """
        schema = self.schema
        cells = cells[: schema.overflow_end]
        while len(cells) > schema.expected_cell_count and not cells[-1].strip():
            cells.pop()
        overflow_count = len(cells) - schema.expected_cell_count
        if overflow_count > 0:
            text_index = max(self.text_indices)
            label_index = schema.label_column.column_index if schema.label_column else -1
            if label_index < text_index or not self.is_known_label(cells[label_index]):
                text_cells = slice(text_index, text_index + overflow_count + 1)
                cells[text_cells] = [(schema.delimiter or ",").join(filter(None, cells[text_cells]))]
        return cells + [""] * (len(schema.columns) - len(cells))

    def extract_text(self, cells: list[str]) -> str:
        """Return the text of an aligned row. A single cell is returned as it is, so a _ListCell stays one."""
        if len(self.text_indices) == 1:
            return cells[self.text_indices[0]]
        fields = {name: cells[index] for name, index in zip(self.field_names, self.text_indices)}
        return join_fields(fields) if any(value.strip() for value in fields.values()) else ""


# -- Tables, step 3: writing

_PredictionCells = Sequence[Union[_Label, float, None]]  # the values of the added columns


def _format_added_cell(value: object, delimiter: str) -> str:
    """Return a label, a probability or a bool as a cell that a spreadsheet displays unchanged."""
    if isinstance(value, float):
        return f"{value:.4f}"  # Where a period separates thousands, 0.999 would be read as 999.
    if isinstance(value, bool):
        return json.dumps(value)
    # An apostrophe keeps the cell from being evaluated as a formula. A signed number needs none.
    cell = re.sub(r"^(?![+-][\d.]+$)(?=\s*[=+@-])", "'", str(value))
    return _quote_cell(cell) if delimiter in cell or '"' in cell else cell


def _format_json(value: object) -> str:
    """Return JSON on one line, with every number as it was read."""
    # Loops take one stack frame per level of nesting, whereas comprehensions take two before Python 3.12.
    items = []
    if isinstance(value, dict):
        for key, member in value.items():
            items.append(f"{_format_json(key)}: {_format_json(member)}")
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        for item in value:
            items.append(_format_json(item))
        return "[" + ", ".join(items) + "]"
    return value if isinstance(value, _JsonNumber) else json.dumps(value, ensure_ascii=False)


class _TableWriter:
    """Writes a table back with prediction columns, which replace those of any earlier run.

    The other cells are copied as written, because quotes can keep a spreadsheet from turning "007" into 7.
    """

    def __init__(self, table: _Table, encoding: str, column_names: list[str]) -> None:
        self.table = table
        self.schema = table.schema
        self.encoding = encoding
        self.column_names = column_names

    def format_rows(
        self, predictions: Iterator[_PredictionCells], empty_prediction: _PredictionCells
    ) -> Iterator[str]:
        """Yield each row with its prediction. A row of empty cells gets `empty_prediction`."""
        for row in self.table.rows:
            row_type = _classify_row(row, self.schema)
            added_cells = empty_prediction
            if row_type is _RowType.DATA:
                added_cells = next(predictions)
            elif row_type is _RowType.HEADER:
                added_cells = self.column_names
            if isinstance(row.source, dict):
                yield self.format_json_row(row.source, added_cells)
            elif not row.source.rstrip("\r\n") or row.line_number < self.schema.first_line_number:
                yield from repeat(row.source, row.repeat_count)  # a blank line or a title
            else:
                line = self.format_delimited_row(row.source, row.cells, added_cells, row_type)
                yield from repeat(line, row.repeat_count)

    def format_json_row(self, row: dict[str, object], added_cells: _PredictionCells) -> str:
        """Return an object as one line. A user's key that conflicts with ours gets the prefix "input_"."""
        prediction = dict(zip(self.column_names, added_cells))
        replaced_indices = _find_prediction_columns(row)
        output_row = {}
        for index, (key, value) in enumerate(row.items()):
            if index in replaced_indices:
                continue
            if key in prediction:
                while key in row:
                    key = "input_" + key
            output_row[key] = value
        return _format_json({**output_row, **prediction}) + "\n"

    def format_delimited_row(
        self, source: str, cells: list[str], added_cells: _PredictionCells, row_type: _RowType
    ) -> str:
        """Return a row's source with `added_cells` inserted."""
        schema = self.schema
        content = source.rstrip("\r\n")
        line_ending = source[len(content) :]
        # Recover each cell as written: split at every delimiter, and rejoin those that a cell contains.
        pieces = iter(content.split(schema.delimiter))
        raw_cells = [
            schema.delimiter.join(islice(pieces, cell.count(schema.delimiter) + 1)) for cell in cells
        ]
        if row_type is _RowType.HEADER and schema.has_row_names:
            raw_cells.insert(0, '""')  # A spreadsheet then shows each name above its column.
        # New columns go after the longest sampled row. A longer row keeps its last cells after them.
        insert_index = min(schema.prediction_indices, default=len(schema.columns))
        raw_cells += [""] * (insert_index - len(raw_cells))
        raw_cells = [cell for index, cell in enumerate(raw_cells) if index not in schema.prediction_indices]
        raw_cells[insert_index:insert_index] = [
            _format_added_cell(value, schema.delimiter) for value in added_cells
        ]
        return schema.delimiter.join(raw_cells) + line_ending

    def encode_lines(self, lines: Iterable[str]) -> Iterator[bytes]:
        """Encode lines as the table was encoded, with the same BOM and byte order."""
        if not self.schema.delimiter:  # JSON is always UTF-8. A lone surrogate is written as an escape.
            yield from codecs.iterencode(lines, "utf-8", "backslashreplace")
            return
        first_bytes = self.table.first_bytes
        codec = codecs.lookup(self.encoding).name.removesuffix("-sig")
        if codec == "utf-16":
            codec = "utf-16-be" if first_bytes.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
        if first_bytes.decode(codec, "ignore").startswith("\ufeff"):
            lines = chain(["\ufeff"], lines)
        try:
            yield from codecs.iterencode(lines, codec)
        except UnicodeEncodeError:
            raise NaiveBayesError(
                f"{self.table.name}: a label cannot be written in {codec}; save the table as UTF-8"
            ) from None


# -- Labelled corpora. A document's label comes from the path argument, a directory's name, or a table:
#
#     spam=Junk/    every text or message below it is spam
#     data/         each subdirectory is a label, and each table in it has its own labels
#     rows.csv      each row has a text and a label

_NO_TEXT_REASON = "with no text"
_MODEL_FILE_REASON = "model files"


def _is_model_file(stream: _InputStream) -> bool:
    """Return whether a file is a model, since one is often saved next to its data."""
    return bool(re.match(rb'[^{]{0,9}\{\s*"format":\s*"naive-bayes",', stream.prefix))


def _check_label_directories(root: str, subdirectories: list[str]) -> None:
    """Raise if the subdirectories of `root` are probably not the labels."""
    names = {_normalize_name(os.path.basename(path)) for path in subdirectories}
    if names <= {"cur", "new"}:
        raise NaiveBayesError(f"{root}: a Maildir has no label; give it one, as in ham={root}")
    nested_name_counts: Counter[str] = Counter()
    for subdirectory in subdirectories:
        for path in _list_directory(subdirectory, Counter()).subdirectories:
            nested_name = _normalize_name(os.path.basename(path))
            if not re.match(r"cur$|new$|\d\d", nested_name):  # These are a Maildir's directories, or dates.
                nested_name_counts[nested_name] += 1
    # The names one level down are probably the labels if they recur, or are common labels.
    probable_labels = [
        name for name, count in nested_name_counts.items() if count > 1 or name in _COMMON_LABELS
    ]
    has_nested_labels = len(probable_labels) > 1 or (nested_name_counts and len(subdirectories) == 1)
    has_splits = "train" in names and names & {"test", "dev", "val", "valid", "validation"}
    if has_splits or (has_nested_labels and not names & _COMMON_LABELS):
        raise NaiveBayesError(
            f"{root}: the labels appear to be in nested subdirectories; pass the path {subdirectories[-1]},"
            " or, if each directory is a label, write LABEL=PATH for each"
        )


class Corpus(Iterator[tuple[str, str]]):
    """An iterator of (text, label), as read_corpus() returns it.

    Its attributes describe what has been read so far.

    Attributes:
        skipped: The number of files, rows and messages that were left out, by reason.
        columns: For each table's path, a description of the columns that were used.
        source: The location of the latest document, such as "rows.csv:12".
    """

    def __init__(self, paths: Iterable[_Path], options: _ReaderOptions) -> None:
        self.skipped: Counter[str] = Counter()
        self.columns: dict[str, str] = {}
        self.source = ""
        self._options = options
        self._permissions: set[_FilePermissions] = set()
        self._canonical_labels: dict[str, str] = {}  # by normalized name
        self._missing_value_markers: set[str] = set()  # the words that were read as a missing label
        self._documents = chain.from_iterable(map(self._read_path, paths))

    def __next__(self) -> tuple[str, str]:
        return next(self._documents)

    def mode_for(self, path: _Path) -> int:
        """Compute the permissions for a model that is trained on this corpus.

        Args:
            path: Where the model will be saved.

        Returns:
            A `mode` for NaiveBayes.save(), with which the model is no more readable than its sources.
        """
        return _compute_output_mode(self._permissions, path)

    def _canonicalize_label(self, label: str, location: _SourceLocation) -> str:
        """Validate a label, and return the spelling that it had when it first occurred."""
        normalized_name = _normalize_name(label)
        if normalized_name not in self._canonical_labels:
            with _add_error_context(location):
                _check_label_compatibility(_validate_label(label.strip()), self._canonical_labels.values())
            self._canonical_labels[normalized_name] = label.strip()
        return self._canonical_labels[normalized_name]

    def _read_path(self, path: _Path) -> Iterator[tuple[str, str]]:
        """Yield the documents of LABEL=PATH, a table, or a directory of tables and label directories."""
        may_have_label = isinstance(path, str)
        with _convert_os_errors(path):
            path = os.fspath(path)
        label, _, labelled_path = path.partition("=")
        if may_have_label and labelled_path and not os.path.exists(path):  # A file may have = in its name.
            yield from self._read_labelled_path(os.path.expanduser(labelled_path), label)
            return
        if not os.path.isdir(path):
            yield from self._read_table(path)
            return
        files, subdirectories = _list_directory(path, self.skipped)
        if subdirectories:
            _check_label_directories(path, subdirectories)
        for file in files:
            # Notes and settings are often next to label directories, so there a table needs a table's name.
            if subdirectories and (file.endswith(".json") or not _has_table_extension(file)):
                self.skipped["files outside every label directory"] += 1
            else:
                yield from self._read_table(file)
        for subdirectory in subdirectories:
            yield from self._read_labelled_path(subdirectory, os.path.basename(subdirectory))

    def _read_labelled_path(self, path: str, label: str) -> Iterator[tuple[str, str]]:
        """Yield the documents of one label's file or directory.

        A path without documents is an error, even if another path has some for that label. It was probably
        emptied or mistyped, and a model that is trained without it would replace a better one.
        """
        label = self._canonicalize_label(label, path)
        _reject_misnamed_table(path, self._options)
        has_documents = False
        for file in _walk_files(path, self.skipped):
            if _has_table_extension(file) and not self._options.by_line:
                with _open_input(file) as stream:
                    if _is_model_file(stream):
                        self.skipped[_MODEL_FILE_REASON] += 1
                        continue
                raise NaiveBayesError(
                    f"{file}: a table is not one {label} document;"
                    " pass its own path, or add --lines if each line is a text"
                )
            self._permissions.add(_read_permissions(file))
            for document in _read_file_documents(file, self._options._replace(label=label), self.skipped):
                self.source = document.location
                if document.text.strip():
                    has_documents = True
                    yield document.text, label
                else:
                    self.skipped[_NO_TEXT_REASON] += 1
        if not has_documents:
            raise NaiveBayesError(f"{path}: no {label} documents here; add some, or leave it out")

    def _read_table(self, path: str) -> Iterator[tuple[str, str]]:
        """Yield a document for each row that has a text and a label, or for each text in the row's array."""
        with _open_input(path) as stream:
            if _is_model_file(stream):
                self.skipped[_MODEL_FILE_REASON] += 1
                return
            self._permissions.add(_read_permissions(path))
            table = _open_table(stream, path, self._options, requires_labels=True)
            if table is None:
                self.skipped["empty files"] += 1
                return
            self.columns[path] = table.schema.describe_columns()
            labels_by_cell = _BoundedCache(partial(self._resolve_label, table.schema))
            for location, text, label_cells in _TableReader(table).read_documents(self.skipped):
                self.source = location
                label = labels_by_cell[label_cells["label"]]
                if not label:
                    self.skipped["with no label"] += 1
                elif not text.strip():
                    self.skipped[_NO_TEXT_REASON] += 1
                elif not isinstance(text, _ListCell) or "\n" not in text:
                    yield str(text), label
                elif table.schema.has_text_lists:
                    yield from ((item, label) for item in text.split("\n") if item.strip())
                else:  # The items may be the words or the sentences of one text.
                    raise NaiveBayesError(f"{location}: the text is a list or an object; make it a string")

    def _resolve_label(self, schema: _TableSchema, cell: str) -> str:
        """Return the canonical label in a cell, or "" if it has none."""
        if isinstance(cell, _NestedCell) or re.match(r"""\[?\{["']""", cell):
            raise NaiveBayesError(f"{self.source}: the label is a nested object; export it as a plain string")
        if (isinstance(cell, _ListCell) and "\n" in cell) or re.fullmatch(r"\[[^,]*,.*\]", cell):
            raise NaiveBayesError(f"{self.source}: several labels on one document; keep one")
        # "Home, Garden" is one label, unless "Home" and "Garden" are labels by themselves.
        parts = re.split("[,;|]", cell)
        is_joined = len(parts) > 1 and all(_normalize_name(part) in schema.label_spellings for part in parts)
        if is_joined and schema.label_column and not self._options.label_column:
            raise NaiveBayesError(
                f"{self.source}: several labels on one document; keep one, or pass --label-column"
                f" {schema.label_column.display_name} to read {cell!r} as a single label"
            )
        if not _parse_label_cell(cell):
            if cell.strip().isalpha():  # It may be a real label, as NA is for North America.
                self._missing_value_markers.add(cell.strip())
            return ""
        common_spelling = schema.label_spellings.get(_normalize_name(cell), cell)
        return self._canonicalize_label(_parse_label_cell(common_spelling) or cell, self.source)


def read_corpus(
    path: _Path | Iterable[_Path],
    encoding: str = "utf-8",
    *,
    text_column: _ColumnSelector | Sequence[_ColumnSelector] | None = None,
    label_column: _ColumnSelector | None = None,
    lines: bool = False,
) -> Corpus:
    """Stream labelled documents from tables, JSON, fastText files, label directories and mailboxes.

    Args:
        path: One path or several. "LABEL=PATH" gives one label to every document at a path.
        encoding: The encoding of tables and text files. Mail declares its own.
        text_column: A column's name, or its number from 1. Several columns are joined by join_fields(), with
            the last as the body. By default the column is inferred.
        label_column: A column's name, or its number from 1. By default it is inferred.
        lines: Read each line of a text file as one document.

    Returns:
        A Corpus, which yields (text, label) and reads the files as it goes.

    Raises:
        NaiveBayesError: While iterating, if a file is unreadable, invalid or ambiguous.
    """
    paths = [path] if isinstance(path, (str, os.PathLike)) else _validate_iterable(path, "path")
    return Corpus(paths, _validate_reader_options(encoding, lines, text_column, label_column))


# ---- 13. Evaluation ----------------------------------------------------------------------------------------
# Each document is classified by a model that has not learned its row, and the predictions are summarized.
# Nothing here prints.
#
# Duplicates are split like any other rows. In a bank history, most of next month's texts have occurred
# before, so they belong in the accuracy. In a data set that was padded with them, they inflate it. So the
# texts without a duplicate in the training part also get an accuracy of their own.

_REPORTED_THRESHOLDS = (0.0, 0.7, 0.9, 0.99, 0.999)  # the rows of the threshold and reliability tables
_ACCURACY_TARGETS = (0.95, 0.99, 0.999)  # for the verdicts that are not unsure
_MIN_PROBABILITY = 1e-15  # It keeps the log loss of an unknown label finite.
_EXCERPT_LENGTH = 200
# An amount, a time or a serial number. A few digits after a letter are part of a name, as in mp3 or B12.
_VARIABLE_NUMBER_PATTERN = r"(?<![A-Za-z\d])\d+(?:[.,]\d+)*|\d{4,}"


class Evaluation(NamedTuple):
    """A model's performance on documents that it had not learned.

    Attributes:
        method: A description of how the documents were split.
        tested: The number of test documents.
        accuracy: The fraction of them that were classified correctly.
        training_accuracy: The accuracy on the training part of a hold-out split, or else None.
        baseline: The accuracy of always predicting the most common label.
        mcc: The Matthews correlation coefficient.
        log_loss: The mean of -log P(true label).
        labels: For each label: `documents`, `precision`, `recall` and `f1`.
        confusion: The confusion matrix, as confusion[true label][predicted label].
        thresholds: Per `threshold`: the number of `unsure` verdicts, and of `wrong` ones among the rest.
        confidence: The reliability table. For each range of probabilities: where it starts (`from`), its
            number of `texts`, their mean probability (`claimed`), and their accuracy (`right`).
        mistakes: The errors with the highest loss: `label`, `predicted`, `probability`, `loss`, the start of
            the `text`, and its `row` from 0.
        targets: For each `target` accuracy: the lowest `threshold` that reaches it, or None, with its numbers
            of `unsure` and `wrong` verdicts.
        new_tested: The number of test documents without a duplicate in the training part.
        new_accuracy: The accuracy on those. Both are None for a model that was already trained.
    """

    method: str
    tested: int
    accuracy: float
    training_accuracy: float | None
    baseline: float
    mcc: float
    log_loss: float
    labels: dict[_Label, dict[str, float]]
    confusion: dict[_Label, dict[_Label, int]]
    thresholds: list[dict[str, float]]
    confidence: list[dict[str, float]]
    mistakes: list[dict[str, Any]]
    targets: list[dict[str, Any]]
    new_tested: int | None = None
    new_accuracy: float | None = None


class _PredictionRecord(NamedTuple):
    """The prediction for one test document."""

    row_index: int
    true_label: _Label
    predicted_label: _Label
    is_correct: bool
    probability: float  # of the predicted label
    confidence: float  # -1 if the verdict is unsure at every threshold
    loss: float  # -log P(true label)
    excerpt: str  # the start of the text, if it was misclassified


def _predict_document(model: NaiveBayes, row_index: int, text: str, true_label: _Label) -> _PredictionRecord:
    """Classify one test document with a trained model."""
    predicted_label, probabilities, confidence = model.assess(text)
    assert predicted_label is not None
    is_correct = predicted_label == true_label
    return _PredictionRecord(
        row_index=row_index,
        true_label=true_label,
        predicted_label=predicted_label,
        is_correct=is_correct,
        probability=probabilities[predicted_label],
        confidence=-1 if confidence is None else confidence,
        loss=-math.log(max(probabilities.get(true_label, 0), _MIN_PROBABILITY)),
        excerpt="" if is_correct else text[:_EXCERPT_LENGTH],
    )


# -- Splits


def _split_rows(labels: list[_Label], folds: int, holdout: float | None, seed: int) -> list[set[int]]:
    """Return the test rows of each fold, or of the one hold-out split. All other rows are for training.

    The rows are shuffled and then sorted by label, so taking every n-th row is a stratified sample.
    """
    from random import Random

    row_count = len(labels)
    if not 1 < len(set(labels)) < row_count:
        raise NaiveBayesError("evaluation needs two labels or more, and more documents than labels")
    rows = sorted(Random(seed).sample(range(row_count), row_count), key=labels.__getitem__)
    if holdout is None:
        fold_count = _validate_integer(folds, "folds", 2, 1000)
        return [set(rows[fold::fold_count]) for fold in range(min(fold_count, row_count))]
    holdout = _validate_number(holdout, "holdout", 1e-9, row_count - 1)
    test_count = round(holdout if holdout >= 1 else holdout * row_count)
    test_count = max(min(test_count, row_count - 1), 1)
    return [{rows[int((index + 0.5) * row_count / test_count)] for index in range(test_count)}]


class _FoldResult(NamedTuple):
    """The predictions for one fold's test rows, and the accuracy on its other rows if that was measured."""

    records: list[_PredictionRecord]
    training_accuracy: float | None


def _evaluate_folds(
    template: NaiveBayes,
    documents: list[tuple[str, _Label]],
    scores_training_part: bool,
    folds: Iterable[set[int]],
) -> Iterator[_FoldResult]:
    """For each set of test rows, fit an empty copy of `template` on the others, and test it."""
    for test_rows in folds:
        training_rows = [row_index for row_index in range(len(documents)) if row_index not in test_rows]
        texts, labels = zip(*[documents[row_index] for row_index in training_rows])
        model = template.__sklearn_clone__().fit(texts, labels)
        records = [
            _predict_document(model, row_index, *documents[row_index]) for row_index in sorted(test_rows)
        ]
        training_accuracy = model.score(texts, labels) if scores_training_part else None
        del model  # Free it before the next fold's model is fitted.
        yield _FoldResult(records, training_accuracy)


def _hash_normalized_text(text: str) -> int:
    """Return a hash that a text shares with its duplicates, including those that differ only in numbers."""
    if any(character.isalpha() for character in text):  # In a text without letters, the numbers matter.
        text = re.sub(_VARIABLE_NUMBER_PATTERN, "0", text)
    return hash(tuple(tokenize(text)))


def _select_unseen_records(texts: list[str], fold_results: list[_FoldResult]) -> list[_PredictionRecord]:
    """Return the records of the test documents that had no duplicate in their fold's training part."""
    text_hashes = [_hash_normalized_text(text) for text in texts]
    total_counts = Counter(text_hashes)
    new_records = []
    for fold_result in fold_results:
        test_counts = Counter(text_hashes[record.row_index] for record in fold_result.records)
        for record in fold_result.records:
            text_hash = text_hashes[record.row_index]
            if test_counts[text_hash] == total_counts[text_hash]:
                new_records.append(record)
    return new_records


# -- Metrics


def _compute_accuracy(records: list[_PredictionRecord]) -> float:
    """Return the fraction of the predictions that are correct."""
    return sum(1 for record in records if record.is_correct) / len(records)


class _ThresholdAnalysis:
    """Measures the effect of thresholds. Like classify(), it compares them with the confidence."""

    def __init__(self, records: list[_PredictionRecord]) -> None:
        self.confidences = sorted(record.confidence for record in records)
        self.error_confidences = sorted(record.confidence for record in records if not record.is_correct)

    def measure_threshold(self, threshold: float) -> dict[str, float]:
        """Count the verdicts that would be unsure, and the errors among the others."""
        from bisect import bisect_left

        return {
            "threshold": threshold,
            "unsure": bisect_left(self.confidences, threshold),
            "wrong": len(self.error_confidences) - bisect_left(self.error_confidences, threshold),
        }

    def find_threshold(self, target_accuracy: float) -> dict[str, float | None]:
        """Find the lowest threshold at which the verdicts that are not unsure reach `target_accuracy`."""
        # The candidates are easy to type: 0, 0.01 ... 0.99, 0.991 ... 0.999, 0.9991 ... 0.99999.
        candidates = [percent / 100 for percent in range(100)]
        for scale in (1_000, 10_000, 100_000):
            candidates += [(scale - distance) / scale for distance in range(9, 0, -1)]
        # Accuracy is not monotonic in the threshold, so each is tried in turn.
        for threshold in candidates:
            result = self.measure_threshold(threshold)
            accepted_count = len(self.confidences) - result["unsure"]
            if accepted_count and (accepted_count - result["wrong"]) / accepted_count >= target_accuracy:
                return {"target": target_accuracy, **result}
        return {"target": target_accuracy, "threshold": None, "unsure": len(self.confidences), "wrong": 0}


def _build_reliability_table(records: list[_PredictionRecord]) -> list[dict[str, float]]:
    """Compare the mean probability with the accuracy, in each range of probabilities that occurs."""
    table = []
    upper_bounds = [*_REPORTED_THRESHOLDS[1:], math.inf]
    for lower_bound, upper_bound in zip(_REPORTED_THRESHOLDS, upper_bounds):
        bin_records = [record for record in records if lower_bound <= record.probability < upper_bound]
        if bin_records:
            mean_probability = math.fsum(record.probability for record in bin_records) / len(bin_records)
            accuracy = _compute_accuracy(bin_records)
            table.append(
                {
                    "from": lower_bound,
                    "texts": len(bin_records),
                    "claimed": mean_probability,
                    "right": accuracy,
                }
            )
    return table


class _ConfusionMatrix:
    """The counts of (true label, predicted label), and the metrics that follow from them."""

    def __init__(self, records: list[_PredictionRecord]) -> None:
        self.total_count = len(records)
        self.true_counts = Counter(record.true_label for record in records)
        self.predicted_counts = Counter(record.predicted_label for record in records)
        self.pair_counts = Counter((record.true_label, record.predicted_label) for record in records)
        self.labels = sorted(self.true_counts + self.predicted_counts)

    def get_row(self, true_label: _Label) -> dict[_Label, int]:
        """Return how often each label was predicted for the documents of `true_label`."""
        return {label: self.pair_counts[true_label, label] for label in self.labels}

    def compute_label_metrics(self, label: _Label) -> dict[str, float]:
        """Return one label's number of documents, precision, recall and F1."""
        true_positive_count = self.pair_counts[label, label]
        return {
            "documents": self.true_counts[label],
            "precision": true_positive_count / max(self.predicted_counts[label], 1),
            "recall": true_positive_count / max(self.true_counts[label], 1),
            "f1": 2 * true_positive_count / (self.true_counts[label] + self.predicted_counts[label]),
        }

    def compute_mcc(self) -> float:
        """Return the Matthews correlation coefficient, for any number of labels."""
        correct_count = sum(self.pair_counts[label, label] for label in self.labels)
        expected_agreement = sum(
            self.true_counts[label] * self.predicted_counts[label] for label in self.labels
        )
        covariance = correct_count * self.total_count - expected_agreement
        true_variance = self.total_count**2 - sum(count**2 for count in self.true_counts.values())
        predicted_variance = self.total_count**2 - sum(count**2 for count in self.predicted_counts.values())
        return covariance / math.sqrt(true_variance * predicted_variance or 1)


def _list_worst_errors(records: list[_PredictionRecord], max_count: int) -> list[dict[str, object]]:
    """Return the errors with the highest loss. Such documents are often mislabelled."""
    errors = sorted(
        (record for record in records if not record.is_correct), key=attrgetter("loss"), reverse=True
    )
    return [
        {
            "label": record.true_label,
            "predicted": record.predicted_label,
            "probability": record.probability,
            "loss": record.loss,
            "text": record.excerpt,
            "row": record.row_index,
        }
        for record in errors[:max_count]
    ]


def _summarize_predictions(method: str, records: list[_PredictionRecord], max_error_count: int) -> Evaluation:
    """Compute the metrics that depend only on the test predictions."""
    if not records:
        raise NaiveBayesError("there are no documents to evaluate on")
    matrix = _ConfusionMatrix(records)
    threshold_analysis = _ThresholdAnalysis(records)
    return Evaluation(
        method=method,
        tested=len(records),
        accuracy=_compute_accuracy(records),
        training_accuracy=None,
        baseline=max(matrix.true_counts.values()) / len(records),
        mcc=matrix.compute_mcc(),
        log_loss=math.fsum(record.loss for record in records) / len(records),
        labels={label: matrix.compute_label_metrics(label) for label in matrix.labels},
        confusion={label: matrix.get_row(label) for label in matrix.labels},
        thresholds=[threshold_analysis.measure_threshold(threshold) for threshold in _REPORTED_THRESHOLDS],
        confidence=_build_reliability_table(records),
        mistakes=_list_worst_errors(records, max_error_count),
        targets=[threshold_analysis.find_threshold(target) for target in _ACCURACY_TARGETS],
    )


def evaluate(
    texts: Iterable[str],
    labels: Iterable[_LabelLike],
    model: NaiveBayes | None = None,
    *,
    folds: int = 5,
    holdout: float | None = None,
    seed: int = 0,
    mistakes: int = 5,
    jobs: int = 1,
    progress: Callable[[Iterable[set[int]]], Iterable[set[int]]] = iter,
) -> Evaluation:
    """Measure a model on labelled texts, without changing it.

    Args:
        texts: The documents.
        labels: One label per text.
        model: A trained model is tested as it is, on all documents. An empty one supplies the options for
            the models that are fitted on each split. The default is NaiveBayes().
        folds: The number of stratified cross-validation folds.
        holdout: If given, a single split is tested instead, on this number or fraction of the documents.
        seed: The seed of the random split.
        mistakes: How many of the worst errors to list.
        jobs: The number of processes that evaluate folds, or -1 for one per core.
        progress: A function, such as tqdm, that wraps the iterable of folds.

    Returns:
        An Evaluation with the metrics.

    Raises:
        NaiveBayesError: If an argument is invalid, or there are too few documents or labels to split.
    """
    if model is None:
        model = NaiveBayes()
    if not isinstance(model, NaiveBayes):
        raise NaiveBayesError(f"model must be a NaiveBayes, got {_format_value(model)}")
    if type(seed) is not int:
        raise NaiveBayesError(f"seed must be an int, got {_format_value(seed)}")
    max_error_count = _validate_integer(mistakes, "mistakes", 0, 10**12)
    model_labels = model.get_priors().keys()  # A subclass may return `classes_` as an array.
    document_stream = _validate_documents(texts, labels, model_labels)
    if model_labels:
        records = [
            _predict_document(model, row_index, text, label)
            for row_index, (text, label) in enumerate(document_stream)
        ]
        return _summarize_predictions("the saved model", records, max_error_count)

    documents = list(document_stream)
    test_sets = _split_rows([label for _, label in documents], folds, holdout, seed)
    evaluate_folds = partial(_evaluate_folds, model, documents, holdout is not None)
    fold_results = list(_run_in_workers(evaluate_folds, iter(progress(test_sets)), jobs))
    records = [record for fold_result in fold_results for record in fold_result.records]
    new_records = _select_unseen_records([text for text, _ in documents], fold_results)
    method = f"{len(test_sets)} folds" if holdout is None else f"a hold-out with seed {seed}"
    return _summarize_predictions(method, records, max_error_count)._replace(
        training_accuracy=fold_results[0].training_accuracy,
        new_tested=len(new_records),
        new_accuracy=_compute_accuracy(new_records) if new_records else None,
    )


# ---- 14. Command line --------------------------------------------------------------------------------------
# Output helpers, input helpers, one _run_<command> function per command, and the argument parser.
#
# Results go to stdout, and notices to stderr. Text from users is escaped before it is printed. A command
# that changes a model saves it once, at the end, under its lock. Errors are reported by
# _run_command(), except in filter.

_EXIT_FAILURE = 1  # argparse exits with 2 for a usage error.
_EXIT_TEMPORARY_FAILURE = 75  # EX_TEMPFAIL, with which a mail server keeps the message and retries
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
_DEFAULT_MODEL_PATH = "model.json"
_IS_WINDOWS = sys.platform == "win32"

# -- Output

_REPORT_WIDTH = 80  # terminal columns
_MAX_CELL_WIDTH = 29
_ANSI_YELLOW = 33
_ANSI_CYAN = 36


def _escape_control_characters(text: str) -> str:
    """Return `text` as one line that a terminal does not interpret."""
    if text.isprintable():  # This avoids compiling the pattern, which takes a millisecond.
        return text
    return re.sub(_CONTROL_CHARACTER_PATTERN, lambda match: ascii(match[0]).strip("'"), text)


def _redirect_to_null(stream: TextIO) -> None:
    """Point a broken stream at the null device, or Python would fail on it again at exit."""
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())


def _print_result(message: str) -> None:
    """Print one escaped line to stdout."""
    print(_escape_control_characters(message))


def _print_confirmation(message: str) -> None:
    """Print a line about a saved model. A broken stdout is not a failure, or a retry would count twice."""
    try:
        print(_escape_control_characters(message), flush=True)
    except OSError:
        _redirect_to_null(sys.stdout)


def _print_notice(message: str, end: str = "\n") -> None:
    """Print one escaped line to stderr. A broken stderr does not stop the command."""
    try:
        print(_escape_control_characters(message), end=end, file=sys.stderr, flush=True)
    except OSError:
        _redirect_to_null(sys.stderr)


def _print_skipped(skipped: _SkipCounter) -> None:
    """Report what was left out of the input, and why."""
    for reason, count in skipped.items():
        _print_notice(f"skipped {count:,} {reason}")


def _show_progress(items: Iterable[_Item], unit: str) -> Iterator[_Item]:
    """Yield `items`. After half a second, show a running count if stderr is a terminal."""
    next_update_time = time.monotonic() + 0.5 if sys.stderr.isatty() else math.inf
    status_line = ""
    try:
        for count, item in enumerate(items, 1):
            if time.monotonic() > next_update_time:
                next_update_time = time.monotonic() + 0.1
                status_line = f"{count:,} {unit}"
                _print_notice(status_line, end="\r")
            yield item
    finally:
        if status_line:
            _print_notice(" " * len(status_line), end="\r")


def _add_colour(text: str, ansi_code: int) -> str:
    """Return `text` in an ANSI colour, if stdout is a terminal that supports and allows it."""
    is_legacy_console = _IS_WINDOWS and not os.getenv("WT_SESSION")
    if is_legacy_console or os.getenv("NO_COLOR") or os.getenv("TERM") == "dumb" or not sys.stdout.isatty():
        return text
    return f"\x1b[{ansi_code}m{text}\x1b[0m"


def _format_bar(fraction: float, width: int = 10) -> str:
    """Return a bar that fills `fraction` of `width`, in characters that stdout can encode."""
    block = "█" if sys.stdout.encoding == "utf-8" else "#"
    return (block * round(fraction * width)).ljust(width)


def _measure_display_width(text: str) -> int:
    """Return the width of `text` on a terminal, where an East Asian character takes two columns."""
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)


def _format_cell(value: object, max_width: int = _MAX_CELL_WIDTH) -> str:
    """Return a value as escaped text. A long one loses its middle, since labels often differ at the end."""
    text = _escape_control_characters(f"{value:.4f}" if isinstance(value, float) else str(value))
    shortened_text = text
    end_length = max_width // 2
    while _measure_display_width(shortened_text) > max_width:
        end_length -= 1
        shortened_text = f"{text[:end_length]}..{text[-end_length:]}"
    return shortened_text


def _format_table(headings: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """Return the lines of a table, with the first column aligned left and the others right."""
    table = [headings, *([_format_cell(value) for value in row] for row in rows)]
    widths = [max(_measure_display_width(cell) for cell in column) for column in zip(*table)]
    lines = []
    for cells in table:
        line = ""
        for index, (cell, width) in enumerate(zip(cells, widths)):
            padding = " " * (width - _measure_display_width(cell))
            line += cell + padding if index == 0 else f"  {padding}{cell}"
        lines.append(line.rstrip())
    return lines


def _print_table(headings: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table after a blank line."""
    print("", *_format_table(headings, rows), sep="\n")


def _print_paragraph(text: str) -> None:
    """Print escaped, wrapped text. Paths and labels are never broken, so that they can be copied."""
    from textwrap import fill

    print(
        fill(_escape_control_characters(text), _REPORT_WIDTH, break_long_words=False, break_on_hyphens=False)
    )


def _quote_for_shell(word: str) -> str:
    """Quote a word if the user's shell needs it. cmd.exe accepts only double quotes."""
    from shlex import quote

    return f'"{word}"' if _IS_WINDOWS and quote(word) != word else quote(word)


def _get_program_name() -> str:
    """Return the command that runs this program, for hints and examples."""
    script = sys.argv[0]
    return f"python {_quote_for_shell(script)}" if script.endswith(".py") else "naive-bayes"


# -- Input

# A slash alone does not make a path, because URLs, dates and "and/or" have one.
_PATH_LIKE_PATTERN = (
    r"(?i)(?!\w+://|[\w-]+\.[\w.-]+/)"  # not a URL, but one of these:
    r"(\S*(\.(msg|txt|html?|pdf|[ct]sv|jsonl?|xlsx?|gz)|[./\\]\*|\w{3}/|:2,[A-Z]*)"  # a.txt, Junk/*
    r"|(\S+ )?\S+\.(emlx?|mbox)|(\.\.?|~|[A-Z]:)[/\\]\w\S*)"  # Junk mail.eml, ./name, C:\name
)


def _parse_text_argument(argument: str) -> str:
    """Return the document in an argument. A file name, even a mistyped one, is rejected."""
    is_in_directory = re.search(r"\w[/\\]\S", argument) and os.path.isdir(os.path.dirname(argument))
    is_existing_path = os.path.exists(argument) and argument.strip("./")
    if is_in_directory or is_existing_path or re.fullmatch(_PATH_LIKE_PATTERN, argument):
        raise NaiveBayesError(
            f"{argument} looks like a path; pass a file with --file, or such a text on stdin"
        )
    if "\n" in argument:  # It may be an email message.
        return mail_text(os.fsencode(argument))
    return argument


def _match_wildcard(pattern: str) -> list[str]:
    """Return the sorted paths that match a pattern, in which only * and ? are special."""
    from glob import glob

    return sorted(glob(os.path.expanduser(pattern).replace("[", "[[]")))


def _expand_wildcards(paths: list[str]) -> Iterator[str]:
    """Expand the wildcards that a shell leaves: all of them on Windows, and those in LABEL=PATH."""
    for path in paths:
        if os.path.exists(path) or not re.search("[*?]", path):
            yield path
            continue
        # The whole argument is tried first, because a directory may have = in its name.
        label, _, pattern = path.partition("=")
        matches = _match_wildcard(path) or [f"{label}={match}" for match in _match_wildcard(pattern)]
        if not matches:
            raise NaiveBayesError(f"{path}: no such file; nothing matches the wildcard")
        yield from matches


def _get_reader_options(args: Namespace) -> _ReaderOptions:
    """Return the reading options of a command."""
    return _validate_reader_options(args.encoding, args.lines, args.text_column, args.label_column)


class _CommandInput:
    """The input of classify, explain, learn and forget: arguments and files, or else stdin.

    Attributes:
        paths: The paths that the user gave, with wildcards expanded.
        files: The same, with each directory replaced by the files below it.
        stream_names: The streams to read: `files`, or only "stdin".
    """

    def __init__(self, args: Namespace, label_name: str | None = None) -> None:
        self.arguments: list[str] = args.texts
        self.options = _get_reader_options(args)._replace(label=label_name)
        self.skipped: _SkipCounter = Counter()
        self.paths = list(_expand_wildcards(args.file))
        self.files = [file for path in self.paths for file in _walk_files(path, self.skipped)]
        self.uses_stdin = not args.texts and not args.file
        self.stream_names = ["stdin"] if self.uses_stdin else self.files
        if self.uses_stdin and sys.stdin.isatty():
            _print_notice("reading standard input; end it with Ctrl-D, or on Windows with Ctrl-Z and Enter")

    def is_table(self, name: str) -> bool:
        """Return whether a stream is read as a table. The options decide, or else its name does."""
        if self.options.text_columns or self.options.label_column:
            return True
        return _has_table_extension(name) and not self.options.by_line

    def has_table(self) -> bool:
        """Return whether any of the streams is read as a table."""
        return any(self.is_table(name) for name in self.stream_names)

    @cached_property
    def stdin_stream(self) -> _InputStream:
        """Standard input. With --lines, each line is read as it arrives."""
        is_interactive = self.options.by_line and not self.is_table("stdin")
        return _InputStream(cast(io.BufferedIOBase, sys.stdin.buffer), is_interactive)

    def compute_output_mode(self, output_path: str) -> int:
        """Return the mode with which a model is no more readable than this input."""
        paths = self.files
        if self.uses_stdin:
            if stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode):
                paths = ["/dev/stdin"]  # This resolves to the redirected file.
            elif _starts_with_message(self.stdin_stream):
                return _PRIVATE_FILE_MODE  # The permissions of a piped message's source are unknown.
        return _compute_output_mode({_read_permissions(path) for path in paths}, output_path)

    @contextmanager
    def open_table(self, name: str) -> Iterator[_Table | None]:
        """Open a stream as a table, and report its text column if that was inferred."""
        with nullcontext(self.stdin_stream) if self.uses_stdin else _open_input(name) as stream:
            table = _open_table(stream, name, self.options, requires_labels=False)
            if table and not self.options.text_columns:
                if table.schema.text_columns[0].name != "text" or table.schema.label_column:
                    _print_notice(f"{name}: {table.schema.describe_columns()}")
            yield table

    def read_documents(self, label_names: Collection[str] = ()) -> Iterator[_InputDocument]:
        """Yield each document, and then report what was skipped. `label_names` is for _TableReader."""
        for number, argument in enumerate(self.arguments, 1):
            yield _InputDocument(f"argument {number}", _parse_text_argument(argument))
        for path in self.paths:
            if not self.is_table(path):
                _reject_misnamed_table(path, self.options)
        for name in self.stream_names:
            if self.is_table(name):
                with self.open_table(name) as table:
                    if table:
                        yield from _TableReader(table, label_names).read_documents(self.skipped)
            elif self.uses_stdin:
                yield from _read_stream_documents(self.stdin_stream, name, self.options, self.skipped)
            else:
                yield from _read_file_documents(name, self.options, self.skipped)
        _print_skipped(self.skipped)


class _LabelledDocument(NamedTuple):
    """A document with its label as the user wrote it."""

    location: _SourceLocation
    text: str
    label_name: str


def _open_corpus(args: Namespace) -> Corpus:
    """Return the labelled data of train or evaluate."""
    return Corpus(_expand_wildcards(args.paths), _get_reader_options(args))


def _read_corpus_documents(corpus: Corpus) -> Iterator[_LabelledDocument]:
    """Yield each document, and then report the columns that were used and what was skipped."""
    has_documents = False
    for text, label in _show_progress(corpus, "documents read"):
        has_documents = True
        yield _LabelledDocument(corpus.source, text, label)
    for path, description in corpus.columns.items():
        _print_notice(f"{path}: {description}")
    _print_skipped(corpus.skipped)
    for marker in sorted(corpus._missing_value_markers):
        _print_notice(
            f"rows labelled {marker} were skipped, because {marker} marks a missing value;"
            f" to keep them, rename the label or write it as __label__{marker}"
        )
    if not has_documents:
        raise NaiveBayesError("no documents found; see train --help")


def _unzip_documents(documents: Iterable[tuple[str, _Label]]) -> tuple[Iterator[str], Iterator[_Label]]:
    """Split a stream into its texts and its labels. If they are read in step, nothing accumulates."""
    text_source, label_source = tee(documents)
    return (text for text, _ in text_source), (label for _, label in label_source)


def _load_trained_model(path: str) -> NaiveBayes:
    """Load a model that has labels, or raise an error that says how to make one."""
    if not os.path.exists(path):
        raise NaiveBayesError(f"{path}: no such model; make one with train, or specify one with -m")
    model = NaiveBayes.load(path)
    if not model.classes_:
        raise NaiveBayesError(f"{path}: the model has learned nothing; run train or learn")
    return model


def _create_empty_model(args: Namespace) -> NaiveBayes:
    """Return an empty model with the command's options."""
    if args.textbook:
        return NaiveBayes.textbook(equal_priors=args.equal_priors)
    return NaiveBayes(equal_priors=args.equal_priors)


def _resolve_label_name(labels: list[_Label], name: str) -> _Label:
    """Return the label that a typed name means: "Spam" finds "spam", and "1" the integer 1. It may be new."""
    if name in labels:
        return name
    normalized_name = _normalize_name(name)
    matches = [label for label in labels if _normalize_name(label) == normalized_name]
    if len(matches) > 1:
        raise NaiveBayesError(f"{name!r} could be any of {matches}; spell it exactly")
    if labels and not isinstance(labels[0], str):
        with suppress(ValueError):  # The name then stays a str, which the model rejects.
            value = json.loads(normalized_name)
            if isinstance(value, int):
                return labels[labels.index(value)] if value in labels else value  # 1 finds True.
    return matches[0] if matches else name.strip()


def _create_label_resolver(model: NaiveBayes) -> Mapping[str, _Label]:
    """Return a mapping from typed names to labels, based on the labels that `model` has now."""
    return _BoundedCache(partial(_resolve_label_name, model.classes_))


# -- Commands that create a model: train, merge and prune


def _lock_model(path: str) -> AbstractContextManager[object]:
    """Return a model's lock. It reports when it has to wait, because a silent wait looks like a hang."""
    return NaiveBayes.lock(
        path, on_wait=partial(_print_notice, f"waiting for another program to finish with {path}")
    )


def _check_overwrite(args: Namespace, has_single_label: bool = False) -> None:
    """Without --force, refuse to replace a file that training cannot recreate, or with a useless model."""
    path = args.model
    if args.force or not os.path.isfile(path) or os.path.getsize(path) == 0:
        return
    remedy = "specify another file with -m, or add --force"
    try:
        summary = NaiveBayes.load(path).summary()
    except NaiveBayesError:
        raise NaiveBayesError(f"{path} is not a model that this command can read; {remedy}") from None
    if summary.corrected:
        raise NaiveBayesError(f"{path} holds corrections or other changes, which would be lost; {remedy}")
    if has_single_label and len(summary.documents) > 1:
        raise NaiveBayesError(f"{path} would be replaced by a model with only one label; {remedy}")


def _save_model(
    model: NaiveBayes, path: str, mode: int = _DEFAULT_FILE_MODE, change_report: str = ""
) -> Summary:
    """Save a model. Then print `change_report` and the labels, which would reveal a misread file."""
    summary = model.summary()  # Nothing that can fail may come after the save.
    old_permissions = _read_permissions(path) if os.path.exists(path) else None
    model.save(path, mode)
    if change_report:
        _print_confirmation(change_report)
    if old_permissions and old_permissions != _read_permissions(path):
        _print_notice(
            f"{path} holds words from private files, so it is now private too; to share it, chmod 640"
        )
    document_count = sum(summary.documents.values())
    label_counts = _format_list([f"{label} {count:,}" for label, count in summary.documents.items()])
    _print_confirmation(
        f"Saved {path}: {document_count:,} documents ({label_counts}), {summary.vocabulary:,} tokens."
    )
    return summary


def _run_train(args: Namespace) -> None:
    """Fit a new model, and save it."""
    _check_overwrite(args)  # This fails early, before the slow part.
    corpus = _open_corpus(args)
    model = _create_empty_model(args)
    first_labels: dict[int, str] = {}  # of each message, by the hash of its text
    conflict_locations = []
    has_multiline_text = False

    def read_documents() -> Iterator[tuple[str, str]]:
        """Also find the messages with two labels, as when an export of all mail includes the spam."""
        nonlocal has_multiline_text
        for location, text, label in _read_corpus_documents(corpus):
            if text.partition(":")[0] not in _FEATURE_HEADERS and "\n" in text.strip():
                has_multiline_text = True  # It is not mail, so its lines may be separate documents.
            is_message = model.labels_of(text) is not None
            if is_message and first_labels.setdefault(hash(text), label) != label:
                conflict_locations.append(location)
            yield text, label

    model.fit(*_unzip_documents(read_documents()), jobs=args.jobs)
    with _lock_model(args.model):
        # The file may have changed during the fit.
        _check_overwrite(args, has_single_label=len(model.classes_) < 2)
        document_counts = _save_model(model, args.model, corpus.mode_for(args.model)).documents

    if len(document_counts) < 2:
        _print_notice("with one label every verdict is unsure; add another with learn")
    if conflict_locations:
        _print_notice(
            f"{len(conflict_locations):,} messages came under two labels, and count under both;"
            f" one is {conflict_locations[0]}"
        )
    if max(document_counts.values()) >= 20:
        if singleton_labels := [label for label, count in document_counts.items() if count == 1]:
            _print_notice(
                f"a label with one document may come from a stray row: {_format_reprs(singleton_labels)}"
            )
    elif has_multiline_text and not corpus.columns:
        _print_notice("each text file is one document; if each of its lines is one, add --lines")
    model_option = "" if args.model == _DEFAULT_MODEL_PATH else f" -m {_quote_for_shell(args.model)}"
    _print_confirmation(f'Try: {_get_program_name()} classify{model_option} "a text of your own"')


def _run_merge(args: Namespace) -> None:
    """Add up several models, and merge the labels that differ only in spelling."""
    input_paths = list(_expand_wildcards(args.models))
    with _lock_model(args.model):
        # Overwriting one of the inputs loses nothing.
        if os.path.realpath(args.model) not in [os.path.realpath(path) for path in input_paths]:
            _check_overwrite(args)
        first_model, *other_models = [NaiveBayes.load(path) for path in input_paths]
        model = first_model.merge(*other_models)
        spellings = _select_common_spellings(Counter(model.summary().documents))
        if len(spellings) < len(model.classes_):
            model = model.relabel({label: spellings[_normalize_name(label)] for label in model.classes_})
        _save_model(model, args.model)


def _run_prune(args: Namespace) -> None:
    """Save a model without its rare features."""
    with _lock_model(args.model):
        _check_overwrite(args)
        _save_model(NaiveBayes.load(args.source).prune(args.min_count), args.model)


# -- Commands that change a model: learn, forget, relabel and drop
# Each holds the lock from loading to saving, so a concurrent correction waits instead of being lost.


def _read_model_label_names(path: str) -> set[str]:
    """Return the normalized names of a model's labels, or none if its file is missing."""
    labels = NaiveBayes.load(path).classes_ if os.path.exists(path) else []
    return {_normalize_name(label) for label in labels}


def _read_labelled_documents(
    args: Namespace, command_input: _CommandInput, allowed_labels: set[str] | None
) -> Iterator[_LabelledDocument]:
    """Yield the input's documents under the command's label or, without one, each row under its own.

    If `allowed_labels` is given, a table must not have any other normalized name in a column of labels.
    """
    if args.label is None:
        if not command_input.paths or command_input.paths != command_input.files:
            raise NaiveBayesError("give a label, or with --file a table in which each row has its own")
        # This changes an existing model, so the label column is never inferred from its values.
        options = command_input.options._replace(infers_label_column=False)
        yield from _read_corpus_documents(Corpus(command_input.paths, options))
        return
    label_names: set[str] = set()
    if allowed_labels and command_input.has_table():
        label_names = allowed_labels | _read_model_label_names(args.model)
    for location, text, label_cells in _show_progress(command_input.read_documents(label_names), "documents"):
        for cell in label_cells.values():
            row_label = _normalize_name(_parse_label_cell(cell))
            if allowed_labels and row_label and row_label not in allowed_labels:
                raise NaiveBayesError(
                    f"{location}: the table has labels of its own, such as {_format_value(cell)}; to learn"
                    " each row under its own, give --label-column and no label, or to learn all rows as"
                    f" {args.label}, add --force"
                )
        if text.strip():
            yield _LabelledDocument(location, text, args.label)


def _prepare_training_input(
    args: Namespace, allowed_labels: set[str] | None = None
) -> tuple[Iterable[_LabelledDocument], int]:
    """Return documents that can be read under the lock, and the file mode that their sources allow."""
    command_input = _CommandInput(args, args.label)
    documents: Iterable[_LabelledDocument] = _read_labelled_documents(args, command_input, allowed_labels)
    # Regular files are streamed. A pipe or a terminal can block indefinitely, so it is read before locking.
    if not args.file or not all(os.path.isfile(path) for path in command_input.files):
        documents = list(documents)
        if not documents and not args.file:
            raise NaiveBayesError("no text was given; pass it as an argument, with --file or on stdin")
    return documents, command_input.compute_output_mode(args.model)


class _LearnOutcome(Enum):
    """What the learn command did with a document. The values are for its report."""

    ADDED = "added"
    MOVED = "moved"
    ALREADY_KNOWN = "already known"


def _try_forget_document(model: NaiveBayes, text: str, old_label: _Label) -> bool:
    """Forget a document under the label that --was names, and return whether the model contained it."""
    try:
        model.forget(text, old_label)
    except NaiveBayesError:
        if model.labels_of(text) is None:
            raise
        return False  # A message is exempt, because most misclassified messages were never learned.
    return True


def _determine_outcome(label: _Label, previous_labels: list[_Label]) -> _LearnOutcome:
    """Return the outcome of learning a document that the model contained under `previous_labels`."""
    if not previous_labels:
        return _LearnOutcome.ADDED
    return _LearnOutcome.ALREADY_KNOWN if previous_labels == [label] else _LearnOutcome.MOVED


def _learn_documents(
    model: NaiveBayes, documents: Iterable[_LabelledDocument], old_label_name: str | None
) -> Counter[_LearnOutcome]:
    """Learn documents in chunks, and count the outcomes."""
    labels_by_name = _create_label_resolver(model)
    known_labels = set(model.classes_)
    old_label = None if old_label_name is None else labels_by_name[old_label_name]
    outcome_counts: Counter[_LearnOutcome] = Counter()
    for chunk in _split_into_chunks(
        documents, attrgetter("text"), _MAX_DOCUMENTS_PER_CHUNK, _MAX_CHARACTERS_PER_CHUNK
    ):
        labels = []
        chunk_message_labels: dict[str, list[_Label]] = {}  # The model does not contain these yet.
        for location, text, label_name in chunk:
            with _add_error_context(f"{location}: nothing was changed"):
                label = _validate_label(labels_by_name[label_name])
                _check_label_compatibility(label, known_labels)
                message_labels = chunk_message_labels.get(text) or model.labels_of(text)
                outcome = _determine_outcome(label, message_labels or [])
                if (
                    not message_labels
                    and old_label is not None
                    and _try_forget_document(model, text, old_label)
                ):
                    outcome = _LearnOutcome.MOVED
            if message_labels is not None:
                chunk_message_labels[text] = [label]
            outcome_counts[outcome] += 1
            known_labels.add(label)
            labels.append(label)
        model.partial_fit([document.text for document in chunk], labels)
    return outcome_counts


def _warn_about_labels(summary: Summary, old_labels: list[_Label]) -> None:
    """Report each new label, which may be a typo, and a long run of one label."""
    for label in summary.documents:
        if old_labels and label not in old_labels:
            _print_notice(f"{label!r} is a new label; the others are {_format_reprs(old_labels)}")
    # In mixed mail, a run of 20 is seldom random. Looking back further than 50 would delay the warning.
    latest_labels = [label for label, _ in summary.recent[-50:]]
    if len(latest_labels) >= 20 and len(set(latest_labels)) == 1:
        _print_notice(
            f"the latest {len(latest_labels)} documents learned all had one label, {latest_labels[0]!r};"
            " learn the other labels too, since the probabilities need recent examples of each"
        )


def _run_learn(args: Namespace) -> None:
    """Add documents to a model, which is created if it is missing."""
    allowed_labels = {_normalize_name(name) for name in (args.label, args.was) if name is not None}
    documents, mode = _prepare_training_input(args, None if args.force else allowed_labels)
    with _lock_model(args.model):
        is_new_model = not os.path.exists(args.model)
        model = NaiveBayes() if is_new_model else NaiveBayes.load(args.model)
        old_labels = model.classes_
        outcome_counts = _learn_documents(model, documents, args.was)

        document_count = sum(outcome_counts.values())
        noun = "document" if document_count == 1 else "documents"
        label = _resolve_label_name(old_labels, args.label) if args.label else "their own labels"
        outcomes = ", ".join(f"{outcome_counts[outcome]:,} {outcome.value}" for outcome in _LearnOutcome)
        report = f"{document_count:,} {noun} as {label}: {outcomes}."
        if not is_new_model and document_count == outcome_counts[_LearnOutcome.ALREADY_KNOWN]:
            _print_confirmation(report)
            return
        summary = _save_model(model, args.model, _PRIVATE_FILE_MODE if is_new_model else mode, report)
    _warn_about_labels(summary, old_labels)


def _run_forget(args: Namespace) -> None:
    """Remove documents from a model."""
    documents, mode = _prepare_training_input(args)
    with _lock_model(args.model):
        model = _load_trained_model(args.model)
        labels_by_name = _create_label_resolver(model)
        for location, text, label_name in documents:
            with _add_error_context(f"{location}: nothing was changed"):
                model.forget(text, labels_by_name[label_name])
        _save_model(model, args.model, mode)


def _parse_label_mapping(arguments: list[str], labels: list[_Label]) -> dict[_Label, _Label]:
    """Return the new label of each old one, from OLD=NEW arguments."""
    new_names: dict[_Label, str] = {}
    for argument in arguments:
        old_name, _, new_name = argument.rpartition("=")
        old_label = _resolve_label_name(labels, old_name)
        if not old_name or not new_name:
            raise NaiveBayesError(f"{argument}: write OLD=NEW, where OLD is one of: {_format_reprs(labels)}")
        if old_label not in labels:
            raise NaiveBayesError(
                f"{old_name}: no such label; write OLD=NEW for one of: {_format_reprs(labels)}"
            )
        if old_label in new_names:
            raise NaiveBayesError(f"{old_name}: renamed more than once; write OLD=NEW once per label")
        new_names[old_label] = new_name
    # The new name "Spam" refers to the label "spam", unless that is itself renamed, as in spam=Spam.
    target_labels = [label for label in labels if label not in new_names or not isinstance(label, str)]
    label_mapping = {}
    for old_label, new_name in new_names.items():
        new_label = _resolve_label_name(target_labels, new_name)
        label_mapping[old_label] = new_label
        if new_label not in target_labels:
            target_labels.append(new_label)
    return label_mapping


def _run_relabel(args: Namespace) -> None:
    """Rename or merge the labels of a model."""
    with _lock_model(args.model):
        model = _load_trained_model(args.model)
        new_model = model.relabel(_parse_label_mapping(args.pairs, model.classes_))
        _check_label_count(args, model, new_model)
        _save_model(new_model, args.model)


def _check_label_count(args: Namespace, old_model: NaiveBayes, new_model: NaiveBayes) -> None:
    """Without --force, refuse a change that leaves fewer than two labels."""
    if not args.force and len(new_model.classes_) < min(2, len(old_model.classes_)):
        raise NaiveBayesError(
            f"{args.model} would be left with fewer than two labels; to do that, add --force"
        )


def _run_drop(args: Namespace) -> None:
    """Remove labels from a model."""
    with _lock_model(args.model):
        model = _load_trained_model(args.model)
        new_model = model.drop_labels([_resolve_label_name(model.classes_, name) for name in args.labels])
        _check_label_count(args, model, new_model)
        _save_model(new_model, args.model)


# -- The classify command

_CLASSIFY_CHUNK_SIZE = 200  # texts that are sent to a worker at a time


class _ClassifiedDocument(NamedTuple):
    """The result of classify for one document."""

    location: _SourceLocation
    verdict: Verdict
    probabilities: dict[_Label, float]


class _TableStatistics:
    """Summarizes the predictions for a table's unlabelled rows.

    Their mean probability estimates their accuracy. Cross-validation on the labelled rows underestimates it,
    because people mostly label the rows that were unsure.
    """

    def __init__(self) -> None:
        self.row_count = 0
        self.unlabelled_count = 0
        self.unsure_count = 0
        self.probability_sum = 0.0

    def add_row(self, document: _InputDocument, verdict: Verdict) -> None:
        """Record the verdict for one row."""
        self.row_count += 1
        if not _parse_label_cell(document.label_cells.get("label", "")):
            self.unlabelled_count += 1
            self.probability_sum += verdict.probability
            if verdict.unsure:
                self.unsure_count += 1

    def format_summary(self) -> str:
        """Return the statistics as one line."""
        summary = f"{self.row_count:,} rows, {self.unlabelled_count:,} without a label"
        if self.unlabelled_count:
            mean_probability = self.probability_sum / self.unlabelled_count
            summary += (
                f": of those, {self.unsure_count:,} unsure, and a mean probability of {mean_probability:.4f}"
            )
        return summary


def _judge_texts(
    model: NaiveBayes, threshold: float | None, texts: Iterator[str]
) -> Iterator[tuple[Verdict, dict[_Label, float]]]:
    """Yield the verdict and the probabilities of each text. This is the function that a worker runs."""
    for text in texts:
        yield model.judge(text, threshold)


def _classify_documents(
    args: Namespace, model: NaiveBayes, documents: Iterable[_InputDocument], statistics: _TableStatistics
) -> Iterator[_ClassifiedDocument]:
    """Classify documents in order, in --jobs processes, and record them in `statistics`."""
    documents, lookahead = tee(documents)
    texts = (document.text for document in lookahead)
    judge_texts = partial(_judge_texts, model, args.threshold)
    results = _run_in_workers(judge_texts, texts, args.jobs, _CLASSIFY_CHUNK_SIZE)
    for (verdict, probabilities), document in zip(results, documents):
        statistics.add_row(document, verdict)
        yield _ClassifiedDocument(document.location, verdict, probabilities)


def _rank_labels(probabilities: dict[_Label, float], max_count: int) -> list[tuple[_Label, float]]:
    """Return the `max_count` most probable (label, probability)."""
    return sorted(probabilities.items(), key=itemgetter(1), reverse=True)[:max_count]


def _build_prediction_cells(
    verdict: Verdict, probabilities: dict[_Label, float], top_count: int
) -> _PredictionCells:
    """Return the cells that classify adds to a row: the verdict, and then any runners-up."""
    cells = [verdict.label, verdict.probability, verdict.unsure]
    for label, probability in _rank_labels(probabilities, top_count)[1:]:
        cells += [label, probability]
    return cells


def _classify_table(
    args: Namespace, model: NaiveBayes, command_input: _CommandInput, statistics: _TableStatistics
) -> Iterator[bytes]:
    """Yield the input table's rows with predictions added.

    The caller writes them, so that an error on stdout is not attributed to the table's file.
    """
    if args.texts or len(command_input.stream_names) > 1:
        raise NaiveBayesError("a table is written back whole; pass it alone with --file, or add --json")
    column_names = _PREDICTION_COLUMN_NAMES.copy()
    for rank in range(2, min(args.top, len(model.classes_)) + 1):
        column_names += [f"predicted_{rank}", f"probability_{rank}"]
    with command_input.open_table(command_input.stream_names[0]) as table:
        if table is None:
            return
        reader_rows, writer_rows = tee(table.rows)
        documents = _TableReader(table._replace(rows=reader_rows)).read_documents(Counter())
        predictions = (
            _build_prediction_cells(result.verdict, result.probabilities, args.top)
            for result in _classify_documents(args, model, documents, statistics)
        )
        empty_prediction = _build_prediction_cells(*model.judge(""), args.top)
        writer = _TableWriter(table._replace(rows=writer_rows), args.encoding, column_names)
        yield from writer.encode_lines(writer.format_rows(predictions, empty_prediction))


def _format_classification(result: _ClassifiedDocument, top_count: int, as_json: bool) -> str:
    """Return one line of classify's output for a document that is not written back as a table row."""
    top_labels = _rank_labels(result.probabilities, top_count)
    if as_json:
        return json.dumps(
            {
                **result.verdict._asdict(),
                "probabilities": result.probabilities,
                "source": result.location,
                "top": [{"label": label, "probability": probability} for label, probability in top_labels],
            }
        )
    fields = [f"{label}\t{probability:.3f}" for label, probability in top_labels]
    if result.verdict.unsure:
        fields.append("unsure")
    return "\t".join(fields)


def _run_classify(args: Namespace) -> None:
    """Print the prediction for each document, or a table with predictions added."""
    _validate_number(args.top, "--top", 1, math.inf)
    model = _load_trained_model(args.model)
    command_input = _CommandInput(args)
    statistics = _TableStatistics()
    has_table = command_input.has_table()
    if has_table and not args.json:
        rows = _classify_table(args, model, command_input, statistics)
        if sys.stdout.isatty():  # A terminal would interpret the table's control characters.
            for row in rows:
                _print_result(row.decode(args.encoding, "replace").rstrip().expandtabs())
        else:
            sys.stdout.buffer.writelines(_show_progress(rows, "rows classified"))
    else:
        for result in _classify_documents(args, model, command_input.read_documents(), statistics):
            # The other end of a pipe may be waiting for each answer.
            print(_format_classification(result, args.top, args.json), flush=not args.file)
    if has_table:
        _print_notice(statistics.format_summary())


# -- The filter command

_FILTER_THRESHOLD = 0.99  # Blocking ham costs far more than delivering spam.
_UNREADABLE_VERDICT = b"unsure; p=0.000"
_MAX_ENCODED_LABEL_LENGTH = 900  # A header line holds 998 bytes.
_FILTER_BLOCK_SIZE = 2**20


def _format_verdict_header(verdict: Verdict) -> bytes:
    """Return the value of X-Naive-Bayes, such as `spam; p=0.998`. The label is percent-encoded."""
    label = re.sub(rb"[^\w.+-]", lambda match: b"%%%02X" % ord(match[0]), str(verdict.label).encode())
    label = label[:_MAX_ENCODED_LABEL_LENGTH]
    if verdict.unsure:
        return b"unsure; p=%.3f; likely=%s" % (verdict.probability, label)
    return b"%s; p=%.3f" % (label, verdict.probability)


def _classify_message(model: NaiveBayes, raw: bytes, threshold: float | None) -> bytes:
    """Return the value of X-Naive-Bayes for a message. It raises only for an invalid `threshold`."""
    if threshold is None:
        threshold = max(_FILTER_THRESHOLD, model.options["threshold"])
    if len(raw) > _MAX_TEXT_LENGTH:
        return _UNREADABLE_VERDICT
    try:
        state = _ParsingState()
        verdict = model.classify(_extract_message_text(raw, state), threshold)
        return _format_verdict_header(verdict._replace(unsure=verdict.unsure or state.is_unreliable))
    except NaiveBayesError:
        raise
    except Exception as error:  # A deferred message would fail again on each retry, until it bounced.
        error_description = repr(error)
    gc.collect()  # After a MemoryError, the partly parsed message must be freed before anything else works.
    _print_notice(f"the message could not be read ({error_description}), and is marked unsure")
    return _UNREADABLE_VERDICT


def _run_filter(args: Namespace) -> int:
    """Copy a message with a verdict header. Without a usable model, copy it unmarked and exit with 75."""
    if os.devnull in (sys.stdin.name, sys.stdout.name):  # main() found that one of them was closed.
        _print_notice("error: filter needs both stdin and stdout, or the message would be lost")
        return _EXIT_TEMPORARY_FAILURE
    blocks = iter(partial(sys.stdin.buffer.read, _FILTER_BLOCK_SIZE), b"")
    # Any blocks beyond the length limit are only copied.
    raw = b"".join(islice(blocks, _MAX_TEXT_LENGTH // _FILTER_BLOCK_SIZE + 1))
    header_value = b""
    try:
        header_value = _classify_message(_load_trained_model(args.model), raw, args.threshold)
    except (NaiveBayesError, MemoryError) as error:
        _print_notice(f"error: {error}; the message was passed on unmarked")
    sys.stdout.buffer.writelines(chain(_set_verdict_header(raw, header_value), blocks))
    return 0 if header_value else _EXIT_TEMPORARY_FAILURE


# -- The explain command

_EXPLAINED_TOKEN_COUNT = 15


def _print_explanation(explanation: Explanation) -> None:
    """Print a bar chart of the largest contributions, the sum of the others, and the prior."""
    rows = explanation[:_EXPLAINED_TOKEN_COUNT]
    if other_rows := explanation[_EXPLAINED_TOKEN_COUNT:]:
        rows.append((f"({len(other_rows)} more)", math.fsum(contribution for _, contribution in other_rows)))
    rows.append(("(prior)", explanation.prior))
    max_magnitude = max(abs(contribution) for _, contribution in rows) or 1
    for token, contribution in rows:
        bar = _format_bar(abs(contribution) / max_magnitude, width=24).rstrip()
        if contribution >= 0:
            bar_and_label = f"{_add_colour(bar, _ANSI_CYAN)} {explanation.label}"
        else:
            bar_and_label = f"{_add_colour(bar, _ANSI_YELLOW)} {explanation.rival}"
        print(f"  {_escape_control_characters(token):24} {contribution:+6.2f} {bar_and_label}")
    print(
        f"  {'(log odds)':24} {explanation.score:+6.2f} for {explanation.label} against {explanation.rival}"
    )


def _run_explain(args: Namespace) -> None:
    """Print each document's verdict, and the tokens that contributed most to it."""
    model = _load_trained_model(args.model)
    for document in _CommandInput(args).read_documents():
        verdict = model.classify(document.text)
        unsure_note = " (unsure)" if verdict.unsure else ""
        print(f"{verdict.label}, with probability {verdict.probability:.3f}{unsure_note}")
        explanation = model.explain(document.text)
        if explanation.rival is not None:
            _print_explanation(explanation)


# -- The evaluate command

_MAX_REPORT_ROW_COUNT = 10


def _describe_new_texts(result: Evaluation) -> str:
    """Return the sentences on texts without duplicates, or "" if duplicates make up under 1%."""
    if result.new_tested is None or result.new_tested >= 0.99 * result.tested:
        return ""
    if result.new_tested == 0:
        return " Every test text has a duplicate in the training part, so new texts were too few to measure."
    description = (
        " That includes texts with a duplicate in the training part."
        f" On the {result.new_tested:,} new texts, the accuracy was {result.new_accuracy:.1%}."
    )
    if result.new_tested < 100:
        description += " Those are too few to rely on."
    return description


def _print_overall_metrics(result: Evaluation) -> None:
    """Print a summary paragraph, and the overall metrics."""
    paragraph = (
        f"The model gave the correct label to {result.accuracy * result.tested:,.0f} of {result.tested:,}"
        f" documents ({result.accuracy:.1%}), using {result.method}; always predicting the most common label"
        f" would get {result.baseline:.1%}.{_describe_new_texts(result)}"
    )
    unsure_count = next(row["unsure"] for row in result.targets if row["target"] == 0.99)
    if unsure_count < result.tested:
        unsure_fraction = unsure_count / result.tested
        paragraph += f" To be correct 99% of the time, it would leave {unsure_fraction:.1%} of them unsure."
    _print_paragraph(paragraph)
    print("\noverall")
    print(f"accuracy                       {result.accuracy:7.2%}")
    if result.training_accuracy is not None:
        print(f"accuracy on the training part  {result.training_accuracy:7.2%}")
    print(f"majority baseline              {result.baseline:7.2%}")
    print(f"MCC                            {result.mcc:7.4f}")
    print(f"log loss                       {result.log_loss:7.4f}")


def _print_label_metrics(result: Evaluation) -> None:
    """Print the labels with the lowest F1."""
    labels = [label for label, metrics in result.labels.items() if metrics["documents"]]
    labels.sort(key=lambda label: result.labels[label]["f1"])
    rows = []
    for label in labels[:_MAX_REPORT_ROW_COUNT]:
        metrics = result.labels[label]
        values = [metrics[name] for name in ("documents", "precision", "recall", "f1")]
        rows.append([label, *values, _format_bar(metrics["f1"])])
    _print_table([f"weakest of {len(labels):,} labels", "documents", "precision", "recall", "F1", ""], rows)


def _format_confusion_grid(confusion: dict[_Label, dict[_Label, int]]) -> list[str]:
    """Return the lines of the confusion matrix, or none if it is wider than the report."""
    if 3 * len(confusion) > _REPORT_WIDTH:  # Each column takes at least three characters.
        return []
    headings = ["true \\ predicted", *(_format_cell(label) for label in confusion)]
    lines = _format_table(headings, [[label, *row.values()] for label, row in confusion.items()])
    return lines if all(_measure_display_width(line) <= _REPORT_WIDTH for line in lines) else []


def _print_confusion(result: Evaluation) -> None:
    """Print the confusion matrix if it fits, and the most often confused pairs of labels."""
    if grid_lines := _format_confusion_grid(result.confusion):
        print("\nconfusion matrix", *grid_lines, sep="\n")
    pair_counts: Counter[tuple[_Label, _Label]] = Counter()
    for true_label, row in result.confusion.items():
        for predicted_label, count in row.items():
            if count and predicted_label != true_label:
                pair_counts[true_label, predicted_label] = count
    if pair_counts:
        rows = [[*pair, count] for pair, count in pair_counts.most_common(_MAX_REPORT_ROW_COUNT)]
        _print_table(["most confused: true label", "predicted", "count"], rows)


def _print_threshold_tables(result: Evaluation) -> None:
    """Print the trade-off between unsure verdicts and errors, and the reliability table."""
    rows = []
    for row in result.targets:
        threshold = str(row["threshold"])
        remark = ""
        if row["threshold"] is None:
            threshold = "none"
            remark = "out of reach"
        elif result.tested - row["unsure"] < 1 / (1 - row["target"]):  # 99% needs at least 100 documents.
            remark = "too few to rely on"
        unsure_fraction = row["unsure"] / result.tested
        rows.append(
            [
                f"{row['target']:.1%}",
                threshold,
                f"{unsure_fraction:.1%}",
                _format_bar(unsure_fraction),
                remark,
            ]
        )
    _print_table(["target accuracy", "--threshold", "left unsure", "", ""], rows)
    _print_table(["threshold", "left unsure", "still wrong"], [row.values() for row in result.thresholds])
    _print_table(
        ["probability from", "texts", "mean probability", "accuracy"],
        [row.values() for row in result.confidence],
    )


def _print_worst_errors(result: Evaluation) -> None:
    """Print the location, the labels and an excerpt of each of the worst errors."""
    if result.mistakes:
        print("\nworst mistakes: check whether these labels are correct")
    for error in result.mistakes:
        _print_result(error["source"])
        true_label = _format_cell(error["label"])
        print(f"  {true_label} -> {_format_cell(error['predicted'])} at {error['probability']:.3f}")
        print(" ", _format_cell(" ".join(error["text"].split()), _REPORT_WIDTH - 2))


def _run_evaluate(args: Namespace) -> None:
    """Print the evaluation of new models on splits of the data, or of a saved model."""
    methods = [method for method in (args.folds, args.holdout, args.model) if method is not None]
    if len(methods) > 1 or (args.model and (args.textbook or args.equal_priors)):
        args.report_usage_error("choose one of --folds, --holdout and -m; a saved model has its options")
    model = _load_trained_model(args.model) if args.model else _create_empty_model(args)
    corpus = _open_corpus(args)
    labels_by_name = _create_label_resolver(model)
    locations = []

    def read_documents() -> Iterator[tuple[str, _Label]]:
        """Also record each row's location, for the list of errors."""
        for location, text, label_name in _read_corpus_documents(corpus):
            locations.append(location)
            yield text, labels_by_name[label_name]

    result = evaluate(
        *_unzip_documents(read_documents()),
        model,
        folds=5 if args.folds is None else args.folds,
        holdout=args.holdout,
        seed=args.seed,
        mistakes=args.mistakes,
        jobs=args.jobs,
        progress=partial(_show_progress, unit="folds started"),
    )
    for error in result.mistakes:
        error["source"] = locations[error["row"]]
    if args.json:
        print(json.dumps(result._asdict()))
        return
    _print_overall_metrics(result)
    _print_label_metrics(result)
    _print_confusion(result)
    _print_threshold_tables(result)
    _print_worst_errors(result)


# -- The info command


def _print_recent_accuracy(results: list[bool]) -> None:
    """Print how many of the latest learned documents were predicted correctly, and the trend."""
    if results:
        print(
            f"It was correct on {sum(results)} of its latest {len(results)} documents before learning them."
        )
    if half_count := len(results) // 2:
        earlier_count = sum(results[:half_count])
        later_count = sum(results[-half_count:])
        print(
            f"That is {earlier_count} of the first {half_count}, and {later_count} of the last {half_count}."
        )


def _build_info_report(model: NaiveBayes, summary: Summary, tokens: list[str]) -> dict[str, Any]:
    """Return the output of `info --json`. Ranking reads the whole model, so `tokens` replace the ranking."""
    options = model.options
    del options["tokenizer"]
    correct_count = sum(1 for _, is_correct in summary.recent if is_correct)
    report: dict[str, Any] = {
        "vocabulary": summary.vocabulary,
        "corrected": summary.corrected,
        "pruned": summary.pruned,
        "labels": summary.documents,
        "priors": model.get_priors(),
        "options": options,
        "recent": {"documents": len(summary.recent), "right": correct_count},
    }
    if tokens:
        report["tokens"] = {
            token: {"counts": model.get_counts(token), "likelihoods": model.get_likelihoods(token)}
            for token in tokens
        }
    else:
        report["telling"] = model.telling()
    return report


def _run_info(args: Namespace) -> None:
    """Print a summary of a model, and either the requested tokens or the most informative ones."""
    model = _load_trained_model(args.model)
    summary = model.summary()
    report = _build_info_report(model, summary, args.token)
    if args.json:
        print(json.dumps(report))
        return
    _print_result(f"{args.model}: {os.path.getsize(args.model):,} bytes")
    _print_recent_accuracy([is_correct for _, is_correct in summary.recent])
    label_rows = [(label, count, report["priors"][label]) for label, count in summary.documents.items()]
    _print_table(["label", "documents", "prior"], label_rows)
    properties = {name: report[name] for name in ("vocabulary", "corrected", "pruned")} | report["options"]
    _print_table(["model", ""], [(name, str(value)) for name, value in properties.items()])
    if args.token:
        for token, values in report["tokens"].items():
            rows = [
                (label, count, f"{values['likelihoods'][label]:.4g}")
                for label, count in values["counts"].items()
            ]
            _print_table([f"token {_format_cell(token)}", "count", "P(token | label)"], rows)
    else:
        print("\nmost informative tokens")
        for label, tokens in report["telling"].items():
            _print_paragraph(f"{label}: {' | '.join(tokens)}")


# -- Arguments that several commands share


def _add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", default=_DEFAULT_MODEL_PATH, help="the model file (default: %(default)s)"
    )


def _add_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--model", metavar="OUT", required=True, help="the model file to write")
    _add_force_argument(parser)


def _add_force_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace a corrected model, or a file that is not a model"
    )


def _add_force_few_labels_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="allow fewer than two labels to remain")


def _add_jobs_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="use N processes, or -1 for all cores"
    )


def _add_json_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_threshold_argument(parser: ArgumentParser, default_description: str) -> None:
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help=f"be unsure below this confidence (default: {default_description})",
    )


def _add_reader_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--lines", action="store_true", help="read each line of a text as one document")
    parser.add_argument(
        "--encoding", default="utf-8", metavar="NAME", help="of tables and text files (default: utf-8)"
    )
    parser.add_argument(
        "--text-column",
        action="append",
        metavar="COLUMN",
        help="its name, or its number from 1; repeat it to join columns, with the body last",
    )
    parser.add_argument("--label-column", metavar="COLUMN", help="its name, or its number from 1")


def _add_corpus_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a table, JSON, label directories, or LABEL=PATH"
    )
    _add_reader_arguments(parser)
    parser.add_argument("--textbook", action="store_true", help="use the classic, uncalibrated model")
    parser.add_argument("--equal-priors", action="store_true", help="ignore how common each label is")


def _add_input_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "texts", nargs="*", default=[], metavar="TEXT", help="a text; without any input, stdin is read"
    )
    _add_model_argument(parser)
    parser.add_argument(
        "--file",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATH",
        help="text files, tables, mail or directories",
    )
    _add_reader_arguments(parser)


def _add_labelled_input_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "label", nargs="?", metavar="LABEL", help="the documents' label; without it, each row's own"
    )
    _add_input_arguments(parser)


# -- The arguments of each command


def _add_train_arguments(parser: ArgumentParser) -> None:
    _add_model_argument(parser)
    _add_corpus_arguments(parser)
    _add_jobs_argument(parser)
    _add_force_argument(parser)


def _add_classify_arguments(parser: ArgumentParser) -> None:
    _add_input_arguments(parser)
    _add_threshold_argument(parser, "the model's, usually 0.9")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="print the K most probable labels")
    _add_json_argument(parser)
    _add_jobs_argument(parser)


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_corpus_arguments(parser)
    parser.add_argument("--folds", type=int, metavar="K", help="cross-validate in K folds (default: 5)")
    parser.add_argument("--holdout", type=float, metavar="N", help="test on N documents, or on a fraction")
    parser.add_argument("-m", "--model", help="test this saved model")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the random split (default: 0)")
    parser.add_argument(
        "--mistakes", type=int, default=5, metavar="N", help="list the N worst errors (default: 5)"
    )
    _add_json_argument(parser)
    _add_jobs_argument(parser)


def _add_info_arguments(parser: ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument(
        "--token",
        action="append",
        default=[],
        metavar="WORD",
        help="show this word's counts and likelihoods; repeatable",
    )
    _add_json_argument(parser)


def _add_learn_arguments(parser: ArgumentParser) -> None:
    _add_labelled_input_arguments(parser)
    parser.add_argument(
        "--was", metavar="OLD", help="first forget the texts under this label; messages do not need it"
    )
    parser.add_argument(
        "--force", action="store_true", help="learn a table under LABEL although it has other labels"
    )


def _add_relabel_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pairs", nargs="+", metavar="OLD=NEW", help="a label, and its new name")
    _add_model_argument(parser)
    _add_force_few_labels_argument(parser)


def _add_drop_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("labels", nargs="+", metavar="LABEL", help="a label to remove")
    _add_model_argument(parser)
    _add_force_few_labels_argument(parser)


def _add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the models to add up")
    _add_output_arguments(parser)


def _add_prune_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", help="the model to prune")
    parser.add_argument(
        "--min-count", type=int, default=2, metavar="N", help="keep features counted N times (default: 2)"
    )
    _add_output_arguments(parser)


def _add_filter_arguments(parser: ArgumentParser) -> None:
    _add_model_argument(parser)
    _add_threshold_argument(parser, str(_FILTER_THRESHOLD))


class _Command(NamedTuple):
    """One subcommand. `run` returns an exit status, or None for success."""

    run: Callable[[Namespace], int | None]
    add_arguments: Callable[[ArgumentParser], None]
    description: str
    example: str


_COMMANDS = {
    "train": _Command(
        _run_train,
        _add_train_arguments,
        description="Build a model from tables, JSON, label directories or LABEL=PATH.",
        example="spam=Junk.mbox ham=Inbox/",
    ),
    "classify": _Command(
        _run_classify,
        _add_classify_arguments,
        description="Print a label and its probability for each text, message or row.",
        example="--file rows.csv > labelled.csv",
    ),
    "evaluate": _Command(
        _run_evaluate,
        _add_evaluate_arguments,
        description="Measure accuracy by folds, on a hold-out, or of a saved model.",
        example="corpus/",
    ),
    "explain": _Command(
        _run_explain,
        _add_input_arguments,
        description="Chart the tokens that contributed most to a prediction.",
        example='"Claim your free prize now"',
    ),
    "info": _Command(
        _run_info,
        _add_info_arguments,
        description="Show a model's labels, size, options and most informative tokens.",
        example="-m model.json",
    ),
    "learn": _Command(
        _run_learn,
        _add_learn_arguments,
        description="Add documents to a model, which is created if it is missing.",
        example="spam --file junk.eml",
    ),
    "forget": _Command(
        _run_forget,
        _add_labelled_input_arguments,
        description="Remove documents that a model has learned.",
        example="spam --file junk.eml",
    ),
    "relabel": _Command(
        _run_relabel,
        _add_relabel_arguments,
        description="Rename labels, or merge them.",
        example="Grocerys=Groceries",
    ),
    "drop": _Command(
        _run_drop,
        _add_drop_arguments,
        description="Remove labels, with their counts and correction weights.",
        example="Obsolete",
    ),
    "merge": _Command(
        _run_merge,
        _add_merge_arguments,
        description="Add up the counts of several models.",
        example="home.json work.json -m both.json",
    ),
    "prune": _Command(
        _run_prune,
        _add_prune_arguments,
        description="Write a smaller model, without the rare features.",
        example="model.json -m small.json",
    ),
    "filter": _Command(
        _run_filter,
        _add_filter_arguments,
        description="Copy one message from stdin to stdout, adding an X-Naive-Bayes header.",
        example="< message.eml",
    ),
}


def _create_parser(program: str, description: str | None, epilog: str) -> ArgumentParser:
    """Return an empty parser whose error messages escape what the user typed."""
    from argparse import ArgumentParser, RawDescriptionHelpFormatter

    class EscapingParser(ArgumentParser):
        def error(self, message: str) -> NoReturn:
            super().error(_escape_control_characters(message))

    return EscapingParser(
        prog=program.replace("%", "%%"),
        description=description,
        epilog=epilog,
        # Without a width, argparse would import shutil to ask the terminal, which takes 4 ms.
        formatter_class=partial(RawDescriptionHelpFormatter, width=_REPORT_WIDTH),
    )


def _parse_intermixed_arguments(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    """Parse options and positional arguments in any order. Everything after "--" is positional.

    parse_intermixed_args() mishandles "--" before Python 3.14. So it is replaced by a hidden flag, which ends
    any option's values, and the later arguments get a prefix that keeps them from looking like options.
    """
    from argparse import SUPPRESS

    if "--" not in arguments:
        return parser.parse_intermixed_args(arguments)
    marker = "\0"  # No real argument can contain it.
    parser.add_argument(f"--{marker}", action="store_true", help=SUPPRESS)
    index = arguments.index("--")
    marked_arguments = [marker + argument for argument in arguments[index + 1 :]]
    args = parser.parse_intermixed_args([*arguments[:index], f"--{marker}", *marked_arguments])
    for name, value in vars(args).items():
        if isinstance(value, str):
            setattr(args, name, value.removeprefix(marker))
        elif isinstance(value, list):
            setattr(args, name, [item.removeprefix(marker) for item in value])
    return args


def _parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parse the command line, or exit with the usage. For speed, only one command's parser is built."""
    command_name, *arguments = argv or [""]
    if command_name not in _COMMANDS:
        listing = "".join(f"  {name:9} {command.description}\n" for name, command in _COMMANDS.items())
        parser = _create_parser(
            _get_program_name(), None, f"commands:\n{listing}\nexample: %(prog)s train corpus/"
        )
        parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see below")
        parser.add_argument("--version", action="version", version=__version__)
        parser.parse_args(argv[:1])  # This prints the help, the version or an error, and exits.
    command = _COMMANDS[command_name]
    parser = _create_parser(
        f"{_get_program_name()} {command_name}", command.description, f"example: %(prog)s {command.example}"
    )
    command.add_arguments(parser)
    parser.set_defaults(run=command.run, report_usage_error=parser.error)
    return _parse_intermixed_arguments(parser, arguments)


def _prepare_standard_streams() -> None:
    """Replace closed standard streams with the null device, and let stdout print any text."""
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:  # Opening it also keeps another file from getting its descriptor.
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _run_command(args: Namespace) -> int:
    """Run a parsed command, and convert any error to a message and an exit status."""
    try:
        try:
            return args.run(args) or 0
        finally:
            sys.stdout.flush()  # A closed pipe or a full disk can still be reported here.
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except OSError as error:  # Errors on named files are NaiveBayesErrors, so this is on a standard stream.
        try:
            sys.stdout.flush()
        except OSError:
            _redirect_to_null(sys.stdout)
        if isinstance(error, BrokenPipeError) or (_IS_WINDOWS and error.errno == errno.EINVAL):
            return _EXIT_BROKEN_PIPE
        _print_notice(f"error: {error}")
    except NaiveBayesError as error:
        _print_notice(f"error: {error}")
    except RecursionError:
        _print_notice(f"error: {_build_nesting_error('the input')}")
    except MemoryError:
        _print_notice("error: out of memory; use less input, fewer jobs or a pruned model")
    return _EXIT_FAILURE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
        argv: The arguments after the program's name. The default is sys.argv[1:].

    Returns:
        The exit status: 0 for success, 1 for invalid input, 75 if filter deferred a message, 130 after
        Ctrl-C, and 141 for a closed pipe.

    Raises:
        SystemExit: For a usage error, with status 2, and after --help or --version.
    """
    _prepare_standard_streams()
    exit_status = _run_command(_parse_arguments(sys.argv[1:] if argv is None else argv))
    if argv is None and hasattr(gc, "freeze"):  # PyPy lacks it.
        gc.freeze()  # The process is about to exit. Its final garbage collection takes 7% of a short run.
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
