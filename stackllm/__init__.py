"""An LLM client built as a middleware stack. The layers are in `stackllm.middleware`."""

from ._blocks import OpaqueBlock, RedactedThinkingBlock, TextBlock, ThinkingBlock, ToolCall
from ._chain import Handler, Layer
from ._client import Client
from ._clock import Clock
from ._config import Reasoning, RuntimeConfig
from ._errors import (
    AllProvidersFailedError,
    AuthenticationError,
    BillingError,
    BudgetExceededError,
    CircuitOpenError,
    ContextOverflowError,
    DeadlineExceededError,
    IncompleteStreamError,
    InvalidModelError,
    InvalidRequestError,
    InvalidResponseError,
    InvalidToolCallError,
    LimitExceededError,
    ModelNotLoadedError,
    ProviderError,
    RateLimitError,
    StackLLMError,
    StoreUnavailableError,
    StructuredOutputError,
    ToolLoopError,
    UnavailableError,
    UnknownPriceError,
    UnsupportedContentBlockError,
)
from ._events import (
    Event,
    Sink,
    Tap,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    ToolResult,
    TurnDiscarded,
    TurnEnd,
    replay,
)
from ._headers import is_secret_header
from ._limits import Limits
from ._loop_local import LoopLocal
from ._media import DocumentBlock, ImageBlock, InlineSource, TextSource, UrlSource
from ._messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ._request import Output, Request
from ._response import FinishReason, Response, Strategy, Usage
from ._schema import Schema
from ._stack import Stack
from ._storage import dump_messages, load_messages
from ._stream import Stream
from ._sync import SyncClient, SyncStream
from ._tokens import Tokens
from ._tools import FunctionTool, NamedTool, ServerTool, Tool, ToolChoice
from ._transports import fast_transport, pooled_transport
from ._wire import Wire
from .providers import Anthropic, Capabilities, Gemini, OpenAI, Provider, messages_from_anthropic

__all__ = [
    "AllProvidersFailedError",
    "Anthropic",
    "AssistantMessage",
    "AuthenticationError",
    "BillingError",
    "BudgetExceededError",
    "Capabilities",
    "CircuitOpenError",
    "Client",
    "Clock",
    "ContextOverflowError",
    "DeadlineExceededError",
    "DocumentBlock",
    "Event",
    "FinishReason",
    "FunctionTool",
    "Gemini",
    "Handler",
    "ImageBlock",
    "IncompleteStreamError",
    "InlineSource",
    "InvalidModelError",
    "InvalidRequestError",
    "InvalidResponseError",
    "InvalidToolCallError",
    "Layer",
    "LimitExceededError",
    "Limits",
    "LoopLocal",
    "Message",
    "ModelNotLoadedError",
    "NamedTool",
    "OpaqueBlock",
    "OpenAI",
    "Output",
    "Provider",
    "ProviderError",
    "RateLimitError",
    "Reasoning",
    "RedactedThinkingBlock",
    "Request",
    "Response",
    "RuntimeConfig",
    "Schema",
    "ServerTool",
    "Sink",
    "Stack",
    "StackLLMError",
    "StoreUnavailableError",
    "Strategy",
    "Stream",
    "StructuredOutputError",
    "SyncClient",
    "SyncStream",
    "SystemMessage",
    "Tap",
    "TextBlock",
    "TextDelta",
    "TextSource",
    "ThinkingBlock",
    "ThinkingDelta",
    "Tokens",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallEnd",
    "ToolCallStart",
    "ToolChoice",
    "ToolLoopError",
    "ToolMessage",
    "ToolResult",
    "TurnDiscarded",
    "TurnEnd",
    "UnavailableError",
    "UnknownPriceError",
    "UnsupportedContentBlockError",
    "UrlSource",
    "Usage",
    "UserMessage",
    "Wire",
    "dump_messages",
    "fast_transport",
    "is_secret_header",
    "load_messages",
    "messages_from_anthropic",
    "pooled_transport",
    "replay",
]
