import asyncio
import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

import typer

from .._client.client import Client
from .._records.errors import BudgetExceededError, UnknownPriceError
from .._records.tokens import Tokens
from .._util.json import Json
from ..middleware import Budget, Cost, SQLiteStore
from ..providers._batches import batch_api_for
from . import _dry_run, _options
from ._models import BaseUrl, Model, provider_for
from ._options import MaxTokens, Reasoning, SchemaFile, Strategy, System, Temperature, option
from ._results import Results
from ._tables import JSONL_SUFFIXES, read_table, write_table
from ._template import Template
from ._terminal import CommandError, console, dollars, tell, write

# Lower than ask's, since --budget must reserve this much for each row in flight.
_ANTHROPIC_MAX_TOKENS = 1024
_RowId = tuple[str, int]


def bulk(
    rows: Annotated[Path, typer.Argument(metavar="ROWS", help="A CSV or JSONL file, or -.")],
    model: Model,
    prompt: Annotated[str, option("--prompt -p", "What to ask, with {column} in it.", "TEXT")],
    output: Annotated[Path | None, option("--output -o", "A .csv or .jsonl file.", "FILE")] = None,
    base_url: BaseUrl = None,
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
    provider, template = provider_for(model, base_url), Template(prompt)
    layers = _options.layers_for(schema, strategy)
    if output or not dry_run:
        _check_output(output, rows)
    if budget == math.inf:
        raise typer.BadParameter("it must be finite", param_hint="--budget")
    if batch:
        batch_api_for(provider)  # raises, so that a dry run quotes no price that can't be had
    call: dict[str, Any] = _options.settings(
        provider,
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
        asyncio.run(_preview(Client(provider, layers=layers), prompts, call, batch))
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
        asyncio.run(_run(Client(provider, layers=layers), prompts, call, results))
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
