import json
import re

import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    AudioBlock,
    Converse,
    DocumentBlock,
    Gemini,
    ImageBlock,
    OpenAI,
    OpenAIResponses,
    Provider,
    Request,
    ToolCall,
    ToolMessage,
    UnsupportedContentBlockError,
    UserMessage,
    VideoBlock,
)
from tests.media_samples import DOCX, MP4, WAV, WEBM, b64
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


SOUND, CLIP = AudioBlock.from_bytes(WAV), VideoBlock.from_bytes(MP4)
MEMO = DocumentBlock.from_bytes(DOCX)
OFFICIAL = {"base_url": None}


@pytest.mark.parametrize("vendor", [OpenAI, Gemini, Converse])
async def test_a_tools_audio_and_video_follow_the_results(vendor):
    body = await w.sent(vendor, history([SOUND], [CLIP]), tools=[w.WEATHER])
    sent = json.dumps(body)
    assert sent.index("Attachment 2 follows") < sent.index(b64(WAV)) < sent.index(b64(MP4))


@pytest.mark.parametrize(
    ("vendor", "model", "block", "words"),
    [
        (Anthropic, "m", SOUND, "type audio"),
        (Anthropic, "m", MEMO, "convert it to PDF or text"),
        (Anthropic, "m", DocumentBlock.from_url("https://example.com/a.mp4"), "video/mp4"),
        (OpenAIResponses, "m", CLIP, "type video"),
        (OpenAI, "gpt-4.1", SOUND, "if gpt-4.1 does, say so in capabilities="),
        (OpenAI, "gpt-audio", CLIP, "a model that takes video"),
        (OpenAI, "gpt-audio", AudioBlock.from_bytes(WEBM), "audio/webm.* WAV or MP3"),
        (OpenAI, "gpt-audio", AudioBlock.from_url("https://example.com/a.mp3"), "audio by URL"),
        (OpenAI, "m", MEMO, "use OpenAIResponses"),
        (Gemini, "m", MEMO, "convert it to PDF or text"),
        (Converse, "anthropic.claude-opus-4-6-v1", CLIP, "type video"),
        (Converse, "anthropic.claude-opus-4-6-v1", ImageBlock.from_url("s3://b/a.png"), "by URL"),
        (Converse, "amazon.nova-pro-v1:0", LINK, "by URL"),
    ],
)
async def test_what_a_service_does_not_take_is_refused_unsent(vendor, model, block, words):
    for messages in ([UserMessage(content=[block])], history([block], "None.")):
        error = await w.refused(vendor, messages, options=OFFICIAL | {"model": model})
        assert isinstance(error, UnsupportedContentBlockError)
        assert re.search(words, str(error))


async def test_a_file_over_a_services_limit_is_refused_with_the_advice_to_upload_it():
    large = [UserMessage(content=[DocumentBlock.from_bytes(b"%PDF-" + bytes(25 * 2**20))])]
    error = await w.refused(Anthropic, large, options=OFFICIAL)
    assert re.search(r"document of 25 MiB.* limit is 24 MiB, so upload it", str(error))


@pytest.mark.parametrize(("service", "kind"), [("mistral", "document_url"), ("openrouter", "file")])
def test_a_service_that_fetches_documents_gets_the_url(service, kind):
    provider = Provider.from_string(f"{service}:m", api_key="k")
    message = UserMessage(content=[DocumentBlock.from_url("https://example.com/a.pdf")])
    [part] = json.loads(provider.encode(Request(provider, [message])).body)["messages"][0][
        "content"
    ]
    assert part["type"] == kind
    assert "https://example.com/a.pdf" in str(part[kind])


@pytest.mark.parametrize("status", [200, 422])
async def test_an_error_never_quotes_a_file(status):
    echo = {"detail": [{"msg": "Bad audio.", "input": f"data:audio/wav;base64,{b64(WAV)}"}]}
    error = await w.failure(OpenAI, w.status(status, echo))
    assert "Bad audio." in str(error.raw)
    assert b64(WAV)[:40] not in f"{error} {error.raw}"
