"""A cached reply as versioned JSON. Every later release must still read version 1."""

from decimal import Decimal

from pydantic_core import from_json, to_json

from stackllm import InvalidRequestError, Response, Tokens

_FORMAT = "stackllm.cache"
_VERSION = 1
# These describe the call that was made, or are worked out anew by the layers further out.
_NOT_KEPT = ("headers", "metadata", "tokens", "earlier_tokens", "cached", "parsed")


def dump_entry(response: Response, now: float) -> bytes | None:
    """None if some layer has put into the response what JSON can't hold."""
    kept = {name: value for name, value in response.to_dict().items() if name not in _NOT_KEPT}
    entry = {"format": _FORMAT, "version": _VERSION, "stored": now, "response": kept}
    if response.cost is not None:  # Cost sits further in, so it never sees a hit to price it at 0
        entry["priced"] = True
    try:
        return to_json(entry)
    except ValueError:
        return None


def load_entry(data: bytes, stored_after: float) -> Response | None:
    """A hit that shares nothing with any other, or None if the entry is too old or unreadable."""
    try:
        entry = from_json(data)
        if (entry["format"], entry["version"]) != (_FORMAT, _VERSION):
            return None
        if entry["stored"] <= stored_after:
            return None
        tokens = Tokens(0, 0, cost=Decimal(0) if entry.get("priced") else None)
        free = {"cached": True, "tokens": tokens}
        return Response.parse(entry["response"] | free, "response")
    except (ValueError, LookupError, TypeError, InvalidRequestError):
        return None
