"""One value is one row or a named error, with the same verdict on every engine."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offsets
from offsets.decoding import JsonDecoder
from offsets.engines.spark import DriverRecords
from offsets.kafka.columns import RAW_RECORD
from tests.support.job import SCHEMA
from tests.support.world import order, rows_of

BAD_VALUES = [
    b"\xff\xfegarbage",
    b"",
    b"  ",
    b"null",
    b"7",
    b'[{"id": 1}]',
    b'{"id": 1',
    b'{"id": 1}{"id": 2}',
    b'{"id": 1}\n{"id": 2}',
    b'{"id": 1} trailing',
    b'{"id": "1"}',
    b'{"id": 1.5}',
    b'{"id": true}',
    b'{"id": 9223372036854775808}',
    b'{"id": 1, "other": [1,,]}',
    b'{"id": 1, "other": tru}',
    b'{"id": 1, "other": "\xff"}',
    b'{"id": 1, "other": {"a": 1]}',
    b'{"id": 1, "other": ' + b"[" * 2_000_000 + b"]" * 2_000_000 + b"}",
    None,
]


def decode(values, schema=SCHEMA, **options):
    count = len(values)
    records = {
        "key": pa.nulls(count, pa.binary()),
        "value": pa.array(values, pa.binary()),
        "topic": pa.repeat("t", count),
        "partition": pa.array([0] * count, pa.int32()),
        "offset": pa.array(range(count), pa.int64()),
    }
    return JsonDecoder(schema, **options).decode(pa.table(records))


@pytest.mark.parametrize("value", BAD_VALUES, ids=lambda value: repr(value)[:40])
def test_a_bad_value_is_named(value):
    for values, offset in ([order(0), value, order(2)], 1), ([value], 0), ([order(0), value], 1):
        with pytest.raises(offsets.BadRecordError) as raised:
            decode(values)
        assert raised.value.offset == offset


def test_records_decoded_ahead_get_the_same_verdicts(plain, monkeypatch):
    monkeypatch.setattr("offsets.engines.arrow.BATCH_BYTES", 120_000)
    monkeypatch.setattr("offsets.kafka.reader._RECORDS_PER_PULL", 100)
    plain.create_topic(2)
    for _ in range(4):
        plain.produce(3000)
        plain.send([None, b'{"id": "x"}'])
    other = pa.schema([("id", pa.float64())])

    def handler(batch):
        assert batch.records.column_names[-1] == "timestampType"
        # Now and then the next batch has been decoded with the wrong schema.
        for schema in (other, pa.schema([("id", pa.int64())]))[:: 1 if batch.number % 3 else -1]:
            rows = batch.json(schema, on_error="dead_letter", tombstones="skip")
            assert rows.schema.field("id") == schema.field("id")
        batch.append(rows, "sink")

    assert plain.run(handler).batches > 6
    plain.assert_exactly_once()
    assert len(list(plain.jobs.dead_letters(plain.job))) == 4


@pytest.mark.core
@pytest.mark.parametrize("rows", [1, 20_000])
def test_spark_gets_the_rows_after_an_empty_chunk(spark, rows):
    raw = pa.Table.from_pylist([{"value": b"{}", "topic": "t", "partition": 0, "offset": 0}] * rows, RAW_RECORD)
    records = DriverRecords((), pa.concat_tables([raw, raw[:0], raw]), spark, tasks=2)
    assert len(records.frame().select("offset").collect()) == 2 * rows
    records.close()


def test_a_value_of_several_megabytes():
    assert decode([b'{"id": 1, "pad": "%s"}' % (b"x" * 5_000_000)] * 2)["id"].to_pylist() == [1, 1]


def test_two_bad_values_cannot_hide_each_other():
    for pair in (b'{"id": 1}{"id": 2}', b""), (b'{"id": 1}{"x": {}', b'{"id": 2}}'), (b'{"x": [{}', b'{}]}{"id": 1}'):
        with pytest.raises(offsets.BadRecordError, match="offset 0"):
            decode(list(pair))


def test_whitespace_unknown_fields_and_missing_fields_are_fine():
    values = [b' {\r\n"id":\n1\n}\n', b'{"ID": 5, "x": {"id": "}\\n{"}}', b'{"id": null}', b'{"\\u0069d": 4}']
    assert decode(values)["id"].to_pylist() == [1, None, None, 4]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (
            pa.timestamp("us", "UTC"),
            '"2024-05-01T14:00:00.5+02:00"',
            datetime(2024, 5, 1, 12, 0, 0, 500000, UTC),
        ),
        (pa.timestamp("us", "UTC"), '"2024-05-01 12:00:00"', datetime(2024, 5, 1, 12, tzinfo=UTC)),
        (pa.timestamp("us", "UTC"), '"2024-05-01T12:00:00.000000000Z"', datetime(2024, 5, 1, 12, tzinfo=UTC)),
        (pa.timestamp("us", "UTC"), "1714564800", ValueError),
        (pa.timestamp("us", "UTC"), '"01/05/2024"', ValueError),
        (pa.date32(), '"2024-05-01"', date(2024, 5, 1)),
        (pa.date32(), '"2024-02-30"', ValueError),
        (pa.time64("us"), '"12:30:01"', time(12, 30, 1)),
        (pa.decimal128(20, 2), "123456789012345678.91", Decimal("123456789012345678.91")),
        (pa.decimal128(5, 2), '"1.5"', Decimal("1.50")),
        (pa.decimal128(5, 2), "1.234", ValueError),
        (pa.decimal128(5, 2), "1234.5", ValueError),
        (pa.decimal128(5, 2), "1234", ValueError),
        (pa.float32(), "1e50", ValueError),
        (pa.float64(), "1e999", ValueError),
        (pa.float64(), "3", 3.0),
        (pa.int8(), "300", ValueError),
        (pa.string(), "1", ValueError),
        (pa.string(), '"\\ud800"', ValueError),
        (pa.binary(), '"aGk="', b"hi"),
        (pa.binary(), '"a?"', ValueError),
        (pa.json_(), '{"a": [1.10]}', '{"a": [1.10]}'),
        (pa.list_(pa.date32()), '["2024-05-01", null]', [date(2024, 5, 1), None]),
        (pa.map_(pa.string(), pa.list_(pa.int8())), '{"a": [1], "b": null}', [("a", [1]), ("b", None)]),
        (pa.map_(pa.string(), pa.int8()), "[1]", ValueError),
        (
            pa.struct([("m", pa.map_(pa.int32(), pa.date32()))]),
            '{"m": {"1": "2024-05-01"}}',
            {"m": [(1, date(2024, 5, 1))]},
        ),
        (pa.struct([pa.field("x", pa.int8(), nullable=False)]), '{"x": 1}', {"x": 1}),
        (pa.struct([pa.field("x", pa.int8(), nullable=False)]), "{}", ValueError),
    ],
    ids=str,
)
def test_types(kind, text, expected):
    values, schema = [b"{}", f'{{"v": {text}}}'.encode(), b'{"v": null}'], pa.schema([("v", kind)])
    if expected is ValueError:
        with pytest.raises(offsets.BadRecordError, match="offset 1"):
            decode(values, schema)
    else:
        assert decode(values, schema)["v"].to_pylist() == [None, expected, None]


FRAGMENTS = st.lists(st.sampled_from(["{", "}", "[", "]", '"id"', '"x"', ":", ",", "1", "\n", '"', "\\", "null"]))
MANGLED = st.builds(
    lambda parts, head: head + "".join(parts) + "}", FRAGMENTS, st.sampled_from(["{", '{"x":', '{"id":1}'])
)


@settings(max_examples=500)
@given(st.lists(st.one_of(st.integers(-9, 9).map(lambda number: json.dumps({"id": number})), MANGLED), max_size=5))
def test_the_verdict_is_that_of_pythons_parser_on_each_value_alone(values):
    def alone(value):
        try:
            ids = [item for name, item in json.loads(value, object_pairs_hook=tuple) if name == "id"]
        except ValueError:
            return "bad"
        return (ids or [None])[-1] if all(isinstance(each, int | None) for each in ids) else "bad"

    expected = [alone(value) for value in values]
    try:
        assert decode([value.encode() for value in values])["id"].to_pylist() == expected
    except offsets.BadRecordError as error:
        offset = error.offset
    else:
        return
    assert offset == expected.index("bad")


@pytest.mark.core
@pytest.mark.parametrize("value", [b"garbage", b'{"id": 1}{"id": 2}', None])
def test_a_bad_record_stops_the_job_even_behind_a_filter(world, value):
    world.send([order(0), value, order(2)])

    def handler(batch):
        orders = batch.json(SCHEMA)
        batch.append(orders if world.engine == "arrow" else orders.where("id > 1 AND _offset <> 1"), "sink")

    with pytest.raises(offsets.BadRecordError, match=f"topic {world.topic}, partition 0, offset 1"):
        world.run(handler)
    assert (world.landed(), world.positions()) == ([], [0])


def test_a_bad_record_is_named_in_the_handlers_own_action(world):
    world.send([b"{"])
    with pytest.raises(offsets.BadRecordError, match="offset 0"):
        world.run(lambda batch: rows_of(batch.json(SCHEMA), "id"))


def test_tombstones_may_be_skipped_or_kept(world):
    world.send([order(0), None])
    required, seen = pa.schema([pa.field("id", pa.int64(), nullable=False)]), []

    def handler(batch):
        seen.append(rows_of(batch.json(required, tombstones="skip"), "id", "_topic", "_partition", "_offset", "_key"))
        seen.append(rows_of(batch.json(required, tombstones="keep"), "id", "_deleted"))

    world.run(handler)
    assert seen == [[(0, world.topic, 0, 0, None)], [(0, False), (None, True)]]


@pytest.mark.core
@pytest.mark.parametrize("engine", ["spark", "connector"], indirect=True)
def test_spark_takes_ddl_and_struct_types(world):
    world.send([b'{"a b.c": 1, "m": {"k": [1.5]}, "s": {"d": "1000-01-01"}, "n": "2024-05-01T12:00:00"}'])
    ddl, seen = "`a b.c` int, m map<string, array<decimal(3,1)>>, s struct<d: date>, n timestamp_ntz", []

    def handler(batch):
        frame = batch.json(ddl)
        seen.extend(rows_of(frame, "a b.c", "m", "s", "n"))
        seen.extend(rows_of(batch.json(frame.schema[:4]), "a b.c", "m", "s", "n"))

    world.run(handler)
    assert seen == 2 * [
        (1, {"k": [Decimal("1.5")]}, {"d": date(1000, 1, 1)}, datetime.fromisoformat("2024-05-01T12:00"))
    ]


@pytest.mark.parametrize(
    "schema", ["id lonng", 7, pa.schema([("_offset", pa.int64())]), pa.schema([("d", pa.duration("s"))])], ids=str
)
def test_a_schema_that_cannot_be_used(world, schema):
    world.produce(1)
    with pytest.raises(offsets.ConfigError, match=r"(?i)schema|decode"):
        world.run(lambda batch: batch.json(schema))


@given(
    st.lists(st.one_of(st.text(), st.sampled_from([None, "", "\0", "x" * 255, "x" * 256]), st.from_regex("^[a-z]*$")))
)
def test_texts_arrive_unchanged(texts):
    values = [json.dumps({"v": each}).encode() for each in texts]
    found = decode(values, pa.schema([("v", pa.string())]))
    found.validate(full=True)
    assert found["v"].to_pylist() == texts
