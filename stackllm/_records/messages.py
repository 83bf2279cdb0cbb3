"""The four kinds of message."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, Unpack

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from . import dict_reader
from .blocks import OpaqueBlock, RedactedThinkingBlock, TextBlock, ThinkingBlock, ToolCall
from .errors import InvalidRequestError
from .media import GeneratedBlock, MediaBlock, media_block
from .record import CacheHint, Items, Record, plain

if TYPE_CHECKING:
    from . import keywords

UserBlock = TextBlock | MediaBlock | OpaqueBlock
AssistantBlock = (
    TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolCall | GeneratedBlock | OpaqueBlock
)


def _as_blocks(items: Any) -> Any:
    return [_as_block(item) for item in items]


def _as_block(item: Any) -> Any:
    if isinstance(item, str):
        return TextBlock(text=item)
    if isinstance(item, Record | dict):
        return item
    return media_block(item) if isinstance(item, bytes | os.PathLike) else plain(item)


def _shape(content: Any) -> str:
    return "blocks" if isinstance(content, list | tuple) else "string"


_Block = TypeVar("_Block")
if TYPE_CHECKING:
    Content = str | Sequence[_Block]
    _Given = str | Sequence[_Block | str | bytes | os.PathLike[str] | Mapping[str, Any]]
else:
    # The discriminator picks one branch, so that a bad block isn't also reported as a bad string.
    Content = Annotated[
        Annotated[str, Tag("string")]
        | Annotated[
            tuple[Annotated[_Block, Field(discriminator="type")], ...],
            BeforeValidator(_as_blocks),
            Tag("blocks"),
        ],
        Discriminator(_shape),
    ]


def _blocks(content: str | Sequence[_Block]) -> tuple[_Block | TextBlock, ...]:
    if isinstance(content, str):
        return (TextBlock(text=content),) if content else ()
    return tuple(content)


def _text(content: str | Sequence[UserBlock | AssistantBlock]) -> str:
    if isinstance(content, str):
        return content
    return "".join([block.text for block in content if block.type == "text"])


def _system_block(item: Any, where: str) -> TextBlock:
    kind = item.get("type") if isinstance(item, Mapping) else getattr(item, "type", None)
    if kind not in ("text", None):
        raise ValueError(f"{where} is of type {kind!r}, but a system message holds only text")
    return TextBlock.parse(item, where)


class SystemMessage(Record):
    """Instructions. Text blocks given as `content` are joined, with a blank line between them."""

    role: Literal["system"] = "system"
    content: str
    cache: CacheHint = False
    name: str | None = None
    """The speaker's name. Only the Chat Completions format has a place for it."""
    sections: Items[TextBlock] = Field(default=(), repr=False)
    """The blocks that `content` was joined from, kept only if a cache hint lies between them."""

    if TYPE_CHECKING:

        def __init__(
            self, *, content: _Given[TextBlock], cache: CacheHint = False, name: str | None = None
        ) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _join_blocks(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or not isinstance(given.get("content"), list | tuple):
            return given
        try:
            items = enumerate(_as_blocks(given["content"]))
            blocks = [_system_block(item, f"content[{index}]") for index, item in items]
        except InvalidRequestError as error:
            raise ValueError(str(error)) from None
        blocks = [block for block in blocks if block.text.strip()]
        return {
            **given,
            "content": "\n\n".join(block.text for block in blocks),
            "cache": given.get("cache") or (blocks[-1].cache if blocks else False),
            "sections": blocks if any(block.cache for block in blocks[:-1]) else (),
        }

    def replace(self, **changes: Unpack["keywords.SystemMessage"]) -> Self:
        if "content" in changes:
            changes.setdefault("sections", ())
        return super().replace(**changes)

    def split(self) -> tuple["SystemMessage", ...]:
        """The same text as messages that each have at most one cache hint, at their end."""
        if not self.sections:
            return (self,)
        *first, last = self.sections
        parts = [self.replace(content=block.text, cache=block.cache) for block in first]
        return (*parts, self.replace(content=last.text))

    @property
    def blocks(self) -> tuple[TextBlock, ...]:
        return _blocks(self.content)

    @property
    def text(self) -> str:
        return self.content


class _Input(Record):
    content: Content[UserBlock]
    cache: CacheHint = False

    @property
    def blocks(self) -> tuple[UserBlock, ...]:
        """The content as blocks, whether or not it was given as a string."""
        return _blocks(self.content)

    @property
    def text(self) -> str:
        return _text(self.content)


class UserMessage(_Input):
    role: Literal["user"] = "user"
    name: str | None = None
    """The speaker's name. Only the Chat Completions format has a place for it."""

    if TYPE_CHECKING:  # what the validators take is wider than what the fields hold

        def __init__(
            self, *, content: _Given[UserBlock], cache: CacheHint = False, name: str | None = None
        ) -> None: ...

        def replace(self, **changes: Unpack["keywords.UserMessage"]) -> Self: ...


class ToolMessage(_Input):
    """The result of one tool call."""

    role: Literal["tool"] = "tool"
    tool_call_id: str
    is_error: bool = False
    extras: dict[str, Any] = Field(default_factory=dict)

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            tool_call_id: str,
            content: _Given[UserBlock],
            is_error: bool = False,
            cache: CacheHint = False,
            extras: Mapping[str, Any] = ...,
        ) -> None: ...

        def replace(self, **changes: Unpack["keywords.ToolMessage"]) -> Self: ...


