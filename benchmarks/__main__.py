"""Measure stackllm and its peers, and rewrite the figures in docs/performance.md."""

import argparse
import math
import sys
import tempfile
import time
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


_FULL, _QUICK = Effort(7, 0.6, 20_000), Effort(1, 0.05, 1000)


def _compare(
    environments: Environments, url: str, effort: Effort, deadline: float
) -> tuple[report.Figures, int]:
    """Each client's best figures, and how many rounds there was time for.

    The clients take turns, so that a busy spell on the machine falls on all of them.
    """
    best: dict[str, dict[str, float]] = {name: {} for name in CONTESTANTS}
    for number in range(1, effort.rounds + 1):
        started = time.monotonic()
        for name, contestant in CONTESTANTS.items():
            _progress(f"round {number}: {name}")
            for setup in ("bare", "production"):
                job = ("compare", name, url, effort.seconds, setup)
                for key, new in environments.measure(contestant.package, *job).items():
                    best[name][key] = min(new, best[name].get(key, new))
        now = time.monotonic()
        if now + (now - started) > deadline:
            break
    return best, number


def _run(
    environments: Environments, url: str, effort: Effort, deadline: float
) -> tuple[dict[str, str], str]:
    """The page's regions, and the chart."""

    def on_each_transport(job: str, *amounts: float) -> dict[str, Any]:
        _progress(job)
        return {
            title: environments.measure("stackllm", job, name, url, *amounts)
            for title, name in _TRANSPORTS.items()
        }

    versions = ", ".join(f"{name} {number}" for name, number in environments.versions().items())
    _progress("layers")
    regions = {
        "layers": report.layers(environments.measure("stackllm", "layers", effort.seconds / 2)),
        "growth": report.growth(on_each_transport("growth", effort.seconds, min(3, effort.rounds))),
        "memory": report.memory(on_each_transport("memory", effort.calls)),
    }
    figures, rounds = _compare(environments, url, effort, deadline)
    regions["comparison"] = (
        f"![The table below, as bars](performance.svg)\n\n{report.comparison(figures)}\n\n"
        f"Measured on {report.machine()}, with {versions}. Rounds: {rounds}."
    )
    return regions, chart(figures)


def _progress(text: str) -> None:
    print(text, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="print rough figures; change no file")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="start no round that would end after this"
    )
    parser.add_argument(
        "--environments", type=Path, metavar="FOLDER", help="keep the peers here, for the next run"
    )
    options = parser.parse_args()
    effort = _QUICK if options.quick else _FULL
    deadline = time.monotonic() + 60 * options.minutes
    with tempfile.TemporaryDirectory() as scratch, serving("benchmarks.canned_server") as url:
        _progress("installing")
        environments = Environments(Path(options.environments or scratch).resolve())
        regions, svg = _run(environments, url, effort, deadline)
    print(*regions.values(), sep="\n\n")
    page = report.rewrite(_PAGE.read_text("utf-8"), regions)
    if not options.quick:
        _PAGE.write_text(page, "utf-8")
        _PAGE.with_suffix(".svg").write_text(svg, "utf-8")


if __name__ == "__main__":
    main()
