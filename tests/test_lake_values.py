"""A value reaches files and Delta unchanged, or the batch fails before it publishes and names the record."""

import json
import threading
import traceback
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import deltalake
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offsets
from offsets.filesystems import locate
from offsets.model import Plan, new_token
from offsets.outputs import Destinations, Outputs
from offsets.sinks.delta import DeltaOptions
from offsets.sinks.files import FileOptions, FileSink
from offsets.sinks.reducing import KeyedChanges
from offsets.testing.ports import free_port

YEAR_10000_US = 253_402_300_800 * 10**6


class Writer:
    """Takes batches through `Outputs`, with no broker and no store."""

    job, number, cluster_id = "job", 1, None
    replayed_letters = None

    def __init__(self, path):
        self.path, self._generation, self._numbers = str(path), new_token(), count(1)
        self._destinations = Destinations(self, None)

    def check(self):
        pass

    def prepare_files(self, *frames, format="parquet", partition_by=()):
        return self._prepare_outputs(Outputs.write_files, frames, FileOptions(format, partition_by))

    def prepare_delta(self, *frames, key=None, delete_when=None, partition_by=(), storage=None):
        changes = key and KeyedChanges(key, delete_when=delete_when)
        return self._prepare_outputs(Outputs.write_delta, frames, DeltaOptions(changes, partition_by, storage or {}))

    def write_files(self, *frames, **options):
        self.prepare_files(*frames, **options).publish(nullcontext)

    def write_delta(self, *frames, **options):
        self.prepare_delta(*frames, **options).publish(nullcontext)

    def _prepare_outputs(self, write, frames, options):
        outputs = Outputs(Plan(self.job, self._generation, next(self._numbers), ()), self._destinations, None, {})
        offset = 0
        for frame in map(pa.table, frames):
            coordinates = {"_topic": ["t"] * len(frame), "_partition": [0] * len(frame)}
            for name, values in {**coordinates, "_offset": range(offset, offset := offset + len(frame))}.items():
                frame = frame.append_column(name, pa.array(values))
            write(outputs, frame, self.path, options)
        outputs.prepare(nullcontext)
        return outputs

    def create_delta(self, schema, **options):
        return deltalake.DeltaTable.create(self.path, pa.schema(schema), **options)

    def read_delta(self):
        query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(self.path))
        return sorted((tuple(row.values()) for row in pa.table(query.execute("SELECT * FROM t")).to_pylist()), key=str)


@pytest.fixture
def writer(tmp_path):
    return Writer(tmp_path / "out")


@contextmanager
def expect_refusal(offset, secret="SECRET"):
    with pytest.raises(offsets.BadRecordError) as raised:
        yield
    assert raised.value.offset == offset
    assert secret not in "".join(traceback.format_exception_only(raised.value))


def test_empty_and_null_partition_values_lose_no_row(writer):
    writer.write_files({"id": range(300), "country": ["DE", "", None] * 100}, partition_by=("country",))
    rows = pyarrow.dataset.dataset(writer.path, partitioning="hive").to_table()
    assert sorted(rows["id"].to_pylist()) == list(range(300))


def test_spark_reads_unusual_partition_values(writer, spark):
    texts, numbers = (
        ["__HIVE_DEFAULT_PARTITION__", None, "", "A", "a"],
        [float("nan"), -float("nan"), 1e300, None, -float("inf")],
    )
    writer.write_files({"id": range(5), "text": texts, "number": numbers}, partition_by=("text", "number"))
    rows = spark.read.schema("id long, text string, number double").parquet(writer.path).orderBy("id").collect()
    assert [row.text for row in rows] == [texts[0], None, None, "A", "a"]
    assert [str(row.number) for row in rows] == list(map(str, numbers))


def test_partition_values_that_the_file_system_cannot_distinguish_are_refused(writer, monkeypatch):
    mkdir = Path.mkdir
    monkeypatch.setattr(Path, "mkdir", lambda path, **options: mkdir(path.with_name(path.name.lower()), **options))
    with expect_refusal(1):
        writer.prepare_files({"id": [1, 2], "country": ["de", "DE"]}, partition_by=("country",))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (["a", "SECRET" * 50], {"partition_by": ("value",)}),
        ([b"a", b"SECRET\xff"], {"partition_by": ("value",)}),
        (pa.array([0, YEAR_10000_US], pa.timestamp("us")), {"partition_by": ("value",)}),
        (pa.array([0, YEAR_10000_US], pa.timestamp("us")), {"format": "json"}),
        (pa.array([[0], [YEAR_10000_US]], pa.list_(pa.timestamp("us", "UTC"))), {"format": "json"}),
        (pa.array([0, 2**60], pa.timestamp("us")), {"format": "csv"}),
        (pa.array([0, -(10**6)], pa.date32()), {"format": "csv"}),
        (pa.array([1000, 1001], pa.timestamp("ns")), {"format": "json"}),
        (pa.array([1000, 1001], pa.timestamp("ns")), {}),
        (pa.array([1000, 1001], pa.time64("ns")), {"format": "json"}),
        (pa.array([0, 1], pa.date64()), {}),
        ([1.0, float("nan")], {"format": "json"}),
        (pa.array([[], [("SECRET", 1), ("SECRET", 2)]], pa.map_(pa.string(), pa.int8())), {"format": "json"}),
        ([b"a", b"SECRET\xff"], {"format": "csv"}),
    ],
)
def test_a_value_that_files_cannot_hold_names_its_record(writer, values, options):
    with expect_refusal(1):
        writer.prepare_files({"id": [0, 1], "value": values}, **options)


