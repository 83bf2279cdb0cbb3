import asyncio
import contextlib
import itertools
import pickle
import time

import pytest

from stackllm import (
    AssistantMessage,
    Defer,
    Deny,
    Gemini,
    OpenAI,
    ProviderError,
    Request,
    Response,
    StackLLMError,
    UserMessage,
    middleware,
)
from stackllm.middleware import Fallback, Retry, Timeout, ToolLoop, map_text
from stackllm.testing import LayerContractError, Simulator, check_layer
from tests.testing.vendors import weather

CANNED = Response(message=AssistantMessage(content="Sorry."))
CONFIGURED = {
    "Balance": lambda: middleware.Balance(*[OpenAI(m, transport=Simulator()) for m in "ab"]),
    "Budget": lambda: middleware.Budget(tokens=10**6),
    "Compact": lambda: middleware.Compact(1000),
    "Fallback": lambda: Fallback(OpenAI("backup", transport=Simulator()), timeout=60),
    "RateLimit": lambda: middleware.RateLimit(
        requests_per_minute=1000, tokens_per_minute=10**6, max_concurrency=2
    ),
    "Timeout": lambda: Timeout(60),
    "ToolLoop": lambda: ToolLoop([weather]),
}
BUILT_IN = [
    n for n in middleware.__all__ if isinstance(getattr(getattr(middleware, n), "place", 0), str)
]


def test_the_built_in_layers_are_found():
    assert {"Budget", "Cache", "CallSpan", "Retry", *CONFIGURED} <= set(BUILT_IN)


@pytest.mark.parametrize("provider", [None, OpenAI("gpt-5"), Gemini("gemini-3-pro")], ids=repr)
@pytest.mark.parametrize("name", BUILT_IN)
async def test_every_built_in_layer_passes(name, provider):
    await check_layer(CONFIGURED.get(name, getattr(middleware, name)), provider=provider)


@pytest.mark.parametrize("name", ["CallSpan", "Tracing"])
async def test_the_tracing_layers_pass_while_recording(name, spans):
    await check_layer(lambda: getattr(middleware, name)(content=True))
    assert spans


async def test_compact_passes_while_it_cuts_and_summarises():
    compact = middleware.Compact(500, OpenAI("small", transport=Simulator()))
    old = [UserMessage(content="Hi"), AssistantMessage(content="word " * 500)]

    async def with_a_long_history(request, call_next):
        return await compact(request.replace(messages=[*old, *request.messages]), call_next)

    async def summarised_by_script(request, call_next):
        async def inner(asked):
            return CANNED if asked.provider is compact.summarizer else await call_next(asked)

        return await with_a_long_history(request, inner)

    await check_layer(lambda: summarised_by_script)


@pytest.mark.parametrize("verdict", [True, Deny("No."), Defer()])
async def test_a_tool_loop_passes_whatever_becomes_of_its_calls(verdict):
    async def look_up(topic: str) -> str:
        raise KeyError(topic)

    async def owning_the_tool(request, call_next):
        loop = ToolLoop([look_up], approve=lambda *_: verdict, on_error=lambda *_: "It failed.")
        return await loop(request.replace(tools=()), call_next)

    # A loop streams every turn's text, but the rule expects the last turn's alone.
    await check_layer(lambda: owning_the_tool, skip=() if verdict == Defer() else ["streaming"])


async def test_an_unlimited_rate_limit_passes():
    await check_layer(middleware.RateLimit)


async def shouts(request, call_next):
    return await map_text(request, call_next, str.upper)


async def answers_by_itself(request, call_next):
    return CANNED


async def rewrites_the_prompt(request, call_next):
    return await call_next(request.replace(messages=f"Politely: {request.messages[-1].text}"))


async def translates_errors(request, call_next):
    try:
        return await call_next(request)
    except StackLLMError as error:
        raise RuntimeError("the assistant is away") from error


async def runs_in_a_task(request, call_next):
    return await asyncio.create_task(call_next(request))


class Measures:
    def __init__(self):
        self.count = itertools.count()
        self.lock = asyncio.Lock()

    async def __call__(self, request, call_next):
        async with self.lock:
            response = await call_next(request)
        return response.replace(metadata={"number": next(self.count), "at": time.perf_counter()})


@pytest.mark.parametrize(
    "layer",
    [shouts, answers_by_itself, rewrites_the_prompt, translates_errors, runs_in_a_task, Measures],
)
async def test_sound_layers_pass(layer):
    await check_layer(layer if isinstance(layer, type) else lambda: layer)


async def forgets_to_return(request, call_next):
    await call_next(request)


async def crashes(request, call_next):
    request.attempt = 1


async def builds_a_new_request(request, call_next):
    given = (request.provider, request.messages, request.tools, request.config)
    return await call_next(Request(*given, on_event=request.on_event))


async def drops_the_sink(request, call_next):
    return await call_next(request.replace(on_event=None))


async def rewrites_only_the_response(request, call_next):
    response = await call_next(request)
    return response.replace(message=response.message.replace(content=response.text.upper()))


async def passes_only_text(request, call_next):
    async def sink(event):
        if event.type == "text_delta":
            await request.on_event(event)

    return await call_next(request.replace(on_event=request.on_event and sink))


async def takes_every_event_for_text(request, call_next):
    async def sink(event):
        len(event.text)
        await request.on_event(event)

    return await call_next(request.replace(on_event=request.on_event and sink))


async def holds_events_back(request, call_next):
    held = []

    async def hold(event):
        held.append(event)

    response = await call_next(request.replace(on_event=request.on_event and hold))
    for event in held:
        await request.on_event(event)
    return response


