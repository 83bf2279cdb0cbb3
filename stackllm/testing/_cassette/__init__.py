"""Recording HTTP exchanges once, and replaying them with no network."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import httpx

from ..._transports import pooled_transport
from ..._transports._libraries import error_in, library_of, respond, send, send_sync
from ...providers._http.connection import Connection
from ...providers._http.exchange import RETRY_AFTER
from ...providers._http.secrets import AUTH_STEP
from ._file import FAULTS, Body, CassetteError, Exchange, Reply, explain_mismatch, is_same, load
from ._recording import Outcome, Recording, outcome_of
from ._scrubbing import Scrubber, as_sent

__all__ = ["Cassette", "CassetteError"]

CassetteMode = Literal["replay", "once", "record"]
# These headers are dropped, because the body is stored and passed on decompressed.
_FRAMING = ("content-encoding", "content-length", "transfer-encoding", "connection", "keep-alive")
# Sync clients call from many threads. The lock is the module's, so that a cassette still pickles.
_lock = threading.RLock()


class Cassette(httpx.AsyncBaseTransport, httpx.BaseTransport):
    """A transport that answers from the JSON file at `path`, and never uses the network to do so.

    It serves providers, and the sync and async clients of httpx and httpx2.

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
        transport: httpx.AsyncBaseTransport | httpx.BaseTransport | None = None,
        keep_errors: bool = False,
    ) -> None:
        if mode not in get_args(CassetteMode):
            raise ValueError(f"mode is one of {get_args(CassetteMode)}, not {mode!r}")
        self.path = Path(path).expanduser().absolute()
        self.recording = mode == "record" or (mode == "once" and not self.path.exists())
        self.mismatch: CassetteError | None = None
        """The first mismatch raised, in case the code under test swallowed it."""
        self.keep_errors = keep_errors
        self._transport: Any = transport
        self._pool: httpx.AsyncBaseTransport | None = None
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
        if not self.recording:
            return self._replay(request)
        self._pool = self._given("handle_async_request") or self._pool or pooled_transport()
        with self._recorded(request) as tee:
            return tee(await send(self._pool, request))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        if not self.recording:
            return self._replay(request)
        transport = self._given("handle_request") or _Network()
        with self._recorded(request) as tee:
            return tee(send_sync(transport, request))

    def finish(self, *, passed: bool) -> None:
        """Tell a recording how its test ended, as the `cassette` fixture does.

        After a failure the earlier file is put back. After a pass, a final error was expected, so
        the recording replaces that file, unless it holds an authentication failure.
        """
        with _lock:
            self._recording.passed = passed
            self._recording.save(keep_errors=self.keep_errors)

    async def aclose(self) -> None:
        if hasattr(transport := self._pool or self._transport, "aclose"):
            await transport.aclose()

    def close(self) -> None:
        if hasattr(self._transport, "close"):
            self._transport.close()

    def __repr__(self) -> str:
        return f"<Cassette {'recording' if self.recording else 'replaying'} {self.path}>"

    def _given(self, method: str) -> Any:
        """The transport to record through, if there is one. It must be of the client's kind."""
        if self._transport is None and Connection.stand_in is not None:
            raise CassetteError(
                f"{self.path} would record the simulator's replies as the service's, because "
                "simulator.patch() is active; record outside that block, or pass transport="
            )
        if self._transport is not None and not hasattr(self._transport, method):
            kind = "a sync" if method == "handle_request" else "an async"
            raise CassetteError(
                f"{kind} client can't record through {type(self._transport).__name__}; "
                f"give the cassette {kind} transport, or none"
            )
        return self._transport

    def _replay(self, request: httpx.Request) -> httpx.Response:
        with _lock:
            exchange = self._take(request)
        request.extensions[RETRY_AFTER] = 0
        fault = None
        if exchange.fault:
            fault = error_in(
                library_of(request), FAULTS[exchange.fault]("as recorded in the cassette")
            )
        if (reply := exchange.response) is None:
            assert fault is not None
            raise fault
        return respond(request, reply.status, reply.headers, _Playback(reply.body, fault))

    def _take(self, request: httpx.Request) -> Exchange:
        self._scrubber.learn(request)
        sent = self._scrubber.request(request)
        # The unscrubbed form may match too: a dummy key such as "placeholder" can be in the prompt.
        forms = (sent, as_sent(request))
        for exchange in self._unplayed:
            if any(is_same(form, exchange.request) for form in forms):
                self._unplayed.remove(exchange)
                self._played.append(exchange)
                return exchange
        error = CassetteError(explain_mismatch(self.path, sent, self._unplayed, self._played))
        self.mismatch = self.mismatch or error
        raise error

    @contextlib.contextmanager
    def _recorded(
        self, request: httpx.Request
    ) -> Iterator[Callable[[httpx.Response], httpx.Response]]:
        """Record how sending `request` fails. Gives a function that records its reply."""
        with _lock:
            self._scrubber.learn(request)
            # The position is reserved now, so that equal requests in flight keep their order.
            position = len(self._recording.outcomes)
            self._recording.outcomes.append(None)

        def settle(outcome: Outcome) -> None:
            with _lock:
                self._recording.outcomes[position] = outcome
                self._recording.save(keep_errors=self.keep_errors)

        def keep(reply: Reply | None, fault: BaseException | None) -> None:
            fault = fault and error_in(httpx, fault)
            name = next((name for name, kind in FAULTS.items() if isinstance(fault, kind)), None)
            with _lock:
                sent = self._scrubber.request(request)
            exchange = Exchange(request=sent, response=reply, fault=name)
            cancelled = isinstance(fault, asyncio.CancelledError)
            is_auth_step = bool(request.extensions.get(AUTH_STEP))
            settle(outcome_of(exchange, cancelled=cancelled, is_auth_step=is_auth_step))

        def tee(response: httpx.Response) -> httpx.Response:
            status = response.status_code
            headers = httpx.Headers([(k, v) for k, v in response.headers.raw if not _is_framing(k)])

            def keep_reply(data: bytes, fault: BaseException | None) -> None:
                with _lock:
                    keep(self._scrubber.reply(request, status, headers, data), fault)

            return respond(request, status, headers.raw, _Tee(request, response, keep_reply))

        try:
            yield tee
        except library_of(request).TransportError as fault:
            keep(None, fault)
            raise
        except BaseException:
            settle(Outcome(None, failed=True))
            raise


