"""The async client: a provider, the layers around it, and default settings."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, Unpack, overload

from typing_extensions import TypeForm

from .._chain import Handler, Layer, compose
from .._jobs.map import Id, Input, MapRunner, Outcome, Progress, as_pairs, map_in_order
from .._records.approval import Approvals
from .._records.blocks import TextBlock
from .._records.call_state import CallState
from .._records.config import DECLARED, ConfigFields, ConfigLike, RuntimeConfig, parse_config
from .._records.errors import StackLLMError
from .._records.events import Event, Sink, Tap, replay
from .._records.media import MediaBlock
from .._records.messages import Messages, SystemMessage, parse_messages
from .._records.request import Request
from .._records.response import Parsed, Response
from .._records.schema import with_parsed
from .._records.tools import FunctionTool, ToolChoice, Tools
from .._stack import Stack, backups_of, check_layers, explain
from .._util.fork_guard import ForkGuard
from ..providers import Provider
from ..providers._routing import check_safeguards, extras_left_behind
from .children import as_child, run_child, sub_agent, wait_for_children, with_inherited
from .keywords import ARGUMENTS, unknown_keyword
from .stream import Call, Stream

if TYPE_CHECKING:
    from .._jobs.job import BulkJob

_MOST_NAMED_PROVIDERS = 256
"""A gateway may pass on any model string that its users send, so they aren't all kept."""


class CallOptions(ConfigFields, total=False):
    """The keyword-only arguments of a call."""

    provider: Provider | str | None
    """Answers this call in place of the client's. A string is a model string, as for `Client`."""
    model: str | None
    """Another model of the same provider, by the service's own name for it."""
    timeout: float | None
    """The longest silence, in seconds, in place of the `timeout` of each provider that is tried."""
    system: str | Sequence[TextBlock | Mapping[str, Any]] | None
    """A system message to put before `messages`."""
    headers: Mapping[str, str] | None
    context: Mapping[str, Any] | None
    """Your own data, for layers and tools. It is never sent."""
    approvals: Approvals | None
    """Decisions on the deferred tool calls of the history's last turn, by `ToolCall.digest`."""
    parent: Request | None
    """Makes this a child of the call that a tool or a layer is serving: see `Client.as_tool`."""


