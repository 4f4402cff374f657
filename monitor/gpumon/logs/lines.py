"""Restores the lines that one process printed, by removing colours and prefixes and splitting joined lines."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import orjson

MAX_CHARACTERS = 4000
_ESCAPES = re.compile(
    "|".join(rf"{escape}\[[0-?]{{0,40}}[@-~]" for escape in (r"\x1b", r"\^\[", "#033", r"\\u001b", r"\\x1b", r"\\033"))
    + r"|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)|\x1b\(B"
)
# Copying and pasting a log drops the escape character, or turns it into a replacement character.
_BARE_COLOURS = re.compile(r"\[(?:[\d;]{1,20}m(?!s\]|in\])|m(?![a-z]))")
_NONPRINTING = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\x7f\ufeff\ufffd\u200b]")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_PREFIX = re.compile(
    r" {0,4}(?:"
    r"(?P<stream>\[(?:rank|(?:\d{1,6},)?(?=\d{1,6}\]<std))(?P<rank>\d{1,6})\](?:<std\w{3}>)?:"  # torch, Open MPI
    r"|\[default\d{1,6}\]:"  # torchrun --tee, with the local rank
    # torchrun's "${hostname}:${rank}:" template, but not "file.py:line:"
    r"|(?=[a-z.-]{0,60}\d|localhost)[a-z][a-z0-9.-]{0,60}(?<!\.py)(?<!\.c[cu])(?<!\.[ch])(?<!\.cpp)(?<!\.log)"
    r":(?P<host_rank>\d{1,6}):(?= |$)"
    r"|\((?:[\w.:<>-]{1,80} )?pid=(?P<pid>\d{1,9})[^)]{0,60}\)"  # Ray
    r"|(?=[a-z.-]{0,60}\d)[a-z0-9.-]{1,60}(?<!error):(?= |$)"  # srun --label, pdsh
    r"|[a-z][\w.-]{0,60}[-_]\d{1,4} {1,30}\|)"  # docker compose
    rf"|(?P<stamp>\[?(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{{2}} [ \d]\d )?{_CLOCK}(?:Z|[+-]\d\d:?\d\d| UTC)?\]?:?"
    r"|\[ {0,8}\d{1,10}(?:\.\d{1,9})?\])"
    r"|>(?= |$)) ?"
)
_HEADER = r"(?:Original |Exception Group )?Traceback \(most recent call last\)"
_FRAME = r'File "[^"]{1,500}", line \d'
_SEGMENT_START = re.compile(
    rf"(?P<traceback>{_HEADER}|{_FRAME})|\[rank\d{{1,6}}\]:|During handling of the above|The above exception was the"
    r"|Fatal Python error|(?:Current thread 0x[0-9a-f]{1,16}|Stack) \(most recent|terminate called|what\(\):"
    r"|Exception in thread |Segmentation fault \(core|Aborted \(core|(?P<bar>(?:it/s|s/it)[^\]\[]{0,300}\])"
)
_RECORD_KEYS = ("log", "message", "msg", "textPayload", "data", "exc_info", "exception", "stack_trace")
_MAX_PREFIXES, _MAX_MARGIN = 8, 160
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


class Line(NamedTuple):
    number: int
    text: str
    # The concatenated prefixes that identify the process that printed the line.
    stream: str = ""
    rank: int | None = None
    pid: int | None = None
    has_timestamp: bool = False


def clean_text(raw: bytes) -> str:
    text = _BARE_COLOURS.sub("", _ESCAPES.sub("", raw.decode(errors="replace")))
    return (text if text.replace("\n", "").isprintable() else _NONPRINTING.sub("", text)).replace("\xa0", " ")


def add_rank_from_text(line: Line, text: str) -> Line:
    """Sets a missing `line.rank` from `text`, since NCCL's messages name the rank that prints them."""
    match = re.search(r"(?:\bRank |\[TC\]\[rank=)(\d{1,6})\]", text) if line.rank is None else None
    return line._replace(rank=int(match[1])) if match else line


class LineParser:
    def __init__(self) -> None:
        # The prefix that a logger put before the last frame, with zeros for digits. The adjacent lines have it too.
        self._margin = ""

    def parse_lines(self, text: str, number: int) -> Iterator[Line]:
        for raw_line in _unwrap_json_record(text):
            line = _strip_prefixes(Line(number, raw_line.rstrip()))
            self._update_margin(line.text)
            if self._margin and line.text[: len(self._margin)].translate(_DIGITS_TO_ZERO) == self._margin:
                line = _strip_prefixes(line._replace(text=line.text[len(self._margin) :].removeprefix(" ")))
            for segment in _split_segments(line.text):
                if segment.startswith("[rank"):
                    line = _strip_prefixes(Line(number, segment))
                    segment = line.text
                    if not segment:
                        continue
                yield line._replace(text=_truncate_middle(segment))

    def _update_margin(self, text: str) -> None:
        match = _SEGMENT_START.search(text, 0, _MAX_MARGIN + 520)
        if match and match["traceback"] and match.start() <= _MAX_MARGIN:
            prefix = text[: match.start()].rstrip(" |+")
            self._margin = "" if re.search(r"\wError\b|╭", prefix) else prefix.translate(_DIGITS_TO_ZERO)


def _unwrap_json_record(text: str) -> list[str]:
    """Returns the lines in `text`, which Docker and structured loggers wrap in a JSON object."""
    if text.startswith('{"'):
        with contextlib.suppress(orjson.JSONDecodeError):
            record = orjson.loads(text)
            values = [record[key] for key in _RECORD_KEYS if isinstance(record.get(key), str)]
            return [line for value in values for line in clean_text(value.encode()).splitlines() or [""]]
    return [text]


def _strip_prefixes(line: Line) -> Line:
    number, text, stream, rank, pid, has_timestamp = line
    for _ in range(_MAX_PREFIXES):
        if (prefix := _PREFIX.match(text)) is None:
            break
        text, stream = text[prefix.end() :], stream + (prefix["stream"] or "")
        if named_rank := prefix["rank"] or prefix["host_rank"]:
            rank = int(named_rank)
        pid = int(prefix["pid"]) if prefix["pid"] else pid
        has_timestamp = has_timestamp or bool(prefix["stamp"])
    return Line(number, text, stream, rank, pid, has_timestamp)


def _split_segments(text: str) -> Iterator[str]:
    start_index = 0
    for match in _SEGMENT_START.finditer(text):
        end_index = match.end() if match["bar"] else match.start()
        if text[start_index:end_index].strip(" |+") and end_index < len(text):
            yield text[start_index:end_index].rstrip()
            start_index = end_index
    yield text[start_index:]


def _truncate_middle(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
