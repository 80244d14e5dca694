import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from alembic import command as alembic_command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

import offsets
from offsets.stores.sql import migration, schema
from tests.support.world import cli, engine_for, run_in_process


def assert_declared_schema(url):
    engine = engine_for(url)
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION
        for table in schema.metadata.tables.values():
            key = inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()
    engine.dispose()


def run_script(url, script):
    if url.startswith("sqlite"):
        sqlite3.connect(url.removeprefix("sqlite:///")).executescript(script).connection.close()
    else:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(script)


def test_several_at_once_yield_the_declared_schema(database_url):
    command = [sys.executable, "-m", "offsets", "migrate", "--store", database_url]
    assert [each.wait() for each in [subprocess.Popen(command) for _ in range(3)]] == [0, 0, 0]
    assert_declared_schema(database_url)


def test_the_printed_sql_yields_it_too_and_check_tells(database_url):
    script = cli("migrate", "--sql", "--store", database_url).stdout
    before = cli("migrate", "--check", "--store", database_url)
    assert before.returncode == 1
    assert "python -m offsets migrate" in before.stderr
    run_script(database_url, script)
    assert_declared_schema(database_url)
    assert cli("migrate", "--check", "--store", database_url).returncode == 0


@pytest.mark.parametrize(("revision", "advice"), [("9999", "Upgrade kafka-offsets"), ("0000", "offsets migrate")])
def test_a_schema_ahead_or_behind_is_refused(either, revision, advice):
    either.sql(f"UPDATE offsets_version SET version_num = '{revision}'")
    for use in (either.run, either.jobs.show):
        with pytest.raises(offsets.StoreError, match=advice):
            use()


def test_a_stream_creates_a_new_sqlite_file_and_a_reader_does_not(plain, tmp_path):
    folder = tmp_path / "new"
    folder.mkdir()
    url = f"sqlite:///{folder}/a.db"
    assert cli("show", "--store", url).returncode == 1
    assert list(folder.iterdir()) == []
    plain.produce(1)
    assert plain.run(lambda batch: None, store=url).records == 1
    assert sqlite3.connect(folder / "a.db").execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_threads_migrate_different_stores_concurrently(tmp_path):
    urls = [f"sqlite:///{tmp_path}/{index}.db" for index in range(8)]
    with ThreadPoolExecutor(len(urls)) as pool:
        list(pool.map(offsets.migrate, urls))
    for url in urls:
        assert_declared_schema(url)


def test_run_together_creates_two_sqlite_files(plain, tmp_path):
    plain.produce(1)
    pairs = [(plain.stream(store=f"sqlite:///{tmp_path}/{name}.db"), lambda batch: None) for name in ("b", "c")]
    assert [result.records for result in offsets.run_together(*pairs, until="caught_up")] == [1, 1]


@pytest.mark.parametrize("uses_printed_sql", [False, True])
def test_schema_0001_is_upgraded_with_its_rows(database_url, uses_printed_sql):
    engine = engine_for(database_url)
    with engine.begin() as connection:
        alembic_command.upgrade(migration._config(connection=connection), "0001")
        connection.exec_driver_sql(
            "INSERT INTO offsets_dead_letters (job, number, batch, reason, at) VALUES ('a', 0, 3, 'r', '2026-01-01')"
        )
    if uses_printed_sql:
        script = run_in_process("migrate", "--sql", "--from-revision", "0001", "--store", database_url).stdout
        run_script(database_url, script)
    else:
        offsets.migrate(database_url)
    assert_declared_schema(database_url)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT batch, source_batch FROM offsets_dead_letters").all() == [(3, None)]
    engine.dispose()


def test_an_unknown_revision_is_named():
    with pytest.raises(offsets.ConfigError, match="no schema revision '7'"):
        run_in_process("migrate", "--sql", "--from-revision", "7")


def test_a_store_with_a_missing_table_is_not_called_up_to_date(either):
    either.sql("DROP TABLE offsets_runs")
    with pytest.raises(offsets.StoreError, match="lacks offsets_runs"):
        offsets.migrate(either.url)
