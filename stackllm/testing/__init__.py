"""Test code that calls models, with no network and no vendor JSON."""

from ._cassette import Cassette, CassetteError
from ._clock import FakeClock
from ._contract import LayerContractError, check_layer
from ._simulator.improvise import improvise
from ._simulator.received import ReceivedCall
from ._simulator.script import ScriptError, forever
from ._simulator.simulator import Simulator, serve
from ._simulator.steps import (
    Step,
    answer,
    call,
    disconnect,
    fail,
    generate,
    refuse,
    say,
    stall,
    think,
)
from ._spans import capture_spans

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
    "generate",
    "improvise",
    "refuse",
    "say",
    "serve",
    "stall",
    "think",
]
