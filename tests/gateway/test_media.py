"""Media through the gateway, between the vendors' SDKs and services of any format."""

import httpx
import httpx2
import openai
import pytest
from google import genai
from google.genai.types import Part

import stackllm as s
from stackllm.gateway import Gateway
from stackllm.middleware import Cache
from tests.media_samples import DOCX, MP4, PNG, WAV, WORD, b64
from tests.providers import wires as w

KEY = "tenant-key"
DRAWN = w.generated({"text": "Here."}, {"inlineData": {"mimeType": "image/png", "data": b64(PNG)}})
PAINTED = w.responded({"type": "image_generation_call", "id": "ig_1", "result": b64(PNG)})
SPOKEN = w.completion(None, audio={"id": "audio_1", "data": b64(WAV), "transcript": "Hi."})


def gateway_to(vendor, *replies, layers=None, **options):
    server = w.Server(*replies or [w.says(vendor, "Ok.")])
    return Gateway(w.client_for(vendor, server, layers=layers), **options), server


def gpt(gateway):
    return openai.OpenAI(api_key=KEY, http_client=httpx2.Client(transport=gateway.transport))


def google(gateway):
    options = {"httpx_client": httpx.Client(transport=gateway.transport)}
    return genai.Client(vertexai=False, api_key=KEY, http_options=options)


def chat(gateway, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}]
    return gpt(gateway).chat.completions.create(model="m", messages=messages).choices[0].message


def test_chat_audio_and_video_reach_gemini():
    gateway, server = gateway_to(s.Gemini)
    chat(
        gateway,
        {"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "https://example.com/a.webm"}},
        {"type": "file", "file": {"file_data": f"data:video/mp4;base64,{b64(MP4)}"}},
    )
    assert server.body["contents"][0]["parts"][:3] == [
        {"inlineData": {"mimeType": "audio/wav", "data": b64(WAV)}},
        {"fileData": {"mimeType": "video/webm", "fileUri": "https://example.com/a.webm"}},
        {"inlineData": {"mimeType": "video/mp4", "data": b64(MP4)}},
    ]


@pytest.mark.parametrize(
    ("vendor", "data", "media_type", "sign"),
    [
        (s.OpenAI, WAV, "audio/wav", "input_audio"),
        (s.Converse, MP4, "video/mp4", "'format': 'mp4'"),
        (s.OpenAIResponses, DOCX, WORD, "document.docx"),
    ],
    ids=["audio", "video", "word"],
)
def test_geminis_media_reaches_another_format(vendor, data, media_type, sign):
    gateway, server = gateway_to(vendor)
    with google(gateway) as sdk:
        sdk.models.generate_content(
            model="m", contents=[Part.from_bytes(data=data, mime_type=media_type), "?"]
        )
    assert sign in str(server.body)
    assert b64(data) in str(server.body)


def test_a_medium_that_the_service_lacks_is_a_400_that_names_it():
    gateway, server = gateway_to(s.Anthropic)
    with pytest.raises(openai.BadRequestError, match="audio"):
        chat(gateway, {"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}})
    assert not server.requests


@pytest.mark.parametrize(
    ("vendor", "part"),
    [
        (s.OpenAI, {"type": "file", "file": {"file_id": "file-1"}}),
        (s.OpenAIResponses, {"type": "file", "file": {"file_id": "file-1"}}),
        (s.OpenAI, {"type": "image_url", "image_url": {"url": "gs://ours/a.png"}}),
        (s.Converse, {"type": "image_url", "image_url": {"url": "s3://ours/a.png"}}),
        (
            s.Gemini,
            {
                "type": "video_url",
                "video_url": {"url": "https://generativelanguage.googleapis.com/v1beta/files/a"},
            },
        ),
    ],
)
def test_a_tenant_cannot_name_a_file_of_our_account_in_any_format(vendor, part):
    gateway, server = gateway_to(vendor, keys={KEY: {"tenant": "a"}})
    with pytest.raises(openai.BadRequestError, match="refers to the file"):
        chat(gateway, part)
    assert not server.requests
    gateway, _ = gateway_to(vendor, keys={KEY: {"tenant": "a"}}, shared_state=True)
    assert chat(gateway, part).content == "Ok."


def test_a_generated_image_reaches_a_chat_caller_and_goes_back():
    gateway, server = gateway_to(s.Gemini, DRAWN)
    turn = chat(gateway)
    assert turn.images == [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(PNG)}"}}
    ]
    user = {"role": "user", "content": "?"}
    gpt(gateway).chat.completions.create(model="m", messages=[user, turn, user])
    assert server.body["contents"][1] == DRAWN["candidates"][0]["content"]


def test_a_generated_image_is_streamed_to_a_responses_caller_and_goes_back():
    gateway, server = gateway_to(s.Gemini, w.sse(DRAWN), DRAWN, keys={KEY: {"tenant": "a"}})
    user = {"role": "user", "content": "Draw."}
    with gpt(gateway).responses.stream(model="m", input=[user]) as stream:
        output = stream.get_final_response().output
    assert (output[1].type, output[1].result) == ("image_generation_call", b64(PNG))
    gpt(gateway).responses.create(model="m", input=[user, *output, user])
    assert server.body["contents"][1] == DRAWN["candidates"][0]["content"]


@pytest.mark.parametrize(
    ("vendor", "reply", "data"),
    [(s.OpenAIResponses, PAINTED, PNG), (s.OpenAI, SPOKEN, WAV), (s.Gemini, DRAWN, PNG)],
    ids=["responses", "chat", "gemini"],
)
def test_generated_media_reaches_a_gemini_caller_from_the_cache_too(vendor, reply, data):
    gateway, server = gateway_to(vendor, reply, layers=[Cache()])
    with google(gateway) as sdk:
        whole = sdk.models.generate_content(model="m", contents="Go.")
        chunks = list(sdk.models.generate_content_stream(model="m", contents="Go."))
    for parts in (whole.parts, [part for chunk in chunks for part in chunk.parts]):
        assert [part.inline_data.data for part in parts if part.inline_data] == [data]
    assert len(server.requests) == 1


def test_generated_media_that_the_format_has_no_place_for_is_an_error():
    gateway, _ = gateway_to(s.OpenAI, SPOKEN)
    sdk = openai.OpenAI(api_key=KEY, http_client=httpx2.Client(transport=gateway.transport))
    with pytest.raises(openai.APIStatusError, match="type audio, for which"):
        sdk.responses.create(model="m", input="Speak.")
