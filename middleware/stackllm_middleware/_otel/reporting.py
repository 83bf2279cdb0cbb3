"""The settings that `CallSpan` and `Tracing` share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stackllm import Request

from . import names
from .attributes import Attributes
from .capture import Capture
from .guard import guard
from .metrics import Instruments
from .observer import Tally

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

CustomAttributes = Callable[[Request], Mapping[str, object]]


@dataclass(frozen=True, kw_only=True)
class Reporting(Capture):
    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None
    attributes: CustomAttributes | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attributes is not None and (
            not callable(self.attributes) or inspect.iscoroutinefunction(self.attributes)
        ):
            raise TypeError(
                "attributes must be a plain function: "
                'attributes=lambda request: {"tenant": request.context["tenant"]}'
            )


def custom_attributes(settings: Reporting, request: Request) -> Attributes:
    """The user's attributes for `request`, or none if their function fails."""
    if settings.attributes is not None:
        with guard:
            given = settings.attributes(request).items()
            return {str(name): _exportable(value) for name, value in given if value is not None}
    return {}


def new_tally(request: Request, instruments: Instruments | None, custom: Attributes) -> Tally:
    asked = {names.PROVIDER: request.provider.name, names.MODEL: request.provider.model}
    return Tally(instruments.operations if instruments else None, custom, custom | asked)


def _exportable(value: object) -> object:
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    # A lone surrogate, like an integer over 64 bits, would make the exporter drop a whole batch.
    return str(value).encode(errors="backslashreplace").decode()
