import asyncio
import contextlib
import json
import math
import sqlite3
import time
from decimal import Decimal
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel

from stackllm import (
    Anthropic,
    AuthenticationError,
    Bedrock,
    BillingError,
    BudgetExceededError,
    CheckpointError,
    Client,
    Gemini,
    InvalidModelError,
    InvalidRequestError,
    Limits,
    OpenAI,
    OpenAIResponses,
    ProviderError,
    RateLimitError,
    Tokens,
    UnavailableError,
    Vertex,
)
from stackllm._jobs import batched, polling, submitter
from stackllm.formats._mapping.openai_batch import OpenAIBatches
from stackllm.formats.anthropic._batch import AnthropicBatches
from stackllm.formats.gemini._batch import GeminiBatches
from stackllm.middleware import (
    Budget,
    Cache,
    Cost,
    Fallback,
    Logging,
    Price,
    RateLimit,
    Reask,
    Timeout,
    ToolLoop,
)
from stackllm.testing import FakeClock, Simulator, answer, fail, forever, say, stall
from tests.calls import client_for
from tests.client.outcomes import collect, each_client

each_api = pytest.mark.parametrize("vendor", [Anthropic, OpenAI, OpenAIResponses, Gemini])
each_service = pytest.mark.parametrize("vendor", [Anthropic, OpenAI, Gemini])
ROWS = {"a": "one", "b": "two", "c": "three"}
PRICES = {"test-model": Price(input=1000, output=1000)}
HALF = Decimal("0.01")
"""What one of `echo`'s replies costs in a batch."""


class Label(BaseModel):
    label: str


def pytest_generate_tests(metafunc):
    if "vendor" not in metafunc.fixturenames:
        metafunc.parametrize("is_shelved", [False, True], ids=["waiting", "shelved"])


@pytest.fixture
def is_shelved():
    return False


@pytest.fixture(autouse=True)
def where_rows_wait(is_shelved, request, monkeypatch):
    """Inside their layers, or on disk as a large job's do. Tests of every vendor cover both."""
    if is_shelved or request.node.callspec.params.get("vendor") is OpenAI:
        monkeypatch.setattr(batched, "_MAX_WAITING_CALLS", 0)


def echo(received):
    return say(received.text).with_usage(10, 10)


class Network(httpx.AsyncBaseTransport):
    """Stands before a simulator. `faults` has, for each kind of request, what befalls the next."""

    is_simulated = True

    def __init__(self, step=echo, **options):
        self.model = Simulator(forever(step), **options)
        self.faults = {"create": [], "poll": [], "other": []}
        self.created = 0
        self.holding = False
        """While it is set, polls hang."""
        self.held = asyncio.Event()

    async def handle_async_request(self, request):
        kind = kind_of(request)
        if kind == "poll" and self.holding:
            self.held.set()
            await asyncio.Event().wait()
        fault = self.faults[kind].pop(0) if self.faults[kind] else None
        if isinstance(fault, int):
            return httpx.Response(fault, json={"error": {"message": "No."}})
        if isinstance(fault, dict):
            return httpx.Response(fault.get("http", 200), json=fault)
        if fault == "lost on the way there":
            raise httpx.ReadError("reset")
        response = await self.model.handle_async_request(request)
        self.created += kind == "create"
        if fault == "lost on the way back":
            raise httpx.ReadError("reset")
        return response

    @property
    def asked(self):
        return sorted(received.text for received in self.model.calls)


def kind_of(request):
    path = request.url.path
    if request.method == "POST":
        return "create" if path.endswith(("/batches", ":batchGenerateContent")) else "other"
    return "poll" if path.split("/")[-2] == "batches" else "other"


async def run(client, rows, path, batch=True, **options):
    return dict(await collect(client.bulk(rows, checkpoint=path, batch=batch, **options)))


async def leave_waiting(network, client, rows, path, **options):
    """Start a job, and cancel it at its first poll that hangs."""
    network.holding = options.pop("hold", True)
    task = asyncio.create_task(run(client, rows, path, **options))
    await network.held.wait()
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    network.holding, network.held = False, asyncio.Event()


def texts(done):
    return {id: getattr(outcome, "text", type(outcome)) for id, outcome in done.items()}


def select(path, query):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(query).fetchall()


