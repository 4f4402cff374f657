"""Each rule fires on its error, and not on a near miss. The expected rules are model-labelled."""

import pytest

from gpumon.diagnosis import catalogue, reference
from gpumon.diagnosis.rules import runtime as runtime_rules
from support.log_reading import (
    explain_logs,
)
from support.paths import ROOT
from support.rule_cases import (
    RULE_CASES,
)


@pytest.mark.parametrize("name", RULE_CASES)
def test_a_rule_fires_on_its_error(name):
    cause = explain_logs(RULE_CASES[name][0]).cause
    assert (cause.rule, cause.kind) == (name, catalogue.RULES[name].kind)


@pytest.mark.parametrize("name", RULE_CASES)
def test_a_rule_does_not_fire_on_a_near_miss(name):
    assert name not in [finding.rule for finding in explain_logs(RULE_CASES[name][1]).get_findings()]


def test_every_rule_that_a_log_can_fire_has_a_case():
    live_only = {"gpu-memory-growth", *(rule.name for rule in runtime_rules.RULES)}
    assert set(RULE_CASES) == set(catalogue.RULES) - live_only


def test_no_two_rules_share_a_name():
    assert len(catalogue.RULES) == sum(map(len, catalogue.SECTIONS.values()))


def test_the_page_of_diagnoses_is_current():
    page = ROOT / "docs/diagnoses.md"
    assert page.read_text() == reference.render_page(), "python -m gpumon.diagnosis.reference > docs/diagnoses.md"
