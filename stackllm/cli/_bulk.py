"""`stackllm bulk`: a bulk job over the rows of a file."""

import asyncio
import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from .._client.client import Client
from .._records.errors import BudgetExceededError, UnknownPriceError
from .._records.response import Response
from .._records.tokens import Tokens
from .._util.json import Json
from ..middleware import Budget, Cost, SQLiteStore
from ..providers._batches import batch_format_for
from . import _dry_run, _options
from ._options import (
    BaseUrl,
    ClientName,
    MaxTokens,
    Model,
    Reasoning,
    SchemaFile,
    Strategy,
    System,
    Temperature,
    option,
)
from ._policy import exporting_telemetry
from ._tables import JSONL_SUFFIXES, Table, as_text, folded, read_table, unique, write_table
from ._terminal import UNFINISHED, CommandError, console, dollars, tell, write

# Not str.format, which would follow `.` and `[` in a column's name. Braces around a quote are
# left alone, so that an example of JSON needs no escaping.
_PLACEHOLDER = re.compile(r"""\{\{|\}\}|\{([^{}"'\n]+)\}""")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = [name for name in dict.fromkeys(_PLACEHOLDER.findall(text)) if name]
        if not self.fields:
            raise typer.BadParameter(
                'it must name a column in braces, as in "Classify: {text}"', param_hint="--prompt"
            )

    def prompts(self, columns: Sequence[str], rows: Sequence[Json]) -> list[str | None]:
        """Each row's prompt, or None for a row whose named columns are all empty."""
        by_field = {field: _column_for(field, columns) for field in self.fields}
        return [self._fill({f: as_text(row.get(c)) for f, c in by_field.items()}) for row in rows]

    def _fill(self, values: dict[str, str]) -> str | None:
        if not any(value.strip() for value in values.values()):
            return None
        return _PLACEHOLDER.sub(lambda m: values[m[1]] if m[1] else m[0][0], self._text)


def _column_for(field: str, columns: Sequence[str]) -> str:
    alike = [column for column in columns if folded(column) == folded(field)]
    if not alike:
        raise CommandError(
            f"the prompt names {{{field}}}, but the columns are {list(columns)}; "
            "write {{ and }} for literal braces"
        )
    return field if field in alike else alike[0]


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


# Lower than ask's, since --budget must reserve this much for each row in flight.
_ANTHROPIC_MAX_TOKENS = 1024
_RowId = tuple[str, int]


def bulk(
    rows: Annotated[Path, typer.Argument(metavar="ROWS", help="A CSV or JSONL file, or -.")],
    prompt: Annotated[str, option("--prompt -p", "What to ask, with {column} in it.", "TEXT")],
    output: Annotated[Path | None, option("--output -o", "A .csv or .jsonl file.", "FILE")] = None,
    model: Model = None,
    base_url: BaseUrl = None,
    client_name: ClientName = None,
    system: System = None,
    schema: SchemaFile = None,
    strategy: Strategy = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    reasoning: Reasoning = None,
    concurrency: Annotated[int, option("--concurrency", "Default: 16.", "N", min=1)] = 16,
    batch: Annotated[bool, option("--batch", "Use the vendor's batch API, at half price.")] = False,
    cancel: Annotated[
        bool, option("--cancel", "Cancel the job's batches, and keep what they finished.")
    ] = False,
    budget: Annotated[
        float | None, option("--budget", "A cap on all the runs that have it.", "USD", min=1e-9)
    ] = None,
    checkpoint: Annotated[
        Path | None, option("--checkpoint", "Default: the output's name + .checkpoint.", "FILE")
    ] = None,
    dry_run: Annotated[
        bool, option("--dry-run", "Print the first request and an estimate, and send nothing.")
    ] = False,
) -> int:
    """Ask a model about each row of a file. Running the same command again resumes the job."""
    client = _options.client_for(model, base_url, client_name, schema, strategy)
    provider, layers, template = client.provider, client.layers, Template(prompt)
    if output or not dry_run:
        _check_output(output, rows)
    if budget == math.inf:
        raise typer.BadParameter("it must be finite", param_hint="--budget")
    if batch:
        batch_format_for(provider)  # raises, so that a dry run quotes no price that can't be had
    call: dict[str, Any] = _options.settings(
        client,
        schema,
        max_tokens,
        temperature,
        reasoning,
        anthropic_max_tokens=_ANTHROPIC_MAX_TOKENS,
    ) | {"system": system}
    source = read_table(rows, template.fields)
    prompts = template.prompts(source.columns, source.rows)
    if not any(prompts):
        raise CommandError(f"no row has anything in the prompt's columns, {template.fields}")
    if dry_run or output is None:
        asyncio.run(_preview(client, prompts, call, batch))
        return 0

    checkpoint = checkpoint or output.with_name(f"{output.name}.checkpoint")
    _check_checkpoint(checkpoint, output)
    if budget:
        store = SQLiteStore(checkpoint.with_name(f"{checkpoint.name}.budget"))
        layers = layers.add(Budget(usd=budget, store=store))
    mode = "cancel" if cancel else batch
    call |= {"checkpoint": checkpoint, "concurrency": concurrency, "batch": mode}
    results = Results(source, call["response_schema"])
    try:
        with exporting_telemetry():
            client = Client(provider, layers=layers, config=client.config)
            asyncio.run(_run(client, prompts, call, results))
    except BaseException as error:
        # A stopped job hasn't read all its finished rows back, so an earlier output may be fuller.
        if results.answered > results.answered_in(output):
            _save(results, output)
        if batch and isinstance(error, KeyboardInterrupt):
            tell("submitted batches go on; run again to collect them, or add --cancel")
        if isinstance(error, BudgetExceededError):
            raise CommandError(f"{error}. Raise --budget and run again to go on") from None
        if isinstance(error, UnknownPriceError):
            raise CommandError(f"the price of {model} isn't known, so leave --budget out") from None
        raise
    _save(results, output)
    return int(results.answered < sum(map(bool, prompts)))


