"""The providers, and the parts that a new one is made of."""

from typing import TYPE_CHECKING

from .._util.lazy_exports import lazy_exports
from ._capabilities import Capabilities
from ._codec import Assembler, Codec
from ._http.failure import Failure
from ._http.sse import Framing
from ._mapping.dialect import Dialect
from ._mapping.extras import merge_extras
from ._mapping.history import history
from ._mapping.reading import counter, mint_id, read_arguments
from ._provider import Provider, ProviderOptions
from .hosts._host import Host

if TYPE_CHECKING:
    from ._convert import messages_from_openai, messages_to_anthropic, messages_to_openai
    from .anthropic import Anthropic, messages_from_anthropic
    from .converse import Converse
    from .embeddings import GeminiEmbeddings, OpenAIEmbeddings
    from .gemini import Gemini
    from .hosts._azure import Azure
    from .hosts._bedrock import Bedrock
    from .hosts._profile import Profile
    from .hosts._quirks import Quirks
    from .hosts._vertex import Vertex
    from .openai import OpenAI
    from .responses import OpenAIResponses
else:  # a program loads only the formats and hosts that it uses
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "messages_from_openai": "._convert",
            "messages_to_anthropic": "._convert",
            "messages_to_openai": "._convert",
            "Anthropic": ".anthropic",
            "messages_from_anthropic": ".anthropic",
            "Converse": ".converse",
            "GeminiEmbeddings": ".embeddings",
            "OpenAIEmbeddings": ".embeddings",
            "Gemini": ".gemini",
            "Azure": ".hosts._azure",
            "Bedrock": ".hosts._bedrock",
            "Profile": ".hosts._profile",
            "Quirks": ".hosts._quirks",
            "Vertex": ".hosts._vertex",
            "OpenAI": ".openai",
            "OpenAIResponses": ".responses",
        },
    )

__all__ = [
    "Anthropic",
    "Assembler",
    "Azure",
    "Bedrock",
    "Capabilities",
    "Codec",
    "Converse",
    "Dialect",
    "Failure",
    "Framing",
    "Gemini",
    "GeminiEmbeddings",
    "Host",
    "OpenAI",
    "OpenAIEmbeddings",
    "OpenAIResponses",
    "Profile",
    "Provider",
    "ProviderOptions",
    "Quirks",
    "Vertex",
    "counter",
    "history",
    "merge_extras",
    "messages_from_anthropic",
    "messages_from_openai",
    "messages_to_anthropic",
    "messages_to_openai",
    "mint_id",
    "read_arguments",
]
