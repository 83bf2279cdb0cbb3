"""What the simulator needs of a vendor, and what the vendors share.

These are the services' side of the wire. They use nothing of `stackllm.providers`, so that a
mistake there is caught here, and not repeated.
"""

import base64
import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NoReturn

import httpx

from ..._records.errors import ProviderError
from ..._util.json import Json
from .received import ReceivedCall
from .script import ScriptError
from .steps import Part, Rejection, Stop, ToolUse

Action = Literal["generate", "embed", "count", "models"]
Events = Iterator[Json | str | None]
"""A stream's payloads. None marks where a fault may come: after the opening, and each piece."""

_WORD = re.compile(r"\s*\S+|\s+")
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
class Route:
    action: Action
    model: str | None = None
    """The model, if the path names it."""
    stream: bool = False


@dataclass(frozen=True)
class Counts:
    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int


@dataclass(frozen=True)
class Turn:
    """A step, with its parts and token counts worked out for one call."""

    call: ReceivedCall
    number: int
    parts: Sequence[Part]
    stop: Stop
    counts: Counts

    @property
    def has_calls(self) -> bool:
        return any(isinstance(part, ToolUse) for part in self.parts)

    def is_cut_off(self, position: int) -> bool:
        return self.stop == "length" and position == len(self.parts) - 1


class Vendor(ABC):
    request_id_header: ClassVar[str | None] = None
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    named_failures: ClassVar[Mapping[type[ProviderError], tuple[int, str, str | None]]]
    """The status, message and code of the failures that a status alone doesn't identify."""

    @abstractmethod
    def route(self, request: httpx.Request) -> Route | None:
        """None if the request isn't for this vendor."""

    @abstractmethod
    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        """Raise `RefusedError` where the service would."""

    @abstractmethod
    def read(self, route: Route, body: Json) -> ReceivedCall: ...

    @abstractmethod
    def body(self, turn: Turn) -> Json: ...

    @abstractmethod
    def events(self, turn: Turn) -> Events: ...

    @abstractmethod
    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json: ...

    @abstractmethod
    def unknown_model(self, model: str) -> Rejection: ...

    @abstractmethod
    def model(self, name: str) -> Json: ...

    @abstractmethod
    def listing(self, models: list[Json]) -> Json: ...

    def count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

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


def pieces(part: Part) -> list[str]:
    return (_FRAGMENT if isinstance(part, ToolUse) else _WORD).findall(part.text)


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
