"""Direct connections to Postgres and SQLite, and what differs between their SQL dialects."""

import json
import sqlite3
from contextlib import contextmanager

import psycopg
import sqlalchemy

from tests.support.world import engine_for


class Database:
    """One connection in autocommit mode. Statements have no parameters; `format_literal` renders values.

    `store` is an `Engine` on the same database, whose connections the jobs of all examples reuse.
    """

    def execute(self, statement):
        return self.connection.execute(statement)

    def fetch_value(self, expression):
        return self.execute(f"SELECT {expression}").fetchone()[0]

    @contextmanager
    def open_savepoint(self):
        """Outside a transaction this is a transaction, so deferred constraints are checked when it ends."""
        begin, commit, rollback = (
            ("SAVEPOINT record", "RELEASE record", "ROLLBACK TO record")
            if self.is_in_transaction()
            else ("BEGIN", "COMMIT", "ROLLBACK")
        )
        self.execute(begin)
        try:
            yield
            self.execute(commit)
        except BaseException:
            self.execute(rollback)
            raise

    def close(self):
        self.connection.close()
        self.store.dispose()


def quote_text(text):
    return "'" + text.replace("'", "''") + "'"


class Postgres(Database):
    dialect = "postgres"
    # SQLSTATE of the rejecting trigger, in a class that Postgres does not define.
    trigger_sqlstate = "ZX001"

    def __init__(self, url):
        self.url, self.store = url, engine_for(url)
        self.connection = psycopg.connect(url, autocommit=True, prepare_threshold=None, options="-c timezone=UTC")

    def is_in_transaction(self):
        return self.connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE

    def is_refusal(self, error):
        return (getattr(error, "sqlstate", None) or "").startswith(("22", "23", self.trigger_sqlstate))

    def format_literal(self, value, column_type):
        """An untyped literal, which Postgres parses as the type of the column."""
        if value == "null":
            return "NULL"
        text = json.loads(value) if value.startswith('"') and column_type.declaration != "jsonb" else value
        return "E" + quote_text(text.replace("\\", "\\\\").replace("\0", "\\000"))

    def format_sum(self, left, right, column_type):
        return f"COALESCE({left} + {right}, {left}, {right})"

    def read_rows(self, table_name, columns):
        # The scale of an unconstrained numeric is not part of its value.
        names = (
            f"trim_scale({column.name})" if column.type.declaration == "numeric" else column.name for column in columns
        )
        expressions = ", ".join(f"CAST({name} AS text)" for name in names)
        return sorted(self.execute(f"SELECT {expressions} FROM {table_name}"), key=repr)


def configure_sqlite(connection):
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = OFF")


class Sqlite(Database):
    dialect = "sqlite"

    def __init__(self, url):
        self.url = url
        self.connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
        configure_sqlite(self.connection)
        self.store = sqlalchemy.create_engine(url, connect_args={"timeout": 10})
        sqlalchemy.event.listen(self.store, "connect", lambda connection, _: configure_sqlite(connection))

    def is_in_transaction(self):
        return self.connection.in_transaction

    def is_refusal(self, error):
        return isinstance(error, sqlite3.IntegrityError) or str(error) == "integer overflow"

    def format_literal(self, value, column_type):
        if not value.startswith('"'):
            return f"({value})"
        return "(" + " || char(0) || ".join(map(quote_text, json.loads(value).split("\0"))) + ")"

    def format_sum(self, left, right, column_type):
        # SQLite's + turns an integer overflow into a double, whereas sum() raises an error.
        total = f"(SELECT sum(term) FROM (SELECT {left} AS term UNION ALL SELECT {right}))"
        return f"round({total}, 2)" if column_type.declaration == "numeric(6,2)" else total

    def read_rows(self, table_name, columns):
        rows = self.execute(f"SELECT {', '.join(column.name for column in columns)} FROM {table_name}")
        return sorted(tuple(map(repr, row)) for row in rows)
