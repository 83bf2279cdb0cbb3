"""The server side of the three batch APIs, and of their files APIs."""

import httpx

from ..playback import ReplyAction, rejected
from ..steps import Rejection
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
        """None if the request isn't for a batch API or a files API, and names no deleted file."""
        path = request.url.path
        if "batch" not in path and "/files" not in path:
            return self._refuse_deleted(request)
        for service in self._services:
            try:
                if reply := service.receive(request):
                    return reply
            except RefusedError as refusal:
                return rejected(service.vendor, refusal.rejection)
        return None

    def _refuse_deleted(self, request: httpx.Request) -> list[ReplyAction] | None:
        """Any file that the simulator never held passes, since it may be from a real service."""
        for service in self._services:
            for id in service.described.keys() - service.files.keys():
                if f'{id}"'.encode() in request.content:
                    return rejected(service.vendor, Rejection(400, f"File not found: {id}"))
        return None
