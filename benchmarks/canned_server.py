"""Answers as Anthropic's Messages API, with the ready-made reply that the path asks for."""

import asyncio
import json
from functools import cache
from typing import Any

from .loopback import END, Received, chunk, head, serve
from .workloads import MODEL

_MESSAGE = {
    "id": "msg_benchmark",
    "type": "message",
    "role": "assistant",
    "model": MODEL,
    "usage": {"input_tokens": 9, "output_tokens": 1},
}
_STOP = {"stop_reason": "end_turn", "stop_sequence": None}


def _event(kind: str, **fields: Any) -> bytes:
    return chunk(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())


def _delta(text: str) -> bytes:
    return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


@cache
def _reply(deltas: int, piece: int) -> bytes:
    """The deltas are numbered, since litellm refuses a stream that repeats itself."""
    if not deltas:
        body = json.dumps({**_MESSAGE, **_STOP, "content": [{"type": "text", "text": "x" * piece}]})
        headers = {"content-type": "application/json", "content-length": len(body)}
        return head(200, headers) + body.encode()
    return b"".join(
        [
            head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"}),
            _event("message_start", message={**_MESSAGE, **dict.fromkeys(_STOP), "content": []}),
            _event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            *(_delta(f"{number:0{piece}}") for number in range(deltas)),
            _event("content_block_stop", index=0),
            _event("message_delta", delta=_STOP, usage={"output_tokens": deltas}),
            _event("message_stop"),
            END,
        ]
    )


async def _respond(request: Received, writer: asyncio.StreamWriter) -> None:
    deltas, piece, delay_ms = map(int, request.path.split("/")[1:4])
    if delay_ms:
        await asyncio.sleep(delay_ms / 1000)
    writer.write(_reply(deltas, piece))


if __name__ == "__main__":
    asyncio.run(serve(_respond))
