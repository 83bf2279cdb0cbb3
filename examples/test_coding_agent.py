"""The coding agent, interrupted or killed at random moments and resumed from its session file."""

import asyncio
import io
import os
import random
import runpy
import sys
from collections import Counter
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from stackllm import Anthropic
from stackllm.testing import Simulator, call, forever, say, serve

PROGRAM = str(Path(__file__).with_name("coding_agent.py"))
example = SimpleNamespace(**runpy.run_path(PROGRAM))
STEPS = 24
PRICE = (Decimal(5) * 100 + Decimal(25) * 10) / 1_000_000  # of each request below


def step(number):
    return [
        call("write", path=f"part{number}.py", text=f"N = {number}\n" + "# padding\n" * 60),
        call("explore", task=f"What is in part{number - 1}.py?"),
        call("check_syntax"),
    ][number % 3] + say(f"Step {number}")


def model(received):
    """Takes each step in turn, and repeats one only if it is told that it was interrupted."""
    turns = [message for message in received.messages if message.role == "assistant"]
    if not received.tools:
        return say("Some parts are written.")
    if len(received.tools) == 1:
        return say("A constant.") if turns else call("read", path="part0.py")
    if not turns:
        return step(0)
    result = [message for message in received.messages if message.role == "tool"][-1]
    number = int(turns[-1].text.split()[-1]) + (not result.is_error)
    return step(number) if number < STEPS else say("Done.")


@pytest.mark.parametrize("seed", range(2))
async def test_no_finished_tool_runs_again_and_the_cost_is_the_bill(tmp_path, monkeypatch, seed):
    writes, write_text = Counter(), Path.write_text

    def counted(path, *arguments):
        writes[path.name] += 1
        return write_text(path, *arguments)

    monkeypatch.setattr(Path, "write_text", counted)
    chance, cost, kills, seen = random.Random(seed), Decimal(0), 0, []
    simulator = Simulator(forever(lambda received: model(received).with_usage(100, 10)))

    def whole_reply(request):  # a reply that is cut has no usage, so it is charged an estimate
        response = simulator.handle_request(request)
        return httpx.Response(200, headers=response.headers, content=response.read())

    provider = Anthropic("claude-opus-4-6", transport=httpx.MockTransport(whole_reply))
    messages = example.history(tmp_path, "Write the parts.")
    async with example.build(tmp_path, provider, window=2000) as agent:
        while messages[-1].role != "assistant":
            async with agent.stream(messages) as stream:
                if kills == 2:
                    stream.send("Use tabs.")
                async for event in stream:
                    seen.append(event)
                    if event.type == "steered":
                        kills += 1
                    # A file's text comes in so many pieces that its turn would seldom survive.
                    risk = 0.001 if event.type == "tool_call_delta" else 0.06
                    if kills != 2 and chance.random() < risk:
                        kills += 1
                        await asyncio.sleep(chance.choice([0, 0.001, 0.003]))
                        break
            cost += stream.total_cost
            messages = example.history(tmp_path)

    turns = {m.tool_calls[0].id: m.text for m in messages if getattr(m, "tool_calls", ())}
    results = [message for message in messages if message.role == "tool"]
    finished = Counter(turns[result.tool_call_id] for result in results if not result.is_error)
    assert finished == {f"Step {number}": 1 for number in range(STEPS)}
    assert all(event.result in results for event in seen if event.type == "tool_result")
    assert cost == PRICE * len(simulator.requests)
    interrupted = Counter(turns[result.tool_call_id] for result in results if result.is_error)
    assert interrupted
    for number in range(0, STEPS, 3):
        assert 1 <= writes[f"part{number}.py"] <= 1 + interrupted[f"Step {number}"]
    assert {"steered", "compacted", "tool_event"} <= {event.type for event in seen}
    last = [message.text for message in simulator.calls[-1].messages]
    assert "Write the parts." in "".join(last)
    assert "Use tabs." in "".join(last)


async def test_a_killed_process_resumes_from_its_file_and_ends_cleanly(tmp_path):
    chance, simulator = random.Random(0), Simulator(forever(model))

    async def run(*task, steps):
        """Run the program, and kill it soon after it has announced that many tool calls."""
        environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "simulated"}
        pipes = dict.fromkeys(["stdin", "stdout"], asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-u", PROGRAM, tmp_path, *task, env=environment, **pipes
        )
        async for line in process.stdout:
            if (steps := steps - line.startswith(b"[")) == 0:
                await asyncio.sleep(chance.uniform(0, 0.01))
                process.kill()
                break
        await process.communicate()
        return process.returncode

    with serve(simulator) as url:
        assert await run("Write the parts.", steps=chance.randrange(5, 12)) != 0
        before = example.history(tmp_path)
        assert await run(steps=-1) == 0
    after = example.history(tmp_path)
    assert 1 < len(before) < len(after)
    assert after[: len(before)] == before
    finished = [
        m.text for m, result in pairwise(after) if result.role == "tool" and not result.is_error
    ]
    assert finished == [f"Step {number}" for number in range(STEPS)]


async def test_it_runs_as_a_program_and_stays_in_its_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "simulated")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    with Simulator(call("write", path="../escape.py", text=""), "Done.").patch():
        await example.main(tmp_path / ".", "Try it.")
    assert example.history(tmp_path)[2].text == "../escape.py is outside the project."
    assert "Done.\nCost: $0.0" in capsys.readouterr().out
