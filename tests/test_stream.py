"""Where a stream starts, what it reads and when it ends."""

import re
import threading
from datetime import UTC, datetime, timedelta

import pytest

import offsets
from offsets.testing.processes import wait_until
from tests.support.job import SCHEMA, load
from tests.support.world import order, rows_of

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


def produce_stamped(world, minutes_by_partition):
    world.create_topic(len(minutes_by_partition), {"retention.ms": "-1"})
    producer = world.kafka.producer()
    for partition, minutes in enumerate(minutes_by_partition):
        for minute in minutes:
            stamp = int((NOON + timedelta(minutes=minute)).timestamp() * 1000)
            producer.produce(world.topic, order(minute), partition=partition, timestamp=stamp)
    producer.flush()


@pytest.mark.core
def test_a_restart_repeats_nothing_and_reads_what_came_meanwhile(world):
    world.create_topic(3)
    world.produce(100)
    assert world.run() == offsets.RunResult("caught_up", 1, 100)
    world.produce(20)
    assert world.run().records == 20
    assert world.run(lambda batch: pytest.fail("nothing is new")).batches == 0
    world.assert_exactly_once()
    assert world.positions() == [41, 40, 39]


def test_latest_is_stored_before_any_data_and_zero_is_a_position(world):
    world.create_topic(2)
    world.send([order(-1)], [1])
    world.run(start="latest")
    assert world.positions() == [0, 1]
    world.produce(2)
    world.run(start="latest")
    world.assert_exactly_once()


def test_explicit_start_and_end(world):
    world.create_topic(3)
    world.produce(15)
    world.run(start={world.topic: {0: 3}}, until={world.topic: {0: 4, 1: 2}})
    assert sorted(world.landed()) == [1, 4, 9]
    assert world.positions() == [4, 2, 0]


def test_start_and_end_by_time_when_a_partition_has_no_match(world):
    produce_stamped(world, [[1, 10, 20, 30], [2, 3], [11]])
    world.run(start=NOON + timedelta(minutes=10), until=NOON + timedelta(minutes=30))
    assert sorted(world.landed()) == [10, 11, 20]
    assert world.positions() == [3, 2, 1]


def test_an_end_in_the_future_is_waited_for(plain):
    plain.produce(1)
    stream = plain.start(until={plain.topic: {0: 3}})
    plain.wait_for_rows()
    plain.produce(4)
    assert stream.outcome.result().reason == "until"
    assert sorted(plain.landed()) == [0, 1, 2]
    end = datetime.now(UTC) + timedelta(seconds=1)
    plain.run(until=end)
    assert datetime.now(UTC) >= end
    plain.assert_exactly_once()


def test_the_cap_is_shared_by_backlog_across_a_restart(world):
    world.create_topic(3)
    for partition, count in enumerate([100, 10, 1]):
        world.produce(count, [partition])
    sizes = []

    def handler(batch):
        sizes.append([each.end - each.start for each in batch.ranges])
        load(batch)
        stream.stop()

    stream = world.stream(max_offsets=39)
    for _ in range(3):
        assert stream.run(handler).reason == "stop()"
    assert sizes == [[34, 4, 1], [35, 4], [31, 2]]
    world.assert_exactly_once()


def test_the_largest_cap_does_not_overflow(world):
    world.produce(3)
    world.run(max_offsets=2**63 - 1)
    world.assert_exactly_once()


def test_records_that_arrive_during_a_batch_belong_to_the_next(world):
    first = world.produce(3)

    def handler(batch):
        world.produce(2)
        load(batch)

    assert world.run(handler).batches == 1
    assert sorted(world.landed()) == first


@pytest.mark.causes_retries
def test_new_partitions_start_at_their_earliest_offset(world):
    world.create_topic(2)
    world.run(start="latest")
    world.add_partitions(3)
    world.produce(3, [2])
    stream = world.start(start="latest")
    world.wait_for_rows()
    world.add_partitions(10)
    world.produce(30)
    world.wait_for_rows()
    stream.stop()
    assert stream.outcome.result().records == 33
    world.assert_exactly_once()


@pytest.mark.causes_retries
def test_a_pattern_follows_new_topics_while_others_idle(world):
    world.produce(2)
    world.kafka.create_topic(f"not-{world.topic}")
    world.send([order(-1)], topic=f"not-{world.topic}")
    world.start(topics=re.compile(f"{world.topic}.*"))
    world.wait_for_rows()
    world.kafka.create_topic(f"{world.topic}-b")
    world.produce(3, topic=f"{world.topic}-b")
    world.wait_for_rows()
    world.produce(3)
    world.produce(3, topic=f"{world.topic}-b")
    world.wait_for_rows()
    world.assert_exactly_once()


def test_a_topic_dropped_from_the_job_keeps_its_positions(plain):
    plain.produce(2)
    plain.kafka.create_topic(second := f"{plain.topic}-b")
    plain.run()
    plain.produce(2)
    assert plain.run(topics=[second]).batches == 0
    plain.run(topics=[plain.topic, second])
    plain.assert_exactly_once()


