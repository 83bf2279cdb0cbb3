"""Reading `map()` and `bulk()` in the same way from either client."""

import contextlib
import itertools

import pytest

from stackllm import Client, SyncClient

each_client = pytest.mark.parametrize("kind", [Client, SyncClient])


async def collect(outcomes, into=None, limit=None):
    into = [] if into is None else into
    if hasattr(outcomes, "aclose"):
        async with contextlib.aclosing(outcomes):
            async for outcome in outcomes:
                into.append(outcome)
                if len(into) == limit:
                    break
    else:
        with contextlib.closing(outcomes):
            for outcome in itertools.islice(outcomes, limit):
                into.append(outcome)
    return into
