import dataclasses

import pytest

from stackllm import (
    Anthropic,
    InvalidRequestError,
    OpenAI,
    Output,
    Request,
    RuntimeConfig,
    TextBlock,
    Tool,
    UserMessage,
)

CLAUDE = Anthropic("claude", config={"max_tokens": 100, "top_k": 5})


async def sink(event): ...
async def other_sink(event): ...


def encoded(**arguments):
    request = Request(CLAUDE, "Hi", **arguments)
    return request.replace(wire=CLAUDE.encode(request))


def test_a_request_cant_be_changed_in_place():
    given = {"tenant": "a"}
    request = Request(CLAUDE, "Hi", context=given)
    given["tenant"] = "b"
    assert request.context == {"tenant": "a"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        request.attempt = 1
    with pytest.raises(TypeError):
        request.context["tenant"] = "b"
    with pytest.raises(TypeError, match="no field 'customer'"):
        request.replace(customer="b")


@pytest.mark.parametrize(
    "change",
    [
        {"messages": "Bye"},
        {"tools": [Tool(name="now")]},
        {"config": {"max_tokens": 1}},
        {"response_schema": {"type": "object"}},
        {"tool_choice": "none"},
        {"headers": {"x-a": "b"}},
        {"output": Output("prompt", {"type": "object"})},
        {"provider": OpenAI("gpt")},
        {"on_event": sink},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changing_what_the_wire_was_made_from_clears_it(change):
    assert encoded().replace(**change).wire is None


def test_other_changes_keep_the_wire():
    request = encoded(on_event=sink)
    changed = request.replace(on_event=other_sink, attempt=2, deadline=5.0, context={"a": 1})
    assert changed.wire is request.wire
    assert request.replace(on_event=None).wire is None


def test_a_change_is_validated_again_but_the_same_request_is_not(monkeypatch):
    checked = []
    monkeypatch.setattr(Anthropic, "check", lambda self, request: checked.append(request))
    request = Request(CLAUDE, "Hi")
    request.validate()
    CLAUDE.encode(request.replace(attempt=1))
    assert len(checked) == 1
    CLAUDE.encode(request.replace(messages="Bye"))
    assert len(checked) == 2


def test_routing_swaps_the_providers_settings_and_keeps_the_calls():
    backup = Anthropic("backup", config={"max_tokens": 7, "temperature": 1, "b": 1})
    request = Request(CLAUDE, "Hi", config={"temperature": 0, "own": 1}, headers={"x-beta": "1"})
    routed = request.route(backup)
    assert routed.config == RuntimeConfig(max_tokens=7, temperature=0, b=1, own=1)
    assert routed.headers == {"x-beta": "1"}
    assert routed.route(CLAUDE).config == request.config


def test_a_setting_that_a_layer_changed_belongs_to_the_call():
    request = Request(CLAUDE, "Hi")
    request = request.replace(config=request.config.replace(max_tokens=50))
    assert request.route(OpenAI("gpt")).config == RuntimeConfig(max_tokens=50)


def test_no_extra_or_header_crosses_wire_formats():
    request = Request(
        CLAUDE,
        [UserMessage(content=[TextBlock(text="Hi", extras={"a": 1})])],
        tools=[Tool(name="now", extras={"defer_loading": True})],
        config={"thinking": {"type": "adaptive"}, "temperature": 0},
        headers={"anthropic-beta": "x"},
    )
    for routed in (request.route(OpenAI("gpt")), request.replace(provider=OpenAI("gpt"))):
        assert routed.config == RuntimeConfig(temperature=0)
        assert routed.headers == {}
        assert routed.tools == (Tool(name="now"),)
        assert routed.messages == (UserMessage(content=[TextBlock(text="Hi")]),)


def test_a_calls_credential_doesnt_follow_it_to_another_host():
    request = Request(CLAUDE, "Hi", headers={"Authorization": "Bearer secret-1", "x-beta": "1"})
    assert "secret-1" not in repr(request)
    assert request.route(CLAUDE.replace(model="other")).headers == request.headers
    elsewhere = CLAUDE.replace(base_url="http://127.0.0.1:9")
    assert request.route(elsewhere).headers == {"x-beta": "1"}


@pytest.mark.parametrize(
    "headers",
    [{"x-a": "1\r\nx-b: secret"}, {"x-a\nsecret": "1"}, {"x-a": 1}, {"content-length": "1"}],
)
def test_headers_that_would_break_the_request_are_refused_unquoted(headers):
    with pytest.raises(InvalidRequestError, match="headers") as caught:
        Request(CLAUDE, "Hi", headers=headers)
    assert "secret" not in str(caught.value)


def test_a_wire_layer_can_edit_the_body_as_a_dict():
    wire = encoded().wire
    edited = wire.replace(body=wire.json() | {"metadata": {"user_id": "é"}})
    assert edited.json()["metadata"] == {"user_id": "é"}
    assert "metadata" not in wire.json()
