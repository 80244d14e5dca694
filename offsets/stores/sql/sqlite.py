"""SQLite, for local work. It has one writer, so a frozen run blocks a takeover until a timeout."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, ColumnElement, Connection, Engine, Table, bindparam, create_engine, inspect
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.schema import CreateTable

from offsets.errors import ConfigError
from offsets.stores.sql.database import Database
from offsets.stores.sql.schema import VERSION_TABLE, Moment, publishing_marks, signals

_LOCK_TIMEOUT = {"timeout": 10}


def _deny_transaction_control(action: int, *_: object) -> int:
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK


class Sqlite(Database):
    isolation = "SERIALIZABLE"
    preamble = "PRAGMA journal_mode = WAL;\n"

    def __init__(self, target: URL | Engine) -> None:
        url = target if isinstance(target, URL) else target.url
        if url.database in (None, "", ":memory:") or url.query.keys() & {"mode", "uri"} or url.host:
            raise ConfigError("A SQLite store must be a plain file, to outlive the job: sqlite:///offsets.db.")
        self._path = Path(str(url.database)).absolute()
        self.location = f"sqlite:///{self._path}"
        if isinstance(target, URL):
            url = url.set(database=str(self._path))
            super().__init__(create_engine(url, connect_args=_LOCK_TIMEOUT), owned=True)
        else:
            super().__init__(target, owned=False)
        self._signals_path = Path(f"{self._path}-signals")
        self._signals = create_engine(
            URL.create("sqlite", database=str(self._signals_path)),
            connect_args=_LOCK_TIMEOUT,
            isolation_level="AUTOCOMMIT",
        )

    def connect(self, isolation: str | None) -> Connection:
        return super().connect(self.isolation)

    def now(self) -> ColumnElement[datetime]:
        return bindparam(None, type_=Moment, callable_=lambda: datetime.now(UTC))

    def insert(self, table: Table) -> Any:
        return insert(table)

    def revision(self) -> str | None:
        if not self._path.exists():
            return None
        with self.reading() as connection:
            if not inspect(connection).has_table(VERSION_TABLE):
                return None
            return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()

    def is_new_file(self) -> bool:
        if not self._path.exists():
            return True
        with self.reading() as connection:
            return not inspect(connection).get_table_names()

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        if not self._path.parent.is_dir():
            raise ConfigError(f"The folder of {self.location} does not exist. Create it, or correct the path.")
        # The change of journal mode does not wait for SQLite's own lock.
        with FileLock(f"{self._path}-lock"), self.reading() as connection:
            connection.exec_driver_sql(self.preamble)
            self.join(connection, "", brief=True)
            yield connection
            connection.commit()

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self.reading() as connection:
            self._begin(connection, "BEGIN")
            yield connection

    @contextmanager
    def signals(self, writing: bool) -> Iterator[Connection | None]:
        if not writing and not self._signals_path.exists():
            yield None
            return
        with self.translating(), self._signals.connect() as connection:
            existing = connection.exec_driver_sql("SELECT name FROM sqlite_master").scalars().all()
            # The file is outside the migrations, so even a reader adds a table that an older file lacks.
            for table in (signals, publishing_marks):
                if table.name not in existing:
                    connection.execute(CreateTable(table, if_not_exists=True))
            yield connection

    def join(self, connection: Connection, job: str, brief: bool) -> None:
        self._begin(connection, "BEGIN IMMEDIATE")

    def take_over(self, connection: Connection, job: str, only_if: ColumnElement[bool]) -> None:
        self.join(connection, job, brief=True)

    def guard(self, connection: Connection) -> Callable[[], None]:
        driver: Any = connection.connection.driver_connection
        driver.set_authorizer(_deny_transaction_control)
        return lambda: self.drop_guard(driver)

    def drop_guard(self, driver: Any) -> None:
        driver.set_authorizer(lambda *_: sqlite3.SQLITE_OK)

    def in_transaction(self, driver: Any) -> bool:
        return bool(driver.in_transaction)

    def is_transient(self, error: BaseException) -> bool:
        return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)

    def close(self) -> None:
        super().close()
        self._signals.dispose()

    def _begin(self, connection: Connection, statement: str) -> None:
        # A user's engine may begin transactions itself.
        if not connection.in_transaction():
            connection.begin()
        if not self.in_transaction(connection.connection.driver_connection):
            connection.exec_driver_sql(statement)
