"""A stack, drawn as text."""

import dataclasses
import math
from collections.abc import Sequence

from .._chain import Layer, name_of
from .._records.tools import Tool
from ..providers import Provider


def explain(layers: Sequence[Layer], provider: Provider) -> str:
    """A layer that may call `call_next` more than once says how often in `max_calls`."""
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
