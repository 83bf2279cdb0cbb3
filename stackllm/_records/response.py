"""What a call returns."""

from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, Unpack

from pydantic import Field
from typing_extensions import TypeVar

from .blocks import ToolCall
from .media import GeneratedBlock
from .messages import AssistantMessage, Message, ToolMessage, UserMessage
from .record import Items, Record
from .tokens import Tokens

if TYPE_CHECKING:
    from . import keywords

FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "error"]
Strategy = Literal["native", "tool", "prompt"]
Parsed = TypeVar("Parsed", default=Any)
_NO_TOKENS = Tokens()


class Usage(Record):
    """The vendor's counters. One that is absent or malformed is None.

    What they include differs by vendor; `Response.tokens` doesn't.
    """

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    cache_creation_tokens: int | None = None


class Response(Record, Generic[Parsed]):
    message: AssistantMessage
    finish_reason: FinishReason = "stop"
    usage: Usage = Field(default_factory=Usage)
    tokens: Tokens = Tokens()
    raw: Any = Field(default_factory=dict, repr=False)
    """The reply's parsed body, untouched. For a stream, the equivalent body."""
    parsed: Parsed | None = None
    """The validated answer to a `response_schema`."""
    output_strategy: Strategy | None = None
    paused: bool = False
    """The vendor paused a long turn. Send the history back with this turn last to resume it."""
    provider: str | None = None
    model: str | None = None
    id: str | None = None
    request_id: str | None = None
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    cached: bool = False
    """Answered by the `Cache` layer, at no cost."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """For layers to report on."""
    earlier_messages: Items[Message] = Field(default=(), repr=False)
    """What a looping layer added to the history before `message`."""
    earlier_tokens: Tokens = Field(default=_NO_TOKENS, repr=False)
    """What the call's earlier turns used."""
    tool_results: Items[ToolMessage] = Field(default=(), repr=False)
    """`ToolLoop`'s answers to its own calls, in a turn that also has calls for the caller."""
    deferred: Items[ToolCall] = ()
    """The calls that `ToolLoop` left unrun, until `approvals=` decides them."""
    problem: str | None = None
    """Set when the model botched a tool call that isn't in `tool_calls`: what to tell the model."""
    result: Any = None
    """The value of the `Finish` with which a tool ended the call."""
    later_messages: Items[UserMessage] = Field(default=(), repr=False)
    """Messages from `stream.send()` that came too late for any model turn."""

    if TYPE_CHECKING:

        def replace(self, **changes: Unpack["keywords.Response"]) -> Self: ...

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that the caller has to answer. `message.tool_calls` has them all."""
        answered = {result.tool_call_id for result in self.tool_results}
        return tuple([call for call in self.message.tool_calls if call.id not in answered])

    @property
    def reasoning(self) -> str:
        """The readable part of the model's thinking."""
        thoughts = (block.text for block in self.message.blocks if block.type == "thinking")
        return self.message.reasoning or "".join(thoughts)

    @property
    def citations(self) -> tuple[Mapping[str, Any], ...]:
        """The sources that the reply cites, in order, each with its vendor's own fields.

        A web page has `url` and `title` in every format.
        """
        in_blocks = (c for b in self.message.blocks if b.type == "text" for c in b.citations)
        return (*in_blocks, *self.message.extras.get("citations", ()))

    @property
    def media(self) -> tuple[GeneratedBlock, ...]:
        """The images, audio and video that the model generated. Each has `save(path)`."""
        return self.message.media

    @property
    def new_messages(self) -> tuple[Message, ...]:
        """What to append to the history: this turn, or all the turns of a tool loop."""
        # A resumed call that ends with its tools has results, but no turn of its own.
        turn = () if self.tool_results and not self.message.content else (self.message,)
        return (*self.earlier_messages, *turn, *self.tool_results, *self.later_messages)

    @property
    def total_tokens(self) -> Tokens:
        """`tokens`, added up over tool loops and reasks."""
        earlier = self.earlier_tokens
        return self.tokens if earlier is _NO_TOKENS else earlier + self.tokens

    @property
    def cost(self) -> Decimal | None:
        """Dollars for this turn, from the `Cost` layer. None if the price is unknown."""
        return self.tokens.cost

    @property
    def total_cost(self) -> Decimal | None:
        """`cost`, added up over tool loops, reasks and fallbacks."""
        return self.total_tokens.cost
