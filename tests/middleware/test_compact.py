import asyncio
import gc
import itertools
import os
import pickle
import weakref
from functools import partial

import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    Bedrock,
    BudgetExceededError,
    Client,
    ContextOverflowError,
    Converse,
    DocumentBlock,
    Gemini,
    InvalidRequestError,
    InvalidResponseError,
    OpenAI,
    OpenAIResponses,
    StoreUnavailableError,
    SystemMessage,
    UserMessage,
    dump_messages,
    load_messages,
)
from stackllm.middleware import Budget, MemoryStore, Reask, ToolLoop
from stackllm.testing import Simulator, answer, call, fail, forever, say, think
from stackllm_middleware.compact import Compact, _window
from tests.calls import ask, client_for, each_mode, stack_with
from tests.media_samples import PDF

TURNS = int(os.environ.get("STACKLLM_COMPACT_TURNS", 45))
RULES, TASK = SystemMessage(content="Be brief."), UserMessage(content="Read every page.")
CONVERSE = partial(Converse, host=Bedrock(region="us-east-1"), api_key="placeholder")
THINKERS = [
    (Anthropic, "claude-opus-5-6"),
    (Anthropic, "claude-haiku-4-5"),
    (OpenAI, "gpt-5"),
    (OpenAIResponses, "gpt-5.2"),
    (Gemini, "gemini-3-pro"),
    (CONVERSE, "us.anthropic.claude-opus-5-6"),
]


async def read(page: int) -> str:
    return f"Page {page}. " + "word " * 40


def chat(turns):
    history = [RULES]
    for n in range(turns):
        history += [UserMessage(content=f"Question {n}"), AssistantMessage(content="word " * 80)]
    return [*history, UserMessage(content="And now?")]


def summarizer(*steps):
    model = Simulator(*steps or [forever(say("They talked.").with_usage(100, 5))])
    return OpenAI("small", transport=model), model


def thinker(model, *layers, kind=Anthropic, name="claude-opus-5-6"):
    config = {"max_tokens": 30_000, "reasoning": "high"}
    return Client(kind(name, transport=model), layers=stack_with(*layers), config=config)


def reading(pages):
    return [think("Next.") + call("read", page=page) for page in range(pages)]


@pytest.mark.parametrize("summarizing", [False, True], ids=["plain", "summarizing"])
@pytest.mark.parametrize(("kind", "name"), THINKERS)
async def test_a_long_tool_loop_stays_under_the_limit_and_seldom_breaks_the_cache(
    kind, name, summarizing
):
    model, limit = Simulator(*reading(TURNS - 1), "Done."), 4000
    small, summaries = summarizer()
    layers = ToolLoop([read], TURNS), Compact(limit, small if summarizing else None)
    response = await thinker(model, *layers, kind=kind, name=name).complete([RULES, TASK])

    sent = [received.messages for received in model.calls]
    extending = sum(now[: len(before)] == before for before, now in itertools.pairwise(sent))
    largest = max(len(request.content) for request in model.requests) // 4
    cuts = TURNS - 1 - extending
    print(f"{name}: {extending} of {TURNS - 1} requests extend the last; largest {largest} tokens")
    assert (response.text, len(response.new_messages)) == ("Done.", 2 * TURNS - 1)
    assert len(model.requests) == TURNS  # none was refused
    assert largest <= limit
    assert 0 < cuts <= 0.15 * TURNS
    assert summaries.call_count == cuts * summarizing
    assert all(RULES.text == c.system and c.text.endswith(TASK.text) for c in model.calls)


@pytest.mark.parametrize(
    ("kind", "name"), [(Anthropic, "claude-haiku-4-5"), (CONVERSE, "anthropic.claude-haiku-4-5")]
)
async def test_thinking_is_off_for_the_rest_of_a_loop_whose_only_thinking_was_cut(kind, name):
    model = Simulator(*reading(1), *[call("read", page=1)] * 8, "Done.", "Ok.")
    client = thinker(model, ToolLoop([read]), Compact(1000), kind=kind, name=name)
    response = await client.complete([TASK])
    await client.complete([TASK, *response.new_messages, TASK])
    first, *looping, last = (
        (b"budget_tokens" in request.content, b"Next." in request.content)
        for request in model.requests
    )
    assert (first, last) == ((True, False), (True, False))
    assert set(looping) == {(True, True), (False, False)}


