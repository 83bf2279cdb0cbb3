"""The blocks that a conversation's text, reasoning and tool calls are made of."""

import hashlib
import json
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from pydantic import Field

from .._util.json import loads
from .record import CacheHint, Record
from .wire import dumps

if TYPE_CHECKING:
    from . import keywords


class TextBlock(Record):
    type: Literal["text"] = "text"
    text: str
    signature: str | None = None
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)
    """The vendor's fields that we don't model, sent back as they came."""

    if TYPE_CHECKING:

        def replace(self, **changes: Unpack["keywords.TextBlock"]) -> Self: ...

    @property
    def citations(self) -> tuple[dict[str, Any], ...]:
        """The sources that the vendor gave for this text, in the vendor's own shape."""
        return tuple(self.extras.get("citations") or ())


class ThinkingBlock(Record):
    """The model's reasoning. The text may be empty: the signature is what the vendor needs back."""

    type: Literal["thinking"] = "thinking"
    text: str
    signature: str | None = None
    extras: dict[str, Any] = Field(default_factory=dict)

    if TYPE_CHECKING:

        def replace(self, **changes: Unpack["keywords.ThinkingBlock"]) -> Self: ...


class RedactedThinkingBlock(Record):
    type: Literal["redacted_thinking"] = "redacted_thinking"
    data: str
    extras: dict[str, Any] = Field(default_factory=dict)


class ToolCall(Record):
    type: Literal["tool_use"] = "tool_use"
    id: str = Field(min_length=1)
    name: str
    arguments: dict[str, Any] | None = Field(default_factory=dict)
    """None if the call was cut off, or if its arguments weren't a JSON object."""
    signature: str | None = None
    problem: str | None = None
    """Why the call can't be run, in words meant for the model."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    if TYPE_CHECKING:

        def replace(self, **changes: Unpack["keywords.ToolCall"]) -> Self: ...

    @property
    def digest(self) -> str:
        """A hash of the id, name and arguments, which is the same in every process and release.

        Key order doesn't count, because a database that stores JSON may change it.
        """
        plain = loads(dumps([self.id, self.name, self.arguments], "the tool call"))
        return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


class OpaqueBlock(Record):
    """A kind of block that we don't model, such as a server tool's result, as on the wire."""

    type: Literal["opaque"] = "opaque"
    data: dict[str, Any]
    wire_format: str | None = None
    """The only wire format that this block may be sent in. With None, any provider sends it."""
