import asyncio
import gzip
import json
import os
from pathlib import Path

import httpx
import pytest

from stackllm import (
    Anthropic,
    AuthenticationError,
    ImageBlock,
    IncompleteStreamError,
    OpenAI,
    SyncClient,
)
from stackllm.middleware import Fallback, ToolLoop, default_layers
from stackllm.testing import (
    Cassette,
    CassetteError,
    Simulator,
    call,
    disconnect,
    fail,
    forever,
    say,
    serve,
    think,
)
from tests.testing.vendors import ask, both_modes, client_for, every_vendor, weather

SAMPLE = Path(__file__).parent / "samples" / "cassette-v1.json"
KEY = "sk-live/0123456789+abc"
URL = "http://127.0.0.1/v1/things"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "tape.json"


def recorder(path, *steps):
    return Cassette(path, mode="record", transport=Simulator(*steps))


async def fetch(cassette, url=URL, **options):
    async with httpx.AsyncClient(transport=cassette) as client:
        return await client.post(url, **options)


@every_vendor
@both_modes
async def test_what_a_server_said_replays_with_the_server_gone(vendor, streamed, path):
    steps = [fail(529), think("Hm.") + call("weather", city="Zürich"), "It is\u2028 18°."]
    layers = default_layers().add(ToolLoop([weather]))
    live_events, replayed_events = [], []
    with serve(Simulator(*steps)) as url:
        tape = Cassette(path, mode="once")
        async with client_for(
            vendor, tape, layers, base_url=url, api_key=KEY, origin="o"
        ) as client:
            await client.ready()
            live = await ask(client, streamed, events=live_events)
    assert KEY not in path.read_text(encoding="utf-8")
    assert "Zürich" in path.read_text(encoding="utf-8")

    tape = Cassette(path, mode="once")
    client = client_for(vendor, tape, layers, base_url="http://127.0.0.1:9", origin="o")
    assert (tape.recording, tape.remaining) == (False, 4)
    await client.ready()
    assert await ask(client, streamed, events=replayed_events) == live
    assert (live.text, replayed_events, tape.remaining) == (steps[-1], live_events, 0)


async def test_a_recorded_stream_is_passed_on_as_it_arrives(path):
    seen = asyncio.Event()

    async def body():
        yield b"first\n"
        await seen.wait()
        yield b"second"

    server = httpx.MockTransport(lambda request: httpx.Response(200, content=body()))
    tape = Cassette(path, mode="record", transport=server)
    async with httpx.AsyncClient(transport=tape) as client, client.stream("POST", URL) as response:
        async for _ in response.aiter_bytes():
            seen.set()
    assert (await fetch(Cassette(path))).content == b"first\nsecond"


async def test_network_faults_replay(path):
    async def play(tape):
        with pytest.raises(IncompleteStreamError, match="RemoteProtocolError") as raised:
            await ask(client_for(Anthropic, tape), True)
        return raised.value.response.text

    assert await play(recorder(path, disconnect(), say("a b c").cut(2))) == "a b"
    assert await play(Cassette(path)) == "a b"


async def test_equal_requests_keep_their_order_and_others_need_none(path):
    client = client_for(OpenAI, recorder(path, say("slow").delayed(0.02), "quick", "other"))
    await asyncio.gather(client.complete("A"), client.complete("A"), client.complete("B"))
    client = client_for(OpenAI, Cassette(path))
    assert [(await client.complete(p)).text for p in "BAA"] == ["other", "slow", "quick"]


@pytest.mark.parametrize("content", [b"", b"[1]", b"\xff\x00", b"a\r\nb\rc", b'{"n":NaN}', b"{}"])
async def test_any_body_comes_back_and_compression_is_undone(path, content):
    packed = httpx.ByteStream(gzip.compress(content))
    reply = httpx.Response(200, headers={"content-encoding": "gzip"}, stream=packed)
    tape = Cassette(path, mode="record", transport=httpx.MockTransport(lambda request: reply))
    assert (await fetch(tape, content=content)).content == content
    assert (await fetch(Cassette(path), content=content)).content == content


def test_sync_client(path):
    for tape in (lambda: recorder(path, "Hi."), lambda: Cassette(path)):
        with SyncClient(OpenAI("m", transport=tape())) as client:
            assert client.complete("Hello").text == "Hi."


