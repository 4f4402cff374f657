"""Descriptions of Xid events."""

from __future__ import annotations

from gpumon.diagnosis.cuda import hardware
from gpumon.state.events import XidEvent
from gpumon.state.run import RunState

# The diagnosis ignores these codes, because they do not indicate a hardware fault.
_APPLICATION_XIDS = {
    13: "a kernel raised an exception, usually through a bug in the program",
    31: "a kernel touched an illegal address",
    43: "the card stopped a program's work after its error",
    45: "the driver cleaned up after an earlier error or a killed process",
}


def describe_xid(xid: int) -> str:
    return _APPLICATION_XIDS.get(xid) or hardware.describe_xid(xid) or "a code that gpumon does not know"


def is_hardware_xid(xid: int) -> bool:
    return hardware.describe_xid(xid) is not None


def describe_event(event: XidEvent, state: RunState) -> str:
    devices = state.machine_samples[-1]["gpus"]["devices"] if state.machine_samples else ()
    name = next(
        (f"GPU {gpu['index']}" for gpu in devices if gpu.get("uuid") == event["uuid"]), event["uuid"] or "a GPU"
    )
    return f"Xid {event['xid']} on {name}: {describe_xid(event['xid'])}"
