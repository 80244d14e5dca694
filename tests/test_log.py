"""Real losses stop the job by name; harmless gaps do not."""

import json
import random
import re
from dataclasses import replace

import pytest
from confluent_kafka import OFFSET_INVALID
from confluent_kafka.admin import ListOffsetsResultInfo
from confluent_kafka.cimpl import NewPartitions

import offsets
from offsets.kafka.cluster import Cluster
from offsets.source import Source
from offsets.testing import faults
from offsets.testing.processes import wait_until
from tests.support.job import load
from tests.support.world import order, unique


@pytest.mark.core
def test_aborted_records_and_markers_are_passed_over(world):
    world.create_topic()
    world.transact(5)
    world.transact(20, commit=False)
    world.transact(1)
    assert world.run(max_offsets=4) == offsets.RunResult("caught_up", 8, 6)
    world.assert_exactly_once()
    assert (world.positions(), world.report()["total_lag"]) == ([29], 0)


def test_an_open_transaction_holds_the_job_back(world):
    world.produce(2)
    with world.transaction(3):
        world.produce(1)
        assert world.run().records == 2
        assert world.report()["total_lag"] == 0
    world.transact(2, commit=False)
    world.run()
    world.assert_exactly_once()
    assert world.positions() == [10]


@pytest.mark.core
def test_compaction_gaps_raise_no_alarm(world):
    world.create_topic(config={"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"})
    producer = world.kafka.producer()
    for number in range(30):
        producer.produce(world.topic, order(number), key=str(number % 3))
    producer.flush()

    def compacted():
        producer.produce(world.topic, order(-1), key="roll")
        producer.flush()
        return (
            world.run(lambda batch: None, job=unique("probe"), engine="arrow", until={world.topic: {0: 30}}).records
            == 3
        )

    wait_until(compacted, "compaction")
    assert world.run(max_offsets=8, until={world.topic: {0: 30}}).batches == 4
    assert sorted(world.landed()) == [27, 28, 29]


@pytest.mark.core
def test_expired_offsets_stop_the_job_unless_it_may_skip(world):
    world.produce(5)
    world.run()
    world.produce(15)
    world.expire(12)
    with pytest.raises(offsets.DataLossError, match=re.escape(f"{world.topic}:0 [5, 12)")):
        world.run()
    assert world.positions() == [5]
    assert "deleted 7 offsets" in world.report()["warnings"][0]
    world.run(on_data_loss="skip")
    del world.produced[5:12]
    world.assert_exactly_once()
    assert ["[5, 12)" in each["message"] for each in world.history("data_loss")] == [True]


@pytest.mark.parametrize("expired", [4, 10])
def test_skipping_narrows_what_is_read_but_not_the_id(world, expired):
    world.produce(10)
    seen = []
    with pytest.raises(ZeroDivisionError):
        world.run(lambda batch: (seen.append((batch.id, batch.ranges)), 1 / 0))
    world.expire(expired)
    world.run(lambda batch: (seen.append((batch.id, batch.ranges)), load(batch)), on_data_loss="skip")
    assert seen[0] == seen[1]
    del world.produced[:expired]
    world.assert_exactly_once()


def between_look_and_read(monkeypatch, action):
    follow, calls = offsets.DirectStream._follow, []

    def following(*arguments):
        state = follow(*arguments)
        if not calls:
            calls.append(action())
        return state

    monkeypatch.setattr(offsets.DirectStream, "_follow", following)


def recreate(world, records):
    world.delete_topic()
    world.create_topic()
    return world.produce(records)


@pytest.mark.causes_retries
def test_offsets_that_expire_just_before_the_read(world, monkeypatch):
    world.create_topic()
    world.run()
    world.produce(10)
    between_look_and_read(monkeypatch, lambda: world.expire(4))
    with pytest.raises(offsets.DataLossError, match=r"\[0, 4\)"):
        world.run()
    assert world.landed() == []


@pytest.mark.causes_retries
def test_a_topic_recreated_just_before_the_read(world, monkeypatch):
    world.create_topic()
    world.run()
    world.produce(3)
    between_look_and_read(monkeypatch, lambda: recreate(world, 5))
    with pytest.raises(offsets.DataLossError, match="recreated"):
        world.run()
    assert world.landed() == []


