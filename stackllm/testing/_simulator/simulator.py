"""An httpx transport that plays a script in any wire format, as any host."""

import contextlib
import inspect
import json
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import httpx

from ..._util.clock import Clock
from ...formats._inward import Asked
from ...providers._http.exchange import RETRY_AFTER
from .anthropic import AnthropicService
from .batches import Batches, Submission
from .clouds import AzureDeploymentService, BedrockInvokeService, VertexClaudeService
from .converse import ConverseService
from .embeddings import AzureEmbeddingService, GeminiEmbeddingService, OpenAIEmbeddingService
from .gemini import GeminiService
from .openai import OpenAIService
from .patching import patches
from .playback import Player, ReplyAction, answered, play, rejected
from .received import ReceivedCall, input_tokens, received
from .responses import ResponsesService
from .script import Forever, Script, StepLike, as_step
from .serve import SERVED, listening
from .steps import Rejection, Step
from .vendor import RefusedError, Route, Vendor, reject, to_bytes

_KEPT = 1000
_ANY_MODEL = "simulated"
_ANTHROPIC = AnthropicService()
# The first to claim a request gets it, so a cloud's longer path comes before its vendor's.
_SERVICES = (
    BedrockInvokeService(),
    ConverseService(),
    VertexClaudeService(),
    AzureDeploymentService(),
    _ANTHROPIC,
    GeminiService(),
    OpenAIService(),
    ResponsesService(),
    AzureEmbeddingService(),
    OpenAIEmbeddingService(),
    GeminiEmbeddingService(),
)


@dataclass
class _Pending:
    """A call that the script has to answer."""

    request: httpx.Request
    vendor: Vendor
    asked: Asked
    call: ReceivedCall
    number: int = 0


