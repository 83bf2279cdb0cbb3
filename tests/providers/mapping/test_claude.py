import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    Client,
    DocumentBlock,
    InvalidRequestError,
    Request,
    ThinkingBlock,
    UserMessage,
)
from stackllm.middleware import ToolLoop, default_layers
from stackllm.testing import Simulator, call, think
from tests.providers import wires as w

ASK = UserMessage(content="Hi")
THOUGHT = AssistantMessage(content=[ThinkingBlock(text="Hm", signature="s"), "So."])
DROP_BLOCK = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}


def encoded(model, messages="Hi", *, edited=False, tools=None, tool_choice=None, **config):
    provider = Anthropic(model, api_key=w.KEY, config={"max_tokens": 64000})
    request = Request(provider, messages, tools, config, tool_choice=tool_choice)
    return provider.encode(request.replace(edited=edited))


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        ("claude-haiku-4-5", "enabled"),
        ("claude-3-7-sonnet-latest", "enabled"),
        ("claude-sonnet-4-20250514", "enabled"),
        ("claude-sonnet-4@20250514", "enabled"),
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", "enabled"),
        ("anthropic/claude-sonnet-4.5", "enabled"),
        ("global.anthropic.claude-opus-4-6-v1", "adaptive"),
        ("claude-sonnet-5@default", "adaptive"),
        ("claude-opus-4-10", "adaptive"),
        ("claude-mythos-preview", "adaptive"),
        ("my-deployment", "adaptive"),
    ],
)
def test_an_effort_is_a_budget_on_models_that_take_only_one(model, mode):
    body = encoded(model, reasoning="high").json()
    assert body["thinking"]["type"] == mode
    assert ("output_config" in body) == (mode == "adaptive")


@pytest.mark.parametrize("max_tokens", [1025, 4096, 64000])
def test_the_budget_grows_with_the_effort_and_fits_under_max_tokens(max_tokens):
    bodies = [
        encoded("claude-haiku-4-5", reasoning=effort, max_tokens=max_tokens).json()
        for effort in ("low", "medium", "high", "xhigh", "max")
    ]
    budgets = [body["thinking"]["budget_tokens"] for body in bodies]
    assert budgets == sorted(budgets)
    assert 1024 <= budgets[0] <= budgets[-1] < max_tokens


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"reasoning": "low", "max_tokens": 500}, "max_tokens=500"),
        ({"reasoning": 4096, "max_tokens": 4096}, "max_tokens=4096"),
        ({"reasoning": 100}, "at least 1024"),
        ({"reasoning": "low", "temperature": 0}, "temperature"),
        ({"reasoning": "low", "top_p": 0.5}, "top_p"),
        ({"reasoning": "low", "top_k": 5}, "top_k"),
        ({"reasoning": "low", "tools": [w.CLEAN], "tool_choice": "required"}, "tool_choice"),
        ({"stop_sequences": ["\n"]}, "stop_sequences"),
        ({"messages": [ASK.replace(cache=True)], "prompt_cache": "1h"}, "'1h' cache hint"),
    ],
)
def test_settings_that_claude_refuses_together_are_named_before_sending(settings, named):
    with pytest.raises(InvalidRequestError, match=named):
        encoded("claude-haiku-4-5", **settings)
    assert encoded("qwen3", **settings).json()["model"] == "qwen3"


async def test_a_count_with_reasoning_needs_no_max_tokens():
    server = w.Server({"input_tokens": 9})
    provider = w.provider_for(Anthropic, server, "claude-haiku-4-5", config={"reasoning": "low"})
    assert await provider.count_tokens("Hi") == 9
    assert server.body["thinking"] == {"type": "enabled", "budget_tokens": 2048}


@pytest.mark.parametrize(
    "model", ["claude-opus-5-5", "us.anthropic.claude-fable-5-1-v1:0", "my-deployment"]
)
@pytest.mark.parametrize("config", [{}, {"reasoning": "high"}])
def test_an_edited_history_asks_the_service_to_drop_stale_thinking(model, config):
    wire = encoded(model, [ASK, THOUGHT, ASK], edited=True, **config)
    assert wire.json()["thinking"] == {"type": "adaptive", **DROP_BLOCK}
    assert wire.headers["anthropic-beta"] == "thinking-binding-controls-2026-08-01"


@pytest.mark.parametrize(
    ("model", "history"), [("claude-opus-4-6", [ASK, THOUGHT, ASK]), ("my-deployment", [ASK])]
)
def test_an_edit_changes_nothing_where_no_thinking_is_bound(model, history):
    assert encoded(model, history, edited=True) == encoded(model, history)


def test_the_callers_own_binding_stands():
    own = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    assert encoded("claude-opus-5-6", edited=True, thinking=own).json()["thinking"] == own


def test_with_thinking_off_stale_thinking_is_left_out():
    body = encoded("claude-haiku-5-5", [ASK, THOUGHT, ASK], edited=True, reasoning="none").json()
    assert (body["thinking"], body["messages"][1]["content"]) == ({"type": "disabled"}, "So.")


async def test_a_layer_may_rewrite_a_bound_history_whether_or_not_it_says_so():
    def clean() -> str:
        return "Done."

    async def run(edited):
        async def rewrite(request, call_next):
            opening = UserMessage(content=f"Turn {len(request.messages)}")
            messages = [opening, *request.messages[1:]]
            return await call_next(request.replace(messages=messages, edited=edited))

        simulator = Simulator(think("Hm.") + call("clean"), "Clean.")
        provider = Anthropic("claude-opus-5-6", api_key=w.KEY, transport=simulator)
        layers = default_layers().add(ToolLoop([clean])).add(rewrite)
        return await Client(provider, layers=layers).complete("Go", max_tokens=99)

    assert (await run(edited=True)).text == "Clean."
    assert (await run(edited=False)).text == "Clean."


def test_citations_rule_out_native_output():
    provider = w.provider_for(Anthropic, model="claude-opus-4-6")
    cited = [UserMessage(content=[DocumentBlock.from_text("Four.", citations=True)])]
    assert "native" not in provider.output_strategies(Request(provider, cited))


@pytest.mark.parametrize(
    ("member", "required", "most"),
    [({"type": ["string", "null"]}, True, 16), ({"type": "string"}, False, 24)],
)
def test_a_schema_over_the_limits_is_not_for_native_output(member, required, most):
    def record(size):
        names = [f"f{i}" for i in range(size)]
        properties = dict.fromkeys(names, member)
        return {"type": "object", "properties": properties, "required": names if required else []}

    twice = {
        "type": "object",
        "properties": {name: {"$ref": "#/$defs/Half"} for name in "ab"},
        "required": ["a", "b"],
        "$defs": {"Half": record(most // 2 + 1)},
    }
    adapt = w.provider_for(Anthropic).adapt_schema
    assert adapt(record(most)) is not None
    assert (adapt(record(most + 1)), adapt(twice)) == (None, None)
