"""A bulk job's outcomes, as columns beside the input's."""

from decimal import Decimal
from pathlib import Path

from .._records.response import Response
from .._util.json import Json
from ._tables import Table, folded, read_table, unique
from ._terminal import UNFINISHED, CommandError


class Results:
    """`table` starts with every row marked as not run, and `record()` fills rows in."""

    def __init__(self, source: Table, schema: Json | None) -> None:
        columns = list(source.columns)

        def add(name: str) -> str:
            taken = folded(name) in map(folded, columns)
            columns.append(unique(f"answer_{name}" if taken else name, columns))
            return columns[-1]

        self._fields = {field: add(field) for field in (schema or {}).get("properties", ())}
        self._answer = None if self._fields else add("answer")
        self._error, self._cost = add("error"), add("cost")
        blank = dict.fromkeys(columns[len(source.columns) :]) | {self._error: "not run"}
        self._has_schema = schema is not None
        self.table = Table(columns, [row | blank for row in source.rows])
        self.answered = 0
        self.cost: Decimal | None = None

    def record(self, index: int, outcome: Response | Exception) -> None:
        row = self.table.rows[index]
        if isinstance(outcome, Response):
            if self._answer:
                row[self._answer] = outcome.parsed if self._has_schema else outcome.text
            elif isinstance(outcome.parsed, dict):
                row |= {column: outcome.parsed.get(f) for f, column in self._fields.items()}
            row[self._error] = UNFINISHED.get(outcome.finish_reason)
            self.answered += row[self._error] is None
        else:
            row[self._error] = str(outcome) or type(outcome).__name__
        if (cost := getattr(outcome, "total_cost", None)) is not None:
            row[self._cost] = float(cost)
            self.cost = (self.cost or 0) + cost

    def answered_in(self, earlier_output: Path) -> int:
        """How many rows of an earlier run's output have no error. 0 if it isn't such a file."""
        try:
            rows = read_table(earlier_output, [self._error]).rows
        except CommandError:
            return 0
        return sum(self._error in row and not row[self._error] for row in rows)
