import json
import sys

import pytest

POLICY = """
from stackllm import Anthropic, Client, SyncClient
from stackllm.middleware import default_layers, map_text
from stackllm.testing import Simulator, forever

async def shout(request, call_next):
    return await map_text(request, call_next, str.upper)

model = Simulator(forever("hello"))
options = {"layers": default_layers().add(shout), "config": {"max_tokens": 77}}
client = Client(Anthropic("claude-opus-4-6", transport=model), **options)
sync = SyncClient(client.provider, **options)
"""


@pytest.fixture(autouse=True)
def policy(tmp_path, monkeypatch):
    (tmp_path / "policy.py").write_text(POLICY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("policy", None)


@pytest.mark.parametrize("name", ["policy:client", "policy:sync"])
def test_ask_uses_the_clients_layers_and_config(run, name, monkeypatch):
    monkeypatch.setenv("STACKLLM_MODEL", "openai:other")
    assert run("ask", "--client", name, "Hi").out == "HELLO\n"
    assert sys.modules["policy"].model.calls[0].body["max_tokens"] == 77


def test_ask_traces_the_clients_call(run):
    assert "chat claude-opus-4-6" in run("ask", "--client", "policy:client", "--trace", "Hi").err


def test_bulk_uses_the_clients_layers_and_config(run, tmp_path):
    (tmp_path / "rows.csv").write_text("name\nAda\n")
    result = run("bulk", "rows.csv", "--client", "policy:client", "-p", "{name}", "-o", "out.jsonl")
    assert result.status == 0, result.err
    assert "HELLO" in json.loads((tmp_path / "out.jsonl").read_text()).values()
    assert sys.modules["policy"].model.calls[0].body["max_tokens"] == 77


def test_ready_probes_the_client(run):
    assert run("ready", "--client", "policy:client").out.startswith("policy:client is ready")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--client", "policy"], "MODULE:NAME"),
        (["--client", "absent:client"], "there is no module 'absent'"),
        (["--client", "policy:absent"], "has no 'absent'"),
        (["--client", "policy:model"], "is a Simulator, but --client takes a Client"),
        (["--client", "policy:client", "-m", "openai:m"], "takes the place of --model"),
        ([], "--model"),
    ],
)
def test_a_wrong_name_is_explained(run, arguments, said):
    result = run("ready", *arguments)
    assert result.status != 0
    assert said in result.err
