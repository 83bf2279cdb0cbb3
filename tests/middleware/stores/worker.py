"""A process that makes calls under a shared limit, and prints a line for each one that is sent.

python -m tests.middleware.stores.worker burst|hang URL
"""

import asyncio
import sys

from stackllm import Clock
from stackllm.middleware import Budget, RateLimit
from stackllm.testing import Simulator, forever, say
from tests.middleware.stores.support import client_with, flat_estimate

LEASE = 1.5


class Steered(Clock):
    """Stands at the time that the test last sent, the same in every process."""

    now = 0.0

    def time(self):
        return self.now

    async def sleep(self, seconds):
        await asyncio.sleep(0.01)


def leased_layers(url):
    settings = {"store": url, "lease": LEASE, "estimate": flat_estimate}
    return RateLimit(max_concurrency=1, **settings), Budget(tokens=1000, **settings)


async def burst(url):
    """Eight calls at once, each reserving 400 tokens and using 320."""
    clock = Steered()

    def respond(call):
        print("sent", flush=True)
        return say("Hi.").with_usage(300, 20).delayed(0.01)

    async def follow_the_time():
        while line := await asyncio.to_thread(sys.stdin.readline):
            clock.now = float(line)

    limit = RateLimit(tokens_per_minute=2000, estimate=flat_estimate, store=url, clock=clock)
    async with client_with(Simulator(forever(respond)), limit) as client:
        print("ready", flush=True)
        clock.now = float(sys.stdin.readline())
        await asyncio.gather(follow_the_time(), *(client.complete("Hi") for _ in range(8)))


async def hang(url):
    async def respond(call):
        print("sent", flush=True)
        await asyncio.sleep(100)

    await client_with(Simulator(respond), *leased_layers(url)).complete("Hi")


if __name__ == "__main__":
    asyncio.run({"burst": burst, "hang": hang}[sys.argv[1]](sys.argv[2]))
