"""Connections are reused, belong to one loop and one process, and never leak."""

import asyncio
import gc
import gzip
import itertools
import pickle
import socket
import sys

import httpx
import pytest
import respx

from stackllm import Anthropic, Client, UnavailableError, fast_transport
from tests.transports.calls import failure
from tests.transports.server import (
    Server,
    chunk,
    open_sockets,
    stall,
    streamed,
    tunnel,
    until,
    whole,
)
from tests.transports.vendors import KEY, PIECES, TEXT, VENDORS

ANTHROPIC = VENDORS["anthropic"]
ANSWER = whole(ANTHROPIC.body)
LARGE = "x" * (24 << 20)  # more than the kernel's buffers hold


async def ask(client):
    return (await client.complete("Hi")).text


async def test_calls_in_turn_share_one_connection(serve, connect, vendor):
    server = await serve(whole(vendor.body), streamed(vendor.events), whole(b"{}", 500))
    client = connect(server.url, vendor)
    await ask(client)
    await client.complete("Hi", on_event=lambda event: None)
    await failure(client)
    await failure(client)
    assert (len(server.requests), server.connections) == (4, 1)


async def test_calls_at_once_do_not_wait_for_each_other(serve, connect):
    everyone = asyncio.Barrier(150)
    server = await serve([lambda *_: everyone.wait(), *ANSWER])
    client = connect(server.url)
    for _ in range(2):
        assert await asyncio.gather(*(ask(client) for _ in range(150))) == [TEXT] * 150
    assert server.connections == 150


async def test_the_request_is_sent_as_given_and_no_cookie_is_kept(serve, connect):
    server = await serve(whole(ANTHROPIC.body, set_cookie="session=1", x_long="v" * 20_000))
    client = connect(f"{server.url}/a%2Fb?x=%20y")
    await ask(client)
    assert "set-cookie" not in (await client.complete("Hi")).headers
    request = server.requests[1]
    assert (request.method, request.target) == ("POST", "/a%2Fb/v1/messages?x=%20y")
    assert request.headers == {
        "host": f"127.0.0.1:{server.port}",
        "accept-encoding": "gzip",
        "content-type": "application/json",
        "content-length": str(len(request.body)),
        "user-agent": "stackllm",
        "anthropic-version": "2023-06-01",
        "x-api-key": KEY,
    }


async def test_a_probe_is_a_get_without_a_body(serve, connect):
    server = await serve(whole(b'{"id": "m", "type": "model"}'))
    await connect(server.url).ready()
    assert [(request.method, request.body) for request in server.requests] == [("GET", b"")]


async def test_the_transport_leaves_decompression_to_its_caller(serve, make_transport):
    packed = gzip.compress(b"hello")
    server = await serve(whole(packed, content_encoding="gzip"))
    async with (
        httpx.AsyncClient(transport=make_transport()) as http,
        http.stream("GET", server.url) as reply,
    ):
        assert b"".join([piece async for piece in reply.aiter_raw()]) == packed


async def test_each_event_is_delivered_before_the_next_is_sent(serve, connect, vendor):
    seen = asyncio.Queue()
    start, *events, end = streamed(vendor.events)
    for position in reversed(range(len(PIECES))):
        events.insert(vendor.first_text + position + 1, lambda *_: seen.get())
    server = await serve([start, *events, end])
    response = await connect(server.url, vendor, timeout=5).complete("Hi", on_event=seen.put_nowait)
    assert response.text == TEXT


async def test_a_slow_sink_is_not_a_silent_server(serve, connect):
    start, *events, end = streamed(ANTHROPIC.events)
    padding = chunk(ANTHROPIC.ping * 100_000)
    server = await serve([start, *events[:3], padding, *events[3:], end])
    delays = iter([0.7])
    response = await connect(server.url, timeout=0.5).complete(
        "Hi", on_event=lambda event: asyncio.sleep(next(delays, 0))
    )
    assert response.text == TEXT


async def test_a_server_that_lingers_after_the_last_event_is_left(serve, connect):
    server = await serve([*streamed(ANTHROPIC.events)[:-1], stall])
    assert (await connect(server.url).complete("Hi", on_event=lambda event: None)).text == TEXT
    await server.hung_up_on()


async def test_a_large_request_arrives_whole(serve, connect):
    server = await serve(ANSWER)
    await connect(server.url).complete(LARGE)
    assert LARGE.encode() in server.requests[0].body


