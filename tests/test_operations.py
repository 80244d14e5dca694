"""reset, import, export, delete and the ledger's pruning."""

import json
import re
import signal
import sys
from datetime import UTC, datetime, timedelta

import pytest

import offsets
from offsets.kafka.groups import Group
from offsets.model import Partition
from offsets.testing import faults
from offsets.testing.processes import Child
from tests.support.job import load
from tests.support.servers import consumer_groups
from tests.support.world import order, run_in_process, unique

HOUR_AGO = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)


def ignore(_):
    pass


def stamped(world):
    """Ten records a minute apart in each of three partitions; the job and a group stand at 5, 6 and 7."""
    world.create_topic(3)
    producer = world.kafka.producer()
    for minute in range(10):
        for partition in range(3):
            stamp = (HOUR_AGO + timedelta(minutes=minute + 20 * (partition == 2))).timestamp()
            producer.produce(world.topic, order(minute), partition=partition, timestamp=int(stamp * 1000))
    producer.flush()
    world.run(ignore, until={world.topic: {0: 5, 1: 6, 2: 7}})
    world.expire(3)
    Group(world.cluster.settings, group := unique("theirs")).commit(
        {Partition(world.topic, n): 5 + n for n in range(3)}
    )
    return group


def lines(text):
    return sorted(line for line in text.splitlines() if line.count(",") == 2 and " " not in line)


def test_each_flag_gives_the_offsets_that_kafkas_tool_gives(plain, tmp_path):
    group, moment = stamped(plain), HOUR_AGO + timedelta(minutes=4, seconds=30)
    (tmp_path / "ours.csv").write_text(f"{plain.topic},0,1\n{plain.topic},2,4\n")
    everything, some = ["--all-topics"], ["--topic", f"{plain.topic}:0,2"]
    cases = [
        ["--to-earliest", *everything],
        ["--to-latest", "--topic", plain.topic],
        ["--to-current", *everything],
        ["--to-offset", 2, *everything],
        ["--to-offset", 99, *some],
        ["--shift-by", -4, *everything],
        ["--shift-by", 4, *some],
        ["--to-datetime", f"{moment:%Y-%m-%dT%H:%M:%S}.000", *everything],
        ["--to-datetime", (moment + timedelta(minutes=10)).astimezone().isoformat("T", "milliseconds"), *everything],
        ["--by-duration", f"PT{(datetime.now(UTC) - moment + timedelta(minutes=15)).seconds}S", *everything],
        ["--by-duration", "PT1M", *everything],
        ["--from-file", tmp_path / "ours.csv", *everything],
    ]
    for flags in cases:
        theirs = lines(consumer_groups(plain.kafka, group, "--reset-offsets", "--dry-run", "--export", *flags))
        assert (
            lines(run_in_process("reset", plain.job, "--store", plain.url, "--export", *flags).stdout) == theirs != []
        ), flags
    assert plain.positions() == [5, 6, 7]


def test_each_reads_the_others_csv(plain, tmp_path):
    group, file = stamped(plain), tmp_path / "offsets.csv"
    file.write_text(
        consumer_groups(plain.kafka, group, "--reset-offsets", "--dry-run", "--export", "--all-topics", "--shift-by", 1)
    )
    plain.jobs.reset(plain.job, from_file=file, execute=True)
    assert plain.positions() == [6, 7, 8]
    file.write_text(plain.cli("export").stdout)
    consumer_groups(plain.kafka, group, "--reset-offsets", "--execute", "--all-topics", "--from-file", file)
    assert sorted(Group(plain.cluster.settings, group).offsets().values()) == [6, 7, 8]


