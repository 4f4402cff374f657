"""Handlers for DataLoader. They track the samples in each batch, and the sample that is being fetched."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpumon_hooks.formats import mmap_log, tape
from gpumon_hooks.process import native_crash
from gpumon_hooks.process.channel import channel
from gpumon_hooks.training import progress, thread_state, torch_private
from gpumon_hooks.training.handlers.calls import UnrecordedCall, enter_opaque_call
from gpumon_hooks.training.instrumentation import CallContext
from gpumon_hooks.training.tape import batches, inference
from gpumon_hooks.training.tape import recorder as recorders

_MAX_REQUESTS = 4096


class _LoaderState:
    """Lives as long as the process. A forked child inherits it together with the iterators."""

    def __init__(self) -> None:
        # For each iterator, the sample indices that it has requested and not yet yielded, keyed by request index.
        self.requests: weakref.WeakKeyDictionary[_BaseDataLoaderIter, dict[int, object]] = weakref.WeakKeyDictionary()
        self.is_worker = False


_state = _LoaderState()


class _IndexRequest(CallContext):
    def __init__(self, iterator: _BaseDataLoaderIter) -> None:
        self._iterator = iterator

    def on_exit(self, result: object, error: BaseException | None) -> None:
        if error is None:
            requests = _state.requests.setdefault(self._iterator, {})
            request_index = getattr(self._iterator, "_send_idx", 0)  # Without workers there is one request at a time.
            requests[request_index] = result
            requests.pop(request_index - _MAX_REQUESTS, None)


def handle_next_index(iterator: _BaseDataLoaderIter) -> CallContext | None:
    # Batches can be matched with their requests only for a map-style dataset that is loaded in order.
    is_in_order = getattr(iterator, "_in_order", True) and iterator._dataset_kind == torch.utils.data._DatasetKind.Map
    return _IndexRequest(iterator) if is_in_order else None


def handle_reset(iterator: _BaseDataLoaderIter) -> None:
    _state.requests.pop(iterator, None)


class _NextBatchCall(UnrecordedCall):
    def __init__(self, iterator: _BaseDataLoaderIter) -> None:
        super().__init__(mmap_log.LOADING)
        self._iterator = iterator

    def finish(self, result: object, error: BaseException | None) -> None:
        super().finish(result, error)
        if error is None and torch_private.cuda_state["_initialized"]:
            inference.handle_batch()
        progress.state.batch_count += error is None
        request_index = getattr(self._iterator, "_rcvd_idx", 1) - 1
        samples = _convert_to_indices(_state.requests.get(self._iterator, {}).pop(request_index, None))
        for field, tensor in tape.iterate_leaves(result, torch.Tensor):
            batches.set_origin(tensor, field, samples)


def handle_next_batch(iterator: _BaseDataLoaderIter) -> CallContext:
    progress.map_to_file()
    return _NextBatchCall(iterator)


def _convert_to_indices(request: object) -> list[int] | None:
    if type(request) is list and all(type(index) is int for index in request):
        return request
    try:
        return [operator.index(index) for index in request] if isinstance(request, list) else None
    except TypeError:
        return None


class _TrackedIndices(list[object]):
    """A batch's indices. Iteration writes each index to the progress file just before the dataset loads that sample."""

    def __iter__(self) -> Iterator[object]:
        counters = progress.state.counters
        for index in super().__iter__():
            counters[mmap_log.SAMPLE] = index if type(index) is int and 0 <= index < 1 << 62 else mmap_log.NO_SAMPLE
            yield index
        counters[mmap_log.SAMPLE] = mmap_log.NO_SAMPLE


def handle_fetch(fetcher: Any, indices: object) -> CallContext | None:
    # A dataset with its own __getitems__ is handed the list itself, and may depend on its exact type.
    dataset = fetcher.dataset
    while type(dataset) is torch.utils.data.Subset:
        dataset = dataset.dataset
    progress.state.counters[mmap_log.SAMPLE] = mmap_log.NO_SAMPLE
    progress.state.counters[mmap_log.HEARTBEAT] += 1
    if type(indices) is not list or not fetcher.auto_collation or hasattr(type(dataset), "__getitems__"):
        return None
    call = _FetchCall()
    call.arguments = fetcher, _TrackedIndices(indices)
    return call


class _FetchCall(CallContext):
    def on_exit(self, result: object, error: BaseException | None) -> None:
        if error is None:
            progress.state.counters[mmap_log.SAMPLE] = mmap_log.NO_SAMPLE


def handle_worker_loop(worker_id: int) -> None:
    """Disables the handlers for the life of the worker: its transforms may be modules, but it never trains."""
    enter_opaque_call()
    register_worker(worker_id)
    native_crash.disable_dump()


def register_worker(worker_id: int) -> None:
    _state.is_worker = True
    recorders.stop_recording()
    progress.map_to_file()
    thread_state.thread.timer.enter(mmap_log.LOADING)
    channel.send("process_role", role=f"DataLoader worker {worker_id}")


def handle_fetcher_init() -> None:
    """Runs after torch has installed the worker's own signal handlers."""
    if _state.is_worker and thread_state.thread.is_in_call:
        native_crash.enable_dump()
