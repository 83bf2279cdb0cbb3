"""stackllm's built-in layers. Import them from `stackllm.middleware`."""

from .call_span import CallSpan
from .circuit_breaker import CircuitBreaker
from .defaults import default_layers
from .fallback import Fallback
from .logging import Logging
from .map_text import map_text
from .rate_limit import RateLimit
from .reask import Reask
from .retry import Retry
from .structured_output import StructuredOutput
from .timeout import Timeout
from .tool_loop import ToolLoop
from .tracing import Tracing
from .validate import Validate
from .wire_mapping import WireMapping

__all__ = [
    "CallSpan",
    "CircuitBreaker",
    "Fallback",
    "Logging",
    "RateLimit",
    "Reask",
    "Retry",
    "StructuredOutput",
    "Timeout",
    "ToolLoop",
    "Tracing",
    "Validate",
    "WireMapping",
    "default_layers",
    "map_text",
]
