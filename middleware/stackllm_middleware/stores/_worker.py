"""The thread that runs a SQLite or Redis store's commands, and its circuit breaker.

One thread serves every loop of a process, and every store object with the same address. So a loop
that closes leaves nothing behind, a busy loop can't make the store look slow, and an outage is
discovered once. Only time spent waiting for the store counts toward its timeout.
"""

import asyncio
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from stackllm import StoreUnavailableError, run_in_thread

from .._shared.per_process import PerProcess
from ._outage import unavailable

_BATCH = 128
_IDLE_SECONDS = 1.0
_SLOW_FAILURE = 0.9
"""A failure that takes this share of the timeout, or of a second, marks the store as down."""
_PROBE_WAIT, _LEAST_WAIT = 0.1, 0.01
"""While the store is down, a command waits until the probe is 0.1 s old, and at least 0.01 s."""

_PROBE, _CLOSE = object(), object()


class Connection(Protocol):
    """A blocking connection, which only the worker's thread uses. It connects when it needs to."""

    def execute(self, commands: Sequence[Any]) -> Sequence[Any]:
        """Each command's result or exception. Raises `StoreUnavailableError` if all have failed.

        With no commands, it only checks that the store answers.
        """

    def close(self) -> None: ...


class _Job:
    def __init__(self, command: object) -> None:
        self.command = command
        self.loop = asyncio.get_running_loop()
        self.future: asyncio.Future[Any] = self.loop.create_future()


class Worker:
    """Runs commands in the order given, even those whose caller is cancelled."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._slow = _SLOW_FAILURE * min(timeout, 1.0)
        self._changed = threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._running = False
        self._outage: str | None = None
        self._probing_since: float | None = None
        weakref.finalize(self, connection.close).atexit = False

    async def run(self, command: object) -> Any:
        with self._changed:
            if (outage := self._outage) and self._probing_since is None:
                self._probing_since = time.monotonic()
                self._submit(_PROBE)
            job, probing_since = self._submit(command), self._probing_since
        if outage and probing_since:
            wait = max(_LEAST_WAIT, probing_since + _PROBE_WAIT - time.monotonic())
            try:
                await asyncio.wait([job.future], timeout=wait)
            except asyncio.CancelledError:
                job.future.cancel()
                raise
            if self._outage and not job.future.done():
                job.future.cancel()
                with self._changed, suppress(ValueError):  # the job has begun, and may take effect
                    self._jobs.remove(job)
                raise unavailable(outage)
        return await job.future

    async def aclose(self) -> None:
        """Close the connection after the commands given so far. A later one opens it again."""
        with self._changed:
            job = self._submit(_CLOSE)
        if not self._outage:  # or closing would wait for the probe
            await job.future

    def _submit(self, command: object) -> _Job:
        self._jobs.append(job := _Job(command))
        if self._running:
            self._changed.notify()
            return job
        try:
            run_in_thread(self._serve)
        except BaseException:
            self._jobs.remove(job)
            raise
        self._running = True
        return job

    def _serve(self) -> None:
        # gevent's locks can't be relied on to wake a greenlet from another thread, and a new
        # greenlet costs little.
        idle_seconds, closed = 0 if "gevent.monkey" in sys.modules else _IDLE_SECONDS, False
        while jobs := self._next_jobs(0 if closed else idle_seconds):
            closed = jobs[0].command is _CLOSE
            _deliver(jobs, self._execute(jobs))
            del jobs  # an idle thread mustn't keep a finished loop alive

    def _next_jobs(self, idle_seconds: float) -> list[_Job]:
        """A probe, a close, or a batch of commands. With none, the thread ends."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._jobs, idle_seconds):
                self._running = False
                return []
            jobs = [self._jobs.popleft()]
            while self._jobs and len(jobs) < _BATCH and _is_plain(jobs[0], self._jobs[0]):
                jobs.append(self._jobs.popleft())
            return jobs

    def _execute(self, jobs: list[_Job]) -> Sequence[Any]:
        """Each job's result. An outage also adds the queued commands to `jobs`, and fails them."""
        first, started = jobs[0].command, time.monotonic()
        outage: str | None = None
        results: Sequence[Any] = [None]
        try:
            if first is _CLOSE:
                self._connection.close()
            elif first is _PROBE:
                self._connection.execute([])
            else:
                results = self._connection.execute([job.command for job in jobs])
        except StoreUnavailableError as error:
            if error.retryable and time.monotonic() - started >= self._slow:
                outage = str(error)
            with self._changed:
                if outage:
                    jobs += filter(_is_plain, self._jobs)
                    self._jobs = deque(job for job in self._jobs if not _is_plain(job))
            results = [_copy(error) for _ in jobs]
        except Exception as error:  # the driver refused a command, which isn't an outage
            results = [error] * len(jobs)
        with self._changed:
            if first is not _CLOSE:
                self._outage = outage
            if first is _PROBE:
                self._probing_since = None
        return results


def _is_plain(*jobs: _Job) -> bool:
    return not any(job.command is _PROBE or job.command is _CLOSE for job in jobs)


def _copy(error: StoreUnavailableError) -> StoreUnavailableError:
    """Each caller needs an error of its own, since layers put the call's progress on it."""
    copy = unavailable(str(error)) if error.retryable else StoreUnavailableError(str(error))
    copy.__cause__ = error.__cause__
    return copy


def _deliver(jobs: Sequence[_Job], results: Sequence[Any]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Any]]] = {}
    for job, result in zip(jobs, results, strict=True):
        if job.command is not _PROBE:  # nobody waits for a probe's result
            by_loop.setdefault(job.loop, []).append((job.future, result))
    for loop, outcomes in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, outcomes)


def _resolve(outcomes: Sequence[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, result in outcomes:
        if not future.done():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)


_shared: weakref.WeakValueDictionary[Hashable, PerProcess[Worker]] = weakref.WeakValueDictionary()


def shared_worker(
    connect: Callable[..., Connection], timeout: float, *address: Hashable
) -> PerProcess[Worker]:
    """The worker of every store with these settings. It calls `connect(timeout, *address)`."""

    worker = PerProcess(lambda: Worker(connect(timeout, *address), timeout))
    return _shared.setdefault((connect, timeout, *address), worker)
