"""The examples and the manual's code run against simulated vendors, and the manual is complete."""

import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.amounts import slow
from tests.media_samples import MP4, WAV, saved
from tests.test_public_api import MODULES

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *sorted(ROOT.glob("docs/*/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
UNUSED_PLUGINS = [
    f"-pno:{name}" for name in ("cacheprovider", "hypothesispytest", "respx", "anyio")
]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-n0", "-oasyncio_mode=auto", *UNUSED_PLUGINS]
WITH_TOP_LEVEL_AWAIT = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (pending := eval(code, globals())) is not None:
    asyncio.run(pending)
"""


def blocks(page, language):
    """Each block's code, padded to its own line number so that tracebacks point right."""
    text = page.read_text("utf-8")
    for match in re.finditer(rf"^```{language}\n(.*?)^```$", text, re.M | re.S):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


def is_a_test(code):
    return re.search(r"^(async )?def test_", code, re.M) is not None


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", "").splitlines()
    ours = r"(^|\| )(uv run )?stackllm "
    return [line.replace("uv run ", "") for line in lines if re.search(ours, line)]


def each_page(having):
    return pytest.mark.parametrize("page", [*filter(having, PAGES)], ids=lambda page: page.name)


@pytest.fixture
def options(tmp_path):
    saved(tmp_path, "call.wav", WAV)
    saved(tmp_path, "lecture.mp4", MP4)
    keys = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"], "simulated")
    keys |= {"SEARCH_KEY": "the-search-teams-key", "SUPPORT_KEY": "the-support-teams-key"}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, **keys, "PATH": path, "STACKLLM_TESTS_SIMULATE": "1"}
    return {"cwd": tmp_path, "env": environment, "text": True, "stderr": subprocess.STDOUT}


def run(arguments, options, given=""):
    done = subprocess.run(arguments, input=given, stdout=subprocess.PIPE, **options)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@slow
def test_example_runs(example, options):
    del options["env"]["STACKLLM_TESTS_SIMULATE"]
    if "redis" in example.read_text("utf-8") and not (
        shutil.which("redis-server") or os.getenv("CI")
    ):
        pytest.skip("needs redis-server")
    run([*(PYTEST if example.name.startswith("test_") else [sys.executable]), example], options)


@each_page(lambda page: not all(map(is_a_test, blocks(page, "python"))))
def test_python_blocks_run_in_order(page, options):
    lines = []
    for code in blocks(page, "python"):
        if not is_a_test(code):
            lines += code.splitlines()[len(lines) :]
    run([sys.executable, "-c", WITH_TOP_LEVEL_AWAIT, page], options, "\n".join(lines))


@each_page(lambda page: any(map(is_a_test, blocks(page, "python"))))
def test_blocks_that_are_tests_pass(page, options):
    del options["env"]["STACKLLM_TESTS_SIMULATE"]
    for number, code in enumerate(filter(is_a_test, blocks(page, "python"))):
        (options["cwd"] / f"test_block_{number}.py").write_text(code, "utf-8")
    run(PYTEST, options)


@each_page(commands)
def test_commands_run(page, options):
    for command in commands(page):
        if not command.startswith("stackllm simulate"):
            run(["bash", "-o", "pipefail", "-c", command], options)
            continue
        arguments = ["bash", "-c", f"exec {command}"]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, **options) as server:
            try:
                assert any("http://127.0.0.1" in line for line in server.stdout), command
            finally:
                server.send_signal(signal.SIGTERM)


@each_page(Path.exists)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]


@pytest.mark.parametrize("module", [f"stackllm{suffix}" for suffix in MODULES])
def test_the_manual_shows_every_public_name(module):
    """As code, since a name such as `Output` or `call` is also an ordinary word."""
    manual = "".join(page.read_text("utf-8") for page in MANUAL)
    code = " ".join(re.findall(r"^```.*?^```$|`[^`]+`", manual, re.M | re.S))
    assert set(importlib.import_module(module).__all__) - set(re.findall(r"\w+", code)) == set()


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*\.md)", (ROOT / "README.md").read_text("utf-8"))
    assert {ROOT / target for target in linked} == set(ROOT.glob("docs/**/*.md"))
