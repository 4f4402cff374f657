"""One segment of the tape: the calls of a step, their inputs, and the weights that they use."""

from __future__ import annotations

import bisect
import functools
import marshal
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gpumon_hooks.formats import mmap_log, tape
from gpumon_hooks.settings import config
from gpumon_hooks.training import numerics, torch_private
from gpumon_hooks.training.cuda.staging import Staging
from gpumon_hooks.training.tape import batches, call_cache, object_cache, rng, store, values, weights
from gpumon_hooks.training.tape.sites import Site
from gpumon_hooks.training.tape.values import Reference

MAX_CALLS = 20_000
MAX_BYTES = 256 << 20
# The limits on the total size of the weights that are copied in every step, and on one parameter of a distribution.
SMALL_WEIGHTS_BYTES, _MAX_PARAMETER_BYTES = 768 << 10, 256 << 10
_SMALL_INPUT_BYTES, _LARGE_INPUT_BYTES = 4 << 10, 64 << 10

OUTPUT_KINDS = (torch.Tensor, torch.distributions.Distribution)
_Tensor = torch.Tensor

# A segment's serial and its call count.
type Position = tuple[int, int]


class Segment:
    def __init__(self, log: mmap_log.Log, staging: Staging, serial: int, step: int, earlier: Sequence[Segment]) -> None:
        self.log, self.staging, self.serial, self.step = log, staging, serial, step
        self.call_count = self.input_count = 0
        self.is_full = False
        # See inference.py: floating-point inputs of calls without gradients are recorded by shape only.
        self.is_indices_only = self.has_placeholders = False
        # Whether an unrecorded call has run since the last recorded one. It may have drawn random numbers.
        self.has_unrecorded_call = True
        self.is_caching = call_cache.is_caching_segment(serial)
        # The cached call of the last recorded call.
        self.cached_call: call_cache.CachedCall = (
            earlier[-1].cached_call if earlier else call_cache.create_initial_call()
        )
        # Groups that were too large to copy here.
        self.large_groups: list[weights.Group] = []
        self.earlier = earlier
        # The tape reference of each tensor or distribution that this segment has seen, keyed by its id.
        self.references: dict[int, tuple[weakref.ref[object], Reference]] = {}
        self._objects: dict[int, tuple[object_cache.ObjectEntry, Reference]] = {}
        # Inputs that are not copied again while they are unchanged: a weak reference, the version, and the copy's
        # reference.
        self._large_copies: dict[int, tuple[weakref.ref[torch.Tensor], int, Reference]] = {}
        self._copied_weight_bytes = 0
        self._non_torch_rng = b"", b""
        self._has_cuda_rng = False
        # For each module call, the first autograd sequence number that it could use, and its call index.
        self._first_nodes: list[int] = []
        self._node_calls: list[int] = []

    def add_call(
        self,
        site: Site,
        function: object,
        args: Sequence[object],
        kwargs: dict[str, object] | None,
        guard_builder: call_cache.GuardBuilder | None,
    ) -> call_cache.CachedCall:
        """Encodes a call that matched no cached call.

        `function` is the function that the mode received, or a handler's target.
        """
        if self.has_unrecorded_call:
            self._write_torch_rng()
        is_anonymous = site.target is tape.CALL and function is not tape.CALL
        encoded = values.encode_all((function, *args) if is_anonymous else args, self, -1)
        encoded_kwargs = {name: values.encode(value, self) for name, value in kwargs.items()} if kwargs else None
        flags = values.get_autocast_flags() if torch_private.is_any_autocast_enabled() else torch.is_grad_enabled()
        record = "call", site.id, flags, encoded, encoded_kwargs
        self.log.append_encoded(data := marshal.dumps(record, 2))
        cached_call = self.cached_call.successor = call_cache.get_cached_call(site, self.call_count, guard_builder)
        self.call_count, self.cached_call = self.call_count + 1, cached_call
        self._update_is_full()
        if guard_builder is not None and not self.is_full:
            guard_builder.compile_into(cached_call, args, kwargs, record, data)
        return cached_call

    def prepare_opaque_call(self) -> None:
        """Saves the RNG states and the autograd sequence number before a call whose ops the tape does not record."""
        if (states := rng.read_non_torch_states()) != self._non_torch_rng:
            for name, state, previous_state in zip(rng.NON_TORCH_GENERATORS, states, self._non_torch_rng, strict=True):
                if state and state != previous_state:
                    self._write_rng(name, state)
            self._non_torch_rng = states
        self.has_unrecorded_call |= not self._has_cuda_rng and torch_private.cuda_state["_initialized"]
        self._first_nodes.append(torch_private.get_next_sequence_number())
        self._node_calls.append(self.call_count)

    def add_outputs(self, call_index: int, result: object, first_argument: object = None) -> None:
        # __setitem__ returns nothing, yet may put its tensor into the graph.
        result = first_argument if result is None and type(first_argument) is _Tensor else result
        if type(result) is _Tensor:
            # An input that is returned unchanged stays an input, since NumPy may still write to it.
            if result is not first_argument or result.requires_grad:
                self.references[id(result)] = weakref.ref(result), ("out", None, call_index, 0)
        elif result is not None:
            for index, (_, output_item) in enumerate(tape.iterate_leaves(result, OUTPUT_KINDS)):
                self.references[id(output_item)] = weakref.ref(output_item), ("out", None, call_index, index)

    def get_position(self) -> Position | None:
        """The result stays the same until the job makes a call that could change a tensor."""
        return None if self.has_unrecorded_call else (self.serial, self.call_count)

    def get_absolute_reference(self, value: object) -> Reference | None:
        """Returns the reference of `value` in the form that is valid outside this segment."""
        reference = self.get_reference(value)
        return reference and tape.expand_reference(reference, self.serial)

    def get_reference(self, value: object) -> Reference | None:
        entry = self.references.get(id(value))
        return entry[1] if entry is not None and entry[0]() is value else None

    def forget_tensor(self, tensor: object) -> None:
        """Makes the next use copy `tensor` again, because it may be modified where the tape cannot see it."""
        if isinstance(tensor, torch.Tensor) and not tensor.requires_grad:
            self.references.pop(id(tensor), None)
            self._large_copies.pop(id(tensor), None)

    def forget_objects(self) -> None:
        """Called after weights were loaded or moved. Each object is written again at its next use."""
        self._objects.clear()

    def list_outdated_objects(self) -> list[str]:
        return [object_entry.name for object_entry, _ in self._objects.values() if object_entry.is_outdated()]

    def find_tensor(self, tensor: torch.Tensor) -> Reference:
        return self.get_reference(tensor) or self.add_tensor(tensor)

    def add_tensor(self, tensor: torch.Tensor) -> Reference:
        """Adds a tensor that no call in this segment produced."""
        if type(tensor) not in numerics.PLAIN_TENSORS:
            return "missing", f"a {type(tensor).__name__}"
        if type(tensor) is torch.nn.Parameter and config.stores_replay_state:
            self._add_group(weights.get_single_group(tensor))
            return self.get_reference(tensor) or ("missing", "a parameter that is sharded, sparse or quantised")
        node = tensor.grad_fn
        if node is None:
            return self._add_input(tensor)
        if not config.stores_replay_state:
            return "missing", "an activation"
        for segment in reversed((*self.earlier, self)):
            if reference := segment.get_absolute_reference(tensor) or segment._get_node_reference(
                node, tensor.output_nr
            ):
                return "linked", reference, self._add_input(tensor)
        return self._add_input(tensor)

    def add_object(self, value: object) -> Reference:
        cached = self._objects.get(id(value))
        if cached is not None and cached[0].subject is not None and cached[0].subject() is value:
            return cached[1]
        object_entry = object_cache.get_entry(value)
        if object_entry.pickle is None:
            return "missing", f"{object_entry.name} ({object_entry.failure})"
        for group in object_entry.get_current_groups():
            group.declare(self.log, None) if object_entry.is_optimizer else self._add_group(group)
        self.log.append_encoded(object_entry.encode_record(self))
        if changes := object_entry.take_changes():
            encoded = [(module, name, values.encode(item, self)) for module, name, item in changes]
            self.log.append(("attributes", object_entry.key, encoded))
        self._objects[id(value)] = object_entry, object_entry.reference
        return object_entry.reference

    def add_optimizer_state(self, optimizer: torch.optim.Optimizer) -> tuple[values.Encoded, values.Encoded]:
        """Writes the state's tensors, and returns the encoded group settings and state."""
        self.add_object(optimizer)
        cached = self._objects.get(id(optimizer))
        state = (cached[0] if cached else object_cache.get_entry(optimizer)).optimizer_state
        group, layout = state.encode_state(optimizer)
        self._add_group(group)
        return state.encode_settings(optimizer, self), layout

    def add_distribution(self, name: str, site: int, parameters: dict[str, torch.Tensor]) -> None:
        keys = {}
        for parameter, tensor in parameters.items():
            form = store.get_form(tensor)
            if form is not None and form.nbytes <= _MAX_PARAMETER_BYTES:
                self.input_count += 1
                keys[parameter] = -self.input_count
                form.write(self.log, self.staging, tape.DISTRIBUTION, -self.input_count, tensor)
        self.log.append(("distribution", name, site, keys))

    def _add_input(self, tensor: torch.Tensor) -> Reference:
        tensor_id = id(tensor)
        if tensor_id in self._large_copies:
            weak_reference, version, copy = self._large_copies[tensor_id]
            if weak_reference() is tensor and version == tensor._version and _has_no_alias(tensor):
                return copy
        if (form := store.get_form(tensor)) is None:
            return "missing", f"a {tensor.layout} tensor of {tensor.dtype} whose memory cannot be read"
        if self.is_indices_only and tensor.is_floating_point() and tensor.dim() and not torch.is_grad_enabled():
            self.has_placeholders = True
            return values.make_placeholder(tensor, tensor.dtype)
        if form.nbytes > MAX_BYTES:
            return "missing", f"an input of more than {MAX_BYTES >> 20} MiB"
        if is_trainable := form.requires_grad and tensor.grad_fn is None:
            reference = weights.register_tensor(tensor)[1]
        else:
            self.input_count += 1
            reference = "tensor", -self.input_count
        form.write(self.log, self.staging, tape.INPUT, reference[1], tensor)
        if origin := batches.get_origin(tensor_id):
            self.log.append(("batch", reference[1], origin.field, origin.samples))
        # Only torch writes to device memory, and the tape sees torch's calls.
        if is_trainable or form.on_device:
            self.references[tensor_id] = weakref.ref(tensor), reference
        if form.nbytes > _SMALL_INPUT_BYTES:
            self._update_is_full()
            if form.nbytes > _LARGE_INPUT_BYTES and not (form.requires_grad or tensor.is_inference()):
                self._large_copies[tensor_id] = weakref.ref(tensor), tensor._version, reference
        return reference

    def _update_is_full(self) -> None:
        self.is_full = self.call_count >= MAX_CALLS or self.log.length + self.staging.used >= MAX_BYTES

    def _add_group(self, group: weights.Group) -> None:
        total = self._copied_weight_bytes + group.nbytes
        if group.is_small and total <= min(SMALL_WEIGHTS_BYTES, config.max_weight_bytes):
            self._copied_weight_bytes = total
            group.write(self.log, self.staging)
        else:
            group.declare(self.log, tape.LARGE)
            self.large_groups.append(group)
        self.references.update(group.references)

    def _get_node_reference(self, node: Any, output_index: int) -> Reference | None:
        """Finds a tensor that left a module through a hook, an attribute or an auxiliary loss."""
        sequence_number = node._sequence_nr()
        index = bisect.bisect_right(self._first_nodes, sequence_number) - 1
        if index < 0:
            return None
        return "node", self.serial, self._node_calls[index], sequence_number - self._first_nodes[index], output_index

    def _write_torch_rng(self) -> None:
        self.has_unrecorded_call = False
        if not config.stores_replay_state:  # Nothing will be replayed.
            return
        for name, state in rng.read_torch_states().items():
            self._has_cuda_rng |= name != "cpu"
            self._write_rng(name, store.view_memory(state.data_ptr(), state.nbytes))

    def _write_rng(self, name: str, state: bytes | memoryview) -> None:
        self.log.append_with_bytes(_encode_rng_record(name, len(state)), (state,), len(state))


@functools.cache
def _encode_rng_record(name: str, nbytes: int) -> bytes:
    return marshal.dumps(("tensors", tape.RNG, ((name, "uint8", (nbytes,), (1,), "cpu", False),), tape.INLINE), 2)


def _has_no_alias(tensor: torch.Tensor) -> bool:
    """Memory that NumPy can write to is never resizable. Nor is a worker's batch, which nothing else holds."""
    storage = tensor.untyped_storage()
    return storage.resizable() or (storage.is_shared() and batches.get_origin(id(tensor)) is not None)
