"""Parses the frames of a traceback, as the interpreter, rich and IPython print them."""

from __future__ import annotations

import re

from gpumon.logs.log_match import PrintedFrame
from gpumon_hooks.formats.frames import MAX_DEPTH

_PLAIN = re.compile(r'File "([^"]{1,500})", line (\d{1,9})(?!\d| in )(?:, in ?(\S{0,200}))?(.*)')
_BOXED = re.compile(r"(\S{1,500}):(\d{1,9}) ?in ?(\S{1,200})$")
_CELL = re.compile(r"(?:File (\S{1,500}):|(Cell In ?\[\d+\]), line )(\d{1,9})(?:, in ([\w.<>]{1,200}))?")
# Older IPython prints the line number only beside the source line. Colab prints the file as a Markdown link.
_OLD_CELL = re.compile(r"\[?(\S{1,500}?\.py|<ipython-input-[\w-]{1,40}>)(?:\]\(\S*\))? in ([^(]{1,200})")
_MARKED_SOURCE = re.compile(r"(?:❱|-+>) *(\d{1,9}) [ │]*(.*)")
_MAX_PATH_LENGTH = 500


class StackParser:
    def __init__(self, frames: list[PrintedFrame] | None = None) -> None:
        self.frames = [] if frames is None else frames
        self.is_boxed = False
        # The number of lines since the last frame.
        self.non_frame_line_count = 0
        self._wrapped_path = ""
        self._unnumbered_frame: re.Match[str] | None = None

    def parse_plain_frame(self, text: str) -> str | None:
        """Returns the rest of `text` after the frame, or None if `text` does not start with a frame."""
        if (frame := _PLAIN.match(text)) is None:
            return None
        # A log copied from a web page lacks names such as <module>, which the page treats as HTML tags.
        self._add_frame(frame[1], frame[2], frame[3] or ("<...>" if self.frames else "<module>"))
        return frame[4]

    def parse_source_line(self, text: str) -> bool:
        is_source = (
            bool(text and self.frames)
            and len(self.frames[-1]) == 3
            and not (self.non_frame_line_count or self.is_boxed)
        )
        if is_source:
            self._set_source(text)
        return is_source

    def parse_decorated_frame(self, text: str) -> bool:
        """Returns whether `text` is part of a frame that rich or IPython printed."""
        if text.startswith(("│", "╰")):
            self._parse_boxed_line(text.strip("│ "))
        elif frame := _CELL.match(text):
            self._add_frame(frame[1] or frame[2], frame[3], frame[4] or "<module>")
        elif frame := _OLD_CELL.match(text):
            self._unnumbered_frame, self.non_frame_line_count = frame, 0
        else:
            return self._parse_marked_source(text)
        return True

    def _parse_boxed_line(self, text: str) -> None:
        joined, self._wrapped_path = self._wrapped_path + text, ""
        self.is_boxed, self.non_frame_line_count = True, 0
        if frame := _BOXED.match(joined):
            self._add_frame(*frame.groups())
        elif text and re.search(r"[/\\]", joined) and " " not in text.removesuffix(" in"):
            self._wrapped_path = joined[-_MAX_PATH_LENGTH:]
        else:
            self._parse_marked_source(text)

    def _parse_marked_source(self, text: str) -> bool:
        if (marked := _MARKED_SOURCE.match(text)) is None:
            return False
        if self._unnumbered_frame:
            self._add_frame(self._unnumbered_frame[1], marked[1], self._unnumbered_frame[2])
        if self.frames:
            self._set_source(marked[2])
        return True

    def _set_source(self, source: str) -> None:
        file, line_number, function = self.frames[-1][:3]
        self.frames[-1] = (file, line_number, function, source)

    def _add_frame(self, file: str, line_number: str, function: str) -> None:
        self.frames.append((file, int(line_number), function))
        del self.frames[1:-MAX_DEPTH]
        self.non_frame_line_count, self._unnumbered_frame = 0, None
