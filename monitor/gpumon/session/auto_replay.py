"""Replays a run's failing step when the job ends, and saves the completed verdict."""

from __future__ import annotations

import threading
import time

from gpumon.diagnosis.ranks import nonfinite
from gpumon.errors import BadInput
from gpumon.forensics.examiner import Examiner, Report
from gpumon.redaction.masker import Masker
from gpumon.replay import runner
from gpumon.session.collector import Collector
from gpumon.state.verdict import Replay
from gpumon_hooks.formats.bundle import CLEAN, REPRODUCED, UNAVAILABLE

_REPLAY_TIMEOUT_SECONDS = 60.0
# Replaying a failure of these kinds could harm the machine or its other users, or exceed the scheduler's time limit.
_NON_REPLAYABLE_KINDS = ("gpu-oom", "host-oom", "gpu-hardware", "time-limit", "hang", "collective-mismatch")


def replay_failure(
    examiner: Examiner, masker: Masker, collector: Collector, report: Report, cancel: threading.Event
) -> Report:
    """Replay the failing step of `report`, and return the updated report.

    If the ranks share non-finite gradients and all their losses are finite, each rank's step is replayed in turn.
    """
    deadline = time.monotonic() + _REPLAY_TIMEOUT_SECONDS
    while report.bundle and (cause := report.cause) and cause.finding.kind not in _NON_REPLAYABLE_KINDS:
        replay_settings = runner.ReplaySettings(
            is_just_written=True, timeout=round(deadline - time.monotonic()), cancel=cancel
        )
        try:
            verdict = runner.replay_bundle(report.bundle, replay_settings)
        except (BadInput, OSError) as error:  # The bundle has been moved, or the disk is full.
            report.verdict.replay = Replay(UNAVAILABLE, masker.mask_text(str(error)))
            break
        outcome = verdict.replay and verdict.replay.outcome
        if not (cause.process and nonfinite.is_replay_needed(cause)) or outcome not in (REPRODUCED, CLEAN):
            return examiner.save_bundle(collector.snapshot(), verdict, cause)
        collector.emit(
            {"type": "replayed_alone", "time": time.time(), "process": cause.process.id, "fails": outcome == REPRODUCED}
        )
        report = examiner.examine_run(state := collector.snapshot())
        if outcome == REPRODUCED and verdict.cause is not None:
            verdict.cause.rank, verdict.cause.pid = cause.process.rank, cause.process.pid
            verdict.consequences = report.verdict.consequences
            return examiner.save_bundle(state, verdict, cause)
        if not (report.cause and nonfinite.is_replay_needed(report.cause)):
            break
    return report
