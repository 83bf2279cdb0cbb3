import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stackllm as s
from stackllm import Anthropic
from tests.providers import wires as w
from tests.providers.samples import REPLIES, objects, texts

ASK = s.UserMessage(content="Hi")
inputs = st.lists(
    st.one_of(
        st.builds(s.TextBlock, text=texts),
        st.builds(s.ImageBlock.from_url, texts),
        st.just(s.ImageBlock.from_bytes(b"abc", "image/png")),
        st.builds(s.DocumentBlock.from_text, texts, title=st.none() | texts),
        st.builds(s.DocumentBlock.from_bytes, st.just(b"abc"), citations=st.booleans()),
        st.builds(s.DocumentBlock.from_url, texts, extras=objects.map(lambda o: {"context": o})),
    ),
    min_size=1,
    max_size=3,
)


@given(data=st.data())
async def test_messages_to_the_anthropic_wire_and_back_is_lossless(data):
    draw = data.draw
    history = [s.SystemMessage(content=draw(texts), cache=draw(st.sampled_from([False, "1h"])))]
    for body, _ in draw(st.lists(REPLIES[Anthropic].filter(lambda r: r[0]["content"]), max_size=3)):
        turn = (await w.received(Anthropic, body)).message
        calls = {call.id: call.replace(id=f"{call.id}_{len(history)}") for call in turn.tool_calls}
        blocks = [calls.get(getattr(b, "id", 0), b) for b in turn.blocks]
        if searches := [b for b in blocks if b.type == "opaque"]:  # one with no result isn't sent
            found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
            blocks.append(searches[0].replace(data=found))
        turn = turn.replace(content=blocks, signer=None)  # the wire has no place for a signer
        history += [s.UserMessage(content=draw(texts | inputs)), turn]
        for call in turn.tool_calls:
            fields = {"content": draw(texts | inputs), "is_error": draw(st.booleans())}
            history += [s.ToolMessage(tool_call_id=call.id, **fields)]
    history += [s.UserMessage(content=[s.TextBlock(text="Go.", cache=draw(st.booleans()))])]
    body = await w.sent(Anthropic, history)
    assert s.messages_from_anthropic(body["messages"], body["system"]) == history


@w.each_format
@given(data=st.data(), newline=st.sampled_from([b"\n", b"\r\n", b"\r"]), size=st.integers(1, 300))
async def test_a_stream_cut_into_any_pieces_equals_its_buffered_reply(vendor, data, newline, size):
    body, events = data.draw(REPLIES[vendor])
    whole = w.frames_for(vendor, events)
    whole = whole if vendor is s.Converse else whole.replace(b"\n", newline)
    reads = [whole[start : start + size] for start in range(0, len(whole), size)]
    streamed, shown = await w.streamed(vendor, w.stream_for(vendor, *reads))
    buffered = await w.received(vendor, body)
    assert streamed.replace(headers={}) == buffered.replace(headers={})
    assert "".join(e.text for e in shown if e.type == "text_delta") == buffered.text
    assert "".join(e.text for e in shown if e.type == "thinking_delta") == buffered.reasoning
    for call in buffered.tool_calls:
        pieces = [e.partial_json for e in shown if e.type == "tool_call_delta" and e.id == call.id]
        assert json.loads("".join(pieces) or "{}") == call.arguments


@w.each_format
@given(data=st.data())
async def test_a_stream_cut_off_anywhere_gives_no_call_with_other_arguments(vendor, data):
    body, events = data.draw(REPLIES[vendor])
    true_calls = (await w.received(vendor, body)).tool_calls
    kept = w.frames_for(vendor, events[: data.draw(st.integers(0, len(events)))])
    tail = data.draw(
        st.one_of(
            st.sampled_from([b"", w.frames(["[DONE]"]), w.frames([{"type": "message_stop"}])]),
            st.just(w.frames([{"error": {"message": "Oops"}}])),
            st.integers(1, 200).map(lambda size: w.frames_for(vendor, events)[len(kept) :][:size]),
        )
    )
    try:
        response, _ = await w.streamed(vendor, w.stream_for(vendor, kept + tail))
    except s.ProviderError as error:
        response = error.response
    for call in response.tool_calls if response else ():
        assert call.arguments is None or call.replace(problem=None) in true_calls
        assert response.finish_reason == "tool_calls" or call.arguments is None or call.problem


@pytest.mark.parametrize("source", w.FORMATS)
@given(data=st.data())
async def test_no_signature_or_thought_reaches_another_vendor(source, data):
    turn = (await w.received(source, data.draw(REPLIES[source])[0])).message
    results = [s.ToolMessage(tool_call_id=call.id, content="done") for call in turn.tool_calls]
    for target in w.FORMATS:
        options = {"name": "other"} if target is source else {}
        assert "PRIVATE" not in str(
            await w.sent(target, [ASK, turn, *results, ASK], options=options)
        )


@w.each_format
@given(
    arguments=objects,
    nested=st.sampled_from([{}, {"stream": True}, {"a": 1.5, "stream": True}]),
    streamed=st.booleans(),
)
def test_a_fingerprint_is_the_same_from_our_own_bytes_as_from_a_parsed_body(
    vendor, arguments, nested, streamed
):
    provider = vendor("a-model", api_key=w.KEY, base_url=w.URL)
    call = s.ToolCall(id="c", name="clean", arguments=arguments | nested)
    history = [
        ASK,
        s.AssistantMessage(tool_calls=[call]),
        s.ToolMessage(tool_call_id="c", content="x"),
    ]
    buffered = s.Request(provider, history, config={"max_tokens": 9, "extras": {"z": nested}})
    request = buffered.replace(on_event=print) if streamed else buffered
    wire = provider.encode(request)
    spaced = request.replace(wire=wire.replace(body=json.dumps(wire.json()).encode()))
    assert provider.fingerprint(request) == provider.fingerprint(spaced)
    assert provider.fingerprint(request) == provider.fingerprint(buffered)
