import asyncio
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from .._client.client import Client
from ..middleware import ToolLoop, default_layers
from ..providers import Anthropic, Provider
from ._models import FORMS, BaseUrl, provider_for
from ._terminal import console, visible
from ._transcript import Transcript
from ._waterfall import traced

QUESTION = "What is the weather in Paris?"


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    await asyncio.sleep(0.1)
    return "18 degrees Celsius and sunny"


def demo(
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="VENDOR:NAME", help=f"A real model: {FORMS}."),
    ] = None,
    base_url: BaseUrl = None,
) -> None:
    """Run a streamed tool loop and draw its spans.

    Without --model it talks to a simulator, reads no key and uses no network.
    """
    if model is None:
        if base_url:
            raise typer.BadParameter("it needs --model too", param_hint="--base-url")
        return run_simulated(console())
    provider = provider_for(model, base_url)
    # A small local model needs temperature 0 to be reliable, and hosted reasoning models refuse it.
    config = {"max_tokens": 2048, "temperature": 0 if base_url else None}
    heading = f"{model} at {provider.base_url}. The tool's weather is made up."
    return _run(provider.replace(config=config), heading, console())


def run_simulated(screen: Console) -> None:
    from ..testing import Simulator, call, fail, say, think  # late: only two commands need it

    turns = (
        think("I need today's weather, and a tool has it.") + call("get_weather", city="Paris"),
        say("It is 18 degrees Celsius and sunny in Paris."),
    )
    script = Simulator(
        fail(529, retry_after=0.25).delayed(0.1),
        *(turn.delayed(0.15, between=0.025) for turn in turns),
    )
    provider = Anthropic(
        "simulated",
        api_key="",
        base_url="http://simulator.invalid",
        transport=script,
        config={"max_tokens": 2048, "reasoning": 1024},
    )
    _run(
        provider, "A simulated Anthropic endpoint, overloaded at first. No key, no network.", screen
    )


def _run(provider: Provider, heading: str, screen: Console) -> None:
    screen.print(Text(visible(heading), "dim"), end="\n\n")
    transcript = Transcript(screen)

    async def converse(client: Client) -> None:
        async with client:
            await client.complete(QUESTION, on_event=transcript.show)

    with traced(screen) as tracer_provider:
        layers = default_layers(tracer_provider=tracer_provider).add(ToolLoop([get_weather]))
        transcript.say("user", QUESTION)
        transcript.end_line()
        try:
            asyncio.run(converse(Client(provider, layers=layers)))
        finally:
            transcript.end_line()
