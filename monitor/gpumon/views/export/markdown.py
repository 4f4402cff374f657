"""Renders the report as Markdown, for pasting into an issue."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from gpumon.util.version import __version__
from gpumon.views.content import health, report
from gpumon.views.content.blocks import Block, Facts, Heading, Paragraph
from gpumon.views.drawing import document
from gpumon.views.sources.source import Source
from gpumon.views.styled import Part, get_plain_text, make_line

_WIDTH = 100
# GitHub limits an issue body to 65,536 characters.
_MAX_CHARACTERS = 60_000
_EXPANDED_SECTIONS = (report.CAUSE, "Verdict", "Environment")
# Matches text that no Markdown dialect interprets as markup, a link, a mention or an emoji.
_PLAIN_TEXT_PATTERN = re.compile(r"(?!.*www\.)(?:[^\W_]|[ ,.;'%()/=+–·●▲✗-]|:(?= )|(?<=[^\W_])_(?=[^\W_]))*")


def render_report(source: Source) -> str:
    _, headline, facts = health.assess_health(source)
    parts = [f"# {_render_inline(headline)}", _render_inline(" · ".join(facts))]
    omitted_titles = []
    for title, blocks in sorted(
        report.build_sections(source), key=lambda section: section.title not in _EXPANDED_SECTIONS
    ):
        body = "\n\n".join(_render_blocks(blocks))
        if title in _EXPANDED_SECTIONS:
            parts.append(f"## {title}\n\n{body}")
        elif sum(map(len, parts)) + len(body) > _MAX_CHARACTERS:
            omitted_titles.append(title)
        else:
            parts.append(f"<details><summary>{title}</summary>\n\n{body}\n\n</details>")
    omission_note = f" Left out for length: {', '.join(omitted_titles)}." if omitted_titles else ""
    return "\n\n".join(
        [*parts, f"Made by gpumon {__version__}. Credentials are masked by name and shape.{omission_note}\n"]
    )


def _render_blocks(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Heading(title, annotation):
                yield f"### {_render_inline(title)}" + (f" ({_render_inline(annotation)})" if annotation else "")
            case Paragraph(content):
                yield _render_inline(content)
            case Facts(rows):
                yield "\n".join(
                    _render_fact(label, value, is_first=not index) for index, (label, value) in enumerate(rows)
                )
            case _:
                lines = "\n".join(get_plain_text(spans).rstrip() for spans in document.render_blocks([block], _WIDTH))
                fence = _build_code_delimiter(lines, 3)
                yield f"{fence}text\n{lines}\n{fence}"


def _render_fact(label: str, value: Part, is_first: bool) -> str:
    return (
        f"- **{_render_inline(label)}** {_render_inline(value)}"
        if label
        else f"{'' if is_first else '  '}- {_render_inline(value)}"
    )


def _render_inline(part: Part) -> str:
    """Render `part` as a code span unless it is plain text. Backslash escapes do not prevent links or mentions."""
    content = get_plain_text(make_line(part)).strip()
    if _PLAIN_TEXT_PATTERN.fullmatch(content) and not re.match(r"[-+=]|\d+[.)] ", content):
        return content
    delimiter, padding = _build_code_delimiter(content, 1), " " * ("`" in content)
    return f"{delimiter}{padding}{content}{padding}{delimiter}"


def _build_code_delimiter(content: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", content))])
