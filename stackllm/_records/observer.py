"""How a layer reports what it did, without knowing who is listening."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from .blocks import ToolCall
from .messages import ToolMessage


class Observer:
    """`request.observer`. This one ignores everything; `CallSpan` sets one that records."""

    def note(self, event: str, /, **details: str | float | bool | None) -> None:
        """Add the event `stackllm.<event>` to the call's span. Pass no message content."""

    def tool_span(
        self, call: ToolCall, not_run: str | None = None
    ) -> AbstractContextManager[Callable[[ToolMessage], None]]:
        """A span around one tool call. An exception that leaves the block marks it as failed.

        Entering it returns a function to call with the tool's result. For a call that isn't run,
        `not_run` says why: "invalid", "unknown_tool", "denied" or "deferred".
        """
        return nullcontext(lambda result: None)
