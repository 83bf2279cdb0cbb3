"""Putting the pieces of a streamed object together."""

from ..._util.json import Json
from .._mapping.reading import string


def accumulate(target: Json, update: Json) -> None:
    """Lists grow, objects merge, and anything else keeps its last value that isn't empty."""
    for name, value in update.items():
        if not value:
            target.setdefault(name, value)
        elif isinstance(known := target.get(name), list) and isinstance(value, list):
            known += value
        elif isinstance(value, dict) and isinstance(known, dict):
            accumulate(known, value)
        else:
            target[name] = value


def join_details(fragments: list[Json]) -> list[Json]:
    """Whole `reasoning_details` entries, which a stream sends as pieces of text and a signature."""
    groups: list[list[Json]] = []
    for fragment in fragments:
        last = groups[-1][-1] if groups else {}
        continues = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if groups and continues and "data" not in fragment:
            groups[-1].append(fragment)
        else:
            groups.append([fragment])
    details = []
    for group in groups:
        detail: Json = {}
        for fragment in group:
            accumulate(detail, fragment)
        for key in detail.keys() & {"text", "summary"}:
            detail[key] = "".join(string(fragment.get(key)) for fragment in group)
        details.append(detail)
    return details
