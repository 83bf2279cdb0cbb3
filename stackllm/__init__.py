"""An LLM client built as a middleware stack. The layers are in `stackllm.middleware`."""

from typing import TYPE_CHECKING

from ._chain import Handler, Layer
from ._client.client import Client
from ._client.stream import Stream, SyncStream
from ._client.sync import SyncClient
from ._records.approval import Defer, Deny
from ._records.blocks import OpaqueBlock, RedactedThinkingBlock, TextBlock, ThinkingBlock, ToolCall
from ._records.config import Reasoning, RuntimeConfig
from ._records.embeddings import Embeddings
from ._records.errors import (
    AllProvidersFailedError,
    AuthenticationError,
    BillingError,
    BudgetExceededError,
    CheckpointError,
    CircuitOpenError,
    ContextOverflowError,
    DeadlineExceededError,
    IncompleteStreamError,
    InvalidModelError,
    InvalidRequestError,
    InvalidResponseError,
    InvalidToolCallError,
    LimitExceededError,
    MalformedToolCallError,
    ModelNotLoadedError,
    ProviderError,
    RateLimitError,
    StackLLMError,
    StoreUnavailableError,
    StructuredOutputError,
    ToolError,
    ToolLoopError,
    UnavailableError,
    UnknownPriceError,
    UnsupportedContentBlockError,
)
from ._records.events import (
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
from ._records.limits import Limits
from ._records.media import DocumentBlock, ImageBlock, InlineSource, TextSource, UrlSource
from ._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ._records.observer import Observer
from ._records.old_names import register_old_names as _register_old_names
from ._records.progress import Delivery, SkippedWait, keep_progress
from ._records.request import Output, Request
from ._records.response import FinishReason, Response, Strategy, Usage
from ._records.schema import Schema
from ._records.storage import dump_messages, load_messages
from ._records.tokens import Tokens
from ._records.tools import FunctionTool, NamedTool, ServerTool, Tool, ToolChoice
from ._records.wire import Wire
from ._stack import Stack
from ._transports import fast_transport, pooled_transport
from ._util.clock import Clock
from ._util.headers import is_secret_header
from ._util.lazy_exports import lazy_exports as _lazy_exports
from ._util.loop_local import LoopLocal
from ._util.threads import run_in_thread
from .providers import Capabilities, Provider

if TYPE_CHECKING:
    from ._client.embedding.embedder import Embedder
    from ._client.embedding.sync import SyncEmbedder
    from .providers import (
        Anthropic,
        Azure,
        Bedrock,
        Converse,
        Gemini,
        GeminiEmbeddings,
        OpenAI,
        OpenAIEmbeddings,
        OpenAIResponses,
        Profile,
        Quirks,
        Vertex,
        messages_from_anthropic,
        messages_from_openai,
        messages_to_anthropic,
        messages_to_openai,
    )

_register_old_names()

__all__ = [
    "AllProvidersFailedError",
    "Anthropic",
    "AssistantMessage",
    "AuthenticationError",
    "Azure",
    "Bedrock",
    "BillingError",
    "BudgetExceededError",
    "Capabilities",
    "CheckpointError",
    "CircuitOpenError",
    "Client",
    "Clock",
    "ContextOverflowError",
    "Converse",
    "DeadlineExceededError",
    "Defer",
    "Delivery",
    "Deny",
    "DocumentBlock",
    "Embedder",
    "Embeddings",
    "Event",
    "FinishReason",
    "FunctionTool",
    "Gemini",
    "GeminiEmbeddings",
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
    "MalformedToolCallError",
    "Message",
    "ModelNotLoadedError",
    "NamedTool",
    "Observer",
    "OpaqueBlock",
    "OpenAI",
    "OpenAIEmbeddings",
    "OpenAIResponses",
    "Output",
    "Profile",
    "Provider",
    "ProviderError",
    "Quirks",
    "RateLimitError",
    "Reasoning",
    "RedactedThinkingBlock",
    "Request",
    "Response",
    "RuntimeConfig",
    "Schema",
    "ServerTool",
    "Sink",
    "SkippedWait",
    "Stack",
    "StackLLMError",
    "StoreUnavailableError",
    "Strategy",
    "Stream",
    "StructuredOutputError",
    "SyncClient",
    "SyncEmbedder",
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
    "ToolError",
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
    "Vertex",
    "Wire",
    "dump_messages",
    "fast_transport",
    "is_secret_header",
    "keep_progress",
    "load_messages",
    "messages_from_anthropic",
    "messages_from_openai",
    "messages_to_anthropic",
    "messages_to_openai",
    "pooled_transport",
    "replay",
    "run_in_thread",
]

if not TYPE_CHECKING:  # the names that only a type checker has imported are loaded at first use
    __getattr__, __dir__ = _lazy_exports(
        __name__,
        {name: ".providers" for name in __all__ if name not in globals()}
        | {"Embedder": "._client.embedding.embedder", "SyncEmbedder": "._client.embedding.sync"},
    )
