"""Syntax-highlighted source excerpts."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from gpumon.forensics.sources import quote_line
from gpumon.views.content.blocks import Listing
from gpumon.views.styled import ACCENT, BOLD, DIM, FAULT, Line, apply_tone, make_glyph_span, make_line, make_span

if TYPE_CHECKING:
    from pygments.lexer import Lexer
    from pygments.token import _TokenType

_MAX_LINE_LENGTH = 400
# Lexing starts at the enclosing definition, at most this many lines back. That avoids lexing a docstring as code, and
# is fast in a long file.
_MAX_LOOKBACK_LINES = 200


def build_excerpt(text: str, line_number: int, context_lines: int) -> Listing | None:
    lines = [part[:_MAX_LINE_LENGTH].rstrip("\r").expandtabs(4) for part in text.removesuffix("\n").split("\n")]
    if quote_line(lines, line_number) is None:
        return None
    first, last = max(1, line_number - context_lines), min(len(lines), line_number + context_lines)
    lookback = range(first, max(0, first - _MAX_LOOKBACK_LINES), -1)
    start = next(
        (number for number in lookback if lines[number - 1].lstrip().startswith(("def ", "class "))), lookback[-1]
    )
    visible = lines[first - 1 : last]
    indent = min((len(part) - len(part.lstrip(" ")) for part in visible if part.strip()), default=0)
    source = "\n".join(part[min(indent, len(part) - len(part.lstrip(" "))) :] for part in lines[start - 1 : last])
    listing = []
    for number, spans in enumerate(highlight_source(source)[first - start :], first):
        margin = f"{'▶' if number == line_number else ' '} {number:>{len(str(last))}}  "
        numbered = make_line(make_glyph_span(margin, f"{FAULT} {BOLD}" if number == line_number else DIM), spans)
        listing.append(apply_tone(numbered, "marked") if number == line_number else numbered)
    return Listing(listing)


@functools.lru_cache(maxsize=512)
def highlight_source(source: str) -> list[Line]:
    lexer, tones = _load_python_lexer()
    lines: list[Line] = [[]]
    for _, token_type, text in lexer.get_tokens_unprocessed(source):
        tone = next((tone for family, tone in tones if token_type in family), "")
        first, *rest = text.split("\n")
        lines[-1] += make_line(make_span(first, tone))
        lines += [make_line(make_span(part, tone)) for part in rest]
    return lines


@functools.cache
def _load_python_lexer() -> tuple[Lexer, list[tuple[_TokenType, str]]]:
    from pygments import token
    from pygments.lexers.python import PythonLexer

    return PythonLexer(), [
        (token.Comment, DIM),
        (token.Keyword, "violet"),
        (token.Operator.Word, "violet"),
        (token.String, "teal"),
        (token.Number, "sand"),
        (token.Name.Function, ACCENT),
        (token.Name.Class, ACCENT),
        (token.Name.Builtin, ACCENT),
    ]
