"""What a bulk job costs: CPU per row against `map()`, and peak memory, live and batched.

Run it with `python -m benchmarks.bulk`. The model answers at once, in this process.
"""

import asyncio
import json
import re
import resource
import tempfile
import time
from collections.abc import AsyncIterator, Generator
from pathlib import Path

import httpx

from stackllm import Anthropic, Client, OpenAI, Response, SyncClient

REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "positive"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 20, "completion_tokens": 1},
}
MESSAGE = {
    "role": "assistant",
    "content": [{"type": "text", "text": "positive"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 20, "output_tokens": 1},
}
PROVIDER = OpenAI("m", transport=httpx.MockTransport(lambda _: httpx.Response(200, json=REPLY)))
PROMPT = "Positive or negative? It arrived early, and it works."


async def print_memory(checkpoint: Path) -> None:
    rows, done = ((id, PROMPT) for id in range(100_000)), 0
    async for _, outcome in Client(PROVIDER).bulk(rows, checkpoint=checkpoint):
        done += isinstance(outcome, Response)
        if done in (10_000, 100_000):
            print(f"peak memory after {done:,} rows: {peak_memory():.1f} MiB", flush=True)


class InstantBatches(httpx.AsyncBaseTransport):
    """Anthropic's batch API, keeping only the ids, so that the memory measured is the client's."""

    def __init__(self) -> None:
        self._batches: list[list[bytes]] = []

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if request.url.path.endswith("/results"):
            ids = self._batches[int(request.url.path.split("/")[-2])]
            return httpx.Response(200, content=self._results(ids))
        if request.method == "POST":
            self._batches.append(re.findall(rb'"custom_id":("\w+")', request.content))
            id = str(len(self._batches) - 1)
        else:
            id = request.url.path.split("/")[-1]
        return httpx.Response(200, json={"id": id, "processing_status": "ended"})

    async def _results(self, ids: list[bytes]) -> AsyncIterator[bytes]:
        result = json.dumps({"type": "succeeded", "message": MESSAGE}).encode()
        for id in ids:
            yield b'{"custom_id":%s,"result":%s}\n' % (id, result)


async def print_batch_costs(checkpoint: Path, size: int = 50_000) -> None:
    client, start = Client(Anthropic("m", transport=InstantBatches())), time.process_time()
    rows = ((id, PROMPT) for id in range(size))
    job = client.bulk(rows, checkpoint=checkpoint, batch=True, max_tokens=16)
    done = sum([isinstance(outcome, Response) async for _, outcome in job])
    cpu = (time.process_time() - start) * 1000 / done
    print(f"a batch of {done:,} rows: {cpu:.2f} ms a row, peak memory {peak_memory():.0f} MiB")


def peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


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
    await print_batch_costs(folder / "batched.db")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
