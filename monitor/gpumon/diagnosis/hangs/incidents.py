"""Creates incidents from the hang events that the monitor recorded while the job was blocked."""

from __future__ import annotations

from gpumon.diagnosis import deaths
from gpumon.diagnosis.incident import Fault, Incident, Severity
from gpumon.state.events import HangEvent
from gpumon.state.process import Process
from gpumon.state.verdict import Finding
from gpumon_hooks.formats import bundle


def create_incident(event: HangEvent, process: Process) -> Incident:
    finding, *consequences = map(Finding.from_json, (event["finding"], *event["followers"]))
    fault: Fault = {"kind": bundle.SIGNAL, "signal": None, "tape": deaths.find_last_tape(process), "line": None}
    return Incident(event["time"], Severity.FAILURE, finding, process, event, fault, consequences)
