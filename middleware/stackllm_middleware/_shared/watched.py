"""Telling the errors of a call from those that its sink raises, which are the user's own."""

from stackllm import Event, Request, Sink


class Watched:
    """A sink that remembers whether it has passed events on, and whether that failed.

    A sink may make calls of its own, so its exceptions can be of the very classes that a layer
    is waiting for.
    """

    def __init__(self, sink: Sink | None) -> None:
        self._sink = sink
        self.emitted = self.failed = False

    def on(self, request: Request) -> Request:
        return request.replace(on_event=self) if self._sink else request

    async def __call__(self, event: Event) -> None:
        assert self._sink is not None
        self.emitted = True
        try:
            await self._sink(event)
        except Exception:
            self.failed = True
            raise
