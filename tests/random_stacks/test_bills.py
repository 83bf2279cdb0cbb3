"""No stack spends more than its budgets, by the bill that the simulated vendors keep.

The estimate is the built-in one, and the vendors count a fifth more input than it does. That error
is all by which a budget may be passed.
"""

import asyncio
import math
from contextvars import ContextVar
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from stackllm import Client, StackLLMError
from stackllm.middleware import Budget
from stackllm.testing import Simulator, forever, say
from tests.amounts import amount
from tests.calls import forever_pending
from tests.random_stacks.layers import build, one_of, recipes, stored, tenant
from tests.random_stacks.test_random_stacks import HUNG_AFTER, SEARCH, TENANTS, faults
from tests.random_stacks.virtual_time import VirtualLoop
from tests.random_stacks.world import FAULTS, PRICES, World

INPUT_ERROR = 0.2
WORD_TOKENS = 100
WORD = "x" * (4 * WORD_TOKENS - 1) + " "
WORDS_UNSEEN = 2
"""How many words a vendor generates after the last that reached a caller who left."""

budgets = st.tuples(
    one_of({"tokens": 1500}, {"tokens": 6000}, {"usd": 0.01}, {"usd": 0.03, "tokens": 9000}),
    one_of(32_000, 1000),
    one_of(None, tenant),
    one_of(False, False, True),
)
calls = st.tuples(
    one_of(*TENANTS),
    one_of(None, None, 400),
    one_of(100, 900, 2000),
    one_of("buffered", "streamed", "leaves", "cancelled", "cancelled stream", "stalled"),
    one_of(0, 0, 3, 100),
)


@dataclass
class Line:
    """One request on a vendor's bill."""

    tenant: str
    model: str
    wanted: int
    estimate: int
    input: int = 0
    output: int = 0
    words_seen: int = 0

    def amounts(self):
        """For each unit, what was billed, and the part of it that the estimate couldn't know."""
        price, error = PRICES[self.model], max(0, self.input - self.estimate)
        usd = (self.input * price.input + self.output * price.output) / 1e6
        return {
            "tokens": (self.input + self.output, error),
            "usd": (usd, error * price.input / 1e6),
        }


class BillingWorld(World):
    def __init__(self):
        super().__init__(traced=False)
        self.bill, self._line = [], ContextVar("line")

    async def record(self, request, call_next):
        async def sink(event):
            line.words_seen += event.type == "text_delta"
            await request.on_event(event)

        context = request.context
        asked = request.replace(config={"max_tokens": context["max_tokens"]})
        estimate = len(request.provider.encode(asked).body) // 4
        line = Line(context["tenant"], request.provider.model, context["wanted"], estimate)
        self._line.set(line)
        self.bill.append(line)
        try:
            return await call_next(request.replace(on_event=request.on_event and sink))
        except BaseException:
            if request.on_event:  # a vendor stops a stream that has broken, but no other request
                line.output = min(line.output, (line.words_seen + WORDS_UNSEEN) * WORD_TOKENS)
            raise

    def _simulator(self, faults):
        def step(received):
            line = self._line.get()
            input = math.ceil(line.estimate * (1 + INPUT_ERROR))
            output = min(line.wanted, received.max_tokens or math.inf)
            reply = say(WORD * max(1, output // WORD_TOKENS)).with_usage(input, output)
            reply = (reply.truncated() if output < line.wanted else reply).delayed(1, between=0.2)
            if faults:
                reply = FAULTS[faults.popleft()](reply)
            if reply.parts:
                line.input, line.output = reply.usage.input, reply.usage.output
            return reply

        return Simulator(forever(step), clock=self.clock)


async def make_call(client, number, name, max_tokens, wanted, manner, delay):
    async def sink(event):
        if manner == "leaves":
            raise ConnectionResetError
        if manner == "stalled":
            await forever_pending()

    await asyncio.sleep(delay)
    try:
        async with asyncio.timeout(None if manner in ("buffered", "streamed", "leaves") else 1.7):
            await client.complete(
                f"Question {number}",
                max_tokens=max_tokens,
                context={"tenant": name, "wanted": wanted, "max_tokens": max_tokens},
                on_event=None if manner in ("buffered", "cancelled") else sink,
            )
    except (StackLLMError, TimeoutError, ConnectionResetError):
        pass


async def check(world, client, caps, calls):
    async with client, asyncio.timeout(HUNG_AFTER):
        await asyncio.gather(*(make_call(client, n, *call) for n, call in enumerate(calls)))
    for budget in caps:
        for name in TENANTS if budget.key else (None,):
            lines = [line.amounts() for line in world.bill if name in (None, line.tenant)]
            left, spent = await budget.remaining(name), await budget.spent(name)
            for unit, cap in (await budget.cap(name)).items():
                billed, error = (sum(line[unit][part] for line in lines) for part in (0, 1))
                assert billed - error <= min(cap, spent[unit]) + 1e-9, (budget, world.bill)
                assert abs(left[unit] - max(0, cap - spent[unit])) < 1e-9, "some stays reserved"


@settings(
    max_examples=SEARCH or amount(in_ci=100, otherwise=15), derandomize=not SEARCH, deadline=None
)
@given(
    recipes,
    st.lists(budgets, min_size=1, max_size=2),
    faults,
    st.lists(calls, min_size=4, max_size=10),
)
def test_no_stack_spends_more_than_its_budgets(recipe, budgets, faults, calls):
    world = BillingWorld()
    for provider, fault, times in faults:  # the calls go to the second, which needs no max_tokens
        world.faults[provider or 1].extend([fault] * times)
    stack = build(recipe | {"budget": None, "second budget": None}, world)
    caps = [
        Budget(**cap, ceiling=ceiling, key=key, prices=PRICES, **stored(world, remote))
        for cap, ceiling, key, remote in budgets
    ]
    for budget in caps:
        stack = stack.add(budget)
    client = Client(world.providers[1], layers=[*stack, world.record])
    with asyncio.Runner(loop_factory=lambda: VirtualLoop(world.clock)) as runner:
        runner.run(check(world, client, caps, calls))
