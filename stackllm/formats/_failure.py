"""Reading an error reply. The vendors' envelopes are alike enough to share one reader."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from typing import Any

from .._records.errors import (
    BillingError,
    InvalidRequestError,
    InvalidResponseError,
    MalformedToolCallError,
    ProviderError,
    RateLimitError,
)
from .._records.messages import AssistantMessage
from .._records.response import Response
from .._util.json import Json, excerpt
from ._mapping.reading import label
from ._wordings import NO_STATUS, OVER_WHOLE_LIMIT, RULES, STATUSES, Kind, Rule

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]+")

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h)(?:ec(?:ond)?s?|in(?:ute)?s?|ours?)?(?![a-z])"


@dataclass(frozen=True)
class Failure:
    """An error reply, or an error inside a reply whose status was 200."""

    source: str
    """The provider's name."""
    status: int
    headers: Mapping[str, str]
    body: Any
    """Parsed JSON if it was JSON, else text."""
    code: str | None = None
    """The error's name, from a host that sends it outside the body."""
    request_id: str | None = None
    """From a host that sends it in a header of its own."""

    @cached_property
    def fields(self) -> Json:
        """The vendor's error object."""
        body = self.body[0] if isinstance(self.body, list) and self.body else self.body
        if not isinstance(body, dict):
            return {}
        if not body.get("error") and (base := failed_base_resp(body)):
            return {"message": base.get("status_msg"), "code": str(base["status_code"])}
        inner = body.get("error") or body
        if isinstance(inner, dict):
            return inner
        # When there is a message too, a string in `error` is only the name of the status.
        return {**body, "message": body.get("message") or inner}

    @cached_property
    def message(self) -> str:
        message = next(filter(None, map(self.fields.get, ("message", "Message", "detail"))), None)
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
        found += [self.code, *map(self.fields.get, ("code", "type", "status"))]
        return list(filter(None, map(label, found)))

    def error(
        self, kinds: Mapping[str, Kind] | None = None, statuses: Mapping[str, int] | None = None
    ) -> ProviderError:
        """The error to raise.

        `kinds` maps a pattern, for a whole label or else a part of the message, to its class, ahead
        of the shared rules. `statuses` maps a label to the HTTP status that it stands for, for
        errors that arrive under 200.
        """
        rule = self._rule(kinds or {}, statuses or {})
        kind = rule.kind
        where = f"HTTP {self.status}" if self.status >= 300 else "an error in its reply"
        code = f" ({_CONTROL.sub(' ', self.labels[0][:100])})" if self.labels else ""
        request_id = label(self.body.get("request_id")) if isinstance(self.body, dict) else None
        error = kind(
            f"{self.source} answered {where}{code}: {self.message}{self._hint(kind)}",
            status=self.status,
            # Zero is no advice: proxies send it during an outage, and a skewed clock gives it too.
            retry_after=self._retry_after(kind) or None,
            request_id=self.request_id or request_id_in(self.headers) or request_id,
            raw=self.body,
            response=self._refused_turn() if kind is MalformedToolCallError else None,
        )
        if rule.transient:
            error.transient = True
        advice = self.headers.get("x-should-retry")
        if rule.retryable is False:
            error.retryable = False
        elif advice in ("true", "false") and self.status >= 300 and kind is not BillingError:
            error.retryable = advice == "true"
        elif rule.retryable:
            error.transient = error.retryable = True
        return error

    @cached_property
    def _words(self) -> str:
        """What the shared rules are matched against."""
        if isinstance(self.body, str) and "<" in self.body:
            return ""  # a proxy's page isn't the vendor's message, whatever words it holds
        quotas = re.findall(r"'quotaId': '([\w-]+)", str(self.details))
        marks = [key for key in ("failed_generation",) if key in self.fields]
        return " ".join([*self.labels, *quotas, *marks, self.message]).lower()

    def _rule(self, kinds: Mapping[str, Kind], statuses: Mapping[str, int]) -> Rule:
        if 300 <= self.status < 400:
            return Rule(InvalidResponseError, ())
        status = self.status if self.status >= 400 else self._implied_status(statuses)
        for pattern, kind in kinds.items():
            if any(re.fullmatch(pattern, name) for name in self.labels):
                return Rule(kind, ())
        for pattern, kind in kinds.items():
            if 400 <= status < 500 and re.search(pattern, self.message):
                return Rule(kind, ())
        return next(
            rule
            for rule in RULES
            if status in rule.statuses and all(re.search(p, self._words) for p in rule.patterns)
        )

    def _implied_status(self, statuses: Mapping[str, int]) -> int:
        for key in ("code", "status_code", "status"):
            if re.fullmatch(r"[45][0-9][0-9]", code := str(self.fields.get(key))):
                return int(code)
        named = (statuses.get(name) or STATUSES.get(name.lower()) for name in self.labels)
        return next(filter(None, named), NO_STATUS)

    def _retry_after(self, kind: Kind) -> float | None:
        limited = issubclass(kind, RateLimitError)
        if limited and re.search(OVER_WHOLE_LIMIT, self._words):
            return None  # and RateLimit would hold back the smaller requests, which can succeed
        # A 200 may carry retry-after too, but it says nothing about this error.
        waits = [wait_in_headers(self.headers) if self.status >= 300 else None]
        waits += [wait_in_duration(detail.get("retryDelay")) for detail in self.details]
        waits += [wait_in_message(self.message) if limited else None]
        return next((wait for wait in waits if wait is not None), None)

    def _refused_turn(self) -> Response:
        """What the model wrote, if the service quotes it, and the service's objection."""
        written = label(self.fields.get("failed_generation")) or ""
        return Response(
            message=AssistantMessage(content=written),
            finish_reason="error",
            problem=self.message,
            provider=self.source,
            raw=self.body,
        )

    def _hint(self, kind: Kind) -> str:
        if 300 <= self.status < 400:
            target = excerpt(self.headers.get("location", "").partition("?")[0])
            return f"; redirects aren't followed, so point base_url at {target} if you trust it"
        if self.status in (404, 405) and kind is InvalidRequestError and "file_" not in self._words:
            return "; check base_url (an OpenAI-compatible one usually ends in /v1)"
        return ""


def failed_base_resp(body: Json) -> Json | None:
    """MiniMax's status object, if it reports an error. Its successful replies have one too."""
    base = body.get("base_resp")
    return base if isinstance(base, dict) and base.get("status_code") else None


def request_id_in(headers: Mapping[str, str]) -> str | None:
    return headers.get("request-id") or headers.get("x-request-id")


def wait_in_headers(headers: Mapping[str, str]) -> float | None:
    for name in ("retry-after-ms", "x-amz-retry-after"):
        if (milliseconds := _number(headers.get(name))) is not None:
            return milliseconds / 1000
    text = headers.get("retry-after", "")
    if (seconds := _number(text)) is not None:
        return seconds
    try:
        date = parsedate_tz(text)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def wait_in_duration(duration: object) -> float | None:
    """From a duration in Google's form, such as "37s"."""
    return _number(str(duration).removesuffix("s"))


def wait_in_message(message: str) -> float | None:
    """From words such as "Please try again in 9m38.5s" or "retry after 20 seconds"."""
    found = re.search(
        rf"(?:try again|retry|resets?) (?:in|after) ((?:{_AMOUNT} ?)+)", message.lower()
    )
    if found is None:
        return None
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, found[1]))


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None
