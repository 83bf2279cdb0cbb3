"""The event loop that sync callers share, on a thread of its own."""

import asyncio
import atexit
import contextlib
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_Answer = Future[tuple[object, Exception | None]]
_UNWIND_SECONDS = 5

# By process id, since a forked child inherits the loop but not its thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


class Job(Generic[_T]):
    """A coroutine running on the background loop, with the caller's context variables."""

    def __init__(self, work: Coroutine[Any, Any, _T]) -> None:
        self._loop = _background_loop()
        self.future: Future[_T] = Future()
        if _running_loop() is self._loop:
            work.close()
            raise RuntimeError(
                "SyncClient was called from inside a layer, a sink or an async tool, where it "
                "would wait for itself forever; await a Client there"
            )
        self._loop.call_soon_threadsafe(self._start, work)

    def result(self) -> _T:
        try:
            return self.future.result()
        except BaseException:
            self.cancel()  # after Ctrl-C the work is still running
            raise

    def cancel(self) -> None:
        """Cancel the work, and give it a moment to release what it holds."""
        if not self.future.done():
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            if _running_loop() is not self._loop:  # a garbage collection can run this anywhere
                with contextlib.suppress(TimeoutError):
                    self.future.exception(_UNWIND_SECONDS)

    def _start(self, work: Coroutine[Any, Any, _T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[_T]) -> None:
        if task.cancelled():
            self.future.set_exception(RuntimeError("the call was cancelled before its end"))
        elif (error := task.exception()) is not None:
            self.future.set_exception(error)
        else:
            self.future.set_result(task.result())


def run_calling_back(
    work: Callable[[Callable[[Any], Awaitable[None]]], Coroutine[Any, Any, _T]],
    callback: Callable[[Any], object],
) -> _T:
    """Run `work(ask)`, where `await ask(value)` waits for `callback(value)` in this thread."""
    asked: SimpleQueue[tuple[Any, _Answer] | None] = SimpleQueue()

    async def ask(value: Any) -> None:
        answer: _Answer = Future()
        asked.put((value, answer))
        result, error = await asyncio.wrap_future(answer)
        if error is not None:
            raise error
        if inspect.isawaitable(result):
            await result

    job = Job(work(ask))
    job.future.add_done_callback(lambda _: asked.put(None))
    try:
        for value, answer in iter(asked.get, None):
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result((callback(value), None))
                except Exception as error:
                    answer.set_result((None, error))
        return job.result()
    finally:
        job.cancel()


def _background_loop() -> asyncio.AbstractEventLoop:
    pid = os.getpid()
    if pid not in _loops:
        loop = asyncio.new_event_loop()
        # setdefault is atomic, where a lock could be inherited, held, by a forked child.
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=_serve, args=[loop], name="stackllm", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these two escape from a task. The task keeps them for its own caller.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@atexit.register
def _close_connections() -> None:
    if loop := _loops.get(os.getpid()):
        with contextlib.suppress(TimeoutError):
            Job(loop.shutdown_asyncgens()).future.exception(_UNWIND_SECONDS)
