"""Bedrock's Converse API, as its server.

Like Bedrock, it translates each request into the Messages format. So Claude's rules apply here too,
and a signature made through either API holds in the other.
"""

import re
from dataclasses import replace

import httpx

from ...._util.json import Json
from ..aws import BedrockRuntime, event
from ..received import ReceivedCall
from ..vendor import Events, RefusedError, Route, Turn, reject, require_unpaused
from . import _reply, _rules
from ._reading import as_messages, is_claude

_METHOD = re.compile(r"/model/(.+)/(converse|converse-stream|count-tokens)\Z")


class ConverseService(BedrockRuntime):
    def route(self, request: httpx.Request) -> Route | None:
        if request.method != "POST" or not (found := _METHOD.search(request.url.path)):
            return None
        action = found[2]
        stream = action == "converse-stream"
        return Route("count" if action == "count-tokens" else "generate", found[1], stream)

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        body, model = _conversation(route, body), str(route.model)
        _rules.check(model, body)
        if is_claude(model):
            betas = body.get("additionalModelRequestFields", {}).get("anthropic_beta")
            own = {"anthropic-version": "2023-06-01"}
            own |= {"anthropic-beta": ",".join(betas)} if betas else {}
            try:  # a count is the one kind of request that needs no max_tokens
                super().check(Route("count"), httpx.Headers(own), as_messages(model, body))
            except RefusedError as refusal:
                reject(f"The model returned the following errors: {refusal}")

    def read(self, route: Route, body: Json) -> ReceivedCall:
        body = _conversation(route, body)
        call = super().read(route, as_messages(str(route.model), body))
        return replace(call, vendor="converse", stream=route.stream, body=body)

    def body(self, turn: Turn) -> Json:
        require_unpaused(turn)
        call = replace(turn.call, body=as_messages(turn.call.model, turn.call.body))
        return _reply.body(super().body(replace(turn, call=call)), is_claude(call.model))

    def events(self, turn: Turn) -> Events:
        return _reply.events(turn, self.body(turn))

    def frame(self, payload: Json | str) -> bytes:
        assert isinstance(payload, dict)
        [(name, fields)] = payload.items()
        return event(name, fields)


def _conversation(route: Route, body: Json) -> Json:
    inner: Json = body["input"]["converse"] if route.action == "count" else body
    return inner
