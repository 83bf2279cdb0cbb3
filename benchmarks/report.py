"""The figures as Markdown, and their place in the docs."""

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .clients import BASELINE, CONTESTANTS

COLUMNS = {
    "short": "One short call",
    "history": "201 messages, 20 tools",
    "dicts": "The same, as dicts",
    "stream": "1,000 deltas",
    "production": "Short call, production",
    "traced": "Deltas, production",
    "fan-out": "2 waves of 500 calls",
    "start": "Start-up",
}
Figures = Mapping[str, Mapping[str, float]]
Series = Mapping[str, Mapping[str, Sequence[float]]]


def duration(milliseconds: float) -> str:
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:.2f} s"
    return f"{milliseconds:.2f} ms" if milliseconds < 10 else f"{milliseconds:.0f} ms"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    return (
        f"{os.cpu_count()} cores of {processor}, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def comparison(figures: Figures) -> str:
    def cell(row: Mapping[str, float], column: str) -> str:
        if column not in row:
            return ""
        return f"{duration(row[column])} ({row[column] / figures[BASELINE][column]:.2f})"

    rows = ([name, *(cell(row, column) for column in COLUMNS)] for name, row in figures.items())
    bare = dict.fromkeys(each.package for each in CONTESTANTS.values() if not each.traced)
    return (
        f"{table(['Client', *COLUMNS.values()], rows)}\n\n"
        f"{' and '.join(bare)} have no production set-up, and run bare in every column."
    )


def layers(costs: Mapping[str, Sequence[float]]) -> str:
    rows = (
        [name, *(f"{cost * 1000:,.0f} µs" if cost >= 0.001 else "< 1 µs" for cost in pair)]
        for name, pair in costs.items()
    )
    return table(["Layer", COLUMNS["short"], COLUMNS["history"]], rows)


def growth(by_client: Series) -> str:
    return _side_by_side("Ten times the work", by_client, {"CPU": "{:.1f}x", "memory": "{:.1f}x"})


def memory(by_client: Series) -> str:
    formats = {"peak resident": "{:.1f} MiB", "heap blocks": "{:,}"}
    return _side_by_side("Calls made", by_client, formats)


def _side_by_side(corner: str, by_client: Series, formats: Mapping[str, str]) -> str:
    rows: dict[str, list[str]] = {}
    for series in by_client.values():
        for title, values in series.items():
            rows.setdefault(title, [title]).extend(map(str.format, formats.values(), values))
    header = [f"{client}: {quantity}" for client in by_client for quantity in formats]
    return table([corner, *header], rows.values())


def rewrite(page: str, regions: Mapping[str, str]) -> str:
    """`page` with new text between each `<!-- name -->` and `<!-- /name -->`."""
    for name, text in regions.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = page.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise ValueError(f"the page has no region from {opening} to {closing}")
        page = f"{before}{opening}\n{text}\n{closing}{after}"
    return page
