"""Reading a server's model catalogue, for `ready()`."""

from urllib.parse import quote

from ..._records.errors import InvalidModelError, ModelNotLoadedError
from ..._util.json import Json

_NOT_LOADED = ("not_loaded", "not-loaded", "unloaded", "loading")


def check_listing(model: str, body: Json) -> None:
    """`body` is a list of models under `data`, or the entry of this one."""
    entry = _find(model, body["data"] or []) if "data" in body else body
    if not (entry.get("id") or entry.get("name")):
        raise ValueError("it is neither a model nor a list of models")
    if entry.get("lifecycle") == "retired":
        raise InvalidModelError(f"model {model!r} is retired", raw=entry)
    status = entry.get("status") or entry.get("state")
    if (status.get("value") if isinstance(status, dict) else status) in _NOT_LOADED:
        raise ModelNotLoadedError(f"model {model!r} is listed but not loaded", raw=entry)


def _find(model: str, entries: list[Json]) -> Json:
    # Google's compatible endpoint adds a prefix, and Ollama a tag. Routers take a suffix.
    names = (model, f"models/{model}", f"{model}:latest", model.rsplit(":", 1)[0])
    for entry in entries:
        if entry["id"] in names or model in (entry.get("aliases") or ()):
            return entry
    listed = [entry["id"] for entry in entries]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    raise InvalidModelError(f"the server doesn't list model {model!r}; it has {listed[:8]}{more}")


def path_segment(model: str) -> str:
    """A model's name as one segment of a URL's path, whatever it holds."""
    return quote(model, safe="") if model.strip(".") else "%2E" * len(model)
