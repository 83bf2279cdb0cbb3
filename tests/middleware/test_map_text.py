import asyncio
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stackllm import (
    Anthropic,
    AssistantMessage,
    Client,
    IncompleteStreamError,
    Response,
    StructuredOutputError,
    TextDelta,
)
from stackllm.middleware import Reask, ToolLoop, map_text
from stackllm.testing import Simulator, answer, call, fail, say, think
from tests.calls import client_for, schema_of, stack_with, text_of


async def redact(request, call_next):
    return await map_text(request, call_next, lambda text: re.sub(r"\d+ \d+", "#", text))


redact.place = "wire"


@given(st.lists(st.text("12 a\n", max_size=4), max_size=8))
def test_events_and_response_agree_wherever_the_deltas_are_cut(pieces):
    async def source(request, call_next):
        for piece in pieces:
            await request.on_event(TextDelta(piece))
        return Response(message=AssistantMessage(content="".join(pieces)))

    events = []
    client = Client(Anthropic("m"), layers=[redact, source])
    response = asyncio.run(client.complete("Hi", on_event=events.append))
    assert text_of(events) == response.text == re.sub(r"\d+ \d+", "#", "".join(pieces))


async def test_raw_is_dropped_and_thinking_kept():
    client = client_for(Simulator(think("Is 1 2 safe?") + say("Call 555 0100.")), redact)
    response = await client.complete("Hi")
    assert (response.text, response.raw, response.reasoning) == ("Call #.", {}, "Is 1 2 safe?")


def redacting(slot, model, *layers):
    client = client_for(model, *layers)
    return Client(client.provider, layers=client.layers.add(redact, at=slot), config=client.config)


@pytest.mark.parametrize("slot", ["call", "turn", "wire"])
async def test_no_copy_of_the_text_survives_in_any_slot(slot):
    def look() -> str:
        return "ok"

    wrong, right = answer({"n": "555 0100"}), answer({"phone": "555 0100"})
    model = Simulator(say("Is it 555 0100?") + call("look"), wrong, right, wrong, wrong)
    client, events = redacting(slot, model, ToolLoop([look]), Reask()), []
    schema = schema_of(phone="string", n="integer")
    response = await client.complete("Hi", response_schema=schema, on_event=events.append)
    assert response.parsed == {"phone": "#"}
    with pytest.raises(StructuredOutputError) as caught:
        await client.complete("Hi", response_schema=schema)
    error = caught.value
    assert "555 0100" not in repr([events, vars(response), error, error.__cause__, vars(error)])


async def test_a_broken_stream_leaks_nothing():
    events = []
    client = client_for(Simulator(say("Call\n555 0100 now or later").cut(after=4)), redact)
    with pytest.raises(IncompleteStreamError) as caught:
        await client.complete("Hi", on_event=events.append)
    assert text_of(events) == "Call\n"
    assert "0100" not in repr(vars(caught.value))


async def test_an_async_function_is_awaited_once_for_each_segment():
    seen = []

    async def translate(text):
        await asyncio.sleep(0)
        seen.append(text)
        return f"{len(seen)}:{text}"

    async def layer(request, call_next):
        return await map_text(request, call_next, translate)

    events = []
    client = client_for(Simulator("One two.\nThree."), layer)
    response = await client.complete("Hi", on_event=events.append)
    assert text_of(events) == response.text == "1:One two.\n2:Three."
    assert seen == ["One two.", "Three."]


async def test_finished_turns_on_the_users_own_exception_are_rewritten():
    def look() -> str:
        return "ok"

    def approve(call, request):
        raise ConnectionError

    model = Simulator(say("Is it 555 0100?") + call("look"))
    with pytest.raises(ConnectionError) as caught:
        await redacting("call", model, ToolLoop([look], approve=approve)).complete("Hi")
    assert caught.value.new_messages[0].text == "Is it #?"


@pytest.mark.parametrize("ending", ["Done.", fail(401)])
@pytest.mark.parametrize(("slot", "kept"), [("call", ["", "ok"]), ("turn", [])])
async def test_a_rewrite_that_fails_keeps_the_tools_that_ran_and_no_text(slot, kept, ending):
    def look() -> str:
        return "ok"

    async def unreachable(text):
        raise ConnectionError

    async def layer(request, call_next):
        return await map_text(request, call_next, unreachable)

    model = Simulator(say("Is it 555 0100?") + call("look"), ending)
    layers = stack_with(ToolLoop([look])).add(layer, at=slot)
    with pytest.raises(ConnectionError) as caught:
        await Client(Anthropic("m", transport=model), layers=layers).complete("Hi", max_tokens=9)
    assert [message.text for message in caught.value.new_messages] == kept
    assert caught.value.total_tokens.total > 0
