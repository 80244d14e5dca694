"""Files and Delta, as plain readers see them."""

import json
from datetime import UTC, datetime

import deltalake
import duckdb
import pyarrow as pa
import pytest

import offsets
from offsets.filesystems import locate
from offsets.testing import faults
from tests.support.job import SCHEMA
from tests.support.world import rows_of, unique

ODD = ["plain", "a/b=c %2F", "é 'x'", "..", None]
MOMENT = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("format", ["parquet", "json", "csv"])
@pytest.mark.parametrize("partition_by", [(), "kind"])
def test_spark_reads_the_files_back(plain, spark, tmp_path, format, partition_by):
    frame = pa.table({"id": range(5), "kind": ODD, "at": [MOMENT] * 5, "_offset": range(5)})
    plain.produce(2)
    plain.run(
        lambda batch: batch.write_files(frame, tmp_path / "out", format=format, partition_by=partition_by),
        max_offsets=1,
    )
    reader = spark.read.format(format).option("header", True)
    assert "_offset" not in reader.load(str(tmp_path / "out")).columns
    found = reader.schema("id long, at timestamp, kind string").options(enforceSchema=True)
    if format == "csv" and not partition_by:
        found = reader.schema("id long, kind string, at timestamp")
    rows = found.load(str(tmp_path / "out")).selectExpr("id", "kind", "unix_seconds(at) AS at")
    assert sorted(rows_of(rows, "id", "kind", "at"), key=str) == [
        (n // 2, ODD[n // 2], MOMENT.timestamp()) for n in range(10)
    ]


@pytest.mark.parametrize("partition_by", [(), "odd"])
def test_a_batch_that_is_not_published_is_invisible_even_to_a_glob(plain, tmp_path, partition_by):
    def handler(batch):
        rows = batch.json(SCHEMA)
        batch.write_files(
            rows.append_column("odd", [[n % 2 for n in range(len(rows))]]), out, partition_by=partition_by
        )

    def seen():
        return sorted(row[0] for row in duckdb.sql(f"SELECT id FROM '{out}/**/*.parquet'").fetchall())

    out = tmp_path / "out"
    plain.produce(4)
    with faults.at_step("publish_unconfirmed", interrupt, 2), pytest.raises(KeyboardInterrupt):
        plain.run(handler, max_offsets=2)
    assert seen() == [0, 1]
    plain.run(handler)
    assert seen() == [0, 1, 2, 3]
    assert list(tmp_path.glob("**/_offsets_staging/*")) == []


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "engine"), [("hdfs", "spark"), ("webhdfs", "arrow")])
@pytest.mark.parametrize("partition_by", [(), "n"])
def test_on_hdfs(on_store, hadoop, spark, scheme, engine, partition_by):
    world, path = on_store("sqlite", engine), f"/{unique('out')}"
    url = hadoop.hdfs + path if scheme == "hdfs" else f"{hadoop.webhdfs}{path}"

    def handler(batch):
        batch.write_files(batch.json(SCHEMA.append(pa.field("n", pa.int64()))), url, partition_by=partition_by)

    world.produce(6)
    for step in ("publish_unconfirmed", "published"):
        with faults.at_step(step, interrupt), pytest.raises(KeyboardInterrupt):
            world.run(handler, max_offsets=3)
    world.run(handler)
    assert sorted(row.id for row in spark.read.parquet(hadoop.hdfs + path).collect()) == world.produced
    folder = locate(url, spark if engine == "spark" else None)
    first, second = (name for name in folder.names() if not name.startswith("_"))
    assert not folder.publish(first, second)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("memory://out", {}, "no atomic rename"),
        ("old", {}, "_spark_metadata"),
        ("out", {"format": "xml"}, "format must be"),
        ("out", {"partition_by": "day"}, "no column day"),
        ("a-file/out", {}, "Could not write .*a-file"),
    ],
)
def test_what_is_refused(plain, tmp_path, monkeypatch, path, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old/_spark_metadata").mkdir(parents=True)
    (tmp_path / "a-file").touch()
    plain.produce(1)
    with pytest.raises(offsets.OffsetsError, match=message):
        plain.run(lambda batch: batch.write_files(batch.json(SCHEMA), path, **options))
    assert plain.positions() == [0]


def test_two_spellings_of_one_folder_are_one_destination(plain, tmp_path):
    def handler(batch):
        batch.write_files(pa.table({"id": [1]}), f"{tmp_path}/out/")
        batch.write_files(pa.table({"id": [2]}), f"file://{tmp_path}/x/../out")

    plain.produce(1)
    plain.run(handler)
    assert duckdb.sql(f"SELECT id FROM '{tmp_path}/out/*.parquet'").fetchall() == [(1,), (2,)]


def delta_rows(path):
    return sorted(tuple(row.values()) for row in deltalake.DeltaTable(path).to_pyarrow_table().to_pylist())


@pytest.mark.parametrize("step", ["publish_unconfirmed", "published"])
def test_a_delta_merge(world, tmp_path, step):
    schema, path = pa.schema([("k", pa.string()), ("v", pa.int64()), ("gone", pa.bool_())]), tmp_path / "table"
    changes = [
        ("a", 1, False),
        ("b", 1, False),
        ("c", 1, None),
        ("a", 2, False),
        ("b", 0, True),
        ("c", 0, True),
        ("c", 3, False),
    ]
    world.send(json.dumps(dict(zip(schema.names, each, strict=True))).encode() for each in changes)

    def handler(batch):
        batch.write_delta(batch.json(schema), path, key="k", delete_when="gone")

    world.run(handler, until={world.topic: {0: 3}})
    with faults.at_step(step, interrupt), pytest.raises(KeyboardInterrupt):
        world.run(handler)
    world.run(handler)
    assert delta_rows(path) == [("a", 2), ("c", 3)]
    assert deltalake.DeltaTable(path).version() == 2


def test_a_delta_merge_that_changes_nothing_and_another_writer_in_between(plain, tmp_path):
    path = tmp_path / "table"
    plain.produce(3)

    def handler(batch):
        rows = pa.table({"k": [batch.number], "day": ["x"], "gone": [batch.number == 2]})
        batch.write_delta(rows, path, key="k", delete_when="gone", partition_by="day")

    def intrude():
        deltalake.write_deltalake(path, pa.table({"k": [9], "day": ["y"]}), mode="append")

    with faults.at_step("publish_unconfirmed", intrude, 3):
        plain.run(handler, max_offsets=1)
    assert delta_rows(path) == [(1, "x"), (3, "x"), (9, "y")]


@pytest.mark.parametrize(
    ("frame", "message"),
    [({"other": [1]}, "no column other"), ({"id": ["x"]}, "does not fit"), ({"id": [1.5]}, "does not fit")],
)
def test_a_frame_that_does_not_fit_a_delta_table(plain, tmp_path, frame, message):
    deltalake.write_deltalake(tmp_path / "table", pa.table({"id": [0]}))
    plain.produce(1)
    with pytest.raises(offsets.OffsetsError, match=message):
        plain.run(lambda batch: batch.write_delta(pa.table(frame), tmp_path / "table"))
    assert (delta_rows(tmp_path / "table"), plain.positions()) == ([(0,)], [0])