async def test_reasks_correction_doesnt_take_the_place_of_the_users_question():
    model = Simulator("Not JSON.", *reading(10), answer([1]))
    client = thinker(model, ToolLoop([read], 12), Compact(1000), Reask())
    await client.complete([TASK], response_schema=list[int])
    assert len(model.calls[-1].messages) < 20
    assert model.calls[-1].messages[0].text == TASK.text


async def test_a_history_that_fits_is_sent_as_it_is():
    plain, compacting = Simulator("Hi."), Simulator("Hi.")
    await thinker(plain).complete(chat(3))
    await thinker(compacting, Compact(1000, summarizer(fail(500))[0])).complete(chat(3))
    assert plain.requests[0].content == compacting.requests[0].content


async def test_a_new_process_makes_the_cut_that_a_running_one_made():
    history, running = chat(30), Simulator(forever("Hi."))
    client = client_for(running, Compact(1000))
    for end in range(2, len(history) + 1, 2):
        await client.complete(history[:end])
        fresh = Simulator("Hi.")
        await client_for(fresh, Compact(1000)).complete(load_messages(dump_messages(history[:end])))
        assert fresh.calls[0].messages == running.calls[-1].messages
    assert len(running.calls[-1].messages) < 16


async def test_a_history_that_was_edited_is_measured_again():
    history, model = chat(4), Simulator(forever("Hi."))
    client = client_for(model, Compact(1000))
    await client.complete(history)
    await client.complete([*history[:2], AssistantMessage(content="word " * 800), *history[3:]])
    assert len(model.calls[1].messages) < len(model.calls[0].messages)


async def test_each_message_is_measured_once(monkeypatch):
    measured, measure = [], _window.message_tokens
    monkeypatch.setattr(_window, "message_tokens", lambda *m: measured.append(m) or measure(*m))
    model = Simulator(*reading(20), "Done.")
    await client_for(model, ToolLoop([read], 21), Compact(1000)).complete([TASK])
    assert len(measured) == 41


async def test_no_history_is_kept_alive():
    history, client = chat(20), client_for(Simulator("Hi."), Compact(1000))
    await client.complete(history)
    oldest = weakref.ref(history[1])
    del history
    gc.collect()
    assert oldest() is None


async def test_late_system_messages_and_the_latest_question_outlast_a_cut_and_a_correction():
    late = SystemMessage(content="Answer in Welsh.")
    botched = say("word " * 500 + '\n<tool_call>{"name": "read"}</tool_call>')
    model = Simulator(*reading(10), botched, "Done.")
    history = [*chat(1)[:-1], late, TASK]
    await client_for(model, ToolLoop([read], 12), Compact(1000)).complete(history)
    last = model.calls[-1]
    assert last.system == "Be brief.\n\nAnswer in Welsh."
    assert [message.text for message in last.messages[1:3]] == ["Question 0", TASK.text]


@pytest.mark.parametrize(("words", "is_kept"), [(10, True), (600, False)])
async def test_the_first_message_is_kept_unless_it_takes_most_of_the_room(words, is_kept):
    model = Simulator("Hi.")
    history = [UserMessage(content="task " * words), *chat(20)[2:]]
    await client_for(model, Compact(1000)).complete(history)
    assert model.calls[0].messages[0].text.startswith("task") == is_kept


@pytest.mark.parametrize("sizes", [[100_000], [700, 700, 700, 10]], ids=["one", "together"])
async def test_oversized_results_are_shortened_with_a_note_and_kept_whole_in_the_history(sizes):
    async def dump(words: int) -> str:
        return "START " + 'w"é\n' * words + " END"

    turn = sum((call("dump", words=size) for size in sizes[1:]), call("dump", words=sizes[0]))
    model, events = Simulator(turn, "Done.", "Ok."), []
    small, summaries = summarizer()
    client = client_for(model, ToolLoop([dump]), Compact(2000, small))
    response = await client.complete([TASK], on_event=events.append)
    sent = [result.text for result in model.calls[1].tool_results]
    assert all(text.startswith("START") and text.endswith("END") for text in sent)
    assert ["characters left out" in text for text in sent] == [size > 10 for size in sizes]
    assert response.new_messages[1].text == await dump(sizes[0])
    assert max(len(request.content) for request in model.requests) <= 4 * 2000
    (event,) = [event for event in events if event.type == "compacted"]
    assert event.shortened == sum(size > 10 for size in sizes)

    await client.complete([TASK, *response.new_messages, *chat(20)[1:]])
    assert sum(len(request.content) for request in summaries.requests) < 30_000


