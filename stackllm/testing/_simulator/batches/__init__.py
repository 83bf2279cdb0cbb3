"""The server side of the three batch APIs."""

import httpx

from ..playback import ReplyAction, rejected
from ..vendor import RefusedError
from .anthropic import AnthropicBatches
from .gemini import GeminiBatches
from .openai import OpenAIBatches
from .service import Submission as Submission


class Batches:
    """One simulator's batches and files. Each batch ends at its `polls`th poll."""

    def __init__(self, polls: float) -> None:
        if not polls >= 1:
            raise ValueError(f"batch_polls must be at least 1, not {polls!r}")
        # OpenAI's paths are the shortest, and end the other two's.
        self._services = (AnthropicBatches(polls), GeminiBatches(polls), OpenAIBatches(polls))

    def receive(self, request: httpx.Request) -> Submission | list[ReplyAction] | None:
        """None if the request isn't for a batch API."""
        path = request.url.path
        if "batch" not in path and "/files" not in path:
            return None
        for service in self._services:
            try:
                if reply := service.receive(request):
                    return reply
            except RefusedError as refusal:
                return rejected(service.vendor, refusal.rejection)
        return None
