"""What a script is made of. A step is plain data, and knows no vendor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from ..._records.errors import BillingError, ContextOverflowError, ProviderError
from ..._records.media import GeneratedBlock
from ..._records.tokens import Tokens
from ..._records.wire import dumps, parse_headers

Stop = Literal["end", "length", "refusal", "pause"]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str
    redacted: bool = False


@dataclass(frozen=True)
class ToolUse:
    name: str
    text: str
    """The arguments, as JSON."""


@dataclass(frozen=True)
class Value:
    text: str
    """As JSON."""
    fits_wire_schema: bool = False
    """It was made from the schema as sent, and not from the caller's output type."""


@dataclass(frozen=True)
class Media:
    block: GeneratedBlock


Part = Text | Thought | ToolUse


@dataclass(frozen=True)
class Rejection:
    """An error reply. What is left as None is filled in as the vendor would."""

    status: int | type[ProviderError]
    message: str | None = None
    code: str | None = None


Fault = Rejection | Literal["drop", "end", "stall"]


@dataclass(frozen=True)
class Step:
    """One reply. Join steps into one turn with `+`, and refine one with the methods below.

    A stream comes in pieces: a word of text, or a fragment of a call's arguments. `after` is how
    many of them arrive before the fault.
    """

    parts: tuple[Part | Value | Media, ...] = ()
    stop: Stop = "end"
    usage: Tokens | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0
    pace: float = 0
    fault: Fault | None = None
    fault_after: int | None = None
    """None if the fault comes in place of the reply, and not in the course of it."""
    retry_after: float | None = 0

    def __add__(self, other: "Step") -> Self:
        if not isinstance(other, Step):
            return NotImplemented
        if not (self.parts and other.parts):
            raise TypeError(
                "a failure can't be part of a turn; list it as a step of its own, "
                "or break the turn with .failing(), .cut() or .stalled()"
            )
        plain = vars(Step())
        settings = {name: value for name, value in vars(other).items() if value != plain[name]}
        settings["parts"] = self.parts + other.parts
        return replace(self, **settings)

    def truncated(self) -> Self:
        """End at `max_tokens`. Text stays as given; a final call or answer breaks off half way."""
        return replace(self, stop="length")

    def paused(self) -> Self:
        """End with `pause_turn`, on a server tool's unfinished call. Only Anthropic does this."""
        return replace(self, stop="pause")

    def with_usage(
        self,
        input: int | None = None,
        output: int | None = None,
        *,
        cache_read: int = 0,
        cache_write: int = 0,
        reasoning: int = 0,
    ) -> Self:
        """Report these counts, which mean what they do in `Tokens`. None is estimated."""
        usage = Tokens(input, output, cache_read, cache_write, reasoning)
        for count in (input, output, cache_read, cache_write, reasoning):
            _require_count("a token count", count or 0)
        if input is not None and input < cache_read + cache_write:
            raise ValueError("input includes cache_read and cache_write, so it can't be less")
        if output is not None and output < reasoning:
            raise ValueError("output includes reasoning, so it can't be less")
        return replace(self, usage=usage)

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        """Add headers to the reply, such as a vendor's rate limit counters."""
        return replace(self, headers={**self.headers, **parse_headers(headers)})

    def delayed(self, seconds: float = 0, *, between: float = 0) -> Self:
        """Wait before replying, and `between` the pieces of a stream."""
        return replace(self, delay=_seconds("a delay", seconds), pace=_seconds("between", between))

    def cut(self, after: int = 1, *, cleanly: bool = False) -> Self:
        """Drop the connection in mid-reply, or `cleanly` end a stream that isn't finished."""
        return self._broken("end" if cleanly else "drop", after)

    def stalled(self, after: int = 1) -> Self:
        """Fall silent in mid-reply, until the caller's read timeout."""
        return self._broken("stall", after)

    def failing(
        self, status: int | type[ProviderError] = 529, message: str | None = None, *, after: int = 1
    ) -> Self:
        """Send an error inside a stream whose status was 200. A buffered call gets `status`."""
        return self._broken(_rejection(status, message, None), after)

    def _broken(self, fault: Fault, after: int) -> Self:
        _require_count("after", after)
        if not self.parts:
            raise TypeError("this step fails already; only a turn, such as say(...), can break off")
        return replace(self, fault=fault, fault_after=after)


def say(text: str) -> Step:
    """The model writes `text`."""
    return Step((Text(_text("say", text)),))


def think(text: str = "", *, redacted: bool = False) -> Step:
    """The model reasons, signed where the vendor signs: `think("Hm.") + say("Yes.")`."""
    return Step((Thought(_text("think", text), redacted),))


def call(tool: str, given: Mapping[str, Any] | None = None, /, **arguments: Any) -> Step:
    """The model calls a tool. Arguments are keywords or a dict. Calls joined by + are parallel."""
    encoded = dumps({**(given or {}), **arguments}, "arguments").decode()
    return Step((ToolUse(_text("call", tool), encoded),))


def answer(value: Any) -> Step:
    """The model gives `value` as its structured output, by whichever strategy the call used."""
    return Step((Value(dumps(value, "the answer").decode()),))


def generate(block: GeneratedBlock) -> Step:
    """The model makes an image or speech, which comes last in its turn.

    Gemini's format has a place for any medium, Chat Completions for images and audio, and
    Responses for images.
    """
    if not isinstance(block, GeneratedBlock) or block.source.type != "inline":
        raise TypeError("generate takes an image, audio or video block that holds its bytes")
    return Step((Media(block),))


def refuse(text: str = "I can't help with that.") -> Step:
    """The model declines, which a response reports as `content_filter`."""
    return replace(say(text), stop="refusal")


def fail(
    status: int | type[ProviderError],
    message: str | None = None,
    *,
    code: str | None = None,
    retry_after: float | None = 0,
) -> Step:
    """An error reply in the vendor's shape.

    `status` may be `BillingError` or `ContextOverflowError`, which each vendor reports in its own
    way. The client is told to wait `retry_after` seconds; with None it uses its own backoff.
    """
    return Step(fault=_rejection(status, message, code), retry_after=_wait(retry_after))


def disconnect(*, retry_after: float | None = 0) -> Step:
    """The connection fails before any reply."""
    return Step(fault="drop", retry_after=_wait(retry_after))


def stall() -> Step:
    """No reply comes before the caller's read timeout."""
    return Step(fault="stall")


def _rejection(
    status: int | type[ProviderError], message: str | None, code: str | None
) -> Rejection:
    is_status = isinstance(status, int) and 400 <= status <= 599
    if not is_status and status not in (BillingError, ContextOverflowError):
        raise ValueError(
            "a failure is an HTTP status from 400 to 599, BillingError or ContextOverflowError, "
            f"not {status!r}"
        )
    return Rejection(status, message, code)


def _text(step: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{step} takes a string, not {type(text).__name__}")
    dumps(text, f"the text of {step}")
    return text


def _wait(seconds: float | None) -> float | None:
    return None if seconds is None else _seconds("retry_after", seconds)


def _seconds(what: str, seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{what} must be zero or more seconds, not {seconds}")
    return seconds


def _require_count(what: str, count: object) -> None:
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"{what} must be a whole number from 0, not {count!r}")
