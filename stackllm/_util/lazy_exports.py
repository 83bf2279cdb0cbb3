"""Importing a package's larger exports at their first use, to keep start-up short."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module

from .fork_guard import ForkGuard


def lazy_exports(
    package: str, modules: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `modules` says which module defines each name."""
    namespace = vars(sys.modules[package])

    def load(name: str) -> object:
        with ForkGuard():
            if name in modules:
                namespace[name] = getattr(import_module(modules[name], package), name)
            elif f".{name}" in modules.values():  # a submodule, as in `providers.openai`
                import_module(f".{name}", package)
            else:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return namespace[name]

    return load, lambda: sorted({*namespace, *modules})
