"""A call that identical calls are waiting for."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import nullcontext

from stackllm import Event, Request

from .._shared.provider_timeout import paused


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
        with paused() if request.on_event else nullcontext():
            await asyncio.wrap_future(self.over)

    def end(self) -> None:
        self._begin()
        self.over.set_result(None)

    def _begin(self) -> None:
        if not self.begun.done():
            self.begun.set_result(None)
