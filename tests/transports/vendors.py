"""One reply, "Héllo wörld", as each vendor sends it."""

import json
from dataclasses import dataclass

from stackllm import Anthropic, Gemini, OpenAI

PIECES = ["Héllo\u2028", " wör", "ld 🙂"]
TEXT = "".join(PIECES)
KEY = "sk-planted-0123456789"


def encode(value):
    return json.dumps(value, ensure_ascii=False).encode()


@dataclass(frozen=True)
class Vendor:
    provider: type
    body: bytes
    events: list[bytes]
    first_text: int
    """The position of the event that holds the first piece."""
    whole_after: int
    """How many events make the reply whole."""
    ping: bytes = b": keep-alive\n\n"


def anthropic():
    def event(kind, **fields):
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode({"type": kind, **fields}))

    usage = {"input_tokens": 3, "output_tokens": 3}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    events = [
        event("message_start", message=message | {"content": []}),
        event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(
            event("content_block_delta", index=0, delta={"type": "text_delta", "text": piece})
            for piece in PIECES
        ),
        event("content_block_stop", index=0),
        event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
        event("message_stop"),
    ]
    body = message | {"content": [{"type": "text", "text": TEXT}], "stop_reason": "end_turn"}
    return Vendor(Anthropic, encode(body), events, 2, len(events), event("ping"))


def openai():
    def reply(**choice):
        return encode({"id": "c1", "model": "m", "choices": [{"index": 0, **choice}]})

    chunks = [reply(delta={"content": piece}) for piece in PIECES]
    chunks += [reply(delta={}, finish_reason="stop"), b"[DONE]"]
    body = reply(message={"role": "assistant", "content": TEXT}, finish_reason="stop")
    return Vendor(OpenAI, body, [b"data: %s\n\n" % chunk for chunk in chunks], 0, 4)


def gemini():
    def reply(text, **more):
        content = {"role": "model", "parts": [{"text": text}]}
        return encode({"responseId": "r1", "candidates": [{"content": content, **more}]})

    chunks = [*map(reply, PIECES[:-1]), reply(PIECES[-1], finishReason="STOP")]
    events = [b"data: %s\r\n\r\n" % chunk for chunk in chunks]
    return Vendor(Gemini, reply(TEXT, finishReason="STOP"), events, 0, 3)


VENDORS = {"anthropic": anthropic(), "openai": openai(), "gemini": gemini()}
