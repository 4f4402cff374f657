"""Plays segments record by record, under the inspector."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch

from gpumon_hooks.formats import objects, tape
from gpumon_hooks.formats.tape_records import CallRecord, TapeRecord, TapeSegment, TapeValue, TensorKey
from gpumon_hooks.process.guard import get_message
from gpumon_hooks.training import torch_private
from gpumon_hooks.training.tape.segment import OUTPUT_KINDS
from gpumon_replay.analysis import data
from gpumon_replay.analysis.inspector import Inspector
from gpumon_replay.analysis.locations import Batch, CallContext
from gpumon_replay.bundle.recording import Recording, iterate_links
from gpumon_replay.engine import calls
from gpumon_replay.engine.environment import Devices
from gpumon_replay.engine.object_store import ObjectStore
from gpumon_replay.engine.variation import Variation

_NON_FORWARD_TARGETS = (tape.BACKWARD, tape.STEP, tape.UNSCALE, "method:zero_grad")


class Player:
    def __init__(self, recording: Recording, devices: Devices, inspector: Inspector, variation: Variation) -> None:
        self._recording, self._devices, self._inspector = recording, devices, inspector
        self._autograd_state = calls.AutogradState(devices)
        self._unchecked_tensors: list[tuple[TensorKey, str]] = []
        self.object_store = ObjectStore(
            recording, devices, variation, lambda key, role: self._unchecked_tensors.append((key, role))
        )
        all_records = [segment["records"] for segment in recording.segments.values()]
        # The calls whose intermediate tensors a later record refers to.
        self._linked_calls = {
            (link.serial, link.call_index) for link in iterate_links(all_records) if link.tag == "node"
        }
        # Describes each item that the replay needed and the bundle lacks, in order of use.
        self.missing_items: list[str] = []

    def play_segment(
        self,
        segment: TapeSegment,
        *,
        forward_only: bool = False,
        before_call: Callable[[], None] = lambda: None,
        on_error: Callable[[int, Exception, bool], bool] = lambda *_: False,
    ) -> bool:
        """Returns True if `on_error(call_index, error, raised_in_job)` ended the segment early by returning True."""
        records, call_index = segment["records"], 0
        for index, record in enumerate(records):
            if record["record"] != "call":
                self._load_record(record, segment["step"])
                continue
            target = self._recording.sites[record["site"]]["target"]
            try:
                if not (forward_only and (target in _NON_FORWARD_TARGETS or target.startswith("torch.nn.utils"))):
                    self._play_call(segment["serial"], call_index, record, before_call)
            except objects.NotStored as error:
                self.missing_items += [] if error.is_failed_result else [str(error)]
            except Exception as error:
                if objects.StandIn.__name__ in get_message(error):
                    self.missing_items.append(f"an object that the step needs ({get_message(error)[:200]})")
                elif on_error(call_index, error, _has_raised_in_job(records, index)):
                    return True
            call_index += 1
        return False

    def close(self) -> None:
        self._autograd_state.apply(tape.GRAD)

    def _load_record(self, record: TapeRecord, step: int) -> None:
        if record["record"] == "tensors":
            self.object_store.load_tensors(record, step)
        elif record["record"] == "object":
            self.object_store.load_object(record)
        elif record["record"] == "attributes":
            self.object_store.load_attributes(record)
        elif record["record"] == "batch":
            samples = record["samples"] and self.object_store.variation.transform_samples(record["samples"])
            self.object_store.batches[record["key"]] = {**record, "samples": samples}
        elif record["record"] == "gap":
            self.missing_items.append("the rest of the step, because gpumon's own hooks failed in it")

    def _play_call(self, serial: int, call_index: int, record: CallRecord, before_call: Callable[[], None]) -> None:
        object_store, inspector, site = self.object_store, self._inspector, self._recording.sites[record["site"]]
        self._autograd_state.apply(record["flags"])
        object_store.source_batch_keys = set()
        encoded_args = record["args"]
        if site["target"] == tape.STEP:
            encoded_args = self._drop_placeholder_state(encoded_args)
        args = [object_store.decode(value) for value in encoded_args]
        kwargs = {name: object_store.decode(value) for name, value in (record["kwargs"] or {}).items()}
        call_context = CallContext(site["frames"], self._find_batch())
        for key, role in self._unchecked_tensors:
            data.check_loaded_tensor(
                inspector,
                object_store.tensors[key],
                role,
                object_store.names.get(key),
                object_store.batches.get(key),
                call_context,
            )
        self._unchecked_tensors.clear()
        if site["target"] == "method:zero_grad":
            inspector.nonfinite_loss_origins.clear()
        before_call()
        first_node, is_linked = torch_private.get_next_sequence_number(), (serial, call_index) in self._linked_calls
        with inspector.inspect_call(call_context, keep_outputs=is_linked) as kept_outputs, self._remap_devices():
            result = object_store.variation.run_call(
                site, args, kwargs, functools.partial(calls.invoke_target, site["target"])
            )
        if result is None and args and isinstance(args[0], torch.Tensor):
            result = args[0]
        object_store.outputs[serial, call_index] = [output for _, output in tape.iterate_leaves(result, OUTPUT_KINDS)]
        # A single number, such as a count of tokens, has no rows to trace.
        is_scalar = isinstance(result, torch.Tensor) and not result.dim()
        object_store.batch_keys_by_call[serial, call_index] = set() if is_scalar else object_store.source_batch_keys
        for tensor in kept_outputs:
            if tensor.grad_fn is not None:
                object_store.tensors_by_node[
                    serial, call_index, tensor.grad_fn._sequence_nr() - first_node, tensor.output_nr
                ] = tensor

    def _drop_placeholder_state(self, args: list[TapeValue]) -> list[TapeValue]:
        """Drops the optimizer state in `args` if it has placeholders, since synthetic moments could produce a NaN."""
        optimizer, groups, state = args
        if isinstance(state, list) and any(
            self.object_store.is_placeholder(entry[-1]) for entry in state[1:] if isinstance(entry, list)
        ):
            self.missing_items.append("the optimizer's state")
            return [optimizer, groups, state[:1]]
        return args

    def _find_batch(self) -> Batch | None:
        """Returns the DataLoader batch that the call's arguments derive from, if there is exactly one."""
        records = [self.object_store.batches[key] for key in self.object_store.source_batch_keys]
        sample_lists = {tuple(record["samples"] or ()) for record in records}
        if len(sample_lists) != 1 or () in sample_lists:
            return None
        return Batch(list(*sample_lists), [self.object_store.tensors[record["key"]] for record in records])

    def _remap_devices(self) -> contextlib.AbstractContextManager[object]:
        return self._devices if self._devices.is_remapped else contextlib.nullcontext()


def _has_raised_in_job(records: list[TapeRecord], index: int) -> bool:
    for later_index in range(index + 1, len(records)):
        if records[later_index]["record"] in ("call", "raised"):
            return records[later_index]["record"] == "raised"
    return False
