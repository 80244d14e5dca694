"""Commit markers: restored stores, jobs of one name, and the identity of a destination."""

import json
import re
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import offsets
from offsets.filesystems import resolve_path
from offsets.generations import create_next_generation
from offsets.model import Partition, Plan, Range, digest_of, new_token
from offsets.redaction import without_credentials
from offsets.sinks.markers import BatchKey, Commit, Marker, is_ahead_of_store
from offsets.testing import faults
from offsets.testing.probes import OTHER_SINKS, SCHEMA
from tests.support.world import assert_exactly_once, unique

parametrize_sinks = pytest.mark.parametrize("sink", OTHER_SINKS)


def back_up_store(world, suffixes=("", "-signals")):
    """Returns a function that restores the backup."""
    paths = [world.url.removeprefix("sqlite:///") + suffix for suffix in suffixes]
    for path in paths:
        with closing(sqlite3.connect(path)) as database:
            database.execute(f"VACUUM INTO '{path}.backup'")
    return lambda: [shutil.move(f"{path}.backup", path) for path in paths]


def write_ids(probes, ids):
    def handler(batch):
        rows = batch.json(SCHEMA)
        probes.write(batch, rows.filter(pc.is_in(rows["id"], pa.array(ids))))

    return handler


def run_until_data_loss(world, handler, **options):
    """Returns the end offsets that the error prints, as JSON."""
    with pytest.raises(offsets.DataLossError, match="fallen back") as raised:
        world.run(handler, **options)
    return re.search(r"The end offsets are (.*)", str(raised.value))[1]


def reset_to(world, end_offsets):
    (path := world.folder / "offsets.json").write_text(end_offsets)
    world.jobs.reset(world.job, from_file=path, force=True, execute=True)


@parametrize_sinks
def test_a_restored_store_is_detected_whatever_the_batch_sizes(on_store, sink):
    world = on_store("sqlite")
    probes = world.probes(sink)
    world.create_topic(2)
    world.produce(2, [1])
    handler = write_ids(probes, [7, 8])
    world.run(handler)
    restore_store = back_up_store(world)
    world.produce(6, [0])
    world.run(handler)
    restore_store()
    world.produce(1, [0])
    end_offsets = run_until_data_loss(world, handler, max_offsets=1)
    assert (probes.read(sink), json.loads(end_offsets)) == ([7], {world.topic: {"0": 6, "1": 2}})
    reset_to(world, end_offsets)
    world.run(handler)
    assert sorted(probes.read(sink)) == [7, 8]


@parametrize_sinks
def test_a_backup_from_before_a_reset_is_detected(on_store, sink):
    world = on_store("sqlite")
    probes = world.probes(sink)
    world.produce(2)
    world.run(probes.handle)
    restore_store = back_up_store(world)
    world.jobs.reset(world.job, to_current=True, all_topics=True, execute=True)
    world.produce(2)
    world.run(probes.handle)
    restore_store()
    reset_to(world, run_until_data_loss(world, probes.handle))
    world.produce(1)
    world.run(probes.handle)
    assert_exactly_once(probes.read(sink), world.produced)


@parametrize_sinks
def test_a_restored_store_may_repeat_a_batch_only_with_the_same_dead_letters(on_store, sink):
    world = on_store("sqlite")
    probes = world.probes(sink)

    def reject_first_row(batch):
        rows = batch.json(SCHEMA)
        batch.dead_letter(rows.filter(pc.field("id") == 0), "is rejected")
        probes.write(batch, rows.filter(pc.field("id") != 0))

    world.create_topic()
    world.run(probes.handle)
    world.produce(3)
    for _ in range(2):
        restore_store = back_up_store(world)
        world.run(reject_first_row)
        restore_store()
    run_until_data_loss(world, probes.handle)
    assert sorted(probes.read(sink)) == [1, 2]


def test_a_publishing_mark_that_outlived_a_restore_hides_no_missing_record(on_store):
    world = on_store("sqlite")
    probes = world.probes("files")
    world.create_topic()
    world.run(probes.handle)
    world.produce(3)
    restore_main_file = back_up_store(world, suffixes=[""])
    world.jobs.skip(world.job, f"{world.topic}:0:0")
    world.run(probes.handle)
    restore_main_file()
    run_until_data_loss(world, probes.handle)
    assert sorted(probes.read("files")) == [1, 2]


