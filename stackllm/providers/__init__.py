"""The providers, and the parts that a new one is made of."""

from .._util.lazy_exports import lazy_exports

# __init__.pyi lists the public names. A program loads only the formats and hosts that it uses.
__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)
