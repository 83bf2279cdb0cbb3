"""Settings that Claude refuses, apart from those that concern its thinking."""

from collections.abc import Sequence

from ...._records.errors import InvalidRequestError
from ...._records.request import Request
from .models import claude_model


def check_settings(request: Request) -> None:
    config, model = request.config, claude_model(request.provider.model)
    if model is None:  # other models behind the same format have no such rules
        return
    if any(not stop.strip() for stop in config.stop_sequences or ()):
        raise InvalidRequestError(
            "stop_sequences has an entry that is only white space, which Claude refuses; remove it"
        )


def check_cache_order(model: str, ttls: Sequence[object]) -> None:
    """`ttls` has each cache hint's lifetime, in the order of tools, system and messages."""
    hour_long = [ttl == "1h" for ttl in ttls]
    if hour_long != sorted(hour_long, reverse=True) and claude_model(model):
        raise InvalidRequestError(
            "a '1h' cache hint comes after a shorter one, which Claude refuses; make the earlier "
            "hints '1h' too (the order is tools, system, messages, prompt_cache)"
        )
