"""The short form of benchmarks/soak.py, which does the checking."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.amounts import slow

CALLS = 400
needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")


@pytest.mark.parametrize(
    "options",
    [
        "--transport default",
        "--transport fast --store sqlite --processes 2",
        pytest.param("--store redis --restart-redis --kill-holder", marks=needs_redis),
    ],
)
@slow
def test_every_call_gets_its_own_answer_or_a_typed_error_and_nothing_is_left(options):
    size = ["--calls", str(CALLS), "--concurrency", "40"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", *size, *options.split()],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    summary = json.loads(done.stdout)
    outcomes = summary["outcomes"]
    assert summary["left"] == {"sockets": 0, "tasks": 0, "spans": 0, "reservations": 0}
    assert sum(outcomes.values()) == CALLS
    assert outcomes["answered"] > CALLS * 0.7
    assert outcomes.keys() >= {"cancelled", "IncompleteStreamError", "InvalidResponseError"}
