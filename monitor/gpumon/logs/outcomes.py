"""Decides which errors in a log are failures.

A log has no exit status, so the decision depends on the lines that follow each error.
"""

from __future__ import annotations

import re

from gpumon.diagnosis.rules import workers
from gpumon.logs.log_match import EXCEPTION, TERMINATION, LogMatch, ScanResult, Scope

# Counts of progress lines. While a job shuts down, progress bars are redrawn and other ranks print a few more lines.
MIN_PROGRESS_LINES, _RESTART_LINES, MAX_PROGRESS_LINES = 3, 20, 200
_UNRELATED_LINES, _MIN_DISTINCTIVE_LENGTH = 10, 20
_TRAINING = re.compile(r"backward|train|optim")
_INSTALLED = re.compile(r"-packages[/\\]|[/\\][Ll]ib[/\\]|^<")
_CHILD_ENDED = re.compile(f"{workers.WORKER_DIED_PATTERN}|{workers.CHILD_FAILED_PATTERN}")
_FEATURE_PROBE_ERRORS = ("ImportError", "ModuleNotFoundError", "AttributeError")


def find_failures(result: ScanResult) -> list[LogMatch]:
    """Returns the failures in log order. The other matches are warnings."""
    failures: list[LogMatch] = []
    next_termination = next_uncaught = None
    for log_match in reversed(result.matches):
        next_failure = failures[-1] if failures else None
        if next_failure and _was_restarted(log_match, next_failure):
            break
        if _is_failure(log_match, result.progress_count, next_failure, next_termination, next_uncaught):
            failures.append(log_match)
            next_termination = log_match if log_match.kind == TERMINATION and log_match.role else next_termination
            next_uncaught = (
                log_match if log_match.kind == EXCEPTION and log_match.scope >= Scope.SCRIPT else next_uncaught
            )
    return failures[::-1]


def _was_restarted(log_match: LogMatch, next_failure: LogMatch) -> bool:
    return log_match.scope is Scope.JOB and next_failure.progress_count - log_match.progress_count >= _RESTART_LINES


def _is_failure(
    log_match: LogMatch,
    progress_count: int,
    next_failure: LogMatch | None,
    next_termination: LogMatch | None,
    next_uncaught: LogMatch | None,
) -> bool:
    """`next_termination` is the next termination of a rank or a worker, and `next_uncaught` the next uncaught error."""
    if log_match.scope is Scope.NOTHING or log_match.scope >= Scope.PROCESS:
        return log_match.scope is not Scope.NOTHING
    if log_match.thread:
        user_frames = [frame for link in log_match.chain for frame in link.frames if not _INSTALLED.search(frame[0])]
        if any(_TRAINING.search(" ".join(frame[2:])) for frame in user_frames):
            return True
        # The thread belongs to a library, such as a logger that fails at exit.
        if not user_frames and next_failure is None:
            return False
    if progress_count - log_match.progress_count >= MIN_PROGRESS_LINES:
        return (
            log_match.scope is Scope.SCRIPT
            and next_termination is not None
            and next_termination.progress_count - log_match.progress_count < MAX_PROGRESS_LINES
        )
    return log_match.scope is Scope.SCRIPT or next_uncaught is None or not _was_handled(log_match, next_uncaught)


def _was_handled(printed: LogMatch, next_uncaught: LogMatch) -> bool:
    """Whether the process that printed the error `printed` continued until it raised `next_uncaught`."""
    if printed.kind != EXCEPTION or printed.thread or printed.line.stream != next_uncaught.line.stream:
        return False
    first_error, printed_error = next_uncaught.chain[-1], printed.chain[0]
    if workers.MISSING_MAIN_GUARD in printed_error.message:
        return False
    if any(_CHILD_ENDED.search(f"{link.type}: {link.message}") for link in next_uncaught.chain):
        return printed_error.type in _FEATURE_PROBE_ERRORS
    if (
        len(printed_error.message) > _MIN_DISTINCTIVE_LENGTH
        and printed_error.message.partition("\n")[0] in first_error.message.partition("\n")[2]
    ):
        return True  # A library logged the error, and then raised another that quotes it.
    lines_between = first_error.log_line - 3 * len(first_error.frames) - printed_error.log_line
    return (
        printed_error.type in _FEATURE_PROBE_ERRORS
        or next_uncaught.progress_count > printed.progress_count
        or lines_between >= _UNRELATED_LINES
    )
