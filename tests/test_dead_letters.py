import base64
import csv
import json
import random
import re
import shlex
import signal

import pyarrow as pa
import pytest

import offsets
from offsets.testing import faults, run_batch
from tests.support.job import SCHEMA, load
from tests.support.world import order, rows_of, run_in_process


def letters(world, *fields):
    return [tuple(each[name] for name in fields) for each in world.jobs.dead_letters(world.job)]


def lenient(batch):
    batch.append(batch.json(SCHEMA, on_error="dead_letter"), "sink", on_error="dead_letter")


def only_decode(batch):
    batch.json(SCHEMA, on_error="dead_letter")


@pytest.mark.core
def test_the_raw_record_its_place_and_the_reason_are_kept(world):
    world.sql("ALTER TABLE sink ADD CHECK (id < 10)")
    world.create_topic()
    producer = world.kafka.producer()
    for value in (order(1), b"\xff\0", order(99), None, order(2)):
        producer.produce(world.topic, value, b"key", timestamp=5000, headers=[("h", b"1")])
    producer.flush()
    world.run(lenient, headers=True)
    assert sorted(world.landed()) == [1, 2]
    assert letters(world, "offset", "value") == [(1, b"\xff\0"), (2, order(99)), (3, None)]
    assert all(
        each == (world.topic, b"key", 5000, [("h", b"1")])
        for each in letters(world, "topic", "key", "timestamp", "headers")
    )
    for (reason,), words in zip(letters(world, "reason"), ("not JSON", "check constraint", "tombstone"), strict=True):
        assert words in reason


