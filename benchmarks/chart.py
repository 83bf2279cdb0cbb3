"""The comparison as an SVG: a panel of bars for each column, each on its own linear scale."""

from collections.abc import Iterator
from html import escape

from .report import COLUMNS, Figures, duration

_NAMES, _PANEL, _BAR, _ROW, _TOP = 180, 165, 100, 26, 44
_ACROSS = 4
"""Panels side by side. The rest go in further bands below."""


def chart(figures: Figures) -> str:
    rows = {name: row for name, row in figures.items() if row.keys() >= COLUMNS.keys()}
    columns, band_height = list(COLUMNS), _TOP + _ROW * len(rows) + 8
    bands = [columns[start : start + _ACROSS] for start in range(0, len(columns), _ACROSS)]
    width, height = _NAMES + _PANEL * _ACROSS, band_height * len(bands)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
            'font-family="sans-serif" font-size="12" fill="#1f2328">',
            "<title>The cost of each client. Shorter is better.</title>",
            f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
            *(
                shape
                for number, band in enumerate(bands)
                for shape in _band(rows, band, band_height * number)
            ),
            "</svg>\n",
        ]
    )


def _band(rows: Figures, columns: list[str], top: int) -> Iterator[str]:
    yield f'<g transform="translate(0 {top})">'
    yield from (_text(10, _TOP + _ROW * n + 13, name) for n, name in enumerate(rows))
    for position, column in enumerate(columns):
        yield from _panel(rows, column, position)
    yield "</g>"


def _panel(rows: Figures, column: str, position: int) -> Iterator[str]:
    left, longest = _NAMES + _PANEL * position, max(row[column] for row in rows.values())
    yield f'<g font-weight="bold">{_text(left, 26, COLUMNS[column])}</g>'
    for number, (name, row) in enumerate(rows.items()):
        top, length = _TOP + _ROW * number, _BAR * row[column] / longest
        colour = "#0969da" if name.startswith("stackllm") else "#afb8c1"
        yield f'<rect x="{left}" y="{top}" width="{length:.1f}" height="18" fill="{colour}"/>'
        yield _text(left + length + 5, top + 13, duration(row[column]))


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y}">{escape(text)}</text>'
