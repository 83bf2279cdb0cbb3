"""An LLM client built as a middleware stack. The layers are in `stackllm.middleware`."""

from . import providers as providers
from ._records.pickling import name_records as _name_records
from ._util.lazy_exports import lazy_exports as _lazy_exports

# __init__.pyi lists the public names. Each is imported at its first use.
__getattr__, __dir__, __all__ = _lazy_exports(__name__, __file__)
_name_records(__name__, __all__)
