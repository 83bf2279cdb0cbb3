"""Importing a package's exports at their first use, to keep start-up short."""

from collections.abc import Callable

import lazy_loader

from .fork_guard import ForkGuard


def lazy_exports(
    package: str, file: str
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """The package's `__getattr__`, `__dir__` and `__all__`, from the stub beside `file`."""
    load, listing, names = lazy_loader.attach_stub(package, file)

    def load_without_forking(name: str) -> object:
        with ForkGuard():
            return load(name)

    return load_without_forking, listing, names
