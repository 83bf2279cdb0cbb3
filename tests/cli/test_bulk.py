import csv
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from stackllm.testing import Simulator, answer, fail, forever, say

CLEAN = 'id,text\n1,"Good, très bon"\n2,"Bad; ""awful""\nreally"\n'
TEXTS = ["Good, très bon", 'Bad; "awful"\nreally']
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}, "id": {"type": "integer"}}}


def echo(received):
    return say(f"Re: {received.text}").with_usage(1000, 100)


def rows_in(path):
    if not path.exists() or path.suffix == ".xlsx":
        return None
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix != ".csv":
            return [*map(json.loads, file)]
        delimiter = re.search(r"(.)answer", file.readline() + ",answer")[1]
        file.seek(0)
        return [*csv.DictReader(file, delimiter=delimiter)]


@pytest.fixture
def job(run, model, tmp_path):
    """Runs `bulk` on some text, at a model that costs $1 and $5 per million tokens."""

    simulator = Simulator(forever(lambda received: job.step(received)))
    *_, url = model(simulator=simulator)

    def job(text=CLEAN, *options, step=echo, name="rows.csv", out="out.csv", prompt="{text}"):
        if text is not None:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        job.step, before = step if callable(step) else lambda _: step, simulator.call_count
        result = run(
            *("bulk", tmp_path / name, "-m", "anthropic:claude-haiku-4-5", "--base-url", url),
            *("--prompt", prompt, "-o", tmp_path / out, *options),
        )
        job.sent = [received.text for received in simulator.calls[before:]]
        job.rows = rows_in(tmp_path / out)
        return result

    return job


def test_the_output_has_the_inputs_columns_then_answer_error_and_cost(job):
    result = job()
    assert (result.status, result.out) == (0, "")
    assert "2 of 2 rows answered for $0.003;" in result.err
    assert job.rows == [
        {"id": str(n), "text": text, "answer": f"Re: {text}", "error": "", "cost": "0.0015"}
        for n, text in enumerate(TEXTS, 1)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        'id;text\n1;Good, très bon\n2;"Bad; ""awful""\nreally"\n',
        'sep=;\nid;text\n1;Good, très bon\n;\n2;"Bad; ""awful""\nreally"',
        'id\ttext\n1\tGood, très bon\n2\t"Bad; ""awful""\nreally"\n',
        "Reviews, March 2026,,\n,,\n" + CLEAN + ",\n\n",
        "Reviews\n" + CLEAN,
        "Exported,2026-03-01\n\n" + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("id,", "id, ").replace("1,", "1, ").replace("2,", "2, "),
        CLEAN.replace("id,text", "id, TEXT ,,"),
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(job, text):
    assert job(text).status == 0
    assert [list(row.values())[:3] for row in job.rows] == [
        [str(n), text, f"Re: {text}"] for n, text in enumerate(TEXTS, 1)
    ]


def test_a_file_of_one_column_keeps_its_unquoted_commas(job):
    assert job('text\nGood, très bon\n"Bad; ""awful""\nreally"\n').status == 0
    assert [row["text"] for row in job.rows] == TEXTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,body\n1,Hi\n", "the likeliest header is 'id, body'"),
        ("id,text\n1,Hi\n2,Good, thanks\n", "line 3: it has 3 cells, but the header has 2"),
        ('id,text\n1,"Hi\n2,there\n', "line 2: unexpected end of data"),
        ("text,Text\na,b\n", "two columns named 'text'"),
        ("text\nhi\nfoo,text\nbye\n", "header, row 1 ('text') and row 3 ('foo, text')"),
        ("Text\nid;text\n1;Hi\n", "header, row 1 ('Text') and row 2 ('id, text')"),
        ("id,kind\n1,image\n2,text\n3,image\n", "header, row 1 ('id, kind') and row 3"),
        ("id,text\n", "no row has anything"),
        ("", "is empty"),
        (CLEAN.encode("cp1252"), "name its encoding with --encoding"),
        ('{"text": "a"}\n[1]\n', "line 2: JSONL has one whole JSON object on each line"),
        ('[{"text": "a"}, 1]', "item 2: each item must be an object"),
        ('[{"text": "a"}', "isn't a valid JSON array"),
        ('{"text": "a",}', "at column 1"),
        ('{"text": NaN}', "no row has anything"),
        ('{"body": "a"}\n', "the columns are ['body']"),
    ],
)
def test_a_bad_file_names_its_cause_before_anything_is_sent(job, text, cause):
    assert cause in job(text).error_line
    assert job.sent == []


