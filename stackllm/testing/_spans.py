"""Collecting the spans of a test, whatever the application has done with OpenTelemetry."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING
from unittest import mock

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan


@contextlib.contextmanager
def capture_spans() -> Iterator[list[ReadableSpan]]:
    """Give a list that fills with spans as they end. Layers need no `tracer_provider=` for it.

    Inside the block, stackllm's spans go to the list and not to the application's exporters. The
    spans of the application's own global provider, if it has set one, go to both.
    """
    from opentelemetry import trace

    from ._span_collector import collector  # late, so that the rest of the kit doesn't load the SDK

    spans: list[ReadableSpan] = []
    collector.listen_to(trace.get_tracer_provider())
    # The global provider can be set only once in a process, and that once is the application's.
    with mock.patch.object(trace, "get_tracer_provider", return_value=collector.provider):
        collector.lists[id(spans)] = spans
        try:
            yield spans
        finally:
            del collector.lists[id(spans)]
