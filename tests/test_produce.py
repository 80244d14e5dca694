import random
import signal
import threading

import pyarrow as pa
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

import offsets
from offsets.testing import faults
from offsets.testing.processes import wait_until
from tests.support.world import unique


def copy_to(topic, **options):
    return lambda batch: batch.produce(batch.records.select(["key", "value"]), topic, **options)


@pytest.mark.core
def test_keys_headers_timestamps_and_tombstones_are_kept(world):
    world.create_topic()
    producer, out = world.kafka.producer(), world.new_topic()
    sent = [
        (b"k", b"v", 1_000, [("h", b"1"), ("h", None)]),
        (b"k", None, 1_700_000_000_123, None),
        (None, b"", 5, [("é", b"")]),
        (b"", b"\0", 6, None),
    ]
    for key, value, stamp, headers in sent:
        producer.produce(world.topic, value, key, timestamp=stamp, headers=headers)
    producer.flush()
    world.run(lambda batch: batch.produce(batch.records, out), headers=True)
    assert [(m.key(), m.value(), m.timestamp()[1], m.headers() or None) for m in world.messages(out)] == sent


def test_keys_are_placed_as_spark_places_them(plain, spark):
    ours, theirs = plain.new_topic(7), plain.new_topic(7)
    frame = spark.range(100).selectExpr("concat('key-', id) AS key", "string(id) AS value")
    frame.write.format("kafka").options(**{"kafka.bootstrap.servers": plain.kafka.servers, "topic": theirs}).save()
    plain.produce(1)
    plain.run(lambda batch: batch.produce(frame, ours))
    placed = [[{each.key() for each in plain.messages(topic, at)} for at in range(7)] for topic in (ours, theirs)]
    assert placed[0] == placed[1]
    assert sum(map(len, placed[0])) == 100


def test_a_topic_column_routes_each_row(both_stores):
    world, topics = both_stores, [both_stores.new_topic(), both_stores.new_topic()]
    world.produce(1)
    world.run(lambda batch: batch.produce(pa.table({"topic": topics, "value": ["a", "b"]})))
    assert [[each.value() for each in world.messages(topic)] for topic in topics] == [[b"a"], [b"b"]]


def test_to_another_cluster(both_stores, other_kafka):
    world = both_stores
    other_kafka.create_topic(out := unique("far"))
    world.produce(5)
    handler = copy_to(out, kafka=other_kafka.servers)
    assert world.fork(handler, ("published", faults.crash)).wait() == -signal.SIGKILL
    world.run(handler)
    assert len(world.messages(out, kafka=other_kafka)) == 5


def test_a_full_local_queue_waits(both_stores):
    world, out = both_stores, both_stores.new_topic()
    world.produce(500)
    world.run(copy_to(out), client_options={"queue.buffering.max.messages": 10})
    assert [each.offset() for each in world.messages(out)] == list(range(500))


def test_an_oversized_record_fails_the_batch_by_name(both_stores):
    world, out = both_stores, both_stores.new_topic(config={"max.message.bytes": "10000"})
    world.send([b"small", random.Random(0).randbytes(50_000), b"small"])
    with pytest.raises(offsets.BadRecordError, match="offset 1 makes a message of 50000 bytes"):
        world.run(lambda batch: batch.produce(batch.records, out))
    assert (world.messages(out), world.positions()) == ([], [0])


def test_two_megabytes_pass_once_the_client_limit_is_raised(plain):
    roomy = {"max.message.bytes": "3000000"}
    plain.create_topic(config=roomy)
    out = plain.new_topic(config=roomy)
    plain.kafka.produce(plain.topic, [b"x" * 2_000_000], settings={"message.max.bytes": 3_000_000})
    with pytest.raises(offsets.BatchError, match=r"client's message\.max\.bytes"):
        plain.run(copy_to(out))
    plain.run(copy_to(out), client_options={"message.max.bytes": 3_000_000})
    assert [len(each.value()) for each in plain.messages(out)] == [2_000_000]


def test_many_small_records_pass_a_small_topic_limit(plain):
    out = plain.new_topic()
    limit = ConfigEntry("max.message.bytes", "2000", incremental_operation=AlterConfigOpType.SET)
    for each in plain.kafka.admin.incremental_alter_configs(
        [ConfigResource("topic", out, incremental_configs=[limit])]
    ).values():
        each.result()
    plain.produce(2000)
    plain.run(copy_to(out))
    assert len(plain.messages(out)) == 2000


@pytest.mark.causes_retries
def test_a_transaction_that_times_out_is_named_and_written_once(both_stores):
    world, out = both_stores, both_stores.new_topic()
    world.produce(5)
    step = "moved" if world.store.startswith("kafka") else "publish_unconfirmed"

    def until_aborted():
        # The abort marker lets a read_committed reader reach the end.
        wait_until(lambda: world.high_watermark(out) > 5, "the broker to abort")

    with (
        faults.at_step(step, until_aborted),
        pytest.raises(offsets.FencedError, match=r"transaction\.timeout\.ms \(5000\)"),
    ):
        world.run(copy_to(out), client_options={"transaction.timeout.ms": 5000})
    assert (world.messages(out), world.positions()) == ([], [0])
    world.run(copy_to(out))
    assert len(world.messages(out)) == 5


def test_a_timeout_above_the_brokers_maximum_is_named(both_stores):
    both_stores.produce(1)
    with pytest.raises(offsets.ConfigError, match=r"transaction\.max\.timeout\.ms"):
        both_stores.run(copy_to(both_stores.new_topic()), client_options={"transaction.timeout.ms": 3_600_000})


def test_a_slow_handler_does_not_time_the_transaction_out(grouped):
    out = grouped.new_topic()
    grouped.produce(2)
    grouped.run(
        lambda batch: (copy_to(out)(batch), threading.Event().wait(6)),
        client_options={"transaction.timeout.ms": 5000},
    )
    assert len(grouped.messages(out)) == 2


@pytest.mark.parametrize(
    ("frame", "topic", "message"),
    [
        ({"value": ["a"]}, "no-such-topic", "has no topic no-such-topic"),
        ({"value": ["a"]}, None, "needs the column topic"),
        ({"value": [1]}, "x", "must be text or binary"),
        ({"value": ["a"], "topic": [None]}, None, "has no topic to go to"),
    ],
)
def test_bad_frames(plain, frame, topic, message):
    plain.produce(1)
    with pytest.raises(offsets.OffsetsError, match=message):
        plain.run(lambda batch: batch.produce(pa.table(frame), topic))
    assert plain.positions() == [0]


def test_a_partition_that_the_topic_lacks_fails_the_batch(plain):
    plain.produce(1)
    with pytest.raises(offsets.OffsetsError, match="partition"):
        plain.run(lambda batch: batch.produce(pa.table({"value": ["a"], "partition": [9]}), plain.new_topic()))
    assert plain.positions() == [0]


def test_output_past_the_memory_limit_waits_on_disk(plain, monkeypatch):
    monkeypatch.setattr("offsets.outputs._MOST_BYTES_IN_MEMORY", 1 << 20)
    out, held = plain.new_topic(), []

    def handler(batch):
        before = pa.total_allocated_bytes()
        for _ in range(20):
            batch.produce(pa.table({"value": [b"x" * 1000] * 1000}), out)
        held.append(pa.total_allocated_bytes() - before)

    plain.produce(1)
    plain.run(handler)
    assert held[0] < 3 << 20
    assert len(plain.messages(out)) == 20_000
