"""Parses the reports of process terminations from faulthandler, C++, shells, launchers and parent processes."""

from __future__ import annotations

import re
import signal
from collections import deque
from typing import NamedTuple

from gpumon.logs.lines import MAX_CHARACTERS, Line, add_rank_from_text
from gpumon.logs.log_match import TERMINATION, LogMatch, ScanResult, Scope
from gpumon.probes import c_stack, crash_dump
from gpumon_hooks.formats.frames import MAX_DEPTH

# The keys are the descriptions that the C library prints for signals, in lower case.
_SIGNALS_BY_DESCRIPTION = {name.lower(): int(number) for name, number in crash_dump.SIGNALS.items()} | {
    "killed": signal.SIGKILL,
    "terminated": signal.SIGTERM,
    "hangup": signal.SIGHUP,
    "abort": signal.SIGABRT,
    "abort trap": signal.SIGABRT,
    "access violation": signal.SIGSEGV,
    "segfault": signal.SIGSEGV,
    "cpu time limit exceeded": signal.SIGXCPU,
}
_DESCRIPTION = f"(?P<described>(?i:{'|'.join(sorted(_SIGNALS_BY_DESCRIPTION, key=len, reverse=True))}))"
_PID, _STATUS, _NAME = r"(?P<pid>\d{1,9})", r"(?P<status>-?\d{1,3})\b", r"(?P<name>SIG[A-Z0-9]{2,6})"


class _MessageFormat(NamedTuple):
    """One format of a message that reports a process termination."""

    trigger: str
    pattern: str
    reporter: str
    scope: Scope = Scope.JOB
    role: str | None = None


_WORKER = "a DataLoader worker"
_FORMATS = (
    _MessageFormat(
        r"Killed|Terminated|Hangup|Abort|Segmentation f|Bus error|Illegal ins|Floating.point exc|CPU time limit",
        rf"^(?:\S{{1,300}}: (?:line )?\d+: +(?:{_PID} )?|\[\d+\][+-] +)?(?=[A-Z]){_DESCRIPTION}(?:: \d+)?"
        r"(?: +\(core dumped\)|$|  +\S| python)",
        "shell",
    ),
    _MessageFormat(
        r"zsh: |\] [ +]+[a-z ]{5,20}  ", rf"^(?:zsh:|[ +]{{0,3}}{_PID}) {_DESCRIPTION}(?:  | \(core)", "shell"
    ),
    _MessageFormat(
        r"xitcode",
        rf"failed \(exitcode: {_STATUS}\) (?P<role>local_rank: (?P<local_rank>\d{{1,9}})) \(pid: {_PID}",
        "launcher",
    ),
    _MessageFormat(r"xits with return", rf"exits with return code = {_STATUS}", "launcher", role="a rank"),
    _MessageFormat(
        r"xited on signal",
        r"process rank (?P<rank>\d{1,6}) with PID \d+ on node \S+ exited on signal (?P<signal>\d\d?)",
        "launcher",
        role="a rank",
    ),
    _MessageFormat(
        r"Child process", rf"Child process with PID {_PID} terminated with code {_STATUS}", "launcher", role="a rank"
    ),
    _MessageFormat(
        r": task",
        rf"error: \S+ (?P<role>tasks? [\d,-]{{1,40}}): (?:{_DESCRIPTION}|Exited with exit code {_STATUS})",
        "srun",
        Scope.PROCESS,
    ),
    _MessageFormat(
        r"xit code|xited with",
        rf"(?:Process (?:finished|completed)|command terminated|^\S{{1,80}} exited) with (?:exit )?code {_STATUS}",
        "runner",
    ),
    _MessageFormat(
        r"Signal: ", rf"^(?:\[\S{{1,200}}:{_PID}\] )?Signal: {_DESCRIPTION} \(\d", "handler", Scope.PROCESS
    ),  # Open MPI
    _MessageFormat(r"Caught signal", rf":{_PID}[:\d]{{0,20}}\] Caught signal (?P<signal>\d\d?) ", "UCX", Scope.PROCESS),
    _MessageFormat(
        r"SIG", rf"^\*\*\* (?!SIGTERM){_NAME} (?:\(@\w+\) )?received", "handler", Scope.PROCESS
    ),  # Abseil, glog
    _MessageFormat(
        r": segfault at", rf"(?:python[\d.]*|pt_\w{{1,15}})\[{_PID}\]: {_DESCRIPTION} at", "kernel", Scope.PROCESS
    ),
    _MessageFormat(
        r"ERROR: Unexp", rf"ERROR: Unexpected {_DESCRIPTION} encountered in worker", "itself", Scope.PROCESS, _WORKER
    ),
    _MessageFormat(
        r"DataLoader w", rf"worker \(pid {_PID}\) is killed by signal: {_DESCRIPTION}", "parent", Scope.PROCESS, _WORKER
    ),
    _MessageFormat(r"SIG", rf"(?P<role>process \d+) terminated with signal {_NAME}", "parent", Scope.PROCESS),
    _MessageFormat(r"SIG", rf"(?:(?:^|with )<Signals\.|workers are \{{){_NAME}", "parent", Scope.PROCESS, "a child"),
)

