import asyncio
import contextlib
import itertools
import sqlite3
import threading
import uuid
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, field_validator

from stackllm import (
    AllProvidersFailedError,
    AuthenticationError,
    BudgetExceededError,
    CheckpointError,
    Client,
    Defer,
    InvalidModelError,
    InvalidRequestError,
    OpenAI,
    ProviderError,
    SyncClient,
    Tokens,
    UnavailableError,
)
from stackllm.middleware import Budget, Fallback, ToolLoop
from stackllm.testing import Simulator, call, fail, forever, refuse
from tests.calls import client_for, each_vendor, forever_pending, no_retries, schema_of
from tests.client.outcomes import collect, each_client

ROWS = {"a": "one", "b": "two", "c": "three"}


def echo():
    return Simulator(forever(lambda received: received.text))


def asked(model):
    return sorted(received.text for received in model.calls)


async def run(client, rows, path, **options):
    return dict(await collect(client.bulk(rows, checkpoint=path, **options)))


def lookup(key: str) -> str:
    return "found"


@each_client
@each_vendor
async def test_a_second_run_yields_equal_replies_and_sends_nothing(kind, vendor, path):
    model = Simulator(forever(lambda r: "Done." if r.tool_results else call("lookup", key=r.text)))
    client = client_for(model, ToolLoop([lookup]), kind=kind, vendor=vendor)
    first = await run(client, ROWS, path)
    assert {id: len(reply.new_messages) for id, reply in first.items()} == dict.fromkeys(ROWS, 3)
    assert await run(client, iter(ROWS.items()), path) == first
    assert len(model.calls) == 6
    assert [file.name for file in path.parent.iterdir()] == ["job.db"]


async def test_only_failed_new_and_changed_rows_are_asked_again(path):
    flaky = Simulator(forever(lambda r: fail(503) if r.text == "two" else r.text))
    first = await run(client_for(flaky, no_retries()), ROWS | {"bad": None}, path)
    assert (type(first["b"]), type(first["bad"])) == (UnavailableError, InvalidRequestError)
    model = echo()
    second = await run(client_for(model), ROWS | {"c": "3", "d": "four"}, path)
    assert asked(model) == ["3", "four", "two"]
    assert [second[id].text for id in "abcd"] == ["one", "two", "3", "four"]


@pytest.mark.parametrize(
    "change",
    [
        {"model": "another"},
        {"system": "Be brief."},
        {"temperature": 0},
        {"config": {"top_k": 1}},
        {"tools": [lookup]},
        {"response_schema": schema_of(a="string")},
    ],
    ids=lambda change: next(iter(change)),
)
async def test_a_change_to_the_request_asks_again_whether_shared_or_the_rows_own(change, path):
    model = Simulator(forever("{}"))
    await run(client_for(model), {1: "Hi"}, path)
    await run(client_for(model), {1: "Hi"}, path, **change)
    assert len(model.calls) == 2
    await run(client_for(model), {1: {"messages": "Hi", **change}}, path)
    assert len(model.calls) == 2


async def test_a_tool_loops_tools_count_as_part_of_the_request(path):
    model = echo()
    await run(client_for(model), {1: "Hi"}, path)
    await run(client_for(model, ToolLoop([lookup])), {1: "Hi"}, path)
    assert len(model.calls) == 2


async def test_a_changed_approval_asks_again(path):
    model = Simulator(call("lookup", key="k"), forever("Done."))
    client = client_for(model, ToolLoop([lookup], approve=lambda call, request: Defer()))
    paused = await client.complete("Hi")
    history = [{"role": "user", "content": "Hi"}, *paused.new_messages]
    for approved in (False, True, True):
        row = {"messages": history, "approvals": {paused.deferred[0].digest: approved}}
        result, _ = (await run(client, {1: row}, path))[1].new_messages
        assert result.is_error is not approved
    assert len(model.calls) == 3


