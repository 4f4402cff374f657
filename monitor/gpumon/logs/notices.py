"""Parses single-line errors from kernels, NCCL, schedulers and the driver, and warnings that explain errors."""

from __future__ import annotations

import re

from gpumon.diagnosis.cuda import asserts
from gpumon.diagnosis.rules import ranks, resources, signals
from gpumon.logs.lines import Line, add_rank_from_text
from gpumon.logs.log_match import ASSERTION, REPORT, XID, LogMatch, ScanResult, Scope

XID_LINE = re.compile(r"NVRM: Xid \(([^)]{1,40})\): (\d{1,4})")
# Each entry is a trigger, a pattern and a scope. The rules in `diagnosis.catalogue` interpret the matched text.
_REPORTS = (
    ("Watchdog caught|Operation timed out|due to timeout", ranks.NCCL_TIMEOUT_PATTERN, Scope.PROCESS),
    ("hit async error", r"nccl hit async error", Scope.PROCESS),
    ("CANCELLED AT|Node failure", r"\*\*\* (?:JOB|STEP) .{1,200}CANCELLED AT|error: Node failure on", Scope.JOB),
    ("PBS: job|TERM_|DeadlineExceeded",
     rf"^(?!\S*Error|\S*\.Deadline).{{0,200}}(?:{signals.TIME_LIMIT_PATTERN})", Scope.JOB),
    (r"Out Of Memory|oom.kill|OOMK|Exceeded|: Kill", resources.OOM_KILL_PATTERN, Scope.PROCESS),
    ("NVML|GPU is lost|GPU has fallen", r"^Failed to initialize NVML: Driver|GPU (?:is lost|has f)", Scope.UNKNOWN),
    ("Could not load l|shared lib", r"^Could not load library libcu|while loading shared libraries", Scope.UNKNOWN),
    ("NCCL WARN", r"NCCL WARN .{0,80}(?:shm/nccl|nccl-shm|Duplicate GPU|Cuda failure.{1,5}out of mem)", Scope.UNKNOWN),
    (": ABORT|: Thread creation", r"thread-local data: ABORT|^libgomp: Thread creation failed", Scope.PROCESS),
    ("loss scale to", r"reducing loss scale to 0\.0$", Scope.PROCESS),
)  # fmt: skip
_HINTS = (
    ("old-driver", "NVIDIA driver on", r"NVIDIA driver on your system is too old"),
    ("unsupported-card", "CUDA capability|CUDA_VERSION|Found GPU",
     r"with CUDA capability sm_\d+ is not compatible|requires CUDA_VERSION >=|Found GPU\d+ .{0,80} capability"),
    ("command", r"\$ [ptad]|\# [ptad]|\+ [ptad]",
     r"^(?:\(\S+\) )?(?:\S{0,200}[$#]|\++) ((?:python[\d.]*|torchrun|accelerate launch|deepspeed) .{1,500})$"),
)  # fmt: skip
TRIGGERS = ("Assertion", "Xid", *(trigger for trigger, _, _ in _REPORTS), *(trigger for _, trigger, _ in _HINTS))
_PATTERNS = [(re.compile(pattern), scope) for _, pattern, scope in _REPORTS]
_MAX_PREVIOUS_MATCHES = 4096


class NoticeParser:
    def __init__(self, result: ScanResult) -> None:
        self._result = result
        self._previous_matches: dict[tuple[object, ...], LogMatch] = {}

    def parse_line(self, line: Line) -> bool:
        """Returns whether `line` reports an error."""
        text = line.text.strip()
        if assertion := asserts.find_first_assertion(text):
            self._add_match(ASSERTION, line, Scope.PROCESS, assertion.condition)
        elif xid := XID_LINE.search(text):
            self._add_match(XID, line, Scope.UNKNOWN, xid[0])
        elif report := next(((match, scope) for pattern, scope in _PATTERNS if (match := pattern.search(text))), None):
            self._add_match(REPORT, line, report[1], report[0][0])
        else:
            self._record_hints(line)
            return False
        return True

    def _record_hints(self, line: Line) -> None:
        for subject, _, pattern in _HINTS:
            if match := re.search(pattern, line.text):
                text = match[1] if match.lastindex else line.text[max(0, match.start() - 40) :]
                self._result.hints[subject] = line._replace(text=text.strip())

    def _add_match(self, kind: str, line: Line, scope: Scope, subject: str) -> None:
        line = add_rank_from_text(line, line.text)
        key = (subject, line.stream, line.rank)
        if (previous := self._previous_matches.get(key)) and self._result.progress_count - previous.progress_count <= 2:
            previous.repeat_count, previous.progress_count = previous.repeat_count + 1, self._result.progress_count
            return
        if len(self._previous_matches) >= _MAX_PREVIOUS_MATCHES:
            self._previous_matches.clear()
        self._previous_matches[key] = self._result.add_match(LogMatch(kind, line, scope, line.text.strip()))
