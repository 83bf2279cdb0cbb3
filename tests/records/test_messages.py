import json
import pickle

import pydantic
import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    InvalidRequestError,
    Message,
    Request,
    Response,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    Tokens,
    ToolCall,
    ToolMessage,
    UserMessage,
)

CALL = ToolCall(id="c1", name="weather", arguments={"city": "Paris"})


def parse(messages):
    return Request(Anthropic("m"), messages).messages


def test_records_are_frozen_and_replace_validates():
    message = UserMessage(content="Hi")
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        message.content = "Bye"
    assert message.replace(content="Bye") == UserMessage(content="Bye")
    with pytest.raises(InvalidRequestError, match=r"UserMessage\.content"):
        message.replace(content=5)


def test_calls_given_apart_go_after_the_content():
    turn = AssistantMessage(content="Looking.", tool_calls=[CALL])
    assert turn.content == turn.blocks == (TextBlock(text="Looking."), CALL)
    assert (turn.text, turn.tool_calls) == ("Looking.", (CALL,))


def test_a_call_given_in_both_places_is_stored_once_in_its_own_position():
    turn = AssistantMessage(content=[CALL, "After."], tool_calls=[CALL])
    assert turn.content == (CALL, TextBlock(text="After."))


def test_replacing_the_calls_keeps_the_rest():
    thinking = ThinkingBlock(text="Hm.", signature="s")
    other = CALL.replace(id="c2")
    turn = AssistantMessage(content=[thinking, CALL])
    assert turn.replace(tool_calls=[other]).content == (thinking, other)
    assert turn.replace(tool_calls=[]).content == (thinking,)


@pytest.mark.parametrize(
    ("block", "is_string"),
    [
        (TextBlock(text="Hi"), True),
        (TextBlock(text="Hi", signature="s"), False),
        (TextBlock(text="Hi", extras={"citations": []}), False),
        (TextBlock(text="Hi", cache=True), False),
    ],
)
def test_one_text_block_reads_as_a_string_unless_that_would_lose_something(block, is_string):
    turn = AssistantMessage(content=[block])
    assert turn.content == ("Hi" if is_string else (block,))
    assert turn.blocks == (block,)


def test_strings_and_dicts_stand_for_records():
    assert parse("Hi") == (UserMessage(content="Hi"),)
    assert parse(
        [
            {"role": "user", "content": ["Hi", {"type": "text", "text": "there"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL.to_dict()]},
            {"role": "tool", "tool_call_id": "c1", "content": "18", "is_error": True},
        ]
    ) == (
        UserMessage(content=[TextBlock(text="Hi"), TextBlock(text="there")]),
        AssistantMessage(tool_calls=[CALL]),
        ToolMessage(tool_call_id="c1", content="18", is_error=True),
    )


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "robot", "content": "x"}, "messages[1].role is 'robot'"),
        ({"content": "x"}, "messages[1].role is None"),
        ({"role": ["user"], "content": "x"}, "messages[1].role is ['user']"),
        ("x", "messages[1] must be a message"),
        ({"role": "user"}, "messages[1].content: Field required"),
        ({"role": "user", "content": 5}, "messages[1].content: Input should be a valid string"),
        ({"role": "user", "content": "x", "contnet": 1}, "messages[1].contnet: Extra inputs"),
        ({"role": "user", "content": [{"type": "text"}]}, "messages[1].content[0].text: Field"),
        ({"role": "user", "content": [{"type": "text", "text": 5}]}, "content[0].text: Input"),
        ({"role": "user", "content": ["a", {"type": "image"}]}, "content[1].source: Field"),
        ({"role": "user", "content": [{"type": "thinking", "text": "x"}]}, "content[0]: Input tag"),
        ({"role": "system", "content": [{"type": "image"}]}, "content[0] is of type 'image'"),
        ({"role": "tool", "content": "x"}, "messages[1].tool_call_id: Field required"),
        ({"role": "assistant", "tool_calls": [{"name": "f"}]}, "tool_calls[0].id: Field required"),
        ({"role": "assistant", "tool_calls": "f"}, "messages[1]: tool_calls must be a list"),
    ],
)
def test_a_malformed_message_is_named_by_position_and_field(message, named):
    with pytest.raises(InvalidRequestError) as caught:
        parse([{"role": "user", "content": "Hi"}, message])
    assert named in str(caught.value)


@pytest.mark.parametrize("messages", [None, 5, b"Hi", {"role": "user"}, UserMessage(content="Hi")])
def test_messages_must_be_a_string_or_a_list(messages):
    with pytest.raises(InvalidRequestError, match="a string or a list of messages"):
        parse(messages)


def test_messages_can_be_fields_of_an_applications_own_models():
    class Body(pydantic.BaseModel):
        messages: list[Message]

    body = Body(messages=[UserMessage(content="Hi"), AssistantMessage(tool_calls=[CALL])])
    assert Body.model_validate_json(body.model_dump_json()) == body
    with pytest.raises(pydantic.ValidationError):
        Body(messages=[{"role": "user", "content": 5}])


def test_a_responses_views_follow_its_message():
    cited = TextBlock(text="18.", extras={"citations": [{"url": "u"}]})
    turn = AssistantMessage(content=[ThinkingBlock(text="Hm."), "It is ", cited])
    response = Response(message=turn, tokens=Tokens(5, 2), earlier_tokens=Tokens(1, 1))
    assert (response.text, response.reasoning) == ("It is 18.", "Hm.")
    assert response.citations == ({"url": "u"},)
    assert response.total_tokens == Tokens(6, 3)
    changed = response.replace(message=AssistantMessage(content="No."))
    assert changed.new_messages == (AssistantMessage(content="No."),)
    assert Response(**json.loads(json.dumps(response.to_dict()))) == response
    assert pickle.loads(pickle.dumps(response)) == response


def test_unknown_token_counts_stay_unknown_until_one_is_known():
    assert Tokens() + Tokens() == Tokens(None, None)
    assert Tokens(3, None, cache_read=2) + Tokens(None, None) == Tokens(3, None, cache_read=2)
    assert Tokens(3, None).total == 3


def test_a_system_message_joins_text_blocks_and_keeps_their_cache_hints():
    joined = SystemMessage(content=["Rules", {"type": "text", "text": "More", "cache": True}])
    assert joined == SystemMessage(content="Rules\n\nMore", cache=True)
    hinted = SystemMessage(content=[TextBlock(text="Rules", cache="1h"), TextBlock(text="Today")])
    assert hinted.content == "Rules\n\nToday"
    assert hinted.split() == (
        SystemMessage(content="Rules", cache="1h"),
        SystemMessage(content="Today"),
    )
    assert parse([hinted.to_dict()]) == (hinted,)
    assert hinted.replace(content="New").split() == (SystemMessage(content="New"),)
