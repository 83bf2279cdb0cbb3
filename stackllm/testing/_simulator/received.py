"""A request as the simulator understood it, in terms that are the same for every vendor."""

import contextlib
import itertools
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from ..._records.errors import InvalidRequestError
from ..._records.media import ImageBlock, UrlSource
from ..._records.messages import Message, ToolMessage
from ..._records.response import Strategy
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from ...formats._inward import Asked

# The prompt strategy has no field on the wire: its schema is the system prompt's last line.
_PROMPTED_SCHEMA = re.compile(r"JSON Schema[^\n]*\n(\{.*\})\Z")
_CHARACTERS_PER_TOKEN = 4
_OUTPUT_TOOL = "structured_output"
_JSON_MODE = {"type": "object"}  # how a reader reports a request for any JSON object
_FAILED = "Error: "

WireFormat = Literal["anthropic", "openai", "gemini", "responses", "converse"]


@dataclass(frozen=True)
class ReceivedCall:
    """An entry of `Simulator.calls`, and what a function in a script is given."""

    vendor: WireFormat
    """The wire format, whichever host it was sent to."""
    model: str
    messages: tuple[Message, ...]
    tools: tuple[Tool | ServerTool, ...] = ()
    tool_choice: ToolChoice | None = None
    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    schema: Json | None = None
    """The JSON Schema of the answer that was asked for, by any strategy."""
    output_strategy: Strategy | None = None
    body: Json = field(default_factory=dict, repr=False)
    """The vendor's own JSON, for whatever the other fields leave out."""

    @property
    def system(self) -> str:
        return "\n\n".join(m.text for m in self.messages if m.role == "system")

    @property
    def text(self) -> str:
        """The text of the last user message."""
        return next((m.text for m in reversed(self.messages) if m.role == "user"), "")

    @property
    def tool_names(self) -> list[str]:
        return [tool.name for tool in self.tools if isinstance(tool, Tool)]

    @property
    def tool_results(self) -> list[ToolMessage]:
        """The answers to the model's last turn."""
        latest = itertools.takewhile(lambda m: m.role != "assistant", reversed(self.messages))
        return [m for m in latest if m.role == "tool"][::-1]


def received(vendor: WireFormat, asked: Asked, body: Json) -> ReceivedCall:
    schema, strategy = _output(asked)
    return ReceivedCall(
        vendor=vendor,
        model=asked.model,
        messages=tuple(_as_written(asked, message) for message in asked.messages),
        tools=asked.tools,
        tool_choice=asked.tool_choice,
        stream=asked.stream,
        max_tokens=asked.config.max_tokens,
        temperature=asked.config.temperature,
        schema=schema,
        output_strategy=strategy,
        body=body,
    )


def _as_written(asked: Asked, message: Message) -> Message:
    """A user's or a tool's message, without the traces of the format that carried it."""
    if message.role != "user" and message.role != "tool":
        return message
    blocks = tuple(_block_as_written(block) for block in message.blocks)
    # OpenAI's formats have no flag for a failed result, so stackllm writes a prefix.
    may_be_marked = message.role == "tool" and asked.inward.wire_format in ("openai", "responses")
    if may_be_marked and blocks and blocks[0].type == "text" and blocks[0].text.startswith(_FAILED):
        blocks = (blocks[0].replace(text=blocks[0].text.removeprefix(_FAILED)), *blocks[1:])
        assert message.role == "tool"
        message = message.replace(is_error=True)
    is_text = len(blocks) == 1 and blocks[0].type == "text"
    content = blocks[0].text if is_text else blocks or message.content
    return message if content == message.content else message.replace(content=content)


def _block_as_written(block: Any) -> Any:
    if block.type == "image" and block.detail == "auto":  # Responses requires a detail
        return block.replace(detail=None)
    # Gemini gets an image's URL with no media type, if the URL doesn't show one.
    if block.type == "opaque" and block.data.get("fileData", {}).keys() == {"fileUri"}:
        with contextlib.suppress(InvalidRequestError):
            return ImageBlock(source=UrlSource(url=block.data["fileData"]["fileUri"]))
    return block


def _output(asked: Asked) -> tuple[Json | None, Strategy | None]:
    """The schema of the answer that was asked for, and the strategy that asked for it."""
    schema = asked.response_schema
    if schema in (None, _JSON_MODE) and (prompted := _prompted_schema(asked)):
        return prompted, "prompt"
    if schema is None and asked.tool_choice == NamedTool(name=_OUTPUT_TOOL):
        for tool in asked.tools:
            if isinstance(tool, Tool) and tool.name == _OUTPUT_TOOL:
                return tool.parameters, "tool"
    return (None, None) if schema in (None, _JSON_MODE) else (schema, "native")


def _prompted_schema(asked: Asked) -> Json | None:
    system = "\n\n".join(message.text for message in asked.messages if message.role == "system")
    found = _PROMPTED_SCHEMA.search(system)
    try:
        return json.loads(found[1]) if found else None
    except ValueError:
        return None


def input_tokens(call: ReceivedCall) -> int:
    texts = [message.text for message in call.messages]
    turns = (message for message in call.messages if message.role == "assistant")
    texts += [f"{use.name}{use.arguments}" for turn in turns for use in turn.tool_calls]
    texts += [f"{t.name}{t.description}{t.parameters}" for t in call.tools if isinstance(t, Tool)]
    return max(1, tokens_in("".join(texts)))


def tokens_in(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
