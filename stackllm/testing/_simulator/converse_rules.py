"""What Converse refuses before a model sees the request."""

import itertools
import re

from ..._util.json import Json
from .vendor import reject

_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_CALL_ID = re.compile(r"[a-zA-Z0-9_.:-]{1,64}")
_DOCUMENT_NAME = re.compile(r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*")
_RESULTS_ALONE = re.compile(r"(meta|mistral|writer)\.")
_NO_NATIVE_OUTPUT = re.compile(r"claude-fable-5|xai\.grok-4\.6")
_TAKES_CACHE_POINTS = re.compile(r"anthropic\.|claude|amazon\.nova|^arn:")


def check(model: str, body: Json) -> None:
    runs = itertools.groupby(body["messages"], lambda message: message["role"])
    turns = [(role, [b for message in run for b in message["content"]]) for role, run in runs]
    if not turns or (turns[0][0] != "user" and not is_claude(model)):
        reject("A conversation must start with a user message. Try again with one.")
    if not all(message["content"] for message in body["messages"]):
        reject("The content field in the Message object is empty. Add a ContentBlock object.")
    if body.get("inferenceConfig", {}).get("temperature", 0) > 1:
        reject("Value at 'inferenceConfig.temperature' must be less than or equal to 1")
    if "textFormat" in body.get("outputConfig", {}) and _NO_NATIVE_OUTPUT.search(model):
        reject("This model doesn't support the outputConfig field. Remove it and try again.")
    blocks = [block for _, content in turns for block in content]
    for block in (*body.get("system", ()), *blocks):
        _check_block(model, block)
    _check_tools(body.get("toolConfig"), blocks)
    if is_claude(model):
        _check_for_claude(body, blocks)
    _check_documents(turns)
    _check_results(model, turns)


def without_padding(body: Json) -> Json:
    """`body`, less the whitespace blocks beside a message's other text, which Converse accepts."""

    def trimmed(message: Json) -> Json:
        kept = [block for block in message["content"] if not block.get("text", "").isspace()]
        return message | {"content": kept} if any("text" in block for block in kept) else message

    return body | {"messages": [trimmed(message) for message in body["messages"]]}


def _all(kind: str, blocks: list[Json]) -> list[Json]:
    """The blocks of one kind, less those of the tools that the model runs itself."""
    found = (block[kind] for block in blocks if kind in block)
    return [value for value in found if value.get("type", "tool_use") == "tool_use"]


def _check_block(model: str, block: Json) -> None:
    if len(block) != 1:
        reject("A ContentBlock object must set exactly one key.")
    if not block.get("text", "text").strip():
        reject("The text field in the ContentBlock object is blank. Add text, and try again.")
    if "cachePoint" in block and not _TAKES_CACHE_POINTS.search(model):
        reject("You invoked an unsupported model or your request did not allow prompt caching.")
    is_signed = "signature" in block.get("reasoningContent", {}).get("reasoningText", {})
    if is_signed and not (is_claude(model) or model.startswith("arn:")):
        reject("This model doesn't support the reasoningContent.reasoningText.signature field.")
    if (call := block.get("toolUse")) and not (
        _CALL_ID.fullmatch(call["toolUseId"]) and _TOOL_NAME.fullmatch(call["name"])
    ):
        reject("Value at 'toolUse' failed to satisfy the pattern of its toolUseId or its name")
    result = block.get("toolResult", {})
    if "status" in result and "writer." in model:
        reject("This model doesn't support the status field. Remove status and try again.")
    if result.get("status") == "error" and not result["content"]:
        reject("The content field of a toolResult cannot be empty when its status is error.")


def _check_tools(config: Json | None, blocks: list[Json]) -> None:
    if config is None:
        if _all("toolUse", blocks) or _all("toolResult", blocks):
            reject("The toolConfig field must be defined when using toolUse and toolResult blocks.")
        return
    specs = _all("toolSpec", config["tools"])
    if not config["tools"]:
        reject("Value at 'toolConfig.tools' must have length greater than or equal to 1")
    for spec in specs:
        if not _TOOL_NAME.fullmatch(spec["name"]):
            reject(f"Value at 'toolSpec.name' must satisfy the pattern {_TOOL_NAME.pattern}")
        if spec.get("description") == "":
            reject("Value at 'toolSpec.description' must have length greater than or equal to 1")
        if spec["inputSchema"]["json"].get("type") != "object":
            reject("The value at toolSpec.inputSchema.json.type must be one of: object.")
    if config.get("toolChoice", {}).keys() - {"auto", "any", "tool"}:
        reject("The toolChoice object must set one of the following keys: auto, any, tool.")


def _check_for_claude(body: Json, blocks: list[Json]) -> None:
    for spec in _all("toolSpec", body.get("toolConfig", {}).get("tools", [])):
        if not all(
            map(_PROPERTY_NAME.fullmatch, spec["inputSchema"]["json"].get("properties", ()))
        ):
            reject(f"Property keys should match pattern '^{_PROPERTY_NAME.pattern}$'")
    for result in _all("toolResult", blocks):
        has_media = any(part.keys() & {"image", "document"} for part in result["content"])
        if has_media and result.get("status") == "error":
            reject("all content must be type `text` if `is_error` is true")


def _check_documents(turns: list[tuple[str, list[Json]]]) -> None:
    names = [document["name"] for _, blocks in turns for document in _all("document", blocks)]
    if not all(map(_DOCUMENT_NAME.fullmatch, names)):
        reject(
            "The document file name can only contain alphanumeric characters, single spaces, "
            "hyphens, parentheses, and square brackets."
        )
    if len(set(names)) < len(names):
        reject("Messages can't contain duplicate document names. Rename one and try again.")
    for _, blocks in turns:
        if _all("document", blocks) and not any("text" in block for block in blocks):
            reject("A text block must be included when using documents.")


def _check_results(model: str, turns: list[tuple[str, list[Json]]]) -> None:
    contents = [[], *(blocks for _, blocks in turns), []]
    for before, blocks in itertools.pairwise(contents):
        waiting = [call["toolUseId"] for call in _all("toolUse", before)]
        results = [result["toolUseId"] for result in _all("toolResult", blocks)]
        if missing := [call_id for call_id in waiting if call_id not in results]:
            reject(f"Expected toolResult blocks for the following Ids: {', '.join(missing)}")
        if len(results) > len(waiting):
            reject("The number of toolResult blocks exceeds the number of toolUse blocks.")
        if 0 < len(results) < len(blocks) and _RESULTS_ALONE.search(model):
            reject(
                "Conversation blocks and tool result blocks cannot be provided in the same turn."
            )
        if results and _all("document", blocks) and is_claude(model):
            reject("Document blocks and tool result blocks cannot be provided in the same turn.")


def is_claude(model: str) -> bool:
    return "anthropic." in model or "claude" in model
