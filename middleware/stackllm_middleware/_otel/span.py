"""One of our spans, from start to end. Nothing in it can fail the call that it describes."""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stackllm import ProviderError, StackLLMError

from . import names
from .attributes import Attributes, class_name, error_type, without_gaps
from .content import Capture, as_text, is_on

if TYPE_CHECKING:
    from opentelemetry import trace


class _Guard:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        # The class alone: a redaction hook's error may quote the text that it was given.
        logging.getLogger("stackllm.tracing").warning(
            "some telemetry was left out: a redaction hook, the attributes= function or "
            "OpenTelemetry raised %s",
            type(error).__name__,
        )
        return True


guard = _Guard()
"""`with guard:` logs an exception in place of raising it."""


_T = TypeVar("_T")


@cache
def _api() -> tuple[ModuleType, ModuleType]:
    """OpenTelemetry's `trace` and `context`, imported at the first span and not at each one."""
    from opentelemetry import context, trace

    return trace, context


class Span:
    """Current inside `with`. Without a tracer it does nothing.

    `attributes` are those that a sampler sees.
    """

    def __init__(
        self,
        tracer: trace.Tracer | None,
        capture: Capture,
        name: str,
        attributes: Attributes | None = None,
        *,
        kind: str = "INTERNAL",
    ) -> None:
        self.tracer, self.capture = tracer, capture
        self._span: trace.Span | None = None
        self._attached: Any = None
        self._described: Attributes = {}
        self.recording = False
        if tracer is not None:
            trace, _ = _api()
            with guard:
                span_kind = trace.SpanKind[kind]
                self._span = tracer.start_span(name, kind=span_kind, attributes=attributes)
                self.recording = self._span.is_recording()
        self._quotes = self.recording and is_on(capture)

    def __enter__(self) -> Self:
        if self._span is not None:  # recording or not, so that its children are sampled alike
            trace, context = _api()
            self._attached = context.attach(trace.set_span_in_context(self._span))
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self._span is None:
            return
        _, context = _api()
        context.detach(self._attached)
        if self.recording:
            with guard:
                self._span.set_attributes(without_gaps(self._described))
                if error is not None:
                    self._fail(self._span, error)
        self.recording = False
        with guard:
            self._span.end()

    def describe(self, build: Callable[[_T], Attributes], subject: _T) -> None:
        """Add the attributes that `build` makes of `subject`. It runs only if they will be kept.

        They are set together when the span ends, since each call to the SDK has a fixed cost.
        """
        if self.recording:
            with guard:
                self._described |= build(subject)

    def quote(self, build: Callable[[Capture, _T], Attributes], subject: _T) -> None:
        """The same for content, which has to have been asked for."""
        if self._quotes:
            self.describe(lambda it: build(self.capture, it), subject)

    def event(self, name: str, attributes: Attributes) -> None:
        if self._span is not None and self.recording:
            with guard:
                self._span.add_event(name, without_gaps(attributes))

    def _fail(self, span: trace.Span, error: BaseException) -> None:
        """Not `record_exception()`: an error's text may quote a prompt, a reply or a tool."""
        from opentelemetry.trace import StatusCode

        span.set_attribute(names.ERROR_TYPE, error_type(error))
        if isinstance(error, asyncio.CancelledError):
            return  # a reader who leaves is no reason for an alert
        status = error.status if isinstance(error, ProviderError) else None
        summary = type(error).__name__ + (f" (HTTP {status})" if status else "")
        span.set_status(StatusCode.ERROR, summary)
        details = {names.EXCEPTION_TYPE: class_name(error)}
        if self._quotes:
            with guard:
                details[names.EXCEPTION_MESSAGE] = as_text(self.capture, str(error))
                if not isinstance(error, StackLLMError):
                    frames = "".join(traceback.format_tb(error.__traceback__))
                    details[names.EXCEPTION_STACKTRACE] = as_text(self.capture, frames)
        span.add_event(names.EXCEPTION, details)
