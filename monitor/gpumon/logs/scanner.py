"""Prefilters the bytes of a log, and passes the few relevant lines to the parsers.

A training log repeats a few lines with different numbers. Each block is therefore reduced to its templates, which are
its distinct lines without their digits, and only the templates are searched for the parsers' triggers. A trigger is a
pattern that starts with a literal and has no digits. `|` may only separate complete triggers.
"""

from __future__ import annotations

import re

from gpumon.logs import endings, lines, loss_values, notices, tracebacks
from gpumon.logs.lines import Line
from gpumon.logs.log_match import ScanResult
from gpumon.logs.outcomes import MAX_PROGRESS_LINES, MIN_PROGRESS_LINES

BLOCK_BYTES = 256 << 10
_ALL_TRIGGERS = sorted(
    {
        trigger
        for triggers in (*tracebacks.TRIGGERS, *endings.TRIGGERS, *notices.TRIGGERS)
        for trigger in triggers.split("|")
    }
)
_TRIGGER = re.compile("|".join(_ALL_TRIGGERS))
# A regex search skips quickly to the next character that can start a match. Triggers that start with a lower-case
# letter would defeat that in an alternation, so each is searched for separately.
_LOWERCASE_TRIGGERS = [trigger for trigger in _ALL_TRIGGERS if trigger[0].islower()]
_PREFILTERS = [
    *map(re.compile, _LOWERCASE_TRIGGERS),
    re.compile("|".join(trigger for trigger in _ALL_TRIGGERS if trigger not in _LOWERCASE_TRIGGERS)),
]
_PROGRESS = re.compile(
    r"(?:step|steps|iter|iterations?|itr|epoch|episode|loss)[\"' :=#|(\[]{1,30}\d|it/s(?<=\dit/s)|s/it(?<=\ds/it)"
)
_FINISHED = re.compile(r"training (?:is |has )?(?:complete|finished|done)|finished training|^done\b|train_runtime")
# After an error, this many lines are parsed even without a trigger.
_PARSE_WINDOW_LINES = 60
# After an error, this many lines are searched for progress.
_PROGRESS_WINDOW_LINES = 2000
_MAX_STREAMS = 4096


class Scanner:
    def __init__(self, result: ScanResult) -> None:
        self.result = result
        self.metrics = loss_values.create_trackers()
        self._partial_line = b""
        self._parse_lines_left = self._progress_lines_left = 0
        self._line_parser = lines.LineParser()
        self._termination_parser, self._notice_parser = endings.TerminationParser(result), notices.NoticeParser(result)
        self._traceback_parsers: dict[str, tracebacks.TracebackParser] = {}

    def feed(self, data: bytes) -> None:
        data = self._partial_line + data.replace(b"\0", b"")
        end = data.rfind(b"\n") + 1
        if len(data) - end > BLOCK_BYTES:
            end = max(end, data.rfind(b"\r") + 1) or len(data)
        self._partial_line = data[end:]
        self._scan_block(data[:end])

    def close(self) -> None:
        if self._partial_line:
            # A carriage return redraws a line, unless the log has no other line end.
            block = self._partial_line if self.result.line_count else self._partial_line.replace(b"\r", b"\n")
            self._scan_block(block.rstrip() + b"\n")
        for parser in self._traceback_parsers.values():
            parser.close()

    def _scan_block(self, block: bytes) -> None:
        digitless = block.translate(None, b"0123456789")
        distinct = set(digitless.replace(b"\r", b"\n").split(b"\n"))
        template_text = lines.clean_text(b"\n".join(distinct))
        nonfinite_metrics = [metric for metric in self.metrics if metric.prefilter(template_text)]
        has_trigger = any(prefilter.search(template_text) for prefilter in _PREFILTERS)
        if nonfinite_metrics or has_trigger or self._parse_lines_left or self._progress_lines_left:
            templates = dict(zip(distinct, template_text.split("\n"), strict=True))
            triggered = {template for template, text in templates.items() if has_trigger and _TRIGGER.search(text)}
            metric_values = {template: _check_metrics(text, nonfinite_metrics) for template, text in templates.items()}
            self._scan_lines(block, digitless, triggered, metric_values)
        self.result.line_count += digitless.count(b"\n")

    def _scan_lines(
        self,
        block: bytes,
        digitless: bytes,
        triggered: set[bytes],
        metric_values: dict[bytes, list[tuple[loss_values.MetricTracker, bool]]],
    ) -> None:
        physical_lines = zip(block.removesuffix(b"\n").split(b"\n"), digitless.split(b"\n"), strict=False)
        for number, (physical_line, line_template) in enumerate(physical_lines, self.result.line_count + 1):
            for raw, template in zip(
                physical_line.rstrip(b"\r").split(b"\r"), line_template.split(b"\r"), strict=False
            ):
                for metric, is_nonfinite in metric_values[template]:
                    metric.record_value(is_nonfinite, raw, number)
                if template in triggered or self._parse_lines_left:
                    self._parse_text(lines.clean_text(raw), number, template in triggered)
                elif self._progress_lines_left:
                    self._track_progress(lines.clean_text(raw[: lines.MAX_CHARACTERS]))

    def _parse_text(self, text: str, number: int, is_triggered: bool) -> None:
        match_count = self.result.match_count
        self._parse_lines_left = max(0, self._parse_lines_left - 1)
        for line in self._line_parser.parse_lines(text, number):
            if self._termination_parser.parse_stack_line(line) or self._dispatch_line(line, is_triggered):
                self._parse_lines_left = _PARSE_WINDOW_LINES
        if self.result.match_count > match_count:
            self._progress_lines_left = _PROGRESS_WINDOW_LINES

    def _dispatch_line(self, line: Line, is_triggered: bool) -> bool:
        """Returns whether a parser accepted `line`."""
        parser = self._get_traceback_parser(line)
        # An exception may also report a child's termination. `diagnosis.catalogue` interprets the rest of its message.
        is_reported = is_triggered and self._termination_parser.parse_line(line)
        if parser.parse_line(line):
            return True
        is_reported = is_reported or (is_triggered and self._notice_parser.parse_line(line))
        if is_reported or self._track_progress(line.text):
            parser.end_message()
            self._parse_lines_left //= 2
        else:
            parser.extend_message(line)
        return is_reported

    def _track_progress(self, text: str) -> bool:
        """Counts progress after an error.

        Returns whether `text` shows that the job is still running or has finished.
        """
        if not self._progress_lines_left:
            return False
        self._progress_lines_left -= 1
        text = text.lower()
        increment = 1 if _PROGRESS.search(text) else MIN_PROGRESS_LINES if _FINISHED.search(text) else 0
        self.result.progress_count += increment if self._progress_lines_left else MAX_PROGRESS_LINES
        return bool(increment)

    def _get_traceback_parser(self, line: Line) -> tracebacks.TracebackParser:
        if line.stream not in self._traceback_parsers:
            if len(self._traceback_parsers) >= _MAX_STREAMS:
                self._traceback_parsers.pop(next(iter(self._traceback_parsers))).close()
            self._traceback_parsers[line.stream] = tracebacks.TracebackParser(self.result)
        return self._traceback_parsers[line.stream]


def _check_metrics(
    template: str, metrics: list[loss_values.MetricTracker]
) -> list[tuple[loss_values.MetricTracker, bool]]:
    return [
        (metric, is_nonfinite) for metric in metrics if (is_nonfinite := metric.check_template(template)) is not None
    ]
