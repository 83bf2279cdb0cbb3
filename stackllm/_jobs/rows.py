"""Turning the caller's `(id, input)` pairs into rows that know their request and stored reply."""

import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .._chain import Layer
from .._records.errors import InvalidRequestError
from .._records.request import Request
from .._records.response import Response
from . import stored
from .checkpoint import Checkpoint, Key
from .map import Outcome, SharedArguments

Changed = Literal["reuse", "resend"] | None
"""`bulk()`'s argument `changed`."""

_NOT_SETTINGS = {"messages", "system", "context", "headers"}


class Snapshot(NamedTuple):
    """A pair from the source, copied."""

    id: Any
    arguments: dict[str, Any] | Exception
    own: frozenset[str] = frozenset()
    """The names of the arguments that the row itself gave."""
    context: str = ""
    """A digest of the plain data in its context."""


@dataclass(frozen=True, slots=True)
class Row:
    """A row that has to be sent."""

    id: Any
    key: Key
    request: Request
    arguments: dict[str, Any] | None
    """`complete()`'s arguments. None if the row gave only `messages` and `system`."""


class ShelvedRow(NamedTuple):
    """A row whose messages are on disk while it waits."""

    id: Any
    key: Key
    arguments: dict[str, Any] | None


class RowReader:
    """Raises at construction if the shared arguments are wrong, since every row would fail."""

    def __init__(
        self,
        build: Callable[..., Request],
        layers: Sequence[Layer],
        shared: Mapping[str, Any],
        changed: Changed,
    ) -> None:
        if changed not in (None, "reuse", "resend"):
            raise ValueError(f"changed must be 'reuse' or 'resend', not {changed!r}")
        self._build, self._changed = build, changed
        self.layers = layers
        self._shared = SharedArguments(shared)
        self.sample = build(**self._shared.merged_with("any row"))
        """The request of a row that has no arguments of its own."""
        self._shared_settings = stored.digest_settings(self.sample, layers)
        # Read once, since tools may change the context's values while the job runs.
        self._plain_context = stored.plain_data(self.sample.context)
        self._context = stored.digest_context(self._plain_context)
        self._origin = stored.origin(self.sample, self._context)
        self._earlier_settings: dict[int | None, bytes] = {}
        """The shared settings' digest under each other `max_tokens` that a run has had."""

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Make this run's address and context the job's, or raise if its rows had others."""
        earlier = checkpoint.setting("origin")
        if earlier == self._origin:
            return
        if earlier is not None and checkpoint.has_rows():
            self._require_decision(checkpoint, "rows that came", earlier, self._origin)
            # Rows from a release that kept no origins have that of the first run to open them.
            checkpoint.set_origins(None, earlier)
            if self._changed == "reuse":
                checkpoint.set_origins(earlier, self._origin)
        checkpoint.set_setting("origin", self._origin)

    def adopt_limit(self, checkpoint: Checkpoint) -> None:
        """Remember each run's `max_tokens`, so that raising it for one row doesn't resend all."""
        limits = json.loads(checkpoint.setting("max_tokens") or "[]")
        if (own := self.sample.config.max_tokens) not in limits:
            checkpoint.set_setting("max_tokens", json.dumps([*limits, own]))
        self._earlier_settings = {n: self._digest_under(n, self.sample) for n in limits if n != own}

    def snapshot(self, pair: object) -> Snapshot:
        """Call this before reading the next pair, since the source may reuse its objects."""
        if isinstance(pair, str | bytes) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(
                f"each row must be a pair (id, input), not {pair!r:.80}; if the inputs always "
                "come in the same order, enumerate(inputs) will do"
            )
        id, item = pair
        own = item if isinstance(item, Mapping) and "messages" in item else {}
        try:
            arguments, context = self._shared.merged_with(item), self._context
            if own.get("context"):
                plain = self._plain_context | stored.plain_data(own["context"])
                context = stored.digest_context(plain)
        except Exception as error:
            return Snapshot(id, error)
        return Snapshot(id, arguments, frozenset(own), context)

    def read(self, snapshot: Snapshot, checkpoint: Checkpoint) -> Row | tuple[Any, Outcome]:
        """A row to send, or the id with its outcome if that is stored or the input is invalid."""
        id, arguments, own, context = snapshot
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
            settings = stored.digest_settings(request, self.layers) if own - _NOT_SETTINGS else None
            digest = stored.digest_request(request, settings or self._shared_settings)
        except Exception as error:
            return id, error
        key = Key(stored_id, digest, stored.origin(request, context) if own else self._origin)
        for earlier in checkpoint.other_origins(key):
            if earlier is not None:
                self._require_decision(checkpoint, f"row {id!r:.80}", earlier, key.origin)
            if earlier is None or self._changed == "reuse":
                checkpoint.set_origins(earlier, key.origin, stored_id)
        reply = checkpoint.load(key)
        if reply is not None and (response := stored.decode_response(reply, request)):
            return id, response
        for limit, shared in self._earlier_settings.items():
            old = self._digest_under(limit, request) if settings else shared
            reply = checkpoint.load(key._replace(request=stored.digest_request(request, old)))
            response = None if reply is None else stored.decode_response(reply, request)
            if response and _fits(response, request.config.max_tokens):
                return id, response
        return Row(id, key, request, arguments if own - {"messages", "system"} else None)

    def shelve(self, row: Row, checkpoint: Checkpoint) -> ShelvedRow:
        checkpoint.spool(f"row {row.key.id}", pickle.dumps(row.request.messages))
        rest = row.arguments and row.arguments | {"messages": None, "system": None}
        return ShelvedRow(row.id, row.key, rest)

    def restore(self, row: ShelvedRow, checkpoint: Checkpoint) -> Row:
        messages = pickle.loads(checkpoint.spooled(name := f"row {row.key.id}"))
        checkpoint.unspool(name)
        arguments = row.arguments or self._shared.merged_with(messages)
        request = self._build(**arguments | {"messages": messages, "system": None})
        return Row(row.id, row.key, request, row.arguments)

    def _digest_under(self, limit: int | None, request: Request) -> bytes:
        config = request.config.replace(max_tokens=limit)
        return stored.digest_settings(request.replace(config=config), self.layers)

    def _require_decision(self, checkpoint: Checkpoint, what: str, old: str, new: str) -> None:
        if self._changed is None:
            was, now = map(stored.address_of, (old, new))
            how = f"{was}, and this run calls {now}" if was != now else "a run with other context"
            raise checkpoint.error(
                f"has {what} from {how}. Pass changed='reuse' to keep such rows, or "
                "changed='resend' to send them again (--changed on the command line)"
            )


def _fits(response: Response, limit: int | None) -> bool:
    """Whether the reply ended by itself, and is known to be within `limit`."""
    is_within = limit is None or 0 < (response.tokens.output or 0) <= limit
    return response.finish_reason != "length" and is_within
