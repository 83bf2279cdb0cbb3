"""The table of models, and each client's stack as it serves callers who have their own schemas."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

from .._chain import Handler, Layer, compose
from .._client.client import Client
from .._client.embedder import Embedder, SyncEmbedder
from .._client.sync import SyncClient
from .._records.answer import UnwrappingSink, unwrap, wrap
from .._records.errors import InvalidRequestError, InvalidToolCallError, StructuredOutputError
from .._records.protocols import ProviderLike
from .._records.request import Request
from .._records.response import Response
from .._records.tools import FunctionTool
from .._stack import place_of
from ._call import Call
from ._http import Refusal
from ._memory import going_on_without_reasoning

AnyClient = Client | SyncClient | Embedder | SyncEmbedder

_MAX_NAME_LENGTH = 512
_NAMES_KEPT = 256
_BETAS = "anthropic-beta"
_T = TypeVar("_T")


class Served:
    """A chat client, and what the gateway has to know about its stack."""

    def __init__(self, client: Client) -> None:
        self.client = client
        places = {place_of(layer): layer for layer in client.layers}
        self.holds_turns = "Reask" in places or "ToolLoop" in places
        self.reasks: int = getattr(places.get("Reask"), "max_calls", 1) - 1
        self.has_budget = "Budget" in places
        self.reads_replies = self.holds_turns or any(map(_is_users, client.layers))
        """A layer may act on a reply's content, and would see only the first of several."""
        self._judges = self.holds_turns or "Cache" in places
        """A layer needs to know whether a reply is valid, though the caller gets it either way."""
        self._accepted_betas: dict[tuple[str, str], str] = {}
        self._renamed = lru_cache(_NAMES_KEPT)(_renamed)
        self.handler = compose(list(self._layers()))

    def provider_for(self, name: str, provider: ProviderLike | None = None) -> ProviderLike:
        """The client's provider, or another, with `name` as its model if it has `*`."""
        provider = provider or self.client.provider
        return self._renamed(provider, name) if provider.model == "*" else provider

    def _layers(self) -> Iterator[Layer]:
        for layer in self.client.layers:
            place = place_of(layer)
            if place == "Validate" and not _is_users(layer):
                yield partial(self._validate, layer)
            elif place == "StructuredOutput" and not _is_users(layer):
                built_in: Any = layer
                adapting = dataclasses.replace(built_in, adapt_schema=True)
                yield partial(self._structure, layer, adapting)
            elif place == "Fallback":
                yield from (layer, self._naming_model)
            elif place == "Balance":
                yield from (self._as_member, layer, self._naming_model)
            elif place == "WireMapping":
                yield from (self._without_refused_betas, going_on_without_reasoning, layer)
            else:
                yield layer

    async def _naming_model(self, request: Request, call_next: Handler) -> Response:
        """A backup or a member whose model is `*` uses the name that was asked for, too."""
        if isinstance(call := request.received, Call):
            request = request.route(self.provider_for(call.asked.model, request.provider))
        return await call_next(request)

    async def _as_member(self, request: Request, call_next: Handler) -> Response:
        """Route back to the provider whose model is `*`, which `Balance` knows as its member."""
        call = request.received
        if isinstance(call, Call) and request.provider is self.provider_for(call.asked.model):
            request = request.route(self.client.provider)
        return await call_next(request)

    async def _validate(self, layer: Layer, request: Request, call_next: Handler) -> Response:
        """`Validate`, except that a bad call to one of the caller's tools goes to the caller."""
        call = request.received
        if not isinstance(call, Call):
            return await layer(request, call_next)
        if not self._judges and request.tools is call.asked.tools:
            return await call_next(request)  # encoding checks the request
        replies: list[Response] = []

        async def keeping_reply(request: Request) -> Response:
            replies.append(await call_next(request))
            return replies[-1]

        try:
            checked = await layer(request, keeping_reply)
        except InvalidToolCallError as error:
            if not replies:
                raise
            checked = error.response
        except InvalidRequestError:  # the service took a schema that we can't read
            if not replies:
                raise
            return replies[-1]
        # A tool loop answers the calls that are marked as bad.
        ours = {tool.name for tool in request.tools if isinstance(tool, FunctionTool)}
        is_ours = any(each.problem and each.name in ours for each in checked.tool_calls)
        return checked if is_ours or not replies else replies[-1]

    async def _structure(
        self, layer: Layer, adapting: Layer, request: Request, call_next: Handler
    ) -> Response:
        """`StructuredOutput`, except that an invalid answer goes to the caller after any reasks."""
        call, schema = request.received, request.response_schema
        if not isinstance(call, Call) or schema is None or schema is not call.asked.response_schema:
            return await layer(request, call_next)
        is_object = call.asked.wants_object
        if call.wire_format == request.provider.wire_format and not (self._judges and is_object):
            return await call_next(request)

        async def judged(request: Request) -> Response:
            try:
                return await adapting(request, call_next)
            except StructuredOutputError as error:
                if not call.reasks_left:
                    return error.response
                call.reasks_left -= 1
                raise

        return await (judged(request) if is_object else _in_wrapper(request, judged))

    async def _without_refused_betas(self, request: Request, call_next: Handler) -> Response:
        """Send again without the caller's beta flags that a cloud refuses, and remember those."""
        asked, provider = request.headers.get(_BETAS), request.provider
        if not asked or provider.wire_format != "anthropic" or not provider.host.official:
            return await call_next(request)
        key = (provider.key, asked)
        flags = self._accepted_betas.get(key, asked)
        while True:
            try:
                response = await call_next(_with_betas(request, flags))
                break
            except InvalidRequestError as error:
                if not (flags and error.status == 400 and "beta" in str(error).lower()):
                    raise
                given = [flag.strip() for flag in flags.split(",")]
                unnamed = [flag for flag in given if flag not in str(error)]
                flags = ",".join(unnamed) if unnamed != given else ""  # Bedrock names none
        if flags != asked and len(self._accepted_betas) < _NAMES_KEPT:
            self._accepted_betas[key] = flags
        return response


