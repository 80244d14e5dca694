import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offsets
from offsets.testing import run_batch


def upserting(database_url, table, *frames, **options):
    """The rows of `table` after an upsert of each frame in turn."""

    def handler(batch):
        for frame in frames:
            batch.upsert(pa.table(frame), "t", **options)

    rows = run_batch(handler, [], setup=f"CREATE TABLE t ({table})", store=database_url).tables["t"]
    return sorted((tuple(row.values()) for row in rows), key=str)


CHANGE = st.fixed_dictionaries(
    {
        "k": st.integers(0, 2),
        "gone": st.sampled_from([False, False, None, True]),
        **{name: st.none() | st.integers(-5, 5) for name in ("latest", "sum", "min", "max", "keep", "coalesce")},
    }
)
MERGES = {
    "latest": lambda old, new: new,
    "keep": lambda old, new: old,
    "coalesce": lambda old, new: old if new is None else new,
    **{
        name: lambda old, new, fold=fold: fold(known) if (known := [n for n in (old, new) if n is not None]) else None
        for name, fold in {"sum": sum, "min": min, "max": max}.items()
    },
}


@settings(max_examples=40)
@given(batches=st.lists(st.lists(CHANGE, min_size=1, max_size=8), min_size=1, max_size=3))
def test_a_batch_does_what_its_changes_would_do_one_by_one(database_url, batches):
    expected = {}
    for change in (each for batch in batches for each in batch):
        old = expected.pop(change["k"], None)
        if not change["gone"]:
            expected[change["k"]] = {n: merge(old[n], change[n]) if old else change[n] for n, merge in MERGES.items()}
    schema = pa.schema([("gone", pa.bool_()), *((name, pa.int64()) for name in ("k", "_offset", *MERGES))])
    frames = [
        pa.Table.from_pylist([row | {"_offset": n} for n, row in enumerate(rows)][::-1], schema) for rows in batches
    ]
    table = ", ".join(f'"{name}" bigint' for name in ("k", *MERGES))
    merge = {name: name for name in MERGES if name != "latest"}
    found = upserting(database_url, table, *frames, key="k", merge=merge, delete_when="gone")
    assert found == sorted(((key, *row.values()) for key, row in expected.items()), key=str)


def test_latest_by_orders_the_batch_and_guards_the_stored_row(database_url):
    first = {"k": [1, 1, 2, 3], "v": ["new", "old", "b", "c"], "at": [9, 3, 5, 5], "gone": [False] * 4}
    late = {"k": [1, 2, 3], "v": ["stale", "", ""], "at": [8, 4, 6], "gone": [False, True, True]}
    found = upserting(
        database_url, "k int PRIMARY KEY, v text, at int", first, late, key="k", latest_by="at", delete_when="gone"
    )
    assert found == [(1, "new", 9), (2, "b", 5)]


def test_ignore_only_inserts(database_url):
    frames = {"k": [1], "v": ["a"]}, {"k": [1, 2, 2], "v": ["x", "b", "y"]}
    assert upserting(database_url, "k int PRIMARY KEY, v text", *frames, key="k", on_match="ignore") == [
        (1, "a"),
        (2, "b"),
    ]


def test_an_omitted_column_takes_its_default_and_stays_on_update(database_url):
    frames = {"a": [1], "b": ["x"], "v": [1], "note": ["kept"]}, {"a": [1, 1], "b": ["x", "y"], "v": [2, 3]}
    table = "a int, b text, v int, note text NOT NULL DEFAULT 'none', PRIMARY KEY (a, b)"
    assert upserting(database_url, table, *frames, key=["a", "b"]) == [(1, "x", 2, "kept"), (1, "y", 3, "none")]


def test_keys_are_compared_as_the_table_has_them(database_url):
    assert upserting(database_url, "k int, n int", {"k": ["01", "1"], "n": [2, 3]}, key="k", merge={"n": "sum"}) == [
        (1, 5)
    ]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        ({"k": [1, 1], "n": [1, 2]}, {}, "nothing tells which is the latest"),
        ({"k": [None, 1], "n": [1, 2]}, {}, "has no k, which key needs"),
        ({"k": [1, 1], "n": [2**62, 2**62]}, {"merge": {"n": "sum"}}, "does not fit"),
        ({"k": [1], "n": [1]}, {"merge": {"n": "avg"}}, "merge maps n to 'avg'"),
        ({"k": [1], "n": [1]}, {"delete_when": "n"}, "boolean column"),
        ({"k": [1], "other": [1]}, {}, "has no column other"),
        ({"n": [1]}, {}, "The frame has no column k"),
    ],
)
def test_what_is_refused(database_url, frame, options, message):
    with pytest.raises(offsets.OffsetsError, match=message):
        upserting(database_url, "k int, n bigint", frame, key="k", **options)


def test_a_stored_sum_that_overflows_is_refused(database_url):
    with pytest.raises(offsets.BatchError, match="does not fit"):
        upserting(database_url, "k int, n bigint", *[{"k": [1], "n": [2**62]}] * 2, key="k", merge={"n": "sum"})


@pytest.mark.core
def test_tombstones_delete_and_empty_values_do_not(world):
    world.create_topic()
    producer = world.kafka.producer()
    for key, value in [("a", b"1"), ("a", None), ("a", b"2"), ("b", b"1"), ("b", None), ("c", b"")]:
        producer.produce(world.topic, value, key)
    producer.flush()
    world.sql("CREATE TABLE latest (key bytea PRIMARY KEY, value bytea)")

    def handler(batch):
        rows = batch.records
        if isinstance(rows, pa.Table):
            rows = rows.select(["key", "value", "offset"]).append_column("gone", rows["value"].is_null())
        else:
            rows = rows.selectExpr("key", "value", "offset", "value IS NULL AS gone")
        batch.upsert(rows, "latest", key="key", latest_by="offset", delete_when="gone")

    world.run(handler)
    assert sorted(world.sql("SELECT * FROM latest")) == [(b"a", b"2"), (b"c", b"")]


def test_staged_frames_serve_the_handlers_own_sql(database_url):
    def handler(batch):
        left, right = batch.stage(pa.table({"k": [1, 2], "select": ["a", "b"]})), batch.stage(pa.table({"k": [2]}))
        batch.connection.exec_driver_sql(f'INSERT INTO t SELECT "select" FROM {left} JOIN {right} USING (k)')

    assert run_batch(handler, [], setup="CREATE TABLE t (v text)", store=database_url).tables == {"t": [{"v": "b"}]}