async def test_a_server_that_stops_reading_times_out(serve, connect):
    server = await serve(greeting=[60])
    before = open_sockets()
    with pytest.raises(UnavailableError, match="WriteTimeout"):
        await connect(server.url, timeout=httpx.Timeout(30, write=0.2)).complete(LARGE)
    await until(lambda: len(open_sockets() - before) == 1, "only the server's end to be left")


async def test_a_refusal_that_comes_during_the_upload_ends_the_call(serve, connect):
    server = await serve(greeting=[0.05, *whole(b"Too large", 413), 60])
    before = open_sockets()
    with pytest.raises(Exception, match=r"HTTP 413|WriteTimeout"):
        await connect(server.url, timeout=httpx.Timeout(30, write=0.3)).complete(LARGE)
    await until(lambda: len(open_sockets() - before) == 1, "only the server's end to be left")


async def test_a_handshake_that_stalls_times_out(serve, connect):
    server = await serve(greeting=[stall])
    timeout = httpx.Timeout(30, connect=0.1)
    error = await failure(connect(f"https://127.0.0.1:{server.port}", timeout=timeout))
    assert (type(error), type(error.__cause__)) == (UnavailableError, httpx.ConnectTimeout)
    await server.hung_up_on()


@pytest.mark.skipif(sys.platform != "linux", reason="relies on a full backlog dropping packets")
async def test_a_connection_that_is_never_accepted_times_out(connect):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as busy:
        address = busy.getsockname()
        with socket.create_connection(address):
            timeout = httpx.Timeout(30, connect=0.1)
            error = await failure(connect(f"http://127.0.0.1:{address[1]}", timeout=timeout))
    assert type(error.__cause__) is httpx.ConnectTimeout


@pytest.mark.parametrize("cancels", [1, 99], ids=["once", "again and again"])
@pytest.mark.parametrize("route", ["plain", "reused", "tls", "tunnel"])
async def test_a_call_cancelled_at_any_step_leaves_nothing(
    serve, connect, tls, ca_file, route, cancels
):
    reply = [step for piece in streamed(ANTHROPIC.events) for step in (piece, 0)]
    server = await serve(reply, tls=tls if route in ("tls", "tunnel") else None)
    proxy = (await serve(tunnel(server))).url if route == "tunnel" else None
    client = connect(server.url, ca_file=ca_file, proxy=proxy)
    sockets, tasks = open_sockets(), asyncio.all_tasks()
    for steps in itertools.count():
        if route == "reused":
            await client.complete("Hi", on_event=lambda event: None)
        call = asyncio.create_task(client.complete("Hi", on_event=lambda event: None))
        for _ in range(steps):
            await asyncio.sleep(0)
        if call.done():
            break
        for _ in range(cancels):
            if call.cancel():
                await asyncio.sleep(0)
        await asyncio.wait([call])
        assert call.cancelled(), f"a cancellation after {steps} steps was lost"
        await client.aclose()
        await until(lambda: open_sockets() <= sockets, f"sockets to close after {steps} steps")
        await until(lambda: asyncio.all_tasks() <= tasks, f"tasks to end after {steps} steps")
    assert steps > 5
    assert call.result().text == TEXT


@pytest.mark.parametrize("steps", [1, 2, 5])
async def test_cancelling_part_of_a_burst_leaves_the_rest_to_finish(serve, connect, steps):
    client = connect((await serve(ANSWER)).url)
    sockets = open_sockets()
    calls = [asyncio.create_task(ask(client)) for _ in range(90)]
    for _ in range(steps):
        await asyncio.sleep(0)
    for call in calls[::3]:
        call.cancel()
    await asyncio.wait(calls)
    assert [call.cancelled() or call.result() for call in calls] == [True, TEXT, TEXT] * 30
    await client.aclose()
    await until(lambda: open_sockets() <= sockets, "sockets to close")


async def test_leaving_a_stream_early_hangs_up(serve, connect, vendor):
    server = await serve([*streamed(vendor.events[: vendor.first_text + 1])[:-1], stall])
    async with connect(server.url, vendor).stream("Hi") as stream:
        assert (await anext(stream)).text == PIECES[0]
    await server.hung_up_on()


@pytest.mark.parametrize("kind", [ValueError, OSError, TimeoutError])
async def test_a_sinks_exception_is_its_own_and_hangs_up(serve, connect, kind):
    def sink(event):
        raise kind("mine")

    server = await serve([*streamed(ANTHROPIC.events[:3])[:-1], stall])
    with pytest.raises(kind, match=r"^mine$"):
        await connect(server.url).complete("Hi", on_event=sink)
    await server.hung_up_on()


