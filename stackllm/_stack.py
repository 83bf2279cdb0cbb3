"""An ordered set of layers, and where each kind belongs."""

import dataclasses
import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, get_args, overload

from ._chain import Layer, name_of
from ._records.tools import Tool
from .providers import Provider

Slot = Literal["call", "turn", "provider", "wire", "attempt"]

ORDER = (
    *("CallSpan", "call", "Logging", "Timeout", "ToolLoop"),
    *("turn", "Compact", "Fallback", "Balance", "Reask"),
    *("provider", "Validate", "StructuredOutput", "WireMapping"),
    *("wire", "Cache", "CircuitBreaker", "Retry"),
    *("attempt", "Budget", "RateLimit", "Cost", "Tracing"),
)
"""Outermost first. A layer names its position in a `place` attribute; slots are in lower case."""

_NEVER_OUTSIDE = {
    ("StructuredOutput", "Fallback"): "every provider would get the strategy chosen for the first",
    ("StructuredOutput", "Reask"): "Reask would never see a refused reply",
    ("Retry", "ToolLoop"): "a retry would run the tools again",
    ("Fallback", "ToolLoop"): "a fallback would run the tools again",
    ("Reask", "ToolLoop"): "a reask would run the tools again",
    ("Cache", "ToolLoop"): "one caller would be served what the tools told another",
    ("Budget", "ToolLoop"): "a call's many turns would run on one turn's reservation",
    ("Budget", "Reask"): "a call's many turns would run on one turn's reservation",
    ("Budget", "Fallback"): "a backup's tokens would be priced as the primary's",
    ("Budget", "Balance"): "one member's tokens would be priced as another's",
    ("Cost", "ToolLoop"): "several turns would be priced as one long one",
    ("Cost", "Reask"): "several turns would be priced as one long one",
    ("Cost", "Compact"): "a summary would be priced as part of the turn",
    ("Cost", "Fallback"): "a backup's tokens would be priced as the primary's",
    ("Cost", "Balance"): "one member's tokens would be priced as another's",
    ("StructuredOutput", "Balance"): "every member would get the strategy chosen for the first",
    ("Balance", "ToolLoop"): "moving to another member would run the tools again",
}


class Stack(Sequence[Layer]):
    """An immutable sequence of layers, outermost first. Each method returns a new stack."""

    def __init__(self, layers: Iterable[Layer] = ()) -> None:
        """Take `layers` in the order given."""
        entries: list[tuple[int, Layer]] = []
        for layer in layers:
            place = place_of(layer)
            entries.append(
                (ORDER.index(place) if place else entries[-1][0] if entries else 0, layer)
            )
        self._entries = tuple(entries)

    def add(self, layer: Layer, at: Slot | None = None) -> Self:
        """Put a built-in layer in its place, and any other in slot `at`, by default `turn`.

        Of layers in one place, the first added is the outermost.
        """
        if at is not None and at not in get_args(Slot):
            raise ValueError(f"there is no slot {at!r}; use one of {', '.join(get_args(Slot))}")
        rank = ORDER.index(at or place_of(layer) or "turn")
        outer = [i for i, (other, _) in enumerate(self._entries) if other <= rank]
        index = outer[-1] + 1 if outer else 0
        return self._splice(index, index, (rank, layer))

    def before(self, anchor: type[Any] | Layer, layer: Layer) -> Self:
        """Put `layer` just outside the first layer of class `anchor`."""
        index = self._find(anchor)[0]
        return self._splice(index, index, (self._entries[index][0], layer))

    def after(self, anchor: type[Any] | Layer, layer: Layer) -> Self:
        """Put `layer` just inside the first layer of class `anchor`."""
        index = self._find(anchor)[0]
        return self._splice(index + 1, index + 1, (self._entries[index][0], layer))

    def replace(self, layer: Layer) -> Self:
        """Put `layer` where the first layer of its class, or of a class it extends, stands."""
        kin = (cls for cls in type(layer).__mro__ if any(type(old) is cls for old in self))
        anchor = layer if inspect.isroutine(layer) else next(kin, type(layer))
        index = self._find(anchor)[0]
        return self._splice(index, index + 1, (self._entries[index][0], layer))

    def without(self, *anchors: type[Any] | Layer) -> Self:
        """Drop every layer of these classes. A function is matched by identity."""
        dropped = {index for anchor in anchors for index in self._find(anchor)}
        kept = (entry for index, entry in enumerate(self._entries) if index not in dropped)
        return self._splice(0, len(self), *kept)

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Layer | Self:
        if isinstance(index, slice):
            return self._splice(0, len(self), *self._entries[index])
        return self._entries[index][1]

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Stack([{', '.join(map(name_of, self))}])"

    def _find(self, anchor: type[Any] | Layer) -> list[int]:
        found = [
            index
            for index, layer in enumerate(self)
            if (isinstance(layer, anchor) if isinstance(anchor, type) else layer == anchor)
        ]
        if not found:
            raise ValueError(f"there is no {name_of(anchor)} in {self!r}; add() puts one in")
        return found

    def _splice(self, start: int, stop: int, *entries: tuple[int, Layer]) -> Self:
        stack = type(self)()
        stack._entries = (*self._entries[:start], *entries, *self._entries[stop:])
        return stack


