"""Finds randomly generated strings, which are treated as secrets unless their context identifies them as public.

A string is random if it costs fewer bits as uniform draws from its alphabet than under a bigram model of identifiers.
"""

from __future__ import annotations

import itertools
import math
import os
import re
import string
from collections.abc import Iterator

MIN_LENGTH = 16
_MIN_HEX_LENGTH = 32
# A longer token is encoded data, which replay may need.
_MAX_LENGTH = 1024
# Identifiers have `_` and `-` more often than base64 does.
_MIN_MEAN_SEGMENT_LENGTH = 6
# A string without digits needs more evidence, because class names such as GPTNeoXForCausalLM have none.
_MARGIN_BITS, _MARGIN_BITS_WITHOUT_DIGITS = 6, 16
_MIN_DISTINCT_CHARACTERS = 9

_LOWER, _UPPER, _DIGIT, _SEPARATOR = range(4)
_CLASS_SIZES = (26, 26, 10, 4)
# By the previous character's class, the probability of each class in an identifier.
_TRANSITIONS = ((0.78, 0.09, 0.04, 0.09), (0.5, 0.4, 0.05, 0.05), (0.15, 0.2, 0.35, 0.3), (0.6, 0.28, 0.1, 0.02))
# For each letter from a to z, the bits that each following letter costs in the words of Python's standard library.
_BIGRAM_BITS = (
    "84457758586343858343667768", "36563878458267468446477857", "38573774584467277463578868",
    "46652777278576478546477768", "47435567787453757334766578", "47663377288477378455477858",
    "48772854488464578346477877", "27762788388566378564588868", "55455558887452458544858685",
    "38582888485888368655288868", "56562657387475567536675768", "37652788387377368755578838",
    "35762888387657338756488878", "47433537486676567733667878", "65447668686442548345455788",
    "37763786487377347354587858", "78878887888586888558087888", "37552668386656368544577858",
    "58472674376667547742487858", "47572784287567468445577757", "54564658588343648343788888",
    "28781788388878588687787788", "27653774388584478446776788", "46453586387557638752777557",
    "66464677488543528634865886", "38861687388767478858788866",
)  # fmt: skip
# Random letters cost about 7 bits each.
_MAX_WORD_BITS = 5.5

_TOKEN = re.compile(rf"[A-Za-z0-9+/_-]{{{MIN_LENGTH},}}")
_SEGMENT = re.compile(r"[A-Za-z0-9]+")
_HEX = re.compile(r"[0-9a-f]+|[0-9A-F]+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,11}\b")
_FIRST_DIRECTORY = re.compile(r"/?([A-Z]?[a-z]{2,})[a-z0-9_-]*/")
_CONTEXT_LENGTH = 60
_HASH_WORDS = frozenset({
    "checkpoint", "checksum", "ckpt", "commit", "crc", "digest", "etag", "expected", "file", "filename", "fingerprint",
    "git", "hash", "hashe", "hexdigest", "integrity", "md", "path", "rev", "revision", "sha", "weight",
})  # fmt: skip
_PUBLIC_WORDS = _HASH_WORDS | {
    "alphabet", "char", "charset", "dataset", "dir", "directory", "folder", "guid", "id", "model", "name", "repo",
    "sequence", "smile", "uuid", "version", "vocab", "vocabulary",
}  # fmt: skip


def is_public_name(name: str) -> bool:
    """Whether the value of `name` is not secret even if it looks random, as for `run_id`."""
    return not _PUBLIC_WORDS.isdisjoint(_split_words(name))


def is_hash_name(name: str) -> bool:
    """Whether a hexadecimal string near `name` is a hash, as for `checkpoint_sha256`."""
    return not _HASH_WORDS.isdisjoint(_split_words(name))


