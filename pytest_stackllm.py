"""stackllm's pytest fixtures.

This module stands outside the package, and imports it only inside a fixture: pytest loads every
plugin at each start, and importing anything under `stackllm` loads pydantic.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    from stackllm.testing import Cassette, Simulator

_PASSED = pytest.StashKey[bool]()
_MAX_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("stackllm").addoption(
        "--cassettes",
        choices=("replay", "once", "record"),
        default="replay",
        help="what the cassette fixture does: replay (the default; never uses the network), "
        "record the missing ones once, or record all anew",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    item.stash[_PASSED] = True


@pytest.fixture
def simulator(request: pytest.FixtureRequest) -> Iterator[Simulator]:
    """An empty Simulator: `simulator.add(say("Hi."))`. The test must use its script exactly."""
    from stackllm.testing import Simulator

    made = Simulator()
    yield made
    if request.node.stash.get(_PASSED, False):  # a failed test has its own report already
        if made.script_error:
            pytest.fail(f"the test passed, but swallowed this: {made.script_error}", False)
        if made.remaining:
            pytest.fail(f"the test passed with {made.remaining} scripted step(s) unused", False)


@pytest.fixture
def cassette(request: pytest.FixtureRequest) -> Iterator[Cassette]:
    """A Cassette at cassettes/MODULE/TEST.json beside the test's file. See --cassettes."""
    from stackllm.testing import Cassette

    made = Cassette(_cassette_path(request), mode=request.config.getoption("--cassettes"))
    yield made
    passed = request.node.stash.get(_PASSED, False)
    made.finish(passed=passed)
    if passed and made.mismatch:
        pytest.fail(f"the test passed, but swallowed this: {made.mismatch}", False)


@pytest.fixture
def spans() -> Iterator[list[ReadableSpan]]:
    """The OpenTelemetry spans that have ended during the test, in that order."""
    from stackllm.testing import capture_spans

    with capture_spans() as captured:
        yield captured


def _cassette_path(request: pytest.FixtureRequest) -> Path:
    classes = [node.name for node in request.node.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, request.node.name])
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:_MAX_NAME]
    if safe != name:  # two parameters may differ only in what was replaced
        safe += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return request.path.parent / "cassettes" / request.path.stem / f"{safe}.json"
