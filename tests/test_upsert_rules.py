"""An upsert gives the result of one statement for each row, whatever the table, the batches and the other writers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import offsets
from offsets.testing import run_batch
from offsets.testing.processes import wait_until
from tests.support.world import engine_for, unique

LOCK_WAITS = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
CASE_INSENSITIVE = (
    "CREATE EXTENSION citext",
    "CREATE COLLATION folded (provider = icu, locale = 'und-u-ks-level2', deterministic = false)",
)


def create_frame(**columns):
    count = len(next(iter(columns.values())))
    return pa.table({**columns, "_topic": ["test"] * count, "_partition": [0] * count, "_offset": range(count)})


def upsert_in_batches(url, setup, frame, batch_size, **options):
    """The table's rows, and the offsets of the refused ones."""

    def handler(batch):
        visible = frame.take(batch.records["offset"])
        for start in range(0, len(visible), batch_size):
            batch.upsert(visible[start : start + batch_size], "t", key="k", on_error="dead_letter", **options)

    written = run_batch(handler, [b""] * len(frame), setup=setup, store=url)
    rows = sorted((tuple(row.values()) for row in written.tables["t"]), key=str)
    return rows, [letter.offset for letter in written.dead_letters]


@pytest.fixture(params=[1, 1000], ids=["one_by_one", "together"])
def batch_size(request):
    return request.param


@pytest.mark.parametrize("index", ["ALTER TABLE t ADD PRIMARY KEY (k)", "CREATE INDEX ON t (k)"])
def test_two_jobs_add_to_a_key_that_neither_found(plain, index):
    plain.sql(f"CREATE TABLE t (k text, n bigint); {index}; INSERT INTO t VALUES ('old', 0)")
    plain.produce(1)
    has_written = threading.Event()

    def add(batch):
        batch.upsert(pa.table({"k": ["old", "new"], "n": [1, 100]}), "t", key="k", merge={"n": "sum"})

    def add_and_wait(batch):
        add(batch)
        has_written.set()
        wait_until(lambda: plain.sql(LOCK_WAITS), "the second job to wait")

    first = plain.in_background(plain.run, add_and_wait)
    assert has_written.wait(60)
    plain.run(add, job=unique("second"))
    first.result()
    assert plain.sql("SELECT * FROM t ORDER BY k") == [("new", 200), ("old", 2)]


@pytest.mark.parametrize(
    "definition",
    [
        "ALTER TABLE t ADD PRIMARY KEY (k)",
        "CREATE INDEX ON t (k)",
        "ALTER TABLE t ADD PRIMARY KEY (k), ADD UNIQUE (n)",
    ],
)
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("UPDATE t SET n = n + 5; INSERT INTO t VALUES ('new', 7)", [("new", 107), ("old", 16)]),
        ("INSERT INTO t VALUES ('new', 7)", [("new", 107), ("old", 11)]),
        ("DELETE FROM t", [("new", 100), ("old", 1)]),
    ],
)
def test_the_application_commits_while_the_upsert_waits(plain, definition, statement, expected):
    plain.sql(f"CREATE TABLE t (k text, n bigint); {definition}; INSERT INTO t VALUES ('old', 10)")
    plain.produce(1)
    frame = pa.table({"k": ["old", "new"], "n": [1, 100]})
    with ThreadPoolExecutor(1) as thread, plain.database.connect() as application:
        application.exec_driver_sql(statement)
        job = thread.submit(plain.run, lambda batch: batch.upsert(frame, "t", key="k", merge={"n": "sum"}))
        wait_until(lambda: job.done() or plain.sql(LOCK_WAITS), "the upsert to wait")
        application.commit()
        job.result()
    assert plain.sql("SELECT * FROM t ORDER BY k") == expected


