"""The keywords that each record's `replace()` takes, for type checkers. A test keeps them whole."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from . import blocks, media, messages, request, response, tools
from .approval import Approvals
from .batch import BatchEntry
from .call_state import CallState
from .config import ConfigLike
from .errors import StackLLMError
from .events import Sink
from .observer import Observer
from .protocols import ProviderLike, RunningTimeout, Timeouts
from .received import Received
from .record import CacheHint
from .schema import SchemaLike
from .tokens import Tokens
from .wire import Wire

# Any blocks, so that a layer can edit a `Message` without first narrowing its role.
_Content = str | Sequence[Any]

class Request(TypedDict, total=False):
    provider: ProviderLike
    messages: messages.Messages
    tools: tools.Tools | None
    config: ConfigLike | None
    response_schema: SchemaLike | None
    tool_choice: tools.ToolChoice | Mapping[str, str] | None
    headers: Mapping[str, str] | None
    context: Mapping[str, Any] | None
    approvals: Approvals | None
    on_event: Sink | None
    timeout: float | Timeouts | None
    attempt: int
    deadline: float | None
    max_wait: float | None
    resumes: StackLLMError | None
    call_id: int
    edited: bool
    output: request.Output | None
    wire: Wire | None
    checks: tuple[Callable[[response.Response], object], ...]
    provider_timeout: RunningTimeout | None
    observer: Observer
    batch: BatchEntry | None
    received: Received | None
    tenant: str | None
    state: CallState

class Response(TypedDict, total=False):
    message: messages.AssistantMessage | Mapping[str, Any]
    finish_reason: response.FinishReason
    usage: response.Usage | Mapping[str, Any]
    tokens: Tokens
    raw: Any
    parsed: Any
    output_strategy: response.Strategy | None
    paused: bool
    provider: str | None
    model: str | None
    id: str | None
    request_id: str | None
    headers: Mapping[str, str]
    cached: bool
    metadata: Mapping[str, Any]
    earlier_messages: Sequence[messages.Message]
    earlier_tokens: Tokens
    tool_results: Sequence[messages.Message]
    deferred: Sequence[blocks.ToolCall]
    problem: str | None
    result: Any
    later_messages: Sequence[messages.UserMessage]

class _Extensible(TypedDict, total=False):
    cache: CacheHint
    extras: Mapping[str, Any]

class SystemMessage(TypedDict, total=False):
    content: _Content
    cache: CacheHint
    name: str | None
    sections: Sequence[blocks.TextBlock]

class UserMessage(TypedDict, total=False):
    content: _Content
    cache: CacheHint
    name: str | None

class ToolMessage(_Extensible, total=False):
    content: _Content
    tool_call_id: str
    is_error: bool

class AssistantMessage(_Extensible, total=False):
    content: _Content | None
    tool_calls: Sequence[blocks.ToolCall | Mapping[str, Any]] | None
    origin: str | None
    wire_format: str | None
    signer: str | None
    name: str | None
    reasoning: str | None

class TextBlock(_Extensible, total=False):
    text: str
    signature: str | None

class ThinkingBlock(TypedDict, total=False):
    text: str
    signature: str | None
    extras: Mapping[str, Any]

class ToolCall(_Extensible, total=False):
    id: str
    name: str
    arguments: Mapping[str, Any] | None
    signature: str | None
    problem: str | None

class Media(_Extensible, total=False):
    source: media.UrlSource | media.InlineSource | media.TextSource | media.FileSource
    media_type: str | None
    detail: Literal["auto", "low", "high", "original"] | None
    seconds: float | None
    pages: int | None
    transcript: str | None
    title: str | None
    citations: bool

class Tool(_Extensible, total=False):
    name: str
    description: str
    parameters: Mapping[str, Any]

class FunctionTool(Tool, total=False):
    signature: Any
    timeout: float | None
    sequential: bool
    annotations: Mapping[str, Any]
