"""Inserts dead letters in bulk."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import JSON, Connection

from offsets.stores.sql.schema import dead_letters


def insert_letter_rows(connection: Connection, rows: Iterable[dict[str, Any]]) -> None:
    """Each row has a value for every column key of `dead_letters`."""
    if connection.dialect.name != "postgresql":
        connection.execute(dead_letters.insert(), list(rows))
        return
    # COPY takes a fraction of the time of one INSERT for each row.
    preparer = connection.dialect.identifier_preparer
    schema = connection.schema_for_object(dead_letters)
    table = f"{preparer.quote_schema(schema)}.{dead_letters.name}" if schema else dead_letters.name
    columns = ", ".join(preparer.quote_identifier(column.name) for column in dead_letters.c)
    keys = dead_letters.c.keys()
    json_keys = [column.key for column in dead_letters.c if isinstance(column.type, JSON)]
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor, cursor.copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
        for row in rows:
            encoded = row | {key: msgspec.json.encode(row[key]).decode() for key in json_keys if row[key] is not None}
            copy.write_row([encoded[key] for key in keys])
