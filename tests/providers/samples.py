"""Hypothesis strategies for each vendor's replies, and the streams that would deliver them."""

import json

from hypothesis import strategies as st

from stackllm import Anthropic, Converse, Gemini, OpenAI, OpenAIResponses
from tests.providers import wires as w

texts = st.text(st.sampled_from('ab \n\r"\\{}:é\u2028\x85😀'), max_size=6).map("x{}".format)
scalars = st.none() | st.booleans() | st.integers(-5, 600) | texts
objects = st.dictionaries(texts, scalars | st.lists(scalars, max_size=2), max_size=3)
# Marked, so that a test can search for them.
private = texts.map("PRIVATE{}".format)


def split(draw, text):
    cuts = sorted(draw(st.sets(st.integers(1, max(len(text) - 1, 1)), max_size=4)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@st.composite
def anthropic(draw):
    block = st.one_of(
        st.builds(w.text, texts),
        st.builds(w.text, texts, citations=st.builds(lambda url: [{"url": url}], private)),
        st.builds(w.thinking, st.just("") | private, private),
        st.builds(lambda data: {"type": "redacted_thinking", "data": data}, private),
        st.builds(lambda q: w.tool_use("s", "search", {"q": q}, type="server_tool_use"), private),
        st.builds(w.tool_use, st.none(), st.just("clean"), objects),
    )
    blocks = [
        b | {"id": f"toolu_{i}"} if b["type"] == "tool_use" else b
        for i, b in enumerate(draw(st.lists(block, max_size=5)))
    ]
    events = [w.begin(usage={"input_tokens": 10, "output_tokens": 1}), {"type": "ping"}]
    for i, b in enumerate(blocks):
        if b["type"] == "text":
            events += [w.start(i, w.text(""))]
            events += [w.delta(i, "citations_delta", citation=c) for c in b.get("citations", ())]
            events += [w.delta(i, "text_delta", text=p) for p in split(draw, b["text"])]
        elif b["type"] == "thinking":
            events += [w.start(i, w.thinking("", ""))]
            events += [w.delta(i, "thinking_delta", thinking=p) for p in split(draw, b["thinking"])]
            events += [w.delta(i, "signature_delta", signature=b["signature"])]
        elif "input" in b:
            events += [w.start(i, b | {"input": {}})]
            events += [w.input_delta(i, p) for p in split(draw, json.dumps(b["input"]))]
        else:
            events += [w.start(i, b)]
        events += [w.stop(i)]
    stop = "tool_use" if any(b["type"] == "tool_use" for b in blocks) else "end_turn"
    return w.message(*blocks, stop=stop), [*events, *w.ending(stop, output_tokens=5)]


@st.composite
def openai(draw):
    said, fields = draw(st.none() | texts), {}
    events = [w.chunk(role="assistant")]
    if thought := draw(st.none() | private):
        fields["reasoning_content"] = thought
        events += [w.chunk(reasoning_content=piece) for piece in split(draw, thought)]
    if said:
        events += [w.chunk(content=piece) for piece in split(draw, said)]
    for i, arguments in enumerate(draw(st.lists(objects.map(json.dumps), max_size=3))):
        signed = {"extra_content": {"signature": draw(private)}}
        fields.setdefault("tool_calls", []).append(
            w.function(f"c{i}", "clean", arguments, **signed)
        )
        events += [w.chunk(tool_calls=[w.function(f"c{i}", "clean", "", index=i, **signed)])]
        events += [w.fragment(i, arguments=piece) for piece in split(draw, arguments)]
    finish = "tool_calls" if "tool_calls" in fields else "stop"
    body = w.completion(said, finish, **fields)
    return body, [*events, w.chunk(finish), {"choices": [], "usage": body["usage"]}, "[DONE]"]


@st.composite
def gemini(draw):
    whole = st.one_of(
        st.builds(w.function_call, st.just("clean"), objects, st.none() | private),
        st.fixed_dictionaries({"text": st.just("") | texts, "thoughtSignature": private}),
        st.fixed_dictionaries({"executableCode": private}),
    )
    parts, pieces = [], []
    for part in draw(st.lists(whole, max_size=3)):
        for plain in ({"text": draw(private), "thought": True}, {"text": draw(texts)}):
            if draw(st.booleans()):
                parts += [plain]
                pieces += [plain | {"text": piece} for piece in split(draw, plain["text"])]
        parts += [part]
        pieces += [part]
    return w.generated(*parts), [*(w.generated(p, finish=None) for p in pieces), w.generated()]


@st.composite
def responses(draw):
    items, events = [], [{"type": "response.created", "response": w.responded(status="queued")}]
    for i, kind in enumerate(draw(st.lists(st.sampled_from("mrcs"), max_size=4))):
        if kind == "m":
            parts = draw(st.lists(texts, min_size=1, max_size=2))
            item, delta = w.message_item(f"msg_{i}", *parts), "output_text"
        elif kind == "r":
            parts = draw(st.lists(private, max_size=2))
            item, delta = (
                w.reasoning_item(f"rs_{i}", draw(private), *parts),
                "reasoning_summary_text",
            )
        elif kind == "c":
            parts = [json.dumps(draw(objects))]
            item, delta = w.call_item(f"c{i}", "clean", parts[0]), "function_call_arguments"
        else:
            item, parts = {"type": "mcp_call", "id": f"mcp_{i}", "output": draw(private)}, []
        empty = {"content": [], "summary": [], "arguments": "", "status": "in_progress"}
        added = {name: empty.get(name, value) for name, value in item.items()}
        events += [{"type": "response.output_item.added", "output_index": i, "item": added}]
        for n, part in enumerate(parts):
            where = {"output_index": i, "summary_index" if kind == "r" else "content_index": n}
            events += [
                {"type": f"response.{delta}.delta", **where, "delta": p} for p in split(draw, part)
            ]
        events += [{"type": "response.output_item.done", "output_index": i, "item": item}]
        items += [item]
    body = w.responded(*items)
    return body, [*events, {"type": "response.completed", "response": body}]


@st.composite
def converse(draw):
    blocks, events = [], [{"messageStart": {"role": "assistant"}}]
    for i, kind in enumerate(draw(st.lists(st.sampled_from("trc"), max_size=4))):
        at = {"contentBlockIndex": i}
        if kind == "t":
            blocks += [{"text": (said := draw(texts))}]
            deltas = [{"text": piece} for piece in split(draw, said)]
        elif kind == "r":
            blocks += [w.reasoning_block(thought := draw(private), signature := draw(private))]
            pieces = [
                *({"text": piece} for piece in split(draw, thought)),
                {"signature": signature},
            ]
            deltas = [{"reasoningContent": piece} for piece in pieces]
        else:
            call, arguments = {"toolUseId": f"c{i}", "name": "clean"}, draw(objects)
            blocks += [{"toolUse": call | {"input": arguments}}]
            events += [{"contentBlockStart": {**at, "start": {"toolUse": call}}}]
            deltas = [{"toolUse": {"input": p}} for p in split(draw, json.dumps(arguments))]
        events += [{"contentBlockDelta": {**at, "delta": delta}} for delta in deltas]
        events += [{"contentBlockStop": at}]
    body = w.conversed(
        *blocks, stop="tool_use" if any("toolUse" in b for b in blocks) else "end_turn"
    )
    ending = (
        {"messageStop": {"stopReason": body["stopReason"]}},
        {"metadata": {"usage": body["usage"]}},
    )
    return body, [*events, *ending]


REPLIES = {
    Anthropic: anthropic(),
    OpenAI: openai(),
    Gemini: gemini(),
    OpenAIResponses: responses(),
    Converse: converse(),
}
"""Each draws a buffered body and the events of the same reply."""
