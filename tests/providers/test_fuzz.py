"""Whatever a server sends, the result is a value or one of our errors."""

import contextlib
import copy
import pickle

from hypothesis import given
from hypothesis import strategies as st

import stackllm as s
from tests.providers import wires as w
from tests.providers.samples import REPLIES, scalars

FIELDS = """
    type id index name text content role error message code status details detail metadata raw
    usage delta input stop_reason signature thinking citations incomplete choices finish_reason
    tool_calls function function_call arguments reasoning reasoning_details refusal x_groq object
    candidates parts functionCall args finishReason promptFeedback blockReason groundingChunks
    retryDelay reason request_id data source tool_use_id cache_control
    output item response summary call_id
    annotations toolUse toolResult reasoningContent citationsContent contentBlockDelta messageStop
"""
VALUES = "error text thinking tool_use tool_result image user assistant stop length STOP 429"
anything = st.recursive(
    scalars
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(["", *VALUES.split()]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=4)
    ),
    max_leaves=8,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(draw, value):
    """A copy with a few of its parts replaced, removed or added to."""
    value = copy.deepcopy(value)
    for _ in range(draw(st.integers(1, 3))):
        if found := list(places(value)):
            parent, key = found[draw(st.integers(0, len(found) - 1))]
            match draw(st.sampled_from(["replace", "remove", "add"])):
                case "replace":
                    parent[key] = draw(anything)
                case "remove":
                    del parent[key]
                case _ if isinstance(parent, dict):
                    parent[draw(st.sampled_from(FIELDS.split()))] = draw(anything)
                case _:
                    parent.insert(key, copy.deepcopy(parent[key]))
    return value


async def use(vendor, reply, *, stream):
    """Read a reply, and do with the result what a program would."""
    try:
        response = (
            (await w.streamed(vendor, reply))[0] if stream else await w.received(vendor, reply)
        )
    except s.ProviderError as error:
        assert str(pickle.loads(pickle.dumps(error))) == str(error)  # noqa: PT017
        return
    assert isinstance(response.text + response.reasoning, str)
    assert isinstance(response.citations, tuple)
    ask = s.UserMessage(content="Hi")
    results = [s.ToolMessage(tool_call_id=call.id, content="done") for call in response.tool_calls]
    history = s.load_messages(s.dump_messages([ask, response.message, *results, ask]))
    for target in map(w.provider_for, w.FORMATS):
        with contextlib.suppress(s.InvalidRequestError):
            target.encode(s.Request(target, history))


@w.each_format
@given(code=st.sampled_from([200, 200, 400, 404, 429, 503]), body=anything, stream=st.booleans())
async def test_any_json_under_any_status(vendor, code, body, stream):
    await use(vendor, w.status(code, body), stream=stream)


@w.each_format
@given(events=st.lists(anything, max_size=4))
async def test_any_events(vendor, events):
    await use(vendor, w.stream_for(vendor, w.frames_for(vendor, [*events, "[DONE]"])), stream=True)


@w.each_format
@given(data=st.data())
async def test_a_damaged_reply(vendor, data):
    body, events = data.draw(REPLIES[vendor])
    await use(vendor, w.status(200, mutated(data.draw, body)), stream=False)
    damaged = w.frames_for(vendor, mutated(data.draw, events))
    await use(vendor, w.stream_for(vendor, damaged), stream=True)


@w.each_format
@given(data=st.data(), code=st.sampled_from([200, 400, 429, 500]))
async def test_a_damaged_error(vendor, data, code):
    body = w.google_error(429, "RESOURCE_EXHAUSTED", "No.", {"retryDelay": "1s", "reason": "X"})
    await use(vendor, w.status(code, mutated(data.draw, body | {"request_id": "r"})), stream=False)


@w.each_vendor
@given(data=st.data())
async def test_a_damaged_model_list(vendor, data):
    body = mutated(data.draw, {"data": [{"id": "a", "aliases": []}, {"id": "m", "status": "up"}]})
    with contextlib.suppress(s.ProviderError):
        assert await w.provider_for(vendor, w.Server(body)).ready() is None


@given(data=st.data())
def test_a_damaged_history_to_import(data):
    image = {"type": "image", "source": {"type": "url", "url": "u"}, "cache_control": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    turns = [data.draw(REPLIES[s.Anthropic])[0], {"role": "user", "content": [result, image]}]
    with contextlib.suppress(s.InvalidRequestError):
        assert all(m.role for m in s.messages_from_anthropic(mutated(data.draw, turns)))
