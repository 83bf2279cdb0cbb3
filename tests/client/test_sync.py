import asyncio
import contextvars
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stackllm import AuthenticationError, IncompleteStreamError, SyncClient
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator, call, fail, forever, say
from tests.calls import client_for, each_mode, forever_pending


def sync_client(model, *layers):
    return client_for(model, *layers, kind=SyncClient)


def ask(client, streamed):
    if not streamed:
        return client.complete("Hi")
    with client.stream("Hi") as stream:
        return stream.response()


def test_it_completes_streams_and_probes():
    with sync_client(Simulator("Hello.", "One two three.")) as client:
        client.ready()
        assert client.complete("Hi").text == "Hello."
        with client.stream("Hi") as stream:
            assert "".join(stream.text()) == stream.response().text == "One two three."
            assert list(stream) == []
        assert client.explain().endswith("At most 3 requests per call (Retry 3).")


def test_stream_errors_raise_on_entering_or_after_their_events():
    client = sync_client(Simulator(fail(401), say("One two.").cut()))
    with pytest.raises(AuthenticationError):
        client.stream("Hi").__enter__()
    with client.stream("Hi") as stream:
        assert next(stream).text.strip() == "One"
        with pytest.raises(IncompleteStreamError):
            next(stream)


def test_threads_share_one_client_and_run_together():
    everyone = asyncio.Barrier(8)

    async def echo(received):
        await everyone.wait()
        return received.text

    client = sync_client(Simulator(forever(echo)))
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda n: client.complete(f"n{n}").text, range(32)))
    assert texts == [f"n{n}" for n in range(32)]


def test_a_plain_sink_runs_in_the_callers_thread():
    threads = set()
    client = sync_client(Simulator("One two."))
    client.complete("Hi", on_event=lambda event: threads.add(threading.current_thread()))
    assert threads == {threading.current_thread()}


def test_layers_see_the_callers_context_variables():
    user = contextvars.ContextVar("user")

    async def tag(request, call_next):
        return (await call_next(request)).replace(metadata={"user": user.get()})

    user.set("a")
    assert sync_client(Simulator("Hello."), tag).complete("Hi").metadata == {"user": "a"}


async def test_it_works_where_a_loop_is_already_running():
    assert sync_client(Simulator("Hello.")).complete("Hi").text == "Hello."


@each_mode
def test_ctrl_c_cancels_the_request(streamed):
    cancelled = []

    async def interrupted(request, call_next):
        try:
            await asyncio.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await forever_pending()
        except asyncio.CancelledError:
            cancelled.append(True)
            raise

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ask(sync_client(Simulator(), interrupted), streamed)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert cancelled == [True]


@each_mode
def test_a_call_from_inside_a_layer_is_an_error_not_a_deadlock(streamed):
    async def nested(request, call_next):
        return ask(sync_client(Simulator("Inner.")), streamed)

    with pytest.raises(RuntimeError, match="await a Client there"):
        sync_client(Simulator(), nested).complete("Hi")


def test_a_plain_tool_may_use_a_sync_client():
    def consult() -> str:
        return sync_client(Simulator("Inner.")).complete("Hi").text

    response = sync_client(Simulator(call("consult"), "Done."), ToolLoop([consult])).complete("Hi")
    assert response.new_messages[1].content == "Inner."


@each_mode
def test_system_exit_in_a_layer_is_raised_in_the_caller_and_the_loop_lives_on(streamed):
    async def leave(request, call_next):
        raise SystemExit(3)

    with pytest.raises(SystemExit) as caught:
        ask(sync_client(Simulator(), leave), streamed)
    assert caught.value.code == 3
    assert sync_client(Simulator("Hello.")).complete("Hi").text == "Hello."


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_used_client_works_on_both_sides_of_a_fork():
    client = sync_client(Simulator(forever("Hello.")))
    client.complete("Hi")
    if (pid := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(30)
            status = int(client.complete("Hi").text != "Hello.")
        finally:
            os._exit(status)
    assert client.complete("Hi").text == "Hello."
    assert os.waitpid(pid, 0)[1] == 0


def test_the_call_waits_for_a_plain_sink_and_stops_if_it_raises():
    def delete():
        pytest.fail("the tool ran")

    def veto(event):
        if event.type == "tool_call_end":
            threading.Event().wait(0.05)
            raise PermissionError

    model = Simulator(call("delete"))
    with pytest.raises(PermissionError):
        sync_client(model, ToolLoop([delete])).complete("Hi", on_event=veto)
    assert len(model.calls) == 1


def test_a_sink_object_may_be_async():
    class Collector(list):
        async def __call__(self, event):
            self.append(event.text)

    sync_client(Simulator("Hello.")).complete("Hi", on_event=(texts := Collector()))
    assert texts == ["Hello."]
