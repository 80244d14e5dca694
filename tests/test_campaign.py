"""A slice of the campaign, proof that its checker can fail, and what else needs three brokers."""

import json
import subprocess
import sys
from unittest.mock import patch

import confluent_kafka
import pytest
from confluent_kafka import ElectionType, TopicPartition
from confluent_kafka.cimpl import NewTopic

import offsets
from offsets.kafka.cluster import Cluster
from offsets.kafka.groups import Group, as_commits
from offsets.kafka.producer import Transactor
from offsets.kafka.settings import KafkaSettings
from offsets.model import Partition
from offsets.patience import patiently
from offsets.testing.campaign.checker import Snapshot, snapshot_faults
from offsets.testing.campaign.runner import run_schedule
from offsets.testing.campaign.schedule import FAULTS, Schedule, Strike, schedule_of
from offsets.testing.campaign.servers import Servers
from offsets.testing.forks import Fork
from offsets.testing.probes import OTHER_SINKS, SCHEMA, SQL_SINKS
from offsets.testing.processes import wait_until
from tests.support.world import unique

pytestmark = [pytest.mark.xdist_group("campaign"), pytest.mark.causes_retries]


@pytest.fixture(scope="module")
def servers():
    with Servers() as running:
        yield running


def test_a_seed_is_one_schedule_and_the_seeds_cover_everything():
    schedules = [schedule_of(seed) for seed in range(256)]
    assert schedules == [schedule_of(seed) for seed in range(256)]
    assert {fault for each in schedules for strike in each.strikes for fault in strike.faults} == set(FAULTS)
    pairs = {(each.store, sink) for each in schedules for sink in each.sinks}
    assert len(pairs) == 3 * len(SQL_SINKS) + 4 * len(OTHER_SINKS)


@pytest.mark.parametrize("seed", [0, 1, 3, 6])
def test_a_slice(servers, seed):
    schedule = schedule_of(seed)
    result = run_schedule(servers, schedule, 20_000)
    assert not result.findings, "\n".join(result.findings)
    assert result.fired.total() == sum(len(strike.faults) for strike in schedule.strikes)
    assert min(result.committed - 20_000, result.aborted - 1) >= 0


def decoded(batch):
    return batch.json(SCHEMA, on_error="dead_letter")


def commits_apart(probes):
    def handler(batch):
        values = ", ".join(f"({number}, 1, 0, 0)" for number in decoded(batch)["id"].to_pylist() or [-1])
        probes.sql(f"INSERT INTO {probes.place('append')} (id, n, _partition, _offset) VALUES {values}")

    return handler


def moves_first(probes):
    return lambda batch: batch.number == 2 or probes.handle(batch)


def reads_uncommitted(probes):
    def handler(batch):
        # It takes effect when the job next connects.
        patch.dict("offsets.kafka.clients.EXPLICIT_READS", {"isolation.level": "read_uncommitted"}).start()
        probes.handle(batch)

    return handler


def reverses(probes):
    return lambda batch: probes.write(batch, decoded(batch).sort_by([("id", "descending")]))


def writes_late(probes):
    def handler(batch):
        probes.handle(batch)
        if batch.number == 1:
            batch.connection.exec_driver_sql(f"CREATE TABLE held AS TABLE {table}; DELETE FROM {table}")
        if batch.number == 4:
            batch.connection.exec_driver_sql(f"INSERT INTO {table} TABLE held")

    table = probes.place("append")
    return handler


@pytest.mark.parametrize(
    ("committer", "fault", "finding"),
    [
        (commits_apart, "driver_killed", "repeated"),
        (moves_first, "driver_killed", "lost"),
        (reads_uncommitted, "connection_cut", "aborted yet delivered"),
        (reverses, "driver_killed", "out of order"),
        (writes_late, "driver_killed", "rows and positions disagree"),
    ],
)
def test_the_checker_catches_a_broken_committer(servers, committer, fault, finding):
    schedule = Schedule(1, "postgres", "arrow", ("append",), (Strike((fault,), "handled"),) * 5)
    findings = "\n".join(run_schedule(servers, schedule, 30_000, committer).findings)
    assert (finding in findings, "Traceback" in findings) == (True, False), findings


def test_the_checker_catches_positions_that_retreat():
    assert "retreated" in next(snapshot_faults([Snapshot({0: 5}), Snapshot({0: 4})], {}))


