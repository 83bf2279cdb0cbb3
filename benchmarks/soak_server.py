"""Answers the soak's calls as any vendor, and spoils a seeded share of its replies."""

import asyncio
import random
import re
import socket
import struct
import sys
from collections import Counter

import httpx

from stackllm.testing import ReceivedCall, Simulator, Step, answer, call, fail, say

from .loopback import END, Received, chunk, head, serve

FAULT_RATE = 0.2
_TICKET = re.compile(r"ticket-\d+")
_REFUSALS = {"429": 429, "500": 500, "529": 529}
_FAULTS = (*_REFUSALS, "error event", "reset", "cut", "clean cut", "stall", "page", "bad gzip")
_requests: Counter[str] = Counter()


def text_for(ticket: str) -> str:
    return f"Here is {ticket}, in a few wörds\u2028🙂"


def _step(received: ReceivedCall, ticket: str, fault: str | None) -> Step:
    if fault in _REFUSALS:
        return fail(_REFUSALS[fault], retry_after=0.01)
    if received.schema:
        step = answer({"text": text_for(ticket)})
    elif received.tool_results:
        step = say(received.tool_results[0].text)
    else:
        step = call("look_up", ticket=ticket) if received.tools else say(text_for(ticket))
    return step.failing() if fault == "error event" else step


async def _respond(request: Received, writer: asyncio.StreamWriter) -> None:
    ticket = _TICKET.findall(request.body.decode())[0]
    _requests[ticket] += 1
    dice = random.Random(f"{sys.argv[1]} {ticket} {_requests[ticket]}")
    fault = dice.choice(_FAULTS) if dice.random() < FAULT_RATE else None
    simulator = Simulator(lambda received: _step(received, ticket, fault))
    url = f"http://127.0.0.1{request.path}"
    reply = await simulator.handle_async_request(
        httpx.Request("POST", url, headers=request.headers, content=request.body)
    )
    pieces = [piece async for piece in reply.aiter_raw() if piece]
    headers = {**reply.headers, "transfer-encoding": "chunked"}
    if fault == "page":
        headers["content-type"], pieces = "text/html", [b"<html>Please sign in</html>"]
    elif fault == "bad gzip":
        headers["content-encoding"] = "gzip"
    elif fault == "clean cut":
        body = b"".join(pieces)
        pieces = [body[: dice.randrange(1, len(body))]]
    frames = [head(reply.status_code, headers), *map(chunk, pieces), END]
    if fault in ("reset", "cut", "stall"):  # anywhere, the headers included
        wire = b"".join(frames)
        frames = [wire[: dice.randrange(len(wire))]]
    for frame in frames:
        if writer.is_closing():
            return
        writer.write(frame)
        await writer.drain()
        await asyncio.sleep(0)
    if fault == "reset":
        no_linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    if fault in ("reset", "cut"):
        writer.close()


if __name__ == "__main__":
    asyncio.run(serve(_respond))
