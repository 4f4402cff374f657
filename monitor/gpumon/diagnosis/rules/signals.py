"""Rules for jobs that an external signal or a scheduler ended."""

from __future__ import annotations

import re
import signal
from pathlib import Path

from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext
from gpumon.util import units

TIME_LIMIT_PATTERN = r"DUE TO TIME LIMIT|job killed: walltime|TERM_RUNLIMIT|DeadlineExceeded\b(?!:)"
_TIMEOUT_STATUS = 124
# SLURM checks limits every 30 s, and `--signal` may come up to a minute before its time.
_DEADLINE_SECONDS = 90.0
_RESUME_ADVICE = "ask for more time, or save checkpoints and resume from them"


def _check_time_limit(context: RuleContext) -> RuleMatch | None:
    if context.incident.original_kind == "report" and re.search(TIME_LIMIT_PATTERN, context.text):
        return RuleMatch()
    if context.signal == signal.SIGXCPU:
        return RuleMatch(["SIGXCPU means that it used up its CPU time"], advice="raise `ulimit -t`, or the job's limit")
    is_stopped = context.signal in (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2)
    if not is_stopped and context.incident.original_kind != "exit":
        return None
    if (
        Path(next(iter(context.state.job_command), "")).name == "timeout"
        and context.state.job_status == _TIMEOUT_STATUS
    ):
        return RuleMatch([f"timeout exited with status {_TIMEOUT_STATUS}, as it does when the time is up"])
    if is_stopped and (
        scheduler_line := next(
            (line for line in context.output.splitlines() if re.search(TIME_LIMIT_PATTERN, line)), ""
        )
    ):
        return RuleMatch([f"the scheduler said: {scheduler_line.strip()[:200]}"])
    deadline = next(filter(None, (node.start.get("deadline") for node in context.state.nodes.values())), None)
    if is_stopped and deadline and abs(context.incident.time - deadline) <= _DEADLINE_SECONDS:
        return RuleMatch(
            [f"{units.get_signal_name(context.signal or 0)} came at the end of the time that the scheduler gave"]
        )
    return None


def _check_signal(context: RuleContext, signal_number: int) -> RuleMatch | None:
    if context.signal != signal_number:
        return None
    name = units.get_signal_name(signal_number)
    if any(event["signal"] == signal_number for event in context.state.signals):
        return RuleMatch([f"gpumon was sent {name} too, so it came from outside the job"])
    return RuleMatch([f"{name} does not say who sent it"])


RULES = (
    Rule(
        "time-limit",
        "time-limit",
        "SLURM, PBS or LSF says that the time is up; or SIGXCPU; or `timeout` exits with 124.",
        "The job may have hung long before: look at the time of its last progress.",
        _RESUME_ADVICE,
        check=_check_time_limit,
        summary="the job ran out of time",
    ),
    Rule(
        "preempted",
        "killed",
        "SLURM cancels the job for preemption or a requeue.",
        "None known.",
        "save checkpoints on SIGTERM, and submit with --requeue",
        r"CANCELLED AT \S+ DUE TO (?:PREEMPTION|JOB REQUEUE)",
        summary="the scheduler preempted or requeued the job",
    ),
    Rule(
        "node-failure",
        "killed",
        "SLURM reports the failure of a node.",
        "None known.",
        "resubmit, and tell the cluster's administrators which node it was",
        r"DUE TO NODE FAILURE|error: Node failure on",
        summary="a node of the job failed",
    ),
    Rule(
        "job-cancelled",
        "killed",
        "SLURM cancels the job or a step, and gives no reason.",
        "srun cancels a step itself when one of its tasks has failed, perhaps in another file.",
        "sacct shows who cancelled it",
        r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT",
        summary="the job was cancelled",
    ),
    Rule(
        "hang-up",
        "killed",
        "SIGHUP ended a process, or torchrun reports signal 1.",
        "Anything may send SIGHUP.",
        "start it under tmux, screen or setsid; nohup does not protect torchrun, which handles SIGHUP itself",
        check=lambda context: _check_signal(context, signal.SIGHUP),
        likely="its terminal or SSH connection closed (a hang-up, SIGHUP)",
    ),
    Rule(
        "terminated",
        "killed",
        "SIGTERM ended a process, or torchrun reports signal 15.",
        "A launcher sends it after a failure on another node, which is in that node's log.",
        "look in the scheduler's or the container's log for a limit, a preemption or a cancellation",
        check=lambda context: _check_signal(context, signal.SIGTERM),
    ),
)
