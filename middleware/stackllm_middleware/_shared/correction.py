"""Recognising a botched tool call, and telling the model, for `ToolLoop` and `Reask`."""

import re
from collections.abc import Collection, Sequence

from pydantic_core import from_json

from stackllm import (
    AssistantMessage,
    InvalidToolCallError,
    MalformedToolCallError,
    Message,
    Request,
    Response,
    ServerTool,
    StructuredOutputError,
    ToolCall,
    UserMessage,
)

ModelMistake = InvalidToolCallError | MalformedToolCallError | StructuredOutputError

_CORRECTION = "Your last reply couldn't be used: "
INVALID_ANSWER = "That answer is invalid: "
"""How `Reask`'s default correction begins."""
_WRITTEN_AS_TEXT = (
    "It has a tool call written as text, so nothing was run. Make the call through the tool "
    "interface, or answer without any tool markup."
)

_BAR = "[|\uff5c]"  # DeepSeek's tokens use the full-width bar
_GAP = "[_\u2581]"  # and SentencePiece's low block
_NAME = r"[\w.:-]{1,128}"
_CALL_OPENINGS = (
    # Hermes, Qwen, GLM, Granite, Nemotron, Seed, MiniMax, Jamba, and Claude's XML
    r"<(?:\w{1,20}:)?(?:tool_?calls?|tool_use|function_?calls?)>",
    rf"<(?:\w{{1,20}}:)?invoke name=|<function[= ](?=\"?{_NAME})",  # Claude, Llama, Qwen3-Coder
    # DeepSeek, Kimi, Gemma, Phi, LFM
    rf"<{_BAR}tool{_GAP}calls?(?:{_GAP}section)?(?:{_GAP}(?:begin|start))?{_BAR}?>",
    rf"<{_BAR}{{1,2}}DSML{_BAR}{{1,2}}(?:invoke name=|\w{{1,20}}>)",
    r"<start_function_call>|<\|python_(?:tag|start)\|>|<\|START_ACTION\|>",  # Gemma, Llama, Cohere
    r"\[TOOL_(?:CALLS|REQUEST)\]|\bfunctools(?=\[\s*\{)",  # Mistral, LM Studio, Phi-4
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w{1,20} )?to=functions\.",  # gpt-oss
    r"(?:print\()?default_api[.:]",  # Gemini
)
_CALL_OPENING = re.compile("|".join(_CALL_OPENINGS), re.IGNORECASE)
# What follows an opening in a real call, and not in a sentence that names the tag.
_PAYLOAD = re.compile(rf"\s*(?:[<\[{{\"|\uff5c]|{_NAME}\s*(?:[<>\[{{(\"]|json\b|\Z))")
_ENDING = re.compile(r"[>\]})]\Z")
_CODE = re.compile(r"(?s:```.*?(?:```|\Z))|`[^`\n]*`")
_ONLY_A_FENCE = re.compile(r"```(\w*)\s*+((?:(?!```).)*)```", re.DOTALL)
_CALL_FENCE = re.compile(
    r"^```tool_(?:code|calls?)\s*+(?:(?!```).)*```\Z", re.DOTALL | re.MULTILINE
)
_PYTHON_CALL = re.compile(rf"\[?({_NAME})\((?:\s*\w+\s*=.*)?\)\]?", re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def problem_of(response: Response, request: Request) -> str | None:
    """What to tell the model, if the turn is a botched call that no `ToolCall` represents."""
    if response.problem:
        return response.problem
    is_plain_answer = response.finish_reason == "stop" and not (
        response.paused or response.parsed is not None or response.message.tool_calls
    )
    if is_plain_answer and request.tools:
        names = [tool.name for tool in request.tools]
        return _WRITTEN_AS_TEXT if is_call_markup(response.text, names) else None
    return None


def refused_turn(error: ModelMistake) -> Response:
    """The model's turn that caused `error`. It is empty if the service didn't return one.

    Raises `error` if the lost turn may have acted at the vendor, since the model would act again.
    """
    if error.may_have_run:
        raise error
    if not isinstance(error, MalformedToolCallError):
        return error.response
    turn = error.response or Response(message=AssistantMessage())
    return turn.replace(finish_reason="error", problem=turn.problem or str(error))


def correction(response: Response, problem: str) -> list[Message]:
    """The messages that show the model its botched turn, and say what was wrong with it."""
    turn = response.message
    if turn.tool_calls:  # none of them ran, and a call can't be sent back without a result
        turn = AssistantMessage(content=turn.text)
    readable = problem.encode(errors="backslashreplace").decode()
    told = UserMessage(content=_CORRECTION + readable)
    return [turn, told] if turn.text.strip() else [told]


def is_correction(message: Message) -> bool:
    """Whether `ToolLoop` or `Reask` wrote this user message, and not the user."""
    openings = (_CORRECTION, INVALID_ANSWER)
    return isinstance(message.content, str) and message.content.startswith(openings)


def after_corrections(response: Response, corrections: Sequence[Message]) -> Response:
    """`response`, with `corrections` added to its `new_messages` if the response has thinking.

    A vendor may bind thinking to every earlier message, and refuse the next call if one is missing.
    Without thinking they are left out, since they would teach the model to repeat its mistake.
    """
    kinds = ("thinking", "redacted_thinking")
    if corrections and any(block.type in kinds for block in response.message.blocks):
        return response.replace(earlier_messages=[*corrections, *response.earlier_messages])
    return response


def declares(request: Request, call: ToolCall) -> bool:
    """Also True if the request has a toolset, or tools in an extra, whose names we can't see."""
    return "tools" in request.config.extras or any(
        tool.name == call.name or (isinstance(tool, ServerTool) and "name" not in tool.definition)
        for tool in request.tools
    )


def is_call_markup(text: str, tool_names: Collection[str]) -> bool:
    """Whether a reply is, or ends in, a tool call in one of the common model families' formats.

    An answer about such markup doesn't count. It quotes the markup as code, goes on in prose after
    it, or shows a tool that isn't in `tool_names`.
    """
    text = text.rpartition("</think>")[2].strip()
    if fenced := _ONLY_A_FENCE.fullmatch(text):
        if fenced[1] not in ("", "json", "xml"):
            return bool(_CALL_FENCE.match(text))
        text = fenced[2].strip()
        return _mentions(text, tool_names) and _is_call(text, tool_names)
    if fence := _CALL_FENCE.search(text):
        return _mentions(fence[0], tool_names)
    return _is_call(text, tool_names)


def _is_call(text: str, tool_names: Collection[str]) -> bool:
    return _has_tagged_call(text, tool_names) or _is_bare_call(text, tool_names)


def _has_tagged_call(text: str, tool_names: Collection[str]) -> bool:
    if not _CALL_OPENING.search(text):
        return False
    prose = _CODE.sub("`", text)
    opening = next(
        (m for m in _CALL_OPENING.finditer(prose) if _PAYLOAD.match(prose, m.end())), None
    )
    if opening is None:
        return bool(_CALL_OPENING.fullmatch(text))
    markup = prose[opening.start() :]
    ends_the_reply = bool(_ENDING.search(markup[-1:])) or "</" not in markup
    if opening.start() == 0:  # with no introduction, even an invented name is a call
        return ends_the_reply or _mentions(markup, tool_names)
    is_one_sentence = "\n" not in markup and markup.endswith((".", "?", "!"))
    return ends_the_reply and not is_one_sentence and _mentions(markup, tool_names)


def _is_bare_call(text: str, tool_names: Collection[str]) -> bool:
    """The whole reply is `{"name": ..., "arguments": ...}` or `[name(key=...)]`, as in Llama."""
    if python := _PYTHON_CALL.fullmatch(text):
        return python[1] in tool_names
    if not text.startswith(("{", "[")):
        return False
    try:
        value = from_json(text, allow_partial=True)  # which also ignores any further calls
    except (ValueError, TypeError):
        return False
    if isinstance(value, dict):
        value = value.get("tool_calls", value)
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or "description" in value:  # a tool's definition has one
        return False
    name = value.get("name") or value.get("tool") or value.get("function")
    return isinstance(name, str) and name in tool_names and any(k in value for k in _ARGUMENT_KEYS)


def _mentions(markup: str, tool_names: Collection[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", markup) for name in tool_names)
