"""A Messages reply's `usage`, as the contract's counters and as billed tokens."""

from ..._records.response import Usage
from ..._records.tokens import Tokens
from .._mapping.reading import counter, label

_IN_TOP_LEVEL_COUNTS = ("message", "fallback_message")
"""Any other kind of iteration, such as a compaction or an advisor's run, is billed on top."""


def read_usage(usage: object) -> tuple[Usage, Tokens]:
    fresh, output = counter(usage, "input_tokens"), counter(usage, "output_tokens")
    total = None if fresh is None or output is None else fresh + output
    tokens = _tokens(usage)
    iterations = usage.get("iterations") if isinstance(usage, dict) else None
    for iteration in iterations if isinstance(iterations, list) else ():
        if isinstance(iteration, dict) and iteration.get("type") not in _IN_TOP_LEVEL_COUNTS:
            tokens += _tokens(iteration).as_part(label(iteration.get("model")))
    return Usage(prompt_tokens=fresh, completion_tokens=output, total_tokens=total), tokens


def _tokens(usage: object) -> Tokens:
    fresh = counter(usage, "input_tokens")
    read = counter(usage, "cache_read_input_tokens") or 0
    written = counter(usage, "cache_creation_input_tokens") or 0
    return Tokens(
        input=None if fresh is None else fresh + read + written,
        output=counter(usage, "output_tokens"),
        cache_read=read,
        cache_write=written,
        reasoning=counter(usage, "output_tokens_details", "thinking_tokens") or 0,
        cache_write_1h=counter(usage, "cache_creation", "ephemeral_1h_input_tokens") or 0,
        web_searches=counter(usage, "server_tool_use", "web_search_requests") or 0,
    )
