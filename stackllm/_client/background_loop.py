"""Running async work for sync callers, on an event loop that has a thread of its own."""

import asyncio
import atexit
import contextlib
import inspect
import itertools
import os
import sys
import threading
import time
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
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, TypeVarTuple

from .._util import gevent_compat
from .._util.gevent_compat import GreenletQueue
from .._util.threads import run_in_thread

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
UNWIND_SECONDS = 5
"""How long a cancelled call is given to release what it holds."""

if sys.platform == "win32":
    _PlatformLoop = asyncio.ProactorEventLoop
else:
    _PlatformLoop = asyncio.SelectorEventLoop


class _BackgroundLoop(_PlatformLoop):
    def __init__(self) -> None:
        super().__init__()
        self.serving_thread = threading.get_ident()
        self.jobs: set[Job[Any]] = set()

    def run_in_executor(
        self, executor: Any, func: Callable[[*_Args], _T], *args: *_Args
    ) -> asyncio.Future[_T]:
        # asyncio runs DNS lookups here. The default executor refuses work once the main thread has
        # ended, though other threads may go on making calls for hours.
        if executor is None:
            return run_in_thread(func, *args)
        return super().run_in_executor(executor, func, *args)


# By process id, since a forked child inherits the loop but not its thread.
_loops: dict[int, _BackgroundLoop] = {}


def new_queue() -> SimpleQueue[Any] | GreenletQueue[Any]:
    """A queue that the background loop puts to, and the calling thread waits on."""
    return GreenletQueue() if gevent_compat.is_patched() else SimpleQueue()


class Job(Generic[_T]):
    """A coroutine running on the background loop, with the caller's context variables.

    `on_done` is called on that loop when the coroutine has ended.
    """

    def __init__(
        self, work: Coroutine[Any, Any, _T], on_done: Callable[[], object] | None = None
    ) -> None:
        try:
            self._loop = _background_loop()
        except BaseException:
            work.close()
            raise
        self.done = self._cancelled = False
        self.from_daemon_thread = threading.current_thread().daemon
        self._pid = os.getpid()
        self._callbacks = [on_done] if on_done else []
        self._loop.call_soon_threadsafe(self._start, work)

    def result(self) -> _T:
        self.check_process()
        try:
            self.wait()
        except BaseException:
            self.cancel()  # after Ctrl-C the work is still running
            raise
        if self._task.cancelled():
            raise RuntimeError("the call was cancelled before its end")
        return self._task.result()

    def cancel(self, timeout: float = UNWIND_SECONDS) -> None:
        """Cancel the work, and wait up to `timeout` seconds for it to release what it holds."""
        # Neither a forked child nor an interpreter that is being torn down has the loop's thread.
        if self.done or self._pid != os.getpid() or sys.is_finalizing():
            return
        if not self._cancelled:  # a second cancellation would interrupt its cleanup
            self._cancelled = True
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
        # The garbage collector can close an iterator on any thread, the loop's own included.
        if timeout > 0 and threading.get_ident() != self._loop.serving_thread:
            self.wait(timeout)

    def wait(self, timeout: float | None = None) -> None:
        finished = new_queue()
        self._callbacks.append(lambda: finished.put(None))
        if not self.done:
            with contextlib.suppress(Empty):
                finished.get(timeout=timeout)

    def check_process(self) -> None:
        """Raise if waiting would never end, because the work runs in this process's parent."""
        if not self.done and self._pid != os.getpid():
            raise RuntimeError(
                "this call was started before a fork, so only the parent can read it"
            )

    def _start(self, work: Coroutine[Any, Any, _T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._finish)
        self._loop.jobs.add(self)

    def _finish(self, task: asyncio.Task[_T]) -> None:
        self._loop.jobs.discard(self)
        if not task.cancelled():
            task.exception()  # retrieved, so that asyncio doesn't log it if the caller has left
        self.done = True
        for callback in self._callbacks:
            callback()


def cancel_all(jobs: list[Job[Any]]) -> None:
    """Cancel the jobs together, and wait for them under one deadline."""
    deadline = time.monotonic() + UNWIND_SECONDS
    for job in jobs:
        job.cancel(timeout=0)
    for job in jobs:
        job.cancel(deadline - time.monotonic())


def _background_loop() -> _BackgroundLoop:
    if sys.is_finalizing():
        raise RuntimeError("SyncClient can't make a call while the interpreter shuts down")
    pid = os.getpid()
    if pid not in _loops:
        started = new_queue()
        if gevent_compat.is_patched():
            gevent_compat.start_os_thread(lambda: _serve(started.put))
        else:
            threading.Thread(
                target=_serve, args=[started.put], name="stackllm", daemon=True
            ).start()
        if error := started.get():
            raise error
    if threading.get_ident() == _loops[pid].serving_thread:
        raise RuntimeError(
            "SyncClient was called from inside a layer, a sink or an async tool, where it "
            "would wait for itself forever; await a Client there"
        )
    return _loops[pid]


def _serve(report_start: Callable[[Exception | None], None]) -> None:
    try:
        loop = _BackgroundLoop()  # made here, because gevent ties a selector to its first thread
    except Exception as error:  # such as having no file descriptors left
        return report_start(error)
    # setdefault is atomic. A lock won't do, since a forked child could inherit it locked.
    is_first = _loops.setdefault(os.getpid(), loop) is loop
    report_start(None)
    while is_first:
        # asyncio lets these two escape from a task. The task keeps them for its own caller.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
    return loop.close()


@atexit.register
def _shut_down() -> None:
    """Cancel the calls of iterators that were left open, and close the connections."""
    if loop := _loops.get(os.getpid()):
        # Daemon threads' calls are left alone: a cancellation would print a traceback there.
        cancel_all([job for job in loop.jobs.copy() if not job.from_daemon_thread])
        Job(loop.shutdown_asyncgens()).wait(UNWIND_SECONDS)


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
