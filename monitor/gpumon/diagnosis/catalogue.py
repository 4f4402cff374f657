"""All rules, in priority order. The first rule that matches an incident determines its diagnosis."""

from __future__ import annotations

import dataclasses
import shlex

from gpumon.diagnosis.cuda import asserts, faults, hardware, memory, setup
from gpumon.diagnosis.incident import Fault, Incident
from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext
from gpumon.diagnosis.rules import mistakes, native, ranks, resources, runtime, signals, values, workers
from gpumon.state.verdict import LIKELY_PREFIX, UNSEEN_PREFIX

SECTIONS = {
    "GPU hardware": hardware.RULES,
    "Time limits and signals": signals.RULES,
    "The machine's memory, descriptors and disks": resources.RULES,
    "GPU memory": memory.RULES,
    "CUDA's set-up, and forks": setup.RULES,
    "Indices and values out of range": asserts.RULES,
    "Other CUDA errors": faults.RULES,
    "Non-finite values and distributions": values.RULES,
    "Ranks": ranks.RULES,
    "Workers and launchers": workers.RULES,
    "Mistakes in the code or its files": mistakes.RULES,
    "Native crashes and bare endings": native.RULES,
    "Found only in a run under gpumon": runtime.RULES,
}
RULES = {rule.name: rule for rules in SECTIONS.values() for rule in rules}

_ASYNCHRONOUS_ERROR_EVIDENCE = (
    "the host heard of it later, so the line that reported it need not be the one that caused it"
)
_DIAGNOSABLE_KINDS = ("exception", "segfault", "abort", "killed", "exit", "report")


def apply_rules(context: RuleContext) -> None:
    """Rewrites the finding of `context.incident` with the first rule that matches."""
    if context.incident.original_kind not in _DIAGNOSABLE_KINDS:
        return
    for rule in RULES.values():
        if (rule_match := rule.match(context)) is not None:
            _apply_match(context.incident, rule, rule_match)
            if context.is_from_log and (unseen := rule_match.unseen or rule.unseen):
                _add_rerun_advice(context, unseen)
            return


def _apply_match(incident: Incident, rule: Rule, rule_match: RuleMatch) -> None:
    finding = incident.finding
    if summary := rule_match.summary or rule.summary:
        if incident.original_kind == "exception" or rule_match.is_asynchronous:
            incident.symptom = finding if incident.original_kind != "report" else None
            finding = incident.finding = dataclasses.replace(finding, evidence=[])
        elif incident.original_kind == "report":
            finding.evidence.insert(0, finding.summary)
        finding.summary = summary
    finding.kind, finding.rule = rule_match.kind or rule.kind, rule.name
    finding.advice = rule_match.advice or rule.advice
    finding.evidence += rule_match.evidence
    finding.log_line = rule_match.log_line or finding.log_line
    if rule_match.is_asynchronous or rule_match.is_from_other_process:
        finding.file = finding.line = finding.function = finding.source = finding.sample = None
    if rule_match.is_from_other_process:
        finding.rank = finding.pid = None
    if rule_match.is_asynchronous:
        finding.evidence.append(_ASYNCHRONOUS_ERROR_EVIDENCE)
        incident.fault = (incident.fault or Fault()) | {"device_lost": True, "rule": rule.name}
    if likely := rule_match.likely or rule.likely:
        finding.evidence.append(LIKELY_PREFIX + likely)


def _add_rerun_advice(context: RuleContext, unseen: str) -> None:
    finding, command = context.incident.finding, context.state.job_command
    rerun_advice = f"to see what the log lacks: gpumon run -- {shlex.join(command) if command else 'COMMAND'}"
    finding.evidence.append(UNSEEN_PREFIX + unseen)
    finding.advice = "; ".join(filter(None, [finding.advice, rerun_advice]))