@pytest.mark.parametrize(("words", "middle"), [(100, ["assistant", "tool"]), (200, [])])
async def test_unread_results_outlast_a_steering_message_if_they_fit(words, middle):
    model = Simulator(call("read", page=1), "Done.", "Ok.")
    client = client_for(model, ToolLoop([read]), Compact(400))
    turns = (await client.complete([TASK])).new_messages[:2]
    await client.complete([*chat(2)[1:], *turns, UserMessage(content="word " * words)])
    assert [m.role for m in model.calls[-1].messages if m.role != "user"] == middle


async def test_the_finished_pieces_of_a_summary_arent_paid_for_again():
    small, summaries = summarizer("First piece.", fail(400), "Whole.")
    client = client_for(Simulator("Hi."), Compact(1000, small))
    history = [TASK, AssistantMessage(content="word " * 100_000), TASK]
    with pytest.raises(InvalidRequestError):
        await client.complete(history)
    await client.complete(history)
    assert summaries.requests[2].content == summaries.requests[1].content


async def test_a_compacted_stream_still_raises_an_early_error_on_entry():
    with pytest.raises(InvalidRequestError):
        await client_for(Simulator(fail(400)), Compact(1000)).stream(chat(20)).__aenter__()


@each_mode
async def test_a_summary_is_made_once_and_counted(streamed):
    (small, summaries), store = summarizer(), MemoryStore()
    model = Simulator(forever(say("Hi.").with_usage(10, 1)))
    clients = [client_for(model, Compact(1000, small, store)) for _ in range(2)]
    together = [ask(clients[0], streamed, chat(30), stop_sequences=["x"]) for _ in range(2)]
    responses = [*await asyncio.gather(*together), await ask(clients[1], streamed, chat(30))]
    assert sorted(response.total_tokens.total for response in responses) == [11, 11, 116]
    (asked,) = summaries.calls
    assert ("Question 0" in asked.text, asked.stream, "stop" in asked.body) == (True, False, False)
    assert all("They talked." in received.messages[1].text for received in model.calls)


async def test_reset_forgets_the_summaries():
    small, summaries = summarizer("First.", "Second.")
    client = client_for(Simulator(forever("Hi.")), Compact(1000, small, MemoryStore()))
    history = chat(10)
    await client.complete(history)
    client.reset()
    await client.complete(history)
    assert summaries.call_count == 2


async def test_a_summary_builds_on_the_one_before():
    small, summaries = summarizer("First.", "Second.")
    client = client_for(Simulator(forever("Hi.")), Compact(1000, small))
    await client.complete(chat(10))
    await client.complete(chat(20))
    assert "First." in summaries.calls[1].text
    assert "Question 0" not in summaries.calls[1].text


async def test_a_summarizer_that_overflows_gets_the_transcript_in_pieces():
    small, summaries = summarizer(fail(ContextOverflowError), forever("They talked."))
    await client_for(Simulator("Hi."), Compact(1000, small)).complete(chat(30))
    whole, *pieces = (len(received.text) for received in summaries.calls)
    assert max(pieces) < 0.6 * whole < whole < sum(pieces)


async def test_a_summary_that_is_too_long_is_shortened():
    model = Simulator("Hi.")
    await client_for(model, Compact(1000, summarizer("é" * 9000)[0])).complete(chat(30))
    assert len(model.requests[0].content) <= 4000


@pytest.mark.parametrize("step", [say(""), call("read", page=1)])
async def test_a_summarizer_that_writes_no_summary_fails_the_call(step):
    compact = Compact(1000, summarizer(step.with_usage(7, 1))[0])
    with pytest.raises(InvalidResponseError, match="no summary") as caught:
        await client_for(Simulator(), ToolLoop([read]), compact).complete(chat(30))
    assert (caught.value.new_messages, caught.value.total_tokens.total) == ((), 8)