def test_the_preview_and_the_record_of_a_reset(plain):
    plain.produce(10)
    plain.run(until={plain.topic: {0: 8}})
    plain.expire(2)
    preview = plain.cli("reset", "--all-topics", "--to-offset", 0)
    assert preview.stdout.splitlines()[1].split()[2:] == ["0", "8", "2", "6", "0"]
    for words in ("6 offsets will be repeated and 0 skipped", "where its log starts", "table sink", "Add --execute"):
        assert words in preview.stderr
    assert plain.positions() == [8]
    assert "taken as UTC" in plain.jobs.reset(plain.job, to_datetime="2020-01-01 00:00", all_topics=True)["notes"][0]
    assert plain.cli("reset", "--all-topics", "--to-offset", 0, "--execute", "--reason", "bad deploy").returncode == 0
    [entry] = plain.history("reset")
    assert ("@" in entry["message"], entry["message"].endswith(": bad deploy")) == (True, True)
    assert plain.report()["health"] == "STOP"
    plain.run()
    assert len({each["generation"] for each in plain.history("batch")}) == 2
    assert (len(plain.landed()), plain.jobs.verify(plain.job)) == (16, {plain.job: []})


def test_to_a_batch(each_store):
    world = each_store
    world.create_topic(2)
    for partitions in ([0, 1], [0], [1], [0]):
        world.produce(2, partitions)
        world.run(ignore)
    world.jobs.reset(world.job, to_batch=3, execute=True)
    assert world.positions() == [3, 1]
    with pytest.raises(offsets.ConfigError, match="no batch 9"):
        world.jobs.reset(world.job, to_batch=9)


def test_a_running_job_is_refused(each_store):
    world = each_store
    world.produce(2)
    stream = world.start(lambda _: faults.hold_until_stopped(stream))
    world.wait_for_a_batch_in_flight()
    for change in (
        lambda: world.jobs.reset(world.job, to_latest=True, all_topics=True, execute=True),
        lambda: world.jobs.delete(world.job, execute=True),
    ):
        with pytest.raises(offsets.FencedError, match="Stop it first"):
            change()
    stream.stop()
    assert stream.outcome.result(30).records == 2


def test_a_job_moves_to_another_cluster_by_time(plain, other_kafka):
    plain.produce(10)
    plain.run()
    other_kafka.create_topic(plain.topic)
    other_kafka.produce(plain.topic, [order(10)])
    there = offsets.Jobs(plain.url, kafka=other_kafka.servers)
    with pytest.raises(offsets.ConfigError, match="not the one that the job read"):
        there.reset(plain.job, shift_by=1, all_topics=True)
    there.reset(plain.job, by_duration="PT1H", all_topics=True, execute=True)
    plain.run(kafka=other_kafka.servers)
    assert sorted(plain.landed()) == list(range(11))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--all-topics"], "exactly one of --to-earliest"),
        (["--to-latest", "--to-earliest", "--all-topics"], "exactly one"),
        (["--to-latest"], "either --all-topics"),
        (["--to-latest", "--topic", "other"], "does not read other"),
        (["--to-latest", "--topic", "{topic}:7"], "no partition"),
        (["--to-datetime", "03/04/2026", "--all-topics"], "year first"),
        (["--by-duration", "5m", "--all-topics"], "PT30M"),
        (["--from-file", "absent.csv"], "Cannot read absent.csv"),
        (["--to-latest", "--all-topics", "--dry-run"], "not both"),
    ],
)
def test_bad_flags_move_nothing(plain, flags, message):
    plain.produce(2)
    plain.run(until={plain.topic: {0: 1}})
    with pytest.raises(offsets.ConfigError, match=message):
        run_in_process(
            "reset", plain.job, "--store", plain.url, "--execute", *(each.format(topic=plain.topic) for each in flags)
        )
    assert plain.positions() == [1]


def test_a_job_moves_between_the_stores(grouped, tmp_path):
    world, probes, group_url = grouped, grouped.probes("produce"), grouped.store
    world.create_topic(2)
    world.produce(3)
    world.run(probes.handle)
    offsets.Jobs(world.url, kafka=world.kafka.servers).import_(world.job, from_group=world.job, execute=True)
    world.store = world.url
    world.produce(3)
    world.run(probes.handle)
    (tmp_path / "offsets.json").write_text(world.cli("export", "--json").stdout)
    assert json.loads((tmp_path / "offsets.json").read_text()) == {world.topic: {"0": 4, "1": 2}}
    world.store = f"{group_url}-new"
    assert world.cli("import", "--from-file", tmp_path / "offsets.json", "--execute").returncode == 0
    world.produce(3)
    world.run(probes.handle)
    assert sorted(probes.read("produce")) == world.produced


