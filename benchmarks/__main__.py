"""Measure stackllm and its peers, and rewrite the figures in docs/performance.md."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from . import report
from .chart import chart
from .clients import CONTESTANTS
from .environments import Environments
from .processes import ROOT, serving

_PAGE = ROOT / "docs" / "performance.md"
_TRANSPORTS = {"Default": "stackllm", "Fast": "stackllm, fast transport"}


class Effort(NamedTuple):
    rounds: int
    seconds: float
    """Of CPU time, for each figure."""
    calls: int
    """For the memory run."""


_FULL, _QUICK = Effort(7, 0.6, 50_000), Effort(1, 0.05, 1000)


def _compare(environments: Environments, url: str, effort: Effort) -> report.Figures:
    """The clients take turns, so that a busy spell on the machine falls on all of them."""
    best: dict[str, dict[str, float]] = {name: {} for name in CONTESTANTS}
    for number in range(1, effort.rounds + 1):
        for name, contestant in CONTESTANTS.items():
            _progress(f"round {number} of {effort.rounds}: {name}")
            figures = environments.measure(contestant.package, "compare", name, url, effort.seconds)
            best[name] = {key: min(new, best[name].get(key, new)) for key, new in figures.items()}
    return best


def _run(environments: Environments, url: str, effort: Effort) -> tuple[dict[str, str], str]:
    """The page's regions, and the chart."""

    def on_each_transport(job: str, amount: float) -> dict[str, Any]:
        _progress(job)
        return {
            title: environments.measure("stackllm", job, name, url, amount)
            for title, name in _TRANSPORTS.items()
        }

    figures = _compare(environments, url, effort)
    versions = ", ".join(f"{name} {number}" for name, number in environments.versions().items())
    regions = {
        "comparison": "![The table below, as bars](performance.svg)\n\n"
        f"{report.comparison(figures)}\n\nMeasured on {report.machine()}, with {versions}.",
        "layers": report.layers(environments.measure("stackllm", "layers", effort.seconds / 2)),
        "growth": report.growth(on_each_transport("growth", effort.seconds)),
        "memory": report.memory(on_each_transport("memory", effort.calls)),
    }
    return regions, chart(figures)


def _progress(text: str) -> None:
    print(text, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="print rough figures; change no file")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder, serving("benchmarks.canned_server") as url:
        _progress("installing")
        regions, svg = _run(Environments(Path(folder)), url, _QUICK if quick else _FULL)
    print(*regions.values(), sep="\n\n")
    page = report.rewrite(_PAGE.read_text("utf-8"), regions)
    if not quick:
        _PAGE.write_text(page, "utf-8")
        _PAGE.with_suffix(".svg").write_text(svg, "utf-8")


if __name__ == "__main__":
    main()
