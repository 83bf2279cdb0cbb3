"""Error replies. The vendors' envelopes are alike enough to share one reader and most rules."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from typing import Any

from ..._records.errors import (
    AuthenticationError,
    BillingError,
    ContextOverflowError,
    InvalidModelError,
    InvalidRequestError,
    InvalidResponseError,
    ModelNotLoadedError,
    ProviderError,
    RateLimitError,
    UnavailableError,
    UnsupportedContentBlockError,
)
from ..._util.json import Json, excerpt
from .._mapping.reading import label

Kind = type[ProviderError]

_BY_STATUS: dict[int, Kind] = {
    401: AuthenticationError,
    402: BillingError,
    403: AuthenticationError,
    407: AuthenticationError,
    408: UnavailableError,
    409: UnavailableError,
    429: RateLimitError,
}
_OVERFLOW = (
    r"prompt is too long|exceeds? (the )?(available )?context|maximum context length"
    r"|input token count.*exceeds|context[ _](length|size)[ _]exceeded|exceed_context_size"
    r"|maximum (prompt|model) length|input is too long|reduce the length of the messages"
)
_NO_CREDIT = (
    r"insufficient[ _](account )?(balance|credits?|funds)|credit balance is too low"
    r"|credits are depleted|used all available credits"
)
_WRONG_KEY = r"api key (not valid|expired)|(incorrect|invalid)[ _]api[ _]key"
_MEDIA = r"\b(images?|image_url|media[ _]?type|mime[ _]?type|documents?|pdf|vision)(\b|_)"
_REJECTED = (
    r"not[ _]support|unsupported|only supported|(not|unable to) process|does not match"
    r"|media_type: input should be|unknown variant"
)
# Patterns for the labels and the message together; all of a row's patterns must be found.
_BY_WORDS: tuple[tuple[tuple[int, ...], tuple[str, ...], Kind], ...] = (
    ((400, 413, 422, 500), (_OVERFLOW,), ContextOverflowError),
    ((400, 403, 429), (_NO_CREDIT,), BillingError),
    ((400,), (_WRONG_KEY,), AuthenticationError),
    ((400, 415, 422, 500), (_MEDIA, _REJECTED), UnsupportedContentBlockError),
    ((404,), (_MEDIA, r"no endpoints found"), UnsupportedContentBlockError),
    ((404,), (r"model",), InvalidModelError),
    ((503,), (r"not[ _]loaded|(?<![a-z])loading",), ModelNotLoadedError),
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


@dataclass(frozen=True)
class Failure:
    """An error reply, or an error inside a reply whose status was 200."""

    source: str
    """The provider's name."""
    status: int
    headers: Mapping[str, str]
    body: Any
    """Parsed JSON if it was JSON, else text."""

    @cached_property
    def fields(self) -> Json:
        """The vendor's error object."""
        body = self.body[0] if isinstance(self.body, list) and self.body else self.body
        if not isinstance(body, dict):
            return {}
        inner = body.get("error") or body
        if isinstance(inner, dict):
            return inner
        # Beside a message, a bare `error` is only the status's name.
        return {**body, "message": body.get("message") or inner}

    @cached_property
    def message(self) -> str:
        message = self.fields.get("message") or self.fields.get("detail")
        if not message:
            return excerpt(str(self.body)) if self.body else "no message"
        metadata = self.fields.get("metadata")
        if isinstance(metadata, dict) and metadata.get("raw"):  # a router's quote of its upstream
            message = f"{message}: {metadata['raw']}"
        return _CONTROL.sub(" ", str(message)[:2000]).strip()

    @cached_property
    def details(self) -> list[Json]:
        details = self.fields.get("details")
        listed = details if isinstance(details, list) else [details]
        return [detail for detail in listed if isinstance(detail, dict)]

    @cached_property
    def labels(self) -> list[str]:
        """The error's machine-readable names, the most specific first."""
        found = [detail.get(key) for detail in self.details for key in ("error_code", "reason")]
        found += [self.fields.get(key) for key in ("code", "type", "status")]
        return list(filter(None, map(label, found)))

    def error(
        self, kinds: Mapping[str, Kind] | None = None, statuses: Mapping[str, int] | None = None
    ) -> ProviderError:
        """The error to raise.

        `kinds` maps a pattern, for a whole label or else a part of the message, to its class, ahead
        of the shared rules. `statuses` maps a label to the HTTP status that it stands for, for
        errors that arrive under 200.
        """
        status = self.status if self.status >= 300 else self._implied_status(statuses or {})
        kind = self._kind(status, kinds or {})
        where = f"HTTP {self.status}" if self.status >= 300 else "an error in its reply"
        code = f" ({_CONTROL.sub(' ', self.labels[0][:100])})" if self.labels else ""
        request_id = label(self.body.get("request_id")) if isinstance(self.body, dict) else None
        error = kind(
            f"{self.source} answered {where}{code}: {self.message}{self._hint(kind)}",
            status=self.status,
            # A 200 may carry retry-after too, but it says nothing about this error.
            retry_after=_retry_after(self.headers) if self.status >= 300 else None,
            request_id=request_id_in(self.headers) or request_id,
            raw=self.body,
        )
        advice = self.headers.get("x-should-retry")
        if advice in ("true", "false") and self.status >= 300 and kind is not BillingError:
            error.retryable = advice == "true"
        return error

    def _implied_status(self, statuses: Mapping[str, int]) -> int:
        for key in ("code", "status_code", "status"):
            if re.fullmatch(r"[45][0-9][0-9]", code := str(self.fields.get(key))):
                return int(code)
        return next((statuses[name] for name in self.labels if name in statuses), 500)

    def _kind(self, status: int, kinds: Mapping[str, Kind]) -> Kind:
        if status < 400:
            return InvalidResponseError
        for pattern, kind in kinds.items():
            if any(re.fullmatch(pattern, name) for name in self.labels):
                return kind
        for pattern, kind in kinds.items():
            if status < 500 and re.search(pattern, self.message):
                return kind
        # A proxy's page is no vendor's message, whatever words it holds.
        words = " ".join([*self.labels, self.message]).lower() if self.fields else ""
        for statuses, patterns, kind in _BY_WORDS:
            if status in statuses and all(re.search(pattern, words) for pattern in patterns):
                return kind
        return _BY_STATUS.get(status, UnavailableError if status >= 500 else InvalidRequestError)

    def _hint(self, kind: Kind) -> str:
        if 300 <= self.status < 400:
            target = excerpt(self.headers.get("location", "").partition("?")[0])
            return f"; redirects aren't followed, so point base_url at {target} if you trust it"
        if self.status in (404, 405) and kind is InvalidRequestError:
            return "; check base_url (an OpenAI-compatible one usually ends in /v1)"
        return ""


def request_id_in(headers: Mapping[str, str]) -> str | None:
    return headers.get("request-id") or headers.get("x-request-id")


def seconds_in(text: object) -> float | None:
    """A wait written as a number, if it is a usable one."""
    try:
        seconds = float(str(text))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := seconds_in(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    text = headers.get("retry-after", "")
    if (seconds := seconds_in(text)) is not None:
        return seconds
    try:
        date = parsedate_tz(text)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None
