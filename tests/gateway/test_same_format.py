import json

import httpx
import pytest

from stackllm import Bedrock, SystemMessage, TextDelta, Tool, Vertex
from stackllm.gateway import Gateway
from stackllm.middleware import Budget, Cache, Cost, Fallback, Retry, map_text
from stackllm.testing import Simulator, call, fail, forever, say, think
from tests.gateway.callers import (
    Spy,
    caller,
    client,
    each_format,
    each_mode,
    frames,
    gateway,
    message,
    path_and_body,
    post,
    provider,
    send,
)

TURN = think("Hm.") + say("One line.\nThe code is 1234.\nBye.") + call("note", text="x")
NOTE = Tool(name="note", parameters={"type": "object"})


async def redact(request, call_next):
    return await map_text(request, call_next, lambda text: text.replace("1234", "####"))


async def watch(request, call_next):
    async def sink(event):
        await request.on_event(event)

    return await call_next(request.replace(on_event=request.on_event and sink))


def lenient(*steps):
    return Spy(Simulator(*steps, strict=False))


@each_format
@each_mode
async def test_a_request_and_its_reply_keep_their_bytes(format, stream):
    service = lenient(say("One two three."))
    usage = {"stream_options": {"include_usage": True}} if format == "openai" and stream else {}
    path, body = path_and_body(format, "Hé", stream=stream, novelty={"a": [1.50]}, **usage)
    data = json.dumps(body, indent=1).encode()
    through = gateway(format, service, watch, Cost(), model="*")
    reply = await send(through, "POST", path, content=data)
    assert service.requests[0].content == data
    assert reply.content == service.replies[0].replace(b"\r\n", b"\n")


@each_format
async def test_a_stream_keeps_its_frames_under_layers_that_change_nothing(format):
    service = lenient(think("Hm.") + say("Nothing secret.\n"))
    through = gateway(format, service, Cache(), watch)
    reply = await post(through, format, stream=True, stream_options={"include_usage": True})
    assert frames(reply.text) == frames(service.replies[0].decode())


async def test_usage_is_asked_for_and_hidden_from_a_caller_that_did_not():
    service = lenient("Hello.")
    reply = await post(gateway("openai", service), "openai", stream=True)
    assert service.body["stream_options"] == {"include_usage": True}
    assert [] in [frame["choices"] for frame in frames(service.replies[0].decode())]
    assert all(frame["choices"] for frame in frames(reply.text))
    assert reply.text.endswith("data: [DONE]\n\n")


@each_format
async def test_the_service_alone_judges_the_request(format):
    service = lenient("Hello.")
    reply = await post(gateway(format, service), format, "  ")
    assert (reply.status_code, len(service.requests)) == (200, 1)


@each_format
async def test_a_layers_change_arrives_with_all_the_rest(format):
    async def brief(request, call_next):
        messages = [SystemMessage(content="Be brief."), *request.messages]
        return await call_next(request.replace(messages=messages))

    service = lenient("Hello.")
    await post(gateway(format, service, brief), format, novelty=1)
    assert "Be brief." in json.dumps(service.body)
    assert service.body["novelty"] == 1


async def test_the_clients_config_fills_in_but_its_guardrails_win():
    service = lenient(forever("Hello."))
    config = {"temperature": 0.1, "top_p": 0.5, "top_k": 5, "inference_geo": "us"}
    through = gateway("anthropic", service, config=config)
    await post(through, "anthropic", temperature=0.9, top_k=7, inference_geo="global")
    sent = {name: service.body[name] for name in config}
    assert sent == {"temperature": 0.9, "top_p": 0.5, "top_k": 7, "inference_geo": "us"}


