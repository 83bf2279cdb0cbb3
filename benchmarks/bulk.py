"""What a checkpoint costs: CPU per row against `map()`, and peak memory as the job grows.

Run it with `python -m benchmarks.bulk`. The model answers at once, in this process.
"""

import asyncio
import resource
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

import httpx

from stackllm import Client, OpenAI, Response, SyncClient

REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "positive"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 20, "completion_tokens": 1},
}
PROVIDER = OpenAI("m", transport=httpx.MockTransport(lambda _: httpx.Response(200, json=REPLY)))
PROMPT = "Positive or negative? It arrived early, and it works."


async def print_memory(checkpoint: Path) -> None:
    rows, done = ((id, PROMPT) for id in range(100_000)), 0
    async for _, outcome in Client(PROVIDER).bulk(rows, checkpoint=checkpoint):
        done += isinstance(outcome, Response)
        if done in (10_000, 100_000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"peak memory after {done:,} rows: {peak:.1f} MiB", flush=True)


async def cpu_per_row(client: Client | SyncClient, checkpoint: Path | None) -> float:
    """In milliseconds, for `bulk()` if there is a checkpoint and otherwise for `map()`."""
    prompts, start = [PROMPT] * 1000, time.process_time()
    job = (
        client.bulk(enumerate(prompts), checkpoint=checkpoint)
        if checkpoint
        else client.map(prompts, concurrency=16)
    )
    done = sum(1 for _ in job) if isinstance(job, Generator) else sum([1 async for _ in job])
    return (time.process_time() - start) * 1000 / done


async def main(folder: Path) -> None:
    for client in (Client(PROVIDER), SyncClient(PROVIDER)):
        name = type(client).__name__
        plain = min([await cpu_per_row(client, None) for _ in range(3)])
        stored = min([await cpu_per_row(client, folder / f"{name}{n}.db") for n in range(3)])
        print(f"{name}: map {plain:.2f} ms a row, bulk {stored:.2f}", flush=True)
    await print_memory(folder / "large.db")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
