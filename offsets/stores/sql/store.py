from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import msgspec
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Select,
    Table,
    Text,
    bindparam,
    cast,
    exc,
    func,
    inspect,
    make_url,
    select,
    true,
)

from offsets.errors import ConfigError, StoreError
from offsets.model import (
    Board,
    DeadLetter,
    History,
    JobStatus,
    LedgerRow,
    Origin,
    Partition,
    Positions,
    Range,
    Step,
    listed,
    new_token,
)
from offsets.patience import patiently
from offsets.stores.contract import Lease, Store, already_running, with_publishing_flag
from offsets.stores.sql.database import Database
from offsets.stores.sql.lease import SqlLease
from offsets.stores.sql.rows import (
    as_batch,
    as_dead_letter,
    as_event,
    as_run,
    next_number,
    of_job,
    read_boards,
    read_marks,
    read_states,
)
from offsets.stores.sql.schema import REVISION, batches, dead_letters, events, jobs, metadata, positions, runs

_EVENTS = select(events).where(events.c.job == bindparam("job")).order_by(events.c.number)
_STEPS = (
    select(batches.c.number, cast(batches.c.ranges, Text), batches.c.completed_at.is_not(None))
    .where(batches.c.job == bindparam("job"))
    .order_by(batches.c.number)
    .execution_options(yield_per=5000)
)
_STANDING = (
    select(jobs.c.pruned_through, positions.c.topic, positions.c.partition, positions.c.next_offset)
    .outerjoin_from(jobs, positions, positions.c.job == jobs.c.job)
    .where(jobs.c.job == bindparam("job"))
)
_RANGES = msgspec.json.Decoder(tuple[Range, ...])


def _standing(connection: Connection, job: str) -> tuple[Positions, int]:
    """The positions, and the last batch that was pruned."""
    rows = connection.execute(_STANDING, {"job": job}).all()
    return {Partition(topic, number): to for _, topic, number, to in rows if topic}, rows[0][0] if rows else 0


def _database(target: str | URL | Engine) -> Database:
    try:
        target = target if isinstance(target, Engine) else make_url(target)
    except (exc.ArgumentError, ValueError):
        # Neither the argument nor the parser's message is shown: either may hold a password.
        raise ConfigError(
            "The store is not a valid URL. Write postgresql://user:password@host:5432/database "
            "(percent-encode special characters) or sqlite:///offsets.db."
        ) from None
    url = target.url if isinstance(target, Engine) else target
    if "@" in f"{url.host}{url.database if url.host else ''}":
        raise ConfigError("The store's URL has a second '@'. In a password, write it as %40.")
    kind = f"{target.name}+{target.driver}" if isinstance(target, Engine) else url.drivername
    if kind in ("postgres", "postgresql", "postgresql+psycopg"):
        from offsets.stores.sql.postgres import Postgres

        return Postgres(target)
    if kind in ("sqlite", "sqlite+pysqlite"):
        from offsets.stores.sql.sqlite import Sqlite

        return Sqlite(target)
    raise ConfigError(f"A store cannot be {kind}. Use postgresql+psycopg:// (psycopg 3) or sqlite:///.")


