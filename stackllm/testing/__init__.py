"""Test code that calls models, with no network and no vendor JSON."""

from ._clock import FakeClock
from ._improvise import improvise
from ._received import ReceivedCall
from ._script import ScriptError, forever
from ._simulator import Simulator
from ._steps import Step, answer, call, disconnect, fail, refuse, say, stall, think

__all__ = [
    "FakeClock",
    "ReceivedCall",
    "ScriptError",
    "Simulator",
    "Step",
    "answer",
    "call",
    "disconnect",
    "fail",
    "forever",
    "improvise",
    "refuse",
    "say",
    "stall",
    "think",
]
