"""Finding the tracer and the instruments, or finding quickly that nothing is listening.

Until a program imports OpenTelemetry it can't have set a provider, so we don't import it either.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import names
from .guard import guard
from .metrics import Instruments

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import Tracer, TracerProvider

_T = TypeVar("_T")
# What the API hands out while no global provider is set. One of the two classes isn't exported.
_STAND_INS = ("ProxyTracerProvider", "_ProxyMeterProvider")


class _Finder(Generic[_T]):
    """Asked at every call, since the global provider may be set after the client was made."""

    def __init__(self, api: str, kind: str, build: Callable[[Any], _T | None]) -> None:
        self._api, self._getter = api, f"get_{kind}_provider"
        self._build = lru_cache(maxsize=32)(build)
        if f"OTEL_PYTHON_{kind.upper()}_PROVIDER" in os.environ:  # the API loads this one itself
            importlib.import_module(api)

    def __call__(self, provider: Any) -> _T | None:
        get_global = getattr(sys.modules.get(self._api), self._getter, None)
        if get_global is not None:
            with guard:
                if provider is None or type(provider).__name__ in _STAND_INS:
                    provider = get_global()
                return None if type(provider).__name__ in _STAND_INS else self._build(provider)
        return None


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


find_tracer = _Finder("opentelemetry.trace", "tracer", _tracer)
find_instruments = _Finder("opentelemetry.metrics", "meter", _instruments)
