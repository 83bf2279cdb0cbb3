"""A call, on its way through the layers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, Unpack

from .._util.json import Json
from .approval import Approvals, parse_approvals
from .batch import BatchEntry
from .blocks import ToolCall
from .call_state import CallState
from .config import ConfigLike, RuntimeConfig, parse_config
from .errors import InvalidRequestError, StackLLMError
from .events import Sink, ToolSink
from .messages import Message, Messages, parse_messages
from .observer import Observer
from .protocols import ProviderLike, RunningTimeout, Timeouts
from .received import TENANT, Received
from .response import Response, Strategy
from .schema import SchemaLike, parse_schema
from .tools import ServerTool, Tool, ToolChoice, Tools, parse_tool_choice, parse_tools
from .wire import Wire, parse_headers

if TYPE_CHECKING:
    from . import keywords

_NO_CONTEXT: Mapping[str, Any] = MappingProxyType({})
_UNOBSERVED = Observer()
_CALL_IDS = itertools.count(1)


@dataclass(frozen=True)
class Output:
    """How a `response_schema` is put to the model. `StructuredOutput` decides it."""

    strategy: Strategy
    schema: Json
    """As it goes on the wire, which may be looser than what the reply is validated against."""


@dataclass(frozen=True, init=False)
class Request:
    """Frozen: change it with `replace()`, or send it elsewhere with `route()`."""

    provider: ProviderLike
    messages: tuple[Message, ...]
    tools: tuple[Tool | ServerTool, ...]
    config: RuntimeConfig
    """The call's settings, over the provider's."""
    response_schema: SchemaLike | None
    tool_choice: ToolChoice | None
    headers: Mapping[str, str] = field(repr=False)
    context: Mapping[str, Any] = field(repr=False)
    """The caller's own data, for layers and tools. It is never sent."""
    approvals: Approvals = field(repr=False)
    """The caller's decisions on the deferred tool calls of the history's last turn."""
    on_event: Sink | None = field(repr=False)
    """Set for a streamed call."""
    timeout: float | Timeouts | None = None
    """The call's own bound on silence. It replaces the `timeout` of whichever provider is tried."""
    attempt: int = 0
    deadline: float | None = None
    """When the whole call must be over, on the monotonic clock."""
    max_wait: float | None = None
    """The longest that an inner layer may wait, in seconds, before it raises instead.

    `Fallback` and `Balance` set it while they have another provider to try.
    """
    resumes: StackLLMError | None = field(default=None, repr=False)
    """An earlier error of this call, whose `skipped_wait` is now to be waited out."""
    call_id: int = field(default=0, repr=False, compare=False)
    """Equal for all the turns and attempts of one call, and unique in the process."""
    edited: bool = False
    """A layer has cut or rewritten earlier messages, so thinking that is bound to them is stale.

    Each codec then does what its service needs in order to accept the history.
    """
    output: Output | None = None
    wire: Wire | None = field(default=None, repr=False)
    checks: tuple[Callable[[Response], object], ...] = field(default=(), repr=False)
    """What outer layers will do to the response, each raising one of our errors to refuse it."""
    provider_timeout: RunningTimeout | None = field(default=None, repr=False)
    """The `asyncio.Timeout` of the provider being tried, from `Fallback(timeout=)`.

    Inner layers see both its expiry and a caller's leaving as a cancellation. `expired()` tells
    them apart, and only the first says anything about the provider.
    """
    observer: Observer = field(default=_UNOBSERVED, repr=False)
    """Takes a layer's events and tool spans, for the call's trace."""
    batch: BatchEntry | None = field(default=None, repr=False)
    """Set, from `Budget` inward, for a request that goes through the vendor's batch API."""
    received: Received | None = field(default=None, repr=False, compare=False)
    """Set for a call that came through a gateway. Its `wire_format` is the caller's."""
    tenant: str | None = field(default=None, repr=False)
    """A digest of whose call this is, under a gateway with `keys`. It is part of a cache's key."""
    state: CallState = field(default_factory=CallState, repr=False, compare=False)
    """What the call's caller, layers and tools share: steering, and what child calls used."""

    def __init__(
        self,
        provider: ProviderLike,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: SchemaLike | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        context: Mapping[str, Any] | None = None,
        on_event: Sink | None = None,
        approvals: Approvals | None = None,
        timeout: float | Timeouts | None = None,
    ) -> None:
        own = parse_config(config)
        self.__dict__.update(
            provider=provider,
            messages=_results_first(parse_messages(messages)),
            tools=parse_tools(tools, provider.wire_format),
            config=provider.config.merge(own),
            response_schema=parse_schema(response_schema),
            tool_choice=parse_tool_choice(tool_choice),
            headers=parse_headers(headers),
            context=_parse_context(context),
            approvals=parse_approvals(approvals),
            on_event=on_event,
            timeout=timeout,
            call_id=next(_CALL_IDS),
            state=CallState(),
            tenant=TENANT.get(),
            _own_config=own,
            _validated=False,
        )

    def replace(self, **changes: Unpack[keywords.Request]) -> Self:
        """A copy with some fields changed. Changing what `wire` was made from clears `wire`."""
        fields: Any = changes  # parsed in place, by name
        if _BOOKKEEPING.issuperset(fields):
            return self._with(fields)
        if fields.get("provider", self.provider) is not self.provider:
            return self.route(fields.pop("provider")).replace(**fields)
        stale: Json = {}
        for name, value in fields.items():
            if name not in self.__dataclass_fields__:
                raise TypeError(f"Request has no field {name!r}; keep your own data in context")
            if name == "tools":
                fields[name] = parse_tools(value, self.provider.wire_format)
            elif name in _PARSERS:
                fields[name] = _PARSERS[name](value)
            if name in _CONTENT:
                stale.update(wire=None, _validated=False)
            elif name == "output" or (name == "on_event" and _switches(self.on_event, value)):
                stale["wire"] = None
        if "response_schema" in fields:
            stale["output"] = None
        return self._with(stale | fields)

    def route(self, provider: ProviderLike) -> Self:
        """This call, for another provider, whose own config takes the place of this one's.

        Extras and headers mean something to one wire format only, so they don't cross formats,
        and credentials stay with their host. Raises `InvalidRequestError` if `provider` can't
        honour the call's guardrail or data residency, or lacks state that the call refers to.
        """
        if provider is self.provider:
            return self
        changes = provider._take_over(self, self.__dict__["_own_config"])
        if self.received:
            changes = self.received.kept_on_route(self, changes)
        return self._with(changes | {"provider": provider, "wire": None, "_validated": False})

    def for_tool(self, call: ToolCall) -> Self:
        """The request to give the tool that answers `call`: its events become `tool_event`s."""
        return self.replace(on_event=ToolSink(call, self.on_event)) if self.on_event else self

    def validate(self) -> None:
        """Raise if the provider would refuse this request. Repeating it costs nothing."""
        if not self.__dict__["_validated"]:
            if self.received is None:
                self.provider.check(self)
            # In the caller's own format, the service alone judges a gateway's request.
            elif self.received.wire_format != self.provider.wire_format:
                self.provider.check(self.received.portable(self))
            self.__dict__["_validated"] = True

    def accepts(self, response: Response) -> bool:
        """Whether the outer layers will let `response` through. Ask before keeping it."""
        try:
            for check in self.checks:
                check(response)
        except StackLLMError:
            return False
        return True

    def _with(self, changes: Json) -> Self:
        copy = object.__new__(type(self))
        object.__setattr__(copy, "__dict__", self.__dict__ | changes)
        return copy