def test_a_type_that_a_format_cannot_hold_names_its_column(writer):
    with pytest.raises(offsets.BatchError, match="column tags is a list"):
        writer.prepare_files({"id": [0], "tags": [["a"]]}, format="csv")


def test_csv_distinguishes_null_from_the_empty_string(writer):
    writer.write_files({"id": [0, 1], "text": ["", None]}, format="csv")
    rows = duckdb.sql(f"SELECT * FROM read_csv('{writer.path}/*.csv', allow_quoted_nulls = false)").fetchall()
    assert rows == [(0, ""), (1, None)]
    with expect_refusal(1):
        writer.prepare_files({"text": ["", None]}, format="csv")


def test_json_holds_the_last_microsecond_of_year_9999_in_any_zone(writer):
    moments = pa.array([[YEAR_10000_US - 1]], pa.list_(pa.timestamp("us", "Asia/Tokyo")))
    writer.write_files({"at": moments}, format="json")
    assert json.loads(next(Path(writer.path).glob("*.json")).read_text()) == {"at": ["9999-12-31T23:59:59.999999Z"]}


@pytest.mark.parametrize("exact", [2**53 + 1, Decimal("0.12345678901234567890")])
def test_frames_are_not_promoted_to_a_type_that_rounds(writer, exact):
    with expect_refusal(1):
        writer.prepare_files({"amount": [0.5]}, {"amount": [exact]})


def test_frames_of_different_types_and_libraries_share_a_file(writer):
    writer.write_files(
        pl.DataFrame({"id": [1], "day": ["a"], "tags": [["x"]]}),
        pd.DataFrame({"id": [2.5], "day": ["b"]}).astype({"day": "category"}),
        {"id": [3], "day": ["a"]},
        partition_by=("day",),
    )
    rows = duckdb.sql(f"SELECT id, day, tags FROM '{writer.path}/**/*.parquet' ORDER BY id").fetchall()
    assert rows == [(1, "a", ["x"]), (2.5, "b", None), (3, "a", None)]


@pytest.mark.parametrize("key", [None, ("id",)])
@pytest.mark.parametrize(
    ("stored_type", "values"),
    [
        (pa.int64(), [19.0, 19.99]),
        (pa.int64(), ["1", "SECRET"]),
        (pa.int32(), [1, 2**31]),
        (pa.float64(), [1, 2**53 + 1]),
        (pa.float32(), [1.0, 1e300]),
        (pa.bool_(), [1, 2]),
        (pa.decimal128(10, 2), [Decimal("1.500"), Decimal("1.505")]),
        (pa.decimal128(10, 2), [19.99, 19.999]),
        (pa.decimal128(10, 2), [-0.0, 1e-300]),
        (pa.decimal128(10, 2), [1, 10**8]),
        (pa.timestamp("us", "UTC"), pa.array([1000, 1001], pa.timestamp("ns", "UTC"))),
        (pa.date32(), [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, 5, tzinfo=UTC)]),
        (pa.list_(pa.int64()), [[1.0, None], [1.5]]),
        (pa.list_(pa.field("element", pa.int64(), False)), [[1], [None]]),
        (pa.struct({"n": pa.list_(pa.bool_())}), [{"n": None}, {"n": [2]}]),
        (pa.map_(pa.string(), pa.int64()), pa.array([{"a": 1.0}, {"a": 1.5}], pa.map_(pa.string(), pa.float64()))),
    ],
)
def test_a_value_that_delta_would_change_names_its_record(writer, stored_type, values, key):
    writer.create_delta({"id": pa.int64(), "value": stored_type})
    with expect_refusal(1):
        writer.prepare_delta({"id": [0, 0], "value": values}, key=key)


