"""Letting work on the background loop use things that belong to the sync caller's thread."""

import asyncio
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
)
from contextlib import aclosing, closing
from typing import Any, Generic, TypeVar

from .background_loop import Job, new_queue

_T = TypeVar("_T")
_In = TypeVar("_In")
_Ask = Callable[..., Awaitable[Any]]
_NEXT_INPUT, _NO_MORE = object(), object()


class _Question:
    """A value that the background loop sends to the caller's thread, and its future reply."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.answer: asyncio.Future[tuple[Any, Exception | None]] = asyncio.Future()

    def answer_with(self, function: Callable[[Any], object]) -> None:
        """Call `function(value)` in this thread, and send its result or exception back."""
        if self.answer.cancelled():
            return
        try:
            self.reply(function(self.value))
        except Exception as error:
            self.reply(None, error)

    def reply(self, result: object, error: Exception | None = None) -> None:
        if not self.answer.cancelled():
            self.answer.get_loop().call_soon_threadsafe(self._settle, result, error)

    def _settle(self, result: object, error: Exception | None) -> None:
        if not self.answer.cancelled():
            self.answer.set_result((result, error))


class _Dialogue(Generic[_T]):
    """Runs `work(ask)` as a job. Iterating gives a question for each `await ask(value)`."""

    def __init__(self, work: Callable[[_Ask], Coroutine[Any, Any, _T]]) -> None:
        self._questions = questions = new_queue()
        self.job = Job(work(self._ask), lambda: questions.put(None))

    def __iter__(self) -> Generator[_Question]:
        self.job.check_process()
        while question := self._questions.get():
            yield question
            self.job.check_process()

    def close(self) -> None:
        self.job.cancel()

    async def _ask(self, value: Any, wait: bool = True) -> Any:
        question = _Question(value)
        if not wait:
            question.answer.cancel()
        self._questions.put(question)
        result, error = await question.answer if wait else (None, None)
        if error is not None:
            raise error
        return result


def run_calling_back(
    work: Callable[[Callable[[Any], Awaitable[None]]], Coroutine[Any, Any, _T]],
    callback: Callable[[Any], object],
) -> _T:
    """Run `work(sink)`, where `await sink(value)` waits for `callback(value)` in this thread."""

    async def run(ask: _Ask) -> _T:
        async def sink(value: Any) -> None:
            if inspect.isawaitable(result := await ask(value)):
                await result

        return await work(sink)

    with closing(_Dialogue(run)) as dialogue:
        for question in dialogue:
            question.answer_with(callback)
        return dialogue.job.result()


def iterate(
    work: Callable[[AsyncIterator[_In]], AsyncGenerator[_T]], inputs: Iterable[_In]
) -> Generator[_T]:
    """Yield what `work(inputs)` yields on the background loop. `inputs` is read in this thread."""

    async def run(ask: _Ask) -> None:
        exhausted = False

        async def source() -> AsyncIterator[_In]:
            nonlocal exhausted
            while (item := await ask(_NEXT_INPUT)) is not _NO_MORE:
                yield item
            exhausted = True

        async with aclosing(work(source())) as outputs:
            async for output in outputs:
                # Waiting costs two thread switches. While inputs remain it isn't needed for
                # back-pressure, since the next input is read only after this output is taken.
                await ask(output, wait=exhausted)

    unread = iter(inputs)
    with closing(_Dialogue(run)) as dialogue:
        for question in dialogue:
            if question.value is _NEXT_INPUT:
                question.answer_with(lambda _: next(unread, _NO_MORE))
            else:
                question.reply(None)
                yield question.value
        dialogue.job.result()
