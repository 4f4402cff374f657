"""Keeps credentials out of bundles.

A secret is overwritten with as many asterisks as it has bytes, so line numbers, columns and pickles stay valid.
"""

from __future__ import annotations

import collections
import itertools
import operator
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

from gpumon.redaction import credentials, entropy, fingerprints, literals, pickled_text
from gpumon.redaction.credentials import MIN_SECRET_LENGTH
from gpumon.state.verdict import Verdict
from gpumon.util.files import to_json

Span = tuple[int, int]

_ALLOWED_PREFIXES = ("CUDA_", "CUBLAS_", "CUDNN_", "NCCL_", "GLOO_", "TORCH", "PYTORCH_", "OMP_", "MKL_", "NVIDIA_")
_ALLOWED_NAMES = frozenset(
    {"RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTHONHASHSEED", "LD_LIBRARY_PATH", "LD_PRELOAD", "SLURM_JOB_ID"}
)
_MAX_VALUE_LENGTH = 300
# Every known secret is searched for in every text, so their number and length are limited.
_MAX_SECRET_COUNT, _MAX_SECRET_LENGTH = 1000, 8000
_TRUNCATED_WORD = re.compile(r"""(?<![^\s"'])[^\s"']{8,}?\.\.\.""")
_QUOTED = re.compile(r"""b?(["'])(.*)\1""", re.DOTALL)
# A prefix of a secret that is this long, followed by an ellipsis or the end of the text, is a truncated secret.
_MIN_PREFIX_LENGTH = 12
_MIN_LITERAL_LENGTH, _MAX_WORD_LENGTH = 4, 100
_QUOTED_WORD = re.compile(r"""(?<=["'])[^"'\n]{1,200}(?=["'])""")
# This many random strings of one length in a list or a pickle are ids, which masking would make collide.
_MIN_ID_COUNT = 4


