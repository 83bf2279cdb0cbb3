"""The settings that `CallSpan` and `Tracing` share, and finding where their reports go.

Until a program imports OpenTelemetry it can't have set a provider, so we don't import it either.
"""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stackllm import Request

from . import names
from .attributes import Attributes
from .content import Capture
from .metrics import Instruments
from .observer import Tally
from .span import guard

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import Tracer, TracerProvider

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
    return Tally(instruments, custom, custom | asked)


def _exportable(value: object) -> object:
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    # A lone surrogate, like an integer over 64 bits, would make the exporter drop a whole batch.
    return str(value).encode(errors="backslashreplace").decode()


_T = TypeVar("_T")


class _Finder(Generic[_T]):
    """Asked at every call, since the global provider may be set after the client was made."""

    def __init__(
        self, api: str, kind: str, is_set: Callable[[Any], bool], build: Callable[[Any], _T | None]
    ) -> None:
        """`is_set` tells a real global provider from the API's stand-in for one."""
        self._api, self._getter, self._is_set = api, f"get_{kind}_provider", is_set
        self._build = lru_cache(maxsize=32)(build)
        if f"OTEL_PYTHON_{kind.upper()}_PROVIDER" in os.environ:  # the API loads this one itself
            importlib.import_module(api)

    def __call__(self, provider: Any) -> _T | None:
        get_global = getattr(sys.modules.get(self._api), self._getter, None)
        if get_global is not None:
            with guard:
                if provider is not None or self._is_set(provider := get_global()):
                    return self._build(provider)
        return None


def _traces(provider: TracerProvider) -> bool:
    return not isinstance(provider, sys.modules["opentelemetry.trace"].ProxyTracerProvider)


def _exports(provider: MeterProvider) -> bool:
    return hasattr(provider, "shutdown")  # the specification requires it of every SDK


def _tracer(provider: TracerProvider) -> Tracer | None:
    from opentelemetry.trace import NoOpTracer

    tracer = provider.get_tracer(names.SCOPE, _version(), names.SCHEMA_URL)
    return None if isinstance(tracer, NoOpTracer) else tracer


def _instruments(provider: MeterProvider) -> Instruments | None:
    from opentelemetry.metrics import NoOpMeter

    meter = provider.get_meter(names.SCOPE, _version(), names.SCHEMA_URL)
    return None if isinstance(meter, NoOpMeter) else Instruments(meter)


def _version() -> str | None:
    from importlib import metadata

    try:
        return metadata.version("stackllm")
    except metadata.PackageNotFoundError:  # a frozen application ships no metadata
        return None


find_tracer = _Finder("opentelemetry.trace", "tracer", _traces, _tracer)
find_instruments = _Finder("opentelemetry.metrics", "meter", _exports, _instruments)
