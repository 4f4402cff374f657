"""Weights from the user's own checkpoint, for a bundle that lacks them."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from gpumon_hooks.formats import tape, tensors


class Checkpoint:
    def __init__(self, path: str) -> None:
        """`path` is a file from torch.save, a safetensors file, or a directory of safetensors shards."""
        checkpoint_path = Path(path)
        if (
            shards := sorted(checkpoint_path.glob("*.safetensors"))
            if checkpoint_path.is_dir()
            else [checkpoint_path] * (checkpoint_path.suffix == ".safetensors")
        ):
            content = {name: tensor for shard in shards for name, tensor in _map_safetensors(shard)}
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        self._by_suffix: dict[str, list[torch.Tensor]] = {}
        for key, tensor in _flatten_tensors(content):
            parts = key.split(".")
            for start in range(len(parts)):
                self._by_suffix.setdefault(".".join(parts[start:]), []).append(tensor)

    def find_tensor(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        """Matches `name` under any prefix, such as "module.". Returns None if two matching tensors differ."""
        matches = [tensor for tensor in self._by_suffix.get(name, ()) if tensor.shape == shape]
        return matches[0] if matches and all(torch.equal(matches[0], other) for other in matches[1:]) else None


def _flatten_tensors(value: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield prefix, value
    elif isinstance(value, Mapping) and depth < tape.MAX_NESTING:
        for key, item in value.items():
            yield from _flatten_tensors(item, f"{prefix}.{key}", depth + 1)


def _map_safetensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    dtypes = {encoding.safetensors: name for name, encoding in tensors.DTYPES.items()}
    with path.open("rb") as file:
        entries, buffer = tensors.read_safetensors_entries(file), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for name, (offset, dtype, shape) in entries.items():
        if element_count := math.prod(shape):
            yield (
                name,
                torch.frombuffer(buffer, dtype=getattr(torch, dtypes[dtype]), count=element_count, offset=offset).view(
                    shape
                ),
            )
