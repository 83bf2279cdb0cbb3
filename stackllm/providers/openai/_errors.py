"""The errors of OpenAI and compatible servers, where they go beyond what the status says."""

from dataclasses import replace

from ..._records.errors import (
    BillingError,
    InvalidModelError,
    ModelNotLoadedError,
    ProviderError,
    UnsupportedContentBlockError,
)
from ..._util.json import Json
from .._http.failure import Failure, Kind

_KINDS: dict[str, Kind] = {
    r"insufficient_quota|credit_balance_exhausted|billing_not_active": BillingError,
    r"\w+_spend_limit_exceeded|billing_hard_limit_reached": BillingError,
    r"exceeded_current_quota_error": BillingError,
    r"model_not_found|model_decommissioned": InvalidModelError,
    r"model_not_loaded": ModelNotLoadedError,
    r"invalid_image\w*|image_parse_error": UnsupportedContentBlockError,
}

_STATUSES = {
    "invalid_api_key": 401,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "context_length_exceeded": 400,
    "invalid_request_error": 400,
    "authentication_error": 401,
}


def holder(payload: Json) -> Json | None:
    """The object that holds an error sent under status 200: the body, or its first choice."""
    if payload.get("error"):
        return payload
    if choices := payload.get("choices"):
        first = choices[0] if type(choices) is list else None
        return first if type(first) is dict and first.get("error") else None
    # vLLM and Mistral put no envelope around an error.
    return payload if payload.get("object") == "error" or _is_bare_error(payload) else None


def error(failure: Failure) -> ProviderError:
    inner = holder(failure.body) if isinstance(failure.body, dict) else None
    result = replace(failure, body=inner or failure.body).error(_KINDS, _STATUSES)
    result.raw = failure.body
    return result


def _is_bare_error(payload: Json) -> bool:
    coded = payload.get("code") or payload.get("status_code") or payload.get("type") == "error"
    return bool(payload.get("detail") or (coded and payload.get("message")))
