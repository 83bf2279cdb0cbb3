"""Checks on a layer's settings, made when it is constructed."""


def require_positive(layer: object, *names: str) -> None:
    """Each named setting must be above zero, unless it is None."""
    for name in names:
        value = getattr(layer, name)
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise ValueError(f"{type(layer).__name__}'s {name} must be above 0, not {value!r}")
