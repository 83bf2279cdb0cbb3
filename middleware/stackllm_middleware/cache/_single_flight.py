"""A call that identical calls are waiting for."""

import asyncio
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from stackllm import Event, Request


class Flight:
    """One caller's look-up and call, which identical callers on any loop wait for."""

    def __init__(self) -> None:
        self.entry: bytes | None = None
        self.abandoned = False
        self.begun: Future[None] = Future()
        """At the reply's first event, or else at its end."""
        self.over: Future[None] = Future()
        for moment in (self.begun, self.over):
            moment.set_running_or_notify_cancel()  # so that a follower who leaves can't cancel it

    def leading(self, request: Request) -> Request:
        if (sink := request.on_event) is None:
            return request

        def watch(event: Event) -> Awaitable[None]:
            self._begin()
            return sink(event)

        return request.replace(on_event=watch)

    async def follow(self, request: Request) -> None:
        await asyncio.wrap_future(self.begun)
        # On its own, a streamed call would have had its first event by now.
        with _paused(request.provider_timeout if request.on_event else None):
            await asyncio.wrap_future(self.over)

    def end(self) -> None:
        self._begin()
        self.over.set_result(None)

    def _begin(self) -> None:
        if not self.begun.done():
            self.begun.set_result(None)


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
