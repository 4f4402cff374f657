"""Decides which steps are sampled, and follows such a step through its modules and its update."""

from __future__ import annotations

import math
import time
import weakref

import torch

from gpumon_hooks.formats import events, mmap_log, tape
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import guarded
from gpumon_hooks.training import numerics, process_state, progress, thread_state
from gpumon_hooks.training.cuda.readout import Readout, ReadoutBuffer
from gpumon_hooks.training.instrumentation import CallContext, Hook
from gpumon_hooks.training.metrics import model_names
from gpumon_hooks.training.metrics.layer_statistics import LayerStatistics
from gpumon_hooks.training.thread_state import ThreadSlot
from gpumon_hooks.training.time_budget import TimeBudget

# A model with more layers is sampled in rotation.
_MAX_LAYERS = 1000
_MAX_OUTERMOST_CALLS = _MAX_OPTIMIZERS = 64
_ROWS_PER_EVENT = 200
_MIN_INTERVAL_SECONDS, _SECONDS_PER_ROW = 0.2, 0.002
# Host timers do not include the time that a device spends on the sampling reductions.
_DEVICE_ELEMENTS_PER_SECOND = 1e10
# If the gradient norm has grown by this factor since the last sample, a failure is likely, so the next sample may
# exceed the time budget.
_NORM_GROWTH_THRESHOLD, _BORROWED_SECONDS = 10.0, 0.5

# The sample of this thread's current step, if that step is sampled.
_sample_slot: ThreadSlot[LayerSample] = ThreadSlot()


class _SamplerState(process_state.ProcessState):
    def reset(self) -> None:
        self.budget = TimeBudget(share=0.002, advance=0.02)
        self.readout_buffer = ReadoutBuffer()
        self.next_sample_time, self.borrowed_seconds, self.rotation = 0.0, 0.0, 0
        # The norm at the last sample, keyed by the optimizer's id: a GAN's two norms may differ widely.
        self.gradient_norms: dict[int, float] = {}
        self.pending: tuple[LayerSample, Readout] | None = None


_state = _SamplerState()


class LayerSample:
    # The hook on Module.__call__, which receives nested calls only during a sampled forward pass.
    module_hook: Hook | None = None

    def __init__(self) -> None:
        self.step = progress.state.counters[mmap_log.STEP]
        self.statistics: list[tuple[model_names.Layer, str, LayerStatistics]] = []
        self.outermost_call_count = 0
        self.is_in_forward = False
        self._rotation = _state.rotation
        self._known_ids: set[int] = set()
        self._unsampled_layers: dict[int, model_names.Layer] = {}
        self._updating: list[tuple[weakref.ref[torch.nn.Module], LayerStatistics]] = []
        self._find_layers()

    def enter(self, module: torch.nn.Module) -> None:
        self.outermost_call_count += 1
        if id(module) not in self._known_ids and model_names.register_model(module):
            self._find_layers()

    def claim_layer(self, module: torch.nn.Module) -> model_names.Layer | None:
        """A module that is called many times in a step is sampled at its first call."""
        return self._unsampled_layers.pop(id(module), None)

    def add(self, layer: model_names.Layer, role: str, tensors: list[torch.Tensor]) -> LayerStatistics | None:
        if not (parts := numerics.get_dense_parts(tensors)):
            return None
        self.statistics.append((layer, role, statistics := LayerStatistics(parts)))
        if parts[0].is_cuda:
            _state.budget.charge(statistics.element_count / _DEVICE_ELEMENTS_PER_SECOND)
        return statistics

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        updated_ids = set(map(id, numerics.get_weights(optimizer)))
        # A fused optimizer is handed gradients that GradScaler has not unscaled.
        are_scaled = vars(optimizer).get("grad_scale") is not None
        for module, layer in self._select_rotation(model_names.list_layers()):
            weights = model_names.get_own_weights(module)
            if not updated_ids.intersection(map(id, weights)):
                continue
            gradients = [weight.grad for weight in weights if weight.grad is not None and not are_scaled]
            self.add(layer, events.GRADIENT, gradients)
            if statistics := self.add(layer, events.WEIGHT, weights):
                statistics.before_update(numerics.get_dense_parts(weights))
                self._updating.append((weakref.ref(module), statistics))

    def after_update(self) -> None:
        for reference, statistics in self._updating:
            module = reference()
            statistics.after_update(
                [] if module is None else numerics.get_dense_parts(model_names.get_own_weights(module))
            )

    def _find_layers(self) -> None:
        layers = model_names.list_layers()
        self._unsampled_layers |= {
            id(module): layer for module, layer in self._select_rotation(layers) if id(module) not in self._known_ids
        }
        self._known_ids.update(id(module) for module, _ in layers)

    def _select_rotation[T](self, layers: list[T]) -> list[T]:
        start = self._rotation % (math.ceil(len(layers) / _MAX_LAYERS) or 1) * _MAX_LAYERS
        return layers[start : start + _MAX_LAYERS]


