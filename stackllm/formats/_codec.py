"""What a wire format must supply. A codec is pure: it maps values, and does no I/O."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from .._records.capabilities import Capabilities
from .._records.errors import InvalidRequestError, ProviderError
from .._records.events import Event
from .._records.request import Request
from .._records.response import Response, Strategy
from .._util.json import Json
from ._batch import BatchFormat
from ._billing import Billing, billing, hides_reasoning
from ._failure import Failure
from ._mapping.listing import check_listing
from ._mapping.reading import is_blocked_by_host, token_count
from ._uploads import UploadFormat

_KEEPALIVE = re.compile(r"ping|keep[-_]?alive|heartbeat", re.IGNORECASE)


class Assembler(ABC):
    """Builds a stream back into the vendor's buffered body, so that one decoder serves both."""

    complete = False
    """The reply is whole: if the stream ends now, nothing but usage is lost."""
    closed = False
    """Nothing more will come."""

    @abstractmethod
    def feed(self, payload: Json) -> Sequence[Event]:
        """Take one event's data, and return the events that the user should see for it."""

    @abstractmethod
    def body(self) -> Json:
        """The buffered form of what has arrived, whole or not."""

    def done(self) -> None:  # noqa: B027
        """The server sent `[DONE]`."""


class Codec(ABC):
    """Only `path`, `encode` and `decode` have no default.

    `decode` and an assembler may index a reply freely: whatever lookup, type or value error a
    malformed one causes is reported as `InvalidResponseError`, with the start of the body.
    """

    wire_format: ClassVar[str]
    default_base_url: ClassVar[str]
    base_url_variable: ClassVar[str | None] = None
    key_variables: ClassVar[tuple[str, ...]] = ()
    """The first that is set gives the key."""
    url_endings: ClassVar[tuple[str, ...]] = ()
    """Parts of our own path that users paste into a base URL, and that we take off again."""
    list_headers: ClassVar[tuple[str, ...]] = ()
    """Headers for which a call's values add to the provider's."""
    tool_name: ClassVar[re.Pattern[str]] = re.compile(r"[A-Za-z0-9_-]{1,64}")
    vendor: ClassVar[str | None] = None
    """OpenTelemetry's name for the vendor, if it isn't `wire_format`."""
    operation: ClassVar[str] = "chat"
    binds_reasoning_to_account: ClassVar[bool] = False
    """Only the account that got a piece of reasoning can send it back, so each is an origin."""
    uploads: ClassVar[UploadFormat | None] = None
    batches: ClassVar[BatchFormat | None] = None
    """The bodies of the vendor's batch API, if it has one."""

    @abstractmethod
    def path(self, model: str, streaming: bool) -> str:
        """What follows the base URL."""

    @abstractmethod
    def encode(self, request: Request) -> Json:
        """The body for a request that `check` and the shared rules have passed."""

    @abstractmethod
    def decode(self, request: Request, body: Json) -> Response:
        """The response in a body. The provider marks its message with its origin."""

    def assembler(self, request: Request) -> Assembler | None:
        """None for a vendor that can't stream: its whole reply is then replayed as events."""
        return None

    def check(self, request: Request) -> None:  # noqa: B027
        """Raise for whatever this vendor refuses beyond the shared rules."""

    def headers(self) -> Mapping[str, str]:
        return {}

    def environment_headers(self) -> Mapping[str, str]:
        """Headers from the vendor's environment variables. They aren't read beside `host=`."""
        return {}

    def request_headers(self, request: Request) -> Mapping[str, str]:
        """Headers that this request's body needs, such as a beta."""
        return {}

    def recognise(self, base_url: str) -> Any:
        """The `Host` at `base_url`, if known. It lends its quirks and prices, but not its name."""
        return None

    def named_event(self, name: str, payload: Json) -> Json:
        """What the assembler is fed for a stream's event that has a name beside its data."""
        return payload

    def needs_event(self, name: str) -> bool:
        """Whether an event of this name spoils the reply if its data can't be read."""
        return not _KEEPALIVE.fullmatch(name)

    def credentials(self, key: str, variable: str | None) -> Mapping[str, str]:
        """The headers that carry `key`. `variable` names where it came from, unless given."""
        return {"authorization": f"Bearer {key}"}

    def reports_error(self, payload: Json) -> bool:
        """Whether a body or an event that came under status 200 is an error in place of a reply."""
        return bool(payload.get("error"))

    def reports_block(self, body: Json) -> bool:
        """Whether a body says, apart from its finish reason, that a guardrail blocked the reply."""
        return is_blocked_by_host(body)

    def error(self, failure: Failure) -> ProviderError:
        return failure.error()

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities(audio=False, video=False)  # a format that encodes them says so

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        """The ways of asking for structured output that will work for this request, best first."""
        return ("prompt",)

    def adapt_schema(self, schema: Json) -> Json | None:
        """The schema as native output can take it, or None if that would lose its meaning."""
        return schema

    def billing(self, request: Request, body: Json) -> Billing:
        """The terms that price a reply. `body` is empty if there is no reply yet."""
        return billing(request)

    def hides_reasoning(self, request: Request) -> bool:
        """Whether more output may be billed than the reply shows."""
        return hides_reasoning(request)

    def probe_paths(self, model: str) -> Sequence[str]:
        """Where `ready()` looks. After a 404 it tries the next."""
        return ("/models",)

    def check_probe(self, model: str, body: Json) -> None:
        check_listing(model, body)

    def encode_count(self, request: Request) -> tuple[str, Json]:
        """The path and body that count a request's input tokens."""
        raise InvalidRequestError(f"the {self.wire_format} API has no count_tokens")

    def decode_count(self, body: Json) -> int:
        return token_count(body, "input_tokens")

    def _encode_reusing(self, request: Request) -> Json:
        """`encode`, for a body that only `members_of` will read. It may hold serialised turns."""
        return self.encode(request)


def custom_headers(variable: str) -> dict[str, str]:
    """The headers in a variable that has one `Name: value` on each line."""
    lines = (line.partition(":") for line in os.environ.get(variable, "").split("\n"))
    return {name.strip().lower(): value.strip() for name, colon, value in lines if colon}