@pytest.mark.parametrize("key", [None, ("id",)])
def test_values_that_fit_are_cast_to_the_types_of_a_delta_table(writer, key):
    nested = pa.struct({"a": pa.list_(pa.int32()), "b": pa.string()})
    mapping = pa.map_(pa.string(), pa.int64())
    writer.create_delta({"id": pa.int32(), "price": pa.decimal128(10, 2), "nested": nested, "map": mapping})
    maps = pa.array([{"x": 0}, {"y": 1.0}, None], pa.map_(pa.string(), pa.float64()))
    frame = pa.table(
        {"id": ["0", "1", "2"], "price": [0, 19.99, 1e6], "nested": [None, {"a": [1.0]}, None], "map": maps}
    )
    writer.write_delta(frame[1:], pl.DataFrame({"id": [3], "nested": [{"b": "text"}]}), key=key)
    assert writer.read_delta() == [
        (1, Decimal("19.99"), {"a": [1], "b": None}, [("y", 1)]),
        (2, Decimal(10**6), None, None),
        (3, None, {"a": None, "b": "text"}, None),
    ]


@pytest.mark.parametrize(
    ("stored_type", "values", "expected"),
    [
        (pa.decimal128(10, 2), [5], Decimal(5)),
        (pa.decimal128(38, 18), [19.99], Decimal("19.99")),
        (pa.float64(), [Decimal("19.99")], 19.99),
        (None, pa.array([200], pa.uint8()), 200),
        (None, pa.array([b"a" * 16], pa.uuid()), b"a" * 16),
    ],
)
def test_a_value_keeps_its_meaning_in_another_delta_type(writer, stored_type, values, expected):
    if stored_type:
        writer.create_delta({"value": stored_type})
    writer.write_delta({"value": values})
    assert writer.read_delta() == [(expected,)]


def test_a_nested_field_that_a_delta_table_lacks_is_refused(writer):
    writer.create_delta({"nested": pa.struct({"a": pa.int64()})})
    with pytest.raises(offsets.ConfigError, match="has no field b"):
        writer.prepare_delta({"nested": [{"a": 1, "b": 2}]})


def test_a_new_delta_table_does_not_truncate_nanoseconds(writer):
    with expect_refusal(1):
        writer.prepare_delta({"at": pa.array([1000, 1001], pa.timestamp("ns", "UTC"))})


@pytest.mark.parametrize("values", [["a", ""], ["a", "__HIVE_DEFAULT_PARTITION__"], ["a", "é" * 50], [None, b"\xff"]])
def test_a_partition_value_that_delta_would_change_names_its_record(writer, values):
    with expect_refusal(1):
        writer.prepare_delta({"id": [0, 1], "value": values}, partition_by=("value",))


@pytest.mark.parametrize("key", [None, ("id",)])
@pytest.mark.parametrize("row", [{"Note": "SECRET"}, {"Note": None}, {"amount": None}, {"twice": 3}])
def test_a_row_that_violates_a_delta_constraint_names_its_record(writer, key, row):
    generated = pa.field("twice", pa.int64(), metadata={"delta.generationExpression": "amount * 2"})
    table = writer.create_delta(
        [("id", pa.int64()), pa.field("amount", pa.int64(), False), ("Note", "string"), generated]
    )
    table.alter.add_constraint({"known": "`Note` = 'ok'"})
    valid = {"id": 0, "amount": 1, "Note": "ok", "twice": 2}
    with expect_refusal(1):
        writer.prepare_delta(pa.Table.from_pylist([valid, valid | row, valid]), key=key)
    writer.write_delta({"id": [1], "amount": [4], "Note": ["ok"]}, key=key)
    assert writer.read_delta() == [(1, 4, "ok", 8)]


def test_an_omitted_non_null_column_is_refused_only_where_delta_would_insert_null(writer):
    table = writer.create_delta([("id", pa.int64()), pa.field("amount", pa.int64(), False), ("note", "string")])
    table.alter.add_constraint({"positive": "amount > 0"})
    writer.write_delta({"id": [1, 2], "amount": [5, 6]})
    with expect_refusal(0):
        writer.prepare_delta({"id": [3]})
    options = {"key": ("id",), "delete_when": "gone"}
    with expect_refusal(1):
        writer.prepare_delta({"id": [1, 3], "note": ["a", "b"], "gone": [False, False]}, **options)
    with expect_refusal(1):
        writer.prepare_delta({"id": [1, 1], "note": ["a", "b"], "gone": [True, False]}, **options)
    writer.write_delta({"id": [1, 2], "note": ["a", None], "gone": [False, True]}, **options)
    assert writer.read_delta() == [(1, 5, "a")]


