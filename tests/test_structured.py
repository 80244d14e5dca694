import json
import shutil
import signal
import sys
from pathlib import Path

import pyspark
import pytest

import offsets
from offsets.testing import faults
from offsets.testing.probes import SCHEMA
from offsets.testing.processes import Child
from tests.support.job import SMALL_SPARK, load
from tests.support.queries import source, windowed
from tests.support.world import assert_exactly_once, rows_of, unique

V2 = pytest.param(2, marks=pytest.mark.skipif(pyspark.__version__ < "4.2", reason="Spark cannot write it"))


@pytest.fixture
def on(on_store, spark, tmp_path):
    world = on_store("postgres", "spark")
    world.checkpoint = tmp_path / "checkpoint"

    def stream(frame=None, job=world.job, **options):
        frame = source(spark, world.kafka.servers, world.topic) if frame is None else frame
        settings = {"checkpoint": world.checkpoint, "store": world.store, "interval": 0.05} | options
        return offsets.StructuredStream(job, frame, **settings)

    world.query = stream
    return world


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.core
@pytest.mark.parametrize("version", [1, V2])
def test_output_and_positions_commit_together(on, spark, version):
    spark.conf.set("spark.sql.streaming.offsetLog.formatVersion", version)
    on.callback(spark.conf.unset, "spark.sql.streaming.offsetLog.formatVersion")
    on.create_topic(2)
    on.produce(5)
    for step in ("handled", "committed"):
        with faults.at_step(step, interrupt), pytest.raises(KeyboardInterrupt):
            on.query().run(load, until="caught_up")
    on.add_partitions(3)
    on.produce(3)
    on.query().run(load, until="caught_up")
    on.query().run(load, until="caught_up")
    on.assert_exactly_once()
    assert on.positions() == [4, 3, 1]
    assert (on.checkpoint / "offsets/0").read_text().startswith(f"v{version}")


def test_a_stop_holds_the_next_batch_and_an_idle_query_stops_at_once(on, spark):
    on.produce(20)
    stream = on.query(source(spark, on.kafka.servers, on.topic, maxOffsetsPerTrigger=10))
    assert stream.run(lambda batch: (stream.stop(), load(batch))) == offsets.RunResult("stop()", 1, 10)
    assert sorted(on.landed()) == list(range(10))
    idle = on.query(interval=600)
    outcome = on.in_background(idle.run, load)
    on.callback(idle.stop)
    on.wait_for_rows()
    assert "has stopped" in on.jobs.stop(on.job, timeout=30)
    assert outcome.result(30).records == 10
    assert spark.streams.active == []


@pytest.mark.parametrize("store", ["postgres", "group"])
def test_every_sink_and_dead_letters(on, store):
    probes = on.probes("produce", "files", "delta", *(("upsert", "stage") if store == "postgres" else ()))
    on.store = on.store if store == "postgres" else f"kafka://{on.kafka.servers}/{on.job}"
    on.produce(4)
    on.send([b"garbage"])
    with faults.at_step("published", interrupt), pytest.raises(KeyboardInterrupt):
        on.query().run(probes.handle, until="caught_up")
    on.query().run(probes.handle, until="caught_up")
    for sink in probes.sinks:
        assert_exactly_once(probes.read(sink), on.produced)
    assert [each["value"] for each in on.jobs.dead_letters(on.job)] == [b"garbage"]


def test_a_join_of_two_sources_one_of_them_idle(on, spark):
    other, pairs = on.new_topic(), []
    on.produce(3)
    on.send([b'{"id":1,"n":1,"value":"1"}'], topic=other)
    left, right = (source(spark, on.kafka.servers, topic).select("value") for topic in (on.topic, other))
    for _ in range(2):
        on.query(left.join(right, "value")).run(
            lambda batch: pairs.extend(rows_of(batch.records, "value")), until="caught_up"
        )
        on.send([b'{"id":2,"n":1,"value":"2"}'], topic=other)
    assert [json.loads(value)["id"] for (value,) in pairs] == [1, 2]
    assert on.positions() == [2, 3]


