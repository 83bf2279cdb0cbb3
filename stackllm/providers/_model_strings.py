"""Model strings: "prefix:model" names a wire format, a host and a model."""

from collections.abc import Mapping
from typing import Any

from .._records.errors import InvalidRequestError
from ._provider import Provider
from .anthropic import Anthropic
from .gemini import Gemini
from .openai import OpenAI

_FORMATS: dict[str, type[Provider]] = {"anthropic": Anthropic, "openai": OpenAI, "gemini": Gemini}


def from_string(text: str, options: Mapping[str, Any]) -> Provider:
    prefix, _, model = text.partition(":")  # the model may hold more colons, as llama3:8b does
    if prefix.lower() not in _FORMATS or not model:
        raise InvalidRequestError(f"{text!r} isn't PREFIX:MODEL; the prefixes are {list(_FORMATS)}")
    return _FORMATS[prefix.lower()](model, **options)
