"""Anthropic's errors need nothing beyond the shared table."""

from .._http.failure import Kind

KINDS: dict[str, Kind] = {}
STATUSES: dict[str, int] = {}
