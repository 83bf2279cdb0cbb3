"""Estimating input tokens message by message, the same way for every provider.

A provider's own count would move the cut whenever a call failed over, and would cost a request.
"""

from pydantic_core import to_json

from stackllm import Message, Request, Schema

BYTES_PER_TOKEN = 4
_FRAMING = 20  # tokens for the role, ids and punctuation around a message or a block
_ATTACHMENT = 1600  # tokens for an image or a PDF: about the most that one image costs


def message_tokens(message: Message) -> int:
    tokens = _FRAMING
    if message.role == "assistant":
        tokens += _tokens_in([message.reasoning, message.extras])
    if isinstance(message.content, str):
        return tokens + _tokens_in(message.content)
    for block in message.content:
        if (block.type == "image" or block.type == "document") and block.source.type != "text":
            tokens += _ATTACHMENT
        else:
            tokens += _FRAMING + _tokens_in([value for value in vars(block).values() if value])
    return tokens


def fixed_tokens(request: Request) -> int:
    """The tokens of what is sent besides the messages: the tools and the answer's schema."""
    tokens = _FRAMING + sum(_tokens_in(tool) + _FRAMING for tool in request.tools)
    if request.response_schema is not None:
        schema = Schema(request.response_schema, "response_schema", request.provider.limits)
        tokens += _tokens_in(schema.json()) + _FRAMING
    return tokens


def _tokens_in(value: object) -> int:
    try:
        return len(to_json(value, fallback=str)) // BYTES_PER_TOKEN + 1
    except ValueError:  # the provider can't encode this value either, and will report it
        return len(ascii(value)) // BYTES_PER_TOKEN
