"""Playing a reply's headers, bytes, waits and faults to a sync or an async caller."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Iterable, Iterator

import httpx

from ..._util.clock import Clock
from .._clock import FakeClock
from .._httpx import library_of, respond
from .playback import Head, ReplyAction


class Player:
    """Iterating it gives the body. `start` or `astart` comes first, and waits for the headers."""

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
