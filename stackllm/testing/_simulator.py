"""An httpx transport that plays a script as any of the three vendors."""

import inspect
import json
import threading
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import httpx

from .._clock import Clock
from ..providers._http import RETRY_AFTER
from ._anthropic import AnthropicService
from ._gemini import GeminiService
from ._httpx import is_from_sdk
from ._openai import OpenAIService
from ._performance import Performance
from ._playback import Beat, answered, play, rejected
from ._received import ReceivedCall, input_tokens, prompted_schema
from ._script import Forever, Script, ScriptError, StepLike, as_step
from ._steps import Rejection
from ._vendor import RefusedError, Route, Vendor, reject

_VENDORS = (AnthropicService(), GeminiService(), OpenAIService())
_KEPT = 1000
_ANY_MODEL = "simulated"


@dataclass
class _Cue:
    """A call that has taken its step, which may still have to be awaited."""

    vendor: Vendor
    call: ReceivedCall
    number: int
    step: object


class Simulator(httpx.AsyncBaseTransport, httpx.BaseTransport):
    """Answers each call with the next step, in the format of the vendor that the URL belongs to.

    A request that the real service would refuse gets its error, and takes no step; `strict=False`
    lets through all that can be read. Given `models`, any other model is a 404. Delays and stalls
    wait on `clock`. `requests` and `calls` keep the latest thousand beyond the script's length.
    """

    def __init__(
        self,
        *steps: StepLike | Forever,
        models: Iterable[str] | None = None,
        strict: bool = True,
        clock: Clock | None = None,
    ) -> None:
        self.requests: list[httpx.Request] = []
        """Everything received, the refused and the probes included."""
        self.calls: list[ReceivedCall] = []
        """The calls that took a step."""
        self.script_error: ScriptError | None = None
        """The first one raised, in case the code under test swallowed it."""
        self._script = Script()
        self._script.add(steps)
        self._models = (
            None if models is None else [models] if isinstance(models, str) else [*models]
        )
        self._strict = strict
        self._clock = clock or Clock()
        self._lock = threading.Lock()

    def add(self, *steps: StepLike | Forever) -> Self:
        """Extend the script."""
        with self._lock:
            self._script.add(steps)
        return self

    @property
    def call_count(self) -> int:
        """How many calls have taken a step, however many `calls` still holds."""
        return self._script.taken

    @property
    def remaining(self) -> int:
        """How many steps are unused, not counting `forever`."""
        return self._script.remaining

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        cue = self._receive(request)
        if isinstance(cue, _Cue) and isinstance(cue.step, Awaitable):
            cue.step = await cue.step
        return await self._perform(request, cue).astart()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        cue = self._receive(request)
        if isinstance(cue, _Cue) and inspect.iscoroutine(cue.step):
            cue.step.close()
            cue.step = ScriptError("an async function in a script can't answer a sync httpx client")
        return self._perform(request, cue).start()

    def __getstate__(self) -> dict[str, Any]:
        # A copy goes on from the same step. The requests stay behind: they hold keys.
        return {**self.__dict__, "requests": [], "calls": [], "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock(), _script=replace(state["_script"]))

    def __repr__(self) -> str:
        return f"<Simulator: {self.call_count} call(s) answered, {self.remaining} step(s) left>"

    def _receive(self, request: httpx.Request) -> _Cue | list[Beat]:
        with self._lock:
            self._keep(self.requests, request)
        routes = ((vendor, vendor.route(request)) for vendor in _VENDORS)
        vendor, route = next((found for found in routes if found[1]), (_VENDORS[0], None))
        if route is None:
            return rejected(vendor, Rejection(404, f"Not found: {request.method} at this path"))
        try:
            if route.action == "models":
                return self._catalogue(vendor, route, request)
            call = self._read(vendor, route, request)
        except RefusedError as refusal:
            return rejected(vendor, refusal.rejection)
        if route.action == "count":
            return answered(vendor.count(input_tokens(call)))
        with self._lock:
            try:
                step = self._script.take(call)
            except ScriptError as error:
                return _Cue(vendor, call, 0, error)
            number = self._script.taken
            self._keep(self.calls, call)
        return _Cue(vendor, call, number, step(call) if callable(step) else step)

    def _read(self, vendor: Vendor, route: Route, request: httpx.Request) -> ReceivedCall:
        try:
            body = json.loads(request.content)
            if self._strict:
                vendor.check(route, request.headers, body)
            call = vendor.read(route, body)
        except RefusedError:
            raise
        except Exception as error:  # the readers index the body freely
            why = f"{error}: Field required" if isinstance(error, KeyError) else error
            reject(f"The request body is not valid: {why}")
        self._require_model(vendor, call.model)
        if call.schema is None and (schema := prompted_schema(call)):
            return replace(call, schema=schema, output_strategy="prompt")
        return call

    def _catalogue(self, vendor: Vendor, route: Route, request: httpx.Request) -> list[Beat]:
        if route.model is not None:
            self._require_model(vendor, route.model)
            return answered(vendor.model(route.model))
        if self._models is None and request.headers.get("user-agent") == "stackllm":
            # No list can hold every name. ready() also takes one entry as its model's.
            return answered(vendor.model(_ANY_MODEL))
        names = [_ANY_MODEL] if self._models is None else self._models
        return answered(vendor.listing([vendor.model(name) for name in names]))

    def _require_model(self, vendor: Vendor, model: str) -> None:
        if self._models is not None and model not in self._models:
            raise RefusedError(vendor.unknown_model(model))

    def _perform(self, request: httpx.Request, cue: _Cue | list[Beat]) -> Performance:
        beats = self._play(request, cue) if isinstance(cue, _Cue) else cue
        return Performance(request, beats, self._clock)

    def _play(self, request: httpx.Request, cue: _Cue) -> list[Beat]:
        try:
            if isinstance(cue.step, ScriptError):
                raise cue.step
            step = as_step(cue.step)
            if step.fault is not None and step.retry_after is not None:
                request.extensions[RETRY_AFTER] = step.retry_after
                if step.retry_after == 0 and is_from_sdk(request):  # they take 0 for "not given"
                    step = replace(step, headers={"retry-after-ms": "1", **step.headers})
            return play(cue.vendor, cue.call, step, cue.number)
        except ScriptError as error:
            self.script_error = self.script_error or error
            if not is_from_sdk(request):
                raise
            # An SDK would take any exception for a network fault, and try again.
            return rejected(cue.vendor, Rejection(400, str(error)))

    def _keep(self, history: list[Any], entry: object) -> None:
        history.append(entry)
        del history[: -(_KEPT + len(self._script.once))]
