"""Receives events from the hooks, and detects the exit of each process of the job."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import psutil

from gpumon.diagnosis.trends import TrendDetector
from gpumon.forensics.process_end import read_process_end
from gpumon.probes import crash_dump, exits, process_tree
from gpumon.probes.memory import MemorySampler
from gpumon.redaction.masker import Masker
from gpumon.state import validation
from gpumon.state.events import (
    CrashLogEvent,
    Event,
    ProcessExitEvent,
    UncheckedEvent,
    UnsupportedPythonEvent,
    get_process_id,
)
from gpumon.state.process import Process
from gpumon.state.records import Resources
from gpumon.state.run import RunState
from gpumon.storage.journal import JournalWriter
from gpumon.storage.mmap_logs import MmapLogs
from gpumon_hooks.formats import events
from gpumon_hooks.process import resources

_POLL_SECONDS = 0.25
_MAX_PACKETS_PER_POLL = 200
_POSITION_REQUEST_INTERVAL_SECONDS = 1.0
_CREDENTIALS = struct.Struct("3i")
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY_BYTES = socket.CMSG_LEN(_DESCRIPTOR.size)
_FAILURE_EVENT_TYPES = ("exception", "nonfinite", "process_end", "gpu_event", "hang", "hang_end")


class Collector:
    def __init__(self, socket_path: Path, mmap_logs: MmapLogs, journal_path: Path, masker: Masker) -> None:
        self._state = RunState()
        self._mmap_logs, self._journal = mmap_logs, JournalWriter(journal_path, self._state)
        self._socket_path, self._trends, self._masker = socket_path, TrendDetector(), masker
        self.memory_tracker = MemorySampler()
        self.listeners: list[Callable[[Event], None]] = []
        # Returns the paths of the job's output files to which other processes have written.
        self.get_shared_logs: Callable[[], list[str]] = list
        self._lock = threading.RLock()
        # Set after each event that may change the verdict.
        self.verdict_outdated = threading.Event()
        # Maps each running process's pid to its process id and its pidfd.
        self._running_processes: dict[int, tuple[str, int | None]] = {}
        self._rank_connections: set[socket.socket] = set()
        self._next_position_request_time = 0.0
        self._buffer = memoryview(bytearray(events.MAX_BYTES))
        self._selector = selectors.DefaultSelector()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(str(socket_path))
        socket_path.chmod(0o600)
        self._listener.listen(socket.SOMAXCONN)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept_connections)
        self._wakeup_descriptor = os.eventfd(0)
        self._selector.register(
            self._wakeup_descriptor, selectors.EVENT_READ, partial(os.eventfd_read, self._wakeup_descriptor)
        )
        self._deadline: float | None = None

    def start(self) -> None:
        self._deadline = None
        self._thread = threading.Thread(target=self._run_event_loop, name="collector", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        """Process the remaining events, waiting up to `timeout` seconds for the job's processes to exit."""
        self._deadline = time.monotonic() + timeout
        os.eventfd_write(self._wakeup_descriptor, 1)
        self._thread.join()
        for event in self._mmap_logs.drain_spilled_events():
            self.emit(event)

    def close_sockets(self) -> None:
        """Close and unlink the socket. The hooks uninstall themselves when they find it missing."""
        self._socket_path.unlink(missing_ok=True)
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()

    def adopt_process(self, process: psutil.Process) -> None:
        """Track `process` without hooks, unless its hooks have already reported its start."""
        with self._lock:
            if process.pid not in self._running_processes and self._deadline is None and exits.is_running(process.pid):
                start_event = process_tree.create_start_event(process)
                self._register_process(start_event["process"], process.pid)
                self.emit(start_event)
                variables = self._masker.mask_environment(process_tree.read_environment(process.pid))
                self.emit(
                    {
                        "type": "environment",
                        "time": time.time(),
                        "process": start_event["process"],
                        "name": "",
                        "variables": variables,
                    }
                )

    def snapshot(self) -> RunState:
        with self._lock:
            return RunState(self._state.to_events())

    def read_state[T](self, reader: Callable[[RunState], T]) -> T:
        """Call `reader` on the state under the lock, without copying the state. `reader` must return quickly."""
        with self._lock:
            return reader(self._state)

    def get_running_processes(self) -> list[Process]:
        with self._lock:
            return [
                process
                for process_id, _ in self._running_processes.values()
                if (process := self._state.processes.get(process_id))
            ]

    def emit(self, event: Event) -> None:
        with self._lock:
            self._state.apply_event(event)
            self._journal.append(event)
            for listener in self.listeners:
                listener(event)
            if (process := self._state.processes.get(get_process_id(event))) is not None:
                for alert in self._trends.detect_alerts(event, process):
                    self.emit(alert)
        if event["type"] in _FAILURE_EVENT_TYPES:
            self.verdict_outdated.set()

    def _run_event_loop(self) -> None:
        # With SCHED_BATCH, an event does not make this thread preempt the job.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while True:
            ready = self._poll_selector(_POLL_SECONDS if self._deadline is None else 0.01)
            for pid, (_, pidfd) in list(self._running_processes.items()):
                if pidfd is None and not exits.is_running(pid):
                    self._handle_process_exit(pid)
            if self._deadline is not None and (
                not (ready or self._running_processes) or time.monotonic() > self._deadline
            ):
                return

    def _poll_selector(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        # Handle sockets before pidfds, so that a process's last events precede its `process_end`.
        for key, _ in sorted(ready, key=lambda pair: isinstance(pair[0].fileobj, int)):
            if self._selector.get_map().get(key.fd) is key:
                callback: Callable[[], object] = key.data
                callback()
        return bool(ready)

    def _accept_connections(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                pid, uid, _ = _CREDENTIALS.unpack(credentials)
                if uid != os.geteuid():
                    connection.close()
                    continue
                connection.setblocking(False)
                self._selector.register(
                    connection, selectors.EVENT_READ, partial(self._receive_packets, connection, pid)
                )
                self._receive_packets(connection, pid)

    def _receive_packets(self, connection: socket.socket, pid: int) -> None:
        with self._lock, self._journal.batch_writes():
            for _ in range(_MAX_PACKETS_PER_POLL):
                try:
                    size, ancillary_data, _, _ = connection.recvmsg_into([self._buffer], _ANCILLARY_BYTES)
                except BlockingIOError:
                    return
                except OSError:
                    size = 0
                if not size:
                    self._selector.unregister(connection)
                    self._rank_connections.discard(connection)
                    connection.close()
                    return
                descriptors = [
                    descriptor for _, _, data in ancillary_data for (descriptor,) in _DESCRIPTOR.iter_unpack(data)
                ]
                try:
                    self._handle_event(
                        validation.decode_packet(bytes(self._buffer[:size])), descriptors, connection, pid
                    )
                except Exception as error:  # An uncaught error would end this thread, and all recording.
                    self._record_rejection(pid, error)
                for descriptor in descriptors:
                    os.close(descriptor)

    def _handle_event(self, event: Event, descriptors: list[int], connection: socket.socket, pid: int) -> None:
        match event["type"]:
            case "hello":
                return
            case "on_call":
                self._rank_connections.add(connection)
                return
            case "shared_memory":
                self._mmap_logs.hold_shared_memory(event["name"], os.dup(descriptors[0]))
                return
            case "environment":
                event["variables"] = self._masker.mask_environment(event["variables"])
                if not event["variables"]:
                    return
            case "unsupported_python":
                event = self._describe_unsupported_python(event, pid)
            case "process_start":
                event["supersedes"] = self._register_process(event["process"], pid)
            case "position" if event["occasion"] == events.RAISED:
                self._request_rank_positions()
        self.emit(event)

    def _describe_unsupported_python(self, event: UnsupportedPythonEvent, pid: int) -> UncheckedEvent:
        """The event is optional for an interpreter without torch, which may be a system tool that the job calls."""
        text = f"anything inside Python {event['version']:.10} (gpumon needs Python 3.12 or later)"
        is_job = event["has_torch"] or (self._state.start is not None and pid == self._state.start["pid"])
        return {"type": "unchecked", "time": event["time"], "text": text, "is_optional": not is_job}

    def _request_rank_positions(self) -> None:
        """Ask every rank to report its position. The replies arrive before the launcher can terminate the ranks."""
        if time.monotonic() >= self._next_position_request_time:
            self._next_position_request_time = time.monotonic() + _POSITION_REQUEST_INTERVAL_SECONDS
            for connection in self._rank_connections:
                with contextlib.suppress(OSError):
                    connection.send(b"?", socket.MSG_NOSIGNAL)

    def _register_process(self, process_id: str, pid: int) -> str | None:
        """Track `pid` under `process_id`. Return the id of the unhooked record that this supersedes, if any."""
        previous_id, pidfd = self._running_processes.get(pid, (None, None))
        if previous_id is None:
            if (pidfd := exits.open_pidfd(pid)) is not None:
                self._selector.register(pidfd, selectors.EVENT_READ, partial(self._handle_process_exit, pid))
        elif previous_id in self._state.processes and self._state.processes[previous_id].is_hooked:
            # A second start from a hooked pid means that the process has called exec.
            self.emit(
                {
                    "type": "process_end",
                    "time": time.time(),
                    "process": previous_id,
                    "status": None,
                    "crash": None,
                    "progress": None,
                    "replaced": True,
                }
            )
            self._mmap_logs.remove_process_files(previous_id)
            previous_id = None
        self._running_processes[pid] = process_id, pidfd
        return previous_id

    def _record_rejection(self, pid: int, error: Exception) -> None:
        """Emit a rejection event for `error`, at most once per process."""
        with self._lock:
            process = self._state.processes.get(self._running_processes.get(pid, ("",))[0])
            if process is not None and not any(event.get("is_refusal") for event in process.incidents):
                self.emit(validation.create_rejection_event(process.id, error))

    def _handle_process_exit(self, pid: int) -> None:
        with self._lock:
            self._record_process_end(pid)

    def _record_process_end(self, pid: int) -> None:
        process_id, pidfd = self._running_processes.pop(pid)
        status = exits.read_exit_status(pid, pidfd)
        if pidfd is not None:
            self._selector.unregister(pidfd)
            os.close(pidfd)
        for event in self._mmap_logs.drain_spilled_events(process_id):
            self.emit(event)
        # Another pid reported the same process id, and has exited.
        if (process := self._state.processes.get(process_id)) is None:
            return
        end_event = read_process_end(self._mmap_logs, process, status)
        if status != 0 and process.membership and not process.get_latest_event(ProcessExitEvent):
            self._request_rank_positions()
        crash_log = process.get_latest_event(CrashLogEvent)
        if (
            status != 0
            and not process.get_latest_event(ProcessExitEvent)
            and crash_log
            and crash_log["path"] not in self.get_shared_logs()
        ):
            end_event["logged_crash"] = crash_dump.read_last_dump(crash_log["path"], crash_log["offset"])
        if status != 0:
            disk_space = msgspec.convert(resources.read_free_space(process.start["folder"]), Resources)
            end_event["resources"] = disk_space | self.memory_tracker.get_usage_before_exit()
        self.emit(end_event)
        progress, has_failure_context = (
            end_event["progress"],
            any(incident.get("scene") for incident in process.incidents),
        )
        if progress is None or (status == 0 and not has_failure_context):
            self._mmap_logs.remove_process_files(process_id)
