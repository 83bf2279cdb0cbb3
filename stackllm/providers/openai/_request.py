"""Our request as a Chat Completions body."""

import re
from urllib.parse import urlsplit

from ..._records.blocks import ToolCall
from ..._records.errors import InvalidRequestError
from ..._records.media import PDF, DocumentBlock, ImageBlock
from ..._records.messages import AssistantMessage, Message, ToolMessage, UserBlock
from ..._records.request import Request
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._records.wire import dumps
from ..._util.json import Json
from .._mapping.extras import merge_config_extras, merge_extras
from .._mapping.history import history, titled_text
from .._mapping.rules import inputs_of, refuse_block, refuse_citations
from .._mapping.strict_schema import named_schema

_CALL_ID = re.compile(r"[\x21-\x7e]{1,40}")
_MISTRAL_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
_MISTRAL = re.compile(r"[sx]tral", re.IGNORECASE)  # Mistral, Mixtral, Codestral, Pixtral...
_SAME_NAME = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
_OWN_HOSTS = (".api.openai.com", ".openai.azure.com")


def check(request: Request) -> None:
    reasoning = request.config.reasoning
    if reasoning and reasoning.budget_tokens:
        raise InvalidRequestError(
            "OpenAI has no reasoning budget_tokens; give an effort, such as reasoning='high'"
        )
    refuse_citations(request)
    for position, message in inputs_of(request.messages):
        for block in message.blocks:
            if block.type == "text" or (block.type == "document" and block.source.type == "text"):
                continue
            if message.role == "tool":
                what = f"a block of type {block.type} in a tool result"
                refuse_block(request, position, what, "send it in a user message after the results")
            if block.type == "document" and block.source.type == "url":
                refuse_block(request, position, "a document by URL", "send the file's bytes")


def encode(request: Request, max_tokens_field: str | None, reasoning_field: str | None) -> Json:
    config = request.config
    valid_id = _MISTRAL_CALL_ID if _MISTRAL.search(request.provider.model) else _CALL_ID
    turns = [_message(message, reasoning_field) for message in history(request, valid_id)]
    body: Json = {"model": request.provider.model, "messages": [turn for turn in turns if turn]}
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
    if isinstance(choice := request.tool_choice, NamedTool):
        body["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice:
        body["tool_choice"] = choice
    if config.max_tokens is not None:
        body[max_tokens_field or _max_tokens_field(request.provider.base_url)] = config.max_tokens
    for name in _SAME_NAME:
        if (value := getattr(config, name)) is not None:
            body[name] = value
    extras = config.extras
    if config.stop_sequences is not None:
        body["stop"] = list(config.stop_sequences)
        if isinstance(extras.get("stop"), str):
            extras = extras | {"stop": [extras["stop"]]}
    if config.reasoning:
        body["reasoning_effort"] = config.reasoning.effort
    if request.output and request.output.strategy == "native":
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": named_schema(request.output.schema),
        }
    if request.on_event is not None:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return merge_config_extras(body, extras, stop_key="stop")


def _max_tokens_field(base_url: str) -> str:
    hosted = f".{urlsplit(base_url).hostname}".endswith(_OWN_HOSTS)
    return "max_completion_tokens" if hosted else "max_tokens"


def _tool(tool: Tool | ServerTool) -> Json:
    if isinstance(tool, ServerTool):
        return tool.definition
    function: Json = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    function["parameters"] = tool.parameters
    merge_extras(function, tool.extras, f"tool {tool.name!r}: extras")
    return {"type": "function", "function": function}


def _message(message: Message, reasoning_field: str | None) -> Json | None:
    if message.role == "assistant":
        return _assistant(message, reasoning_field)
    if message.role == "tool":
        return _result(message)
    if isinstance(message.content, str):
        return {"role": message.role, "content": message.content}
    return {"role": message.role, "content": [_part(block) for block in message.content]}


def _assistant(message: AssistantMessage, reasoning_field: str | None) -> Json | None:
    text, calls = message.text, message.tool_calls
    if not text.strip() and not calls:
        return None
    wire: Json = {"role": "assistant", "content": text if text.strip() else None}
    if calls:
        wire["tool_calls"] = [_call(call) for call in calls]
    # Servers refuse most of what they add to a turn, such as annotations. Signatures must return.
    for name in message.extras:
        if name == "extra_content" or (name == "reasoning_details" and reasoning_field):
            wire[name] = message.extras[name]
    if reasoning_field and message.reasoning:
        wire[reasoning_field] = message.reasoning
    return wire


def _call(call: ToolCall) -> Json:
    arguments = dumps(call.arguments or {}, "arguments").decode()
    wire = {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
    return merge_extras(wire, call.extras, "a tool call's extras")


def _result(message: ToolMessage) -> Json:
    content = message.content
    if not isinstance(content, str):
        content = "\n\n".join(_part(block)["text"] for block in content)
    if message.is_error:  # the format has no flag for it
        content = f"Error: {content}"
    wire = {"role": "tool", "content": content, "tool_call_id": message.tool_call_id}
    return merge_extras(wire, message.extras, "a tool message's extras")


def _part(block: UserBlock) -> Json:
    if block.type == "opaque":
        return block.data
    if block.type == "text":
        wire = {"type": "text", "text": block.text}
    else:
        wire = _image(block) if block.type == "image" else _document(block)
    return merge_extras(wire, block.extras, f"a {block.type} block's extras")


def _image(block: ImageBlock) -> Json:
    source = block.source
    url = source.url if source.type == "url" else _data_uri(block.media_type, source.base64_data)
    detail = {"detail": block.detail} if block.detail else {}
    return {"type": "image_url", "image_url": {"url": url, **detail}}


def _document(block: DocumentBlock) -> Json:
    if block.source.type != "inline":
        return {"type": "text", "text": titled_text(block)}
    name = block.title or "document"
    name += "" if name.lower().endswith(".pdf") else ".pdf"
    data = _data_uri(PDF, block.source.base64_data)
    return {"type": "file", "file": {"filename": name, "file_data": data}}


def _data_uri(media_type: str | None, data: str) -> str:
    return f"data:{media_type};base64,{data}"
