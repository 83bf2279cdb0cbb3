"""The module names in pickles: the public one in ours, and private ones in earlier releases'."""

import sys
from collections.abc import Collection
from importlib import import_module

_PICKLED = (
    *("approval", "blocks", "capabilities", "config", "errors", "events", "limits", "media"),
    *("messages", "response", "tokens", "tools", "wire"),
)
"""The modules whose classes users store. 0.2's pickles name them, so they keep these names."""


def name_records(package: str, public: Collection[str]) -> None:
    """Make each public record pickle as `stackllm.Name`, and let older pickles find theirs."""
    for name in _PICKLED:
        module = import_module(f"{__package__}.{name}")
        sys.modules[f"{package}._{name}"] = module
        for key, value in vars(module).items():
            if key in public and isinstance(value, type):
                value.__module__ = package
    sys.modules[f"{package}.providers._capabilities"] = sys.modules[f"{__package__}.capabilities"]