def _save(results: Results, output: Path) -> None:
    write_table(output, results.table)
    spent = "" if results.cost is None else f" for {dollars(results.cost)}"
    rows = len(results.table.rows)
    tell(f"{results.answered} of {rows} rows answered{spent}; see {output}", "dim")


def _check_output(output: Path | None, rows: Path) -> None:
    if output is None or output.suffix.lower() not in (".csv", *JSONL_SUFFIXES):
        raise typer.BadParameter("name a .csv or .jsonl file", param_hint="--output")
    if output.exists() and rows.exists() and output.samefile(rows):
        raise typer.BadParameter("it is the input; name another file", param_hint="--output")
    _require_folder(output, "--output")


def _check_checkpoint(checkpoint: Path, output: Path) -> None:
    if checkpoint.resolve() == output.resolve():
        raise typer.BadParameter("it is the output; name another file", param_hint="--checkpoint")
    _require_folder(checkpoint, "--checkpoint")


def _require_folder(file: Path, name: str) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise typer.BadParameter("it must be a file in an existing folder", param_hint=name)


def _ids(prompts: Sequence[str | None]) -> Iterator[tuple[_RowId, int]]:
    """Each row's id and position. Ids go by content, so sorting or adding rows repeats no call."""
    seen: Counter[str] = Counter()
    for index, prompt in enumerate(prompts):
        if prompt:
            digest = hashlib.sha256(ascii(prompt).encode()).hexdigest()[:32]
            seen[digest] += 1
            yield (digest, seen[digest]), index


async def _run(
    client: Client, prompts: Sequence[str | None], arguments: Json, results: Results
) -> None:
    for index in (index for index, prompt in enumerate(prompts) if not prompt):
        results.record(index, ValueError("not sent: the prompt's columns are empty"))
    positions = dict(_ids(prompts))
    rows = {id: prompts[index] or "" for id, index in positions.items()}
    outcomes = client.bulk(rows, progress=console(stderr=True).is_terminal, **arguments)
    async with client, aclosing(outcomes):
        async for id, outcome in outcomes:
            results.record(positions[id], outcome)


async def _preview(client: Client, prompts: Sequence[str | None], call: Json, batch: bool) -> None:
    total, pricing, sent = Tokens(), Cost(), list(filter(None, prompts))
    for index, prompt in enumerate(sent):
        request = await _dry_run.encoded(client, messages=prompt, **call)
        if not index:
            _dry_run.show(request)
        total += await _dry_run.estimate(request, pricing)
    price = "an unknown price" if total.cost is None else dollars(total.cost / (2 if batch else 1))
    write(
        f"\nEstimate for {len(sent):,} rows: {total.input:,} input tokens, and {price} if the "
        f"replies use all of {total.output:,} output tokens (see --max-tokens).\n"
    )
