"""Each runs pytest afresh, as a user would: the plugin comes in by its entry point."""

import subprocess
import sys
import textwrap

from stackllm import OpenAI, SyncClient
from stackllm.testing import Simulator, capture_spans, forever, serve
from tests.amounts import slow

IMPORTS = """
import contextlib, pytest
from stackllm import OpenAI, SyncClient

def ask(transport, prompt="Hi", **options):
    with SyncClient(OpenAI("m", transport=transport, **options)) as client:
        return client.complete(prompt).text
"""


def run(folder, source, *options, imports=IMPORTS):
    (folder / "test_app.py").write_text(imports + textwrap.dedent(source))
    others = [f"-pno:{name}" for name in ("asyncio", "hypothesispytest", "respx", "anyio", "xdist")]
    command = [sys.executable, "-m", "pytest", "-q", *others, *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout


def test_start_up_imports_nothing_of_ours(tmp_path):
    source = """
    import sys

    def test_light():
        assert "pytest_stackllm" in sys.modules
        assert not {"stackllm", "pydantic", "httpx", "opentelemetry"} & sys.modules.keys()
    """
    assert "1 passed" in run(tmp_path, source, imports="")


def test_the_simulator_fixture_wants_its_script_used_exactly(tmp_path):
    source = """
    def test_exact(simulator):
        assert ask(simulator.add("Hello.")) == "Hello."

    def test_unused(simulator):
        ask(simulator.add("One.", "Two."))

    def test_swallowed(simulator):
        with contextlib.suppress(Exception):
            ask(simulator)

    def test_failing_is_reported_once(simulator):
        simulator.add("One.")
        assert False
    """
    output = run(tmp_path, source)
    assert "1 failed, 3 passed, 2 errors" in output
    assert "1 scripted step(s) unused" in output
    assert "swallowed this: the script ran out" in output


@slow
def test_the_cassette_fixture_records_only_when_asked(tmp_path):
    source = """
    class TestApp:
        @pytest.mark.parametrize("prompt", ["../a", "..:a", "plain"])
        def test_it(self, cassette, prompt):
            with contextlib.suppress(Exception):
                ask(cassette, prompt + "SUFFIX", base_url="URL")
    """
    simulator = Simulator(forever("Hello."))
    with serve(simulator) as url:
        source = source.replace("URL", url)
        assert "pytest --cassettes=once" in run(tmp_path, source)
        assert simulator.requests == []
        assert "3 passed in" in run(tmp_path, source, "--cassettes=once")
        assert "3 passed in" in run(tmp_path, source, "--cassettes=once")
        assert "3 errors" in run(tmp_path, source.replace("SUFFIX", "changed"))
    assert simulator.call_count == 3
    names = [file.name for file in (tmp_path / "cassettes" / "test_app").iterdir()]
    assert len(names) == 3
    assert "TestApp.test_it[plain].json" in names


def test_the_spans_fixture_before_and_after_the_application_sets_a_provider(tmp_path):
    source = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from stackllm.testing import Simulator

    exported, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exported))
    tracer = trace.get_tracer("app")

    @pytest.mark.parametrize("round", range(2))
    def test_without(spans, round):
        ask(Simulator("Hi."))
        assert [span.kind.name for span in spans] == ["CLIENT", "INTERNAL"]

    def test_the_application_can_still_set_its_own():
        trace.set_tracer_provider(provider)
        assert trace.get_tracer_provider() is provider

    @pytest.mark.parametrize("round", range(2))
    def test_with(spans, round):
        with tracer.start_as_current_span("handler"):
            ask(Simulator("Hi."))
        attempt, call, handler = spans
        assert (attempt.parent, call.parent) == (call.context, handler.context)

    def test_afterwards_the_application_gets_its_spans():
        exported.clear()
        ask(Simulator("Hi."))
        assert provider.force_flush()
        assert len(exported.get_finished_spans()) == 2
    """
    assert "6 passed" in run(tmp_path, source)


def test_spans_are_captured_though_the_environment_turns_tracing_off(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    source = """
    def test_it(spans, simulator):
        ask(simulator.add("Hi."))
        assert len(spans) == 2
    """
    assert "1 passed" in run(tmp_path, source)


def test_captures_nest_and_end():
    with SyncClient(OpenAI("m", transport=Simulator(forever("Hi.")))) as client:
        with capture_spans() as outer:
            with capture_spans() as inner:
                client.complete("Hi")
            client.complete("Hi")
        client.complete("Hi")
    assert (len(inner), len(outer)) == (2, 4)
