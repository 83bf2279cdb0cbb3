"""The providers, and the parts that a new one is made of."""

from typing import TYPE_CHECKING

from .._util.lazy_exports import lazy_exports
from ..formats._capabilities import Capabilities
from ..formats._codec import Assembler, Codec
from ..formats._failure import Failure
from ..formats._mapping.dialect import Dialect
from ..formats._mapping.extras import merge_extras
from ..formats._mapping.history import history
from ..formats._mapping.reading import counter, mint_id, read_arguments
from ._http.sse import Framing
from ._provider import Provider, ProviderOptions
from .hosts._host import Host

if TYPE_CHECKING:
    from ..formats._quirks import Quirks
    from ._convert import (
        messages_from_anthropic,
        messages_from_openai,
        messages_to_anthropic,
        messages_to_openai,
    )
    from .anthropic import Anthropic
    from .converse import Converse
    from .embeddings import GeminiEmbeddings, OpenAIEmbeddings
    from .gemini import Gemini
    from .hosts._azure import Azure
    from .hosts._bedrock import Bedrock
    from .hosts._profile import Profile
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
            "messages_from_anthropic": "._convert",
            "Converse": ".converse",
            "GeminiEmbeddings": ".embeddings",
            "OpenAIEmbeddings": ".embeddings",
            "Gemini": ".gemini",
            "Azure": ".hosts._azure",
            "Bedrock": ".hosts._bedrock",
            "Profile": ".hosts._profile",
            "Quirks": "..formats._quirks",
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
