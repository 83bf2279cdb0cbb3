"""Print the processor time that `CallSpan` and `Tracing` together add to a call."""

import asyncio
import time
from functools import partial

from stackllm import AssistantMessage, OpenAI, Request, Response, TextDelta, Tokens
from stackllm.middleware import CallSpan, Tracing

RESPONSE = Response(message=AssistantMessage(content="Hi."), tokens=Tokens(3, 4), model="m")


async def discard(event):
    pass


async def answer(request, chunks=0):
    for _ in range(chunks):
        await request.on_event(TextDelta("Hi."))
    return RESPONSE


async def microseconds(handler, calls):
    request = Request(OpenAI("m"), "Hi", on_event=discard)
    rounds = []
    for _ in range(9):
        started = time.process_time()
        for _ in range(calls):
            await handler(request)
        rounds.append(time.process_time() - started)
    return min(rounds) / calls * 1e6


async def report(label, tracer_provider=None, meter_provider=None, chunks=0):
    bare = partial(answer, chunks=chunks)
    tracing = Tracing(tracer_provider=tracer_provider, meter_provider=meter_provider)
    traced = partial(
        CallSpan(tracer_provider=tracer_provider), call_next=partial(tracing, call_next=bare)
    )
    calls = 2000 // (1 + chunks)
    print(f"{await microseconds(traced, calls) - await microseconds(bare, calls):7.1f} us  {label}")


async def main():
    await report("OpenTelemetry isn't imported")

    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider, sampling

    await report("it is imported, and no provider is set")
    await report("the call isn't sampled", TracerProvider(sampling.ALWAYS_OFF))
    await report("spans", TracerProvider())
    for chunks in (0, 100):
        providers = TracerProvider(), MeterProvider([InMemoryMetricReader()])
        await report(f"spans and metrics, {chunks} chunks", *providers, chunks)


if __name__ == "__main__":
    asyncio.run(main())