@each_client
@each_api
async def test_any_ids_are_matched_to_their_results_at_half_price(kind, vendor, path):
    rows = {1: "int", "1": "text", "é /" * 40: "long\nodd\u2028", ("shop", 2): "tuple"}
    network = Network()
    client = client_for(network, Cost(PRICES), kind=kind, vendor=vendor)
    done = await run(client, rows, path)
    assert texts(done) == rows
    assert {reply.cost for reply in done.values()} == {HALF}
    assert await run(client, rows, path) == await run(client, rows, path, batch=False) == done
    assert (network.created, len(network.asked)) == (1, 4)
    assert select(path, "SELECT id FROM batches UNION SELECT id FROM batch_requests") == []


@each_api
async def test_patch_answers_batches_with_no_key(vendor, path):
    with Simulator(forever(echo)).patch():
        assert texts(await run(Client(vendor("m")), ROWS, path, max_tokens=16)) == ROWS


async def test_polling_starts_within_a_second_and_backs_off(path, monkeypatch):
    monkeypatch.undo()
    model, started = Simulator(forever(echo)), time.monotonic()
    await run(client_for(model), ROWS, path)
    assert time.monotonic() - started < 1.5
    clock, backoff = FakeClock(), polling.Backoff()
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: note(clock.sleeps, seconds))
    for _ in range(10):
        await backoff.wait()
    assert clock.sleeps == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]


async def note(notes, value):
    notes.append(value)


@each_api
async def test_errored_rows_fail_and_only_they_are_sent_again(vendor, path):
    steps = {"one": fail(400, "Bad row."), "two": fail(503)}
    network = Network(lambda received: steps.pop(received.text, received.text))
    client = client_for(network, Cost(PRICES), vendor=vendor)
    done = await run(client, ROWS, path)
    assert texts(done) == {"a": InvalidRequestError, "b": UnavailableError, "c": "three"}
    assert "Bad row." in str(done["a"])
    assert done["a"].total_cost == done["b"].total_cost == 0
    assert texts(await run(client, ROWS, path)) == ROWS
    assert network.asked == ["one", "one", "three", "two", "two"]


@each_service
async def test_an_expired_row_fails_and_is_not_charged(vendor, path):
    budget = Budget(usd=1, prices=PRICES)
    done = await run(client_for(Simulator(stall()), budget, vendor=vendor), {1: "Hi"}, path)
    assert isinstance(done[1], UnavailableError)
    assert "expired" in str(done[1])
    assert await budget.remaining() == {"usd": 1}


@each_api
async def test_a_row_is_validated_parsed_reasked_cached_and_charged(vendor, path):
    def reply(received):
        is_wrong = received.text == "two"
        return answer({"wrong": 1} if is_wrong else {"label": "ok"}).with_usage(10, 10)

    network, budget = Network(reply), Budget(usd=1, prices=PRICES)
    client = client_for(network, Reask(), Cache(), budget, Cost(PRICES), vendor=vendor)
    invalid = {"messages": "Hi", "tool_choice": "required"}
    rows = {"a": "one", "b": "two", "same as a": "one", "invalid": invalid}
    done = await run(client, rows, path, response_schema=Label)
    assert isinstance(done.pop("invalid"), InvalidRequestError)
    assert {reply.parsed.label for reply in done.values()} == {"ok"}
    costs = {id: reply.total_cost for id, reply in done.items()}
    assert costs == {"a": HALF, "b": 2 * HALF, "same as a": 0}
    assert (network.created, await budget.spent()) == (2, {"usd": 0.03})


@pytest.mark.parametrize(
    "provider", ["anthropic:claude-haiku-4-5", "openai:gpt-5", "gemini:gemini-2.5-flash"]
)
async def test_a_listed_model_has_its_batch_price(provider, path):
    client = Client(provider, layers=[Cost()], config={"max_tokens": 16})
    with Simulator(forever(echo)).patch():
        live, done = await client.complete("one"), await run(client, ROWS, path)
    assert done["a"].cost * 2 == live.cost > 0


async def test_timeouts_limits_fallbacks_and_concurrency_dont_apply(path):
    network, backup = Network(lambda r: fail(503) if r.text == "two" else r.text), Simulator()
    layers = Timeout(0.001), RateLimit(max_concurrency=1), Fallback(OpenAI("b", transport=backup))
    done = await run(client_for(network, *layers), ROWS, path, concurrency=1)
    assert texts(done) == ROWS | {"b": UnavailableError}
    assert (network.created, backup.requests) == (1, [])


