"""One process of the job."""

from __future__ import annotations

from gpumon.state import history
from gpumon.state.events import (
    TYPE_NAMES,
    Disposition,
    DistributionEvent,
    Event,
    ExceptionEvent,
    IncidentEvent,
    ProcessEndEvent,
    ProcessRoleEvent,
    ProcessStartEvent,
    RankEvent,
    ThreadEndEvent,
    ThreadStartEvent,
    is_event,
    is_incident,
)
from gpumon.state.layers import ModelHistory
from gpumon.state.series import STEP, TIME, StepSeries

_MAX_EVENTS_PER_TYPE = 200
_MAX_MODELS, _MAX_DISTRIBUTIONS, _MAX_DISTRIBUTION_SAMPLES = 16, 32, 200


class Process:
    def __init__(self, start: ProcessStartEvent) -> None:
        self.start = start
        self.id: str = start["process"]
        self.pid: int = start["pid"]
        self.node: str | None = start.get("node")
        self.incidents: list[IncidentEvent] = []
        self.series: dict[str, StepSeries] = {}
        self.models: dict[str, ModelHistory] = {}
        # By class and call site: the "distribution" events, oldest first.
        self.distributions: dict[tuple[str, str], list[DistributionEvent]] = {}
        # The latest event of each type, and for some types of each subject.
        self._latest_events: dict[str, dict[str, Event]] = {}

    def apply_event(self, event: Event) -> None:
        if event["type"] == "steps":
            self.series.setdefault(event["optimizer"], StepSeries()).extend(event["rows"])
            evict_oldest(self.series, _MAX_EVENTS_PER_TYPE)
        elif event["type"] == "layers":
            self.models.setdefault(event["model"], ModelHistory(event["model"])).add_event(event)
            evict_oldest(self.models, _MAX_MODELS)
        elif event["type"] == "distribution":
            samples = self.distributions.setdefault((event["name"], str(event["frames"])), [])
            samples.append(event)
            history.downsample_history(samples, _MAX_DISTRIBUTION_SAMPLES)
            evict_oldest(self.distributions, _MAX_DISTRIBUTIONS)
        elif event["type"] == "hang_end":
            self.incidents = [incident for incident in self.incidents if incident["type"] != "hang"]
        elif is_incident(event):
            self.incidents.append(event)
        else:
            subject = event.get("tape") or event.get("ident") or event.get("occasion") or event.get("name")
            latest = self._latest_events.setdefault(event["type"], {})
            if event["type"] == "process_role" and (previous_role := self.get_latest_event(ProcessRoleEvent)):
                # A later role, such as a DataLoader worker's, keeps the earlier one's start method and parent.
                event = previous_role | event
            latest[str(subject)] = event
            evict_oldest(latest, _MAX_EVENTS_PER_TYPE)

    def get_events[E: Event](self, event_type: type[E]) -> list[E]:
        """Returns the latest event of `event_type` for each subject, such as a thread or a tape."""
        return [
            event
            for event in self._latest_events.get(TYPE_NAMES[event_type], {}).values()
            if is_event(event, event_type)
        ]

    def get_latest_event[E: Event](self, event_type: type[E]) -> E | None:
        if TYPE_NAMES[event_type] not in self._latest_events:
            return None
        return max(self.get_events(event_type), key=lambda event: event["time"], default=None)

    def get_incidents[E: IncidentEvent](self, event_type: type[E]) -> list[E]:
        return [event for event in self.incidents if is_event(event, event_type)]

    def get_exceptions(self, *dispositions: Disposition) -> list[ExceptionEvent]:
        return [event for event in self.get_incidents(ExceptionEvent) if event["fate"] in dispositions]

    def to_events(self) -> list[Event]:
        step_events: list[Event] = [
            {
                "type": "steps",
                "time": series.rows[-1][TIME],
                "process": self.id,
                "optimizer": name,
                "rows": [*series.rows],
            }
            for name, series in self.series.items()
        ]
        sample_events: list[Event] = [
            *(event for model in self.models.values() for event in model.to_events(self.id)),
            *(event for samples in self.distributions.values() for event in samples),
        ]
        latest = [event for by_subject in self._latest_events.values() for event in by_subject.values()]
        return [self.start, *step_events, *sample_events, *self.incidents, *latest]

    @property
    def end(self) -> ProcessEndEvent | None:
        return self.get_latest_event(ProcessEndEvent)

    @property
    def role(self) -> str | None:
        """None for a process that multiprocessing did not start, unless it is a rank."""
        if self.membership is None and (event := self.get_latest_event(ProcessRoleEvent)):
            return event["role"]
        return None if self.rank is None else f"rank {self.rank}"

    @property
    def rank(self) -> int | None:
        """A rank's child processes, such as its DataLoader workers, have the same rank."""
        return (self.membership or self.start)["rank"]

    @property
    def membership(self) -> RankEvent | None:
        """The "rank" event of a process that has itself joined a process group."""
        return self.get_latest_event(RankEvent)

    @property
    def start_method(self) -> str | None:
        """fork, spawn or forkserver, where multiprocessing or os.fork started it."""
        role = self.get_latest_event(ProcessRoleEvent)
        return (role.get("start_method") if role else None) or self.start.get("start_method")

    @property
    def parent_pid(self) -> int | None:
        """For a fork server's child, the process that requested it."""
        role = self.get_latest_event(ProcessRoleEvent)
        return (role.get("parent_pid") if role else None) or self.start["parent_pid"]

    @property
    def is_hooked(self) -> bool:
        return bool(self.start.get("hooked", True))

    @property
    def step_count(self) -> int | None:
        """Optimizer steps completed. None if it has not trained or loaded data."""
        if self.end and self.end["progress"]:
            return int(self.end["progress"]["step"])
        return max((series.rows[-1][STEP] + 1 for series in self.series.values()), default=None)

    @property
    def last_step_time(self) -> float:
        return max((series.rows[-1][TIME] for series in self.series.values()), default=0.0)

    def get_thread_names(self) -> dict[int, str]:
        """Returns the thread names by kernel thread id."""
        return {tid: start["thread"] for start in self.get_events(ThreadStartEvent) if (tid := start.get("tid"))}

    def get_threads(self) -> list[tuple[ThreadStartEvent, ThreadEndEvent | None]]:
        """Returns each thread's start event, and its end event if it has ended."""
        ends = {event["ident"]: event for event in self.get_events(ThreadEndEvent)}
        pairs = [(start, ends.get(start["ident"])) for start in self.get_events(ThreadStartEvent)]
        return [(start, end if end and end["time"] >= start["time"] else None) for start, end in pairs]


def evict_oldest[K, V](items: dict[K, V], limit: int) -> None:
    while len(items) > limit:
        del items[next(iter(items))]
