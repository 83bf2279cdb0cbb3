import asyncio
import itertools
import os
import re
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.text import Text

from .._client.client import Client
from .._records.blocks import TextBlock
from .._records.errors import ProviderError
from .._records.events import Event
from .._records.media import MediaBlock
from .._records.media_types import is_pcm
from .._records.messages import Message, SystemMessage, UserMessage
from .._records.response import Response
from .._util.json import Json
from ..formats._mapping.media import suffix_of
from . import _dry_run, _options
from ._inputs import STDIN, is_url, read_attachment, read_stdin, read_text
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
from ._terminal import UNFINISHED, CommandError, console, tell, visible, write, write_json
from ._waterfall import traced

_T = TypeVar("_T")


def ask(
    prompt: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="What to ask. - stands for standard input."),
    ] = None,
    model: Model = None,
    base_url: BaseUrl = None,
    client_name: ClientName = None,
    system: System = None,
    files: Annotated[
        list[str] | None,
        option(
            "--file -f --image -i", "An image, audio, video or a document. Repeatable.", "FILE|URL"
        ),
    ] = None,
    upload: Annotated[
        bool,
        option("--upload", "Upload the files first, as large ones need, and then delete them."),
    ] = False,
    schema: SchemaFile = None,
    strategy: Strategy = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    reasoning: Reasoning = None,
    stdin: Annotated[
        bool | None, option("--stdin/--no-stdin", "Read standard input, or ignore it.")
    ] = None,
    as_json: Annotated[bool, option("--json", "Print the whole response as JSON.")] = False,
    trace: Annotated[bool, option("--trace", "Draw the call's spans on standard error.")] = False,
    dry_run: Annotated[
        bool, option("--dry-run", "Print the request, less credentials, and send nothing.")
    ] = False,
) -> None:
    """Ask a model, and stream its reply.

    Text piped to standard input follows the prompt. Keys come from the vendors' usual variables.
    """
    if trace and dry_run:
        raise typer.BadParameter("--dry-run leaves nothing to trace", param_hint="--trace")
    if upload and dry_run:
        raise typer.BadParameter("--dry-run sends nothing", param_hint="--upload")
    readers = [*(prompt or ()), *(files or ()), str(schema)].count(STDIN)
    if readers > 1:
        raise typer.BadParameter("standard input can be read only once", param_hint=STDIN)
    with ExitStack() as cleanup:
        tracer_provider = cleanup.enter_context(traced(console(stderr=True))) if trace else None
        client = _options.client_for(
            model, base_url, client_name, schema, strategy, tracer_provider
        )
        call = _options.settings(client, schema, max_tokens, temperature, reasoning)
        blocks = [
            cleanup.enter_context(_uploaded(client, file))
            if upload and file != STDIN and not is_url(file)
            else read_attachment(file)
            for file in files or ()
        ]
        call["messages"] = list(_messages(system, prompt or (), blocks, not readers and stdin))
        echo = call["on_event"] = _Echo(quiet=as_json or schema is not None)
        if dry_run:
            _dry_run.show(asyncio.run(_dry_run.encoded(client, **call)), as_json=as_json)
            return
        cleanup.callback(echo.end_line)
        response = asyncio.run(_closing(client, client.complete(**call)))
        for block in response.media:
            echo.end_line()
            tell(f"saved {_save(block)}")
        if as_json or schema:
            echo.end_line()
            write_json(_summary(response) if as_json else response.parsed)
    if response.finish_reason in UNFINISHED:
        raise CommandError(UNFINISHED[response.finish_reason])


def _messages(
    system: str | None, words: Iterable[str], blocks: list[MediaBlock], stdin: bool | None
) -> Iterator[Message]:
    prompt = " ".join(read_text(Path(word)) if word == STDIN else word for word in words)
    piped = read_stdin(stdin, has_prompt=bool(prompt or blocks))
    text = "\n\n".join(part for part in (prompt, piped) if part.strip())
    if not text and not blocks:
        raise typer.BadParameter("give one, or pipe text in", param_hint="PROMPT")
    if system:
        yield SystemMessage(content=system)
    yield UserMessage(
        content=[*blocks, TextBlock(text=text)] if text and blocks else blocks or text
    )


async def _closing(client: Client, call: Awaitable[_T]) -> _T:
    async with client:
        return await call


@contextmanager
def _uploaded(client: Client, path: str) -> Iterator[MediaBlock]:
    block = asyncio.run(_closing(client, client.upload(path)))
    try:
        yield block
    finally:
        try:
            asyncio.run(_closing(client, client.delete_upload(block)))
        except ProviderError as error:  # which mustn't hide the answer, or the call's own error
            tell(f"the upload of {path} couldn't be deleted: {error}")


def _save(block: MediaBlock) -> Path:
    """Save generated media in the working directory, under a name that no file has."""
    suffix = "wav" if is_pcm(block.media_type) else re.sub(r"\W", "", suffix_of(block))
    names = (Path(f"{block.type}-{number}.{suffix}") for number in itertools.count(1))
    path = next(name for name in names if not os.path.lexists(name))
    try:
        return block.save(path)
    except OSError as error:
        raise CommandError(f"can't write {path}: {error.strerror}") from None


def _summary(response: Response) -> Json:
    fields = ("text", "reasoning", "parsed", "finish_reason", "provider", "model", "request_id")
    tokens = replace(response.tokens, cost=None).to_dict()
    cost = None if response.total_cost is None else float(response.total_cost)
    return {**{name: getattr(response, name) for name in fields}, "tokens": tokens, "cost": cost}


class _Echo:
    """Text goes to standard output. Thinking goes to standard error, if someone is watching it."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet, self._aside = quiet, console(stderr=True)
        self._open: str | None = None  # the type of the event that left a line unfinished

    def __call__(self, event: Event) -> None:
        shown = self._aside.is_terminal if event.type == "thinking_delta" else not self._quiet
        if shown and (event.type == "text_delta" or event.type == "thinking_delta") and event.text:
            if self._open != event.type:
                self.end_line()
            self._write(event.type, event.text)

    def end_line(self) -> None:
        if self._open:
            self._write(self._open, "\n")

    def _write(self, kind: str, text: str) -> None:
        self._open = None
        if kind == "text_delta":
            write(text)
        else:
            self._aside.print(Text(visible(text), "dim italic"), end="", soft_wrap=True)
        self._open = None if text.endswith("\n") else kind