def test_jsonl_keeps_its_types_and_a_schema_gets_a_column_for_each_field(job, tmp_path):
    (schema := tmp_path / "label.json").write_text(json.dumps(SCHEMA))
    rows = '{"id": 7, "text": "a\u2028b", "tags": ["x"]}\n\n'
    prompt = '{text} {Tags} {{as}} {"label": 1}'
    options = {"name": "rows.jsonl", "out": "out.jsonl", "prompt": prompt}
    step = answer({"label": "=1+1", "id": -3})
    assert job(rows, "--schema", schema, step=step, **options).status == 0
    assert job.sent == ['a\u2028b ["x"] {as} {"label": 1}']
    [row] = job.rows
    assert row.pop("cost") > 0
    given = {"id": 7, "text": "a\u2028b", "tags": ["x"]}
    assert row == given | {"label": "=1+1", "answer_id": -3, "error": None}


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t1", "\uff1dA1"])
def test_text_in_a_csv_is_never_a_formula(job, text):
    job(f"text,=n\n{text},-5\n", step=say(text))
    [row] = job.rows
    assert (row["text"], row["answer"], row["'=n"]) == (f"'{text}", f"'{text}", "-5")


def test_a_rerun_sends_only_failed_and_new_rows_however_they_are_sorted(job):
    def picky(received):
        return fail(400, "no") if received.text == "b" else echo(received)

    assert job("text,n\na,1\nb,2\n,3\n", step=picky).status == 1
    assert [bool(row["error"]) for row in job.rows] == [False, True, True]
    assert job("text,n\nc,0\nb,2\na,1\n,3\n").status == 0
    assert sorted(job.sent) == ["b", "c"]
    assert [row["answer"] for row in job.rows] == ["Re: c", "Re: b", "Re: a", ""]


def test_a_budget_holds_over_runs_and_the_finished_rows_are_written(job):
    rows = "text\n" + "".join(f"row {n}\n" for n in range(10))
    options = ("--max-tokens", 100, "--concurrency", 1, "--budget")
    result = job(rows, *options, 0.0045)
    assert (result.status, len(job.sent)) == (1, 3)
    assert "Raise --budget" in result.err
    assert [row["error"] for row in job.rows] == [""] * 3 + ["not run"] * 7
    assert (job(rows, *options, 0.0045).status, job.sent) == (1, [])
    assert (job(rows, *options, 1).status, len(job.sent)) == (0, 7)


def test_a_bad_key_stops_the_job_and_leaves_an_earlier_output(job):
    job()
    earlier = job.rows
    assert "401" in job("text\nnew\n", step=fail(401)).error_line
    assert job.rows == earlier


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_a_job_that_stops_early_never_replaces_a_fuller_output(job, out):
    later = "".join(f"row {n}\n" for n in range(20))
    job("text\nfirst\n" + later, out=out)
    earlier = job.rows
    result = job(
        "text\nfirst\n" + later.replace("row", "new") + later,
        "--concurrency",
        1,
        step=fail(401),
        out=out,
    )
    assert "is unchanged" in result.err
    assert "401" in result.err
    assert job.rows == earlier


def test_a_batch_costs_half_and_a_live_rerun_sends_nothing(job):
    assert "2 of 2 rows answered for $0.0015;" in job(CLEAN, "--batch").err
    assert [(row["answer"], row["cost"]) for row in job.rows] == [
        (f"Re: {text}", "0.00075") for text in TEXTS
    ]
    assert (job().status, job.sent) == (0, [])


