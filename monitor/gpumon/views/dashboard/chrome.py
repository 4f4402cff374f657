"""The elements around a page: the status line, tabs, key hints and dialogs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpumon.views.content import health, training
from gpumon.views.dashboard.keys import KeyBinding
from gpumon.views.drawing import boxes
from gpumon.views.drawing.boxes import FRAME_HEIGHT, FRAME_WIDTH
from gpumon.views.sources.source import Source
from gpumon.views.styled import (
    ACCENT,
    BOLD,
    DIM,
    FAULT,
    WARN,
    Line,
    apply_tone,
    get_line_width,
    join_parts,
    justify_line,
    make_line,
    make_span,
    make_status_span,
    wrap_line,
)

_DIALOG_WIDTH = 62


class DialogOption(NamedTuple):
    # The keys that select this option. The dialog displays only the first.
    keys: tuple[str, ...]
    description: str
    callback: Callable[[], None]


class Dialog(NamedTuple):
    title: str
    message: str
    options: list[DialogOption]


def render_status_line(source: Source, is_paused: bool, width: int) -> Line:
    tone, headline, facts = health.assess_health(source)
    left = make_line(
        " ",
        make_span("PAUSED  ", f"{WARN} {BOLD}") if is_paused else "",
        apply_tone([make_status_span(tone, headline)], BOLD),
    )
    while len(facts) > 1 and get_line_width(left) + get_line_width(join_parts(facts)) + 3 > width:
        facts.pop()
    return apply_tone(
        justify_line(left, make_line(" ", join_parts(facts), " "), width), "marked" if tone == FAULT else "bar"
    )


def render_tabs(titles: Sequence[tuple[str, str]], current_index: int, annotation: str, width: int) -> Line:
    """`titles` holds (title, short title) pairs. If the short titles do not fit, only the current tab is named."""

    def render_labels(names: Sequence[str], gap: str) -> Line:
        spans: Line = []
        for index, name in enumerate(names):
            label = make_line(make_span(str(index + 1), ACCENT), make_span(f" {name}" if name else "", DIM))
            tab = (
                apply_tone(make_line("[", label, "]"), f"{BOLD} {ACCENT} selected")
                if index == current_index
                else make_line(gap, label, gap)
            )
            spans += apply_tone(make_line("" if gap else " ", tab), click=("show_page", index))
        return spans

    full_titles, short_titles = [title for title, _ in titles], [short_title or title for title, short_title in titles]
    current_title_only = [name if index == current_index else "" for index, name in enumerate(short_titles)]
    layouts = (
        render_labels(names, gap)
        for names, gap in ((full_titles, " "), (short_titles, " "), (short_titles, ""), (current_title_only, ""))
    )
    tab_line = next(
        (layout for layout in layouts if get_line_width(layout) <= width), render_labels(current_title_only, "")
    )
    return (
        justify_line(tab_line, [make_span(annotation, DIM)], width)
        if get_line_width(tab_line) + len(annotation) + 2 <= width
        else tab_line
    )


def render_hints(page_keys: Sequence[KeyBinding], global_keys: Sequence[KeyBinding], width: int) -> Line:
    """Drop hints until the line fits in `width`. The last two, help and quit, are always kept."""

    def render_hint(key: KeyBinding) -> Line:
        return apply_tone(
            make_line(" ", make_span(key.label, f"{ACCENT} {BOLD}"), make_span(f" {key.hint} ", DIM)),
            click=[*key.actions.values()][-1],
        )

    visible_hints = [render_hint(key) for key in (*page_keys, *global_keys) if key.hint]
    while len(visible_hints) > 2 and sum(map(get_line_width, visible_hints)) >= width:
        del visible_hints[-3]
    return apply_tone(justify_line(make_line(*visible_hints[:-2]), make_line(*visible_hints[-2:]), width), "bar")


def render_bottom_bar(text: Line, right: str, width: int) -> Line:
    return apply_tone(justify_line(make_line(" ", text), [make_span(f"{right} " if right else "", DIM)], width), "bar")


def overlay_dialog(lines: list[Line], dialog: Dialog, width: int) -> list[Line]:
    dialog_width = min(_DIALOG_WIDTH, width)
    choices = [*((option.keys[0], option.description) for option in dialog.options), ("Esc", "go back")]
    body = [
        *([*wrap_line([make_span(dialog.message)], dialog_width - FRAME_WIDTH), []] if dialog.message else []),
        *(
            apply_tone(
                make_line(make_span(f"{key:<5}", f"{ACCENT} {BOLD}"), description),
                click=("answer_dialog", key.replace("Esc", "escape")),
            )
            for key, description in choices
        ),
    ]
    body = [[], *body, []] if len(body) + 4 <= len(lines) else body[FRAME_HEIGHT - len(lines) :]
    dialog_lines = boxes.render_box(dialog.title, body, dialog_width, len(body) + FRAME_HEIGHT, tone=ACCENT)
    dimmed_lines = [[item._replace(tone="rule", click=None) for item in text] for text in lines]
    return boxes.overlay_centered(dimmed_lines, [apply_tone(text, "bar") for text in dialog_lines], width)


def render_summary(source: Source, width: int) -> list[Line]:
    """Render the fallback for a terminal that is too small for the pages."""
    tone, headline, facts = health.assess_health(source)
    trainer = next(iter(training.list_trainers(source)), None)
    chart_headlines = (
        [chart.format_headline() for chart in training.build_charts(source, trainer, last_step_count=1)]
        if trainer
        else []
    )
    summary_lines = [
        [make_status_span(tone, headline)],
        join_parts(facts[:3]),
        *chart_headlines,
        [make_span("q quits; enlarge for more", DIM)],
    ]
    return [part for text in summary_lines for part in wrap_line(text, width)]
