"""What a turn costs as one tool loop grows to 2,000 turns: CPU time, request size and memory.

Run it with `python -m benchmarks.long_loop`. The model answers at once, in this process. The loop
is streamed, with `Compact`, `Cost` and `on_turn`. Without `Compact` each request holds the whole
history, so no client's turns could stay flat.
"""

import asyncio
import itertools
import json
import statistics
import time

import httpx

from stackllm import Client, OpenAI
from stackllm.middleware import Compact, Cost, Price, ToolLoop, default_layers

from .processes import peak_mib

TURNS, ROW, ROUNDS = 2000, 500, 5


async def read(page: int) -> str:
    """Read a page."""
    return f"Page {page}. " + "word " * 200


def reply(turn: int) -> httpx.Response:
    function = {"name": "read", "arguments": json.dumps({"page": turn})}
    calls = [{"index": 0, "id": f"call_{turn}", "type": "function", "function": function}]
    delta, finish = (
        ({"tool_calls": calls}, "tool_calls") if turn < TURNS else ({"content": "Done."}, "stop")
    )
    chunk = {
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 10},
    }
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    return httpx.Response(200, content=body, headers={"content-type": "text/event-stream"})


async def run() -> list[tuple[float, int, float]]:
    """At each request: the CPU time so far, the request's size, and peak memory."""
    samples: list[tuple[float, int, float]] = []

    def model(request: httpx.Request) -> httpx.Response:
        samples.append((time.process_time(), len(request.content), peak_mib()))
        return reply(len(samples) - 1)

    async def save(new_messages: object, request: object) -> None:
        pass

    layers = (
        default_layers()
        .add(ToolLoop([read], max_turns=TURNS + 1, on_turn=save))
        .add(Compact(20_000))
        .add(Cost({"m": Price(input=1, output=1)}))
    )
    client = Client(OpenAI("m", transport=httpx.MockTransport(model)), layers=layers)
    async with client, client.stream("Read every page.") as stream:
        async for _ in stream:
            pass
    assert len(stream.new_messages) == 2 * TURNS + 1
    return samples


async def main() -> None:
    rounds = [await run() for _ in range(ROUNDS)]
    print("| Turns | CPU per turn | Largest request | Peak memory |\n| --- | --: | --: | --: |")
    for start in range(0, TURNS, ROW):
        rows = [samples[start : start + ROW + 1] for samples in rounds]
        cpu = min(statistics.median(b[0] - a[0] for a, b in itertools.pairwise(x)) for x in rows)
        size = max(size for _, size, _ in rows[0]) / 1000
        turns, memory = f"{start + 1}-{start + ROW}", rows[0][-1][2]
        print(f"| {turns} | {cpu * 1000:.2f} ms | {size:.0f} kB | {memory:.0f} MiB |")


if __name__ == "__main__":
    asyncio.run(main())
