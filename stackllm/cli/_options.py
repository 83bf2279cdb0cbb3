"""The options that commands share, and the providers, settings and layers that they stand for."""

from __future__ import annotations

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from .._chain import Layer
from .._client.client import Client
from .._client.sync import SyncClient
from .._records.config import Effort
from .._records.errors import InvalidRequestError
from .._util.json import Json
from ..middleware import CallSpan, Cost, StructuredOutput, Tracing, default_layers
from ..providers import Anthropic, Provider
from ._inputs import read_schema
from ._policy import load
from ._terminal import CommandError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

ANTHROPIC_MAX_TOKENS = 8192


class StrategyName(StrEnum):
    native = "native"
    tool = "tool"
    prompt = "prompt"


def option(name: str, help: str, metavar: str | None = None, **options: Any) -> Any:
    return typer.Option(*name.split(), help=help, metavar=metavar, show_default=False, **options)


System = Annotated[str | None, option("--system -s", "A system prompt.", "TEXT")]
SchemaFile = Annotated[
    Path | None, option("--schema", "Answer in JSON that is valid by this JSON Schema.", "FILE")
]
Strategy = Annotated[
    StrategyName | None, option("--strategy", "How to ask for --schema. Default: the best.")
]
MaxTokens = Annotated[int | None, option("--max-tokens", "The longest reply.", "N", min=1)]
Temperature = Annotated[float | None, option("--temperature", "Default: the model's.", "X")]
Reasoning = Annotated[
    str | None, option("--reasoning", "An effort, such as low or high, or a token budget.", "LEVEL")
]


def settings(
    client: Client,
    schema: Path | None,
    max_tokens: int | None,
    temperature: float | None,
    reasoning: str | None,
    *,
    anthropic_max_tokens: int = ANTHROPIC_MAX_TOKENS,
) -> Json:
    """The keywords of a call."""
    level = _reasoning(reasoning)
    has_limit = max_tokens or client.config.max_tokens or client.provider.config.max_tokens
    if not has_limit and isinstance(client.provider, Anthropic):  # only Anthropic requires one
        budget = level if isinstance(level, int) else 0  # thinking counts towards the limit
        max_tokens = ANTHROPIC_MAX_TOKENS + budget if level else anthropic_max_tokens
    return {
        "response_schema": read_schema(schema) if schema else None,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "reasoning": level,
    }


def client_for(
    model: str | None,
    base_url: str | None,
    name: str | None,
    schema: Path | None = None,
    strategy: StrategyName | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Client:
    """The client that `--client` names, or else one for `--model` with the default layers."""
    if strategy and not schema:
        raise typer.BadParameter("it applies only with --schema", param_hint="--strategy")
    # Adapted, since a vendor refuses most schemas as they are written for other tools.
    output = StructuredOutput(strategy.value if strategy else None, adapt_schema=True)
    defaults = default_layers(tracer_provider=tracer_provider)
    if name is None:
        return Client(provider_for(model, base_url), layers=defaults.replace(output).add(Cost()))
    if base_url or model not in (None, os.environ.get(_MODEL_VARIABLE)):
        raise typer.BadParameter(
            "it takes the place of --model and --base-url", param_hint="--client"
        )
    own = load(name, "--client")
    if not isinstance(own, Client | SyncClient):
        raise CommandError(f"{name} is a {type(own).__name__}, but --client takes a Client")
    changes: list[Layer] = [output] if schema else []
    if tracer_provider:
        changes += [layer for layer in defaults if isinstance(layer, CallSpan | Tracing)]
    layers = own.layers
    for layer in changes:
        is_there = any(isinstance(old, type(layer)) for old in layers)
        layers = layers.replace(layer) if is_there else layers.add(layer)
    return Client(own.provider, layers=layers, config=own.config)


def _reasoning(given: str | None) -> str | int | None:
    if given is None or given.lower() in get_args(Effort):
        return given and given.lower()
    if given.isdecimal() and int(given):
        return int(given)
    efforts = ", ".join(get_args(Effort))
    raise typer.BadParameter(
        f"use a number of tokens, or one of {efforts}", param_hint="--reasoning"
    )


FORMS = "anthropic:NAME, openai:NAME, bedrock:NAME, groq:NAME and so on"

_MODEL_VARIABLE = "STACKLLM_MODEL"

Model = Annotated[
    str | None, option("--model -m", f"{FORMS}.", "VENDOR:NAME", envvar=_MODEL_VARIABLE)
]
ClientName = Annotated[
    str | None,
    option("--client", "Your own Client, with its layers, in place of --model.", "MODULE:NAME"),
]
BaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Another server than the vendor's. For openai, include /v1."),
]


def provider_for(model: str | None, base_url: str | None) -> Provider:
    if model is None:
        raise typer.BadParameter(f"name a model, as {FORMS}", param_hint="--model")
    try:
        return Provider.from_string(model, base_url=base_url)
    except InvalidRequestError as error:
        if str(error).startswith(repr(model)):  # the string itself is wrong, and not a setting
            raise typer.BadParameter(str(error), param_hint="--model") from None
        raise
