"""A source that samples the local machine and has no job."""

from __future__ import annotations

import threading
import time
from collections import deque
from pathlib import Path

import psutil

from gpumon.probes.gpu_processes import GpuProcessResolver
from gpumon.probes.gpus import GpuPoller
from gpumon.probes.host import read_host_usage
from gpumon.state.events import Event
from gpumon.state.run import RunState
from gpumon.storage.journal import JournalFollower
from gpumon.storage.run_directory import list_runs
from gpumon.views.sources.source import Source

_SAMPLE_INTERVAL_SECONDS, _STARTUP_INTERVAL_SECONDS = 1.0, 0.1
_MAX_PENDING_EVENTS = 1000
_RUN_SCAN_INTERVAL_SECONDS = 5.0


class MachineSource(Source):
    def __init__(self, root: Path) -> None:
        """Live runs under `root` supply the rank and step of their processes."""
        super().__init__(RunState())
        self.is_live = self.is_local = True
        self.has_job = False
        # This event is set once every GPU has returned a reading or has timed out.
        self.ready = threading.Event()
        self._root, self._last_scan_time = root, -_RUN_SCAN_INTERVAL_SECONDS
        self._followers: dict[Path, JournalFollower] = {}
        self._pending_events: deque[Event] = deque(maxlen=_MAX_PENDING_EVENTS)
        self._stop_event = threading.Event()
        self._gpus = GpuPoller(_SAMPLE_INTERVAL_SECONDS, self._stop_event, self._emit_xid)
        threading.Thread(target=self._run_sampler, name="machine", daemon=True).start()

    def catch_up(self) -> None:
        self.now = time.time()
        while self._pending_events:
            self.state.apply_event(self._pending_events.popleft())
        if time.monotonic() - self._last_scan_time >= _RUN_SCAN_INTERVAL_SECONDS:
            self._last_scan_time = time.monotonic()
            journals = [run.journal_path for run in list_runs(self._root) if run.is_live()]
            self._followers = {path: self._followers.get(path) or JournalFollower(path) for path in journals}
        for follower in self._followers.values():
            follower.read_state()

    def close(self) -> None:
        self._stop_event.set()

    def get_jobs(self) -> list[RunState]:
        return [follower.state for follower in self._followers.values()]

    def _emit_xid(self, uuid: str | None, xid: int) -> None:
        self._pending_events.append({"type": "gpu_event", "time": time.time(), "uuid": uuid, "xid": xid})

    def _run_sampler(self) -> None:
        psutil.cpu_percent()  # The first call sets the baseline for the next reading.
        owners = GpuProcessResolver()
        deadline = time.monotonic() + 2 * _SAMPLE_INTERVAL_SECONDS
        while not self._stop_event.wait(_SAMPLE_INTERVAL_SECONDS if self.ready.is_set() else _STARTUP_INTERVAL_SECONDS):
            if self.ready.is_set() or self._gpus.has_responded() or time.monotonic() > deadline:
                gpus = self._gpus.get_latest_reading()
                self._pending_events.append(
                    {"type": "machine", "time": time.time(), "host": read_host_usage(), "gpus": gpus, "processes": []}
                )
                self.owners = owners.resolve_processes(gpus["devices"])
                self.ready.set()
