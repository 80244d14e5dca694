"""The column and type rules of `append`. Process, Spark and database are in three time zones."""

import json
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offsets
from offsets.sinks.frames import to_arrow
from offsets.sinks.table import open_table
from tests.support.world import engine_for, unique

ID = "123e4567-e89b-12d3-a456-426614174000"
NOON = datetime(2024, 5, 1, 12, 0, 0, 123456, UTC)
NAIVE_NOON = NOON.replace(tzinfo=None)
TYPES = """
    CREATE TYPE mood AS ENUM ('ok', 'sad');
    CREATE DOMAIN price AS numeric(6, 2) CHECK (VALUE > 0);
    CREATE DOMAIN scores AS int[]"""

# Column type, the value given, and an SQL literal of what must be stored.
FITS = [
    ("boolean", True, "true"),
    ("boolean", 0, "false"),
    ("smallint", -32768, "-32768"),
    ("integer", 7.0, "7"),
    ("integer", "12", "12"),
    ("bigint", 2**63 - 1, "9223372036854775807"),
    ("bigint", Decimal("5.00"), "5"),
    ("real", 1.5, "1.5"),
    ("double precision", 3, "3"),
    ("double precision", float("inf"), "Infinity"),
    ("numeric", Decimal("-0.000012345678901234567890"), "-0.000012345678901234567890"),
    ("numeric", 0.1, "0.1"),
    ("numeric", 10**18, "1000000000000000000"),
    ("numeric", "1" * 60, "1" * 60),
    ("numeric(10,2)", 0.1 + 0.2, "0.30"),
    ("numeric(10,2)", 12, "12"),
    ("numeric(38,18)", 0.1, "0.1"),
    ("numeric(38,18)", -1234567.89, "-1234567.89"),
    ("numeric(38,0)", 1e23, "1e23"),
    ("numeric(10,2)", "19.9", "19.90"),
    ("numeric(50,3)", Decimal("1.5"), "1.5"),
    ("price", Decimal("9.99"), "9.99"),
    ("money", Decimal("9.99"), "9.99"),
    ("text", "tab\t 'q' \\N \n é😀", "tab\t 'q' \\N \n é😀"),
    ("text", "", ""),
    ("text", 12, "12"),
    ("varchar(3)", "abc", "abc"),
    ("char(3)", "a", "a  "),
    ("bytea", b"a\0b", "\\x610062"),
    ("date", date(1, 1, 1), "0001-01-01"),
    ("date", "2024-01-02", "2024-01-02"),
    ("time", time(23, 59, 59, 1), "23:59:59.000001"),
    ("time", "01:02:03", "01:02:03"),
    ("timetz", "01:02:03+02", "01:02:03+02"),
    ("timestamptz", NOON, "2024-05-01 12:00:00.123456+00"),
    ("timestamptz", NAIVE_NOON, "2024-05-01 12:00:00.123456+00"),
    ("timestamptz", "2024-05-01 12:00", "2024-05-01 12:00+00"),
    ("timestamp", NOON.astimezone(timezone(timedelta(hours=5))), "2024-05-01 12:00:00.123456"),
    ("timestamp", "2024-05-01T14:00:00+02:00", "2024-05-01 12:00"),
    ("interval", timedelta(hours=3, microseconds=5), "03:00:00.000005"),
    ("interval", "1 month", "1 month"),
    ("uuid", ID.upper(), ID),
    ("uuid", uuid.UUID(ID).bytes, ID),
    ("json", '{"a":  1}', '{"a":  1}'),
    ("jsonb", '{"a":  1}', '{"a": 1}'),
    ("jsonb", b"[1]", "[1]"),
    ("jsonb", {"a": [1, None], "d": Decimal("0.10")}, '{"a": [1, null], "d": 0.10}'),
    ("xml", "<a/>", "<a/>"),
    ("mood", "sad", "sad"),
    ("inet", "127.0.0.1/8", "127.0.0.1/8"),
    ("macaddr", "08:00:2b:01:02:03", "08:00:2b:01:02:03"),
    ("bit(3)", "101", "101"),
    ("point", "(1,2)", "(1,2)"),
    ("int4range", "[1,5)", "[1,5)"),
    ("tsvector", "a b", "a b"),
    ("integer[]", [1, None], "{1,NULL}"),
    ("integer[]", [], "{}"),
    ("integer[]", [[1, 2], [3, 4]], "{{1,2},{3,4}}"),
    ("integer[]", "{1,2}", "{1,2}"),
    ("scores", [1], "{1}"),
    ("boolean[]", [True], "{t}"),
    ("real[]", [1.5], "{1.5}"),
    ("text[]", ['a,"b"', "NULL", None], '{"a,\\"b\\"","NULL",NULL}'),
    ("varchar(2)[]", ["{", "ab"], '{"{",ab}'),
    ("mood[]", ["ok"], "{ok}"),
    ("uuid[]", [ID], f"{{{ID}}}"),
    ("numeric(4,1)[]", [1.5], "{1.5}"),
    ("bytea[]", [b"\0"], '{"\\\\x00"}'),
    ("timestamptz[]", [NAIVE_NOON], '{"2024-05-01 12:00:00.123456+00"}'),
]
# Column type, a value that fits, and one that does not.
MISFITS = [
    ("boolean", 1, 2),
    ("smallint", 1, 32768),
    ("integer", 1.0, 1.5),
    ("integer", 1.0, float("nan")),
    ("bigint", "1", "x"),
    ("bigint", Decimal("1.0"), Decimal("1.5")),
    ("real", 1.0, 1e300),
    ("real", 1.0, 1e-300),
    ("varchar(3)", "abc", "abc "),
    ("numeric(4,2)", Decimal("1.000"), Decimal("1.005")),
    ("numeric(4,2)", 1.0, 0.125),
    ("numeric(4,2)", "1", "1.005"),
    ("numeric(4,2)", 1, 100),
    ("numeric", "1", "one"),
    ("price", 1, -1),
    ("varchar(3)", "abc", "abcd"),
    ("text", "a", "a\0b"),
    ("text", b"a", b"\xff"),
    ("date", "2024-01-02", "01/02/2024"),
    ("date", NOON.replace(hour=0, microsecond=0), NOON),
    ("timestamptz", "2024-01-02", "yesterday"),
    ("uuid", ID, "123"),
    ("jsonb", "1", "{"),
    ("jsonb", "1", '"\\u0000"'),
    ("jsonb", {"a": 1.0}, {"a": float("nan")}),
    ("mood", "ok", "glad"),
    ("inet", "127.0.0.1", "localhost"),
    ("inet", "127.0.0.1", "\0"),
    ("smallint[]", [1], [1, 70_000]),
    ("varchar(1)[]", ["a"], ["ab"]),
]


