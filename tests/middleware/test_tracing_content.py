import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stackllm import (
    AuthenticationError,
    Client,
    DocumentBlock,
    ImageBlock,
    ServerTool,
    StructuredOutputError,
    SystemMessage,
    UserMessage,
)
from stackllm.middleware import ToolLoop, Tracing, default_layers
from stackllm.testing import answer, call, fail, say, think
from stackllm_middleware._otel.content import as_json_list
from tests.middleware.telemetry import Telemetry, events, scripted

VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
SECRET = "4111111111111111"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False}


@pytest.fixture
def otel():
    return Telemetry()


def recorded(span, name):
    return json.loads(span.attributes[f"gen_ai.{name}"])


def weather(city: str) -> str:
    """The weather."""
    return "18"


async def say_the_secret_everywhere(otel, **settings):
    def echo(value: dict) -> dict:
        return value

    def broken() -> str:
        raise ValueError(f"no card {SECRET}")

    client = otel.client(
        fail(500, f"choked on {SECRET}"),
        think(SECRET) + call("echo", value={SECRET: [int(SECRET), SECRET]}) + call("broken"),
        answer({"n": SECRET}),
        add=[ToolLoop([echo, broken])],
        **settings,
    )
    media = [
        DocumentBlock.from_text(SECRET),
        ImageBlock.from_url(f"https://example.com/{SECRET}.png"),
    ]
    messages = [SystemMessage(content=SECRET), UserMessage(content=[SECRET, *media])]
    tool = {"name": "other", "description": SECRET}
    with pytest.raises(StructuredOutputError, match=SECRET):
        await client.complete(messages, [tool], response_schema=SCHEMA)
    assert len(otel.spans) == 6


async def test_by_default_no_content_is_recorded_not_even_in_errors(otel):
    await say_the_secret_everywhere(otel)
    assert SECRET not in otel.everything()
    assert "exception.message" not in otel.everything()


async def test_when_asked_every_span_has_content(otel):
    await say_the_secret_everywhere(otel, content=True)
    assert all(SECRET in span.to_json() for span in otel.spans)


async def test_the_hook_sees_every_text_key_and_number(otel):
    await say_the_secret_everywhere(otel, content=True, redact=lambda s: s.replace(SECRET, "#"))
    assert SECRET not in otel.everything()
    arguments = recorded(otel.only("execute_tool echo"), "tool.call.arguments")
    assert arguments == {"value": {"#": ["#", "#"]}}
    [(_, details)] = events(otel.only("execute_tool broken"))
    assert details["exception.message"] == "no card #"
    assert "in broken" in details["exception.stacktrace"]


def raises(text):
    raise ValueError(f"can't redact {text}")


@pytest.mark.parametrize("hook", [raises, lambda text: None, str.encode])
async def test_a_failing_hook_costs_the_content_and_nothing_else(otel, hook, caplog):
    await say_the_secret_everywhere(otel, content=True, redact=hook)

    assert SECRET not in otel.everything()
    # A tool's crash is logged with its own traceback, whatever the tracing settings.
    [crash] = [record for record in caplog.records if SECRET in caplog.handler.format(record)]
    assert crash.getMessage().startswith("tool 'broken' failed")
    assert "a redaction hook" in caplog.text
    assert otel.attempts[-1].attributes["gen_ai.usage.output_tokens"] > 0
    assert otel.call.attributes["error.type"] == "structured_output_invalid"


@pytest.mark.parametrize(
    ("variable", "argument", "captured"),
    [
        ("true", None, True),
        ("SPAN_ONLY", None, True),
        ("span_and_event", None, True),
        ("EVENT_ONLY", None, False),
        ("NO_CONTENT", None, False),
        ("false", None, False),
        ("true", False, False),
        ("false", True, True),
    ],
)
async def test_the_argument_wins_over_the_variable(otel, monkeypatch, variable, argument, captured):
    monkeypatch.setenv(VARIABLE, variable)
    await say_the_secret_everywhere(otel, content=argument)
    assert {SECRET in span.to_json() for span in otel.spans} == {captured}


async def test_content_has_the_conventions_shapes(otel):
    steps = think("Look it up.") + call("weather", city="Paris"), say("It is 18.")
    client = otel.client(*steps, add=[ToolLoop([weather])], content=True)
    response = await client.complete([SystemMessage(content="Be brief."), UserMessage(content="?")])

    first, second = otel.attempts
    call_id = response.new_messages[0].tool_calls[0].id
    turn = {
        "role": "assistant",
        "parts": [
            {"type": "reasoning", "content": "Look it up."},
            {"type": "tool_call", "id": call_id, "name": "weather", "arguments": {"city": "Paris"}},
        ],
    }
    assert recorded(first, "output.messages") == [turn | {"finish_reason": "tool_call"}]
    assert recorded(second, "system_instructions") == [{"type": "text", "content": "Be brief."}]
    result = {"type": "tool_call_response", "id": call_id, "response": "18"}
    assert recorded(second, "input.messages") == [
        {"role": "user", "parts": [{"type": "text", "content": "?"}]},
        turn,
        {"role": "tool", "parts": [result]},
    ]
    [tool] = recorded(second, "tool.definitions")
    assert tool.pop("parameters")["required"] == ["city"]
    assert tool == {"type": "function", "name": "weather", "description": "The weather."}
    assert otel.only("execute_tool weather").attributes["gen_ai.tool.call.result"] == "18"


