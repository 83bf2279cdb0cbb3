"""A model router: a small model sorts each question, and the right model answers it.

The models are simulated. To use the real ones, drop `transport=` and set the vendors' keys.
"""

import asyncio
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from stackllm import Anthropic, Client, Gemini, Handler, Provider, Request, Response
from stackllm.middleware import default_layers
from stackllm.testing import Simulator, answer, say


class Triage(BaseModel):
    difficulty: Literal["easy", "hard"]


@dataclass
class Router:
    """Sits in the `call` slot, so that all the turns of a tool loop stay with one model."""

    judge: Provider
    routes: dict[str, Provider]

    place = "call"
    max_calls = 2

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        question = f"How hard is this question?\n\n{request.messages[-1].text}"
        triage = Request(self.judge, question, config={"max_tokens": 50}, response_schema=Triage)
        verdict = await call_next(triage)
        response = await call_next(request.route(self.routes[verdict.parsed.difficulty]))
        return response.replace(earlier_tokens=verdict.total_tokens + response.earlier_tokens)


async def main() -> None:
    verdicts = Simulator(answer({"difficulty": "easy"}), answer({"difficulty": "hard"}))
    judge = Anthropic("claude-haiku-4-5", transport=verdicts)
    fast = Gemini("gemini-2.5-flash", transport=Simulator(say("Four.")))
    strong = Anthropic("claude-opus-4-6", transport=Simulator(say("Suppose there were a last...")))
    layers = default_layers().add(Router(judge, {"easy": fast, "hard": strong}))
    async with Client(strong, layers=layers, config={"max_tokens": 1024}) as client:
        for question in ("What is 2 + 2?", "Prove that the primes never end."):
            response = await client.complete(question)
            print(f"{question} -> {response.model}: {response.text}")


if __name__ == "__main__":
    asyncio.run(main())
