"""The module names that earlier releases wrote into pickles, and where their classes are now."""

import sys

from . import (
    blocks,
    config,
    errors,
    events,
    limits,
    media,
    messages,
    request,
    response,
    tokens,
    tools,
    wire,
)

_MOVED = {
    "stackllm._blocks": blocks,
    "stackllm._config": config,
    "stackllm._errors": errors,
    "stackllm._events": events,
    "stackllm._limits": limits,
    "stackllm._media": media,
    "stackllm._messages": messages,
    "stackllm._request": request,
    "stackllm._response": response,
    "stackllm._tokens": tokens,
    "stackllm._tools": tools,
    "stackllm._wire": wire,
}


def register_old_names() -> None:
    """Let pickle find each module under its old name."""
    sys.modules.update(_MOVED)
