import functools

import pytest

from stackllm import Anthropic, Client, OpenAI, Stack
from stackllm.middleware import (
    Budget,
    Cache,
    CircuitBreaker,
    Fallback,
    Logging,
    RateLimit,
    Reask,
    Retry,
    StructuredOutput,
    Timeout,
    ToolLoop,
    Tracing,
    Validate,
    default_layers,
)

DEFAULT = "CallSpan Validate StructuredOutput WireMapping Retry RateLimit Tracing"
BACKUP = Fallback(OpenAI("gpt"))


def named(name):
    async def layer(request, call_next):
        return await call_next(request)

    layer.__name__ = name
    return layer


def names(stack):
    return " ".join(getattr(layer, "__name__", type(layer).__name__) for layer in stack)


def test_the_default_stack_has_seven_layers_and_never_changes():
    stack = default_layers()
    stack.add(Timeout(1)).without(Retry)
    assert names(stack) == DEFAULT
    assert names(stack[1:3]) == "Validate StructuredOutput"


def test_layers_find_their_places_in_whatever_order_they_are_added():
    stack = default_layers()
    for slot in ("attempt", "wire", "provider", "turn", "call"):
        stack = stack.add(named(slot), at=slot)
    for layer in (CircuitBreaker(), Reask(), BACKUP, ToolLoop(), Timeout(1), Logging()):
        stack = stack.add(layer)
    assert names(stack) == (
        "CallSpan call Logging Timeout ToolLoop turn Fallback Reask provider Validate "
        "StructuredOutput WireMapping wire CircuitBreaker Retry attempt RateLimit Tracing"
    )


def test_users_layers_go_in_the_turn_slot_in_the_order_of_adding():
    stack = default_layers().add(named("a")).add(BACKUP).add(named("b")).add(ToolLoop())
    assert names(stack).startswith("CallSpan ToolLoop a b Fallback Validate")


def test_a_built_in_layer_can_be_put_in_a_slot():
    stack = default_layers().without(Tracing).add(Tracing(), at="wire").add(CircuitBreaker())
    assert names(stack).endswith("WireMapping Tracing CircuitBreaker Retry RateLimit")


def test_before_after_replace_and_without_match_by_class():
    class Patient(Retry):
        pass

    a, b = named("a"), named("b")
    stack = default_layers().before(Retry, a).after(Retry, b).replace(Patient(max_attempts=9))
    assert names(stack).endswith("WireMapping a Patient b RateLimit Tracing")
    assert names(stack.replace(Retry()).without(a, b)) == DEFAULT
    assert names(stack.without(Retry, RateLimit)).endswith("WireMapping a b Tracing")


def test_naming_what_isnt_there_is_an_error():
    with pytest.raises(ValueError, match="there is no Timeout"):
        default_layers().replace(Timeout(1))
    with pytest.raises(ValueError, match="there is no slot 'inner'"):
        default_layers().add(named("a"), at="inner")


def test_a_plain_list_is_taken_in_the_order_given():
    client = Client(Anthropic("m"), layers=[Tracing(), named("a"), Retry(), Validate()])
    assert isinstance(client.layers, Stack)
    assert names(client.layers) == "Tracing a Retry Validate"


@pytest.mark.parametrize(
    "layers",
    [
        [StructuredOutput(), BACKUP],
        [StructuredOutput(), Reask()],
        [Retry(), ToolLoop()],
        [BACKUP, ToolLoop()],
        [Reask(), ToolLoop()],
        [Cache(), ToolLoop()],
        [Budget(tokens=1), ToolLoop()],
        [Budget(tokens=1), Reask()],
        [Budget(tokens=1), BACKUP],
    ],
    ids=names,
)
def test_an_order_that_would_be_wrong_is_refused_with_the_fix(layers):
    outer, inner = names(layers).split()
    with pytest.raises(ValueError, match=f"list {inner} before {outer}"):
        Client(Anthropic("m"), layers=layers)
    assert names(Client(Anthropic("m"), layers=layers[::-1]).layers) == f"{inner} {outer}"


def test_what_isnt_a_layer_is_refused_by_name():
    def blocking(request, call_next): ...
    async def lonely(request): ...

    for layer, fix in [
        (blocking, "blocking isn't async"),
        (lonely, "lonely must take two arguments"),
        (Retry, r"pass an instance: Retry\(\)"),
        ("retry", "isn't async"),
    ]:
        with pytest.raises(TypeError, match=fix):
            Client(Anthropic("m"), layers=[layer])


def test_a_partial_is_a_layer():
    async def tagged(tag, request, call_next): ...

    client = Client(Anthropic("m"), layers=[functools.partial(tagged, "secret")])
    assert client.explain().splitlines()[0] == "tagged"


def test_explain_doesnt_show_what_a_partial_holds():
    loop = ToolLoop(approve=functools.partial(print, "secret"))
    explained = Client(Anthropic("m"), layers=[loop]).explain()
    assert "approve=print," in explained
    assert "secret" not in explained


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda: Fallback(OpenAI("gpt"), when=ValueError), "when must be a function"),
        (lambda: Logging(level="INFO"), "level is a number"),
        (lambda: Retry(backoff=1), "backoff must be a function"),
        (lambda: Reask(3), "build_correction must be a function"),
        (lambda: ToolLoop(approve=True), "approve must be a function"),
        (lambda: Timeout(None), "seconds must be above 0"),
    ],
)
def test_a_wrong_setting_is_named_when_the_layer_is_made(make, setting):
    with pytest.raises((TypeError, ValueError), match=setting):
        make()
