"""The options that commands share, and the providers, settings and layers that they stand for."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from .._records.config import Effort
from .._records.errors import InvalidRequestError
from .._stack import Stack
from .._util.json import Json
from ..middleware import Cost, StructuredOutput, default_layers
from ..providers import Anthropic, Provider
from ._inputs import read_schema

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
    provider: Provider,
    schema: Path | None,
    max_tokens: int | None,
    temperature: float | None,
    reasoning: str | None,
    *,
    anthropic_max_tokens: int = ANTHROPIC_MAX_TOKENS,
) -> Json:
    """The keywords of a call."""
    level = _reasoning(reasoning)
    if max_tokens is None and isinstance(provider, Anthropic):  # the only one that requires it
        budget = level if isinstance(level, int) else 0  # thinking counts towards the limit
        max_tokens = ANTHROPIC_MAX_TOKENS + budget if level else anthropic_max_tokens
    return {
        "response_schema": read_schema(schema) if schema else None,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "reasoning": level,
    }


def layers_for(
    schema: Path | None,
    strategy: StrategyName | None,
    tracer_provider: TracerProvider | None = None,
) -> Stack:
    if strategy and not schema:
        raise typer.BadParameter("it applies only with --schema", param_hint="--strategy")
    # Adapted, since a vendor refuses most schemas as they are written for other tools.
    output = StructuredOutput(strategy.value if strategy else None, adapt_schema=True)
    return default_layers(tracer_provider=tracer_provider).replace(output).add(Cost())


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

Model = Annotated[
    str,
    typer.Option("--model", "-m", metavar="VENDOR:NAME", envvar="STACKLLM_MODEL", help=f"{FORMS}."),
]
BaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Another server than the vendor's. For openai, include /v1."),
]


def provider_for(model: str, base_url: str | None) -> Provider:
    try:
        return Provider.from_string(model, base_url=base_url)
    except InvalidRequestError as error:
        if str(error).startswith(repr(model)):  # the string itself is wrong, and not a setting
            raise typer.BadParameter(str(error), param_hint="--model") from None
        raise
