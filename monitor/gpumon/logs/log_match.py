"""The matches that the parsers find in a log, and the scan result that collects them."""

from __future__ import annotations

import dataclasses
import enum
from collections import deque

from gpumon.logs.lines import Line
from gpumon.state.records import Frame

# A scan keeps this many matches from the start of a log, and this many from its end.
MAX_KEPT_MATCHES = 1000
EXCEPTION, TERMINATION, REPORT, ASSERTION, XID = "exception", "ending", "report", "assertion", "xid"

# A frame whose fourth item, if present, is the source line that the traceback printed.
type PrintedFrame = Frame | tuple[str, int | None, str, str]


class Scope(enum.IntEnum):
    """How much of the job an error terminated, as far as the matched text alone shows."""

    NOTHING = 0
    # The error may have been caught and printed.
    UNKNOWN = 1
    # The exception propagated to the script's top level, where it may still have been caught.
    SCRIPT = 2
    PROCESS = 3
    JOB = 4


@dataclasses.dataclass
class ParsedException:
    """One exception of a chain."""

    type: str
    message: str
    frames: list[PrintedFrame]
    log_line: int
    explicit: bool = False
    # Whether rich wrapped `message` to the width of the terminal.
    is_wrapped: bool = False


@dataclasses.dataclass(eq=False)
class LogMatch:
    """One error or process termination found in a log."""

    kind: str
    line: Line
    scope: Scope
    text: str = ""
    # The exception that was raised last comes first.
    chain: list[ParsedException] = dataclasses.field(default_factory=list)
    frames: list[PrintedFrame] = dataclasses.field(default_factory=list)
    # faulthandler's C stack, as printed.
    c_frames: list[Frame] = dataclasses.field(default_factory=list)
    # For a termination: the exit status (negative for a signal), and the components that reported it.
    status: int | None = None
    reporters: set[str] = dataclasses.field(default_factory=set)
    role: str | None = None
    # Set if `role` is a launcher's local rank.
    local_rank: int | None = None
    thread: str | None = None
    evidence: list[str] = dataclasses.field(default_factory=list)
    repeat_count: int = 1
    # The number of progress lines that precede this match in the log.
    progress_count: int = 0


class ScanResult:
    """The matches and counters collected from one log."""

    def __init__(self, name: str, rank: int | None = None) -> None:
        self.name, self.rank = name, rank
        self.line_count = self.progress_count = self.match_count = 0
        # By subject, the last line that helps to explain a failure but is not an error itself.
        self.hints: dict[str, Line] = {}
        self.ranks_by_pid: dict[int, int] = {}
        # Messages that describe the parts of the log that could not be read.
        self.read_errors: list[str] = []
        self._first_matches: list[LogMatch] = []
        self._last_matches: deque[LogMatch] = deque(maxlen=MAX_KEPT_MATCHES)

    def add_match(self, log_match: LogMatch) -> LogMatch:
        log_match.progress_count = self.progress_count
        self.match_count += 1
        (self._first_matches if len(self._first_matches) < MAX_KEPT_MATCHES else self._last_matches).append(log_match)
        return log_match

    @property
    def matches(self) -> list[LogMatch]:
        return [*self._first_matches, *self._last_matches]
