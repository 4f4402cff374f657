"""The part of a run that one monitor records: usually one machine."""

from __future__ import annotations

import dataclasses

from gpumon.state.events import JobEndEvent, JobStartEvent, MachineEvent


@dataclasses.dataclass
class Node:
    # None, unless the run is merged from several nodes' records.
    name: str | None
    start: JobStartEvent
    end: JobEndEvent | None = None
    # The latest "machine" event.
    machine_sample: MachineEvent | None = None

    @property
    def last_event_time(self) -> float:
        return float(max(event["time"] for event in (self.start, self.end, self.machine_sample) if event))
