"""A seeded state machine: one job, run many times through whatever can befall it.

`STACKLLM_RANDOM_JOBS=500` tries more seeds.
"""

import asyncio
import os
import random
import re
import shutil
import sqlite3
from collections import Counter
from contextlib import aclosing, closing

import httpx
import pytest

from stackllm import Anthropic, Gemini, OpenAI, ProviderError, Response
from stackllm._jobs import batched
from stackllm.middleware import Budget
from stackllm.testing import FakeClock, Simulator, fail, forever, say
from tests.amounts import amount
from tests.calls import client_for, no_retries

SEEDS = int(os.environ.get("STACKLLM_RANDOM_JOBS", "0")) or amount(in_ci=12, otherwise=3)

CAP, TOKENS_PER_REPLY, CONCURRENCY = 10**6, 20, 3


class Service(httpx.AsyncBaseTransport):
    """A vendor that numbers its answers, and bills each one that it has ever handed out."""

    def __init__(self, machine):
        self.machine, self.model = machine, Simulator(forever(self.reply), batch_polls=3)
        self.made, self.billed, self.live, self.cancelled = [], set(), set(), set()
        self.batches, self.outage = {}, []

    def reply(self, received):
        if "invalid" in received.text:
            return fail(400)
        self.made.append(f"{received.text} answer{len(self.made)}.")
        return say(self.made[-1]).with_usage(10, 10)

    async def handle_async_request(self, request):
        await self.machine.moment()
        if self.outage:
            return httpx.Response(self.outage.pop(), json={"error": {"message": "Later."}})
        if b"blocked" in request.content:
            return httpx.Response(403, html="<p>Blocked by a proxy.</p>")
        path, before = request.url.path, len(self.made)
        # The service finishes with a request whether or not its caller stays.
        body, status = await asyncio.shield(self.answer(request, path, before))
        await self.machine.moment()
        return httpx.Response(status, content=body)

    async def answer(self, request, path, before):
        response = await self.model.handle_async_request(request)
        text = (await response.aread()).decode()
        self.billed.update(answers := re.findall(r"text\d+ answer\d+\.", text))
        if request.method == "POST" and "batch" not in path:
            self.live.update(answers)
        elif path.endswith("cancel"):
            self.cancelled.update(self.batches[re.findall(r"\d{6}", path)[0]])
        elif request.method == "POST" and response.status_code == 200:
            self.batches[re.findall(r"\d{6}", text)[0]] = self.made[before:]
        return text.encode(), response.status_code


