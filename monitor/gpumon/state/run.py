"""The state of a run. The collector, the dashboard and bundles all build it from the same events."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from gpumon.state.events import (
    TYPE_NAMES,
    AlertEvent,
    ChildReapedEvent,
    Event,
    JobEndEvent,
    JobSignalEvent,
    JobStartEvent,
    MachineEvent,
    ProcessStartEvent,
    SignalSentEvent,
    StacksEvent,
    UncheckedEvent,
    VerdictEvent,
    XidEvent,
    get_process_id,
    is_event,
    merge_fields,
)
from gpumon.state.node import Node
from gpumon.state.process import Process, evict_oldest
from gpumon.state.verdict import Finding

_MAX_EVICTABLE_PROCESSES, _MAX_RETAINED_PROCESSES = 300, 2000
_MAX_PID_ENTRIES = 2000
_MAX_UNCHECKED = 20
_MAX_MACHINE_SAMPLES, _SAMPLES_WITH_PROCESSES = 300, 30
_MAX_LAYER_READINGS = 60_000


class RunState:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        # With several nodes, `start` and `machine_samples` are the first node's, and `end` is set once all have ended.
        self.start: JobStartEvent | None = None
        self.end: JobEndEvent | None = None
        self.nodes: dict[str | None, Node] = {}
        self.verdict: VerdictEvent | None = None
        self.signals: deque[JobSignalEvent] = deque(maxlen=100)
        self.machine_samples: deque[MachineEvent] = deque(maxlen=_MAX_MACHINE_SAMPLES)
        self.gpu_events: deque[XidEvent] = deque(maxlen=100)
        self.alerts: deque[AlertEvent] = deque(maxlen=200)
        self.processes: dict[str, Process] = {}
        self._unchecked: dict[tuple[str, bool], UncheckedEvent] = {}
        # A parent sends these events, so they may arrive before the child's first event.
        self._events_by_pid: dict[tuple[str, str | None, int], ChildReapedEvent | SignalSentEvent] = {}
        # Maps the id of a superseded process to the id that it has had since its hooks loaded.
        self._successors: dict[str, str] = {}
        self._evictable_ids: deque[str] = deque()
        for event in events:
            self.apply_event(event)

    @classmethod
    def merge_nodes(cls, states: Iterable[RunState]) -> RunState:
        """The result shares the `Process` objects of `states`, whose events must have a `node` field."""
        merged = cls()
        for state in states:
            if merged.start is None:
                merged.start, merged.machine_samples = state.start, state.machine_samples.copy()
            merged.nodes |= state.nodes
            merged.processes |= state.processes
            merged._events_by_pid |= state._events_by_pid
            merged._unchecked |= state._unchecked
            merged.signals += state.signals
            merged.gpu_events += state.gpu_events
            merged.alerts += state.alerts
        merged.end = merged._merge_end_events()
        return merged

    def apply_event(self, event: Event) -> None:
        node = event.get("node")
        match event["type"]:
            case "job_start":
                self.nodes[node] = Node(node, event)
                self.start, self.end = next(iter(self.nodes.values())).start, None
            case "job_end":
                if node in self.nodes:
                    self.nodes[node].end = event
                self.end = self._merge_end_events() if self.nodes else event
            case "verdict":
                self.verdict = event
            case "job_signal":
                self.signals.append(event)
            case "machine":
                if node in self.nodes:
                    self.nodes[node].machine_sample = event
                if node == self.first_node_name:
                    self.machine_samples.append(event)
                    if (index := len(self.machine_samples) - _SAMPLES_WITH_PROCESSES - 1) >= 0:
                        self.machine_samples[index] = self.machine_samples[index] | {"processes": []}
            case "gpu_event":
                self.gpu_events.append(event)
            case "alert":
                self.alerts.append(event)
            case "unchecked":
                self._unchecked.setdefault((event["text"], bool(event.get("is_optional"))), event)
                evict_oldest(self._unchecked, _MAX_UNCHECKED)
            case "child_reaped" | "signal_sent":
                self._events_by_pid[event["type"], node, event["pid"]] = event
                evict_oldest(self._events_by_pid, _MAX_PID_ENTRIES * self._node_count)
            case "process_start":
                self._start_process(event)
            case _:
                self._apply_to_process(event)

    def _apply_to_process(self, event: Event) -> None:
        if successor := self._successors.get(get_process_id(event)):
            self._apply_to_process(merge_fields(event, {"process": successor}))
        elif process := self.processes.get(get_process_id(event)):
            process.apply_event(event)
            if event["type"] == "process_end":
                self._retire_process(process)
            elif event["type"] == "layers":
                model_count = sum(len(other.models) for other in self.processes.values())
                process.models[event["model"]].downsample(_MAX_LAYER_READINGS // model_count)

    def _start_process(self, event: ProcessStartEvent) -> None:
        """The hooks can load in a process that was found by polling, even while it is being declared hung."""
        process = Process(event)
        if (superseded := self.processes.pop(event.get("supersedes") or "", None)) and superseded.id != process.id:
            self._successors.pop(process.id, None)
            self._successors[superseded.id] = process.id
            evict_oldest(self._successors, _MAX_PID_ENTRIES)
            for evidence in (*superseded.incidents, *superseded.get_events(StacksEvent)):
                process.apply_event(merge_fields(evidence, {"process": process.id}))
        self.processes[process.id] = process

    def to_events(self) -> list[Event]:
        """Returns a list of events from which this state can be rebuilt."""
        process_events = [event for process in self.processes.values() for event in process.to_events()]
        nodes = list(self.nodes.values())
        other_events: list[Event | None] = [
            *self._events_by_pid.values(),
            *self._unchecked.values(),
            *self.signals,
            *self.machine_samples,
            *(node.machine_sample for node in nodes[1:]),
            *self.gpu_events,
            *self.alerts,
            *([node.end for node in nodes] or [self.end]),
            self.verdict,
        ]
        return [
            event for event in (*(node.start for node in nodes), *process_events, *other_events) if event is not None
        ]

    @property
    def first_node_name(self) -> str | None:
        return self.start.get("node") if self.start else None

    @property
    def job_command(self) -> list[str]:
        return self.start.get("command", []) if self.start else []

    @property
    def job_status(self) -> int | None:
        """None while the job runs, or if its exit status is unavailable."""
        return None if self.end is None else self.end["status"]

    def get_active_alerts(self) -> list[AlertEvent]:
        """Returns the alerts that have not been withdrawn, oldest first."""
        latest = {event["key"]: event for event in self.alerts}
        return sorted((event for event in latest.values() if not event["withdrawn"]), key=lambda event: event["time"])

    def get_active_findings(self) -> list[Finding]:
        """Returns a new copy of the finding of each active alert."""
        return [Finding.from_json(alert["finding"]) for alert in self.get_active_alerts()]

    def get_unchecked(self) -> list[str]:
        """Returns the checks that a fallback skipped. Optional ones count only if the run ended without hooks."""
        ended_without_hooks = self.end is not None and not any(process.is_hooked for process in self.processes.values())
        return list(
            dict.fromkeys(text for text, is_optional in self._unchecked if ended_without_hooks or not is_optional)
        )

    def is_root(self, process: Process) -> bool:
        return process.node in self.nodes and process.pid == self.nodes[process.node].start["pid"]

    def get_exit_status(self, process: Process) -> int | None:
        """Returns the exit status from the first source that has it. Negative for a signal."""
        if process.end is None or process.end.get("replaced"):
            return None
        if process.end["status"] is not None:
            return int(process.end["status"])
        if reaped_event := self._get_pid_event(process, ChildReapedEvent):
            return int(reaped_event["status"])
        end = self.nodes[process.node].end if self.is_root(process) else None
        return None if end is None else end["status"]

    def was_stopped_by_job(self, process: Process) -> bool:
        signal_event = self._get_pid_event(process, SignalSentEvent)
        return (
            signal_event is not None
            and signal_event["process"] != process.id
            and self.get_exit_status(process) == -signal_event["signal"]
        )

    @property
    def _node_count(self) -> int:
        return len(self.nodes) or 1

    def _merge_end_events(self) -> JobEndEvent | None:
        ends = [node.end for node in self.nodes.values() if node.end is not None]
        if not ends or len(ends) < len(self.nodes):
            return None
        return max(ends, key=lambda end: bool(end["status"])) | {"time": max(end["time"] for end in ends)}

    def _get_pid_event[E: Event](self, process: Process, event_type: type[E]) -> E | None:
        event = self._events_by_pid.get((TYPE_NAMES[event_type], process.node, process.pid))
        # The pid may have been reused. The 1 s margin allows for a child that is stopped before its first event.
        return event if is_event(event, event_type) and event["time"] >= process.start["time"] - 1 else None

    def _retire_process(self, process: Process) -> None:
        has_crashed = process.end is not None and (process.end["crash"] or (process.end["status"] or 0) < 0)
        if len(self.processes) > _MAX_RETAINED_PROCESSES * self._node_count or not (
            process.incidents or process.series or process.membership or has_crashed
        ):
            self._evictable_ids.append(process.id)
        if len(self._evictable_ids) > _MAX_EVICTABLE_PROCESSES * self._node_count:
            self.processes.pop(self._evictable_ids.popleft(), None)
