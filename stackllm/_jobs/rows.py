"""Turning the caller's `(id, input)` pairs into rows that know their request and stored reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._chain import Layer
from .._records.errors import InvalidRequestError
from .._records.request import Request
from .._records.response import Response
from . import stored
from .checkpoint import Checkpoint
from .map import Outcome, SharedArguments

_NOT_SETTINGS = {"messages", "system", "context", "headers"}


class Snapshot(NamedTuple):
    """A pair from the source, copied."""

    id: Any
    arguments: dict[str, Any] | Exception
    has_settings: bool
    """Its settings may differ from the shared ones."""


@dataclass(frozen=True, slots=True)
class Row:
    """A row that has to be sent."""

    id: Any
    stored_id: str
    request: Request
    digest: str

    def save(self, response: Response, checkpoint: Checkpoint) -> None:
        checkpoint.save(self.stored_id, self.digest, stored.encode_response(response))


class RowReader:
    """Raises at construction if the shared arguments are wrong, since every row would fail."""

    def __init__(
        self, build: Callable[..., Request], layers: Sequence[Layer], shared: Mapping[str, Any]
    ) -> None:
        self._build = build
        self.layers = layers
        self._shared = SharedArguments(shared)
        self.sample = build(**self._shared.merged_with("any row"))
        """The request of a row that has no arguments of its own."""
        self._shared_settings = stored.digest_settings(self.sample, layers)

    def snapshot(self, pair: object) -> Snapshot:
        """Call this before reading the next pair, since the source may reuse its objects."""
        if isinstance(pair, str | bytes) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(
                f"each row must be a pair (id, input), not {pair!r:.80}; if the inputs always "
                "come in the same order, enumerate(inputs) will do"
            )
        id, item = pair
        has_settings = isinstance(item, Mapping) and not item.keys() <= _NOT_SETTINGS
        try:
            return Snapshot(id, self._shared.merged_with(item), has_settings)
        except Exception as error:
            return Snapshot(id, error, has_settings)

    def read(self, snapshot: Snapshot, checkpoint: Checkpoint) -> Row | tuple[Any, Outcome]:
        """A row to send, or the id with its outcome if that is stored or the input is invalid."""
        id, arguments, has_settings = snapshot
        stored_id = stored.encode_id(id)
        if not checkpoint.is_new_id(stored_id):
            raise InvalidRequestError(
                f"duplicate row id {id!r:.80}; the rows before it are in the checkpoint, "
                "so give each row an id of its own and run again"
            )
        if isinstance(arguments, Exception):
            return id, arguments
        try:
            request = self._build(**arguments)
            own = stored.digest_settings(request, self.layers) if has_settings else None
            digest = stored.digest_request(request, own or self._shared_settings)
        except Exception as error:
            return id, error
        reply = checkpoint.load(stored_id, digest)
        if reply is not None and (response := stored.decode_response(reply, request)):
            return id, response
        return Row(id, stored_id, request, digest)
