"""A record that a table refuses is in no output, its neighbours are unharmed, and its values stay out of messages."""

import json
import traceback
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
from sqlalchemy import make_url

import offsets
from offsets.testing import faults, run_batch
from offsets.testing.processes import wait_until
from tests.support.job import SCHEMA, load
from tests.support.world import engine_for, order, unique

LOCK_WAITS = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
PAIR = pa.schema([("id", pa.int64()), ("v", pa.int64())])
TEXT = pa.schema([("id", pa.int64()), ("v", pa.string())])
SECRET = "card-4111"


def create_trigger(condition, action, timing="TRIGGER refuse BEFORE INSERT ON t"):
    return [
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN IF {condition} THEN {action}; END IF; RETURN NEW; END $$",
        f"CREATE {timing} FOR EACH ROW EXECUTE FUNCTION refuse()",
    ]


def append_pairs(url, setup, pairs, tables=("t",), schema=PAIR):
    """The ids in each table, and the offsets of the dead letters."""

    def handler(batch):
        for table in tables:
            batch.append(batch.json(schema), table, on_error="dead_letter")

    written = run_batch(handler, [{"id": first, "v": second} for first, second in pairs], setup=setup, store=url)
    ids = [sorted(row["id"] for row in written.tables[table]) for table in tables]
    return *ids, [letter.offset for letter in written.dead_letters]


def get_letters(world, field):
    return [letter[field] for letter in world.jobs.dead_letters(world.job)]


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.core
def test_a_record_that_one_table_refuses_is_in_no_output_until_its_replay(world, tmp_path):
    world.sql("CREATE TABLE b (id bigint CONSTRAINT small CHECK (id <> 1))")
    world.produce(3)

    def handler(batch):
        rows = batch.json(SCHEMA)
        batch.append(rows, "sink")
        batch.write_files(rows, tmp_path / "out")
        batch.append(rows, "b", on_error="dead_letter")

    def read_outputs():
        files = duckdb.sql(f"SELECT id FROM '{tmp_path}/out/*.parquet'").fetchall()
        return [sorted(id for (id,) in rows) for rows in (world.sql("TABLE sink"), world.sql("TABLE b"), files)]

    world.run(handler)
    world.stream().replay_dead_letters(handler)
    assert read_outputs() == [[0, 2]] * 3
    world.sql("ALTER TABLE b DROP CONSTRAINT small")
    world.stream().replay_dead_letters(handler)
    assert read_outputs() == [[0, 1, 2]] * 3


def test_a_record_is_not_refused_for_conflicting_with_a_rejected_one(database_url):
    setup = "CREATE TABLE a (id int, v int UNIQUE)", "CREATE TABLE b (id int CHECK (id > 0), v int)"
    assert append_pairs(database_url, setup, [(0, 7), (1, 7), (2, 7)], tables="ab") == ([1], [1], [0, 2])


@pytest.mark.parametrize("how", ["handler", "decoder"])
def test_a_dead_letter_leaves_the_outputs_that_held_it(how):
    def handler(batch):
        batch.produce(batch.records.select(["value"]), "copies")
        rows = batch.json(SCHEMA, on_error="dead_letter")
        batch.dead_letter(rows.filter(pa.compute.field("id") < 0), "is negative")

    written = run_batch(handler, [{"id": 1}, {"id": -1} if how == "handler" else b"garbage"])
    assert written.topics == {"copies": [{"value": b'{"id":1}'}]}
    assert [letter.offset for letter in written.dead_letters] == [1]


def test_a_handler_whose_outputs_hold_no_dead_letter_is_called_once():
    calls = []

    def handler(batch):
        rows = batch.json(SCHEMA, on_error="dead_letter")
        calls.append(len(rows))
        batch.dead_letter(rows[:1], "is the first")
        batch.append(rows[1:], "sink")

    assert run_batch(handler, [{"id": 1}, b"garbage", {"id": 2}]).tables == {"sink": [{"id": 2}]}
    assert calls == [2]


