"""What every provider refuses before sending."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import NoReturn

from ..._records.errors import InvalidRequestError, UnsupportedContentBlockError
from ..._records.media import MediaBlock
from ..._records.messages import AssistantMessage, Message, ToolMessage, UserMessage
from ..._records.request import Request
from ..._records.schema import Schema, check_tool_schemas
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._records.wire import dumps
from .history import is_own
from .reading import is_unfinished
from .runs import Run, runs_of


def check_request(request: Request, tool_name: re.Pattern[str]) -> None:
    _check_ends(request)
    provider, can = request.provider, request.provider.capabilities
    takes = provider.wire_format, can.images, can.documents, can.audio, can.video
    for run in runs_of(request.messages):
        uploads = run.once((_check_turns, takes), partial(_check_turns, request, run))
        for position, account in uploads:
            if account != provider.account_digest(request.headers):
                what = "a file that another account uploaded"
                fix = (
                    "upload it again, or if only the key has changed, set its source's account=None"
                )
                refuse_block(request, position, what, fix)
    _check_tools(request, tool_name)
    if request.response_schema is not None:
        Schema(request.response_schema, "response_schema", provider.limits)


def refuse(position: int, problem: str) -> NoReturn:
    raise InvalidRequestError(f"messages[{position}] {problem}")


def refuse_block(request: Request, position: int, what: str, fix: str) -> NoReturn:
    raise UnsupportedContentBlockError(
        f"messages[{position}] has {what}, which {request.provider.name} can't take; {fix}"
    )


def _check_ends(request: Request) -> None:
    messages = request.messages
    if not messages:
        raise InvalidRequestError("messages is empty; give at least one user message")
    if messages[0].role not in ("system", "user"):
        refuse(0, f"has role {messages[0].role}, but a conversation opens with system or user")
    last = messages[-1]
    resumes = last.role == "assistant" and last.origin is not None and is_own(last, request)
    if last.role not in ("user", "tool") and not resumes:
        refuse(
            len(messages) - 1,
            f"has role {last.role}, but a conversation ends with a user or tool message, "
            "or with the provider's own paused turn",
        )


def _check_turns(request: Request, run: Run) -> list[tuple[int, str]]:
    """Returns the position and the account of each upload, for each call to check for itself."""
    uploads: list[tuple[int, str]] = []
    unanswered: dict[str, int] = {}
    optional: dict[str, int] = {}  # the calls of a turn that didn't finish, which need no results
    for position, message in enumerate(run.messages, run.start):
        if message.role == "assistant":
            if unanswered:
                break
            optional = {}
            if _check_assistant(message, position, unanswered):
                optional, unanswered = unanswered, {}
            continue
        if message.role == "tool":
            if (unanswered or optional).pop(message.tool_call_id, None) is None:
                refuse(
                    position,
                    f"answers tool_call_id {message.tool_call_id!r}, which is not an open call of "
                    "the assistant turn before it; append that turn first, and answer each once",
                )
        elif message.role == "system":
            if not message.content.strip():
                refuse(position, "is an empty system message; give it text or leave it out")
            continue
        elif unanswered:
            break
        else:
            optional = {}
        if type(content := message.content) is not str or not content:
            _check_input(request, message, position)
            sources = (block.source for block in message.blocks if isinstance(block, MediaBlock))
            uploads += [(position, s.account) for s in sources if s.type == "file" and s.account]
    for call_id, position in unanswered.items():
        refuse(
            position,
            f"makes tool call {call_id!r}, which has no result; follow the turn with one "
            "ToolMessage for each call, with is_error=True for one that failed",
        )
    return uploads


def _check_assistant(message: AssistantMessage, position: int, calls: dict[str, int]) -> bool:
    """Adds the turn's calls to `calls`, and returns whether any of them is unfinished."""
    hand_written, content, unfinished = message.origin is None, message.content, False
    if hand_written and not content:
        refuse(position, "is an assistant turn with no content and no tool calls; leave it out")
    for index, block in enumerate(() if isinstance(content, str) else content):
        if block.type == "tool_use":
            if block.id in calls:
                refuse(position, f"has two tool calls with the id {block.id!r}; ids must differ")
            calls[block.id] = position
            unfinished |= is_unfinished(block)
        elif hand_written and block.type == "text" and not (block.text or block.signature):
            _refuse_empty_text(position, index)
        elif hand_written and isinstance(block, MediaBlock):
            raise InvalidRequestError(
                f"messages[{position}].content[{index}] is of type {block.type}, which only a "
                "model's own turn may hold; put it in a user message"
            )
    return unfinished