def test_offsets_can_be_listed_again_after_a_leader_has_moved(servers):
    first, second, _ = servers.brokers
    source = Partition(unique("topic"), 0)
    second.admin.create_topics([NewTopic(source.topic, 1, replica_assignment=[[0, 1, 2]])])[source.topic].result()
    second.wait_for_leaders(source.topic, 1)
    first.broker.process.terminate()
    first.broker.wait()
    first.kill()
    first.start()
    wait_until(first.is_in_sync, "the broker to follow")
    cluster = Cluster(KafkaSettings(first.servers))
    assert patiently(20)(cluster.ends)([source]) == {source: 0}

    def has_moved_back():
        second.admin.elect_leaders(ElectionType.PREFERRED, [TopicPartition(*source)]).exception()
        return second.admin.list_topics(source.topic, 30).topics[source.topic].partitions[0].leader == 0

    wait_until(has_moved_back, "the election")
    second.wait_for_leaders(source.topic, 1)
    # The client's first try carries the old leader's epoch.
    assert cluster.ends([source]) == {source: 0}


def test_offsets_are_committed_after_the_groups_coordinator_has_left(servers):
    kafka, name = servers.kafka, unique("group")
    kafka.create_topic(name)
    address = kafka.servers

    def commit_twice(line):
        transactor = Transactor(KafkaSettings(address), name, name)
        group = confluent_kafka.Consumer({"bootstrap.servers": address, "group.id": name}).consumer_group_metadata()

        @patiently(60)
        def commit(offsets):
            with transactor.transaction():
                transactor.send(name, b"")
                if offsets:
                    transactor.producer.send_offsets_to_transaction(as_commits(offsets), group, 15)

        commit({(name, 0): 1})
        line.send(None)
        gone = line.recv()
        wait_until(lambda: gone not in transactor.producer.list_topics(name, 30).brokers, "the broker to leave")
        # This opens every connection that is needed, so that none wakes librdkafka later by chance.
        commit({})
        commit({(name, 0): 2})

    with Fork(commit_twice, servers.folder / f"{name}.log") as job:
        job.line.recv()
        number = kafka.admin.describe_consumer_groups([name])[name].result().coordinator.id
        coordinator = servers.brokers[number]
        coordinator.broker.process.terminate()
        coordinator.broker.wait()
        try:
            job.line.send(number)
            assert job.wait(100) == 0, job.output
            assert Group(KafkaSettings(address), name).offsets([Partition(name, 0)], stable=True) == {(name, 0): 2}
        finally:
            coordinator.kill()
            coordinator.start()
            wait_until(coordinator.is_in_sync, "the broker to catch up")


@pytest.mark.parametrize("regrown", [2, 8])
def test_an_unclean_election_is_noticed_even_if_the_log_has_grown_again(servers, make_world, postgres_url, regrown):
    leader, follower, _ = servers.brokers
    world = make_world(postgres_url, broker=leader)
    topic = NewTopic(world.topic, 1, replica_assignment=[[0, 1]], config={"min.insync.replicas": "1"})
    leader.admin.create_topics([topic])[world.topic].result()
    leader.wait_for_leaders(world.topic, 1)
    world.partitions = 1
    world.produce(5)
    follower.broker.process.terminate()
    follower.broker.wait()
    world.produce(5)
    world.run()
    leader.kill()
    follower.start()

    def is_elected():
        follower.admin.elect_leaders(ElectionType.UNCLEAN, [TopicPartition(world.topic, 0)]).exception()
        return follower.admin.list_topics(world.topic, 30).topics[world.topic].partitions[0].leader == 1

    wait_until(is_elected, "the election")
    leader.start()
    wait_until(leader.is_in_sync, "the old leader to follow")
    world.produce(regrown)
    with pytest.raises(offsets.DataLossError, match="was cut at 5, and the job had reached 10"):
        world.run()
    world.run(on_data_loss="skip")
    world.assert_exactly_once()


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_the_whole_campaign():
    ended = subprocess.run([sys.executable, "-m", "offsets.testing.campaign"], stdout=subprocess.PIPE)
    print(ended.stdout.decode())
    summary = json.loads(ended.stdout)
    assert (ended.returncode, summary["failed_seeds"]) == (0, [])
    assert min(summary["runs"] / 250, summary["faults"] / 2000, summary["committed"] / 25e6) >= 1
