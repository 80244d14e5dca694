"""No record lost or repeated, whenever the process, the connection or a server dies."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import offsets
from offsets.testing import faults
from offsets.testing.processes import wait_until
from tests.support.job import load
from tests.support.world import engine_for, through

SMALL = {"max_offsets": 10}


def crash_at_each_step(world):
    world.create_topic(3)
    world.produce(150)
    ids = []
    for step in faults.STEPS:
        job = world.launch(stream=SMALL, fault=["crash", step, 1 if step == "claimed" else 2])
        assert job.wait() == -signal.SIGKILL, job.output
        job.kill()
        assert len(world.landed()) == sum(world.positions())
        ids += re.findall(r"^batch (\S+)", job.output, re.MULTILINE)
    assert not world.stream().previous_run.clean
    world.run(lambda batch: (ids.append(batch.id), load(batch)), max_offsets=70)
    world.assert_exactly_once()
    assert len(ids) > len(set(ids)) == len(world.history("batch"))


@pytest.mark.parametrize(
    "engine",
    [
        "arrow",
        pytest.param("spark", marks=[pytest.mark.core, pytest.mark.slow]),
        pytest.param("connector", marks=pytest.mark.slow),
    ],
    indirect=True,
)
def test_a_crash_at_each_step(world):
    crash_at_each_step(world)


def test_a_crash_at_each_step_on_sqlite(make_world, tmp_path):
    crash_at_each_step(make_world(f"sqlite:///{tmp_path}/a.db"))


def test_the_checker_fails_a_committer_that_writes_apart_from_the_positions(plain):
    plain.produce(30)
    assert plain.launch(stream=SMALL, wrong_committer=True, fault=["crash", "handled", 2]).wait() == -signal.SIGKILL
    plain.run()
    with pytest.raises(AssertionError, match="repeated"):
        plain.assert_exactly_once()


def test_the_checker_fails_a_committer_that_moves_positions_first(plain):
    plain.produce(30)
    plain.run(lambda batch: batch.number == 2 or load(batch), **SMALL)
    with pytest.raises(AssertionError, match="lost"):
        plain.assert_exactly_once()


def test_a_replay_has_the_same_id_and_ranges_whatever_has_changed(world):
    world.produce(5)
    seen = []

    def handler(batch):
        seen.append((batch.number, batch.id, batch.ranges))
        load(batch)
        if len(seen) == 1:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        world.run(handler)
    assert (world.landed(), world.positions()) == ([], [0])
    world.produce(2)
    world.run(handler, max_offsets=2)
    assert seen[0] == seen[1] != seen[2]
    world.assert_exactly_once()


def wake_a_rival(world, step):
    world.create_topic(2)
    world.produce(40)
    rival = world.launch_frozen(step, 1 if step == "claimed" else 2, stream=SMALL)
    world.run()
    world.produce(5)
    rival.signal_group(signal.SIGCONT)
    assert rival.wait() == 1
    assert "FencedError" in rival.output
    assert len(world.landed()) == 40
    world.run()
    world.assert_exactly_once()


@pytest.mark.parametrize("step", faults.STEPS)
@pytest.mark.causes_retries
def test_a_frozen_rival_blocks_nobody_and_commits_nothing(plain, step):
    wake_a_rival(plain, step)


@pytest.mark.core
@pytest.mark.parametrize("engine", ["spark", pytest.param("connector", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.causes_retries
def test_a_frozen_spark_rival(world):
    wake_a_rival(world, "moved")


@pytest.mark.parametrize("step", ["read", "planned"])
def test_a_frozen_rival_on_sqlite(make_world, tmp_path, step):
    wake_a_rival(make_world(f"sqlite:///{tmp_path}/a.db"), step)


@pytest.mark.causes_retries
def test_on_sqlite_a_takeover_blocked_by_a_frozen_writer_fails_and_harms_nothing(make_world, tmp_path):
    world = make_world(f"sqlite:///{tmp_path}/a.db")
    world.produce(5)
    rival = world.launch_frozen("handled", until="caught_up")
    with pytest.raises(offsets.UnavailableError, match="locked"):
        world.run(store=engine_for(world.url, connect_args={"timeout": 0.2}))
    rival.signal_group(signal.SIGCONT)
    assert rival.wait() == 0
    world.assert_exactly_once()


@pytest.mark.core
@pytest.mark.parametrize("statement", [b"INSERT INTO public.offsets_batches", b"UPDATE public.offsets_batches"])
@pytest.mark.causes_retries
def test_a_lost_commit_reply(world, proxy, statement):
    world.produce(30)
    proxy.drop_reply_to(statement, b"COMMIT")
    numbers = []
    result = world.run(
        lambda batch: (numbers.append(batch.number), load(batch)), store=through(world.url, proxy.port), **SMALL
    )
    assert proxy.replies_dropped == 1
    assert (numbers, result.batches, result.records) == ([1, 2, 3], 3, 30)
    world.assert_exactly_once()


@pytest.mark.causes_retries
def test_a_commit_answered_twice_by_a_dying_pooler_is_looked_up_and_not_called_refused(plain, proxy):
    replies = (b"C", b"COMMIT\0"), (b"E", b"SFATAL\0C08P01\0Mserver conn crashed?\0\0"), (b"Z", b"I")
    last_words = b"".join(kind + (len(body) + 4).to_bytes(4, "big") + body for kind, body in replies)
    plain.produce(30)
    proxy.drop_reply_to(b"UPDATE public.offsets_batches", b"COMMIT", last_words=last_words)
    assert plain.run(store=through(plain.url, proxy.port), **SMALL).records == 30
    assert proxy.replies_dropped == 1
    plain.assert_exactly_once()


@pytest.mark.parametrize("step", faults.STEPS)
@pytest.mark.causes_retries
def test_a_cut_connection_is_retried_within_the_same_run(plain, proxy, step):
    plain.produce(30)
    with faults.at_step(step, proxy.cut):
        assert plain.run(store=through(plain.url, proxy.port), **SMALL).records == 30
    assert len(plain.history("run_started")) == 1
    plain.assert_exactly_once()


@pytest.mark.causes_retries
def test_a_lost_connection_that_the_handler_hides_is_retried(world, proxy):
    world.produce(3)
    calls = []

    def handler(batch):
        load(batch)
        calls.append(batch.id)
        if len(calls) == 1:
            proxy.cut()
            with pytest.raises(Exception, match=r"connection|closed"):
                batch.connection.exec_driver_sql("SELECT 1")

    world.run(handler, store=through(world.url, proxy.port))
    assert len(calls) == 2
    world.assert_exactly_once()


@pytest.mark.causes_retries
def test_a_deadlock_or_serialization_failure_is_retried(plain):
    plain.produce(3)
    plain.sql("CREATE TABLE totals AS SELECT 0 AS n")

    def handler(batch):
        load(batch)
        plain.sql("UPDATE totals SET n = 10 WHERE n = 0")
        batch.connection.exec_driver_sql("UPDATE totals SET n = n + 1")

    plain.run(handler, store=engine_for(plain.url, isolation_level="SERIALIZABLE"))
    assert plain.sql("SELECT n FROM totals") == [(11,)]
    plain.assert_exactly_once()


@pytest.mark.causes_retries
def test_postgres_crashes_inside_a_batch(plain, postgres):
    plain.produce(30)
    with (
        ThreadPoolExecutor(1) as later,
        faults.at_step("moved", lambda: (postgres.crash(), later.submit(postgres.start)), 2),
    ):
        assert plain.run(**SMALL).records == 30
    plain.assert_exactly_once()


@pytest.mark.causes_retries
def test_the_broker_is_killed_and_comes_back(make_world, postgres_url, other_kafka):
    world = make_world(postgres_url, broker=other_kafka)
    world.produce(10)
    stream = world.start()
    world.wait_for_rows()
    other_kafka.kill()
    report = world.report()
    other_kafka.start()
    assert report["partitions"][0] | {"topic": ""} == {
        "topic": "", "partition": 0, "offset": 10, "log_start": None, "log_end": None, "lag": None,
    }  # fmt: skip
    world.produce(10)
    world.wait_for_rows()
    assert not stream.outcome.done()
    world.assert_exactly_once()


@pytest.mark.causes_retries
def test_retries_end(plain, proxy, monkeypatch):
    monkeypatch.setattr("offsets.run.RETRY_SECONDS", 0.5)
    plain.produce(3)
    with faults.at_step("handled", proxy.__exit__), pytest.raises(offsets.UnavailableError, match="unreachable"):
        plain.run(store=through(plain.url, proxy.port))
    assert plain.landed() == []


@pytest.mark.causes_retries
def test_a_store_that_falls_back_with_its_rows_is_followed(plain):
    """As after a failover to a replica that was behind."""
    plain.produce(30)

    def fall_back():
        plain.sql(
            "DELETE FROM sink WHERE id >= 10; DELETE FROM offsets_batches WHERE number > 1;"
            "UPDATE offsets_jobs SET last_batch = 1; UPDATE offsets_positions SET next_offset = 10"
        )

    with faults.at_step("committed", fall_back, 2):
        plain.run(**SMALL)
    plain.assert_exactly_once()


@pytest.mark.causes_retries
def test_through_pgbouncer_with_a_busy_neighbour_a_crash_and_two_at_once(plain, postgres):
    pooled = through(plain.url, postgres.start_pgbouncer(pool_size=2))
    plain.produce(600)
    neighbour = engine_for(pooled, connect_args={"prepare_threshold": None})

    def keep_busy():
        with neighbour.begin() as connection:
            connection.exec_driver_sql("SELECT pg_sleep(0.005)")
        return len(plain.landed()) >= 600

    busy = plain.enter_context(ThreadPoolExecutor(1)).submit(wait_until, keep_busy, "every row")
    assert plain.launch(stream={"store": pooled, **SMALL}, fault=["crash", "moved", 20]).wait() == -signal.SIGKILL
    both = [plain.start(store=pooled, **SMALL) for _ in range(2)]
    busy.result()
    wait_until(lambda: any(each.outcome.done() for each in both), "one to be fenced")
    assert [type(each.outcome.exception()) for each in both if each.outcome.done()] == [offsets.FencedError]
    plain.assert_exactly_once()
