"""Parses Python exceptions: the type, message and frames of each, and how they are chained and wrapped."""

from __future__ import annotations

import re

from gpumon.logs.lines import MAX_CHARACTERS, Line
from gpumon.logs.log_match import EXCEPTION, LogMatch, ParsedException, PrintedFrame, ScanResult, Scope
from gpumon.logs.stacks import StackParser
from gpumon_hooks.formats.frames import MAX_DEPTH

TRIGGERS = (
    r"Traceback", r'File \\?"', r"Error(?<=\wError)", r"Exception", r"KeyboardInterrupt", r"Process \S{1,80}-:",
    r"During handling", r"--- Logging error",
)  # fmt: skip
_TRUNCATED_TYPE = "a traceback without its last line"
_MAX_LINKS = 20

_MODULES = r"(?:[\w<>]{1,60}\.){0,12}"
_ERROR = rf"{_MODULES}(?:(?:_?[A-Z]\w{{0,80}})?Exception|_?[A-Z]\w{{0,80}}Error|KeyboardInterrupt)(?:\(\w{{1,80}}\))?"
_ERROR_LINE = re.compile(rf"({_ERROR})(?:: ?(.*)|$)")
_JOINED_ERROR = re.compile(rf"(?:^|(?<=[\s)^]))({_ERROR}): (.*)")
# An exception class can have any name, but this pattern must reject interleaved output such as "Epoch: 3".
_OTHER_CLASS_LINE = re.compile(
    rf"({_MODULES}(?:(?<=\.)(?:_?[A-Z]\w{{0,80}}|\w{{0,20}}(?:error|timeout))|[A-Z]\w{{0,40}}[a-z][A-Z]\w{{0,40}}))"
    r"(?:: ?(.*)|$)"
)
# Python prints this if formatting the exception failed, for example because a DataLoader's signal handler raised.
_UNPRINTABLE_ERROR = re.compile(r"object repr *: (\w{1,80})\((.*)\)$")
# Without a traceback, "MeanError: 0.5" is a metric.
_NON_NUMERIC_MESSAGE = re.compile(r"(?! *(?:[-+.\d]|nan|tensor))\s*\S")
_THREAD_OR_PROCESS_HEADING = re.compile(r"Exception in thread (.{1,200}):$|Process ([\w-]{1,80}-[\d:]{1,20}):$")
# torch.compile and TensorFlow list the frames that created the failing op in the message, after these headings.
_ORIGIN_HEADINGS = ("from user code:", "Detected at node")
_IGNORED_HEADINGS = ("Exception ignored", "--- Logging error", "Error in atexit", "Error in sys.excepthook")
# Matches an exception whose message contains the traceback of another process.
_WRAPPER = re.compile(
    r"Caught \w+ in (?P<worker>[\w ]{1,60})|-- (?P<process>Process \d+) terminated with"
    r"|^RayTaskError|^\w*ExceptionGroup"
)
_NEW_RECORD = re.compile(
    r"\[?(?:[IWEF]\d{3,4} |(?:DEBUG|INFO|WARN|ERROR)|(?!nccl)[a-z]+: |.{0,40}\d\d:\d\d:\d\d)|\S+:\d+: \w+:"
)
_GROUP_MARGIN = " \t|+"
_MAX_MESSAGE_LINES, _MAX_SOURCE_LINES, _MAX_NON_FRAME_LINES = 12, 12, 40
# A message may hold many lines of C++ frames.
_MAX_LINES_TO_NEXT_LINK = 300


