"""Each vendor's SDK and stackllm send the simulator the same media, and the same uploads."""

import email
import json

import anthropic
import botocore.serialize
import botocore.session
import openai
import pytest
from google import genai
from google.genai.types import Part

import stackllm as s
from stackllm.testing import ScriptError, Simulator, forever, generate, say
from tests.media_samples import DOCX, MP3, MP4, PDF, PNG, WAV, WORD, b64, saved

KEY, LINK = "dummy-key", "https://example.com/a"
IMAGE, SOUND = s.ImageBlock.from_bytes(PNG), s.AudioBlock.from_bytes(WAV)
CLIP, PAPER = s.VideoBlock.from_bytes(MP4), s.DocumentBlock.from_bytes(PDF, title="a.pdf")
MEMO = s.DocumentBlock.from_bytes(DOCX, title="a.docx")


@pytest.fixture
def simulator():
    with Simulator(forever("Seen.")).patch() as simulator:
        yield simulator


def ours(vendor, model="m", **options):
    return s.SyncClient(vendor(model, api_key=KEY, config={"max_tokens": 99}, **options))


def ask(client, block):
    client.complete([s.UserMessage(content=[block, "?"])])


def uploaded(kind, service, media_type):
    return kind(source=s.FileSource(id="file_1", service=service), media_type=media_type)


def both(simulator, field):
    theirs, mine = (json.loads(request.content)[field] for request in simulator.requests)
    return theirs, mine


@pytest.mark.parametrize(
    ("block", "source"),
    [
        (IMAGE, {"type": "base64", "media_type": "image/png", "data": b64(PNG)}),
        (
            s.DocumentBlock.from_bytes(PDF),
            {"type": "base64", "media_type": "application/pdf", "data": b64(PDF)},
        ),
        (s.DocumentBlock.from_url(LINK), {"type": "url", "url": LINK}),
        (uploaded(s.ImageBlock, "anthropic", "image/png"), {"type": "file", "file_id": "file_1"}),
        (uploaded(s.DocumentBlock, "anthropic", None), {"type": "file", "file_id": "file_1"}),
    ],
)
def test_anthropic_media(simulator, block, source):
    content = [{"type": block.type, "source": source}, {"type": "text", "text": "?"}]
    anthropic.Anthropic(api_key=KEY).messages.create(
        model="m", max_tokens=99, messages=[{"role": "user", "content": content}]
    )
    ask(ours(s.Anthropic), block)
    theirs, mine = both(simulator, "messages")
    assert mine == theirs


