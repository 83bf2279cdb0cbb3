"""Which service a request is for. A new format or host is one more entry in `_SERVICES`."""

import httpx

from .anthropic import AnthropicService
from .clouds import AzureDeploymentService, BedrockInvokeService, VertexClaudeService
from .converse import ConverseService
from .embeddings import AzureEmbeddingService, GeminiEmbeddingService, OpenAIEmbeddingService
from .gemini import GeminiService
from .openai import OpenAIService
from .responses import ResponsesService
from .vendor import Route, Vendor

_ANTHROPIC = AnthropicService()
# The first to claim a request gets it, so a cloud's longer path comes before its vendor's.
_SERVICES = (
    BedrockInvokeService(),
    ConverseService(),
    VertexClaudeService(),
    AzureDeploymentService(),
    _ANTHROPIC,
    GeminiService(),
    OpenAIService(),
    ResponsesService(),
    AzureEmbeddingService(),
    OpenAIEmbeddingService(),
    GeminiEmbeddingService(),
)


def find_service(request: httpx.Request) -> tuple[Vendor, Route | None]:
    """The service and its route. For an unknown path, no route and a service to word the 404."""
    for service in _SERVICES:
        if route := service.route(request):
            return service, route
    return _ANTHROPIC, None
