"""Limits shared by real processes, which may be forked or killed."""

import asyncio
import multiprocessing
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

import pytest

from stackllm.middleware import Budget, Cache, RateLimit
from stackllm.testing import Simulator, forever, say
from tests.amounts import slow
from tests.middleware.stores.support import Gate, client_with, until
from tests.middleware.stores.worker import LEASE, leased_layers

pytest_plugins = ["tests.middleware.stores.fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@asynccontextmanager
async def workers(count, *arguments):
    """The processes, and a list that fills with the lines that they print."""
    lines, command = [], (sys.executable, "-m", "tests.middleware.stores.worker", *arguments)
    options = {"stdin": PIPE, "stdout": PIPE, "cwd": Path(__file__).parents[3]}
    processes = [await asyncio.create_subprocess_exec(*command, **options) for _ in range(count)]

    async def read(process):
        async for line in process.stdout:
            lines.append(line.decode().strip())

    readers = asyncio.gather(*map(read, processes))
    try:
        yield processes, lines
    finally:
        for process in processes:
            if process.returncode is None:
                process.kill()
            process.stdin.close()
            await process.wait()
        await readers


@slow
async def test_24_calls_from_3_processes_stay_within_2000_tokens_a_minute(store_url):
    # Five reservations of 400 fill the limit. Settled at 320, they leave room for just one more.
    async with workers(3, "burst", store_url) as (processes, lines):

        def set_clocks(seconds):
            for process in processes:
                process.stdin.write(b"%f\n" % seconds)

        await until(lambda: lines.count("ready") == 3)
        for minute in range(1, 5):
            set_clocks(60 * minute)
            await until(lambda sent=6 * minute: lines.count("sent") >= sent)
            await asyncio.sleep(0.4)
            # The clocks don't move at the same instant. Bring them close to the window's end first,
            # or a late one would date a call a whole minute before the others' time.
            set_clocks(60 * (minute + 1) - minute)
            await asyncio.sleep(0.2)
            assert lines.count("sent") == 6 * minute
        for process in processes:
            process.stdin.close()
        assert [await process.wait() for process in processes] == [0, 0, 0]


@slow
async def test_a_long_call_whose_process_is_killed_frees_its_slot_and_is_charged(store_url):
    limit, budget = leased_layers(store_url)
    simulator = Simulator(say("Hi.").with_usage(30, 10))
    async with client_with(simulator, limit, budget) as client:
        async with workers(1, "hang", store_url) as (_, lines):
            await until(lambda: lines)
            waiting = asyncio.create_task(client.complete("Hi"))
            await asyncio.sleep(1.5 * LEASE)
            assert (simulator.call_count, await budget.remaining()) == (0, {"tokens": 600})
        await waiting
        await asyncio.sleep(LEASE / 3)  # the two leases were renewed at slightly different times
        assert await budget.remaining() == {"tokens": 560}
        assert await budget.spent() == {"tokens": 440}


def fork(work):
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(work()))
    child.start()
    return child


async def exit_code(child):
    await asyncio.to_thread(child.join, 60)
    child.kill()
    return child.exitcode


@slow
async def test_a_parent_and_its_forked_child_share_one_budget(store_url):
    budget, limit = (
        Budget(tokens=10_000, store=store_url),
        RateLimit(max_concurrency=2, store=store_url),
    )
    client = client_with(Simulator(forever(say("Hi.").with_usage(30, 10))), budget, limit)

    async def work():
        await asyncio.gather(*(client.complete("Hi") for _ in range(20)))
        await client.aclose()

    await client.complete("Hi")
    child = fork(work)
    await work()
    assert await exit_code(child) == 0
    assert await budget.remaining() == {"tokens": 10_000 - 41 * 40}
    await client.aclose()


@slow
async def test_a_forked_child_doesnt_wait_for_its_parents_calls():
    simulator = Simulator(gate := Gate(), forever("Hi."))
    client = client_with(simulator, RateLimit(max_concurrency=1), Cache())
    calls = asyncio.gather(client.complete("Hi"), client.complete("Queued"))
    await gate.reached_by(1)
    assert await exit_code(fork(lambda: client.complete("Hi"))) == 0
    gate.opened.set()
    await calls
