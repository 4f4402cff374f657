"""Keeps the latest NVML readings.

A call on a faulty GPU can block indefinitely, so all NVML calls run on daemon threads, separate for each device.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpumon.state.records import GpuReading, NvmlReading

if TYPE_CHECKING:
    from gpumon.probes.nvml import NvmlDevice

_UNRESPONSIVE_PERIODS = 5
_EVENT_WAIT_MS = 500
NO_GPU = "no GPU"
_NO_RESPONSE, _STARTING = "NVML has not answered yet", "starting"


class GpuPoller:
    def __init__(
        self, interval_seconds: float, stopped: threading.Event, on_xid: Callable[[str | None, int], None]
    ) -> None:
        self._interval_seconds, self._stopped, self._on_xid = interval_seconds, stopped, on_xid
        self._summary: NvmlReading = {"driver": None, "cuda_driver": None, "absent": _NO_RESPONSE, "devices": []}
        self._readings: dict[int, tuple[float, GpuReading]] = {}
        _start_daemon_thread(self._initialise_nvml)

    def get_latest_reading(self) -> NvmlReading:
        """If `devices` is empty, `absent` gives the reason."""
        stale_before = time.monotonic() - _UNRESPONSIVE_PERIODS * self._interval_seconds
        readings = sorted(self._readings.items())
        devices = [
            reading | {"state": "not answering"} if read_time < stale_before else reading
            for _, (read_time, reading) in readings
        ]
        return self._summary | {"devices": devices}

    def has_responded(self) -> bool:
        latest = self.get_latest_reading()
        return latest["absent"] != _NO_RESPONSE and all(device["state"] != _STARTING for device in latest["devices"])

    def _initialise_nvml(self) -> None:
        import pynvml  # The import is slow, and must not delay the job.

        from gpumon.probes import nvml

        try:
            pynvml.nvmlInit()
            device_count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            is_driver_missing = error.value in (
                pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
                pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
            )
            self._summary = self._summary | {"absent": NO_GPU if is_driver_missing else f"no GPU figures: {error}"}
            return
        self._readings = {
            index: (time.monotonic(), {"index": index, "state": _STARTING}) for index in range(device_count)
        }
        self._summary = {**nvml.read_driver_versions(), "absent": None if device_count else NO_GPU, "devices": []}
        for index in range(device_count):
            _start_daemon_thread(self._poll_device, nvml.NvmlDevice(index))
            _start_daemon_thread(self._forward_xid_events, nvml.NvmlDevice(index))

    def _poll_device(self, device: NvmlDevice) -> None:
        while True:
            reading = device.read_metrics()
            self._readings[device.index] = time.monotonic(), reading
            if self._stopped.wait(self._interval_seconds):
                return

    def _forward_xid_events(self, device: NvmlDevice) -> None:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            for uuid, xid in device.iter_xid_events(_EVENT_WAIT_MS, self._stopped):
                self._on_xid(uuid, xid)


def _start_daemon_thread[*Args](function: Callable[[*Args], None], *args: *Args) -> None:
    threading.Thread(target=function, args=args, name="nvml", daemon=True).start()
