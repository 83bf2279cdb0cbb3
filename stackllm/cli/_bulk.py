"""`stackllm bulk`: a bulk job over the rows of a file."""

import asyncio
import hashlib
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, aclosing, closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from .._client.client import Client
from .._records.errors import BudgetExceededError, UnknownPriceError
from .._util.json import Json
from ..middleware import Budget, SQLiteStore
from ..providers._batches import batch_format_for
from . import _dry_run, _options, _workbook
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
from ._results import Output, Results
from ._tables import OUTPUT_SUFFIXES, Table, as_text, folded, read_table
from ._terminal import CommandError, console, dollars, tell, write

# Lower than ask's, since --budget must reserve this much for each row in flight.
_ANTHROPIC_MAX_TOKENS = 1024
# Not str.format, which would follow `.` and `[` in a column's name. Braces around a quote are
# left alone, so that an example of JSON needs no escaping. An apostrophe, as in "Owner's", is none.
_BRACES = re.compile(r"""\{\{|\{((?:[^{}"'\n]|(?<=\w)')+)\}|\{|\}\}?""")
_RowId = tuple[str, int]


class Changed(StrEnum):
    reuse = "reuse"
    resend = "resend"


def bulk(
    rows: Annotated[
        Path, typer.Argument(metavar="ROWS", help="A CSV, JSONL, JSON or .xlsx file, or -.")
    ],
    prompt: Annotated[str, option("--prompt -p", "What to ask, with {column} in it.", "TEXT")],
    output: Annotated[
        Path | None, option("--output -o", "A .csv, .jsonl or .xlsx file.", "FILE")
    ] = None,
    model: Model = None,
    base_url: BaseUrl = None,
    client_name: ClientName = None,
    system: System = None,
    schema: SchemaFile = None,
    strategy: Strategy = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    reasoning: Reasoning = None,
    encoding: Annotated[
        str, option("--encoding", "The input's. Default: utf-8.", "NAME")
    ] = "utf-8",
    sheet: Annotated[str | None, option("--sheet", "The workbook's sheet to read.", "NAME")] = None,
    concurrency: Annotated[int, option("--concurrency", "Default: 16.", "N", min=1)] = 16,
    patience: Annotated[
        float,
        option("--patience", "How long to wait out an outage. Default: 600.", "SECONDS", min=0),
    ] = 600,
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
    changed: Annotated[
        Changed | None, option("--changed", "What to do with rows finished at another address.")
    ] = None,
    force: Annotated[bool, option("--force", "Replace the output, whatever it holds.")] = False,
    dry_run: Annotated[
        bool, option("--dry-run", "Print the first request and an estimate, and send nothing.")
    ] = False,
) -> int:
    """Ask a model about each row of a file. Running the same command again resumes the job."""
    client = _options.client_for(model, base_url, client_name, schema, strategy)
    fields = _fields_of(prompt)
    _check_encoding(encoding)
    if output or not dry_run:
        checkpoint = _check_paths(output, rows, checkpoint)
    if budget == math.inf:
        raise typer.BadParameter("it must be finite", param_hint="--budget")
    call: dict[str, Any] = _options.settings(
        client,
        schema,
        max_tokens,
        temperature,
        reasoning,
        anthropic_max_tokens=_ANTHROPIC_MAX_TOKENS,
    ) | {"system": system}
    if batch:
        batch_format_for(client.provider)  # so that a dry run quotes no price that can't be had
        limit = call["max_tokens"] or client.config.max_tokens or client.provider.config.max_tokens
        if budget and not (limit or cancel):
            problem = "a batch can't be stopped at the cap, so --budget needs each reply's limit"
            raise typer.BadParameter(problem, param_hint="--max-tokens")
    job: Json = {"checkpoint": checkpoint, "changed": changed and changed.value}
    with ExitStack() as cleanup:
        source = cleanup.enter_context(closing(read_table(rows, fields, encoding, sheet)))
        prompts = Prompts(prompt, source)
        if dry_run or output is None or checkpoint is None:
            asyncio.run(_preview(client, prompts, call, job, batch=batch, budget=budget))
            return 0
        results = cleanup.enter_context(closing(Results(source, call["response_schema"])))
        (file := Output(output, checkpoint, force=force)).check(results)
        if budget:
            store = SQLiteStore(checkpoint.with_name(f"{checkpoint.name}.budget"))
            layers = client.layers.add(Budget(usd=budget, store=store))
            client = Client(client.provider, layers=layers, config=client.config)
        mode = "cancel" if cancel else batch
        job |= {"concurrency": concurrency, "patience": patience, "batch": mode}
        try:
            with exporting_telemetry():
                asyncio.run(_run(client, prompts, call | job, results))
        except BaseException as error:
            if results.answered:
                _report(results, file.write(results, sent=len(prompts), is_whole=False), output)
            if batch and isinstance(error, KeyboardInterrupt):
                tell("submitted batches go on; run again to collect them, or add --cancel")
            if budget and isinstance(error, BudgetExceededError):
                raise CommandError(f"{error}. Raise --budget and run again to go on") from None
            if budget and isinstance(error, UnknownPriceError):
                unknown = f"the price of {client.provider.model} isn't known"
                raise CommandError(f"{unknown}, so leave --budget out") from None
            raise
        _report(results, file.write(results, sent=len(prompts), is_whole=True), output)
        return int(results.answered < len(prompts))