class TestMismatch:
    @pytest.fixture
    async def recorded(self, path):
        client = client_for(Anthropic, recorder(path, forever("Hi.")))
        await client.complete("Unrelated", temperature=1)
        await client.complete("x" * 5000 + " Paris " + "y" * 5000)
        return path

    async def test_it_shows_a_diff_and_goes_nowhere(self, recorded):
        network = Simulator(forever("Live."))
        tape = Cassette(recorded, transport=network)
        layers = default_layers().add(Fallback(OpenAI("m", transport=network)))
        with pytest.raises(CassetteError) as raised:
            await client_for(Anthropic, tape, layers).complete("x" * 5000 + " \x1bRome")
        lines = str(raised.value).split("\n")
        removed, added = (line for line in lines if line.startswith(("-.", "+.")))
        assert "xx Paris yy" in removed
        assert r"xx \u001bRome" in added
        assert len(str(raised.value)) < 1000
        assert (network.requests, tape.mismatch) == ([], raised.value)

    async def test_a_version_header_counts(self, recorded):
        client = client_for(Anthropic, Cassette(recorded), headers={"anthropic-beta": "new"})
        with pytest.raises(CassetteError, match=r'\+ +"anthropic-beta": "new"'):
            await client.complete("Unrelated", temperature=1)

    async def test_an_exchange_plays_once(self, recorded):
        client = client_for(Anthropic, Cassette(recorded))
        await client.complete("Unrelated", temperature=1)
        with pytest.raises(CassetteError, match=r"1 time\(s\), and it came once more"):
            await client.complete("Unrelated", temperature=1)

    async def test_it_names_no_key(self, recorded):
        with pytest.raises(CassetteError, match=r"key=\[redacted\]") as raised:
            await fetch(Cassette(recorded), f"{URL}?key=abc", json=[KEY], headers={"api-key": KEY})
        assert KEY not in str(raised.value)


class TestSecrets:
    @pytest.mark.parametrize(
        "options",
        [
            {"headers": {"authorization": f"Bearer {KEY}"}},
            {"headers": {"x-goog-api-key": KEY}},
            {"headers": {"cookie": f"theme=dark; session={KEY}"}},
            {"params": {"api-version": "1", "key": KEY}},
            {"params": {"sig": KEY}},
            {"url": "http://me:sk-live%2F0123456789+abc@127.0.0.1/"},
        ],
    )
    async def test_a_key_is_removed_wherever_it_is_echoed(self, path, options):
        async def body():
            escaped = KEY.replace("/", "\\/")
            for byte in f'{{"a": "{KEY}", "b": "{escaped}"}}'.encode():
                yield bytes([byte])

        reply = httpx.Response(401, headers={"x-echo": KEY}, content=body())
        tape = Cassette(path, mode="record", transport=httpx.MockTransport(lambda request: reply))
        assert (await fetch(tape, json={"key": KEY}, **options)).json()["a"] == KEY
        assert "0123456789" not in path.read_text()
        replayed = await fetch(Cassette(path), json={"key": KEY}, **options)
        assert replayed.json() == {"a": "[redacted]", "b": "[redacted]"}

    async def test_account_headers_are_removed(self, path):
        private = {
            "anthropic-organization-id": "private-1",
            "anthropic-workspace-id": "private-2",
            "openai-organization": "private-3",
            "openai-project": "private-4",
            "set-cookie": "id=private-5",
        }
        public = {"x-ratelimit-remaining-tokens": "5", "location": "/next?token=private-6"}
        step = fail(401, "private-3 may not.").with_headers(private | public)
        with pytest.raises(AuthenticationError):
            await client_for(
                OpenAI, recorder(path, step), headers={"x-gate": "private-7"}
            ).complete("Hi")
        assert "private" not in path.read_text()
        assert '"x-ratelimit-remaining-tokens": "5"' in path.read_text()

    async def test_a_signed_link_is_stored_unsigned_and_matches_when_signed_anew(self, path):
        def message(signature):
            image = ImageBlock.from_url(f"https://example.com/a.png?X-Amz-Signature={signature}")
            return [{"role": "user", "content": [image]}]

        await client_for(OpenAI, recorder(path, "A cat.")).complete(message("0123456789"))
        assert "0123456789" not in path.read_text()
        response = await client_for(OpenAI, Cassette(path)).complete(message("abcdefghij"))
        assert response.text == "A cat."

    async def test_ordinary_words_stay(self, path):
        prompt = "A test of a placeholder, see /find?key=colour"
        step = say("A personal test.").with_headers({"openai-organization": "personal"})
        await client_for(OpenAI, recorder(path, step), api_key="test").complete(prompt)
        response = await client_for(OpenAI, Cassette(path), api_key="placeholder").complete(prompt)
        assert response.text == "A personal test."


