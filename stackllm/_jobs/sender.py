"""Sending a batched row through the client's layers, with a batch in place of the provider."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Literal

from .._chain import Handler, Layer, compose
from .._records.batch import BatchEntry
from .._records.errors import CheckpointError, InvalidRequestError, ProviderError
from .._records.progress import Delivery
from .._records.request import Request
from .._records.response import Response
from .._stack import place_of
from ..providers._batches import batch_format_for, response_for
from . import stored
from .checkpoint import Key
from .dispatcher import Dispatcher
from .journal import StoredRequest

Mode = bool | Literal["cancel"]
"""`bulk()`'s argument `batch`."""
Limiter = Callable[[Handler, Request], Awaitable[Response]]

# The places of the layers that don't apply to a batch.
_PER_CALL = ("Timeout", "Fallback", "Balance")
_PER_ATTEMPT = ("CircuitBreaker", "Retry", "RateLimit")
_OBSERVERS = ("CallSpan", "Logging", "Tracing")


class NeedsMaxTokensError(InvalidRequestError):
    """A batch can't be stopped at the cap, so a budget has to know each reply's limit."""


class _NotSubmittedError(ProviderError):
    """No batch has the request, and this run submits none."""


def check_batchable(request: Request, layers: Sequence[Layer]) -> None:
    batch_format_for(request.provider)
    if any(place_of(layer) == "ToolLoop" for layer in layers):
        raise InvalidRequestError(
            "batch=True can't be used with ToolLoop, since each turn could take a day and a "
            "restart would run the tools again; use a client without it, or a live job"
        )


