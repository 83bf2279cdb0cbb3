"""A request's path, headers and body: made by the codec, then changed by the host."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._records.errors import InvalidRequestError
from .._records.request import Request
from .._records.wire import Wire, dumps, joined
from .._util.json import Json
from ..formats._mapping.serialised_turns import members_of
from ._http.connection import Connection
from ._http.secrets import public_headers, secret_headers
from .hosts._host import Purpose

if TYPE_CHECKING:
    from ._provider import Provider

_STREAM_FIELDS = ("stream", "stream_options")
_GUARDRAIL_HEADER = "x-amzn-bedrock-guardrailidentifier"


def encode_call(provider: Provider, request: Request) -> Wire:
    streaming = request.on_event is not None
    if received := request.received:
        if received.wire_format == provider.wire_format:
            path, body = provider.codec.path(provider.model, streaming), received.body_for(request)
            wire = _wire(provider, request, path, body, "stream" if streaming else "call")
            return received.as_written(wire)
        request = received.portable(request)
    request.validate()
    _check_output(request)
    path = provider.codec.path(provider.model, streaming)
    body = provider._endpoint.host._encode(provider.codec, request)
    return _wire(provider, request, path, body, "stream" if streaming else "call")


def encode_count(provider: Provider, request: Request) -> Wire:
    if request.config.max_tokens is None:  # a call may need one, but a count doesn't
        request = request.replace(config=request.config.replace(max_tokens=1))
    request.validate()
    return _wire(provider, request, *provider.codec.encode_count(request), "count")


def encode_empty_call(provider: Provider) -> Wire:
    """A call with no messages. A service checks credential and model before it refuses one."""
    endpoint = provider._endpoint
    headers, path = dict(endpoint.headers), call_path(provider, streaming=False)
    in_path = provider.codec.path("a", False) != provider.codec.path("b", False)
    body = {} if in_path else {"model": provider.model}
    return Wire(path, headers, dumps(endpoint.host.body(provider, body, headers, "call"), "body"))


def call_path(provider: Provider, *, streaming: bool) -> str:
    path = provider.codec.path(provider.model, streaming)
    return provider._endpoint.host.path(provider, path, "stream" if streaming else "call")


def fingerprint(provider: Provider, request: Request, wire: Wire) -> str:
    """The digest of a JSON array: key, name, path, headers, body, and what else applies."""
    streamed = call_path(provider, streaming=True)
    path = wire.path.replace(streamed, call_path(provider, streaming=False))
    headers = sorted({**wire.headers, **secret_headers(request.headers)}.items())
    members = wire._members or members_of(wire.json())
    parts = [dumps(part, "headers") for part in (provider.key, provider.name, path, headers)]
    parts.append(joined(data for name, data in members.items() if name not in _STREAM_FIELDS))
    if provider.origin != provider.name:  # a cached reply carries the origin that it was given
        parts.append(dumps(provider.origin, "origin"))
    if request.tenant:
        parts.append(dumps({"tenant": request.tenant}, "tenant"))
    if _GUARDRAIL_HEADER in wire.headers:
        # 0.2 stored a blocked stream as a good reply, without the verdict. Its entries must miss.
        parts.append(b'{"guardrail":true}')
    if Connection.stand_in is not None:  # a scripted reply must never answer a real call
        parts.append(b'{"simulated":true}')
    return hashlib.sha256(b"[%b]" % b",".join(parts)).hexdigest()


def _wire(provider: Provider, request: Request, path: str, body: Json, purpose: Purpose) -> Wire:
    codec, host = provider.codec, provider._endpoint.host
    headers = dict(provider._endpoint.headers)
    for more in (request.headers, codec.request_headers(request)):
        if more:
            _add_headers(headers, public_headers(more), codec.list_headers)
    body = host.body(provider, body, headers, purpose)
    path = host.path(provider, path, purpose)
    return Wire._of(path, headers, _serialise(body, request))


def _add_headers(headers: dict[str, str], more: Mapping[str, str], lists: tuple[str, ...]) -> None:
    for name, value in more.items():
        if name in lists and name in headers:
            value = ",".join(dict.fromkeys(map(str.strip, f"{headers[name]},{value}".split(","))))
        headers[name] = value


def _check_output(request: Request) -> None:
    provider = request.provider
    if request.output is None:
        if request.response_schema is not None:
            raise InvalidRequestError(
                "response_schema needs the StructuredOutput layer, outside any layer that "
                "encodes the request; start from default_layers(), and add() the rest"
            )
    # Native output is the service's to refuse. Coercion would hide the caller's own tools.
    elif request.output.strategy == "tool" and "tool" not in provider.output_strategies(request):
        raise InvalidRequestError(
            f"the 'tool' output strategy can't be used for this call to {provider.name}: it needs "
            "a model that takes forced tools, no tools of yours and no thinking budget; "
            f"use one of {list(provider.output_strategies(request))}"
        )


def _serialise(body: Json, request: Request) -> dict[str, bytes]:
    try:
        return members_of(body)
    except InvalidRequestError as error:
        in_body = error
    # A position in the body isn't the caller's, so look for the culprit in what they passed.
    dumps([message.to_dict() for message in request.messages], "messages")
    dumps([tool.to_dict() for tool in request.tools], "tools")
    dumps(request.config.to_dict(), "config")
    raise in_body
