"""The options that choose a provider."""

from typing import Annotated

import typer

from ..providers import Anthropic, Gemini, OpenAI, Provider

_VENDORS: dict[str, type[Provider]] = {"anthropic": Anthropic, "openai": OpenAI, "gemini": Gemini}
FORMS = "anthropic:NAME, openai:NAME or gemini:NAME"

Model = Annotated[
    str,
    typer.Option("--model", "-m", metavar="VENDOR:NAME", envvar="STACKLLM_MODEL", help=f"{FORMS}."),
]
BaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Another server than the vendor's. For openai, include /v1."),
]


def provider_for(model: str, base_url: str | None) -> Provider:
    vendor, _, name = model.partition(":")  # the name may hold more colons, as llama3:8b does
    if vendor.lower() not in _VENDORS or not name:
        raise typer.BadParameter(f"{model!r} isn't {FORMS}", param_hint="--model")
    return _VENDORS[vendor.lower()](name, base_url=base_url)
