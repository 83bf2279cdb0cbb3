"""The ways that services run Python. Each needs an interpreter of its own."""

import subprocess
import sys

import pytest

from stackllm.testing import Simulator, forever, serve

PRELUDE = """
import asyncio, os, signal, sys, threading, time
from stackllm import Client, OpenAI, SyncClient, fast_transport, run_in_thread
url = sys.argv[1].replace("127.0.0.1", "localhost") + "/v1"  # a name, so that it is looked up
provider = OpenAI("m", api_key="", base_url=url)
"""


@pytest.fixture(scope="module")
def url():
    with serve(Simulator(forever("One two."))) as url:
        yield url


def output_of(program, url, first=""):
    command = [sys.executable, "-c", first + PRELUDE + program, url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_thread_can_call_after_the_main_thread_has_ended(url):
    program = """
def work():
    threading.main_thread().join()
    for each in provider, provider.replace(transport=fast_transport()):
        print(SyncClient(each).complete("Hi").text)
threading.Thread(target=work).start()
"""
    assert output_of(program, url) == ["One two."] * 2


def test_iterators_left_open_at_exit_have_their_calls_cancelled(url, tmp_path):
    program = f"""
hanging = threading.Semaphore(0)
async def hang(request, call_next):
    response = await call_next(request)
    if request.messages[0].content == "hang":
        try:
            hanging.release()
            await asyncio.Event().wait()
        finally:
            print("cancelled")
    return response

client = SyncClient(provider, layers=[hang])
def answers():
    with client:
        yield from client.map(["Hi", "hang"])
mapped = answers()
rows = client.bulk(enumerate(["hang", "Hi"]), checkpoint={str(tmp_path / "job.db")!r})
stream = client.stream("hang").__enter__()
next(mapped), next(rows), [hanging.acquire() for _ in range(3)]
"""
    assert output_of(program, url) == ["cancelled"] * 3


def test_under_gevent_calls_overlap_and_other_greenlets_see_no_event_loop(url, tmp_path):
    program = f"""
everyone, application = asyncio.Barrier(4), gevent.get_hub()
async def meet(request, call_next):
    await everyone.wait()
    assert await run_in_thread(gevent.get_hub) is application
    return await call_next(request)

client = SyncClient(provider, layers=[meet])
def streamed():
    with client.stream("Hi") as stream:
        return "".join(stream.text())
calls = [
    streamed,
    lambda: client.complete("Hi", on_event=lambda event: gevent.sleep(0)).text,
    lambda: next(client.map(["Hi"])).text,
    lambda: dict(client.bulk([(1, "Hi")], checkpoint={str(tmp_path / "job.db")!r}))[1].text,
]
for greenlet in [gevent.spawn(call) for call in calls]:
    print(greenlet.get())
print(asyncio.run(asyncio.sleep(0, "own loop")))
"""
    patch = "import gevent.monkey; gevent.monkey.patch_all()"
    assert output_of(program, url, patch) == [*["One two."] * 4, "own loop"]


def test_a_fork_waits_until_no_other_threads_call_holds_a_lock(url):
    program = """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
lock, held = threading.Lock(), threading.Event()
async def locking(request, call_next):
    with lock:  # as an import does
        held.set()
        time.sleep(0.05)
    return await call_next(request)

for call in (
    lambda: SyncClient(provider, layers=[locking]).complete("Hi"),
    lambda: asyncio.run(Client(provider, layers=[locking]).complete("Hi")),
):
    held.clear()
    (thread := threading.Thread(target=call)).start()
    held.wait()
    if not (pid := os.fork()):
        signal.alarm(30)
        os._exit(lock.locked() or call().text != "One two.")
    thread.join()
    print(os.waitpid(pid, 0)[1])
"""
    assert output_of(program, url) == ["0", "0"]
