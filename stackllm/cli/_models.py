"""The options that choose a provider."""

from typing import Annotated

import typer

from .._records.errors import InvalidRequestError
from ..providers import Provider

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
