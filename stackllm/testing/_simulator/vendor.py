"""What the simulator needs of a vendor, and what the vendors share.

A service reads requests and writes replies through its format's inward half. Its refusal rules use
nothing of `stackllm.formats`, so that a codec's mistake is caught here, and not repeated.
"""

import base64
import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import httpx

from ..._records.blocks import OpaqueBlock
from ..._records.errors import InvalidResponseError, ProviderError
from ..._records.media import GeneratedBlock
from ..._records.messages import AssistantMessage
from ..._records.response import FinishReason, Response
from ..._records.tokens import Tokens
from ..._util.json import Json
from ...formats import _writer as wire
from ...formats._inward import Asked, Inward, inward_for
from ...formats._inward import Route as Route
from .received import ReceivedCall, WireFormat
from .script import ScriptError
from .steps import Part, Rejection, Stop, ToolUse

Events = Iterator[Json | str | None]
"""A stream's payloads. None marks where a fault may come: after the opening, and each piece."""

_WORD = re.compile(r"\s*\S+|\s+")
CREATED = 1_767_225_600
_FINISH_REASONS: dict[Stop, FinishReason] = {"length": "length", "refusal": "content_filter"}
SEAL_LENGTH = 32
_BASE64 = re.compile(rf"[A-Za-z0-9]{{{SEAL_LENGTH}}}")
_DIGEST = re.compile(rb"[0-9a-f]+")
_FRAGMENT = re.compile(r".{1,8}", re.DOTALL)


class RefusedError(Exception):
    """The real service wouldn't take this request."""

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(rejection.message)
        self.rejection = rejection


@dataclass(frozen=True)
class Turn:
    """A step, with its parts and token counts worked out for one call."""

    asked: Asked
    call: ReceivedCall
    number: int
    parts: Sequence[Part]
    stop: Stop
    tokens: Tokens
    media: Sequence[GeneratedBlock] = ()

    def response(self, raw: Json) -> Response:
        """How the turn ended, for a writer. `raw` has the body's fields that it must keep."""
        has_calls = any(isinstance(part, ToolUse) for part in self.parts)
        return Response(
            message=AssistantMessage(content=self.media, origin=self.asked.inward.wire_format),
            finish_reason=_FINISH_REASONS.get(self.stop, "tool_calls" if has_calls else "stop"),
            paused=self.stop == "pause",
            tokens=self.tokens,
            raw=raw,
        )

    def is_cut_off(self, position: int) -> bool:
        return self.stop == "length" and position == len(self.parts) - 1


