"""The CUDA operations that the hooks need. None of them initialises CUDA."""

from __future__ import annotations

import threading
import time

import torch

from gpumon_hooks.training import torch_private

READY, BUSY, LOST = "ready", "busy", "lost"

_TIMEOUT_SECONDS = 5.0
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every context.


def is_capturing() -> bool:
    if not torch.cuda.is_initialized():
        return False
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        return False  # The context has failed. The job's own CUDA call must be the one that raises the error.


def pin_memory(address: int, nbytes: int, device: torch.device) -> bool:
    """Page-locks the memory at `address`, so that devices can copy into it asynchronously. Returns True on success."""
    results = []

    def register_memory() -> None:
        # Without a device of its own, a new thread would create a context on device 0.
        torch.cuda.set_device(device)
        results.append(int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE)))

    # A CUDA error stays pending on the thread that caused it, where the job's next kernel launch would raise it.
    helper = threading.Thread(target=register_memory, name="gpumon")
    helper.start()
    helper.join()
    return results == [0]


def wait_for_devices() -> str:
    """Returns READY, BUSY or LOST.

    The wait has a timeout, since a device may be blocked in a collective with a dead rank.
    """
    if not torch.cuda.is_initialized():
        return READY
    if is_capturing():
        return BUSY
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        streams = [torch.cuda.current_stream(index) for index in get_active_devices()]
        while not all(stream.query() for stream in streams):
            if time.monotonic() > deadline:
                return BUSY
            time.sleep(0.001)
    except RuntimeError:
        return LOST
    return READY


def get_active_devices() -> list[int]:
    """Returns the indices of the devices that have a context. Querying any other device would create one on it."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch_private.has_cuda_context(index)]
