"""`stackllm demo`: a tool loop, printed as it happens."""

import asyncio
import json
from typing import Annotated

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from .._client.client import Client
from .._records.events import Event
from ..middleware import ToolLoop, default_layers
from ..providers import Anthropic, Provider
from ._options import FORMS, BaseUrl, provider_for
from ._terminal import console, visible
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


_SPEAKERS = {
    "user": "bold",
    "thinking": "dim italic",
    "assistant": "green",
    "tool call": "magenta",
    "result": "magenta",
}
_MARGIN = max(map(len, _SPEAKERS)) + 2


class Transcript:
    """Prints a word at a time, wrapped beside the speakers' names. `show` is a call's sink."""

    def __init__(self, screen: Console) -> None:
        self._screen = screen
        self._speaker: str | None = None
        self._word = ""
        self._column = 0

    def show(self, event: Event) -> None:
        if event.type == "thinking_delta":
            self.say("thinking", event.text)
        elif event.type == "text_delta":
            self.say("assistant", event.text)
        elif event.type == "tool_call_end":
            arguments = json.dumps(event.call.arguments, ensure_ascii=False)
            self.say("tool call", f"{event.call.name} {arguments}")
            self.end_line()
        elif event.type == "tool_result":
            self.say("result", event.result.text)
            self.end_line()

    def say(self, speaker: str, text: str) -> None:
        if speaker != self._speaker:
            self.end_line()
            self._speaker, self._column = speaker, _MARGIN
            self._print(speaker.ljust(_MARGIN), _SPEAKERS[speaker])
        for character in visible(text):
            if character.isspace():
                self._end_word()
            else:
                self._word += character
            if character == "\n":
                self._new_line()

    def end_line(self) -> None:
        if self._speaker:
            self._end_word()
            self._print("\n")
        self._speaker = None

    def _end_word(self) -> None:
        word, self._word = self._word, ""
        if word and self._column > _MARGIN:
            if self._column + 1 + cell_len(word) > self._screen.width:
                self._new_line()
            else:
                word = " " + word
        self._print(word, _SPEAKERS["thinking"] if self._speaker == "thinking" else "")
        self._column += cell_len(word)

    def _new_line(self) -> None:
        self._print("\n" + " " * _MARGIN)
        self._column = _MARGIN

    def _print(self, text: str, style: str = "") -> None:
        self._screen.print(Text(text, style), end="", soft_wrap=True)