async def test_a_reply_is_replayed_to_on_event(path):
    events = []
    await run(client_for(Network()), {1: "Hello"}, path, on_event=events.append)
    assert [event.text for event in events if event.type == "text_delta"] == ["Hello"]


def test_a_tool_loop_and_a_mistyped_mode_are_refused(path):
    with pytest.raises(InvalidRequestError, match="ToolLoop"):
        client_for(Simulator(), ToolLoop([kind_of])).bulk(ROWS, checkpoint=path, batch=True)
    with pytest.raises(ValueError, match="True, False or 'cancel'"):
        client_for(Simulator()).bulk(ROWS, checkpoint=path, batch="false")


@pytest.mark.parametrize(
    "make",
    [
        lambda: "groq:llama",
        lambda: OpenAI("m", base_url="https://api.groq.com/openai/v1"),
        lambda: Anthropic("m", host=Bedrock(region="us-east-1"), api_key="k"),
        lambda: Gemini("m", host=Vertex(project="p", location="global"), api_key="k"),
    ],
)
def test_a_host_with_no_batch_api_is_refused_before_anything_is_made(make, path):
    with pytest.raises(InvalidRequestError, match="run the job without batch=True"):
        Client(make()).bulk(ROWS, checkpoint=path, batch=True)
    assert not path.exists()


@each_service
async def test_a_server_with_no_batch_api_stops_the_job(vendor, path):
    server = httpx.MockTransport(lambda request: httpx.Response(404, text="Not Found"))
    with pytest.raises(InvalidRequestError, match="no batch API"):
        await run(client_for(server, vendor=vendor), ROWS, path)
    assert texts(await run(client_for(Network(), vendor=vendor), ROWS, path, batch=False)) == ROWS


@pytest.mark.parametrize(
    ("vendor", "api"),
    [(Anthropic, AnthropicBatches), (OpenAI, OpenAIBatches), (Gemini, GeminiBatches)],
)
async def test_a_job_is_split_by_count_size_and_model(vendor, api, path, monkeypatch):
    monkeypatch.setattr(api, "max_requests", 4)
    monkeypatch.setattr(api, "max_bytes", 10_000)
    small, large = {n: str(n) for n in range(9)}, {n: str(n) * 4000 for n in range(5)}
    mixed = {1: "Hi", 2: {"messages": "Hi", "model": "other"}, 3: "Hi"}
    for rows, batches in ((small, 3), (large, 3), (mixed, 2)):
        network = Network()
        done = await run(client_for(network, vendor=vendor), rows | {9: "x" * 10_000}, path)
        assert "a batch at" in str(done.pop(9))
        assert (network.created, len(network.asked)) == (batches, len(rows))
        assert max(len(request.content) for request in network.model.requests) <= 10_000


@pytest.mark.parametrize(
    ("module", "name", "most"),
    [(batched, "_MAX_SHELVED_ROWS", 3), (submitter, "_USUAL_BYTES", 250)],
)
async def test_a_large_job_is_read_in_waves(module, name, most, path, monkeypatch):
    monkeypatch.setattr(module, name, most)
    monkeypatch.setattr(submitter, "_QUIET_TICKS_WHILE_READING", 10)
    network, rows = Network(), {n: str(n) for n in range(9)}
    assert texts(await run(client_for(network), rows, path)) == rows
    assert network.created >= 3


@each_api
@pytest.mark.parametrize("batch", [True, False], ids=["batched", "live"])
async def test_leaving_cancels_nothing_and_either_mode_collects_it(vendor, batch, path):
    network = Network()
    client = client_for(network, Cost(PRICES), vendor=vendor)
    await leave_waiting(network, client, ROWS, path)
    done = await run(client, ROWS | {"new": "four"}, path, batch=batch, concurrency=1)
    assert texts(done) == ROWS | {"new": "four"}
    assert (done["a"].cost, done["new"].cost) == (HALF, HALF if batch else 2 * HALF)
    assert network.asked == ["four", "one", "three", "two"]


async def test_rows_in_a_batch_hold_no_live_row_back(path):
    network, rows = Network(batch_polls=math.inf), {n: str(n) for n in range(20)}
    await leave_waiting(network, client := client_for(network), rows, path)
    live = client.bulk(rows | {"new": "Hi"}, checkpoint=path, concurrency=1)
    assert texts(dict(await collect(live, limit=1))) == {"new": "Hi"}


