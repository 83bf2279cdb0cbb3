"""Run `stackllm demo` and draw what it prints as docs/demo.svg, or as the file named."""

import io
import re
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from rich.console import Console
from rich.text import Text

from stackllm.cli._demo import run_simulated

COLUMNS, CELL, LINE, PADDING = 104, 8.4, 22, 22
FONTS = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
BACKGROUND, PLAIN, DIM = "#14181f", "#dfe5ec", "#8d97a5"
COLOURS = {1: "#f4776f", 2: "#62c98b", 3: "#e6bb5c", 4: "#6aaefc", 5: "#c79af7"}
# Bars and branches are shapes, and each word is placed and sized, so any font lines up.
PIECES = re.compile(r"█+|░+|[◆├└│─]|[!-~]+")


def draw(piece, x, y, colour, weight):
    width, middle, stem = len(piece) * CELL, y + LINE / 2, x + CELL / 2
    strokes = {
        "│": f"M{stem:g} {y}v{LINE}",
        "├": f"M{stem:g} {y}v{LINE}M{stem:g} {middle:g}h{CELL / 2:g}",
        "└": f"M{stem:g} {y}V{middle:g}h{CELL / 2:g}",
        "─": f"M{x:g} {middle:g}h{CELL}",
    }
    if piece in strokes:
        return f'<path d="{strokes[piece]}" stroke="{colour}" fill="none"/>'
    if piece == "◆":
        return f'<path d="M{stem:g} {middle - 5:g}l5 5-5 5-5-5z" fill="{colour}"/>'
    if piece[0] in "█░":
        size = f'x="{x:g}" y="{y + 4}" width="{width:g}" height="{LINE - 8}"'
        return f'<rect {size} fill="{colour}" opacity="{1 if piece[0] == "█" else 0.35}"/>'
    place = f'x="{x:g}" y="{y + 16}" textLength="{width:g}"'
    return f'<text {place} fill="{colour}" font-weight="{weight}">{escape(piece)}</text>'


def shapes(lines, console):
    for row, line in enumerate(lines):
        for piece in PIECES.finditer(line.plain):
            style = line.get_style_at_offset(console, piece.start())
            colour = COLOURS[style.color.number] if style.color else DIM if style.dim else PLAIN
            x, y = PADDING + piece.start() * CELL, PADDING + row * LINE
            yield draw(piece[0], x, y, colour, "bold" if style.bold else "normal")


def main(path):
    output = io.StringIO()
    console = Console(
        file=output, width=COLUMNS, force_terminal=True, color_system="standard", _environ={}
    )
    console.print(Text("$ stackllm demo", "bold"))
    run_simulated(console)
    lines = Text.from_ansi(output.getvalue().rstrip()).split(allow_blank=True)
    width, height = round(COLUMNS * CELL) + 2 * PADDING, len(lines) * LINE + 2 * PADDING
    svg = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="{FONTS}" font-size="14">',
        "<title>stackllm demo: a tool loop, and its spans with one failed attempt</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>',
        *shapes(lines, console),
        "</svg>\n",
    ]
    path.write_text("\n".join(svg), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs/demo.svg")
