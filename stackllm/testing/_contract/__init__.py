"""The contract that every layer keeps, as a test."""

import asyncio
from collections.abc import Callable, Collection

from ..._chain import Layer, name_of
from ..._stack import check_layers
from ...providers import Anthropic, Provider
from ._rig import BrokenRuleError, Rig
from ._rules import RULES, Rule

__all__ = ["LayerContractError", "check_layer"]


class LayerContractError(AssertionError):
    """`broken` maps each rule that the layer broke to what was seen."""

    def __init__(self, name: str, broken: dict[str, str]) -> None:
        super().__init__(name, broken)
        self.broken = broken

    def __str__(self) -> str:
        lines = [f"- {rule}: {seen}" for rule, seen in self.broken.items()]
        return "\n".join([f"{self.args[0]} breaks the layer contract:", *lines])


async def check_layer(
    factory: Callable[[], Layer],
    *,
    provider: Provider | None = None,
    skip: Collection[str] = (),
    timeout: float = 10.0,
) -> None:
    """Raise `LayerContractError` unless the layers that `factory()` makes keep every rule.

    `factory` must return a new layer each time, with limits that allow 50 quick calls. Calls are
    addressed to `provider` but always end at a simulator. `skip` names rules that the layer breaks
    by design, and `timeout` is the seconds after which one rule's check counts as hung.
    """
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(skipped - RULES.keys()):
        raise ValueError(f"there is no rule {unknown[0]!r}; the rules are {', '.join(RULES)}")
    name = await _checked_name(factory)
    broken: dict[str, str] = {}
    crash: BaseException | None = None
    for rule, check in RULES.items():
        if rule in skipped:
            continue
        error = await _run(check, Rig(factory, provider or Anthropic("claude-opus-4-6")), timeout)
        if isinstance(error, BrokenRuleError):
            broken[rule] = str(error)
        elif error is not None:
            broken[rule], crash = f"it raised {error!r}", crash or error
        if rule == "response" and broken:
            break  # every other rule would fail for the same reason
    if broken:
        raise LayerContractError(name, broken) from crash


async def _checked_name(factory: Callable[[], Layer]) -> str:
    try:
        layer = factory()
    except TypeError as error:
        raise TypeError(
            "check_layer takes a function of no arguments that makes a layer: "
            f"check_layer(lambda: my_layer). Calling this one gave: {error}"
        ) from error
    check_layers([layer])
    if hasattr(layer, "aclose"):
        await layer.aclose()
    return name_of(layer)


async def _run(check: Rule, rig: Rig, timeout: float) -> BaseException | None:
    # Not asyncio.timeout, which a layer that swallows cancellation would defeat.
    running = rig.start(check(rig))
    try:
        await asyncio.wait([running], timeout=timeout)
        if not running.done():
            return BrokenRuleError(f"{rig.doing} didn't end within {timeout:g} s")
        return asyncio.CancelledError() if running.cancelled() else running.exception()
    finally:
        await rig.aclose(timeout)