class Simulator(httpx.AsyncBaseTransport, httpx.BaseTransport):
    """Answers each call with the next step, in the format of the vendor that the URL belongs to.

    A request that the real service would refuse gets its error, and takes no step; `strict=False`
    lets through all that can be read. Given `models`, any other model is a 404. Delays and stalls
    wait on `clock`. `requests` and `calls` keep the latest thousand beyond the script's length.

    Embeddings need no script. A request for them takes the next step only if that is a failure.
    Each request of a batch takes a step when it is submitted, and the batch ends at its
    `batch_polls`th poll. With `batch_polls=math.inf`, it runs until it is cancelled.

    A simulator pickles if its steps do, and the copy goes on from the same step.
    """

    is_simulated = True
    """A bulk job reads this, so that a rehearsal's answers are never taken for real ones."""

    def __init__(
        self,
        *steps: StepLike | Forever,
        models: Iterable[str] | None = None,
        strict: bool = True,
        clock: Clock | None = None,
        batch_polls: float = 1,
    ) -> None:
        self.requests: list[httpx.Request] = []
        """Every request received, including refused ones and those of `ready()`."""
        self.calls: list[ReceivedCall] = []
        """The chat calls that took a step."""
        self.embedding_calls: list[ReceivedCall] = []
        """The requests for embeddings, with one user message for each text."""
        self.script_error: Exception | None = None
        """The first `ScriptError`, or error of a function, in case the caller swallowed it."""
        self._script = Script()
        self._script.add(steps)
        self._models = (
            None if models is None else [models] if isinstance(models, str) else [*models]
        )
        self._strict = strict
        self._batches = Batches(batch_polls)
        self._clock = clock or Clock()
        self._lock = threading.Lock()

    def add(self, *steps: StepLike | Forever) -> Self:
        """Extend the script."""
        with self._lock:
            self._script.add(steps)
        return self

    @contextlib.contextmanager
    def patch(self) -> Iterator[Self]:
        """Answer every provider in the process, on any thread and in place of any transport.

        Providers may be made before the block or in it. They need no key, and no token function,
        `auth` or cloud credential chain is run. The Anthropic, OpenAI and Google SDKs are answered
        too, in place of the network. Blocks nest, and the innermost answers. Other processes
        aren't patched, except one that is forked inside the block.
        """
        with patches.to(self):
            yield self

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
        actions = self._receive(request)
        if isinstance(actions, Submission):
            replies = [await self._aanswer(each) for each in self._unpack(request, actions)]
            with self._lock:
                actions = actions.accept(replies)
        return await Player(request, await self._aanswer(actions), self._clock).astart()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        actions = self._receive(request)
        if isinstance(actions, Submission):
            replies = [self._answer(each) for each in self._unpack(request, actions)]
            with self._lock:
                actions = actions.accept(replies)
        return Player(request, self._answer(actions), self._clock).start()

    def __getstate__(self) -> dict[str, Any]:
        # The requests aren't pickled, because they hold keys.
        return {
            **self.__dict__,
            "requests": [],
            "calls": [],
            "embedding_calls": [],
            "script_error": None,
            "_lock": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.embedding_calls, self._batches = [], Batches(1)  # not in the first release's pickles
        self.__dict__.update(state, _lock=threading.Lock(), _script=replace(state["_script"]))

    def __repr__(self) -> str:
        return f"<Simulator: {self.call_count} call(s) answered, {self.remaining} step(s) left>"

    async def _aanswer(self, pending: _Pending | list[ReplyAction]) -> list[ReplyAction]:
        if not isinstance(pending, _Pending):
            return pending
        try:
            step = self._take(pending)
            return _play(pending, await step if inspect.isawaitable(step) else step)
        except Exception as error:
            return self._report(pending, error)

    def _answer(self, pending: _Pending | list[ReplyAction]) -> list[ReplyAction]:
        if not isinstance(pending, _Pending):
            return pending
        try:
            return _play(pending, self._take(pending))
        except Exception as error:
            return self._report(pending, error)

    def _receive(self, request: httpx.Request) -> _Pending | Submission | list[ReplyAction]:
        with self._lock:
            self._keep(self.requests, request)
            about_batches = self._batches.receive(request)
        return about_batches or self._route(request)

    def _unpack(
        self, request: httpx.Request, batch: Submission
    ) -> Iterator[_Pending | list[ReplyAction]]:
        """Receive each request of a batch as a live call with the batch's headers."""
        origin, headers = f"{request.url.scheme}://{request.url.host}", dict(request.headers)
        for path, body in batch.calls:
            yield self._route(
                httpx.Request(
                    "POST",
                    origin + path,
                    headers=headers,
                    content=to_bytes(body),
                    extensions=request.extensions,
                )
            )

    def _route(self, request: httpx.Request) -> _Pending | list[ReplyAction]:
        vendor, route = _find_service(request)
        if route is None:
            return rejected(vendor, Rejection(404, f"Not found: {request.method} at this path"))
        try:
            if route.action == "models":
                return self._catalogue(vendor, route, request)
            asked, call = self._read(vendor, route, request)
        except RefusedError as refusal:
            return rejected(vendor, refusal.rejection)
        if route.action == "count":
            return answered(vendor.count(input_tokens(call)))
        if route.action == "embed":
            return self._embed(_Pending(request, vendor, asked, call))
        return _Pending(request, vendor, asked, call)

    def _embed(self, pending: _Pending) -> list[ReplyAction]:
        with self._lock:
            self._keep(self.embedding_calls, pending.call)
            pending.number = len(self.embedding_calls)
            failure = self._script.take_failure()
        return _play(pending, failure or Step())

    def _take(self, pending: _Pending) -> object:
        with self._lock:
            step = self._script.take(pending.call)
            pending.number = self._script.taken
            self._keep(self.calls, pending.call)
        return step(pending.call) if callable(step) else step

    def _report(self, pending: _Pending, error: Exception) -> list[ReplyAction]:
        """Raise a script's or a step function's error. A remote caller gets a 400 instead."""
        if isinstance(error, httpx.TransportError):  # a step function chose this fault
            raise error
        self.script_error = self.script_error or error
        if not _is_remote(pending.request):
            raise error
        return rejected(pending.vendor, Rejection(400, f"{type(error).__name__}: {error}"))

    def _read(
        self, vendor: Vendor, route: Route, request: httpx.Request
    ) -> tuple[Asked, ReceivedCall]:
        try:
            body = json.loads(request.content)
            # The model is checked before the body, which `ready()` relies on at a cloud.
            if isinstance(named := route.model or body.get("model"), str):
                self._require_model(vendor, named)
            body = vendor.unwrapped(route, body)
            if self._strict:
                vendor.check(route, request.headers, body)
            asked = vendor.read(route, body)
            call = received(vendor.wire_format, asked, body)
        except RefusedError:
            raise
        except Exception as error:  # a malformed body raises lookup and type errors
            why = f"{error}: Field required" if isinstance(error, KeyError) else error
            reject(f"The request body is not valid: {why}")
        if not asked.messages:
            reject("The request has no messages.")
        return asked, call

    def _catalogue(self, vendor: Vendor, route: Route, request: httpx.Request) -> list[ReplyAction]:
        if route.model is not None:
            self._require_model(vendor, route.model)
            return answered(vendor.model(route.model))
        if self._models is None and request.headers.get("user-agent") == "stackllm":
            # Any model is known, which no list can say. ready() accepts a single entry instead.
            return answered(vendor.model(_ANY_MODEL))
        names = [_ANY_MODEL] if self._models is None else self._models
        return answered(vendor.listing(names))

    def _require_model(self, vendor: Vendor, model: str) -> None:
        if self._models is not None and model not in self._models:
            raise RefusedError(vendor.unknown_model(model))

    def _keep(self, history: list[Any], entry: object) -> None:
        history.append(entry)
        del history[: -(_KEPT + len(self._script.once))]


@contextlib.contextmanager
def serve(simulator: Simulator, port: int = 0) -> Iterator[str]:
    """Serve on loopback from a thread, and give the base URL. Port 0 takes a free one.

    A `ScriptError` can't cross a socket: the client gets a 400, and leaving the block raises it.
    """
    if not isinstance(simulator, Simulator):
        raise TypeError(f"serve takes a Simulator, not {type(simulator).__name__}")
    if not 0 <= port <= 65535:
        raise ValueError(f"a port is a number from 0 to 65535, not {port}")
    earlier = simulator.script_error
    with listening(simulator, port) as url:
        yield url
    if simulator.script_error not in (None, earlier):
        raise simulator.script_error


def _play(pending: _Pending, given: object) -> list[ReplyAction]:
    step = as_step(given)
    if step.fault is not None and step.retry_after is not None:
        pending.request.extensions[RETRY_AFTER] = step.retry_after
        if step.retry_after == 0:
            # The header outranks a wait in the message. Over HTTP, clients take 0 for "not given".
            soon = "1" if _is_remote(pending.request) else "0"
            step = replace(step, headers={"retry-after-ms": soon, **step.headers})
    return play(pending.vendor, pending.asked, pending.call, step, pending.number)


def _is_remote(request: httpx.Request) -> bool:
    """Whether errors must be HTTP replies: on a socket, or for an SDK, which retries exceptions."""
    is_sdk = "x-stainless-retry-count" in request.headers or "x-goog-api-client" in request.headers
    return is_sdk or SERVED in request.extensions


def _find_service(request: httpx.Request) -> tuple[Vendor, Route | None]:
    """The service and its route. For an unknown path, no route and a service to word the 404."""
    for service in _SERVICES:
        if route := service.route(request):
            return service, route
    return _ANTHROPIC, None
