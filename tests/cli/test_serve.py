import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from stackllm.testing import Simulator, call, forever, say, serve, think
from tests.amounts import slow

pytest_plugins = ["tests.middleware.stores.redis_server"]

HI = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}
CHAT = "/v1/chat/completions"
POLICY = """
import os
from stackllm import Anthropic, Client
from stackllm.gateway import Gateway
from stackllm.middleware import Budget, default_layers

async def sign(request, call_next):
    return await call_next(request.replace(headers={{"x-worker": str(os.getpid())}}))

caps = {{"a": 1000, "b": 1000}}
budget = Budget(tokens=caps, key=lambda r: r.context["tenant"], store={budget!r})
provider = Anthropic("claude-opus-4-6", api_key="k", base_url={url!r})
client = Client(provider, layers=default_layers().add(sign).add(budget))
keys = {{"key-a": {{"tenant": "a"}}, "key-b": {{"tenant": "b"}}, "key-c": {{"tenant": "c"}}}}
gateway = Gateway({{"m": client}}, keys=keys, store={turns!r})
"""


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(url="http://127.0.0.1:9", budget=None, turns=None):
        (tmp_path / "policy.py").write_text(POLICY.format(url=url, budget=budget, turns=turns))

    yield write
    sys.modules.pop("policy", None)


@contextmanager
def serving(*arguments, **variables):
    command = [sys.executable, "-m", "stackllm", "serve", "--port", "0", *arguments]
    environment = os.environ | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            line = server.stderr.readline()
            assert "serving at" in line, line + server.stderr.read()
            yield server, line.split()[-1]
        finally:
            server.terminate()


@contextmanager
def collector():
    """The paths to which telemetry was posted, and the address to post it to."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            paths.append(self.path)
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield paths, f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_model_is_served_to_local_callers_until_its_calls_finish(model):
    arrived, signalled = threading.Event(), threading.Event()

    async def after_the_signal(received):
        arrived.set()
        await asyncio.to_thread(signalled.wait)
        return say("Finished.")

    with (
        collector() as (exported, endpoint),
        serving(*model(after_the_signal), OTEL_EXPORTER_OTLP_ENDPOINT=endpoint) as (server, url),
        ThreadPoolExecutor() as pool,
    ):
        try:
            for headers in (
                {"origin": "https://page.test"},
                {"origin": "null"},
                {"host": "x.test"},
            ):
                refused = httpx.post(url + CHAT, json=HI, headers=headers, timeout=30)
                assert refused.status_code == 403
            local = {"origin": "http://localhost:3000"}
            running = pool.submit(httpx.post, url + CHAT, json=HI, headers=local, timeout=30)
            assert arrived.wait(30)
            with socket.create_connection((httpx.URL(url).host, httpx.URL(url).port)) as idle:
                idle.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
                assert b"200" in idle.recv(4096)
                server.send_signal(signal.SIGTERM)
                while idle.recv(4096):  # shutting down begins by closing idle connections
                    pass
        finally:
            signalled.set()
        assert "Finished." in running.result().text
        assert server.wait() == 0
    assert {"/v1/traces", "/v1/metrics"} <= set(exported)


def test_bulk_exports_telemetry(model, tmp_path):
    (tmp_path / "rows.csv").write_text("name\nAda\n")
    command = [sys.executable, "-m", "stackllm", "bulk", "rows.csv", "-p", "{name}", "-o", "o.csv"]
    with collector() as (exported, endpoint):
        environment = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        subprocess.run([*command, *model("Hello.")], cwd=tmp_path, env=environment, check=True)
    assert "/v1/traces" in exported


@slow
def test_two_workers_share_a_budget_and_a_thinking_tool_loop(policy, redis_server, run):
    def reply(received):
        asks = think("Look it up.") + call("weather", city="Oslo")
        step = asks if received.tools and not received.tool_results else say("Mild.")
        return step.with_usage(150, 50)

    def worker_of(http):
        http.post(CHAT, json=HI, headers={"x-api-key": "key-b"}).raise_for_status()
        return service.requests[-1].headers["x-worker"]

    service = Simulator(forever(reply))
    with serve(service) as upstream:
        policy(upstream, redis_server.url, redis_server.url)
        with (
            serving("policy:gateway", "--workers", "2") as (_, url),
            httpx.Client(base_url=url, timeout=60) as first,
            httpx.Client(base_url=url, timeout=60) as second,
        ):
            # A connection stays with its worker, and a stopped worker accepts none.
            one = int(worker_of(first))
            os.kill(one, signal.SIGSTOP)
            try:
                assert int(worker_of(second)) != one
            finally:
                os.kill(one, signal.SIGCONT)

            key = {"x-api-key": "key-a"}
            ask = HI | {"tools": [{"type": "function", "function": {"name": "weather"}}]}
            turn = first.post(CHAT, json=ask, headers=key).json()["choices"][0]["message"]
            turn = {"role": "assistant", "tool_calls": turn["tool_calls"]}
            result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "18"}
            ask["messages"] = [*HI["messages"], turn, result]
            assert "Mild." in second.post(CHAT, json=ask, headers=key).text
            began, went_on = service.requests[-2:]
            assert began.headers["x-worker"] != went_on.headers["x-worker"]
            thinking = json.loads(went_on.content)["messages"][1]["content"][0]
            assert (thinking["thinking"], bool(thinking["signature"])) == ("Look it up.", True)

            statuses = [h.post(CHAT, json=HI, headers=key).status_code for h in [first, second] * 3]
            assert statuses == [200, 200, 200, 402, 402, 402]

    rows = [
        re.split(r"\s{2,}", row.strip()) for row in run("spend", "policy:gateway").out.splitlines()
    ]
    assert rows[1:] == [
        ["m", "a", "1,000 tokens", "1,000 tokens"],
        ["m", "b", "400 tokens", "1,000 tokens"],
        ["m", "c", "0 tokens", "none, so it is refused"],
    ]
    assert len(run("spend", "policy:gateway", "b").out.splitlines()) == 2


@pytest.mark.parametrize(("shared", "named"), [("budget", "Gateway"), ("turns", "Budget")])
def test_several_workers_refuse_a_store_in_memory(policy, run, shared, named):
    policy(**{shared: "sqlite:///shared.db"})
    assert f"give the {named} store=" in run("serve", "policy:gateway", "--workers", "2").err


def test_without_keys_only_loopback_is_bound(run):
    result = run("serve", "-m", "openai:m", "--host", "0.0.0.0")
    assert (result.status, "keys=" in result.err) == (1, True)


def test_a_port_in_use_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in run("serve", "-m", "openai:m", "--port", port).err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["serve"], "name a gateway"),
        (["serve", "policy:gateway", "-m", "openai:m"], "not both"),
        (["serve", "policy:budget"], "is a Budget, not a Gateway"),
        (["spend", "policy:gateway"], "give it store="),
    ],
)
def test_a_wrong_command_is_explained(policy, run, arguments, said):
    policy()
    assert said in run(*arguments).err