@pytest.mark.parametrize("damage", ["deleted", "restored"])
def test_a_checkpoint_that_does_not_match_stops_the_job_and_says_how_to_go_on(on, spark, tmp_path, damage):
    probes = on.probes("files")

    def handler(batch):
        load(batch)
        probes.handle(batch)

    for turn in range(3):
        on.produce(2)
        on.query().run(handler, until="caught_up")
        shutil.copytree(on.checkpoint, tmp_path / f"backup{turn}")
    shutil.rmtree(on.checkpoint)
    if damage == "restored":
        shutil.copytree(tmp_path / "backup0", on.checkpoint)
    on.produce(2)
    with pytest.raises(offsets.ConfigError, match="deleted or restored") as caught:
        on.query().run(handler, until="caught_up")
    advice = str(caught.value).split("startingOffsets='")[1].rstrip("'.")
    frame = source(spark, on.kafka.servers, on.topic, startingOffsets=advice)
    on.query(frame, checkpoint=tmp_path / "fresh").run(handler, until="caught_up")
    on.assert_exactly_once()
    assert_exactly_once([row.id for row in spark.read.parquet(probes.place("files")).collect()], on.produced)
    assert "new checkpoint folder" in on.jobs.reset(on.job, to_earliest=True, all_topics=True)["notes"][-1]


@pytest.mark.parametrize(("new_record_count", "version"), [(0, 1), (3, 1), pytest.param(3, 2, marks=V2.marks)])
def test_a_new_checkpoint_finishes_a_publishing_batch(on, spark, tmp_path, new_record_count, version):
    spark.conf.set("spark.sql.streaming.offsetLog.formatVersion", version)
    on.callback(spark.conf.unset, "spark.sql.streaming.offsetLog.formatVersion")
    probes = on.probes("files", "append")
    on.create_topic(2)
    on.produce(1)
    with faults.at_step("published", interrupt), pytest.raises(KeyboardInterrupt):
        on.query().run(probes.handle, until="caught_up")
    on.produce(new_record_count)
    # The second failure shows that the new checkpoint recognises the batch as committed.
    with faults.at_step("committed", interrupt), pytest.raises(KeyboardInterrupt):
        on.query(checkpoint=tmp_path / "new").run(probes.handle, until="caught_up")
    on.query(checkpoint=tmp_path / "new").run(probes.handle, until="caught_up")
    for sink in probes.sinks:
        assert_exactly_once(probes.read(sink), on.produced)
    assert on.jobs.verify(on.job) == {on.job: []}
    assert len(on.jobs._store.status(on.job).state.origin.epochs) == 2


def test_what_is_refused(on, spark):
    on.create_topic()
    with pytest.raises(offsets.ConfigError, match="streaming DataFrame"):
        on.query(spark.range(1))
    with pytest.raises(offsets.ConfigError, match="must read Kafka"):
        on.query(spark.readStream.format("rate").load())
    with pytest.raises(offsets.ConfigError, match="failOnDataLoss"):
        on.query(source(spark, on.kafka.servers, on.topic, failOnDataLoss=False))
    with pytest.raises(offsets.ConfigError, match="read_committed"):
        on.query(spark.readStream.format("kafka").options(subscribe="t", **{"kafka.bootstrap.servers": "b:1"}).load())


