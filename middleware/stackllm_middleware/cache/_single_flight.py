"""Single flight: one call, the leader, is made on behalf of the identical calls that follow it."""

import asyncio
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from stackllm import Event, Request, Sink


class Flight:
    """The leader's look-up and call, which followers on any event loop can wait for."""

    def __init__(self) -> None:
        self.entry: bytes | None = None
        """The reply, if it can be shared."""
        self.abandoned = False
        """The leader was cancelled, which says nothing about the next leader's chances."""
        self._begun: Future[None] = Future()
        self._ended: Future[None] = Future()
        for moment in (self._begun, self._ended):
            moment.set_running_or_notify_cancel()  # so that a follower who leaves can't cancel it

    async def follow(self, request: Request) -> None:
        await asyncio.wrap_future(self._begun)
        # On its own, a streamed call would have had its first event by now.
        with _paused(request.provider_timeout if request.on_event else None):
            await asyncio.wrap_future(self._ended)

    def begin(self) -> None:
        """Mark the start of the leader's reply: its first event, or its end if not streamed."""
        if not self._begun.done():
            self._begun.set_result(None)

    def end(self) -> None:
        self.begin()
        if not self._ended.done():
            self._ended.set_result(None)


class BufferedSink:
    """Feeds the leader's sink from a task of its own, so that a slow sink stalls no follower.

    An exception from the sink is raised at the next event, or by `drain()`.
    """

    def __init__(self, sink: Sink, flight: Flight) -> None:
        self._sink, self._flight = sink, flight
        self._events: deque[Event] = deque()
        self._feeder: asyncio.Task[None] | None = None

    async def __call__(self, event: Event) -> None:
        self._flight.begin()
        self._events.append(event)
        if self._feeder is None or self._feeder.done():
            await self.drain()
            self._feeder = asyncio.create_task(self._feed())
            await asyncio.sleep(0)  # a sink that never waits gets each event as it arrives

    async def drain(self) -> None:
        """Wait until the sink has taken every event."""
        feeder, self._feeder = self._feeder, None
        if feeder is not None:
            await feeder

    async def abort(self) -> None:
        """Interrupt the sink, and wait until it has stopped."""
        feeder, self._feeder = self._feeder, None
        if feeder is not None:
            feeder.cancel()
            await asyncio.gather(feeder, return_exceptions=True)

    async def _feed(self) -> None:
        while self._events:
            await self._sink(self._events.popleft())


@contextmanager
def _paused(scope: asyncio.Timeout | None) -> Iterator[None]:
    """Stop a provider's timeout, for a wait during which the provider is known to be answering."""
    due, now = scope.when() if scope else None, asyncio.get_running_loop().time
    if scope is None or due is None:
        yield
        return
    left = due - now()
    with suppress(RuntimeError):  # the timeout may have ended already
        scope.reschedule(None)
    try:
        yield
    finally:
        with suppress(RuntimeError):
            scope.reschedule(now() + left)
