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
# Triggers keep each meter's totals, so that they stay right when an earlier release writes too.
# Its REPLACE fires no delete trigger, so stackllm_v1_replace deletes the old row first.
_SCHEMA = """
BEGIN IMMEDIATE;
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
CREATE TABLE IF NOT EXISTS stackllm_v1_totals (
    meter TEXT NOT NULL, kind TEXT NOT NULL, amount INTEGER NOT NULL, PRIMARY KEY (meter, kind)
) WITHOUT ROWID;
DELETE FROM stackllm_v1_totals;
INSERT INTO stackllm_v1_totals
    SELECT meter, kind, sum(amount) FROM stackllm_v1_entries WHERE amount GROUP BY meter, kind;
CREATE TRIGGER IF NOT EXISTS stackllm_v1_replace BEFORE INSERT ON stackllm_v1_entries
WHEN new.id != 'spent' BEGIN
    DELETE FROM stackllm_v1_entries WHERE meter = new.meter AND id = new.id;
END;
CREATE TRIGGER IF NOT EXISTS stackllm_v1_insert AFTER INSERT ON stackllm_v1_entries
BEGIN {add} END;
CREATE TRIGGER IF NOT EXISTS stackllm_v1_delete AFTER DELETE ON stackllm_v1_entries
BEGIN {subtract} END;
CREATE TRIGGER IF NOT EXISTS stackllm_v1_update AFTER UPDATE OF amount, kind ON stackllm_v1_entries
BEGIN {subtract} {add} END;
COMMIT;
""".format(
    add="""
    INSERT INTO stackllm_v1_totals SELECT new.meter, new.kind, new.amount WHERE new.amount
    ON CONFLICT (meter, kind) DO UPDATE SET amount = amount + excluded.amount;
    """,
    subtract="""
    UPDATE stackllm_v1_totals SET amount = amount - old.amount
    WHERE meter = old.meter AND kind = old.kind;
    DELETE FROM stackllm_v1_totals WHERE meter = old.meter AND kind = old.kind AND NOT amount;
    """,
)
_IS_PREPARED = "SELECT 1 FROM sqlite_master WHERE name = 'stackllm_v1_update'"
_PRUNE = "DELETE FROM stackllm_v1_entries WHERE expires <= ?"
_REPLACE = "REPLACE INTO stackllm_v1_entries VALUES (?, ?, ?, ?, ?, ?)"
_DELETE = "DELETE FROM stackllm_v1_entries WHERE meter = ? AND id = ?"
_KIND = "SELECT kind FROM stackllm_v1_entries WHERE meter = ? AND id = ?"
_TOTALS = "SELECT kind, amount FROM stackllm_v1_totals WHERE meter = ?"
_AHEAD = """
SELECT coalesce(sum(amount), 0) FROM stackllm_v1_entries INDEXED BY stackllm_v1_sums
WHERE meter = ? AND kind = 'waiting' AND since < ?
"""
_SETTLED = """
SELECT expires, amount FROM stackllm_v1_entries
WHERE meter = ? AND kind = 'settled' ORDER BY expires
"""
_SPEND = """
INSERT INTO stackllm_v1_entries VALUES (?, 'spent', ?, ?, 'settled', NULL)
ON CONFLICT (meter, id) DO UPDATE SET amount = amount + excluded.amount, expires = excluded.expires
"""


def prepare(db: Connection) -> None:
    """Create whatever a new file, or one from an earlier release, lacks."""
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
    if not db.execute(_IS_PREPARED).fetchall():
        db.executescript(_SCHEMA)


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
        totals = dict(db.execute(_TOTALS, (meter,)))
        settled = totals.get("settled", 0)
        used, ahead = settled + totals.get("open", 0), 0
        if ticket and "waiting" in totals:
            ahead = db.execute(_AHEAD, (meter, ticket.since)).fetchone()[0]
        if used + ahead + wanted > limit:
            with closing(db.execute(_SETTLED, (meter,))) as rows:
                until = room_at(settled + wanted - limit, rows, now)
            shortfalls.append(Shortfall(meter, used, until))
    if not shortfalls:
        _write(db, entries, now)
    elif ticket:
        waiting = [(e.meter, e.id, e.amount, ticket.expires, "waiting", ticket.since) for e in new]
        db.executemany(_REPLACE, waiting)
    return shortfalls


def write(db: Connection, entries: Sequence[Entry], now: float) -> None:
    db.execute(_PRUNE, (now,))
    _write(db, entries, now)


def expire_by(db: Connection, meter: str, latest: float) -> None:
    db.execute(
        "UPDATE stackllm_v1_entries SET expires = :latest"
        " WHERE meter = :meter AND kind = 'settled' AND expires > :latest",
        {"meter": meter, "latest": latest},
    )


def reset_meter(db: Connection, meter: str, running: str, now: float) -> None:
    db.execute(_PRUNE, (now,))
    db.execute(
        "DELETE FROM stackllm_v1_entries WHERE meter = ? AND kind IN ('open', 'settled')"
        " AND id NOT IN (SELECT id FROM stackllm_v1_entries WHERE meter = ?)",
        (meter, running),
    )


def _write(db: Connection, entries: Sequence[Entry], now: float) -> None:
    for entry in entries:
        if not entry.amount or entry.id == "spent":  # the one id that the trigger doesn't delete
            db.execute(_DELETE, (entry.meter, entry.id))
        if not entry.amount:
            continue
        if entry.kind != "spent":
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
