"""A coding agent: python examples/coding_agent.py FOLDER [TASK]

Type a line to steer it. Kill it whenever you like, and run it with no task to resume.
"""

import asyncio
import sys
import threading
from functools import partial
from pathlib import Path

from stackllm import Client, Tool, ToolError, UserMessage, dump_messages, load_messages
from stackllm.mcp import MCPServer
from stackllm.middleware import Compact, Cost, ToolLoop, default_layers

SESSION = ".agent.json"
CHECKS = Path(__file__).resolve().parent / "coding_agent_mcp" / "checks.py"


def inside(root: Path, path: str) -> Path:
    if not (file := (root / path).resolve()).is_relative_to(root):
        raise ToolError(f"{path} is outside the project.")
    return file


def read(path: str, *, root: Path) -> str:
    """Read a file, or list a folder."""
    if (file := inside(root, path)).is_dir():
        return "\n".join(sorted(entry.name for entry in file.iterdir()))
    return file.read_text("utf-8")


def write(path: str, text: str, *, root: Path) -> str:
    """Create or replace a file."""
    (file := inside(root, path)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    return f"Wrote {path}."


def build(root: Path, provider="anthropic:claude-opus-4-6", window=100_000) -> Client:
    async def save(new_messages, request):
        draft = root / f"{SESSION}.tmp"
        draft.write_text(dump_messages([*request.messages, *new_messages]), "utf-8")
        draft.replace(root / SESSION)  # atomic, so a kill never leaves half a file

    def agent(loop: ToolLoop) -> Client:
        layers = default_layers().add(loop).add(Compact(window, summarizer=provider)).add(Cost())
        return Client(provider, layers=layers, config={"max_tokens": 8000})

    reader = partial(read, root=root)
    tools = [
        reader,
        Tool.from_function(partial(write, root=root), timeout=30, sequential=True),
        MCPServer.stdio(sys.executable, CHECKS, cwd=root),
        agent(ToolLoop([reader], 30)).as_tool("explore", "Answer a question about the code."),
    ]
    return agent(ToolLoop(tools, max_turns=200, on_turn=save))


def history(root: Path, task: str = "") -> list:
    saved = load_messages((root / SESSION).read_bytes()) if (root / SESSION).exists() else []
    return [*saved, UserMessage(content=task)] if task else saved


def steer(stream) -> None:
    for line in filter(str.strip, sys.stdin):
        stream.send(line)


async def main(folder: str, task: str = "") -> None:
    messages = history(root := Path(folder).resolve(), task)
    if not messages or messages[-1].role == "assistant":
        sys.exit("There is nothing to resume; give a task.")
    async with build(root) as agent, agent.stream(messages) as stream:
        threading.Thread(target=steer, args=[stream], daemon=True).start()
        async for event in stream:
            if event.type == "text_delta":
                print(event.text, end="", flush=True)
            elif event.type == "tool_call_start":
                print(f"\n[{event.name}]")
    print(f"\nCost: ${stream.total_cost}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3])) if sys.argv[1:] else print(__doc__)