async def test_a_layer_that_changes_the_prompt_in_each_run_doesnt_pay_twice(path):
    async def stamp(request, call_next):
        return await call_next(request.replace(messages=f"{time.time_ns()}"))

    network = Network()
    await leave_waiting(network, client := client_for(network, stamp), ROWS, path)
    assert sorted(texts(await run(client, ROWS, path)).values()) == network.asked


async def test_changed_rows_are_sent_again_with_one_warning(path, caplog):
    network, changed = Network(), ROWS | {"b": "2", "c": "3"}
    await leave_waiting(network, client := client_for(network), ROWS, path)
    assert texts(await run(client, changed, path)) == changed
    assert network.asked == ["2", "3", "one", "three", "two"]
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith("row 'b' has changed")


async def test_a_live_call_doesnt_wait_for_the_same_request_in_a_batch(path):
    network = Network()
    client, network.holding = client_for(network, Cache()), True
    batched = asyncio.create_task(run(client, ROWS, path))
    await network.held.wait()
    try:
        assert (await asyncio.wait_for(client.complete("one"), 5)).text == "one"
    finally:
        batched.cancel()
        await asyncio.gather(batched, return_exceptions=True)


@pytest.mark.parametrize("store", ["same memory", "new memory", "sqlite"])
async def test_a_reask_resumed_hours_later_is_paid_and_charged_once(store, path, tmp_path):
    def reply(received):
        network.holding = is_reask = len(received.messages) > 1
        return answer({"label": "ok"} if is_reask else {}).with_usage(10, 10)

    def new_budget():
        url = f"sqlite:///{tmp_path}/budget.db" if store == "sqlite" else None
        return Budget(usd=1, prices=PRICES, store=url, clock=clock)

    network, clock = Network(reply), FakeClock()
    client = client_for(network, Reask(), budget := new_budget(), Cost(PRICES))
    await leave_waiting(network, client, ROWS, path, hold=False, response_schema=Label)
    assert await budget.spent() == {"usd": 0.03}
    assert (await budget.remaining())["usd"] < 0.97
    clock.advance(5 * 3600)
    await budget.aclose()
    budget = budget if store == "same memory" else new_budget()
    async with client_for(network, Reask(), budget, Cost(PRICES)) as client:
        done = await run(client, ROWS, path, response_schema=Label)
        assert [reply.total_cost for reply in done.values()] == [2 * HALF] * 3
        assert (await budget.spent(), await budget.remaining()) == ({"usd": 0.06}, {"usd": 0.94})
    assert len(network.asked) == 6
    if store == "sqlite":  # a budget that never renews doesn't keep an entry for every request
        kept = "SELECT id FROM stackllm_v1_entries WHERE amount"
        assert select(tmp_path / "budget.db", kept) == [("spent",)]


async def test_a_live_job_reasks_live(path):
    network = Network(
        lambda r: answer({"label": "ok"} if r.messages[1:] else {}).with_usage(10, 10)
    )
    client = client_for(network, Reask(), Cost(PRICES))
    await leave_waiting(network, client, ROWS, path, response_schema=Label)
    done = await run(client, ROWS, path, batch=False, response_schema=Label)
    assert ([reply.total_cost for reply in done.values()], network.created) == ([3 * HALF] * 3, 1)


async def test_a_submitted_row_is_collected_whatever_the_budget_now_is(path):
    network = Network()
    await leave_waiting(network, client_for(network), ROWS, path)
    assert texts(await run(client_for(network, budget := Budget(tokens=1)), ROWS, path)) == ROWS
    assert await budget.spent() == {"tokens": 60}


async def test_a_batch_is_charged_to_the_period_that_admitted_it(path):
    network, clock = Network(), FakeClock()
    client = client_for(network, budget := Budget(tokens=1000, period=60, clock=clock))
    await leave_waiting(network, client, ROWS, path)
    clock.advance(60)
    await run(client, ROWS, path)
    assert await budget.remaining() == {"tokens": 1000}


