"""The async client: a provider, the layers around it, and default settings."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any, NoReturn, Self, Unpack

from .._chain import Layer, compose
from .._records.approval import Approvals
from .._records.config import DECLARED, ConfigFields, ConfigLike, RuntimeConfig, parse_config
from .._records.errors import InvalidRequestError
from .._records.events import Event, Sink, Tap, replay
from .._records.messages import Messages
from .._records.request import Request
from .._records.response import Parsed, Response
from .._records.tools import ToolChoice, Tools
from .._stack import Stack, check_layers
from ..providers import Provider
from .explain import explain
from .map_runner import Input, MapRunner, Outcome, Progress, map_in_order
from .stream import Stream


class CallOptions(ConfigFields, total=False):
    """The keyword-only arguments of a call."""

    provider: Provider | None
    """Answers this call in place of the client's."""
    headers: Mapping[str, str] | None
    context: Mapping[str, Any] | None
    """Your own data, for layers and tools. It is never sent."""
    approvals: Approvals | None
    """Decisions on the deferred tool calls of the history's last turn, by `ToolCall.digest`."""


class Client:
    """`layers` are outermost first, and None means `default_layers()`. Safe to share."""

    def __init__(
        self,
        provider: Provider,
        *,
        layers: Iterable[Layer] | None = None,
        config: ConfigLike | None = None,
    ) -> None:
        if layers is None:
            from stackllm_middleware import default_layers  # the layers import this package

            layers = default_layers()
        self.provider = _checked(provider)
        self._layers = layers if isinstance(layers, Stack) else Stack(layers)
        self.config = parse_config(config)
        check_layers(self.layers)
        self._handler = compose(self.layers)

    @property
    def layers(self) -> Stack:
        return self._layers

    @layers.setter
    def layers(self, layers: Iterable[Layer]) -> None:
        refuse_new_layers(self)

    async def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] | Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Parsed]:
        """Make one call. With `on_event`, a plain or async function, the reply is streamed to it.

        Settings merge by key, the later winning: the provider's, the client's, `config`, keywords.
        """
        fields: dict[str, Any] = dict(options)
        provider = _checked(fields.pop("provider", None) or self.provider)
        headers, context = fields.pop("headers", None), fields.pop("context", None)
        approvals = fields.pop("approvals", None)
        tap = None if on_event is None else Tap(_as_sink(on_event))
        request = Request(
            provider,
            messages,
            tools,
            self._settings(provider, config, fields),
            response_schema,
            tool_choice,
            headers=headers,
            context=context,
            on_event=tap,
            approvals=approvals,
        )
        response = await self._handler(request)
        if tap and not tap.emitted:  # a layer answered by itself
            await replay(response, tap)
        return response

    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] | Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Parsed]:
        """The same call as `complete()`, as events: `async with client.stream(...) as stream`."""
        return Stream(
            lambda sink: self.complete(
                messages, tools, config, response_schema, tool_choice, on_event=sink, **options
            )
        )

    def map(
        self,
        inputs: Iterable[Input] | AsyncIterable[Input],
        *,
        concurrency: int = 8,
        progress: Progress = False,
        **shared: Any,
    ) -> AsyncGenerator[Outcome]:
        """Yield each input's response, or the exception that it raised, in the inputs' order.

        An input is a call's messages, or a dict of `complete()`'s arguments that merges over
        `shared`. `progress` is True for a bar on stderr, or a function that gets each outcome.
        """
        return map_in_order(MapRunner(self.complete, inputs, concurrency, shared), inputs, progress)

    async def ready(self) -> None:
        """Probe the provider cheaply, and raise what a call would. It passes through no layer."""
        await self.provider.ready()

    def explain(self) -> str:
        """The stack, each layer's settings, and the most requests that one call can make."""
        return explain(self.layers, self.provider)

    async def aclose(self) -> None:
        """Close the provider's connections and every layer that has an `aclose()`."""
        async with AsyncExitStack() as closing:
            for part in (self.provider, *reversed(self.layers)):
                if hasattr(part, "aclose"):
                    closing.push_async_callback(part.aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"Client({self.provider!r}, layers={self.layers!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_handler"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _handler=compose(state["_layers"]))

    def _settings(
        self, provider: Provider, config: ConfigLike | None, keywords: dict[str, Any]
    ) -> RuntimeConfig:
        settings = self.config
        if settings.extras and provider.wire_format != self.provider.wire_format:
            settings = settings.replace(extras={})
        if config is not None:
            settings = settings.merge(parse_config(config))
        for name in keywords:
            if name not in DECLARED:
                raise InvalidRequestError(
                    f"{name!r} isn't an argument; the settings are {', '.join(DECLARED)}, "
                    f"and a vendor's own field goes in config={{{name!r}: ...}}"
                )
        return settings.merge(parse_config(keywords)) if keywords else settings


def refuse_new_layers(client: object) -> NoReturn:
    kind = type(client).__name__
    raise AttributeError(
        f"a {kind}'s layers are fixed when it is made; make another, which shares the "
        f"connections: {kind}(client.provider, layers=..., config=client.config)"
    )


def _checked(provider: Provider) -> Provider:
    if not isinstance(provider, Provider):
        raise TypeError(
            f"a provider is an object such as Anthropic('model'), not {type(provider).__name__}"
        )
    return provider


def _as_sink(on_event: Callable[[Event], object]) -> Sink:
    if inspect.iscoroutinefunction(on_event):
        return on_event

    async def sink(event: Event) -> None:
        if inspect.isawaitable(result := on_event(event)):
            await result

    return sink