async def test_credentials_and_inline_data_stay_out_even_with_content_on(otel):
    provider = scripted(
        fail(401, "bad key sk-hidden-key"),
        api_key="sk-hidden-key",
        base_url="http://127.0.0.1:9?api_key=hidden-query",
        headers={"x-proxy-token": "hidden-header"},
    )
    images = [
        ImageBlock.from_url("https://me:hidden@example.com/a.png?signature=hidden#hidden"),
        ImageBlock.from_bytes(b"\x89PNG", "image/png"),
    ]
    tool = ServerTool(definition={"type": "web_search_20250305", "name": "web", "token": "hidden"})
    with pytest.raises(AuthenticationError):
        await Client(provider, layers=otel.layers(content=True)).complete(
            [UserMessage(content=images)], [tool], headers={"authorization": "hidden-call"}
        )

    assert "bad key" in otel.everything()
    assert "hidden" not in otel.everything()
    assert recorded(otel.attempts[0], "input.messages")[0]["parts"] == [
        {"type": "uri", "modality": "image", "uri": "https://example.com/a.png"},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": ""},
    ]


async def test_the_cap_cuts_long_texts_and_then_drops_the_oldest_messages(otel):
    roles = ["user", "assistant"]
    history = [{"role": roles[n % 2], "content": f"{n} " + "x" * 500} for n in range(101)]
    await otel.client(say("y" * 5000), content=True, max_content_chars=1000).complete(history)

    [span] = otel.attempts
    assert 700 < len(span.attributes["gen_ai.input.messages"]) <= 1000
    assert 700 < len(span.attributes["gen_ai.output.messages"]) <= 1000
    texts = [message["parts"][0]["content"] for message in recorded(span, "input.messages")]
    assert [text.split()[0] for text in texts] == [str(n) for n in range(101 - len(texts), 101)]
    assert recorded(span, "output.messages")[0]["parts"][0]["content"].endswith("y…")


async def test_redaction_comes_before_the_cut(otel):
    client = otel.client(
        "Hi.", content=True, redact=lambda s: s.replace(SECRET, "#" * 16), max_content_chars=300
    )
    await client.complete(SECRET * 100)
    assert "4111" not in otel.attempts[0].attributes["gen_ai.input.messages"]


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=300),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(st.lists(JSON), st.integers(64, 2000))
def test_capped_content_is_always_json_within_the_cap(items, cap):
    text = as_json_list(Tracing(max_content_chars=cap), items)
    assert text is None or (len(text) <= cap and 0 < len(json.loads(text)) <= len(items))


async def test_an_error_with_a_lone_surrogate_can_be_exported(otel):
    def broken() -> str:
        raise OSError("no file \udcff")

    await otel.client(call("broken"), "No.", add=[ToolLoop([broken])], content=True).complete("Go")
    assert events(otel.only("execute_tool broken"))[0][1]["exception.message"] == r"no file \udcff"


async def later(text):
    return text


@pytest.mark.parametrize(
    "settings", [{"content": "false"}, {"redact": later}, {"redact": "x"}, {"max_content_chars": 0}]
)
def test_a_wrong_setting_is_refused_by_name(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        default_layers(**settings)


async def test_the_calls_span_holds_the_first_input_and_the_final_output(otel):
    steps = call("weather", city="Oslo"), say("It is 18.")
    await otel.client(*steps, add=[ToolLoop([weather])], content=True).complete("Weather?")

    assert recorded(otel.call, "input.messages") == [
        {"role": "user", "parts": [{"type": "text", "content": "Weather?"}]}
    ]
    assert recorded(otel.call, "output.messages") == [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": "It is 18."}],
            "finish_reason": "stop",
        }
    ]


# What the conventions' JSON schemas require of each kind of part. Those schemas also let any part
# pass as a generic one, which would hide a missing field.
REQUIRED = {
    "text": {"content": str},
    "reasoning": {"content": str},
    "tool_call": {"name": str, "id": str},
    "tool_call_response": {"response": object, "id": str},
    "blob": {"modality": str, "content": str},
    "uri": {"modality": str, "uri": str},
    "function": {"name": str, "parameters": dict},
}


@pytest.mark.parametrize("max_content_chars", [400, 16_384])
async def test_content_has_the_shapes_that_the_conventions_require(otel, max_content_chars):
    media = [
        ImageBlock.from_bytes(b"\x89PNG\r\n\x1a\n", "image/png"),
        DocumentBlock.from_url("https://example.com/a.pdf"),
    ]
    client = otel.client(
        think("Hm. " * 200) + call("weather", city="Oslo"),
        say("It is 18."),
        add=[ToolLoop([weather])],
        content=True,
        max_content_chars=max_content_chars,
    )
    await client.complete([SystemMessage(content="Hi"), UserMessage(content=["Look", *media])])

    parts = []
    for span in (otel.call, *otel.attempts):
        [output] = recorded(span, "output.messages")
        assert output["finish_reason"] in ("stop", "tool_call")
        for message in (*recorded(span, "input.messages"), output):
            assert message["role"] in ("user", "assistant", "tool")
            parts += message["parts"]
        parts += recorded(span, "system_instructions")
    parts += recorded(otel.attempts[0], "tool.definitions")
    assert {part["type"] for part in parts} == REQUIRED.keys()
    for part in parts:
        assert all(isinstance(part[name], kind) for name, kind in REQUIRED[part["type"]].items())
