"""Media that a tool returns reaches the model as media, wherever it is in the result."""

import pytest
from pydantic import BaseModel

import stackllm as s
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator, call
from tests.calls import stack_with
from tests.media_samples import MP3, MP4, PDF, PNG, WAV, b64, zipped

IMAGE, ZIP = s.ImageBlock.from_bytes(PNG), zipped("a")
LABELLED = (s.TextBlock(text='{"shot":"<attached image 1>"}'), IMAGE)


class Page(BaseModel):
    shot: bytes


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (PNG, (IMAGE,)),
        (bytearray(WAV), (s.AudioBlock.from_bytes(WAV),)),
        (["Here.", PDF], (s.TextBlock(text="Here."), s.DocumentBlock.from_bytes(PDF))),
        ({"shot": PNG}, LABELLED),
        ({"shot": IMAGE}, LABELLED),
        (Page(shot=PNG), LABELLED),
        (b"text " * 20, f'"{"text " * 20}"'),
        (ZIP, f'"base64:{b64(ZIP)}"'),
        (b"\xff\xfb" + MP3[:30], '"base64:' + b64(b"\xff\xfb" + MP3[:30]) + '"'),
    ],
    ids=["image", "audio", "list", "dict", "block", "model", "text", "archive", "digest"],
)
async def test_a_tools_media_is_never_sent_as_text(value, content):
    results = []

    def look():
        """Look."""
        return value

    async def watch(request, call_next):
        results.extend(message.content for message in request.messages if message.role == "tool")
        return await call_next(request)

    provider = s.Gemini("m", api_key="k", transport=Simulator(call("look"), "Seen."))
    await s.Client(provider, layers=[ToolLoop([look]), watch]).complete("Look.")
    assert results == [content]


@pytest.mark.parametrize("vendor", [s.Anthropic, s.OpenAI, s.OpenAIResponses, s.Gemini])
async def test_media_that_the_model_cant_take_doesnt_fail_the_call(vendor):
    def record():
        return {"sound": WAV, "film": MP4, "paper": PDF, "shot": PNG}

    provider = vendor("m", transport=Simulator(call("record"), "Heard."))
    client = s.Client(provider, layers=stack_with(ToolLoop([record])))
    assert (await client.complete("Listen.", max_tokens=100)).text == "Heard."
