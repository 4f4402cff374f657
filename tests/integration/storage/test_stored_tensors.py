"""The monitor decodes stored tensors as torch does. Importing torch is too slow for the unit tier."""

import pytest
import torch

from gpumon.storage.bundle.tensor_values import StoredTensor
from gpumon_hooks.formats import tensors


@pytest.mark.parametrize("dtype", tensors.DTYPES)
def test_stored_tensors_read_as_torch_reads_them(tmp_path, dtype):
    noise = torch.randint(2 if dtype == "bool" else 256, (1 << 16,), generator=torch.Generator().manual_seed(0))
    data = noise.to(torch.uint8)
    expected = data.view(getattr(torch, dtype)).tolist()
    (tmp_path / "data").write_bytes(b"..." + bytes(data.tolist()))
    spec = tensors.Spec(0, dtype, [len(expected)], *[None] * (len(tensors.Spec._fields) - 3))
    stored = StoredTensor(tmp_path / "data", 3, spec, "input", 0, True)
    nonfinite_indices = [index for index, value in enumerate(expected) if value - value != 0]
    assert repr(stored.read_values(5, 1 << 20)) == repr(expected[5:])
    assert stored.nonfinite == (len(nonfinite_indices), nonfinite_indices[0] if nonfinite_indices else None)
