"""A generateContent body's turns and schemas, as our plain dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_json

from ..._records.errors import InvalidRequestError
from ..._records.media import FileSource, GeneratedBlock, InlineSource, block_class, url_block
from ..._records.media_types import type_by_name
from ..._util.json import Json
from .._fields import opaque, others
from .._mapping.reading import MINTED
from ._request import camel_case

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def camel(wire: Mapping[str, Any]) -> Json:
    """An object's fields in camel case. The service takes snake case as well."""
    fields = {camel_case(k) if "_" in k else k: v for k, v in wire.items()}
    if len(fields) < len(wire):
        raise ValueError("it has a field in both snake case and camel case")
    return others(fields, ())


def as_list(given: Any) -> Any:
    """The service takes one object where a list belongs."""
    return [given] if isinstance(given, dict) else given


class TurnReader:
    """Reads a conversation's turns in order. Ids are optional, so it pairs results with calls."""

    def __init__(self) -> None:
        self._calls, self._role = 0, "user"
        self._unanswered: list[tuple[str, str]] = []

    def __call__(self, turn: Mapping[str, Any]) -> Iterator[Json]:
        role, parts = turn.get("role") or "user", [camel(p) for p in as_list(turn["parts"])]
        if role == "model" and self._role != "model":
            self._unanswered = []
        self._role = role
        if role == "model":
            blocks = [self._model_block(part) for part in parts]
            yield {"role": "assistant", "content": blocks, "origin": "gemini"}
            return
        if role not in ("user", "function", "tool"):
            raise ValueError(f"its role is {role!r}; use 'user' or 'model'")
        results = [camel(part["functionResponse"]) for part in parts if "functionResponse" in part]
        yield from map(self._result, results)
        rest = [_user_block(part) for part in parts if "functionResponse" not in part]
        if rest or not results:
            yield {"role": "user", "content": rest}

    def _model_block(self, part: Json) -> Any:
        signature = part.get("thoughtSignature")
        if "text" in part:
            kind = "thinking" if part.get("thought") else "text"
            extras = others(part, ("text", "thought", "thoughtSignature"))
            return {"type": kind, "text": part["text"], "signature": signature, "extras": extras}
        if "functionCall" not in part:
            is_media = "inlineData" in part and not part.get("thought")
            block = _user_block(part) if is_media else None
            return block if isinstance(block, GeneratedBlock) else opaque(part, "gemini")
        call = part["functionCall"]
        self._calls += 1
        call_id = call.get("id") or f"{MINTED}{self._calls}"
        self._unanswered.append((call_id, call["name"]))
        fields = {"id": call_id, "name": call["name"], "arguments": call.get("args") or {}}
        extras = others(part, ("functionCall", "thoughtSignature"))
        return {"type": "tool_use", **fields, "signature": signature, "extras": extras}

    def _result(self, result: Json) -> Json:
        given, name = result.get("id"), result["name"]
        # No turn has more calls than this, and a bound keeps a long list of them from being slow.
        recent = self._unanswered = self._unanswered[-512:]
        call = next((c for c in recent if c[0] == given), None) or next(
            (c for c in recent if c[1] == name), None
        )
        if call:
            recent.remove(call)
        response = result.get("response") or {}
        is_wrapped = len(response) == 1 and response.keys() <= {"output", "result", "error"}
        value = next(iter(response.values())) if is_wrapped else response
        text = value if isinstance(value, str) else to_json(value).decode()
        media = [_user_block(camel(part)) for part in result.get("parts") or ()]
        return {
            "role": "tool",
            "tool_call_id": call[0] if call else given or f"{MINTED}{name}",
            "content": [*filter(None, [text]), *media] if media else text,
            "is_error": is_wrapped and "error" in response,
            "extras": others(result, ("id", "name", "response", "parts")),
        }


def _user_block(part: Json) -> Any:
    if "text" in part:
        return {"type": "text", "text": part["text"], "extras": others(part, ("text",))}
    key = "inlineData" if "inlineData" in part else "fileData"
    media = camel(part.get(key) or {})
    media_type, uri = media.get("mimeType"), media.get("fileUri", "")
    fields: Json = {"media_type": media_type, "extras": others(part, (key,))}
    kind = block_class(media_type or type_by_name(uri))
    try:
        if media_type and key == "inlineData":
            # The SDK writes base64 in the URL-safe alphabet.
            data = media["data"].replace("-", "+").replace("_", "/")
            return kind(source=InlineSource(base64_data=data), **fields)
        if uri and is_stored(uri):  # which no other service could fetch
            return kind(source=FileSource(id=uri, service="gemini"), **fields)
        if uri:
            return url_block(uri, **fields)
    except InvalidRequestError:
        pass  # the service judges what we would refuse
    return opaque(part, "gemini")


def is_stored(uri: str) -> bool:
    """Whether the service reads a URI with our account's rights, and not from the open web."""
    return not uri.startswith(("http://", "https://")) or "googleapis.com" in uri.lower()


def json_schema(schema: Mapping[str, Any]) -> Json:
    """Gemini's own `Schema`, which is a subset of OpenAPI, as JSON Schema."""
    result = camel(schema)
    result.pop("propertyOrdering", None)
    is_nullable = result.pop("nullable", False)
    if isinstance(kind := result.pop("type", None), str) and kind != "TYPE_UNSPECIFIED":
        result = {"type": [kind.lower(), "null"] if is_nullable else kind.lower(), **result}
    elif isinstance(kind, list):
        result["type"] = kind
    if "properties" in result:
        result["properties"] = {k: json_schema(v) for k, v in result["properties"].items()}
    if "defs" in result:
        result["$defs"] = {k: json_schema(v) for k, v in result.pop("defs").items()}
    if "ref" in result:
        result["$ref"] = result.pop("ref").replace("#/defs/", "#/$defs/")
    if "items" in result:
        result["items"] = json_schema(result["items"])
    if "anyOf" in result:
        null = [{"type": "null"}] if is_nullable else []
        result["anyOf"] = [*map(json_schema, result["anyOf"]), *null]
    if is_nullable and "enum" in result:
        result["enum"] = [*result["enum"], None]
    if result.get("format") == "enum":
        del result["format"]
    # A 64-bit integer may be written as a string.
    return result | {name: int(result[name]) for name in _COUNTS if name in result}
