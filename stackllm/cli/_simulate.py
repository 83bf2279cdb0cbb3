"""`stackllm simulate`: a scripted model behind a local URL."""

import itertools
import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from ._inputs import read_text
from ._terminal import CommandError, tell, write

_VARIABLES = {"ANTHROPIC_BASE_URL": "", "OPENAI_BASE_URL": "/v1", "GOOGLE_GEMINI_BASE_URL": ""}


def simulate(
    steps: Annotated[
        list[str] | None, typer.Argument(metavar="STEP", help="Replies, in order.")
    ] = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A step on each line, before any STEP.")
    ] = None,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = 0,
) -> None:
    """Serve a simulated model on loopback.

    It speaks every wire format that stackllm does, takes any key, and runs until Ctrl-C. With no
    steps it makes up a reply to each call. With steps it plays one per call, then starts again:

    \b
      say TEXT            think TEXT
      call TOOL [JSON]    answer JSON
      refuse [TEXT]       fail STATUS [MESSAGE]
      disconnect

    A step that starts with + joins the turn before it:

    \b
      stackllm simulate 'fail 529' 'think Hm.' '+ say Hello.'
    """
    # Imported late: the testing kit would slow the start of every command.
    from ..testing import ReceivedCall, Simulator, Step, forever, improvise, serve
    from ._script import parse_script

    lines = read_text(script).split("\n") if script else []
    played = parse_script(
        [
            *((f"{script}, line {n}", line) for n, line in enumerate(lines, 1)),
            *((f"step {n}", step) for n, step in enumerate(steps or (), 1)),
        ]
    )
    if (script or steps) and not played:
        raise CommandError(f"{script or 'the script'} has no steps; write one, such as: say Hello.")
    turns = itertools.cycle(enumerate(played, 1))

    def reply(received: ReceivedCall) -> Step:
        number, step = next(turns) if played else (None, improvise(received))
        how = f"step {number} of {len(played)}" if played else "made up"
        tell(f"{received.vendor}:{received.model} {received.messages[-1].text[:60]!r} -> {how}", "")
        return step

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            url = stack.enter_context(serve(Simulator(forever(reply)), port))
        except OSError as error:
            why = os.strerror(error.errno) if error.errno else error
            raise CommandError(f"can't listen on port {port}: {why}; try another --port") from None
        tell(f"simulating at {url} until Ctrl-C. Any key and model will do.", "green")
        write("".join(f"export {name}={url}{path}\n" for name, path in _VARIABLES.items()))
        while True:
            time.sleep(3600)
