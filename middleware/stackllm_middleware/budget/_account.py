"""One tenant's meters under a budget."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._accounting.ledger import Ledger
from ..stores import MemoryStore


def running_meter(meter: str) -> str:
    """The meter on which a shared store keeps a leased copy of each reservation on `meter`.

    The reservation itself never lapses, because the vendor bills a call whose process was killed.
    Its copy does, which tells a dead call, whose reservation is spent, from a running one.
    """
    return f"running:{meter}"


def is_money(meter: str) -> bool:
    return meter.startswith("budget:usd:")


class Account(NamedTuple):
    ledger: Ledger
    tenant: str
    caps: Mapping[str, int]
    """By unit: `tokens`, and `usd` in nanodollars."""
    period: float | None

    def current(self, at: float | None = None) -> tuple[dict[str, int], float]:
        """The cap on each meter of the period that holds `at`, or now, and when it ends."""
        name, ends = "ever", math.inf
        if self.period is not None:
            number = int((self.ledger.now() if at is None else at) // self.period)
            name, ends = f"{self.period:.15g}x{number}", (number + 1) * self.period
        return {f"budget:{unit}:{name}:{self.tenant}": cap for unit, cap in self.caps.items()}, ends

    async def spent(self, meters: Collection[str]) -> list[int]:
        """Each meter's sum, less the reservations of the calls that are still running."""
        store = self.ledger.store
        if isinstance(store, MemoryStore):
            return [store._settled(meter, self.ledger.now()) for meter in meters]
        used = await self.ledger.used([*meters, *map(running_meter, meters)])
        return [max(0, used[meter] - used[running_meter(meter)]) for meter in meters]
