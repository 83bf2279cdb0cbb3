import asyncio
import json

import httpx
import pytest

import stackllm as s
from stackllm.testing import Cassette, Simulator, forever, serve
from tests.media_samples import MP4, PDF, PNG, WAV, saved

SERVICES = (s.Anthropic, s.OpenAI, s.OpenAIResponses, s.Gemini)
each_service = pytest.mark.parametrize("vendor", SERVICES)
MIB = 2**20


def client_for(vendor, transport, **options):
    options = {"api_key": "key-one-12345", "config": {"max_tokens": 99}} | options
    return s.Client(vendor("m", transport=transport, **options))


def about(block):
    return [s.UserMessage(content=[block, "Summarise it."])]


@pytest.fixture
def report(tmp_path):
    return saved(tmp_path, "report.pdf", PDF)


@each_service
async def test_an_upload_is_stored_used_and_deleted(vendor, report):
    simulator = Simulator(forever("Short."))
    client = client_for(vendor, simulator)
    block = await client.upload(report)
    assert (block.type, block.title, block.size) == ("document", "report.pdf", len(PDF))
    history = s.load_messages(s.dump_messages(about(block)))
    assert history == about(block)
    assert (await client.complete(history)).text == "Short."
    assert block.source.id in json.dumps(simulator.calls[0].body)
    await client.delete_upload(block)
    await client.delete_upload(block)  # which finds it gone
    with pytest.raises(s.InvalidRequestError, match="File not found"):
        await client.complete(history)


@each_service
async def test_an_upload_works_only_with_its_own_account(vendor, report):
    simulator = Simulator(forever("Short."))
    block = await client_for(vendor, simulator).upload(report)
    sent = len(simulator.requests)
    stranger = client_for(vendor, simulator, api_key="key-two-12345")
    rival = client_for(s.Gemini if vendor is not s.Gemini else s.Anthropic, simulator)
    unowned = block.replace(source=block.source.replace(account=None))
    for client, given in ((stranger, block), (rival, block), (rival, unowned)):
        with pytest.raises(s.UnsupportedContentBlockError, match="uploaded"):
            await client.complete(about(given))
        with pytest.raises(s.InvalidRequestError, match="another account"):
            await client.delete_upload(given)
    assert len(simulator.requests) == sent
    assert (await stranger.complete(about(unowned))).text == "Short."


async def test_a_calls_own_key_is_an_account_however_old_the_upload(report):
    client, theirs = client_for(s.Anthropic, Simulator(forever("Ok."))), {"x-api-key": "tenant-key"}
    history = about(await client.upload(report, headers=theirs))
    history += [s.AssistantMessage(content="Ok."), s.UserMessage(content="More.")] * 40
    await client.complete(history, headers=theirs)
    with pytest.raises(s.UnsupportedContentBlockError, match="another account"):
        await client.complete(history)


async def test_openais_two_formats_share_their_uploads(report):
    simulator = Simulator("Short.")
    block = await client_for(s.OpenAI, simulator).upload(report)
    assert (await client_for(s.OpenAIResponses, simulator).complete(about(block))).text == "Short."


@pytest.mark.parametrize(
    ("name", "data", "kind", "media_type"),
    [
        ("a.bin", PNG, "image", "image/png"),
        ("a.mp3", WAV, "audio", "audio/wav"),
        ("a", MP4, "video", "video/mp4"),
        ("a.m4a", MP4, "audio", "audio/mp4"),
        ("a.csv", b"BMW,1", "document", "text/plain"),
        ("a.dat", b"\0\1\2", "document", "application/octet-stream"),
    ],
)
def test_the_content_decides_an_uploads_block(tmp_path, name, data, kind, media_type):
    with s.SyncClient(s.Gemini("m", api_key="k", transport=Simulator())) as client:
        block = client.upload(saved(tmp_path, name, data))
        assert (block.type, block.content_type) == (kind, media_type)
        client.delete_upload(block)


