"""What generateContent refuses."""

import itertools
import re
from collections.abc import Collection
from typing import Any

from ..._util.json import Json
from .vendor import Route, is_simulated, reject, schema_nodes, seal

_ROOT_FIELDS = {
    *("model", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig"),
    *("safetySettings", "cachedContent", "continuationToken", "serviceTier", "labels", "store"),
    "modelArmorConfig",
}
_GENERATION_FIELDS = {
    *("temperature", "topP", "topK", "seed", "maxOutputTokens", "stopSequences", "candidateCount"),
    *("frequencyPenalty", "presencePenalty", "logprobs", "responseLogprobs", "thinkingConfig"),
    *("responseMimeType", "responseSchema", "responseJsonSchema", "responseFormat"),
    *("responseModalities", "mediaResolution", "speechConfig", "imageConfig", "translationConfig"),
    *("audioTranscriptionConfig", "enableAffectiveDialog", "enableEnhancedCivicAnswers"),
}
_LISTS = ("contents", "tools", "safetySettings")
_CALLERS_OWN = {
    *("args", "response", "labels"),
    *("parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema"),
}
_NOT_IN_OPENAPI = {"additionalProperties", "const", "$schema"}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}")
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b")


def check(route: Route, given: Json) -> None:
    body = _normalised(given)
    _check_names(body, _ROOT_FIELDS, "")
    _check_names(body.get("generationConfig", {}), _GENERATION_FIELDS, " at 'generation_config'")
    contents = body.get("contents")
    if not contents:
        reject("* GenerateContentRequest.contents: contents is not specified")
    for position, content in enumerate(contents):
        if content.get("role", "user") not in ("user", "model"):
            reject("Please use a valid role: user, model.")
        if not content.get("parts"):
            reject(f"* GenerateContentRequest.contents[{position}].parts: must not be empty.")
    for group in body.get("tools", ()):
        for declaration in group.get("functionDeclarations", ()):
            _check_declaration(declaration)
    is_older = _BEFORE_GEMINI_3.search(str(route.model)) is not None
    _check_tool_settings(body, is_older)
    _check_model_features(str(route.model), body, is_older)
    turns = _turns_in(contents)
    _check_pairing(turns)
    _check_signatures(turns, required=not is_older)


def _check_names(fields: Json, known: Collection[str], where: str) -> None:
    for name in fields:
        if name not in known:
            reject(
                f'Invalid JSON payload received. Unknown name "{name}"{where}: Cannot find field.'
            )


def _check_declaration(declaration: Json) -> None:
    if not _NAME.fullmatch(declaration["name"]):
        reject("Invalid function name. Must start with a letter or an underscore.")
    root = declaration.get("parametersJsonSchema", {"type": "object"})
    if root.get("type") != "object" or root.keys() & {"anyOf", "oneOf", "allOf"}:
        reject(
            f"`{declaration['name']}` parameters schema should be of type OBJECT, and only that."
        )
    for node in schema_nodes(declaration.get("parameters")):
        _check_names(node, node.keys() - _NOT_IN_OPENAPI, " at 'function_declarations.parameters'")


def _check_tool_settings(body: Json, is_older: bool) -> None:
    kinds = {kind for group in body.get("tools", ()) for kind in group}
    config = body.get("toolConfig", {})
    if "functionCallingConfig" in config and "functionDeclarations" not in kinds:
        reject("Function calling config is set without function_declarations.")
    if "functionDeclarations" in kinds and len(kinds) > 1:
        if is_older:
            reject("Tool use with function calling is unsupported by the model.")
        if not config.get("includeServerSideToolInvocations"):
            reject(
                "Please enable tool_config.include_server_side_tool_invocations to use Built-in "
                "tools with Function calling."
            )
    if body.get("generationConfig", {}).get("responseMimeType") == "application/json":
        forced = config.get("functionCallingConfig", {}).get("mode") == "ANY"
        if forced or (kinds and is_older):
            kind = "Forced function calling (ANY mode)" if forced else "Function calling"
            reject(f"{kind} with a response mime type: 'application/json' is unsupported")


def _check_model_features(model: str, body: Json, is_older: bool) -> None:
    if "systemInstruction" in body and re.search(r"gemma-[1-3]", model):
        reject(f"Developer instruction is not enabled for models/{model}")
    if not is_older:
        return
    if "thinkingLevel" in body.get("generationConfig", {}).get("thinkingConfig", {}):
        reject("Thinking level is not supported for this model.")
    results = (part for turn in body["contents"] for part in _parts(turn, "functionResponse"))
    if any(result["functionResponse"].get("parts") for result in results):
        reject("Multimodal function responses are not supported for this model.")


def _check_pairing(contents: list[Json]) -> None:
    turns = itertools.pairwise([{"role": "model"}, *contents])
    if any(
        before.get("role") == "model" and _parts(turn, "functionCall") for before, turn in turns
    ):
        reject(
            "Please ensure that function call turn comes immediately after a user turn or after a "
            "function response turn."
        )
    nothing: Json = {"parts": []}
    for before, content in itertools.pairwise([nothing, *contents, nothing]):
        calls, results = _parts(before, "functionCall"), _parts(content, "functionResponse")
        if results and not calls:
            reject(
                "Please ensure that function response turn comes immediately after a function "
                "call turn."
            )
        if len(results) != len(calls):
            reject(
                "Please ensure that the number of function response parts is equal to the number "
                "of function call parts of the function call turn."
            )


def _check_signatures(contents: list[Json], required: bool) -> None:
    for part in (part for content in contents for part in content["parts"]):
        genuine = signature(part.get("functionCall", {}).get("name", ""))
        if (given := part.get("thoughtSignature") or "") != genuine and is_simulated(given):
            reject("Corrupted thought signature.")
    for content in reversed(contents) if required else ():
        if content.get("role") != "model" and not _parts(content, "functionResponse"):
            return  # only the steps since the latest user message are checked
        for first in _parts(content, "functionCall")[:1]:
            if not first.get("thoughtSignature"):
                name = first["functionCall"]["name"]
                reject(f"Function call `{name}` is missing a thought_signature.")


def _parts(content: Json, kind: str) -> list[Json]:
    return [part for part in content["parts"] if kind in part]


def _turns_in(contents: list[Json]) -> list[Json]:
    """A run of the model's contents is one turn. Google's SDK keeps a stream's chunks apart."""
    turns: list[Json] = []
    for content in contents:
        if turns and content.get("role") == turns[-1].get("role") == "model":
            turns[-1] = {"role": "model", "parts": turns[-1]["parts"] + content["parts"]}
        else:
            turns.append(content)
    return turns


def signature(subject: str) -> str:
    """A part's signature. `subject` is the name of the function that it calls, or else empty."""
    return seal("thought", subject)


def _normalised(body: Json) -> Json:
    """The request proper, with its fields in camel case. The service takes snake case too."""
    fields: Json = _camel_case(body)
    request: Json = fields.get("generateContentRequest", fields)
    # Protobuf's JSON parser takes one object in place of a list.
    return request | {k: [v] for k, v in request.items() if k in _LISTS and isinstance(v, dict)}


def _camel_case(value: Any) -> Any:
    if isinstance(value, list):
        return [_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {re.sub(r"_([a-z])", lambda m: m[1].upper(), k): v for k, v in value.items()}
    return {k: v if k in _CALLERS_OWN else _camel_case(v) for k, v in renamed.items()}
