"""Creates incidents for log entries other than exceptions: process exits and kernel, library or scheduler messages."""

from __future__ import annotations

from typing import Final

from gpumon.diagnosis import deaths
from gpumon.diagnosis.incident import Incident, Severity, create_finding
from gpumon.state.events import ReportEvent
from gpumon.state.process import Process
from gpumon.util import units

# The disposition of an exception whose outcome the log does not show.
PRINTED: Final = "was printed"
_MAX_SUMMARY_LENGTH = 300


def create_incident(event: ReportEvent, process: Process) -> Incident:
    status, lines = event["status"], [line[:_MAX_SUMMARY_LENGTH] for line in event["text"].splitlines()]
    signal_number = -status if status is not None and status < 0 else None
    if status is None:
        kind, summary, lines = "report", lines[0], []
    elif signal_number in deaths.NATIVE_CRASHES:
        kind, summary = deaths.describe_native_crash(signal_number)
    else:
        subject = process.role or "the job"
        kind, summary = (
            ("killed", f"{subject} was {units.describe_exit_status(status)}")
            if signal_number
            else ("exit", f"{subject} {units.describe_exit_status(status)}")
        )
    finding = create_finding(process, kind, summary, event["frames"], evidence=lines)
    if process.role and finding.rank is None and signal_number in deaths.NATIVE_CRASHES:
        finding.evidence.append(f"the process was {process.role}")
    incident = Incident(
        event["time"], Severity.FAILURE, finding, process, event, text=event["text"], signal=signal_number
    )
    incident.stack = event["frames"]
    return apply_log_fields(incident)


def apply_log_fields(incident: Incident) -> Incident:
    """Sets the log location of `incident`, and its severity by whether the log parser saw the job continue."""
    incident.severity = Severity.WARNING if incident.log_fields["went_on"] else Severity.FAILURE
    incident.finding.evidence += incident.log_fields["evidence"]
    for finding in (incident.finding, *incident.consequences):
        finding.log, finding.log_line = incident.log_fields["log"], finding.log_line or incident.log_fields["log_line"]
    return incident
