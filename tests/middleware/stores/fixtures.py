"""Fixtures that run a test on every store."""

import pytest

from stackllm.middleware import MemoryStore
from stackllm_middleware.stores import open_store

pytest_plugins = ["tests.middleware.stores.redis_server"]


def _url(request):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite:///{request.getfixturevalue('tmp_path')}/store.db"


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request):
    return _url(request)


@pytest.fixture(params=["memory", "sqlite", "redis"])
def unopened_store(request):
    return MemoryStore() if request.param == "memory" else open_store(_url(request))


@pytest.fixture
async def any_store(unopened_store):
    yield unopened_store
    await unopened_store.aclose()