@pytest.mark.parametrize("records", [3, 15])
def test_a_recreated_topic_stops_the_job_however_far_it_has_grown(world, records):
    world.produce(10)
    world.run()
    recreate(world, records)
    with pytest.raises(offsets.DataLossError, match=f"recreated.*:0 at 10.*:0 at {records}"):
        world.run()
    assert world.report()["total_lag"] is None
    world.run(on_data_loss="skip")
    world.assert_exactly_once()


@pytest.mark.causes_retries
def test_a_topic_recreated_under_a_running_job_that_may_skip(world):
    world.produce(10)
    stream = world.stream(max_offsets=5, on_data_loss="skip")

    def handler(batch):
        load(batch)
        if batch.number == 3:
            stream.stop()

    with faults.at_step("committed", lambda: recreate(world, 10)):
        stream.run(handler)
    del world.produced[5:10]
    world.assert_exactly_once()


@pytest.mark.causes_retries
def test_a_topic_deleted_under_a_pattern_keeps_its_positions(plain, monkeypatch):
    monkeypatch.setattr("offsets.source._SECONDS_TO_DOUBT_ABSENCE", 0)
    plain.produce(3)
    pattern = re.compile(plain.topic)
    plain.run(topics=pattern)
    plain.delete_topic()
    with pytest.raises(offsets.DataLossError, match="was deleted"):
        plain.run(topics=pattern)
    plain.run(topics=pattern, on_data_loss="skip")
    assert plain.run(topics=pattern).batches == 0
    assert plain.sql("SELECT next_offset FROM offsets_positions") == [(3,)]


@pytest.mark.causes_retries
def test_one_empty_metadata_answer_erases_nothing(plain, monkeypatch):
    plain.produce(10)
    plain.run()
    describe, blanks = Cluster.describe, [({}, [])]
    monkeypatch.setattr(Cluster, "describe", lambda *arguments: blanks.pop() if blanks else describe(*arguments))
    plain.produce(2)
    plain.run(on_data_loss="skip")
    assert not blanks
    assert not plain.history("data_loss")
    plain.assert_exactly_once()


@pytest.mark.causes_retries
def test_an_invalid_offset_from_a_leaderless_partition_is_no_truncation(plain, monkeypatch):
    plain.produce(2)
    plain.run()
    plain.produce(2)
    answers, spoiled = Cluster.answers, iter(range(6))

    def invalid_at_first(cluster, requests, doing, *more, **options):
        found = answers(cluster, requests, doing, *more, **options)
        if doing == "list offsets" and next(spoiled, None) is not None:
            return dict.fromkeys(found, ListOffsetsResultInfo(OFFSET_INVALID, -1, -1))
        return found

    with faults.at_step("claimed", lambda: monkeypatch.setattr(Cluster, "answers", invalid_at_first)):
        plain.run(on_data_loss="skip")
    assert (next(spoiled, None), plain.history("data_loss")) == (None, [])
    plain.assert_exactly_once()


@pytest.mark.parametrize("on_data_loss", ["fail", "skip"])
def test_another_cluster_is_always_refused(world, other_kafka, on_data_loss):
    world.produce(10)
    world.run()
    other_kafka.create_topic(world.topic)
    other_kafka.produce(world.topic, map(order, range(15)))
    with pytest.raises(offsets.DataLossError, match="another cluster"):
        world.run(kafka=other_kafka.servers, on_data_loss=on_data_loss)
    world.assert_exactly_once()


def test_a_log_that_ends_below_the_position(plain):
    plain.produce(7)
    plain.run()
    plain.sql("UPDATE offsets_positions SET next_offset = 10")
    with pytest.raises(offsets.DataLossError, match=r"truncated.*cut at 7.*reached 10"):
        plain.run()
    plain.run(on_data_loss="skip")
    plain.produce(2)
    plain.run()
    plain.assert_exactly_once()


