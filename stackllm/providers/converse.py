"""The provider for Bedrock's Converse API."""

from typing import Unpack

from ..formats.converse import ConverseCodec
from ._provider import Provider, ProviderOptions
from .hosts._bedrock import Bedrock


class Converse(Provider):
    """Any model on Amazon Bedrock. `model` is a model id, an inference profile or an ARN.

    `host` defaults to `Bedrock()`, which takes its region and credentials from AWS's usual places.
    A temperature over 1 is refused. Cache hints go only to Claude, Nova and ARNs.
    """

    codec = ConverseCodec()

    def __init__(self, model: str, **options: Unpack[ProviderOptions]) -> None:
        options["host"] = options.get("host") or Bedrock()
        super().__init__(model, **options)
