import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer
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
from offsets.kafka.groups import Group
from offsets.kafka.settings import KafkaSettings
from offsets.model import Partition
from offsets.stores.group.records import topic_stem
from offsets.testing import LocalKafka
from offsets.testing.processes import wait_until
from tests.support.servers import consumer_groups, described_offsets
from tests.support.world import assert_exactly_once


def group_of(world):
    return Group(world.cluster.settings, world.job)


def test_kafkas_tool_sees_the_offsets_and_its_reset_is_honoured(grouped):
    probes = grouped.probes("produce", "files")
    grouped.create_topic(2)
    grouped.produce(7)
    grouped.run(probes.handle, store=offsets.GroupStore(grouped.job))
    assert described_offsets(grouped.kafka, grouped.job) == grouped.positions() == [4, 3]
    consumer_groups(
        grouped.kafka, grouped.job, "--reset-offsets", "--topic", f"{grouped.topic}:0", "--to-offset", 2, "--execute"
    )
    assert grouped.positions() == [2, 3]
    grouped.run(probes.handle)
    for sink in probes.sinks:
        assert_exactly_once(probes.read(sink), [*grouped.produced, 4, 6])
    assert "reset from outside" in grouped.history("reset")[0]["message"]
    assert grouped.cli("verify").returncode == 0
    assert json.loads(grouped.cli("show", "--json").stdout)["jobs"][0]["total_lag"] == 0


def test_an_existing_groups_offsets_are_adopted(grouped):
    probes = grouped.probes("produce")
    grouped.produce(5)
    group_of(grouped).commit({Partition(grouped.topic, 0): 3})
    grouped.run(probes.handle, start="latest")
    assert probes.read("produce") == [3, 4]


def test_a_live_member_is_named_before_anything_is_written(grouped):
    probes = grouped.probes("produce", "files")
    grouped.produce(2)
    stream = grouped.start(probes.handle)
    wait_until(lambda: probes.read("produce"), "the first batch")
    settings = {"group.id": grouped.job, "client.id": "squatter", "enable.auto.commit": False}
    member = Consumer({"bootstrap.servers": grouped.kafka.servers, **settings})
    grouped.callback(member.close)
    member.subscribe([grouped.topic])
    wait_until(lambda: member.poll(0.05) or member.assignment(), "the member to join")
    grouped.produce(2)
    with pytest.raises(offsets.ConfigError, match="live member, squatter"):
        stream.outcome.result(60)
    with pytest.raises(offsets.ConfigError, match="live member, squatter"):
        grouped.jobs.reset(grouped.job, to_earliest=True, all_topics=True, execute=True)
    assert (probes.read("produce"), probes.read("files"), grouped.positions()) == ([0, 1], [0, 1], [2])


def test_vanished_offsets_are_not_taken_for_a_first_launch(grouped):
    probes = grouped.probes("produce")
    grouped.produce(3)
    grouped.run(probes.handle)
    group_of(grouped).delete()
    grouped.produce(2)
    with pytest.raises(offsets.DataLossError, match=r"expired or were deleted.*--to-current"):
        grouped.run(probes.handle)
    grouped.jobs.reset(grouped.job, to_current=True, all_topics=True, execute=True)
    grouped.run(probes.handle)
    assert probes.read("produce") == grouped.produced


def test_an_idle_job_commits_its_offsets_again(grouped, monkeypatch):
    monkeypatch.setattr("offsets.stores.group.lease.RECOMMIT_SECONDS", 0.2)
    grouped.create_topic(2)
    grouped.produce(1)
    grouped.start(lambda _: None)
    wait_until(lambda: sum(group_of(grouped).offsets().values()), "the batch")
    group_of(grouped).delete()
    assert sorted(wait_until(group_of(grouped).offsets, "the offsets to come back").values()) == [0, 1]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_offsets_outlive_their_retention_while_the_job_runs_and_no_longer(make_world, tmp_path):
    short = {"offsets.retention.minutes": 1, "offsets.retention.check.interval.ms": 1000}
    with LocalKafka(tmp_path / "kafka", settings=short) as kafka:
        running, stopped = (make_world(f"sqlite:///{tmp_path}/a.db", broker=kafka) for _ in range(2))
        for world in (running, stopped):
            world.store = offsets.GroupStore(world.job, kafka=kafka.servers)
            world.create_topic(2)
            world.produce(2)
            world.run(lambda _: None)
        stream = running.start(lambda _: None)
        wait_until(lambda: not group_of(stopped).offsets(), "the offsets to expire", 200)
        assert list(group_of(running).offsets().values()) == [1, 1]
        with pytest.raises(offsets.DataLossError, match="expired"):
            stopped.run(lambda _: None)
        stream.stop()
        stream.outcome.result()


