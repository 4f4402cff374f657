"""Charts and text, given the values that a failing job produces."""

import math
import random

import pytest

from gpumon.state import series
from gpumon.views.content import formatting
from gpumon.views.content.charts import Chart, Plot, Trace
from gpumon.views.drawing import braille
from gpumon.views.export import svg
from gpumon.views.styled import get_line_width, get_plain_text, make_span, wrap_line


def build_chart(values, **options):
    return Chart("loss", [Trace(range(len(values)), values)], **options)


@pytest.mark.parametrize("log", [None, True])
@pytest.mark.parametrize(
    "values",
    [
        [1.0],
        [0.0] * 9,
        [1.6e10] * 9,
        [math.nan] * 9,
        [1.0, math.inf, 2.0, -math.inf],
        [1.7e308, -1.7e308, 1.7e308],
        [1.7e308] * 900,
        [5e-324, 1.7e308],
        [1.0, 1.0 + 1e-15],
    ],
)
def test_any_values_are_drawn_and_nonfinite_values_are_marked(values, log):
    chart, has_nonfinite = build_chart(values, log=log), not all(map(math.isfinite, values))
    for width, height in ((12, 3), (40, 6), (200, 30)):
        lines = braille.render_chart(chart, width, height)
        assert [get_line_width(line) for line in lines] == [width] * height
        assert ("✗" in get_plain_text(lines[1])) == has_nonfinite
    picture = svg.render_chart(chart)
    assert ("✗" in picture, "nan" in picture, "inf" in picture) == (has_nonfinite, False, False)


def test_a_line_does_not_bridge_a_nan():
    ((_, bars),) = Plot(build_chart([1.0, 2.0, math.nan, 3.0, 4.0]), 5).bars
    assert [(bar.column, bar.is_connected) for bar in bars] == [(0, False), (1, True), (3, False), (4, True)]


def test_one_spike_in_a_million_steps_still_reaches_the_top_of_its_chart():
    generator, steps = random.Random(0), series.StepSeries()
    spikes = {series.LOSS: 123_456, series.GRADIENT_NORM: 654_321, series.SECONDS: 7}
    baseline_rows = [[generator.random() for _ in range(11)] for _ in range(5000)]
    for first_step in range(0, 1_000_000, len(baseline_rows)):
        rows = [[step, *row] for step, row in enumerate(baseline_rows, first_step)]
        for column, step in spikes.items():
            if first_step <= step < first_step + len(rows):
                rows[step - first_step][column] = 50.0
        steps.extend(rows)
    assert len(steps.rows) <= series.MAX_ROWS
    for column, step in spikes.items():
        plot = Plot(Chart("", [Trace(*series.get_column_points(steps.rows, column))]), 101)
        assert (plot.high, [bar.column for bar in plot.bars[0][1] if bar.high == 1]) == (50, [round(step / 10_000)])


def test_a_heat_map_has_equal_step_intervals_and_keeps_the_maximum():
    cells = formatting.resample_values([0, 1, 2, 50, 51, 100], [1, 9, 2, math.inf, 3, None], 4)
    assert cells == [9, 2, math.inf, 3]


def test_wide_characters_are_not_split_and_control_codes_are_escaped():
    text = "損失が発散しました" * 3
    lines = wrap_line([make_span(text)], 11)
    assert max(map(get_line_width, lines)) <= 11 and "".join(map(get_plain_text, lines)) == text
    assert make_span("a\x1b]0;title\x07\u202eb").text == "a\\x1b]0;title\\x07\\u202eb"