class Client:
    """A provider with layers around it. Tasks, threads and processes can share one.

    `provider` may be a model string, such as "openai:gpt-6-sol". `layers` are outermost first, and
    None means `default_layers()`.
    """

    def __init__(
        self,
        provider: Provider | str,
        *,
        layers: Iterable[Layer] | None = None,
        config: ConfigLike | None = None,
    ) -> None:
        if layers is None:
            with ForkGuard():
                from stackllm_middleware import default_layers  # the layers import this package

                layers = default_layers()
        self.provider = _as_provider(provider)
        self._named_providers: dict[str, Provider] = {}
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

    @overload
    async def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Any]: ...

    @overload
    async def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] = ...,  # for type checkers that lack TypeForm
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Parsed]: ...

    @overload
    async def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: TypeForm[Parsed] = ...,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Parsed]: ...

    async def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Any = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Any]:
        """Make one call. With `on_event`, a plain or async function, the reply is streamed to it.

        Settings merge by key, the later winning: the provider's, the client's, `config`, keywords.
        """
        arguments = (messages, tools, config, response_schema, tool_choice)
        return await self._send(self._request(*arguments, on_event=on_event, **options))

    @overload
    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Any]: ...

    @overload
    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] = ...,  # for type checkers that lack TypeForm
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Parsed]: ...

    @overload
    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: TypeForm[Parsed] = ...,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Parsed]: ...

    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Any = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Any]:
        """The same call as `complete()`, as events: `async with client.stream(...) as stream`."""
        arguments = (messages, tools, config, response_schema, tool_choice)
        return Stream(self._streamed(arguments, options))

    def as_tool(self, name: str, description: str, **options: Any) -> FunctionTool:
        """This client as a sub-agent: a tool with one argument, `task`, that returns the answer.

        `options`, such as `system=` or `response_schema=`, are `complete()`'s. The child call has
        its parent's context, deadline and budgets, and counts in its total tokens and cost. Its
        events reach the parent's stream as `tool_event`s, and its turns stay out of the history.
        Children nest up to 8 deep. A deeper one ends the whole call with `ToolLoopError`.
        """
        if unknown := sorted(options.keys() - {*ARGUMENTS} | options.keys() & {"messages"}):
            raise unknown_keyword(unknown[0], options[unknown[0]])
        return sub_agent(self.complete, name, description, options)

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

        Inputs are read at most four times `concurrency` ahead. Each is copied as it is read, so a
        generator may reuse one list.
        """
        return map_in_order(MapRunner(self.complete, inputs, concurrency, shared), inputs, progress)

    def bulk(
        self,
        rows: Mapping[Id, Input] | Iterable[tuple[Id, Input]] | AsyncIterable[tuple[Id, Input]],
        *,
        checkpoint: str | os.PathLike[str],
        concurrency: int = 16,
        batch: bool | Literal["cancel"] = False,
        changed: Literal["reuse", "resend"] | None = None,
        patience: float = 600.0,
        progress: Progress = False,
        **shared: Any,
    ) -> AsyncGenerator[tuple[Id, Outcome]]:
        """Yield `(id, outcome)` as each row finishes, in a job that can be run again after a crash.

        Inputs, `shared` and `progress` are as for `map()`. Each reply is in `checkpoint`, a SQLite
        file, before it is yielded. A later run yields it from there, unless the row's request has
        changed. If its address or the plain data in its `context` has, the job stops unless
        `changed` says to reuse such rows or to resend them.

        An error that other rows get too is the job's. It waits out a rate limit or an outage until
        no row has succeeded for `patience` seconds, and raises that error or any other.

        With `batch=True` the rows go through the vendor's batch API, at half the price. Leaving
        cancels nothing. `batch="cancel"` cancels the job's batches, and yields what they finished.
        """
        job = self._bulk_job(checkpoint, concurrency, batch, changed, patience, shared)
        return job.run_reporting(as_pairs(rows), progress)

    async def upload(
        self,
        path: str | os.PathLike[str],
        *,
        media_type: str | None = None,
        headers: Mapping[str, str] | None = None,
        max_wait: float = 600.0,
    ) -> MediaBlock:
        """Stream a file to the provider's service, and return its block once the file is ready.

        The block can be stored, and works only with the account that uploaded it. The file's
        content gives its type; `media_type` counts for text and for an unknown format. `max_wait`
        bounds the service's processing, in seconds. If that wait fails or is cancelled, the file
        is deleted. The upload passes through no layer, and each request is tried up to three times.
        """
        from ..providers._uploads import Uploads  # late, since most programs upload nothing

        return await Uploads(self.provider, headers).upload(path, media_type, max_wait)

    async def delete_upload(
        self, block: MediaBlock, *, headers: Mapping[str, str] | None = None
    ) -> None:
        """Delete an uploaded file from the service. No later call can use its block."""
        from ..providers._uploads import Uploads

        await Uploads(self.provider, headers).delete(block)

    async def ready(self) -> None:
        """Probe the provider and its backups, at no cost, and raise what a call to one would.

        The probes pass through no layer. A layer with a `check_providers(providers)` method is
        asked about them all, as `Budget` is about their prices.
        """
        backups = backups_of(self.provider, self.layers)
        for layer in self.layers:
            if check := getattr(layer, "check_providers", None):
                check([self.provider, *backups])
        await self.provider.ready()
        for backup in backups:
            try:
                Request(self.provider, (), config=self.config).route(backup)
                await backup.ready()
            except StackLLMError as error:
                error.args = (f"the backup {backup!r} isn't ready: {error}",)
                raise

    def explain(self) -> str:
        """The stack, each layer's settings, and the most requests that one call can make."""
        return explain(self.layers, self.provider)

    def reset(self) -> None:
        """Clear what the layers hold in memory, such as cached replies and spending, between tests.

        It calls each layer's `clear_memory()`, if it has one. A shared store is left alone.
        """
        for layer in self.layers:
            if hasattr(layer, "clear_memory"):
                layer.clear_memory()

    async def aclose(self) -> None:
        """Close the providers' connections and every layer that has an `aclose()`."""
        async with AsyncExitStack() as closing:
            for part in (self.provider, *self._named_providers.values(), *reversed(self.layers)):
                if hasattr(part, "aclose"):
                    closing.push_async_callback(part.aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"Client({self.provider!r}, layers={self.layers!r})"

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("_handler", "_named_providers")
        return {name: value for name, value in self.__dict__.items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _handler=compose(state["_layers"]), _named_providers={})

    def _request(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Any = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        provider: Provider | str | None = None,
        model: str | None = None,
        timeout: float | None = None,
        system: object = None,
        headers: Mapping[str, str] | None = None,
        context: Mapping[str, Any] | None = None,
        approvals: Approvals | None = None,
        parent: Request | None = None,
        **settings: Any,
    ) -> Request:
        """The request for `complete()`'s arguments."""
        provider = self._provider_for(provider, model)
        if system:
            first = SystemMessage.parse({"content": system}, "system")
            messages = (first, *parse_messages(messages))
        extras = self.config.extras
        dropped = extras and extras_left_behind(extras, self.provider, provider)
        request = Request(
            provider,
            messages,
            tools,
            self._settings(dropped, config, settings),
            response_schema,
            tool_choice,
            headers=headers,
            context=context,
            on_event=None if on_event is None else Tap(_as_sink(on_event)),
            approvals=approvals,
            timeout=timeout,
        )
        if dropped:
            check_safeguards(dropped, provider, request)
        return request if parent is None else as_child(request, parent)

    def _streamed(self, arguments: tuple[Any, ...], options: CallOptions) -> Call[Any]:
        async def call(sink: Sink, state: CallState) -> Response:
            request = self._request(*arguments, on_event=sink, **options)
            state.parent = request.state.parent
            return await self._send(request.replace(state=state))

        return call

    async def _send(self, request: Request, handler: Handler | None = None) -> Response:
        state = request.state
        if (parent := state.parent) is None:
            state.layers = self._layers
            return await self._call(request, handler)
        state.layers = with_inherited(self._layers, parent.layers)
        return await run_child(self._call(request, handler or compose(state.layers)), parent)

    async def _call(self, request: Request, handler: Handler | None) -> Response:
        request.state.begin()
        try:
            try:
                with ForkGuard(asyncio.get_running_loop()):
                    response = await (handler or self._handler)(request)
            finally:
                if ending := request.state.end():
                    await wait_for_children(ending)
        except BaseException as error:
            request.state.fail(error)
            raise
        if children := request.state.take_child_tokens():
            response = response.replace(earlier_tokens=response.earlier_tokens + children)
        if request.response_schema is not None and not request.received:  # its caller judges
            response = with_parsed(request, response)
        tap = request.on_event
        if isinstance(tap, Tap) and not tap.emitted:  # a layer answered by itself
            await replay(response, tap)
        return response

    def _bulk_job(
        self,
        checkpoint: str | os.PathLike[str],
        concurrency: int,
        batch: bool | Literal["cancel"],
        changed: Literal["reuse", "resend"] | None,
        patience: float,
        shared: Mapping[str, Any],
    ) -> BulkJob:
        with ForkGuard():  # imported late, so that other programs don't load sqlite3
            from .._jobs.job import BulkJob
            from .._jobs.rows import RowReader

        reader = RowReader(self._request, self.layers, shared, changed)
        return BulkJob(reader, self._send, checkpoint, concurrency, batch, patience)

    def _provider_for(self, given: Provider | str | None, model: str | None) -> Provider:
        if isinstance(given, str):
            # Kept, so that its connections are reused.
            provider = self._named_providers.get(given) or _as_provider(given)
            if len(self._named_providers) < _MOST_NAMED_PROVIDERS:
                self._named_providers[given] = provider
        else:
            provider = self.provider if given is None else _as_provider(given)
        if model is not None and model != provider.model:
            provider = provider.replace(model=model)
        return provider

    def _settings(
        self, dropped: Mapping[str, Any], config: ConfigLike | None, keywords: dict[str, Any]
    ) -> RuntimeConfig:
        settings = self.config
        if dropped:
            kept = {name: value for name, value in settings.extras.items() if name not in dropped}
            settings = settings.replace(extras=kept)
        if config is not None:
            settings = settings.merge(parse_config(config))
        if not keywords.get("stream"):  # as in the vendors' SDKs, stream=False is the default
            keywords.pop("stream", None)
        for name, value in keywords.items():
            if name not in DECLARED:
                raise unknown_keyword(name, value)
        return settings.merge(parse_config(keywords)) if keywords else settings


def refuse_new_layers(client: object) -> NoReturn:
    kind = type(client).__name__
    raise AttributeError(
        f"a {kind}'s layers are fixed when it is made; make another, which shares the "
        f"connections: {kind}(client.provider, layers=..., config=client.config)"
    )


def _as_provider(provider: Provider | str) -> Provider:
    if isinstance(provider, str):
        return Provider.from_string(provider)
    if not isinstance(provider, Provider):
        raise TypeError(
            "a provider is an object such as Anthropic('model') or a string such as "
            f"'anthropic:model', not {type(provider).__name__}"
        )
    return provider


def _as_sink(on_event: Callable[[Event], object]) -> Sink:
    if inspect.iscoroutinefunction(on_event):
        return on_event

    async def sink(event: Event) -> None:
        if inspect.isawaitable(result := on_event(event)):
            await result

    return sink
