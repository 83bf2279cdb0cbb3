"""No test can reach a hosted API: vendor variables are cleared, and only loopback connects."""

import os
from pathlib import Path

from hypothesis import HealthCheck, settings

from tests.offline import loopback

for name in list(os.environ):
    vendors = name.startswith(("ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_", "OTEL_"))
    if vendors or name.lower().endswith("_proxy"):
        del os.environ[name]

loopback.install()
os.environ["PYTHONPATH"] = str(Path(loopback.__file__).parent)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
