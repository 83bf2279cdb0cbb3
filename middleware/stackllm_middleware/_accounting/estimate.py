"""What a request may use, before it is sent."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from stackllm import Request, Tokens

from .._shared.media import files_in

Estimate = Callable[[Request], Tokens]

USUAL_OUTPUT = 1024
"""A guess at the reply to a request that has no token limit."""
BYTES_PER_TOKEN = 4

_LIMITS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("maxOutputTokens", "maxTokens"),
)
_CHOICES = ("n", "candidateCount", "candidate_count")
_GROUPS = ("generationConfig", "generation_config", "inferenceConfig")


def estimate_tokens(request: Request) -> Tokens:
    """A token for every four bytes of the request's text, and the most output that it allows.

    `output` is None if the request has no token limit.
    """
    if request.provider.operation == "embeddings":  # only the texts count, and nothing is generated
        sizes = (size_of(message.text) for message in request.messages)
        return Tokens(sum(-(-size // BYTES_PER_TOKEN) for size in sizes), 0)
    body = (request.wire or request.provider.encode(request)).body
    size, media, audio = len(body), 0, 0
    for message in request.messages:
        if isinstance(message.content, str) and not (
            message.role == "assistant" and message.extras
        ):
            continue
        for file in files_in(message, request.provider.wire_format):
            # A model's own media may go back by its id, or not at all, and then isn't in the body.
            if message.role != "assistant" or _is_in(body, file.base64):
                size -= len(file.base64)
            media += file.tokens
            audio += file.tokens if file.is_audio else 0
    input = max(1, size // BYTES_PER_TOKEN) + media
    return Tokens(input, output_bound(request), audio_input=audio)


def estimated(request: Request, estimate: Estimate | None) -> Tokens:
    """The tokens to reserve, by the user's function if there is one."""
    if estimate is None:
        return estimate_tokens(request)
    tokens = estimate(request)
    if isinstance(tokens, Tokens):
        counts = (tokens.input, tokens.output or 0)
        if all(isinstance(count, int) and count >= 0 for count in counts):
            return (
                replace(tokens, output=output_bound(request)) if tokens.output is None else tokens
            )
    raise TypeError(f"estimate must return Tokens(input=, output=) in whole numbers: {tokens!r}")


def output_bound(request: Request) -> int | None:
    """The most output that the request allows, however it spells its limit. None if it has none."""
    config = request.config
    if request.provider.operation == "embeddings":
        return 0
    if not config.extras:
        return config.max_tokens
    return (
        max([config.max_tokens or 0, *_counts(config.extras, _LIMITS)]) * choices(request) or None
    )


def choices(request: Request) -> int:
    """How many replies the request asks for. Each may reach the token limit."""
    extras = request.config.extras
    return max(_counts(extras, _CHOICES), default=1) if extras else 1


def size_of(text: str) -> int:
    return len(text.encode(errors="replace"))


def _is_in(body: bytes, base64: str) -> bool:
    sample = base64[len(base64) // 2 :][:64].encode(errors="replace")
    return sample in body or sample.replace(b"+", b"-").replace(b"/", b"_") in body


def _counts(extras: Mapping[str, Any], spellings: tuple[str, ...]) -> Iterator[int]:
    for group in (extras, *map(extras.get, _GROUPS)):
        if isinstance(group, Mapping):
            yield from (n for n in map(group.get, spellings) if isinstance(n, int) and n > 0)
