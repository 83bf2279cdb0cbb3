"""The Responses API, as its server. Its errors and its list of models are Chat Completions'."""

from dataclasses import replace

import httpx

from ...._util.json import Json
from ..openai import OpenAIService
from ..received import ReceivedCall
from ..steps import Rejection
from ..vendor import Events, Route, Turn
from . import _reply, _rules
from ._reading import as_chat, with_items


class ResponsesService(OpenAIService):
    def route(self, request: httpx.Request) -> Route | None:
        path = request.url.path if request.method == "POST" else ""
        if path.endswith("/responses/input_tokens"):
            return Route("count")
        return Route("generate") if path.endswith("/responses") else None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        _rules.check(body)
        # Tools and schemas have the same rules in both of OpenAI's formats.
        chat = as_chat(body) | {"messages": [{"role": "user", "content": "Hi"}]}
        super().check(route, headers, chat)

    def read(self, route: Route, body: Json) -> ReceivedCall:
        call = with_items(super().read(route, as_chat(body)), body)
        return replace(call, vendor="responses", body=body)

    def body(self, turn: Turn) -> Json:
        return _reply.body(turn)

    def events(self, turn: Turn) -> Events:
        return _reply.events(turn)

    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def frame(self, payload: Json | str) -> bytes:
        assert isinstance(payload, dict)
        return b"event: %s\n%s" % (payload["type"].encode(), super().frame(payload))

    def error_frame(self, error: Json) -> bytes:
        fields = error["error"] | {"code": error["error"]["code"] or error["error"]["type"]}
        return self.frame({"type": "error", "error": fields, "sequence_number": 0})

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(400, f"The requested model '{model}' does not exist.", "model_not_found")
