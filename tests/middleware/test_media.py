"""What the layers make of audio, video, uploads and generated media."""

import json
import logging
from decimal import Decimal

import pytest

import stackllm as s
from stackllm.middleware import (
    Budget,
    Cache,
    Compact,
    Cost,
    Logging,
    Price,
    ToolLoop,
    default_layers,
)
from stackllm.testing import Simulator, call, capture_spans, forever, generate
from stackllm_middleware._accounting.estimate import estimate_tokens
from tests.media_samples import MP4, PDF, PNG, WAV, b64, wav
from tests.providers import wires as w

MINUTE, PHOTO = wav(60), PNG + bytes(1_000_000)
SOUND = s.AudioBlock.from_bytes(WAV)
ASK = s.UserMessage(content="?")


def estimate(vendor, *messages):
    return estimate_tokens(s.Request(w.provider_for(vendor), messages))


def uploaded(kind, size, **fields):
    return kind(source=s.FileSource(id="f", service="gemini", size=size), **fields)


def opaque(data, media_type):
    return s.OpaqueBlock(data={"inlineData": {"mimeType": media_type, "data": b64(data)}})


@pytest.mark.parametrize(
    ("block", "tokens"),
    [
        (s.AudioBlock.from_bytes(MINUTE), 1920),
        (s.AudioBlock.from_bytes(wav(10, rate=48_000)), 320),
        (s.AudioBlock.from_url("https://example.com/a.mp3"), 1920),
        (s.VideoBlock.from_bytes(MP4 + bytes(1_250_000)), 3000),
        (uploaded(s.VideoBlock, 2**30, seconds=100), 30_000),
        (uploaded(s.DocumentBlock, 40_000, media_type="text/plain"), 10_000),
        (s.DocumentBlock.from_bytes(PDF), 1600),
        (opaque(MINUTE, "audio/wav"), 1920),
        (opaque(PHOTO, "image/png"), 1600),
    ],
)
def test_an_estimate_goes_by_the_medium_and_never_by_its_base64(block, tokens):
    assert tokens <= estimate(s.Gemini, s.UserMessage(content=[block])).input <= tokens + 60


@pytest.mark.parametrize("vendor", [s.Gemini, s.OpenAI])
def test_a_turns_media_takes_nothing_from_the_text_whether_or_not_it_goes_back(vendor):
    long = s.UserMessage(content="word " * 400_000)
    for block in (s.ImageBlock.from_bytes(PHOTO), opaque(PHOTO, "image/png")):
        turn = s.AssistantMessage(content=[block], origin="gemini")
        assert 500_000 < estimate(vendor, ASK, turn, long).input < 502_000


@pytest.mark.parametrize("block", [s.AudioBlock.from_bytes(MINUTE), opaque(PHOTO, "image/png")])
async def test_compact_keeps_a_turn_whose_media_fits(block):
    server = w.Server(w.says(s.Gemini, "Ok."))
    turn = s.AssistantMessage(content=[block], origin="gemini")
    await w.client_for(s.Gemini, server, layers=[Compact(5000)]).complete([ASK, turn] * 2 + [ASK])
    assert len(server.body["contents"]) == 5


@pytest.mark.parametrize(
    ("vendor", "reply"),
    [
        (
            s.OpenAI,
            w.completion(
                "Ok.",
                usage={
                    "prompt_tokens": 1000,
                    "completion_tokens": 100,
                    "prompt_tokens_details": {"audio_tokens": 900},
                    "completion_tokens_details": {"audio_tokens": 80},
                },
            ),
        ),
        (
            s.Gemini,
            w.generated(
                {"text": "Ok."},
                usage={
                    "promptTokenCount": 1000,
                    "candidatesTokenCount": 100,
                    "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 900}],
                    "candidatesTokensDetails": [{"modality": "AUDIO", "tokenCount": 80}],
                },
            ),
        ),
    ],
)
async def test_audio_tokens_are_priced_at_their_own_rate(vendor, reply):
    cost = Cost({"m": Price(input=1, output=2, audio_input=30, audio_output=60)})
    client = w.client_for(vendor, w.Server(reply), layers=[cost])
    response = await client.complete([s.UserMessage(content=[SOUND])])
    assert response.cost == Decimal(100 * 1 + 900 * 30 + 20 * 2 + 80 * 60) / 10**6


async def test_a_budget_reserves_audio_at_its_own_rate():
    prices = {"m": Price(input=1, output=1, audio_input=1000)}
    client = w.client_for(s.Gemini, layers=[Budget(usd=1, prices=prices)])
    await client.complete([s.UserMessage(content=[PHOTO])])
    with pytest.raises(s.BudgetExceededError):
        await client.complete([s.UserMessage(content=[MINUTE])])


async def test_the_cache_tells_files_apart():
    server = w.Server(w.says(s.Gemini, "Ok."))
    client = w.client_for(s.Gemini, server, layers=[Cache()])
    for data in (WAV, wav(0.02), WAV):
        await client.complete([s.UserMessage(content=[data])])
    assert len(server.requests) == 2


async def test_a_tool_returns_media_and_no_span_or_log_holds_its_bytes(caplog):
    def record() -> list:
        """Record the room."""
        return [SOUND, s.VideoBlock.from_bytes(MP4), uploaded(s.DocumentBlock, 9), PNG]

    simulator = Simulator(call("record"), forever(generate(s.ImageBlock.from_bytes(PNG))))
    with capture_spans() as spans, caplog.at_level(logging.INFO):
        layers = default_layers(content=True)
        client = w.client_for(
            s.Gemini, simulator, layers=layers.add(Logging(content=True)).add(ToolLoop([record]))
        )
        await client.complete([s.UserMessage(content=[PDF, opaque(PNG, "image/png")])])
    assert b64(WAV) in json.dumps(simulator.calls[1].body)
    traced = str([dict(span.attributes) for span in spans])
    logged = str([record.llm for record in caplog.records])
    for kept in (traced, logged):
        assert "audio/wav" in kept
        assert not any(b64(data)[:32] in kept for data in (WAV, MP4, PDF, PNG))
