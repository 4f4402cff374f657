"""Handlers for torch.distributions. They record the parameters on the tape, and send a summary to the monitor."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

import torch
from torch.distributions import Distribution

from gpumon_hooks.formats import events, frames, mmap_log, tape
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import guarded
from gpumon_hooks.settings import config
from gpumon_hooks.training import numerics, process_state, progress, thread_state
from gpumon_hooks.training.cuda.readout import Readout
from gpumon_hooks.training.finite_check import update_check
from gpumon_hooks.training.handlers.calls import RecordedCall
from gpumon_hooks.training.instrumentation import CALLER_DEPTH, CallContext, instrument
from gpumon_hooks.training.metrics import entropy
from gpumon_hooks.training.tape import sites
from gpumon_hooks.training.tape.recorder import recorder_slot

_METHODS = ("sample", "rsample", "log_prob", "entropy")
_SUMMARY_INTERVAL_SECONDS, _ASLEEP_INTERVAL_SECONDS = 0.5, 0.05
_ENTROPY = "_entropy"
_STATISTICS = ("min", "mean", "max")


class _DistributionState(process_state.ProcessState):
    def __init__(self) -> None:
        super().__init__()
        # A forked child inherits the instrumentation, so `reset` keeps these.
        self.instrumented_classes: set[type] = {Distribution}
        # The time of the last summary, keyed by site id.
        self.summary_times: dict[int, float] = {}
        # While the recorder sleeps, instances of each class are skipped until this time.
        self.skip_until: dict[type, float] = {}

    def reset(self) -> None:
        # The event fields, parameter names and readout of each summary whose copy from the device is in progress.
        self.pending: deque[tuple[dict[str, object], list[str], Readout]] = deque(maxlen=64)


_state = _DistributionState()


class _ConstructorCall(RecordedCall):
    def __init__(self, distribution: Distribution) -> None:
        RecordedCall.__init__(self)
        self._distribution = distribution

    def finish(self, result: object, error: BaseException | None) -> None:
        RecordedCall.finish(self, self._distribution, error)


def handle_init(
    distribution: Distribution, batch_shape: torch.Size, event_shape: torch.Size, validate: bool | None
) -> CallContext | None:
    """Handles Distribution.__init__, which every distribution calls after it has set its parameters."""
    recorder = recorder_slot.local.value
    is_asleep = recorder is None or not recorder.is_awake
    if (
        is_asleep and time.monotonic() < _state.skip_until.get(type(distribution), 0)
    ) or not thread_state.are_tensors_real():
        return None
    if is_asleep:  # Even finding the call site is too slow for every action of a rollout.
        _state.skip_until[type(distribution)] = time.monotonic() + _ASLEEP_INTERVAL_SECONDS
    if type(distribution) not in _state.instrumented_classes:
        guarded(_instrument_methods)(type(distribution))
    call = None
    if not thread_state.thread.is_in_call and config.records_calls:
        validate = distribution._validate_args if validate is None else validate
        call = _ConstructorCall(distribution).record(
            tape.BUILD_DISTRIBUTION, (distribution, batch_shape, event_shape, validate)
        )
    _record_parameters(distribution, call.cached_call.site if call and call.segment else None)
    return call


def get_parameters(distribution: Distribution) -> dict[str, torch.Tensor]:
    """Reads `__dict__`, because attribute access would compute a lazy parameter."""
    attributes = vars(distribution).items()
    return {name: value for name, value in attributes if name[0] != "_" and isinstance(value, torch.Tensor)}


def flush() -> None:
    while _state.pending and (numbers := _state.pending[0][2].get_values()) is not None:
        fields, names, _ = _state.pending.popleft()
        remaining = iter(map(events.number, numbers))
        parameters = {name: {statistic: next(remaining) for statistic in _STATISTICS} for name in names}
        channel.offer("distribution", entropy=parameters.pop(_ENTROPY, None), parameters=parameters, **fields)


def reset_instrumented_classes() -> None:
    """A detach has removed the instrumentation of their methods."""
    _state.instrumented_classes.intersection_update({Distribution})


@guarded
def _record_parameters(distribution: Distribution, site: sites.Site | None) -> None:
    parameters, recorder = get_parameters(distribution), recorder_slot.local.value
    if not parameters:
        return
    name, site = type(distribution).__name__, site or sites.find_site(tape.BUILD_DISTRIBUTION, CALLER_DEPTH + 2)
    if recorder is not None and recorder.segment is not None and not recorder.segment.is_full:
        recorder.segment.add_distribution(name, site.id, parameters)
    now = time.monotonic()
    if now - _state.summary_times.get(site.id, -_SUMMARY_INTERVAL_SECONDS) < _SUMMARY_INTERVAL_SECONDS:
        return
    _state.summary_times[site.id] = now
    dense_parameters = {
        label: part.detach() for label, value in parameters.items() for part in numerics.get_dense_parts([value])
    }
    if dense_parameters and (entropies := entropy.compute_entropy(distribution)) is not None:
        dense_parameters[_ENTROPY] = entropies
    scalars = [number for part in dense_parameters.values() for number in (part.min(), part.mean(), part.max())]
    fields: dict[str, object] = {
        "name": name,
        "frames": [frame[:3] for frame in site.frames],
        "step": progress.state.counters[mmap_log.STEP],
    }
    _state.pending.append(
        (fields, list(dense_parameters), Readout(scalars, update_check.get_current_check().readout_buffer, wait=False))
    )
    flush()


def _instrument_methods(distribution_class: type) -> None:
    """Makes each method one tape entry instead of a dozen.

    It runs on first use, since a job uses few of the 40 classes.
    """
    if not config.records_calls:
        return
    for base in set(distribution_class.__mro__) - _state.instrumented_classes:
        _state.instrumented_classes.add(base)
        for name in _METHODS:
            method = vars(base).get(name)
            if method is not None and frames.get_owner(method.__code__.co_filename) == frames.TORCH:
                instrument(method, _create_method_handler(name))


def _create_method_handler(name: str) -> Callable[..., CallContext | None]:
    target = f"method:{name}"

    def handle_method(distribution: Distribution, *args: object) -> CallContext | None:
        recorder = recorder_slot.local.value
        if recorder is None or not recorder.is_awake:
            return None
        # If a subclass's method called this one through super(), its ops are recorded individually.
        if frames.TORCH is not sites.owners[getattr(type(distribution), name).__code__.co_filename]:
            return None
        return RecordedCall().record(target, (distribution, *args))

    return handle_method
