"""Random stacks of the built-in layers, under random faults, tenants, streams and cancellations.

For a longer search, set STACKLLM_RANDOM_STACKS to the number of stacks to try, and pass
`--hypothesis-seed=N --timeout=0`.
"""

import asyncio
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from stackllm import BudgetExceededError, Client, Response, StackLLMError, Tokens
from stackllm.middleware import Budget, Cost, RateLimit
from tests.amounts import amount
from tests.calls import forever_pending, schema_of, text_of
from tests.random_stacks.layers import AMPLE, build, one_of, recipes
from tests.random_stacks.virtual_time import VirtualLoop
from tests.random_stacks.world import ESTIMATE, FAULTS, OLD_TURNS, STORE_SECONDS, World

TENANTS = ("acme", "bolt")
HEADERS = {"bolt": {"x-api-key": "bolts-own-key"}}
# A prompt with a # gets its caller's number, and makes the model call the tool twice.
PROMPTS = (
    "chat",
    "chat",
    "json",
    "sloppy json",
    "job #",
    "crash #",
    "deferred #",
    "deferred #",
    "unapprovable #",
)
MODES = ("buffered", "streamed", "buffered", "streamed", "stalled sink", "broken sink")
faults = st.lists(
    st.tuples(one_of(0, 0, 1, 2), one_of("long 429", *FAULTS), one_of(1, 1, 3)), max_size=3
)
# Hypothesis favours short lists, and most faults need several callers at once.
crowds = one_of("stalled sink", *MODES).map(
    lambda mode: [("acme", mode), ("acme", "buffered"), ("bolt", "streamed"), ("acme", "streamed")]
)
bursts = st.tuples(
    one_of(*PROMPTS),
    one_of(False, False, True),
    crowds | st.lists(st.tuples(one_of(*TENANTS), one_of(*MODES)), min_size=1, max_size=4),
)
HUNG_AFTER = 4 * 3600
"""Seconds on the fake clock, which are enough for every call to pass one limit of 1 a minute."""
LAG = 20 * STORE_SECONDS
"""How much later than its admission a request may be sent, in a stack with remote stores."""


@dataclass
class Caller:
    tenant: str
    prompt: str
    mode: str
    messages: list
    task: asyncio.Task = None
    outcome: Response | BaseException = None
    events: list = field(default_factory=list)
    cancelled: bool = False
    resumed: bool = False

    async def call(self, client, **arguments):
        try:
            self.outcome = await client.complete(
                self.messages,
                response_schema=schema_of(echo="string") if "json" in self.prompt else None,
                on_event=None if self.mode == "buffered" else self.sink,
                headers=HEADERS.get(self.tenant),
                **arguments,
            )
        except BaseException as error:  # a cancellation too, which says what had been spent
            self.outcome = error

    async def sink(self, event):
        self.events.append(event)
        if self.mode == "stalled sink":
            await forever_pending()
        if self.mode == "broken sink":
            raise ConnectionResetError


