from stackllm import Anthropic
from stackllm.testing import Simulator, fail
from tests.calls import ask, client_for, each_mode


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
