import pickle

import pytest

import stackllm
from stackllm import (
    AllProvidersFailedError,
    AssistantMessage,
    ProviderError,
    Response,
    StackLLMError,
    StructuredOutputError,
    Tokens,
)

RESPONSE = Response(message=AssistantMessage(content="{"), tokens=Tokens(3, 1), request_id="r1")
CLASSES = [getattr(stackllm, name) for name in stackllm.__all__ if name.endswith("Error")]


def example(cls):
    if cls is StructuredOutputError:
        return cls("bad", response=RESPONSE, response_schema={"type": "object"})
    if cls is AllProvidersFailedError:
        return cls("bad", errors=[])
    details = {"status": 500, "raw": {"a": 1}} if issubclass(cls, ProviderError) else {}
    return cls("bad", response=RESPONSE, retry_after=2.0, **details)


@pytest.mark.parametrize("cls", CLASSES)
def test_every_error_is_ours_and_pickles_whole(cls):
    error = example(cls)
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, StackLLMError)
    assert (type(copy), str(copy), vars(copy)) == (cls, str(error), vars(error))


def test_only_the_three_transient_categories_are_retried():
    assert {cls.category for cls in CLASSES if cls.retryable} == {
        "provider_unavailable",
        "provider_rate_limit",
        "provider_model_not_loaded",
    }


def test_an_error_about_a_reply_carries_its_cost_and_id():
    error = example(StructuredOutputError)
    assert (error.total_tokens, error.request_id, error.output_content) == (Tokens(3, 1), "r1", "{")
