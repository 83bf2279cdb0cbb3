"""No test can reach a hosted API: vendor variables are cleared, and only loopback connects."""

import gc
import os
from pathlib import Path

import loopback
import pytest
from hypothesis import HealthCheck, settings

collect_ignore = ["frameworks"]  # they need packages of their own, and run when named

SERVICES = ("ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_", "AWS_", "AZURE_", "CLOUD_ML_", "OTEL_")

for name in list(os.environ):
    if name.startswith(SERVICES) or name.lower().endswith(("_proxy", "_api_key")):
        del os.environ[name]
# The clouds' default credential chains would otherwise look for a metadata server.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}

loopback.install()
os.environ["PYTHONPATH"] = str(Path(loopback.__file__).parent)
# Many tests start an interpreter, and each would otherwise compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Collect less often: each full collection walks the imported SDKs and every collected test.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape lone surrogates in captured logs: xdist's worker crashes when it sends one."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report
