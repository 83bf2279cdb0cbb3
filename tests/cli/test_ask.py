import base64
import codecs
import json
import os
import signal
import subprocess

import pytest

from stackllm import AudioBlock
from stackllm.testing import answer, fail, generate, refuse, say, think
from tests.cli.shell import HOSTILE, SHOWN, started
from tests.media_samples import PDF, WAV, b64, saved

SCHEMA = {"type": "object", "properties": {"città": {"type": "integer", "maximum": 5}}}


@pytest.fixture
def schema(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA, indent=2, ensure_ascii=False), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("vendor", "limit"), [("anthropic", 8192), ("openai", None), ("gemini", None)]
)
def test_only_the_reply_goes_to_standard_output(run, model, vendor, limit):
    options = model(think("Hm.") + say("It is blue."), vendor=vendor)
    assert run("ask", *options, "Why", "so?") == (0, "It is blue.\n", "")
    [received] = model.simulator.calls
    assert (received.text, received.max_tokens) == ("Why so?", limit)


def test_the_options_reach_the_model(run, model, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    options = ["-s", "Be brief.", "--max-tokens", "9", "--temperature", "0.5"]
    options += ["-i", tmp_path / "a.png", "-i", "https://example.com/b.png"]
    assert run("ask", *model("Ok."), *options, "Compare").status == 0

    [received] = model.simulator.calls
    system, user = received.messages
    inline, linked, text = user.blocks
    assert (system.text, text.text) == ("Be brief.", "Compare")
    assert base64.b64decode(inline.source.base64_data) == b"\x89PNG\r\n\x1a\n"
    assert linked.source.url == "https://example.com/b.png"
    assert (received.max_tokens, received.temperature) == (9, 0.5)


def test_the_model_may_come_from_the_environment_and_hold_colons(run, model, monkeypatch):
    monkeypatch.setenv("STACKLLM_MODEL", "openai:llama3:8b")
    assert run("ask", *model("Ok.", vendor="openai")[2:], "Hi").status == 0
    assert model.simulator.calls[0].model == "llama3:8b"


@pytest.mark.parametrize(
    ("words", "piped", "asked"),
    [
        (["Sum up."], b"a\nb", "Sum up.\n\na\nb"),
        ([], codecs.BOM_UTF8 + "é\r\nb".encode(), "é\nb"),
        (["Hi"], b"", "Hi"),
        (["--no-stdin", "Hi"], b"ignored", "Hi"),
    ],
)
def test_piped_text_follows_the_prompt(run, model, words, piped, asked):
    assert run("ask", *model("Ok."), *words, stdin=piped).status == 0
    assert model.simulator.calls[0].text == asked


@pytest.mark.parametrize(
    "strategy", [[], *(["--strategy", s] for s in ("native", "tool", "prompt"))]
)
def test_a_schema_gives_json_and_nothing_else(run, model, schema, strategy):
    result = run("ask", *model(answer({"città": 3})), "--schema", schema, *strategy, "How many?")
    assert result == (0, '{\n  "città": 3\n}\n', "")
    assert model.simulator.calls[0].output_strategy == (strategy or ["native"])[-1]


def test_an_answer_that_breaks_the_schema_prints_nothing(run, model, schema):
    result = run("ask", *model(answer({"città": 6})), "--schema", schema, "How many?")
    assert (result.status, result.out) == (1, "")
    assert "maximum of 5" in result.error_line


def test_a_schema_saved_on_windows_reads_like_a_clean_one(run, schema):
    command = ("ask", "-m", "openai:m", "--dry-run", "--schema", schema, "Hi")
    clean = run(*command)
    schema.write_bytes(codecs.BOM_UTF8 + schema.read_bytes().replace(b"\n", b"\r\n"))
    assert run(*command) == clean
    assert "città" in clean.out


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b'{"type": "object",\n}', "line 2"),
        (b"", "isn't valid JSON"),
        (b"[]", "must hold a JSON Schema"),
        (b'{"type": "array"}', '"type": "object"'),
        ("{}".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_schema_file_is_named_with_its_fault(run, model, schema, data, problem):
    schema.write_bytes(data)
    line = run("ask", *model(), "--schema", schema, "Hi").error_line
    assert str(schema) in line
    assert problem in line


@pytest.mark.parametrize("option", ["--schema", "--image"])
def test_a_missing_file_is_named(run, model, option):
    assert "can't read gone.png" in run("ask", *model(), option, "gone.png", "Hi").error_line


def test_json_has_the_exact_text_and_no_raw_control(run, model):
    result = run("ask", *model(say(HOSTILE).with_usage(7, 3)), "--json", "Hi")
    summary = json.loads(result.out)
    assert (summary["text"], summary["finish_reason"]) == (HOSTILE, "stop")
    assert (summary["tokens"]["input"], summary["tokens"]["output"]) == (7, 3)
    assert result.out.replace("\n", "").isprintable()


def test_model_text_is_never_markup_or_an_escape(run, model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    result = run("ask", *model(think(HOSTILE) + say(HOSTILE)), "Hi")
    assert result.out == SHOWN + "\n"
    assert result.plain_err == SHOWN + "\n"


def test_an_error_is_one_line_that_quotes_the_server_as_text(run, model):
    result = run("ask", *model(fail(400, f"first\nsecond {HOSTILE}")), "Hi")
    assert result.status == 1
    assert "first second [red]a[/] [/oops] :smile:" in result.error_line


def test_a_cut_stream_keeps_its_text_and_fails(run, model):
    result = run("ask", *model(say("one two three").cut(after=2)), "Hi")
    assert (result.status, result.out.split(), result.out[-1]) == (1, ["one", "two"], "\n")
    assert "ended before the reply" in result.error_line


@pytest.mark.parametrize(
    ("step", "warning"), [(say("Once upon").truncated(), "--max-tokens"), (refuse(), "refused")]
)
def test_an_unfinished_reply_is_printed_and_fails(run, model, step, warning):
    result = run("ask", *model(step), "Hi")
    assert result.out
    assert warning in result.error_line


def test_trace_draws_every_attempt_on_standard_error(run, model):
    result = run("ask", *model(fail(529), say("Hi.").with_usage(7, 3)), "--trace", "Hi")
    assert result.out == "Hi.\n"
    call, failed, retry, answered = result.err.strip().splitlines()
    assert call.startswith("stackllm.call")
    assert failed.startswith("├─ chat m")
    assert failed.endswith("529 provider_unavailable")
    assert retry.startswith("├─ retry")
    assert answered.endswith("stop, 7 in, 3 out")


def test_trace_is_drawn_for_a_failed_call_too(run, model):
    result = run("ask", *model(fail(401)), "--trace", "Hi")
    assert result.status == 1
    assert "401 provider_authentication" in result.err
    assert result.err.splitlines()[-1].startswith("stackllm: error:")


@pytest.mark.parametrize("vendor", ["anthropic", "openai", "gemini"])
def test_dry_run_prints_what_a_call_sends_less_the_key(run, model, monkeypatch, vendor):
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", "sk-never-shown")
    command = ("ask", *model("Ok.", vendor=vendor), "Ciao, città")
    variable = "GOOGLE_GEMINI" if vendor == "gemini" else vendor.upper()
    monkeypatch.setenv(f"{variable}_BASE_URL", command[-2])  # or the key wouldn't go there
    dry, as_json = run(*command, "--dry-run"), run(*command, "--dry-run", "--json")
    assert model.simulator.requests == []
    run(*command)

    [sent] = model.simulator.requests
    head, body = dry.out.split("\n\n")
    line, *headers = head.splitlines()
    assert line.startswith("POST http://127.0.0.1:")
    assert line.endswith(sent.url.raw_path.decode())
    assert all(sent.headers[h.split(": ")[0]] == h.split(": ")[1] for h in headers)
    assert body.encode() == sent.content + b"\n"
    assert json.loads(as_json.out)["body"] == json.loads(body)
    assert "never-shown" in str(sent.headers.raw)
    assert "never-shown" not in dry.out + as_json.out


def test_a_silent_pipe_is_waited_for_and_it_says_so(model):
    with started("ask", *model("Ok."), "Hi", stdin=subprocess.PIPE) as process:
        assert b"--no-stdin" in process.stderr.readline()
        assert process.communicate(b"late", timeout=60)[0] == b"Ok.\n"
    assert model.simulator.calls[0].text == "Hi\n\nlate"


def test_a_reader_who_leaves_stops_it_quietly(model):
    with started("ask", *model(say("word " * 2000).delayed(between=0.05)), "Hi") as process:
        assert process.stdout.read(4) == b"word"
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (1, b"")


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_it_runs_with_standard_input_and_output_closed(model, options):
    def close_both():
        os.close(0)
        os.close(1)

    with started("ask", *model("Ok."), *options, "Hi", preexec_fn=close_both) as process:
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_ctrl_c_in_mid_stream_ends_the_line_and_exits_with_130(model):
    with started("ask", *model(say("one two").stalled()), "Hi") as process:
        assert process.stdout.read(3) == b"one"
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, b"")
        assert process.stdout.read().endswith(b"\n")


def test_an_ascii_terminal_gets_what_it_can_show_and_json_stays_utf8(model):
    options, ascii_only = model("né 日本", "né 日本"), {**os.environ, "PYTHONIOENCODING": "ascii"}
    with started("ask", *options, "--trace", "Hi", env=ascii_only) as process:
        out, err = process.communicate()
    assert out == b"n? ??\n"
    assert b"`- chat m" in err
    with started("ask", *options, "--json", "Hi", env=ascii_only) as process:
        assert json.loads(process.communicate()[0])["text"] == "né 日本"


def test_a_pdf_is_attached_by_its_content(run, model, tmp_path):
    (tmp_path / "scan").write_bytes(b"%PDF-1.7\n")
    files = ["-f", tmp_path / "scan", "-f", "-", "-f", "https://example.com/a.PDF?v=1"]
    assert run("ask", *model("Ok."), *files, "Read", stdin=b"%PDF-1.4\n").status == 0
    [message] = model.simulator.calls[0].messages
    assert [block.type for block in message.blocks] == ["document"] * 3 + ["text"]


def test_a_dash_stands_for_standard_input_once(run, model):
    assert run("ask", *model("Ok."), "Translate", "-", "to Welsh", stdin=b"hello").status == 0
    assert model.simulator.calls[0].text == "Translate hello to Welsh"
    assert "only once" in run("ask", *model(), "-", "--schema", "-").error_line


@pytest.mark.parametrize(
    ("level", "field", "value"),
    [("HIGH", "output_config", {"effort": "high"}), ("9000", "max_tokens", 17192)],
)
def test_reasoning_is_an_effort_or_a_budget(run, level, field, value):
    result = run("ask", "-m", "anthropic:m", "--reasoning", level, "--dry-run", "--json", "Hi")
    assert json.loads(result.out)["body"][field] == value
    assert "one of none" in run("ask", "-m", "anthropic:m", "--reasoning", "lots", "Hi").error_line


def test_json_and_the_trace_show_the_cost(run, model):
    *_, url = model(say("Hi.").with_usage(1000, 100))
    options = ("-m", "anthropic:claude-haiku-4-5", "--base-url", url, "--json", "--trace")
    result = run("ask", *options, "Hi")
    assert json.loads(result.out)["cost"] == 0.0015
    assert "$0.0015" in result.err


def test_a_schema_in_geminis_upper_case_names_the_cause(run, model, schema):
    schema.write_text('{"type": "OBJECT"}')
    assert "lower" in run("ask", *model(), "--schema", schema, "Hi").error_line


def test_a_file_of_any_kind_goes_by_its_content(run, model, tmp_path):
    files = [saved(tmp_path, name, data) for name, data in (("a.png", WAV), ("b", b"BMW,1"))]
    given = [word for file in (*files, "gs://b/c.mp4") for word in ("--file", file)]
    assert run("ask", *model("Ok.", vendor="gemini"), *given, "Hi") == (0, "Ok.\n", "")
    sound, text, clip, _ = model.simulator.calls[0].body["contents"][0]["parts"]
    assert sound == {"inlineData": {"mimeType": "audio/wav", "data": b64(WAV)}}
    assert (text["text"], clip["fileData"]["mimeType"]) == ("b\n\nBMW,1", "video/mp4")


def test_a_large_file_is_refused_with_the_advice_to_upload_it(run, model, tmp_path):
    with (tmp_path / "film.mp4").open("wb") as file:
        file.truncate(2**32)
    assert "ask --upload" in run("ask", *model(), "--file", file.name, "Hi").error_line


def test_an_upload_is_deleted_even_if_the_call_fails(run, model, tmp_path):
    result = run("ask", *model(fail(400, "No.")), "--upload", "-f", saved(tmp_path, "a", PDF), "Hi")
    assert "No." in result.error_line
    assert [request.method for request in model.simulator.requests] == ["POST", "POST", "DELETE"]
    assert "file_000001" in json.dumps(model.simulator.calls[0].body)


def test_generated_media_is_saved_over_no_file(run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = saved(tmp_path, "audio-1.wav", b"mine")
    result = run("ask", *model(generate(AudioBlock.from_bytes(WAV)), vendor="gemini"), "Speak.")
    assert "saved audio-2.wav" in result.err
    assert (earlier.read_bytes(), (tmp_path / "audio-2.wav").read_bytes()) == (b"mine", WAV)