async def test_rows_wait_for_the_jobs_own_reservations_and_stop_at_the_cap(path):
    network, done = Network(batch_polls=15), []
    budget = Budget(tokens=300, max_wait=0.05, estimate=lambda request: Tokens(10, 100))
    rows = client_for(network, budget).bulk(enumerate("x" * 30), checkpoint=path, batch=True)
    with pytest.raises(BudgetExceededError):
        await collect(rows, into=done)
    assert len(done) == len(network.asked) == 10
    assert await budget.remaining() == {"tokens": 100}


@each_service
async def test_polling_outlasts_an_outage(vendor, path):
    network = Network(batch_polls=2)
    network.faults["poll"] = [404, 503, 429, "lost on the way back", {"odd": 1}, *[500] * 10]
    assert texts(await run(client_for(network, vendor=vendor), ROWS, path)) == ROWS
    assert network.created == 1


async def test_a_download_that_breaks_off_is_made_again(path):
    class Cutting(Network):
        cuts = 5

        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            if self.cuts and request.url.path.endswith("/results"):
                self.cuts -= 1
                return httpx.Response(200, content=(await response.aread())[:-20])
            return response

    assert texts(await run(client_for(Cutting()), ROWS, path)) == ROWS


async def test_one_unreadable_result_fails_only_its_row(path):
    class Garbling(Network):
        async def handle_async_request(self, request):
            data = await (await super().handle_async_request(request)).aread()
            return httpx.Response(200, content=data.replace(b'"two"', b'"\\ud800"'))

    assert texts(await run(client_for(Garbling()), ROWS, path)) == ROWS | {"b": UnavailableError}


@each_service
@pytest.mark.parametrize("fault", ["lost on the way there", "lost on the way back", 500, 429])
async def test_a_submission_that_fails_is_paid_for_once(vendor, fault, path, tmp_path):
    network = Network()
    client = client_for(network, vendor=vendor)
    other = dict.fromkeys(ROWS, "another job of the same size")
    await leave_waiting(network, client, other, tmp_path / "other.db")
    network.faults["create"] = [fault]
    assert texts(await run(client, ROWS, path)) == ROWS
    assert network.created == 2


@pytest.mark.parametrize(
    ("faults", "error"), [([401], AuthenticationError), ([503] * 6, UnavailableError)]
)
async def test_a_submission_that_cant_succeed_stops_the_job_and_frees_its_budget(
    faults, error, path
):
    network, budget = Network(), Budget(tokens=1000)
    network.faults["create"] = [*faults]
    with pytest.raises(error):
        await run(client := client_for(network, budget), ROWS, path)
    assert await budget.remaining() == {"tokens": 1000}
    assert texts(await run(client, ROWS, path)) == ROWS


@pytest.mark.parametrize("error", [InvalidModelError, BillingError])
async def test_a_result_that_every_row_gets_stops_the_job_and_isnt_kept(error, path):
    failures = [fail(404 if error is InvalidModelError else error)] * 4
    network = Network(lambda received: failures.pop() if failures else received.text)
    with pytest.raises(error):
        await run(client_for(network), ROWS, path)
    assert texts(await run(client_for(network), ROWS, path)) == ROWS | {"a": error}
    assert texts(await run(client_for(network), ROWS, path)) == ROWS


async def test_a_key_revoked_while_polling_loses_nothing(path):
    network = Network()
    network.faults["poll"] = [401] * 3
    with pytest.raises(AuthenticationError):
        await run(client_for(network, api_key="old"), ROWS, path)
    assert texts(await run(client_for(network, api_key="new"), ROWS, path)) == ROWS
    assert network.created == 1


@pytest.mark.parametrize(
    ("vendor", "kind", "refusal"),
    [
        (Gemini, "create", {"http": 400, "error": {"message": "At requests.requests[1].request"}}),
        (
            OpenAI,
            "poll",
            {"id": "b", "status": "failed", "errors": {"data": [{"line": 2, "message": "Bad."}]}},
        ),
    ],
)
async def test_a_batch_refused_for_one_row_is_sent_again_without_it(vendor, kind, refusal, path):
    network = Network()
    network.faults[kind] = [refusal]
    done = await run(client_for(network, vendor=vendor), ROWS, path)
    assert texts(done) == ROWS | {"b": InvalidRequestError}


