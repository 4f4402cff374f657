"""Renders a screen as SVG. Lines, blocks and braille are paths, as in many terminals, so no font distorts them."""

import itertools
from collections import defaultdict
from html import escape

WIDTH, HEIGHT, MARGIN, TITLE_HEIGHT = 9, 18, 10, 32
FONT = "ui-monospace,'SF Mono',Menlo,Consolas,'DejaVu Sans Mono',monospace"
# For each character: the key in STROKES, and the path from the top left of the cell.
SHAPES = {
    "─": ("thin", "m0 9.5h9"),
    "│": ("thin", "m4.5 0v18"),
    "├": ("thin", "m4.5 0v18m0-8.5h4.5"),
    "└": ("thin", "m4.5 0v9.5h4.5"),
    "╭": ("thin", "m4.5 18v-4q0-4.5 4.5-4.5"),
    "╮": ("thin", "m4.5 18v-4q0-4.5-4.5-4.5"),
    "╰": ("thin", "m4.5 0v5q0 4.5 4.5 4.5"),
    "╯": ("thin", "m4.5 0v5q0 4.5-4.5 4.5"),
    "┊": ("thin", "m4.5 1v4m0 5v4"),
    "┄": ("thin", "m1 9.5h2m3 0h2"),
    "━": ("thick", "m0 9.5h9"),
    **{block: ("block", f"m4.5 18v-{2.25 * eighths:g}") for eighths, block in enumerate("▁▂▃▄▅▆▇", 1)},
}
STROKES = {
    "thin": 'stroke-width="1"',
    "thick": 'stroke-width="4"',
    "block": 'stroke-width="9" shape-rendering="crispEdges"',
    "dot": 'stroke-width="2.9" stroke-linecap="round"',
    "background": 'stroke-width="18" shape-rendering="crispEdges"',
}
# The column and the row of each bit of a braille character.
DOTS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]


def render_svg(strips, title, colours):
    paths, texts = defaultdict(list), []
    for row, strip in enumerate(strips):
        x, y = 0, row * HEIGHT
        for text, style, _ in strip.simplify():
            foreground, background = style.color.triplet.hex, style.bgcolor.triplet.hex
            if background != colours["page"]:
                paths["background", background].append(f"M{x} {y + HEIGHT // 2}h{len(text) * WIDTH}")
            for is_word, group in itertools.groupby(text, lambda character: "!" <= character <= "~"):
                for fragment in ["".join(group)] if is_word else group:
                    if fragment in SHAPES:
                        paths[SHAPES[fragment][0], foreground].append(f"M{x} {y}{SHAPES[fragment][1]}")
                    elif "\u2800" <= fragment <= "\u28ff":
                        paths["dot", foreground] += _render_dots(fragment, x, y)
                    elif fragment != " ":
                        texts.append(_render_text(fragment, x, y, foreground, style.bold))
                    x += len(fragment) * WIDTH
    path_elements = [
        f'<path stroke="{colour}" {STROKES[stroke]} d="{"".join(parts)}"/>'
        for (stroke, colour), parts in sorted(paths.items(), key=lambda item: item[0][0] != "background")
    ]
    width = strips[0].cell_length * WIDTH + 2 * MARGIN
    height = len(strips) * HEIGHT + TITLE_HEIGHT + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"',
            f' font-family="{FONT}" font-size="15">',
            f'<rect width="{width}" height="{height}" rx="8" fill="{colours["page"]}" stroke="{colours["rule"]}"/>',
            f'<text x="50%" y="21" text-anchor="middle" font-size="13" fill="{colours["dim"]}">{escape(title)}</text>',
            f'<g transform="translate({MARGIN} {TITLE_HEIGHT})" fill="none">',
            *path_elements,
            *texts,
            "</g></svg>\n",
        ]
    )


def _render_dots(character, x, y):
    positions = [position for bit, position in enumerate(DOTS) if ord(character) >> bit & 1]
    return [f"M{x + 2.25 + 4.5 * column:g} {y + 2.25 + 4.5 * row:g}h0" for column, row in positions]


def _render_text(word, x, y, foreground, is_bold):
    weight = ' font-weight="bold"' if is_bold else ""
    return (
        f'<text x="{x}" y="{y + 14}" textLength="{len(word) * WIDTH}" fill="{foreground}"{weight}>{escape(word)}</text>'
    )
