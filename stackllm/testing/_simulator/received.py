"""A request as the simulator understood it, in terms that are the same for every vendor."""

import itertools
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from ..._records.messages import Message, ToolMessage
from ..._records.response import Strategy
from ..._records.tools import ServerTool, Tool, ToolChoice
from ..._util.json import Json

# The prompt strategy has no field on the wire: its schema is the system prompt's last line.
_PROMPTED_SCHEMA = re.compile(r"JSON Schema[^\n]*\n(\{.*\})\Z")
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class ReceivedCall:
    """An entry of `Simulator.calls`, and what a function in a script is given."""

    vendor: Literal["anthropic", "openai", "gemini", "responses", "converse"]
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


def plain(blocks: list[Any]) -> Any:
    """Content that is one piece of text reads as a string, however the vendor wraps it."""
    return blocks[0].text if len(blocks) == 1 and blocks[0].type == "text" else blocks


def prompted_schema(call: ReceivedCall) -> Json | None:
    found = _PROMPTED_SCHEMA.search(call.system)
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