async def test_a_new_credential_header_or_mode_asks_nothing(path):
    await run(client_for(echo(), api_key="old"), ROWS, path)
    moved = client_for(Simulator(), api_key="new")
    again = await run(moved, ROWS, path, headers={"x-run": "2"}, on_event=print, timeout=5)
    assert {id: reply.text for id, reply in again.items()} == ROWS


async def test_parsed_is_made_again_and_a_reply_that_no_longer_validates_is_asked_again(path):
    refused = []

    class Label(BaseModel):
        name: str = Field(alias="Name")

        @field_validator("name")
        @classmethod
        def exclaim(cls, name):
            assert name not in refused
            return name + "!"

    client = client_for(Simulator('{"Name": "x"}', '{"Name": "y"}'))
    for expected in ["x!", "x!"]:
        assert (await run(client, {1: "Hi"}, path, response_schema=Label))[
            1
        ].parsed.name == expected
    refused.append("x")
    assert (await run(client, {1: "Hi"}, path, response_schema=Label))[1].parsed.name == "y!"


async def test_a_fenced_and_wrapped_answer_is_not_asked_again(path):
    client = client_for(Simulator('<think>Hm.</think>```json\n{"value": [1, 2]}\n```'))
    for _ in range(2):
        assert (await run(client, {1: "Hi"}, path, response_schema=list[int]))[1].parsed == [1, 2]


async def test_ids_keep_their_type_and_any_text(path):
    ids = [1, "1", (1, "a"), uuid.UUID(int=1), "'); drop table replies; --", "nul\0", "nul"]
    rows, model = {id: repr(id) for id in ids}, echo()
    for _ in range(2):
        assert {id: r.text for id, r in (await run(client_for(model), rows, path)).items()} == rows
    assert len(model.calls) == len(ids)


@each_client
async def test_one_slow_row_holds_nothing_back_and_rows_are_read_lazily(kind, path):
    async def reply(received):
        return await forever_pending() if received.text == "0" else received.text

    taken = itertools.count()
    rows = ((number, str(number)) for number in taken)
    client = client_for(Simulator(forever(reply)), kind=kind)
    done = await collect(client.bulk(rows, checkpoint=path, concurrency=2), limit=30)
    assert [id for id, _ in done] == list(range(1, 31))
    assert next(taken) <= 31 + 8


@each_client
@pytest.mark.parametrize(
    ("status", "error"), [(401, AuthenticationError), (404, InvalidModelError)]
)
async def test_an_error_that_would_fail_every_row_stops_the_job(kind, status, error, path):
    model = Simulator("One.", forever(fail(status)))
    rows, done = enumerate(itertools.repeat("Hi")), []
    with pytest.raises(error):
        await collect(client_for(model, kind=kind).bulk(rows, checkpoint=path, concurrency=1), done)
    assert ([id for id, _ in done], len(model.calls)) == ([0], 11)


@each_client
def test_a_bad_argument_is_refused_before_the_first_row_is_asked_for(kind, path):
    with pytest.raises(ValueError, match="batch must be True, False or 'cancel'"):
        client_for(Simulator(), kind=kind).bulk(ROWS, checkpoint=path, batch="yes")


async def test_bad_keys_for_every_fallback_stop_the_job(path):
    backup = OpenAI("m", transport=Simulator(forever(fail(401))))
    client = client_for(Simulator(forever(fail(401))), Fallback(backup, when=lambda error: True))
    with pytest.raises(AllProvidersFailedError):
        await run(client, ROWS, path)


async def test_a_spent_budget_stops_the_job_after_the_calls_in_flight(path):
    refused = asyncio.Event()

    async def refuse_one(request, call_next):
        if request.messages[0].content != "one":
            refused.set()
            raise BudgetExceededError("spent")
        await refused.wait()
        return await call_next(request)

    model, done = echo(), []
    with pytest.raises(BudgetExceededError):
        await collect(
            client_for(model, refuse_one).bulk(ROWS, checkpoint=path, concurrency=2), done
        )
    assert [id for id, _ in done] == ["a"]
    assert asked(model) == ["one"]


