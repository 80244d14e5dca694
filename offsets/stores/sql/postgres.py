"""Postgres. It keeps no session state, so PgBouncer in transaction mode works."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import URL, ColumnElement, Connection, Engine, Table, create_engine, func, select, text
from sqlalchemy.dialects.postgresql import insert

from offsets.stores.sql.database import Database
from offsets.stores.sql.postgres_errors import is_transient
from offsets.stores.sql.schema import VERSION_TABLE, Moment

_CONNECTION_DEFAULTS = {
    "application_name": "offsets",
    "client_encoding": "utf8",
    "connect_timeout": "10",
    # Notice a dead network within a minute, not in two hours.
    "keepalives_idle": "20",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_CONFLICTS = (
    psycopg.errors.DeadlockDetected,
    psycopg.errors.SerializationFailure,
    psycopg.errors.LockNotAvailable,
    psycopg.errors.QueryCanceled,
)
_BRIEF = "set_config('lock_timeout', '10s', true), set_config('idle_in_transaction_session_timeout', '10s', true)"
# Seeded with the table's oid, so that stores in different schemas do not share locks.
_KEY = "hashtextextended(:job, :seed)"
_OTHER_HOLDERS = f"""
    locktype = 'advisory' AND objsubid = 1 AND pid <> pg_backend_pid()
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND (classid::bigint << 32 | objid::bigint) = {_KEY}"""
# COMMIT runs the query of a holdable cursor, and this one fails.
_GUARD = """DECLARE offsets_guard CURSOR WITH HOLD FOR
    SELECT ('a handler may not commit batch.connection' || left(random()::text, 0))::int"""


class Postgres(Database):
    isolation = "READ COMMITTED"

    def __init__(self, target: URL | Engine) -> None:
        if isinstance(target, URL):
            url = target.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **target.query})
            super().__init__(create_engine(url), owned=True)
        else:
            super().__init__(target, owned=False)
        url = self.engine.url
        self.location = URL.create(
            "postgresql", url.username, None, url.host, url.port, url.database
        ).render_as_string()
        self._seed = 0

    def connect(self, isolation: str | None) -> Connection:
        connection = super().connect(isolation)
        driver: Any = connection.connection.driver_connection
        driver.prepare_threshold = None
        if driver.autocommit and isolation is None:
            connection.execution_options(isolation_level=self.isolation)
        return connection

    def now(self) -> ColumnElement[datetime]:
        return func.clock_timestamp(type_=Moment)

    def insert(self, table: Table) -> Any:
        return insert(table)

    def revision(self) -> str | None:
        with self.reading() as connection:
            found = connection.exec_driver_sql(
                "SELECT c.oid::bigint, n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace "
                f"WHERE c.oid = to_regclass('{VERSION_TABLE}')"
            ).first()
            if found is None:
                return None
            self._seed, self.qualified = found[0], {"schema_translate_map": {None: found[1]}}
            return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()

    def is_new_file(self) -> bool:
        return False

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        with self.translating(), self.connect(self.isolation) as connection:
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_KEY})"), {"job": VERSION_TABLE, "seed": 0})
            yield connection
            connection.commit()

    def snapshot(self) -> AbstractContextManager[Connection]:
        return self.reading("REPEATABLE READ")

    def signals(self, writing: bool) -> AbstractContextManager[Connection | None]:
        return self.reading("AUTOCOMMIT")

    def join(self, connection: Connection, job: str, brief: bool) -> None:
        steps = [_BRIEF] * brief + [f"pg_advisory_xact_lock_shared({_KEY})"]
        connection.execute(text(f"SELECT {', '.join(steps)}"), {"job": job, "seed": self._seed})

    def take_over(self, connection: Connection, job: str, only_if: ColumnElement[bool]) -> None:
        key = {"job": job, "seed": self._seed}
        holders = select(func.pg_terminate_backend(text("pid"))).select_from(text("pg_locks"))
        evict = holders.where(text(_OTHER_HOLDERS).bindparams(**key), only_if)
        connection.exec_driver_sql(f"SELECT {_BRIEF}")
        deadline = time.monotonic() + 10
        # Waiting in the lock's queue would not do: a holder may arrive just after the eviction.
        while connection.scalar(select(only_if)):
            if connection.scalar(text(f"SELECT pg_try_advisory_xact_lock({_KEY})"), key):
                return
            if time.monotonic() > deadline:
                raise psycopg.errors.LockNotAvailable(f"a transaction of job {job!r} does not end")
            connection.execute(evict)
            time.sleep(random.uniform(0.005, 0.05))

    def guard(self, connection: Connection) -> Callable[[], None]:
        connection.exec_driver_sql(_GUARD)

        def lift() -> None:
            connection.exec_driver_sql("CLOSE offsets_guard")

        return lift

    def in_transaction(self, driver: Any) -> bool:
        return bool(driver.info.transaction_status != TransactionStatus.IDLE)

    def is_lost(self, driver: Any) -> bool:
        return bool(driver.broken)

    def lost_a_conflict(self, driver: Any, error: BaseException) -> bool:
        conflict = isinstance(error, _CONFLICTS)
        return conflict and driver.info.transaction_status == TransactionStatus.INERROR

    def is_transient(self, error: BaseException) -> bool:
        return is_transient(error)
