"""What models generate, and the sources that they cite, in each format."""

import pickle
import time
import wave

import pytest

import stackllm as s
from stackllm.middleware import Cache
from stackllm.testing import Cassette
from tests.media_samples import PNG, WAV, b64
from tests.providers import wires as w

SIGNED = {"inlineData": {"mimeType": "image/png", "data": b64(PNG)}, "thoughtSignature": "c2lnbmVk"}
CALL = {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": b64(PNG)}
LINKED = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(PNG)}"}}]
NOVAS = {"image": {"format": "png", "source": {"bytes": b64(PNG)}}}
IMAGES = {
    s.Gemini: (w.generated(SIGNED), "contents", {"role": "model", "parts": [SIGNED]}),
    s.OpenAIResponses: (w.responded(CALL | {"revised_prompt": "A cat."}), "input", CALL),
    s.OpenAI: (
        w.completion(None, images=LINKED),
        "messages",
        {"role": "assistant", "content": "", "images": LINKED},
    ),
    s.Converse: (w.conversed(NOVAS), "messages", {"role": "assistant", "content": [NOVAS]}),
}
SAMPLES = b"\xff\xfb\x01\x00"  # which is also how an MP3 starts


def continued(turn):
    history = [s.UserMessage(content="Go."), turn, s.UserMessage(content="Again.")]
    assert pickle.loads(pickle.dumps(history)) == history
    assert s.load_messages(s.dump_messages(history)) == history
    return history


def speech(expires_at):
    audio = {"id": "audio_1", "data": b64(WAV), "transcript": "Hello.", "expires_at": expires_at}
    return w.completion(None, audio=audio)


@pytest.mark.parametrize("vendor", IMAGES)
async def test_an_image_can_be_saved_and_goes_back_to_its_own_service(vendor, tmp_path):
    reply, field, turn = IMAGES[vendor]
    response = await w.received(vendor, reply)
    [image] = response.media
    assert (image.media_type, image.save(tmp_path / "a.png").read_bytes()) == ("image/png", PNG)
    assert (await w.sent(vendor, continued(response.message)))[field][1] == turn
    assert b64(PNG) not in str(await w.sent(s.Anthropic, continued(response.message)))
    assert b64(PNG)[:40] not in repr(response)


async def test_a_stream_and_a_cache_hit_have_the_same_media_event():
    server = w.Server(w.sse(w.generated({"text": "Here."}, finish=None), w.generated(SIGNED)))
    client = w.client_for(s.Gemini, server, layers=[Cache()])
    for cached in (False, True):
        events = []
        response = await client.complete("Draw.", on_event=events.append)
        assert events == [s.TextDelta("Here."), s.GeneratedMedia(response.media[0], 1)]
        assert (response.cached, events[1].to_dict()["type"]) == (cached, "media")


async def test_a_draft_in_geminis_thoughts_is_not_the_answer():
    response = await w.received(s.Gemini, w.generated(SIGNED | {"thought": True}, SIGNED))
    assert [block.type for block in response.message.blocks] == ["opaque", "image"]


@pytest.mark.parametrize(
    ("lifetime", "model", "turn"),
    [
        (3600, "gpt-audio", {"content": None, "audio": {"id": "audio_1"}}),
        (-5, "gpt-audio", {"content": "Hello."}),
        (3600, "gpt-4.1", {"content": "Hello."}),
    ],
)
async def test_speech_goes_back_by_id_while_that_works_and_else_as_text(lifetime, model, turn):
    voice = w.client_for(s.OpenAI, w.Server(speech(int(time.time()) + lifetime)), model="gpt-audio")
    history = continued((await voice.complete("Go.")).message)
    body = await w.sent(s.OpenAI, history, options={"model": model})
    assert body["messages"][1] == {"role": "assistant", **turn}
    assert (await w.sent(s.Gemini, history))["contents"][1]["parts"] == [{"text": "Hello."}]


async def test_a_cassette_of_speech_outlives_the_audios_id(tmp_path, monkeypatch):
    async def converse(cassette):
        client = w.client_for(s.OpenAI, cassette)
        return await client.complete(continued((await client.complete("Go.")).message))

    now, path = time.time(), tmp_path / "c.json"
    await converse(Cassette(path, mode="record", transport=w.Server(speech(int(now) + 3600))))
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    assert (await converse(Cassette(path))).media[0].to_bytes() == WAV


@pytest.mark.parametrize("vendor", [s.OpenAI, s.Gemini])
async def test_streamed_samples_are_one_block_that_saves_as_a_wav(vendor, tmp_path):
    if vendor is s.OpenAI:
        pieces = [w.chunk(audio={"data": b64(SAMPLES), "transcript": t}) for t in ("He", "llo")]
        events, config = [*pieces, w.chunk("stop")], {"audio": {"format": "pcm16"}}
    else:
        part = {"inlineData": {"mimeType": "audio/L16;codec=pcm;rate=24000", "data": b64(SAMPLES)}}
        events, config = [w.generated(part, finish=None), w.generated(part)], {}
    response, [event] = await w.streamed(vendor, w.sse(*events), config=config)
    assert response.media == (event.block,)
    assert event.block.transcript == ("Hello" if vendor is s.OpenAI else None)
    with wave.open(str(event.block.save(tmp_path / "a.wav"))) as sound:
        assert (sound.getframerate(), sound.readframes(9)) == (24_000, SAMPLES * 2)


PAGE = {"url": "https://example.com/a", "title": "A"}
GROUNDING = {
    "groundingChunks": [{"web": {"uri": PAGE["url"], "title": "A"}}],
    "groundingSupports": [{"groundingChunkIndices": [0, 7], "segment": {"text": "Yes."}}],
}
ANNOTATED = {"type": "output_text", "text": "Yes.", "annotations": [PAGE]}
CITED = {"title": "A", "location": {"web": {"url": PAGE["url"]}}}


@pytest.mark.parametrize(
    ("vendor", "reply"),
    [
        (s.Anthropic, w.message(w.text("Yes.", citations=[PAGE]))),
        (
            s.OpenAI,
            w.completion("Yes.", annotations=[{"type": "url_citation", "url_citation": PAGE}]),
        ),
        (s.OpenAI, w.completion("Yes.") | {"search_results": [PAGE], "citations": [PAGE["url"]]}),
        (s.OpenAIResponses, w.responded(w.message_item("msg_1", content=[ANNOTATED]))),
        (s.Gemini, w.generated({"text": "Yes."}, groundingMetadata=GROUNDING)),
        (
            s.Gemini,
            w.generated(
                {"text": "Yes."},
                citationMetadata={"citationSources": [{"uri": PAGE["url"], "title": "A"}]},
            ),
        ),
        (
            s.Converse,
            w.conversed(
                {"citationsContent": {"content": [{"text": "Yes."}], "citations": [CITED]}}
            ),
        ),
    ],
)
async def test_every_format_cites_a_page_by_url_and_title(vendor, reply):
    response = await w.received(vendor, reply)
    assert [{key: each[key] for key in PAGE} for each in response.citations] == [PAGE]
    if vendor is not s.Anthropic:  # which alone needs its citations back
        assert PAGE["url"] not in str(await w.sent(vendor, continued(response.message)))