def test_a_plain_query_is_imported_and_continued_as_a_direct_stream(on, spark):
    def plain_batch(frame, _):
        ids = [json.loads(row.value)["id"] for row in frame.collect()]
        on.sql(f"INSERT INTO sink SELECT unnest(ARRAY{ids})")

    on.create_topic(2)
    on.produce(24)
    frame = source(spark, on.kafka.servers, on.topic, maxOffsetsPerTrigger=2)
    writer = frame.writeStream.foreachBatch(plain_batch).option("checkpointLocation", str(on.checkpoint))
    writer.trigger(availableNow=True).start().awaitTermination()
    on.produce(5)

    def preview():
        return on.jobs.import_(on.job, from_checkpoint=on.checkpoint)

    # Batch 11 must not lose to batch 9 in a sort of names.
    assert ([each["after"] for each in preview()["partitions"]], preview()["notes"]) == ([12, 12], [])
    last, commit = on.checkpoint / "offsets/11", on.checkpoint / "commits/11"
    whole, committed = last.read_text(), commit.read_text()
    commit.unlink()
    assert [each["after"] for each in preview()["partitions"]] == [11, 11]
    assert "Batch 11 was begun and not committed" in preview()["notes"][0]
    with pytest.raises(offsets.ConfigError, match=r"Batch 11 was begun.*--force"):
        on.jobs.import_(on.job, from_checkpoint=on.checkpoint, execute=True)
    assert on.jobs.show() == []
    assert on.jobs.import_(on.job, from_checkpoint=on.checkpoint, force=True, execute=True)["executed"]
    commit.write_text(committed)
    (on.checkpoint / "state").mkdir()
    with pytest.raises(offsets.ConfigError, match=r"has state.*--force"):
        on.jobs.import_(on.job, from_checkpoint=on.checkpoint, execute=True)
    (on.checkpoint / "state").rmdir()
    head = "\n".join(whole.splitlines()[:2])
    for text, message in [
        ("", "cut short"),
        (f"{head}\n{{}}", "lists no partition"),
        (f"v9{whole[2:]}", "version is unknown"),
    ]:
        last.write_text(text)
        with pytest.raises(offsets.ConfigError, match=message):
            preview()
    last.unlink()
    with pytest.raises(offsets.ConfigError, match="missing"):
        preview()
    last.write_text(whole)
    assert on.cli("import", "--from-checkpoint", on.checkpoint, "--execute").returncode == 0
    on.run(lambda batch: batch.append(batch.json(SCHEMA).select("id"), "sink"))
    on.assert_exactly_once()


def windows_after(on, spark, disturb):
    """`disturb` runs the query of one job several times."""
    on.create_topic()
    producer = on.kafka.producer()
    for second in range(60):
        producer.produce(on.topic, b"%d" % second, timestamp=1_700_000_000_000 + 1000 * second)
    producer.flush()
    on.sql("CREATE TABLE calm (start bigint, total bigint); CREATE TABLE disturbed (LIKE calm)")

    def run(table, **options):
        stream = on.query(windowed(spark, on.kafka.servers, on.topic), job=table, checkpoint=on.checkpoint / table)
        stop = options.get("stop")
        return stream.run(lambda batch: (batch.append(batch.records, table), stop and stream.stop()), until="caught_up")

    run("calm")
    disturb(run)
    run("disturbed")
    assert len(on.sql("SELECT * FROM calm")) == 11
    assert on.sql("SELECT * FROM disturbed ORDER BY 1") == on.sql("SELECT * FROM calm ORDER BY 1")
    # The last window is closed by a batch with no data.
    assert on.jobs.history("disturbed")[-2]["ranges"] == []


@pytest.mark.core
def test_windows_survive_a_failure_at_each_step_and_clean_stops(on, spark):
    def disturb(run):
        for step in faults.STEPS[1:]:
            with faults.at_step(step, interrupt), pytest.raises(KeyboardInterrupt):
                run("disturbed")
            assert run("disturbed", stop=True).batches == 1

    windows_after(on, spark, disturb)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_windows_survive_sigkill_at_each_step_and_clean_stops(on, spark, tmp_path):
    def disturb(run):
        for step in faults.STEPS[1:]:
            script = Path(__file__).parent / "support/queries.py"
            command = [sys.executable, script, on.kafka.servers, on.topic, on.store, on.checkpoint / "disturbed", step]
            with Child(command, tmp_path / unique("log")) as job:
                assert job.wait() == -signal.SIGKILL, job.output
            assert run("disturbed", stop=True).batches == 1

    windows_after(on, spark, disturb)


@pytest.mark.slow
def test_a_callback_server_that_is_shut_down_ends_the_job(plain, tmp_path):
    plain.produce(20)
    servers, topic, settings = (
        plain.kafka.servers,
        plain.topic,
        {"store": plain.url, "checkpoint": tmp_path / "checkpoint"},
    )

    def work(_):
        spark = offsets.spark_session("callbacks", config=SMALL_SPARK)
        stream = offsets.StructuredStream("query", source(spark, servers, topic, maxOffsetsPerTrigger=10), **settings)
        with faults.at_step("committed", spark.sparkContext._gateway.shutdown_callback_server):
            stream.run(load, until="caught_up")

    assert (plain.in_a_fork(work).wait(), len(plain.landed())) == (1, 10)
    assert plain.in_a_fork(work).wait() in (0, 1)
    assert sorted(plain.landed()) == plain.produced
