"""The verdict as plain text."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpumon.state.verdict import Finding, Job, Replay, Verdict
from gpumon.util import units
from gpumon.util.console import escape_controls
from gpumon_hooks.formats import bundle

_MAX_LISTED = 5
_HEADLINE_WIDTH = 100


class DetailLine(NamedTuple):
    label: str
    text: str
    # The annotation is shown after `text`, on the same line or the next.
    annotation: str = ""


def shorten_command(command: list[str]) -> str:
    """Joins `command`, without the directories of the executable and of any .py argument."""
    return " ".join(
        Path(argument).name if index == 0 or argument.endswith(".py") else argument
        for index, argument in enumerate(command)
    )


def render_verdict(verdict: Verdict, path: Path | None, width: int = _HEADLINE_WIDTH) -> str:
    lines = [f"gpumon: not checked: {text}" for text in verdict.unchecked]
    if verdict.cause is not None:
        headline, context = f"gpumon: {verdict.cause.summary}", format_context(verdict.cause)
        lines.append(headline + context.rjust(max(min(width, _HEADLINE_WIDTH) - len(headline), len(context) + 3)))
    for label, text, annotation in iter_details(verdict, path):
        text = f"{text}     {annotation}"
        if verdict.cause is None:
            lines.append(f"gpumon: warning: {text}")
        else:
            lines.append(f"  {label:<7}{text}" if label else f"  {text}")
    return "".join(f"{escape_controls(line).rstrip()}\n" for line in lines)


def iter_details(verdict: Verdict, path: Path | None) -> Iterator[DetailLine]:
    """Yields the lines that follow the headline. `path` is the saved bundle, if there is one."""
    if (cause := verdict.cause) is not None:
        if cause.file is not None:
            yield DetailLine("", f"{_format_location(cause)} in {cause.function}", cause.source or "")
        yield from (DetailLine("", text) for text in cause.evidence)
        if cause.log is not None:
            yield DetailLine("log", f"{cause.log}:{cause.log_line}")
        if parts := [*filter(None, [cause.op, cause.module and f"in module {cause.module}"])]:
            yield DetailLine("op", " ".join(parts))
        if cause.sample is not None:
            yield DetailLine("sample", f"{cause.sample} of the dataset")
    if verdict.job is not None:
        yield from _iter_job_details(verdict.job)
    yield from _iter_finding_details("then", verdict.consequences, cause)
    yield from _iter_finding_details("note", verdict.warnings, cause)
    if cause is not None and cause.advice:
        yield DetailLine("try", cause.advice)
    if verdict.replay is not None:
        yield DetailLine("replay", _format_replay(verdict.replay))
        yield from (DetailLine("both", text) for text in filter(None, [verdict.replay.comparison]))
        yield from (DetailLine("differ", text) for text in verdict.replay.differences)
        if withheld := verdict.replay.withheld:
            yield from (DetailLine("", f"withheld from the replay: {text}") for text in withheld[:_MAX_LISTED])
            if len(withheld) > _MAX_LISTED:
                yield DetailLine("", f"withheld from the replay: {len(withheld) - _MAX_LISTED} more, listed by --json")
    if path is not None:
        yield DetailLine("saved", shlex.quote(str(path)), "gpumon replay | gpumon show")


def format_context(finding: Finding) -> str:
    thread = finding.thread if finding.thread != "MainThread" else None
    fields = {"step": finding.step, "rank": finding.rank, "pid": finding.pid, "thread": thread}
    return ", ".join(f"{name} {value}" for name, value in fields.items() if value is not None)


def _iter_job_details(job: Job) -> Iterator[DetailLine]:
    yield from (DetailLine("ranks", row) for row in job.ranks)
    is_cluster_job = job.slurm_job is not None or (job.nodes or 0) > 1
    facts = [
        job.slurm_job and "SLURM job " + ".".join(filter(None, [job.slurm_job, job.slurm_step])),
        is_cluster_job and job.node and f"node {job.node}" + (f", one of {job.nodes}" if (job.nodes or 0) > 1 else ""),
        job.time_limit and f"time limit {units.format_duration(job.time_limit)}",
        job.restarts and f"restarted {'once' if job.restarts == 1 else f'{job.restarts} times'}",
    ]
    if any(facts):
        yield DetailLine("job", "; ".join(str(fact) for fact in facts if fact))
    yield from (DetailLine("job", note) for note in job.notes)


def _iter_finding_details(label: str, findings: list[Finding], cause: Finding | None) -> Iterator[DetailLine]:
    for finding in findings[:_MAX_LISTED]:
        location = (
            f"  ({_format_location(finding)})" if finding.file and finding.kind in ("exception", "interrupted") else ""
        )
        yield DetailLine(label, f"{_format_prefix(finding, cause)}{finding.summary}{location}")
    if len(findings) > _MAX_LISTED:
        yield DetailLine(label, f"and {len(findings) - _MAX_LISTED} more")


def _format_prefix(finding: Finding, cause: Finding | None) -> str:
    if finding.log is not None:
        is_same_log = cause is not None and cause.log == finding.log
        rank = "" if finding.rank is None else f", rank {finding.rank}"
        return f"{'line ' if is_same_log else finding.log + ':'}{finding.log_line}{rank}  "
    if finding.pid is not None and (cause is None or finding.pid != cause.pid):
        is_other_rank = finding.rank is not None and (cause is None or finding.rank != cause.rank)
        return f"rank {finding.rank}  " if is_other_rank else f"pid {finding.pid}  "
    return "" if finding.step is None else f"step {finding.step}  "


def _format_location(finding: Finding) -> str:
    return f"{Path(finding.file or '').name}:{finding.line}"


def _format_replay(replay: Replay) -> str:
    if replay.outcome == bundle.UNAVAILABLE:
        return f"unavailable: {replay.reason}"
    exactness = {True: "bit for bit", False: "not bit for bit", None: None}[replay.exact]
    weights = None if replay.weights in (None, "exact") else f"with {replay.weights} weights"
    explanation = "the step ran and did not fail" if replay.outcome == bundle.CLEAN else replay.reason
    outcome = ", ".join(
        filter(None, [f"{replay.outcome} on {replay.device}" if replay.device else replay.outcome, exactness, weights])
    )
    return f"{outcome}: {explanation}" if explanation else outcome
