"""A user's own client or gateway, from a Python module, and the telemetry of a long run."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

import typer

from ._terminal import CommandError

_ENDPOINTS = [f"OTEL_EXPORTER_OTLP{signal}_ENDPOINT" for signal in ("", "_TRACES", "_METRICS")]


def load(name: str, option: str) -> object:
    """The object that `module:attribute` names. The current folder is searched first."""
    module, _, attribute = name.partition(":")
    module = module.removesuffix(".py")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        hint = "write it as MODULE:NAME, such as policy:gateway for `gateway` in policy.py"
        raise typer.BadParameter(hint, param_hint=option)
    if (folder := os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    try:
        loaded: object = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # one of the module's own imports, which its traceback shows
        raise CommandError(f"there is no module {module!r} in {folder} or installed") from None
    try:
        return reduce(getattr, attribute.split("."), loaded)
    except AttributeError:
        raise CommandError(f"the module {module!r} has no {attribute!r}") from None


@contextmanager
def exporting_telemetry() -> Iterator[None]:
    """Export spans and metrics if the OTLP variables name a collector.

    A policy that has set up OpenTelemetry itself keeps its own.
    """
    from opentelemetry import trace

    is_unset = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    if not (is_unset and any(os.environ.get(name, "").strip() for name in _ENDPOINTS)):
        yield
        return
    try:
        from ..otlp import setup

        export = setup("stackllm")
    except (ImportError, ValueError) as error:
        raise CommandError(str(error)) from None
    with export:
        yield