class RandomStack(RuleBasedStateMachine):
    @initialize(recipe=recipes, traced=one_of(False, False, True), faults=faults, burst=bursts)
    def build_client(self, recipe, traced, faults, burst):
        self.world, self.callers, self.approved, self.loop_errors = World(traced), [], set(), []
        self.loop = VirtualLoop(self.world.clock)
        self.loop.set_exception_handler(lambda loop, context: self.loop_errors.append(context))
        self.layers = [*build(recipe, self.world), self.world.record]
        self.client = Client(self.world.providers[0], layers=self.layers, config={"max_tokens": 20})
        self.lag = LAG if any(x.store for x in self._layers(Budget | RateLimit)) else 0.001
        self.break_providers(faults)
        self.call(burst, 0)

    @rule(burst=bursts, seconds=one_of(0, 0.25, 5))
    def call(self, burst, seconds):
        prompt, is_long, callers = burst
        history = OLD_TURNS if is_long else ()
        for tenant, mode in callers:
            text = prompt.replace("#", f"#{len(self.callers)}.")
            self._start(Caller(tenant, text, mode, [*history, {"role": "user", "content": text}]))
        self.pass_time(seconds)

    @rule(verdict=one_of(True, False))
    def resume_deferred(self, verdict):
        for caller in self.callers.copy():
            if (calls := getattr(caller.outcome, "deferred", ())) and not caller.resumed:
                caller.resumed = True
                self.approved |= {call.arguments["job"] for call in calls if verdict}
                history = [*caller.messages, *caller.outcome.new_messages]
                approvals = {call.digest: verdict for call in calls}
                self._start(Caller(caller.tenant, caller.prompt, "streamed", history), approvals)

    @rule(after=one_of(0, 1, 2, 3), lost=one_of("command", "reply"))
    def break_store(self, after, lost):
        if not self.world.store_faults:  # a run of failures would outlast a lease
            self.world.store_faults.extend([None] * after + [lost])

    @rule(faults=faults)
    def break_providers(self, faults):
        for provider, fault, times in faults:
            self.world.faults[provider].extend([fault] * times)

    @rule(which=st.integers(0, 9))
    def cancel(self, which):
        if running := [caller for caller in self.callers if not caller.task.done()]:
            self._cancel(running[which % len(running)])

    @rule(seconds=one_of(0.03, 0.25, 0.55, 1, 5, 25, 70))
    def pass_time(self, seconds):
        self.loop.run_until_complete(self.world.clock.sleep(seconds))

    @invariant()
    def no_limit_is_passed(self):
        for limit in self._layers(RateLimit):
            groups = defaultdict(list)
            for sent in self.world.sent:
                groups[sent.provider, limit.key and sent.tenant].append(sent)
            for group in groups.values():
                if most := limit.max_concurrency:
                    assert sum(sent.open for sent in group) <= most, (limit, group)
                for first in group:
                    window = [sent for sent in group if 0 <= sent.at - first.at < 60 - self.lag]
                    if most := limit.requests_per_minute:
                        assert len(window) <= most, (limit, window)
                    if most := limit.tokens_per_minute:
                        assert sum(sent.charge[0] for sent in window) <= most, (limit, window)

    @invariant()
    def no_budget_is_passed(self):
        for budget in self._layers(Budget):
            used = Counter()
            for sent in self.world.sent:
                period, since = divmod(sent.at, budget.period or float("inf"))
                if not period or since > self.lag:  # or it may belong to the period before
                    used[period, budget.key and sent.tenant] += sent.charge[0]
            assert max(used.values(), default=0) <= budget.tokens, (budget, self.world.sent)

    @invariant()
    def a_waiting_call_holds_nothing(self):
        if not any(layer.store for layer in self._layers(Budget | RateLimit)):  # they lag
            self.loop.run_until_complete(self._check_holdings())

    @invariant()
    def no_tool_runs_twice_or_unapproved(self):
        assert set(self.world.runs.values()) <= {1}
        guarded = {job for job in self.world.runs if job.startswith(("deferred", "unapprovable"))}
        assert guarded <= self.approved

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
        # A stalled sink keeps its call's reservations, but it may not block anyone otherwise.
        holds_room = any(x.max_concurrency or x.tokens_per_minute for x in self._layers(RateLimit))
        stalled = [caller for caller in self.callers if caller.mode == "stalled sink"]
        if not holds_room and all(budget.tokens == AMPLE for budget in self._layers(Budget)):
            await self._wait_for(
                [caller for caller in self.callers if caller.mode != "stalled sink"]
            )
        for caller in stalled:
            self._cancel(caller)
        await self._wait_for(self.callers)
        self.resume_deferred(True)
        await self._wait_for(self.callers)
        self.world.store_faults.clear()
        self.no_limit_is_passed()
        self.no_budget_is_passed()
        self.no_tool_runs_twice_or_unapproved()
        for number, caller in enumerate(self.callers):
            self._check_outcome(number, caller)
        await self._check_charges()
        await self._check_refusals()
        await self._check_dollars()
        await self._check_nothing_is_left()

    async def _wait_for(self, callers):
        if callers:
            _, hung = await asyncio.wait([caller.task for caller in callers], timeout=HUNG_AFTER)
            assert not hung, [caller for caller in callers if caller.task in hung]

    def _check_outcome(self, number, caller):
        outcome = caller.outcome
        if outcome is None or isinstance(outcome, asyncio.CancelledError):
            assert caller.cancelled
            return
        if isinstance(outcome, BaseException):
            own = ConnectionResetError if caller.mode == "broken sink" else StackLLMError
            if not isinstance(outcome, StackLLMError | own) and "approval" not in str(outcome):
                raise outcome
        else:
            self._check_answer(caller, outcome)
            answered = [s for s in self.world.sent if s.caller == number and s.answered]
            assert outcome.total_tokens.total >= sum(sent.charge[0] for sent in answered)
        if any(job.startswith(f"first {caller.prompt}") for job in self.world.runs):
            kept = [*caller.messages, *getattr(outcome, "new_messages", ())]
            has_result = any(getattr(message, "role", None) == "tool" for message in kept)
            assert has_result, f"{outcome!r} lost a finished turn"

    def _check_answer(self, caller, response):
        if response.deferred:
            [call] = response.deferred
            assert call.arguments["job"].startswith(caller.prompt)
        elif "json" in caller.prompt:
            assert response.parsed == {"echo": caller.prompt}
        else:
            assert response.text == f"Echo of {caller.prompt}"
            assert caller.mode == "buffered" or text_of(caller.events) == response.text
        asked = {(sent.tenant, sent.prompt) for sent in self.world.sent if sent.answered}
        assert (caller.tenant, caller.prompt) in asked, "it was served another tenant's reply"

    async def _check_holdings(self):
        """Only the requests that are in flight have slots and reserved tokens."""
        await self.world.clock.sleep(1e-6)  # time passes once every task has come to rest
        for tenant in TENANTS:
            for limit in (x for x in self._layers(RateLimit) if x.max_concurrency):
                for provider in self.world.providers:
                    free = (await limit.remaining(provider, tenant))["max_concurrency"]
                    in_flight = self._in_flight(limit, tenant).count(provider.model)
                    assert limit.max_concurrency - free == in_flight, limit
            for budget in self._lifelong_budgets():
                left, spent = await budget.remaining(tenant), await budget.spent(tenant)
                reserved = budget.tokens - left["tokens"] - spent["tokens"]
                assert reserved == ESTIMATE.total * len(self._in_flight(budget, tenant)), budget

    def _in_flight(self, layer, tenant):
        """The provider of each open request that `layer` counts together with `tenant`'s."""
        counted = (sent for sent in self.world.sent if not layer.key or sent.tenant == tenant)
        return [sent.provider for sent in counted if sent.open]

    async def _check_charges(self):
        for budget in self._lifelong_budgets():
            for tenant in TENANTS if budget.key else (None,):
                charges = [s.charge for s in self.world.sent if tenant in (None, s.tenant)]
                least, most = (sum(charge[end] for charge in charges) for end in (0, 1))
                spent = (await budget.spent(tenant))["tokens"]
                assert least <= spent <= most, self.world.sent
                assert (await budget.remaining(tenant))["tokens"] == budget.tokens - spent

    async def _check_refusals(self):
        """A call is refused only for its own credential's 429, or a budget that is really spent."""
        for caller in self.callers:
            outcome, own_key = caller.outcome, caller.tenant in HEADERS
            if isinstance(outcome, StackLLMError) and "a 429" in str(outcome):
                limited = [sent for sent in self.world.sent if sent.status == 429]
                # The caller's key is for the first provider's format, and goes to no other.
                assert any(s.own_key == own_key or s.provider != "model-0" for s in limited)
            budgets = self._layers(Budget)
            is_final = isinstance(outcome, BudgetExceededError) and "max_wait" not in str(outcome)
            if is_final and budgets == self._lifelong_budgets():
                left = [(await budget.remaining(caller.tenant))["tokens"] for budget in budgets]
                assert min(left) < ESTIMATE.total, outcome

    async def _check_dollars(self):
        """The callers' costs, the counter and each budget agree."""
        if not self._layers(Cost):
            return
        used = [getattr(caller.outcome, "total_tokens", Tokens()) for caller in self.callers]
        total = pytest.approx(float(sum(tokens.cost or 0 for tokens in used)), abs=1e-12)
        telemetry = self.world.telemetry
        counts = telemetry.counts("cost.usd") if "stackllm.cost.usd" in telemetry.metrics() else {}
        assert sum(counts.values()) == total, (self.callers, self.world.sent)
        for budget in self._lifelong_budgets():
            spent = [await budget.spent(tenant) for tenant in (TENANTS if budget.key else [None])]
            assert sum(each["usd"] for each in spent) == total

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
        assert not self.loop_errors

    def _start(self, caller, approvals=None):
        context = {"tenant": caller.tenant, "caller": len(self.callers), "prompt": caller.prompt}
        call = caller.call(self.client, context=context, approvals=approvals)
        caller.task = self.loop.create_task(call)
        self.callers.append(caller)

    def _cancel(self, caller):
        caller.cancelled = True
        caller.task.cancel()

    def _layers(self, kind):
        return [layer for layer in self.layers if isinstance(layer, kind)]

    def _lifelong_budgets(self):
        return [budget for budget in self._layers(Budget) if budget.period is None]


SEARCH = int(os.environ.get("STACKLLM_RANDOM_STACKS", "0"))
TestRandomStacks = RandomStack.TestCase
TestRandomStacks.settings = settings(
    max_examples=SEARCH or amount(in_ci=300, otherwise=30),
    derandomize=not SEARCH,
    stateful_step_count=10,
)
