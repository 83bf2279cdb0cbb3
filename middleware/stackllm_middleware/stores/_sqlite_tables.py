"""The SQLite store's tables, and its operations on them. Each runs inside one transaction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from ._protocol import REPEAT_SECONDS, Entry, Shortfall, Ticket, room_at

if TYPE_CHECKING:
    from sqlite3 import Connection

# The version is in the names, so that releases, and an application's own tables, can share a file.
# Besides "open" and "settled", a row's kind may be "waiting" or, for a spent entry's id, "counted".
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS stackllm_v1_entries (
    meter TEXT NOT NULL, id TEXT NOT NULL, amount INTEGER NOT NULL, expires REAL NOT NULL,
    kind TEXT NOT NULL, since REAL, PRIMARY KEY (meter, id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS stackllm_v1_sums ON stackllm_v1_entries (meter, kind, expires, amount);
CREATE INDEX IF NOT EXISTS stackllm_v1_entries_expiry ON stackllm_v1_entries (expires);
CREATE TABLE IF NOT EXISTS stackllm_v1_values (
    key TEXT PRIMARY KEY, value BLOB NOT NULL, expires REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS stackllm_v1_values_expiry ON stackllm_v1_values (expires);
"""
_PRUNE = "DELETE FROM stackllm_v1_entries WHERE expires <= ?"
_REPLACE = "REPLACE INTO stackllm_v1_entries VALUES (?, ?, ?, ?, ?, ?)"
_DELETE = "DELETE FROM stackllm_v1_entries WHERE meter = ? AND id = ?"
_KIND = "SELECT kind FROM stackllm_v1_entries WHERE meter = ? AND id = ?"
_SUM = "SELECT coalesce(sum(amount), 0) FROM stackllm_v1_entries WHERE meter = ? AND kind = ?"
_SETTLED = """
SELECT expires, amount FROM stackllm_v1_entries
WHERE meter = ? AND kind = 'settled' ORDER BY expires
"""
_SPEND = """
INSERT INTO stackllm_v1_entries VALUES (?, 'spent', ?, ?, 'settled', NULL)
ON CONFLICT (meter, id) DO UPDATE SET amount = amount + excluded.amount, expires = excluded.expires
"""


def reserve(
    db: Connection,
    entries: Sequence[Entry],
    limits: Mapping[str, int],
    now: float,
    ticket: Ticket | None,
) -> list[Shortfall]:
    db.execute(_PRUNE, (now,))
    new = [entry for entry in entries if _kind(db, entry) in (None, "waiting")]
    shortfalls = []
    for meter, limit in limits.items():
        wanted = sum(entry.amount for entry in new if entry.meter == meter)
        settled = db.execute(_SUM, (meter, "settled")).fetchone()[0]
        used = settled + db.execute(_SUM, (meter, "open")).fetchone()[0]
        earlier = (meter, "waiting", ticket and ticket.since)
        ahead = db.execute(f"{_SUM} AND since < ?", earlier).fetchone()[0]
        if used + ahead + wanted > limit:
            with closing(db.execute(_SETTLED, (meter,))) as rows:
                until = room_at(settled + wanted - limit, rows, now)
            shortfalls.append(Shortfall(meter, used, until))
    if not shortfalls:
        write(db, entries, now)
    elif ticket:
        waiting = [(e.meter, e.id, e.amount, ticket.expires, "waiting", ticket.since) for e in new]
        db.executemany(_REPLACE, waiting)
    return shortfalls


def write(db: Connection, entries: Sequence[Entry], now: float) -> None:
    db.execute(_PRUNE, (now,))
    for entry in entries:
        if not entry.amount:
            db.execute(_DELETE, (entry.meter, entry.id))
        elif entry.kind != "spent":
            db.execute(_REPLACE, (*entry, None))
        elif _kind(db, entry) != "counted":
            db.execute(_SPEND, (entry.meter, entry.amount, entry.expires))
            db.execute(_REPLACE, (entry.meter, entry.id, 0, now + REPEAT_SECONDS, "counted", None))


def get(db: Connection, key: str, now: float) -> bytes | None:
    query = "SELECT CAST(value AS BLOB) FROM stackllm_v1_values WHERE key = ? AND expires > ?"
    row = db.execute(query, (key, now)).fetchone()
    return row[0] if row else None


def put(db: Connection, key: str, value: bytes, expires: float, now: float) -> None:
    db.execute("DELETE FROM stackllm_v1_values WHERE expires <= ?", (now,))
    db.execute("REPLACE INTO stackllm_v1_values VALUES (?, ?, ?)", (key, value, expires))


def _kind(db: Connection, entry: Entry) -> str | None:
    row = db.execute(_KIND, (entry.meter, entry.id)).fetchone()
    return row[0] if row else None
