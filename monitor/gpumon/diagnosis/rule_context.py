"""The input of a rule: one incident, and the run or log that contains it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import cast

from gpumon.diagnosis.incident import Incident
from gpumon.state.events import TorchEvent
from gpumon.state.records import CudaState, FailureContext, Frame, LogHint, Resources, TorchDevice
from gpumon.state.run import RunState

# The longest delay between a cause and a failure that counts as its consequence.
CONSEQUENCE_WINDOW_SECONDS = 30.0
# Before aborting, the C++ runtime prints the CUDA error thrown in a destructor or in NCCL's watchdog.
# The NCCL backend of torch 2.16 logs its reason, and aborts without an exception.
_CUDA_ABORT_PATTERN = r"what\(\):.*(?:CUDA error|NCCL).*|Aborting process on rank \d+ due to .*"
_GLOO_ABORT_PATTERN = r"what\(\):.*gloo.*"
_CUDA_ERROR_PATTERN = (
    r"CUDA|CU(?:BLAS|DNN|SOLVER|SPARSE|FFT)_|NCCL|cuda runtime error|cu(?:blas|DNN) (?:runtime )?error"
)


def is_log(state: RunState) -> bool:
    return state.start is not None and state.start.get("log", False)


class RuleContext:
    def __init__(self, incident: Incident, state: RunState, output: str = "") -> None:
        self.incident, self.state, self.output = incident, state, output
        self.all_incidents: Sequence[Incident] = (incident,)
        self._cache: dict[object, object] = {}
        self.process, self.event = incident.process, incident.event
        self.failure_context: FailureContext = {}
        self.resources: Resources = {}
        if self.event and (self.event["type"] == "exception" or self.event["type"] == "nonfinite"):
            self.failure_context = self.event["scene"] or {}
        if self.event and (self.event["type"] == "exception" or self.event["type"] == "process_end"):
            self.resources = self.event.get("resources") or {}
        self.is_from_log = is_log(state)

    @classmethod
    def create_all(cls, incidents: Sequence[Incident], state: RunState, output: str) -> Iterator[RuleContext]:
        cache: dict[object, object] = {}
        for incident in incidents:
            context = cls(incident, state, output)
            context.all_incidents, context._cache = incidents, cache
            yield context

    def compute_once[T](self, compute: Callable[[RuleContext], T]) -> T:
        """Caches the result of `compute` for the run, so that it is not recomputed for the incident of each rank."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        return cast(T, self._cache[compute])

    @cached_property
    def text(self) -> str:
        if self.incident.text or self.incident.original_kind != "abort":
            return self.incident.text
        # `output` is shared by all processes, so it applies only to a process that used CUDA or gloo.
        message = self.compute_once(_find_cuda_abort_messages) if self.is_cuda_initialised else ""
        return message or (
            self.compute_once(_find_gloo_abort_messages) if self.process and self.process.membership else ""
        )

    @cached_property
    def cuda(self) -> CudaState | None:
        event = self.process.get_latest_event(TorchEvent) if self.process else None
        return event["cuda"] if event else None

    @property
    def is_cuda_initialised(self) -> bool:
        return self.cuda is not None and self.cuda["initialised"]

    @property
    def cuda_devices(self) -> list[TorchDevice]:
        return self.cuda["devices"] if self.cuda else []

    @cached_property
    def signal(self) -> int | None:
        """The signal that ended the process, or that torchrun turned into an exception."""
        match = re.search(r"SignalException: Process \d+ got signal: (\d{1,2})", self.incident.text)
        return int(match[1]) if match else self.incident.signal

    @property
    def is_original_error(self) -> bool:
        """False for a parent without torch that re-raises its worker's error."""
        return self.is_from_log or bool(self.failure_context) or self.incident.original_kind == "abort"

    @property
    def is_device_lost(self) -> bool:
        """False for a parent that re-raises its worker's error, because its own CUDA context is intact or absent."""
        if self.is_from_log:
            return self.has_cuda_text
        return bool(
            self.failure_context.get("device_lost")
            or (self.incident.original_kind == "abort" and self.is_cuda_initialised)
        )

    @property
    def has_cuda_text(self) -> bool:
        return bool(re.search(_CUDA_ERROR_PATTERN, self.text))

    def find_frame(self, pattern: str) -> Frame | None:
        """Returns the innermost frame whose `file:function` matches `pattern`."""
        matching_frames = (
            frame for frame in reversed(self.incident.stack) if re.search(pattern, f"{frame[0]}:{frame[2]}")
        )
        return next(matching_frames, None)

    def get_hints(self, subject: str) -> list[LogHint]:
        """Returns the hints about `subject` from other log lines, such as a warning or the name of the GPU."""
        hints = self.state.start.get("hints", []) if self.state.start else []
        return [hint for hint in hints if hint["subject"] == subject]

    def quote_hint(self, subject: str) -> list[str]:
        return [f"line {hint['log_line']} says: {hint['text'][:200]}" for hint in self.get_hints(subject)[:1]]


def _find_cuda_abort_messages(context: RuleContext) -> str:
    return "\n".join(re.findall(_CUDA_ABORT_PATTERN, context.output))


def _find_gloo_abort_messages(context: RuleContext) -> str:
    return "\n".join(re.findall(_GLOO_ABORT_PATTERN, context.output))
