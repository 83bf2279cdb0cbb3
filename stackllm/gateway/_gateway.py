"""The gateway: who is calling, what they ask for, and the reply in their own format."""

from __future__ import annotations

import codecs
import hashlib
import inspect
import logging
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qs, quote

from pydantic_core import from_json

from stackllm_middleware._accounting.estimate import estimate_tokens
from stackllm_middleware.stores import MemoryStore, Store, open_store

from .._records.errors import (
    AllProvidersFailedError,
    AuthenticationError,
    ContextOverflowError,
    ProviderError,
    StackLLMError,
    ToolLoopError,
    UnknownPriceError,
)
from .._records.received import TENANT
from .._records.request import Request
from .._records.response import Response
from .._records.wire import Wire, dumps
from .._stack import place_of
from .._util.json import PARSER_DEPTH, Json
from ..formats._inward import INWARD_FORMATS, Asked, Inward, Reference, Route, inward_for
from ..formats.openai._embeddings import read_embedding, write_embedding
from ._call import Call
from ._guards import Barred, references_in
from ._http import (
    Incoming,
    Outlet,
    Receive,
    Refusal,
    Scope,
    Send,
    Transport,
    refuse_foreign,
    serve_asgi,
)
from ._memory import Turns, foreign_references, note_references
from ._models import AnyClient, Models, Served
from ._relay import Relay

Context = Mapping[str, Any]
Keys = Mapping[str, Context] | Callable[[str], Context | Awaitable[Context | None] | None]

_MEMORY_BYTES = 32 * 1024 * 1024
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_ONE_MODEL = re.compile(r"/v1(beta|alpha)?/models/(.+)")
_log = logging.getLogger("stackllm.gateway")


class _Caller(NamedTuple):
    context: Context | None = None
    tenant: str | None = None
    """A digest. None if the gateway has no keys."""


