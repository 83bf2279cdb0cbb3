"""Gemini's errors, where they go beyond what the status says."""

from ..._records.errors import AuthenticationError, BillingError, ProviderError, RateLimitError
from .._http.failure import Failure, Kind, seconds_in

_KINDS: dict[str, Kind] = {
    r"API_KEY_\w+": AuthenticationError,
    r"BILLING_DISABLED|exceeded its (monthly )?spending cap": BillingError,
}

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
}


def error(failure: Failure) -> ProviderError:
    result = failure.error(_KINDS, _STATUSES)
    for detail in failure.details:
        if result.retry_after is None and "retryDelay" in detail:
            result.retry_after = seconds_in(str(detail["retryDelay"]).removesuffix("s"))
    # A spent daily quota comes with a delay of seconds too, after which it is still spent.
    if isinstance(result, RateLimitError) and "PerDay" in str(failure.details):
        result.retryable = False
    return result
