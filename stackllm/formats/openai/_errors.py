"""Where OpenAI-compatible servers put an error inside a reply whose status is 200."""

from dataclasses import replace

from ..._records.errors import ProviderError
from ..._util.json import Json
from .._failure import Failure, failed_base_resp


def holder(payload: Json) -> Json | None:
    """The object that holds an error sent under status 200: the body, or its first choice."""
    if payload.get("error") or ("base_resp" in payload and failed_base_resp(payload)):
        return payload
    if choices := payload.get("choices"):
        first = choices[0] if type(choices) is list else None
        return first if type(first) is dict and first.get("error") else None
    # vLLM and Mistral put no envelope around an error.
    return payload if payload.get("object") == "error" or _is_bare_error(payload) else None


def error(failure: Failure) -> ProviderError:
    inner = holder(failure.body) if isinstance(failure.body, dict) else None
    result = replace(failure, body=inner or failure.body).error()
    result.raw = failure.body
    return result


def _is_bare_error(payload: Json) -> bool:
    coded = payload.get("code") or payload.get("status_code") or payload.get("type") == "error"
    return bool(payload.get("detail") or (coded and payload.get("message")))