async def retries_mid_stream(request, call_next):
    try:
        return await call_next(request)
    except ProviderError:
        return await call_next(request)


async def hides_errors(request, call_next):
    try:
        return await call_next(request)
    except StackLLMError:
        return CANNED


async def loses_the_cause(request, call_next):
    try:
        return await call_next(request)
    except StackLLMError:
        raise RuntimeError("failed") from None


async def wraps_every_exception(request, call_next):
    try:
        return await call_next(request)
    except Exception as error:
        raise StackLLMError("failed") from error


async def swallows_the_sinks_errors(request, call_next):
    async def sink(event):
        with contextlib.suppress(Exception):
            await request.on_event(event)

    return await call_next(request.replace(on_event=request.on_event and sink))


async def swallows_cancellation(request, call_next):
    try:
        return await call_next(request)
    except asyncio.CancelledError:
        return CANNED


async def retries_cancellation(request, call_next):
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            return await call_next(request)


async def abandons_the_call(request, call_next):
    return await asyncio.shield(call_next(request))


async def mutates_a_tool(request, call_next):
    request.tools[0].parameters["additionalProperties"] = False
    return await call_next(request)


async def mutates_the_wire(request, call_next):
    request.wire.headers["x-team"] = "search"
    return await call_next(request)


async def mutates_the_response(request, call_next):
    response = await call_next(request)
    response.metadata["seen"] = True
    return response


class KeepsTheSink:
    async def __call__(self, request, call_next):
        self.sink = request.on_event
        return await call_next(request.replace(on_event=self.sink and self.forward))

    async def forward(self, event):
        await self.sink(event)


class KeepsTheRequest:
    async def __call__(self, request, call_next):
        self.request = request
        response = await call_next(request)
        return response.replace(metadata={"asked": self.request.messages[-1].text})


class LeaksPermits:
    releases_after = ()

    def __init__(self):
        self.permits = asyncio.Semaphore(10)

    async def __call__(self, request, call_next):
        await self.permits.acquire()
        try:
            response = await call_next(request)
        except self.releases_after:
            self.permits.release()
            raise
        self.permits.release()
        return response


class LeaksPermitsWhenCancelled(LeaksPermits):
    releases_after = Exception


@pytest.mark.parametrize(
    ("layer", "rule", "seen"),
    [
        (forgets_to_return, "response", "returned NoneType"),
        (crashes, "response", "FrozenInstanceError"),
        (builds_a_new_request, "context", "context didn't reach"),
        (drops_the_sink, "streaming", "the sink got the text ''"),
        (rewrites_only_the_response, "streaming", "but the response has 'ONE"),
        (passes_only_text, "streaming", "tool_call_end"),
        (takes_every_event_for_text, "streaming", "AttributeError"),
        (holds_events_back, "liveness", "until the reply was over"),
        (retries_mid_stream, "no-repeat", "after the sink had seen output"),
        (hides_errors, "errors", "hid a provider's error"),
        (loses_the_cause, "errors", "came out as RuntimeError"),
        (wraps_every_exception, "errors", "from an inner layer"),
        (swallows_the_sinks_errors, "errors", "from the caller's sink"),
        (swallows_cancellation, "cancellation", "swallowed"),
        (retries_cancellation, "cancellation", "called again"),
        (abandons_the_call, "cancellation", "went on after"),
        (KeepsTheSink, "concurrency", "one's events was"),
        (KeepsTheRequest, "concurrency", "metadata['asked']"),
        (mutates_a_tool, "no-mutation", "request.tools"),
        (mutates_the_wire, "no-mutation", "request.wire"),
        (mutates_the_response, "no-mutation", "response.metadata"),
    ],
)
async def test_a_broken_layer_is_told_which_rule(layer, rule, seen):
    before = asyncio.all_tasks()
    with pytest.raises(LayerContractError, match=f"^{layer.__name__} breaks") as raised:
        await check_layer(layer if isinstance(layer, type) else lambda: layer)
    assert seen in raised.value.broken[rule]
    assert f"\n- {rule}: " in str(pickle.loads(pickle.dumps(raised.value)))
    assert asyncio.all_tasks() <= before


@pytest.mark.parametrize(
    ("layer", "rule"), [(LeaksPermits, "errors"), (LeaksPermitsWhenCancelled, "cancellation")]
)
async def test_a_hang_is_reported(layer, rule):
    with pytest.raises(LayerContractError, match=f"- {rule}: .*lock.*didn't end within 0.5 s"):
        await check_layer(layer, timeout=0.5)


async def test_a_rule_can_be_skipped():
    await check_layer(lambda: holds_events_back, skip=["liveness"])
    with pytest.raises(ValueError, match="no rule 'lively'; the rules are response, "):
        await check_layer(Retry, skip=["lively"])


async def test_a_layers_own_provider_is_never_called():
    own = Simulator()

    async def reroutes(request, call_next):
        return await call_next(request.route(OpenAI("other", transport=own)))

    await check_layer(lambda: reroutes, skip=["context"])
    assert own.requests == []


async def test_every_layer_made_is_closed():
    open_layers = set()

    class Holds(Measures):
        def __init__(self):
            super().__init__()
            open_layers.add(self)

        async def aclose(self):
            open_layers.remove(self)

    await check_layer(Holds)
    assert not open_layers


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (shouts, "function of no arguments"),
        (Retry(), "function of no arguments"),
        (lambda: lambda request, call_next: None, "isn't async"),
    ],
)
async def test_what_is_no_factory_of_layers_is_refused(given, message):
    with pytest.raises(TypeError, match=message):
        await check_layer(given)
