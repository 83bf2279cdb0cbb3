"""Vectors inside a `Response`.

They are kept as rows, in the encoding that they arrived in: a list of numbers, or little-endian
float32 in base64. A cache entry is then no larger than the reply was.
"""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Any

from ..._records.blocks import OpaqueBlock
from ..._records.messages import AssistantMessage
from ..._records.response import Response

Row = str | list[float]

_KIND = "embeddings"


def as_message(rows: Sequence[Row]) -> AssistantMessage:
    return AssistantMessage(content=[OpaqueBlock(data={"type": _KIND, "rows": list(rows)})])


def rows_of(response: Response) -> list[Row]:
    blocks = (block.data for block in response.message.blocks if block.type == "opaque")
    return [row for data in blocks if data.get("type") == _KIND for row in data["rows"]]


def as_vector(row: Row) -> list[float]:
    return list(map(float, row) if isinstance(row, list) else _unpack(row))


def width_of(row: Any) -> int:
    """The number of dimensions. Raises ValueError or TypeError unless `row` is a vector."""
    numbers = _unpack(row) if isinstance(row, str) else row
    if not isinstance(numbers, list | tuple) or not numbers:
        raise ValueError("it has an embedding that is empty or isn't a list")
    try:
        is_finite = math.isfinite(sum(numbers, 0.0))
    except (TypeError, OverflowError):
        raise TypeError("it has an embedding that isn't a flat list of numbers") from None
    if not is_finite:
        raise ValueError("it has an embedding that holds NaN or infinity")
    return len(numbers)


def _unpack(row: str) -> tuple[float, ...]:
    data = base64.b64decode(row, validate=True)
    if len(data) % 4:
        raise ValueError(f"it has a base64 embedding of {len(data)} bytes, which isn't float32")
    return struct.unpack(f"<{len(data) // 4}f", data)
