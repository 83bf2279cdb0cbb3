"""Making a call that is meant to fail."""

import pickle
import traceback

import pytest

from stackllm import StackLLMError
from tests.transports.vendors import KEY


async def failure(client, *, stream=False, secret=KEY):
    """The error that a call raises. Neither it nor any of its causes may hold `secret`."""
    with pytest.raises(StackLLMError) as caught:
        await client.complete("Hi", on_event=(lambda event: None) if stream else None)
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert secret.encode() not in pickle.dumps(caught.value)
    pending = [caught.value]
    for error in pending:
        assert secret not in repr(error) + repr(vars(error))
        assert not getattr(error, "_request", None), "an httpx request holds its headers"
        pending += filter(None, {error.__cause__, error.__context__})
    return caught.value
