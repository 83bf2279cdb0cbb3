"""Recording HTTP exchanges once, and replaying them with no network."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Literal, get_args

import httpx

from ..._transports import pooled_transport
from ...providers._http.exchange import RETRY_AFTER
from ...providers._http.secrets import AUTH_STEP
from ._file import FAULTS, Body, CassetteError, Exchange, Reply, explain_mismatch, is_same, load
from ._recording import Outcome, Recording, outcome_of
from ._scrubbing import Scrubber, as_sent

__all__ = ["Cassette", "CassetteError"]

CassetteMode = Literal["replay", "once", "record"]
# These headers are dropped, because the body is stored and passed on decompressed.
_FRAMING = ("content-encoding", "content-length", "transfer-encoding", "connection", "keep-alive")


class Cassette(httpx.AsyncBaseTransport):
    """A transport that answers from the JSON file at `path`, and never uses the network to do so.

    With `mode="record"` it sends requests through `transport`, by default the usual one, and
    replaces the file. `"once"` records only if there is no file yet. Each recorded exchange is
    replayed once, to a request with the same method, path, query, version headers and body.

    `"once"` saves no recording that has an authentication failure. Such a recording, or one that
    ends in any error, never replaces a file. Set `keep_errors` to record those on purpose.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mode: CassetteMode = "replay",
        transport: httpx.AsyncBaseTransport | None = None,
        keep_errors: bool = False,
    ) -> None:
        if mode not in get_args(CassetteMode):
            raise ValueError(f"mode is one of {get_args(CassetteMode)}, not {mode!r}")
        self.path = Path(path).expanduser().absolute()
        self.recording = mode == "record" or (mode == "once" and not self.path.exists())
        self.mismatch: CassetteError | None = None
        """The first mismatch raised, in case the code under test swallowed it."""
        self.keep_errors = keep_errors
        self._transport = transport
        self._scrubber = Scrubber()
        self._unplayed = [] if self.recording else load(self.path)
        self._played: list[Exchange] = []
        self._recording = Recording(self.path, once=mode == "once")

    @property
    def remaining(self) -> int:
        """How many recorded exchanges haven't been replayed."""
        return len(self._unplayed)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        self._scrubber.learn(request)
        return await self._record(request) if self.recording else self._replay(request)

    def finish(self, *, passed: bool) -> None:
        """Tell a recording how its test ended, as the `cassette` fixture does.

        After a failure the earlier file is put back. After a pass, a final error was expected, so
        the recording replaces that file, unless it holds an authentication failure.
        """
        self._recording.passed = passed
        self._recording.save(keep_errors=self.keep_errors)

    async def aclose(self) -> None:
        if self._transport is not None:
            await self._transport.aclose()

    def __repr__(self) -> str:
        return f"<Cassette {'recording' if self.recording else 'replaying'} {self.path}>"

    def _replay(self, request: httpx.Request) -> httpx.Response:
        sent = self._scrubber.request(request)
        # The unscrubbed form may match too: a dummy key such as "placeholder" can be in the prompt.
        forms = (sent, as_sent(request))
        for exchange in self._unplayed:
            if any(is_same(form, exchange.request) for form in forms):
                break
        else:
            error = CassetteError(explain_mismatch(self.path, sent, self._unplayed, self._played))
            self.mismatch = self.mismatch or error
            raise error
        self._unplayed.remove(exchange)
        self._played.append(exchange)
        request.extensions[RETRY_AFTER] = 0
        if (reply := exchange.response) is None:
            raise _recorded_fault(exchange)
        return httpx.Response(reply.status, headers=reply.headers, stream=_Playback(exchange))

    async def _record(self, request: httpx.Request) -> httpx.Response:
        self._transport = self._transport or pooled_transport()
        # The position is reserved now, so that equal requests in flight together keep their order.
        position = len(self._recording.outcomes)
        self._recording.outcomes.append(None)

        def settle(outcome: Outcome) -> None:
            self._recording.outcomes[position] = outcome
            self._recording.save(keep_errors=self.keep_errors)

        def keep(reply: Reply | None, fault: BaseException | None) -> None:
            name = next((name for name, kind in FAULTS.items() if isinstance(fault, kind)), None)
            exchange = Exchange(request=self._scrubber.request(request), response=reply, fault=name)
            cancelled = isinstance(fault, asyncio.CancelledError)
            is_auth_step = bool(request.extensions.get(AUTH_STEP))
            settle(outcome_of(exchange, cancelled=cancelled, is_auth_step=is_auth_step))

        try:
            response = await self._transport.handle_async_request(request)
        except httpx.TransportError as fault:
            keep(None, fault)
            raise
        except BaseException:
            settle(Outcome(None, failed=True))
            raise
        status = response.status_code
        headers = httpx.Headers([(k, v) for k, v in response.headers.raw if not _is_framing(k)])

        def keep_reply(data: bytes, fault: BaseException | None) -> None:
            keep(self._scrubber.reply(request, status, headers, data), fault)

        return httpx.Response(status, headers=headers, stream=_Tee(response, keep_reply))


class _Tee(httpx.AsyncByteStream):
    """Passes a body on as it arrives, and reports what was read once it is closed."""

    def __init__(
        self, response: httpx.Response, report: Callable[[bytes, BaseException | None], None]
    ) -> None:
        self._response = response
        self._report = report
        self._chunks: list[bytes] = []
        self._fault: BaseException | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.aiter_bytes():
                self._chunks.append(chunk)
                yield chunk
        except (httpx.RequestError, asyncio.CancelledError) as fault:
            self._fault = fault
            raise

    async def aclose(self) -> None:
        try:
            await self._response.aclose()
        finally:
            self._report(b"".join(self._chunks), self._fault)


class _Playback(httpx.AsyncByteStream):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        assert self._exchange.response is not None
        body: Body = self._exchange.response.body
        for chunk in body.chunks():
            yield chunk
        if self._exchange.fault:
            raise _recorded_fault(self._exchange)


def _recorded_fault(exchange: Exchange) -> Exception:
    return FAULTS[str(exchange.fault)]("as recorded in the cassette")


def _is_framing(name: bytes) -> bool:
    return name.decode("latin-1").lower() in _FRAMING
