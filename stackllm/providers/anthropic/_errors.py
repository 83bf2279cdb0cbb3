"""Anthropic's errors, where they go beyond what the status says."""

from ..._records.errors import BillingError, UnsupportedContentBlockError
from .._http.failure import Kind

KINDS: dict[str, Kind] = {
    r"billing_error|\w+_spend_limit_reached": BillingError,
    r"reached your specified .*usage limits": BillingError,
    r"media_(download|processing)_failed|image_dimensions_too_large": UnsupportedContentBlockError,
}

STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
