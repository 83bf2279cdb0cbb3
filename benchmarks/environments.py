"""An environment for each package, so that none pays for another's dependencies."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from .processes import ENVIRONMENT, ROOT

_REQUIREMENTS = {
    "stackllm": f"{ROOT}[fast,cost]",
    "anthropic": "anthropic[aiohttp]",
    "pydantic-ai-slim": "pydantic-ai-slim[anthropic]",
    "any-llm-sdk": "any-llm-sdk[anthropic]",
    "litellm": "litellm",
}


class Environments:
    def __init__(self, folder: Path) -> None:
        """Peers that `folder` has already are kept. stackllm is always installed afresh."""
        if not shutil.which("uv"):
            raise SystemExit("the benchmarks install their peers with uv; run: pip install uv")
        self._folder = folder
        # Run from a copy, or the checkout would shadow the installed, compiled stackllm.
        shutil.copytree(ROOT / "benchmarks", folder / "benchmarks", dirs_exist_ok=True)
        for package, requirement in _REQUIREMENTS.items():
            home = folder / f"env-{package}"
            if not home.exists():
                subprocess.run(["uv", "venv", "-q", "--python", sys.executable, home], check=True)
            install = ["uv", "pip", "install", "-q", "--compile-bytecode", "--python", home]
            wanted = ["--reinstall-package=stackllm", requirement, "opentelemetry-sdk"]
            subprocess.run([*install, *wanted], cwd=folder, check=True)

    def measure(self, package: str, *arguments: object) -> Any:
        """What `benchmarks.measure` prints in a new process of `package`'s environment."""
        python = self._folder / f"env-{package}" / "bin" / "python"
        done = subprocess.run(
            [python, "-m", "benchmarks.measure", *map(str, arguments)],
            cwd=self._folder,
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode:
            raise SystemExit(f"measuring {arguments} failed:\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1])

    def versions(self) -> dict[str, str]:
        return {package: self.measure(package, "version", package) for package in _REQUIREMENTS}