class TracebackParser:
    """Parses the lines of one stream."""

    def __init__(self, result: ScanResult) -> None:
        self._result = result
        self._stack = StackParser()
        self._header: Line | None = None
        # The line before a traceback that names its thread or process, or says that it is ignored.
        self._heading: Line | None = None
        # True if the next exception was raised `from` the last, False if it was raised while handling the last, and
        # None if the two are not chained.
        self._is_explicit: bool | None = None
        self._last_match: LogMatch | None = None
        self._last_message_line = self._message_lines_left = 0
        # Anomaly detection prints the frames of the forward pass before its error.
        self._forward_frames: list[PrintedFrame] = []
        # For interleaved tracebacks of several processes: the number of exceptions still expected, and the first one
        # parsed.
        self._pending_count = 0
        self._first_interleaved: ParsedException | None = None

    def parse_line(self, line: Line) -> bool:
        """Returns whether `line` is part of a traceback, up to the first line of its message."""
        text = line.text.lstrip(_GROUP_MARGIN)
        if "Traceback (most recent call last)" in text:
            self._begin_traceback(line)
        elif "Traceback of forward call" in text:
            self._stack = StackParser()
            self._forward_frames = self._stack.frames
        elif text.startswith(_ORIGIN_HEADINGS) and self._last_match:
            self._stack = StackParser(self._last_match.chain[-1].frames)
        elif (rest := self._stack.parse_plain_frame(text)) is not None:
            self._parse_frame_suffix(rest, line)
        elif text.startswith(("During handling of the above", "The above exception was the")):
            is_near = line.number - self._last_message_line <= _MAX_LINES_TO_NEXT_LINK
            self._is_explicit, self._message_lines_left = text.startswith("The") if is_near else None, 0
        elif _THREAD_OR_PROCESS_HEADING.match(text) or text.startswith(_IGNORED_HEADINGS):
            self._heading, self._message_lines_left = line._replace(text=text), 0
        elif not (self._header and self._stack.parse_decorated_frame(text)):
            return self._parse_error_line(text, line) or self._parse_source_line(text, line)
        return True

    def extend_message(self, line: Line) -> None:
        if self._last_match is None or not self._message_lines_left:
            return
        link, text = self._last_match.chain[0], line.text.lstrip(_GROUP_MARGIN)
        self._message_lines_left -= 1
        is_incomplete = not link.message or link.message.endswith(":")
        is_record = line.has_timestamp > self._last_match.line.has_timestamp or _NEW_RECORD.match(text)
        if not is_incomplete and (not text or is_record):
            self._message_lines_left = 0
        elif text.strip('-=*"') and not text.startswith("Node: "):
            separator = " " if link.is_wrapped else "\n"
            link.message, self._last_message_line = (
                f"{link.message}{separator}{text}".lstrip()[:MAX_CHARACTERS],
                line.number,
            )

    def end_message(self) -> None:
        self._message_lines_left = 0

    def close(self) -> None:
        if self._header and self._stack.frames:
            self._end_traceback(_TRUNCATED_TYPE, "", self._header)
        self._stack, self._header, self._pending_count = StackParser(), None, 0

    @property
    def _is_in_message(self) -> bool:
        return self._last_match is not None and self._stack.frames is self._last_match.chain[-1].frames

    def _begin_traceback(self, line: Line) -> None:
        if self._header and not self._stack.is_boxed:
            self._pending_count += 1
        elif not self._pending_count:
            self._stack, self._first_interleaved = StackParser(), None
        if self._heading and line.number - self._heading.number > _MAX_NON_FRAME_LINES:
            self._heading = None
        self._header, self._stack.non_frame_line_count, self._message_lines_left = line, 0, 0

    def _parse_frame_suffix(self, rest: str, line: Line) -> None:
        """If newlines were lost, `rest` contains the source line and the exception that follow the frame."""
        self._message_lines_left = _MAX_MESSAGE_LINES if self._is_in_message else 0
        joined = _JOINED_ERROR.search(rest)
        self._stack.parse_source_line(rest[: joined.start() if joined else None].strip(" ^~"))
        if joined:
            self._end_traceback(joined[1], joined[2], line)

    def _parse_error_line(self, text: str, line: Line) -> bool:
        if self._message_lines_left and self._last_match and self._last_match.chain[0].message.endswith("raised:"):
            return False
        match, is_open = _ERROR_LINE.match(text), bool(self._stack.frames or self._header)
        if (
            match is None
            and self._stack.frames
            and (self._stack.non_frame_line_count or not line.text.startswith("    "))
        ):
            match = _OTHER_CLASS_LINE.match(text) or (None if text.startswith("raise ") else _JOINED_ERROR.search(text))
        match = match or (_UNPRINTABLE_ERROR.match(text) if is_open else None)
        if match and (is_open or _NON_NUMERIC_MESSAGE.match(match[2] or "") or match[1] == "KeyboardInterrupt"):
            self._end_traceback(match[1], match[2] or "", line)
            return True
        if not is_open and re.match(r"\w+Warning: ", text):  # The ignored error had no traceback.
            self._heading = None
        return False

    def _parse_source_line(self, text: str, line: Line) -> bool:
        if not text or not (self._stack.frames or self._header):
            return False
        is_source = (line.text.startswith("    ") or not self._is_in_message) and self._stack.parse_source_line(text)
        self._stack.non_frame_line_count += 1
        if self._stack.non_frame_line_count > (_MAX_NON_FRAME_LINES if self._header else _MAX_SOURCE_LINES):
            self.close()
        return is_source

    def _end_traceback(self, name: str, message: str, line: Line) -> None:
        link = ParsedException(
            name.partition("(")[0].rpartition(".")[2], message.strip(), self._stack.frames, line.number
        )
        link.is_wrapped = self._stack.is_boxed
        if self._forward_frames and "returned nan values" in message:
            link.frames, self._forward_frames = self._forward_frames, []
        log_match = self._build_match(link, line)
        if not (self._last_match and link.frames and self._merge_match(log_match, self._last_match)):
            self._last_match = self._result.add_match(log_match)
        self._reconcile_interleaved(link)
        self._stack, self._header, self._heading, self._is_explicit = StackParser(), None, None, None
        self._message_lines_left, self._last_message_line = _MAX_MESSAGE_LINES, line.number

    def _build_match(self, link: ParsedException, line: Line) -> LogMatch:
        heading = _THREAD_OR_PROCESS_HEADING.match(self._heading.text) if self._heading else None
        thread, role = heading.groups() if heading else (None, None)
        outermost = link.frames[0][2] if link.frames else None
        scope = Scope.SCRIPT if outermost == "<module>" else Scope.UNKNOWN
        if self._heading and not heading:
            scope = Scope.NOTHING
        # torch.distributed adds the "[rank" prefix only to an uncaught exception.
        elif role or "[rank" in line.stream or outermost in ("_run_module_as_main", "_bootstrap"):
            scope = Scope.PROCESS
        return LogMatch(EXCEPTION, line, scope, chain=[link], role=role, thread=thread)

    def _merge_match(self, new_match: LogMatch, last_match: LogMatch) -> bool:
        """Merges `new_match` into `last_match`, and returns True, if it is chained to it or nested in its message."""
        link, outer = new_match.chain[0], last_match.chain[0]
        if self._is_explicit is not None:
            link.explicit = self._is_explicit
            last_match.chain = [link, *last_match.chain[1 - _MAX_LINKS :]]
            last_match.scope = max(last_match.scope, new_match.scope) if last_match.scope else last_match.scope
            return True
        wrapper = _WRAPPER.search(f"{outer.type} {outer.message}")
        if wrapper is None or (self._header or new_match.line).number - self._last_message_line > _MAX_NON_FRAME_LINES:
            return False
        link.frames, link.explicit = [*outer.frames, *link.frames][-MAX_DEPTH:], outer.explicit
        last_match.chain[0], last_match.role = link, wrapper["worker"] or wrapper["process"] or last_match.role
        last_match.scope = Scope.PROCESS if outer.type == "RayTaskError" else last_match.scope
        return True

    def _reconcile_interleaved(self, link: ParsedException) -> None:
        """Drops the interleaved frames of two processes, which are unreliable unless both raised the same error."""
        if not (self._pending_count or self._first_interleaved):
            return
        first = self._first_interleaved or link
        if (first.type, first.message[:20]) != (link.type, link.message[:20]):
            first.frames, link.frames = [], []
        elif len(first.frames) > len(link.frames):
            link.frames = first.frames
        self._first_interleaved, self._pending_count = (
            first if self._pending_count else None,
            max(0, self._pending_count - 1),
        )
