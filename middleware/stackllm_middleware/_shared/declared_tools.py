"""Whether a request offered the tool that a model has called."""

from stackllm import Request, ServerTool, ToolCall


def declares(request: Request, call: ToolCall) -> bool:
    """Also True if the request has a toolset, or tools in an extra, whose names we can't see."""
    return "tools" in request.config.extras or any(
        tool.name == call.name or (isinstance(tool, ServerTool) and "name" not in tool.definition)
        for tool in request.tools
    )
