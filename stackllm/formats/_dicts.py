"""Messages and tools that are given as dicts: which format each is in, and so which reader."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._records.errors import InvalidRequestError
from .._records.messages import Message, parse_message
from .._records.record import plain
from .._util.json import Json
from ._fields import Reader, cache_hint, function_tool, others, read_with
from ._remembered import read_each
from .anthropic import _read as anthropic
from .openai import _read as openai
from .responses import _read as responses

_OPENAI = ("openai", "responses")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read_messages(messages: Iterable[Any], reader: Reader | None = None) -> list[Message]:
    """Messages in the format that `reader` reads, or without one, each in the format it is in."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidRequestError(f"messages must be a list, not {type(messages).__name__}")
    given = list(messages)
    if reader:
        read: Iterable[Sequence[Message]] = [_read_at(m, i, reader) for i, m in enumerate(given)]
    else:
        read = read_each(given, _read_at)
    turns: list[list[Message]] = []
    after_item = False
    for message, new in zip(given, read, strict=True):
        # The Responses API splits one turn into several items.
        is_item = _is_output_item(message)
        if (is_item or after_item) and turns and turns[-1][0].role == new[0].role == "assistant":
            turns[-1] += new
        else:
            turns += [[each] for each in new]
        after_item = is_item
    return [pieces[0] if len(pieces) == 1 else responses.joined(pieces) for pieces in turns]


def _read_at(message: object, position: int, reader: Reader | None = None) -> list[Message]:
    return read_message(plain(message), f"messages[{position}]", reader)


def _is_output_item(given: object) -> bool:
    message = given if type(given) is dict else plain(given)
    return isinstance(message, Mapping) and responses.is_output_item(message)


def read_message(message: object, where: str, reader: Reader | None) -> list[Message]:
    if isinstance(message, Message):
        return [message]
    if not isinstance(message, Mapping):
        raise InvalidRequestError(
            f"{where} must be a message or a dict with a role, not {type(message).__name__}"
        )
    if "choices" in message:
        raise InvalidRequestError(f"{where} is a whole completion; pass its choices[0].message")
    reader = reader or _reader_for(message)
    return read_with(reader, message, where) if reader else [parse_message(message, where)]


def _reader_for(message: Mapping[str, Any]) -> Reader | None:
    if len(message) == 2 and type(message.get("content")) is str and message.get("role") == "user":
        return None  # the commonest message, which is the same in every format
    if openai.matches(message):
        return read_openai
    if anthropic.matches(message):
        # LiteLLM and OpenRouter put Anthropic's cache hints in OpenAI's tool messages.
        return read_openai if message.get("role") == "tool" else anthropic.read
    return None


def read_openai(message: Mapping[str, Any], origin: str | None = None) -> Iterable[Json]:
    """Read a Chat Completions message or a Responses item. One history may hold both."""
    read = responses.read if responses.matches(message) else openai.read
    return read(message, origin)


def read_tool(tool: Mapping[str, Any], wire_format: str | None) -> Mapping[str, Any]:
    """A `Tool`'s or a `ServerTool`'s dict, for a provider that speaks `wire_format`.

    A vendor's further fields, such as `strict`, are kept for that vendor's format alone.
    """
    kind = tool.get("type")
    if kind == "function":
        function = plain(tool.get("function", tool))
        if not isinstance(function, Mapping):
            raise ValueError(f"its function must be a dict, not {type(function).__name__}")
        read = function_tool(function, "parameters", keep_others=wire_format in _OPENAI)
        return read | {"cache": cache_hint(tool)}
    # Anthropic takes a definition with "type": "custom" as it is written.
    if "input_schema" in tool and (not kind or (kind == "custom" and wire_format != "anthropic")):
        read = function_tool(tool, "input_schema", keep_others=wire_format == "anthropic")
        return read | {"cache": cache_hint(tool)}
    if "inputSchema" in tool:
        return function_tool(tool, "inputSchema", keep_others=False)
    if "type" not in tool or "definition" in tool:
        return tool
    # Each of Anthropic's own tools has a name, or is a toolset.
    is_anthropics = "toolset" in str(kind) or ("name" in tool and kind != "custom")
    owner = wire_format if wire_format in _OPENAI and not is_anthropics else "anthropic"
    return {"definition": tool, "wire_format": owner}


def read_tool_choice(choice: Mapping[str, Any]) -> object:
    if choice.get("disable_parallel_tool_use"):
        raise ValueError(
            "disable_parallel_tool_use is Anthropic's alone; pass the whole choice as "
            "config={'tool_choice': {...}} instead"
        )
    kind = str(choice.get("type"))
    if kind == "function":
        named = plain(choice.get("function", choice))
        return {"name": named["name"]} if isinstance(named, Mapping) and "name" in named else {}
    if kind == "allowed_tools":
        raise ValueError("allowed_tools isn't supported; pass only the allowed tools as tools=")
    return _CHOICES.get(kind) or others(choice, ("disable_parallel_tool_use",))
