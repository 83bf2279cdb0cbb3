"""Where records get the reader for messages and tools that are given in a vendor's format.

Records know no vendor, so the package's root says how to load the reader.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .messages import Message


class DictReader(Protocol):
    def read_messages(self, messages: Iterable[Any]) -> list[Message]: ...

    def read_tool(self, tool: Mapping[str, Any], wire_format: str | None) -> Mapping[str, Any]: ...

    def read_tool_choice(self, choice: Mapping[str, Any]) -> object: ...


load: Callable[[], DictReader]
