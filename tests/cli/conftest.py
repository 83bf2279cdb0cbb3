import sys
from contextlib import ExitStack

import pytest

from stackllm.cli import main
from stackllm.testing import Simulator, serve
from tests.cli.shell import Result


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("STACKLLM_MODEL", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TERM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "120")


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    def run(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            return Result(main([*map(str, arguments)]), *capsys.readouterr())

    return run


@pytest.fixture
def model():
    """Serves a script, and gives the options that point a command at it."""
    with ExitStack() as servers:

        def model(*steps, vendor="anthropic", simulator=None):
            model.simulator = simulator or Simulator(*steps)
            url = servers.enter_context(serve(model.simulator))
            return "-m", f"{vendor}:m", "--base-url", url + ("/v1" if vendor == "openai" else "")

        yield model
