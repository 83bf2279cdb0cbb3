import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from stackllm.testing import call, say
from tests.cli.shell import HOSTILE, SHOWN

ROOT = Path(__file__).parents[2]


def test_the_demo_needs_no_network_and_reads_no_key(run, monkeypatch):
    # Either would be an error if it were read.
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not a key")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "not a URL")
    monkeypatch.setenv("STACKLLM_MODEL", "not a model")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    result = run("demo")

    assert (result.status, result.err) == (0, "")
    heading, conversation, waterfall = result.out.split("\n\n")
    assert "simulated" in heading
    speakers = [line[:10].strip() for line in conversation.splitlines()]
    assert speakers == ["user", "thinking", "tool call", "result", "assistant"]
    assert [line[:27].strip() for line in waterfall.splitlines()] == [
        "stackllm.call",
        "├─ chat simulated",
        "├─ retry",
        "├─ chat simulated",
        "├─ execute_tool get_weather",
        "└─ chat simulated",
    ]
    assert "529 provider_unavailable" in waterfall.splitlines()[1]


def test_a_real_models_text_and_arguments_are_shown_as_text(run, model):
    result = run("demo", *model(call("get_weather", city=HOSTILE), say(HOSTILE)))
    assert f"assistant  {SHOWN}\n" in result.out
    assert '{"city": "[red]a[/] [/oops] :smile: \\u001b[2J' in result.out
    assert result.out.replace("\n", "").isprintable()


def test_the_conversation_wraps_beside_its_speakers(run, model, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    result = run("demo", *model(say("It is warm and sunny in Paris.\nEnjoy.")))
    assert (
        "assistant  It is warm and\n           sunny in Paris.\n           Enjoy.\n" in result.out
    )


@pytest.mark.skipif("STACKLLM_LIVE_URL" not in os.environ, reason="needs STACKLLM_LIVE_URL")
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("vendor", "path"), [("anthropic", ""), ("openai", "/v1")])
def test_the_demo_completes_its_tool_loop_on_a_real_model(run, vendor, path):
    url = os.environ["STACKLLM_LIVE_URL"].rstrip("/") + path
    result = run("demo", "--model", f"{vendor}:smollm2", "--base-url", url)

    assert (result.status, result.err) == (0, "")
    assert re.search(r"^tool call +get_weather .*Paris", result.out, re.MULTILINE)
    assert re.search(r"^assistant .*18", result.out, re.MULTILINE)
    assert "execute_tool get_weather" in result.out


def words_in(svg):
    """Less the timings, which differ from run to run."""
    texts = ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")
    return re.sub(r"[\d.]+ m?s\b", "", " ".join(text.text for text in texts))


def test_the_picture_shows_todays_demo_and_loads_nothing(tmp_path):
    picture = tmp_path / "demo.svg"
    subprocess.run([sys.executable, ROOT / "scripts/draw_demo.py", picture], check=True)

    assert "529 provider_unavailable" in words_in(picture)
    assert words_in(picture) == words_in(ROOT / "docs/demo.svg"), "run scripts/draw_demo.py"
    assert not re.search(r"href|url\(|@import", picture.read_text(encoding="utf-8"))
