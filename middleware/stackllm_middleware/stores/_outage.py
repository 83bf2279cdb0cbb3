"""Telling callers and operators that a store is down."""

from stackllm import Observer, StoreUnavailableError

PAUSE = 1.0
"""Seconds to leave a store alone once it is down."""


def unavailable(message: str) -> StoreUnavailableError:
    """The error for an outage that should pass, which `Retry` waits out."""
    error = StoreUnavailableError(message, retry_after=PAUSE)
    error.retryable = True
    return error


class Outages:
    """Reports the failures that a layer carries on after: each on its span, the first in a log."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self.ongoing = False

    def report(self, error: StoreUnavailableError, observer: Observer) -> None:
        import logging

        observer.note("store_unavailable", message=str(error))
        if not self.ongoing:
            logging.getLogger("stackllm").warning("%s; %s", error, self._consequence)
        self.ongoing = True
