"""Signs this user's bundles. Replay executes the code in a bundle, so it must distinguish them from other users'."""

from __future__ import annotations

import contextlib
import hmac
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import orjson

_KEY_BYTES = 32


def sign_manifest(manifest: Mapping[str, object]) -> str | None:
    """Returns None if there is no key and none can be created. The bundle then needs --trust."""
    with contextlib.suppress(OSError, RuntimeError):
        if not _get_key_path().exists():
            _create_key(_get_key_path())
    return _compute_signature(manifest)


def has_valid_signature(manifest: Mapping[str, object]) -> bool:
    expected = _compute_signature(manifest)
    return expected is not None and hmac.compare_digest(expected.encode(), str(manifest.get("signature")).encode())


def sign_directory(directory: Path) -> str | None:
    """Signs the path of a run directory. A bundle that is recovered from an unsigned directory is not signed."""
    return sign_manifest(_build_directory_manifest(directory))


def is_directory_signed(directory: Path, signature: object) -> bool:
    return has_valid_signature(_build_directory_manifest(directory) | {"signature": signature})


def _build_directory_manifest(directory: Path) -> dict[str, object]:
    return {"run": os.fsencode(directory.resolve()).hex()}


def _compute_signature(manifest: Mapping[str, object]) -> str | None:
    signed_fields = {name: value for name, value in manifest.items() if name != "signature"}
    try:
        key = _get_key_path().read_bytes()
    except (OSError, RuntimeError):
        return None
    if len(key) < _KEY_BYTES:  # A power failure can leave the file empty, and anyone could sign with an empty key.
        return None
    return hmac.new(key, orjson.dumps(signed_fields, option=orjson.OPT_SORT_KEYS), "sha256").hexdigest()


def _get_key_path() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpumon/key"


def _create_key(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as key_file:
        key_file.write(os.urandom(_KEY_BYTES))
        key_file.flush()
        os.link(key_file.name, path)  # Fails if another run created a key first, and then that key is used.