def _results_first(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Move each tool result ahead of the user messages that part it from its call.

    A user may write while a call awaits approval. Its result is then appended after their message.
    """
    if len(messages) < 3 or ("user", "tool") not in itertools.pairwise([m.role for m in messages]):
        return messages
    ordered: list[Message] = []
    open_calls: set[str] = set()
    next_result = 0
    for message in messages:
        if message.role == "tool" and message.tool_call_id in open_calls:
            open_calls.remove(message.tool_call_id)
            ordered.insert(next_result, message)
            next_result += 1
            continue
        ordered.append(message)
        if message.role == "assistant":
            open_calls, next_result = {call.id for call in message.tool_calls}, len(ordered)
    return tuple(ordered)


def _switches(old: Sink | None, new: Sink | None) -> bool:
    return (old is None) != (new is None)


def _parse_context(context: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if context is None:
        return _NO_CONTEXT
    if not isinstance(context, Mapping):
        raise InvalidRequestError(f"context must be a dict, not {type(context).__name__}")
    return MappingProxyType(dict(context))


_PARSERS: dict[str, Callable[[Any], object]] = {
    "messages": parse_messages,
    "config": parse_config,
    "response_schema": parse_schema,
    "tool_choice": parse_tool_choice,
    "headers": parse_headers,
    "context": _parse_context,
    "approvals": parse_approvals,
}
_CONTENT = _PARSERS.keys() - {"context", "approvals"} | {"tools", "edited"}
_BOOKKEEPING = frozenset(Request.__dataclass_fields__).difference(
    _PARSERS, _CONTENT, ("provider", "output", "on_event")
)
"""The fields that need no parsing, and on which no other field depends."""
