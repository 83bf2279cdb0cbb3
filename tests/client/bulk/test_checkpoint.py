import contextlib
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

from stackllm import CheckpointError, SyncClient, Tool
from stackllm._jobs import checkpoint
from stackllm.testing import Simulator, forever
from tests.calls import client_for, schema_of

ROWS = {number: f"row {number}" for number in range(40)}


def start(path, model=None, rows=ROWS, **options):
    model = model or Simulator(forever(lambda received: received.text))
    return client_for(model, kind=SyncClient).bulk(rows, checkpoint=path, **options)


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_format_1_is_read_without_asking_again(path):
    """The sample is frozen. If this fails, users' unfinished jobs would pay for every row again."""
    execute(path, Path(__file__).with_name("format_1.sql").read_text("utf-8"))
    rows = {
        1: "Héllo",
        ("shop", 2): {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "Label it."}]}],
            "system": "Be brief.",
            "tools": [Tool(name="find", description="Find.", parameters=schema_of(key="string"))],
            "tool_choice": "auto",
            "response_schema": schema_of(label="string"),
            "config": {"top_k": 3, "temperature": 0.5, "stop_sequences": ["END"]},
        },
    }
    done = dict(start(path, Simulator(), rows))
    assert (done[1].text, done[1].cost) == ("Bonjour.", Decimal("0.25"))
    assert done["shop", 2].parsed == {"label": "spam"}


def test_a_checkpoint_in_use_is_refused_and_its_job_goes_on(path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_LOCK_WAIT_SECONDS", 0)
    for _ in ["a new file", "a finished one"]:
        first = start(path)
        next(first)
        with pytest.raises(CheckpointError, match="in use by another job"):
            next(start(path))
        assert len(list(first)) == len(ROWS) - 1


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("id,text\n" * 100),
        lambda path: path.write_text("x"),
        lambda path: execute(path, "CREATE TABLE replies (id, request, response)"),
        lambda path: execute(path, "PRAGMA journal_mode = WAL; CREATE TABLE orders (id)"),
    ],
    ids=["text", "one byte", "database", "database in WAL mode"],
)
def test_a_file_that_isnt_ours_is_left_as_it_is(make, path):
    make(path)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=r"job\.db' isn't a stackllm checkpoint"):
        next(start(path, Simulator()))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_newer_format_is_refused(path):
    list(start(path))
    execute(path, "PRAGMA user_version = 3")
    with pytest.raises(CheckpointError, match=r"format version 3.*upgrade stackllm"):
        next(start(path))


def test_a_truncated_file_is_called_damaged(path):
    list(start(path))
    os.truncate(path, 8192)
    with pytest.raises(CheckpointError, match="is damaged"):
        list(start(path, Simulator()))


@pytest.mark.parametrize("name", ["missing/job.db", "."])
def test_a_path_that_cant_be_a_file_is_named(name, tmp_path):
    with pytest.raises(CheckpointError, match="existing, writable folder"):
        next(start(tmp_path / name))


def test_a_file_deleted_under_the_job_is_noticed(path):
    job = start(path, concurrency=1)
    next(job)
    path.unlink()
    with pytest.raises(CheckpointError, match="deleted or replaced"):
        list(job)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_keeps_what_was_yielded_and_hands_over_the_rest(path):
    model, done = Simulator(forever("Hello.")), {}
    with files_limited_to(100_000), pytest.raises(CheckpointError, match="full") as caught:
        done.update(start(path, model, concurrency=4))
    assert 0 < len(done) < len(model.calls) < len(ROWS)
    assert {*done, *caught.value.unsaved} == set(range(len(model.calls)))
    later = Simulator(forever("Hello."))
    assert len(dict(start(path, later))) == len(ROWS)
    assert len(later.calls) == len(ROWS) - len(done)


# Each run is a forked child, which costs less than an interpreter. It logs every row that the model
# is asked for and every row that is yielded, and is killed from outside at the nth line of the log.
KILLED_RUNS = """
import asyncio, os, random, signal, sys
from stackllm import Client, OpenAI, SyncClient
from stackllm.testing import Simulator, forever

async def reply(received):
    os.write(log, f"asked {received.text}\\n".encode())
    await asyncio.sleep(random.random() / 500)
    return received.text

async def run_async(client):
    async for id, _ in client.bulk(rows, **options):
        os.write(log, f"yielded {id}\\n".encode())

provider = OpenAI("m", transport=Simulator(forever(reply)))
log = os.open(os.devnull, os.O_WRONLY)
asyncio.run(Client(provider).complete("warm up"))
rows = {number: str(number) for number in range(200)}
options = {"checkpoint": sys.argv[1], "concurrency": 4}
for run, last_line in enumerate([1, 9, 40, 80, 120, 160, None]):
    reader, log = os.pipe()
    if (pid := os.fork()) == 0:
        if run % 2:
            asyncio.run(run_async(Client(provider)))
        else:
            for id, _ in SyncClient(provider).bulk(rows, **options):
                os.write(log, f"yielded {id}\\n".encode())
        os._exit(0)
    os.close(log)
    with open(reader) as lines:
        for number, line in enumerate(lines, 1):
            print(run, line, end="", flush=True)
            if number == last_line:
                os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
"""


def test_each_kill_costs_at_most_concurrency_rows_and_none_that_was_yielded(path):
    output = subprocess.check_output([sys.executable, "-c", KILLED_RUNS, path], text=True)
    last_asked_in, yielded, lost_by_run = {}, set(), Counter()
    for run, what, row in map(str.split, output.splitlines()):
        if what == "yielded":
            yielded.add(row)
            continue
        assert row not in yielded
        if row in last_asked_in:
            lost_by_run[last_asked_in[row]] += 1
        last_asked_in[row] = run
    assert len(yielded) == 200
    assert 0 < max(lost_by_run.values()) <= 4


FORK_THEN_KILL = """
import os, signal, sys
from stackllm import OpenAI, SyncClient
from stackllm.testing import Simulator, forever

client = SyncClient(OpenAI("m", transport=Simulator(forever("Hello."))))
for id, _ in client.bulk(enumerate(["Hi"] * 40), checkpoint=sys.argv[1], concurrency=1):
    if id == 0:
        os.waitpid(os.fork() or sys.exit(), 0)
    if id == 29:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_forked_child_that_exits_leaves_the_parents_checkpoint_alone(path):
    ended = subprocess.run([sys.executable, "-c", FORK_THEN_KILL, path], timeout=60)
    assert ended.returncode == -signal.SIGKILL
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT count(*) FROM replies").fetchone()[0] >= 30


def test_the_lock_outlasts_a_copy_of_the_file(path):
    second = (
        "import sys, stackllm._jobs.checkpoint as c, asyncio, pathlib; c._LOCK_WAIT_SECONDS = 0;"
        "asyncio.run(c.Checkpoint.open(pathlib.Path(sys.argv[1])))"
    )
    next(job := start(path))
    shutil.copytree(path.parent, path.parent / "backup", ignore=lambda *_: ["backup"])
    other = subprocess.run([sys.executable, "-c", second, path], capture_output=True, text=True)
    assert "in use by another job" in other.stderr
    assert len(list(job)) == len(ROWS) - 1
    assert len(list(start(path.parent / "backup" / path.name))) == len(ROWS)
