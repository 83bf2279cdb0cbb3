"""A real Prometheus scrapes our metrics, and answers the queries in docs/tracing.md."""

import asyncio
import contextlib
import functools
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import start_http_server

from stackllm import Anthropic, Client, InvalidRequestError, OpenAI, ToolCall
from stackllm.middleware import Cost, Fallback, Retry, default_layers
from stackllm.testing import Simulator, fail, forever, say
from tests.amounts import slow

PAGE = (Path(__file__).parent.parent / "docs/tracing.md").read_text("utf-8")
QUERIES = dict(re.findall(r"^# (.*)\n(.*)", PAGE.split("```promql")[1].split("```")[0], re.M))
ROUND = [("acme", "fine"), ("acme", "fine"), ("acme", "overload"), ("globex", "fine")]
"""A call costs $0.0015 at the primary ($1 and $5 a million), and $0.00225 at the backup."""


@pytest.fixture
def exported():
    meter_provider = MeterProvider([PrometheusMetricReader()])
    server, thread = start_http_server(0, addr="127.0.0.1")
    yield meter_provider, server.server_port
    server.shutdown()
    server.server_close()
    thread.join()
    meter_provider.shutdown()


@pytest.fixture
def query(exported, tmp_path):
    """Starts Prometheus. `query(promql, label)` gives each series' value by that label."""
    if not shutil.which("prometheus"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("prometheus isn't on PATH")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"job_name": "app", "static_configs": [{"targets": [f"127.0.0.1:{exported[1]}"]}]}
    every = {"scrape_interval": "250ms"}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"global": every, "scrape_configs": [job]}))

    def query(promql, label=None, **at):
        reply = http.get("/api/v1/query", params={"query": promql, **at}).raise_for_status()
        return {
            s["metric"].get(label): float(s["value"][1]) for s in reply.json()["data"]["result"]
        }

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={address}", "--log.level=error"]
    with (
        subprocess.Popen(command, cwd=tmp_path) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        yield query
        process.terminate()


async def scraped(query, calls):
    """Wait for a scrape that has seen all `calls`, and return `query` as of that scrape."""
    when = f"max(timestamp(stackllm_calls_total)) and sum(stackllm_calls_total) == {calls}"
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.HTTPError):  # it is still starting
            if found := query(when):
                return functools.partial(query, time=found[None])
        await asyncio.sleep(0.05)
    pytest.fail(f"Prometheus never saw {calls} calls")


def reply(received):
    is_down = received.text == "overload" and received.vendor == "anthropic"
    return fail(529) if is_down else say("Hi.").with_usage(1000, 100)


async def trouble(request, call_next):
    """Reports each event that the other queries look for, as the layers would, and then fails."""
    if request.messages[-1].text != "trouble":
        return await call_next(request)
    for event in ("cache_hit", "store_unavailable", "refused", "queued"):
        request.observer.note(event, limit="requests", seconds=1)
    with request.observer.tool_span(ToolCall(id="1", name="lookup")):
        raise InvalidRequestError("trouble")


@slow
async def test_prometheus_answers_dollars_by_tenant_and_the_share_that_fell_back(exported, query):
    simulator = Simulator(forever(reply))
    layers = default_layers(
        meter_provider=exported[0], attributes=lambda request: {"tenant": request.context["tenant"]}
    )
    layers = layers.replace(Retry(max_attempts=2)).add(Cost()).add(trouble)
    layers = layers.add(Fallback(OpenAI("gpt-5", transport=simulator)))
    client = Client(Anthropic("claude-haiku-4-5", transport=simulator), layers=layers)

    async def run(calls):
        for tenant, text in calls:
            with contextlib.suppress(InvalidRequestError):
                await client.complete(text, max_tokens=100, context={"tenant": tenant})

    await run(ROUND)  # increase() and rate() count from a series' first sample
    await scraped(query, 4)
    await run(ROUND * 25)
    ask = await scraped(query, 104)

    totals = ask("sum by (tenant) (stackllm_cost_usd_total)", "tenant")
    assert totals == pytest.approx({"acme": 26 * 0.00525, "globex": 26 * 0.0015})
    # increase() extrapolates a little beyond the first sample, by the same factor for all series.
    rounds = ask("sum(increase(stackllm_calls_total[1d]))")[None] / len(ROUND)
    assert 25 <= round(rounds, 6) <= 26
    dollars = ask(QUERIES["Dollars by tenant, over a day"], "tenant")
    assert dollars == pytest.approx({"acme": rounds * 0.00525, "globex": rounds * 0.0015})
    assert ask(QUERIES["Share of calls that fell back"]) == pytest.approx({None: 0.25})
    assert ask(QUERIES["Retries per call"]) == pytest.approx({None: 0.25})
    assert [title for title, promql in QUERIES.items() if "Alert" in title and ask(promql)] == []

    for total in (124, 144):
        await run([("acme", "trouble")] * 20)
        ask = await scraped(query, total)
    assert [title for title, promql in QUERIES.items() if not ask(promql)] == []
