import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stackllm import (
    AssistantMessage,
    DocumentBlock,
    ImageBlock,
    InvalidRequestError,
    OpaqueBlock,
    RedactedThinkingBlock,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolMessage,
    UserMessage,
    dump_messages,
    load_messages,
)

# Never regenerate this file: it stands for what users have stored.
SAMPLE = Path(__file__).parent / "samples" / "conversation-v1.json"

text = st.text(max_size=8)
word = st.text(min_size=1, max_size=8)
optional = st.none() | text
hint = st.sampled_from([False, True, "5m", "1h"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=5,
)
objects = st.dictionaries(text, values, max_size=2)
shared_blocks = st.builds(
    TextBlock, text=text, signature=optional, cache=hint, extras=objects
) | st.builds(OpaqueBlock, data=objects, wire_format=optional)
user_blocks = st.one_of(
    shared_blocks,
    st.builds(ImageBlock.from_url, word, cache=hint),
    st.builds(ImageBlock.from_bytes, st.binary(min_size=1), word),
    st.builds(DocumentBlock.from_text, word, title=optional, citations=st.booleans()),
)
assistant_blocks = st.one_of(
    shared_blocks,
    st.builds(ThinkingBlock, text=text, signature=optional),
    st.builds(RedactedThinkingBlock, data=text),
    st.builds(ToolCall, id=word, name=text, arguments=st.none() | objects, problem=optional),
)
user_content = text | st.lists(user_blocks, max_size=3)
messages = st.one_of(
    st.builds(SystemMessage, content=text, cache=hint),
    st.builds(UserMessage, content=user_content, cache=hint),
    st.builds(ToolMessage, content=user_content, tool_call_id=text, is_error=st.booleans()),
    st.builds(
        AssistantMessage,
        content=text | st.lists(assistant_blocks, max_size=4),
        origin=optional,
        reasoning=optional,
        extras=objects,
    ),
)


@given(st.lists(messages, max_size=4))
def test_what_is_dumped_loads_equal(conversation):
    assert load_messages(dump_messages(conversation)) == conversation


def test_format_1_opens_whole():
    loaded = load_messages(SAMPLE.read_bytes())
    assert json.loads(dump_messages(loaded)) == json.loads(SAMPLE.read_bytes())
    first, second, third = loaded[2].tool_calls
    assert list(first.arguments.items()) == [("z", 1), ("a", None)]
    assert (second.arguments, third.arguments) == (None, {})
    assert loaded[2].blocks[0] == ThinkingBlock(text="", signature="sig-1")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.encode("utf-8-sig"),
        lambda text: bytearray(text.replace("\n", "\r\n").encode()),
        lambda text: json.dumps(json.loads(text), indent=4),
        lambda text: json.dumps(json.loads(text)["messages"]),
    ],
    ids=["text", "text with BOM", "bytes with BOM", "CRLF", "escaped and indented", "plain list"],
)
def test_a_resaved_file_reads_like_a_clean_one(resave):
    assert load_messages(resave(SAMPLE.read_text("utf-8"))) == load_messages(SAMPLE.read_bytes())


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ('{"format": "stackllm.messages", "version": 2}', "version 2, which is newer"),
        ('{"format": "stackllm.messages", "version": "1"}', "version, '1', isn't valid"),
        ('{"format": "stackllm.messages", "version": 1}', 'no "messages" list'),
        ('{"role": "user", "content": "Hi"}', "a JSON list of messages"),
        ('[{"role": "user",\n "content": "Hi"', "isn't valid JSON: EOF .* line 2"),
        ("", "isn't valid JSON"),
        ("[" * 100_000, "nested more than 200 levels"),
        ("[]".encode("utf-16"), "isn't UTF-8"),
        ('[{"role": "user"}]', r"messages\[0\]\.content: Field required"),
        (Path("chat.json"), "text or bytes, not .*Path"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cant_be_loaded_is_refused_with_the_cause(stored, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        load_messages(stored)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": float("nan")}, r"arguments\.x is NaN"),
        ({"x": [float("-inf")]}, r"arguments\.x\[0\] is infinite"),
        ({"x": "a\ud800"}, r"arguments\.x has a lone surrogate"),
        ({"x": object()}, r"arguments\.x is of type object"),
    ],
)
def test_what_json_cant_hold_is_refused_by_path(arguments, cause):
    turn = AssistantMessage(tool_calls=[ToolCall(id="c", name="f", arguments=arguments)])
    with pytest.raises(InvalidRequestError, match=cause):
        dump_messages([turn])


def test_the_word_nan_is_only_text():
    conversation = [UserMessage(content="NaN and Infinity")]
    assert load_messages(dump_messages(conversation)) == conversation


@given(st.data())
def test_fuzz_a_damaged_file_gives_messages_or_our_error(data):
    stored = json.loads(SAMPLE.read_bytes())
    node, key = stored, data.draw(st.sampled_from(["messages"] * 9 + ["version"]))
    while node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 5)):
        node = node[key]
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
    node[key] = data.draw(values)
    with contextlib.suppress(InvalidRequestError):
        loaded = load_messages(json.dumps(stored))
        assert load_messages(dump_messages(loaded)) == loaded


@given(st.binary() | st.text(st.characters()) | values.map(json.dumps))
def test_fuzz_any_input_gives_messages_or_our_error(stored):
    with contextlib.suppress(InvalidRequestError):
        assert isinstance(load_messages(stored), list)
