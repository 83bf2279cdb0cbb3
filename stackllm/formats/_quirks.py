"""How servers of the Chat Completions format differ from one another, as data for the codec."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from ._families import family_named

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """What one service needs of a request. The defaults suit a server that takes anything."""

    max_tokens_field: str = "max_tokens"
    seed_field: str = "seed"
    stream_options: bool = True
    """Whether a stream asks for its usage with `stream_options`, which some servers refuse."""
    call_id: str = r"[\x21-\x7e]{1,40}"
    """The pattern that a tool call's id must match. Any other id is replaced."""

    system_after: tuple[Role, ...] = get_args(Role)
    """The roles that a system message may follow. Otherwise all of them are joined at the top."""
    repeated_roles: bool = True
    """Whether two user turns, or two assistant turns, may be adjacent. If not, they are joined."""
    user_after_tool: bool = True
    """Whether a user turn may follow a tool result. If not, a brief assistant turn goes between."""
    assistant_first: bool = True
    """Whether the first turn may be the assistant's. If not, a brief user turn goes before it."""
    speaker_names: bool = True
    """Whether a turn may have a `name`. If not, the name opens the turn's text."""

    document_url: Literal["file", "document_url"] | None = None
    """The type of the part in which the service takes a document's URL, if it takes one."""

    json_schema: bool = True
    """Whether `response_format` takes a schema. If not, the schema goes in the prompt."""
    json_schema_with_tools: bool = True
    """Whether it does so in a request with tools, and the model can still call them."""
    any_tool_schema: bool = True
    """If not, tool schemas are repaired to fit OpenAI's rules."""
    tool_settings_without_tools: bool = True
    """If not, `tool_choice` and `parallel_tool_calls` are left out of a request with no tools."""

    reasoning_field: str | None = None
    """The field in which a conversation with tools must return each turn's reasoning."""
    empty_reasoning: bool = False
    """Whether a turn that returns its reasoning needs the field even when there was none."""
    signed_reasoning: bool = False
    """Whether a tool turn must return its signed `reasoning_details`."""
    unsigned_call_fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Added to a turn's first call if it lacks them, as a call that another model made does."""
    think_tags: bool = False
    """Whether text that opens with `<think>` is read as reasoning, up to `</think>`."""

    by_model: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    """Changes to the fields above, for each model whose name holds a match of the pattern."""

    def __post_init__(self) -> None:
        re.compile(self.call_id)
        for pattern, changes in self.by_model.items():  # so that a mistake shows now, not in a call
            re.compile(pattern)
            Quirks(**changes)

    def for_model(self, model: str) -> "Quirks":
        """These quirks, with those of the model's family and then those of `by_model`."""
        of_family, usual = family_named(model).quirks, Quirks()
        changes = {k: v for k, v in of_family.items() if getattr(self, k) == getattr(usual, k)}
        for pattern, more in self.by_model.items():
            if re.search(pattern, model, re.IGNORECASE):
                changes |= more
        return replace(self, **changes, by_model={})


OPENAI = Quirks(
    max_tokens_field="max_completion_tokens",  # its reasoning models refuse the old name
    any_tool_schema=False,
    tool_settings_without_tools=False,
)

MISTRAL = Quirks(
    seed_field="random_seed",
    document_url="document_url",
    stream_options=False,  # its streams end with their usage anyway
    call_id=r"[A-Za-z0-9]{9}",
    system_after=("system", "user"),
    user_after_tool=False,
    speaker_names=False,
    json_schema_with_tools=False,
)

# These hosts serve other vendors' models too, which know only max_tokens. GPT-4 takes both names.
AZURE_FOUNDRY = replace(
    OPENAI,
    by_model={
        r"gpt-[34]|llama|deepseek|phi-|cohere|grok|kimi|[sx]tral": {
            "max_tokens_field": "max_tokens"
        }
    },
)

ROUTER = Quirks(
    document_url="file",
    any_tool_schema=False,
    signed_reasoning=True,
    think_tags=True,
)

# A server that applies a model's own chat template is as strict as that template.
CHAT_TEMPLATE = Quirks(
    system_after=(),
    repeated_roles=False,
    any_tool_schema=False,
    tool_settings_without_tools=False,
    empty_reasoning=True,
    by_model={
        r"[sx]tral|gemma|llama-?2": {"assistant_first": False},
    },
)

# Constrained decoding leaves the model no way to write a tool call.
SELF_HOSTED = replace(CHAT_TEMPLATE, json_schema_with_tools=False, think_tags=True)

# Every repair that keeps a request's meaning and that some known server needs.
UNKNOWN_HOST = replace(CHAT_TEMPLATE, signed_reasoning=True)