class BatchSender:
    """Puts `request.batch` on each request just outside `Budget` and `Cost`, and batches it.

    In a live job it serves the rows that an earlier run left in a batch. Any further request of
    such a row is sent live, through `limit`. `sample` has the job's shared arguments.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        layers: Sequence[Layer],
        sample: Request,
        mode: Mode,
        limit: Limiter,
    ) -> None:
        self.dispatcher, self._journal = dispatcher, dispatcher.journal
        self.held: set[str] = set()
        """The ids of the requests that a row of this run will settle."""
        self.settling = asyncio.Lock()
        """Keeps a row from taking up a request while that is being settled without it."""
        self._sample, self._mode, self._limit = sample, mode, limit
        priced = (n for n, layer in enumerate(layers) if place_of(layer) in ("Budget", "Cost"))
        split = next(priced, len(layers))
        outer, inner = layers[:split], layers[split:]
        self._outer, self._inner = (_without(x, *_PER_CALL, *_PER_ATTEMPT) for x in (outer, inner))
        self._budgets = [layer for layer in layers if place_of(layer) == "Budget"]
        self._live = compose([*(x for x in outer if place_of(x) in _PER_ATTEMPT), *inner])

    def hold(self, key: Key) -> bool:
        """Leave a row's stored requests to that row. Returns whether it has any."""
        self.held.update(ids := [record.id for record in self._journal.requests_of(key)])
        return bool(ids)

    def adopt(self, key: Key) -> bool:
        """Give a row the requests of an identical one that this run hasn't taken up."""
        for other in self._journal.twins_of(key):
            if not any(record.id in self.held for record in self._journal.requests_of(other)):
                self._journal.move(other, key.id)
                return self.hold(key)
        return False

    def handler(self, entries: RowEntries, *, is_quiet: bool) -> Handler:
        async def enter(request: Request, call_next: Handler) -> Response:
            entry = entries.claim(request)
            # A stored entry passes through even if it wasn't submitted, to free its reservation.
            if self._mode is True or entry.is_stored:
                batch_format_for(request.provider)
                entry.is_withdrawn = self._mode is not True and not entry.submitted
                if self._budgets and not entry.submitted:
                    _require_max_tokens(request)
                with suppress(_NotSubmittedError):
                    return await call_next(request.replace(batch=entry))
            if self._mode == "cancel":
                raise _unsent(ProviderError, "the job was cancelled, so this row wasn't sent")
            return await self._limit(self._live, request)

        async def send(request: Request, call_next: Handler) -> Response:
            entry = request.batch
            if not isinstance(entry, Entry) or entry.is_used:  # an inner layer has asked again
                entry = entries.claim(request)
            entry.is_used = True
            if not entry.is_stored:
                entry.store()
            while (result := self._journal.result(entry.id)) is None:
                if entry.is_withdrawn or not (self._mode is True or entry.submitted):
                    raise _unsent(_NotSubmittedError)
                await entries.wait(entry, request)
            return await response_for(result, request)

        layers = [*self._outer, enter, *self._inner, send]
        chain = compose(_without(layers, *_OBSERVERS) if is_quiet else layers)
        # No batch streams, so the client replays the reply to the caller's `on_event`. `Cache`
        # merges only calls with equal `max_wait`, so no other call follows one that waits hours.
        max_wait = math.inf if entries.waits else None
        return lambda request: chain(request.replace(on_event=None, max_wait=max_wait))

    async def settle(self, *, is_final: bool) -> None:
        """Charge or release the requests that are over, and that no row of this run has taken up.

        A paid result is kept until its row is finished, since a later run may have that row.
        """
        for id in self._journal.idle_requests(is_final=is_final):
            if id not in self.held:
                await self._settle(id, is_final=is_final)

    async def release_unsubmitted(self) -> None:
        """Free the reservations of shelved rows that the job, now ending, will never submit."""
        self.held.clear()
        with suppress(CheckpointError):  # the job has raised it, and the next run frees them
            for id in self._journal.unsubmitted():
                await self._settle(id, is_final=False)

    async def _settle(self, id: str, *, is_final: bool) -> None:
        async with self.settling:
            if id in self.held or (record := self._journal.request(id)) is None:
                return
            entry = Entry(self.dispatcher, record, is_stored=True, is_orphan=True)
            entry.is_withdrawn = not entry.submitted
            if not entry.ended or (
                record.reserved_at is not None and not await self._charge(entry)
            ):
                return
            if entry.is_withdrawn or (is_final and not self._journal.may_be_wanted(id)):
                await self.forget([entry])
            else:
                self._journal.mark_settled(id)

    async def _charge(self, entry: Entry) -> bool:
        """Pass a stand-in request through the budgets. Returns False if that wasn't possible."""
        wire_format, _, rest = entry.record.turn.partition(" ")
        providers = (self._sample.provider, *self.dispatcher.providers)
        provider = next((each for each in providers if each.wire_format == wire_format), None)
        if provider is None or not self._budgets:
            return False

        async def send(request: Request, call_next: Handler) -> Response:
            entry.is_used = True
            if (result := self._journal.result(entry.id)) is None:
                raise _unsent(_NotSubmittedError)
            return await response_for(result, request)

        if (model := rest.rpartition(" ")[0]) != provider.model:
            provider = provider.replace(model=model)
        request = self._sample.route(provider).replace(batch=entry, on_event=None)
        with suppress(Exception):  # the row's own error, which nobody is waiting for
            await compose([*self._budgets, send])(request)
        return entry.is_used

    async def forget(self, entries: Sequence[Entry]) -> None:
        self._journal.forget(entry.id for entry in entries)
        for entry in entries:
            for callback in entry.callbacks:
                await callback()