async def test_a_batch_over_the_accounts_queue_limit_is_halved(path):
    errors = {"data": [{"code": "token_limit_exceeded", "message": "Enqueued token limit."}]}
    over_quota = {"id": "b", "status": "failed", "errors": errors}
    network, rows = Network(), {n: str(n) for n in range(4)}
    network.faults["poll"] = [dict(over_quota)]
    assert texts(await run(client_for(network, vendor=OpenAI), rows, path)) == rows
    assert network.created == 3
    network.faults["poll"] = [over_quota]
    with pytest.raises(RateLimitError, match="Enqueued token limit"):
        await run(client_for(network, vendor=OpenAI), {9: "Hi"}, path)


@each_client
@each_service
async def test_cancelling_keeps_what_was_finished_and_sends_nothing(kind, vendor, path):
    network, budget = Network(batch_polls=3), Budget(tokens=1000)
    network.faults["poll"] = [None, 401, 401, 401]
    client = client_for(network, budget, kind=kind, vendor=vendor)
    with pytest.raises(AuthenticationError):
        await run(client, ROWS, path)
    done = await run(client, ROWS | {"new": "four"}, path, batch="cancel")
    kept = {} if vendor is Gemini else {"a": "one"}
    assert texts(done) == dict.fromkeys([*ROWS, "new"], ProviderError) | kept
    assert all("cancelled" in str(done[id]) for id in done.keys() - kept)
    assert (network.created, await budget.remaining()) == (1, {"tokens": 1000 - 20 * len(kept)})
    assert texts(await run(client, ROWS, path)) == ROWS


async def test_a_spent_budget_doesnt_stop_a_cancellation(path):
    network = Network(batch_polls=math.inf)
    await leave_waiting(network, client_for(network, Budget(tokens=150)), ROWS, path)
    done = await run(client_for(network, Budget(tokens=1)), ROWS, path, batch="cancel")
    assert texts(done) == dict.fromkeys(ROWS, ProviderError)


async def test_cancelling_needs_no_rows_and_the_next_run_sends_them(path):
    network = Network(batch_polls=math.inf)
    await leave_waiting(network, client := client_for(network), ROWS, path)
    assert await run(client, {}, path, batch="cancel") == {}
    assert sum(request.url.path.endswith("/cancel") for request in network.model.requests) == 1
    assert select(path, "SELECT * FROM batches") == []
    assert texts(await run(client_for(Network()), ROWS, path)) == ROWS


@each_client
async def test_cancelling_a_checkpoint_that_doesnt_exist_is_an_error(kind, path):
    with pytest.raises(CheckpointError, match="nothing was cancelled"):
        await run(client_for(Network(), kind=kind), ROWS, path, batch="cancel")
    assert not path.exists()


async def test_a_batch_that_is_out_of_reach_is_never_silently_sent_again(path):
    network, elsewhere = Network(), Network()
    await leave_waiting(network, client_for(network), ROWS, path)
    with pytest.raises(CheckpointError, match=r"msgbatch_000001.*batch='cancel'"):
        await run(client := client_for(elsewhere), ROWS, path)
    assert elsewhere.created == 0
    await run(client, ROWS, path, batch="cancel")
    assert texts(await run(client, ROWS, path)) == ROWS


async def test_an_unanswered_submission_isnt_repeated_under_another_key(path):
    network, elsewhere = Network(), Network()
    network.faults["create"] = ["lost on the way back"]
    await leave_waiting(network, client_for(network, api_key="one"), ROWS, path)
    with pytest.raises(CheckpointError, match="another credential"):
        await run(client_for(elsewhere, api_key="two"), ROWS, path)
    assert texts(await run(client_for(network, api_key="two"), ROWS, path)) == ROWS
    assert (network.created, elsewhere.created) == (1, 0)


async def test_a_batch_has_a_live_calls_body_and_headers_and_stores_no_secret(path):
    key, headers = "sk-very-secret-key", {"anthropic-beta": "b"}
    network = Network(lambda r: fail(400, f"Bad key {key}") if r.text == "two" else r.text)
    client = client_for(network, api_key=key)
    await client.complete("one", headers=headers)
    done = await run(client, ROWS, path, headers=headers)
    live, *batched = network.model.requests
    assert json.loads(batched[0].content)["requests"][0]["params"] == json.loads(live.content)
    assert {(r.headers["x-api-key"], r.headers["anthropic-beta"]) for r in batched} == {(key, "b")}
    assert key not in str(done["b"])
    assert key.encode() not in path.read_bytes()


