"""The server side of Bedrock's Converse API.

Like Bedrock, it translates each request into the Messages format. So Claude's rules apply here too,
and a signature made through either API holds in the other.
"""

import re
from typing import ClassVar

import httpx

from ..._util.json import Json
from ...formats._inward import Asked, Inward, inward_for
from ...formats.converse._inward import as_messages, events_from, reply_from
from .clouds import BedrockRuntime, event
from .converse_rules import check, is_claude, without_padding
from .received import WireFormat
from .vendor import Events, RefusedError, Route, Turn, reject, require_unpaused

_METHOD = re.compile(r"/model/(.+)/(converse|converse-stream|count-tokens)\Z")


class ConverseService(BedrockRuntime):
    wire_format: ClassVar[WireFormat] = "converse"

    @property
    def inward(self) -> Inward:
        return inward_for("anthropic")

    def route(self, request: httpx.Request) -> Route | None:
        if request.method != "POST" or not (found := _METHOD.search(request.url.path)):
            return None
        action = found[2]
        stream = action == "converse-stream"
        return Route("count" if action == "count-tokens" else "generate", found[1], stream)

    def unwrapped(self, route: Route, body: Json) -> Json:
        inner: Json = body["input"]["converse"] if route.action == "count" else body
        return inner

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        body, model = without_padding(body), str(route.model)
        check(model, body)
        if is_claude(model):
            betas = body.get("additionalModelRequestFields", {}).get("anthropic_beta")
            own = {"anthropic-version": "2023-06-01"}
            own |= {"anthropic-beta": ",".join(betas)} if betas else {}
            try:  # a count is the one kind of request that needs no max_tokens
                super().check(
                    Route("count"), httpx.Headers(own), as_messages(model, body, is_claude=True)
                )
            except RefusedError as refusal:
                reject(f"The model returned the following errors: {refusal}")

    def read(self, route: Route, body: Json) -> Asked:
        messages = as_messages(model := str(route.model), body, is_claude=is_claude(model))
        return super().read(route, messages | {"stream": route.stream})

    def body(self, turn: Turn) -> Json:
        require_unpaused(turn)
        return reply_from(super().body(turn), is_signed=is_claude(turn.call.model))

    def events(self, turn: Turn) -> Events:
        require_unpaused(turn)
        is_signed = is_claude(turn.call.model)
        for each in super().events(turn):
            yield from events_from(each, is_signed=is_signed) if isinstance(each, dict) else [each]

    def frame(self, payload: Json | str) -> bytes:
        assert isinstance(payload, dict)
        [(name, fields)] = payload.items()
        return event(name, fields)
