from mypy import api

from tests.test_docs import ROOT, blocks


def test_the_code_of_getting_started_passes_strict_mypy():
    program = "".join(blocks(ROOT / "docs/getting-started.md", "python"))
    options = ["--strict", "--config-file=", "--disable-error-code=top-level-await"]
    report, _, status = api.run([*options, "-c", program])
    assert status == 0, report