class Machine:
    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.vendor = self.random.choice([Anthropic, OpenAI, Gemini])
        self.service, self.clock = Service(self), FakeClock()
        self.texts = (f"text{number}" for number in range(10**6))
        self.rows, self.dropped = {id: next(self.texts) for id in range(8)}, {}
        self.lost = set()
        """Live answers that an interrupted run didn't yield. Only these may be bought again."""
        self.moments_left, self.kills, self.log = None, False, []

    def edit(self):
        self.rows[self.random.choice([*self.rows])] = next(self.texts)

    def add(self):
        self.rows |= {text: text for _, text in zip(range(4), self.texts, strict=False)}

    def add_bad_rows(self):
        for _ in range(self.random.randint(1, 3)):
            text = next(self.texts)
            self.rows[text] = self.random.choice(["invalid", "blocked"]) + text

    def drop(self):
        for id in self.random.sample([*self.rows], len(self.rows) // 2):
            self.dropped[id] = self.rows.pop(id)

    def bring_back(self):
        self.rows, self.dropped = self.rows | self.dropped, {}

    def reorder(self):
        self.rows = dict(self.random.sample([*self.rows.items()], len(self.rows)))

    def outage(self):
        self.service.outage = [self.random.choice([429, 503])] * self.random.randint(1, 12)

    async def step(self):
        changes = [self.edit, self.add, self.add_bad_rows, self.drop, self.bring_back]
        for change in self.random.sample([*changes, self.reorder, self.outage], 2):
            change()
        can_cancel = (self.folder / "job.db").exists()
        mode = self.random.choice([False, True, True, "cancel" if can_cancel else True])
        ending = self.random.choice(["kill", "kill", "leave", None])
        await self.run(
            mode, ending and self.random.randint(1, 3 * len(self.rows)), ending == "kill"
        )

    async def moment(self):
        """A point at which the run may be killed or left."""
        if self.moments_left is None:
            return
        self.moments_left -= 1
        if self.moments_left == 0:
            if self.kills:
                self.keep_the_disk_as_it_is()
            self.interrupted.set()
        if self.moments_left <= 0:
            await asyncio.Event().wait()

    def keep_the_disk_as_it_is(self):
        """A kill: later runs get a copy of the files, without what the run's cleanup writes."""
        old, self.folder = self.folder, self.folder / "next"
        self.folder.mkdir()
        for file in old.glob("job.db*"):
            shutil.copy(file, self.folder)
        with (
            closing(sqlite3.connect(old / "budget.db")) as source,
            closing(sqlite3.connect(self.folder / "budget.db")) as copy,
        ):
            source.backup(copy)

    def budget(self):
        return Budget(tokens=CAP, store=f"sqlite:///{self.folder}/budget.db", clock=self.clock)

    async def run(self, mode, moments=None, kills=False):
        self.log.append((mode, moments, kills))
        self.moments_left, self.kills, self.interrupted = moments, kills, asyncio.Event()
        done, live_before, path = {}, set(self.service.live), self.folder / "job.db"

        async def mortal(request, call_next):
            await self.moment()
            response = await call_next(request)
            await self.moment()
            return response

        async def consume():
            client = client_for(
                self.service, self.budget(), no_retries(), mortal, vendor=self.vendor
            )
            job = client.bulk(self.rows, checkpoint=path, batch=mode, concurrency=CONCURRENCY)
            async with client, aclosing(job):
                async for id, outcome in job:
                    done[id] = outcome

        tasks = [asyncio.create_task(work) for work in (consume(), self.interrupted.wait())]
        await asyncio.wait(tasks, timeout=20, return_when=asyncio.FIRST_COMPLETED)
        assert any(task.done() for task in tasks), f"the job hung: {self.log}"
        for task in tasks:
            task.cancel()
        stop, _ = await asyncio.gather(*tasks, return_exceptions=True)
        if isinstance(stop, Exception) and not isinstance(stop, ProviderError):
            raise stop
        for id, outcome in done.items():
            if isinstance(outcome, Response):
                assert outcome.text.startswith(f"{self.rows[id]} answer")
        assert stop is not None or done.keys() == self.rows.keys()
        if self.interrupted.is_set():
            unstored = self.service.live - live_before - self.stored()
            assert len(unstored) <= CONCURRENCY
            self.lost |= unstored
        return done

    def select(self, query):
        with closing(sqlite3.connect(self.folder / "job.db")) as database:
            return database.execute(query).fetchall()

    def stored(self):
        replies = "".join(text for (text,) in self.select("SELECT response FROM replies"))
        return {*re.findall(r"text\d+ answer\d+\.", replies)}

    async def finish(self):
        self.service.outage, mode = [], self.random.choice([False, True])
        self.add()  # evidence that the key is good, should only blocked rows be left
        await self.run(mode)  # it reports what the vendor had failed or cancelled
        done, service = await self.run(mode), self.service
        assert done.keys() == self.rows.keys(), self.log
        good = {id for id, text in self.rows.items() if text.startswith("text")}
        assert {id for id, outcome in done.items() if isinstance(outcome, Response)} == good

        assert self.select("SELECT * FROM batches") == []
        assert set(service.made) - service.billed <= service.cancelled
        paid = Counter(answer.split()[0] for answer in service.billed - self.lost)
        assert max(paid.values()) == 1, self.log

        self.clock.advance(60)  # a killed live call's lease lapses, and it counts as spent
        budget = self.budget()
        spent, left = (await budget.spent())["tokens"], (await budget.remaining())["tokens"]
        await budget.aclose()
        assert spent + left == CAP, self.log
        assert spent >= TOKENS_PER_REPLY * len(service.billed), self.log
        if not any(mode is False and moments for mode, moments, _ in self.log):
            assert spent == TOKENS_PER_REPLY * len(service.billed), self.log


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_every_good_row_gets_its_own_answer_and_is_paid_for_once(seed, tmp_path, monkeypatch):
    machine = Machine(seed, tmp_path)
    monkeypatch.setattr(batched, "_MAX_WAITING_CALLS", machine.random.choice([0, 3, 100]))
    for _ in range(5):
        await machine.step()
    await machine.finish()
