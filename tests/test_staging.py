"""Executors write in parallel. Local mode takes the same path here; `--all` adds a real cluster."""

import logging
import os
from unittest.mock import patch

import psutil
import pytest

import offsets
from offsets.sinks import staging
from offsets.testing import faults
from offsets.testing.clusters import spark_environment, standalone_cluster
from offsets.testing.probes import record
from offsets.testing.processes import wait_until

STAGING_TABLES = "SELECT relname FROM pg_class WHERE relname LIKE 'offsets_staging%'"


@pytest.fixture
def spread(on_store, monkeypatch):
    monkeypatch.setattr("offsets.engines.connector.FrameRecords.is_spread_out", True)
    world = on_store("postgres", "connector")
    world.create_topic(2)
    world.produce(100)
    return world


def after_the_executors(action):
    """Just before the driver moves the rows."""
    execute = staging._execute
    return patch.object(
        staging, "_execute", lambda to, sql: (sql.startswith("INSERT") and action(), execute(to, sql))[1]
    )


@pytest.mark.core
def test_the_rows_of_an_attempt_that_spark_did_not_accept_are_left_out(spread, caplog):
    def speculate():
        [(table,)] = spread.sql(STAGING_TABLES)
        spread.sql(f"INSERT INTO {table} SELECT id, -1, offsets_row FROM {table}")

    with after_the_executors(speculate):
        spread.run()
    spread.assert_exactly_once()
    assert ("so the driver will" in caplog.text, spread.sql(STAGING_TABLES)) == (False, [])


def test_staging_that_was_emptied_is_noticed(spread, caplog):
    with after_the_executors(lambda: spread.sql(f"TRUNCATE {spread.sql(STAGING_TABLES)[0][0]}")):
        spread.run()
    spread.assert_exactly_once()
    assert "so the driver will" in caplog.text


def test_leftovers_of_a_dead_run_are_removed(spread):
    with (
        patch.object(staging.Staging, "close"),
        faults.at_step("handled", lambda: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        spread.run()
    assert (len(spread.sql(STAGING_TABLES)), spread.landed()) == (1, [])
    spread.run()
    spread.assert_exactly_once()
    assert spread.sql(STAGING_TABLES) == []


def test_a_record_that_does_not_fit_is_still_named(spread):
    spread.sql("ALTER TABLE sink ADD CHECK (id <> 7)")
    with pytest.raises(offsets.BadRecordError, match="partition 1, offset 3"):
        spread.run()
    assert spread.landed() == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_on_a_cluster_an_executor_is_killed_inside_its_copy_and_driver_memory_stays_flat(plain, postgres, tmp_path):
    cluster = plain.enter_context(standalone_cluster(tmp_path))
    plain.create_topic(4)
    plain.sql("ALTER TABLE sink ADD value text")
    arguments, config = (
        plain.arguments(engine="spark", max_offsets=10**7),
        cluster.config | {"spark.ui.enabled": "false"},
    )

    def work(line):
        logging.basicConfig()
        os.environ.update(spark_environment())
        offsets.spark_session("cluster", config=config)
        while line.recv():
            offsets.DirectStream(**arguments).run(
                lambda batch: batch.append(batch.json("id long, value string"), "sink"), until="caught_up"
            )
            line.send("done")

    def run(count, meanwhile=lambda: None):
        """The most memory that the driver's Python has held so far."""
        plain.send(map(record, ids := plain.new_ids(count)))
        plain.produced += ids
        job.line.send("go")
        meanwhile()
        wait_until(lambda: job.code is not None or job.line.poll(1), "the batch", 400)
        assert job.code is None, job.output[-3000:]
        job.line.recv()
        with open(f"/proc/{job.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    def kill_an_executor_that_is_copying():
        [(port,), *_] = wait_until(lambda: plain.sql(copying), "a COPY", 400)
        # Connections to other servers may have the same local port.
        ends = ("127.0.0.1", port), ("127.0.0.1", postgres.port)
        [worker] = (each.pid for each in psutil.net_connections() if (each.laddr, each.raddr) == ends)
        next(each for each in psutil.Process(worker).parents() if each.name() == "java").kill()

    copying = "SELECT client_port FROM pg_stat_activity WHERE query LIKE 'COPY offsets_staging%' AND state = 'active'"
    job = plain.in_a_fork(work)
    small = run(100_000)
    assert run(1_000_000, kill_an_executor_that_is_copying) < 1.05 * small
    assert "Lost executor" in job.output
    assert "so the driver will" not in job.output
    plain.assert_exactly_once()
