"""Test code that calls models, with no network and no vendor JSON."""

from ._cassette import Cassette, CassetteError
from ._clock import FakeClock
from ._contract import LayerContractError, check_layer
from ._improvise import improvise
from ._received import ReceivedCall
from ._script import ScriptError, forever
from ._serve import serve
from ._simulator import Simulator
from ._spans import capture_spans
from ._steps import Step, answer, call, disconnect, fail, refuse, say, stall, think

__all__ = [
    "Cassette",
    "CassetteError",
    "FakeClock",
    "LayerContractError",
    "ReceivedCall",
    "ScriptError",
    "Simulator",
    "Step",
    "answer",
    "call",
    "capture_spans",
    "check_layer",
    "disconnect",
    "fail",
    "forever",
    "improvise",
    "refuse",
    "say",
    "serve",
    "stall",
    "think",
]
