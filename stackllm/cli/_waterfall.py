"""A call's spans and events, drawn against time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from stackllm_middleware._otel import names

from ._terminal import dollars, one_line

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider

_NARROWEST_BAR, _WIDEST_BAR = 12, 48
_TIME_WIDTH = len(" 1000 ms")
_ASCII = str.maketrans("├└│─█░◆…", "|`|-#.*~")


@contextmanager
def traced(console: Console) -> Iterator[TracerProvider]:
    """A tracer provider whose spans are drawn at the end, of a failed call too."""
    # Imported late: the SDK would slow the start of every command.
    from opentelemetry.sdk.trace import TracerProvider, sampling
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider(sampling.ALWAYS_ON)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    try:
        yield provider
    finally:
        console.print()
        console.print(Waterfall(exporter.get_finished_spans()))


@dataclass(frozen=True)
class _Row:
    branch: str
    name: str
    detail: str
    style: str
    start: int
    """In nanoseconds."""
    end: int | None = None
    """None for an event."""
    first_chunk: int = 0

    @property
    def label(self) -> Text:
        return Text.assemble((self.branch, "dim"), (one_line(self.name), self.style))


class Waterfall:
    """A row per span and event. A stream's wait for its first chunk is the bar's paler part."""

    def __init__(self, spans: Sequence[ReadableSpan]) -> None:
        roots = (span for span in spans if span.parent is None)
        self._rows = [row for root in roots for row in _rows(root, spans, "", "")]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self._rows:
            yield Text("No spans were recorded. Is OTEL_SDK_DISABLED set?", "dim")
            return
        for line in self._lines(options.max_width):
            line.rstrip()
            line.truncate(options.max_width, overflow="ellipsis")
            if options.ascii_only:
                line.plain = line.plain.translate(_ASCII)
            yield line

    def _lines(self, width: int) -> Iterator[Text]:
        room = width - _TIME_WIDTH - len("  ")
        labels = max(4, min(max(row.label.cell_len for row in self._rows), room - _NARROWEST_BAR))
        details = len("  ") + max(cell_len(row.detail) for row in self._rows)
        beside = room - labels - details >= _NARROWEST_BAR
        bar = max(1, min(_WIDEST_BAR, room - labels - (details if beside else 0)))
        for row in self._rows:
            label = row.label
            label.truncate(labels, overflow="ellipsis", pad=True)
            detail = Text(row.detail, "red" if row.style == "red" else "dim")
            took = "" if row.end is None else _duration((row.end - row.start) / 1e9)
            line = Text.assemble(label, "  ", self._bar(row, bar), took.rjust(_TIME_WIDTH))
            yield Text.assemble(line, "  ", detail if beside else "")
            if row.detail and not beside:
                trunk = row.branch.replace("├─", "│ ").replace("└─", "  ") or "│"
                yield Text.assemble((trunk + "  ", "dim"), detail)

    def _bar(self, row: _Row, width: int) -> Text:
        origin = min(row.start for row in self._rows)
        whole = max(row.end or row.start for row in self._rows) - origin or 1

        def column(time: int) -> int:
            return round((time - origin) / whole * width)

        left = min(column(row.start), width - 1)
        if row.end is None:
            return Text((" " * left + "◆").ljust(width), row.style)
        length = max(1, column(row.end) - left)
        waiting = min(column(row.start + row.first_chunk) - left, length - 1)
        return Text((" " * left + ("░" * waiting).ljust(length, "█")).ljust(width), row.style)


def _rows(
    span: ReadableSpan, spans: Sequence[ReadableSpan], branch: str, trunk: str
) -> Iterator[_Row]:
    yield _span_row(span, branch)
    children = [s for s in spans if s.parent == span.get_span_context()]
    events = [_event_row(event) for event in span.events if event.name != names.EXCEPTION]
    inside: list[ReadableSpan | _Row] = [*children, *events]
    inside.sort(key=lambda it: it.start if isinstance(it, _Row) else it.start_time or 0)
    for child in inside:
        fork, rest = ("└─ ", "   ") if child is inside[-1] else ("├─ ", "│  ")
        if isinstance(child, _Row):
            yield replace(child, branch=trunk + fork)
        else:
            yield from _rows(child, spans, trunk + fork, trunk + rest)


def _span_row(span: ReadableSpan, branch: str) -> _Row:
    facts: dict[str, Any] = dict(span.attributes or {})
    if names.ERROR_TYPE in facts:
        status = facts.get(names.HTTP_STATUS)
        style, detail = "red", f"{status or ''} {facts[names.ERROR_TYPE]}"
    elif reasons := facts.get(names.FINISH_REASONS):
        counts = (("in", facts.get(names.INPUT_TOKENS)), ("out", facts.get(names.OUTPUT_TOKENS)))
        known = (f"{count} {way}" for way, count in counts if count is not None)
        style, detail = "green", ", ".join([*reasons, *known])
    else:
        style, detail = "magenta" if names.TOOL_NAME in facts else "blue", ""
        if names.COST in facts:
            detail = dollars(facts[names.COST])
    waited = round(facts.get(names.TIME_TO_FIRST_CHUNK, 0) * 1e9)
    start, end = span.start_time or 0, span.end_time
    return _Row(branch, span.name, one_line(detail), style, start, end, waited)


def _event_row(event: Event) -> _Row:
    # A category repeats what the failed span above it says.
    facts = {key: value for key, value in (event.attributes or {}).items() if key != "category"}
    if isinstance(wait := facts.get("wait"), int | float):
        facts["wait"] = _duration(wait)
    detail = ", ".join(f"{key} {value}" for key, value in facts.items())
    name = event.name.removeprefix(names.PREFIX)
    return _Row("", name, one_line(detail), "yellow", event.timestamp)


def _duration(seconds: float) -> str:
    return (
        f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.{2 if seconds < 100 else 0}f} s"
    )
