"""Random stacks of the built-in layers, under random faults, tenants, streams and cancellations.

For a longer search, set STACKLLM_RANDOM_STACKS to the number of stacks to try.
"""

import asyncio
import os
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from stackllm import Client, StackLLMError
from stackllm.middleware import Budget, RateLimit
from tests.calls import forever_pending, schema_of, text_of
from tests.random_stacks.layers import build, one_of, recipes
from tests.random_stacks.world import FAULTS, World

TENANTS = ("acme", "bolt")
# A prompt with a # gets its caller's number, and makes the model call the tool twice.
PROMPTS = (
    "chat",
    "chat",
    "json",
    "sloppy json",
    "job #",
    "crash #",
    "deferred #",
    "unapprovable #",
)
HUNG_AFTER = 30
"""Real seconds. Every wait here is on the fake clock, so only a deadlock takes this long."""


@dataclass
class Caller:
    tenant: str
    prompt: str
    mode: str
    task: asyncio.Task = None
    events: list = field(default_factory=list)
    cancelled: bool = False

    async def sink(self, event):
        self.events.append(event)
        if self.mode == "stalled sink":
            await forever_pending()
        if self.mode == "broken sink":
            raise ConnectionResetError


class RandomStack(RuleBasedStateMachine):
    @initialize(recipe=recipes)
    def build_client(self, recipe):
        self.loop, self.world, self.callers = asyncio.new_event_loop(), World(), []
        self.layers = [*build(recipe, self.world), self.world.record]
        self.client = Client(self.world.providers[0], layers=self.layers, config={"max_tokens": 20})

    @rule(
        tenant=one_of(*TENANTS),
        prompt=one_of(*PROMPTS),
        modes=st.lists(
            one_of("buffered", "streamed", "stalled sink", "broken sink"), min_size=1, max_size=3
        ),
    )
    def call(self, tenant, prompt, modes):
        for mode in modes:
            number = len(self.callers)
            caller = Caller(tenant, prompt.replace("#", f"#{number}"), mode)
            call = self.client.complete(
                caller.prompt,
                response_schema=schema_of(echo="string") if "json" in prompt else None,
                on_event=None if mode == "buffered" else caller.sink,
                context={"tenant": tenant, "caller": number, "prompt": caller.prompt},
            )
            caller.task = self.loop.create_task(call)
            self.callers.append(caller)
        self.pass_time(0)

    @rule(provider=one_of(0, 0, 1, 2), fault=one_of(*FAULTS), times=one_of(1, 3))
    def break_provider(self, provider, fault, times):
        self.world.faults[provider].extend([fault] * times)

    @rule(which=st.integers(0, 9))
    def cancel(self, which):
        if running := [caller for caller in self.callers if not caller.task.done()]:
            self._cancel(running[which % len(running)])

    @rule(seconds=one_of(0.25, 1, 25, 70))
    def pass_time(self, seconds):
        self.loop.run_until_complete(self.world.clock.sleep(seconds))

    @invariant()
    def no_limit_is_passed(self):
        for limit in self._layers(RateLimit):
            groups = {}
            for sent in self.world.sent:
                groups.setdefault((sent.provider, limit.key and sent.tenant), []).append(sent)
            for group in groups.values():
                if most := limit.requests_per_minute:
                    spans = [b.at - a.at for a, b in zip(group, group[most:], strict=False)]
                    assert all(span > 59.99 for span in spans), (limit, group)
                if most := limit.max_concurrency:
                    assert sum(sent.open for sent in group) <= most, (limit, group)

    @invariant()
    def no_tool_runs_twice_or_unapproved(self):
        assert set(self.world.runs.values()) <= {1}
        assert not [job for job in self.world.runs if job.startswith(("deferred", "unapprovable"))]

    def teardown(self):
        if not hasattr(self, "loop"):
            return
        try:
            self.loop.run_until_complete(self._finish())
        finally:
            for task in (left := asyncio.all_tasks(self.loop)):
                task.cancel()
            if left:
                self.loop.run_until_complete(asyncio.wait(left, timeout=HUNG_AFTER))
            self.loop.close()

    async def _finish(self):
        # A stalled sink may keep a slot that it was given, but it may not block anyone otherwise.
        holds_slots = any(limit.max_concurrency for limit in self._layers(RateLimit))
        stalled = [caller for caller in self.callers if caller.mode == "stalled sink"]
        if not (holds_slots or self._layers(Budget)):
            await self._wait_for(
                [caller for caller in self.callers if caller.mode != "stalled sink"]
            )
        for caller in stalled:
            self._cancel(caller)
        await self._wait_for(self.callers)
        self.no_limit_is_passed()
        self.no_tool_runs_twice_or_unapproved()
        for number, caller in enumerate(self.callers):
            self._check_outcome(number, caller)
        await self._check_charges()
        await self._check_nothing_is_left()

    async def _wait_for(self, callers):
        if callers:
            _, hung = await asyncio.wait([caller.task for caller in callers], timeout=HUNG_AFTER)
            assert not hung, [caller for caller in callers if caller.task in hung]

    def _check_outcome(self, number, caller):
        if caller.task.cancelled():
            assert caller.cancelled
            return
        outcome = caller.task.exception() or caller.task.result()
        if isinstance(outcome, Exception):
            own = ConnectionResetError if caller.mode == "broken sink" else StackLLMError
            if not isinstance(outcome, StackLLMError | own) and "approval" not in str(outcome):
                raise outcome
        else:
            self._check_answer(caller, outcome)
            answered = [s for s in self.world.sent if s.caller == number and s.answered]
            assert outcome.total_tokens.total >= sum(sent.charge[0] for sent in answered)
        if self.world.runs[f"first {caller.prompt}"]:
            kept = getattr(outcome, "new_messages", ())
            assert [m for m in kept if m.role == "tool"], f"{outcome!r} lost a finished turn"

    def _check_answer(self, caller, response):
        if response.deferred:
            assert [call.arguments["job"] for call in response.deferred] == [caller.prompt]
        elif "json" in caller.prompt:
            assert response.parsed == {"echo": caller.prompt}
        else:
            assert response.text == f"Echo of {caller.prompt}"
            assert caller.mode == "buffered" or text_of(caller.events) == response.text
        asked = {(sent.tenant, sent.prompt) for sent in self.world.sent if sent.answered}
        assert (caller.tenant, caller.prompt) in asked, "it was served another tenant's reply"

    async def _check_charges(self):
        for budget in self._layers(Budget):
            for tenant in TENANTS if budget.key else (None,):
                charges = [s.charge for s in self.world.sent if tenant in (None, s.tenant)]
                least, most = (sum(charge[end] for charge in charges) for end in (0, 1))
                charged = budget.tokens - (await budget.remaining(tenant))["tokens"]
                assert least <= charged <= min(most, budget.tokens), self.world.sent

    async def _check_nothing_is_left(self):
        self.world.clock.advance(61)
        for limit in self._layers(RateLimit):
            for provider in self.world.providers:
                for tenant in TENANTS:
                    free = await limit.remaining(provider, tenant)
                    assert free == {name: getattr(limit, name) for name in free}
        await self.client.aclose()
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert not any(sent.open for sent in self.world.sent)

    def _cancel(self, caller):
        caller.cancelled = True
        caller.task.cancel()

    def _layers(self, kind):
        return [layer for layer in self.layers if isinstance(layer, kind)]


TestRandomStacks = RandomStack.TestCase
TestRandomStacks.settings = settings(
    max_examples=int(os.environ.get("STACKLLM_RANDOM_STACKS", "60")), stateful_step_count=15
)