def test_a_timestamp_in_nanoseconds_is_named(world):
    world.create_topic(config={"message.timestamp.after.max.ms": str(2**63 - 1)})
    producer = world.kafka.producer()
    for stamp in (0, 1_700_000_000 * 10**9, 0):
        producer.produce(world.topic, order(1), timestamp=stamp)
    producer.flush()
    with pytest.raises(offsets.BatchError, match=r"(?s)(offset 1|\[0, 3\)).*milliseconds"):
        world.run(lambda batch: batch.records)
    assert world.positions() == [0]


def test_an_old_leader_epoch_is_never_stored_over_a_newer_one(plain):
    plain.produce(1)
    plain.run()
    stored = plain.jobs._store.status(plain.job).state
    newer = replace(stored, origin=replace(stored.origin, epochs={f"{plain.topic}:0": 7}))
    source = Source(plain.cluster, (plain.topic,), "earliest", skip_losses=False)
    assert source.reconcile(newer, source.observe(newer)) is None


def test_an_idle_job_asks_less_and_still_sees_a_loss(plain):
    plain.produce(3)
    plain.run()
    state = plain.jobs._store.status(plain.job).state
    source = Source(plain.cluster, (plain.topic,), "earliest", skip_losses=False)
    idle = source.observe(state)
    plain.expire(2)
    assert source.observe(state) is idle
    rewound = replace(state, positions=dict.fromkeys(state.positions, 1))
    assert list(source.observe(rewound).starts.values()) == [2]
    plain.produce(2)
    plain.expire(4)
    assert list(source.observe(state).starts.values()) == [4]


@pytest.mark.causes_retries
def test_topics_that_come_go_and_grow_at_random_repeat_nothing(plain, monkeypatch):
    monkeypatch.setattr("offsets.source._SECONDS_TO_DOUBT_ABSENCE", 0)
    chance, sizes = random.Random(0), {}
    stream = plain.start(topics=re.compile(f"{plain.topic}-.*"), on_data_loss="skip")
    wait_until(plain.has_started, "the job")
    for _ in range(25):
        topic = f"{plain.topic}-{chance.randrange(3)}"
        if topic not in sizes:
            plain.kafka.create_topic(topic, sizes.setdefault(topic, chance.randint(1, 3)))
        elif chance.random() < 0.5:
            plain.delete_topic(topic)
            del sizes[topic]
            continue
        else:
            sizes[topic] += 1
            plain.kafka.admin.create_partitions([NewPartitions(topic, sizes[topic])])[topic].result()
            plain.kafka.wait_for_leaders(topic, sizes[topic])
        plain.produce(5, range(sizes[topic]), topic)
    alive = {
        json.loads(each.value())["id"]
        for name in sizes
        for at in range(sizes[name])
        for each in plain.messages(name, at)
    }
    wait_until(lambda: stream.outcome.done() or alive <= set(plain.landed()), "what is left")
    stream.stop()
    # A read of a topic that was just deleted takes 30 s to give up.
    assert stream.outcome.result(120).reason == "stop()"
    assert len(plain.landed()) == len(set(plain.landed()))


def test_a_broker_without_topic_ids_is_refused(plain, monkeypatch):
    plain.produce(2)
    plain.run()
    describe = Cluster.describe

    def describe_without_ids(cluster, topics):
        topic_ids, partitions = describe(cluster, topics)
        return dict.fromkeys(topic_ids), partitions

    monkeypatch.setattr(Cluster, "describe", describe_without_ids)
    for action in (plain.run, lambda: plain.jobs.reset(plain.job, to_earliest=True, all_topics=True)):
        with pytest.raises(offsets.ConfigError, match=f"no topic id for {plain.topic}"):
            action()


def test_a_reset_and_a_backward_import_leave_a_leader_epoch(plain, tmp_path):
    plain.produce(2)
    plain.run()
    plain.jobs.reset(plain.job, to_offset=1, all_topics=True, execute=True)
    (offsets_file := tmp_path / "offsets.csv").write_text(f"{plain.topic},0,0\n")
    plain.jobs.import_(plain.job, from_file=offsets_file, execute=True)
    assert plain.jobs._store.status(plain.job).state.origin.epochs == {f"{plain.topic}:0": 0}
