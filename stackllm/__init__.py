"""An LLM client built as a middleware stack. The layers are in `stackllm.middleware`."""

from importlib import import_module as _import_module

from . import providers as providers
from ._records import dict_reader as _dict_reader
from ._records.pickling import name_records as _name_records
from ._util.lazy_exports import lazy_exports as _lazy_exports

__version__ = "0.3.0"  # a literal, since reading the metadata would slow every import

# __init__.pyi lists the public names. Each is imported at its first use.
__getattr__, __dir__, __all__ = _lazy_exports(__name__, __file__)
_name_records(__name__, __all__)
_dict_reader.load = lambda: _import_module(".formats._dicts", __name__)
