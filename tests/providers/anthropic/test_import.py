import pydantic
import pytest

from stackllm import Anthropic, InvalidRequestError, OpenAI, messages_from_anthropic
from tests.providers import wires as w

HINT = {"type": "ephemeral", "ttl": "1h"}
CALLS = {"role": "assistant", "content": [w.thinking("Hm", "sig"), w.tool_use("a", "clean", {})]}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "done"}


def user(*content):
    return {"role": "user", "content": list(content)}


def test_results_come_first_and_the_rest_of_their_turn_is_a_user_message():
    messages = messages_from_anthropic([CALLS, user(w.text("Also..."), RESULT)], "Rules")
    assert [(m.role, m.text) for m in messages] == [
        ("system", "Rules"),
        ("assistant", ""),
        ("tool", "done"),
        ("user", "Also..."),
    ]


async def test_a_history_goes_back_as_it_was_written():
    system = [w.text("Rules", cache_control=HINT), w.text("More")]
    csv = {"type": "text", "media_type": "text/plain", "data": "a,b"}
    pdf = {"type": "base64", "media_type": "application/pdf", "data": "YWJj"}
    turns = [
        user(
            {"type": "document", "source": pdf, "context": "Q3", "citations": {"enabled": True}},
            {"type": "document", "source": csv},
            {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
            {"type": "search_result", "source": "s", "title": "t", "content": []},
            w.text("Read.", cache_control=HINT),
        ),
        CALLS,
        user(RESULT | {"content": [w.text("No.")], "is_error": True, "toolset_name": "files"}),
    ]
    body = await w.sent(Anthropic, messages_from_anthropic(turns, system))
    assert (body["system"], body["messages"]) == (system, turns)


async def test_imported_thinking_goes_to_no_other_vendor():
    history = messages_from_anthropic([user(w.text("Go.")), CALLS, user(RESULT)])
    assert "Hm" not in str(await w.sent(OpenAI, history))


def test_an_sdks_models_are_read_like_dicts():
    class Text(pydantic.BaseModel):
        type: str
        text: str
        citations: list | None = None

    class Message(pydantic.BaseModel):
        role: str
        content: list[Text]

    blocks = [Text(type="text", text="Hello.")]
    turns = [{"role": "assistant", "content": blocks}, Message(role="assistant", content=blocks)]
    assert [m.content for m in messages_from_anthropic(turns)] == ["Hello.", "Hello."]


async def test_an_empty_turn_is_kept_so_that_it_is_refused_and_not_lost():
    error = await w.refused(Anthropic, messages_from_anthropic([user()]))
    assert "messages[0] is an empty user message" in str(error)


@pytest.mark.parametrize(
    ("turns", "words"),
    [
        (None, "must be a list"),
        (user(), "must be a list"),
        ([{"role": "user"}], r"messages\[0\] lacks the field 'content'"),
        ([CALLS, {"role": "tool", "content": "x"}], r"messages\[1\].*its role is 'tool'"),
        ([user({"type": "tool_result"})], "lacks the field 'tool_use_id'"),
        ([user(5)], r"messages\[0\]\.content\[0\]"),
    ],
)
def test_a_malformed_history_is_refused_by_position(turns, words):
    with pytest.raises(InvalidRequestError, match=words):
        messages_from_anthropic(turns)
