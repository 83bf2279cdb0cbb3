"""The layers that random stacks are made of. A new built-in layer joins by a row in `OPTIONAL`."""

from hypothesis import strategies as st

from stackllm.middleware import (
    Balance,
    Budget,
    Cache,
    CircuitBreaker,
    Compact,
    Cost,
    Fallback,
    Logging,
    RateLimit,
    Reask,
    Retry,
    Timeout,
    ToolLoop,
)
from tests.random_stacks.world import ESTIMATE, PRICES, RemoteStore

AMPLE = 100_000
"""A budget that no run can use up."""


def tenant(request):
    return request.context["tenant"]


def stored(world, remote):
    return {"store": RemoteStore(world) if remote else None, "clock": world.clock}


def accounted(world, by_tenant, remote):
    key = tenant if by_tenant else None
    return {"key": key, "estimate": lambda request: ESTIMATE, **stored(world, remote)}


def one_of(*values):
    return st.sampled_from(values)


LIMIT = (
    lambda w, limits, *shared: RateLimit(**limits, **accounted(w, *shared)),
    one_of(
        {"requests_per_minute": 1},
        {"requests_per_minute": 3},
        {"tokens_per_minute": 150},
        {"max_concurrency": 1},
        {"max_concurrency": 2, "requests_per_minute": 5},
    ),
    st.booleans(),
    one_of(False, False, False, True),
)
BUDGET = (
    lambda w, cap, period, *shared: Budget(
        tokens=cap, usd=1, period=period, prices=PRICES, **accounted(w, *shared)
    ),
    one_of(AMPLE, AMPLE, AMPLE, 500, 170),
    one_of(None, None, 60),
    st.booleans(),
    one_of(False, False, False, True),
)

# By name: a function of the world and the settings, and then a strategy for each setting.
OPTIONAL = {
    "logging": (lambda w: Logging(),),
    "timeout": (lambda w, seconds: Timeout(seconds, w.clock), one_of(1000, 100, 100, 10, 0.55)),
    "tools": (lambda w: ToolLoop([w.work], approve=w.approve),),
    "compact": (
        lambda w, summarize: Compact(1500, w.providers[2] if summarize else None),
        st.booleans(),
    ),
    "fallback": (
        lambda w, wait, timeout: Fallback(w.providers[2], max_wait=wait, timeout=timeout),
        one_of(5, 0, None),
        one_of(None, None, 20, 0.55),
    ),
    "balance": (
        lambda w, key: Balance(*w.providers[:2], key=key, clock=w.clock),
        one_of(None, tenant),
    ),
    "reask": (lambda w: Reask(),),
    "cache": (lambda w, remote: Cache(key=tenant, **stored(w, remote)), st.booleans()),
    "breaker": (lambda w, failures: CircuitBreaker(failures, 20, w.clock), one_of(1, 3)),
    "outer limit": LIMIT,
    "budget": BUDGET,
    "second budget": BUDGET,
    "limit": LIMIT,
    "cost": (lambda w: Cost(PRICES, clock=w.clock),),
}
SLOTS = {"outer limit": "attempt"}
"""The layers that don't take their usual place. This one goes outside the budgets."""

recipes = st.fixed_dictionaries(
    {name: st.none() | st.tuples(*settings) for name, (_, *settings) in OPTIONAL.items()}
)


def build(recipe, world):
    retry = Retry(backoff=lambda attempt: 2**attempt, clock=world.clock)
    stack = world.telemetry.layers().replace(retry).replace(RateLimit(clock=world.clock))
    for name, settings in recipe.items():
        if settings is not None:
            stack = stack.add(OPTIONAL[name][0](world, *settings), at=SLOTS.get(name))
    return stack