def test_cancel_submits_nothing(job):
    job()
    assert (job(CLEAN + "3,New\n", "--batch", "--cancel").status, job.sent) == (1, [])
    assert [bool(row["answer"]) for row in job.rows] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--cancel"], "nothing was cancelled"),
        (["--checkpoint", "out.csv"], "it is the output"),
        (["--checkpoint", "missing/job.db", "--budget", "1"], "in an existing folder"),
        (["--encoding", "hex"], "isn't a text encoding"),
        (["--sheet", "Data"], "isn't a workbook"),
        (["--batch", "--budget", "1", "-m", "openai:gpt-6-sol"], "--max-tokens"),
        (["--budget", "inf"], "must be finite"),
        (["--budget", "1", "-m", "anthropic:unlisted"], "leave --budget out"),
        (["--dry-run", "--batch", "-m", "groq:llama"], "can't be used with groq"),
    ],
)
def test_a_job_that_cant_start_says_why_and_writes_no_output(
    job, options, cause, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert cause in job(CLEAN, *options).error_line
    assert (job.sent, (tmp_path / "out.csv").exists()) == ([], False)


def test_a_dry_run_shows_the_first_request_and_an_estimate(job, tmp_path):
    result = job(CLEAN, "--dry-run", "--max-tokens", 1000)
    assert '"content":"Good, très bon"' in result.out
    assert "Estimate for 2 rows" in result.out
    assert "$0.010" in result.out
    assert (job.sent, [path.name for path in tmp_path.glob("out*")]) == ([], [])


def test_the_output_is_never_the_input(job):
    assert "it is the input" in job(out="rows.csv").error_line


def test_a_json_array_and_keys_in_either_case_are_read(job):
    text = json.dumps([{"text": TEXTS[0]}, {"Text": TEXTS[1]}], indent=2)
    assert job(text, name="rows.json").status == 0
    assert sorted(job.sent) == sorted(TEXTS)


@pytest.mark.parametrize(
    ("saved_as", "options", "written_as"),
    [
        ("utf-8", [], "utf-8"),
        ("utf-8-sig", [], "utf-8-sig"),
        ("cp1252", ["--encoding", "cp1252"], "utf-8-sig"),
        ("utf-16", ["--encoding", "utf-16"], "utf-16"),
    ],
)
def test_a_csv_goes_out_as_it_came_in(job, tmp_path, monkeypatch, saved_as, options, written_as):
    monkeypatch.setitem(globals(), "rows_in", lambda path: None)
    assert job("n;text\r\n1;Größe\r\n".encode(saved_as), *options).status == 0
    expected = "n;text;answer;error;cost\r\n1;Größe;Re: Größe;;0.0015\r\n"
    assert (tmp_path / "out.csv").read_bytes() == expected.encode(written_as)


def test_a_file_that_the_checkpoint_didnt_write_is_replaced_only_by_force(job, tmp_path):
    (out := tmp_path / "out.csv").write_text("name\nCorner Shop\n")
    assert ("--force" in job().error_line, job.sent) == (True, [])
    assert [path.name for path in tmp_path.glob("out*")] == ["out.csv"]
    out.chmod(0o640)
    assert (job(CLEAN, "--force").status, job(CLEAN + "3,More\n").status) == (0, 0)
    assert (len(job.rows), out.stat().st_mode & 0o777) == (3, 0o640)
    out.write_text(edited := out.read_text() + "4,My own note,,,\n")
    assert "has been changed since" in job().error_line
    assert out.read_text() == edited


def test_a_row_that_holds_a_columns_name_isnt_taken_for_a_header_with_an_untitled_index(job):
    job(",text,kind\n0,a,image\n1,b,text\n2,c,image\n")
    assert [row["answer"] for row in job.rows] == ["Re: a", "Re: b", "Re: c"]


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ('text\na\n"b,text"\ntext\n', ["a", "b,text", "text"]),
        ("id,text\n1,a\n2,b;text;c\n3,d\n", ["a", "b;text;c", "d"]),
    ],
)
def test_a_cell_that_holds_a_columns_name_is_data(job, rows, texts):
    assert job(rows).status == 0
    assert [row["text"] for row in job.rows] == texts


@pytest.mark.parametrize(
    ("prompt", "sent"),
    [
        ('{text} {"a": {"b": 1}}', 'Hi {"a": {"b": 1}}'),
        ('{text} {{"a": {{"b": 1}}}}', 'Hi {"a": {"b": 1}}'),
        ('{"a": {"b": {text}}} {{{text}}} }}', '{"a": {"b": Hi}} {Hi} }'),
        ("{text} {Owner's name} {'a': 1} {a: 'b'}", "Hi Ann {'a': 1} {a: 'b'}"),
    ],
)
def test_a_prompt_keeps_its_json_and_fills_every_column(job, prompt, sent):
    job("text,Owner's name\nHi,Ann\n", prompt=prompt)
    assert job.sent == [sent]


