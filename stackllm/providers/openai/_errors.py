"""The errors of OpenAI and compatible servers, where they go beyond what the status says."""

from ..._errors import (
    BillingError,
    InvalidModelError,
    ModelNotLoadedError,
    UnsupportedContentBlockError,
)
from .._failure import Kind

KINDS: dict[str, Kind] = {
    r"insufficient_quota|credit_balance_exhausted|billing_not_active": BillingError,
    r"\w+_spend_limit_exceeded|billing_hard_limit_reached": BillingError,
    r"model_not_found|model_decommissioned": InvalidModelError,
    r"model_not_loaded": ModelNotLoadedError,
    r"invalid_image\w*|image_parse_error": UnsupportedContentBlockError,
}

STATUSES = {
    "invalid_api_key": 401,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "context_length_exceeded": 400,
    "invalid_request_error": 400,
    "authentication_error": 401,
}
