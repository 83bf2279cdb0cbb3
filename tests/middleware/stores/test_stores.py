"""What is particular to each store: URLs, secrets, growth, stored formats and failures."""

import asyncio
import math
import pickle
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
from contextlib import closing

import pytest
import redis

from stackllm import StoreUnavailableError
from stackllm.middleware import (
    Budget,
    Cache,
    Entry,
    MemoryStore,
    RateLimit,
    RedisStore,
    SQLiteStore,
)
from stackllm.testing import Simulator
from stackllm_middleware.stores import open_store
from tests.middleware.stores.redis_server import RedisServer
from tests.middleware.stores.support import client_with

pytest_plugins = ["tests.middleware.stores.fixtures"]

PASSWORD = "hunter2-planted"


def test_a_default_client_imports_no_store_driver():
    code = (
        "import sys, stackllm; stackllm.Client(stackllm.OpenAI('m'));"
        "assert not {'redis', 'sqlite3', 'genai_prices'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_sqlite_url_is_relative_with_three_slashes_and_absolute_with_four(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = str(tmp_path / "a b?.db")
    assert open_store("sqlite:///a b?.db\n").path == expected
    assert open_store(f"sqlite:///{expected}").path == expected


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        (f"postgres://me:{PASSWORD}@127.0.0.1", "starts with sqlite:///"),
        ("", "starts with sqlite:///"),
        ("sqlite:///:memory:", "needs a file"),
        ("sqlite:///no/such/folder/x.db", "doesn't exist"),
        (f"redis://me:{PASSWORD}/x@127.0.0.1", "percent-encoded"),
        (f"redis://me:1#{PASSWORD}@127.0.0.1", "percent-encoded"),
        (f"redis://me:[{PASSWORD}]@127.0.0.1", "percent-encoded"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        Cache(store=url)
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("store", [{}, MemoryStore, 3])
def test_an_object_that_is_no_store_is_refused(store):
    with pytest.raises(TypeError, match="store must be a URL"):
        RateLimit(store=store)


@pytest.mark.parametrize(
    "url", [f"redis://me:{PASSWORD}@127.0.0.1:1/2", f"redis://127.0.0.1:1/2?password={PASSWORD}"]
)
def test_a_password_shows_in_no_repr_or_explanation(url):
    layers = [RateLimit(store=url), Budget(tokens=1, store=url), Cache(store=url)]
    explanation = client_with(Simulator(), *layers).explain()
    assert explanation.count("RedisStore('redis://127.0.0.1:1/2')") == 3
    assert PASSWORD not in explanation + repr(layers)


async def test_a_password_is_used_and_a_wrong_one_is_never_quoted_or_retried(tmp_path):
    with RedisServer(tmp_path, password=PASSWORD) as server:
        right = pickle.loads(pickle.dumps(RedisStore(server.url)))
        wrong = RedisStore(server.url.replace(PASSWORD, PASSWORD + "x"))
        assert await right.get("k", 0) is None
        with pytest.raises(StoreUnavailableError, match="password") as caught:
            await wrong.get("k", 0)
        await right.aclose()
        await wrong.aclose()
    assert not caught.value.retryable
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_redis_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis.asyncio.connection", None)
    with pytest.raises(ImportError, match=r"stackllm\[redis\]"):
        RedisStore("redis://127.0.0.1:1")


async def test_memory_drops_the_least_recently_used_values_past_its_size():
    store = MemoryStore(max_bytes=35_000)
    for key in "abc":
        await store.put(key, bytes(10_000), math.inf, 0)
    await store.get("a", 0)
    await store.put("d", bytes(10_000), math.inf, 0)
    await store.put("too large", bytes(40_000), math.inf, 0)
    assert [key for key in [*"abcd", "too large"] if await store.get(key, 0)] == [*"acd"]


async def test_memory_forgets_tenants_that_have_gone_quiet():
    store = MemoryStore()
    tracemalloc.start()
    try:
        for n in range(10_000):
            await store.reserve([Entry(f"t{n}", "a", 1, n + 60)], {f"t{n}": 1, f"hold{n}": 0}, n)
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert size < 1_000_000


async def test_sqlite_deletes_what_has_expired(tmp_path):
    store = SQLiteStore(tmp_path / "s.db")
    for now in (0, 100):
        await store.write([Entry(f"m{now}", "a", 1, now + 60)], now)
        await store.put(f"k{now}", b"v", now + 60, now)
    await store.aclose()
    with closing(sqlite3.connect(store.path)) as db:
        assert db.execute("SELECT meter FROM stackllm_v1_entries").fetchall() == [("m100",)]
        assert db.execute("SELECT key FROM stackllm_v1_values").fetchall() == [("k100",)]


async def test_sqlite_opens_a_version_1_file(tmp_path):
    with closing(sqlite3.connect(tmp_path / "s.db")) as db:
        db.executescript("""
            CREATE TABLE stackllm_v1_entries (meter TEXT NOT NULL, id TEXT NOT NULL,
                amount INTEGER NOT NULL, expires REAL NOT NULL, kind TEXT NOT NULL, since REAL,
                PRIMARY KEY (meter, id)) WITHOUT ROWID;
            CREATE TABLE stackllm_v1_values (key TEXT PRIMARY KEY, value BLOB, expires REAL);
            INSERT INTO stackllm_v1_entries
                VALUES ('budget:tokens:ever:all', 'spent', 40, 9e999, 'settled', NULL);
            INSERT INTO stackllm_v1_values VALUES ('k', x'76', 9e999);
        """)
    budget = Budget(tokens=100, store=SQLiteStore(tmp_path / "s.db"))
    assert await budget.remaining() == {"tokens": 60}
    assert await budget.store.get("k", 0) == b"v"
    await budget.aclose()


async def test_redis_reads_version_1_keys(redis_server):
    meter = "stackllm:v1:budget:tokens:ever:f46106cd3936fee667f65dd19a81deef"
    with redis.Redis.from_url(redis_server.url) as raw:
        raw.zadd(f"{meter}:expiry", {"spent": math.inf})
        raw.hset(f"{meter}:amounts", mapping={"spent": "settled 40", "=settled": 40})
        raw.set("stackllm:v1:k", b"inf v")
    budget = Budget(tokens=100, key=lambda request: "acme", store=redis_server.url)
    assert await budget.remaining("acme") == {"tokens": 60}
    assert await budget.store.get("k", 0) == b"v"
    await budget.aclose()


async def test_sqlite_leaves_a_file_of_another_kind_as_it_was(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes\n" * 100)
    store = SQLiteStore(path)
    with pytest.raises(StoreUnavailableError, match=r"notes\.txt.*not a database"):
        await store.get("k", 0)
    await store.aclose()
    assert path.read_text() == "my notes\n" * 100


async def test_a_locked_sqlite_file_is_waited_for_off_the_loop_and_not_for_ever(tmp_path):
    patient, hasty = SQLiteStore(tmp_path / "s.db"), SQLiteStore(tmp_path / "s.db", timeout=0.05)
    await patient.get("k", 0)
    with closing(sqlite3.connect(patient.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(patient.put("k", b"v", 1, 0))
        with pytest.raises(StoreUnavailableError, match="locked"):
            await hasty.put("k", b"w", 1, 0)
        assert not waiting.done()
    await waiting
    assert await hasty.get("k", 0) == b"v"
    await patient.aclose()
    await hasty.aclose()


async def test_redis_keys_expire_unless_their_contents_never_do(redis_server):
    store = RedisStore(redis_server.url, prefix="app")
    await store.write([Entry("m", "a", 1, 60), Entry("gone", "a", 1, 60)], 0)
    await store.write([Entry("gone", "a", 0, 60), Entry("kept", "a", 1, 30, "open")], 0)
    await store.write([Entry("kept", "a", 1, math.inf, "spent")], 0)
    await store.put("k", b"v", 5, 0)
    await store.aclose()
    with redis.Redis.from_url(redis_server.url, decode_responses=True) as raw:
        expires = {key: raw.ttl(key) > 0 for key in raw.scan_iter()}
    assert expires == {
        "app:v1:m:expiry": True,
        "app:v1:m:amounts": True,
        "app:v1:kept:expiry": False,
        "app:v1:kept:amounts": False,
        "app:v1:counted:kept:a": True,
        "app:v1:k": True,
    }


@pytest.mark.parametrize("lost", ["expiry", "amounts"])
async def test_a_redis_meter_that_lost_a_key_starts_afresh(redis_server, lost):
    store = RedisStore(redis_server.url)
    await store.write([Entry("m", "a", 1, 60)], 0)
    with redis.Redis.from_url(redis_server.url) as raw:
        raw.delete(f"stackllm:v1:m:{lost}")
    assert await store.reserve([Entry("m", "b", 1, 60)], {"m": 1}, 0) == []
    await store.aclose()


async def test_the_first_commands_after_a_redis_restart_succeed(redis_server):
    store = RedisStore(redis_server.url)
    for _ in range(2):
        tries = [store.reserve([Entry("m", str(n), 1, 60)], {"m": 20}, 0) for n in range(20)]
        assert await asyncio.gather(*tries) == [[]] * 20
        redis_server.restart()
    await store.aclose()


async def test_a_hung_redis_costs_one_timeout_and_not_one_for_each_command(redis_server):
    store = RedisStore(redis_server.url, timeout=0.2)
    redis_server.process.send_signal(signal.SIGSTOP)
    start = time.monotonic()
    for _ in range(50):
        with pytest.raises(StoreUnavailableError, match=r"no answer within 0\.2 s"):
            await store.get("k", 0)
    assert time.monotonic() - start < 5
    await store.aclose()


async def test_a_hung_redis_costs_one_timeout_for_all_the_stores_on_its_url(redis_server):
    first, second = (RedisStore(redis_server.url, timeout=1) for _ in "ab")
    redis_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreUnavailableError):
        await first.get("k", 0)
    waiting = asyncio.create_task(second.get("k", 0))
    await asyncio.sleep(0.5)
    assert isinstance(waiting.exception(), StoreUnavailableError)
    redis_server.process.send_signal(signal.SIGCONT)
    await first.aclose()


@pytest.mark.parametrize("pattern", ["s.db", "s.db*"])
async def test_a_deleted_sqlite_file_is_noticed_and_its_successor_shared(tmp_path, caplog, pattern):
    old, new = SQLiteStore(tmp_path / "s.db"), SQLiteStore(tmp_path / "s.db", timeout=9)
    await old.write([Entry("m", "a", 1, 60)], 0)
    for path in list(tmp_path.glob(pattern)):
        path.unlink()
    await new.write([Entry("m", "b", 2, 60)], 0)
    await old.write([Entry("m", "c", 4, 60)], 0)
    assert await new.reserve([], {"m": 0}, 0) == [("m", 6, 60)]
    assert "deleted or replaced" in caplog.text
    await old.aclose()
    await new.aclose()


async def test_sqlite_totals_follow_the_writes_of_an_earlier_release(tmp_path):
    store = SQLiteStore(tmp_path / "s.db")
    await store.write([Entry("m", "a", 9, 60, "open"), Entry("m", "b", 1, 60, "spent")], 0)
    with closing(sqlite3.connect(store.path)) as db:
        db.executescript("""
            REPLACE INTO stackllm_v1_entries VALUES ('m', 'a', 2, 60, 'settled', NULL);
            INSERT INTO stackllm_v1_entries VALUES ('m', 'spent', 4, 60, 'settled', NULL)
                ON CONFLICT (meter, id) DO UPDATE SET amount = amount + excluded.amount;
        """)
    assert await store.reserve([], {"m": 0}, 0) == [("m", 7, 60)]
    await store.aclose()


def test_a_loop_for_each_job_leaves_no_thread_behind(store_url):
    store, before = open_store(store_url), threading.active_count()
    for job in range(20):
        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(store.write([Entry("m", str(job), 1, 60)], 0))
    assert threading.active_count() <= before + 1
    asyncio.run(store.aclose())
