"""stackllm's built-in layers. Import them from `stackllm.middleware`."""

import lazy_loader

# __init__.pyi lists the public names. A program loads only the layers that it uses.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
