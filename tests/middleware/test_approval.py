"""`ToolLoop`'s `approve`, and resuming a deferred turn with `approvals=`."""

import enum
import re
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from stackllm import (
    AuthenticationError,
    Defer,
    Deny,
    InvalidRequestError,
    Tool,
    ToolCall,
    ToolMessage,
    UserMessage,
    dump_messages,
    load_messages,
)
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator, call, fail, think
from tests.calls import ask, client_for, each_mode, each_vendor

HI = UserMessage(content="Refund order 7.")
TURN = think("Hm.") + call("refund", order=7) + call("look_up", order=7)


class Shop:
    def __init__(self):
        self.ran, self.keys = [], []

    def refund(self, order: int, made: ToolCall) -> str:
        self.ran.append("refund")
        self.keys.append(made.digest)
        return "refunded"

    def look_up(self, order: int) -> str:
        self.ran.append("look_up")
        return "paid"

    def client(self, model, approve=None, **options):
        def defer_refunds(made, request):
            return Defer() if made.name == "refund" else True

        loop = ToolLoop([self.refund, self.look_up], approve=approve or defer_refunds)
        return client_for(model, loop, **options)

    async def deferred(self):
        response = await self.client(Simulator(TURN)).complete([HI])
        self.ran.clear()
        return [HI, *response.new_messages], response.deferred[0]


@pytest.fixture
def shop():
    return Shop()


@each_vendor
@each_mode
async def test_a_deferred_turn_is_stored_and_resumed_by_another_client(shop, vendor, streamed):
    first = await ask(shop.client(Simulator(TURN), vendor=vendor), streamed, [HI])
    (pending,) = first.deferred
    assert (pending.name, shop.ran) == ("refund", ["look_up"])

    history = load_messages(dump_messages([HI, *first.new_messages]))
    model = Simulator("Refunded.")
    client = shop.client(model, vendor=vendor)
    second = await ask(client, streamed, history, approvals={pending.digest: True})
    assert (shop.ran, shop.keys) == (["look_up", "refund"], [pending.digest])
    assert [message.text for message in second.new_messages] == ["refunded", "Refunded."]
    sent = model.calls[0]
    names = {made.id: made.name for made in sent.messages[1].tool_calls}
    results = {names[result.tool_call_id]: result.text for result in sent.tool_results}
    assert (results, second.deferred) == ({"refund": "refunded", "look_up": "paid"}, ())


@pytest.mark.parametrize(
    ("verdict", "entry", "told"),
    [
        (Defer(), False, "The call wasn't run: it was not approved."),
        (Defer(), Deny("Too late."), "The call wasn't run: it was not approved. Too late."),
        (Deny("Closed."), True, "The call wasn't run: it was not approved. Closed."),
        (False, True, "The call wasn't run: it was not approved."),
        (True, False, "The call wasn't run: it was not approved."),
        (True, Deny("Fraud."), "The call wasn't run: it was not approved. Fraud."),
        (True, True, "refunded"),
    ],
)
async def test_a_no_from_either_approve_or_the_person_is_final(shop, verdict, entry, told):
    history, pending = await shop.deferred()
    client = shop.client(Simulator("Done."), lambda made, request: verdict)
    response = await client.complete(history, approvals={pending.digest: entry})
    assert (response.new_messages[0].text, bool(shop.ran)) == (told, told == "refunded")


async def test_without_approve_the_entry_decides(shop):
    history, pending = await shop.deferred()
    client = client_for(Simulator("Done."), ToolLoop([shop.refund, shop.look_up]))
    await client.complete(history, approvals={pending.digest: False})
    assert shop.ran == []


@pytest.mark.parametrize(
    "verdict",
    [
        *("No, too risky", "", HI, (False, "why"), ["too risky"], Deny, {"ok": False}),
        enum.Enum("Decision", "ALLOW DENY").DENY,
        enum.IntEnum("Decision", "ALLOW DENY").DENY,
        SimpleNamespace(approved=False),
        httpx.Response(403),
        *(0, 1, 0.97, re.match("r", "refund"), {"over_limit"}),
    ],
)
async def test_an_ambiguous_verdict_is_a_type_error_and_nothing_runs(shop, verdict):
    model = Simulator(call("look_up", order=7) + call("refund", order=7))
    client = shop.client(model, lambda made, request: made.name == "look_up" or verdict)
    with pytest.raises(TypeError, match="must return True, False, Deny"):
        await client.complete([HI])
    assert shop.ran == []


async def test_none_refuses(shop):
    model = Simulator(call("refund", order=7), "Done.")
    await shop.client(model, lambda made, request: None).complete([HI])
    assert shop.ran == []


async def test_the_model_cant_get_round_a_persons_no_by_calling_again(shop):
    history, pending = await shop.deferred()
    model = Simulator(call("refund", order="7") + call("refund", order=8), "Done.")
    client = shop.client(model, lambda made, request: True)
    response = await client.complete(history, approvals={pending.digest: False})
    results = [message.is_error for message in response.new_messages if message.role == "tool"]
    assert (results, shop.ran) == ([True, True, False], ["refund"])


