"""Call sites: what was called, and from which line."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from types import CodeType, FrameType
from typing import Any

from gpumon_hooks.formats import frames
from gpumon_hooks.training import process_state
from gpumon_hooks.training.tape import catalogue

# Identifies a frame by its depth relative to another frame, its code and its instruction offset.
FrameMark = tuple[int, CodeType, int]


@dataclasses.dataclass(slots=True)
class Site:
    id: int
    target: str
    # The user's innermost frame, then the library's if that is further in: [file, line, function, span].
    frames: list[list[object]]
    # Kept alive, because their ids are in the site's key.
    codes: list[CodeType]


class _OwnerCache(dict[str, str]):
    def __missing__(self, file: str) -> str:
        return self.setdefault(file, frames.get_owner(file))


class SiteResolver:
    """Finds the site of one line. Walking a framework's stack is slow, so the last result is verified first."""

    __slots__ = ("_code", "_last", "_target", "fixed_site")

    def __init__(self, target: str, code: CodeType) -> None:
        self._target, self._code = target, code  # Kept alive, because its id is in a key.
        # The last site, and the marks of its frames outside the line's own frame.
        self._last: tuple[Site, list[FrameMark]] | None = None
        # The site of a line in the user's own code, once it has been found.
        self.fixed_site: Site | None = None

    def resolve(self, depth: int) -> Site:
        """`depth` is the depth of the line's frame, relative to this method's frame."""
        if self._last is not None:
            site, marks = self._last
            try:
                for distance, code, instruction in marks:
                    frame = _getframe(depth + distance)
                    if frame.f_lasti != instruction or frame.f_code is not code:
                        break
                else:
                    return site
            except ValueError:  # The stack is shallower this time.
                pass
        return self._walk_stack(_getframe(depth))

    def _walk_stack(self, start: FrameType) -> Site:
        blamed = _find_blamed_frames(start)
        key = self._target, *((id(frame.f_code), frame.f_lasti) for _, frame in blamed)
        site = _sites.get(key) or _add_site(key, [frame for _, frame in blamed])
        if marks := _convert_to_marks(blamed):
            outer_marks = [mark for mark in marks if mark[0]]
            self._last, self.fixed_site = (site, outer_marks), None if outer_marks else site
        return site


owners = _OwnerCache()
_sites: dict[tuple[object, ...], Site] = process_state.create_table()
_resolvers: dict[tuple[str, int, int], SiteResolver] = process_state.create_table()
_site_counter = itertools.count()
_getframe = sys._getframe


def find_site(target: str, depth: int = 0) -> Site:
    """The search starts `depth` frames out from the caller. It is quickest if that is where the job made the call."""
    try:
        frame = _getframe(depth + 1)
    except ValueError:  # A thread that was started on one of torch's functions.
        return find_site(target)
    key = target, id(frame.f_code), frame.f_lasti
    resolver = _resolvers.get(key) or _resolvers.setdefault(key, SiteResolver(target, frame.f_code))
    return resolver.fixed_site or resolver.resolve(depth + 2)


def get_frame_marks(start: FrameType) -> list[FrameMark] | None:
    """Returns the marks that identify the site of this stack, or None if the stack has no user code."""
    return _convert_to_marks(_find_blamed_frames(start))


def describe_frame(frame: FrameType) -> list[Any]:
    """A frame with the span of its current expression: [line, end line, column, end column]."""
    code = frame.f_code
    span = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None), None)
    return [code.co_filename, frame.f_lineno, code.co_name, list(span) if span and None not in span else None]


def _add_site(key: tuple[Any, ...], blamed: list[FrameType]) -> Site:
    site = Site(
        next(_site_counter), key[0], [describe_frame(frame) for frame in blamed], [frame.f_code for frame in blamed]
    )
    catalogue.get_catalogue().add("site", site.id, key[0], site.frames)
    if blamed:
        catalogue.get_catalogue().add_source(blamed[0].f_code.co_filename)
    _sites[key] = site
    return site


def _find_blamed_frames(start: FrameType) -> list[tuple[int, FrameType]]:
    by_owner: dict[str, tuple[int, FrameType]] = {}
    frame: FrameType | None = start
    distance = 0
    while frame is not None and frames.USER not in by_owner:
        by_owner.setdefault(owners[frame.f_code.co_filename], (distance, frame))
        frame, distance = frame.f_back, distance + 1
    return [by_owner[owner] for owner in (frames.USER, frames.LIBRARY) if owner in by_owner]


def _convert_to_marks(blamed: list[tuple[int, FrameType]]) -> list[FrameMark] | None:
    is_user_code = blamed and owners[blamed[0][1].f_code.co_filename] is frames.USER
    return [(distance, frame.f_code, frame.f_lasti) for distance, frame in reversed(blamed)] if is_user_code else None
