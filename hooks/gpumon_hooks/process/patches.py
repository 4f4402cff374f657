"""Records every attribute that the hooks replace, so that a detach can restore it."""

from __future__ import annotations

_INHERITED = object()
_patches: list[tuple[object, str, object, object]] = []


def replace_attribute(owner: object, name: str, replacement: object) -> None:
    _patches.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
    setattr(owner, name, replacement)


def restore_attributes() -> None:
    """An attribute that the job has replaced again keeps the job's value."""
    while _patches:
        owner, name, original, replacement = _patches.pop()
        if vars(owner).get(name) is not replacement:
            continue
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