def test_a_restored_replay_is_not_taken_for_one_with_other_letters(on_store):
    world = on_store("sqlite")
    probes = world.probes("files")
    world.produce(2)
    world.run(lambda batch: batch.dead_letter(batch.json(SCHEMA), "is rejected"))
    world.jobs.reset(world.job, to_offset=1, all_topics=True, execute=True)
    restore_store = back_up_store(world)
    world.stream().replay_dead_letters(probes.handle)
    restore_store()
    world.jobs.reset(world.job, to_latest=True, all_topics=True, execute=True)
    with pytest.raises(offsets.DataLossError, match="fallen back"):
        world.stream().replay_dead_letters(probes.handle)
    assert probes.read("files") == [0]


@parametrize_sinks
def test_a_restore_does_not_repeat_a_replayed_letter_whose_batch_had_no_rows(on_store, sink):
    world = on_store("sqlite")
    probes = world.probes(sink)

    def reject_all_rows(batch):
        batch.dead_letter(batch.json(SCHEMA), "is rejected")
        probes.write(batch, batch.json(SCHEMA)[:0])

    world.create_topic()
    world.run(probes.handle)
    restore_store = back_up_store(world)
    world.produce(1)
    world.run(reject_all_rows)
    world.stream().replay_dead_letters(probes.handle)
    restore_store()
    reset_to(world, run_until_data_loss(world, probes.handle))
    world.run(probes.handle)
    assert probes.read(sink) == [0]


def test_no_destination_publishes_while_another_is_ahead_and_the_furthest_is_reported(on_store):
    world = on_store("sqlite")
    unused, near, far = (world.probes("files") for _ in range(3))

    def handler(batch):
        write_ids(near, [1])(batch)
        write_ids(far, [3])(batch)

    world.produce(1)
    world.run(handler)
    restore_store = back_up_store(world)
    world.produce(3)
    world.run(handler, max_offsets=1)
    restore_store()
    end_offsets = run_until_data_loss(world, lambda batch: (unused.handle(batch), handler(batch)), max_offsets=2)
    assert (unused.read("files"), json.loads(end_offsets)) == ([], {world.topic: {"0": 4}})


def test_jobs_of_one_name_in_two_stores_share_destinations(on_store):
    first, second = on_store("sqlite"), on_store("sqlite")
    probes = first.probes(*OTHER_SINKS)
    for _ in range(2):
        for world in (first, second):
            world.produce(1)
            world.run(probes.handle, job=first.job)
        first.jobs.reset(first.job, to_current=True, all_topics=True, execute=True)
    assert [sorted(probes.read(sink)) for sink in OTHER_SINKS] == [[0, 0, 1, 1]] * 3


@parametrize_sinks
def test_a_marker_holds_thousands_of_partitions(on_store, sink, monkeypatch):
    world = on_store("sqlite")
    probes, idle = world.probes(sink), {Partition("t" * 249, number): 10**12 for number in range(5000)}
    monkeypatch.setattr("offsets.outputs.Commit", lambda plan, positions: Commit(plan, {**positions, **idle}))
    world.create_topic()
    world.run(probes.handle)
    restore_store = back_up_store(world)
    world.produce(1)
    world.run(probes.handle)
    restore_store()
    world.produce(1)
    assert len(json.loads(run_until_data_loss(world, probes.handle))["t" * 249]) == 5000


@pytest.mark.parametrize(
    ("number", "ranges", "stored_number", "stored_end", "expected"),
    [
        (5, (), 4, 10, False),
        (5, (), 5, 10, False),
        (5, (), 6, 10, True),
        (5, (Range("t", 0, 10, 20),), 5, 10, True),
        (5, (Range("t", 0, 10, 20),), 4, 11, True),
    ],
)
def test_markers_of_batches_with_no_ranges(number, ranges, stored_number, stored_end, expected):
    generation, partition = new_token(), Partition("t", 0)
    stored = Marker(BatchKey(generation, stored_number, digest_of(())), {partition: stored_end}, None)
    commit = Commit(Plan("job", generation, number, ranges), {partition: 10})
    assert is_ahead_of_store(stored, commit) == expected


def test_generations_sort_in_order_of_creation_when_the_clock_goes_back(monkeypatch):
    generations = [new_token()]
    for now_ns in (2 * 10**18, 10**18, 10**18):
        monkeypatch.setattr("offsets.generations.time.time_ns", lambda now_ns=now_ns: now_ns)
        generations.append(create_next_generation(generations[-1]))
    assert sorted(set(generations)) == generations


def test_files_keep_the_end_offsets_of_the_last_two_batches(plain):
    probes = plain.probes("files")
    plain.produce(5)
    plain.run(probes.handle, max_offsets=1)
    stored = [json.loads(path.read_text()) for path in sorted(Path(probes.place("files"), "_offsets").iterdir())]
    assert [details["end_offsets"] for details in stored] == [{plain.topic: {"0": 4}}, {plain.topic: {"0": 5}}]


