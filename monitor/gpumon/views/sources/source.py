"""The interface through which views read all of their data."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gpumon.state.run import RunState
from gpumon.state.verdict import Finding, Verdict
from gpumon.storage.bundle.documents import CudaDocument, EnvironmentDocument, StackSnapshot
from gpumon.storage.bundle.tensor_values import StoredTensor

if TYPE_CHECKING:
    from gpumon.probes.gpu_processes import GpuProcessInfo


@dataclasses.dataclass
class Evidence:
    """The contents of a bundle other than the run's events. All fields are empty if there is no bundle."""

    stacks: list[StackSnapshot] = dataclasses.field(default_factory=list)
    # The text of the user's source files, keyed by path.
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    cuda: CudaDocument = dataclasses.field(default_factory=lambda: CudaDocument())
    environment: EnvironmentDocument = dataclasses.field(default_factory=lambda: EnvironmentDocument())
    # The tape is large, so its tensors are loaded on demand.
    load_tensors: Callable[[], list[StoredTensor]] = list


class Source:
    """A static snapshot of a run. Subclasses for live data override `catch_up`."""

    def __init__(self, state: RunState, verdict: Verdict | None = None, output: str | None = None) -> None:
        self.state, self.verdict, self._output = state, verdict, output
        self.bundle_path: Path | None = None
        # The path of the file that holds the complete output.
        self.log_path: Path | None = None
        # `is_live`: more events may arrive. `is_local`: the pids refer to processes now running on this machine.
        self.is_live = self.is_local = False
        self.has_job = True
        # The owners of the visible GPU processes on this machine, keyed by pid.
        self.owners: dict[int, GpuProcessInfo] = {}
        # The CPU usage of this process, as a percentage of one core.
        self.monitor_cpu_percent: float | None = None
        self.now = get_last_event_time(state)
        self._evidence = Evidence()

    @property
    def cause(self) -> Finding | None:
        return self.verdict.cause if self.verdict else None

    def catch_up(self) -> None:
        """Loads new data. The source is constant between calls, so a view pauses by not calling this method."""

    def close(self) -> None:
        """Stops the source's background threads."""

    def get_evidence(self) -> Evidence:
        return self._evidence

    def get_jobs(self) -> list[RunState]:
        """Returns the states of the jobs whose processes may be using the GPUs."""
        return [self.state]

    def read_output(self, nbytes: int) -> str | None:
        """Returns about the last `nbytes` of the job's output, or None if gpumon did not start the job."""
        return None if self._output is None else self._output[-nbytes:]

    def guard_invalid_values(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager for any use of the data. It raises BadInput for an invalid value in a bundle."""
        return contextlib.nullcontext()


def drop_samples_after_end(state: RunState) -> None:
    """Removes the machine samples taken after the job ended, because they show an idle machine."""
    while state.end and len(state.machine_samples) > 1 and state.machine_samples[-1]["time"] > state.end["time"]:
        state.machine_samples.pop()


def get_last_event_time(state: RunState) -> float:
    times = [event["time"] for event in (state.start, state.end, *list(state.machine_samples)[-1:]) if event]
    for process in state.processes.values():
        times += [process.last_step_time, *(event["time"] for event in (process.start, *process.incidents[-1:]))]
    return float(max(times, default=0))