class Prompts:
    """The prompts of a table's rows. A row whose named columns are all empty has none."""

    def __init__(self, template: str, table: Table) -> None:
        self._parts, self._table = _parts_of(template), table
        self._columns = {
            field: _columns_for(field, table.columns) for field in _fields_of(template)
        }
        self._size = sum(self._fill(row) is not None for row in table)
        if not self._size:
            raise CommandError(f"no row has anything in the prompt's columns, {[*self._columns]}")

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[tuple[_RowId, str] | None]:
        """Each row's id and prompt. Ids go by content, so sorting the rows repeats no call."""
        seen: dict[bytes, int] = {}
        for prompt in map(self._fill, self._table):
            if prompt is None:
                yield None
                continue
            digest = hashlib.sha256(ascii(prompt).encode()).digest()[:16]
            seen[digest] = seen.get(digest, 0) + 1
            yield (digest.hex(), seen[digest]), prompt

    def _fill(self, row: Json) -> str | None:
        values = {
            field: as_text(next((row[name] for name in names if name in row), None))
            for field, names in self._columns.items()
        }
        if not any(value.strip() for value in values.values()):
            return None
        return "".join(values[part] if n % 2 else part for n, part in enumerate(self._parts))


def _parts_of(template: str) -> list[str]:
    """Literal text and columns' names, in turn. `{{` and `}}` each stand for one brace.

    A `}` that closes a lone `{` stays as it is, so nested JSON keeps its last braces.
    """
    parts, at = [""], 0
    opened: list[str] = []
    while found := _BRACES.search(template, at):
        parts[-1] += template[at : found.start()]
        braces, at = found[0], found.end()
        if found[1]:
            parts += [found[1], ""]
            continue
        parts[-1] += braces[0]
        if braces[0] == "{":
            opened.append(braces)
        elif opened and opened.pop() == "{":
            at = found.start() + 1
    parts[-1] += template[at:]
    return parts


def _fields_of(template: str) -> list[str]:
    if fields := [*dict.fromkeys(_parts_of(template)[1::2])]:
        return fields
    hint = 'it must name a column in braces, as in "Classify: {text}"'
    raise typer.BadParameter(hint, param_hint="--prompt")


def _columns_for(field: str, columns: list[str]) -> list[str]:
    """The exact name first. JSON rows may differ in how they spell a key."""
    if alike := [column for column in columns if folded(column) == folded(field)]:
        return sorted(alike, key=lambda column: column != field)
    raise CommandError(
        f"the prompt names {{{field}}}, but the columns are {columns}; "
        "write {{ and }} for literal braces"
    )


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        hint = f"{encoding!r} isn't a text encoding; try utf-8, cp1252 or utf-16"
        raise typer.BadParameter(hint, param_hint="--encoding") from None


def _check_paths(output: Path | None, rows: Path, checkpoint: Path | None) -> Path:
    """Raise unless the output and the checkpoint can be used. Returns the checkpoint's path."""
    if output is None or output.suffix.lower() not in OUTPUT_SUFFIXES:
        raise typer.BadParameter("name a .csv, .jsonl or .xlsx file", param_hint="--output")
    if output.suffix.lower() == ".xlsx":
        _workbook.require_openpyxl()
    if output.exists() and rows.exists() and output.samefile(rows):
        raise typer.BadParameter("it is the input; name another file", param_hint="--output")
    checkpoint = checkpoint or output.with_name(f"{output.name}.checkpoint")
    if checkpoint.resolve() == output.resolve():
        raise typer.BadParameter("it is the output; name another file", param_hint="--checkpoint")
    for file, name in ((output, "--output"), (checkpoint, "--checkpoint")):
        if file.is_dir() or not file.parent.is_dir():
            raise typer.BadParameter("it must be a file in an existing folder", param_hint=name)
    return checkpoint


def _report(results: Results, written: Path | None, output: Path) -> None:
    if written is not None:
        spent = "" if results.cost is None else f" for {dollars(results.cost)}"
        rows = len(results.source)
        tell(f"{results.answered} of {rows} rows answered{spent}; see {written}", "dim")
    if written != output:
        more = "; --force replaces it" if written else ""
        tell(f"{output} is unchanged, since it has answers that this run lacks{more}")


async def _run(client: Client, prompts: Prompts, arguments: Json, results: Results) -> None:
    positions: dict[_RowId, int] = {}

    class Rows:  # with a length, so that the bar can show the time left
        def __len__(self) -> int:
            return len(prompts)

        def __iter__(self) -> Iterator[tuple[_RowId, str]]:
            for position, row in enumerate(prompts):
                if row is None:
                    results.record(position, ValueError("not sent: the prompt's columns are empty"))
                else:
                    positions[row[0]] = position
                    yield row

    outcomes = client.bulk(Rows(), progress=console(stderr=True).is_terminal, **arguments)
    async with client, aclosing(outcomes):
        async for id, outcome in outcomes:
            results.record(positions.pop(id), outcome)


async def _preview(
    client: Client, prompts: Prompts, call: Json, job: Json, *, batch: bool, budget: float | None
) -> None:
    rows: Iterable[tuple[_RowId, str]] = filter(None, prompts)
    if job["checkpoint"] and job["checkpoint"].exists():
        earlier = client._bulk_job(job["checkpoint"], 1, False, job["changed"], 0, call)
        left = {id async for id in earlier.unsent(rows)}
        rows = (row for row in filter(None, prompts) if row[0] in left)
    estimate = _dry_run.Estimate(client, batch=batch, budget=budget)
    for _, prompt in rows:
        request = await _dry_run.encoded(client, messages=prompt, **call)
        if not estimate.calls:
            _dry_run.show(request)
            write("\n")
        await estimate.add(request)
    if done := len(prompts) - estimate.calls:
        write(f"Finished or already in a batch: {done:,} of {len(prompts):,} rows.\n")
    if count := estimate.calls:
        write(f"Estimate for {count:,} row{'s' * (count > 1)}: {estimate}.\n")