@pytest.mark.parametrize(
    ("block", "kind", "fields"),
    [
        (IMAGE, "image_url", {"url": f"data:image/png;base64,{b64(PNG)}"}),
        (SOUND, "input_audio", {"data": b64(WAV), "format": "wav"}),
        (s.AudioBlock.from_bytes(MP3), "input_audio", {"data": b64(MP3), "format": "mp3"}),
        (
            PAPER,
            "file",
            {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{b64(PDF)}"},
        ),
        (uploaded(s.DocumentBlock, "openai", None), "file", {"file_id": "file_1"}),
    ],
)
def test_chat_completions_media(simulator, block, kind, fields):
    content = [{"type": kind, kind: fields}, {"type": "text", "text": "?"}]
    openai.OpenAI(api_key=KEY).chat.completions.create(
        model="gpt-audio", messages=[{"role": "user", "content": content}]
    )
    ask(ours(s.OpenAI, "gpt-audio"), block)
    theirs, mine = both(simulator, "messages")
    assert mine == theirs


@pytest.mark.parametrize(
    ("block", "fields"),
    [
        (IMAGE, {"image_url": f"data:image/png;base64,{b64(PNG)}", "detail": "auto"}),
        (MEMO, {"filename": "a.docx", "file_data": f"data:{WORD};base64,{b64(DOCX)}"}),
        (s.DocumentBlock.from_url(LINK), {"file_url": LINK}),
        (uploaded(s.ImageBlock, "openai", "image/png"), {"file_id": "file_1", "detail": "auto"}),
        (uploaded(s.DocumentBlock, "openai", WORD), {"file_id": "file_1"}),
    ],
)
def test_responses_media(simulator, block, fields):
    kind = "input_image" if block.type == "image" else "input_file"
    content = [{"type": kind, **fields}, {"type": "input_text", "text": "?"}]
    openai.OpenAI(api_key=KEY).responses.create(
        model="m", input=[{"type": "message", "role": "user", "content": content}]
    )
    ask(ours(s.OpenAIResponses), block)
    theirs, mine = both(simulator, "input")
    assert mine == theirs


@pytest.mark.parametrize(
    ("block", "part"),
    [
        (IMAGE, Part.from_bytes(data=PNG, mime_type="image/png")),
        (SOUND, Part.from_bytes(data=WAV, mime_type="audio/wav")),
        (CLIP, Part.from_bytes(data=MP4, mime_type="video/mp4")),
        (PAPER, Part.from_bytes(data=PDF, mime_type="application/pdf")),
        (s.VideoBlock.from_url("gs://b/c.mov"), Part.from_uri(file_uri="gs://b/c.mov")),
        (
            uploaded(s.AudioBlock, "gemini", "audio/mpeg"),
            Part.from_uri(file_uri="file_1", mime_type="audio/mpeg"),
        ),
    ],
)
def test_gemini_media(simulator, block, part):
    with genai.Client(vertexai=False, api_key=KEY) as sdk:
        sdk.models.generate_content(model="m", contents=[part, "?"])
    ask(ours(s.Gemini), block)
    # The service reads either spelling of a field and either alphabet of base64, as the SDK does.
    theirs, mine = (
        genai.types.Content.model_validate_json(json.dumps(contents[0]))
        for contents in both(simulator, "contents")
    )
    assert mine == theirs


@pytest.mark.parametrize(
    ("block", "fields"),
    [
        (IMAGE, {"format": "png", "source": {"bytes": PNG}}),
        (SOUND, {"format": "wav", "source": {"bytes": WAV}}),
        (CLIP, {"format": "mp4", "source": {"bytes": MP4}}),
        (MEMO, {"format": "docx", "name": "a docx", "source": {"bytes": DOCX}}),
        (
            s.VideoBlock.from_url("s3://b/c.3gp"),
            {"format": "three_gp", "source": {"s3Location": {"uri": "s3://b/c.3gp"}}},
        ),
    ],
)
def test_converse_media(simulator, converse, block, fields):
    messages = [{"role": "user", "content": [{block.type: fields}, {"text": "?"}]}]
    theirs = botocore.serialize.create_serializer("rest-json").serialize_to_request(
        {"modelId": "m", "messages": messages}, converse
    )
    ask(ours(s.Converse, "amazon.nova-2-omni-v1:0", host=s.Bedrock(region="us-east-1")), block)
    assert simulator.calls[0].body["messages"] == json.loads(theirs["body"])["messages"]


@pytest.fixture(scope="module")
def converse():
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service.operation_model("Converse")


def essence(request):
    """What a request says, less its credentials, its client's name and a form's boundary."""
    kind, body = request.headers.get("content-type", ""), request.content
    if kind.startswith("multipart/"):
        form = email.message_from_bytes(f"content-type: {kind}\r\n\r\n".encode() + body)
        body = [(part.items(), part.get_payload(decode=True)) for part in form.get_payload()]
    elif body.startswith(b"{"):
        body = json.loads(body)
    protocol = {k: v for k, v in request.headers.items() if k.startswith("x-goog-upload")}
    if "start" not in protocol.get("x-goog-upload-command", ""):  # the SDK repeats the rest
        protocol = {k: v for k, v in protocol.items() if k.endswith(("command", "offset"))}
    return request.method, str(request.url), protocol, body


def anthropic_sdk(path):
    files = anthropic.Anthropic(api_key=KEY).files
    files.delete(files.upload(file=path).id)


def openai_sdk(path):
    files = openai.OpenAI(api_key=KEY).files
    files.delete(
        files.create(file=path, purpose="vision" if path.suffix == ".png" else "user_data").id
    )


def gemini_sdk(path):
    with genai.Client(vertexai=False, api_key=KEY, http_options={"api_version": "v1beta"}) as sdk:
        file = sdk.files.upload(file=path)
        while file.state == "PROCESSING":
            file = sdk.files.get(name=file.name)
        sdk.files.delete(name=file.name)


@pytest.mark.parametrize(
    ("sdk", "vendor", "name", "data"),
    [
        (anthropic_sdk, s.Anthropic, "a.pdf", PDF),
        (anthropic_sdk, s.Anthropic, "a.png", PNG),
        (openai_sdk, s.OpenAI, "a.pdf", PDF),
        (openai_sdk, s.OpenAIResponses, "a.png", PNG),
        (gemini_sdk, s.Gemini, "a.pdf", PDF),
        (gemini_sdk, s.Gemini, "a.mp4", MP4 + bytes(9 * 2**20)),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", ""),
)
def test_an_upload_and_its_deletion(tmp_path, sdk, vendor, name, data):
    path = saved(tmp_path, name, data)
    with Simulator().patch() as theirs:
        sdk(path)
    with Simulator().patch() as mine, ours(vendor) as client:
        client.delete_upload(client.upload(path))
    assert theirs.requests
    assert [*map(essence, mine.requests)] == [*map(essence, theirs.requests)]


def test_each_sdk_reads_the_media_that_a_step_generates():
    drawn, spoken = say("Here.") + generate(IMAGE), generate(SOUND.replace(transcript="Hi."))
    sdk, hello = openai.OpenAI(api_key=KEY), [{"role": "user", "content": "Hi"}]
    with (
        Simulator(drawn, spoken, drawn).patch(),
        genai.Client(vertexai=False, api_key=KEY) as google,
    ):
        assert sdk.responses.create(model="m", input="Draw.").output[1].result == b64(PNG)
        audio = sdk.chat.completions.create(model="m", messages=hello).choices[0].message.audio
        assert (audio.data, audio.transcript) == (b64(WAV), "Hi.")
        assert (
            google.models.generate_content(model="m", contents="Draw.").parts[1].inline_data.data
            == PNG
        )


@pytest.mark.parametrize("on_event", [None, lambda event: None], ids=["buffered", "streamed"])
@pytest.mark.parametrize(
    ("vendor", "block"),
    [
        (s.Gemini, IMAGE),
        (s.Gemini, SOUND),
        (s.OpenAI, IMAGE),
        (s.OpenAI, SOUND),
        (s.OpenAIResponses, IMAGE),
    ],
)
def test_the_simulator_takes_back_what_it_generated(vendor, block, on_event):
    history = [s.UserMessage(content="Go.")]
    with Simulator(generate(block), "Done.").patch() as simulator:
        response = ours(vendor).complete(history, on_event=on_event)
        ours(vendor).complete([*history, response.message, *history])
    assert [each.to_bytes() for each in response.media] == [block.to_bytes()]
    assert [message.role for message in simulator.calls[1].messages] == [
        "user",
        "assistant",
        "user",
    ]


def test_a_format_with_no_place_for_media_is_a_script_error():
    with Simulator(generate(IMAGE)).patch(), pytest.raises(ScriptError, match="anthropic can't"):
        ours(s.Anthropic).complete("Draw.")


@pytest.mark.parametrize(
    ("vendor", "block"),
    [
        (s.Gemini, CLIP),
        (s.OpenAI, SOUND),
        (s.OpenAIResponses, MEMO),
        (s.Converse, SOUND),
        (s.Converse, CLIP),
        (s.Converse, MEMO),
    ],
)
def test_a_received_call_has_the_blocks_that_were_sent(simulator, vendor, block):
    options = {"host": s.Bedrock(region="us-east-1")} if vendor is s.Converse else {}
    ask(ours(vendor, **options), block)
    received = simulator.calls[0].messages[0].blocks[0]
    assert (received.content_type, received.to_bytes()) == (block.content_type, block.to_bytes())