@pytest.fixture(scope="module")
def typed_database(postgres):
    engine = engine_for(postgres.create_database(unique("types")))
    with engine.begin() as connection:
        connection.exec_driver_sql(TYPES)
    yield engine
    engine.dispose()


@pytest.fixture
def connection(typed_database):
    with typed_database.connect() as opened:
        yield opened


def with_coordinates(values):
    return pa.table({"v": values, "_topic": ["t"] * 3, "_partition": [4] * 3, "_offset": [10, 11, 12]})


@pytest.mark.parametrize(("declared", "value", "stored"), FITS, ids=ascii)
@pytest.mark.parametrize("neighbour", ["text", "inet"], ids=["binary", "text"])
def test_a_value_is_cast_to_its_column(connection, declared, value, stored, neighbour):
    connection.exec_driver_sql(f"CREATE TABLE t (n serial, v {declared}, other {neighbour})")
    open_table(connection, "t").append(pa.table({"v": [None, None, value], "other": ["::1"] * 3})[1:])
    [(missing, _), (landed, expected)] = connection.exec_driver_sql(
        f"SELECT v::text, %s::text::{declared}::text FROM t ORDER BY n", (stored,)
    )
    assert (missing, landed) == (None, expected)


@pytest.mark.parametrize(("declared", "good", "bad"), MISFITS, ids=ascii)
def test_a_value_that_does_not_fit_names_its_record(connection, declared, good, bad):
    connection.exec_driver_sql(f"CREATE TABLE t (v {declared})")
    with pytest.raises(offsets.BadRecordError, match="topic t, partition 4, offset 11 does not fit"):
        open_table(connection, "t").append(with_coordinates([good, bad, good]))


@pytest.mark.parametrize(
    ("declared", "value"), [("timestamptz", 5), ("bigint", NOON), ("int", [1]), ("int[]", 1), ("text", {"a": 1})]
)
def test_a_type_that_cannot_fit_names_its_column(connection, declared, value):
    connection.exec_driver_sql(f"CREATE TABLE t (v {declared})")
    with pytest.raises(offsets.ConfigError, match="column v"):
        open_table(connection, "t").append(pa.table({"v": [value]}))


