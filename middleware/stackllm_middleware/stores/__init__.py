"""Where limits, budgets and cached replies are kept."""

from ._memory import MemoryStore
from ._protocol import Entry, Shortfall, Store, Ticket
from ._redis import RedisStore
from ._sqlite import SQLiteStore

__all__ = [
    "Entry",
    "MemoryStore",
    "RedisStore",
    "SQLiteStore",
    "Shortfall",
    "Store",
    "Ticket",
    "open_store",
]


def open_store(store: Store | str) -> Store:
    """The store that a URL names, or the object itself. Nothing connects until it is used."""
    if not isinstance(store, str):
        if isinstance(store, Store) and not isinstance(store, type):
            return store
        raise TypeError(
            "store must be a URL, or an object with the methods of stackllm.middleware.Store such "
            f"as SQLiteStore(path), not {type(store).__name__}"
        )
    url = store.strip()
    if url.startswith("sqlite:///"):
        return SQLiteStore(url.removeprefix("sqlite:///"))
    if url.startswith(("redis://", "rediss://", "unix://")):
        return RedisStore(url)
    # The URL isn't quoted, since it may hold a password.
    raise ValueError("a store's URL starts with sqlite:///, redis://, rediss:// or unix://")
