"""The vendors' batch APIs, which answer many requests within a day or two, at half the price."""

from collections.abc import Mapping

from ..._records.errors import InvalidRequestError
from .._provider import Provider
from ..hosts._host import VendorHost
from .anthropic import AnthropicBatches
from .api import BatchAPI
from .channel import Channel
from .gemini import GeminiBatches
from .openai import OpenAIBatches

_BY_WIRE_FORMAT: dict[str, type[BatchAPI]] = {
    "anthropic": AnthropicBatches,
    "openai": OpenAIBatches,
    "responses": OpenAIBatches,
    "gemini": GeminiBatches,
}


def batch_api_for(provider: Provider) -> type[BatchAPI]:
    """Raises unless the provider is at its vendor, or at an address that may be a proxy for it."""
    host, api = provider.host, _BY_WIRE_FORMAT.get(provider.wire_format)
    if api is None or not (isinstance(host, VendorHost) or host.name == api.vendor):
        where = provider.name if isinstance(host, VendorHost) else host.name or type(host).__name__
        raise InvalidRequestError(
            f"batch=True can't be used with {where}: it needs the batch API of Anthropic, OpenAI "
            "or Gemini, at the vendor's own service; run the job without batch=True"
        )
    return api


def open_batch_api(provider: Provider, headers: Mapping[str, str]) -> BatchAPI:
    """`headers` go with every request, over the provider's own."""
    return batch_api_for(provider)(Channel(provider, headers))