@pytest.mark.parametrize(("row", "message"), [("0,99", "truncated|past"), ("0,0", "deleted"), ("5,1", "does not list")])
def test_an_import_needs_no_broker_and_the_first_launch_checks_it(plain, tmp_path, row, message):
    plain.produce(5)
    plain.expire(2)
    (file := tmp_path / "offsets.csv").write_text(f"{plain.topic},{row}\n")
    assert not plain.jobs.import_(plain.job, from_file=file)["executed"]
    assert plain.jobs.show() == []
    plain.jobs.import_(plain.job, from_file=file, execute=True)
    with pytest.raises(offsets.OffsetsError, match=message):
        plain.run()
    assert plain.landed() == []


def test_a_mistyped_topic_in_an_import_does_not_start_the_real_one_afresh(plain, tmp_path):
    plain.produce(2)
    (file := tmp_path / "offsets.csv").write_text(f"{plain.topic.upper()},0,1\n")
    plain.jobs.import_(plain.job, from_file=file, execute=True)
    with pytest.raises(offsets.ConfigError, match="mistyped"):
        plain.run()
    file.write_text(f"{plain.topic},0,1\n")
    plain.jobs.import_(plain.job, from_file=file, execute=True)
    assert plain.run().records == 1


def test_a_preview_of_an_import_works_before_the_store_exists(tmp_path, kafka):
    (file := tmp_path / "offsets.csv").write_text("orders,0,1\n")
    for store in (f"sqlite:///{tmp_path}/new.db", f"kafka://{kafka.servers}/{unique('new')}"):
        with pytest.raises(offsets.StoreError, match="migrate"):
            offsets.Jobs(store).import_("orders", from_file=file)
    assert not (tmp_path / "new.db").exists()


def test_delete(both_stores):
    world = both_stores
    world.produce(2)
    world.run(ignore)
    preview = world.cli("delete")
    assert ("history of 1 batches" in preview.stderr, world.positions()) == (True, [2])
    assert world.cli("delete", "--execute").returncode == 0
    assert world.run(ignore).records == 2


def test_the_ledger_is_pruned_by_age_and_still_verifies(either):
    either.produce(6)
    either.run(max_offsets=1)
    either.sql("UPDATE offsets_batches SET completed_at = '2020-01-01 00:00:00' WHERE number <= 4")
    either.produce(1)
    either.run(load)
    assert either.sql("SELECT number FROM offsets_batches ORDER BY 1") == [(5,), (6,), (7,)]
    either.assert_exactly_once()
    either.sql("DELETE FROM offsets_batches WHERE number = 6")
    assert either.jobs.verify(either.job)[either.job]


def test_each_command_has_an_example():
    listing = run_in_process("--help").stdout
    commands = re.findall(r"^  ([a-z][a-z-]+)  ", listing, re.MULTILINE)
    assert len(commands) == 16
    assert all(
        f"offsets {name}" in " ".join(run_in_process(name, "--help").stdout.partition("Example:")[2].split())
        for name in commands
    )


def test_watch_shows_the_job_again_as_it_moves(plain, tmp_path):
    plain.produce(1)
    plain.run()
    with Child(
        [sys.executable, "-m", "offsets", "show", "--watch", "--store", plain.url], tmp_path / "log"
    ) as watching:
        watching.wait_for_output("last batch 1")
        plain.produce(1)
        plain.run()
        watching.wait_for_output("last batch 2")
        watching.signal_group(signal.SIGINT)
        assert (watching.wait(), "Traceback" in watching.output) == (130, False)