class _Network(httpx.BaseTransport):
    """A sync client's default transport. It wraps a client, which obeys the proxy variables."""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return _client().send(request, stream=True)


@functools.cache
def _client() -> httpx.Client:
    # It keeps no idle connection, so it never needs closing.
    return httpx.Client(limits=httpx.Limits(max_keepalive_connections=0))


class _Tee:
    """Passes a body on as it arrives, and reports what was read once it is closed."""

    def __init__(
        self,
        request: httpx.Request,
        response: httpx.Response,
        report: Callable[[bytes, BaseException | None], None],
    ) -> None:
        self._faults = (library_of(request).RequestError, asyncio.CancelledError)
        self._response = response
        self._report = report
        self._chunks: list[bytes] = []
        self._fault: BaseException | None = None

    def __iter__(self) -> Iterator[bytes]:
        with self._noting_faults():
            for chunk in self._response.iter_bytes():
                self._chunks.append(chunk)
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._noting_faults():
            async for chunk in self._response.aiter_bytes():
                self._chunks.append(chunk)
                yield chunk

    def close(self) -> None:
        try:
            self._response.close()
        finally:
            self._report(b"".join(self._chunks), self._fault)

    async def aclose(self) -> None:
        try:
            await self._response.aclose()
        finally:
            self._report(b"".join(self._chunks), self._fault)

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except self._faults as fault:
            self._fault = fault
            raise


@dataclass
class _Playback:
    body: Body
    fault: BaseException | None

    def __iter__(self) -> Iterator[bytes]:
        yield from self.body.chunks()
        if self.fault:
            raise self.fault

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


def _is_framing(name: bytes) -> bool:
    return name.decode("latin-1").lower() in _FRAMING
