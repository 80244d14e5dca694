"""What Kafka refuses is found before any destination publishes; and clients, fencing and our own topics."""

import random
import signal

import pyarrow as pa
import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ConfigResource,
    ConfigSource,
    ResourcePatternType,
    ResourceType,
)

import offsets
from offsets.kafka.journal import COMPACTED
from offsets.kafka.producer import Transactor
from offsets.kafka.settings import KafkaSettings
from offsets.sinks.replayable import safe_name
from offsets.stores import open_store
from offsets.testing import faults
from offsets.testing.probes import SCHEMA
from offsets.testing.processes import wait_until
from tests.support.world import unique

LARGE = random.Random(0).randbytes(50_000)
# The topic's settings, a column, its usual value and the refused one.
REFUSALS = {
    "topic size": ({"max.message.bytes": "10000"}, "value", b"a", LARGE),
    "key size": ({"max.message.bytes": "10000"}, "key", b"a", LARGE),
    "header size": ({"max.message.bytes": "10000"}, "headers", [], [{"key": "h", "value": LARGE}]),
    "client size": ({}, "value", b"a", b"a" * 1_100_000),
    "partition": ({}, "partition", 0, 9),
    "null key": ({"cleanup.policy": "compact"}, "key", b"a", None),
    "late timestamp": ({}, "timestamp", None, 4 * 10**12),
    "early timestamp": ({"message.timestamp.before.max.ms": "600000"}, "timestamp", None, 5),
}


def create_handler(probes, topic, column, usual, unusual):
    """Writes files and messages, in which the record with id 1 has the `unusual` value."""

    def handler(batch):
        rows = batch.json(SCHEMA)
        probes.write(batch, rows)
        values = pa.array([unusual if number == 1 else usual for number in rows["id"].to_pylist()])
        batch.produce(pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | {column: values}), topic)

    return handler


def allow_only(world, topic, *operations):
    bindings = [
        AclBinding(
            ResourceType.TOPIC, topic, ResourcePatternType.LITERAL, "User:*", "*", operation, AclPermissionType.ALLOW
        )
        for operation in operations
    ]
    for request in world.kafka.admin.create_acls(bindings).values():
        request.result()
    wait_until(lambda: not world.cluster.topic_settings([topic], "cleanup.policy"), "the ACLs to apply")


def assert_nothing_published(world, probes, topic):
    assert (probes.read("files"), world.messages(topic), world.positions()) == ([], [], [0])
    # A batch that is marked as publishing would need force.
    world.jobs.reset(world.job, to_current=True, all_topics=True, execute=True)


@pytest.mark.parametrize("store", ["sqlite", "group"])
@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refused_message_is_named_before_files_are_published(on_store, store, refusal):
    world, (config, *values) = on_store(store), REFUSALS[refusal]
    probes, topic = world.probes("files"), world.new_topic(config=config)
    world.produce(3)
    with pytest.raises(offsets.BadRecordError) as raised:
        world.run(create_handler(probes, topic, *values))
    assert (raised.value.topic, raised.value.offset) == (world.topic, 1)
    assert_nothing_published(world, probes, topic)


@pytest.mark.parametrize("refusal", ["topic size", "null key", "early timestamp"])
def test_a_refusal_is_found_without_the_right_to_see_topic_settings(grouped, refusal):
    config, *values = REFUSALS[refusal]
    probes, topic = grouped.probes("files"), grouped.new_topic(config=config)
    allow_only(grouped, topic, AclOperation.READ, AclOperation.WRITE)
    grouped.produce(3)
    with pytest.raises(offsets.BadRecordError, match="offset 1 "):
        grouped.run(create_handler(probes, topic, *values))
    assert_nothing_published(grouped, probes, topic)


@pytest.mark.parametrize("store", ["sqlite", "group"])
def test_a_denied_topic_is_named_before_files_are_published(on_store, store):
    world = on_store(store)
    probes, topic = world.probes("files"), world.new_topic()
    allow_only(world, topic, AclOperation.READ)
    world.produce(3)
    with pytest.raises(offsets.ConfigError, match=f"denied the right to write to the topic {topic}"):
        world.run(create_handler(probes, topic, "value", "a", "a"))
    assert_nothing_published(world, probes, topic)


def test_skipping_an_oversized_record_and_replaying_it_repeats_nothing(both_stores):
    world = both_stores
    probes, topic = world.probes("files"), world.new_topic(config={"max.message.bytes": "10000"})
    handler = create_handler(probes, topic, "value", b"a", LARGE)
    world.produce(3)
    with pytest.raises(offsets.BadRecordError, match=f"skip {world.job} {world.topic}:0:1"):
        world.run(handler)
    world.jobs.skip(world.job, f"{world.topic}:0:1", execute=True)
    world.run(handler)
    world.stream().replay_dead_letters(create_handler(probes, topic, "value", b"a", b"a"))
    assert (sorted(probes.read("files")), len(world.messages(topic))) == ([0, 1, 2], 3)


@pytest.mark.parametrize("store", ["sqlite", "group"])
def test_a_refused_message_is_found_among_many_with_no_topic_settings(on_store, store):
    world = on_store(store)
    topic = world.new_topic(2, {"cleanup.policy": "compact"})
    allow_only(world, topic, AclOperation.READ, AclOperation.WRITE)
    keys = [None if number == 23_456 else str(number) for number in range(40_000)]
    world.produce(1)
    with pytest.raises(offsets.BatchError, match=r"Row 23457 of the frame .* has no key"):
        world.run(lambda batch: batch.produce(pa.table({"key": keys, "value": ["x" * 100] * len(keys)}), topic))
    assert world.messages(topic) == []