def is_random(text: str, min_length: int = MIN_LENGTH) -> bool:
    """Whether `text` is drawn from a hexadecimal, base62 or base64 alphabet rather than composed of words."""
    if not min_length <= len(text) <= _MAX_LENGTH or text.startswith("0x"):
        return False
    segments = _SEGMENT.findall(text)
    characters = "".join(segments)
    classes = set(map(_get_class, characters))
    ascending_count = sum(ord(second) - ord(first) == 1 for first, second in itertools.pairwise(characters))
    if (
        len(classes) < 2  # A number, a word or a protein sequence.
        or len(text) < _MIN_MEAN_SEGMENT_LENGTH * (1 + text.count("_") + text.count("-"))
        or (len(segments) > 1 and not classes >= {_LOWER, _UPPER})  # snake_case, UPPER_CASE or a UUID.
        or ("/" in text and ("-" in text or "_" in text))  # No variant of base64 has both.
        or len(set(characters)) < min(_MIN_DISTINCT_CHARACTERS, min_length - 2)
        or ascending_count > len(characters) / 2  # An alphabet.
    ):
        return False
    scale = min_length / MIN_LENGTH
    if is_hex(text):
        return len(text) >= scale * _MIN_HEX_LENGTH
    uniform_bits = (len(text) - 1) * math.log2(sum(_CLASS_SIZES[index] for index in classes))
    identifier_bits = sum(itertools.starmap(_compute_bits, itertools.pairwise(text)))
    return identifier_bits - uniform_bits > scale * (_MARGIN_BITS if _DIGIT in classes else _MARGIN_BITS_WITHOUT_DIGITS)


def is_hex(text: str) -> bool:
    return bool(_HEX.fullmatch(text))


def is_absolute_path(text: str) -> bool:
    """Requires the first directory of `text` to exist, because one base64 string in 64 also starts with a slash."""
    return (root := re.match(r"/[^/]+", text)) is not None and os.path.isdir(root[0])


def find_random_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yields the random tokens in `text`, except C++ symbols, parts of paths and those that follow a public name."""
    for token in _TOKEN.finditer(text):
        start, end = token.span()
        if token[0].startswith("_Z") or _EXTENSION.match(text, end):
            continue
        context = text[max(0, start - _CONTEXT_LENGTH) : start].rpartition("\n")[2]
        # A random segment may follow a prefix, such as `service_live_` or `sha256-`.
        segments = [segment for segment in _SEGMENT.finditer(text, start, end) if is_random(segment[0])]
        if "/" in token[0] and re.search(r"://\S*$", context):
            yield from (segment.span() for segment in segments if not is_hex(segment[0]))
        elif (segments or is_random(token[0])) and not _is_path(token[0], context):
            prefix = text[start : segments[0].start()] if segments else ""
            words = ["", *context.split()]
            is_hash = is_hex(token[0]) and is_hash_name(" ".join(words[-3:]))
            if not (is_hash or is_public_name(words[-1]) or (prefix.islower() and is_public_name(prefix))):
                yield start, end


def _is_path(token: str, context: str) -> bool:
    """One base64 string in two contains a slash, so the first component must be a word."""
    if directory := _FIRST_DIRECTORY.match(token):
        bits = list(itertools.starmap(_compute_bits, itertools.pairwise(directory[1])))
        if len(bits) >= 2 and sum(bits) < _MAX_WORD_BITS * len(bits):
            return True
    return is_absolute_path(token) or ("/" in token and context.endswith((".", "~", "}")))


def _split_words(name: str) -> Iterator[str]:
    return (word.lower().removesuffix("s") for word in _WORD.findall(name))


def _get_class(character: str) -> int:
    if character in string.ascii_letters:
        return _LOWER if character.islower() else _UPPER
    return _DIGIT if character.isdigit() else _SEPARATOR


def _compute_bits(previous: str, character: str) -> float:
    """The cost of `character` after `previous` in an identifier."""
    previous_class, current_class = _get_class(previous), _get_class(character)
    class_bits = -math.log2(_TRANSITIONS[previous_class][current_class])
    if current_class <= previous_class <= _UPPER:  # Two letters of one word.
        row, column = (string.ascii_lowercase.index(letter.lower()) for letter in (previous, character))
        return class_bits + int(_BIGRAM_BITS[row][column])
    return class_bits + math.log2(_CLASS_SIZES[current_class])
