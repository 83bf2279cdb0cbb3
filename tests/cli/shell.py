"""Running the command, and text that a terminal or rich would like to obey."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

HOSTILE = "[red]a[/] [/oops] :smile: \x1b[2J\x1b]0;title\x07\x9b31m\x08\rb"
SHOWN = r"[red]a[/] [/oops] :smile: \x1b[2J\x1b]0;title\x07\x9b31m\x08b"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error_line(self):
        [line] = self.err.splitlines()
        assert self.status != 0
        assert line.startswith("stackllm: error: ")
        assert line.isprintable()
        return line

    @property
    def plain_err(self):
        return re.sub(r"\x1b\[[\d;]*m", "", self.err)


@contextmanager
def started(*arguments, **options):
    defaults = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        # A test run in a shell's background has SIGINT ignored, and a child would inherit that.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    command = [sys.executable, "-m", "stackllm", *map(str, arguments)]
    with subprocess.Popen(command, **defaults | options) as process:
        try:
            yield process
        finally:
            process.kill()
