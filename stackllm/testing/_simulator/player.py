"""Acting out a reply's beats for a sync or an async caller."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Iterable, Iterator

import httpx

from ..._util.clock import Clock
from .._clock import FakeClock
from .._httpx import library_of, respond
from .playback import Beat, Head


class Player:
    """Iterating it gives the body. `start` or `astart` comes first, and waits for the head."""

    def __init__(self, request: httpx.Request, beats: Iterable[Beat], clock: Clock) -> None:
        self._request = request
        self._clock = clock
        self._beats = self._with_faults_raised(beats)

    def start(self) -> httpx.Response:
        while isinstance(beat := next(self._beats), float | int):
            self._wait(beat)
        return self._response(beat)

    async def astart(self) -> httpx.Response:
        while isinstance(beat := next(self._beats), float | int):
            await self._clock.sleep(beat)
        return self._response(beat)

    def __iter__(self) -> Iterator[bytes]:
        for beat in self._beats:
            if isinstance(beat, bytes):
                yield beat
            elif not isinstance(beat, Head):
                self._wait(beat)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for beat in self._beats:
            if isinstance(beat, bytes):
                await asyncio.sleep(0)  # as a socket would, so that concurrent calls interleave
                yield beat
            elif not isinstance(beat, Head):
                await self._clock.sleep(beat)

    def _response(self, head: Head | bytes) -> httpx.Response:
        assert isinstance(head, Head)
        return respond(self._request, head.status, head.headers, self)

    def _with_faults_raised(self, beats: Iterable[Beat]) -> Iterator[Head | bytes | float]:
        library, request = library_of(self._request), self._request
        patience = request.extensions.get("timeout", {}).get("read")
        lost = library.ConnectError
        for beat in beats:
            if beat == "drop":
                raise lost("the simulator dropped the connection", request=request)
            if isinstance(beat, float | int) and patience is not None and beat > patience:
                yield patience
                raise library.ReadTimeout("the simulator stayed silent", request=request)
            if isinstance(beat, Head):
                lost = library.RemoteProtocolError
            yield beat

    def _wait(self, seconds: float) -> None:
        if isinstance(self._clock, FakeClock) and seconds < math.inf:
            self._clock.sleeps.append(seconds)
            self._clock.advance(seconds)
        else:
            threading.Event().wait(min(seconds, threading.TIMEOUT_MAX))