def test_a_refused_row_without_coordinates_is_set_aside_only_from_a_sole_output():
    def create_handler(tables):
        return lambda batch: [batch.append(pa.table({"id": [0, 1]}), table, on_error="dead_letter") for table in tables]

    setup = "CREATE TABLE a (id int)", "CREATE TABLE b (id int CHECK (id > 0))"
    written = run_batch(create_handler("b"), [], setup=setup)
    assert written.tables["b"] == [{"id": 1}]
    assert [letter.value for letter in written.dead_letters] == [b'{"id":0}']
    with pytest.raises(offsets.BatchError, match="Keep the columns _topic"):
        run_batch(create_handler("ab"), [], setup=setup)


def test_a_published_batch_keeps_its_dead_letters_when_the_table_changes(plain, tmp_path):
    plain.sql("ALTER TABLE sink ADD CONSTRAINT c CHECK (id <> 1)")
    plain.produce(3)

    def handler(batch):
        batch.append(batch.json(SCHEMA), "sink", on_error="dead_letter")
        batch.write_files(batch.json(SCHEMA), tmp_path / "out")

    with faults.at_step("published", raise_interrupt), pytest.raises(KeyboardInterrupt):
        plain.run(handler)
    plain.sql("ALTER TABLE sink DROP CONSTRAINT c, ADD CONSTRAINT d CHECK (id <> 2)")
    with pytest.raises(offsets.BatchError, match=f"{plain.topic}:0:2 --force"):
        plain.run(handler)
    plain.sql("ALTER TABLE sink DROP CONSTRAINT d")
    plain.run(handler)
    assert get_letters(plain, "offset") == [1]
    plain.stream().replay_dead_letters(handler)
    plain.assert_exactly_once()
    assert duckdb.sql(f"SELECT id FROM '{tmp_path}/out/*.parquet' ORDER BY id").fetchall() == [(0,), (1,), (2,)]


@pytest.mark.core
def test_a_dead_letter_keeps_headers_that_the_handler_does_not_see(world):
    world.create_topic()
    producer, columns = world.kafka.producer(), []
    producer.produce(world.topic, b"garbage", headers=[("trace", b"1")])
    producer.flush()

    def handler(batch):
        columns.extend(batch.records.schema.names)
        batch.json(SCHEMA, on_error="dead_letter")

    world.run(handler)
    assert get_letters(world, "headers") == [[("trace", b"1")]]
    assert "headers" not in columns


@pytest.mark.parametrize(
    ("definition", "value"),
    [
        (["CREATE TABLE t (id int, v text CHECK (v = ''))"], SECRET),
        (["CREATE TABLE t (id int CHECK (id IS NULL), v text NOT NULL)"], SECRET),
        (["CREATE TABLE t (id int, v text UNIQUE)", f"INSERT INTO t VALUES (0, '{SECRET}')"], SECRET),
        (["CREATE TABLE t (id int, v inet)"], SECRET),
        (["CREATE TABLE t (id int, v int)"], SECRET),
        (["CREATE TABLE t (id int, v timestamptz)"], SECRET),
        (["CREATE TABLE t (id int, v jsonb)"], SECRET),
        (["CREATE TABLE t (id int, v text)", *create_trigger("true", "RAISE 'bad %', NEW.v")], SECRET),
        (
            [
                "CREATE TABLE p (v text PRIMARY KEY)",
                "CREATE TABLE t (id int, v text REFERENCES p DEFERRABLE INITIALLY DEFERRED)",
            ],
            SECRET,
        ),
    ],
    ids=["check", "other_column", "unique", "inet", "int", "time", "json", "trigger", "deferred"],
)
@pytest.mark.parametrize("method", ["append", "upsert"])
def test_a_refused_value_reaches_no_message(plain, caplog, definition, value, method):
    plain.sql("; ".join(definition))
    plain.send([json.dumps({"id": 1, "v": value}).encode()])
    options = {"key": "id"} if method == "upsert" else {}
    with pytest.raises(offsets.BadRecordError, match="offset 0") as caught:
        plain.run(lambda batch: getattr(batch, method)(batch.json(TEXT), "t", **options))
    printed = "".join(traceback.format_exception(caught.value))
    assert SECRET not in f"{printed} {caplog.text} {plain.jobs.history(plain.job)} {plain.report()}"


