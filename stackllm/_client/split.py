"""The layer that turns one long embedding request into several that a service will take."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from .._chain import Handler
from .._records.embeddings import EmbeddingRequest
from .._records.errors import InvalidResponseError
from .._records.messages import AssistantMessage
from .._records.progress import keep_progress
from .._records.request import Request
from .._records.response import Response
from .._records.tokens import Tokens
from ..formats._embeddings import (
    Row,
    as_message,
    compacted,
    is_refused_for_size,
    rows_of,
    width_of,
)

MAX_PLAIN_NUMBERS = 4_000_000
"""A call with more numbers than this keeps them as float32. As lists, these take 128 MB."""


class Split:
    """Sends the texts in batches, `concurrency` at a time, and joins the replies in order.

    It sits where `ToolLoop` does in a chat stack. `CallSpan`, `Logging` and `Timeout` therefore see
    the whole call, and each batch is cached, retried, limited and charged on its own. It keeps what
    the latest failed call had finished, so that repeating that call pays only for the rest.
    """

    def __init__(self, batch_size: int, batch_bytes: int, concurrency: int) -> None:
        self.batch_size, self.batch_bytes, self.concurrency = batch_size, batch_bytes, concurrency
        self._kept: tuple[object, dict[str, Row]] = (None, {})

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        settings, kept = _settings_of(request), self._kept
        known: dict[str, Row] = {}
        with suppress(ValueError):  # a context may hold an array, whose == has no truth value
            known = kept[1] if kept[0] == settings else {}
        call = _Call(self, request, call_next, known)
        try:
            response = await call.run()
        except BaseException:
            if finished := call.finished():
                self._kept = settings, finished
            raise
        if call.reused >= len(known) / 2 > 0 and self._kept is kept:  # this was the repeat
            self.clear_memory()
        return response

    def clear_memory(self) -> None:
        self._kept = (None, {})

    async def aclose(self) -> None:
        self.clear_memory()

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.batch_size, self.batch_bytes, self.concurrency)


class _Call:
    def __init__(
        self, split: Split, request: Request, call_next: Handler, known: dict[str, Row]
    ) -> None:
        self._split, self._request, self._call_next = split, request, call_next
        self._rows = [known.get(message.text) for message in request.messages]
        self._waiting = deque(at for at, row in enumerate(self._rows) if row is None)
        self.reused = len(self._rows) - len(self._waiting)
        self._batch_size = split.batch_size
        self._replies: list[Response] = []
        """The batches' replies, with their vectors removed."""
        self._errors: list[BaseException] = []

    async def run(self) -> Response:
        try:
            if len(first := self._next_batch()) == len(self._rows):  # the usual call needs no task
                await self._send(first)
            else:
                self._waiting.extendleft(reversed(first))
            if self._waiting:
                async with asyncio.TaskGroup() as group:
                    for _ in range(self._split.concurrency):
                        group.create_task(self._work())
            if self._errors:
                raise self._errors.pop(0)
        except BaseException as error:
            others = [each for each in self._errors if each is not error]
            keep_progress(error, tokens=_spent([*self._replies, *others]))
            raise
        message = as_message(cast(list[Row], self._rows))
        if not self._replies:
            model = self._request.provider.model
            return Response(message=message, tokens=Tokens(0, 0), model=model, cached=True)
        *earlier, last = self._replies
        return last.replace(
            message=message,
            earlier_tokens=_spent(earlier) + last.earlier_tokens,
            cached=all(reply.cached for reply in self._replies),
        )

    def finished(self) -> dict[str, Row]:
        pairs = zip(self._request.messages, self._rows, strict=True)
        return {message.text: row for message, row in pairs if row is not None}

    async def _work(self) -> None:
        # After a failure no batch starts. Those in flight are paid for, so they may finish.
        while not self._errors and (batch := self._next_batch()):
            await self._send(batch)

    async def _send(self, batch: list[int]) -> None:
        try:
            self._keep(batch, await self._call_next(self._part(batch)))
        except BaseException as error:
            if len(batch) > 1 and is_refused_for_size(error):
                self._batch_size = min(self._batch_size, (len(batch) + 1) // 2)
                self._waiting.extendleft(reversed(batch))
                return
            if len(batch) < len(self._rows):
                error.add_note(f"This was the request for texts[{batch[0]}:{batch[-1] + 1}].")
            self._errors.append(error)

    def _next_batch(self) -> list[int]:
        """A text that is larger than `batch_bytes` goes alone, for the service to judge."""
        batch: list[int] = []
        room = self._split.batch_bytes
        while self._waiting and len(batch) < self._batch_size:
            room -= len(self._request.messages[self._waiting[0]].text.encode())
            if room < 0 and batch:
                break
            batch.append(self._waiting.popleft())
        return batch

    def _part(self, batch: list[int]) -> Request:
        request = self._request
        if len(batch) == len(request.messages):
            return request
        # `Balance` keeps the requests of one call on one member, so each batch gets its own id.
        call_id = Request(request.provider, ()).call_id
        return request.replace(messages=[request.messages[at] for at in batch], call_id=call_id)

    def _keep(self, batch: list[int], reply: Response) -> None:
        if len(rows := rows_of(reply)) != len(batch):  # a layer has answered, or changed the texts
            problem = f"the call returned {len(rows)} vector(s) for {len(batch)} text(s)"
            raise InvalidResponseError(problem, response=reply)
        is_long = width_of(rows[0]) * len(self._rows) > MAX_PLAIN_NUMBERS
        for at, row in zip(batch, rows, strict=True):
            self._rows[at] = compacted(row) if is_long else row
        self._replies.append(reply.replace(message=AssistantMessage()))


def _settings_of(request: Request) -> object:
    """Whatever besides a text decides its vector, or who may be given it."""
    assert isinstance(request, EmbeddingRequest)
    provider, headers, context = request.provider.key, dict(request.headers), dict(request.context)
    return provider, request.dimensions, request.task, request.config, headers, context


def _spent(outcomes: Sequence[Response | BaseException]) -> Tokens:
    counts = (getattr(outcome, "total_tokens", None) for outcome in outcomes)
    return sum((each for each in counts if isinstance(each, Tokens)), Tokens())
