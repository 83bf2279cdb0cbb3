"""The `stackllm` command."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from .._records.errors import StackLLMError
from ._ask import ask
from ._bulk import bulk
from ._demo import demo
from ._ready import ready
from ._serve import serve, spend
from ._simulate import simulate
from ._terminal import CommandError, tell

__all__ = ["main"]

_app = typer.Typer(
    help="Call a model through stackllm's layers, serve them as a gateway, or simulate a model.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (ask, bulk, ready, serve, spend, demo, simulate):
    _app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"stackllm {version('stackllm')}")
        raise typer.Exit


@_app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. An error is one line on standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes more than most code pages hold
    try:
        return int(_app(arguments or ["--help"], "stackllm", standalone_mode=False) or 0)
    except (StackLLMError, CommandError, OSError) as error:
        tell(". ".join([f"error: {error}", *getattr(error, "__notes__", ())]), "red")
        return 1
    except Exception as error:
        # A usage error. Its class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "stackllm"
        tell(f"error: {error.format_message()} (see {command} --help)", "red")
        return 2
