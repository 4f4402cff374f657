"""Rules and incidents for Xid events, the driver's reports of GPU faults."""

from __future__ import annotations

import functools

from gpumon.diagnosis.incident import Incident, Severity
from gpumon.diagnosis.rule import Rule
from gpumon.diagnosis.rule_context import RuleContext, is_log
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding

_RESET_ADVICE, _SUPPORT_ADVICE = "reset the GPU before using it again", "drain the node and have the card checked"
# From NVIDIA's catalogue. Codes that applications cause (13, 31, 43) or that follow others (45) are not here.
_FATAL_XIDS = {
    48: ("an uncorrectable (double-bit) memory error", _SUPPORT_ADVICE),
    62: ("a halted microcontroller", _RESET_ADVICE),
    64: ("a failed memory row remapping", _RESET_ADVICE),
    74: ("an NVLink fault", "check the NVLink connections"),
    79: ("the card fell off the bus", "reboot the machine, and check the card's power and cooling"),
    94: ("a contained memory error", "restart the job"),
    95: ("an uncontained memory error", _RESET_ADVICE),
    109: ("a timeout in a context switch", _RESET_ADVICE),
    110: ("a security fault", _RESET_ADVICE),
    119: ("a timeout in the card's firmware", _RESET_ADVICE),
    120: ("an error in the card's firmware", _RESET_ADVICE),
    136: ("a failed NVLink training", _RESET_ADVICE),
    140: ("an unrecovered memory error", _RESET_ADVICE),
    143: ("an error while the card was initialised", _RESET_ADVICE),
    155: ("a software-defined NVLink error", _RESET_ADVICE),
    156: ("a retired hardware resource", _RESET_ADVICE),
    158: ("a fatal timeout of the card", _RESET_ADVICE),
}
_NONFATAL_XIDS = {
    63: "a memory row was remapped",
    92: "frequent corrected memory errors",
}
_SOFTWARE_FAULT_KINDS = ("index-range", "value-range", "bad-distribution", "device-assert", "gpu-oom", "cuda-fork")
# A monitor thread reads Xids from NVML, so an Xid's timestamp may be slightly later than the error that it caused.
_BEFORE_SECONDS, _AFTER_SECONDS = 60.0, 2.0


def describe_xid(xid: int) -> str | None:
    """Returns the description of `xid`, or None if the code does not indicate a hardware problem."""
    return _FATAL_XIDS[xid][0] if xid in _FATAL_XIDS else _NONFATAL_XIDS.get(xid)


def create_xid_incidents(other_incidents: list[Incident], state: RunState) -> list[Incident]:
    """An Xid has no pid, so it is a cause only if a process using that GPU then failed with a CUDA error."""
    xid_incidents = []
    for event in state.gpu_events:
        xid, uuid = event["xid"], event["uuid"]
        affected_incidents = [
            other
            for other in other_incidents
            if -_AFTER_SECONDS <= other.time - event["time"] <= _BEFORE_SECONDS
            and _is_affected(RuleContext(other, state), uuid)
        ]
        create_xid_finding = functools.partial(
            Finding, "gpu-hardware", rule="xid", log=event.get("log"), log_line=event.get("log_line")
        )
        if xid in _FATAL_XIDS and affected_incidents:
            affected, advice = min(affected_incidents, key=lambda affected: affected.time), _FATAL_XIDS[xid][1]
            finding = create_xid_finding(
                f"Xid {xid}: {describe_xid(xid)}", [f"on {uuid}"], advice, pid=affected.finding.pid
            )
            finding.step, finding.rank = affected.finding.step, affected.finding.rank
            time = min(event["time"], affected.time - 1e-3)
            xid_incidents.append(Incident(time, Severity.FAILURE, finding, affected.process, fault=affected.fault))
        # The input is only a kernel log.
        elif xid in _FATAL_XIDS and is_log(state) and not other_incidents and not event["went_on"]:
            finding = create_xid_finding(f"Xid {xid}: {_FATAL_XIDS[xid][0]}", [f"on {uuid}"], _FATAL_XIDS[xid][1])
            xid_incidents.append(Incident(event["time"], Severity.FAILURE, finding))
        elif describe_xid(xid):
            finding = create_xid_finding(f"Xid {xid} on {uuid}: {describe_xid(xid)}")
            xid_incidents.append(Incident(event["time"], Severity.WARNING, finding))
    return xid_incidents


def _is_affected(context: RuleContext, uuid: str | None) -> bool:
    if context.incident.severity is Severity.WARNING or context.process is None:
        return False
    if not (context.is_device_lost or context.incident.original_kind == "abort" or context.has_cuda_text):
        return False
    # A log does not identify a process's GPU, so an error with a software cause is not attributed to the Xid.
    if context.is_from_log:
        return context.incident.finding.kind not in _SOFTWARE_FAULT_KINDS
    return any(device["uuid"] == uuid and device["in_use"] for device in context.cuda_devices)


RULES = (
    Rule(
        "xid",
        "gpu-hardware",
        f"The driver reports Xid {', '.join(map(str, _FATAL_XIDS))}, and a process then "
        "fails with a CUDA or NCCL error.",
        "A kernel log may hold an Xid from another day or another GPU: compare the times.",
        "follow NVIDIA's action for the code, which the verdict gives",
    ),
    Rule(
        "gpu-fault-reported",
        "gpu-hardware",
        "CUDA or NVML reports an uncorrectable ECC or NVLink error, or a lost GPU.",
        "None known.",
        _SUPPORT_ADVICE,
        r"uncorrectable (?:ECC|NVLink) error|ECC_UNCORRECTABLE|GPU is lost|fallen off the bus",
    ),
)
