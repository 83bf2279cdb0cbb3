import asyncio
import copy
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    Client,
    InvalidRequestError,
    OpenAI,
    Response,
    SyncClient,
)
from stackllm.middleware import CircuitBreaker, Fallback, Logging, Reask, Timeout, ToolLoop
from stackllm.testing import Simulator, call, forever, say
from tests.calls import client_for, each_vendor, schema_of, text_of


async def test_layers_run_outermost_first_and_unwind_in_reverse():
    steps = []

    def layer(name):
        async def run(request, call_next):
            steps.append(f"> {name}")
            response = await call_next(request)
            steps.append(f"< {name}")
            return response

        return run

    client = Client(OpenAI("m", transport=Simulator("Hello.")), layers=[layer("a"), layer("b")])
    assert (await client.complete("Hi")).text == "Hello."
    assert steps == ["> a", "> b", "< b", "< a"]


async def test_settings_merge_by_key_and_the_later_wins():
    model = Simulator("Hello.")
    base = {"max_tokens": 1, "temperature": 0.1, "top_p": 0.1, "seed": 1, "user": "1", "n": 2}
    client = Client(
        OpenAI("m", transport=model, config=base, max_tokens_field="max_tokens"),
        config={"temperature": 0.2, "top_p": 0.2, "seed": 2, "n": 1},
    )
    await client.complete("Hi", config={"top_p": 0.3, "seed": 3}, seed=4, temperature=None)
    sent = {key: model.calls[0].body[key] for key in base}
    assert sent == {
        "max_tokens": 1,
        "temperature": 0.2,
        "top_p": 0.3,
        "seed": 4,
        "user": "1",
        "n": 1,
    }


async def test_an_unknown_keyword_is_refused_with_the_fix():
    with pytest.raises(InvalidRequestError, match=r"config=\{'top_k': \.\.\.\}"):
        await client_for(Simulator()).complete("Hi", top_k=5)


async def test_a_call_can_name_its_provider_and_the_clients_extras_dont_follow():
    other = Simulator("From the other.")
    client = Client(Anthropic("m", transport=Simulator()), config={"max_tokens": 5, "top_k": 5})
    response = await client.complete("Hi", provider=OpenAI("gpt", transport=other))
    assert (response.text, response.provider) == ("From the other.", "openai")
    assert other.calls[0].max_tokens == 5
    assert "top_k" not in other.calls[0].body


@each_vendor
async def test_the_callers_arguments_are_never_changed(vendor):
    arguments = {
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "tools": [{"name": "now", "parameters": {"type": "object"}}],
        "config": {"stop_sequences": ["a"], "extras": {"top_k": 5}},
        "response_schema": schema_of(a="integer"),
    }
    before = copy.deepcopy(arguments)
    await client_for(Simulator("{}"), vendor=vendor).complete(**arguments)
    assert arguments == before


async def test_a_layers_own_answer_is_replayed_to_a_streaming_caller():
    async def canned(request, call_next):
        return Response(message=AssistantMessage(content="Canned."))

    events = []
    await client_for(Simulator(), canned).complete("Hi", on_event=events.append)
    assert text_of(events) == "Canned."


@pytest.mark.parametrize(
    "error", [KeyError("x"), TimeoutError(), OSError(), ValueError()], ids=repr
)
async def test_a_sinks_exception_stays_that_exception(error):
    def sink(event):
        raise error

    model = Simulator("Hello.")
    backup = Fallback(OpenAI("gpt", transport=Simulator()), timeout=30)
    with pytest.raises(type(error)) as caught:
        await client_for(model, Timeout(30), backup).complete("Hi", on_event=sink)
    assert caught.value is error
    assert len(model.calls) == 1


async def test_a_layer_that_forgets_to_return_is_named():
    async def forgetful(request, call_next):
        await call_next(request)

    with pytest.raises(TypeError, match="layer forgetful returned NoneType"):
        await client_for(Simulator("Hello."), forgetful).complete("Hi")


async def test_concurrent_calls_reach_the_wire_together():
    everyone = asyncio.Barrier(50)

    async def echo(received):
        await everyone.wait()
        return received.text

    client = client_for(Simulator(forever(echo)))
    responses = await asyncio.gather(*(client.complete(f"n{n}") for n in range(50)))
    assert [response.text for response in responses] == [f"n{n}" for n in range(50)]


async def test_closing_reaches_every_layer_even_if_one_fails():
    closed = []

    class Holder:
        async def __call__(self, request, call_next): ...

        async def aclose(self):
            closed.append(self)
            raise OSError("stuck")

    holders = [Holder(), Holder()]
    with pytest.raises(OSError, match="stuck"):
        await Client(Anthropic("m"), layers=holders).aclose()
    assert closed == holders


def test_a_provider_is_an_object_or_a_model_string():
    with pytest.raises(TypeError, match=r"such as Anthropic\('model'\).*not type"):
        Client(Anthropic)


def test_explain_shows_settings_and_the_bound_but_no_key():
    backup = Fallback(OpenAI("gpt", api_key="sk-planted-key"))
    client = client_for(Simulator(), ToolLoop([len_of], 4), backup, api_key="sk-planted-key")
    explained = client.explain()
    assert "ToolLoop(tools=[len_of], max_turns=4, max_parallel=32)" in explained
    assert "Fallback(providers=[OpenAI('gpt')], when=is_transient, max_wait=5.0)" in explained
    assert explained.endswith("At most 24 requests per call (ToolLoop 4 x Fallback 2 x Retry 3).")
    assert "planted" not in explained + repr(client)


def len_of(text: str) -> int:
    return len(text)


def full_client(kind):
    model = Simulator(call("len_of", text="four"), say("It is 4."))
    backup = Fallback(OpenAI("gpt", transport=Simulator()))
    layers = (Logging(), Timeout(60), ToolLoop([len_of]), backup, Reask(), CircuitBreaker())
    return client_for(model, *layers, kind=kind)


async def test_a_client_with_built_in_layers_pickles():
    client = pickle.loads(pickle.dumps(full_client(Client)))
    assert (await client.complete("Hi")).new_messages[1].content == "4"


def test_a_sync_client_works_in_a_worker_process(monkeypatch):
    monkeypatch.syspath_prepend(".")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(full_client(SyncClient).complete, "Hi").result().text == "It is 4."


def test_constructing_a_client_loads_nothing_heavy():
    program = "import sys, stackllm as s; s.Client(s.Anthropic('m')); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    heavy = {"httpx", "jsonschema", "redis", "sqlite3", "rich", "typer", "opentelemetry.sdk"}
    assert heavy & set(output.decode().split()) == set()


def test_a_program_loads_only_the_formats_and_layers_that_it_uses():
    program = "import sys, stackllm as s; s.Client(s.Gemini('m')); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    formats = {f"stackllm.formats.{name}" for name in ("anthropic", "openai", "gemini")}
    assert formats & {*loaded} == {"stackllm.formats.gemini"}
    assert "stackllm_middleware.tool_loop" not in loaded


def test_a_name_that_is_not_loaded_yet_is_listed_and_found():
    program = """if True:
        import stackllm as s
        assert {*s.__all__} <= {*dir(s)} and not hasattr(s, "Claude")
        assert s.providers.OpenAI is s.OpenAI
    """
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_the_layers_package_can_be_imported_first():
    program = "import stackllm_middleware as m; print(len(m.default_layers()))"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"7"