class SqlStore(Store):
    """Positions in the database that takes the output, so that both commit in one transaction."""

    def __init__(self, target: str | URL | Engine) -> None:
        self.database = _database(target)
        self.location = self.database.location

    def migrate(self) -> None:
        from offsets.stores.sql.migration import upgrade

        self._refuse_newer(self.database.revision())
        with self.database.migrating() as connection:
            upgrade(connection)
            if missing := sorted(name for name in metadata.tables if not inspect(connection).has_table(name)):
                raise StoreError(
                    f"The store {self.location} has a schema version but lacks {listed(missing)}. Restore it from a "
                    "backup; or, if no job has used it, drop its offsets_ tables and run migrate again."
                )

    def migration_sql(self, from_revision: str | None = None) -> str:
        from offsets.stores.sql.migration import upgrade_sql

        return self.database.preamble + upgrade_sql(self.database.engine.name, from_revision)

    def check(self, create: bool = False) -> None:
        if create and self.database.is_new_file():
            self.migrate()
        revision = self.database.revision()
        self._refuse_newer(revision)
        if revision != REVISION:
            fault = f"is at schema {revision}, behind {REVISION}" if revision else "has no offsets tables"
            raise StoreError(f"The store {self.location} {fault}. Run: python -m offsets migrate")

    def _refuse_newer(self, revision: str | None) -> None:
        if revision and revision > REVISION:
            raise StoreError(
                f"The store {self.location} is at schema {revision}, ahead of this version's {REVISION}. "
                "Upgrade kafka-offsets."
            )

    # Claims that arrive together evict each other.
    @patiently(3)
    def claim(self, job: str, driver: Mapping[str, Any] | None, after_run: int | None = None) -> Lease:
        database, token = self.database, new_token()
        last_run = func.coalesce(select(jobs.c.run).where(jobs.c.job == job).scalar_subquery(), 0)
        allowed = true() if after_run is None else last_run == after_run
        with database.transaction(job, alone_if=allowed) as connection:
            if not connection.scalar(select(allowed)):
                raise already_running(job)
            step = int(driver is not None)
            new_job = database.insert(jobs).values(
                job=job,
                generation=new_token(),
                run=step,
                token=token,
                last_batch=0,
                pruned_through=0,
                origin=asdict(Origin()),
            )
            claim = new_job.on_conflict_do_update(
                index_elements=["job"], set_={"run": jobs.c.run + step, "token": token}
            )
            number = connection.execute(claim.returning(jobs.c.run)).scalar_one()
            if driver is not None:
                run = {"job": job, "number": number, "token": token, "driver": dict(driver), "clean": False}
                connection.execute(runs.insert().values(**run, started_at=database.now()))
        return SqlLease(database, job, number, token)

    def post(self, job: str, **changes: Any) -> Board:
        return self.database.post(job, changes)

    def statuses(self, job: str | None = None) -> list[JobStatus]:
        current = (runs.c.job == jobs.c.job) & (runs.c.number == jobs.c.run)
        with self.database.snapshot() as connection:
            states = read_states(connection, job)
            found = connection.execute(select(runs).join(jobs, current).where(of_job(jobs, job)))
            last_runs = {row.job: as_run(row) for row in found}
            now = connection.execute(select(self.database.now())).scalar_one()
        with self.database.signals(writing=False) as signals:
            boards, marks = read_boards(signals, job), read_marks(signals, job)
        flagged = (with_publishing_flag(state, marks[state.job], boards[state.job]) for state in states)
        return [JobStatus(state, last_runs.get(state.job), boards[state.job], now) for state in flagged]

    def recent_batches(self, job: str | None, count: int) -> dict[str, list[LedgerRow]]:
        # Exact numbers let the planner use the key; for a range it may scan the whole ledger.
        numbers = batches.c.number.in_([jobs.c.last_batch - back for back in range(count)])
        columns = [column for column in batches.c if column.name != "ranges"]
        query = select(*columns).join_from(jobs, batches, (batches.c.job == jobs.c.job) & numbers)
        recent = defaultdict(list)
        with self.database.reading() as connection:
            for row in sorted(connection.execute(query.where(of_job(jobs, job))), key=lambda row: row.number):
                recent[row.job].append(as_batch(row))
        return recent

    def dead_letter_span(self, job: str) -> Range:
        with self.database.reading() as connection:
            return Range("dead-letters", 0, 0, next_number(connection, dead_letters, job))

    def dead_letters(self, job: str, span: Range) -> Generator[DeadLetter, None, None]:
        wanted = (dead_letters.c.job == job) & dead_letters.c.number.between(span.start, span.end - 1)
        query = select(dead_letters).where(wanted).order_by(dead_letters.c.number).execution_options(yield_per=100)
        with self.database.snapshot() as connection, connection.execute(query) as rows:
            yield from map(as_dead_letter, rows)

    @contextmanager
    def history(self, job: str, limit: int | None = None) -> Iterator[History[LedgerRow]]:
        def oldest_first(table: Table) -> Select[Any]:
            newest = select(table).where(table.c.job == job).order_by(table.c.number.desc()).limit(limit).subquery()
            return select(newest).order_by(newest.c.number)

        with self.database.snapshot() as connection:
            past_events = [as_event(row) for row in connection.execute(oldest_first(events))]
            past_runs = [as_run(row) for row in connection.execute(oldest_first(runs))]
            standing = _standing(connection, job)
            with connection.execute(oldest_first(batches).execution_options(yield_per=1000)) as rows:
                yield History(map(as_batch, rows), past_events, past_runs, *standing)

    @contextmanager
    def ledger(self, job: str) -> Iterator[History[Step]]:
        with self.database.snapshot() as connection:
            past_events = [as_event(row) for row in connection.execute(_EVENTS, {"job": job})]
            standing = _standing(connection, job)
            with connection.execute(_STEPS, {"job": job}) as rows:
                steps = (
                    Step(number, _RANGES.decode(text), done)
                    for part in rows.partitions()
                    for number, text, done in part
                )
                yield History(steps, past_events, (), *standing)

    def close(self) -> None:
        self.database.close()
