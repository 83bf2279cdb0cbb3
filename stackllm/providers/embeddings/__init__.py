"""Providers that turn texts into vectors. They use the chat providers' hosts and HTTP path."""

from ._base import EmbeddingProvider
from ._gemini import GeminiEmbeddings
from ._openai import OpenAIEmbeddings

__all__ = ["EmbeddingProvider", "GeminiEmbeddings", "OpenAIEmbeddings"]