@pytest.mark.parametrize("transport", [s.pooled_transport, s.fast_transport])
@pytest.mark.parametrize("vendor", [s.Anthropic, s.Gemini])
async def test_a_large_file_arrives_whole_over_a_socket(vendor, transport, tmp_path):
    data = PDF * (9 * MIB // len(PDF))
    with serve(simulator := Simulator()) as url:
        async with client_for(vendor, transport(), base_url=url) as client:
            await client.upload(saved(tmp_path, "big.pdf", data))
    assert data in b"".join(request.content for request in simulator.requests)


@pytest.mark.parametrize("auth", [{}, {"auth": httpx.BasicAuth("a", "b"), "account": "a"}])
async def test_a_file_is_never_held_whole(tmp_path, auth):
    sizes = []

    class Counting(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            sizes.extend([len(piece) async for piece in request.stream])
            assert sum(sizes) == int(request.headers["content-length"])
            return httpx.Response(200, json={"id": "file_1"})

    client = s.Client(s.OpenAI("m", transport=Counting(), **auth))
    await client.upload(saved(tmp_path, "a.pdf", PDF + bytes(3 * MIB)))
    assert max(sizes) == MIB


async def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.pdf").open("wb") as file:
        file.truncate(600 * MIB)
    simulator = Simulator()
    with pytest.raises(s.InvalidRequestError, match=r"has 600 MiB, and anthropic .* up to 500 MiB"):
        await client_for(s.Anthropic, simulator).upload(file.name)
    assert not simulator.requests


async def test_what_cannot_be_uploaded_is_refused_with_the_cause(tmp_path, report):
    client = client_for(s.OpenAI, Simulator())
    for path, cause in [
        (tmp_path / "gone", "No such file"),
        (tmp_path, "Is a directory"),
        (saved(tmp_path, "blank", b""), "is empty"),
        (PDF, "takes a file's path"),
    ]:
        with pytest.raises(s.InvalidRequestError, match=cause):
            await client.upload(path)
    with pytest.raises(s.InvalidRequestError, match="media_type must be"):
        await client.upload(report, media_type="a/b\r\nx: y")
    with pytest.raises(s.InvalidRequestError, match="groq takes no uploads"):
        await s.Client("groq:m").upload(report)


@pytest.mark.parametrize("vendor", [s.Anthropic, s.Gemini])
async def test_a_files_name_stays_text(vendor, tmp_path):
    simulator = Simulator()
    block = await client_for(vendor, simulator).upload(saved(tmp_path, 'é"\r\nx: y.pdf', PDF))
    assert block.title == 'é"\r\nx: y.pdf'
    assert b"\r\nx: y" not in simulator.requests[0].content
    assert "x" not in simulator.requests[0].headers


class Google(httpx.MockTransport):
    """Starts a session at `url`, and then gives `replies`, the last of them for ever."""

    def __init__(self, *replies, url="https://generativelanguage.googleapis.com/up?upload_id=1"):
        super().__init__(self.answer)
        self.replies = [httpx.Response(200, headers={"x-goog-upload-url": url}), *replies]
        self.requests, self.polled = [], asyncio.Event()

    @property
    def deleted(self):
        return [request.url.path for request in self.requests if request.method == "DELETE"]

    def answer(self, request):
        self.requests.append(request)
        if request.method == "GET":
            self.polled.set()
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        return httpx.Response(200, json=reply) if isinstance(reply, dict) else reply


def file(state, **fields):
    return {"name": "files/a", "uri": "https://g.example/v1beta/files/a", "state": state, **fields}


async def test_gemini_is_waited_for_and_gives_a_videos_length(tmp_path):
    ready = file("ACTIVE", videoMetadata={"videoDuration": "12.5s"})
    server = Google({"file": file("PROCESSING")}, ready)
    block = await client_for(s.Gemini, server).upload(saved(tmp_path, "a.mp4", MP4))
    assert (block.seconds, server.requests[-1].url.path) == (12.5, "/v1beta/files/a")


@pytest.mark.parametrize(
    ("last", "error", "words"),
    [
        (file("FAILED", error={"message": "Bad codec."}), s.InvalidRequestError, "Bad codec"),
        (file("PROCESSING"), s.DeadlineExceededError, "still processing"),
        ({}, s.InvalidResponseError, "it has no 'uri'"),
    ],
)
async def test_a_file_that_never_becomes_ready_is_an_error_and_is_deleted(
    report, last, error, words
):
    server = Google({"file": file("PROCESSING")}, last)
    with pytest.raises(error, match=words):
        await client_for(s.Gemini, server).upload(report, max_wait=0.05)
    assert server.deleted == ["/v1beta/files/a"]


async def test_a_file_is_deleted_if_the_wait_for_it_is_cancelled(report):
    server = Google({"file": file("PROCESSING")}, file("PROCESSING"))
    upload = asyncio.create_task(client_for(s.Gemini, server).upload(report))
    await server.polled.wait()
    upload.cancel()
    with pytest.raises(asyncio.CancelledError):
        await upload
    assert server.deleted == ["/v1beta/files/a"]


async def test_a_failed_file_that_cannot_be_deleted_is_named_on_the_error(report):
    server = Google({"file": file("FAILED")}, httpx.Response(403))
    with pytest.raises(s.InvalidRequestError, match="couldn't process") as caught:
        await client_for(s.Gemini, server).upload(report)
    assert "gemini still holds files/a" in caught.value.__notes__[0]


async def test_a_piece_that_fails_is_sent_again_and_only_to_our_own_host(report):
    busy = httpx.Response(503, headers={"retry-after-ms": "1"})
    server = Google(busy, {"file": file("ACTIVE")}, url="https://elsewhere.example/up?upload_id=1")
    await client_for(s.Gemini, server, base_url="http://127.0.0.1:9/proxy").upload(report)
    sent = [(str(request.url), request.content) for request in server.requests[1:]]
    assert sent == [("http://127.0.0.1:9/proxy/up?upload_id=1", PDF)] * 2


@each_service
async def test_a_cassette_replays_an_upload(vendor, report, tmp_path):
    for cassette in (
        lambda: Cassette(tmp_path / "c.json", mode="record", transport=Simulator("Short.")),
        lambda: Cassette(tmp_path / "c.json"),
    ):
        client = client_for(vendor, cassette())
        block = await client.upload(report)
        assert (await client.complete(about(block))).text == "Short."
        await client.delete_upload(block)