class AssistantMessage(Record):
    """A model's turn: everything that the vendor sent, in the vendor's order.

    Tool calls are blocks of `content`. Those given as `tool_calls=` go after the rest.
    """

    role: Literal["assistant"] = "assistant"
    content: Content[AssistantBlock] = ""
    origin: str | None = None
    """The name of the provider that produced the turn. Others get only its text and calls."""
    wire_format: str | None = None
    """The format that the turn arrived in, where `origin` doesn't imply it.

    Opaque blocks and unknown fields are sent to no other format.
    """
    signer: str | None = None
    """Who can verify the turn's reasoning, among the models that share its `origin`."""
    name: str | None = None
    """The speaker's name. Only the Chat Completions format has a place for it."""
    reasoning: str | None = None
    """Reasoning that an OpenAI-compatible server sent beside the content."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            content: _Given[AssistantBlock] | None = "",
            tool_calls: Sequence[ToolCall | Mapping[str, Any]] | None = None,
            origin: str | None = None,
            wire_format: str | None = None,
            signer: str | None = None,
            name: str | None = None,
            reasoning: str | None = None,
            cache: CacheHint = False,
            extras: Mapping[str, Any] = ...,
        ) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _calls_join_the_content(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = dict(given)
        calls = fields.pop("tool_calls", None) or ()
        content = fields["content"] = "" if given.get("content") is None else given["content"]
        if not isinstance(calls, list | tuple):
            raise ValueError("tool_calls must be a list")
        if calls and isinstance(content, str | list | tuple):
            try:
                calls = [ToolCall.parse(c, f"tool_calls[{i}]") for i, c in enumerate(calls)]
            except InvalidRequestError as error:
                raise ValueError(str(error)) from None
            blocks = _blocks(content)
            listed = [b.id if isinstance(b, ToolCall) else _id_in(b) for b in blocks]
            fields["content"] = [*blocks, *(call for call in calls if call.id not in listed)]
        return fields

    @field_validator("content")
    @classmethod
    def _plain_text_is_a_string(cls, content: Any) -> Any:
        if isinstance(content, str) or len(content) > 1:
            return content
        if not content:
            return ""
        only = content[0]
        bare = only.type == "text" and only.signature is None and not (only.extras or only.cache)
        return only.text if bare else content

    @property
    def blocks(self) -> tuple[AssistantBlock, ...]:
        """The content as blocks, whether or not it reads as a string."""
        return _blocks(self.content)

    @property
    def text(self) -> str:
        return _text(self.content)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        if isinstance(self.content, str):
            return ()
        return tuple([block for block in self.content if block.type == "tool_use"])

    @property
    def media(self) -> tuple[GeneratedBlock, ...]:
        """The images, audio and video that the model generated."""
        if isinstance(self.content, str):
            return ()
        return tuple([block for block in self.content if isinstance(block, GeneratedBlock)])

    def replace(self, **changes: Unpack["keywords.AssistantMessage"]) -> Self:
        if "tool_calls" in changes:
            changes.setdefault("content", [b for b in self.blocks if b.type != "tool_use"])
        return super().replace(**changes)


def _id_in(block: object) -> object:
    return block.get("id") if isinstance(block, Mapping) else None


Message = SystemMessage | UserMessage | AssistantMessage | ToolMessage
Messages = str | Iterable[Message | Mapping[str, Any] | BaseModel]
"""What a call takes: one user message as a string, or a list of messages.

Each is a record, its plain dict, or a dict or SDK object in OpenAI's or Anthropic's format.
"""

_BY_ROLE: dict[str, type[Message]] = {
    "system": SystemMessage,
    "user": UserMessage,
    "assistant": AssistantMessage,
    "tool": ToolMessage,
}
_KINDS = frozenset(_BY_ROLE.values())


def parse_messages(messages: Messages) -> tuple[Message, ...]:
    if isinstance(messages, str):
        return (UserMessage(content=messages),)
    if type(messages) is not list and (
        isinstance(messages, Mapping | Record | bytes) or not isinstance(messages, Iterable)
    ):
        raise InvalidRequestError(
            f"messages must be a string or a list of messages, not {type(messages).__name__}"
        )
    given: tuple[Any, ...] = tuple(messages)
    if _KINDS.issuperset(map(type, given)):
        return given
    return tuple(dict_reader.load().read_messages(given))


def parse_message(message: Mapping[str, Any], where: str) -> Message:
    """The record for a plain dict in our own format."""
    role = message.get("role")
    if not isinstance(role, str) or role not in _BY_ROLE:
        raise InvalidRequestError(f"{where}.role is {role!r}; use one of {', '.join(_BY_ROLE)}")
    return _BY_ROLE[role].parse(message, where)