class TestFile:
    @pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"], ids=["plain", "bom"])
    @pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["lf", "crlf"])
    async def test_version_1_still_plays(self, tmp_path, mark, newline):
        """The sample is frozen. Its requests are raw, so that no change of ours can excuse it."""
        saved = tmp_path / "saved.json"
        saved.write_bytes(mark + newline.join(SAMPLE.read_bytes().splitlines()))
        tape, versioned = Cassette(saved), {"anthropic-version": "2023-06-01"}
        reply = await fetch(tape, f"{URL}?key=another", json={"say": "grüß"}, headers=versioned)
        assert (reply.json(), reply.headers["request-id"]) == ({"text": "Grüß dich."}, "req_1")
        assert (await fetch(tape, content=b"stream")).content == b"data: 1\r\n\r\ndata: 2\n\n"
        assert (await fetch(tape, content=b"\xff")).content == b"\xfe"
        with pytest.raises(httpx.ConnectError):
            await fetch(tape)
        with pytest.raises(httpx.ReadTimeout):
            await fetch(tape)
        assert tape.remaining == 0

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda s: s.update(version=2), "version 2, which is newer.*upgrade stackllm"),
            (lambda s: s.update(version="1"), "version, '1', isn't valid"),
            (lambda s: s.update(format="vcr"), "isn't an object with"),
            (lambda s: s.pop("exchanges"), 'no "exchanges" list'),
            (lambda s: s["exchanges"][1]["response"].pop("status"), r"\[1\].response.status"),
            (lambda s: s["exchanges"][0].pop("response"), "a response or a fault"),
            (lambda s: s["exchanges"][3].update(fault="gremlins"), r"\[3\].fault"),
            (lambda s: s["exchanges"][2]["response"]["body"].update(base64="?"), "base64"),
        ],
    )
    def test_a_wrong_file_is_explained(self, tmp_path, change, message):
        stored = json.loads(SAMPLE.read_bytes())
        change(stored)
        (tmp_path / "bad.json").write_text(json.dumps(stored))
        with pytest.raises(CassetteError, match=f"bad.json: .*{message}"):
            Cassette(tmp_path / "bad.json")

    @pytest.mark.parametrize(
        ("content", "message"),
        [(b"", "valid JSON"), (b'{"format": ', "line 1"), ("{}".encode("utf-16"), "UTF-8")],
    )
    def test_a_broken_file_is_explained_and_not_recorded_over(self, tmp_path, content, message):
        (tmp_path / "bad.json").write_bytes(content)
        with pytest.raises(CassetteError, match=message):
            Cassette(tmp_path / "bad.json", mode="once")
        assert (tmp_path / "bad.json").read_bytes() == content

    def test_a_missing_file_is_not_recorded_unasked(self, path):
        with pytest.raises(CassetteError, match=r"no cassette at .*mode='once'"):
            Cassette(path)
        with pytest.raises(ValueError, match="mode is one of"):
            Cassette(path, mode="all")

    async def test_recording_replaces_the_file(self, path):
        for text in ("Old.", "New."):
            await client_for(OpenAI, recorder(path, text)).complete("Hi")
        assert (await client_for(OpenAI, Cassette(path)).complete("Hi")).text == "New."

    async def test_a_failed_write_leaves_the_old_file_and_is_not_retried(self, path, monkeypatch):
        def full(*paths):
            raise OSError(28, "No space left on device")

        await client_for(OpenAI, recorder(path, "Old.")).complete("Hi")
        old = path.read_bytes()
        monkeypatch.setattr(os, "replace", full)
        with pytest.raises(CassetteError, match=r"can't write.*No space"):
            await client_for(OpenAI, recorder(path, "New.")).complete("Hi")
        assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], old)