@pytest.mark.parametrize("spelling", ["safetySettings", "safety_settings"])
async def test_another_spelling_does_not_get_past_a_guardrail(spelling):
    service = lenient("Hello.")
    ours = [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_LOW_AND_ABOVE"}]
    through = gateway("gemini", service, config={"safetySettings": ours})
    await post(through, "gemini", **{spelling: [ours[0] | {"threshold": "BLOCK_NONE"}]})
    assert "BLOCK_LOW_AND_ABOVE" in json.dumps(service.body)
    assert "BLOCK_NONE" not in json.dumps(service.body)


async def test_a_backups_own_guardrail_beats_the_callers():
    backup = lenient("Hello.")
    second = provider("anthropic", backup, name="second", config={"inference_geo": "us"})
    through = gateway("anthropic", Simulator(fail(529)), Fallback(second))
    await post(through, "anthropic", inference_geo="global")
    assert backup.body["inference_geo"] == "us"


async def test_a_callers_field_does_not_displace_the_clients_in_another_format():
    service = lenient("Hello.")
    through = gateway("anthropic", service, config={"metadata": {"user_id": "ours"}})
    await post(through, "openai", metadata={"theirs": "x"})
    assert service.body["metadata"] == {"user_id": "ours"}


async def test_a_required_token_limit_has_a_default():
    service = Spy(Simulator(forever("Hello.")))
    await post(gateway("anthropic", service), "openai")
    assert service.body["max_tokens"] == 16_384
    await post(gateway("anthropic", service, config={"max_tokens": 99}), "openai")
    assert service.body["max_tokens"] == 99
    await post(gateway("gemini", service), "openai")
    assert "generationConfig" not in service.body


@each_format
@each_mode
async def test_the_original_reply_never_bypasses_map_text(format, stream):
    wire = Spy(gateway(format, Simulator(TURN), redact).transport)
    events = []
    own = caller(format, wire)
    response = await own.complete("Hi", [NOTE], on_event=events.append if stream else None)
    assert b"1234" not in wire.replies[0]
    assert response.text == "One line.\nThe code is ####.\nBye."
    assert [(c.name, c.arguments) for c in response.tool_calls] == [("note", {"text": "x"})]


@each_format
async def test_a_stream_goes_on_from_the_frames_that_were_passed(format):
    async def shout_late(request, call_next):
        async def sink(event):
            is_changed = event.type == "text_delta" and "four" in event.text
            await request.on_event(
                TextDelta(event.text.upper(), event.index) if is_changed else event
            )

        response = await call_next(request.replace(on_event=sink))
        return response.replace(message=response.message.replace(content="one two three FOUR five"))

    events = []
    own = caller(format, gateway(format, Simulator("one two three four five"), shout_late))
    response = await own.complete("Hi", on_event=events.append)
    assert response.text == "".join(event.text for event in events) == "one two three FOUR five"


@each_format
async def test_a_reply_replaced_after_it_streamed_ends_in_the_error_event(format):
    async def replace_late(request, call_next):
        response = await call_next(request)
        return response.replace(message=response.message.replace(content="Something else."))

    reply = await post(gateway(format, Simulator("One two."), replace_late), format, stream=True)
    last = frames(reply.text)[-1]
    assert "error" in last or last["type"] in ("error", "response.failed")
    assert "[DONE]" not in reply.text.split('"error"')[0]


@each_format
async def test_a_buffered_reply_changed_without_its_raw_body_is_written_anew(format):
    async def replace(request, call_next):
        response = await call_next(request)
        return response.replace(message=response.message.replace(content="Withheld."))

    through = gateway(format, Simulator("The code is 1234."), replace, Cache())
    for _ in range(2):  # the second is from the cache
        reply = await post(through, format)
        assert "Withheld." in reply.text
        assert "1234" not in reply.text


@each_mode
async def test_log_probabilities_do_not_spell_out_what_a_layer_removed(stream):
    async def withhold(request, call_next):
        return await map_text(request, call_next, lambda text: "Withheld.")

    logprobs = {"content": [{"token": "1234", "logprob": 0}]}
    turn = {"delta" if stream else "message": {"role": "assistant", "content": "1234"}}
    choice = {"index": 0, **turn, "logprobs": logprobs, "finish_reason": "stop"}
    data = json.dumps({"id": "c", "object": "chat.completion", "choices": [choice]})
    service = httpx.MockTransport(
        lambda request: httpx.Response(200, text=f"data: {data}\n\n" if stream else data)
    )
    reply = await post(gateway("openai", service, withhold), "openai", stream=stream)
    assert "Withheld." in reply.text
    assert '"1234"' not in reply.text


@each_format
async def test_a_cached_reply_is_the_services_own(format):
    through = gateway(format, Simulator(think("Hm.") + say("Hello.")), Cache())
    first, second = await post(through, format), await post(through, format)
    assert first.json() == second.json()


@each_format
async def test_a_retried_stream_has_only_the_last_attempts_frames(format):
    service = Spy(Simulator(say("Lost.").failing(after=0), "Kept."))
    served = client(format, service)
    served = type(served)(served.provider, layers=served.layers.replace(Retry(max_attempts=2)))
    options = {"stream_options": {"include_usage": True}} if format == "openai" else {}
    reply = await post(Gateway(served), format, stream=True, **options)
    assert frames(reply.text) == frames(service.replies[1].decode())


async def test_bedrocks_frames_become_named_events():
    through = gateway("anthropic", Simulator("Hello."), host=Bedrock(region="us-east-1"))
    reply = await post(through, "anthropic", stream=True)
    assert reply.text.startswith("event: message_start\ndata: {")
    assert frames(reply.text)[-1]["type"] == "message_stop"


async def test_a_budgets_limit_joins_the_fields_that_we_do_not_know():
    service = lenient("Hello.")
    await post(gateway("openai", service, Budget(tokens=10**6)), "openai", novelty=1)
    assert service.body["novelty"] == 1
    assert service.body["max_completion_tokens"] > 0


async def test_a_field_with_no_counterpart_is_not_dropped_by_a_fallback():
    backup = Simulator("Hello.")
    through = gateway("responses", Simulator(fail(503)), Fallback(provider("anthropic", backup)))
    reply = await post(through, "responses", previous_response_id="resp_1")
    assert not backup.requests
    assert "previous_response_id" in message(reply)


async def test_a_backup_of_the_callers_format_gets_the_callers_fields_and_betas():
    backup = lenient("Hello.")
    through = gateway("gemini", Simulator(fail(503)), Fallback(provider("anthropic", backup)))
    await post(through, "anthropic", metadata={"user_id": "u"}, headers={"anthropic-beta": "new"})
    assert backup.body["metadata"] == {"user_id": "u"}
    assert backup.requests[0].headers["anthropic-beta"] == "new"


@pytest.mark.parametrize(
    ("host", "refusal", "kept"),
    [
        (Bedrock(region="us-east-1"), "invalid beta flag", False),
        (
            Vertex(project="p", location="global"),
            "Unexpected value(s) `next-year` for the `anthropic-beta` header.",
            True,
        ),
    ],
)
async def test_a_beta_flag_that_a_cloud_refuses_is_left_out(host, refusal, kept):
    simulator, sent = Simulator(forever("Hello.")), []

    async def cloud(request):
        sent.append(request.content.decode() + request.headers.get("anthropic-beta", ""))
        if "next-year" in sent[-1]:
            return httpx.Response(400, json={"message": refusal})
        return await simulator.handle_async_request(request)

    through = gateway("anthropic", httpx.MockTransport(cloud), host=host)
    for _ in range(2):
        reply = await post(through, "anthropic", headers={"anthropic-beta": "known, next-year"})
        assert reply.status_code == 200
    assert len(sent) == 3  # the refusal is remembered
    assert ("known" in sent[-1]) == kept