def test_a_missing_acl_is_named(grouped):
    grouped.produce(1)
    rule = "User:ANONYMOUS", "*", AclOperation.ALL, AclPermissionType.DENY
    denial = AclBinding(ResourceType.GROUP, grouped.job, ResourcePatternType.LITERAL, *rule)
    grouped.kafka.admin.create_acls([denial])[denial].result()

    def refusal():
        try:
            grouped.run(lambda _: None)
        except offsets.ConfigError as error:
            return str(error)

    assert f"the group {grouped.job}" in (message := wait_until(refusal, "the ACL to apply"))
    assert "Grant the missing ACL" in message


def test_sql_methods_say_which_store_they_need(grouped):
    grouped.produce(1)
    with pytest.raises(offsets.ConfigError, match="A group store has no database"):
        grouped.run()
    assert grouped.positions() == [0]


def test_a_group_serves_one_job(grouped):
    grouped.produce(1)
    grouped.run(lambda _: None)
    with pytest.raises(offsets.ConfigError, match="belongs to job"):
        grouped.run(lambda _: None, job="another")


def test_a_recreated_topic_is_named(grouped):
    grouped.produce(2)
    grouped.run(lambda _: None)
    grouped.delete_topic()
    grouped.create_topic()
    grouped.produce(5)
    with pytest.raises(offsets.DataLossError, match="recreated"):
        grouped.run(lambda _: None)
    assert grouped.run(lambda _: None, on_data_loss="skip").records == 5


def test_a_newer_format_is_refused(grouped):
    grouped.produce(1)
    grouped.run(lambda _: None)
    [topic] = (
        name
        for name in grouped.kafka.admin.list_topics().topics
        if name.startswith(f"offsets-{grouped.job.replace('_', '-')}") and name.endswith(".state")
    )
    producer = grouped.kafka.producer()
    producer.produce(topic, b'{"format": 99}', b"job", 0)
    producer.flush()
    with pytest.raises(offsets.StoreError, match="Upgrade"):
        grouped.report()


@pytest.mark.causes_retries
def test_requests_that_outwait_a_dead_coordinator_do_not_abort_the_process(make_world, other_kafka, tmp_path):
    world = make_world(f"sqlite:///{tmp_path}/a.db", broker=other_kafka)
    world.produce(1)
    servers, name, positions = other_kafka.servers, world.job, {Partition(world.topic, 0): 1}

    def work(line):
        groups = [Group(KafkaSettings(servers), name) for _ in range(3)]
        calls = groups[0].refuse_members, lambda: groups[1].commit(positions), groups[2].delete
        for _ in ("up", "down", "back"):
            line.recv()
            with ThreadPoolExecutor(3) as pool:
                line.send([type(each.exception()).__name__ for each in [pool.submit(call) for call in calls]])

    def outcomes():
        job.line.send("go")
        assert job.line.poll(120), job.output
        return set(job.line.recv())

    job = world.in_a_fork(work)
    assert outcomes() == {"NoneType"}
    other_kafka.kill()
    try:
        assert outcomes() == {"UnavailableError"}
    finally:
        other_kafka.start()
    assert outcomes() == {"NoneType"}
    assert job.wait() == 0, job.output


def test_the_topics_of_the_store_name_their_cleanup_policy(grouped):
    grouped.produce(1)
    grouped.run(lambda batch: batch.dead_letter(batch.records, "is held back"))
    stem = topic_stem(grouped.job)
    expected = {f"{stem}.state": "compact", f"{stem}.history": "delete", f"{stem}.dead-letters": "delete"}
    for topic, policy in expected.items():
        [request] = grouped.kafka.admin.describe_configs([ConfigResource("topic", topic)]).values()
        entry = request.result()["cleanup.policy"]
        assert (entry.value, ConfigSource(entry.source)) == (policy, ConfigSource.DYNAMIC_TOPIC_CONFIG)


def test_a_replay_continues_after_the_offsets_of_its_group_have_expired(grouped):
    for _ in range(2):
        grouped.produce(1)
        grouped.run(lambda batch: batch.dead_letter(batch.records, "is held back"))
        assert grouped.stream().replay_dead_letters(lambda _: None).records == 1
        Group(grouped.cluster.settings, f"{grouped.job}.dead-letters").delete()
