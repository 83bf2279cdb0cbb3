"""One call through the gateway: what its providers are sent, and the replies that they gave."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stackllm_middleware._accounting.estimate import output_bound

from .._records.config import RuntimeConfig
from .._records.errors import InvalidRequestError
from .._records.protocols import ProviderLike
from .._records.request import Request
from .._records.response import Response
from .._records.wire import Wire, dumps
from .._util.json import Json, loads
from ..formats._inward import Asked, Route
from ..formats._mapping.reading import finish_by_content
from ..formats._settings import is_safeguard
from ..formats.openai import OpenAICodec
from ..providers.hosts._profile import quirks_of
from ._guards import Barred
from ._relay import Relay, Tape

if TYPE_CHECKING:
    from .._client.client import Client

DEFAULT_MAX_TOKENS = 16_384
"""For a service that requires a limit, when nobody gave one. A thinking budget is added to it."""


class Call:
    """The gateway's `Request.received`."""

    def __init__(
        self, asked: Asked, route: Route, data: bytes, client: Client, headers: Mapping[str, str]
    ) -> None:
        self.asked = asked
        self.wire_format = asked.inward.wire_format
        self.headers = headers
        """The caller's version and beta headers."""
        self.barred = Barred()
        self.reasks_left = 0
        self.has_budget = False
        self.relay: Relay | None = None
        self.provider: ProviderLike | None = None
        """The last provider that began a reply."""
        self.tapes: list[Tape] = []
        self._route, self._data, self._client = route, data, client
        self._is_unchanged = False

    def config_for(self, provider: ProviderLike) -> RuntimeConfig:
        """The caller's settings over the client's, but for the client's guardrails."""
        return self._safeguarded(self._client.config.merge(self.asked.config), provider)

    def body_for(self, request: Request) -> Json:
        if self.has_budget and request.config.max_tokens is None:
            # The budget reads any format's name for the token limit, but the service only its own.
            limit = {"max_tokens": output_bound(request)}
            request = request.replace(config=request.config.model_copy(update=limit))
        config = self._safeguarded(self._limited(request), request.provider)
        if config is not request.config:
            request = request.replace(config=config)
        body = self.asked.body_for(request)
        if self.has_budget or config.max_tokens != self.asked.config.max_tokens:
            body = _with_services_limit(body, request)
        self.barred.check_body(self.asked, self._route, body)
        self.barred.check_media(request)
        if request.on_event and self.wire_format == "openai":
            body = _asking_for_usage(body, request.provider)
        self._is_unchanged = body is self.asked.body
        return body

    def as_written(self, wire: Wire) -> Wire:
        if not self._is_unchanged or wire.body == self._data:
            return wire
        try:
            # The service might read the first of two equal keys, where the layers saw the last.
            written = json.loads(self._data, object_pairs_hook=_without_repeats)
        except ValueError:
            return wire
        return replace(wire, body=self._data) if written == loads(wire.body) else wire

    def portable(self, request: Request) -> Request:
        self.barred.check_media(request)
        # The caller's extras are dropped, so restore those of ours that they had overridden.
        theirs = self._callers_extras(request.config)
        ours = {k: v for k, v in self._our_extras(request.provider).items() if k in theirs}
        if (config := self._limited(request)) is not request.config:
            request = request.replace(config=config)
        request = self.asked.portable(request)
        changes: Json = {"received": None}
        if ours:
            changes["config"] = _with_extras(request.config, ours)
        if self.headers:
            changes["headers"] = {k: v for k, v in request.headers.items() if k not in self.headers}
        return request.replace(**changes)

    def kept_on_route(self, request: Request, changes: Json) -> Json:
        # Dropping a field such as previous_response_id would change the call's meaning, and a
        # later backup may speak the caller's format again. `portable` decides for each provider.
        extras = self._callers_extras(request.config)
        headers = {name: request.headers[name] for name in self.headers if name in request.headers}
        return changes | {
            "messages": request.messages,
            "tools": request.tools,
            "config": _with_extras(changes["config"], extras),
            "headers": {**changes["headers"], **headers},
        }

    def record(self, request: Request) -> Tape | None:
        self.provider = request.provider
        if request.provider.wire_format != self.wire_format:
            return None
        is_relayed = self.relay is not None and request.on_event is not None
        self.tapes.append(self.relay.new_tape() if self.relay and is_relayed else Tape(None))
        return self.tapes[-1]

    def original_body(self, request: Request, response: Response) -> bytes | None:
        """The service's own body, if it is in the caller's format and no layer has changed it."""
        for tape in self.tapes:
            if tape.data and tape.holds(response):
                is_same = tape.data.startswith(b"{") and loads(tape.data) == response.raw
                return tape.data if is_same else dumps(response.raw, "the reply")
        provider = request.provider
        is_own = response.provider == provider.name and provider.wire_format == self.wire_format
        if response.cached and response.raw and is_own:
            try:
                stored = provider.codec.decode(request, response.raw)
            except Exception:  # a backup of the same name may have another format
                return None
            kept = (
                stored.message.content,
                stored.message.reasoning,
                finish_by_content(stored, response.raw),
            )
            if kept == (
                response.message.content,
                response.message.reasoning,
                response.finish_reason,
            ):
                return dumps(response.raw, "the reply")
        return None

    def close(self) -> None:
        """Break the reference cycles, which would keep a large body until the next collection."""
        for tape in self.tapes:
            tape.relay = None
        if self.relay:
            self.relay.close()
        self.relay = None

    def _limited(self, request: Request) -> RuntimeConfig:
        config = request.config
        if config.max_tokens is not None or request.provider.wire_format != "anthropic":
            return config
        thinking = (config.reasoning and config.reasoning.budget_tokens) or 0
        return config.model_copy(update={"max_tokens": DEFAULT_MAX_TOKENS + thinking})

    def _safeguarded(self, config: RuntimeConfig, provider: ProviderLike) -> RuntimeConfig:
        """`config` with our guardrail and residency settings in place of the caller's."""
        ours = {name: v for name, v in self._our_extras(provider).items() if is_safeguard(name)}
        if not ours:
            return config
        spellings = {_plain(name): name for name in ours}
        beaten = [name for name in self._callers_extras(config) if _plain(name) in spellings]
        kept = {name: value for name, value in config.extras.items() if name not in beaten}
        put_back = {own: ours[own] for own in (spellings[_plain(name)] for name in beaten)}
        return config.model_copy(update={"extras": put_back | kept})

    def _callers_extras(self, config: RuntimeConfig) -> Json:
        """Those of the caller's extras that no layer has changed or removed."""
        theirs = self.asked.config.extras
        return {k: v for k, v in config.extras.items() if k in theirs and v is theirs[k]}

    def _our_extras(self, provider: ProviderLike) -> Json:
        if provider.wire_format != self._client.provider.wire_format:
            return provider.config.extras
        return provider.config.extras | self._client.config.extras


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _with_extras(config: RuntimeConfig, extras: Json) -> RuntimeConfig:
    return config.model_copy(update={"extras": config.extras | extras}) if extras else config


def _with_services_limit(body: Json, request: Request) -> Json:
    """`body` with its token limit under the name that the service is known to obey.

    Chat Completions has two names for it, and a compatible server may ignore either.
    """
    codec, limit = request.provider.codec, request.config.max_tokens
    if limit is None or not isinstance(codec, OpenAICodec):
        return body
    if body.get(obeyed := codec._quirks(request).max_tokens_field) is not None:
        return body
    # OpenAI refuses a request that has both.
    names = ("max_tokens", "max_completion_tokens")
    return {name: value for name, value in body.items() if name not in names} | {obeyed: limit}


def _asking_for_usage(body: Json, provider: ProviderLike) -> Json:
    options = body.get("stream_options") or {}
    if not isinstance(options, dict):
        raise InvalidRequestError("stream_options must be an object")
    takes_options = quirks_of(provider.host, provider.base_url).stream_options
    if options.get("include_usage") is True or not takes_options:
        return body
    return body | {"stream_options": options | {"include_usage": True}}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members
