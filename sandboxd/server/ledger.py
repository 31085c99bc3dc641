"""The ledger of tokens issued and revoked, shared by the daemon and `sandboxd token`. It holds no token."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from typing import NamedTuple

from sandboxd.errors import Busy, NotFound, Unavailable

MAX_TOKENS_PER_SUBJECT = 100_000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS tokens (
    id TEXT PRIMARY KEY, subject TEXT NOT NULL, admin INTEGER NOT NULL, session TEXT, expires REAL,
    policy TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS by_subject ON tokens (subject);
CREATE INDEX IF NOT EXISTS by_expiry ON tokens (expires);
-- What the command line has done that the daemon has not yet acted on.
CREATE TABLE IF NOT EXISTS news (action TEXT NOT NULL, id TEXT NOT NULL);
"""


class Entry(NamedTuple):
    id: str
    subject: str
    admin: bool
    session: str | None
    expires: float | None
    policy: str
    revoked: bool = False


class Ledger:
    """Its calls block, so the daemon makes them in a thread."""

    def __init__(self, state_dir: str) -> None:
        self._file = f"{state_dir}/tokens.sqlite"
        self.bell = f"{state_dir}/bell"
        os.close(os.open(self._file, os.O_CREAT | os.O_CLOEXEC, 0o600))
        with self._open() as db:
            db.executescript(_SCHEMA)

    def add(self, entry: Entry) -> None:
        with self._open() as db:
            db.execute("DELETE FROM tokens WHERE expires < ?", (time.time(),))
            (count,) = db.execute(
                "SELECT count(*) FROM tokens WHERE subject = ?", (entry.subject,)
            ).fetchone()
            if count >= MAX_TOKENS_PER_SUBJECT:
                raise Busy(
                    f"the subject has {count} tokens that have not expired; give new ones a shorter ttlMs"
                )
            db.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?)", entry)

    def get(self, token_id: str) -> Entry:
        with self._open() as db:
            row = db.execute("SELECT * FROM tokens WHERE id = ?", (token_id,)).fetchone()
        if row is None:
            raise unknown(token_id)
        return Entry(*row)

    def revoke(self, token_id: str) -> None:
        with self._open() as db:
            if not db.execute("UPDATE tokens SET revoked = 1 WHERE id = ?", (token_id,)).rowcount:
                raise unknown(token_id)

    def entries(self) -> list[Entry]:
        with self._open() as db:
            rows = db.execute(
                "SELECT * FROM tokens WHERE expires IS NULL OR expires > ? ORDER BY id", (time.time(),)
            )
            return [Entry(*row) for row in rows]

    def revoked(self) -> set[str]:
        with self._open() as db:
            return {token_id for (token_id,) in db.execute("SELECT id FROM tokens WHERE revoked")}

    def announce(self, action: str, token_id: str) -> None:
        """Tell the daemon now, by its FIFO, or else at its next start."""
        with self._open() as db:
            db.execute("INSERT INTO news VALUES (?, ?)", (action, token_id))
        self.ring()

    def ring(self) -> None:
        with (
            contextlib.suppress(OSError),
            open(os.open(self.bell, os.O_WRONLY | os.O_NONBLOCK), "wb") as bell,
        ):
            bell.write(b".")

    def take_news(self) -> list[tuple[str, Entry]]:
        with self._open() as db:
            db.execute("BEGIN IMMEDIATE")
            rows = db.execute(
                "SELECT action, tokens.* FROM news JOIN tokens USING (id) ORDER BY news.rowid"
            ).fetchall()
            db.execute("DELETE FROM news")
        return [(action, Entry(*entry)) for action, *entry in rows]

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._file, timeout=30)) as db, db:
                yield db
        except sqlite3.Error as error:
            raise Unavailable(f"cannot use the ledger of tokens: {error}") from None


def unknown(token_id: str) -> NotFound:
    return NotFound(f"no token with the id {token_id[:300]!r}")
