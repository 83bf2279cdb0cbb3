"""Telling a stream's tool calls apart, though servers number and name their fragments freely."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..._records.events import Event, ToolCallDelta, ToolCallStart
from ..._records.request import Request
from ..._records.wire import dumps
from ..._util.json import Json
from .._mapping.reading import CallIds, label, string, whole_object
from ._merging import accumulate
from ._response import UNFINISHED


@dataclass
class _Call:
    id: str
    """The id that the events carry: `given_id`, or a minted one if that is missing or repeated."""
    given_id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    fields: Json = field(default_factory=dict)


class StreamedCalls:
    """The tool calls of one stream, put together from their fragments.

    Only a fragment with a name can start a new call at an index that is in use. If any other could,
    a mistake would leave the real call with no arguments, and it would still be run.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._ids = CallIds(request)
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}

    def add(self, fragment: Json, reply_id: object) -> Iterator[Event]:
        function = fragment.pop("function", None) or {}
        index, given_id = fragment.pop("index", None), label(fragment.pop("id", None))
        name, given = string(function.get("name")), function.get("arguments")
        piece = dumps(given, "arguments").decode() if isinstance(given, dict) else string(given)
        call = self._find(index, given_id, name)
        if call is None and not (given_id or name or piece):
            return  # padding
        if call is None or self._opens_another(call, index, given_id, name, piece):
            call = _Call(self._ids.take(given_id, reply_id), given_id)
            self._calls.append(call)
        self._by_index[index] = self._by_index[None] = call  # no index means the latest
        accumulate(call.fields, fragment)
        if name and name != call.name:
            if not call.name:
                yield ToolCallStart(call.id, name)
            call.name += name
        if piece:
            call.arguments.append(piece)
            yield ToolCallDelta(call.id, piece)

    def are_whole(self) -> bool:
        return all(map(self._is_whole, self._calls))

    def wire(self, complete: bool) -> list[Json]:
        if complete and not all(call.name for call in self._calls):
            raise ValueError("some arguments belong to no named tool call")
        return [
            {
                "id": call.id,
                **call.fields,
                "function": {"name": call.name, "arguments": "".join(call.arguments)},
                **({} if complete else {UNFINISHED: True}),
            }
            for call in self._calls
        ]

    def _find(self, index: object, given_id: str | None, name: str) -> _Call | None:
        call = self._by_index.get(index)
        if given_id and not name and not (call and call.given_id == given_id):
            return next((c for c in reversed(self._calls) if c.given_id == given_id), call)
        return call

    def _opens_another(
        self, call: _Call, index: object, given_id: str | None, name: str, piece: str
    ) -> bool:
        """Some servers give parallel calls the same index, or none, and some the same id."""
        if not (name and call.name):
            return False
        if given_id and call.given_id and given_id != call.given_id:
            renumbered = index is not None and name == call.name and piece  # a new id each time
            return not renumbered or self._is_whole(call)
        if name != call.name:  # unless it is the rest of a name
            return bool(given_id or index is None or call.arguments or not call.given_id)
        return not given_id and piece.startswith("{") and self._is_whole(call)

    def _is_whole(self, call: _Call) -> bool:
        text = "".join(call.arguments).rstrip()
        return text.endswith("}") and whole_object(self._request, text) is not None
