"""The parts of `formats` that are public, for writing a format of your own."""

from .._records.capabilities import Capabilities as Capabilities
from ..formats._codec import Assembler as Assembler
from ..formats._codec import Codec as Codec
from ..formats._failure import Failure as Failure
from ..formats._mapping.dialect import Dialect as Dialect
from ..formats._mapping.extras import merge_extras as merge_extras
from ..formats._mapping.history import history as history
from ..formats._mapping.reading import counter as counter
from ..formats._mapping.reading import mint_id as mint_id
from ..formats._mapping.reading import read_arguments as read_arguments
from ..formats._quirks import Quirks as Quirks