def test_a_delta_marker_outlasts_the_transaction_retention(plain):
    probes = plain.probes("delta")
    path, retention = probes.place("delta"), {"delta.setTransactionRetentionDuration": "interval 1 nanoseconds"}
    deltalake.write_deltalake(path, SCHEMA.empty_table(), configuration=retention)
    plain.produce(2)
    assert plain.fork(probes.handle, ("published", faults.crash)).wait() == -signal.SIGKILL
    deltalake.DeltaTable(path).create_checkpoint()
    plain.run(probes.handle)
    assert probes.read("delta") == [0, 1]
    actions = map(json.loads, Path(path, f"_delta_log/{1:020}.json").read_text().splitlines())
    assert {"lastUpdated" in action["txn"] for action in actions if "txn" in action} == {True}


def test_a_published_batch_commits_though_its_destination_would_now_refuse_it(plain):
    probes = plain.probes("delta")
    plain.produce(2)
    assert plain.fork(probes.handle, ("published", faults.crash)).wait() == -signal.SIGKILL
    table = deltalake.DeltaTable(probes.place("delta"))
    table.delete("id = 0")
    table.alter.add_constraint({"positive": "id > 0"})
    plain.run(probes.handle)
    assert (probes.read("delta"), plain.positions()) == ([1], [2])


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("abfss://eu@acct.dfs.core.windows.net/orders", "abfss://us@acct.dfs.core.windows.net/orders", False),
        ("s3://bucket/a@x", "s3://bucket/b@x", False),
        ("s3://bucket/Orders", "s3://bucket/orders", False),
        ("hdfs://nn:8020/x", "hdfs://nn:9000/x", False),
        ("s3a://bucket//orders/", "s3://bucket/orders", True),
        ("hdfs://NN:8020/y/../x", "hdfs://nn/x", True),
        ("webhdfs://ann@nn/x", "webhdfs://bob@nn:9870/x", True),
    ],
)
def test_the_identity_of_a_path(first, second, is_same):
    assert (resolve_path(first).identity == resolve_path(second).identity) == is_same


def test_a_message_names_an_azure_container_but_no_password():
    assert without_credentials("abfss://eu@acct/x abfss://a:b@acct/x") == "abfss://eu@acct/x abfss://acct/x"


def test_paths_are_resolved_against_the_default_file_system(spark):
    session = spark.newSession()
    session.conf.set("fs.defaultFS", "hdfs://127.0.0.1:8020")
    resolved = {resolve_path(path, session).identity for path in ("/x", "hdfs:///x", "hdfs://127.0.0.1:8020/x")}
    assert resolved == {"hdfs://127.0.0.1/x"}
    assert re.fullmatch(r"hdfs://127.0.0.1:8020/user/\w+/lake/t", resolve_path("lake/t", session).url)
    assert resolve_path("file:///x", session).is_local
    assert resolve_path("lake/t", spark).is_local


@pytest.mark.slow
def test_delta_and_files_go_to_the_default_file_system(on_store, hadoop, spark):
    world, session, path = on_store("sqlite", "spark"), spark.newSession(), f"/{unique('out')}"
    session.conf.set("fs.defaultFS", hadoop.hdfs)

    def handler(batch):
        for prefix in ("", "hdfs://", hadoop.hdfs):
            batch.write_files(pa.table({"id": [1]}), f"{prefix}{path}/files")
            batch.write_delta(pa.table({"id": [1]}), f"{prefix}{path}/delta")

    world.produce(2)
    world.run(handler, engine=session, max_offsets=1)
    assert [session.read.parquet(f"{hadoop.hdfs}{path}/{name}").count() for name in ("files", "delta")] == [6, 6]


@pytest.mark.parametrize("method", ["write_files", "write_delta"])
def test_two_names_of_one_destination_are_refused_before_either_publishes(plain, tmp_path, monkeypatch, method):
    # As with two mount points or host names, the paths do not tell.
    monkeypatch.setattr("offsets.outputs.resolve_path", lambda path, _: resolve_path(path)._replace(identity=path))

    def handler(batch):
        for path in (f"{tmp_path}/out", f"file://{tmp_path}/out"):
            getattr(batch, method)(pa.table({"id": [1]}), path)

    plain.produce(1)
    with pytest.raises(offsets.ConfigError, match="are one destination"):
        plain.run(handler)
    assert list(tmp_path.glob("out/*.parquet")) == []