@pytest.mark.core
def test_records_have_sparks_columns(world):
    world.create_topic(config={"retention.ms": "-1"})
    producer, stamp = world.kafka.producer(), int(NOON.timestamp() * 1000) + 7
    producer.produce(world.topic, None, b"k", timestamp=stamp, headers=[("a", b"1"), ("a", None)])
    producer.produce(world.topic, b"", None, timestamp=stamp)
    producer.flush()
    seen = []

    def handler(batch):
        frame = batch.records
        assert " ".join(frame.schema.names) == "key value topic partition offset timestamp timestampType headers"
        if world.engine != "arrow":
            kinds = "binary binary string int bigint timestamp int array<struct<key:string,value:binary>>"
            assert " ".join(kind for _, kind in frame.dtypes) == kinds
        seen.extend(rows_of(frame, *frame.schema.names))

    world.run(handler, headers=True)
    assert [round(row[5].timestamp() * 1000) for row in seen] == [stamp, stamp]
    assert [row[:5] + row[6:] for row in seen] == [
        (b"k", None, world.topic, 0, 0, 0, [{"key": "a", "value": b"1"}, {"key": "a", "value": None}]),
        (None, b"", world.topic, 0, 1, 0, None),
    ]


def test_one_batch_feeds_two_tables_in_partition_order(world):
    world.create_topic(4)
    world.produce(20_000)
    world.sql("CREATE TABLE again (arrival serial, id bigint)")

    def handler(batch):
        orders = batch.json(SCHEMA)
        batch.append(orders, "sink")
        batch.append(orders, "again")

    world.run(handler)
    world.assert_exactly_once()
    arrived = [number for (number,) in world.sql("SELECT id FROM again ORDER BY id % 4, arrival")]
    assert arrived == sorted(world.produced, key=lambda number: number % 4)


def test_a_batch_stays_within_the_memory_budget_when_records_grow(world, monkeypatch):
    for module in ("arrow", "spark"):
        monkeypatch.setattr(f"offsets.engines.{module}.BATCH_BYTES", (12 if world.engine == "connector" else 4) << 20)
    world.create_topic(2)
    world.produce(2000)
    large = world.new_ids(250)
    world.send(b'{"id": %d, "pad": "%s"}' % (number, b"x" * 200_000) for number in large)
    world.produced += large
    sizes = []

    def handler(batch):
        sizes.append(sum(number >= large[0] for (number,) in rows_of(batch.json(SCHEMA), "id")))
        load(batch)

    world.run(handler)
    assert max(sizes) * 200_000 < 30 << 20
    world.assert_exactly_once()


def test_a_slow_write_does_not_make_the_next_batch_larger(plain, monkeypatch):
    monkeypatch.setattr("offsets.engines.arrow.BATCH_BYTES", 8 << 20)
    monkeypatch.setattr("offsets.kafka.reader._RECORDS_PER_PULL", 100)
    plain.create_topic(1)
    plain.kafka.produce(plain.topic, [b"x" * 1000] * 30_000)
    sizes = []

    def outlast_the_read_ahead(batch):
        sizes.append(len(batch.records))
        if len(sizes) < 3:
            batch._records._reader._ahead.result(60)

    offsets.DirectStream(**plain.arguments()).run(outlast_the_read_ahead, until="caught_up")
    assert sum(sizes) == 30_000
    assert 3000 < max(sizes) < 5000


def test_fixed_ranges_are_read_whole_however_small_the_budget(plain, monkeypatch):
    monkeypatch.setattr("offsets.engines.arrow.BATCH_BYTES", 20_000)
    plain.create_topic(4)
    plain.produce(40_000)
    plain.run(until={plain.topic: {0: 10, 1: 9000}})
    assert plain.run(max_offsets=7000).batches == 5
    plain.assert_exactly_once()


def test_an_idle_job_adds_no_ledger_rows_and_stops_at_once(plain):
    plain.produce(1)
    stream = plain.start(interval=3600)
    plain.wait_for_rows()
    assert plain.report()["state"] == "running"
    threading.Thread(target=stream.stop).start()
    assert stream.outcome.result(60) == offsets.RunResult("stop()", 1, 1)
    assert len(plain.history("batch")) == 1
    assert plain.report()["state"] == "stopped"


def test_a_stop_request_is_used_up_by_the_run_it_stops(plain):
    plain.produce(1)
    stream = plain.stream()
    stream.stop()
    assert stream.run(load) == offsets.RunResult("stop()", 0, 0)
    assert stream.run(load, until="caught_up").records == 1


def test_previous_run_tells_how_the_last_one_ended(either):
    either.produce(1)
    assert either.stream().previous_run is None
    with pytest.raises(ZeroDivisionError):
        either.run(lambda batch: 1 / 0)
    stream = either.stream()
    stream.run(load, until="caught_up")
    assert not stream.previous_run.clean
    assert "ZeroDivisionError" in stream.previous_run.reason
    last = either.stream().previous_run
    assert (last.clean, last.reason) == (True, "caught_up")


def test_if_running_fail_leaves_the_live_run_alone(either):
    either.produce(1)
    first = either.start()
    either.wait_for_rows()
    with pytest.raises(offsets.FencedError, match="already running"):
        either.run(if_running="fail")
    either.produce(1)
    either.wait_for_rows()
    first.stop()
    assert first.outcome.result().records == 2
    assert either.run(if_running="fail").reason == "caught_up"


@pytest.mark.causes_retries
def test_an_idle_run_notices_that_it_was_taken_over(either):
    either.produce(1)
    first = either.start(interval=3600)
    either.wait_for_rows()
    either.run()
    assert isinstance(first.outcome.exception(60), offsets.FencedError)
    assert either.report()["state"] == "stopped"


def test_a_launch_with_bad_input_does_not_fence_the_healthy_run(plain):
    plain.produce(1)
    first = plain.start()
    plain.wait_for_rows()
    with pytest.raises(offsets.ConfigError, match="no topic missing"):
        plain.run(topics=["missing"])
    plain.produce(1)
    wait_until(lambda: first.outcome.done() or len(plain.landed()) == 2, "the second row")
    plain.assert_exactly_once()