class _LayerCall(CallContext):
    def __init__(self, sample: LayerSample, layer: model_names.Layer | None, is_outermost: bool) -> None:
        self._sample, self._layer, self._is_outermost = sample, layer, is_outermost

    def on_exit(self, result: object, error: BaseException | None) -> None:
        if self._is_outermost:
            _set_nested_calls(self._sample, False)
        if self._layer is not None and error is None and thread_state.are_tensors_real():
            with _state.budget.measure_cost():
                # Only the first floating-point output is sampled. Later ones are mostly states, caches and masks.
                outputs = (
                    tensor for _, tensor in tape.iterate_leaves(result, torch.Tensor) if tensor.is_floating_point()
                )
                first = next(outputs, None)
                self._sample.add(self._layer, events.ACTIVATION, [] if first is None else [first])


def handle_outermost_call(module: torch.nn.Module) -> CallContext | None:
    sample = _sample_slot.local.value
    if (sample is None and time.monotonic() < _state.next_sample_time) or not torch.is_grad_enabled():
        return None
    if (
        sample is not None and sample.outermost_call_count >= _MAX_OUTERMOST_CALLS
    ) or not thread_state.are_tensors_real():
        return None
    if sample is None and not _state.budget.can_afford(-_state.borrowed_seconds):
        _state.next_sample_time = time.monotonic() + _MIN_INTERVAL_SECONDS
        return None
    with _state.budget.measure_cost():
        sample = _sample_slot.local.value = sample or LayerSample()
        sample.enter(module)
    _set_nested_calls(sample, True)
    return _LayerCall(sample, sample.claim_layer(module), is_outermost=True)


def handle_nested_call(module: torch.nn.Module) -> CallContext | None:
    sample = _sample_slot.local.value
    layer = sample.claim_layer(module) if sample is not None and sample.is_in_forward else None
    return None if sample is None or layer is None else _LayerCall(sample, layer, is_outermost=False)


@guarded
def before_update(optimizer: torch.optim.Optimizer, gradient_norm: float | None, is_failing: bool) -> None:
    """A failing step is sampled synchronously, regardless of the time budget."""
    sample = _sample_slot.local.value
    norms = _state.gradient_norms
    if len(norms) > _MAX_OPTIMIZERS:
        norms.clear()
    if sample is None and not is_failing:
        if gradient_norm and gradient_norm > _NORM_GROWTH_THRESHOLD * norms.setdefault(id(optimizer), gradient_norm):
            _state.next_sample_time, _state.borrowed_seconds = 0.0, _BORROWED_SECONDS
            norms[id(optimizer)] = gradient_norm  # The sample may be taken in another optimizer's step.
        return
    norms[id(optimizer)] = gradient_norm or math.inf
    with _state.budget.measure_cost():
        sample = _sample_slot.local.value = sample or LayerSample()
        sample.before_update(optimizer)
        if is_failing:
            _start_readout(sample, wait=True)


def after_update() -> None:
    if (sample := _sample_slot.local.value) is not None:
        with _state.budget.measure_cost():
            _sample_slot.local.value = None
            sample.after_update()
            _start_readout(sample, wait=False)
    elif _state.pending is not None:
        flush()


def flush() -> None:
    if _state.pending is None or (values := _state.pending[1].get_values()) is None:
        return
    (sample, _), _state.pending = _state.pending, None
    remaining, by_model = iter(values), dict[str, list[object]]()
    for layer, role, statistics in sample.statistics:
        by_model.setdefault(layer.model, []).append(
            (layer.name[-300:], layer.kind[:100], role, *statistics.build_row(remaining))
        )
    for model, rows in by_model.items():
        for start in range(0, len(rows), _ROWS_PER_EVENT):
            channel.offer("layers", model=model, step=sample.step, rows=rows[start : start + _ROWS_PER_EVENT])


def _start_readout(sample: LayerSample, wait: bool) -> None:
    _sample_slot.local.value = None
    _state.rotation += 1
    _state.next_sample_time = time.monotonic() + max(_MIN_INTERVAL_SECONDS, len(sample.statistics) * _SECONDS_PER_ROW)
    _state.borrowed_seconds = 0.0
    flush()
    scalars = [scalar for _, _, statistics in sample.statistics for scalar in statistics.scalars]
    _state.pending = sample, Readout(scalars, _state.readout_buffer, wait)
    flush()


def _set_nested_calls(sample: LayerSample, is_enabled: bool) -> None:
    sample.is_in_forward = is_enabled
    if LayerSample.module_hook is not None:
        LayerSample.module_hook.nested_calls = is_enabled
