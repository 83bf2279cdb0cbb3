"""One measurement, in a process of its own. It prints JSON; times are in milliseconds."""

import asyncio
import gc
import json
import os
import socket
import sys
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from . import production
from .clients import CONTESTANTS, stackllm_arguments
from .processes import peak_mib
from .workloads import MODEL, WORKLOADS, Workload

_Wave = Callable[[], Awaitable[object]]
_GROWTHS = {
    "History, 201 to 2,001 messages": (Workload(turns=100), "turns"),
    "Deltas, 1,000 to 10,000": (Workload(deltas=1000), "deltas"),
    "One event, 1 to 10 MB": (Workload(deltas=1, piece=1_000_000), "piece"),
    "Concurrency, 100 to 1,000": (Workload(concurrency=100, delay_ms=200), "concurrency"),
}


def _wave(name: str, url: str, work: Workload) -> _Wave:
    """Makes `work.concurrency` calls at once, and checks every reply."""
    call = CONTESTANTS[name].build(url + work.path, work)

    async def checked() -> None:
        if len(text := await call()) != work.reply_length:
            raise AssertionError(f"{name} got the wrong reply: {text[:80]!r}")

    if work.concurrency == 1:
        return checked
    return lambda: asyncio.gather(*(checked() for _ in range(work.concurrency)))


async def _cpu(wave: _Wave, seconds: float) -> float:
    """The CPU time of one wave, in all threads: the best of three spells, after a warm-up."""
    await wave()
    spells = []
    for _ in range(3):
        count, start = 0, time.process_time()
        while not count or time.process_time() - start < seconds / 3:
            await wave()
            count += 1
        await asyncio.sleep(0.005)  # for work that a client puts off until after the call
        spells.append((time.process_time() - start) / count)
    return min(spells) * 1000


async def compare(name: str, url: str, seconds: str, setup: str) -> dict[str, float]:
    """`setup` is "bare" or "production". Each gets a process, since litellm's is process-wide."""
    in_production = setup == "production"
    CONTESTANTS[name].build(url, Workload())
    figures = {"start": time.process_time() * 1000}
    for title, work in WORKLOADS.items():
        if work.production != in_production:
            continue
        if work.concurrency == 1:
            figures[title] = await _cpu(_wave(name, url, work), float(seconds))
        elif not CONTESTANTS[name].sync:
            wave, start = _wave(name, url, work), time.perf_counter()
            await wave()
            await wave()
            figures[title] = (time.perf_counter() - start) * 1000
    if in_production and CONTESTANTS[name].traced and not production.spans_ended:
        raise AssertionError(f"{name} recorded no span")
    return figures


async def growth(name: str, url: str, seconds: str, rounds: str) -> dict[str, list[float]]:
    """By how many times the CPU time and the peak memory grow, for ten times the work."""

    async def peak(wave: _Wave) -> int:
        tracemalloc.start()
        await wave()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    figures = {}
    for title, (work, field) in _GROWTHS.items():
        small = _wave(name, url, work)
        large = _wave(name, url, replace(work, **{field: 10 * getattr(work, field)}))
        spell = 0 if work.delay_ms else float(seconds) / 2
        # In turns, or a change in the machine's speed would pass for growth.
        pairs = [(await _cpu(small, spell), await _cpu(large, spell)) for _ in range(int(rounds))]
        least_small, least_large = map(min, zip(*pairs, strict=True))
        figures[title] = [least_large / least_small, await peak(large) / await peak(small)]
    return figures


async def memory(name: str, url: str, calls: str) -> dict[int, list[float]]:
    """Peak resident MiB and live heap blocks, after a tenth, a half and all of the calls."""
    wave, total, figures = _wave(name, url, Workload(concurrency=10)), int(calls), {}
    for made in range(10, total + 1, 10):
        await wave()
        if made in (total // 10, total // 2, total):
            gc.collect()
            figures[made] = [peak_mib(), sys.getallocatedblocks()]
    return figures


async def layers(seconds: str) -> dict[str, list[float]]:
    """What each layer adds, alone, to a call that is answered at once without HTTP."""
    import stackllm
    from stackllm import middleware
    from stackllm.testing import Simulator

    provider = stackllm.Anthropic(MODEL, api_key="benchmark", transport=Simulator("Fine."))
    ready = await stackllm.Client(provider).complete(**stackllm_arguments(Workload()))

    async def answer(request: stackllm.Request, call_next: stackllm.Handler) -> stackllm.Response:
        return ready

    async def cost(stack: list[stackllm.Layer], work: Workload) -> float:
        client, arguments = stackllm.Client(provider, layers=stack), stackllm_arguments(work)
        return await _cpu(lambda: client.complete(**arguments), float(seconds))

    def clock() -> str:
        """Tell the time."""
        return "Noon."

    recording = middleware.default_layers(**production.telemetry())
    subjects: dict[str, stackllm.Layer] = {
        **{f"`{type(layer).__name__}`": layer for layer in middleware.default_layers()},
        "`CallSpan`, recording": recording[0],
        "`Tracing`, recording": recording[-1],
        "`Logging`, disabled": middleware.Logging(),
        "`Timeout`": middleware.Timeout(60),
        "`ToolLoop`": middleware.ToolLoop([clock]),
        "`Fallback`": middleware.Fallback(provider.replace(model="backup")),
        "`Reask`": middleware.Reask(),
        "`Cache`, a hit, encoding included": middleware.Cache(),
        "`CircuitBreaker`": middleware.CircuitBreaker(),
        "`Compact`, under its limit": middleware.Compact(10**6),
        "`Balance`": middleware.Balance(provider, provider.replace(api_key="second")),
        "`Cost`": middleware.Cost(),
        "`Budget` in dollars, in memory": middleware.Budget(usd=10**6),
        "`RateLimit` on tokens, in memory": middleware.RateLimit(tokens_per_minute=10**15),
    }
    return {
        title: [
            await cost([layer, answer], work) - await cost([answer], work)
            for work in (WORKLOADS["short"], WORKLOADS["history"])
        ]
        for title, layer in subjects.items()
    }


async def version(package: str) -> str:
    from importlib import metadata

    return metadata.version(package)


def _loopback_only(host: Any, *more: Any, resolve: Any = socket.getaddrinfo, **options: Any) -> Any:
    """Ends the process, since a client that looks something up would swallow an exception."""
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"a client tried to reach {host!r}; find its offline setting", file=sys.stderr)
        os._exit(1)
    return resolve(host, *more, **options)


if __name__ == "__main__":
    socket.getaddrinfo = _loopback_only
    jobs: dict[str, Any] = {job.__name__: job for job in (compare, growth, memory, layers, version)}
    print(json.dumps(asyncio.run(jobs[sys.argv[1]](*sys.argv[2:]))))
