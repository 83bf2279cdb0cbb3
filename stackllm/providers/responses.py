"""The provider for OpenAI's Responses API."""

from ..formats.responses import ResponsesCodec
from ._provider import Provider


class OpenAIResponses(Provider):
    """OpenAI's Responses API, or a compatible server. `base_url` includes the `/v1`.

    It is stateless: the service stores nothing, and each turn carries its encrypted reasoning and
    its built-in tools' items, which go back with the history.
    """

    codec = ResponsesCodec()
