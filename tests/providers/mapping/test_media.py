import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    Gemini,
    ImageBlock,
    OpenAI,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from tests.providers import wires as w

PNG = ImageBlock.from_bytes(b"abc", "image/png")
LINK = ImageBlock.from_url("https://example.com/a.png")


def history(first, second):
    return [
        UserMessage(content="Look."),
        AssistantMessage(tool_calls=[ToolCall(id=id, name="photo") for id in "ab"]),
        ToolMessage(tool_call_id="a", content=first),
        ToolMessage(tool_call_id="b", content=second),
    ]


async def test_chat_completions_gets_the_media_of_all_results_after_the_last():
    *_, first, second, media = (await w.sent(OpenAI, history(["Front.", PNG], [LINK])))["messages"]
    assert first["content"] == "Front.\n\n[Attachment 1 follows in the next message.]"
    assert second["content"] == "[Attachment 2 follows in the next message.]"
    assert media["role"] == "user"
    assert [part.get("text") or part["image_url"]["url"] for part in media["content"]] == [
        "Attachment 1, from the tool results above:",
        "data:image/png;base64,YWJj",
        "Attachment 2, from the tool results above:",
        LINK.source.url,
    ]


@pytest.mark.parametrize(
    ("model", "inside", "after"),
    [("gemini-2.5-flash", 0, ["inlineData", "fileData"]), ("gemini-3-flash", 1, ["fileData"])],
)
async def test_gemini_keeps_in_a_result_only_the_media_that_it_takes_there(model, inside, after):
    body = await w.sent(Gemini, history([PNG], [LINK]), options={"model": model})
    *_, results, media = body["contents"]
    assert sum("parts" in part["functionResponse"] for part in results["parts"]) == inside
    assert [key for part in media["parts"] for key in part if key != "text"] == after


async def test_claude_gets_the_media_of_a_failed_result_after_the_results():
    *earlier, last = history([PNG], ["It broke.", PNG])
    messages = [*earlier, last.replace(is_error=True)]
    body = await w.sent(Anthropic, messages, options={"model": "claude-opus-4-6"})
    *_, results, media = body["messages"]
    kinds = [[part["type"] for part in result["content"]] for result in results["content"]]
    assert kinds == [["image"], ["text", "text"]]
    assert [part["type"] for part in media["content"]] == ["text", "image"]
