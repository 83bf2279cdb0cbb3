"""The layers that random stacks are made of. A new built-in layer joins by a row in `OPTIONAL`."""

from hypothesis import strategies as st

from stackllm import Defer, Tokens
from stackllm.middleware import (
    Balance,
    Budget,
    Cache,
    CircuitBreaker,
    Fallback,
    Logging,
    RateLimit,
    Reask,
    Retry,
    Timeout,
    ToolLoop,
    default_layers,
)

ESTIMATE = Tokens(40, 20)


def tenant(request):
    return request.context["tenant"]


def approve(call, request):
    if call.arguments["job"].startswith("unapprovable"):
        raise ConnectionError("the approval service is down")
    return Defer() if call.arguments["job"].startswith("deferred") else True


def accounted(world, by_tenant):
    key = tenant if by_tenant else None
    return {"key": key, "estimate": lambda request: ESTIMATE, "clock": world.clock}


def one_of(*values):
    return st.sampled_from(values)


LIMIT = (
    lambda w, by_tenant, limits: RateLimit(**limits, **accounted(w, by_tenant)),
    st.booleans(),
    one_of({"requests_per_minute": 1}, {"requests_per_minute": 3}, {"max_concurrency": 1}),
)
BUDGET = (
    lambda w, by_tenant, cap: Budget(tokens=cap, **accounted(w, by_tenant)),
    st.booleans(),
    one_of(200, 100_000),
)

# By name: a function of the world and the settings, and then a strategy for each setting.
OPTIONAL = {
    "logging": (lambda w: Logging(),),
    "timeout": (lambda w, seconds: Timeout(seconds, w.clock), one_of(100, 1000)),
    "tools": (lambda w: ToolLoop([w.work], approve=approve),),
    "fallback": (lambda w, wait: Fallback(w.providers[2], max_wait=wait), one_of(5, 0, None)),
    "balance": (
        lambda w, key: Balance(*w.providers[:2], key=key, clock=w.clock),
        one_of(None, tenant),
    ),
    "reask": (lambda w: Reask(),),
    "cache": (lambda w: Cache(key=tenant, clock=w.clock),),
    "breaker": (lambda w, failures: CircuitBreaker(failures, 20, w.clock), one_of(1, 3)),
    "budget": BUDGET,
    "second budget": BUDGET,
    "limit": LIMIT,
    "second limit": LIMIT,
}

recipes = st.fixed_dictionaries(
    {name: st.none() | st.tuples(*settings) for name, (_, *settings) in OPTIONAL.items()}
)


def build(recipe, world):
    retry = Retry(backoff=lambda attempt: 2**attempt, clock=world.clock)
    stack = default_layers().replace(retry).replace(RateLimit(clock=world.clock))
    for name, settings in recipe.items():
        if settings is not None:
            stack = stack.add(OPTIONAL[name][0](world, *settings))
    return stack
