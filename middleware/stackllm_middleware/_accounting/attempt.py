"""The record of one attempt: what it may use, what arrived, and what it is charged."""

import random
from array import array
from collections.abc import Awaitable
from dataclasses import replace
from decimal import Decimal
from time import perf_counter
from typing import Any

from stackllm import (
    CircuitOpenError,
    Delivery,
    Event,
    Handler,
    IncompleteStreamError,
    InvalidResponseError,
    ProviderError,
    Request,
    Response,
    Sink,
    StackLLMError,
    Tokens,
    UnavailableError,
    UnknownPriceError,
    keep_progress,
)

from .ceiling import Ceiling, Refusal
from .estimate import (
    BYTES_PER_TOKEN,
    USUAL_OUTPUT,
    Estimate,
    choices,
    estimated,
    output_bound,
    size_of,
)
from .prices import NANO, PriceList

MARGIN = 256
"""The tokens that a model may generate between a stream's last chunk and its noticing the end."""
KEPT_GAPS = 512
"""The most waits between a stream's chunks that are kept."""

_NEVER_CONNECTED = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ConnectionRefusedError")
_random = random.Random().random  # not the global generator, which the application may have seeded


class Arrivals:
    """Wraps an attempt's sink, to measure the size and the pace of its output."""

    __slots__ = ("_last", "_sink", "chunks", "emitted", "first", "gaps", "size")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.emitted = False
        self.chunks = self.size = 0
        self.first = self._last = 0.0
        """When the first chunk came, by `perf_counter`."""
        self.gaps = array("d")
        """A uniform sample of the seconds between chunks."""

    def __call__(self, event: Event) -> Awaitable[None]:
        self.emitted = True
        if event.type == "text_delta" or event.type == "thinking_delta":
            text = event.text
        elif event.type == "tool_call_delta":
            text = event.partial_json
        elif event.type == "tool_call_start":
            text = event.name
        else:  # the client produces the other events, so they say nothing of the server
            return self._sink(event)
        self.size += len(text) if text.isascii() else size_of(text)
        now, earlier = perf_counter(), self.chunks
        if earlier > KEPT_GAPS:  # reservoir sampling
            if (slot := _random() * earlier) < KEPT_GAPS:
                self.gaps[int(slot)] = now - self._last
        elif earlier:
            self.gaps.append(now - self._last)
        else:
            self.first = now
        self._last, self.chunks = now, earlier + 1
        return self._sink(event)


