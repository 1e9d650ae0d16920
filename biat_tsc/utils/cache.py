"""The cache directory, and a checksummed key-value store in SQLite."""

import hashlib
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterable, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from biat_tsc.utils.errors import UserError

# Only these are ever listed or cleared, since $BIAT_TSC_CACHE may hold other files too.
KINDS = ("arrays", "compiled", "digits", "splits", "weights")


def get_cache_root() -> Path:
    """Returns $BIAT_TSC_CACHE, or else the platform's cache directory for this package."""
    default = platformdirs.user_cache_dir("biat_tsc")
    return Path(os.environ.get("BIAT_TSC_CACHE") or default).expanduser()


def _get_cache_path(kind: str) -> Path:
    assert kind in KINDS
    return get_cache_root() / f"biat_tsc-{kind}"


def make_cache_directory(kind: str) -> Path:
    """Returns the directory for one of `KINDS`, and creates it if necessary."""
    try:
        (directory := _get_cache_path(kind)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _make_cache_error(error) from error
    return directory


def _make_cache_error(reason: Exception) -> UserError:
    return UserError(
        f"Cannot use the cache in {get_cache_root()}: {reason}. Set BIAT_TSC_CACHE to a writable "
        "directory with free space."
    )


def get_cache_sizes() -> dict[Path, int]:
    """Returns the size in bytes of each kind's directory."""
    return {
        directory: sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
        for directory in map(make_cache_directory, KINDS)
    }


def clear_cache() -> None:
    for directory in map(make_cache_directory, KINDS):
        shutil.rmtree(directory)


# A rollback journal survives SIGKILL and, unlike a write-ahead log, works on network file systems.
# There is no fsync, since the checksums detect what a power loss corrupts.
PRAGMAS = "PRAGMA page_size=65536; PRAGMA journal_mode=TRUNCATE; PRAGMA synchronous=OFF;"
PRAGMAS += "PRAGMA mmap_size=2000000000;"  # Halves the read time. This is SQLite's maximum.
CREATE_TABLE = "CREATE TABLE IF NOT EXISTS {} (key BLOB PRIMARY KEY, checksum BLOB, value BLOB);"
TABLES = ("stamps", "rows")  # Stored names: hashes by a file's cache key, and arrays by content.
CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
LOCK_TIMEOUT_SECONDS = 600  # For another process's transaction.


class Store:
    """A key-value store that threads and processes may share. Corrupt entries read as missing.

    Args:
        name: The stem of its file in the cache directory.
        read_only: Whether to treat a missing or unreadable file as empty, and never create one.
    """

    def __init__(self, name: str, read_only: bool = False):
        self.file: Path = _get_cache_path("arrays") / f"{name}.sqlite"
        self.read_only = read_only
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def get(self, table: str, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Returns the entries for `keys` that exist in `table` and match their checksums."""
        return {
            key: value
            for chunk in batched(keys, 500)
            for key, checksum, value in self._select_entries(table, chunk)
            if isinstance(key, bytes) and isinstance(value, bytes)
            if checksum == _compute_checksum(key, value)
        }

    def put(self, **tables: Mapping[bytes, bytes]) -> None:
        """Writes the entries of each named table in one transaction."""

        def insert(connection: sqlite3.Connection) -> None:
            for table, entries in tables.items():
                records = ((key, _compute_checksum(key, x), x) for key, x in entries.items())
                connection.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", records)

        self._run_transaction(insert)

    def _select_entries(self, table: str, keys: tuple[bytes, ...]) -> list[tuple[Any, Any, Any]]:
        query = f"SELECT * FROM {table} WHERE key IN ({','.join('?' * len(keys))})"
        return self._run_transaction(lambda db: db.execute(query, keys).fetchall()) or []

    def _run_transaction(
        self, operation: Callable[[sqlite3.Connection], Any], retry: bool = True
    ) -> Any:
        with self._lock:
            try:
                with self._connect() as connection:
                    return operation(connection)
            except sqlite3.Error as error:
                self.close()  # The file may have been deleted, so the next attempt reopens it.
                if self.read_only:
                    return None
                if not retry:
                    raise _make_cache_error(error) from error
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in CORRUPTION_CODES:
                    self.file.unlink(missing_ok=True)
        return self._run_transaction(operation, retry=False)

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            if not self.read_only:
                make_cache_directory("arrays")
            uri = f"{self.file.absolute().as_uri()}?mode={'ro' if self.read_only else 'rwc'}"
            self._connection = sqlite3.connect(
                uri, timeout=LOCK_TIMEOUT_SECONDS, check_same_thread=False, uri=True
            )
            if not self.read_only:
                self._connection.executescript(PRAGMAS + "".join(map(CREATE_TABLE.format, TABLES)))
        return self._connection

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    __del__ = close


def _compute_checksum(key: bytes, value: bytes) -> bytes:
    """Seeded by `key`, so that an intact value under the wrong key also fails."""
    return xxhash.xxh3_64_digest(value, seed=int.from_bytes(key[:8]))


def compute_cache_key(*components: object) -> bytes:
    """Returns a 16-byte hash of the `repr` of `components`."""
    return hashlib.sha256(ascii(components).encode()).digest()[:16]
