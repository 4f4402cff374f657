"""The verdict: the cause with its source code, and the chain of findings from the cause to the last error."""

from __future__ import annotations

from collections.abc import Iterator

from gpumon.state.verdict import Finding, Verdict
from gpumon.views import text
from gpumon.views.content import code, formatting
from gpumon.views.content.blocks import Block, Facts, Heading, Listing, Paragraph, make_note
from gpumon.views.sources.source import Source
from gpumon.views.styled import (
    BOLD,
    DIM,
    FAULT,
    GOOD,
    TONE_SYMBOLS,
    WARN,
    Line,
    Part,
    join_parts,
    make_line,
    make_span,
    make_status_span,
)
from gpumon_hooks.formats import bundle

_MAX_LISTED = 20


def build_blocks(source: Source, context_lines: int = 4, no_replay_reason: str | None = None) -> Iterator[Block]:
    """Yields the verdict, with `context_lines` source lines on each side of the failing line.

    `no_replay_reason` explains why there is no replay result yet.
    """
    verdict = source.verdict or Verdict()
    for unchecked in source.state.get_unchecked():
        yield Paragraph([make_span(f"{TONE_SYMBOLS[WARN]} Not checked: {unchecked}", f"{WARN} {BOLD}")])
    if (cause := verdict.cause) is None:
        yield Paragraph(
            [
                make_span(
                    f"{TONE_SYMBOLS[GOOD]} No failure seen{'' if source.state.end else ' so far'}.", f"{GOOD} {BOLD}"
                )
            ]
        )
    else:
        yield Listing(
            [
                [make_span(f"{TONE_SYMBOLS[FAULT]} {cause.summary}", f"{FAULT} {BOLD}")],
                make_line("  ", _format_context(cause)),
            ],
            2,
        )
        yield from _build_source_excerpt(cause, source, context_lines)
        if rows := [
            *_iter_cause_rows(cause),
            *_iter_job_and_replay_rows(verdict),
            *([("replay", no_replay_reason)] if no_replay_reason else []),
        ]:
            yield Facts(rows)
        if verdict.consequences:
            yield Heading("From the cause to the last error")
            yield Facts(list(_iter_chain_rows([cause, *verdict.consequences])))
    if warnings := _collect_warnings(source, verdict):
        yield Heading("Warnings")
        yield Facts(
            [
                row
                for finding in warnings[:_MAX_LISTED]
                for row in _iter_finding_rows(TONE_SYMBOLS[WARN], finding, None, WARN)
            ]
        )
        yield from [make_note(f"and {len(warnings) - _MAX_LISTED} more")] if len(warnings) > _MAX_LISTED else []


def _format_context(cause: Finding) -> Line:
    location = cause.file and formatting.format_location(cause.file, cause.line) + (
        f" in {cause.function}" if cause.function else ""
    )
    return join_parts([location and make_span(location, BOLD), text.format_context(cause), make_span(cause.kind, DIM)])


def _build_source_excerpt(cause: Finding, source: Source, context_lines: int) -> Iterator[Block]:
    file_text = source.get_evidence().files.get(cause.file or "")
    if file_text and cause.line and (listing := code.build_excerpt(file_text, cause.line, context_lines)):
        yield listing
    elif cause.source:
        yield Listing([make_line(make_span(f"▶ {cause.line}  ", FAULT), code.highlight_source(cause.source)[0])])


def _iter_cause_rows(cause: Finding) -> Iterator[tuple[str, Part]]:
    yield from (
        ("" if index else "why", make_span(evidence_line, "" if index else BOLD))
        for index, evidence_line in enumerate(cause.evidence)
    )
    if cause.op or cause.module:
        yield "op" if cause.op else "module", " in module ".join(filter(None, [cause.op, cause.module]))
    if cause.sample is not None:
        yield "sample", f"{cause.sample} of the dataset"
    if cause.advice:
        yield "try", cause.advice


def _iter_job_and_replay_rows(verdict: Verdict) -> Iterator[tuple[str, Part]]:
    is_reproduced = verdict.replay is not None and verdict.replay.outcome == bundle.REPRODUCED
    for detail in text.iter_details(Verdict(replay=verdict.replay, job=verdict.job), None):
        yield (
            detail.label,
            make_status_span(GOOD, detail.text) if is_reproduced and detail.label == "replay" else detail.text,
        )


def _iter_chain_rows(findings: list[Finding]) -> Iterator[tuple[str, Part]]:
    visible = findings if len(findings) <= _MAX_LISTED else [*findings[: _MAX_LISTED - 1], findings[-1]]
    for index, finding in enumerate(visible):
        is_last = index == len(visible) - 1
        if is_last and len(visible) < len(findings):
            yield "then", make_span(f"{len(findings) - len(visible)} more", DIM)
        rows = list(_iter_finding_rows("last" if is_last else "then" if index else "cause", finding, findings[0], ""))
        yield from rows if index else rows[:1]  # The cause's evidence is already shown.


def _iter_finding_rows(label: str, finding: Finding, cause: Finding | None, tone: str) -> Iterator[tuple[str, Part]]:
    is_other_process = finding.pid is not None and (cause is None or finding.pid != cause.pid)
    facts = [
        None if finding.step is None else f"step {finding.step:,}",
        (f"pid {finding.pid}" if finding.rank is None else f"rank {finding.rank}") if is_other_process else None,
    ]
    prefix = make_span("".join(f"{fact}  " for fact in facts if fact), DIM)
    location = make_span(f"  {formatting.format_location(finding.file, finding.line)}" if finding.file else "", DIM)
    yield label, make_line(prefix, make_span(finding.summary, tone), location)
    yield from (("", make_span(evidence_line, DIM)) for evidence_line in finding.evidence)
    yield from [("", make_span(f"try: {finding.advice}", DIM))] if finding.advice and cause is None else []


def _collect_warnings(source: Source, verdict: Verdict) -> list[Finding]:
    active_findings = source.state.get_active_findings()
    reported_summaries = {finding.summary for finding in verdict.get_findings()}
    return [*verdict.warnings, *(finding for finding in active_findings if finding.summary not in reported_summaries)]
