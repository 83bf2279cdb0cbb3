"""What a call may use, before it is sent, and what it did use, however it ended."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from stackllm import (
    CircuitOpenError,
    Delivery,
    Handler,
    IncompleteStreamError,
    InvalidResponseError,
    ProviderError,
    Request,
    Response,
    Tap,
    Tokens,
    UnavailableError,
)

Estimate = Callable[[Request], Tokens]

USUAL_OUTPUT = 1024
"""The most that is reserved for the reply of a call that sets no `max_tokens`."""

_BYTES_PER_TOKEN = 4
_TOKENS_PER_ATTACHMENT = 1600
_OUTPUT_EXTRAS = ("max_completion_tokens", "max_output_tokens")
_NEVER_CONNECTED = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ConnectionRefusedError")


def estimate_tokens(request: Request) -> Tokens:
    """A token for every four bytes of the request, and `max_tokens`, which may be None."""
    if request.provider.operation == "embeddings":  # only the texts count, and nothing is generated
        sizes = (len(message.text.encode()) for message in request.messages)
        return Tokens(sum(-(-size // _BYTES_PER_TOKEN) for size in sizes), 0)
    size = len((request.wire or request.provider.encode(request)).body)
    attachments = 0
    for message in request.messages:
        for block in () if isinstance(message.content, str) else message.content:
            if (block.type == "image" or block.type == "document") and block.source.type != "text":
                attachments += 1
                # Base64 says little about tokens: by its length, one photo would be a million.
                size -= len(block.source.base64_data) if block.source.type == "inline" else 0
    caps = (request.config.max_tokens, *map(request.config.extras.get, _OUTPUT_EXTRAS))
    return Tokens(
        input=max(1, size // _BYTES_PER_TOKEN) + attachments * _TOKENS_PER_ATTACHMENT,
        output=next((cap for cap in caps if isinstance(cap, int) and cap > 0), None),
    )


def estimated(request: Request, estimate: Estimate | None) -> tuple[int, int | None]:
    """The input and output tokens to reserve. None means that the output has no bound."""
    tokens = (estimate or estimate_tokens)(request)
    if isinstance(tokens, Tokens):
        counts = (tokens.input, tokens.output or 0)
        if tokens.input is not None and all(isinstance(n, int) and n >= 0 for n in counts):
            return tokens.input, tokens.output
    raise TypeError(f"estimate must return Tokens(input=, output=) in whole numbers: {tokens!r}")


class Usage:
    """Records whether one call was sent and billed, and the tokens that it reported.

    An exception that leaves the `with` block gets this record as its `delivery`. From it, an outer
    budget charges nothing for a call cancelled in a queue, and the real usage for one cancelled
    after its reply.
    """

    delivery = Delivery()

    async def measure(self, request: Request, call_next: Handler) -> Response:
        tap = Tap(request.on_event)
        try:
            response = await call_next(tap.on(request))
        except BaseException as error:
            self.delivery = _delivery_of(error, tap.emitted)
            raise
        self.delivery = _with_reply(not response.cached, not response.cached, response)
        return response

    def charge(self, reserved: Tokens) -> Tokens:
        """The reported usage, with the reservation standing in for whatever is unknown."""
        if not self.delivery.billed:
            return Tokens(0, 0)
        tokens = self.delivery.tokens
        input, output = tokens.input, tokens.output
        if self.delivery.whole and input is not None and output is not None:
            return tokens
        if output is None or not self.delivery.whole:  # a cut reply's count is a lower bound
            output = max(output or 0, reserved.output or 0)
        return replace(tokens, input=reserved.input if input is None else input, output=output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(getattr(error, "delivery", None), Delivery | None):
            vars(error)["delivery"] = self.delivery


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