class ServedEmbedder:
    def __init__(self, embedder: Embedder) -> None:
        self.client = embedder
        self._renamed = lru_cache(_NAMES_KEPT)(
            lambda name: Embedder(embedder.provider.replace(model=name), embedder.layers)
        )

    def embedder_for(self, name: str) -> Embedder:
        provider = self.client.provider
        return self._renamed(_own_name(name, provider)) if provider.model == "*" else self.client


class _Names(Generic[_T]):
    """Exact names, and then patterns in the order given."""

    def __init__(self) -> None:
        self.exact: dict[str, _T] = {}
        self.patterns: dict[str, tuple[re.Pattern[str], _T]] = {}

    def add(self, name: str, value: _T) -> None:
        if "*" in name:
            self.patterns[name] = re.compile(".*".join(map(re.escape, name.split("*")))), value
        else:
            self.exact[name] = value

    def get(self, name: str) -> _T | None:
        if name in self.exact:
            return self.exact[name]
        matches = (value for pattern, value in self.patterns.values() if pattern.fullmatch(name))
        return next(matches, None) if len(name) <= _MAX_NAME_LENGTH else None

    def require(self, name: str, kind: str) -> _T:
        if (value := self.get(name)) is None:
            known = ", ".join([*self.exact, *self.patterns]) or "none"
            raise Refusal(404, f"there is no {kind} model {name[:100]!r} here; there are: {known}")
        return value


class Models:
    def __init__(self, table: Mapping[str, AnyClient]) -> None:
        if not table:
            raise ValueError("a gateway needs at least one model, as in {'smart': client}")
        self.chat: _Names[Served] = _Names()
        self.embedding: _Names[ServedEmbedder] = _Names()
        self.clients: dict[int, Served | ServedEmbedder] = {}
        for name, given in table.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"a model's name is a string such as 'gpt-*', not {name!r}")
            served = self.clients.get(id(given)) or _served(name, given)
            self.clients[id(given)] = served
            if isinstance(served, Served):
                self.chat.add(name, served)
            else:
                self.embedding.add(name, served)

    @property
    def names(self) -> list[str]:
        """The exact names. A table of patterns alone lists the models that they reach by name."""
        if exact := [*self.chat.exact, *self.embedding.exact]:
            return exact
        own = {each.client.provider.model: each for _, each in self.chat.patterns.values()}
        return [name for name, each in own.items() if name != "*" and self.allows(name, each)]

    def allows(self, name: str, served: Served) -> bool:
        """Whether asking for `name` would reach the model of that name through `served`."""
        return self.chat.get(name) is served and served.client.provider.model in ("*", name)


async def _in_wrapper(request: Request, call_next: Handler) -> Response:
    """Gemini takes a schema for a list or a string. The others need it inside an object."""
    sink = UnwrappingSink(request.on_event) if request.on_event else None
    schema: Any = request.response_schema
    response = await call_next(request.replace(response_schema=wrap(schema), on_event=sink))
    if sink:
        await sink.flush()
    return response.replace(message=unwrap(response.message), parsed=None)


def _served(name: str, given: object) -> Served | ServedEmbedder:
    if isinstance(given, SyncClient):
        given = given._client
    elif isinstance(given, SyncEmbedder):
        given = given._embedder
    if isinstance(given, Client):
        return Served(given)
    if isinstance(given, Embedder):
        return ServedEmbedder(given)
    raise TypeError(
        f"the model {name!r} needs a Client or an Embedder, not a {type(given).__name__}"
    )


def _renamed(provider: ProviderLike, name: str) -> ProviderLike:
    return provider.replace(model=_own_name(name, provider))


def _own_name(name: str, provider: ProviderLike) -> str:
    """A caller's name for a model, as one that `provider` may be asked for."""
    if provider.wire_format == "gemini":
        # With a slash, Google reads the name as a path, such as that of another project's model.
        name = name.removeprefix("models/")
        if "/" in name:
            raise InvalidRequestError(f"model is {name!r}, but a model's name has no '/'")
    return name


def _is_users(layer: Layer) -> bool:
    return not type(layer).__module__.startswith("stackllm_middleware.")


def _with_betas(request: Request, flags: str) -> Request:
    if flags == request.headers[_BETAS]:
        return request
    others = {name: value for name, value in request.headers.items() if name != _BETAS}
    return request.replace(headers={**others, _BETAS: flags} if flags else others)
