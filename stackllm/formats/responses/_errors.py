"""Where the Responses API puts an error inside a reply whose status is 200."""

from dataclasses import replace

from ..._records.errors import ProviderError
from ..._util.json import Json
from .._failure import Failure


def reports_error(payload: Json) -> bool:
    failed = payload.get("type") in ("error", "response.failed")
    return failed or payload.get("status") == "failed" or bool(payload.get("error"))


def error(failure: Failure) -> ProviderError:
    body = failure.body
    if isinstance(body, dict) and body.get("type") == "response.failed":
        body = body.get("response")
    result = replace(failure, body=body).error()
    result.raw = failure.body
    return result
