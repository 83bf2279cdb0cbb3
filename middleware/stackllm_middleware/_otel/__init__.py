"""Spans and metrics by the OpenTelemetry GenAI conventions, for `CallSpan` and `Tracing`."""
