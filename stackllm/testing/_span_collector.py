"""The one span processor behind every `capture_spans()`."""

import os
import weakref
from unittest import mock

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON


class Collector(SpanProcessor):
    """Adds ended spans to each of `lists`. It is global, as a provider can't drop a processor."""

    def __init__(self) -> None:
        self.lists: dict[int, list[ReadableSpan]] = {}
        self._heard: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
        with mock.patch.dict(os.environ, OTEL_SDK_DISABLED="false"):  # often set for test runs
            self.provider = TracerProvider(ALWAYS_ON, shutdown_on_exit=False)
        self.listen_to(self.provider)

    def listen_to(self, provider: object) -> None:
        if isinstance(provider, TracerProvider) and provider not in self._heard:
            self._heard.add(provider)
            provider.add_span_processor(self)

    def on_end(self, span: ReadableSpan) -> None:
        for spans in list(self.lists.values()):
            spans.append(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True  # the base class's None would count as a failure of the application's flush


collector = Collector()
