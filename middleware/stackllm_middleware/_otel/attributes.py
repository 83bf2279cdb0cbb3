"""What a span says about a request and its outcome, short of any content."""

import asyncio
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from stackllm import ProviderError, ProviderLike, Request, Response, StackLLMError, Tokens, ToolCall

from .._accounting.estimate import choices
from . import names

Attributes = dict[str, Any]
Outcome = Response | BaseException


def target(provider: ProviderLike) -> Attributes:
    """What a sampler is shown, and what the metrics are split by."""
    address, port = _server(provider.base_url)
    return {
        names.OPERATION: provider.operation,
        names.VENDOR: provider.vendor,
        names.REQUEST_MODEL: provider.model,
        names.SERVER_ADDRESS: address,
        names.SERVER_PORT: port,
    }


def of_attempt(request: Request) -> Attributes:
    config = request.config
    attributes = {
        name: value
        for field, name in names.SETTINGS.items()
        if (value := getattr(config, field)) is not None
    }
    if extras := config.extras:
        top_k = (k for k in map(extras.get, ("top_k", "topK")) if isinstance(k, int | float))
        attributes[names.TOP_K] = next(top_k, None)
        attributes[names.CHOICE_COUNT] = None if (count := choices(request)) == 1 else count
    return attributes | {
        names.STREAM: True if request.on_event else None,
        names.OUTPUT_TYPE: None if request.response_schema is None else "json",
        names.CONVERSATION: _conversation(request),
        names.PROVIDER: request.provider.name,
        names.ATTEMPT: request.attempt,
    }


def of_outcome(outcome: Outcome) -> Attributes:
    tokens = tokens_of(outcome)
    # A vendor that doesn't report one of the three parts leaves a 0, which would be a false figure.
    attributes: Attributes = {
        names.INPUT_TOKENS: tokens.input,
        names.OUTPUT_TOKENS: tokens.output,
        names.CACHE_READ_TOKENS: tokens.cache_read or None,
        names.CACHE_WRITE_TOKENS: tokens.cache_write or None,
        names.REASONING_TOKENS: tokens.reasoning or None,
    }
    response = outcome.response if isinstance(outcome, StackLLMError) else outcome
    if isinstance(response, Response):
        attributes[names.RESPONSE_ID] = response.id
        attributes[names.RESPONSE_MODEL] = response.model
        attributes[names.FINISH_REASONS] = (response.finish_reason,)
        attributes[names.REQUEST_ID] = response.request_id
    if isinstance(outcome, ProviderError):
        attributes[names.HTTP_STATUS] = outcome.status
        attributes[names.REQUEST_ID] = outcome.request_id
    return attributes


def of_embedding_attempt(request: Request) -> Attributes:
    encoding = request.wire.json().get("encoding_format") if request.wire else None
    return of_attempt(request) | {
        names.DIMENSION_COUNT: getattr(request, "dimensions", None),
        names.ENCODING_FORMATS: encoding and (encoding,),
    }


def of_embedding_outcome(outcome: Outcome) -> Attributes:
    """Nothing is generated, so there are no output tokens and no finish reason."""
    return of_outcome(outcome) | {names.OUTPUT_TOKENS: None, names.FINISH_REASONS: None}


def of_call(request: Request) -> Attributes:
    """No operation name and no tokens, or a backend would take the call for one more request."""
    return {
        names.PROVIDER: request.provider.name,
        names.MODEL: request.provider.model,
        names.CONVERSATION: _conversation(request),
    }


def of_answer(response: Response) -> Attributes:
    return {
        names.ANSWERED_BY: response.provider,
        names.ANSWERING_MODEL: response.model,
        names.FINISH_REASON: response.finish_reason,
        names.CACHED: response.cached or None,
    }


def of_tool(call: ToolCall) -> Attributes:
    return {
        names.OPERATION: names.EXECUTE_TOOL,
        names.TOOL_NAME: call.name,
        names.TOOL_CALL_ID: call.id,
        names.TOOL_TYPE: "function",
    }


def tokens_of(outcome: Outcome) -> Tokens:
    if isinstance(outcome, Response):
        return Tokens() if outcome.cached else outcome.total_tokens
    return outcome.total_tokens if isinstance(outcome, StackLLMError) else Tokens()


def error_type(error: object) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return error.category if isinstance(error, StackLLMError) else class_name(error)


def class_name(error: object) -> str:
    """As a user would import it: without private modules, and bare if it is built in."""
    module = type(error).__module__.partition("._")[0]
    return f"{module}.{type(error).__qualname__}".removeprefix("builtins.")


def without_gaps(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


@lru_cache(maxsize=256)
def _server(base_url: str) -> tuple[str | None, int]:
    url = urlsplit(base_url)
    return url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _conversation(request: Request) -> str | None:
    given = request.context.get("conversation_id")
    return None if given is None else str(given)
