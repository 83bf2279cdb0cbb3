"""Gemini's errors need nothing beyond the shared table."""

from ..._records.errors import ProviderError
from .._http.failure import Failure


def error(failure: Failure) -> ProviderError:
    return failure.error()
