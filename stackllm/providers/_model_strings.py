"""Model strings: "prefix:model" names a wire format, a host and a model."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from .._records.errors import InvalidRequestError
from .hosts._profile import find_profile, profile_names

# The classes go by their public names, so that a string loads only the format and host it names.
_FORMATS = {
    "anthropic": "Anthropic",
    "openai": "OpenAI",
    "gemini": "Gemini",
    "responses": "OpenAIResponses",
}
# A cloud's host, the format for Claude there, and the format for its other models.
_CLOUDS = {
    "bedrock": ("Bedrock", "Converse", "Converse"),
    "vertex": ("Vertex", "Anthropic", "Gemini"),
    "azure": ("Azure", "Anthropic", "OpenAI"),
}


def from_string(text: str, options: Mapping[str, Any]) -> Any:
    if not isinstance(text, str):
        raise InvalidRequestError(f"a model string must be text, not {type(text).__name__}")
    prefix, _, model = text.partition(":")  # the model may hold more colons, as llama3:8b does
    prefix, model = prefix.strip().lower(), model.strip()
    if model and prefix in _FORMATS:
        return _build(_FORMATS[prefix], model, **options)
    if model and prefix in _CLOUDS:
        cloud, for_claude, for_others = _CLOUDS[prefix]
        name = for_claude if model.lower().startswith("claude") else for_others
        return _build(name, model, **{**options, "host": options.get("host") or _build(cloud)})
    if model and (profile := find_profile(prefix)):
        return _build("OpenAI", model, **{**options, "host": options.get("host") or profile})
    others = ", ".join([*list(_FORMATS)[1:], *_CLOUDS, *profile_names()])
    raise InvalidRequestError(
        f"{text!r} isn't anthropic:NAME, or a model's name after another prefix: {others}"
    )


def _build(public_name: str, /, *arguments: Any, **options: Any) -> Any:
    return resolve_name(f"{__package__}:{public_name}")(*arguments, **options)
