"""The server side of the Responses API. It shares Chat Completions' errors and list of models."""

from collections.abc import Iterator
from typing import ClassVar

import httpx

from ..._records.blocks import TextBlock, ThinkingBlock
from ..._util.json import Json
from ...formats._writer import Part, StreamWriter
from .openai import OpenAIService
from .received import WireFormat
from .responses_rules import AFTER_REASONING, as_chat, check, ciphertext
from .steps import Rejection, Thought, ToolUse
from .vendor import CREATED, Events, Route, Turn, named_frame


class ResponsesService(OpenAIService):
    wire_format: ClassVar[WireFormat] = "responses"

    def route(self, request: httpx.Request) -> Route | None:
        path = request.url.path if request.method == "POST" else ""
        if path.endswith("/responses/input_tokens"):
            return Route("count")
        return Route("generate") if path.endswith("/responses") else None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        check(headers.get("host", ""), body)
        # Tools and schemas have the same rules in both of OpenAI's formats.
        super().check(route, headers, as_chat(body))

    def parts(self, turn: Turn) -> Iterator[Part]:
        for position, part in enumerate(turn.parts):
            name = f"{turn.number:06}_{position}"
            follows_thought = position and isinstance(turn.parts[position - 1], Thought)
            marked = name + AFTER_REASONING if follows_thought else name
            if isinstance(part, Thought):
                text = "" if part.redacted else part.text
                thought = ThinkingBlock(text=text, signature=ciphertext(f"rs_{name}"))
                yield Part("thinking", [text], block=thought, wire={"id": f"rs_{name}"})
            elif isinstance(part, ToolUse):
                yield Part(
                    "call", [part.text], f"call_{name}", part.name, wire={"id": f"fc_{marked}"}
                )
            else:
                block = TextBlock(text=part.text, extras={"refusal": turn.stop == "refusal"})
                yield Part("text", [part.text], block=block, wire={"id": f"msg_{marked}"})

    def writer(self, turn: Turn) -> StreamWriter:
        writer = self.inward.writer(turn.asked)
        head = {"id": f"resp_{turn.number:06}", "created_at": CREATED}
        writer.recall({"response": head, "sequence_number": -1})
        return writer

    def events(self, turn: Turn) -> Events:
        for event in super().events(turn):
            yield (
                _as_refusal(event) if turn.stop == "refusal" and isinstance(event, dict) else event
            )

    def frame(self, payload: Json | str) -> bytes:
        return named_frame(payload)

    def error_frame(self, error: Json) -> bytes:
        fields = error["error"] | {"code": error["error"]["code"] or error["error"]["type"]}
        return self.frame({"type": "error", "error": fields, "sequence_number": 0})

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(400, f"The requested model '{model}' does not exist.", "model_not_found")


def _as_refusal(event: Json) -> Json:
    """The service knows a refusal from its first word, where a writer knows only at its end."""
    if event["type"] == "response.content_part.added":
        return event | {"part": {"type": "refusal", "refusal": ""}}
    fields = {"refusal" if k == "text" else k: v for k, v in event.items() if k != "logprobs"}
    return fields | {"type": event["type"].replace("output_text", "refusal")}
