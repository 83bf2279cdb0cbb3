"""What bulk jobs, the command line's files and a long list of embeddings cost in CPU and memory.

Run it with `python -m benchmarks.bulk [PART...]`. Each part has a process of its own, so that its
peak memory is its own, and a model in that process that answers at once.
"""

import asyncio
import base64
import json
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Generator
from pathlib import Path

import httpx

from stackllm import Anthropic, Client, Embedder, OpenAI, OpenAIEmbeddings, Response, SyncClient

from .processes import peak_mib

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
CLIENT = Client(PROVIDER)


async def print_memory(checkpoint: Path) -> None:
    rows, done = ((id, PROMPT) for id in range(100_000)), 0
    async for _, outcome in Client(PROVIDER).bulk(rows, checkpoint=checkpoint):
        done += isinstance(outcome, Response)
        if done in (10_000, 100_000):
            print(f"peak memory after {done:,} rows: {peak_mib():.1f} MiB", flush=True)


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
    print(f"a batch of {done:,} rows: {cpu:.2f} ms a row, peak memory {peak_mib():.0f} MiB")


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


async def print_cpu(folder: Path) -> None:
    for client in (Client(PROVIDER), SyncClient(PROVIDER)):
        name = type(client).__name__
        plain = min([await cpu_per_row(client, None) for _ in range(3)])
        stored = min([await cpu_per_row(client, folder / f"{name}{n}.db") for n in range(3)])
        print(f"{name}: map {plain:.2f} ms a row, bulk {stored:.2f}", flush=True)


def print_file_memory(folder: Path, suffix: str) -> None:
    """The command on a small file and then a large one, each row with 1 KB of its own text."""
    from stackllm.cli import main

    peaks = {}
    for size in (5_000, 50_000):
        with (rows := folder / f"{size}{suffix}").open("w") as file:
            file.write("id,text\n" if suffix == ".csv" else "")
            for id in range(size):
                text = f"{id} " + "word " * 200
                row = f"{id},{text}" if suffix == ".csv" else json.dumps({"id": id, "text": text})
                file.write(f"{row}\n")
        files = [str(rows), "-o", str(folder / f"out{size}{suffix}")]
        assert main(["bulk", *files, "--client", "benchmarks.bulk:CLIENT", "-p", "{text}"]) == 0
        peaks[size] = peak_mib()
        print(f"{size:,} rows of {suffix}: peak memory {peaks[size]:.1f} MiB", flush=True)
    print(f"each further row: {(peaks[50_000] - peaks[5_000]) * 2**20 / 45_000:.0f} bytes")


async def print_embedding_memory(size: int = 100_000, width: int = 1536) -> None:
    item = json.dumps({"embedding": base64.b64encode(struct.pack("<f", 0.1) * width).decode()})

    async def embed(request: httpx.Request) -> httpx.Response:
        await asyncio.sleep(0)  # so that several batches are in flight
        items = ",".join([item] * len(json.loads(request.content)["input"]))
        return httpx.Response(200, text=f'{{"data":[{items}]}}')

    provider = OpenAIEmbeddings("m", api_key="unused", transport=httpx.MockTransport(embed))
    result = await Embedder(provider).embed(f"{id} {PROMPT}" for id in range(size))
    assert sum(len(vector) == width for vector in result.vectors) == size
    print(f"{size:,} embeddings of {width:,} dimensions: peak memory {peak_mib():.0f} MiB")


PARTS = {
    "cpu": lambda folder: asyncio.run(print_cpu(folder)),
    "live": lambda folder: asyncio.run(print_memory(folder / "live.db")),
    "batch": lambda folder: asyncio.run(print_batch_costs(folder / "batched.db")),
    "csv": lambda folder: print_file_memory(folder, ".csv"),
    "jsonl": lambda folder: print_file_memory(folder, ".jsonl"),
    "embeddings": lambda folder: asyncio.run(print_embedding_memory()),
}

if __name__ == "__main__":
    if len(names := sys.argv[1:] or [*PARTS]) == 1:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[names[0]](Path(temporary))
    else:
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks.bulk", name], check=True)
