"""The provider for Anthropic's Messages API."""

from typing import Unpack

from ..formats.anthropic import AnthropicCodec
from ._provider import Provider, ProviderOptions


class Anthropic(Provider):
    """Claude, or any server that speaks the Messages API. Every call needs `max_tokens`.

    `version` is the `anthropic-version` header. The default one still takes sampling fields.
    """

    def __init__(
        self, model: str, *, version: str = "2023-06-01", **options: Unpack[ProviderOptions]
    ) -> None:
        self.codec = AnthropicCodec(version)
        super().__init__(model, **options)