@pytest.mark.parametrize("kind", [pa.timestamp("us"), pa.date32(), pa.decimal128(4, 2), pa.binary(), pa.int64()])
def test_a_value_that_does_not_decode_reaches_no_message(kind):
    with pytest.raises(offsets.BadRecordError) as caught:
        run_batch(lambda batch: batch.json(pa.schema([("v", kind)])), [{"v": SECRET}])
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_flood_error_quotes_no_value(postgres_url, make_world):
    world = make_world(postgres_url)
    world.sql("CREATE TABLE t (id int, v inet)")
    world.send([json.dumps({"id": 1, "v": SECRET}).encode()] * 20)
    with pytest.raises(offsets.BatchError, match="max_dead_letters") as caught:
        world.run(lambda batch: batch.append(batch.json(TEXT), "t", on_error="dead_letter"))
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "definition",
    [
        ["CREATE TABLE t (id int, v int CHECK (v > 0))"],
        ["CREATE DOMAIN positive AS int CHECK (VALUE > 0)", "CREATE TABLE t (id int, v positive)"],
        [
            "CREATE TABLE p (v int PRIMARY KEY)",
            "INSERT INTO p VALUES (1)",
            "CREATE TABLE t (id int, v int REFERENCES p)",
        ],
        ["CREATE TYPE one AS ENUM ('1')", "CREATE TABLE t (id int, v one)"],
    ],
    ids=["check", "domain", "foreign_key", "enum"],
)
@pytest.mark.parametrize("method", ["append", "upsert"])
def test_many_refusals_take_few_subtransactions_and_locks(plain, definition, method):
    plain.sql("; ".join([*definition, "ALTER TABLE t ADD PRIMARY KEY (id)"]))
    plain.send(json.dumps({"id": n, "v": int(n % 5 > 0)}).encode() for n in range(1000))
    next_transaction, lock_counts = "SELECT txid_current()", []

    def handler(batch):
        options = {"key": "id"} if method == "upsert" else {}
        getattr(batch, method)(batch.json(PAIR), "t", on_error="dead_letter", **options)
        lock_counts.append(plain.sql("SELECT count(*) FROM pg_locks")[0][0])

    [(before,)] = plain.sql(next_transaction)
    plain.run(handler)
    [(after,)] = plain.sql(next_transaction)
    assert plain.sql("SELECT count(*) FROM t") == [(800,)]
    assert get_letters(plain, "offset") == list(range(0, 1000, 5))
    assert after - before < 100
    assert max(lock_counts) < 100


@pytest.mark.parametrize("other", ["inet", "text"], ids=["text_copy", "binary_copy"])
def test_times_outside_the_years_of_python(postgres_url, other):
    schema = pa.schema([("id", pa.int64()), ("at", pa.timestamp("us", "UTC")), ("other", pa.string())])
    times = "9999-12-31T23:59:59-05:00", "0001-01-01T00:00:00+05:00", "9999-12-31T23:59:59-05:00"

    def handler(batch):
        batch.append(batch.json(schema), "t", on_error="dead_letter")
        batch.dead_letter(batch.json(schema).select(["at"])[:1], "has no coordinates")
        batch.connection.exec_driver_sql("ALTER TABLE t ALTER at TYPE text USING at AT TIME ZONE 'UTC'")

    records = [{"id": id, "at": at, "other": "::1"} for id, at in enumerate(times)]
    setup = f"CREATE TABLE t (id int CHECK (id < 2), at timestamptz, other {other})"
    written = run_batch(handler, records, setup=setup, store=postgres_url)
    assert [row["at"] for row in written.tables["t"]] == ["10000-01-01 04:59:59", "0001-12-31 19:00:00 BC"]
    assert [letter.offset for letter in written.dead_letters] == [2, None]


DEFERRED = "DEFERRABLE INITIALLY DEFERRED"


