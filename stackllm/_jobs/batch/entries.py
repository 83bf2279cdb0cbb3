"""Matching the requests that a row makes in this run to those that it made in earlier runs."""

import os
from collections.abc import Awaitable, Callable

from ..._records.batch import BatchEntry
from ..._records.request import Request
from .. import stored
from ..rows import Row
from .dispatcher import Dispatcher
from .journal import StoredRequest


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
