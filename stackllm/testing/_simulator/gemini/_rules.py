"""What generateContent refuses."""

import base64
import itertools
import re
from collections.abc import Collection

from ...._util.json import Json
from ..vendor import Route, reject, schema_nodes
from ._reading import turns_in
from ._reply import signature

_ROOT_FIELDS = {
    *("model", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig"),
    *("safetySettings", "cachedContent", "continuationToken", "serviceTier", "labels", "store"),
}
_GENERATION_FIELDS = {
    *("temperature", "topP", "topK", "seed", "maxOutputTokens", "stopSequences", "candidateCount"),
    *("frequencyPenalty", "presencePenalty", "logprobs", "responseLogprobs", "thinkingConfig"),
    *("responseMimeType", "responseSchema", "responseJsonSchema", "responseFormat"),
    *("responseModalities", "mediaResolution", "speechConfig", "imageConfig", "translationConfig"),
    *("audioTranscriptionConfig", "enableAffectiveDialog", "enableEnhancedCivicAnswers"),
}
_NOT_IN_OPENAPI = {"additionalProperties", "const", "$schema"}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}")
_BEFORE_SIGNATURES = re.compile(r"gemini-[12]\b")
_PLACEHOLDER = "skip_thought_signature_validator"
_UNCHECKED = (_PLACEHOLDER, base64.b64encode(_PLACEHOLDER.encode()).decode())


def check(route: Route, body: Json) -> None:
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
    turns = turns_in(contents)
    _check_pairing(turns)
    _check_signatures(turns, required=not _BEFORE_SIGNATURES.search(str(route.model)))


def _check_names(fields: Json, known: Collection[str], where: str) -> None:
    for name in fields:
        if name not in known:
            reject(
                f'Invalid JSON payload received. Unknown name "{name}"{where}: Cannot find field.'
            )


def _check_declaration(declaration: Json) -> None:
    if not _NAME.fullmatch(declaration["name"]):
        reject("Invalid function name. Must start with a letter or an underscore.")
    for node in schema_nodes(declaration.get("parameters")):
        _check_names(node, node.keys() - _NOT_IN_OPENAPI, " at 'function_declarations.parameters'")


def _check_pairing(contents: list[Json]) -> None:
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
        if part.get("thoughtSignature", genuine) not in (genuine, *_UNCHECKED):
            reject("Corrupted thought signature.")
    for content in reversed(contents) if required else ():
        if content.get("role") != "model" and not _parts(content, "functionResponse"):
            return  # the user's last words: only the turn since then is checked
        for first in _parts(content, "functionCall")[:1]:
            if "thoughtSignature" not in first:
                name = first["functionCall"]["name"]
                reject(f"Function call `{name}` is missing a thought_signature.")


def _parts(content: Json, kind: str) -> list[Json]:
    return [part for part in content["parts"] if kind in part]