@pytest.mark.parametrize(
    "definition",
    [
        [
            "CREATE TABLE p (v int PRIMARY KEY)",
            "INSERT INTO p VALUES (1), (2)",
            f"CREATE TABLE t (id int, v int REFERENCES p {DEFERRED})",
        ],
        [f"CREATE TABLE t (id int, v int UNIQUE {DEFERRED})", "INSERT INTO t VALUES (-1, 9)"],
        ["CREATE TABLE t (id int, v int)", *create_trigger("NEW.v = 9", "RAISE SQLSTATE 'U0001'")],
        ["CREATE TABLE t (id int, v int)", *create_trigger("NEW.v = 9", "RAISE insufficient_privilege")],
        [
            "CREATE TABLE t (id int, v int)",
            *create_trigger("NEW.v = 9", "RAISE 'no'", f"CONSTRAINT TRIGGER refuse AFTER INSERT ON t {DEFERRED}"),
        ],
        ["CREATE TABLE t (id int, v int CHECK (9 / (v - 9) < 0))"],
    ],
    ids=["deferred_key", "deferred_unique", "own_sqlstate", "system_sqlstate", "deferred_trigger", "failing_check"],
)
def test_only_the_offender_is_refused(postgres_url, definition):
    pairs = [(0, 1), (1, 9), (2, 2)]
    ids, refused = append_pairs(postgres_url, definition, pairs)
    assert [id for id in ids if id >= 0] == [0, 2]
    assert refused == [1]
    with pytest.raises(offsets.BadRecordError, match="offset 1"):
        run_batch(
            lambda batch: batch.append(batch.json(PAIR), "t"),
            [{"id": id, "v": v} for id, v in pairs],
            setup=definition,
            store=postgres_url,
        )


def test_a_deferred_key_waits_for_a_parent_that_is_written_later(postgres_url):
    setup = "CREATE TABLE p (id int PRIMARY KEY, v int)", f"CREATE TABLE t (id int, v int REFERENCES p {DEFERRED})"
    assert append_pairs(postgres_url, setup, [(0, 2), (1, 9), (2, 0)], tables="tp") == ([0, 2], [0, 2], [1])


@pytest.mark.parametrize("has_trigger", [False, True])
def test_rows_may_reference_later_rows_beside_an_offender(postgres_url, has_trigger):
    setup = ["CREATE TABLE t (id int PRIMARY KEY, v int REFERENCES t)"]
    setup += create_trigger("false", "RAISE 'no'") if has_trigger else []
    pairs = [(0, 3), (1, 99), (2, 1), (3, 4), (4, None), (4, None)]
    assert append_pairs(postgres_url, setup, pairs) == ([0, 3, 4], [1, 2, 5])


def test_a_table_that_is_replaced_during_the_wait_for_its_lock_gets_the_right_value(plain):
    plain.sql("CREATE TABLE t (amount bigint); CREATE TABLE new (amount float8)")
    plain.produce(1)
    with ThreadPoolExecutor(1) as thread, plain.database.connect() as application:
        application.exec_driver_sql("ALTER TABLE t RENAME TO old; ALTER TABLE new RENAME TO t")
        job = thread.submit(plain.run, lambda batch: batch.append(pa.table({"amount": [250]}), "t"))
        wait_until(lambda: job.done() or plain.sql(LOCK_WAITS), "the append to wait")
        application.commit()
        job.result()
    assert plain.sql("SELECT * FROM t") == [(250.0,)]


@pytest.mark.causes_retries
def test_a_column_that_is_altered_after_a_repeatable_read_snapshot_gets_the_right_value(plain):
    plain.produce(1)

    def handler(batch):
        batch.connection.exec_driver_sql("SELECT 1")
        plain.sql("ALTER TABLE sink ALTER id TYPE float8")
        batch.append(pa.table({"id": [250]}), "sink")

    plain.run(handler, store=engine_for(plain.url, isolation_level="REPEATABLE READ"))
    assert plain.landed() == [250.0]


@pytest.mark.causes_retries
@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
def test_a_timeout_on_the_tables_lock_is_retried(plain, caplog, setting):
    plain.produce(2)

    def handler(batch):
        batch.connection.exec_driver_sql(f"SET LOCAL {setting} = 1000")
        load(batch)

    with ThreadPoolExecutor(1) as thread, plain.database.connect() as application:
        application.exec_driver_sql("LOCK TABLE sink")
        job = thread.submit(plain.run, handler)
        wait_until(lambda: job.done() or "will try again" in caplog.text, "the timeout")
        application.rollback()
        job.result()
    plain.assert_exactly_once()


@pytest.fixture
def role_url(plain):
    """The store as a role with rights on our tables alone."""
    role = unique("role")
    plain.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    return make_url(plain.url).set(username=role, password="x").render_as_string(hide_password=False)


def test_a_missing_right_is_named_and_a_column_level_right_is_enough(plain, role_url):
    plain.sql("CREATE TABLE t (id bigint, private text)")
    plain.produce(1)

    def handler(batch):
        batch.append(batch.json(SCHEMA), "t", on_error="dead_letter")

    with pytest.raises(offsets.BatchError, match=r"permission denied.*Grant"):
        plain.run(handler, store=role_url)
    plain.sql("GRANT INSERT (id) ON t TO PUBLIC")
    plain.run(handler, store=role_url)
    assert plain.sql("SELECT id FROM t") == [(0,)]