@pytest.mark.parametrize("options", [[], ["--batch"]])
def test_another_max_tokens_sends_only_the_rows_that_it_would_change(job, options):
    def wordy(received):
        return say("Half").truncated() if received.text == "long" else echo(received)

    assert job("text\nshort\nlong\n", "--max-tokens", 100, *options, step=wordy).status == 1
    assert "Estimate for 1 row:" in job(None, "--max-tokens", 500, "--dry-run").out
    assert (job(None, "--max-tokens", 500, *options).status, job.sent) == (0, ["long"])
    assert [row["answer"] for row in job.rows] == ["Re: short", "Re: long"]
    assert (job(None, "--max-tokens", 200, *options).status, job.sent) == (0, [])
    assert job(None, "--max-tokens", 200, "--cancel").status == 0
    job(None, "--max-tokens", 99, *options)
    assert sorted(job.sent) == ["long", "short"]


def test_a_linked_output_stays_a_link(job, tmp_path):
    (tmp_path / "out.csv").symlink_to(tmp_path / "real.csv")
    assert (job().status, job().status) == (0, 0)
    assert (tmp_path / "out.csv").is_symlink()
    assert rows_in(tmp_path / "real.csv") == job.rows


def test_an_answer_is_never_traded_for_an_error(job, tmp_path):
    def refusing(text):
        return lambda received: fail(400, "no") if received.text == text else "Other."

    job("text\na\nb\n", step=refusing("b"))
    earlier = job.rows
    (tmp_path / "out.csv").chmod(0o640)
    result = job(None, "--temperature", 0, step=refusing("a"))
    assert (tmp_path / "out.new.csv").stat().st_mode & 0o777 == 0o640
    assert (result.status, job.rows) == (1, earlier)
    assert "out.new.csv" in result.err
    assert [row["answer"] for row in rows_in(tmp_path / "out.new.csv")] == ["", "Other."]
    assert job(None, "--temperature", 0).status == 0
    assert [row["answer"] for row in job.rows] == ["Re: a", "Other."]
    assert not (tmp_path / "out.new.csv").exists()


def test_a_checkpoint_of_format_1_adopts_its_output(job, tmp_path):
    with closing(sqlite3.connect(tmp_path / "out.csv.checkpoint")) as database:
        database.executescript(
            "PRAGMA application_id = 1936485474; PRAGMA user_version = 1;"
            "CREATE TABLE replies (id TEXT PRIMARY KEY, request TEXT, response TEXT);"
        )
    (tmp_path / "out.csv").write_text("text,answer,error\nold,Kept.,\n")
    assert (job(step=fail(400)).status, job.rows[0]["answer"]) == (1, "Kept.")
    assert (job().status, len(job.rows)) == (0, 2)


def test_a_job_that_0_2_began_sends_only_its_failed_row(job, tmp_path):
    with closing(sqlite3.connect(tmp_path / "out.csv.checkpoint")) as database:
        database.executescript(
            Path(__file__).with_name("checkpoint_from_0_2.sql").read_text("utf-8")
        )
    old = "1,très bon,Old: très bon,,0.0015\n2,très bon,Old: très bon,,0.0015\n3,bad,,No.,0.0\n"
    (tmp_path / "out.csv").write_text(f"id,text,answer,error,cost\n{old}", "utf-8")
    assert (job("id,text\n1,très bon\n2,très bon\n3,bad\n").status, job.sent) == (0, ["bad"])
    assert [row["answer"] for row in job.rows] == ["Old: très bon", "Old: très bon", "Re: bad"]


@pytest.mark.parametrize(("changed", "answered"), [("reuse", "Re: a"), ("resend", "Real.")])
def test_a_rehearsals_answers_arent_passed_off_as_another_servers(job, model, changed, answered):
    job("text\na\n")
    *_, other = model(forever("Real."))
    assert "--changed" in job(None, "--base-url", other).error_line
    assert job(None, "--base-url", other, "--changed", changed).status == 0
    assert job.rows[0]["answer"] == answered


def test_a_dry_run_counts_only_the_rows_that_are_left(job):
    job()
    result = job(CLEAN + "3,New\n", "--dry-run")
    assert '"content":"New"' in result.out
    assert "2 of 3 rows.\nEstimate for 1 row:" in result.out
    assert "Estimate" not in job(CLEAN, "--dry-run").out


def test_a_dry_run_states_no_worst_case_that_nothing_enforces(job):
    options = ("--dry-run", "-m", "openai:gpt-6-sol")
    assert "Nothing limits the replies" in job(CLEAN, *options).out
    assert "all of 64,000 output tokens" in job(CLEAN, *options, "--budget", 1).out
