import csv
import json

import pytest

from stackllm.testing import answer, fail, forever, say

CLEAN = 'id,text\n1,"Good, très bon"\n2,"Bad; ""awful""\nreally"\n'
TEXTS = ["Good, très bon", 'Bad; "awful"\nreally']
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}, "id": {"type": "integer"}}}


def echo(received):
    return say(f"Re: {received.text}").with_usage(1000, 100)


@pytest.fixture
def job(run, model, tmp_path):
    """Runs `bulk` on some text, at a model that costs $1 and $5 per million tokens."""

    def job(text=CLEAN, *options, step=echo, name="rows.csv", out="out.csv", prompt="{text}"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        *_, url = model(forever(step))
        result = run(
            *("bulk", tmp_path / name, "-m", "anthropic:claude-haiku-4-5", "--base-url", url),
            *("--prompt", prompt, "-o", tmp_path / out, *options),
        )
        job.sent = [received.text for received in model.simulator.calls]
        if (tmp_path / out).exists():
            with (tmp_path / out).open(encoding="utf-8", newline="") as file:
                job.rows = [*(csv.DictReader(file) if "csv" in out else map(json.loads, file))]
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
        "Text\n" + CLEAN,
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
        ("id,text\n", "no row has anything"),
        ("", "is empty"),
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        ('{"text": "a"}\n[1]\n', "line 2: JSONL has one whole JSON object on each line"),
        ('[{"text": "a"}]', "a JSON array, not JSONL"),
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
    result = job("text\nfirst\nnew\n" + later, "--concurrency", 1, step=fail(401), out=out)
    assert "401" in result.error_line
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
