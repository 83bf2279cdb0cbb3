from importlib.metadata import version

import pytest

from stackllm.testing import Simulator


@pytest.mark.parametrize("command", ["ask", "ready", "demo", "simulate"])
def test_every_command_has_help_and_is_listed(run, command):
    result = run(command, "--help")
    assert result.status == 0
    assert result.out.startswith(f"Usage: stackllm {command}")
    assert f"  {command} " in run().out


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("fly", "fly"),
        ("ask Hi", "--model"),
        ("ask -m claude --dry-run Hi", "'claude' isn't anthropic:NAME"),
        ("ask -m openai: --dry-run Hi", "isn't anthropic:NAME"),
        ("ask -m openai:m --dry-run", "give one, or pipe text in"),
        ("ask -m openai:m --dry-run --max-tokens 0 Hi", "--max-tokens"),
        ("ask -m openai:m --dry-run --strategy tool Hi", "only with --schema"),
        ("ask -m openai:m --dry-run --trace Hi", "nothing to trace"),
        ("ask -m openai:m --dry-run --\x1b[2J[/x]", "[/x]"),
        ("demo --base-url anything", "needs --model"),
    ],
)
def test_a_wrong_command_line_is_one_line_and_status_2(run, line, problem):
    result = run(*line.split())
    assert (result.status, result.out) == (2, "")
    assert problem in result.error_line
    assert result.error_line.endswith("--help)")


def test_standard_input_that_isnt_text_is_refused(run, model):
    assert "isn't UTF-8" in run("ask", *model(), "Hi", stdin=b"\x89PNG").error_line


@pytest.mark.parametrize("vendor", ["anthropic", "openai", "gemini"])
def test_ready_succeeds_only_if_the_model_is_there(run, model, vendor):
    result = run("ready", *model(vendor=vendor, simulator=Simulator(models=["m"])))
    assert result.status == 0
    assert result.out.startswith(f"{vendor}:m is ready at http://127.0.0.1:")

    result = run("ready", *model(vendor=vendor, simulator=Simulator(models=["other"])))
    assert (result.status, result.out) == (1, "")
    assert "model" in result.error_line


def test_version(run):
    assert run("--version") == (0, f"stackllm {version('stackllm')}\n", "")