async def test_finished_rows_are_not_charged_to_a_budget_again(path):
    await run(client_for(echo()), ROWS, path)
    assert (await run(client_for(Simulator(), Budget(tokens=1)), ROWS, path)).keys() == ROWS.keys()


@each_client
async def test_a_source_may_reuse_its_objects(kind, path):
    def rows(item):
        for number in range(40):
            item["messages"] = str(number)
            yield number, item

    done = await run(client_for(echo(), kind=kind), rows({}), path)
    assert [done[number].text for number in range(40)] == [*map(str, range(40))]


def test_a_sync_source_that_blocks_holds_back_no_row_that_it_has_given(path):
    def rows():
        yield from ROWS.items()
        assert all_asked.wait(10)

    def reply(received):
        if received.text == "three":
            all_asked.set()
        return received.text

    all_asked = threading.Event()
    client = client_for(Simulator(forever(reply)), kind=SyncClient)
    assert dict(client.bulk(rows(), checkpoint=path)).keys() == ROWS.keys()


def failing_source():
    yield "a", "one"
    raise OSError("disk")


@each_client
@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (lambda: [("a", "one"), ("a", "two"), ("b", "x")], InvalidRequestError, "duplicate row id"),
        (lambda: [("a", "one"), "hi"], TypeError, r"pair \(id, input\), not 'hi'"),
        (lambda: [("a", "one"), {"id": 1, "text": 2}], TypeError, "pair"),
        (lambda: [("a", "one"), (object(), "two")], InvalidRequestError, "same in every run"),
        (failing_source, OSError, "disk"),
    ],
)
async def test_a_bad_source_is_raised_after_the_rows_before_it(kind, rows, error, message, path):
    model = echo()
    for _ in range(2):
        done = []
        with pytest.raises(error, match=message):
            await collect(client_for(model, kind=kind).bulk(rows(), checkpoint=path), done)
        assert [(id, reply.text) for id, reply in done] == [("a", "one")]
    assert asked(model) == ["one"]


@each_client
async def test_a_wrong_shared_argument_is_raised_before_any_file_is_made(kind, path):
    with pytest.raises(InvalidRequestError, match="did you mean temperature"):
        await run(client_for(Simulator(), kind=kind), ROWS, path, temprature=0)
    assert not path.exists()


async def test_a_layer_that_raises_cancelled_error_doesnt_pass_for_a_finished_job(path):
    async def cancelled(request, call_next):
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="CancelledError"):
        await run(client_for(Simulator(), cancelled), ROWS, path)


async def test_a_job_that_was_left_with_break_can_be_run_again_at_once(path):
    client = client_for(echo())
    async for _ in client.bulk(ROWS, checkpoint=path, concurrency=1):
        break
    assert (await run(client, ROWS, path)).keys() == ROWS.keys()


def test_a_database_cursor_is_read_in_its_own_thread_and_the_bar_shows_dollars(path, capsys):
    async def price(request, call_next):
        return (await call_next(request)).replace(tokens=Tokens(1, 1, cost=Decimal("0.25")))

    client = client_for(echo(), price, kind=SyncClient)
    for _ in range(2):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            rows = database.execute("values (1, 'a'), (2, 'b'), (3, null)")
            done = dict(client.bulk(rows, checkpoint=path, progress=True))
        assert done[1].cost == Decimal("0.25")
        assert "3/? rows, 1 failed, $0.5000" in capsys.readouterr().err


@dataclass
class Deps:
    tenant: str
    connection: object


