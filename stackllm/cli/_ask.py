import asyncio
import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from .._chain import Handler
from .._client.client import Client
from .._records.blocks import TextBlock
from .._records.events import Event
from .._records.media import ImageBlock
from .._records.messages import Message, SystemMessage, UserMessage
from .._records.request import Request
from .._records.response import Response
from .._util.json import Json
from ..middleware import StructuredOutput, default_layers
from ..providers import Anthropic
from ._inputs import read_schema, read_stdin
from ._models import BaseUrl, Model, provider_for
from ._terminal import console, tell, visible, write, write_json, write_json_text
from ._waterfall import traced

_ANTHROPIC_MAX_TOKENS = 8192
_UNFINISHED = {
    "length": "the reply was cut off; raise --max-tokens",
    "content_filter": "the model refused, or its reply was filtered",
    "error": "the provider ended the reply with an error",
}


class _Strategy(StrEnum):
    native = "native"
    tool = "tool"
    prompt = "prompt"


def _option(name: str, help: str, metavar: str | None = None, **options: Any) -> Any:
    return typer.Option(*name.split(), help=help, metavar=metavar, show_default=False, **options)


def ask(
    model: Model,
    prompt: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="What to ask.")
    ] = None,
    base_url: BaseUrl = None,
    system: Annotated[str | None, _option("--system -s", "A system prompt.", "TEXT")] = None,
    images: Annotated[
        list[str] | None, _option("--image -i", "An image to show. Repeatable.", "FILE|URL")
    ] = None,
    schema: Annotated[
        Path | None, _option("--schema", "Print JSON that is valid by this JSON Schema.", "FILE")
    ] = None,
    strategy: Annotated[
        _Strategy | None, _option("--strategy", "How to ask for --schema. Default: the best.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        _option("--max-tokens", f"Default: {_ANTHROPIC_MAX_TOKENS} for anthropic.", "N", min=1),
    ] = None,
    temperature: Annotated[
        float | None, _option("--temperature", "Default: the model's.", "X")
    ] = None,
    stdin: Annotated[
        bool | None, _option("--stdin/--no-stdin", "Wait for standard input, or ignore it.")
    ] = None,
    as_json: Annotated[bool, _option("--json", "Print the whole response as JSON.")] = False,
    trace: Annotated[bool, _option("--trace", "Draw the call's spans on standard error.")] = False,
    dry_run: Annotated[
        bool, _option("--dry-run", "Print the request, less credentials, and send nothing.")
    ] = False,
) -> None:
    """Ask a model, and stream its reply.

    Text piped to standard input follows the prompt. Keys come from the vendors' usual variables.
    """
    provider = provider_for(model, base_url)
    if strategy and not schema:
        raise typer.BadParameter("it applies only with --schema", param_hint="--strategy")
    if trace and dry_run:
        raise typer.BadParameter("--dry-run leaves nothing to trace", param_hint="--trace")
    if max_tokens is None and isinstance(provider, Anthropic):  # the only one that requires it
        max_tokens = _ANTHROPIC_MAX_TOKENS
    call = {
        "response_schema": read_schema(schema) if schema else None,
        "messages": list(_messages(system, prompt or (), images or (), stdin)),
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    with ExitStack() as cleanup:
        tracer_provider = cleanup.enter_context(traced(console(stderr=True))) if trace else None
        layers = default_layers(tracer_provider=tracer_provider)
        # Adapted, since a vendor refuses most schemas as they are written for other tools.
        output = StructuredOutput(strategy.value if strategy else None, adapt_schema=True)
        layers = layers.replace(output)
        if dry_run:
            layers = layers.add(_DryRun(as_json), at="wire")
        echo = _Echo(quiet=as_json or schema is not None)
        cleanup.callback(echo.end_line)
        response = asyncio.run(_complete(Client(provider, layers=layers), echo, call))
        if response and (as_json or schema):
            echo.end_line()
            write_json(_summary(response) if as_json else response.parsed)
    if response and response.finish_reason in _UNFINISHED:
        tell(_UNFINISHED[response.finish_reason])


def _messages(
    system: str | None, words: Iterable[str], images: Iterable[str], stdin: bool | None
) -> Iterator[Message]:
    blocks = [
        ImageBlock.from_url(image)
        if image.startswith(("http://", "https://"))
        else ImageBlock.from_path(image)
        for image in images
    ]
    prompt = " ".join(words)
    piped = read_stdin(stdin, has_prompt=bool(prompt or blocks))
    text = "\n\n".join(part for part in (prompt, piped) if part.strip())
    if not text and not blocks:
        raise typer.BadParameter("give one, or pipe text in", param_hint="PROMPT")
    if system:
        yield SystemMessage(content=system)
    yield UserMessage(
        content=[*blocks, TextBlock(text=text)] if text and blocks else blocks or text
    )


async def _complete(client: Client, echo: "_Echo", call: dict[str, Any]) -> Response | None:
    async with client:
        try:
            return await client.complete(on_event=echo, **call)
        except _NotSent:
            return None


def _summary(response: Response) -> Json:
    fields = ("text", "reasoning", "parsed", "finish_reason", "provider", "model", "request_id")
    tokens = response.tokens.to_dict()
    return {**{name: getattr(response, name) for name in fields}, "tokens": tokens}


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


class _NotSent(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _DryRun:
    """A layer that prints what would be sent, and stops the call there."""

    as_json: bool

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        wire = request.wire
        assert wire is not None
        url = request.provider.base_url + wire.path
        if self.as_json:
            write_json({"url": url, "headers": dict(wire.headers), "body": wire.json()})
        else:
            headers = "".join(f"{name}: {value}\n" for name, value in wire.headers.items())
            write(f"POST {url}\n{headers}\n")
            write_json_text(wire.body.decode())
        raise _NotSent
