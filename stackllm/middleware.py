"""The built-in layers. They have a package of their own, which uses only the public API."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stackllm_middleware import *  # noqa: F403
else:  # a star import would load every layer
    from stackllm_middleware import __all__, __dir__, __getattr__  # noqa: F401
