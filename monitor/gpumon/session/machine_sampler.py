"""Samples the host, the job's processes and the GPUs."""

from __future__ import annotations

import contextlib
import os
import threading
import time

import psutil

from gpumon.probes import process_tree
from gpumon.probes.gpus import GpuPoller
from gpumon.probes.host import read_host_usage
from gpumon.session.collector import Collector
from gpumon.state.records import ProcessSample, Progress
from gpumon.storage.mmap_logs import MmapLogs

_INTERVAL_SECONDS = 1.0
_INITIAL_DELAY_SECONDS = 0.2
# A process of this age would have reported its hooks, and is not a short-lived command.
_MIN_UNHOOKED_AGE_SECONDS = 2.0
# The CPU fraction allowed for finding descendants, which reads every process on the machine.
_SEARCH_CPU_FRACTION = 0.003
# The CPU fraction allowed for sampling, so a job with many processes is sampled less often.
_SAMPLING_CPU_FRACTION = 0.005


class MachineSampler:
    def __init__(self, collector: Collector, mmap_logs: MmapLogs, root_pid: int | None) -> None:
        self._collector, self._mmap_logs, self._root_pid = collector, mmap_logs, root_pid
        self._processes: dict[str, psutil.Process] = {}
        self._heartbeats: dict[str, tuple[Progress, float]] = {}
        self._samples: list[ProcessSample] = []
        self._next_sampling_time = 0.0
        self._next_search_time = time.monotonic() + _MIN_UNHOOKED_AGE_SECONDS
        self._stopped = threading.Event()
        self._gpus = GpuPoller(_INTERVAL_SECONDS, self._stopped, self._emit_xid)
        psutil.cpu_percent()  # Each call measures the interval since the previous call.
        collector.memory_tracker.record_sample(root_pid or os.getpid())
        threading.Thread(target=self._run_sampling_loop, name="machine", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._emit_sample()

    def _emit_xid(self, uuid: str | None, xid: int) -> None:
        self._collector.emit({"type": "gpu_event", "time": time.time(), "uuid": uuid, "xid": xid})

    def _run_sampling_loop(self) -> None:
        delay = _INITIAL_DELAY_SECONDS
        while not self._stopped.wait(delay):
            delay = _INTERVAL_SECONDS
            self._adopt_unhooked_processes()
            self._emit_sample()

    def _adopt_unhooked_processes(self) -> None:
        if self._root_pid is None or time.monotonic() < self._next_search_time:
            return
        start_cpu_time = time.thread_time()
        for process in process_tree.list_process_tree(self._root_pid):
            with contextlib.suppress(psutil.Error):
                if time.time() - process.create_time() >= _MIN_UNHOOKED_AGE_SECONDS:
                    self._collector.adopt_process(process)
        self._next_search_time = time.monotonic() + (time.thread_time() - start_cpu_time) / _SEARCH_CPU_FRACTION

    def _emit_sample(self) -> None:
        if time.monotonic() >= self._next_sampling_time or self._stopped.is_set():
            start_cpu_time = time.thread_time()
            self._samples = self._sample_processes()
            self._next_sampling_time = time.monotonic() + (time.thread_time() - start_cpu_time) / _SAMPLING_CPU_FRACTION
        largest_pid = (
            max(self._samples, key=lambda sample: sample["memory"])["pid"] if self._samples else self._root_pid
        )
        self._collector.memory_tracker.record_sample(largest_pid or os.getpid())
        self._collector.emit(
            {
                "type": "machine",
                "time": time.time(),
                "host": read_host_usage(),
                "gpus": self._gpus.get_latest_reading(),
                "processes": self._samples,
            }
        )

    def _sample_processes(self) -> list[ProcessSample]:
        previous_processes, previous_heartbeats, samples = self._processes, self._heartbeats, list[ProcessSample]()
        self._processes, self._heartbeats = {}, {}
        for record in self._collector.get_running_processes():
            with contextlib.suppress(psutil.Error):
                process = self._processes[record.id] = previous_processes.get(record.id) or psutil.Process(record.pid)
                sample = process.as_dict(["cpu_percent", "memory_info", "num_fds", "num_threads", "status"])
                samples.append(
                    {
                        "pid": record.pid,
                        "cpu": sample["cpu_percent"],
                        "memory": sample["memory_info"].rss if sample["memory_info"] else 0,
                        "descriptors": sample["num_fds"],
                        "threads": sample["num_threads"],
                        "state": sample["status"],
                    }
                )
                if progress := self._mmap_logs.read_progress(record.id):
                    previous_progress, heartbeat = previous_heartbeats.get(record.id, (None, 0.0))
                    self._heartbeats[record.id] = (
                        progress,
                        (heartbeat := heartbeat if progress == previous_progress else time.time()),
                    )
                    samples[-1] |= {"step": progress["step"], "phase": progress["phase"], "heartbeat": heartbeat}
        return samples
