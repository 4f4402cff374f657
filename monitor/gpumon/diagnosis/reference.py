"""Writes docs/diagnoses.md from the catalogue."""

from __future__ import annotations

from gpumon.diagnosis import catalogue
from gpumon.diagnosis.rule import Rule

_INTRODUCTION = """# Diagnoses

A finding's `rule` is one of these {count} names, and its `kind` is the rule's. The rules are tried in this order, and
the first that matches explains an error. An unmatched error keeps the kind `exception`. Live runs, bundles and
[logs](explain.md) share them.

This page is generated: `python -m gpumon.diagnosis.reference > docs/diagnoses.md`.
"""
_HEADER = "| Rule | Kind | Evidence | False alarms | Advice |\n|---|---|---|---|---|\n"


def render_page() -> str:
    sections = (
        f"\n## {title}\n\n{_HEADER}{''.join(map(_render_row, rules))}" for title, rules in catalogue.SECTIONS.items()
    )
    return _INTRODUCTION.format(count=len(catalogue.RULES)) + "".join(sections)


def _render_row(rule: Rule) -> str:
    evidence = f"{rule.evidence} *Likely:* {rule.likely}." if rule.likely else rule.evidence
    return f"| `{rule.name}` | `{rule.kind}` | {evidence} | {rule.false_alarms} | {rule.advice or ''} |\n"


if __name__ == "__main__":
    print(render_page(), end="")
