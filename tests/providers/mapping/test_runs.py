"""What is remembered about a long history never changes what is sent, and doesn't pile up."""

import copy
import gc
import math
import tracemalloc
import weakref
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stackllm as s
from stackllm.formats._mapping import runs
from stackllm.providers import Host
from tests.amounts import amount
from tests.providers import wires as w
from tests.providers.samples import objects, texts

rarely = st.sampled_from([False] * 15 + [True])
extras = st.just({}).map(dict) | objects
# Values that Python finds equal and JSON doesn't, one that JSON lacks, and a cache hint.
values = st.sampled_from([1, True, 1.0, 0, False, "1", None, math.nan, [], {"type": "ephemeral"}])
keys = st.sampled_from(["a", "b", "cache_control", "type"])
blocks = st.one_of(
    st.builds(s.TextBlock, text=texts, extras=extras, cache=rarely),
    st.builds(s.ThinkingBlock, text=texts, signature=st.none() | texts, extras=extras),
    st.builds(s.OpaqueBlock, data=objects.map(lambda data: {"type": "note"} | data)),
)
inputs = texts | st.lists(
    st.builds(s.TextBlock, text=texts, extras=extras)
    | st.builds(s.ImageBlock.from_bytes, st.just(b"abc"), st.just("image/png")),
    min_size=1,
    max_size=2,
)


@st.composite
def exchanges(draw, number):
    """An assistant turn, and what follows it."""
    prefix = draw(st.sampled_from(["again", "not valid"])) if draw(rarely) else f"c{number}"
    calls = [
        s.ToolCall(
            id=f"{prefix}_{n}",
            name="my.tool" if draw(rarely) else "clean",
            arguments=draw(extras),
            extras=draw(extras),
        )
        for n in range(draw(st.integers(0, 2)))
    ]
    content = [*draw(st.lists(blocks, min_size=not calls, max_size=2)), *calls]
    origin = draw(st.sampled_from([None, None, "anthropic", "openai"]))
    results = [
        s.ToolMessage(
            tool_call_id=call.id, content=draw(inputs), is_error=draw(rarely), extras=draw(extras)
        )
        for call in calls
    ]
    aside = [s.SystemMessage(content="Be brief.")] if draw(rarely) else []
    turn = s.AssistantMessage(content=content, origin=origin, extras=draw(extras))
    return [turn, *aside, *(results or [s.UserMessage(content=draw(inputs))])]


def dicts_in(value):
    """Every dict that can be reached from the value, nested ones too."""
    if isinstance(value, dict):
        return [value, *dicts_in(list(value.values()))]
    if isinstance(value, list | tuple):
        return [found for item in value for found in dicts_in(item)]
    return dicts_in(list(vars(value).values())) if hasattr(value, "to_dict") else []


def outcome(provider, messages, tools=()):
    try:
        return provider.encode(s.Request(provider, messages, tools, {"max_tokens": 9})).body
    except s.InvalidRequestError as error:
        return str(error)


def from_scratch(provider, messages, tools=()):
    with mock.patch.object(runs, "RUN_LENGTH", 10**9):
        return outcome(provider, copy.deepcopy(messages), copy.deepcopy(tools))


def provider_of(vendor, **options):
    return vendor("claude-sonnet-4-5", api_key=w.KEY, **{"base_url": w.URL} | options)


def history(rounds, size=10):
    messages = [s.UserMessage(content="Hi")]
    for n in range(rounds):
        call = s.ToolCall(id=f"c{n}", name="clean", arguments={"n": n})
        messages += [s.AssistantMessage(tool_calls=[call])]
        messages += [s.ToolMessage(tool_call_id=call.id, content="x" * size)]
    return messages


