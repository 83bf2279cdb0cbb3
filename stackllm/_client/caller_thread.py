"""Letting work on the background loop use things that belong to the sync caller's thread."""

import asyncio
import inspect
import itertools
from collections import deque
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
_MORE_INPUTS, _NO_MORE = object(), object()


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

    def has_question(self) -> bool:
        """Whether the next step of iterating would return without blocking."""
        self.job.check_process()
        return not self._questions.empty()

    def close(self) -> None:
        self.job.cancel()

    async def _ask(self, value: Any, wait: bool = True) -> Any:
        question = _Question(value)
        if not wait:
            question.answer.cancel()  # so that the caller's thread doesn't wake the loop to reply
            return self._questions.put(question)
        self._questions.put(question)
        result, error = await question.answer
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
    work: Callable[[AsyncIterator[_In]], AsyncGenerator[_T]], inputs: Iterable[_In], ahead: int
) -> Generator[_T]:
    """Yield what `work(inputs)` yields on the background loop. `inputs` is read in this thread.

    The loop asks for `ahead` inputs at a time, since each round trip costs two thread switches.
    """
    inbox: deque[tuple[Any, Exception | None]] = deque()
    arrived = asyncio.Event()

    async def run(ask: _Ask) -> None:
        exhausted = False

        async def source() -> AsyncIterator[_In]:
            nonlocal exhausted
            for taken in itertools.count():
                if taken % ahead == 0:
                    await ask(_MORE_INPUTS, wait=False)
                while not inbox:
                    arrived.clear()
                    await arrived.wait()
                item, error = inbox.popleft()
                exhausted = item is _NO_MORE
                if error is not None:
                    raise error
                if exhausted:
                    return
                yield item

        async with aclosing(work(source())) as outputs:
            async for output in outputs:
                # While inputs remain, back-pressure needs no wait here: the request for more
                # inputs is queued behind this output.
                await ask(output, wait=exhausted)

    def read_next() -> tuple[Any, Exception | None]:
        try:
            return next(unread, _NO_MORE), None
        except Exception as error:
            return _NO_MORE, error

    unread, wanted = iter(inputs), 0
    with closing(_Dialogue(run)) as dialogue:
        for question in dialogue:
            if question.value is _MORE_INPUTS:
                wanted, loop = ahead, question.answer.get_loop()
            else:
                question.reply(None)
                yield question.value
            while wanted and not dialogue.has_question():  # a slow source holds no output back
                inbox.append(read := read_next())
                if len(inbox) == 1:  # with more, the loop is awake already
                    loop.call_soon_threadsafe(arrived.set)
                wanted = 0 if read[0] is _NO_MORE else wanted - 1
        dialogue.job.result()