class Masker:
    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self._fingerprint_path: Path | None = None
        self._loaded_fingerprints: dict[Path, fingerprints.Fingerprints] = {}
        # A list, because one thread may append while another iterates.
        self._secrets: list[str] = []
        # Secret literals of the source, of any length. They are masked wherever they form a complete string.
        self._literals: set[str] = set()
        # Strings whose context showed that they are not secret, however random they look.
        self._non_secrets: set[str] = set()
        self._learned_sources: set[str] = set()
        self.mask_environment(environment)

    def store_fingerprints(self, path: Path) -> None:
        """Appends the fingerprints of all known and future secrets to `path`, for a later `load_fingerprints`."""
        self._fingerprint_path = path
        for secret in self._secrets:
            fingerprints.append_fingerprint(path, secret)

    def load_fingerprints(self, paths: Iterable[Path]) -> Masker:
        """Makes `learn_secrets` recognise the secrets whose fingerprints are in `paths`. Returns `self`."""
        self._loaded_fingerprints = self._loaded_fingerprints | {
            path: fingerprints.Fingerprints(path) for path in paths
        }
        return self

    def prune_fingerprints(self, path: Path, run_text: str) -> None:
        """Rewrites `path` with the fingerprints of only those secrets that the run's own files, `run_text`, contain."""
        self._fingerprint_path = None
        self._match_fingerprints(run_text)
        exposed = [
            secret for secret in self._secrets if secret in run_text or to_json(secret)[1:-2].decode() in run_text
        ]
        path.unlink(missing_ok=True)
        for secret in exposed:
            fingerprints.append_fingerprint(path, secret)

    def mask_environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Learns the secrets in all `variables`, and returns the masked variables that a bundle may store."""
        secret_names = {
            name for name, value in variables.items() if credentials.is_credential(name, value, is_setting=True)
        }
        for name in secret_names:
            self._add_secret(variables[name])
        self._learn_text("\n".join(variables.values()))
        for name, value in variables.items():
            self._learn_random_tokens(name, value)
        allowed = {name for name in variables if name in _ALLOWED_NAMES or name.startswith(_ALLOWED_PREFIXES)}
        return {name: self.mask_text(variables[name]) for name in sorted(allowed - secret_names)}

    def mask_command(self, arguments: Sequence[str]) -> list[str]:
        """Returns the masked `arguments`, and learns their secrets in order to mask them elsewhere too."""
        masked = []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            name, equals, value = argument.partition("=")
            is_option = previous.startswith("-") and "=" not in previous and not argument.startswith("--")
            is_option = is_option or previous == "login"
            if previous == "-c":
                self.learn_sources([argument])
            if is_option and credentials.is_credential(previous, argument, is_setting=True):
                name, equals, value = "", "", argument
            elif not credentials.is_credential(name, value, is_setting=True):
                self._learn_text(argument)
                self._learn_random_tokens(previous if is_option else "", argument)
                masked.append(self.mask_text(argument))
                continue
            self._add_secret(value)
            masked.append(self.mask_text(name) + equals + _mask_all(value))
        return masked

    def learn_secrets(self, value: object) -> None:
        """Learns the secrets in text, JSON and pickles (as bytes).

        A secret that is named in one value may appear without its name in another.
        """
        texts: set[str] = set()
        pending = [value]
        while pending:
            if isinstance(item := pending.pop(), str):
                texts.add(item)
            elif isinstance(item, bytes):
                texts.update(text.content for text in self._learn_pickle(item) or ())
            elif isinstance(item, dict | list | tuple):
                pending += item.values() if isinstance(item, dict) else item
                self._learn_ids(() if isinstance(item, dict) else item)
                for name, string in _find_named_strings(item):
                    if credentials.is_credential(name, string):
                        self._add_unless_plain_words(string)
                    else:
                        self._learn_public_value([name], string)
                if isinstance(item, dict) and _is_command("command", item.get("command")):
                    self.mask_command(item["command"])
        for content in texts:
            self._learn_text(content)

    def learn_sources(self, texts: Iterable[str]) -> None:
        """Learns the secret literals in Python source, which also appear in code objects, locals and output."""
        new_texts = set(texts) - self._learned_sources
        self._learned_sources |= new_texts
        classified = literals.classify_literals(new_texts)
        self._non_secrets |= classified.non_secrets
        # A password that is a plain word may also be an identifier or another literal, which replay needs.
        secrets = [
            secret
            for secret in sorted(classified.named_secrets)
            if not (credentials.is_plain_words(secret) and secret in self._non_secrets)
        ]
        for secret in (*secrets, *sorted(classified.random_secrets - self._non_secrets)):
            if len(secret) >= _MIN_LITERAL_LENGTH and secret.strip("*"):
                self._literals.add(secret)
                self._add_secret(secret)
        for text in new_texts:
            self._learn_text(text)

    def mask_source(self, text: str) -> str:
        """Masks Python source, except its identifiers, so that it still parses."""
        self.learn_sources([text])
        tree = literals.parse_source(text)
        identifiers = literals.find_identifiers(tree) if tree else set()
        spans = self._find_spans(text, self._secrets)
        return _mask_spans(text, [span for span in spans if _get_unquoted_word(text, span) not in identifiers])

    def mask_text(self, text: str) -> str:
        return _mask_spans(text, self._find_spans(text, self._secrets))

    def mask_json[T](self, value: T) -> T:
        """Returns a masked copy of the JSON `value`, in which tuples have become lists."""
        return cast(T, self._mask_value(value, {}))

    def mask_variables(self, values: Mapping[str, str]) -> dict[str, str]:
        """Masks the reprs of a frame's locals.

        A truncated word is removed, because a truncated secret may no longer match its pattern.
        """
        for name, value in values.items():
            if (quoted := _QUOTED.fullmatch(value)) and credentials.is_credential(name, quoted[2]):
                self._add_unless_plain_words(quoted[2])
            elif quoted:
                self._learn_public_value([name], quoted[2])
        return {
            name: "***" if credentials.is_credential_name(name) else self._mask_local(value)
            for name, value in values.items()
        }

    def mask_verdict(self, verdict: Verdict) -> Verdict:
        return Verdict.from_json(self.mask_json(verdict.to_json()))

    def mask_pickle(self, data: bytes) -> bytes:
        """Returns the masked pickle `data`, or empty bytes if it is corrupted and its strings cannot be found."""
        if (texts := self._learn_pickle(data)) is None:
            return b""
        masked = bytearray(data)
        all_secrets = [secret.encode(errors="surrogatepass").decode("latin-1") for secret in self._secrets]
        # A password that is a plain word may also be the name of an attribute, which replay needs.
        opaque_secrets = [secret for secret in all_secrets if not credentials.is_plain_words(secret)]
        for text in texts:
            may_be_name = text.is_name or (not text.names and text.content.isidentifier())
            is_literal = text.decode() in self._literals and not (
                text.is_name or (text.names and text.content.isalpha())
            )
            spans = [(0, len(text.content))] if is_literal or _is_pickled_credential(text) else []
            secrets, use_entropy = (
                opaque_secrets if may_be_name else all_secrets,
                not (text.is_name or text.is_bytes or text.is_argument),
            )
            for start, end in spans or self._find_spans(text.content, secrets, use_entropy):
                masked[text.start + start : text.start + end] = b"*" * (end - start)
        return bytes(masked)

    def _mask_value(self, value: object, cache: dict[str, str]) -> object:
        if isinstance(value, str):
            return cache.get(value) or cache.setdefault(value, self._mask_string(value))
        if isinstance(value, dict):
            fields = {
                name: self.mask_command(item) if _is_command(name, item) else self._mask_value(item, cache)
                for name, item in value.items()
            }
            for name, string in _find_named_strings(value):
                if credentials.is_credential(name, string):
                    fields[name] = _mask_all(string)
            return fields
        if not isinstance(value, list | tuple):
            return value
        items = [self._mask_value(item, cache) for item in value]
        for name, index in _find_named_indices(value):
            if credentials.is_plain_words(name):
                items[index - 1] = name  # Replay needs the name, even if it equals a password.
            if isinstance(value[index], str) and credentials.is_credential(name, value[index]):
                items[index] = _mask_all(value[index])
        return items

    def _mask_string(self, value: str) -> str:
        # A plain word may also be a tag of the tape, or a default of torch such as "none".
        return _mask_all(value) if value in self._literals and not value.isalpha() else self.mask_text(value)

    def _learn_pickle(self, data: bytes) -> list[pickled_text.PickledString] | None:
        """Returns the strings in the pickle `data`, or None if it is corrupted.

        Learns the values of attributes that have the name of a credential.
        """
        try:
            texts = pickled_text.find_strings(data)
        except (LookupError, ValueError):
            return None
        for text in texts:
            if _is_pickled_credential(text):
                self._add_unless_plain_words(text.content)
            elif text.is_name:
                self._non_secrets.add(text.content)
            else:
                self._learn_public_value(text.names, text.content)
        self._learn_ids(text.content for text in texts if not (text.names or text.is_bytes or text.is_argument))
        return texts

    def _mask_local(self, value: str) -> str:
        masked = self.mask_text(value)
        return _TRUNCATED_WORD.sub(
            "...", masked if len(masked) <= _MAX_VALUE_LENGTH else masked[:_MAX_VALUE_LENGTH] + "..."
        )

    def _find_spans(self, text: str, secrets: Iterable[str], use_entropy: bool = True) -> list[Span]:
        quoted = _QUOTED_WORD.finditer(text) if self._literals else ()
        spans = [match.span() for match in quoted if match[0] in self._literals]
        if len(text) < MIN_SECRET_LENGTH:
            return spans
        if use_entropy:
            spans += [span for span in entropy.find_random_spans(text) if text[slice(*span)] not in self._non_secrets]
        return [
            *spans,
            *credentials.find_credential_spans(text),
            *(span for secret in secrets for span in _find_secret_spans(secret, text)),
        ]

    def _learn_random_tokens(self, name: str, value: str) -> None:
        """Learns the random tokens in `value`, the value of the environment variable or the option `name`."""
        self._learn_public_value([name], value)
        for start, end in () if entropy.is_public_name(name) else entropy.find_random_spans(value):
            if value[start:end] not in self._non_secrets:
                self._add_secret(value[start:end])

    def _learn_public_value(self, names: Iterable[str], value: object) -> None:
        if isinstance(value, str) and len(value) >= entropy.MIN_LENGTH and any(map(entropy.is_public_name, names)):
            self._non_secrets.add(value)

    def _learn_ids(self, items: Iterable[object]) -> None:
        by_length = collections.defaultdict(set)
        for item in items:
            if isinstance(item, str) and len(item) >= entropy.MIN_LENGTH:
                by_length[len(item)].add(item)
        for strings in by_length.values():
            if len(list(itertools.islice(filter(entropy.is_random, strings), _MIN_ID_COUNT))) == _MIN_ID_COUNT:
                self._non_secrets |= strings

    def _learn_text(self, text: str) -> None:
        if len(text) < MIN_SECRET_LENGTH:
            return
        for start, end in credentials.find_credential_spans(text):
            self._add_unless_plain_words(text[start:end])
        self._match_fingerprints(text)

    def _match_fingerprints(self, text: str) -> None:
        for loaded in self._loaded_fingerprints.values():
            for secret in loaded.find_secrets(text):
                self._add_secret(secret)

    def _add_unless_plain_words(self, secret: str) -> None:
        if not credentials.is_plain_words(secret) and len(secret.split(" ")) == 1:
            self._add_secret(secret)

    def _add_secret(self, secret: str) -> None:
        """Adds `secret`, its escaped, URL-encoded and URL-decoded forms, and each of its long lines."""
        secret = secret[:_MAX_SECRET_LENGTH]
        if secret in self._secrets or not secret.strip("*\n"):
            return
        quoted = urllib.parse.quote(secret, safe="", errors="surrogatepass")
        lines = [line for line in secret.splitlines() if len(line) >= 2 * MIN_SECRET_LENGTH and " " not in line]
        for encoding in {secret, repr(secret)[1:-1], quoted, urllib.parse.unquote(secret), *lines}:
            if (
                len(encoding) >= MIN_SECRET_LENGTH
                and encoding not in self._secrets
                and len(self._secrets) < _MAX_SECRET_COUNT
            ):
                self._secrets.append(encoding)
                if self._fingerprint_path is not None:
                    fingerprints.append_fingerprint(self._fingerprint_path, encoding)


def _is_pickled_credential(text: pickled_text.PickledString) -> bool:
    return not text.is_name and any(credentials.is_credential(name, text.content) for name in text.names)


def _is_command(name: str, value: object) -> bool:
    return name == "command" and isinstance(value, list) and all(isinstance(argument, str) for argument in value)


def _find_named_strings(container: Mapping[object, object] | Sequence[object]) -> list[tuple[str, str]]:
    """Returns the name and the value of each entry of `container` in which both are strings."""
    if isinstance(container, Mapping):
        entries = list(container.items())
    else:
        entries = [(name, container[index]) for name, index in _find_named_indices(container)]
    return [(name, value) for name, value in entries if isinstance(name, str) and isinstance(value, str)]


def _find_named_indices(items: Sequence[object]) -> list[tuple[str, int]]:
    """Returns each name in `items` and the index of its value.

    The tape encodes dicts and attribute changes as lists.
    """
    if len(items) >= 3 and (items[0] == "dict" or (len(items) == 3 and type(items[0]) is int)):
        return [(name, index) for index in range(2, len(items), 2) if isinstance(name := items[index - 1], str)]
    return []


def _find_secret_spans(secret: str, text: str) -> Iterator[Span]:
    """Yields the spans of `secret` in `text`, including those of its truncated prefixes."""
    if (index := text.find(prefix := secret[:_MIN_PREFIX_LENGTH])) < 0:
        return
    yield from (match.span() for match in re.finditer(re.escape(secret), text))
    while index >= 0:
        end = index + len(list(itertools.takewhile(bool, map(operator.eq, secret, text[index : index + len(secret)]))))
        if text[end : end + 3] in ("", "...") and not credentials.is_plain_words(text[index:end]):
            yield index, end
        index = text.find(prefix, end)


def _get_unquoted_word(text: str, span: Span) -> str | None:
    """The word that contains `span`, unless a quote precedes it."""
    before, after = text[max(0, span[0] - _MAX_WORD_LENGTH) : span[0]], text[span[1] : span[1] + _MAX_WORD_LENGTH]
    word = re.split(r"""[^\w"']""", before)[-1] + text[slice(*span)] + re.split(r"\W", after)[0]
    return word if word.isidentifier() else None


def _mask_all(secret: str) -> str:
    return "\n".join("*" * len(line.encode(errors="surrogatepass")) for line in secret.split("\n"))


def _mask_spans(text: str, spans: list[Span]) -> str:
    parts, position = [], 0
    for start, end in sorted(spans):
        if end > position:
            parts += [text[position:start], _mask_all(text[max(start, position) : end])]
            position = end
    return "".join([*parts, text[position:]])
