"""The stack that a client gets unless it is given another."""

from stackllm import Stack

from .call_span import CallSpan
from .rate_limit import RateLimit
from .retry import Retry
from .structured_output import StructuredOutput
from .tracing import Tracing
from .validate import Validate
from .wire_mapping import WireMapping


def default_layers() -> Stack:
    """Seven new layers, outermost first."""
    return Stack(
        [CallSpan(), Validate(), StructuredOutput(), WireMapping(), Retry(), RateLimit(), Tracing()]
    )