class Gateway:
    """Serves clients to programs that speak Messages, Chat Completions, Responses or Gemini.

    It is an ASGI application, and `transport` serves it to an SDK in the same process.

    `models` maps each name that callers may ask for to a client or an embedder. `*` in a name
    matches anything, and exact names match first. A client whose own model is `*` uses the name
    that was asked for.

    `keys` maps each API key to its calls' `context`. It may be a function, plain or async, that
    returns None for an unknown key. Each tenant then has its own cache entries and stored turns,
    and may refer only to the state at the vendor that its own replies introduced, unless
    `shared_state` is true.

    `store` keeps turns, so that signed reasoning survives a caller of another vendor. Give Redis
    or SQLite when there are several processes.
    """

    def __init__(
        self,
        models: AnyClient | Mapping[str, AnyClient],
        *,
        keys: Keys | None = None,
        store: Store | str | None = None,
        shared_state: bool = False,
    ) -> None:
        self.models = MappingProxyType(
            dict(models if isinstance(models, Mapping) else {"*": models})
        )
        self._models = Models(self.models)
        self._keys = keys if keys is None or callable(keys) else _by_digest(keys)
        self.store: Store = MemoryStore(_MEMORY_BYTES) if store is None else open_store(store)
        self._shared_state = shared_state
        self._formats = {name: inward_for(name) for name in INWARD_FORMATS}

    @property
    def tenants(self) -> list[Any] | None:
        """The tenants that `keys` names, which a function doesn't. None if there are no keys."""
        if not isinstance(self._keys, dict):
            return None if self._keys is None else []
        named = (context.get("tenant") for context in self._keys.values())
        return list(dict.fromkeys(tenant for tenant in named if tenant not in (None, "")))

    @property
    def transport(self) -> Any:
        """A transport for a client of httpx or httpx2, sync or async. It opens no socket."""
        return Transport(self._handle)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await serve_asgi(self._handle, scope, receive, send)
        elif scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await self.aclose()
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await send({"type": "websocket.close"})

    async def aclose(self) -> None:
        """Close the clients and the store."""
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self.store.aclose)
            for served in self._models.clients.values():
                closing.push_async_callback(served.client.aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _local_only(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The application that `serve` runs when there are no keys."""
        await serve_asgi(partial(self._handle, local_only=True), scope, receive, send)

    async def _handle(self, incoming: Incoming, outlet: Outlet, local_only: bool = False) -> None:
        """Answer one request. It runs in a task of its own."""
        inward, route = self._route(incoming)
        try:
            if local_only:
                refuse_foreign(incoming.headers)
            if incoming.path == "/health":
                return _reply(outlet, 200, {"status": "ok"})
            caller = await self._caller(incoming)
            if route is None:
                raise Refusal(
                    404,
                    f"nothing is served at {incoming.path[:200]!r}; the base URL ends in /v1 for "
                    "OpenAI's formats, and not for the others",
                )
            if incoming.method != (method := "GET" if route.action == "models" else "POST"):
                raise Refusal(405, f"{incoming.path[:200]!r} takes only {method}")
            if route.action == "models" and route.model:
                if not self._models.embedding.get(route.model):
                    self._models.chat.require(route.model, "chat")
                return _reply(outlet, 200, inward.write_model(route.model))
            if route.action == "models":
                return _reply(outlet, 200, inward.write_models(self._models.names))
            if route.stream and "alt=sse" not in incoming.query:
                raise Refusal(400, "a stream is served only as server-sent events; add ?alt=sse")
            data = await incoming.body()
            TENANT.set(caller.tenant or TENANT.get())
            with _in_trace(incoming.headers):
                if route.action == "embed":
                    await self._embed(_parsed(data), caller, outlet)
                else:
                    await self._chat(inward, route, incoming, data, caller, outlet)
        except Exception as error:
            _fail(outlet, inward, error)

    def _route(self, incoming: Incoming) -> tuple[Inward, Route | None]:
        """The caller's format, which decides how even a 404 is written, and what it asks for."""
        headers = incoming.headers
        likeliest = "gemini" if "x-goog-api-key" in headers else "openai"
        likeliest = "anthropic" if "anthropic-version" in headers else likeliest
        for name in (likeliest, *INWARD_FORMATS):
            if route := self._formats[name].route(incoming.path):
                return self._formats[name], route
        if incoming.method == "GET" and (found := _ONE_MODEL.fullmatch(incoming.path)):
            return self._formats["gemini" if found[1] else likeliest], Route("models", found[2])
        return self._formats[likeliest], None

    async def _caller(self, incoming: Incoming) -> _Caller:
        if self._keys is None:
            return _Caller()
        given = list(_keys_in(incoming))
        for key in given:
            found = self._keys(key) if callable(self._keys) else self._keys.get(_digest(key))
            context = await found if inspect.isawaitable(found) else found
            if context is None:
                continue
            if not isinstance(context, Mapping):
                raise TypeError(f"keys= must give a dict or None, not {type(context).__name__}")
            tenant = context.get("tenant")
            whose = f"key {key}" if tenant in (None, "") else f"tenant {tenant}"
            return _Caller(context, _digest(whose))
        raise Refusal(401, "the API key isn't valid" if given else "the request has no API key")

    async def _embed(self, body: Any, caller: _Caller, outlet: Outlet) -> None:
        name, texts, dimensions = read_embedding(body)
        embedder = self._models.embedding.require(name, "embedding").embedder_for(name)
        found = await embedder.embed(texts, dimensions, context=caller.context)
        headers = _served_by(embedder.provider.name, found.cost)
        if any(place_of(each) in ("Fallback", "Balance") for each in embedder.layers):
            del headers["x-stackllm-provider"]  # each batch may have had a different provider
        _reply(outlet, 200, write_embedding(body, found), headers)

    async def _chat(
        self,
        inward: Inward,
        route: Route,
        incoming: Incoming,
        data: bytes,
        caller: _Caller,
        outlet: Outlet,
    ) -> None:
        asked = inward.read(_parsed(data), route)
        served = self._models.chat.require(asked.model, "chat")
        provider = served.provider_for(asked.model)
        passed = {n: incoming.headers[n] for n in inward.passed_headers if n in incoming.headers}
        call = Call(asked, route, data, served.client, passed)
        request = Request(
            provider,
            asked.messages,
            config=call.config_for(provider),
            headers=passed,
            context=caller.context,
        )._with({"received": call, **_as_read(asked)})
        if route.action == "count":
            estimate = estimate_tokens(request.replace(wire=Wire("", {}, data)))
            _reply(outlet, 200, inward.write_count(estimate.input or 0))
            return

        call.barred = await self._barred(asked, served, caller.tenant)
        call.reasks_left, call.has_budget = served.reasks, served.has_budget
        turns = Turns(self.store, asked, caller.tenant, request.context)
        if (messages := await turns.restored()) is not asked.messages:
            request = request.replace(messages=messages)
        if asked.stream:
            headers = partial(_stream_headers, call, provider.name)
            call.relay = Relay(asked, outlet, headers, hold=served.holds_turns)
            request = request.replace(on_event=call.relay)
        try:
            await self._answer(served, call, request, turns, outlet)
        except Exception as error:
            if call.relay and outlet.status:
                _report(error)
                call.relay.fail(error)
            else:
                _fail(outlet, inward, error, _service_error(call, error))
        finally:
            call.close()
        outlet.end()

    async def _answer(
        self, served: Served, call: Call, request: Request, turns: Turns, outlet: Outlet
    ) -> None:
        response = await served.client._send(request, served.handler)
        asked, relay, shown = call.asked, call.relay, _as_shown(response)
        if relay:
            relay.release(response)
        original = None if relay else call.original_body(request, shown)
        whole = relay.passes_whole(shown) if relay else original is not None
        # Before the reply ends, since the caller may answer it at once, through another process.
        await turns.keep(shown.message, response, whole=whole)
        if request.tenant and not self._shared_state:
            await note_references(self.store, request.tenant, _introduced(call, response))
        if relay:
            relay.finish(shown)
        else:
            headers = _served_by(response.provider or request.provider.name, response.total_cost)
            _reply(outlet, 200, original or asked.inward.write(asked, shown), headers)

    async def _barred(self, asked: Asked, served: Served, tenant: str | None) -> Barred:
        allows, has_budget = self._models.allows, served.has_budget
        others = asked.inward.other_models(asked.body)
        barred = Barred(
            choices=asked.choices > 1 and (has_budget or served.reads_replies),
            background=bool(tenant or has_budget),
            models={m for m in others if has_budget or not allows(m, served)},
        )
        if tenant and not self._shared_state and (references := references_in(asked)):
            barred.references.update(await foreign_references(self.store, tenant, references))
        return barred


def _by_digest(keys: Mapping[str, Context]) -> dict[str, Context]:
    """Keys are looked up by digest, so that the time taken says nothing about them."""
    if not isinstance(keys, Mapping) or not all(isinstance(c, Mapping) for c in keys.values()):
        raise TypeError("keys maps each key to its context, as in {key: {'tenant': 'a'}}")
    if not all(isinstance(key, str) and key.strip() for key in keys):
        raise ValueError("one of keys is empty, or isn't a string")
    return {_digest(key.strip()): context for key, context in keys.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _keys_in(incoming: Incoming) -> Iterator[str]:
    given = [incoming.headers.get(name, "") for name in _KEY_HEADERS]
    scheme, _, token = given[0].partition(" ")
    given[0] = token if scheme.lower() == "bearer" else ""
    if incoming.query:
        given += parse_qs(incoming.query).get("key", [])[:1]
    return filter(None, dict.fromkeys(map(str.strip, given)))


def _parsed(data: bytes) -> Any:
    try:
        data = data.removeprefix(codecs.BOM_UTF8)
        return from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise Refusal(400, f"the body is nested more than {PARSER_DEPTH} levels deep") from None
        raise Refusal(400, f"the body isn't valid JSON: {error}") from None


def _as_read(asked: Asked) -> Json:
    """The very objects that were read, by whose identity `body_for` knows what is unchanged."""
    fields = ("messages", "tools", "tool_choice", "response_schema")
    return {name: getattr(asked, name) for name in fields}


@contextmanager
def _in_trace(headers: Mapping[str, str]) -> Iterator[None]:
    if "traceparent" not in headers:
        yield
        return
    from opentelemetry import context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    token = context.attach(TraceContextTextMapPropagator().extract(headers))
    try:
        yield
    finally:
        context.detach(token)


def _as_shown(response: Response) -> Response:
    """`response` without the calls that our own tool loop has answered."""
    if response.deferred:
        raise ToolLoopError(
            f"the call to {response.deferred[0].name!r} was deferred, but a gateway's caller "
            "can't approve it; have approve= decide at once"
        )
    if not response.tool_results:
        return response
    theirs = response.tool_calls
    blocks = [b for b in response.message.blocks if b.type != "tool_use" or b in theirs]
    return response.replace(
        message=response.message.replace(content=blocks),
        finish_reason="tool_calls" if theirs else "stop",
        tool_results=(),
        raw={},
    )


def _introduced(call: Call, response: Response) -> list[Reference]:
    bodies = [tape.response.raw for tape in call.tapes if tape.response]
    if response.cached and isinstance(response.raw, dict):
        bodies.append(response.raw)
    return [each for body in bodies for each in call.asked.inward.introduced(body)]


def _served_by(provider: str, cost: object = None) -> dict[str, str]:
    headers = {"x-stackllm-provider": quote(provider, safe=" :/@")}
    return headers if cost is None else headers | {"x-stackllm-cost": f"{cost:f}"}


def _stream_headers(call: Call, first_choice: str) -> dict[str, str]:
    return _served_by(call.provider.name if call.provider else first_choice) | {
        "content-type": "text/event-stream; charset=utf-8",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",  # or nginx would hold the events back
    }


def _reply(
    outlet: Outlet, status: int, body: Json | bytes, headers: Mapping[str, str] | None = None
) -> None:
    data = body if isinstance(body, bytes) else dumps(body, "the reply")
    framing = {"content-type": "application/json", "content-length": str(len(data))}
    outlet.open(status, {**framing, **(headers or {})})
    outlet.write(data)
    outlet.end()


def _fail(
    outlet: Outlet, inward: Inward, error: Exception, original: tuple[int, Json] | None = None
) -> None:
    if outlet.status is not None:
        raise error
    if isinstance(error, Refusal):
        status, body = error.status, inward.error_body(error.status, str(error))
    else:
        _report(error)
        status, body = original or inward.write_error(error)
    headers = {"x-should-retry": "false"}  # retries are the stack's, and the SDK's would multiply
    wait = error.retry_after if isinstance(error, StackLLMError) else None
    if wait is not None and math.isfinite(wait):
        headers["retry-after"] = str(max(0, math.ceil(wait)))
    if isinstance(error, ProviderError) and error.provider:
        headers |= _served_by(error.provider)
    _reply(outlet, status, body, headers)


def _service_error(call: Call, error: Exception) -> tuple[int, Json] | None:
    """The service's own status and body, if they are fit for the caller."""
    provider = call.provider
    if not isinstance(error, ProviderError) or isinstance(error, AuthenticationError):
        return None
    if not provider or (provider.name, provider.wire_format) != (error.provider, call.wire_format):
        return None
    if isinstance(error, ContextOverflowError) and not provider.is_official:
        return None  # frameworks know an overflow by the vendor's own wording
    status, body = error.status or 0, error.raw
    if status < 400 or not isinstance(body, dict) or not isinstance(body.get("error"), dict):
        return None
    if " ".join(str(body["error"].get("message")).split()) not in " ".join(str(error).split()):
        return None  # a layer has reworded it
    return (
        (status, body) if call.asked.inward.error_body(status, "").keys() <= body.keys() else None
    )


def _report(error: Exception) -> None:
    """Log the errors whose details are kept from the caller."""
    if isinstance(error, AllProvidersFailedError):
        for each in error.errors:
            _report(each)
    elif isinstance(error, AuthenticationError):
        _log.error("a provider's credential failed: %s", error)
    elif isinstance(error, UnknownPriceError):
        _log.warning("a call was refused: %s", error)
    elif not isinstance(error, StackLLMError):
        _log.error("a call failed unexpectedly", exc_info=error)
