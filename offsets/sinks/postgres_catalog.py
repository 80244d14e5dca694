"""Reads a table's columns and constraints from Postgres's catalog."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import pyarrow as pa
from sqlalchemy import Connection, Row, text

from offsets.sinks.columns import ANY_DECIMAL, Column
from offsets.sinks.rules import Check, ForeignKey, Rules, UniqueIndex
from offsets.sinks.table import quoted

_KINDS = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "interval": pa.duration("us"),
    "uuid": pa.uuid(),
    "json": pa.json_(),
    "jsonb": pa.json_(),
    **dict.fromkeys(("text", "varchar", "bpchar", "anyenum"), pa.string()),
}
_TIMES = ("time", "timestamp", "timestamptz")
_ORDERED_AS_ARROW = ("bool", "int2", "int4", "int8", "float4", "float8", "bytea", "date", "uuid", *_TIMES)
# The first 4 of a length modifier are the value's header.
_HEADER_BYTES = 4

FIND_NAME = text("""
    SELECT to_regclass(n.name)::text FROM unnest(CAST(:names AS text[])) WITH ORDINALITY AS n(name, rank)
    WHERE to_regclass(n.name) IS NOT NULL ORDER BY n.rank LIMIT 1""")
FIND_TABLE = text("""
    SELECT c.oid, c.oid::regclass::text AS name, c.relnamespace::regnamespace::text AS schema, c.relname,
           c.relkind, c.relkind <> 'v' AND NOT c.relhasrules AND NOT row_security_active(c.oid) AS can_load,
           c.relhastriggers AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tginitdeferred) AS defers,
           current_setting('transaction_isolation') IN ('read committed', 'read uncommitted') AS sees_new_commits,
           c.relchecks > 0 OR c.relhastriggers AS has_constraints,
           c.relhastriggers OR c.relhassubclass OR c.relispartition AS has_triggers_or_family,
           getdatabaseencoding() = 'UTF8' AS is_unicode
    FROM unnest(CAST(:names AS text[])) WITH ORDINALITY AS n(name, rank)
    JOIN pg_class c ON c.oid = to_regclass(n.name) ORDER BY n.rank LIMIT 1""")
# Follows each column through domains and arrays to the type of its values.
_WALK = """
    WITH RECURSIVE walk AS (
        SELECT attnum, attname, atttypid, attcollation, format_type(atttypid, atttypmod) AS declared,
               format_type(atttypid, atttypmod) AS base, atttypid AS type, atttypmod AS modifier, false AS is_array,
               atthasdef OR attidentity <> '' AS has_default, attnotnull AS is_required,
               attgenerated <> '' AS is_generated
        FROM pg_attribute WHERE attrelid = :table AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, attname, atttypid, attcollation, declared,
               CASE WHEN typtype = 'd' AND NOT is_array THEN format_type(typbasetype, typtypmod) ELSE base END,
               CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
               CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, is_array OR typtype <> 'd',
               has_default OR typdefaultbin IS NOT NULL, is_required OR typnotnull AND NOT is_array, is_generated
        FROM walk, LATERAL (SELECT * FROM pg_type WHERE oid = type OFFSET 0) t
        WHERE typtype = 'd' OR typcategory = 'A')"""
_COLUMNS = text(f"""{_WALK}
    SELECT attname, atttypid, declared, base, modifier, is_array, has_default, is_required, is_generated,
           CASE WHEN typtype = 'e' THEN 'anyenum' WHEN t.oid < 10000 THEN typname END AS type_name,
           NULLIF(attcollation, 0)::regcollation::text AS collation,
           (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation) AS is_deterministic
    FROM walk, LATERAL (SELECT * FROM pg_type WHERE oid = type OFFSET 0) t
    WHERE typtype <> 'd' AND typcategory <> 'A' ORDER BY attnum""")


def _select_attributes(attribute: str, table: str, numbers: str) -> str:
    return (
        f"ARRAY(SELECT a.{attribute}::text FROM unnest({numbers}) WITH ORDINALITY AS n(number, rank) "
        f"LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = ({table}, n.number) ORDER BY n.rank)"
    )


_CONSTRAINTS = text(f"""{_WALK}
    SELECT conname, contype, condeferred, {_select_attributes("attname", "conrelid", "conkey")} AS columns,
           pg_get_expr(conbin, conrelid) AS expression, confrelid::regclass::text AS parent,
           {_select_attributes("attname", "confrelid", "confkey")} AS parent_columns,
           confrelid = conrelid AS is_self_reference,
           contype = 'f' AND confmatchtype = 's' AND has_table_privilege(confrelid, 'SELECT')
               AND NOT row_security_active(confrelid) AND {_select_attributes("attcollation", "conrelid", "conkey")}
               = {_select_attributes("attcollation", "confrelid", "confkey")} AS is_readable
    FROM pg_constraint c
    WHERE conrelid = :table AND COALESCE(to_jsonb(c) ->> 'conenforced', 'true')::boolean
      -- A foreign key to a partitioned table has a copy for each partition.
      AND NOT EXISTS (SELECT FROM pg_constraint p WHERE p.oid = c.conparentid AND p.conrelid = c.conrelid)
    UNION ALL
    SELECT conname, 'd', false, ARRAY[attname::text], pg_get_expr(conbin, 0), NULL, NULL, NULL, NULL
    FROM walk JOIN pg_constraint ON contypid = type WHERE contype = 'c' AND NOT is_array
    ORDER BY 1""")
_INDEXES = text("""
    SELECT c.relname AS name, i.indimmediate, compared.columns,
           i.indisvalid AND i.indimmediate AND i.indpred IS NULL AND cardinality(compared.columns) = i.indnkeyatts
               AND to_jsonb(i) ->> 'indnullsnotdistinct' IS DISTINCT FROM 'true' AS is_plain
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid, LATERAL (SELECT ARRAY(
        SELECT attname::text FROM generate_series(0, i.indnkeyatts - 1) n
        JOIN pg_attribute ON (attrelid, attnum, attcollation) = (i.indrelid, i.indkey[n], i.indcollation[n])
        JOIN pg_opclass o ON o.oid = i.indclass[n] WHERE o.opcdefault AND i.indisunique) AS columns) compared
    WHERE i.indrelid = :table AND (i.indisunique OR i.indisexclusion)""")
_FLAGS = text("""
    WITH RECURSIVE family AS (
        SELECT CAST(:table AS oid) AS member UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = member)
    SELECT EXISTS (SELECT FROM family JOIN pg_trigger ON tgrelid = member
                   WHERE NOT tgisinternal AND tgenabled <> 'D' AND NOT tginitdeferred AND tgtype & 32 = 0)
           OR EXISTS (SELECT FROM family JOIN pg_index ON indrelid = member JOIN pg_class c ON c.oid = indexrelid
                      WHERE member <> :table AND (indisunique OR indisexclusion) AND NOT c.relispartition)
               AS has_hidden_rules,
           EXISTS (SELECT FROM family JOIN pg_constraint ON conrelid = member
                   WHERE member <> :table AND conislocal AND conparentid = 0 AND contype IN ('c', 'f'))
           OR EXISTS (SELECT FROM pg_class WHERE oid = :table AND (relkind = 'p' OR relispartition) AND NOT EXISTS (
               SELECT FROM pg_index WHERE indrelid = :table AND indisunique)) AS has_unlisted_checks""")
_HAS_SEQUENCE = text("""
    SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = :table AND attidentity <> '')
           OR EXISTS (SELECT FROM pg_attrdef WHERE adrelid = :table AND pg_get_expr(adbin, adrelid) ~ 'nextval')""")


def _get_kind(type_name: str, modifier: int) -> pa.DataType | None:
    if type_name != "numeric":
        return _KINDS.get(type_name)
    if modifier < 0:
        return ANY_DECIMAL
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400
    if precision <= 38:
        return pa.decimal128(precision, scale)
    return pa.decimal256(precision, scale) if precision <= 76 else ANY_DECIMAL


def _create_column(row: Row[Any], is_unicode: bool, is_view: bool) -> Column:
    type_name = None if row.is_array else row.type_name
    kind = _get_kind(row.type_name, row.modifier)
    is_text = type_name in ("text", "varchar")
    is_always_valid = type_name in _ORDERED_AS_ARROW or (type_name == "numeric" and kind != ANY_DECIMAL)
    is_rounded = type_name in _TIMES and 0 <= row.modifier < 6
    is_float = type_name in ("float4", "float8")
    return Column(
        row.attname,
        row.declared,
        kind,
        row.is_array,
        # A view's column takes the default of the column behind it.
        has_default=row.has_default or is_view,
        domain_base=row.base,
        collation=f"COLLATE {row.collation}" if row.collation else "",
        is_required=row.is_required,
        max_length=row.modifier - _HEADER_BYTES if type_name == "varchar" and row.modifier >= 0 else None,
        is_parsed=not (is_always_valid or (is_text and is_unicode)),
        equals_as_arrow=(is_always_valid and not is_rounded and not is_float)
        or (is_text and row.is_deterministic)
        or type_name == "anyenum",
        sorts_as_arrow=is_always_valid and not is_rounded,
    )


def read_columns(connection: Connection, table: Row[Any]) -> dict[Column, Row[Any]]:
    """The columns of a result of `FIND_TABLE`, each with what the catalog says of it."""
    described = connection.execute(_COLUMNS, {"table": table.oid})
    return {_create_column(row, table.is_unicode, table.relkind == "v"): row for row in described}


def read_rules(connection: Connection, table: Row[Any], columns: Collection[Row[Any]]) -> Rules:
    """Planning these queries is much of a small batch's time, so those that can find nothing are left out."""
    parameters = {"table": table.oid}
    has_constraints = table.has_constraints or any(column.base != column.declared for column in columns)
    constraints = connection.execute(_CONSTRAINTS, parameters).all() if has_constraints else []
    indexes = connection.execute(_INDEXES, parameters).all()
    flags = connection.execute(_FLAGS, parameters).one() if table.has_triggers_or_family else None
    has_hidden_rules, has_unlisted_checks = flags or (False, False)
    is_opaque = has_hidden_rules or not table.can_load or table.relkind == "f"
    has_defaults = any(column.has_default for column in columns)
    return Rules(
        checks=[_create_check(row) for row in constraints if row.contype in "cd"],
        foreign_keys=[
            ForeignKey(
                row.conname,
                row.columns,
                row.parent,
                row.parent_columns,
                row.condeferred,
                row.is_self_reference,
                row.is_readable,
            )
            for row in constraints
            if row.contype == "f"
        ],
        unique_indexes=[UniqueIndex(row.name, row.columns, row.is_plain) for row in indexes],
        is_opaque=is_opaque,
        has_unlisted_checks=has_unlisted_checks or any(column.is_generated for column in columns),
        has_sequence=has_defaults and bool(connection.scalar(_HAS_SEQUENCE, parameters)),
        can_skip_conflicts=bool(indexes) and not is_opaque and all(row.indimmediate for row in indexes),
    )


def _create_check(row: Row[Any]) -> Check:
    if row.contype == "c":
        return Check(row.conname, row.columns, row.expression)
    # A domain's check calls its column VALUE.
    expression = f"(SELECT {row.expression} FROM (SELECT {quoted(row.columns[0])} AS value) AS offsets_domain)"
    return Check(row.conname, row.columns, expression)