# Messages that a process prints immediately before it aborts.
_ABORT_MESSAGE = re.compile(
    r"^(?:terminate called |libc\+\+abi(?:\.dylib)?: terminating|\*\*\* Error in `|double free or corruption"
    r"|(?:free|malloc|realloc|munmap_chunk)\(\): [a-z]|corrupted (?:size vs|double-linked)|LLVM ERROR: "
    r"|F\d{4} [\d:. ]{8,40} \S+:\d+\] |F \S+:\d+\] |objc\[\d+\]: .{0,200}Crashing instead)"
)
_ABORT_TRIGGERS = (
    r"terminate called|\+\+abi|\*\*\* Error in|double free|\(\): |corrupted [sd]|LLVM ERROR|Crashing"
    r"|F [\w/. :]{1,200}\.cc?:\]"
)
_FATAL = re.compile(rf"(?:Fatal Python error|Windows fatal exception): (?:{_DESCRIPTION}|(?!code 0x)\S)")
_FAILURE_TABLE_ROW = re.compile(
    rf"(Root Cause)|rank *: (?P<rank>\d{{1,6}}) \(local_rank|exitcode *: {_STATUS} \(pid: {_PID}"
)
TRIGGERS = (
    *(message_format.trigger for message_format in _FORMATS),
    _ABORT_TRIGGERS,
    "Fatal Python|Windows fatal",
    r"Root Cause|\(local_rank",
)
# One crashing process may report through all of these. faulthandler is always the last.
_IN_PROCESS_REPORTERS = {"itself", "what", "handler", "faulthandler"}
_SHELL_SIGNALS = range(129, 160)
_MAX_RECENT, _MAX_RANKS, _MAX_QUOTE_LENGTH = 64, 100_000, 200