async def test_approve_sees_the_values_that_the_tool_gets_under_the_calls_own_digest():
    seen, got = [], []

    def purge(folder: Path, days: int, made: ToolCall, dry_run: bool = False):
        got.append(({"folder": folder, "days": days, "dry_run": dry_run}, made.digest))

    def approve(made, request):
        seen.append((made.arguments, made.digest))
        return True

    model = Simulator(call("purge", folder="logs/.", days="3"), "Done.")
    response = await client_for(model, ToolLoop([purge], approve=approve)).complete("Go")
    written = response.new_messages[0].tool_calls[0]
    assert seen == got == [({"folder": Path("logs"), "days": 3, "dry_run": False}, written.digest)]
    assert written.arguments == {"folder": "logs/.", "days": "3"}


@each_vendor
@each_mode
@pytest.mark.parametrize("decision", [True, False])
async def test_a_decision_can_come_with_a_user_message(shop, vendor, streamed, decision):
    first = await shop.client(Simulator(TURN), vendor=vendor).complete([HI])
    history = [HI, *first.new_messages, UserMessage(content="And be quick.")]
    model = Simulator("Done.", "You're welcome.")
    approvals = {first.deferred[0].digest: decision}
    second = await ask(shop.client(model, vendor=vendor), streamed, history, approvals=approvals)
    assert [m.role for m in model.calls[0].messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "user",
    ]
    assert ("refund" in shop.ran) == decision

    history += [*second.new_messages, UserMessage(content="Thanks.")]
    await client_for(model, vendor=vendor).complete(history, tools=[shop.refund, shop.look_up])
    assert model.calls[1].messages[:5] == model.calls[0].messages


async def test_approvals_that_dont_fit_the_last_turn_are_refused_before_anything_runs(shop):
    history, pending = await shop.deferred()
    changed = load_messages(dump_messages(history).replace('"order":7', '"order":8'))
    moved_on = [*history, ToolMessage(tool_call_id=pending.id, content="No."), HI]
    granted = {pending.digest: True}
    for messages, approvals, why in [
        (history, None, "decide it with approvals="),
        (history[:2], granted, "to 'look_up', which has no result"),
        (history, granted | {"other": True}, "the key 'other'"),
        (changed, granted, "the call has changed"),
        (moved_on, granted, "moved on"),
    ]:
        with pytest.raises(InvalidRequestError, match=why):
            await shop.client(Simulator()).complete(messages, approvals=approvals)
    assert shop.ran == []


async def test_an_approval_doesnt_carry_over_to_an_identical_later_call(shop):
    history, pending = await shop.deferred()

    async def repeat(request, call_next):
        response = await call_next(request)
        return response.replace(message=history[1])

    loop = ToolLoop([shop.refund, shop.look_up], approve=lambda made, request: Defer())
    client = client_for(Simulator(TURN), loop, repeat)
    response = await client.complete(history, approvals={pending.digest: True})
    assert (shop.ran, response.deferred[0]) == (["refund"], pending)


async def test_after_a_failure_the_same_approval_doesnt_run_the_tool_again(shop):
    history, pending = await shop.deferred()
    client, approvals = shop.client(Simulator(fail(401), "Done.")), {pending.digest: True}
    with pytest.raises(AuthenticationError) as caught:
        await client.complete(history, approvals=approvals)
    await client.complete([*history, *caught.value.new_messages], approvals=approvals)
    assert shop.ran == ["refund"]


async def test_a_resume_that_fails_before_anything_runs_leaves_the_call_deferred(shop):
    history, pending = await shop.deferred()
    client = shop.client(Simulator(), lambda made, request: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        await client.complete(history, approvals={pending.digest: True})
    assert getattr(caught.value, "new_messages", ()) == ()


async def test_a_turn_can_wait_for_both_an_approval_and_the_callers_tool(shop):
    confirm = Tool(name="confirm")
    client = shop.client(Simulator(call("refund", order=7) + call("confirm"), "Done."))
    response = await client.complete([HI], [confirm])
    pending, theirs = response.tool_calls
    history, approvals = [HI, *response.new_messages], {pending.digest: True}
    assert response.deferred == (pending,)
    with pytest.raises(InvalidRequestError, match="that tool is the caller's"):
        await client.complete(history, [confirm], approvals=approvals)
    history.append(ToolMessage(tool_call_id=theirs.id, content="Yes"))
    assert (await client.complete(history, [confirm], approvals=approvals)).text == "Done."
    assert shop.ran == ["refund"]


async def test_two_loops_each_resume_their_own_calls(shop):
    loops = [ToolLoop([f], approve=lambda *_: Defer()) for f in (shop.refund, shop.look_up)]
    client = client_for(Simulator(TURN, "Done."), *loops)
    first = await client.complete([HI])
    approvals = {made.digest: True for made in first.deferred}
    second = await client.complete([HI, *first.new_messages], approvals=approvals)
    assert [message.text for message in second.new_messages] == ["refunded", "paid", "Done."]
