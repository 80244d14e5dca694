"""A batch commits whole or not at all, whatever its handler does."""

from contextlib import suppress

import pyarrow as pa
import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

import offsets
from tests.support.job import SCHEMA, load
from tests.support.world import engine_for


def then_insert(action):
    def sabotage(batch):
        connection = batch.connection
        with suppress(Exception):
            action(connection)
        with suppress(Exception):
            connection.exec_driver_sql("INSERT INTO sink VALUES (-1)")
        with suppress(Exception):
            connection.exec_driver_sql("COMMIT")

    return sabotage


SABOTAGE = {
    "commit": lambda batch: batch.connection.commit(),
    "rollback": lambda batch: batch.connection.rollback(),
    "close": lambda batch: batch.connection.close(),
    "with block": lambda batch: batch.connection.__exit__(None, None, None),
    "rollback, write, commit": then_insert(lambda connection: connection.rollback()),
    "missing table": lambda batch: batch.append(batch.json(SCHEMA), "missing"),
    "bad value": lambda batch: batch.append(pa.table({"id": ["x"]}), "sink"),
    "bad json": lambda batch: batch.json(pa.schema([("id", pa.bool_())])),
}
RAW = {
    "COMMIT": lambda connection: connection.exec_driver_sql("COMMIT"),
    "ROLLBACK": lambda connection: connection.exec_driver_sql("ROLLBACK"),
    "driver commit": lambda connection: connection.connection.commit(),
    "driver rollback": lambda connection: connection.connection.rollback(),
}


def swallowing(action):
    def handler(batch):
        load(batch)
        with suppress(Exception):
            action(batch)

    return handler


@pytest.mark.parametrize("name", SABOTAGE)
def test_a_swallowed_failure_dooms_the_batch(either, name):
    either.produce(3)
    with pytest.raises(offsets.OffsetsError):
        either.run(swallowing(SABOTAGE[name]))
    assert (either.landed(), either.positions()) == ([], [0])
    either.run()
    either.assert_exactly_once()


@pytest.mark.parametrize("name", RAW)
def test_the_database_itself_refuses_an_early_commit(either, name):
    either.produce(3)

    def handler(batch):
        load(batch)
        then_insert(RAW[name])(batch)
        raise KeyError

    with pytest.raises((KeyError, offsets.BatchError)):
        either.run(handler)
    assert (either.landed(), either.positions()) == ([], [0])


@pytest.mark.parametrize("statement", ["COMMIT", "ROLLBACK", "ROLLBACK AND CHAIN", "SELECT 1 / 0"])
def test_an_ended_or_failed_postgres_transaction_moves_no_position(plain, statement):
    plain.produce(3)
    with pytest.raises(offsets.BatchError, match=r"batch\.connection"):
        plain.run(swallowing(lambda batch: batch.connection.exec_driver_sql(statement)))
    assert (plain.landed(), plain.positions()) == ([], [0])


@pytest.mark.parametrize("engine", ["spark", "connector"], indirect=True)
def test_a_swallowed_spark_failure_dooms_the_batch(world):
    world.produce(3)
    failing = swallowing(
        lambda batch: batch.append(batch.json(SCHEMA).selectExpr("raise_error('no') IS NULL id"), "sink")
    )
    with pytest.raises(Exception, match="no"):
        world.run(failing)
    assert (world.landed(), world.positions()) == ([], [0])


def test_savepoints_and_orm_sessions_join_the_batch(either):
    either.produce(2)

    def handler(batch):
        with suppress(Exception), batch.connection.begin_nested():
            batch.connection.execute(text("INSERT INTO sink VALUES (-1)"))
            batch.connection.execute(text("SELECT * FROM missing"))
        with Session(batch.connection) as session:
            session.execute(text("INSERT INTO sink VALUES (0), (1)"))
            session.commit()
        assert either.sql("SELECT 1 FROM offsets_positions WHERE next_offset = 0")

    either.run(handler)
    either.assert_exactly_once()


def test_an_autocommit_engine_still_gets_a_real_transaction(either):
    either.produce(3)
    engine = engine_for(either.url, isolation_level="AUTOCOMMIT")
    with pytest.raises(ZeroDivisionError):
        either.run(lambda batch: (load(batch), 1 / 0), store=engine)
    assert either.landed() == []
    either.run(store=engine)
    either.assert_exactly_once()
    with engine.connect() as connection:
        connection.exec_driver_sql("DELETE FROM sink")
    assert either.landed() == []


def test_the_transaction_opens_at_first_use(plain):
    plain.produce(1)
    idle = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"
    counts = []
    plain.run(lambda batch: counts.extend([plain.sql(idle), load(batch), plain.sql(idle)]))
    assert counts == [[(0,)], None, [(1,)]]


def test_a_changed_search_path_does_not_hide_the_store(plain):
    plain.produce(4)
    plain.sql("CREATE SCHEMA shop; ALTER TABLE sink SET SCHEMA shop")
    plain.run(lambda batch: (batch.connection.exec_driver_sql("SET search_path = shop"), load(batch)), max_offsets=2)
    assert plain.sql("SELECT count(*) FROM shop.sink") == [(4,)]


def test_a_deferred_constraint_fails_the_batch_by_name(plain):
    plain.produce(2)
    plain.sql("ALTER TABLE sink ADD CONSTRAINT once UNIQUE (id) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(offsets.BatchError, match="once"):
        plain.run(lambda batch: (load(batch), load(batch)))
    assert plain.positions() == [0]


def test_a_batch_is_over_when_its_handler_returns(either):
    either.produce(1)
    kept = []
    either.run(lambda batch: kept.extend([batch, batch.connection]))
    with pytest.raises(offsets.BatchError, match="is over"):
        load(kept[0])
    assert kept[1].closed


def test_a_handler_that_does_not_run_when_called_moves_no_position(plain):
    plain.produce(1)

    async def coroutine(batch):
        load(batch)

    def generator(batch):
        yield load(batch)

    for handler in (coroutine, generator):
        with pytest.raises(offsets.BatchError, match="plain function"):
            plain.run(handler)
    assert plain.positions() == [0]
