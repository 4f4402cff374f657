"""Renders the report as a self-contained HTML page, with no scripts, web fonts or network requests."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources

from gpumon.util.version import __version__
from gpumon.views import palette
from gpumon.views.content import health, report
from gpumon.views.content.blocks import Block, Facts, Heading, Listing, Paragraph, Table, render_cell
from gpumon.views.content.charts import Chart
from gpumon.views.export import svg
from gpumon.views.sources.source import Source
from gpumon.views.styled import Part, get_plain_text, join_parts, make_line, make_span, make_status_span

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_GRAPHIC_CELL_WIDTH = 28


def render_report(source: Source) -> str:
    tone, headline, facts = health.assess_health(source)
    sections = report.build_sections(source)
    links = "".join(f'<a href="#{title.lower()}">{title}</a>' for title, _ in sections)
    body = "".join(
        f'<section id="{title.lower()}"><h2>{title}</h2>\n{"".join(_render_blocks(blocks))}</section>\n'
        for title, blocks in sections
    )
    status_html = _render_inline(make_status_span(tone, headline))
    header = f'<h1>{status_html}</h1><p class="dim">{_render_inline(join_parts(facts))}</p>'
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>gpumon: {escape(make_span(headline).text)}</title>
<style>{_build_stylesheet()}</style></head>
<body><header>{header}</header>
<nav>{links}</nav>
<main>{body}</main>
<footer class="dim">Made by gpumon {__version__}. Credentials are masked by name and shape.
It quotes source, output and training data.</footer>
</body></html>
"""


def _build_stylesheet() -> str:
    light, dark = (
        ";".join(f"--{name}:{color}" for name, color in theme.items()) for theme in (palette.LIGHT, palette.DARK)
    )
    tones = "".join(
        f".{name}{{{'background' if name in palette.BACKGROUNDS else 'color'}:var(--{name})}}" for name in palette.DARK
    )
    layout = resources.files(__package__).joinpath("page.css").read_text()
    return f":root{{{light}}}@media(prefers-color-scheme:dark){{:root{{{dark}}}}}\n{layout}{tones}"


def _render_blocks(blocks: Sequence[Block]) -> Iterator[str]:
    for are_charts, group in itertools.groupby(blocks, key=lambda block: isinstance(block, Chart)):
        rendered = "\n".join(map(_render_block, group))
        yield f'<div class="charts">{rendered}</div>\n' if are_charts else f"{rendered}\n"


def _render_block(block: Block) -> str:
    match block:
        case Heading(text, annotation):
            return f'<h3>{_render_inline(text)} <small class="dim">{_render_inline(annotation)}</small></h3>'
        case Paragraph(text):
            return f"<p>{_render_inline(text)}</p>"
        case Facts(rows):
            items = (f"<dt>{_render_inline(label)}</dt><dd>{_render_inline(value)}</dd>" for label, value in rows)
            return f"<dl>{''.join(items)}</dl>"
        case Listing(lines):
            return "<pre>" + "\n".join(map(_render_inline, lines)) + "</pre>"
        case Table():
            return f'<div class="wide"><table>{"".join(_render_rows(block))}</table></div>'
        case Chart():
            caption = f"{_render_inline(block.format_headline())}<small>{_render_inline(block.format_legend())}</small>"
            return f"<figure><figcaption>{caption}</figcaption>{svg.render_chart(block)}</figure>"


def _render_rows(table: Table) -> Iterator[str]:
    titles = [[column.title for column in table.columns]] if any(column.title for column in table.columns) else []
    for tag, rows in (("th", titles), ("td", table.rows)):
        for row in rows:
            alignments = (' class="right"' if column.align_right else "" for column in table.columns)
            cells = (
                f"<{tag}{alignment}>{_render_inline(render_cell(cell, _GRAPHIC_CELL_WIDTH))}</{tag}>"
                for alignment, cell in zip(alignments, row, strict=True)
            )
            yield f"<tr>{''.join(cells)}</tr>\n"


def _render_inline(part: Part) -> str:
    fragments = []
    for tone, group in itertools.groupby(make_line(part), key=lambda item: item.tone.strip()):
        text = escape(get_plain_text(list(group)))
        fragments.append(f'<span class="{tone}">{text}</span>' if tone else text)
    return "".join(fragments)
