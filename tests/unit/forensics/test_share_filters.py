"""The filters that remove source code and unlisted fields from a shared copy."""

import pytest

from gpumon.forensics.quoted_source import remove_source
from gpumon.forensics.shared_fields import EVENT_FILTERS, MEMBER_FILTERS
from gpumon.state.events import TYPE_NAMES, LogFields
from gpumon.state.verdict import Finding, Job, Replay, Verdict


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 / 0 at element [1, 2] of 4 x 3: mask.sum(1) is 0 there", "0 / 0 at element [1, 2] of 4 x 3"),
        ("the job holds: self.buffer['x'][3, 4] is NaN", "the job holds: an array[3, 4] is NaN"),
        (
            '  File "a.py", line 2\ndef f(x):\n  ~~~ <--- HERE\nRuntimeError: x',
            '  File "a.py", line 2\nRuntimeError: x',
        ),
        (repr('  File "a.py", line 2, in f\n    g(x)\nError'), repr('  File "a.py", line 2, in f\nError')),
    ],
)
def test_operand_names_and_quoted_lines_are_removed(text, expected):
    assert remove_source({"evidence": [text]}) == {"evidence": [expected]}


def test_a_truncated_traceback_leaves_no_source_in_the_evidence():
    documents = {"message": 'Caught\n  File "a.py", line 2, in f\n    private(', "evidence": ["private(", "other"]}
    assert remove_source(documents) == {"message": 'Caught\n  File "a.py", line 2, in f', "evidence": ["other"]}


def test_the_allow_list_covers_every_stored_event_type_and_verdict_field():
    transient = {"hello", "on_call", "shared_memory", "unsupported_python", "hang_end", "verdict", "report"}
    log_only = {*LogFields.__annotations__, "hints", "ranks", "local_rank"}
    private = {"interpreter_start", "source_directory"}
    for record, event_type in TYPE_NAMES.items():
        if event_type not in transient:
            fields = record.__annotations__.keys() - log_only - private
            assert EVENT_FILTERS[event_type](dict.fromkeys(fields)).keys() == fields
    verdict = Verdict(Finding("kind", "summary"), replay=Replay("clean"), job=Job(), unchecked=["steps"]).to_json()
    del verdict["replay"]["withheld"]  # It holds paths, host names and commands.
    assert MEMBER_FILTERS["verdict.json"](verdict) == verdict
