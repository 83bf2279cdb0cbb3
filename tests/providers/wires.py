"""A scripted server, and each vendor's JSON written out by hand.

The testing kit's simulator is not used here: it must not vouch for the codecs that it imitates.
"""

import json
import struct
import zlib

import httpx
import pytest

from stackllm import (
    Anthropic,
    Bedrock,
    Client,
    Converse,
    Gemini,
    OpenAI,
    OpenAIResponses,
    ProviderError,
    Request,
    Tool,
)
from stackllm.middleware import Retry, default_layers

KEY = "sk-planted-0123456789"
URL = "http://127.0.0.1:9"
AWS_STREAM = "application/vnd.amazon.eventstream"
VENDORS = (Anthropic, OpenAI, Gemini)
each_vendor = pytest.mark.parametrize("vendor", VENDORS)
FORMATS = (*VENDORS, OpenAIResponses, Converse)
each_format = pytest.mark.parametrize("vendor", FORMATS)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool(name="weather", description="The weather in a city.", parameters=CITY)
CLEAN = Tool(name="clean", description="Delete files. With no arguments, all of them.")


class Server(httpx.MockTransport):
    """Gives its replies in order, and the last for ever: JSON bodies, or functions for the rest."""

    def __init__(self, *replies):
        super().__init__(self._answer)
        self.replies, self.requests = list(replies), []

    def _answer(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        return reply() if callable(reply) else httpx.Response(200, json=reply)

    @property
    def body(self):
        return json.loads(self.requests[-1].content)


def status(code, body=None, headers=None):
    content = body if isinstance(body, str) else json.dumps(body)
    return lambda: httpx.Response(code, content=content, headers=headers)


def frames(events):
    return "".join(
        f"data: {e if isinstance(e, str) else json.dumps(e, ensure_ascii=False)}\n\n"
        for e in events
    ).encode()


def frames_for(vendor, events):
    return b"".join(map(aws_frame, events)) if vendor is Converse else frames(events)


def stream_for(vendor, *chunks):
    return raw_stream(*chunks, kind=AWS_STREAM) if vendor is Converse else raw_stream(*chunks)


def raw_stream(*chunks, then=None, kind="text/event-stream"):
    async def content():
        for chunk in chunks:
            yield chunk
        if then:
            raise then

    headers = {"content-type": kind}
    return lambda: httpx.Response(200, content=content(), headers=headers)


def sse(*events, then=None):
    return raw_stream(frames(events), then=then)


def provider_for(vendor, server=None, model="m", **options):
    defaults = {"api_key": KEY, "base_url": URL, "config": {"max_tokens": 100}}
    if vendor is Converse:
        defaults["host"] = Bedrock(region="us-east-1")
    return vendor(model, transport=server or Server(says(vendor, "ok")), **defaults | options)


def client_for(vendor, server=None, *, layers=None, attempts=1, **options):
    if layers is None:
        layers = default_layers().replace(Retry(max_attempts=attempts, backoff=lambda _: 0))
    return Client(provider_for(vendor, server, **options), layers=layers)


async def sent(vendor, messages="Hi", *, options=None, **arguments):
    """The body that a call puts on the wire."""
    server = Server(says(vendor, "{}"))
    client = client_for(vendor, server, **options or {})
    try:
        await client.complete(messages, **arguments)
    except ProviderError as error:
        if error.category != "structured_output_invalid":
            raise
    return server.body


async def refused(vendor, messages="Hi", *, options=None, **arguments):
    """The error that a call raises before anything is sent, with or without layers."""
    server = Server(says(vendor, "ok"))
    for layers in ([], None):
        with pytest.raises(ProviderError) as caught:
            await client_for(vendor, server, layers=layers, **options or {}).complete(
                messages, **arguments
            )
    assert not server.requests
    return caught.value


async def received(vendor, reply, **arguments):
    """What the bare provider makes of a reply."""
    provider = provider_for(vendor, Server(reply))
    return await provider(Request(provider, "Hi", **arguments))


async def streamed(vendor, reply, **arguments):
    """The bare provider's response to a stream, and its events."""
    events = []

    async def sink(event):
        events.append(event)

    return await received(vendor, reply, on_event=sink, **arguments), events


async def failure(vendor, reply, *, stream=False):
    with pytest.raises(ProviderError) as caught:
        await (streamed if stream else received)(vendor, reply)
    return caught.value


def arguments_of(response):
    return [call.arguments for call in response.tool_calls]


def says(vendor, words):
    if issubclass(vendor, Anthropic):
        return message(text(words))
    if issubclass(vendor, OpenAIResponses):
        return responded(message_item("msg_1", words))
    if issubclass(vendor, Converse):
        return conversed({"text": words})
    return completion(words) if issubclass(vendor, OpenAI) else generated({"text": words})


# Anthropic


def message(*content, stop="end_turn", **fields):
    usage = {"input_tokens": 10, "output_tokens": 5}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude"}
    return {**head, "content": list(content), "stop_reason": stop, "usage": usage, **fields}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def thinking(words, signature):
    return {"type": "thinking", "thinking": words, "signature": signature}


def tool_use(id, name, input, **fields):
    return {"type": "tool_use", "id": id, "name": name, "input": input, **fields}


def begin(**fields):
    return {"type": "message_start", "message": message(stop=None, **fields)}


def start(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}


def input_delta(index, piece):
    return delta(index, "input_json_delta", partial_json=piece)


def stop(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def ending(reason, **usage):
    last = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    return last, {"type": "message_stop"}


def anthropic_error(kind, words="No.", **fields):
    error = {"type": kind, "message": words, **fields}
    return {"type": "error", "error": error, "request_id": "req_1"}


# OpenAI


def completion(content, finish="stop", usage=None, **fields):
    turn = {"role": "assistant", "content": content, **fields}
    return {
        "id": "chat_1",
        "object": "chat.completion",
        "model": "gpt",
        "choices": [{"index": 0, "message": turn, "finish_reason": finish}],
        "usage": usage or {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
    }


def function(id, name, arguments, **fields):
    called = {"name": name, "arguments": arguments}
    return {"id": id, "type": "function", "function": called, **fields}


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "chat_1", "object": "chat.completion.chunk", "model": "gpt", "choices": [choice]}


def fragment(index=None, id=None, name=None, arguments=None):
    def given(**fields):
        return {key: value for key, value in fields.items() if value is not None}

    called = given(name=name, arguments=arguments)
    return chunk(tool_calls=[given(index=index, id=id, function=called)])


# Gemini


def generated(*parts, finish="STOP", usage=None, **fields):
    candidate = {"content": {"role": "model", "parts": list(parts)}} if parts else {}
    return {
        "candidates": [candidate | ({"finishReason": finish} if finish else {}) | fields],
        "usageMetadata": usage or {"promptTokenCount": 10, "candidatesTokenCount": 5},
        "modelVersion": "gemini",
        "responseId": "reply_1",
    }


def function_call(name, args=None, signature=None, **fields):
    call = {"name": name, **({} if args is None else {"args": args}), **fields}
    return {"functionCall": call, **({"thoughtSignature": signature} if signature else {})}


def google_error(code, name, words="No.", *details):
    return {"error": {"code": code, "status": name, "message": words, "details": list(details)}}


# Responses


def responded(*items, **fields):
    head = {"id": "resp_1", "model": "gpt", "status": "completed", "incomplete_details": None}
    return {
        **head,
        "output": list(items),
        "usage": {"input_tokens": 10, "output_tokens": 5},
        **fields,
    }


def message_item(id, *texts, **fields):
    parts = [{"type": "output_text", "text": words, "annotations": []} for words in texts]
    head = {"type": "message", "id": id, "role": "assistant", "status": "completed"}
    return {**head, "content": parts, **fields}


def reasoning_item(id, ciphertext, *texts):
    summary = [{"type": "summary_text", "text": words} for words in texts]
    return {"type": "reasoning", "id": id, "summary": summary, "encrypted_content": ciphertext}


def call_item(id, name, arguments, **fields):
    head = {"type": "function_call", "id": f"fc_{id}", "status": "completed"}
    return {**head, "call_id": id, "name": name, "arguments": arguments, **fields}


# Converse


def conversed(*content, stop="end_turn"):
    turn = {"role": "assistant", "content": list(content)}
    usage = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}
    return {"output": {"message": turn}, "stopReason": stop, "usage": usage}


def reasoning_block(words, signature):
    return {"reasoningContent": {"reasoningText": {"text": words, "signature": signature}}}


def aws_frame(event):
    """The frame of a `{name: payload}` event. Any other value is sent as a delta's payload."""
    is_named = isinstance(event, dict) and len(event) == 1
    [(name, payload)] = event.items() if is_named else [("contentBlockDelta", event)]
    headers = b""
    for key, value in ((b":message-type", b"event"), (b":event-type", name.encode())):
        headers += bytes([len(key)]) + key + struct.pack(">BH", 7, len(value)) + value
    data = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + data
    return frame + struct.pack(">I", zlib.crc32(frame))