@settings(max_examples=40)
@given(scale=st.integers(0, 38), units=st.lists(st.integers(1 - 10**38, 10**38 - 1), min_size=1))
def test_decimals_keep_every_digit(typed_database, scale, units):
    values = [Decimal(f"{each}e-{scale}") for each in units]
    with typed_database.connect() as connection:
        connection.exec_driver_sql(f"CREATE TABLE t (v numeric(38, {scale}))")
        open_table(connection, "t").append(pa.table({"v": pa.array(values, pa.decimal128(38, scale))}))
        assert connection.exec_driver_sql("SELECT v FROM t").scalars().all() == values


@pytest.mark.core
def test_from_json_to_postgres_types(world):
    world.sql(f"{TYPES}; CREATE TABLE t (instant timestamptz, wall timestamp, day date, amount numeric(8,2), id uuid,"
              " mood mood, doc jsonb, tags text[], raw bytea, small smallint, flag boolean, ratio real)")  # fmt: skip
    stamp = "2024-05-01T14:00:00.123456+02:00"
    document = {"instant": stamp, "wall": stamp, "day": "2024-05-01", "amount": 19.99, "id": ID, "mood": "ok"}
    document |= {"doc": {"at": stamp}, "tags": ["a"], "raw": "AA==", "small": 3, "flag": True, "ratio": 0.5}
    world.send([json.dumps(document).encode(), b"{}"])
    moment = pa.timestamp("us", "UTC")
    kinds = [moment, moment, pa.date32(), pa.decimal128(8, 2), pa.string(), pa.string(), pa.struct([("at", moment)])]
    kinds += [pa.list_(pa.string()), pa.binary(), pa.int64(), pa.bool_(), pa.float64()]
    world.run(lambda batch: batch.append(batch.json(pa.schema(zip(document, kinds, strict=True))), "t"))
    first = NOON, NAIVE_NOON, NOON.date(), Decimal("19.99"), uuid.UUID(ID), "ok", {"at": "2024-05-01T12:00:00.123456Z"}
    assert world.sql("SELECT * FROM t ORDER BY day") == [(*first, ["a"], b"\0", 3, True, 0.5), (None,) * 12]


@pytest.mark.core
def test_a_record_that_does_not_fit_is_named_and_nothing_moves(world):
    world.sql("CREATE TABLE t (v text)")
    world.send([b'{"v": "a"}', b'{"v": "a\\u0000b"}', b'{"v": "c"}'])
    with pytest.raises(offsets.BadRecordError, match=f"topic {world.topic}, partition 0, offset 1"):
        world.run(lambda batch: batch.append(batch.json(pa.schema([("v", pa.string())])), "t"))
    assert (world.sql("SELECT * FROM t"), world.positions()) == ([], [0])


@pytest.mark.core
@pytest.mark.parametrize("store", ["postgres", "sqlite"])
def test_spark_collects_an_added_column_only_when_it_is_needed(on_store, store, monkeypatch):
    world, collected = on_store(store, "spark"), []
    monkeypatch.setattr("offsets.sinks.appending.FEWEST_RECORDS_TO_TRIM", 1)
    monkeypatch.setattr(
        "offsets.sinks.appending.to_arrow", lambda frame: collected.append(frame.columns) or to_arrow(frame)
    )
    world.sql("CREATE TABLE t (id int UNIQUE)")
    world.send([b'{"id": %d}' % number for number in (0, 1, 2, 3, 4, 5, 6, 7, 8, 0)])

    def handler(batch):
        if batch.number == 3:
            batch.connection.exec_driver_sql('ALTER TABLE t ADD "_OFFSET" int')
        batch.append(batch.json("id int"), "t")

    with pytest.raises(offsets.BadRecordError, match="partition 0, offset 9"):
        world.run(handler, max_offsets=2)
    assert sorted(world.sql("SELECT * FROM t")) == [(n, n if n >= 4 else None) for n in range(8)]
    whole, lean = ["id", "_topic", "_partition", "_offset", "_key"], ["id", "_offset"]
    assert collected == [whole, ["id"], ["id"], whole, lean, lean, whole]


def append(world, frame, table):
    world.produce(1)
    world.run(lambda batch: batch.append(frame, table))


