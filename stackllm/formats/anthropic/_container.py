"""Returning a code-execution container's id to the service, while code in it is still running."""

from collections.abc import Mapping, Sequence

from ..._records.messages import AssistantMessage, Message
from ..._util.json import Json
from .._mapping.reading import label


def container_extras(body: Json) -> Json:
    """The extras of a reply's turn. They hold the id, so that a stored conversation has it too."""
    container = body.get("container")
    container_id = label(container.get("id")) if isinstance(container, dict) else None
    return {"container": container_id} if container_id else {}


def container_field(messages: Sequence[Message], given: object) -> Json:
    """The request's `container` if the latest turn needs one, given the caller's own setting.

    A finished turn's container isn't sent: it may have expired, and the service would refuse it.
    """
    turns = (message for message in reversed(messages) if message.role == "assistant")
    latest = next(turns, None)
    if latest is None or not (latest is messages[-1] or _code_awaits_results(latest)):
        return {}
    # Only the reply that opened the container is sure to name it.
    ids = (turn.extras.get("container") for turn in (latest, *turns))
    container_id = next(filter(None, ids), None)
    if container_id is None:
        return {}
    if isinstance(given, Mapping):  # it lists skills, and may name a container too
        return {"container": {**given, "id": given.get("id") or container_id}}
    return {"container": given or container_id}


def _code_awaits_results(turn: AssistantMessage) -> bool:
    callers = (call.extras.get("caller") for call in turn.tool_calls)
    return any(isinstance(caller, dict) and caller.get("type") != "direct" for caller in callers)
