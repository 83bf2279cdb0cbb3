"""The provider for the Gemini API."""

from ..formats.gemini import GeminiCodec
from ._provider import Provider


class Gemini(Provider):
    """Gemini, by the Gemini API. `base_url` doesn't include the `/v1beta`."""

    codec = GeminiCodec()