def test_columns_match_by_name_and_omitted_ones_take_their_default(either):
    either.sql("CREATE TABLE t (a int, orderid int, c text DEFAULT 'unset', _offset int)")
    append(either, pa.table({"orderId": [2], "_key": [b"k"], "a": [1], "_offset": [9]}), "T")
    assert either.sql("SELECT * FROM t") == [(1, 2, "unset", 9)]


def test_an_unknown_column_or_table_is_an_error_even_with_no_rows(either):
    empty = pa.table({"id": [1], "cents": [1]})[:0]
    with pytest.raises(offsets.ConfigError, match="no column cents; it has id"):
        append(either, empty, "sink")
    with pytest.raises(offsets.ConfigError, match=r"no table 'nowhere\.sink'"):
        append(either, empty, "nowhere.sink")


def test_names_stay_text(either):
    either.sql("""CREATE TABLE "a ""b""; DROP TABLE sink --%s :x" ("c"") --%(d)s ?" int)""")
    append(either, pa.table({'c") --%(d)s ?': [1]}), 'a "b"; DROP TABLE sink --%s :x')
    assert either.sql('SELECT * FROM "a ""b""; DROP TABLE sink --%s :x"') == [(1,)]
    assert either.landed() == []


def test_a_table_in_another_schema(plain):
    plain.sql('CREATE SCHEMA "Shop"; CREATE TABLE "Shop"."Orders" (id int) PARTITION BY LIST (id)')
    plain.sql('CREATE TABLE rest PARTITION OF "Shop"."Orders" DEFAULT')
    for name in ("Shop.Orders", '"Shop"."Orders"'):
        append(plain, pa.table({"id": [1]}), name)
    assert plain.sql("SELECT * FROM rest") == [(1,), (1,)]


def test_alter_table_needs_no_restart(plain):
    plain.produce(2)

    def handler(batch):
        if batch.number == 2:
            plain.sql("ALTER TABLE sink ALTER id TYPE float8, ADD note text")
        batch.append(pa.table({"id": [1]} if batch.number == 1 else {"id": [2], "note": ["new"]}), "sink")

    plain.run(handler, max_offsets=1)
    assert plain.sql("SELECT * FROM sink") == [(1.0, None), (2.0, "new")]


def test_a_violated_constraint_names_the_record(either):
    either.sql("CREATE TABLE t (v int UNIQUE)")
    with pytest.raises(offsets.BadRecordError, match="offset 12"):
        append(either, with_coordinates([1, 2, 1]), "t")
    with pytest.raises(offsets.BatchError, match=r"Row 3 .* keep the columns _topic"):
        append(either, pa.table({"v": [1, 2, 1]}), "t")


def test_sqlite_enforces_declared_types(make_world, tmp_path):
    world = make_world(f"sqlite:///{tmp_path}/a.db")
    world.sql("CREATE TABLE t (i integer, r real, n numeric(6,2), at timestamp, doc json, id uuid, b blob, loose)")
    good = {"i": "1", "r": 2, "n": 0.1, "at": NOON, "doc": {"a": 1}, "id": ID, "b": b"\0", "loose": 5}
    append(world, pa.Table.from_pylist([good]), "main.t")
    assert world.sql("SELECT * FROM t") == [(1, 2.0, 0.1, "2024-05-01 12:00:00.123456", '{"a":1}', ID, b"\0", 5)]
    for bad in (
        {"i": "x"},
        {"r": float("nan")},
        {"n": 0.125},
        {"doc": "{"},
        {"loose": Decimal("0.12345678901234567891")},
    ):
        with pytest.raises(offsets.BatchError, match="does not fit"):
            append(world, pa.Table.from_pylist([bad]), "t")


def test_frames_of_other_libraries(either):
    either.sql("CREATE TABLE t (id int, name text)")
    rows = {"id": [1, 2], "name": ["a", None]}
    frames = [
        pa.record_batch(rows),
        pl.DataFrame(rows),
        pl.DataFrame(rows).cast({"name": pl.Categorical}),
        pd.DataFrame(rows, index=[7, 3]),
        duckdb.sql("FROM (VALUES (1, 'a'), (2, NULL)) v(id, name)"),
    ]
    for frame in frames:
        append(either, frame, "t")
    assert either.sql("SELECT * FROM t") == [(1, "a"), (2, None)] * len(frames)
    with pytest.raises(offsets.ConfigError, match="not list"):
        append(either, [rows], "t")
