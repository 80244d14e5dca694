"""What the released code left in a store and its sinks is continued by the current code, exactly once."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict

import duckdb
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from deltalake import DeltaTable

from offsets.testing.processes import Child, wait_until
from tests.support import upgrade_job
from tests.support.world import ROOT, run_in_process, unique

RELEASED_COMMIT = "cb467d6"


@pytest.fixture(scope="session")
def released_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    command = ["git", "archive", RELEASED_COMMIT, "offsets", "migrations"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    # As in the wheel.
    (directory / "migrations").rename(directory / "offsets/migrations")
    return directory


@pytest.fixture(params=["postgres", "sqlite", "group"])
def upgrade(request, on_store, released_directory):
    return Upgrade(on_store(request.param, migrate=False), released_directory)


class Upgrade:
    """One job with every sink. A record's id is its offset."""

    def __init__(self, world, released_directory):
        self.world, self._released_directory = world, released_directory
        self.handlers = upgrade_job.Handlers(world.new_topic(), str(world.folder / "lake"), world.store == world.url)
        self.valid_ids, self.invalid_ids = [], []
        for table in ("appended", "upserted"):
            world.sql(f"CREATE TABLE {table} (id bigint, n bigint)")

    def produce_records(self, valid_count, invalid_count):
        valid, invalid = self.world.new_ids(valid_count), self.world.new_ids(invalid_count)
        self.world.send([json.dumps({"id": record_id}).encode() for record_id in (*valid, *map(str, invalid))])
        self.valid_ids += valid
        self.invalid_ids += invalid

    def run_released_code(self, *actions):
        request = {"stream": self.world.arguments(), "handlers": asdict(self.handlers), "actions": actions}
        # -P keeps the script's own directory out of sys.path.
        command = [sys.executable, "-P", upgrade_job.__file__, json.dumps(request)]
        environment = {"PYTHONPATH": str(self._released_directory), "PYTHONDONTWRITEBYTECODE": ""}
        with Child(command, self.world.folder / f"{unique('released')}.log", environment) as process:
            expected_code = -signal.SIGKILL if actions[-1][0].startswith("crash") else 0
            assert process.wait() == expected_code, process.output
        assert f"Imported {self._released_directory}/offsets/__init__.py" in process.output

    def read_files(self, name):
        return duckdb.read_parquet(f"{self.handlers.directory}/{name}/**/*.parquet").select("id").fetchall()

    def read_topic(self):
        settings = {"group.id": unique("reader"), "isolation.level": "read_committed", "enable.partition.eof": True}
        values = []
        with closing(Consumer({"bootstrap.servers": self.world.kafka.servers, **settings})) as consumer:
            consumer.assign([TopicPartition(self.handlers.topic, 0, OFFSET_BEGINNING)])
            while not (message := consumer.poll()).error():
                values.append(int(message.value()))
        assert message.error().code() == KafkaError._PARTITION_EOF
        return values

    def read_sinks(self):
        """Each id as often as it was written, by sink."""
        ids = {name: [record_id for (record_id,) in self.read_files(name)] for name in ("plain", "partitioned")}
        delta_files = DeltaTable(f"{self.handlers.directory}/delta").file_uris()
        ids["delta"] = [record_id for (record_id,) in duckdb.read_parquet(delta_files).select("id").fetchall()]
        ids["topic"] = self.read_topic()
        for table in ("appended", "upserted") if self.handlers.has_tables else ():
            ids[table] = [
                record_id for record_id, count in self.world.sql(f"SELECT id, n FROM {table}") for _ in range(count)
            ]
        return {name: sorted(found) for name, found in ids.items()}

    def list_dead_letters(self, replayed):
        letters = self.world.jobs.dead_letters(self.world.job)
        return [letter["offset"] for letter in letters if letter["replayed"] == replayed]

    def migrate_and_resume(self):
        assert run_in_process("migrate", "--store", self.world.store).exit_code == 0
        self.produce_records(2, 1)
        self.world.run(self.handlers.write_valid_records)

    def replay_dead_letters(self):
        return self.world.stream().replay_dead_letters(self.handlers.write_all_records).records

    def assert_exactly_once(self):
        assert self.replay_dead_letters() == 0
        assert self.list_dead_letters(replayed=False) == []
        topic = self.world.cluster.describe([self.handlers.topic])[1]
        wait_until(lambda: self.world.cluster.ends(topic) == self.world.cluster.ends(topic, stable=False), "the commit")
        sinks = self.read_sinks()
        assert sinks == dict.fromkeys(sinks, sorted(self.valid_ids + self.invalid_ids))
        assert not any(self.world.jobs.verify().values())


@pytest.mark.parametrize(
    "crash_point", [("publish_unconfirmed", 2), ("moved", 1)], ids=["first_sink_published", "all_sinks_published"]
)
def test_a_published_but_uncommitted_batch_is_completed(upgrade, crash_point):
    upgrade.produce_records(3, 2)
    upgrade.run_released_code(["migrate"], ["write_valid_records"])
    upgrade.produce_records(3, 1)
    upgrade.run_released_code(["crash_in_batch", *crash_point])
    assert len(upgrade.read_files("plain")) == 6

    upgrade.migrate_and_resume()
    assert upgrade.list_dead_letters(replayed=False) == upgrade.invalid_ids == [3, 4, 8, 11]
    assert upgrade.replay_dead_letters() == 4
    assert upgrade.list_dead_letters(replayed=True) == upgrade.invalid_ids
    upgrade.assert_exactly_once()


def test_an_interrupted_replay_is_completed(upgrade):
    upgrade.produce_records(2, 3)
    upgrade.run_released_code(["migrate"], ["write_valid_records"], ["crash_in_replay", "moved", 2])
    assert sorted(upgrade.read_files("plain")) == [(0,), (1,), (2,), (3,)]

    upgrade.migrate_and_resume()
    assert upgrade.list_dead_letters(replayed=True) == [2]
    assert upgrade.list_dead_letters(replayed=False) == [3, 4, 7]
    assert upgrade.replay_dead_letters() == 3
    upgrade.assert_exactly_once()


def test_dead_letters_that_a_rewind_duplicated_are_replayed_once(upgrade):
    upgrade.produce_records(2, 2)
    upgrade.run_released_code(["migrate"], ["decode_only"], ["rewind"], ["write_valid_records"])

    upgrade.migrate_and_resume()
    assert upgrade.list_dead_letters(replayed=False) == [2, 3, 6]
    assert upgrade.replay_dead_letters() == 3
    upgrade.assert_exactly_once()


def test_an_interrupted_replay_of_duplicated_dead_letters_repeats_none(upgrade):
    upgrade.produce_records(2, 3)
    upgrade.run_released_code(
        ["migrate"], ["decode_only"], ["rewind"], ["write_valid_records"], ["crash_in_replay", "moved", 2]
    )

    upgrade.migrate_and_resume()
    upgrade.replay_dead_letters()
    upgrade.assert_exactly_once()


def test_a_dead_letter_whose_record_was_written_after_a_rewind_is_not_replayed(upgrade):
    upgrade.produce_records(2, 2)
    upgrade.run_released_code(["migrate"], ["decode_only"], ["rewind"], ["write_all_records"])

    upgrade.migrate_and_resume()
    assert upgrade.list_dead_letters(replayed=False) == [6]
    assert upgrade.replay_dead_letters() == 1
    upgrade.assert_exactly_once()
