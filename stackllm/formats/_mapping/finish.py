"""Deciding a reply's finish reason from what the reply holds."""

from ..._records.response import FinishReason, Response

MALFORMED_CALL = (
    "Your last tool call was malformed, so nothing was run. Make the call again, with the name of "
    "a declared tool and with arguments that are valid JSON and match its schema."
)
"""`Response.problem` for a service that withholds a botched call, and only names the reason."""


def finish_by_content(response: Response) -> FinishReason:
    """`tool_calls` if a reply that ended normally has calls, and `stop` if it has none.

    Servers give the wrong one of the two in both directions. Any other reason stands.
    """
    if response.finish_reason not in ("stop", "tool_calls"):
        return response.finish_reason
    calls = response.message.tool_calls
    if any(call.arguments is None and call.problem is None for call in calls):
        return "error"  # it was cut off, whatever the server says
    return "tool_calls" if calls else "stop"
