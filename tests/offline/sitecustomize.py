"""Python loads this in every process that a test starts, since conftest puts it on PYTHONPATH."""

import os

import loopback

loopback.install()

if os.environ.get("STACKLLM_TESTS_SIMULATE"):  # for the code in the docs
    from stackllm.providers._http import connection
    from stackllm.testing import Simulator, forever, improvise

    connection.pooled_transport = lambda: Simulator(forever(improvise))
