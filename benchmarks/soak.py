"""Mixed calls through the full stack, under faults and cancellations. Exits 1 on any problem."""

import argparse
import asyncio
import contextlib
import gc
import json
import logging
import os
import random
import stat
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from pydantic import BaseModel

import stackllm
from stackllm import middleware

from . import soak_stores as stores
from .processes import first_line, peak_mib, running, serving
from .soak_server import text_for

_CANCEL_RATE = 0.05
_REPEAT_RATE = 0.05
_DEADLINE_SECONDS = 60
_LEAST_ANSWERED = 0.75
"""Of the last tenth of the calls, or a stack that had stopped working would pass."""
# What the faults can cause. Any other error, typed or not, is ours.
_EXPECTED = (
    stackllm.UnavailableError,
    stackllm.RateLimitError,
    stackllm.InvalidResponseError,
    stackllm.CircuitOpenError,
    stackllm.StoreUnavailableError,
)
_Upset = Callable[[], Awaitable[object]]


class Answer(BaseModel):
    text: str


async def look_up(ticket: str) -> str:
    """Look a ticket up."""
    return text_for(ticket)


class _OpenSpans(SpanProcessor):
    started = ended = 0

    def on_start(self, *_: object, **__: object) -> None:
        self.started += 1

    def on_end(self, *_: object) -> None:
        self.ended += 1