def test_json_too_deep_for_postgres_is_set_aside(plain):
    plain.sql("ALTER TABLE sink ADD extra jsonb")
    plain.send([order(1), b'{"id": 2, "extra": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", order(3)])
    schema = pa.schema([("id", pa.int64()), ("extra", pa.json_())])
    plain.run(lambda batch: batch.append(batch.json(schema, on_error="dead_letter"), "sink", on_error="dead_letter"))
    assert sorted(plain.landed()) == [1, 3]
    assert letters(plain, "offset") == [(1,)]


def test_the_handler_sets_records_aside(world):
    world.produce(2)

    def handler(batch):
        batch.dead_letter(batch.json(SCHEMA), "looks odd")
        batch.dead_letter(pa.table({"total": [3]}), "no record is behind this")

    world.run(handler)
    assert letters(world, "offset", "reason") == [
        (0, "looks odd"),
        (1, "looks odd"),
        (None, "no record is behind this"),
    ]


@pytest.mark.parametrize("cap", [1, 1000])
def test_a_job_whose_every_record_fails_is_stopped(plain, cap):
    plain.send([b"garbage"] * 30)
    with pytest.raises(offsets.BatchError, match="max_dead_letters"):
        plain.run(lenient, max_offsets=cap)
    assert plain.positions()[0] < 10
    plain.run(lenient, max_dead_letters=1)
    assert len(letters(plain, "offset")) == 30


def test_a_replay_processes_each_once(each_store):
    world, probes = each_store, each_store.probes("files")
    world.send([b'{"id": "1"}', order(2), b'{"id": "3"}', b"garbage"])
    world.run(only_decode)
    arguments = world.arguments()

    def mend(batch):
        rows = batch.json(pa.schema([("id", pa.string())]), on_error="dead_letter")
        probes.write(batch, pa.table({"id": rows["id"].cast(pa.int64())}))

    def crashing(_):
        with faults.at_step("published", faults.crash):
            offsets.DirectStream(**arguments).replay_dead_letters(mend)

    assert world.in_a_fork(crashing).wait() == -signal.SIGKILL
    assert world.stream().replay_dead_letters(mend).records == 3
    assert letters(world, "offset", "replayed") == [(0, True), (2, True), (3, True), (3, False)]
    assert world.stream().replay_dead_letters(lambda _: None).records == 1
    assert world.stream().replay_dead_letters(mend).records == 0
    assert (probes.read("files"), world.positions()) == ([1, 3], [4])


def test_a_replay_of_a_row_that_had_lost_its_record(plain):
    plain.produce(1)
    plain.run(lambda batch: batch.dead_letter(pa.table({"id": [0]}), "held back"))
    plain.stream().replay_dead_letters(lambda batch: batch.append(batch.json(SCHEMA), "sink"))
    plain.assert_exactly_once()


def test_a_replay_on_spark(on_store):
    world, seen = on_store("sqlite", "spark"), []
    world.send([order(1), b"garbage"])
    world.run(only_decode)
    world.stream().replay_dead_letters(lambda batch: seen.extend(rows_of(batch.records, "offset", "value")))
    assert seen == [(1, b"garbage")]


def test_listing_and_exporting(each_store):
    world, payload = each_store, b"=cmd|' /C calc'!A0\x1b[2J"
    world.send([order(1), payload])
    world.run(only_decode)
    arguments = "dead-letters", world.job, "--store", world.store
    assert "\\x1b[2J" in run_in_process(*arguments).stdout
    [letter] = json.loads(run_in_process(*arguments, "--json").stdout)["dead_letters"]
    assert base64.b64decode(letter["value"]) == payload
    [row] = csv.DictReader(run_in_process(*arguments, "--export").stdout.splitlines())
    assert (row["offset"], row["value"]) == ("1", f"'{payload.decode()}")


def test_the_error_prints_the_command_that_skips_the_record(world):
    world.produce(1)
    world.send([b"poison"])
    world.produce(1)
    with pytest.raises(offsets.BadRecordError) as caught:
        world.run()
    command = shlex.split(str(caught.value).partition("python -m offsets ")[2])
    assert run_in_process(*command, "--store", world.store, "--reason", "cut short").exit_code == 0
    world.run()
    world.assert_exactly_once()
    assert letters(world, "value", "reason") == [(b"poison", "was skipped by an operator")]
    assert "cut short" in world.history("skip")[0]["message"]
    with pytest.raises(offsets.ConfigError, match="already passed"):
        world.jobs.skip(world.job, f"{world.topic}:0:1")


def test_run_batch_needs_no_broker():
    def handler(batch):
        rows = batch.json(SCHEMA, on_error="dead_letter")
        batch.append(rows, "orders")
        batch.produce(batch.records.select(["key", "value"])[:1], "copies")
        batch.write_files(rows, "lake")

    written = run_batch(handler, [("k", {"id": 1}), "garbage"])
    assert (written.tables, written.paths) == ({"orders": [{"id": 1}]}, {"lake": [{"id": 1}]})
    assert written.topics == {"copies": [{"key": b"k", "value": b'{"id":1}'}]}
    assert [each.value for each in written.dead_letters] == [b"garbage"]


def test_run_batch_on_spark_and_with_a_table(spark):
    assert run_batch(load, [{"id": 1}], engine=spark, setup="CREATE TABLE sink (id int)").tables == {
        "sink": [{"id": 1}]
    }
    with pytest.raises(offsets.BadRecordError):
        run_batch(load, [{"id": 2**40}], setup="CREATE TABLE sink (id int CHECK (id < 9))")


@pytest.mark.parametrize("is_skipped", [False, True])
def test_records_of_several_megabytes_are_kept_and_replayed_on_a_group_store(grouped, is_skipped):
    values = [random.Random(size).randbytes(size) for size in (800_000, 10, 5_000_000)]
    grouped.create_topic(config={"max.message.bytes": "8000000"})
    grouped.run(only_decode)
    producer = grouped.kafka.producer({"message.max.bytes": 8_000_000})
    for offset, value in enumerate(values):
        producer.produce(grouped.topic, value)
        if is_skipped:
            grouped.jobs.skip(grouped.job, f"{grouped.topic}:0:{offset}")
    producer.flush()
    grouped.run(only_decode)
    assert [each["value"] for each in grouped.jobs.dead_letters(grouped.job, limit=2)] == values[1:]
    grouped.stream().replay_dead_letters(only_decode)
    replayed = []
    grouped.stream().replay_dead_letters(lambda batch: replayed.extend(batch.records["value"].to_pylist()))
    assert replayed == values


def test_the_name_of_a_replay_is_refused_for_a_new_job(plain, tmp_path):
    plain.produce(1)
    (offsets_file := tmp_path / "offsets.csv").write_text(f"{plain.topic},0,0\n")
    with pytest.raises(offsets.ConfigError, match="reserved"):
        plain.run(job="x.dead-letters")
    with pytest.raises(offsets.ConfigError, match="reserved"):
        plain.jobs.import_("x.dead-letters", from_file=offsets_file, execute=True)
    assert plain.jobs.show() == []


def test_a_stored_job_with_the_name_of_a_replay_is_an_ordinary_job(plain):
    plain.produce(1)
    for job in ("x", "y"):
        plain.run(only_decode, job=job)
    for table in ("jobs", "positions", "batches", "runs", "events", "signals"):
        plain.sql(f"UPDATE offsets_{table} SET job = 'x.dead-letters' WHERE job = 'y'")
    with pytest.raises(offsets.ConfigError, match="which an ordinary job has"):
        plain.stream(job="x").replay_dead_letters(only_decode)
    plain.jobs.delete("x", execute=True)
    assert [report["job"] for report in plain.jobs.show()] == ["x.dead-letters"]
    plain.send([b"garbage"])
    plain.run(only_decode, job="x.dead-letters")
    assert [each["value"] for each in plain.jobs.dead_letters("x.dead-letters")] == [b"garbage"]


def test_a_replay_has_the_root_generation_of_its_job_and_is_reset_from_a_file(both_stores, tmp_path):
    world, replay_job = both_stores, f"{both_stores.job}.dead-letters"
    world.send([b"a", b"b"])
    world.run(only_decode)
    batch_ids, offsets_file = [], tmp_path / "offsets.csv"
    world.stream().replay_dead_letters(lambda batch: batch_ids.append(batch.id))
    assert batch_ids[0].startswith(f"{replay_job}-{world.jobs._store.status(world.job).state.generation}-1-")
    with pytest.raises(offsets.ConfigError, match="is a replay") as caught:
        world.jobs.reset(replay_job, to_earliest=True, all_topics=True)
    offsets_file.write_text(re.search(r"\S+,0,", str(caught.value))[0] + "1")
    world.jobs.reset(replay_job, from_file=offsets_file, execute=True)
    assert letters(world, "value", "replayed") == [(b"a", True), (b"b", False)]
    assert world.stream().replay_dead_letters(lambda _: None).records == 1


def test_letters_are_stored_after_the_handler_has_changed_the_search_path(plain):
    plain.send([b"\\N\t\n"])
    plain.run(lambda batch: (batch.connection.exec_driver_sql("SET search_path = ''"), only_decode(batch)))
    assert letters(plain, "value", "key", "headers") == [(b"\\N\t\n", None, None)]
