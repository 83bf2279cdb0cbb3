"""No test can reach a hosted API: vendor variables are cleared, and only loopback connects."""

import gc
import os
from pathlib import Path

import loopback
import pytest
import trustme
from hypothesis import HealthCheck, settings

from tests.amounts import amount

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
gc.set_threshold(50_000)  # importing the SDKs makes many objects and little garbage

settings.register_profile(
    "seeded",
    max_examples=amount(in_ci=100, otherwise=15),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_trusted_certificate(tmp_path_factory):
    """Each SSL context would otherwise parse every public CA, which takes up to 100 ms."""
    bundle = tmp_path_factory.mktemp("trust") / "ca.pem"
    trustme.CA().cert_pem.write_to_path(bundle)
    os.environ["SSL_CERT_FILE"] = str(bundle)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keep the collector from walking the imported SDKs and the collected tests again and again."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a timeout or a lease to run out."""
    workers = yield
    return workers if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ else workers + 1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape lone surrogates in captured logs: xdist's worker crashes when it sends one."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report