def check_layers(layers: Sequence[Layer]) -> None:
    """Refuse what isn't a layer, and the few orders and settings that would do harm."""
    for layer in layers:
        _check_shape(layer)
    places = [place_of(layer) for layer in layers]
    for (outer, inner), harm in _NEVER_OUTSIDE.items():
        if outer in places and inner in places[places.index(outer) :]:
            raise ValueError(
                f"{outer} is outside {inner}, so {harm}; list {inner} before {outer}, "
                "or let default_layers().add() place it"
            )
    tracers = [layer for layer in layers if place_of(layer) in ("CallSpan", "Tracing")]
    if any(getattr(layer, "redact", None) for layer in tracers):
        for layer in tracers:
            if getattr(layer, "records_unredacted", False):
                raise ValueError(
                    f"{name_of(layer)} would record the content that another layer redacts; give "
                    "it the same redact=, or content=False, or use default_layers(redact=...)"
                )


def _check_shape(layer: object) -> None:
    name = name_of(layer)
    if isinstance(layer, type):
        raise TypeError(f"layer {name} is a class; pass an instance: {name}()")
    if not callable(layer) or not any(
        map(inspect.iscoroutinefunction, (layer, type(layer).__call__))
    ):
        raise TypeError(
            f"layer {name} isn't async; write it as `async def layer(request, call_next)`, "
            "which serves SyncClient too"
        )
    try:
        inspect.signature(layer).bind("request", "call_next")
    except TypeError:
        raise TypeError(f"layer {name} must take two arguments: request and call_next") from None


def place_of(layer: object) -> str | None:
    place = getattr(layer, "place", None)
    if not isinstance(place, str):  # an attribute of that name that means something else
        return None
    if place not in ORDER:
        from difflib import get_close_matches

        hint = "".join(f"did you mean {near!r}? " for near in get_close_matches(place, ORDER, 1))
        raise ValueError(
            f"layer {name_of(layer)} has place={place!r}, which isn't in the stack; {hint}"
            f"Use a built-in layer's name, or one of the slots {', '.join(get_args(Slot))}"
        )
    return place


def backups_of(provider: Provider, layers: Sequence[Layer]) -> list[Provider]:
    """The other providers that `Fallback` and `Balance` may move a call to."""
    found = [provider]
    for layer in layers:
        if place_of(layer) == "Fallback":
            found += getattr(layer, "providers", ())
        elif place_of(layer) == "Balance":
            members = getattr(layer, "members", ())
            # It acts only on calls to its members, so one that balances other models does no harm.
            found += members if {m.key for m in members} & {each.key for each in found} else ()
    return list(dict.fromkeys(found))[1:]


def explain(layers: Sequence[Layer], provider: Provider) -> str:
    """A drawing of the stack, and the most requests per call: the product of each `max_calls`."""
    lines = [*map(_describe, layers), repr(provider)]
    drawing = [("  " * (depth - 1) + "└ " if depth else "") + x for depth, x in enumerate(lines)]
    factors = [(name_of(x), n) for x in layers if (n := getattr(x, "max_calls", 1)) > 1]
    most = math.prod(n for _, n in factors)
    product = " x ".join(f"{name} {n}" for name, n in factors)
    bound = f"At most {most} requests per call ({product})." if factors else "One request per call."
    return "\n".join([*drawing, "", bound])


def _describe(layer: object) -> str:
    if not dataclasses.is_dataclass(layer):
        has_own_repr = not hasattr(layer, "__name__") and not hasattr(layer, "func")
        own = has_own_repr and type(layer).__repr__ is not object.__repr__
        return repr(layer) if own else name_of(getattr(layer, "func", layer))
    settings = ((f.name, getattr(layer, f.name)) for f in dataclasses.fields(layer) if f.repr)
    shown = (f"{name}={_setting(value)}" for name, value in settings if value is not None)
    return f"{name_of(layer)}({', '.join(shown)})"


def _setting(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_setting, value))}]"
    if isinstance(value, Tool):
        return value.name
    if callable(value) and not isinstance(value, Provider):
        return name_of(getattr(value, "func", value))  # a partial's repr shows its arguments
    return repr(value)
