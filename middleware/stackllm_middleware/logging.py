import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from stackllm import Handler, ProviderError, Request, Response, StackLLMError

from ._shared.media import without_files
from ._shared.partial_result import progress_of


@dataclass(frozen=True)
class Logging:
    """One standard-library record per call, with its facts as a dict in `record.llm`.

    A failure is logged at WARNING or `level`, whichever is higher. Messages, replies and error
    texts, which can quote them, are left out unless `content` is set. It sits outside `Timeout` and
    `ToolLoop`, so that it sees the call as the caller does.
    """

    logger: logging.Logger | str = "stackllm"
    level: int = logging.INFO
    content: bool = False

    place = "Logging"

    def __post_init__(self) -> None:
        if not isinstance(self.level, int):
            raise TypeError(f"Logging's level is a number such as logging.INFO, not {self.level!r}")
        if not isinstance(self.logger, str | logging.Logger | logging.LoggerAdapter):
            raise TypeError("Logging's logger is a standard-library logger, or the name of one")

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        started = time.monotonic()
        try:
            response = await call_next(request)
        except BaseException as error:
            left = isinstance(error, asyncio.CancelledError)
            level = self.level if left else max(self.level, logging.WARNING)
            self._log(level, request, error, time.monotonic() - started)
            raise
        self._log(self.level, request, response, time.monotonic() - started)
        return response

    def _log(
        self, level: int, request: Request, outcome: Response | BaseException, seconds: float
    ) -> None:
        logger = logging.getLogger(self.logger) if isinstance(self.logger, str) else self.logger
        if not logger.isEnabledFor(level):
            return
        facts: dict[str, Any] = {
            "provider": request.provider.name,
            "model": request.provider.model,
            "streamed": request.on_event is not None,
            "seconds": seconds,
            **(_success(outcome) if isinstance(outcome, Response) else _failure(outcome)),
        }
        if self.content:
            facts["messages"] = [without_files(m.to_dict()) for m in request.messages]
            if not isinstance(outcome, Response):
                facts["error"] = str(outcome)
            elif request.provider.operation != "embeddings":  # vectors are large and unreadable
                facts["new_messages"] = [without_files(m.to_dict()) for m in outcome.new_messages]
        # The model's name comes from the server, so it is quoted.
        summary = (facts["provider"], facts["model"], facts["outcome"], seconds)
        logger.log(level, "%s %r: %s in %.3f s", *summary, extra={"llm": facts})


def _success(response: Response) -> dict[str, Any]:
    answered = {"provider": response.provider, "model": response.model}
    return {
        **{name: value for name, value in answered.items() if value},
        "outcome": response.finish_reason,
        "request_id": response.request_id,
        "cached": response.cached,
        "tokens": response.total_tokens.to_dict(),
    }


def _failure(error: BaseException) -> dict[str, Any]:
    facts: dict[str, Any] = {"tokens": progress_of(error)[1].to_dict()}
    if isinstance(error, ProviderError):
        facts |= {"status": error.status, "request_id": error.request_id}
        facts |= {"provider": error.provider, "model": error.model} if error.provider else {}
    if isinstance(error, asyncio.CancelledError):
        return facts | {"outcome": "cancelled"}
    kind = error.category if isinstance(error, StackLLMError) else type(error).__name__
    return facts | {"outcome": kind}
