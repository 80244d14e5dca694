"""`offsets run`."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import offsets
from tests.support.world import run_in_process


def arguments(world, table, *more):
    source = "--bootstrap-server", world.kafka.servers, "--topic", world.topic
    return "run", world.job, "--store", world.url, *source, "--table", table, "--until", "caught_up", *more


def send(world, *records):
    world.send(json.dumps(each).encode() for each in records)


def test_types_come_from_the_table(plain, caplog):
    columns = (
        "id int, price numeric(8, 2), at timestamptz, tags text[], extra jsonb, ref uuid, state text DEFAULT 'new'"
    )
    plain.sql(f"CREATE TABLE t ({columns}, serial bigserial, _offset bigint)")
    full = {
        "ID": 1,
        "price": "1.10",
        "at": "2026-01-02T03:04:05+01:00",
        "tags": ["a"],
        "extra": {"k": [1]},
        "state": "paid",
    }
    send(plain, full | {"ref": "0" * 32, "unknown": 1}, {"ID": 2, "price": 3})
    run_in_process(*arguments(plain, "t"))
    assert plain.sql("SELECT id, price, at, tags, extra, state, serial > 0, _offset FROM t ORDER BY id") == [
        (1, Decimal("1.10"), datetime(2026, 1, 2, 2, 4, 5, tzinfo=UTC), ["a"], {"k": [1]}, "paid", True, 0),
        (2, Decimal(3), None, None, None, "new", True, 1),
    ]
    assert "no column for the field unknown" in caplog.text


def test_a_key_upserts(either):
    either.sql("CREATE TABLE t (id int PRIMARY KEY, state text)")
    for records in (
        [{"id": 1, "state": "a"}, {"id": 1, "state": "b"}, {"id": 2, "state": "a"}],
        [{"id": 2, "state": "c"}],
    ):
        send(either, *records)
        run_in_process(*arguments(either, "t", "--key", "id"))
    assert either.sql("SELECT * FROM t ORDER BY id") == [(1, "b"), (2, "c")]


@pytest.mark.parametrize("key", [(), ("--key", "id")])
def test_bad_records_stop_it_or_are_set_aside(either, key):
    either.sql("CREATE TABLE t (id int NOT NULL CHECK (id < 10), v int)")
    send(either, {"id": 1}, {"id": "x"}, {"id": 99}, {"v": 1}, {"id": 2})
    with pytest.raises(offsets.BadRecordError, match="offset 1 "):
        run_in_process(*arguments(either, "t", *key))
    run_in_process(*arguments(either, "t", "--dead-letters", *key))
    assert either.sql("SELECT id FROM t ORDER BY id") == [(1,), (2,)]
    assert [each["offset"] for each in either.jobs.dead_letters(either.job)] == [1, 2, 3]


@pytest.mark.parametrize(("table", "message"), [("absent", "no table 'absent'"), ("sink", "has none")])
def test_the_wrong_table(plain, table, message):
    send(plain, {"name": "x"})
    with pytest.raises(offsets.ConfigError, match=message):
        run_in_process(*arguments(plain, table))
    assert plain.landed() == []


def test_a_terminal_gets_a_progress_bar(plain):
    plain.produce(1000)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "offsets", *arguments(plain, "sink")]
    shown = b""
    with (
        subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}),
        suppress(OSError),
    ):
        os.close(theirs)
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert b"1,000 of 1,000 offsets" in shown
    assert b"time left" in shown
    plain.assert_exactly_once()


@pytest.mark.parametrize("records_per_batch", [1, 100])
def test_an_explicit_null_is_null_and_an_absent_field_keeps_its_value_or_takes_the_default(either, records_per_batch):
    either.sql("CREATE TABLE t (id int PRIMARY KEY, plan text DEFAULT 'free', note text)")
    records = [{"id": 1, "plan": "pro", "note": "kept"}, {"id": 1}, {"id": 2, "plan": None}, {"id": 3}]
    records += [{"id": 4, "plan": "pro", "note": "null"}, {"id": 4, "plan": None}]
    for start in range(0, len(records), records_per_batch):
        send(either, *records[start : start + records_per_batch])
        run_in_process(*arguments(either, "t", "--key", "id"))
    assert either.sql("SELECT * FROM t ORDER BY id") == [
        (1, "pro", "kept"),
        (2, None, None),
        (3, "free", None),
        (4, None, "null"),
    ]


def test_rows_with_different_absent_fields_are_appended_in_order(either):
    serial = "integer PRIMARY KEY" if either.url.startswith("sqlite") else "serial"
    either.sql(f"CREATE TABLE t (n {serial}, id int, plan text DEFAULT 'free')")
    send(either, {"id": 1}, {"id": 2, "plan": None}, {}, {"id": 4, "plan": "pro"})
    run_in_process(*arguments(either, "t"))
    assert either.sql("SELECT id, plan FROM t ORDER BY n") == [(1, "free"), (2, None), (None, "free"), (4, "pro")]


def test_a_rare_spelling_is_stored_and_a_rare_field_is_reported(plain, caplog):
    plain.sql("CREATE TABLE t (id int, couponcode text)")
    records = [{"id": number} for number in range(5000)]
    records[1234] |= {"couponCode": "rare", "gift": True}
    records[2345] |= {"couponcode": "plain"}
    records[3456] |= {"couponcode": "one", "COUPONCODE": "other"}
    send(plain, *records)
    run_in_process(*arguments(plain, "t", "--dead-letters"))
    assert plain.sql("SELECT * FROM t WHERE couponcode IS NOT NULL ORDER BY id") == [(1234, "rare"), (2345, "plain")]
    assert [each["offset"] for each in plain.jobs.dead_letters(plain.job)] == [3456]
    assert plain.sql("SELECT count(*) FROM t") == [(4999,)]
    assert "no column for the field gift" in caplog.text


def test_latest_by_orders_the_rows_of_a_key(plain):
    plain.sql("CREATE TABLE t (id int PRIMARY KEY, version int)")
    send(plain, {"id": 1, "version": 2}, {"id": 1, "version": 1})
    run_in_process(*arguments(plain, "t", "--key", "id", "--latest-by", "VERSION"))
    assert plain.sql("SELECT * FROM t") == [(1, 2)]


def test_a_record_with_no_field_of_the_table_is_a_bad_record_in_any_batch(plain):
    for records in [{"other": 1}], [{"other": 2}, {"id": 1}, {"id": None, "other": 3}]:
        send(plain, *records)
        run_in_process(*arguments(plain, "sink", "--dead-letters"))
    assert plain.landed() == [1, None]
    assert [letter["offset"] for letter in plain.jobs.dead_letters(plain.job)] == [0, 1]
