"""Compose a stack: a layer of your own, a tool loop, a deadline and a backup vendor.

Both vendors are simulated, and Anthropic goes down in mid-conversation. To use the real ones, drop
`transport=` and set ANTHROPIC_API_KEY and OPENAI_API_KEY.
"""

import asyncio

from stackllm import Anthropic, Client, Handler, OpenAI, Request, Response
from stackllm.middleware import Fallback, Retry, Timeout, ToolLoop, default_layers
from stackllm.testing import Simulator, call, fail, forever, say, think


def deploy_status(deploy_id: str) -> str:
    """Say whether a deployment succeeded."""
    return f"{deploy_id} failed at the migrate stage"


async def audit(request: Request, call_next: Handler) -> Response:
    response = await call_next(request)
    print(f"audit: {response.provider} used {response.tokens.total} tokens")
    return response


async def main() -> None:
    looks_it_up = think("I should check.") + call("deploy_status", deploy_id="dpl_8f21")
    claude = Anthropic("claude-opus-4-6", transport=Simulator(looks_it_up, forever(fail(529))))
    gpt = OpenAI("gpt-6-sol", transport=Simulator(say("No: it failed at the migrate stage.")))
    layers = (
        default_layers()
        .add(audit)
        .add(ToolLoop([deploy_status]))
        .add(Fallback(gpt))
        .add(Timeout(60))
        .replace(Retry(max_attempts=2))
    )
    async with Client(claude, layers=layers, config={"max_tokens": 1024}) as client:
        print(client.explain(), end="\n\n")
        response = await client.complete("Did dpl_8f21 go out?")
    print(response.text)


if __name__ == "__main__":
    asyncio.run(main())
