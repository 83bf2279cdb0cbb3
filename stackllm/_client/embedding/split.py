"""The layer that turns one long embedding request into several that a service will take."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._chain import Handler
from ..._records.messages import Message
from ..._records.progress import keep_progress
from ..._records.request import Request
from ..._records.response import Response
from ..._records.tokens import Tokens
from ...providers.embeddings._vectors import as_message, rows_of


@dataclass(frozen=True)
class Split:
    """Sends the texts in batches, `concurrency` at a time, and joins the replies in order.

    It sits where `ToolLoop` does in a chat stack. `CallSpan`, `Logging` and `Timeout` therefore see
    the whole call, and each batch is cached, retried, limited and charged on its own.
    """

    batch_size: int
    batch_bytes: int
    concurrency: int

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        batches = list(self._batches(request.messages))
        if len(batches) == 1:
            return await call_next(request)
        waiting = iter(batches)
        replies: dict[int, Response] = {}
        errors: list[BaseException] = []

        async def work() -> None:
            # After a failure no batch starts. Those in flight are paid for, so they may finish.
            while not errors and (batch := next(waiting, None)):
                try:
                    replies[batch.start] = await call_next(_part(request, batch))
                except BaseException as error:
                    error.add_note(f"This was the request for texts[{batch.start}:{batch.stop}].")
                    errors.append(error)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in batches[: self.concurrency]:
                    group.create_task(work())
            if errors:
                raise errors.pop(0)
        except BaseException as error:
            others = [each for each in errors if each is not error]
            keep_progress(error, tokens=_spent([*replies.values(), *others]))
            raise
        return _joined([replies[batch.start] for batch in batches])

    def _batches(self, messages: Sequence[Message]) -> Iterator[slice]:
        """A text that is larger than `batch_bytes` goes alone, for the service to judge."""
        start = used = 0
        for position, message in enumerate(messages):
            size = len(message.text.encode())
            is_full = position - start == self.batch_size or used + size > self.batch_bytes
            if is_full and position > start:
                yield slice(start, position)
                start, used = position, 0
            used += size
        yield slice(start, len(messages))


def _part(request: Request, batch: slice) -> Request:
    # `Balance` keeps the requests of one call on one member, so each batch gets an id of its own.
    call_id = Request(request.provider, ()).call_id
    return request.replace(messages=request.messages[batch], call_id=call_id)


def _joined(replies: Sequence[Response]) -> Response:
    return replies[-1].replace(
        message=as_message([row for reply in replies for row in rows_of(reply)]),
        earlier_tokens=_spent(replies[:-1]) + replies[-1].earlier_tokens,
        cached=all(reply.cached for reply in replies),
    )


def _spent(outcomes: Sequence[Response | BaseException]) -> Tokens:
    counts = (getattr(outcome, "total_tokens", None) for outcome in outcomes)
    return sum((each for each in counts if isinstance(each, Tokens)), Tokens())