@each_client
@pytest.mark.parametrize(("changed", "sent"), [("reuse", 1), ("resend", 4)])
@pytest.mark.parametrize("what", ["address", "context"])
async def test_rows_of_another_origin_stop_the_job_until_it_is_told(
    kind, what, changed, sent, path
):
    await run(client_for(echo()), ROWS, path, context={"tenant": "a"})
    model, rows = echo(), {"new": "first", **ROWS}
    moved = {"base_url": "http://127.0.0.1:1"} if what == "address" else {}
    client = client_for(model, kind=kind, **moved)
    context = {"tenant": "b" if what == "context" else "a"}
    with pytest.raises(
        CheckpointError, match=r"(calls a simulation of http://127|other context).*changed='reuse'"
    ):
        await run(client, rows, path, context=context)
    assert model.calls == []
    for decision in (changed, None):
        assert (await run(client, rows, path, context=context, changed=decision)).keys() == {*rows}
    assert len(model.calls) == sent


@pytest.mark.parametrize(
    ("first", "second", "differs"),
    [
        ({"a": 1, "b": {"x", "y"}}, {"b": {"y", "x"}, "a": 1}, False),
        ({"db": object()}, {}, False),
        ({"deps": Deps("a", object())}, {"deps": Deps("a", object())}, False),
        ({"deps": Deps("a", object())}, {"deps": Deps("b", object())}, True),
        ({"user": uuid.UUID(int=1)}, {"user": uuid.UUID(int=2)}, True),
        ({"ids": [1]}, {"ids": ["1"]}, True),
    ],
)
async def test_only_the_plain_data_in_a_rows_context_counts(first, second, differs, path):
    client = client_for(model := echo())
    await run(client, {1: {"messages": "Hi", "context": first}}, path)
    with pytest.raises(CheckpointError, match="row 1") if differs else contextlib.nullcontext():
        await run(client, {1: {"messages": "Hi", "context": second}}, path)
    assert len(model.calls) == 1


async def test_a_context_that_the_job_itself_changes_is_read_at_the_start(path):
    async def note(request, call_next):
        request.context["seen"].append(request.context["seen"])
        return await call_next(request)

    model, rows = echo(), dict.fromkeys(range(20), "Hi")
    for _ in range(2):
        await run(client_for(model, note), rows, path, context={"seen": []}, concurrency=1)
    assert len(model.calls) == len(rows)


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("reason", ["error", "content_filter"])
async def test_a_reply_that_broke_off_or_was_blocked_isnt_a_finished_row(reason, batch, path):
    async def spoil(request, call_next):
        return (await call_next(request)).replace(finish_reason=reason)

    [error] = (await run(client_for(echo(), spoil), {1: "Hi"}, path, batch=batch)).values()
    assert (type(error), error.response.text) == (ProviderError, "Hi")
    again = await run(client_for(Simulator("Whole.")), {1: "Hi"}, path, batch=batch)
    assert again[1].text == "Whole."


@each_vendor
@pytest.mark.parametrize("ending", [fail(503), fail(429), refuse(), "left"])
async def test_a_row_resumes_after_its_finished_turns_so_no_tool_runs_twice(vendor, ending, path):
    def refund(order: str) -> str:
        refunded.append(order)
        return "Refunded."

    async def leave(received):
        first.cancel()
        await forever_pending()

    refunded, last = [], leave if ending == "left" else ending
    model = Simulator(call("refund", order="a"), last, call("refund", order="b"), "Done.")
    client = client_for(model, ToolLoop([refund]), no_retries(), vendor=vendor)
    await asyncio.wait([first := asyncio.create_task(run(client, {1: "Refund both."}, path))])
    reply = (await run(client, {1: "Refund both."}, path))[1]
    assert (refunded, reply.text) == (["a", "b"], "Done.")
    assert [turn.role for turn in reply.new_messages] == [*["assistant", "tool"] * 2, "assistant"]
    assert len(model.calls[-1].messages) == 5


async def test_a_rehearsal_in_the_same_process_isnt_taken_for_the_real_service(path):
    client = Client(OpenAI("m", api_key="k", base_url="http://127.0.0.1:1"))
    with echo().patch():
        await run(client, ROWS, path)
    with pytest.raises(CheckpointError, match="came from a simulation of http"):
        await run(client, ROWS, path)
