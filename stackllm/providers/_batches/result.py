"""One request's result in a batch, and the response or error that it stands for."""

from typing import Any, Literal, NamedTuple

import httpx

from ..._records.errors import ProviderError, UnavailableError
from ..._records.progress import Delivery
from ..._records.request import Request
from ..._records.response import Response
from ..._util.json import serialise
from .._http.exchange import Exchange
from .._http.reply import Reply
from .._http.secrets import Secrets
from .._provider import Provider

Kind = Literal["succeeded", "errored", "expired", "cancelled", "missing", "skipped", "over_quota"]

_UNANSWERED: dict[Kind, tuple[type[ProviderError], str]] = {
    "expired": (UnavailableError, "expired before this request was processed"),
    "cancelled": (ProviderError, "was cancelled before this request was processed"),
    "missing": (UnavailableError, "has no result for this request"),
}


class Result(NamedTuple):
    """A checkpoint stores this as a JSON array.

    `skipped` means that the batch was refused for another request's fault, and `over_quota` that
    the account had too much queued. Neither was processed, so both may be submitted again.
    """

    kind: Kind
    body: Any = None
    status: int = 200
    """For an error, 200 means that the vendor gave no HTTP status."""
    request_id: str | None = None

    async def response(self, request: Request) -> Response:
        """Decode or raise, with the same code as for a live call's reply."""
        provider = request.provider
        if self.kind != "succeeded":
            raise self.error(provider)
        try:
            return await self._reply(provider).unstreamed(request, serialise(self.body, "result"))
        except ProviderError as error:
            error.provider, error.model = provider.name, provider.model
            raise

    def error(self, provider: Provider) -> ProviderError:
        if self.kind in _UNANSWERED:
            kind, what = _UNANSWERED[self.kind]
            error = kind(f"{provider.name}'s batch {what}; run the job again to resend it")
        else:
            error = self._reply(provider).failure(serialise(self.body, "result"))
        error.provider, error.model = provider.name, provider.model
        error.delivery = Delivery(sent=True, billed=self.kind == "missing")
        return error

    def _reply(self, provider: Provider) -> Reply:
        exchange = Exchange(provider, provider.host, httpx.AsyncBaseTransport(), Secrets(()))
        exchange.status = self.status
        exchange.headers = {"request-id": self.request_id} if self.request_id else {}
        return Reply(provider, provider.host, exchange)
