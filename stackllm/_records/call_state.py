"""What the caller, the layers and the tools of one call share while it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from .messages import Message, ToolMessage, UserMessage
from .progress import keep_progress
from .tokens import Tokens

if TYPE_CHECKING:
    from concurrent.futures import Future

_NO_TOKENS = Tokens()
_SHOWN = ("text", "image", "audio", "video")


class CallState:
    """`request.state`: the one mutable part of a request, shared by all its turns and attempts.

    A sync caller and a plain tool use it from other threads. It needs no lock, because each change
    is a single assignment or list operation.
    """

    stopping = False
    """The caller has asked the tool loop to end after this turn's tools."""
    provisional = False
    """A layer may discard any turn, so `stream.text()` holds a turn's text until it is kept."""
    edited = False
    """The service has refused this history's thinking as stale, so every turn is `edited`."""
    progress: tuple[Sequence[Message], Tokens] = ((), _NO_TOKENS)
    """The turns and tokens of a tool loop that has ended, in case an outer layer then raises."""
    parent: "CallState | None" = None
    """The state of the call that was given as `parent=`."""
    layers: Sequence[Any] = ()
    """The layers that the call runs through, of which its children inherit some."""
    _closed = _ended = False

    def __init__(self) -> None:
        self._inbox: list[UserMessage] = []
        self._child_tokens: list[tuple[Tokens, BaseException | None]] = []
        self._children: list[Callable[[], Future[None]]] = []

    def send(self, message: UserMessage) -> None:
        """Queue a message for the next model turn. Raises RuntimeError after `close()`."""
        self._inbox.append(message)
        if self._closed:
            with suppress(ValueError):  # `close()` was running, and took the message
                self._inbox.remove(message)
                raise RuntimeError(
                    "the call has ended, so the message wasn't sent; "
                    "add it to the history, and call again"
                )

    @property
    def messages(self) -> tuple[UserMessage, ...]:
        """The queued messages."""
        return tuple(self._inbox)

    def take_messages(self) -> list[UserMessage]:
        """Remove and return the queued messages."""
        taken = []
        with suppress(IndexError):
            while True:
                taken.append(self._inbox.pop(0))
        return taken

    def close(self) -> list[UserMessage]:
        """Refuse further messages, and return those that no turn took."""
        self._closed = True
        return self.take_messages()

    def add_child_tokens(self, tokens: Tokens, error: BaseException | None = None) -> None:
        """Record what a child call used, with the exception that ended it, if one did."""
        self._child_tokens.append((tokens, error))

    def take_child_tokens(self, raising: BaseException | None = None) -> Tokens | None:
        """What child calls have used since this was last asked, or None if there were none.

        The tokens of a child that raised `raising` are left out, since they are on that exception.
        """
        total = None
        while self._child_tokens:
            tokens, error = self._child_tokens.pop()
            if error is None or error is not raising:
                total = tokens if total is None else total + tokens
        return total

    @contextmanager
    def child(self, interrupt: Callable[[], "Future[None]"]) -> Iterator[None]:
        """Hold a child call. `interrupt` is called if this call has ended, or ends meanwhile.

        It returns a future that is done once the child has ended too.
        """
        self._children.append(interrupt)
        try:
            if self._ended:
                interrupt()
            yield
        finally:
            self._children.remove(interrupt)

    def begin(self) -> None:
        """Forget an earlier end. A bulk job may send one request more than once."""
        self._ended, self.progress = False, CallState.progress

    def end(self) -> list["Future[None]"]:
        """Interrupt the children that are still running, and return their futures."""
        self._ended = True
        return [interrupt() for interrupt in self._children.copy()]

    def fail(self, error: BaseException) -> None:
        """Put on `error` whatever the call had done that no layer has put there."""
        turns, tokens = self.progress
        if turns and not getattr(error, "new_messages", ()):
            has_tokens = getattr(error, "total_tokens", _NO_TOKENS) != _NO_TOKENS
            keep_progress(error, _tool_turns(turns), _NO_TOKENS if has_tokens else tokens)
        if children := self.take_child_tokens(error):
            keep_progress(error, tokens=children)


def _tool_turns(turns: Sequence[Message]) -> list[Message]:
    """`turns`, after a layer vetoed them: the tools that ran, with nothing meant for the user.

    The caller must learn which tools have run, or the next call would run them again.
    """
    kept: list[Message] = []
    for position, turn in enumerate(turns):
        if turn.role != "assistant":
            kept.append(turn)
            continue
        following = turns[position + 1 : position + 1 + len(turn.tool_calls)]
        if answered := {each.tool_call_id for each in following if each.role == "tool"}:
            kept.append(turn.replace(content=[b for b in turn.blocks if b.type not in _SHOWN]))
            kept += [
                ToolMessage(tool_call_id=call.id, content="The call wasn't run.", is_error=True)
                for call in turn.tool_calls
                if call.id not in answered
            ]
    return kept