class Vendor(ABC):
    wire_format: ClassVar[WireFormat]
    request_id_header: ClassVar[str | None] = None
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    named_failures: ClassVar[Mapping[type[ProviderError], tuple[int, str, str | None]]]
    """The status, message and code of the failures that a status alone doesn't identify."""

    @property
    def inward(self) -> Inward:
        return inward_for(self.wire_format)

    @abstractmethod
    def route(self, request: httpx.Request) -> Route | None:
        """None if the request isn't for this vendor."""

    @abstractmethod
    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        """Raise `RefusedError` where the service would."""

    def unwrapped(self, route: Route, body: Json) -> Json:
        """The request proper, if the body wraps it."""
        return body

    def read(self, route: Route, body: Json) -> Asked:
        return self.inward.read(body, route)

    @abstractmethod
    def parts(self, turn: Turn) -> Iterator[wire.Part]:
        """The turn's parts, with the ids and signatures that the service would give them."""

    @abstractmethod
    def response(self, turn: Turn) -> Response: ...

    def writer(self, turn: Turn) -> wire.StreamWriter:
        return self.inward.writer(turn.asked)

    def body(self, turn: Turn) -> Json:
        writer = self.writer(turn)
        writer.parts = [*self.parts(turn), *_media_parts(turn, writer)]
        return writer.body(self.response(turn))

    def events(self, turn: Turn) -> Events:
        writer = self.writer(turn)
        yield from _payloads(writer.beginning())
        yield None
        for part in [*self.parts(turn), *_media_parts(turn, writer)]:
            pieces, part.pieces = self.pieces(turn, part), []
            yield from _payloads(writer.opening(writer.push(part)))
            for piece in pieces:
                part.pieces.append(piece)
                yield from _payloads(writer.delta(part, piece))
                yield None
            yield from _payloads(writer.closing(part))
        yield from _payloads(writer.ending(self.response(turn)))

    def pieces(self, turn: Turn, part: wire.Part) -> list[str]:
        """The part's text as it streams: word by word, or in fragments of a call's arguments."""
        if part.name in turn.asked.declared:  # the writer has to unwrap these arguments
            return [part.text]
        return (_FRAGMENT if part.kind == "call" else _WORD).findall(part.text)

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        return self.inward.error_body(status, message)

    @abstractmethod
    def unknown_model(self, model: str) -> Rejection: ...

    def listing(self, models: Sequence[str]) -> Json:
        return self.inward.write_models(models)

    def model(self, name: str) -> Json:
        described: Json = self.listing([name])["data"][0]
        return described

    def count(self, tokens: int) -> Json:
        return self.inward.write_count(tokens)

    def frame(self, payload: Json | str) -> bytes:
        return b"data: %s\n\n" % (
            payload.encode() if isinstance(payload, str) else to_bytes(payload)
        )

    def error_reply(self, error: Json) -> tuple[dict[str, str], Json]:
        """The headers and the body that carry `error` in place of a reply."""
        return {}, error

    def error_frame(self, error: Json) -> bytes:
        return self.frame(error)

    def wait_headers(self, seconds: float) -> dict[str, str]:
        return {"retry-after": str(math.ceil(seconds)), "retry-after-ms": f"{seconds * 1000:.0f}"}


def _media_parts(turn: Turn, writer: wire.StreamWriter) -> list[wire.Part]:
    refusal = f"{turn.call.vendor} can't generate() the step's media"
    if turn.media and turn.call.vendor == "anthropic":  # only the gateway adds a field for it
        raise ScriptError(refusal)
    try:
        written = [writer.media(block) for block in turn.media]
    except InvalidResponseError:
        raise ScriptError(refusal) from None
    return [wire.Part("other", block=OpaqueBlock(data=data)) for data in written if data]


def reject(message: str, code: str | None = None) -> NoReturn:
    raise RefusedError(Rejection(400, message, code))


def require_unpaused(turn: Turn) -> None:
    if turn.stop == "pause":
        raise ScriptError(f"the step is paused(), but {turn.call.vendor} has no pause_turn")


def schema_nodes(schema: object) -> Iterator[Json]:
    """A JSON Schema and every schema within it."""
    if isinstance(schema, list):
        for branch in schema:
            yield from schema_nodes(branch)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "$defs", "definitions"):
            yield from schema_nodes([*schema.get(keyword, {}).values()])
        for keyword in ("items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties"):
            yield from schema_nodes(schema.get(keyword))


def to_bytes(payload: Any) -> bytes:
    return json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def named_frame(payload: Json | str) -> bytes:
    assert isinstance(payload, dict)
    return b"event: %s\ndata: %s\n\n" % (payload["type"].encode(), to_bytes(payload))


def _payloads(frames: bytes) -> Iterator[Json | str]:
    """A writer's events, parsed again, since each host frames them in its own way."""
    for line in frames.split(b"\n"):
        if line.startswith(b"data: "):
            data = line.removeprefix(b"data: ")
            yield json.loads(data) if data.startswith(b"{") else data.decode()


def seal(*signed: object) -> str:
    """A signature that can be verified later without stored state: 32 characters of base64."""
    digest = hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest()
    return base64.b64encode(digest[:24].encode()).decode()


def is_simulated(signature: str) -> bool:
    """Whether a simulator issued this signature: it starts or ends with a `seal`.

    A real service's signature can't be verified, so the rules let it pass.
    """
    ends = (signature[:SEAL_LENGTH], signature[-SEAL_LENGTH:])
    return any(_BASE64.fullmatch(end) and _DIGEST.fullmatch(base64.b64decode(end)) for end in ends)
