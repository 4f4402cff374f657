"""Stores salted hashes by which a later gpumon process recognises a job's secrets, without storing the secrets."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import orjson

from gpumon.util.files import to_json, to_json_compatible

# This many leading characters are stored in plain text, so that a search hashes only the substrings that start with
# them.
_PREFIX_LENGTH = 2


def append_fingerprint(path: Path, secret: str) -> None:
    """Appends the fingerprint of `secret` to `path`. Errors are ignored, because a full disk must not stop the run."""
    salt = os.urandom(16).hex()
    line = to_json([to_json_compatible(secret[:_PREFIX_LENGTH]), len(secret), salt, _compute_digest(salt, secret)])
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with contextlib.suppress(OSError), open(os.open(path, flags, 0o600), "ab") as file:
        file.write(line)


class Fingerprints:
    def __init__(self, path: Path) -> None:
        self._entries: list[tuple[str, int, str, str]] = []
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(TypeError, ValueError):  # The writer was killed in the middle of the line.
                    prefix, length, salt, digest = orjson.loads(line)
                    self._entries.append((str(prefix), int(length), str(salt), digest))

    def find_secrets(self, text: str) -> Iterator[str]:
        for prefix, length, salt, digest in self._entries:
            index = text.find(prefix)
            while 0 <= index <= len(text) - length:
                if _compute_digest(salt, candidate := text[index : index + length]) == digest:
                    yield candidate
                    break
                index = text.find(prefix, index + 1)


def _compute_digest(salt: str, text: str) -> str:
    return hashlib.sha256((salt + text).encode(errors="surrogatepass")).hexdigest()
