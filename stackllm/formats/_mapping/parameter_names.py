"""Aliases for the tool parameters whose names Claude refuses, such as `$filter` or `page[size]`.

MCP servers made from OpenAPI documents have many. Only the wire sees an alias: calls keep the
tool's own names.
"""

import itertools
import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import TypeVar

from ..._records.messages import AssistantBlock, Message
from ..._records.request import Request
from ..._records.tools import Tool
from ..._schema.repair import ToolSchemaRules
from ..._util.json import Json
from .claude import is_claude

_V = TypeVar("_V")
_VALID = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_.-]")
_PLAIN = ToolSchemaRules()
_BEFORE_RENAMING = ToolSchemaRules(named_references=True)  # a reference may spell an old name


class ParameterAliases:
    """The aliases of one request's tools. Most requests have none, and nothing then changes."""

    def __init__(self, request: Request, only: Container[str] | None = None) -> None:
        """`only` names the tools that will be asked about, if they aren't all needed."""
        self._schemas: dict[str, Json] = {}
        self._aliases: dict[str, Mapping[str, str]] = {}
        checks_names = request.tools and is_claude(request)
        for tool in request.tools:
            if (only is None or tool.name in only) and isinstance(tool, Tool):
                schema = _PLAIN.repair(tool.parameters)
                if checks_names and (aliases := _aliases(tuple(schema.get("properties", ())))):
                    self._aliases[tool.name] = aliases
                    schema = _aliased(_BEFORE_RENAMING.repair(tool.parameters), aliases)
                self._schemas[tool.name] = schema

    def schema(self, tool: Tool) -> Json:
        """The repaired schema of one of the request's tools."""
        return self._schemas[tool.name]

    def applied_to(self, messages: list[Message]) -> list[Message]:
        """The history, with its calls' arguments named as the model saw and wrote them."""
        if not self._aliases:
            return messages
        return [
            message.replace(content=[self._rename(b, to_wire=True) for b in message.blocks])
            if message.role == "assistant" and message.tool_calls
            else message
            for message in messages
        ]

    def removed_from(self, blocks: list[AssistantBlock]) -> list[AssistantBlock]:
        """A reply's blocks, with its calls' arguments named as the tools name them."""
        return [self._rename(block, to_wire=False) for block in blocks]

    def _rename(self, block: AssistantBlock, *, to_wire: bool) -> AssistantBlock:
        if block.type != "tool_use" or not block.arguments or block.name not in self._aliases:
            return block
        aliases = self._aliases[block.name]
        names = aliases if to_wire else {alias: name for name, alias in aliases.items()}
        return block.replace(arguments=_with_keys(block.arguments, names))


@lru_cache(maxsize=1024)
def _aliases(names: tuple[str, ...]) -> Mapping[str, str]:
    aliases, taken = {}, set(names)
    for name in names:
        if not _VALID.fullmatch(name):
            stem = _INVALID_CHARACTER.sub("_", name)[:56] or "_"
            spellings = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            alias = next(spelling for spelling in spellings if spelling not in taken)
            taken.add(alias)
            aliases[name] = alias
    return aliases


def _aliased(schema: Json, aliases: Mapping[str, str]) -> Json:
    renamed = schema | {"properties": _with_keys(schema["properties"], aliases)}
    if "required" in schema:
        renamed["required"] = [aliases.get(name, name) for name in schema["required"]]
    return renamed


def _with_keys(values: Mapping[str, _V], names: Mapping[str, str]) -> dict[str, _V]:
    return {names.get(key, key): value for key, value in values.items()}
