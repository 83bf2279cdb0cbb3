"""Checks on a layer's settings, made when it is constructed."""

from collections.abc import Sequence


def require_positive(layer: object, *names: str, optional: Sequence[str] = ()) -> None:
    """Each named setting must be above zero. Those in `optional` may be None."""
    for name in (*names, *optional):
        value = getattr(layer, name)
        if value is None and name in optional:
            continue
        if not (isinstance(value, int | float) and value > 0):
            raise ValueError(f"{type(layer).__name__}'s {name} must be above 0, not {value!r}")


def require_callable(layer: object, name: str, example: str) -> None:
    """A class is refused too: calling one gives an object that would pass for True."""
    value = getattr(layer, name)
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{type(layer).__name__}'s {name} must be a function: {name}={example}")
