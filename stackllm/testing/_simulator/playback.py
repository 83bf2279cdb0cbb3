"""A step as HTTP: a status, headers, and bytes with the waits and faults between them."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Literal

import httpx

from ..._records.answer import WRAPPER_KEY, WRAPPER_TITLE
from ..._records.tokens import Tokens
from ..._records.tools import NamedTool
from ..._transports._libraries import library_of, respond
from ..._util.clock import Clock
from ..._util.json import Json
from ...formats._inward import Asked
from .._clock import FakeClock
from .received import ReceivedCall, input_tokens, tokens_in
from .steps import Media, Part, Rejection, Step, Text, Thought, ToolUse, Value
from .vendor import Turn, Vendor, to_bytes


@dataclass(frozen=True)
class Head:
    status: int
    headers: dict[str, str]


ReplyAction = Head | bytes | float | Literal["drop"]
"""What happens next: the reply starts, bytes arrive, seconds pass, or the connection is lost."""

_JSON = {"content-type": "application/json"}
_PHRASES = {status.value: status.phrase for status in HTTPStatus} | {529: "Overloaded"}
_ENDINGS: dict[str, list[ReplyAction]] = {"drop": ["drop"], "stall": [math.inf], "end": []}


def play(
    vendor: Vendor, asked: Asked, call: ReceivedCall, step: Step, number: int
) -> list[ReplyAction]:
    headers = dict(step.headers)
    if vendor.request_id_header:
        headers.setdefault(vendor.request_id_header, f"req_{number:06}")
    fault = step.fault
    if isinstance(fault, Rejection) and (step.fault_after is None or not call.stream):
        if fault == Rejection(404):
            fault = vendor.unknown_model(call.model)
        actions = rejected(vendor, fault, step.retry_after, headers)
    elif isinstance(fault, str) and step.fault_after is None:
        actions = _ENDINGS[fault]
    elif call.stream:
        chunks = _chunks(vendor, _turn(asked, call, step, number))
        headers = {"content-type": vendor.stream_type, **headers}
        actions = [Head(200, headers), *_streamed(vendor, step, chunks)]
    else:
        actions = [
            Head(200, _JSON | headers),
            *_buffered(step, vendor.body(_turn(asked, call, step, number))),
        ]
    return [step.delay, *actions] if step.delay else actions


def answered(body: Json) -> list[ReplyAction]:
    return [Head(200, _JSON), to_bytes(body)]


def rejected(
    vendor: Vendor,
    rejection: Rejection,
    wait: float | None = None,
    headers: dict[str, str] | None = None,
) -> list[ReplyAction]:
    status, error = _error(vendor, rejection, wait)
    named, body = vendor.error_reply(error)
    waits = vendor.wait_headers(wait) if wait else {}
    return [Head(status, _JSON | named | waits | (headers or {})), to_bytes(body)]


def _error(vendor: Vendor, rejection: Rejection, wait: float | None) -> tuple[int, Json]:
    if isinstance(rejection.status, int):
        status, code = rejection.status, None
        message = _PHRASES.get(status, "Error")
    else:
        status, message, code = vendor.named_failures[rejection.status]
    return status, vendor.error(status, rejection.message or message, rejection.code or code, wait)


def _buffered(step: Step, body: Json) -> list[ReplyAction]:
    data = to_bytes(body)
    if not isinstance(step.fault, str):
        return [data]
    # A buffered body has a length, so it can't end early and cleanly.
    return [data[: len(data) // 2], *(_ENDINGS[step.fault] or ["drop"])]


def _streamed(vendor: Vendor, step: Step, chunks: list[bytes]) -> Iterator[ReplyAction]:
    opening, *content, closing = chunks
    if opening:
        yield opening
    for position, chunk in enumerate(content[: step.fault_after]):
        if position and step.pace:
            yield step.pace
        yield chunk
    if step.fault is None:
        yield closing
    elif isinstance(step.fault, Rejection):
        yield vendor.error_frame(_error(vendor, step.fault, None)[1])
    else:
        yield from _ENDINGS[step.fault]


def _chunks(vendor: Vendor, turn: Turn) -> list[bytes]:
    chunks = [b""]
    for payload in vendor.events(turn):
        if payload is None:
            chunks.append(b"")
        else:
            chunks[-1] += vendor.frame(payload)
    return chunks


def _turn(asked: Asked, call: ReceivedCall, step: Step, number: int) -> Turn:
    given = [_wrapped(call, part) for part in step.parts if not isinstance(part, Media)]
    media = [part.block for part in step.parts if isinstance(part, Media)]
    if given and step.stop == "length" and isinstance(last := given[-1], ToolUse | Value):
        given[-1] = replace(last, text=last.text[: len(last.text) // 2])
    parts = [_as_part(call, part) for part in given]
    return Turn(asked, call, number, parts, step.stop, _tokens(call, parts, step.usage), media)


def _wrapped(call: ReceivedCall, part: Part | Value) -> Part | Value:
    """An answer inside the object that stackllm asks for when the output type isn't one."""
    wraps = call.schema is not None and call.schema.get("title") == WRAPPER_TITLE
    if wraps and isinstance(part, Value) and not part.fits_wire_schema:
        return Value(f'{{"{WRAPPER_KEY}":{part.text}}}')
    return part


