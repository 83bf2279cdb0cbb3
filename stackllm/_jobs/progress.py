"""Reporting the outcomes of `map()` and `bulk()` as they come."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from decimal import Decimal

from .row_arguments import Outcome

Progress = bool | Callable[[Outcome], object]


@contextmanager
def reporter(progress: Progress, inputs: object) -> Iterator[Callable[[Outcome], object]]:
    """A function to call with each outcome. For True, it draws a bar on stderr."""
    if progress is not True:
        yield progress or (lambda outcome: None)
        return
    from rich import console
    from rich import progress as bars

    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("rows, {task.fields[tally]}"),
        bars.TimeRemainingColumn(),
    )
    tally, on_stderr = _Tally(), console.Console(stderr=True)
    with bars.Progress(*columns, console=on_stderr, redirect_stdout=False) as bar:
        task = bar.add_task(
            "", total=len(inputs) if isinstance(inputs, Sized) else None, tally=tally
        )

        def report(outcome: Outcome) -> None:
            tally.add(outcome)
            bar.advance(task)

        yield report


class _Tally:
    """Failures and dollars so far. Dollars are shown once the `Cost` layer has priced a call."""

    def __init__(self) -> None:
        self._failures = 0
        self._dollars: Decimal | None = None

    def add(self, outcome: Outcome) -> None:
        self._failures += isinstance(outcome, Exception)
        if isinstance(cost := getattr(outcome, "total_cost", None), Decimal):
            self._dollars = cost + (self._dollars or 0)

    def __str__(self) -> str:
        dollars = "" if self._dollars is None else f", ${self._dollars:,.4f}"
        return f"{self._failures} failed{dollars}"
