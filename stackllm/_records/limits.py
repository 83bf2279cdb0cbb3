"""Bounds on what a provider will read."""

from pydantic import Field

from .._util.json import PARSER_DEPTH
from .record import Record

_MIB = 1024 * 1024


class Limits(Record):
    """Set well above real use, so that only a broken server or a runaway input meets them."""

    max_reply_bytes: int = Field(default=128 * _MIB, gt=0)
    """One reply, streamed or not, after decompression."""
    max_event_bytes: int = Field(default=32 * _MIB, gt=0)
    """One event of a stream."""
    max_json_depth: int = Field(default=128, gt=0, le=PARSER_DEPTH)
    """Nested objects and arrays in a reply, a tool call's arguments or structured output."""
    max_schema_depth: int = Field(default=64, gt=0, le=PARSER_DEPTH)
    """Nested objects and arrays in a tool's or a response's schema."""
