"""Python loads this in every process that a test starts, since conftest puts it on PYTHONPATH."""

import gc
import os

import loopback

loopback.install()
gc.set_threshold(50_000)  # most of such a process's life is imports, which leave little garbage

if os.environ.get("STACKLLM_TESTS_SIMULATE"):  # for the code in the docs
    from stackllm.providers._http import connection
    from stackllm.testing import Simulator, forever, improvise

    connection.pooled_transport = lambda: Simulator(forever(improvise))
