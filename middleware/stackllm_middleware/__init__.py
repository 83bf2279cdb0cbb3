"""stackllm's built-in layers. Import them from `stackllm.middleware`."""

from ._accounting.prices import Price
from .balance import Balance
from .budget import Budget
from .cache import Cache
from .call_span import CallSpan
from .circuit_breaker import CircuitBreaker
from .compact import Compact
from .cost import Cost
from .defaults import default_layers
from .fallback import Fallback
from .logging import Logging
from .map_text import map_text
from .rate_limit import RateLimit
from .reask import Reask
from .retry import Retry
from .stores import Entry, MemoryStore, RedisStore, Shortfall, SQLiteStore, Store, Ticket
from .structured_output import StructuredOutput
from .timeout import Timeout
from .tool_loop import ToolLoop
from .tracing import Tracing
from .validate import Validate
from .wire_mapping import WireMapping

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
