"""What every client is asked to do. Peers' environments import this, so it needs no package."""

from dataclasses import dataclass
from typing import Any, NamedTuple

MODEL = "claude-sonnet-4-5"
KEY = "benchmark"
MAX_TOKENS = 256
QUESTION = "Which deployments failed today?"
PARAMETERS = {
    "type": "object",
    "properties": {
        "service": {"type": "string", "description": "The service's name."},
        "lines": {"type": "integer", "minimum": 1},
        "level": {"type": "string", "enum": ["info", "error"]},
    },
    "required": ["service"],
}


class Turn(NamedTuple):
    """A tool call and its result: two messages."""

    id: str
    tool: str
    arguments: dict[str, Any]
    result: str
    remark: str = "Let me look."


@dataclass(frozen=True)
class Workload:
    turns: int = 0
    deltas: int = 0
    """Above 0, the reply is streamed."""
    piece: int = 5
    """Characters in each delta, or in the buffered reply."""
    concurrency: int = 1
    delay_ms: int = 0
    dicts: bool = False
    """The history and tools are plain dicts, even for a client that has types of its own."""
    production: bool = False
    """A client that has telemetry, limits and fallbacks runs with them."""

    @property
    def path(self) -> str:
        """Added to the base URL, it tells the server how to reply."""
        return f"/{self.deltas}/{self.piece}/{self.delay_ms}"

    @property
    def reply_length(self) -> int:
        return max(1, self.deltas) * self.piece

    @property
    def tools(self) -> dict[str, str]:
        """Descriptions by name."""
        count = 20 if self.turns else 0
        return {f"logs_{n}": f"Read the latest log lines of cluster {n}." for n in range(count)}

    @property
    def history(self) -> list[Turn]:
        return [
            Turn(
                f"toolu_{n}", f"logs_{n % 20}", {"service": f"s{n}", "lines": 9}, f"ok {n:06} " * 60
            )
            for n in range(self.turns)
        ]


WORKLOADS = {
    "short": Workload(),
    "history": Workload(turns=100),
    "dicts": Workload(turns=100, dicts=True),
    "stream": Workload(deltas=1000),
    "fan-out": Workload(concurrency=500, delay_ms=200),
    "production": Workload(production=True),
    "traced": Workload(deltas=1000, production=True),
}
