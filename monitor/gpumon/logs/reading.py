"""Scans logs to their end, or follows them as they grow, and builds the verdict."""

from __future__ import annotations

import contextlib
import gzip
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from gpumon.diagnosis import diagnose, ordering
from gpumon.errors import BadInput
from gpumon.logs import events, outcomes, sources
from gpumon.logs.log_match import ScanResult, Scope
from gpumon.logs.scanner import BLOCK_BYTES, Scanner
from gpumon.state.run import RunState
from gpumon.state.verdict import UNSEEN_PREFIX, Verdict

# Logs of cluster jobs are on network storage, which sends no events when a file grows.
_POLL_SECONDS = 0.25
# `follow_logs` waits this long after the last match, because the other ranks and the launcher report their errors
# shortly after the first.
SETTLE_SECONDS = 3.0


def build_verdict(scanners: Sequence[Scanner]) -> Verdict:
    verdict = diagnose.build_verdict(RunState(events.build_events(scanners)), "")[0]
    if (cause := verdict.cause) and any(
        other.log != cause.log and ordering.has_independent_cause(other) for other in verdict.consequences
    ):
        cause.evidence.append(f"{UNSEEN_PREFIX}which log's failure came first")
    return verdict


def scan_log(path: Path, report_progress: Callable[[int], None], is_explicit: bool) -> Scanner:
    """Scans `path`, and calls `report_progress` with the size in bytes of each block read.

    An unreadable file raises BadInput if `is_explicit`. If it was only found in a directory, it is skipped.
    """
    try:
        return _scan_file(path, report_progress)
    except BadInput as error:
        if is_explicit:
            raise
        scanner = _create_scanner(path)
        scanner.result.read_errors.append(f"left out: {error}")
        return scanner


def _scan_file(path: Path, report_progress: Callable[[int], None]) -> Scanner:
    scanner, position = _create_scanner(path), 0
    with sources.open_log(path) as (stream, file):
        try:
            sources.require_text(stream.peek(BLOCK_BYTES), path)
            while data := stream.read1(BLOCK_BYTES):
                scanner.feed(data)
                if file.seekable():
                    report_progress(file.tell() - position)
                    position = file.tell()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            scanner.result.read_errors.append(
                f"{scanner.result.name} is cut short or damaged after line {scanner.result.line_count}"
            )
    scanner.close()
    return scanner


def follow_logs(paths: Sequence[Path], on_start: Callable[[], None]) -> list[Scanner]:
    """Scans `paths` as they grow, until Ctrl-C or until a failure has had no new match for `SETTLE_SECONDS`."""
    followers = [_LogFollower(path) for path in paths]
    match_count, last_match_time = 0, time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        on_start()
        while True:
            for follower in followers:
                follower.read_new_data()
            if (latest_count := sum(follower.scanner.result.match_count for follower in followers)) != match_count:
                match_count, last_match_time = latest_count, time.monotonic()
            if time.monotonic() - last_match_time >= SETTLE_SECONDS and any(
                _has_failed(follower.scanner) for follower in followers
            ):
                break
            time.sleep(_POLL_SECONDS)
    for follower in followers:
        follower.scanner.close()
    return [follower.scanner for follower in followers]


def _create_scanner(path: Path) -> Scanner:
    return Scanner(ScanResult(sources.get_display_name(path), sources.infer_rank(path)))


def _has_failed(scanner: Scanner) -> bool:
    """An error that may have been caught does not count, so that following continues."""
    metric_matches = [log_match for metric in scanner.metrics if (log_match := metric.build_match())]
    failures = outcomes.find_failures(scanner.result)
    return any(match.scope >= Scope.PROCESS for match in metric_matches) or any(
        match.scope >= Scope.SCRIPT for match in failures
    )


class _LogFollower:
    def __init__(self, path: Path) -> None:
        if path == sources.STDIN or (path.exists() and not path.is_file()):
            raise BadInput(f"--follow needs a file: {sources.get_display_name(path)} is read to its end without it")
        self._path, self._position, self._inode = path, 0, 0
        self.scanner = _create_scanner(path)
        self.read_new_data()

    def read_new_data(self) -> None:
        if self._inode and not self._path.exists():  # The log is being rotated.
            return
        with sources.open_log(self._path) as (stream, file):
            if stream is not file:
                raise BadInput(f"--follow cannot read {self._path}, which is gzipped")
            file_status = self._path.stat()
            if file_status.st_ino != self._inode or file_status.st_size < self._position:
                sources.require_text(file.peek(), self._path)
                self.scanner, self._position, self._inode = _create_scanner(self._path), 0, file_status.st_ino
            file.seek(self._position)
            while data := file.read(BLOCK_BYTES):
                self.scanner.feed(data)
            self._position = file.tell()
