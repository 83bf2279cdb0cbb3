"""What a hop through the gateway costs in CPU, latency and memory, beside LiteLLM's proxy.

Both are installed first, and then run in a network namespace that has only loopback. It needs
Linux, uv, `unshare` and `ip`.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import aiohttp

from .processes import ENVIRONMENT, ROOT, serving
from .workloads import KEY, MAX_TOKENS, MODEL, PARAMETERS, QUESTION, WORKLOADS, Workload

_REQUIREMENTS = {"stackllm": f"{ROOT}[serve,fast,cost]", "litellm": "litellm[proxy]"}
_CASES = {"short": "One short call", "history": "201 messages, 20 tools", "stream": "1,000 deltas"}
_PATHS = {"same": "/v1/messages", "across": "/v1/chat/completions"}
_WARM_UP_CALLS = 3


def _body(name: str, work: Workload, mode: str) -> bytes:
    """The call in the service's own format, Messages, or else in Chat Completions."""
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    for turn in work.history:
        if mode == "same":
            call = {"type": "tool_use", "id": turn.id, "name": turn.tool, "input": turn.arguments}
            result = {"type": "tool_result", "tool_use_id": turn.id, "content": turn.result}
            messages += [
                {"role": "assistant", "content": [{"type": "text", "text": turn.remark}, call]},
                {"role": "user", "content": [result]},
            ]
        else:
            function = {"name": turn.tool, "arguments": json.dumps(turn.arguments)}
            call = {"id": turn.id, "type": "function", "function": function}
            messages += [
                {"role": "assistant", "content": turn.remark, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": turn.id, "content": turn.result},
            ]
    tools = [
        {"name": tool, "description": about, "input_schema": PARAMETERS}
        if mode == "same"
        else {
            "type": "function",
            "function": {"name": tool, "description": about, "parameters": PARAMETERS},
        }
        for tool, about in work.tools.items()
    ]
    body = {"model": name, "max_tokens": MAX_TOKENS, "messages": messages}
    body |= {"stream": bool(work.deltas)} | ({"tools": tools} if tools else {})
    return json.dumps(body, separators=(",", ":")).encode()


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def resident_mib(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@contextlib.contextmanager
def listening(
    command: list[Any], variables: dict[str, str], log: IO[str], folder: Path = ROOT
) -> Iterator[tuple[str, int]]:
    """The URL and process id of a server that takes `--port`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    environment = ENVIRONMENT | variables
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if server.poll() is not None:
                    raise SystemExit(f"{command[0]} didn't start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", server.pid
        finally:
            server.kill()


async def _measure(
    url: str, pid: int | None, name: str, mode: str, options: argparse.Namespace
) -> list[str]:
    """The calls made, one at a time, their mean CPU, and their median and 99th percentile."""
    work = WORKLOADS[name]
    body, seconds = _body(name, work, mode), []
    ending = (f"{work.deltas - 1:0{work.piece}}" if work.deltas else "x" * work.piece).encode()
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    async with aiohttp.ClientSession(headers=headers) as http:
        for number in range(-_WARM_UP_CALLS, options.calls):
            if number == 0:
                before, end = cpu_seconds(pid) if pid else 0, time.monotonic() + options.seconds
            elif number >= 2 and time.monotonic() > end:
                break
            started = time.perf_counter()
            async with http.post(url + _PATHS[mode], data=body) as reply:
                data = await reply.read()
            seconds.append(time.perf_counter() - started)
            if reply.status != 200 or ending not in data:
                raise SystemExit(f"{url} answered {name} with {reply.status}: {data[:300]!r}")
    await asyncio.sleep(0.2)  # for work that a gateway does after its reply
    calls = len(seconds) - _WARM_UP_CALLS
    cuts = statistics.quantiles(seconds[_WARM_UP_CALLS:], n=100, method="inclusive")
    cpu = f"{(cpu_seconds(pid) - before) / calls * 1e3:.2f}" if pid else ""
    return [str(calls), cpu, f"{cuts[49] * 1e3:.2f}", f"{cuts[98] * 1e3:.2f}"]


def _commands(folder: Path, upstream: str) -> dict[str, list[Any]]:
    models = [
        {
            "model_name": name,
            "litellm_params": {
                "model": f"anthropic/{MODEL}",
                "api_base": upstream + WORKLOADS[name].path,
                "api_key": KEY,
            },
        }
        for name in _CASES
    ]
    config = {"model_list": models, "litellm_settings": {"telemetry": False}}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    return {
        "stackllm": [folder / "stackllm/bin/stackllm", "serve", "benchmarks.gateway_policy:timed"],
        "litellm": [folder / "litellm/bin/litellm", "--config", folder / "litellm.yaml"],
    }


def _compare(folder: Path, options: argparse.Namespace) -> None:
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        raise SystemExit("this process isn't in a network namespace of its own")
    print("| Call | Through | Calls | CPU, ms | Median, ms | 99th percentile, ms |")
    print("|---|---|--:|--:|--:|--:|")
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(serving("benchmarks.canned_server"))
        variables = {"UPSTREAM": upstream, "HOME": str(folder), "LITELLM_MASTER_KEY": KEY}
        servers = {}
        for package, command in _commands(folder, upstream).items():
            log = stack.enter_context((folder / f"{package}.log").open("w"))
            servers[package] = stack.enter_context(
                listening(command, variables, log, folder / "run")
            )
        for name, title in _CASES.items():
            targets = [("no gateway", upstream + WORKLOADS[name].path, None, "same")]
            targets += [(f"{p}, {mode}", *servers[p], mode) for mode in _PATHS for p in servers]
            for through, url, pid, mode in targets:
                figures = asyncio.run(_measure(url, pid, name, mode, options))
                print("|", " | ".join([title, through, *figures]), "|", flush=True)
        memory = (f"{name} {resident_mib(pid):.0f} MiB" for name, (_, pid) in servers.items())
        print("\nResident memory:", ", ".join(memory))


def _install(folder: Path) -> None:
    for package, requirement in _REQUIREMENTS.items():
        home = folder / package
        if not home.exists():
            subprocess.run(["uv", "venv", "-q", "--python", sys.executable, home], check=True)
        install = ["uv", "pip", "install", "-q", "--compile-bytecode", "--python", home]
        subprocess.run([*install, "--reinstall-package=stackllm", requirement], check=True)
        version = f"import importlib.metadata as m; print({package!r}, m.version({package!r}))"
        subprocess.run([home / "bin/python", "-P", "-c", version], check=True)
    # The servers start beside a link to this folder alone, or the checkout would shadow stackllm.
    (folder / "run").mkdir(exist_ok=True)
    (folder / "run/benchmarks").unlink(missing_ok=True)
    (folder / "run/benchmarks").symlink_to(ROOT / "benchmarks")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gateway", description=__doc__)
    parser.add_argument("--calls", type=int, default=1000, help="the most for each row")
    parser.add_argument("--seconds", type=float, default=20, help="the most for each row")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the installs between runs")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.calls < 2:
        parser.error("--calls must be 2 or more")
    if options.inside:
        _compare(options.keep, options)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        _install(folder)
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        isolated = ["unshare", "--net", *user, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        inside = [*sys.argv[1:], "--inside", "--keep", str(folder)]
        command = [*isolated, sys.executable, "-m", "benchmarks.gateway", *inside]
        return subprocess.run(command, cwd=ROOT, env=ENVIRONMENT).returncode


if __name__ == "__main__":
    sys.exit(main())