class Soak:
    def __init__(self, options: argparse.Namespace, url: str, location: str | None) -> None:
        self.outcomes: dict[int, str] = {}
        self.problems: list[str] = []
        self._options = options
        self._unsettled: set[tuple[str, str]] = set()
        self._spans = _OpenSpans()
        self._latency = 0.1
        make = stackllm.fast_transport if options.transport == "fast" else stackllm.pooled_transport
        self._providers = stores.providers(url, transport=make(proxy=""), timeout=2)
        tracer = TracerProvider()
        tracer.add_span_processor(self._spans)
        store = stores.watched(location, self._unsettled)
        self._budget, self._limit = stores.limiters(store)
        self._metrics = InMemoryMetricReader()
        self._second_key = self._providers[0].replace(api_key="second")
        stack = middleware.default_layers(
            tracer_provider=tracer, meter_provider=MeterProvider([self._metrics])
        ).replace(self._limit)
        stack = stack.replace(middleware.Retry(backoff=lambda attempt: 0.01))
        for layer in (
            middleware.Logging(),
            middleware.Timeout(_DEADLINE_SECONDS),
            middleware.Fallback(self._providers[1].replace(model="gpt-5-mini")),
            middleware.Compact(10_000, store=store),
            middleware.Balance(self._providers[0], self._second_key),
            middleware.Reask(),
            middleware.Cache(store=store),
            middleware.CircuitBreaker(failures=20, cooldown=0.2),
            self._budget,
            middleware.Cost(),
        ):
            stack = stack.add(layer)
        self._client = stackllm.Client(self._providers[0], layers=stack)
        self._agent = stackllm.Client(
            self._providers[0], layers=stack.add(middleware.ToolLoop([look_up]))
        )

    async def run(
        self, upsets: dict[int, _Upset], peers: Sequence[subprocess.Popen[str]]
    ) -> dict[str, Any]:
        """Make this process's share of the calls, and add up the `peers`' summaries with its own.

        `upsets` happen just before the calls with their numbers.
        """
        options = self._options
        asyncio.get_running_loop().set_exception_handler(lambda _, c: self.problems.append(str(c)))
        numbers = iter(range(options.share, options.calls, options.processes))
        sockets, start, halfway_mib = _sockets(), time.monotonic(), 0

        async def work() -> None:
            nonlocal halfway_mib
            for number in numbers:
                if not halfway_mib and number >= options.calls // 2:
                    halfway_mib = int(peak_mib())
                if number in upsets:
                    await upsets[number]()
                self.outcomes[number] = await self._outcome(number)

        async with self._client:
            await asyncio.gather(*(work() for _ in range(options.concurrency)))
            others = [json.loads((await asyncio.to_thread(p.communicate))[0]) for p in peers]
            seconds = time.monotonic() - start
            # What the processes share is checked by the first, once the others have ended.
            slots = 0 if options.share else await _once_zero(self._slots_taken)
            charged = None if options.share else (await self._budget.spent())["usd"]
        left = {
            "sockets": await _once_zero(lambda: asyncio.sleep(0, _sockets() - sockets)),
            "tasks": len(asyncio.all_tasks()) - 1,
            "spans": self._spans.started - self._spans.ended,
            "reservations": len(self._unsettled) + slots,
        }
        gc.collect()  # so that whatever was left to the collector warns now
        self.problems += [f"{count} {kind} left" for kind, count in left.items() if count]
        last = [self.outcomes[n] for n in sorted(self.outcomes)[len(self.outcomes) * 9 // 10 :]]
        if last.count("answered") < _LEAST_ANSWERED * len(last):
            self.problems.append(f"too few of the last calls were answered: {Counter(last)}")
        outcomes = Counter(self.outcomes.values())
        for other in others:
            outcomes.update(other["outcomes"])
            left = {kind: count + other["left"][kind] for kind, count in left.items()}
            self.problems += other["problems"]
        counted = self._counted_dollars() + sum(other["usd"]["counted"] for other in others)
        # A restarted Redis forgets what was spent, and a killed process counts nothing.
        if charged is not None and not upsets and abs(charged - counted) > 1e-8:
            self.problems.append(f"the budget was charged ${charged}, but Cost counted ${counted}")
        return {
            "seconds": round(seconds, 1),
            "outcomes": dict(outcomes.most_common()),
            "usd": {"counted": round(counted, 9), "charged": charged},
            "spans": self._spans.started + sum(other["spans"] for other in others),
            "peak_mib": {"halfway": halfway_mib, "end": int(peak_mib())},
            "left": left,
            "problems": self.problems[:20],
        }

    async def _outcome(self, number: int) -> str:
        dice, start = random.Random(f"{self._options.seed} {number}"), time.monotonic()
        # A repeat of the previous call meets it in the cache, usually while it is in flight.
        call = asyncio.create_task(self._call(max(0, number - (dice.random() < _REPEAT_RATE))))
        cancelled = False
        if dice.random() < _CANCEL_RATE:
            await asyncio.wait([call], timeout=dice.random() ** 2 * self._latency)
            cancelled = call.cancel()
        await asyncio.wait([call], timeout=2 * _DEADLINE_SECONDS)
        if not call.done():
            problem = "hung"
        elif call.cancelled() != cancelled:
            problem = "ignored its cancellation" if cancelled else "was cancelled by nobody"
        elif cancelled:
            return "cancelled"
        elif (error := call.exception()) is None:
            self._latency += (time.monotonic() - start - self._latency) / 50
            return "answered"
        elif isinstance(error, _EXPECTED):
            return type(error).__name__
        else:
            problem = f"raised {error!r}"
        self.problems.append(f"call {number} {problem}")
        return "wrong"

    async def _call(self, number: int) -> None:
        dice, ticket = random.Random(f"{self._options.seed} call {number}"), f"ticket-{number}"
        kind = dice.choice(["text", "tools", "structured"])
        client = self._agent if kind == "tools" else self._client
        arguments: dict[str, Any] = {
            "provider": dice.choice(self._providers),
            "response_schema": Answer if kind == "structured" else None,
            "max_tokens": 99,
        }
        shown = None
        if dice.random() < 0.5:
            async with client.stream(ticket, **arguments) as stream:
                shown = "".join([piece async for piece in stream.text()])
                response = await stream.response()
        else:
            response = await client.complete(ticket, **arguments)
        text = response.parsed.text if kind == "structured" and response.parsed else response.text
        if text != text_for(ticket) or shown not in (None, response.text):
            raise AssertionError(f"{ticket} ({kind}) got {text!r}, and showed {shown!r}")

    async def _slots_taken(self) -> int:
        free = [await self._limit.remaining(p) for p in (*self._providers, self._second_key)]
        return sum(stores.SLOTS - room["max_concurrency"] for room in free)

    def _counted_dollars(self) -> float:
        data: Any = self._metrics.get_metrics_data()
        scopes = [scope for resource in data.resource_metrics for scope in resource.scope_metrics]
        costs = [m for scope in scopes for m in scope.metrics if m.name == "stackllm.cost.usd"]
        return float(sum(point.value for metric in costs for point in metric.data.data_points))


async def _once_zero(count: Callable[[], Awaitable[int]]) -> int:
    """The count, after it has had a lease's time to fall to zero."""
    deadline = time.monotonic() + stores.LEASE_SECONDS + 1
    while (left := await count()) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return left


def _sockets() -> int:
    count = 0
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            count += stat.S_ISSOCK(os.fstat(int(name)).st_mode)
    return count


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--concurrency", type=int, default=200, help="in each process")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--share", type=int, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--join", nargs=2, help=argparse.SUPPRESS)  # the server and the store
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--transport", choices=["default", "fast"], default="default")
    parser.add_argument("--store", choices=["memory", "sqlite", "redis"], default="memory")
    parser.add_argument("--restart-redis", action="store_true", help="after a third of the calls")
    parser.add_argument(
        "--kill-holder", action="store_true", help="kill a process with reservations, at two thirds"
    )
    options = parser.parse_args()
    if min(options.calls, options.concurrency, options.processes) < 1:
        parser.error("--calls, --concurrency and --processes must be 1 or more")
    if options.restart_redis and options.store != "redis":
        parser.error("--restart-redis needs --store redis")
    if (options.kill_holder or options.processes > 1) and options.store == "memory":
        parser.error("--kill-holder and --processes need a shared store: sqlite or redis")
    return options


def _start_servers(
    options: argparse.Namespace, stack: contextlib.ExitStack
) -> tuple[str, str | None, dict[int, _Upset]]:
    """The model server's URL, the store's, and the upsets, by numbers of this process's calls."""
    upsets: dict[int, _Upset] = {}
    third = options.calls // options.processes // 3 * options.processes
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    url = stack.enter_context(serving("benchmarks.soak_server", options.seed))
    location = f"sqlite:///{folder}/soak.db" if options.store == "sqlite" else None
    if options.store == "redis":
        redis = stack.enter_context(stores.Redis(folder))
        redis.start()
        location = redis.url
        if options.restart_redis:
            upsets[third] = redis.restart
    if options.kill_holder:
        holder = stack.enter_context(running(sys.executable, "-m", stores.__name__, url, location))
        first_line(holder)
        upsets[2 * third] = lambda: asyncio.to_thread(holder.kill)
    return url, location, upsets


def main() -> int:
    options = _parse()
    logging.getLogger("stackllm").addHandler(logging.NullHandler())
    with contextlib.ExitStack() as stack:
        url, location, upsets = (
            (*options.join, {}) if options.join else _start_servers(options, stack)
        )
        peer = (sys.executable, "-m", "benchmarks.soak", *sys.argv[1:], "--join", url, location)
        shares = () if options.join else range(1, options.processes)
        peers = [stack.enter_context(running(*peer, "--share", share)) for share in shares]
        soak = Soak(options, url, location)
        with warnings.catch_warnings():
            warnings.simplefilter("always", ResourceWarning)
            warnings.showwarning = lambda message, *_, **__: soak.problems.append(str(message))
            summary = asyncio.run(soak.run(upsets, peers))
    print(json.dumps(summary, indent=2))
    return 1 if summary["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
