"""A source that reads a run directory, during or after the job."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import deque
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.probes.gpu_processes import GpuProcessResolver
from gpumon.state.events import VerdictEvent
from gpumon.state.run import RunState
from gpumon.state.verdict import Verdict
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.journal import JournalFollower
from gpumon.storage.run_directory import RunDirectory
from gpumon.views.sources import saved
from gpumon.views.sources.source import Evidence, Source, drop_samples_after_end, get_last_event_time

_CPU_SAMPLE_COUNT = 10
_OWNER_POLL_INTERVAL_SECONDS = 1.0


class RunSource(Source):
    def __init__(self, run: RunDirectory) -> None:
        super().__init__(RunState())
        self.run = run
        self._follower = JournalFollower(run.journal_path)
        self._last_verdict_event: VerdictEvent | None = None
        self._has_read_bundle = False
        self._output_cache: dict[int, str] = {}
        self._cpu_samples: deque[tuple[float, float]] = deque(maxlen=_CPU_SAMPLE_COUNT)
        self.catch_up()
        self._cpu_samples.clear()  # Exclude the initial load from `monitor_cpu_percent`.
        self._stop_event = threading.Event()
        if self.is_local:
            threading.Thread(target=self._poll_owners, name="owners", daemon=True).start()

    def catch_up(self) -> None:
        self.is_live = self.run.is_live()  # Check before reading: if False, the journal is complete.
        self.state = RunState()  # Free the old state first: rereading a rewritten journal would double memory.
        state = self.state = self._follower.read_state()
        drop_samples_after_end(state)
        is_running = self.is_live and state.end is None
        self.is_local = is_running and state.start is not None and state.start["host"] == socket.gethostname()
        self.now = time.time() if is_running else get_last_event_time(state)
        self.log_path = self.run.output_path if self.run.output_path.exists() else None
        self._output_cache = {}
        if state.verdict is not None and state.verdict != self._last_verdict_event:
            self._last_verdict_event, self._has_read_bundle, self._evidence = state.verdict, False, Evidence()
            self.verdict = Verdict.from_json(state.verdict["verdict"])
            self.bundle_path = self.run.path / Path(state.verdict["bundle"]).name if state.verdict["bundle"] else None
        self._cpu_samples.append((time.monotonic(), time.process_time()))
        elapsed, cpu_seconds = (
            last - first for first, last in zip(self._cpu_samples[0], self._cpu_samples[-1], strict=True)
        )
        self.monitor_cpu_percent = 100 * cpu_seconds / elapsed if is_running and elapsed > 2 else None

    def close(self) -> None:
        self._stop_event.set()

    def get_evidence(self) -> Evidence:
        if self.bundle_path is not None and not self._has_read_bundle:
            self._has_read_bundle = True
            with contextlib.suppress(BadInput):  # The bundle was moved. The journal still has the verdict.
                self._evidence = saved.read_evidence(Bundle(self.bundle_path))
        return self._evidence

    def read_output(self, nbytes: int) -> str | None:
        if self.log_path is not None and nbytes not in self._output_cache:
            with contextlib.suppress(FileNotFoundError):  # The log file is being rotated.
                self._output_cache[nbytes] = self.run.read_output_tail(nbytes).decode(errors="replace")
        return None if self.log_path is None else self._output_cache.get(nbytes, "")

    def _poll_owners(self) -> None:
        owners = GpuProcessResolver()
        while self.is_local:
            with contextlib.suppress(IndexError):  # There is no machine sample yet.
                latest = self.state.machine_samples[-1]
                self.owners = owners.resolve_processes(
                    latest["gpus"]["devices"], {sample["pid"] for sample in latest["processes"]}
                )
            if self._stop_event.wait(_OWNER_POLL_INTERVAL_SECONDS):
                return