async def test_a_closed_client_opens_new_connections(serve, connect):
    server = await serve(ANSWER)
    client = connect(server.url)
    for _ in range(2):
        assert await ask(client) == TEXT
        await client.aclose()
        await server.hung_up_on()


async def test_closing_lets_a_call_under_way_finish(serve, connect):
    server = await serve([lambda *_: client.aclose(), *ANSWER])
    client = connect(server.url)
    assert await ask(client) == TEXT
    await server.hung_up_on()


async def test_a_client_that_is_dropped_closes_its_connections(serve, make_transport):
    server = await serve(ANSWER)
    client = Client(Anthropic("m", base_url=server.url, transport=make_transport()))
    await client.complete("Hi", max_tokens=9)
    client.cycle = client
    del client
    gc.collect(0)
    await server.hung_up_on()


async def test_each_loop_has_its_own_connections_and_closes_them(serve, connect):
    server = await serve(ANSWER)
    client = connect(server.url)
    for _ in range(2):
        assert await asyncio.to_thread(asyncio.run, ask(client)) == TEXT
        await server.hung_up_on()
    assert await ask(client) == await asyncio.to_thread(asyncio.run, ask(client)) == TEXT
    await ask(client)
    assert [request.connection for request in server.requests] == [1, 2, 3, 4, 3]


async def test_a_pickled_client_keeps_its_settings_but_no_connection(serve, connect, tls, ca_file):
    server = await serve(ANSWER, tls=tls)
    client = connect(server.url, ca_file=ca_file)
    await ask(client)
    async with pickle.loads(pickle.dumps(client)) as copy:
        assert await ask(copy) == TEXT
    assert server.connections == 2


FORKING = """
import gc, os, sys, stackllm
url, transport, ca_file, ending = sys.argv[1:]
transport = getattr(stackllm, transport)(ca_file=ca_file)
client = stackllm.SyncClient(stackllm.Anthropic("m", base_url=url, transport=transport, timeout=5))
client.complete("parent", max_tokens=9)
if os.fork() == 0:
    client.complete("child", max_tokens=9)
    if ending == "drop":
        del client, transport
        gc.collect()
    sys.exit()
assert os.wait()[1] == 0
client.complete("parent", max_tokens=9)
"""


@pytest.mark.parametrize("ending", ["exit", "drop"])
async def test_a_forked_child_neither_uses_nor_breaks_its_parents_connection(
    serve, make_transport, tls, ca_file, ending
):
    server = await serve(ANSWER, tls=tls)
    arguments = [server.url, make_transport.__name__, ca_file, ending]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-Wignore", "-c", FORKING, *arguments, stderr=asyncio.subprocess.PIPE
    )
    _, complaints = await process.communicate()
    assert (process.returncode, complaints.decode()) == (0, "")
    assert [request.connection for request in server.requests] == [1, 2, 1]


async def test_respx_intercepts_the_default_transport(vendor):
    provider = vendor.provider("m", base_url="http://127.0.0.1:1")
    with respx.mock:
        route = respx.post().respond(content=vendor.body)
        async with Client(provider, config={"max_tokens": 9}) as client:
            assert [await ask(client), await ask(client)] == [TEXT, TEXT]
        assert route.call_count == 2


def test_the_fast_transport_names_its_missing_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "stackllm._transports._fast", raising=False)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ImportError, match=r"needs aiohttp; run: pip install 'stackllm\[fast\]'"):
        fast_transport()


async def test_idle_connections_are_closed_with_no_further_call(serve, connect, monkeypatch):
    monkeypatch.setattr("stackllm._transports._pooled._SWEEP_SECONDS", 0)
    for module in ("_pooled", "_fast"):
        monkeypatch.setattr(f"stackllm._transports.{module}.KEEP_ALIVE_SECONDS", 0.02)
    server = await serve(ANSWER)
    client, before = connect(server.url), open_sockets()
    await asyncio.gather(*(ask(client) for _ in range(5)))
    await until(lambda: open_sockets() <= before, "idle sockets to close")


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_loop_per_job_that_is_closed_without_shutting_down_logs_nothing(caplog):
    def jobs():
        for _ in range(3):
            loop = asyncio.new_event_loop()
            loop.run_until_complete(ask(client))
            loop.close()
        asyncio.run(ask(client))
        gc.collect()

    async with Server(ANSWER) as server:
        provider = Anthropic("m", api_key=KEY, base_url=server.url, transport=fast_transport())
        client = Client(provider, config={"max_tokens": 5})
        await asyncio.to_thread(jobs)
        await until(lambda: not server.tasks, "the sockets to close")
    assert caplog.messages == []
