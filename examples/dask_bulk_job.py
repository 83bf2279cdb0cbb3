"""A bulk job on a local Dask cluster, whose workers all keep to one limit in Redis.

    python examples/dask_bulk_job.py [redis://127.0.0.1:6379 [folder for checkpoints]]

Each shard has a checkpoint. When Dask reruns a dead worker's task, or you run the script again with
the same folder, finished rows aren't paid for twice.

Given no URL, it starts a redis-server of its own. The model is simulated. To use the real one, drop
`transport=` and set ANTHROPIC_API_KEY on the workers.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import distributed

from stackllm import Anthropic, Client, Response
from stackllm.middleware import RateLimit, default_layers
from stackllm.testing import Simulator, forever, say

REVIEWS = [f"Review {number}: it arrived early, and it works." for number in range(60)]


def classify(client: Client, reviews: dict[int, str], checkpoint: Path) -> dict[int, str]:
    """Runs on a worker, with a pickled copy of the client."""

    async def run() -> dict[int, str]:
        job = client.bulk(reviews, checkpoint=checkpoint, system="Positive or negative? One word.")
        async with client:
            return {
                id: outcome.text if isinstance(outcome, Response) else type(outcome).__name__
                async for id, outcome in job
            }

    labels = asyncio.run(run())
    print(f"process {os.getpid()} labelled {len(labels)} reviews")
    return labels


def main(url: str, folder: Path) -> None:
    model = Simulator(forever(say("positive").delayed(0.02)))
    provider = Anthropic("claude-haiku-4-5", transport=model)
    limit = RateLimit(requests_per_minute=500, max_concurrency=4, store=url)
    client = Client(provider, layers=default_layers().replace(limit), config={"max_tokens": 5})

    shards = [dict(list(enumerate(REVIEWS))[first::4]) for first in range(4)]
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as dask,
    ):
        jobs = [
            dask.submit(classify, client, shard, folder / f"shard-{number}.db")
            for number, shard in enumerate(shards)
        ]
        labels = [label for shard in dask.gather(jobs) for label in shard.values()]

    print(dict(Counter(labels)))
    print("left of the shared limit:", asyncio.run(limit.remaining(provider)))


@contextmanager
def own_redis() -> Iterator[str]:
    if not shutil.which("redis-server"):
        sys.exit("redis-server isn't on PATH; install it, or pass the URL of a running one")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if not any("Ready to accept connections" in line for line in server.stdout or ()):
                sys.exit(f"redis-server didn't start on port {port}")
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.terminate()


if __name__ == "__main__":
    with (
        nullcontext(sys.argv[1]) if sys.argv[1:] else own_redis() as redis_url,
        nullcontext(sys.argv[2]) if sys.argv[2:] else tempfile.TemporaryDirectory() as checkpoints,
    ):
        main(redis_url, Path(checkpoints))
