"""Calls in every format through `stackllm serve`, under faults and disconnects.

It exits 1 on a wrong reply, a logged error, a leaked socket, or memory that grows. It needs Linux.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from .gateway import listening, resident_mib
from .processes import serving
from .workloads import KEY

_FORMATS = ("anthropic", "openai", "responses", "gemini")
_DISCONNECT_RATE = 0.05
_MOST_MIB = 150
_MOST_GROWTH_MIB = 5
"""Over the second half of the calls."""
_LEAST_ANSWERED = 0.75
_SCHEMA = {"type": "object", "properties": {"ticket": {"type": "string"}}}
_ERROR_EVENT = re.compile(rb'"type": ?"(error|response.failed)"|^data: ?\{"error"', re.M)


def _request(dice: random.Random, ticket: str) -> tuple[str, dict[str, Any], bool]:
    """A path, a body, and whether the call offers a tool."""
    format, model = dice.choice(_FORMATS), dice.choice([*_FORMATS, "rewritten"])
    stream, has_tool = dice.random() < 0.5, dice.random() < 0.3
    function = {"name": "look_up", "parameters": _SCHEMA}
    turns = [{"role": "user", "content": ticket}]
    common = {"model": model, "stream": stream}
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    path, body, tool = {
        "anthropic": (
            "/v1/messages",
            common | {"max_tokens": 99, "messages": turns},
            {"name": "look_up", "input_schema": _SCHEMA},
        ),
        "openai": (
            "/v1/chat/completions",
            common | {"messages": turns},
            {"type": "function", "function": function},
        ),
        "responses": ("/v1/responses", common | {"input": turns}, {"type": "function", **function}),
        "gemini": (
            f"/v1beta/models/{model}:{method}",
            {"contents": [{"role": "user", "parts": [{"text": ticket}]}]},
            {"functionDeclarations": [function]},
        ),
    }[format]
    return path, body | ({"tools": [tool]} if has_tool else {}), has_tool


async def _call(http: aiohttp.ClientSession, seed: int, number: int) -> str:
    """The call's outcome. One that starts with "wrong" is a problem."""
    dice, ticket = random.Random(f"{seed} call {number}"), f"ticket-{number}"
    path, body, has_tool = _request(dice, ticket)
    leaves = dice.random() < _DISCONNECT_RATE
    try:
        async with (
            asyncio.timeout(dice.uniform(0, 0.2) if leaves else 120),
            http.post(path, json=body) as reply,
        ):
            if leaves:
                await reply.content.readany()
                reply.close()
                return "left"
            data = await reply.read()
    except TimeoutError:
        return "left" if leaves else "wrong: a hang"
    except aiohttp.ClientError as error:
        return f"wrong: {type(error).__name__}"
    if reply.status != 200:
        is_ours = reply.status < 500 and reply.status != 429
        return f"wrong: {data[:200]!r}" if is_ours else f"status {reply.status}"
    if _ERROR_EVENT.search(data):
        return "error event"
    return "answered" if (b"look_up" if has_tool else ticket.encode()) in data else "wrong: text"


def _sockets(pid: int) -> int:
    return sum("socket" in str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir())


async def _soak(url: str, pid: int, options: argparse.Namespace) -> dict[str, Any]:
    outcomes: Counter[str] = Counter()
    memory: list[float] = []

    async def work(http: aiohttp.ClientSession, numbers: Iterator[int]) -> None:
        for number in numbers:
            outcomes[await _call(http, options.seed, number)] += 1
            if outcomes.total() % (options.calls // 10) == 0:
                memory.append(round(resident_mib(pid), 1))
                print(f"{outcomes.total()} calls: {memory[-1]} MiB", file=sys.stderr, flush=True)

    async with aiohttp.ClientSession(url, headers={"x-api-key": KEY}) as http:
        numbers = iter(range(options.calls))
        await asyncio.gather(*(work(http, numbers) for _ in range(options.concurrency)))
    await asyncio.sleep(1)
    problems = [outcome for outcome in outcomes if outcome.startswith("wrong")]
    if outcomes["answered"] < _LEAST_ANSWERED * options.calls:
        problems.append("too few calls were answered")
    if max(memory) > _MOST_MIB or memory[-1] - memory[4] > _MOST_GROWTH_MIB:
        problems.append("memory is too high, or grows")
    # What may stay open is the pool of connections to the service.
    if (sockets := _sockets(pid)) > 2 * options.concurrency:
        problems.append("sockets were leaked")
    return {"outcomes": outcomes, "MiB": memory, "sockets": sockets, "problems": problems}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gateway_soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.calls < 10 or options.concurrency < 1:
        parser.error("--calls must be 10 or more, and --concurrency 1 or more")
    command = [sys.executable, "-m", "stackllm", "serve", "benchmarks.gateway_policy:soaked"]
    with (
        tempfile.NamedTemporaryFile("w") as log,
        serving("benchmarks.soak_server", options.seed) as upstream,
        listening(command, {"UPSTREAM": upstream}, log) as (url, pid),
    ):
        summary = asyncio.run(_soak(url, pid, options))
        if "Traceback" in (logged := Path(log.name).read_text()):
            summary["problems"].append(logged[logged.index("Traceback") :][:3000])
    print(json.dumps(summary, indent=2))
    return 1 if summary["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
