"""The rebuilt tensors and objects, and the decoding of the tape's values into them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from gpumon_hooks.formats import objects, tape, tensors
from gpumon_hooks.formats.tape_records import (
    AttributesRecord,
    BatchRecord,
    ObjectRecord,
    TapeValue,
    TensorKey,
    TensorsRecord,
    get_tensor_key,
)
from gpumon_replay.bundle.recording import Recording
from gpumon_replay.engine import environment, libraries
from gpumon_replay.engine.checkpoint import Checkpoint
from gpumon_replay.engine.variation import Variation

EXACT, STALE, PLACEHOLDER = "exact", "stale", "placeholder"
_QUALITIES_ASCENDING = (PLACEHOLDER, STALE, EXACT)


class ObjectStore:
    def __init__(
        self,
        recording: Recording,
        devices: environment.Devices,
        variation: Variation,
        on_load: Callable[[TensorKey, str], None],
    ) -> None:
        self.variation = variation
        self._recording, self._devices, self._on_load = recording, devices, on_load
        # A value is a StandIn if the bundle lacks the input's bytes.
        self.tensors: dict[TensorKey, Any] = {}
        self.names: dict[TensorKey, str] = {}
        self.batches: dict[TensorKey, BatchRecord] = {}
        self.outputs: dict[tuple[int, int], list[object]] = {}
        # The intermediate tensors of calls, by autograd node: (serial, call, offset, output).
        self.tensors_by_node: dict[tuple[int, ...], torch.Tensor] = {}
        # The keys of the batch tensors that the current call's arguments derive from.
        self.source_batch_keys: set[TensorKey] = set()
        self.batch_keys_by_call: dict[tuple[int, int], set[TensorKey]] = {}
        self.is_graph_truncated = self.has_placeholder_inputs = False
        self.checkpoint: Checkpoint | None = None
        self._objects: dict[int, object] = {}
        self._pickle_arguments: dict[int, tuple[int, list[TapeValue]]] = {}
        self._quality: dict[TensorKey, str] = {}
        self._used_keys: set[TensorKey] = set()
        self._snapshot = {
            spec[0]: (record["role"], name)
            for record in recording.snapshot_records
            for spec, name in zip(record["specs"], record["names"], strict=True)
            if name is not None
        }

    @property
    def weight_quality(self) -> str:
        """The lowest quality among the weights used so far."""
        qualities = {self._quality.get(key, EXACT) for key in self._used_keys}
        return next((quality for quality in _QUALITIES_ASCENDING if quality in qualities), EXACT)

    def is_placeholder(self, value: TapeValue) -> bool:
        return (key := get_tensor_key(value)) is not None and self._quality.get(key) == PLACEHOLDER

    def load_tensors(self, record: TensorsRecord, step: int) -> None:
        role = record["role"]
        for fields, name in zip(record["specs"], record["names"], strict=True):
            spec = tensors.Spec(*fields)
            if role == tape.RNG:
                assert name is not None, f"the bundle lacks the state of the generator {spec.key}"
                environment.restore_generator(
                    str(spec.key), self._recording.load_tensor(role, name, spec), self._devices
                )
            elif name is not None:
                values = self._recording.load_tensor(role, name, spec)
                if role == tape.INPUT and (transformed := self.variation.transform_input(values)) is not values:
                    values, spec = transformed, spec._replace(shape=transformed.shape, stride=transformed.stride())
                self._store_tensor(role, spec, values, EXACT)
            elif role == tape.INPUT:
                self.tensors[spec.key] = objects.StandIn("an input that had not left the GPU when the job failed")
            elif spec.key in self.tensors or role == tape.DISTRIBUTION:
                continue
            elif spec.key in self._snapshot and self._recording.snapshot is not None:
                quality = EXACT if self._recording.snapshot["step"] == step else STALE
                self._store_tensor(role, spec, self._recording.map_tensor(*self._snapshot[spec.key], spec), quality)
            else:
                self._store_tensor(role, spec, _make_placeholder(spec), PLACEHOLDER)

    def load_object(self, record: ObjectRecord) -> None:
        key, references = record["key"], record["tensors"]
        pickle_entry = self._recording.pickles[record["pickle"]]
        for reference, name in zip(references, pickle_entry["names"], strict=True):
            if name and (tensor_key := get_tensor_key(reference)) is not None:
                self.names[tensor_key] = name
                self._load_from_checkpoint(tensor_key, name)
        if self._pickle_arguments.get(key) != (record["pickle"], references):
            self._pickle_arguments[key] = record["pickle"], references
            used_before = set(self._used_keys)
            try:
                self._objects[key] = _Unpickler(self._recording.read_pickle(record["pickle"]), references, self).load()
            except (Exception, objects.NotStored) as error:
                self._objects[key] = objects.StandIn(f"{pickle_entry['name']} ({type(error).__name__}: {error})")
            if isinstance(self._objects[key], torch.optim.Optimizer):
                self._used_keys = used_before  # An optimizer refers to its parameters without reading them.

    def load_attributes(self, record: AttributesRecord) -> None:
        root = self._objects[record["key"]]
        if isinstance(root, torch.nn.Module):
            modules = objects.list_submodules(root)
            for index, name, value in record["changes"]:
                module = modules[index]
                (module._buffers if name in module._buffers else vars(module))[name] = self.decode(value)

    def decode(self, value: TapeValue) -> Any:
        if not isinstance(value, list):
            return value
        tag, parts = str(value[0]), value[1:]
        if tag in _CONTAINERS:
            return _CONTAINERS[tag]([self.decode(part) for part in parts])
        return _CONSTANTS[tag](*parts) if tag in _CONSTANTS else getattr(self, f"_decode_{tag}")(*parts)

    def _decode_tensor(self, key: TensorKey) -> object:
        self._used_keys.add(key)
        if key in self.batches:
            self.source_batch_keys.add(key)
        return self.tensors[key] if key in self.tensors else objects.StandIn("a tensor that was not recorded")

    def _decode_out(self, serial: int, call: int, index: int) -> object:
        self.source_batch_keys |= self.batch_keys_by_call.get((serial, call), set())
        outputs = self.outputs.get((serial, call), [])
        return outputs[index] if index < len(outputs) else objects.make_failed_result()

    def _decode_linked(self, link: tuple[str, int, int, *tuple[int, ...]], copy: TapeValue) -> object:
        stored_copy = self.decode(copy)
        linked_tensor = self.tensors_by_node.get(tuple(link[1:])) if link[0] == "node" else self.decode(link)
        self.source_batch_keys |= self.batch_keys_by_call.get((link[1], link[2]), set())
        if isinstance(linked_tensor, torch.Tensor) and (
            not isinstance(stored_copy, torch.Tensor) or linked_tensor.shape == stored_copy.shape
        ):
            return linked_tensor
        if not isinstance(stored_copy, torch.Tensor) or not stored_copy.requires_grad:
            self.is_graph_truncated = True
            return stored_copy
        # The truncation matters only if a gradient reaches it: the previous step's loss is often only logged.
        stored_copy.register_hook(lambda _: setattr(self, "is_graph_truncated", True))
        return stored_copy.clone()  # Autograd forbids in-place changes to a leaf.

    def _decode_object(self, key: int) -> object:
        return self._objects[key]

    def _decode_method(self, owner: TapeValue, name: str) -> object:
        return getattr(self.decode(owner), name)

    def _decode_device(self, name: str) -> torch.device:
        return self._devices.map_device(name)

    def _decode_placeholder(self, dtype: str, device: str, *sizes: int) -> torch.Tensor:
        """A bool placeholder replaces the table in a call that only checks indices, whose result is never used."""
        if dtype == "bool":
            return torch.zeros(sizes, dtype=torch.bool, device=self._devices.map_device(device))
        self.has_placeholder_inputs = True
        return torch.ones(sizes, dtype=getattr(torch, dtype), device=self._devices.map_device(device))

    def _decode_array(self, tensor: TapeValue) -> object:
        return self.decode(tensor).cpu().numpy()

    def _decode_generator(self, device: str, state: TapeValue) -> torch.Generator:
        generator = torch.Generator(self._devices.map_device(device))
        return generator if self._devices.changes_type else generator.set_state(self.decode(state).cpu())

    def _decode_instance(self, encoded_class: TapeValue, encoded_fields: TapeValue, encoded_items: TapeValue) -> object:
        instance_class, fields, items = (
            self.decode(encoded_class),
            self.decode(encoded_fields),
            self.decode(encoded_items),
        )
        if not isinstance(instance_class, type) or not isinstance(fields, dict):
            return instance_class if isinstance(instance_class, objects.StandIn) else fields
        if isinstance(items, tuple):
            instance: object = tuple.__new__(instance_class, items)
        else:
            instance = instance_class.__new__(instance_class)  # type: ignore[call-overload]
        if isinstance(items, dict):
            builtin: Any = next(
                base for base in instance_class.__mro__ if base.__module__ in ("builtins", "collections")
            )
            for name, item in items.items():
                builtin.__setitem__(instance, name, item)
        if fields:
            vars(instance).update(fields)
        return instance

    def _load_from_checkpoint(self, key: TensorKey, name: str) -> None:
        """Loads the weight `name` from the checkpoint. The checkpoint's step is unknown, so the weight is stale."""
        if self.checkpoint is None or self._quality.get(key, EXACT) == EXACT:
            return
        if (values := self.checkpoint.find_tensor(name, self.tensors[key].shape)) is not None:
            self.tensors[key].data.copy_(values)
            self._quality[key] = STALE

    def _store_tensor(self, role: str, spec: tensors.Spec, values: torch.Tensor, quality: str) -> None:
        # Optimizers keep their step counters on the host.
        stays_on_host = role == tape.OPTIMIZER_STATE and spec.device == "cpu" and not spec.shape
        device = torch.device("cpu") if stays_on_host else self._devices.map_device(spec.device)
        tensor = self.tensors.get(spec.key)
        if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
            has_overlap = any(stride == 0 and size > 1 for size, stride in zip(spec.shape, spec.stride, strict=True))
            tensor = torch.empty_like(values, device=device)
            if not has_overlap and _get_storage_span(spec) <= 4 * values.numel():
                tensor = torch.empty_strided(spec.shape, spec.stride, dtype=values.dtype, device=device)
            if role == tape.WEIGHTS and spec.requires_grad:
                tensor = torch.nn.Parameter(tensor)
        # Writing through .data keeps the version counter, so that a graph built earlier stays valid.
        tensor.data.copy_(values)
        if tensor.grad_fn is None:
            tensor.requires_grad_(spec.requires_grad)
        self.tensors[spec.key], self._quality[spec.key] = tensor, quality
        if role != tape.DISTRIBUTION:
            self._on_load(spec.key, role)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: list[TapeValue], object_store: ObjectStore) -> None:
        super().__init__(io.BytesIO(data))
        self._references, self._object_store = references, object_store
        self._definitions: list[object] = []

    def load(self) -> object:
        loaded = super().load()
        if isinstance(loaded, torch.nn.Module):
            libraries.register_model(loaded)
        for definition in self._definitions:
            self._object_store.variation.on_unpickled(definition)
        return loaded

    def find_class(self, module: str, name: str) -> object:
        resolved = super().find_class(module, name)
        if module != objects.CLOUDPICKLE or name not in ("_function_setstate", "_class_setstate"):
            return resolved

        def set_state(definition: object, state: object) -> object:
            self._definitions.append(definition)
            return resolved(definition, state)

        return set_state

    def persistent_load(self, persistent_id: int | str) -> object:
        return (
            objects.StandIn(persistent_id)
            if isinstance(persistent_id, str)
            else self._object_store.decode(self._references[persistent_id])
        )


def _get_storage_span(spec: tensors.Spec) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, spec.stride, strict=True))


def _make_placeholder(spec: tensors.Spec) -> torch.Tensor:
    """Returns small positive values, which are valid for weights, scales and variances."""
    values = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")
    if values.is_floating_point() and values.itemsize > 1:
        values.uniform_(0.001, 0.02, generator=torch.Generator().manual_seed(0))
    return values


_CONTAINERS: dict[str, Callable[[list[Any]], object]] = {
    "tuple": tuple,
    "list": list,
    "size": torch.Size,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "slice": lambda items: slice(*items),
}
_CONSTANTS: dict[str, Callable[..., object]] = {
    "float": float,
    "int": int,
    "complex": complex,
    "torch": lambda name: getattr(torch, name),
    "ellipsis": lambda: Ellipsis,
    "missing": objects.StandIn,
}
