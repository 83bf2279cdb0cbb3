import pytest

from stackllm import Anthropic, Client, InvalidRequestError, UserMessage
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator, call, fail, say, think
from tests.calls import ask, client_for, each_mode, stack_with


@each_mode
async def test_a_call_is_encoded_once_however_many_attempts_it_takes(streamed, monkeypatch):
    encodings, encode = [], Anthropic.encode
    monkeypatch.setattr(Anthropic, "encode", lambda *given: encodings.append(1) or encode(*given))
    model = Simulator(fail(529), fail(529), "Hello.")
    await ask(client_for(model), streamed)
    assert (len(encodings), len(model.requests)) == (1, 3)


async def test_a_wire_layer_sees_no_key_and_its_edits_are_sent():
    async def tag(request, call_next):
        assert "sk-planted" not in repr(request.wire)
        body = request.wire.json() | {"metadata": {"user_id": "u1"}}
        return await call_next(request.replace(wire=request.wire.replace(body=body)))

    tag.place = "wire"
    model = Simulator("Hello.")
    await client_for(model, tag, api_key="sk-planted").complete("Hi")
    assert model.calls[0].body["metadata"] == {"user_id": "u1"}
    assert model.requests[0].headers["x-api-key"] == "sk-planted"


async def test_a_change_inside_it_is_encoded_anew():
    async def cool_down(request, call_next):
        config = request.config.replace(temperature=1 - request.attempt)
        return await call_next(request.replace(config=config))

    cool_down.place = "attempt"
    model = Simulator(fail(500), "Hello.")
    await client_for(model, cool_down).complete("Hi")
    assert [received.temperature for received in model.calls] == [1, 0]


def look_up() -> str:
    return "found"


@each_mode
@pytest.mark.parametrize("changed", ["nothing", "system", "tools", "turn"])
async def test_a_conversation_goes_on_after_what_its_thinking_was_bound_to_has_changed(
    streamed, changed
):
    model = Simulator(think("Hm.") + say("Hello."), think("So.") + call("look_up"), "Found.")
    provider = Anthropic("claude-opus-5-6", transport=model)
    config = {"max_tokens": 2000, "reasoning": "high"}
    client = Client(provider, layers=stack_with(ToolLoop([look_up])), config=config)
    history = [UserMessage(content="Hi")]
    history += [*(await client.complete(history)).new_messages, UserMessage(content="Go on.")]
    if changed == "turn":
        history[0] = UserMessage(content="Hello")
    options = {"system": {"system": "Be brief."}, "tools": {"tools": [{"name": "other"}]}}
    assert (await ask(client, streamed, history, **options.get(changed, {}))).text == "Found."
    assert len(model.requests) == 3 + (changed != "nothing")  # one refusal for the whole call
    assert (b"drop_block" in model.requests[-1].content) == (changed != "nothing")


async def test_a_refusal_that_editing_cant_mend_isnt_sent_again():
    model = Simulator(fail(400, "thinking: unknown field"))
    history = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    with pytest.raises(InvalidRequestError):
        await Client(Anthropic("m", transport=model)).complete(history, max_tokens=10)
    assert len(model.requests) == 1
