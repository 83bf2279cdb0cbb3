"""A simulator's steps, and which of them comes next."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from .received import ReceivedCall
from .steps import Step, say

Responder = Callable[[ReceivedCall], Step | str | Awaitable[Step | str]]
StepLike = Step | str | Responder


class ScriptError(AssertionError):
    """The script doesn't fit the calls made. No layer retries this, or falls back after it."""


@dataclass(frozen=True)
class Forever:
    steps: tuple[StepLike, ...]


def forever(*steps: StepLike) -> Forever:
    """Repeat these steps in a cycle. It must be the last entry of a script."""
    if not steps:
        raise TypeError("forever needs a step to repeat: forever(say('Hi.'))")
    return Forever(tuple(_checked(step) for step in steps))


@dataclass
class Script:
    once: tuple[StepLike, ...] = ()
    repeated: tuple[StepLike, ...] = ()
    taken: int = 0

    def add(self, steps: tuple[StepLike | Forever, ...]) -> None:
        last = steps[-1] if steps else None
        once = [_checked(step) for step in (steps[:-1] if isinstance(last, Forever) else steps)]
        if self.repeated and steps:
            raise TypeError("the script ends in forever(...), so no later step would be reached")
        self.once += tuple(once)
        if isinstance(last, Forever):
            self.repeated = last.steps

    def take(self, call: ReceivedCall) -> StepLike:
        if not (self.remaining or self.repeated):
            last = call.messages[-1]
            raise ScriptError(
                f"the script ran out: its {len(self.once)} step(s) are used, and another call came "
                f"for {call.vendor} model {call.model!r}, ending with the {last.role} message "
                f"{last.text[:200]!r}; add a step, or end the script with forever(...)"
            )
        step = self._next()
        self.taken += 1
        return step

    def take_failure(self) -> Step | None:
        """The next step if it is only a failure. Any other step is left in place."""
        if self.remaining or self.repeated:
            step = self._next()
            if isinstance(step, Step) and not step.parts:
                self.taken += 1
                return step
        return None

    def _next(self) -> StepLike:
        beyond = self.taken - len(self.once)
        return self.once[self.taken] if beyond < 0 else self.repeated[beyond % len(self.repeated)]

    @property
    def remaining(self) -> int:
        return max(0, len(self.once) - self.taken)


def as_step(given: object) -> Step:
    if isinstance(given, str):
        return say(given)
    if inspect.iscoroutine(given):
        given.close()
        raise ScriptError("an async function in a script can't answer a sync httpx client")
    if not isinstance(given, Step):
        raise ScriptError(
            f"a function in the script returned {type(given).__name__}; "
            "return a step, such as say(...), or a string"
        )
    return given


def _checked(step: object) -> StepLike:
    if isinstance(step, Forever):
        raise TypeError("forever(...) must be the last step of a script")
    if isinstance(step, Step | str) or callable(step):
        return step
    hint = "; unpack a list of them with *" if isinstance(step, list | tuple) else ""
    raise TypeError(
        "a step is say(...), call(...) or the like, a string, or a function of the call, "
        f"not {type(step).__name__}{hint}"
    )
