"""Model strings: "prefix:model" names a wire format, a host and a model."""

from collections.abc import Callable, Mapping
from typing import Any

from .._records.errors import InvalidRequestError
from ._provider import Provider
from .anthropic import Anthropic
from .converse import Converse
from .gemini import Gemini
from .hosts._azure import Azure
from .hosts._bedrock import Bedrock
from .hosts._host import Host
from .hosts._profiles import find_profile, profile_names
from .hosts._vertex import Vertex
from .openai import OpenAI
from .responses import OpenAIResponses

_FORMATS: dict[str, type[Provider]] = {
    "anthropic": Anthropic,
    "openai": OpenAI,
    "gemini": Gemini,
    "responses": OpenAIResponses,
}
# A cloud's host, the format for Claude there, and the format for its other models.
_CLOUDS: dict[str, tuple[Callable[[], Host], type[Provider], type[Provider]]] = {
    "bedrock": (Bedrock, Converse, Converse),
    "vertex": (Vertex, Anthropic, Gemini),
    "azure": (Azure, Anthropic, OpenAI),
}


def from_string(text: str, options: Mapping[str, Any]) -> Provider:
    if not isinstance(text, str):
        raise InvalidRequestError(f"a model string must be text, not {type(text).__name__}")
    prefix, _, model = text.partition(":")  # the model may hold more colons, as llama3:8b does
    prefix, model = prefix.strip().lower(), model.strip()
    if model and prefix in _FORMATS:
        return _FORMATS[prefix](model, **options)
    if model and prefix in _CLOUDS:
        cloud, for_claude, for_others = _CLOUDS[prefix]
        build = for_claude if model.lower().startswith("claude") else for_others
        return build(model, **{**options, "host": options.get("host") or cloud()})
    if model and (profile := find_profile(prefix)):
        return OpenAI(model, **{**options, "host": options.get("host") or profile})
    others = ", ".join([*list(_FORMATS)[1:], *_CLOUDS, *profile_names()])
    raise InvalidRequestError(
        f"{text!r} isn't anthropic:NAME, or a model's name after another prefix: {others}"
    )
