"""The built-in layers. They have a package of their own, which uses only the public API."""

from stackllm_middleware import *  # noqa: F403
from stackllm_middleware import __all__ as __all__