def _as_part(call: ReceivedCall, part: Part | Value) -> Part:
    if not isinstance(part, Value):
        return part
    if isinstance(call.tool_choice, NamedTool):
        return ToolUse(call.tool_choice.name, part.text)
    return Text(part.text)


def _tokens(call: ReceivedCall, parts: list[Part], chosen: Tokens | None) -> Tokens:
    thinking = sum(tokens_in(part.text) for part in parts if isinstance(part, Thought))
    visible = sum(tokens_in(part.text) for part in parts if not isinstance(part, Thought))
    usage = chosen or Tokens(reasoning=thinking)
    cached = usage.cache_read + usage.cache_write
    return Tokens(
        max(input_tokens(call), cached) if usage.input is None else usage.input,
        visible + usage.reasoning if usage.output is None else usage.output,
        usage.cache_read,
        usage.cache_write,
        usage.reasoning,
    )


class Player:
    """Performs a reply's actions: `start` or `astart` up to the headers, and iterating the rest."""

    def __init__(
        self, request: httpx.Request, actions: Iterable[ReplyAction], clock: Clock
    ) -> None:
        self._request = request
        self._clock = clock
        self._actions = self._with_faults_raised(actions)

    def start(self) -> httpx.Response:
        while isinstance(action := next(self._actions), float | int):
            self._wait(action)
        return self._response(action)

    async def astart(self) -> httpx.Response:
        while isinstance(action := next(self._actions), float | int):
            await self._clock.sleep(action)
        return self._response(action)

    def __iter__(self) -> Iterator[bytes]:
        for action in self._actions:
            if isinstance(action, bytes):
                yield action
            elif not isinstance(action, Head):
                self._wait(action)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for action in self._actions:
            if isinstance(action, bytes):
                await asyncio.sleep(0)  # as a socket would, so that concurrent calls interleave
                yield action
            elif not isinstance(action, Head):
                await self._clock.sleep(action)

    def _response(self, head: Head | bytes) -> httpx.Response:
        assert isinstance(head, Head)
        return respond(self._request, head.status, head.headers, self)

    def _with_faults_raised(self, actions: Iterable[ReplyAction]) -> Iterator[Head | bytes | float]:
        library, request = library_of(self._request), self._request
        read_timeout = request.extensions.get("timeout", {}).get("read")
        drop_error = library.ConnectError
        for action in actions:
            if action == "drop":
                raise drop_error("the simulator dropped the connection", request=request)
            if (
                isinstance(action, float | int)
                and read_timeout is not None
                and action > read_timeout
            ):
                yield read_timeout
                raise library.ReadTimeout("the simulator stayed silent", request=request)
            if isinstance(action, Head):
                drop_error = library.RemoteProtocolError
            yield action

    def _wait(self, seconds: float) -> None:
        if isinstance(self._clock, FakeClock) and seconds < math.inf:
            self._clock.sleeps.append(seconds)
            self._clock.advance(seconds)
        else:
            threading.Event().wait(min(seconds, threading.TIMEOUT_MAX))
