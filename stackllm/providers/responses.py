"""The provider for OpenAI's Responses API."""

from ..formats.responses import ResponsesCodec
from ._provider import Provider


class OpenAIResponses(Provider):
    """OpenAI's Responses API, or a compatible server. `base_url` includes the `/v1`.

    It is stateless: the service stores nothing, and each turn carries its encrypted reasoning and
    its built-in tools' items, which go back with the history. To answer an item such as an MCP
    approval request, put the answering item in a user message, as an `OpaqueBlock`.

    Tools are sent with `strict: false`, unless their extras say otherwise. `reasoning=` also asks
    for a summary, which the extra `{"reasoning": {"summary": None}}` turns off.
    """

    codec = ResponsesCodec()
