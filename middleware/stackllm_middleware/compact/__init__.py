from contextlib import AsyncExitStack
from dataclasses import dataclass

from stackllm import (
    Compacted,
    ContextOverflowError,
    Event,
    Handler,
    Provider,
    Request,
    Response,
    Tap,
    Tokens,
    keep_progress,
    replay,
)

from .._shared.per_process import PerProcess
from .._shared.settings import require_positive
from ..stores import Store, open_store
from ._summarizer import Spend, Summarizer
from ._window import RecentWindows, Window, fixed_tokens

_MAX_ATTEMPTS = 4
_MAX_SUMMARY_TOKENS = 2000


@dataclass(eq=False)
class Compact:
    """Keeps each request under `max_input_tokens`, by leaving out the history's oldest turns.

    Tool results that still don't fit are shortened, with a note. It cuts seldom and deeply, so that
    the prompt cache holds between cuts. With a `summarizer`, a summary takes the place of the cut
    turns, and `store` shares it between processes. It sits inside `ToolLoop`, to see every turn,
    and outside `Fallback`, so that backups get the same cut.
    """

    max_input_tokens: int
    summarizer: Provider | str | None = None
    store: Store | str | None = None

    place = "Compact"

    def __post_init__(self) -> None:
        require_positive(self, "max_input_tokens")
        if isinstance(self.summarizer, str):
            self.summarizer = Provider.from_string(self.summarizer)
        if not isinstance(self.summarizer, Provider | None):
            raise TypeError(
                "Compact's summarizer must be a provider, such as Anthropic('claude-haiku-4-5'), "
                f"not {type(self.summarizer).__name__}"
            )
        self.store = None if self.store is None else open_store(self.store)
        self._windows = PerProcess(RecentWindows)
        self._summary_room, self._summaries = 0, None
        if self.summarizer:
            self._summary_room = min(max(int(self.max_input_tokens) // 6, 64), _MAX_SUMMARY_TOKENS)
            self._summaries = Summarizer(self.summarizer, self._summary_room, self.store)

    @property
    def max_calls(self) -> int:
        return _MAX_ATTEMPTS * (2 if self.summarizer else 1)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if not request.messages:
            return await call_next(request)  # Validate reports the empty history
        windows, fixed = self._windows.get(), fixed_tokens(request)
        # The model is part of the key, because an overflow lowers the limit for that model only.
        wire_format = request.provider.wire_format
        settings = (fixed, request.provider.model, wire_format)
        window = windows.take(request.messages, settings)
        window = window or Window(self.max_input_tokens, fixed, self._summary_room, wire_format)
        changes = window.changes
        window.extend(request.messages)
        if window.changes > changes:
            request.observer.note("compact", reason="limit", tokens=window.tokens)
        spent: list[Tokens] = []
        sink = request.on_event

        async def announcing(event: Event) -> None:
            # Not sent earlier, or a stream would have begun before the service could refuse it.
            nonlocal changes
            assert sink is not None
            if window.changes > changes:
                changes = window.changes
                await sink(Compacted(*window.counts(), window.tokens))
            await sink(event)

        try:
            tap = Tap(announcing if sink else None)
            response = await self._send(window, request, call_next, tap, spent.append)
            if sink and not tap.emitted and window.changes > changes:
                await replay(response, announcing)  # an inner layer answered by itself
        except BaseException as error:
            keep_progress(error, tokens=sum(spent, Tokens()))
            raise
        finally:
            windows.keep(request.messages, settings, window)
        if not spent:
            return response
        return response.replace(earlier_tokens=sum(spent, response.earlier_tokens))

    def clear_memory(self) -> None:
        """Forget the cuts, and the summaries that are kept in memory."""
        self._windows.clear()
        if self._summaries:
            self._summaries.clear_memory()

    async def aclose(self) -> None:
        async with AsyncExitStack() as closing:
            for part in (self.summarizer, self.store):
                if part is not None and not isinstance(part, str):
                    closing.push_async_callback(part.aclose)

    async def _send(
        self, window: Window, request: Request, call_next: Handler, sink: Tap, spend: Spend
    ) -> Response:
        """Send the compacted request, and send it again if a further cut may help."""
        attempt = 1
        while True:
            compacted = await self._compacted(window, request, call_next, spend)
            try:
                return await call_next(sink.on(compacted))
            except ContextOverflowError as error:
                if attempt == _MAX_ATTEMPTS or sink.emitted or sink.failed or not window.tighten():
                    raise
                request.observer.note("compact", reason="overflow", tokens=window.tokens)
                spend(error.total_tokens)
                attempt += 1

    async def _compacted(
        self, window: Window, request: Request, call_next: Handler, spend: Spend
    ) -> Request:
        """`request` with only the window's messages, and the summary of the rest."""
        room = self.max_input_tokens - window.tokens
        if room < 0:
            position, tokens = window.largest()
            raise ContextOverflowError(
                f"Compact can't fit the request in max_input_tokens={self.max_input_tokens}: the "
                "tools, the system messages, the user's latest message and the model's last turn "
                f"can't be cut, and take about {window.tokens} tokens. The largest message is "
                f"messages[{position}], a {request.messages[position].role} message of about "
                f"{tokens}; shorten it, or raise the limit"
            )
        if not window.changes:
            return request
        summary = None
        if self._summaries and window.cuts:
            summary = await self._summaries.message(window, room, request, call_next, spend)
        return request.replace(messages=window.select(request.messages, summary), edited=True)
