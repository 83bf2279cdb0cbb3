"""Whether a request offered the tool that a model has called."""

from stackllm import Request, ServerTool, ToolCall


def declares(request: Request, call: ToolCall) -> bool:
    """True too if it may have: only the vendor knows the names in a toolset, or in an extra."""
    return "tools" in request.config.extras or any(
        tool.name == call.name or (isinstance(tool, ServerTool) and "name" not in tool.definition)
        for tool in request.tools
    )