async def test_the_summarizer_spends_the_budget():
    small, _ = summarizer(say("They talked.").with_usage(9900, 50))
    client = client_for(Simulator(), Compact(1000, small), Budget(tokens=10_000))
    with pytest.raises(BudgetExceededError) as caught:
        await client.complete(chat(30))
    assert caught.value.total_tokens.total == 9950


async def test_a_store_that_is_down_costs_no_second_summary():
    class Down(MemoryStore):
        async def get(self, *arguments):
            raise StoreUnavailableError("down")

        put = get

    small, summaries = summarizer()
    client = client_for(Simulator(forever("Hi.")), Compact(1000, small, Down()))
    for _ in range(2):
        await client.complete(chat(30))
    assert summaries.call_count == 1


async def test_a_summary_that_was_lost_and_differs_causes_no_refusal():
    history, model = chat(30), Simulator(forever(think("Hm.") + say("Hi.")))
    for text in ("One summary.", "Another."):
        response = await thinker(model, Compact(2000, summarizer(text)[0])).complete(history)
        history += [*response.new_messages, TASK]
    assert len(model.requests) == 2


@each_mode
async def test_after_an_overflow_it_cuts_further_and_stays_there(streamed):
    model = Simulator(fail(ContextOverflowError), *reading(2), "Done.")
    await ask(thinker(model, ToolLoop([read]), Compact(100_000)), streamed, chat(30))
    whole, *shorter = (len(received.messages) for received in model.calls)
    assert shorter == [shorter[0], shorter[0] + 2, shorter[0] + 4]
    assert shorter[0] < whole / 2


async def test_thinking_bound_to_a_cut_after_an_overflow_survives_a_new_process():
    model = Simulator(fail(ContextOverflowError), think("Hm.") + say("Hi."), *reading(3), "Ok.")
    old, new = (thinker(model, ToolLoop([read]), Compact(100_000)) for _ in range(2))
    first = await old.complete(history := chat(30))
    second = await new.complete([*history, *first.new_messages, TASK])
    assert second.text == "Ok."
    assert len(model.requests) - model.call_count == 1  # one refusal, and not one for each turn


@pytest.mark.parametrize(("history", "requests"), [([RULES, TASK], 1), (chat(300), 4)])
async def test_an_overflow_that_cutting_doesnt_cure_is_raised(history, requests):
    model = Simulator(forever(fail(ContextOverflowError)))
    with pytest.raises(ContextOverflowError):
        await client_for(model, Compact(100_000)).complete(history)
    assert model.call_count == requests


async def test_a_message_that_can_never_fit_is_named_and_nothing_is_sent():
    history = [*chat(2)[:-1], UserMessage(content="word " * 1000)]
    client = client_for(Simulator("Hi."), Compact(1000))
    with pytest.raises(ContextOverflowError, match=r"=1000.*messages\[5\], a user message"):
        await client.complete(history)
    assert (await client.complete([*history, TASK])).text == "Hi."  # no longer the latest


async def test_it_pickles():
    compact = pickle.loads(pickle.dumps(Compact(1000, summarizer()[0])))
    assert (await client_for(Simulator("Hi."), compact).complete(chat(30))).text == "Hi."


async def test_a_refusal_for_bytes_is_an_overflow_and_shortens_the_last_result():
    async def dump() -> str:
        return "word " * 2000

    model = Simulator(call("dump"), fail(413), "Done.")
    await client_for(model, ToolLoop([dump]), Compact(100_000)).complete([TASK])
    assert "characters left out" in model.calls[2].tool_results[0].text
    assert len(model.requests[2].content) < 0.8 * len(model.requests[1].content)


@pytest.mark.parametrize(("vendor", "is_cut"), [(Anthropic, True), (Gemini, False)])
async def test_a_pdf_counts_as_its_vendor_bills_it(vendor, is_cut):
    model, paper = Simulator("Hi."), UserMessage(content=[DocumentBlock.from_bytes(PDF)])
    history = [TASK, AssistantMessage(content="Yes."), paper, AssistantMessage(content="OK."), TASK]
    client = Client(vendor("m", transport=model), layers=stack_with(Compact(2000)))
    await client.complete(history, max_tokens=10)
    assert (len(model.calls[0].messages) < len(history)) == is_cut