class Intercepting(Network):
    """`intercept(request, reply)` may give another response. `reply()` gets the usual one."""

    def __init__(self, intercept, **options):
        super().__init__(**options)
        self.intercept = intercept

    async def handle_async_request(self, request):
        usual = super().handle_async_request
        return await self.intercept(request, lambda: usual(request)) or await usual(request)


async def balance(budget, key=None):
    return (await budget.spent(key))["tokens"], (await budget.remaining(key))["tokens"]


@each_service
@pytest.mark.parametrize("batch", [True, False], ids=["batched", "live"])
async def test_a_batch_is_settled_and_kept_though_its_rows_are_gone(vendor, batch, path):
    network, budget = Network(), Budget(tokens=1000)
    client = client_for(network, budget, vendor=vendor)
    await leave_waiting(network, client, ROWS, path)
    for _ in range(2):
        assert texts(await run(client, {"a": "1"}, path, batch=batch)) == {"a": "1"}
        assert await balance(budget) == (80, 920)
    assert texts(await run(client, ROWS, path)) == ROWS
    assert (network.asked, await balance(budget)) == (["1", "one", "three", "two"], (80, 920))
    assert select(path, "SELECT id FROM batches UNION SELECT id FROM batch_requests") == []


async def test_a_row_that_is_gone_is_charged_to_its_own_tenant(path):
    network, budget = Network(), Budget(tokens=1000, key=lambda r: r.context["tenant"])
    rows = {id: {"messages": text, "context": {"tenant": id}} for id, text in ROWS.items()}
    await leave_waiting(network, client := client_for(network, budget), rows, path)
    await run(client, {}, path)
    assert [await balance(budget, tenant) for tenant in rows] == [(20, 980)] * 3


@pytest.mark.parametrize("batch", [True, False], ids=["batched", "live"])
async def test_under_a_cache_equal_rows_share_one_request_in_any_order(batch, path):
    network, budget = Network(), Budget(tokens=10_000)
    rows = [(number, str(number % 4)) for number in range(12)]
    await leave_waiting(network, client_for(network, Cache(), budget), rows, path)
    done = await run(client_for(network, Cache(), budget), rows[::-1], path, batch=batch)
    assert (texts(done), network.asked) == (dict(rows), [*"0123"])
    assert await balance(budget) == (80, 9920)


async def test_a_batch_isnt_collected_for_another_context(path):
    network = Network()
    await leave_waiting(network, client := client_for(network), ROWS, path, context={"tenant": "a"})
    with pytest.raises(CheckpointError, match="other context"):
        await run(client, ROWS, path, context={"tenant": "b"})
    await run(client, ROWS, path, context={"tenant": "b"}, changed="resend")
    assert network.created == 2


async def test_a_job_under_a_budget_needs_max_tokens(path):
    network = Network()
    client = Client(OpenAI("m", transport=network), layers=[Budget(tokens=10**6)])
    with pytest.raises(InvalidRequestError, match="needs max_tokens"):
        await run(client, ROWS, path)
    assert network.model.requests == []


async def test_leaving_before_the_submission_frees_the_budget(path):
    async def rows():
        for row in ROWS.items():
            yield row
        while (await balance(budget))[1] > 700:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.Event().wait()

    network, budget = Network(), Budget(tokens=1000)
    task = asyncio.create_task(run(client_for(network, budget), rows(), path))
    await asyncio.wait([task])
    assert (network.created, await balance(budget)) == (0, (0, 1000))


async def test_each_row_is_logged_once_wherever_it_waits(path, caplog):
    with caplog.at_level("INFO"):
        await run(client_for(Network(), Logging()), ROWS, path)
    assert len([record for record in caplog.records if "submitted" not in record.message]) == 3


@pytest.mark.parametrize("vendor", [Anthropic, OpenAI])
@pytest.mark.parametrize("short_downloads", [1, 3])
async def test_a_download_with_fewer_results_than_were_paid_for_isnt_accepted(
    vendor, short_downloads, path
):
    async def shorten(request, reply):
        if request.url.path.endswith(("/results", "/content")) and next(is_short, False):
            return httpx.Response(200, content=(await (await reply()).aread()).splitlines()[0])
        return None

    network, is_short = Intercepting(shorten), iter([True] * short_downloads)
    client = client_for(network, vendor=vendor)
    if short_downloads == 3:
        with pytest.raises(CheckpointError, match="counts 3 successful requests"):
            await run(client, ROWS, path)
    assert (texts(await run(client, ROWS, path)), network.created) == (ROWS, 1)