class Entry(BatchEntry):
    """`request.batch`, backed by the journal. `is_orphan` means that this run lacks its row."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        record: StoredRequest,
        *,
        is_stored: bool,
        is_orphan: bool = False,
    ) -> None:
        self.id, self.reserved_at, self.record = record.id, record.reserved_at, record
        self.is_stored = is_stored
        self.is_used = False
        """A call has reached the dispatcher with it."""
        self.is_withdrawn = False
        """It will never be submitted. It counts as ended, so that no budget holds it back."""
        self.callbacks: list[Callable[[], Awaitable[object]]] = []
        self._dispatcher = dispatcher
        self._payers: list[str | None] = []
        self._earlier_payers = iter(record.payers if is_orphan else ())

    @property
    def submitted(self) -> bool:
        return self.is_withdrawn or self.id in self._dispatcher.pending or bool(self._state()[0])

    @property
    def ended(self) -> bool:
        return self.is_withdrawn or self._state()[1]

    def store(self) -> None:
        record = self.record._replace(reserved_at=self.reserved_at, payers=self._payers)
        self._dispatcher.journal.add(record)
        self.is_stored = True

    def payer(self, tenant: str | None) -> str | None:
        self._payers.append(next(self._earlier_payers, tenant))
        return self._payers[-1]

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
    """The entries of one call. It has several when a layer such as `Reask` asks again.

    Unless it `waits` for its batch, the call is unwound, and `awaited` names its request.
    """

    def __init__(self, sender: BatchSender, key: Key, *, waits: bool) -> None:
        self._sender, self._dispatcher, self._key = sender, sender.dispatcher, key
        self._unclaimed = self._dispatcher.journal.requests_of(key)
        self._claimed: list[Entry] = []
        self.waits = waits
        self.awaited: str | None = None
        self.on_queued: Callable[[], object] = lambda: None
        self.on_new_request: Callable[[], object] = lambda: None

    def claim(self, request: Request) -> Entry:
        """The entry that an earlier call had for this request, or else a new one."""
        provider, messages = request.provider, stored.digest_request(request, b"")
        turn = f"{provider.wire_format} {provider.model} {len(request.messages)}"
        # Equal messages are preferred but not required, since a layer may add today's date.
        earlier = [record for record in self._unclaimed if record.turn == turn]
        if earlier:
            record = min(earlier, key=lambda record: record.messages != messages)
            self._unclaimed.remove(record)
        else:
            record = StoredRequest(os.urandom(12).hex(), self._key, turn, messages)
            self._sender.held.add(record.id)
            self.on_new_request()
        self._claimed.append(entry := Entry(self._dispatcher, record, is_stored=bool(earlier)))
        return entry

    async def wait(self, entry: Entry, request: Request) -> None:
        """Have the request submitted unless a batch has it, and return when that batch is over."""
        try:
            withdraw, size = self._dispatcher.submit(entry.id, request)
            self.on_queued()
            if not self.waits:
                self.awaited = self.awaited or entry.id
                raise asyncio.CancelledError
            try:
                await self._dispatcher.wait(entry.id, size)
            finally:
                withdraw()
        except BaseException as error:
            # Marked as unbilled, since the call that collects its result charges for it.
            vars(error)["delivery"] = Delivery()
            raise

    async def finish(self) -> None:
        """Forget the requests of a row that has its outcome, unless a batch still has one."""
        is_over = not any(entry.submitted and not entry.ended for entry in self._claimed)
        await self._leave(self._claimed if is_over else [])

    async def suspend(self) -> None:
        """Forget only the failed requests, as the job stops, so that a later run resends them."""
        results = [(entry, self._dispatcher.journal.result(entry.id)) for entry in self._claimed]
        await self._leave([e for e, result in results if result and result.kind != "succeeded"])

    async def _leave(self, forgotten: list[Entry]) -> None:
        await self._sender.forget(forgotten)
        records = (*(entry.record for entry in self._claimed), *self._unclaimed)
        self._sender.held.difference_update(record.id for record in records)


def _require_max_tokens(request: Request) -> None:
    # Extras may spell the limit in the vendor's way, and then the budget itself is the judge.
    if request.config.max_tokens is None and not request.config.extras:
        raise _unsent(
            NeedsMaxTokensError,
            "a batched job under a budget needs max_tokens, since a batch can't be stopped at "
            "the cap",
        )


def _unsent(kind: type[ProviderError], message: str = "no batch has the request") -> ProviderError:
    error = kind(message)
    error.delivery = Delivery()
    return error


def _without(layers: Sequence[Layer], *places: str) -> list[Layer]:
    return [layer for layer in layers if place_of(layer) not in places]
