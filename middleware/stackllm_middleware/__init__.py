"""stackllm's built-in layers. Import them from `stackllm.middleware`."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._accounting.prices import Price
from .call_span import CallSpan
from .defaults import default_layers
from .logging import Logging
from .map_text import map_text
from .rate_limit import RateLimit
from .retry import Retry
from .stores import Entry, MemoryStore, RedisStore, Shortfall, SQLiteStore, Store, Ticket
from .structured_output import StructuredOutput
from .timeout import Timeout
from .tracing import Tracing
from .validate import Validate
from .wire_mapping import WireMapping

if TYPE_CHECKING:
    from .balance import Balance
    from .budget import Budget
    from .cache import Cache
    from .circuit_breaker import CircuitBreaker
    from .compact import Compact
    from .cost import Cost
    from .fallback import Fallback
    from .reask import Reask
    from .tool_loop import ToolLoop
else:  # the larger optional layers are loaded at first use, so that the default stack starts sooner
    _MODULES = {
        "Balance": ".balance",
        "Budget": ".budget",
        "Cache": ".cache",
        "CircuitBreaker": ".circuit_breaker",
        "Compact": ".compact",
        "Cost": ".cost",
        "Fallback": ".fallback",
        "Reask": ".reask",
        "ToolLoop": ".tool_loop",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)


__all__ = [
    "Balance",
    "Budget",
    "Cache",
    "CallSpan",
    "CircuitBreaker",
    "Compact",
    "Cost",
    "Entry",
    "Fallback",
    "Logging",
    "MemoryStore",
    "Price",
    "RateLimit",
    "Reask",
    "RedisStore",
    "Retry",
    "SQLiteStore",
    "Shortfall",
    "Store",
    "StructuredOutput",
    "Ticket",
    "Timeout",
    "ToolLoop",
    "Tracing",
    "Validate",
    "WireMapping",
    "default_layers",
    "map_text",
]
