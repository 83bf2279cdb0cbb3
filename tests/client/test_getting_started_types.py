from textwrap import indent

from mypy import api

from tests.amounts import slow
from tests.test_docs import ROOT, blocks


@slow
def test_the_code_of_getting_started_passes_strict_mypy():
    code = "".join(map(str.lstrip, blocks(ROOT / "docs/getting-started.md", "python")))
    program = "async def main() -> None:\n" + indent(code, "    ")
    report, _, status = api.run([f"--config-file={ROOT}/tests/mypy.ini", "-c", program])
    assert status == 0, report