async def test_a_poll_obeys_the_limit_on_a_reply(path):
    network = Network()
    network.faults["poll"] = [{"padding": " " * 5000}] * 3
    with pytest.raises(CheckpointError, match="max_reply_bytes"):
        await run(client_for(network, limits=Limits(max_reply_bytes=4000)), ROWS, path)


async def test_cancelling_a_batch_that_has_ended_collects_it(path):
    async def conflict(request, reply):
        if request.url.path.endswith("/cancel"):
            return httpx.Response(409, json={"error": {"message": "It is over."}})
        return None

    client = client_for(network := Intercepting(conflict), vendor=OpenAI)
    await leave_waiting(network, client, ROWS, path)
    assert texts(await run(client, ROWS, path, batch="cancel")) == ROWS


@pytest.mark.parametrize("names_it", [True, False])
async def test_bad_rows_that_each_spoil_a_batch_fail_alone(names_it, path):
    async def refuse(request, reply):
        if b"BAD" in request.content:
            at = request.content.partition(b"BAD")[0].count(b"custom_id") - 1
            message = f"requests.{at}.params: No." if names_it else "No."
            return httpx.Response(400, json={"error": {"message": message}})
        return None

    rows = {number: str(number) if number % 5 else "BAD" for number in range(40)}
    network = Intercepting(refuse)
    done = await run(client_for(network), rows, path)
    assert texts(done) == rows | dict.fromkeys(range(0, 40, 5), InvalidRequestError)
    assert len(network.asked) == 32


async def test_a_refusal_of_every_batch_is_one_error(path):
    network = Network()
    network.faults["create"] = [400] * 30
    with pytest.raises(InvalidRequestError):
        await run(client_for(network), enumerate("x" * 200), path)
    assert network.faults["create"]


class Forbidding(Network):
    """Answers 403 to a request whose body has `word`, and to every request if that is empty."""

    def __init__(self, word):
        super().__init__(batch_polls=3)
        self.word, self.refused = word, 0

    async def handle_async_request(self, request):
        if self.word not in request.content:
            return await super().handle_async_request(request)
        self.refused += 1
        return httpx.Response(403, html="<p>Forbidden.</p>")


@each_service
async def test_a_403_for_one_rows_content_fails_only_that_row_in_every_run(vendor, path):
    client = client_for(network := Forbidding(b"DROP"), vendor=vendor)
    for _ in range(2):
        done = await run(client, {"bad": "DROP TABLE"} | ROWS, path)
        assert texts(done) == ROWS | {"bad": AuthenticationError}
    assert network.asked == sorted(ROWS.values())


@each_service
async def test_a_403_for_the_key_stops_even_a_job_that_has_answers(vendor, path):
    await run(client_for(Network(), vendor=vendor), ROWS, path)
    network, more = Forbidding(b""), {number: f"row {number}" for number in range(20)}
    with pytest.raises(AuthenticationError):
        await run(client_for(network, vendor=vendor), ROWS | more, path)
    assert network.refused == 2  # the batch, and a request with no content


async def test_format_1_resumes_with_a_batch_in_flight(path):
    async def collect_it(request, reply):
        assert request.method == "GET"
        assert "/msgbatch_000001" in request.url.path
        if not request.url.path.endswith("/results"):
            return httpx.Response(200, json={"id": "msgbatch_000001", "processing_status": "ended"})
        return httpx.Response(200, text="".join(f"{json.dumps(line)}\n" for line in results))

    def result(id, row):
        content = [{"type": "text", "text": ROWS[json.loads(row)]}]
        message = {"role": "assistant", "content": content, "stop_reason": "end_turn"}
        return {"custom_id": id, "result": {"type": "succeeded", "message": message}}

    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(Path(__file__).with_name("format_1_in_flight.sql").read_text())
    results = [result(*found) for found in select(path, "SELECT id, row FROM batch_requests")]
    client = client_for(Intercepting(collect_it), api_key="k")
    assert texts(await run(client, ROWS, path, context={"tenant": "acme"})) == ROWS
    with pytest.raises(CheckpointError, match="other context"):
        await run(client, ROWS, path, context={"tenant": "globex"})