@pytest.mark.parametrize(
    ("definition", "target"),
    [
        ("ALTER TABLE sink ENABLE ROW LEVEL SECURITY; CREATE POLICY small ON sink USING (id < 10)", "sink"),
        ("CREATE VIEW small AS SELECT * FROM sink WHERE id < 10 WITH CHECK OPTION", "small"),
        (
            "ALTER TABLE sink ADD CHECK (id < 10); CREATE TABLE front (id bigint); "
            "CREATE RULE forward AS ON INSERT TO front DO INSTEAD INSERT INTO sink VALUES (NEW.id)",
            "front",
        ),
    ],
    ids=["policy", "view", "rule"],
)
@pytest.mark.parametrize("method", ["append", "upsert"])
def test_policies_views_and_rules_apply(plain, role_url, definition, target, method):
    plain.sql(f"{definition}; GRANT ALL ON {target} TO PUBLIC")
    plain.send([order(1), order(99), order(2)])
    options = {"key": "id"} if method == "upsert" else {}
    plain.run(
        lambda batch: getattr(batch, method)(batch.json(SCHEMA), target, on_error="dead_letter", **options),
        store=role_url,
    )
    assert plain.landed() == [1, 2]
    assert get_letters(plain, "offset") == [1]


def test_a_users_own_underscore_column_is_not_dropped(database_url):
    with pytest.raises(offsets.ConfigError, match="no column _id"):
        run_batch(
            lambda batch: batch.append(pa.table({"_id": [1], "v": [1]}), "t"),
            [],
            setup="CREATE TABLE t (v int)",
            store=database_url,
        )


def test_the_row_labels_of_a_filtered_pandas_frame_are_not_data(plain, tmp_path):
    frame = pd.DataFrame({"id": [0, 1, 2, 3]}).query("id != 1")
    plain.produce(1)
    plain.run(lambda batch: (batch.append(frame, "sink"), batch.write_files(frame, tmp_path / "out")))
    assert duckdb.sql(f"FROM '{tmp_path}/out/*.parquet'").fetchall() == [(0,), (2,), (3,)]
    assert plain.landed() == [0, 2, 3]


@pytest.mark.parametrize("tables", ["t", "tu"])
def test_a_sum_that_violates_a_deferred_key_is_refused(postgres_url, tables):
    setup = ["CREATE TABLE p (v int PRIMARY KEY)", "INSERT INTO p VALUES (2), (3)", "CREATE TABLE u (id int, v int)"]
    setup.append(f"CREATE TABLE t (id int PRIMARY KEY, v int REFERENCES p {DEFERRED})")

    def handler(batch):
        for table in tables:
            batch.upsert(batch.json(PAIR), table, key="id", merge={"v": "sum"}, on_error="dead_letter")

    written = run_batch(handler, [{"id": 1, "v": v} for v in (2, 2, 1)], setup=setup, store=postgres_url)
    assert written.tables["t"] == [{"id": 1, "v": 3}]
    assert [letter.offset for letter in written.dead_letters] == [1]


@pytest.mark.parametrize("engine", ["arrow", "connector"], indirect=True)
def test_a_header_name_that_is_not_utf8_does_not_stop_a_job_that_ignores_headers(world):
    world.produce(1)
    producer = world.kafka.producer()
    producer.produce(world.topic, b"garbage", headers=[(b"\xff", b"1")])
    producer.flush()
    world.run(lambda batch: batch.append(batch.json(SCHEMA, on_error="dead_letter"), "sink"))
    world.assert_exactly_once()
    assert get_letters(world, "value") == [b"garbage"]


def test_a_record_is_not_refused_for_conflicting_with_one_that_a_deferred_key_refuses(postgres_url):
    setup = ["CREATE TABLE p (v int PRIMARY KEY)", "INSERT INTO p VALUES (2)"]
    setup.append(f"CREATE TABLE t (id int PRIMARY KEY, v int REFERENCES p {DEFERRED})")
    assert append_pairs(postgres_url, setup, [(1, 9), (1, 2), (1, 2)]) == ([1], [0, 2])
