"""One suite for all three stores."""

import asyncio
import math
import random

import pytest

from stackllm.middleware import Entry, MemoryStore, Shortfall, Ticket
from tests.amounts import amount

pytest_plugins = ["tests.middleware.stores.fixtures"]

NOW = 1_767_225_600.123456


async def used(store, meter="m", now=NOW):
    [shortfall] = await store.reserve([], {meter: -1}, now)
    return shortfall.used


def entry(id, amount, seconds=60, kind="settled", meter="m"):
    return Entry(meter, id, amount, NOW + seconds, kind)


async def test_a_meter_fills_exactly_to_its_limit(any_store):
    assert await any_store.reserve([entry("a", 6)], {"m": 10}, NOW) == []
    assert await any_store.reserve([entry("b", 4)], {"m": 10}, NOW) == []
    assert await any_store.reserve([entry("c", 1)], {"m": 10}, NOW) == [("m", 10, NOW + 60)]


async def test_a_refusal_writes_to_no_meter(any_store):
    entries = [entry("a", 1), entry("a", 3, meter="n"), entry("b", 3, meter="n")]
    [shortfall] = await any_store.reserve(entries, {"m": 5, "n": 5}, NOW)
    assert shortfall.meter == "n"
    assert (await used(any_store, "m"), await used(any_store, "n")) == (0, 0)


async def test_a_refusal_says_when_enough_will_have_expired(any_store):
    await any_store.write([entry(f"e{n}", 1, seconds=100 - n) for n in range(100)], NOW)
    refusal = await any_store.reserve([entry("new", 40)], {"m": 100}, NOW)
    assert refusal == [Shortfall("m", 100, NOW + 40)]
    assert await any_store.reserve([entry("new", 40)], {"m": 100}, NOW + 40) == []


async def test_open_entries_fill_a_meter_but_may_go_at_any_time(any_store):
    await any_store.write([entry("a", 5, 10, "open"), entry("b", 5, 20)], NOW)
    assert await any_store.reserve([entry("c", 5)], {"m": 10}, NOW) == [("m", 10, NOW)]
    assert await any_store.reserve([entry("c", 6)], {"m": 10}, NOW) == [("m", 10, NOW + 20)]


async def test_a_write_replaces_an_entry_and_zero_deletes_it(any_store):
    await any_store.write([entry("a", 9, kind="open"), entry("b", 2)], NOW)
    await any_store.write([entry("a", 3, 90)], NOW)
    assert await used(any_store) == 5
    await any_store.write([entry("b", 0), entry("never written", 0)], NOW)
    assert await used(any_store, now=NOW + 89) == 3
    assert await used(any_store, now=NOW + 90) == 0


async def test_a_repeated_reservation_counts_once(any_store):
    for _ in range(2):
        assert await any_store.reserve([entry("a", 10)], {"m": 10}, NOW) == []
    assert await used(any_store) == 10


async def test_spending_replaces_a_reservation_and_adds_up_exactly(any_store):
    large = 4_000_000_000_000_001
    await any_store.write([entry("a", 50, kind="open")], NOW)
    await any_store.write([entry("a", large, math.inf, "spent")], NOW)
    await any_store.write([entry("b", large, math.inf, "spent")], NOW)
    refusal = await any_store.reserve([entry("c", 1)], {"m": 2 * large}, NOW + 1e9)
    assert refusal == [("m", 2 * large, math.inf)]


@pytest.mark.parametrize("unopened_store", ["sqlite", "redis"], indirect=True)
async def test_a_store_that_can_fail_counts_repeated_spending_once(any_store):
    for _ in range(2):
        await any_store.write([entry("a", 7, kind="spent")], NOW)
    assert await used(any_store) == 7


async def test_a_later_ticket_takes_only_the_room_that_earlier_ones_leave(any_store):
    early, late = Ticket(NOW - 2, NOW + 3), Ticket(NOW - 1, NOW + 3)
    await any_store.write([entry("running", 5, kind="open")], NOW)
    assert await any_store.reserve([entry("big", 8)], {"m": 10}, NOW, early)
    assert await any_store.reserve([entry("small", 3)], {"m": 10}, NOW, late) == [("m", 5, NOW)]
    await any_store.write([entry("running", 0)], NOW)
    assert await any_store.reserve([entry("small", 3)], {"m": 10}, NOW, late)
    assert await any_store.reserve([entry("tiny", 2)], {"m": 10}, NOW, late) == []
    assert await any_store.reserve([entry("big", 8)], {"m": 10}, NOW, early) == []


@pytest.mark.parametrize("how", ["withdrawn", "lapsed"])
async def test_a_ticket_that_is_gone_holds_nobody_up(any_store, how):
    await any_store.write([entry("running", 5, kind="open")], NOW)
    assert await any_store.reserve([entry("big", 8)], {"m": 10}, NOW, Ticket(NOW - 1, NOW + 3))
    if how == "withdrawn":
        await any_store.write([entry("big", 0)], NOW)
    now = NOW + 3 * (how == "lapsed")
    assert await any_store.reserve([entry("small", 3)], {"m": 10}, now, Ticket(NOW, now + 3)) == []


async def test_reservations_from_many_threads_never_pass_the_limit(any_store):
    async def grab(thread):
        tries = [any_store.reserve([entry(f"{thread}.{n}", 1)], {"m": 50}, NOW) for n in range(40)]
        return (await asyncio.gather(*tries)).count([])

    counts = await asyncio.gather(*(asyncio.to_thread(asyncio.run, grab(n)) for n in range(4)))
    assert sum(counts) == await used(any_store) == 50


async def test_a_value_is_kept_byte_for_byte_until_it_expires(any_store):
    assert await any_store.get("k", NOW) is None
    await any_store.put("k", b"old", math.inf, NOW)
    assert await any_store.get("k", NOW + 1e9) == b"old"
    await any_store.put("k", b" \x00\xff new ", NOW + 5, NOW)
    assert await any_store.get("k", NOW + 4.9) == b" \x00\xff new "
    assert await any_store.get("k", NOW + 5) is None


async def test_a_closed_store_opens_again_with_its_contents(any_store):
    await any_store.write([entry("a", 1)], NOW)
    await any_store.aclose()
    assert await used(any_store) == 1


async def test_closing_lets_commands_under_way_finish(any_store):
    writes = [asyncio.create_task(any_store.write([entry(str(n), 1)], NOW)) for n in range(40)]
    await asyncio.sleep(0)
    await any_store.aclose()
    await asyncio.gather(*writes)
    assert await used(any_store) == 40


@pytest.mark.parametrize("unopened_store", ["sqlite", "redis"], indirect=True)
async def test_shared_stores_answer_as_memory_does_on_random_traffic(any_store):
    model, dice, now, written = MemoryStore(), random.Random(4), NOW, []
    for step in range(amount(in_ci=600, otherwise=150)):
        now += dice.random()
        fresh = [
            Entry(m, str(step), dice.randrange(9), now + dice.uniform(1, 20), kind)
            for m, kind in (("a", dice.choice(["open", "settled"])), ("b", "open"))
        ]
        if written and dice.random() < 0.4:
            change = {"amount": dice.randrange(5), "kind": dice.choice(["settled", "spent"])}
            settled = [e._replace(**change) for e in written.pop(dice.randrange(len(written)))]
            await model.write(settled, now)
            await any_store.write(settled, now)
        ticket = dice.choice([None, Ticket(now - dice.uniform(0, 5), now + 3)])
        arguments = (fresh, {"a": 30, "b": 40}, now, ticket)
        assert await any_store.reserve(*arguments) == await model.reserve(*arguments)
        written = [*written[-5:], fresh]
