"""Child processes that see none of the caller's keys, proxies or telemetry settings."""

import contextlib
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {
    "PATH": os.environ.get("PATH", ""),
    # Without these, litellm downloads its price list and its list of beta headers.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}


@contextlib.contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[str]]:
    """A process that is killed at the end of the block."""
    with subprocess.Popen(
        [*map(str, command)], cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def first_line(process: subprocess.Popen[str]) -> str:
    if not (line := process.stdout.readline().strip() if process.stdout else ""):
        raise RuntimeError(f"{process.args!r} ended before it was ready")
    return line


@contextlib.contextmanager
def serving(module: str, *arguments: object) -> Iterator[str]:
    """The URL of one of our loopback servers."""
    allow_many_sockets()
    with running(sys.executable, "-m", module, *arguments) as server:
        yield f"http://127.0.0.1:{first_line(server)}"


def peak_mib() -> float:
    """This process's peak resident memory so far. macOS counts it in bytes, and Linux in KiB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4096:
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096 if hard < 0 else min(4096, hard), hard))
