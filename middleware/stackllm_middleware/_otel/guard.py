"""Telemetry may fail, but a call may not fail because of it."""

import logging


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
