"""Letting a burst of calls out in groups."""

import asyncio
from collections import deque

GROUP = 16
"""The fewest calls that a turn lets through."""


class Turnstile:
    """Spreads the calls that start in one turn of the loop over the next few turns, in order.

    Sending takes several turns. In step, no call of a burst would leave until all were ready, and
    all the replies would then wait to be read together. Each turn lets a fifth of the line
    through, so this bounds no rate, and a line of 5,000 is gone in 25 turns.
    """

    def __init__(self) -> None:
        self._line: deque[asyncio.Future[None]] = deque()

    def wait(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if not self._line:
            loop.call_soon(self._admit)
        self._line.append(turn := loop.create_future())
        return turn

    def _admit(self) -> None:
        line = self._line
        for _ in range(min(len(line), max(GROUP, len(line) // 5))):
            if not (turn := line.popleft()).cancelled():
                turn.set_result(None)
        if line:
            asyncio.get_running_loop().call_soon(self._admit)
