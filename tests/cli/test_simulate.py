import codecs
import signal
import socket

import pytest

from stackllm import Anthropic, Gemini, OpenAI, SyncClient, UnavailableError
from stackllm.cli._script import parse_script
from stackllm.testing import answer, call, disconnect, fail, refuse, say, think
from tests.cli.shell import HOSTILE, started


def exported(process):
    lines = [process.stdout.readline().decode().split() for _ in range(3)]
    return dict(assignment.split("=") for _, assignment in lines)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_with_no_arguments_it_answers_any_vendors_client(monkeypatch, stop):
    with started("simulate") as process:
        for name, url in exported(process).items():
            monkeypatch.setenv(name, url)
        for vendor in (Anthropic, OpenAI, Gemini):
            assert vendor("any").base_url.startswith("http://127.0.0.1:")
            with SyncClient(vendor("any")) as client:
                assert HOSTILE in client.complete(HOSTILE, max_tokens=99).text
        process.send_signal(stop)
        assert process.wait(30) == 0
        _, *log = process.stderr.read().decode().splitlines()
    assert [line.split()[1] for line in log] == ["anthropic:any", "openai:any", "gemini:any"]
    assert "".join(log).isprintable()


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_a_script_with_any_line_ends_plays_in_order_and_starts_again(tmp_path, line_end):
    script = tmp_path / "script.txt"
    lines = [b"fail 529 Busy", b"", b"# now it works", b"think Hm.", b""]
    script.write_bytes(codecs.BOM_UTF8 + line_end.join(lines))
    with started("simulate", "--script", script, "+ say Hello.") as process:
        provider = Anthropic("m", base_url=exported(process)["ANTHROPIC_BASE_URL"])
        with SyncClient(provider, layers=[], config={"max_tokens": 99}) as client:
            for _ in range(2):
                with pytest.raises(UnavailableError, match="Busy"):
                    client.complete("Hi")
                response = client.complete("Hi")
                assert (response.reasoning, response.text) == ("Hm.", "Hello.")


def test_each_verb_is_the_step_of_its_name():
    lines = [
        "  Say  It is 18. ",
        "think Hm.",
        '+call weather {"city": "Paris"}',
        "+ call now",
        'answer {"n": 1}',
        "answer [1]",
        "refuse",
        "refuse No.",
        "fail 429",
        "disconnect",
    ]
    assert parse_script(("here", line) for line in lines) == [
        say("It is 18."),
        think("Hm.") + call("weather", city="Paris") + call("now"),
        answer({"n": 1}),
        answer([1]),
        refuse(),
        refuse("No."),
        fail(429),
        disconnect(),
    ]


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        (["Hello there"], "step 1, 'Hello there': a step starts with one of say,"),
        (["say Hi", "fail soon"], "step 2, 'fail soon': fail needs an HTTP status"),
        (["fail 200"], "from 400 to 599"),
        (["call"], "needs a tool's name"),
        (["call weather {city: Paris}"], "its JSON is invalid"),
        (["call f [1]"], "must be an object"),
        (["+ say Hi"], "no step before it"),
        (["fail 529", "+ say Hi"], "a step of its own"),
        (["# nothing"], "has no steps"),
    ],
)
def test_a_bad_step_is_named_with_its_fault(run, steps, problem):
    assert problem in run("simulate", *steps).error_line


def test_a_bad_line_in_a_file_is_named_by_its_number(run, tmp_path):
    (tmp_path / "script.txt").write_text("say Hi\n\nshout Hi\n")
    assert "script.txt, line 3" in run("simulate", "--script", tmp_path / "script.txt").error_line


def test_a_port_in_use_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"can't listen on port {port}" in run("simulate", "--port", port).error_line