@pytest.mark.causes_retries
def test_a_key_added_after_a_repeatable_read_snapshot_is_not_a_bad_record(plain):
    plain.sql("CREATE TABLE t (k text PRIMARY KEY, n bigint); CREATE TABLE unindexed (k text)")
    plain.produce(2)
    engine = engine_for(plain.url, isolation_level="REPEATABLE READ")

    def handler(batch):
        batch.connection.exec_driver_sql("SELECT 1")
        plain.sql("INSERT INTO t VALUES ('a', 7) ON CONFLICT DO NOTHING")
        batch.upsert(pa.table({"k": ["a"], "n": [1]}), "t", key="k", merge={"n": "sum"})

    plain.run(handler, store=engine, until={plain.topic: {0: 1}})
    assert plain.sql("SELECT * FROM t") == [("a", 8)]
    with pytest.raises(offsets.ConfigError, match="unique index"):
        plain.run(lambda batch: batch.upsert(pa.table({"k": ["a"]}), "unindexed", key="k"), store=engine)


@pytest.mark.parametrize(
    ("declared", "first", "second", "stored"),
    [
        ("citext", "Ann@x.org", "ann@x.org", "Ann@x.org"),
        ("text COLLATE folded", "Ann", "ANN", "Ann"),
        ("char(3)", "a", "a ", "a  "),
        ("numeric", "1.0", "1.00", Decimal("1.0")),
        ("float8", 0.0, -0.0, 0.0),
        ("jsonb", '{"a": 1}', '{"a":1}', {"a": 1}),
        ("timestamp(0)", "2026-01-01T00:00:00.1", "2026-01-01T00:00:00.2", datetime(2026, 1, 1)),  # noqa: DTZ001
        ("macaddr", "08:00:2b:01:02:03", "0800.2b01.0203", "08:00:2b:01:02:03"),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_keys_are_equal_when_the_database_says_so(postgres_url, declared, first, second, stored, is_stored):
    setup = [*CASE_INSENSITIVE, f"CREATE TABLE t (k {declared} PRIMARY KEY, n bigint)"]
    setup += [f"INSERT INTO t VALUES ('{first}', 100)"] if is_stored else []
    frame = pa.table({"k": [first, second], "n": [1, 10]})
    written = run_batch(
        lambda batch: batch.upsert(frame, "t", key="k", merge={"n": "sum"}), [], setup=setup, store=postgres_url
    )
    assert written.tables["t"] == [{"k": stored, "n": 111 if is_stored else 11}]


def test_sqlite_collations(tmp_path, batch_size):
    setup = "CREATE TABLE t (k text COLLATE NOCASE PRIMARY KEY, n int, low text COLLATE NOCASE)"
    frame = create_frame(k=["Ann", "ann"], n=[1, 10], low=["a", "B"])
    found = upsert_in_batches(f"sqlite:///{tmp_path}/a.db", setup, frame, batch_size, merge={"n": "sum", "low": "min"})
    assert found == ([("Ann", 11, "a")], [])


def test_minima_and_versions_follow_the_databases_order(postgres_url, batch_size):
    setup = [
        "CREATE TYPE stage AS ENUM ('paid', 'delivered')",
        """CREATE TABLE t (k int PRIMARY KEY, name text COLLATE "en-x-icu", peak text, stage stage, note text)""",
        "ALTER TABLE t ALTER peak TYPE numeric USING NULL",
    ]
    frame = create_frame(k=[1, 1], name=["a", "B"], peak=["9", "10"], stage=["delivered", "paid"], note=["new", "old"])
    options = {"merge": {"name": "min", "peak": "max"}, "latest_by": "stage"}
    assert upsert_in_batches(postgres_url, setup, frame, batch_size, **options) == (
        [(1, "a", 10, "delivered", "new")],
        [],
    )


def test_floats_are_added_in_order(database_url, batch_size):
    setup = "CREATE TABLE t (k int PRIMARY KEY, n double precision, exact numeric)", "INSERT INTO t VALUES (1, 1e16, 0)"
    frame = create_frame(k=[1, 1, 2, 2], n=[1.0, 1.0, 0.1, 0.2], exact=[0.5, 0.25, 0.5, 2.0])
    rows, _ = upsert_in_batches(database_url, setup, frame, batch_size, merge={"n": "sum", "exact": "sum"})
    assert rows == [(1, 1e16, 0.75), (2, 0.1 + 0.2, 2.5)]


@pytest.mark.parametrize(
    ("columns", "values", "how", "expected", "refused"),
    [
        ("v int CHECK (v > 0)", [1, -1, 2], "latest", 2, [1]),
        ("v int NOT NULL", [1, None, 2], "latest", 2, [1]),
        ("v json", ["1", "{", "2"], "latest", 2, [1]),
        ("v int CHECK (v >= 0)", [5, -7, 10, -3], "sum", 12, [1]),
        ("v bigint", [2**62, 2**62, -5], "sum", 2**62 - 5, [1]),
        ("v int NOT NULL", [None, 1, None], "coalesce", 1, [0]),
    ],
)
def test_a_row_is_refused_even_if_a_later_row_would_replace_it(
    database_url, batch_size, columns, values, how, expected, refused
):
    frame = create_frame(k=[1] * len(values), v=values)
    merge = {} if how == "latest" else {"v": how}
    setup = f"CREATE TABLE t (k int PRIMARY KEY, {columns})"
    assert upsert_in_batches(database_url, setup, frame, batch_size, merge=merge) == ([(1, expected)], refused)


def test_a_running_sum_may_not_overflow_the_stored_one(database_url, batch_size):
    setup = "CREATE TABLE t (k int PRIMARY KEY, n bigint)", f"INSERT INTO t VALUES (1, {2**63 - 5})"
    found = upsert_in_batches(database_url, setup, create_frame(k=[1, 1], n=[10, -20]), batch_size, merge={"n": "sum"})
    assert found == ([(1, 2**63 - 25)], [0])


def test_a_second_unique_index_sees_the_rows_in_order(database_url, batch_size):
    setup = "CREATE TABLE t (k int PRIMARY KEY, email text UNIQUE)", "INSERT INTO t VALUES (1, 'a')"
    frame = create_frame(k=[2, 1, 3], email=["a", "b", "a"])
    assert upsert_in_batches(database_url, setup, frame, batch_size) == ([(1, "b"), (3, "a")], [0])


def test_a_trigger_sees_each_of_many_changes_to_one_key(postgres_url):
    setup = [
        "CREATE TABLE t (k int PRIMARY KEY, v int CHECK (v <> 150), updates int DEFAULT 0)",
        "CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN NEW.updates := OLD.updates + 1; RETURN NEW; END'",
        "CREATE TRIGGER bump BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION bump()",
    ]
    frame = create_frame(k=[1] * 300, v=range(300))
    assert upsert_in_batches(postgres_url, setup, frame, 300) == ([(1, 299, 298)], [150])


@pytest.mark.parametrize("columns", ["k text, v text, version int", "k text, v text"], ids=["stored", "not_stored"])
def test_a_late_row_neither_revives_a_deleted_key_nor_replaces_a_newer_row(either, columns):
    either.sql(f"CREATE TABLE t ({columns})")
    schema = pa.schema([("k", pa.string()), ("v", pa.string()), ("version", pa.int64()), ("gone", pa.bool_())])
    changes = [("a", "", 5, True), ("a", "late", 4, False), ("b", "new", 5, False), ("b", "late", 4, False)]
    changes += [("c", "", 5, True), ("c", "back", 6, False), ("c", "", 5, True)]
    either.send(json.dumps(dict(zip(schema.names, change, strict=True))).encode() for change in changes)

    def handler(batch):
        batch.upsert(batch.json(schema), "t", key="k", latest_by="version", delete_when="gone")

    for job, max_offsets in (either.job, 1), (unique("whole"), None):
        either.sql("DELETE FROM t")
        either.run(handler, job=job, max_offsets=max_offsets)
        assert either.sql("SELECT k, v FROM t ORDER BY k") == [("b", "new"), ("c", "back")]
        either.jobs.delete(job, execute=True)


def test_a_deleted_key_stays_deleted_in_any_spelling(postgres_url, batch_size):
    setup = [*CASE_INSENSITIVE, "CREATE TABLE t (k citext PRIMARY KEY, at timestamptz)"]
    times = [datetime(2026, 1, day, tzinfo=UTC) for day in (5, 4, 4)]
    frame = create_frame(k=["Ann", "ANN", "Bob"], at=times, gone=[True, False, False])
    found = upsert_in_batches(postgres_url, setup, frame, batch_size, latest_by="at", delete_when="gone")
    assert found == ([("Bob", times[2])], [])


STATE = pa.schema([("k", pa.string()), ("v", pa.string())])


def send_states(world, states):
    """Each is (partition, timestamp, key, value)."""
    world.create_topic(2)
    world.sql("CREATE TABLE t (k text PRIMARY KEY, v text)")
    producer = world.kafka.producer()
    for partition, timestamp, key, value in states:
        producer.produce(world.topic, json.dumps({"k": key, "v": value}), key, partition, timestamp=timestamp)
    producer.flush()


@pytest.mark.core
def test_a_key_that_moved_to_another_partition_takes_the_later_timestamp(world):
    # Within a partition the offset decides, even if a producer's clock went back.
    first_partition = [(0, 1, "pad", ""), (0, 1000, "a", "old"), (0, 3000, "b", "old"), (0, 1000, "b", "new")]
    send_states(world, [*first_partition, (1, 2000, "a", "new"), (1, 2000, "b", "older")])
    world.run(lambda batch: batch.upsert(batch.json(STATE), "t", key="k"))
    assert world.sql("SELECT * FROM t ORDER BY k") == [("a", "new"), ("b", "new"), ("pad", "")]


@pytest.mark.parametrize(("timestamp", "dropped"), [(1000, []), (2000, ["_topic", "_partition"])])
def test_an_order_that_the_frame_cannot_tell_is_an_error(plain, timestamp, dropped):
    send_states(plain, [(0, 1, "pad", ""), (0, 1000, "a", "old"), (1, timestamp, "a", "new")])
    with pytest.raises(offsets.BatchError, match="latest_by"):
        plain.run(lambda batch: batch.upsert(batch.json(STATE).drop_columns(dropped), "t", key="k"))
    assert plain.sql("SELECT * FROM t") == []


def test_offsets_alone_order_keys_that_stay_in_their_partitions(plain):
    send_states(plain, [(0, 5, "a", "old"), (0, 5, "a", "new"), (1, 5, "b", "old"), (1, 5, "b", "new")])
    plain.run(lambda batch: batch.upsert(batch.json(STATE).select(["k", "v", "_offset"]), "t", key="k"))
    assert plain.sql("SELECT * FROM t ORDER BY k") == [("a", "new"), ("b", "new")]


def test_sums_from_several_partitions_meet_a_check_in_timestamp_order(plain):
    plain.create_topic(2)
    plain.sql("CREATE TABLE t (k text PRIMARY KEY, balance int CHECK (balance >= 0))")
    producer = plain.kafka.producer()
    for partition, timestamp, amount in (1, 1000, 10), (0, 2000, -3):
        producer.produce(plain.topic, json.dumps({"k": "a", "balance": amount}), None, partition, timestamp=timestamp)
    producer.flush()
    schema = pa.schema([("k", pa.string()), ("balance", pa.int64())])
    plain.run(lambda batch: batch.upsert(batch.json(schema), "t", key="k", merge={"balance": "sum"}))
    assert plain.sql("SELECT * FROM t") == [("a", 7)]


def test_a_refused_row_sets_no_version(database_url, batch_size):
    setup = "CREATE TABLE t (k int PRIMARY KEY, n int CHECK (n <> 3))", "INSERT INTO t VALUES (1, 2)"
    frame = create_frame(k=[1, 1, 1], n=[1, None, 1], version=[9, 1, 1], gone=[False, True, False])
    options = {"merge": {"n": "sum"}, "latest_by": "version", "delete_when": "gone"}
    assert upsert_in_batches(database_url, setup, frame, batch_size, **options) == ([(1, 1)], [0])


def test_two_stored_rows_of_a_key_conflict_in_a_unique_index(database_url, batch_size):
    setup = "CREATE TABLE t (k int, v int UNIQUE)", "INSERT INTO t VALUES (1, 1), (1, 2)"
    found = upsert_in_batches(database_url, setup, create_frame(k=[1, 1], v=[3, None]), batch_size)
    assert found == ([(1, None), (1, None)], [0])
