"""Reads one GPU through NVML. Any field may be missing, and is then None."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import pynvml

from gpumon.state.events import merge_fields
from gpumon.state.records import (
    DriverVersions,
    GpuMetrics,
    GpuProcess,
    GpuProperties,
    GpuReading,
    MigInstance,
    NvlinkReading,
)

# The bits of nvmlClocksEventReasons that throttle a busy GPU.
_THROTTLE_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal (driver)",
    0x40: "thermal (hardware)",
    0x80: "power brake",
}
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_CORRECTED, _UNCORRECTED, _VOLATILE = 0, 1, 0
_PCIE_SENT, _PCIE_RECEIVED = 0, 1
_NVLINK_SENT_KIB, _NVLINK_RECEIVED_KIB, _ALL_LINKS = 138, 139, 0xFFFFFFFF
_ANY_TENSOR_UTILISATION = 5
_SLOWDOWN_TEMPERATURE = 1
_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}


class _MemoryInfo(Protocol):
    used: int
    total: int


def read_driver_versions() -> DriverVersions:
    cuda_version = _call_nvml("nvmlSystemGetCudaDriverVersion")
    return {
        "driver": _call_nvml("nvmlSystemGetDriverVersion"),
        "cuda_driver": cuda_version and f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
    }


class NvmlDevice:
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle: object = None
        self._properties: GpuProperties = {}
        self._last_process_sample = 0
        self._activity_samples: list[object] = []
        self._links: list[int] = []

    def read_metrics(self) -> GpuReading:
        try:
            self._open_device()
            pynvml.nvmlDeviceGetPerformanceState(self._handle)
        except pynvml.NVMLError as error:
            if self._handle is None or error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                state = "lost" if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else str(error)
                return self._create_reading(state)
        query = self._query_device
        memory, utilisation = _read_memory(self._handle), query("GetUtilizationRates")
        encoder, decoder = query("GetEncoderUtilization"), query("GetDecoderUtilization")
        reasons = query("GetCurrentClocksEventReasons")
        reasons = query("GetCurrentClocksThrottleReasons") if reasons is None else reasons
        temperature = query("GetTemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:  # Older drivers have only the deprecated call.
            temperature = query("GetTemperature", pynvml.NVML_TEMPERATURE_GPU)
        remapped = query("GetRemappedRows")
        metrics: GpuMetrics = {
            "utilisation": utilisation and utilisation.gpu,
            "bandwidth": utilisation and utilisation.memory,
            "encoder": encoder and encoder[0],
            "decoder": decoder and decoder[0],
            "tensor_activity": self._read_tensor_activity(),
            "memory_used": memory.used if memory else None,
            "memory": memory.total if memory else None,
            "sm_clock": query("GetClockInfo", _SM_CLOCK),
            "memory_clock": query("GetClockInfo", _MEMORY_CLOCK),
            "power": _scale_value(query("GetPowerUsage"), 1e-3),
            "power_limit": _scale_value(query("GetEnforcedPowerLimit"), 1e-3),
            "temperature": temperature,
            "fan": query("GetFanSpeed"),
            "performance_state": query("GetPerformanceState"),
            "throttled": None
            if reasons is None
            else [text for bit, text in _THROTTLE_REASONS.items() if reasons & bit],
            "ecc_corrected": query("GetTotalEccErrors", _CORRECTED, _VOLATILE),
            "ecc_uncorrected": query("GetTotalEccErrors", _UNCORRECTED, _VOLATILE),
            "remapping_failed": remapped and bool(remapped[3]),
            "pcie_generation": query("GetCurrPcieLinkGeneration"),
            "pcie_width": query("GetCurrPcieLinkWidth"),
            "pcie_sent": _scale_value(query("GetPcieThroughput", _PCIE_SENT), 1024),
            "pcie_received": _scale_value(query("GetPcieThroughput", _PCIE_RECEIVED), 1024),
            "nvlink": self._read_nvlink(),
            "mig": self._read_mig_instances(),
            "processes": self._read_processes(),
        }
        return merge_fields(self._create_reading("ok"), metrics)

    def _create_reading(self, state: str) -> GpuReading:
        reading: GpuReading = {"index": self.index, "state": state}
        return merge_fields(reading, self._properties)

    def iter_xid_events(self, wait_ms: int, stopped: threading.Event) -> Iterator[tuple[str | None, int]]:
        """Yields (UUID, Xid) for the events that occur after this call."""
        self._open_device()
        event_set = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, event_set)
        while not stopped.is_set():
            try:
                yield self._properties["uuid"], int(pynvml.nvmlEventSetWait(event_set, wait_ms).eventData)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    raise

    def _open_device(self) -> None:
        if self._handle is None:
            self._handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
            capability, bus = self._query_device("GetCudaComputeCapability"), self._query_device("GetPciInfo")
            self._properties = {
                "name": self._query_device("GetName"),
                "uuid": self._query_device("GetUUID"),
                "capability": capability and "{}.{}".format(*capability),
                "max_sm_clock": self._query_device("GetMaxClockInfo", _SM_CLOCK),
                "max_memory_clock": self._query_device("GetMaxClockInfo", _MEMORY_CLOCK),
                "slowdown_temperature": self._query_device("GetTemperatureThreshold", _SLOWDOWN_TEMPERATURE),
                "bus": bus and bus.busId,
                "max_pcie_generation": self._query_device("GetMaxPcieLinkGeneration"),
                "max_pcie_width": self._query_device("GetMaxPcieLinkWidth"),
                "persistence": self._query_device("GetPersistenceMode"),
                "display": self._query_device("GetDisplayActive"),
                "compute_mode": _COMPUTE_MODES.get(self._query_device("GetComputeMode")),
            }
            link_indices = range(pynvml.NVML_NVLINK_MAX_LINKS)
            self._links = [link for link in link_indices if self._query_device("GetNvLinkState", link) is not None]

    def _query_device(self, name: str, *args: object) -> Any:
        return _call_nvml(f"nvmlDevice{name}", self._handle, *args)

    def _read_processes(self) -> list[GpuProcess] | None:
        """In a container these may be the host's pids, so they are not used for any lookup here."""
        compute_processes, graphics_processes = (
            self._query_device("GetComputeRunningProcesses"),
            self._query_device("GetGraphicsRunningProcesses"),
        )
        samples = self._query_device("GetProcessUtilization", self._last_process_sample) or ()
        self._last_process_sample = max((sample.timeStamp for sample in samples), default=self._last_process_sample)
        latest_samples = {sample.pid: sample for sample in sorted(samples, key=lambda sample: sample.timeStamp)}
        if compute_processes is None:
            return None
        kinds = {
            "C": {process.pid for process in compute_processes},
            "G": {process.pid for process in graphics_processes or ()},
        }
        return [
            {
                "pid": pid,
                "kind": "+".join(kind for kind, pids in kinds.items() if pid in pids),
                "memory": process.usedGpuMemory,
                "utilisation": getattr(latest_samples.get(pid), "smUtil", None),
                "bandwidth": getattr(latest_samples.get(pid), "memUtil", None),
                "encoder": getattr(latest_samples.get(pid), "encUtil", None),
                "decoder": getattr(latest_samples.get(pid), "decUtil", None),
            }
            for pid, process in {
                process.pid: process for process in (*compute_processes, *(graphics_processes or ()))
            }.items()
        ]

    def _read_nvlink(self) -> NvlinkReading | None:
        states = [state for link in self._links if (state := self._query_device("GetNvLinkState", link)) is not None]
        if not states:
            return None
        totals = self._query_device(
            "GetFieldValues", [(_NVLINK_SENT_KIB, _ALL_LINKS), (_NVLINK_RECEIVED_KIB, _ALL_LINKS)]
        )
        byte_counts = [None if field.nvmlReturn else field.value.ullVal * 1024 for field in totals or ()]
        sent, received = byte_counts or (None, None)
        return {"links": len(states), "active": sum(states), "total_sent": sent, "total_received": received}

    def _read_mig_instances(self) -> list[MigInstance] | None:
        mode = self._query_device("GetMigMode")
        if not mode or not mode[0]:
            return None
        slots = range(self._query_device("GetMaxMigDeviceCount") or 0)
        instances: list[MigInstance] = []
        for handle in filter(None, (self._query_device("GetMigDeviceHandleByIndex", slot) for slot in slots)):
            memory = _read_memory(handle)
            uuid, name = _call_nvml("nvmlDeviceGetUUID", handle), _call_nvml("nvmlDeviceGetName", handle)
            used, total = (memory.used, memory.total) if memory else (None, None)
            instances.append({"uuid": uuid, "name": name, "memory_used": used, "memory": total})
        return instances

    def _read_tensor_activity(self) -> float | None:
        """Returns the percentage of time since the last reading that tensor cores were busy. Needs Hopper or later."""
        with contextlib.suppress(pynvml.NVMLError, AttributeError):
            if not pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
                return None
            samples = self._activity_samples
            sample = samples.pop(0) if len(samples) == 2 else pynvml.nvmlGpmSampleAlloc()
            samples.append(sample)
            pynvml.nvmlGpmSampleGet(self._handle, sample)
            if len(samples) == 2:
                request = pynvml.c_nvmlGpmMetricsGet_t()
                request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
                request.sample1, request.sample2 = samples
                request.metrics[0].metricId = _ANY_TENSOR_UTILISATION
                metric = pynvml.nvmlGpmMetricsGet(request).metrics[0]
                return None if metric.nvmlReturn or metric.value != metric.value else float(metric.value)
        return None


def _read_memory(handle: object) -> _MemoryInfo | None:
    """Prefers nvmlMemory_v2, which excludes the memory that the driver reserves, as nvidia-smi does."""
    memory: _MemoryInfo | None = _call_nvml("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    return memory or _call_nvml("nvmlDeviceGetMemoryInfo", handle)


def _call_nvml(name: str, *args: object) -> Any:
    function = getattr(pynvml, name, None)
    try:
        return function and function(*args)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        return None


def _scale_value(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor
