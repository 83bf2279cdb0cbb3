"""What the formats' embedding codecs share, and how a `Response` holds vectors.

Vectors are kept as rows, in the encoding that they arrived in: a list of numbers, or
little-endian float32 in base64. A cache entry is then no larger than the reply was.
"""

import base64
import math
import re
import struct
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from .._records.blocks import OpaqueBlock
from .._records.embeddings import EmbeddingRequest
from .._records.errors import ContextOverflowError, InvalidRequestError, InvalidResponseError
from .._records.messages import AssistantMessage
from .._records.request import Request
from .._records.response import Response, Usage
from .._records.tokens import Tokens
from .._util.json import Json
from ._codec import Codec
from ._mapping.reading import label

Row = str | list[float] | bytes
"""Bytes are little-endian float32. No service sends them, but a long call keeps its rows so."""

_KIND = "embeddings"
_ABOUT_SIZE = re.compile(
    r"batch|per request|payload|array length|too (many|large|big)|(max|most|more than|exceed|up to)"
    r".{0,40}\b(inputs|texts|items|instances|elements|documents|requests|strings|bytes)\b",
    re.IGNORECASE,
)


class EmbeddingCodec(Codec):
    """Goes before a vendor's chat codec in a class's bases, to keep its address and errors."""

    operation = "embeddings"
    rows_key: ClassVar[str]
    """The key of a reply's body that holds the vectors."""

    @abstractmethod
    def encode_texts(self, request: EmbeddingRequest, texts: list[str]) -> Json: ...

    @abstractmethod
    def rows(self, items: Any) -> Sequence[Row]:
        """The vectors in the texts' order, given what a reply has under `rows_key`."""

    @abstractmethod
    def input_tokens(self, body: Json) -> int | None: ...

    @abstractmethod
    def batch_limits(self, service: str | None, extras: Mapping[str, Any]) -> tuple[int, int]:
        """The most texts, and the most tokens, that the named host takes in one request."""

    def truncated(self, items: Any) -> list[bool]:
        """For each text, whether the service says that it embedded only the start."""
        return []

    def encode(self, request: Request) -> Json:
        assert isinstance(request, EmbeddingRequest)
        return self.encode_texts(request, [message.text for message in request.messages])

    def decode(self, request: Request, body: Json) -> Response:
        assert isinstance(request, EmbeddingRequest)
        rows, used = self.rows(body[self.rows_key]), self.input_tokens(body)
        response = Response(
            message=AssistantMessage(),
            usage=Usage(prompt_tokens=used, total_tokens=used),
            tokens=Tokens(used, 0),
            model=label(body.get("model")),
        )
        if problem := mismatch(request, [width_of(row) for row in rows]):
            # The reply has been paid for, so the error carries its usage.
            raise InvalidResponseError(
                f"{request.provider.name} returned {problem}", status=200, response=response
            )
        cut = self.truncated(body[self.rows_key])
        if any(cut) and request.config.extras.get("autoTruncate") is not True:
            raise ContextOverflowError(
                f"{request.provider.name} embedded only the start of {sum(cut)} text(s), first the "
                f"one at position {cut.index(True)} of its request; split texts that are too long "
                "for the model, or accept the loss with config={'autoTruncate': True}",
                status=200,
                response=response,
            )
        return response.replace(message=as_message(rows))


def mismatch(request: EmbeddingRequest, widths: Sequence[int]) -> str | None:
    """What is wrong with vectors of these sizes as the answer to `request`, if anything is."""
    if len(widths) != len(request.messages):
        return f"{len(widths)} vector(s) for {len(request.messages)} text(s)"
    if len(set(widths)) > 1:
        return f"vectors of different sizes: {sorted(set(widths))}"
    if widths and request.dimensions not in (None, widths[0]):
        return (
            f"vectors of {widths[0]} dimensions, not the {request.dimensions} asked for; "
            "this model or server can't shorten them, so leave dimensions out"
        )
    return None


def as_message(rows: Sequence[Row]) -> AssistantMessage:
    return AssistantMessage(content=[OpaqueBlock(data={"type": _KIND, "rows": list(rows)})])


def rows_of(response: Response) -> list[Row]:
    blocks = (block.data for block in response.message.blocks if block.type == "opaque")
    return [row for data in blocks if data.get("type") == _KIND for row in data["rows"]]


def as_vector(row: Row) -> list[float]:
    return list(map(float, row) if isinstance(row, list) else _unpack(row))


def compacted(row: Row) -> bytes:
    if isinstance(row, list):
        return struct.pack(f"<{len(row)}f", *row)
    return base64.b64decode(row) if isinstance(row, str) else row


def is_refused_for_size(error: BaseException) -> bool:
    """Whether a service has refused a request that it might take in two halves."""
    if not isinstance(error, InvalidRequestError) or error.status not in (400, 413, 422):
        return False
    return error.status == 413 or bool(_ABOUT_SIZE.search(str(error)))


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


def _unpack(row: str | bytes) -> tuple[float, ...]:
    data = base64.b64decode(row, validate=True) if isinstance(row, str) else row
    if len(data) % 4:
        raise ValueError(f"it has a base64 embedding of {len(data)} bytes, which isn't float32")
    return struct.unpack(f"<{len(data) // 4}f", data)