def test_a_message_that_fits_once_compressed_is_written_once(grouped):
    probes, topic = grouped.probes("files"), grouped.new_topic(config={"max.message.bytes": "10000"})
    grouped.produce(3)
    grouped.run(create_handler(probes, topic, "value", b"a", b"a" * 50_000))
    assert [len(message.value()) for message in grouped.messages(topic)] == [1, 50_000, 1]


@pytest.mark.parametrize(
    ("column", "usual", "unusual"),
    [
        ("timestamp", 5, 0),
        ("timestamp", 5.0, 5.5),
        ("partition", 0, -1),
        ("partition", 0.0, 0.5),
        ("headers", [], [{"key": None, "value": b""}, {"key": "h", "value": b""}]),
    ],
)
def test_a_value_that_a_message_would_not_keep_names_its_record(on_store, column, usual, unusual):
    world = on_store("sqlite")
    world.produce(3)
    with pytest.raises(offsets.BadRecordError, match="offset 1 "):
        world.run(create_handler(world.probes(), world.new_topic(), column, usual, unusual))


def test_a_destination_topic_is_not_taken_for_the_source_of_a_record(on_store):
    world = on_store("sqlite")
    frame = pa.table({"topic": [world.new_topic()], "partition": [0], "offset": [0], "value": ["a"], "timestamp": [0]})
    world.produce(1)
    with pytest.raises(offsets.BatchError, match="Row 1 of the frame"):
        world.run(lambda batch: batch.produce(frame))


@pytest.mark.parametrize("store", ["sqlite", "group"])
def test_distinct_kafka_mappings_have_distinct_clients_and_markers(on_store, store):
    world = on_store(store)
    topic = world.new_topic(config={"max.message.bytes": "3000000"})
    brokers = {"bootstrap.servers": world.kafka.servers}

    def create_two_client_handler(max_bytes):
        def handler(batch):
            batch.produce(pa.table({"value": ["a"]}), topic, kafka=brokers | {"message.max.bytes": 1000})
            batch.produce(
                pa.table({"value": ["b" * 2_000_000]}), topic, kafka=brokers | {"message.max.bytes": max_bytes}
            )

        return handler

    world.produce(2)
    job = world.fork(create_two_client_handler(3_000_000), ("published", faults.crash), max_offsets=1)
    assert job.wait() == -signal.SIGKILL
    with pytest.raises(offsets.BatchError, match="partly published"):
        world.run(create_two_client_handler(1000))
    world.run(create_two_client_handler(4_000_000))
    assert sorted(len(message.value()) for message in world.messages(topic)) == [1, 1, 2_000_000, 2_000_000]


@pytest.mark.causes_retries
@pytest.mark.parametrize("step", ["handled", "publishing"])
def test_an_old_run_that_wakes_does_not_end_the_new_run(plain, step):
    probes = plain.probes("produce")
    plain.produce(4)
    old_run = plain.fork_frozen(probes.handle, step, max_offsets=2)

    def wake_old_run():
        old_run.signal(signal.SIGCONT)
        assert (old_run.wait(), "FencedError" in old_run.output) == (1, True)

    with faults.at_step("publish_unconfirmed", wake_old_run):
        plain.run(probes.handle)
    assert probes.read("produce") == plain.produced


@pytest.mark.causes_retries
def test_a_run_whose_transactional_id_is_taken_by_a_fenced_run_goes_on(plain):
    probes = plain.probes("produce")
    plain.produce(2)

    def take_transactional_id():
        with open_store(plain.store) as store:
            transactional_id = f"offsets-{safe_name(plain.job)}-{store.status(plain.job).state.generation}"
        Transactor(KafkaSettings(plain.kafka.servers), transactional_id, plain.topic)

    calls = []
    with faults.at_step("publish_unconfirmed", take_transactional_id):
        plain.run(lambda batch: (calls.append(batch.number), probes.handle(batch)))
    assert (probes.read("produce"), calls) == ([0, 1], [1, 1])


@pytest.mark.parametrize("policy", ["delete", "compact,delete"])
def test_a_marker_topic_that_expires_records_is_refused(plain, monkeypatch, policy):
    marker_topic = plain.new_topic(config={"cleanup.policy": policy, "retention.ms": "604800000"})
    monkeypatch.setattr("offsets.sinks.topic.MARKER_TOPIC", marker_topic)
    probes = plain.probes("produce")
    plain.produce(1)
    with pytest.raises(offsets.ConfigError, match=f"--topic {marker_topic} --add-config cleanup.policy=compact"):
        plain.run(probes.handle)
    assert probes.read("produce") == []


def test_a_compacted_topic_is_refused_for_records_that_share_a_key(plain):
    topic = plain.new_topic(config={"cleanup.policy": "compact,delete", "retention.ms": "-1"})
    plain.cluster.ensure_topic(topic, 1, COMPACTED)
    with pytest.raises(offsets.ConfigError, match=r"cleanup\.policy=delete"):
        plain.cluster.ensure_topic(topic, 1, {"cleanup.policy": "delete"})


def test_a_new_topic_does_not_inherit_the_cleanup_policy_of_the_broker(plain):
    plain.cluster.ensure_topic(topic := unique("own"), 1, {})
    [request] = plain.kafka.admin.describe_configs([ConfigResource("topic", topic)]).values()
    policy = request.result()["cleanup.policy"]
    assert (policy.value, policy.source) == ("delete", ConfigSource.DYNAMIC_TOPIC_CONFIG.value)
