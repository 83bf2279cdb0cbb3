"""Sending a batched row through the client's layers, with a batch in place of the provider."""

from __future__ import annotations

import math
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Literal

from .._chain import Handler, Layer, compose
from .._records.batch import BatchEntry
from .._records.errors import InvalidRequestError, ProviderError
from .._records.progress import Delivery
from .._records.request import Request
from .._records.response import Response
from ..providers._batches import batch_format_for, response_for
from . import stored
from .dispatcher import Dispatcher
from .journal import StoredRequest
from .rows import Row

Mode = bool | Literal["cancel"]
"""`bulk()`'s argument `batch`."""
Limiter = Callable[[Handler, Request], Awaitable[Response]]

# The places of the layers that don't apply to a batch.
_PER_CALL = ("Timeout", "Fallback", "Balance")
_PER_ATTEMPT = ("CircuitBreaker", "Retry", "RateLimit")


class _NotSubmittedError(ProviderError):
    """No batch has the request, and this run submits none."""


def check_batchable(request: Request, layers: Sequence[Layer]) -> None:
    batch_format_for(request.provider)
    if any(_place(layer) == "ToolLoop" for layer in layers):
        raise InvalidRequestError(
            "batch=True can't be used with ToolLoop, since each turn could take a day and a "
            "restart would run the tools again; use a client without it, or a live job"
        )


class BatchSender:
    """Puts `request.batch` on each request just outside `Budget` and `Cost`, and batches it.

    In a live job it serves the rows that an earlier run left in a batch. Any further request of
    such a row is sent live, through `limit`.
    """

    def __init__(
        self, dispatcher: Dispatcher, layers: Sequence[Layer], mode: Mode, limit: Limiter
    ) -> None:
        self._dispatcher, self._mode, self._limit = dispatcher, mode, limit
        priced = (n for n, layer in enumerate(layers) if _place(layer) in ("Budget", "Cost"))
        split = next(priced, len(layers))
        outer, inner = layers[:split], layers[split:]
        self._outer, self._inner = _for_batches(outer), _for_batches(inner)
        self._live = compose([*(x for x in outer if _place(x) in _PER_ATTEMPT), *inner])

    def handler(self, entries: RowEntries) -> Handler:
        async def enter(request: Request, call_next: Handler) -> Response:
            entry = entries.claim(request)
            # A stored entry passes through even if it wasn't submitted, to free its reservation.
            if self._mode is True or entry.is_stored:
                batch_format_for(request.provider)
                entry.is_withdrawn = self._mode is not True and not entry.submitted
                with suppress(_NotSubmittedError):
                    return await call_next(request.replace(batch=entry))
            if self._mode == "cancel":
                raise _unsent(ProviderError, "the job was cancelled, so this row wasn't sent")
            return await self._limit(self._live, request)

        async def send(request: Request, call_next: Handler) -> Response:
            entry = request.batch
            if not isinstance(entry, Entry) or entry.is_used:  # an inner layer has asked again
                entry = entries.claim(request)
            return await self._send(request, entry)

        chain = compose([*self._outer, enter, *self._inner, send])
        # No batch streams, so the client replays the reply to the caller's `on_event`. `Cache`
        # merges only calls with equal `max_wait`, so no live call waits hours for a batched twin.
        return lambda request: chain(request.replace(on_event=None, max_wait=math.inf))

    async def _send(self, request: Request, entry: Entry) -> Response:
        entry.is_used, dispatcher = True, self._dispatcher
        if not entry.is_stored:
            entry.store()
        while (result := dispatcher.journal.result(entry.id)) is None:
            if entry.is_withdrawn or not (self._mode is True or entry.submitted):
                raise _unsent(_NotSubmittedError)
            await dispatcher.wait(entry.id, request)
        return await response_for(result, request)


def _unsent(kind: type[ProviderError], message: str = "no batch has the request") -> ProviderError:
    error = kind(message)
    error.delivery = Delivery()
    return error


def _for_batches(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if _place(layer) not in (*_PER_CALL, *_PER_ATTEMPT)]


def _place(layer: Layer) -> object:
    return getattr(layer, "place", None)


class Entry(BatchEntry):
    """`request.batch`, backed by the journal."""

    def __init__(self, dispatcher: Dispatcher, record: StoredRequest, *, is_stored: bool) -> None:
        self.id, self.reserved_at = record.id, record.reserved_at
        self.is_stored = is_stored
        self.is_used = False
        """A call has reached the dispatcher with it."""
        self.is_withdrawn = False
        """It will never be submitted. It counts as ended, so that no budget holds it back."""
        self.callbacks: list[Callable[[], Awaitable[object]]] = []
        self._dispatcher, self._record = dispatcher, record

    @property
    def submitted(self) -> bool:
        return self.is_withdrawn or self._state()[0] is not None

    @property
    def ended(self) -> bool:
        return self.is_withdrawn or self._state()[1]

    def store(self) -> None:
        self._dispatcher.journal.add(self._record._replace(reserved_at=self.reserved_at))
        self.is_stored = True

    def record_reservation(self, now: float) -> None:
        self.reserved_at = now
        self.store()

    def when_finished(self, callback: Callable[[], Awaitable[object]]) -> None:
        self.callbacks.append(callback)

    def seconds_idle(self) -> float:
        return self._dispatcher.seconds_idle()

    def _state(self) -> tuple[str | None, bool]:
        return self._dispatcher.journal.state(self.id) if self.is_stored else (None, False)


class RowEntries:
    """One row's entries. A row has several when a layer such as `Reask` asks again."""

    def __init__(self, dispatcher: Dispatcher, row: Row) -> None:
        self._dispatcher, self._row = dispatcher, row
        self._unclaimed = dispatcher.journal.requests_of(row.stored_id, row.digest)
        self._claimed: list[Entry] = []
        self.is_resumed = bool(self._unclaimed)

    def claim(self, request: Request) -> Entry:
        """The entry that an earlier run had for this request, or else a new one."""
        provider, messages = request.provider, stored.digest_request(request, b"")
        turn = f"{provider.wire_format} {provider.model} {len(request.messages)}"
        # Equal messages are preferred but not required, since a layer may add today's date.
        earlier = [record for record in self._unclaimed if record.turn == turn]
        if earlier:
            record = min(earlier, key=lambda record: record.messages != messages)
            self._unclaimed.remove(record)
        else:
            row = self._row
            record = StoredRequest(os.urandom(12).hex(), row.stored_id, row.digest, turn, messages)
        self._claimed.append(entry := Entry(self._dispatcher, record, is_stored=bool(earlier)))
        return entry

    async def finish(self) -> None:
        """Forget the requests of a row that has its outcome, unless a batch still has one."""
        if not any(entry.submitted and not entry.ended for entry in self._claimed):
            await self._forget(self._claimed, [record.id for record in self._unclaimed])

    async def suspend(self) -> None:
        """Forget only the failed requests, as the job stops, so that a later run resends them."""
        results = [(entry, self._dispatcher.journal.result(entry.id)) for entry in self._claimed]
        await self._forget(
            [e for e, result in results if result and result.kind != "succeeded"], []
        )

    async def _forget(self, entries: list[Entry], others: list[str]) -> None:
        self._dispatcher.journal.forget([*(entry.id for entry in entries), *others])
        for entry in entries:
            for callback in entry.callbacks:
                await callback()
