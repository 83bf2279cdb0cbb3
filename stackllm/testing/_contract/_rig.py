"""Runs one layer between a caller and a simulator, and records what passes on both sides."""

import asyncio
import copy
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..._chain import Layer
from ..._records.events import Event, Sink
from ..._records.request import Request
from ..._records.response import Response
from ..._records.tools import Tool
from ...providers import Provider
from .._clock import FakeClock
from .._simulator.received import ReceivedCall
from .._simulator.script import StepLike, forever
from .._simulator.simulator import Simulator
from .._simulator.steps import Step, say

_T = TypeVar("_T")
TOOL = "look_up"
ANSWER = "One two three. Four five six.\nSeven eight nine. Ten."


class BrokenRuleError(Exception):
    """A rule's check failed. The message says what the layer did."""


@dataclass
class RecordingSink:
    """A sink that keeps the events that it gets."""

    events: list[Event] = field(default_factory=list)

    async def __call__(self, event: Event) -> None:
        self.events.append(event)

    @property
    def text(self) -> str:
        text = ""
        for event in self.events:
            if event.type == "text_delta":
                text += event.text
            elif event.type == "turn_discarded":
                text = ""
        return text


class Rig:
    def __init__(self, factory: Callable[[], Layer], provider: Provider) -> None:
        self.script: list[StepLike] = []
        """The next replies. After them, every call gets `ANSWER`."""
        self.received: list[Request] = []
        self.returned: list[tuple[Response, Any]] = []
        """Each inner response, with a copy of its contents at the time."""
        self.in_flight = 0
        self.doing = "a call"
        """What the check is waiting for, to name in the report if it hangs."""
        self.clock = FakeClock()
        simulator = Simulator(forever(self._next_step), strict=False, clock=self.clock)
        self._provider = provider.replace(transport=simulator, api_key="")
        self._factory = factory
        self._layers: list[Layer] = []
        self._tasks: list[asyncio.Task[Any]] = []

    def layer(self) -> Layer:
        self._layers.append(self._factory())
        return self._layers[-1]

    def request(self, sink: Sink | None = None, topic: str | None = None) -> Request:
        """A new request. Its text is unique unless `topic` is given, so no cache can answer it."""
        question = f"What is new about {topic or uuid.uuid4().hex}?"
        schema = {"type": "object", "properties": {"topic": {"type": "string"}}}
        request = Request(
            self._provider,
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}],
            [Tool(name=TOOL, description="Look a topic up.", parameters=schema)],
            {"max_tokens": 64},
            headers={"x-contract": "kept"},
            context={"contract": "kept"},
            on_event=sink,
        )
        return request.replace(wire=self._provider.encode(request))

    async def send(self, layer: Layer, request: Request) -> Response:
        response = await layer(request, self._inner)
        if not isinstance(response, Response):
            raise BrokenRuleError(f"it returned {type(response).__name__}, not a Response")
        return response

    async def outcome(self, layer: Layer, request: Request) -> Response | Exception:
        try:
            return await self.send(layer, request)
        except BrokenRuleError:
            raise
        except Exception as error:
            return error

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        self._tasks.append(task := asyncio.create_task(work))
        return task

    async def aclose(self, timeout: float) -> None:
        self.script.clear()  # so that a layer which retries until it succeeds can finish
        for task in self._tasks:
            task.cancel()
        ended, _ = await asyncio.wait(self._tasks, timeout=timeout)
        await asyncio.gather(*ended, return_exceptions=True)
        for layer in self._layers:
            if hasattr(layer, "aclose"):
                await layer.aclose()

    async def _inner(self, request: Request) -> Response:
        self.received.append(request)
        self.in_flight += 1
        try:
            # Always the simulator, wherever the layer routed it: a backup may be a real service.
            response = await self._provider(request)
        finally:
            self.in_flight -= 1
        self.returned.append((response, contents(response)))
        return response

    def _next_step(self, received: ReceivedCall) -> Any:
        step: StepLike = self.script.pop(0) if self.script else say(ANSWER)
        return step if isinstance(step, Step | str) else step(received)


def contents(record: Request | Response) -> dict[str, Any]:
    """A deep copy of the fields, except live objects and the caller's own mutable data."""
    live = ("provider", "on_event", "context", "approvals", "observer", "provider_timeout", "state")
    fields = {k: v for k, v in vars(record).items() if k not in live and not k.startswith("_")}
    return copy.deepcopy(fields | {"headers": dict(record.headers)})