def test_delta_keys_are_compared_after_the_cast(writer):
    writer.create_delta({"id": pa.int64(), "zero": pa.float32(), "note": pa.string()})
    writer.write_delta({"id": ["1", "01"], "zero": [-0.0, 0.0], "note": ["first", "second"]}, key=("id", "zero"))
    assert writer.read_delta() == [(1, 0.0, "second")]
    with expect_refusal(1):
        writer.prepare_delta({"id": [1.0, 1.5]}, key=("id",))
    with pytest.raises(offsets.ConfigError, match="nested type"):
        writer.prepare_delta({"id": [[1]]}, key=("id",))


def test_keyed_calls_to_one_table_apply_in_offset_order(on_store, writer):
    world, schema = on_store("sqlite"), pa.schema({"id": pa.int64(), "gone": pa.bool_()})
    world.send(
        json.dumps({"id": key, "gone": gone}).encode() for key, gone in [(1, True), (1, False), (2, False), (2, True)]
    )

    def handler(batch):
        for gone in (False, True):
            rows = batch.json(schema).filter(pc.field("gone") == gone)
            batch.write_delta(rows, writer.path, key="id", delete_when="gone")

    world.run(handler)
    assert writer.read_delta() == [(1,)]


changes = st.lists(
    st.tuples(st.integers(0, 2), st.booleans(), st.dictionaries(st.sampled_from("ab"), st.none() | st.integers(0, 9))),
    min_size=1,
    max_size=6,
)


@settings(max_examples=25)
@given(batches=st.lists(changes, min_size=1, max_size=3))
def test_a_keyed_delta_write_equals_applying_the_rows_one_by_one(tmp_path_factory, batches):
    writer = Writer(tmp_path_factory.mktemp("delta"))
    writer.write_delta({"id": [0, 1], "a": [10, 11], "b": [20, 21], "never_written": [30, 31]})
    expected = {key: {"id": key, "a": 10 + key, "b": 20 + key, "never_written": 30 + key} for key in (0, 1)}
    for batch in batches:
        frames = [pa.Table.from_pylist([{"id": key, "gone": gone, **values}]) for key, gone, values in batch]
        writer.write_delta(*frames, key=("id",), delete_when="gone")
        for key, gone, values in batch:
            stored = expected.pop(key, {"id": key, "a": None, "b": None, "never_written": None})
            expected |= {} if gone else {key: stored | values}
        assert writer.read_delta() == sorted((tuple(row.values()) for row in expected.values()), key=str)


@pytest.fixture
def failing_server():
    """Answers every request with its `status` and `body`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(server.body)))
            self.end_headers()
            self.wfile.write(server.body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = b"SECRET"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def create_s3_options(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "SECRET",
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "max_retries": "0",
    }


@pytest.mark.parametrize("storage", ["s3", "webhdfs"])
@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (None, offsets.UnavailableError),
        (503, offsets.UnavailableError),
        (429, offsets.UnavailableError),
        (403, offsets.BatchError),
    ],
)
def test_only_a_transient_storage_failure_is_retried(failing_server, storage, status, expected):
    failing_server.status, port = status, failing_server.server_port if status else free_port()
    write = {
        "s3": partial(Writer("s3://bucket/table").write_delta, storage=create_s3_options(port)),
        "webhdfs": Writer(f"webhdfs://user@127.0.0.1:{port}/out").write_files,
    }
    with pytest.raises(expected) as raised:
        write[storage]({"id": [1]})
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cannot create file/out/c=SECRET. Name node is in safe mode.", offsets.UnavailableError),
        ("Operation category READ is not supported in state standby.", offsets.UnavailableError),
        ("The DiskSpace quota of /out/c=SECRET is exceeded", offsets.BatchError),
    ],
)
def test_an_error_of_the_name_node(failing_server, message, expected):
    failing_server.status = 403
    failing_server.body = json.dumps({"RemoteException": {"exception": "IOException", "message": message}}).encode()
    with pytest.raises(expected) as raised:
        Writer(f"webhdfs://user@127.0.0.1:{failing_server.server_port}/out").write_files({"id": [1]})
    assert "SECRET" not in str(raised.value)


def test_an_unreachable_hdfs_is_retried(spark):
    directory = locate(f"hdfs://127.0.0.1:{free_port()}/out", spark)
    with pytest.raises(offsets.UnavailableError):
        FileSink("out", Writer("out"), new_token(), directory)


def test_renewed_delta_options_are_used(writer, monkeypatch):
    tokens, options, write = [], {}, deltalake.write_deltalake

    def record_token(table, *arguments, **keywords):
        tokens.append(table._storage_options["token"])
        write(table, *arguments, **keywords)

    writer.create_delta({"id": pa.int64()})
    monkeypatch.setattr(deltalake, "write_deltalake", record_token)
    for options["token"] in ("first", "second"):
        writer.write_delta({"id": [1]}, storage=options)
    assert (tokens, writer.read_delta()) == (["first", "second"], [(1,), (1,)])