class Attempt:
    """One request to a provider. Limits, prices, spans and metrics all read it."""

    ceiling: Ceiling | None = None
    """Set by a budget, for a request with no token limit."""
    prices: PriceList | None = None
    """Set by `Cost`, which puts the attempt's dollars on its outcome."""
    reserved: Tokens | None = None
    """What a budget has reserved, so that `Cost` charges the same for an unreported count."""
    budgets: tuple[Any, ...] = ()
    """The budgets' reservations so far, outermost first."""
    delivery = Delivery()
    reply: Response | None = None
    """The response, or as much of one as an error holds."""
    arrivals: Arrivals | None = None
    """None unless the request is streamed."""
    started = ended = 0.0
    """By `perf_counter`."""

    _priced: tuple[PriceList, Tokens, int] | None = None

    def __init__(self, request: Request, refusal: Refusal | None = None) -> None:
        """`refusal` is the service's answer to the ceiling of the attempt before this one."""
        self.request, self._refusal = request, refusal
        self._observer = request.observer
        self._estimates: dict[int, Tokens] = {}

    @property
    def first_chunk(self) -> float | None:
        """The seconds from sending until the stream's first chunk, if one came."""
        arrivals = self.arrivals
        return arrivals.first - self.started if arrivals and arrivals.chunks else None

    def estimate(self, function: Estimate | None = None) -> Tokens:
        """What the request may use, by a layer's `estimate=`. None as `output` means no bound."""
        if id(function) not in self._estimates:
            self._estimates[id(function)] = estimated(self.request, function)
        return self._estimates[id(function)]

    def apply_ceiling(self) -> None:
        if self.ceiling:
            self.request = self.ceiling.apply(self.request, self._refusal)

    async def send(self, call_next: Handler) -> Response:
        """Make the admitted attempt, and record how it ended."""
        request = self.request
        if request.on_event:
            self.arrivals = Arrivals(request.on_event)
            request = request.replace(on_event=self.arrivals)
        self.started = perf_counter()
        try:
            response = await call_next(request)
        except BaseException as error:
            self.ended = perf_counter()
            self.reply = error.response if isinstance(error, StackLLMError) else None
            self.delivery = _delivery_of(error, bool(self.arrivals and self.arrivals.emitted))
            if (cost := self._report_cost()) is not None:
                _put_on_error(error, cost)
            raise
        self.ended, self.reply = perf_counter(), response
        self.delivery = _with_reply(not response.cached, not response.cached, response)
        cost = self._report_cost()
        return response if cost is None else _put_on_response(response, cost)

    def charge(self, reserved: Tokens) -> Tokens:
        """The reported usage, with what arrived or what was `reserved` for an unknown count."""
        if not self.delivery.billed:
            return Tokens(0, 0)
        tokens = self.delivery.tokens
        has_output = self.delivery.whole and tokens.output is not None
        if has_output and tokens.input is not None:
            return tokens
        output = tokens.output if has_output else self._unreported_output(reserved.output or 0)
        if tokens.input is None:
            return replace(
                tokens, input=reserved.input, output=output, audio_input=reserved.audio_input
            )
        return replace(tokens, output=output)

    def cost(self, prices: PriceList, used: Tokens) -> int:
        """Nanodollars for `used`. Layers that have the same prices share one calculation."""
        if not self.delivery.billed:
            return 0
        if not (self._priced and self._priced[1] is used and self._priced[0].agrees_with(prices)):
            self._priced = prices, used, prices.cost(used, self.request, self.reply)
        return self._priced[2]

    def mark(self, error: BaseException) -> None:
        """Put `delivery` on an exception, for the layers further out."""
        if isinstance(getattr(error, "delivery", None), Delivery | None):
            vars(error)["delivery"] = self.delivery

    def _unreported_output(self, reserved: int) -> int:
        request, arrivals, whole = self.request, self.arrivals, self.delivery.whole
        if (bound := output_bound(request)) == 0:
            return 0
        size = arrivals.size if arrivals else _size_of_reply(self.reply)
        shown = max(-(-size // BYTES_PER_TOKEN), arrivals.chunks if arrivals else 0)
        # Only the first choice is shown, and a cut reply's count is a lower bound.
        least = max(shown * choices(request), self.delivery.tokens.output or 0)
        # A service goes on with a buffered request whose caller has left.
        if not (whole or arrivals) or request.provider.codec.hides_reasoning(request):
            return max(least, min(reserved, bound or reserved))
        return least if whole else max(least, min(least + MARGIN, bound or least + MARGIN))

    def _report_cost(self) -> Decimal | None:
        """The dollars, which the observer is told too. None without `Cost`, or without a price."""
        if self.prices is None:
            return None
        if not self.delivery.billed:
            return Decimal(0)
        used = self.delivery.tokens
        if not self.delivery.whole or used.input is None or used.output is None:
            guess = self.reserved or self.estimate()
            used = self.charge(
                replace(guess, output=USUAL_OUTPUT) if guess.output is None else guess
            )
        try:
            cost = Decimal(self.cost(self.prices, used)) / NANO
        except UnknownPriceError:
            return None
        provider = self.request.provider
        self._observer.note("cost", usd=float(cost), provider=provider.name, model=provider.model)
        return cost


def _size_of_reply(reply: Response | None) -> int:
    if reply is None:
        return 0
    calls = (f"{call.name}{call.arguments}" for call in reply.message.tool_calls)
    return sum(map(size_of, (reply.text, reply.reasoning, *calls)))


def _delivery_of(error: BaseException, emitted: bool) -> Delivery:
    inner = getattr(error, "delivery", None)
    # After an event, the error may be from a call that the sink made, and not from this one.
    if isinstance(inner, Delivery) and (inner.billed or not emitted):
        return inner
    sent = emitted or not _unsent(error)
    billed = emitted or (sent and not _rejected(error))
    return _with_reply(sent, billed, error.response if isinstance(error, ProviderError) else None)


def _with_reply(sent: bool, billed: bool, reply: Response | None) -> Delivery:
    if reply is None:
        return Delivery(sent, billed)
    return Delivery(sent, billed, reply.finish_reason != "error", reply.total_tokens)


def _unsent(error: BaseException) -> bool:
    if isinstance(error, CircuitOpenError):
        return True
    if not isinstance(error, ProviderError) or error.status is not None or error.response:
        return False
    if isinstance(error, UnavailableError | InvalidResponseError):
        return type(error.__cause__).__name__ in _NEVER_CONNECTED  # by name, not to import httpx
    return True  # the client's own checks refused the request


def _rejected(error: BaseException) -> bool:
    """Whether the server itself reported an error, before it had generated anything."""
    if not isinstance(error, ProviderError) or error.status is None:
        return False
    if error.status >= 300:
        return True
    if error.raw is None or isinstance(error, IncompleteStreamError | InvalidResponseError):
        return False  # a reply was on its way, and was lost
    return error.response is None or not error.response.message.blocks


def _put_on_response(response: Response, cost: Decimal) -> Response:
    changes = {"tokens": replace(response.tokens, cost=cost)}
    if response.earlier_tokens.total:  # an inner Retry's failed attempts, which `cost` includes
        changes["earlier_tokens"] = replace(response.earlier_tokens, cost=Decimal(0))
    return response.model_copy(update=changes)


def _put_on_error(error: BaseException, cost: Decimal) -> None:
    if isinstance(error, StackLLMError):
        error.total_tokens = replace(error.total_tokens, cost=cost)
        if error.response is not None:
            error.response = _put_on_response(error.response, cost)
    else:
        keep_progress(error, tokens=Tokens(cost=cost))
