import io

import pytest
from opentelemetry.trace import set_span_in_context
from rich.cells import cell_len
from rich.console import Console

from stackllm.cli._waterfall import Waterfall
from tests.cli.shell import HOSTILE, SHOWN
from tests.middleware.telemetry import Telemetry

MS = 1_000_000


def drawn(width, name="chat m"):
    otel = Telemetry()

    def span(name, start, end, parent, attributes=None):
        child = otel.tracer.start_span(name, set_span_in_context(parent), start_time=start * MS)
        child.set_attributes(attributes or {})
        child.end(end * MS)
        return child

    root = otel.tracer.start_span("call", start_time=1000 * MS)
    span(name, 1000, 1300, root, {"error.type": "down", "http.response.status_code": 529})
    root.add_event("stackllm.retry", {"wait": 0.3}, 1300 * MS)
    span("query", 1700, 1701, span("tool", 1600, 1800, root))
    stream = {
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.response.time_to_first_chunk": 0.1,
    }
    span("chat m", 1800, 2200, root, stream)
    root.end(2200 * MS)
    console = Console(file=io.StringIO(), width=width, force_terminal=False)
    console.print(Waterfall(otel.spans))
    return console.file.getvalue().splitlines()


def test_bars_stand_where_their_spans_ran():
    assert drawn(46) == [
        "call         ████████████  1.20 s",
        "├─ chat m    ███           300 ms  529 down",
        "├─ retry        ◆                  wait 300 ms",
        "├─ tool            ██      200 ms",
        "│  └─ query         █        1 ms",
        "└─ chat m            ░███  400 ms  stop",
    ]


def test_details_go_below_when_there_is_no_room_beside():
    assert drawn(33)[1:3] == ["├─ chat m    ███           300 ms", "│    529 down"]


@pytest.mark.parametrize("width", [1, 10, 24, 40, 80, 300])
def test_no_line_is_wider_than_the_terminal(width):
    lines = drawn(width, "模型" * 40)
    assert max(map(cell_len, lines)) <= width
    assert len(lines) in (6, 9)


def test_a_spans_name_is_shown_as_text():
    assert SHOWN.removesuffix("b") in drawn(200, HOSTILE)[1]