def _check_input(request: Request, message: UserMessage | ToolMessage, position: int) -> None:
    if not message.content and message.role == "user":
        refuse(position, "is an empty user message; give it content or leave it out")
    provider, can = request.provider, request.provider.capabilities
    takes = {"image": can.images, "document": can.documents, "audio": can.audio, "video": can.video}
    for index, block in enumerate(message.blocks):
        if block.type == "text" and not block.text:
            _refuse_empty_text(position, index)
        if not takes.get(block.type, True):
            fix = "use a model that takes it"
            if getattr(provider.codec.capabilities(provider.model), block.type, True):
                fix += f", or if {provider.model} does, say so in capabilities="
            refuse_block(request, position, f"a block of type {block.type}", fix)
        if block.type == "opaque" and block.wire_format not in (None, provider.wire_format):
            what = f"a block in {block.wire_format}'s format, {block.data.get('type')!r}"
            refuse_block(request, position, what, "remove it")


def _refuse_empty_text(position: int, index: int) -> NoReturn:
    raise InvalidRequestError(f"messages[{position}].content[{index}] is empty text; leave it out")


def _check_tools(request: Request, tool_name: re.Pattern[str]) -> None:
    provider = request.provider
    names: dict[str, None] = {}
    for index, tool in enumerate(request.tools):
        if isinstance(tool, ServerTool):
            if tool.wire_format != provider.wire_format:
                raise InvalidRequestError(
                    f"tools[{index}] is {tool.wire_format}'s server tool {tool.name!r}, "
                    f"which {provider.name} doesn't have"
                )
            if "name" not in tool.definition:  # toolsets have none, and may repeat
                continue
        elif not tool_name.fullmatch(tool.name):
            raise InvalidRequestError(
                f"tools[{index}].name is {tool.name!r}, "
                f"but {provider.name} needs {tool_name.pattern}"
            )
        if tool.name in names:
            raise InvalidRequestError(f"tools[{index}] repeats the name {tool.name!r}; rename one")
        names[tool.name] = None
    if schemas := [
        {"parameters": t.parameters} if isinstance(t, Tool) else {} for t in request.tools
    ]:
        check_tool_schemas(dumps(schemas, "tools"), provider.limits.max_schema_depth)
    _check_choice(request, names)


def _check_choice(request: Request, names: Collection[str]) -> None:
    choice = request.tool_choice
    if choice == "required" and not request.tools:
        raise InvalidRequestError("tool_choice is 'required', but there are no tools; pass some")
    if isinstance(choice, NamedTool) and choice.name not in names:
        raise InvalidRequestError(
            f"tool_choice names {choice.name!r}, which isn't among the tools: {list(names)}"
        )


def inputs_of(messages: Sequence[Message]) -> list[tuple[int, UserMessage | ToolMessage]]:
    """The user and tool messages that are made of blocks, with their positions."""
    return [
        (position, message)
        for position, message in enumerate(messages)
        if (message.role == "user" or message.role == "tool") and type(message.content) is not str
    ]


def refuse_blank_messages(request: Request, service: str) -> None:
    for position, message in enumerate(request.messages):
        blank = message.role == "user" and not message.text.strip()
        if blank and all(block.type == "text" for block in message.blocks):
            refuse(position, f"is only white space, which {service} refuses; give it text")


def refuse_citations(request: Request) -> None:
    """Raise for a document that asks for citations, on behalf of a vendor that has none."""
    for position, message in inputs_of(request.messages):
        if any(block.type == "document" and block.citations for block in message.blocks):
            refuse_block(request, position, "a document with citations", "set citations=False")
