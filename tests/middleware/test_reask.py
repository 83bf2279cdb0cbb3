import pytest
from pydantic import BaseModel

from stackllm import AuthenticationError, StructuredOutputError
from stackllm.middleware import Reask
from stackllm.testing import Simulator, fail, say, think
from tests.calls import ask, client_for, each_mode, each_vendor, text_of


class Count(BaseModel):
    n: int


def turn(text):
    return say(text).with_usage(10, 1)


@each_vendor
@each_mode
async def test_answers_and_corrections_accumulate_until_one_is_valid(vendor, streamed):
    model = Simulator(turn("{}"), fail(503), turn("oops"), turn('{"n": 1}'))
    reask = Reask(lambda error: f"Fix {error.output_content}", max_attempts=3)
    response = await ask(client_for(model, reask, vendor=vendor), streamed, response_schema=Count)
    assert response.parsed == Count(n=1)
    assert [m.text for m in model.calls[-1].messages] == ["Hi", "{}", "Fix {}", "oops", "Fix oops"]
    assert response.new_messages == (response.message,)
    assert (response.tokens.total, response.total_tokens.total) == (11, 33)


async def test_a_stream_is_told_to_forget_the_bad_turn():
    events = []
    client = client_for(Simulator("{}", '{"n": 1}'), Reask())
    await client.complete("Hi", response_schema=Count, on_event=events.append)
    cut = [event.type for event in events].index("turn_discarded")
    assert (text_of(events[:cut]), text_of(events[cut:])) == ("{}", '{"n": 1}')
    assert "$.n: Field required" in events[cut].reason


@pytest.mark.parametrize(
    ("last", "kind", "tokens"),
    [(turn("[]"), StructuredOutputError, 22), (fail(401), AuthenticationError, 11)],
)
async def test_the_final_error_counts_every_attempt(last, kind, tokens):
    with pytest.raises(kind) as caught:
        await client_for(Simulator(turn("{}"), last), Reask()).complete("Hi", response_schema=Count)
    assert caught.value.total_tokens.total == tokens


async def test_an_empty_answer_can_be_reasked():
    client = client_for(Simulator(say(""), '{"n": 1}'), Reask())
    assert (await client.complete("Hi", response_schema=Count)).parsed == Count(n=1)


async def test_the_detour_stays_in_the_history_when_thinking_is_bound_to_it():
    client = client_for(Simulator("{}", think("Ah.") + say('{"n": 1}')), Reask(lambda error: "Fix"))
    response = await client.complete("Hi", response_schema=Count)
    assert [message.text for message in response.new_messages] == ["{}", "Fix", '{"n": 1}']


async def test_a_sinks_own_structured_output_error_is_not_reasked():
    async def judge(event):
        await client_for(Simulator("no")).complete("Judge.", response_schema=Count)

    model = Simulator('{"n": 1}')
    with pytest.raises(StructuredOutputError):
        await client_for(model, Reask()).complete("Hi", response_schema=Count, on_event=judge)
    assert len(model.calls) == 1