@w.each_format
@settings(max_examples=amount(in_ci=40, otherwise=5))
@given(data=st.data())
def test_a_history_that_grows_and_is_edited_is_encoded_as_if_it_were_new(vendor, data):
    draw, tools = data.draw, [w.CLEAN]
    providers = [provider_of(vendor), provider_of(s.Anthropic, base_url=None)]
    messages = [s.UserMessage(content="Hi")]
    with mock.patch.object(runs, "RUN_LENGTH", draw(st.integers(1, 4))):
        for number in range(10):
            step = draw(st.sampled_from(["grow", "mutate", "mutate", "clear", "swap", "drop"]))
            position = draw(st.integers(0, len(messages) - 1))
            if number < 3 or step == "grow":
                messages += draw(exchanges(number))
            elif step == "swap":
                messages[position] = messages[position].replace(content=draw(texts))
            elif step == "drop":
                del messages[position : position + 2 if position else 0]
            elif reachable := dicts_in(messages):
                target = reachable[draw(st.integers(0, len(reachable) - 1))]
                if step == "clear":
                    target.clear()
                else:
                    target[draw(keys)] = copy.deepcopy(draw(values))
            for provider in providers:
                expected = from_scratch(provider, messages, tools)
                assert [outcome(provider, messages, tools) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("value", [True, 1.0, "1", math.nan])
def test_an_argument_changed_in_place_is_sent_as_it_is_now(value):
    provider, messages = provider_of(s.Anthropic), history(40)
    before = [outcome(provider, messages) for _ in range(3)][-1]
    messages[3].tool_calls[0].arguments["n"] = value
    assert before != outcome(provider, messages) == from_scratch(provider, messages)


def test_a_list_that_model_copy_left_as_content_may_change_too():
    provider, messages = provider_of(s.Anthropic), history(40)
    content = [s.TextBlock(text="Hi")]
    messages[0] = messages[0].model_copy(update={"content": content})
    for _ in range(3):
        outcome(provider, messages)
    content.append(s.TextBlock(text="Appended"))
    assert b"Appended" in outcome(provider, messages)


def test_the_earlier_turns_are_not_encoded_again():
    from stackllm.formats.anthropic import _content

    provider, messages = provider_of(s.Anthropic), history(100)
    for _ in range(2):
        outcome(provider, messages)
    with mock.patch.object(_content, "_result", wraps=_content._result) as encode_result:
        assert outcome(provider, messages).count(b"tool_result") == 100
    assert 0 < encode_result.call_count <= runs.RUN_LENGTH / 2


def test_a_paused_turn_is_trimmed_when_only_an_empty_turn_follows_it():
    provider, messages = provider_of(s.Anthropic), history(15)
    messages += [s.AssistantMessage(content="So "), s.AssistantMessage(origin="anthropic")]
    assert all(b'"So"' in outcome(provider, messages) for _ in range(3))


def test_a_host_that_edits_the_body_is_given_every_turn():
    class Tagging(Host):
        def body(self, provider, body, headers, purpose):
            for turn in body["messages"]:
                turn["role"] += "!"
            return body

    provider, messages = provider_of(s.Anthropic, host=Tagging()), history(40)
    assert [outcome(provider, messages).count(b"!") for _ in range(3)] == [81] * 3


def test_no_memo_keeps_a_conversation_or_its_bytes():
    provider = provider_of(s.Anthropic)
    outcome(provider, history(40))
    tracemalloc.start()
    try:
        messages = history(100, size=10_000)
        for _ in range(3):
            outcome(provider, messages)
        last = weakref.ref(messages[1])
        del messages
        gc.collect()
        assert last() is None
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


def test_the_memos_of_a_sliding_window_stay_within_their_bound(monkeypatch):
    monkeypatch.setattr(runs, "MEMO_BYTES", 1_000_000)
    provider, (first, *rest) = provider_of(s.Anthropic), history(100, size=5000)
    tracemalloc.start()
    try:
        for start in range(0, 32, 2):  # each window has runs of its own, and 0.4 MB in them
            for _ in range(2):
                outcome(provider, [first, *rest[start:]])
            assert tracemalloc.get_traced_memory()[0] < 1_200_000
    finally:
        tracemalloc.stop()