class TerminationParser:
    def __init__(self, result: ScanResult) -> None:
        self._result = result
        self._recent: deque[LogMatch] = deque(maxlen=_MAX_RECENT)
        # By stream: the crash whose dump is being parsed, and whether the current stack is the crashed thread's.
        self._dumps: dict[str, tuple[LogMatch, bool]] = {}
        self._table_rank: int | None = None
        self._is_root_cause = False

    def parse_line(self, line: Line) -> bool:
        """Returns whether `line`, which matched a trigger, reports a termination."""
        text = line.text.strip()
        if fatal := _FATAL.match(text):
            number = _SIGNALS_BY_DESCRIPTION[fatal["described"].lower()] if fatal["described"] else signal.SIGABRT
            crash = self._add_termination(
                line, -number, "faulthandler", Scope.PROCESS, text="" if fatal["described"] else text
            )
            self._dumps = {**dict([*self._dumps.items()][-_MAX_RECENT:]), line.stream: (crash, False)}
        elif text.startswith("what():"):
            self._add_termination(line, -signal.SIGABRT, "what", Scope.PROCESS, text=text)
        elif _ABORT_MESSAGE.match(text):
            self._add_termination(line, -signal.SIGABRT, "itself", Scope.PROCESS, text=text)
        elif row := _FAILURE_TABLE_ROW.match(text):
            self._parse_failure_table(row, line)
        else:
            return any(self._parse_message(message_format, line) for message_format in _FORMATS)
        return True

    def parse_stack_line(self, line: Line) -> bool:
        """Returns whether `line` is part of faulthandler's dump."""
        if line.stream not in self._dumps:
            return False
        crash, is_current = self._dumps[line.stream]
        if thread := crash_dump.THREAD_HEADER.search(line.text):
            self._dumps[line.stream] = crash, crash_dump.is_current_thread(thread) and not crash.frames
        elif frame := c_stack.parse_frame(line.text):
            if len(crash.c_frames) < MAX_DEPTH:
                crash.c_frames.append(frame)
        elif (frame := crash_dump.parse_frame(line.text)) is None:
            return False
        elif is_current and len(crash.frames) < MAX_DEPTH:
            crash.frames.insert(0, frame)
        return True

    def _parse_message(self, message_format: _MessageFormat, line: Line) -> bool:
        if (match := re.search(message_format.pattern, line.text.strip())) is None:
            return False
        fields = {name: value for name, value in match.groupdict().items() if value}
        pid, rank = (int(fields[name]) if name in fields else None for name in ("pid", "rank"))
        role = fields["role"].replace("_rank:", " rank") if "role" in fields else message_format.role
        if status := _parse_status(fields):
            rank = line.rank if rank is None else rank
            termination = self._add_termination(
                line._replace(
                    pid=pid or (line.pid if message_format.reporter in _IN_PROCESS_REPORTERS else None), rank=rank
                ),
                status,
                message_format.reporter,
                message_format.scope,
                role,
            )
            if "local_rank" in fields and termination.role == role:
                termination.local_rank = int(fields["local_rank"])
            quoted = line.text if len(line.text) <= _MAX_QUOTE_LENGTH else match[0]
            termination.evidence = termination.evidence or [f"line {line.number} says: {' '.join(quoted.split())}"]
        return True

    def _parse_failure_table(self, row: re.Match[str], line: Line) -> None:
        """Parses a `row` of torchrun's failure table.

        Only the root cause counts, as torchrun stopped the other ranks.
        """
        if row[1]:
            self._is_root_cause = True
        elif row["rank"]:
            self._table_rank = int(row["rank"])
        else:
            if self._table_rank is not None and len(self._result.ranks_by_pid) < _MAX_RANKS:
                self._result.ranks_by_pid[int(row["pid"])] = self._table_rank
            if self._is_root_cause and int(row["status"]):
                self._add_termination(
                    line._replace(pid=int(row["pid"])), int(row["status"]), "table", Scope.JOB, "a rank"
                )
            self._table_rank, self._is_root_cause = None, False

    def _add_termination(
        self, line: Line, status: int, reporter: str, scope: Scope, role: str | None = None, text: str = ""
    ) -> LogMatch:
        """Adds a termination, or merges it into a recent one.

        The process, its parent, its launcher and the shell may each report the same termination.
        """
        termination = next(
            (other for other in self._recent if self._is_same_termination(other, line, status, reporter)), None
        )
        if termination is None:
            termination = self._result.add_match(LogMatch(TERMINATION, line, scope, status=status))
            self._recent.append(termination)
        termination.line = add_rank_from_text(termination.line._replace(pid=termination.line.pid or line.pid), text)
        termination.scope, termination.role = max(termination.scope, scope), termination.role or role
        termination.text = f"{termination.text}\n{text}".strip()[:MAX_CHARACTERS]
        termination.reporters.add(reporter)
        return termination

    def _is_same_termination(self, other: LogMatch, line: Line, status: int, reporter: str) -> bool:
        if (
            other.status != status
            or reporter in other.reporters
            or other.progress_count + 2 < self._result.progress_count
        ):
            return False
        if reporter in _IN_PROCESS_REPORTERS:
            return other.line.stream == line.stream and other.reporters <= _IN_PROCESS_REPORTERS - {"faulthandler"}
        return None in (other.line.pid, line.pid) or other.line.pid == line.pid


def _parse_status(fields: dict[str, str]) -> int:
    if "described" in fields:
        return -_SIGNALS_BY_DESCRIPTION[fields["described"].lower()]
    if "name" in fields:
        return -getattr(signal, fields["name"], 0)
    status = int(fields["status"]) if "status" in fields else -int(fields["signal"])
    return 128 - status if status in _SHELL_SIGNALS else status
