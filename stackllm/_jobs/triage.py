"""Telling a row's error from the job's. The job's is one that other rows get too."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .._records.errors import (
    AllProvidersFailedError,
    AuthenticationError,
    BudgetExceededError,
    DeadlineExceededError,
    InvalidModelError,
    ProviderError,
    RateLimitError,
    StoreUnavailableError,
    UnknownPriceError,
)
from .checkpoint import Fault

_log = logging.getLogger("stackllm")

Verdict = Literal["failed", "again", "stopped"]
"""The error is the row's outcome; the row is to be sent again; or the job has stopped."""

_WITNESSES = 10
"""An error is the job's once this many rows in succession have failed for a cause they share."""
_WITNESSES_OF_A_BAD_SETTING = 100
"""The same for an error that usually is a row's own, such as a 400, while no row has succeeded."""
_MAX_REFUSALS = 5
"""A 429 is the row's own once it has come this often, with other rows succeeding in between."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_IDLE_SECONDS = 5.0
"""How long a verdict waits for a slow source to supply another row as evidence."""


@dataclass(eq=False, slots=True)
class Trial:
    """One row, from when it is read until its verdict."""

    earlier: Fault | None
    """How it failed in an earlier run. Such a row is no evidence against the job."""
    number: int = 0
    """Its latest call's position among all the job's calls."""
    refusals: int = 0
    successes_at_refusal: int = 0
    is_excused: bool = False
    """It has been sent again after an outage, so another such error is its own."""


class Triage:
    """Holds a failed row until other rows show whose error it is, and pauses or stops the job.

    `patience` is the longest time with no success, in seconds, that the job waits out.
    """

    def __init__(self, patience: float, stop: Callable[[Exception], None]) -> None:
        self.has_answers = False
        """Some row has an answer, from this run or an earlier one."""
        self._patience, self._stop = patience, stop
        self._trials: set[Trial] = set()
        self._in_flight: set[Trial] = set()
        self._suspects: dict[Trial, tuple[Exception, asyncio.Future[Verdict]]] = {}
        self._calls = self._successes = self._latest_success = 0
        self._streak = 0
        self._outage_end = 0
        """The number of the last call that began before the latest outage was over."""
        self._alike: tuple[object, int] = (None, 0)
        self._failing_since: float | None = None
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._pause: asyncio.TimerHandle | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._may_send = asyncio.Event()
        self._may_send.set()
        self._reading, self._closed = True, False

    def enter(self, earlier: Fault | None) -> Trial:
        self._trials.add(trial := Trial(earlier))
        return trial

    def leave(self, trial: Trial) -> None:
        self._trials.discard(trial)
        self._in_flight.discard(trial)
        self._suspects.pop(trial, None)
        self._review()

    def is_in_flight(self, trial: Trial) -> bool:
        return trial in self._in_flight

    async def admit(self, trial: Trial) -> bool:
        """Wait until a call may be made. Returns False if the job has stopped."""
        while not self._may_send.is_set():
            await self._may_send.wait()
        self._calls += 1
        trial.number = self._calls
        self._in_flight.add(trial)
        return not self._closed

    def succeeded(self, trial: Trial) -> None:
        """The account and the service work, so the errors of earlier calls were their rows'."""
        if trial not in self._in_flight:
            return
        self.has_answers = True
        self._successes += 1
        self._latest_success = max(self._latest_success, trial.number)
        if self._streak >= _WITNESSES or self._pause_seconds > _FIRST_PAUSE_SECONDS:
            self._outage_end = self._calls
        self._failing_since, self._pause_seconds = None, _FIRST_PAUSE_SECONDS
        for earlier in [each for each in self._suspects if each.number < trial.number]:
            self._rule_after_a_success(earlier)
        self._streak = min(self._streak, len(self._suspects))
        self.leave(trial)

    def judge(self, trial: Trial, error: Exception) -> asyncio.Future[Verdict]:
        """The verdict on a failed call. It is pending while the evidence is incomplete."""
        loop = asyncio.get_running_loop()
        verdict: asyncio.Future[Verdict] = loop.create_future()
        self._in_flight.discard(trial)
        self._suspects[trial] = error, verdict
        earlier = trial.earlier if trial.earlier and trial.earlier.matches(error) else None
        if _asks_to_wait(error) and not self._is_refused_alone(trial, error):
            self._wait_out(error)
            self._rule(trial, "stopped" if self._closed else "again")
        elif _asks_to_wait(error) or not (is_fatal(error) or _is_outage(error)):
            self._rule(trial, "failed")
            if not earlier:
                self._count_alike(error)
        elif (earlier and earlier.is_own) or (trial.is_excused and not is_fatal(error)):
            self._rule(trial, "failed")
        elif trial.number < self._latest_success:
            self._rule_after_a_success(trial)
        elif self._closed:
            self._rule(trial, "stopped")
        else:
            self._streak += not earlier
            self._failing_since = self._failing_since or loop.time()
        self._review()
        return verdict

    def end_of_rows(self) -> None:
        self._reading = False
        self._review()

    def close(self) -> None:
        self._closed = True
        for timer in filter(None, (self._pause, self._idle)):
            timer.cancel()
        for trial in [*self._suspects]:
            self._rule(trial, "stopped")
        self._may_send.set()

    def _review(self) -> None:
        """Decide if the evidence is complete, and let calls start unless the job is waiting."""
        if self._idle:
            self._idle.cancel()
            self._idle = None
        if self._suspects and not self._in_flight:
            is_idle = len(self._trials) == len(self._suspects)
            if self._streak >= _WITNESSES or (is_idle and not self._reading):
                self._decide()
            elif is_idle:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._decide)
        # Calls in flight may yet succeed, so a full streak only keeps new ones from starting.
        if not self._closed and (self._pause or (self._suspects and self._streak >= _WITNESSES)):
            self._may_send.clear()
        else:
            self._may_send.set()

    def _decide(self) -> None:
        """Rule on the held failures. No call that began after any of them has succeeded."""
        errors = {trial: error for trial, (error, _) in self._suspects.items()}
        fatal = [error for error in errors.values() if is_fatal(error)]
        is_shared = len(fatal) > 1 or (len(errors) == 1 and self._streak > 1)
        is_outage = self._streak >= _WITNESSES
        if fatal and (is_shared or not self.has_answers):
            self._stop(fatal[0])
        elif is_outage:
            self._wait_out([*errors.values()][-1])
        for trial in [*self._suspects]:
            self._rule(trial, "again" if is_outage and _may_repeat(errors[trial]) else "failed")

    def _rule_after_a_success(self, trial: Trial) -> None:
        trial.is_excused = trial.number <= self._outage_end and _may_repeat(
            self._suspects[trial][0]
        )
        self._rule(trial, "again" if trial.is_excused else "failed")

    def _rule(self, trial: Trial, verdict: Verdict) -> None:
        if (held := self._suspects.pop(trial, None)) and not held[1].done():
            held[1].set_result(verdict)

    def _is_refused_alone(self, trial: Trial, error: Exception) -> bool:
        was_sent = isinstance(error, ProviderError) and error.status is not None
        trial.refusals += was_sent and self._successes > trial.successes_at_refusal
        trial.successes_at_refusal = self._successes
        return trial.refusals >= _MAX_REFUSALS

    def _count_alike(self, error: Exception) -> None:
        if not self._successes and isinstance(error, ProviderError) and error.status:
            kind = (type(error), error.status)
            self._alike = kind, (self._alike[1] + 1 if self._alike[0] == kind else 1)
            if self._alike[1] == _WITNESSES_OF_A_BAD_SETTING:
                error.add_note(f"{self._alike[1]} rows have failed like this, and none succeeded.")
                self._stop(error)

    def _wait_out(self, error: Exception) -> None:
        """Start no call for a while, or stop the job if that would outlast its patience."""
        if self._closed:
            return
        loop, asked = asyncio.get_running_loop(), getattr(error, "retry_after", None) or 0
        now = loop.time()
        self._failing_since = self._failing_since or now
        until = now + max(asked, 0 if self._pause else self._pause_seconds)
        if until - self._failing_since > self._patience:
            error.add_note(
                f"The job stopped, since no row would have succeeded for {self._patience:g} s. "
                "Run it again to go on."
            )
            self._stop(error)
        elif self._pause is None or until > self._pause.when():
            if self._pause:
                self._pause.cancel()
            else:
                self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
                _log.warning("the job waits %.0f s before it sends more: %s", until - now, error)
            self._pause = loop.call_at(until, self._end_pause)

    def _end_pause(self) -> None:
        self._pause = None
        self._review()


def is_fatal(error: Exception) -> bool:
    """Whether the error, if it is the job's, lasts until someone changes a key, model or budget."""
    if isinstance(error, AllProvidersFailedError):
        return all(map(is_fatal, error.errors))
    kinds = AuthenticationError | InvalidModelError | BudgetExceededError | UnknownPriceError
    return isinstance(error, kinds)


def _is_outage(error: Exception) -> bool:
    return isinstance(error, DeadlineExceededError) or getattr(error, "transient", False) is True


def _may_repeat(error: Exception) -> bool:
    """Whatever `Retry` wouldn't repeat may have been billed, or have acted at the vendor."""
    return getattr(error, "retryable", False) is True and not is_fatal(error)


def _asks_to_wait(error: Exception) -> bool:
    """Whether a limit or an open circuit turned the call away before any model saw it."""
    if isinstance(error, AllProvidersFailedError):
        usable = [each for each in error.errors if not is_fatal(each)]
        return bool(usable) and all(map(_asks_to_wait, usable))
    if isinstance(error, RateLimitError | StoreUnavailableError):
        return True
    if isinstance(error, DeadlineExceededError) and error.delivery and not error.delivery.sent:
        return True
    return not isinstance(error, ProviderError) and getattr(error, "transient", False) is True
