"""The provider for Chat Completions."""

from typing import Literal, Unpack

from .._records.errors import InvalidRequestError
from ..formats.openai import OpenAICodec
from ._provider import Provider, ProviderOptions


class OpenAI(Provider):
    """OpenAI, or a compatible server. `base_url` includes the `/v1`. Thinking blocks aren't sent.

    Requests are fitted to the `Profile` given as `host`, or else to the service that `base_url`
    is recognised as. A recognised service lends its quirks and prices, but the provider keeps the
    name "openai" and leaves `<think>` tags in the text.

    `max_tokens_field` overrides the service's name for `max_tokens`.
    `send_reasoning` returns every turn's reasoning to the server that produced it, in the field
    named, or `reasoning_content` if True.
    """

    def __init__(
        self,
        model: str,
        *,
        max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None,
        send_reasoning: bool | Literal["reasoning", "reasoning_content"] = False,
        **options: Unpack[ProviderOptions],
    ) -> None:
        for name, value, choices in (
            ("max_tokens_field", max_tokens_field, (None, "max_tokens", "max_completion_tokens")),
            ("send_reasoning", send_reasoning, (False, True, "reasoning", "reasoning_content")),
        ):
            if value not in choices:
                raise InvalidRequestError(f"{name} is {value!r}; use one of {choices}")
        reasoning_field = "reasoning_content" if send_reasoning is True else send_reasoning or None
        self.codec = OpenAICodec(max_tokens_field, reasoning_field)
        super().__init__(model, **options)
