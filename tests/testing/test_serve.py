import asyncio
import socket
import threading

import httpx
import pytest

from stackllm import Anthropic, IncompleteStreamError, OpenAI, UnavailableError
from stackllm.middleware import Retry, ToolLoop, default_layers
from stackllm.testing import (
    FakeClock,
    ScriptError,
    Simulator,
    call,
    disconnect,
    fail,
    forever,
    say,
    serve,
    stall,
)
from tests.testing.vendors import ask, both_modes, client_for, every_vendor, weather

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30)


@every_vendor
@both_modes
async def test_a_tool_loop_runs_over_a_socket_with_no_wait(vendor, streamed):
    clock = FakeClock()
    layers = default_layers().add(ToolLoop([weather])).replace(Retry(clock=clock))
    with serve(Simulator(fail(529), call("weather", city="Paris"), "It is 18.")) as url:
        async with client_for(vendor, None, layers, base_url=url) as client:
            await client.ready()
            assert (await ask(client, streamed)).text == "It is 18."
    assert clock.monotonic() == 0.001  # the shortest wait that a header can ask for


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        (disconnect(), UnavailableError, "RemoteProtocolError"),
        (say("a b").cut(), IncompleteStreamError, "RemoteProtocolError"),
        (say("a b").cut(cleanly=True), IncompleteStreamError, "before the reply did$"),
        (stall(), UnavailableError, "ReadTimeout"),
    ],
)
async def test_faults_are_real_ones(step, kind, message):
    timeout = httpx.Timeout(30, read=0.05 if step == stall() else 30)
    with serve(Simulator(step)) as url:
        layers = default_layers().without(Retry)
        async with client_for(Anthropic, None, layers, base_url=url, timeout=timeout) as client:
            with pytest.raises(kind, match=message):
                await ask(client, True)


async def test_calls_are_answered_concurrently():
    everyone = asyncio.Barrier(20)

    async def meet(received):
        await everyone.wait()
        return received.text

    with serve(Simulator(forever(meet))) as url:
        async with client_for(OpenAI, None, base_url=url) as client:
            responses = await asyncio.gather(*(client.complete(str(n)) for n in range(20)))
    assert [response.text for response in responses] == [str(n) for n in range(20)]


async def test_leaving_ends_a_stalled_stream_and_the_thread():
    threads = set(threading.enumerate())
    async with httpx.AsyncClient() as client:
        with serve(Simulator(say("a b").stalled())) as url:
            request = client.build_request(
                "POST", f"{url}/chat/completions", json=CHAT | {"stream": True}
            )
            response = await client.send(request, stream=True)
        with pytest.raises(httpx.TransportError):
            await response.aread()
    assert "stackllm-simulator" not in {t.name for t in set(threading.enumerate()) - threads}
    with pytest.raises(ConnectionRefusedError):
        connect(url)


@pytest.mark.parametrize(
    ("steps", "kind"), [((), ScriptError), ((lambda received: 1 / 0,), ZeroDivisionError)]
)
def test_a_script_error_is_a_400_and_is_raised_on_leaving(steps, kind):
    with pytest.raises(kind), serve(Simulator(*steps)) as url:
        reply = httpx.post(f"{url}/chat/completions", json=CHAT)
    assert reply.status_code == 400
    assert kind.__name__ in reply.json()["error"]["message"]


def test_a_connection_is_reused_and_takes_a_chunked_body():
    simulator = Simulator(forever("Hi."))
    pieces = [b'{"model": "m", "messages": ', b'[{"role": "user", "content": "Hi"}]}']
    with serve(simulator) as url, httpx.Client(base_url=url) as client:
        replies = [client.head("/"), client.post("/chat/completions", content=iter(pieces))]
        assert [reply.status_code for reply in replies] == [404, 200]
        assert len({id(reply.extensions["network_stream"]) for reply in replies}) == 1


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"hello\r\n\r\n", b"400"),
        (b"OPTIONS * HTTP/1.1\r\nhost: x\r\n\r\n", b"400"),
        (b"GET /v1/models HTTP/1.0\r\n\r\n", b"200"),
        (
            b"POST / HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: 1\r\n\r\n",
            b"100",
        ),
    ],
)
def test_unusual_requests_get_an_http_answer(sent, status):
    with serve(Simulator()) as url, connect(url) as client:
        client.sendall(sent)
        assert client.recv(100).split()[1] == status


def test_a_chosen_port_is_used_and_a_taken_one_is_an_error():
    with serve(Simulator()) as url:
        port = httpx.URL(url).port
        with pytest.raises(OSError, match=str(port)), serve(Simulator(), port):
            pass
    with serve(Simulator(), port) as again:
        assert again == f"http://127.0.0.1:{port}"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="takes a Simulator"), serve(say("Hi.")):
        pass
    with pytest.raises(ValueError, match="65535"), serve(Simulator(), 70000):
        pass
