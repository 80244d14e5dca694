"""The column types that are drawn, each with its ordinary, boundary and invalid values as JSON text."""

from dataclasses import dataclass

import pyarrow as pa

POSTGRES_SETUP = """
    CREATE EXTENSION citext;
    CREATE COLLATION insensitive (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
    CREATE TYPE size AS ENUM ('small', 'medium', 'large');
    CREATE DOMAIN quantity AS integer CHECK (VALUE >= 0);
    CREATE DOMAIN code AS varchar(3) CHECK (VALUE <> '');
"""
DOMAIN_BASE_TYPES = {"quantity": "integer", "code": "varchar(3)"}


@dataclass(frozen=True)
class ColumnType:
    declaration: str
    # The type that a handler passes to `batch.json`.
    frame_type: pa.DataType
    # Valid for the column. Several may be equal to the database.
    values: tuple[str, ...]
    # Boundary values, and values that the decoder or the column may refuse.
    edge_values: tuple[str, ...] = ()
    # SQL that is true if the cast of the parameter {value} to the column's type changes nothing.
    lossless_condition: str = "TRUE"
    is_summable: bool = False

    @property
    def base_declaration(self):
        """A domain constrains what is stored, not an operand: -1 may be added to a quantity."""
        return DOMAIN_BASE_TYPES.get(self.declaration, self.declaration)

    def _repr_pretty_(self, printer, is_cycle):
        """Keeps Hypothesis's report of a failing example short."""
        printer.text(f"<{self.declaration}>")


def quote_strings(*strings):
    return tuple(f'"{string}"' for string in strings)


def build_number_type(declaration, frame_type, values, edge_values, lossless_condition="TRUE"):
    edge_values = (*edge_values.split(), '"abc"')
    return ColumnType(declaration, frame_type, tuple(values.split()), edge_values, lossless_condition, is_summable=True)


def build_text_type(declaration, lossless_condition="TRUE"):
    values = quote_strings("a", "A", "b", "a ", "\\u00e1")
    edge_values = quote_strings("", "abc", "abcd", "abc  ", "a\\u0000", "\\\\N", "'\\t\\n", "\\ud83d\\ude00", "NULL")
    return ColumnType(declaration, pa.string(), values, edge_values, lossless_condition)


def build_timestamp_type(declaration, frame_type, *edge_values):
    values = quote_strings(*(f"2026-05-01T12:00:{second}Z" for second in ("00", "00.0004", "01", "00.9996")))
    edge_values = quote_strings(
        "1969-12-31T23:59:59.999999Z", "0001-01-01T00:00:00", "2026-02-30T00:00:00", *edge_values
    )
    return ColumnType(declaration, frame_type, values, edge_values)


INTEGERS = "1 2 3 -2 0"
BIGINT_LIMITS = "9223372036854775807 -9223372036854775808 9223372036854775808 9007199254740993"
DECIMALS = "1 1.00 2.5 -0.25 0.1"
FLOATS = "1 0.1 0.2 -2.5 0"
FITS_VARCHAR = "length(CAST({value} AS text)) <= 3"
UUID = "0a0a0a0a-0000-4000-8000-00000000000"

BIGINT = build_number_type("bigint", pa.int64(), INTEGERS, f"{BIGINT_LIMITS} 19.99")
BOOLEAN = ColumnType("boolean", pa.bool_(), ("true", "false"), ("1",))
TEXT = build_text_type("text")

# Types under which values that differ in Arrow are one key.
POSTGRES_EQUIVALENCE_TYPES = (
    build_text_type("citext"),
    build_text_type("text COLLATE insensitive"),
    build_text_type("char(3)"),
    build_number_type("numeric", pa.decimal128(38, 8), DECIMALS, "0.00005 123456789012345678901234567890"),
    build_timestamp_type(
        "timestamptz(3)", pa.timestamp("us", "UTC"), "2026-05-01T14:00:00+02:00", "9999-12-31T23:59:59-05:00"
    ),
    build_timestamp_type("timestamp(0)", pa.timestamp("us")),
    ColumnType("uuid", pa.string(), quote_strings(f"{UUID}1", f"{UUID}1".upper(), f"{UUID}2"), quote_strings("", UUID)),
    ColumnType(
        "inet", pa.string(), quote_strings("10.0.0.1", "10.0.0.1/32", "::1", "0::1"), quote_strings("10.0.0.256")
    ),
    ColumnType(
        "jsonb",
        pa.json_(),
        ('{"a":1,"b":2}', '{"b": 2, "a": 1.0}', "[]", '"a"'),
        ("{}", '""', '"\\u0000"', "1e30", "[null]", "false"),
    ),
    build_number_type("double precision", pa.float64(), FLOATS, "-0.0 1e16 5e-324 1.7976931348623157e308"),
    build_number_type("real", pa.float64(), FLOATS, "-0.0 16777216 16777217 3e38 1e39"),
)
POSTGRES_TYPES = (
    BIGINT,
    TEXT,
    BOOLEAN,
    build_number_type("smallint", pa.int64(), INTEGERS, "32767 -32768 32768"),
    build_number_type("integer", pa.int64(), INTEGERS, "2147483647 -2147483648 2147483648"),
    build_number_type("quantity", pa.int64(), "1 2 3 0", "-1 2147483647"),
    build_number_type(
        "numeric(6,2)",
        pa.decimal128(38, 8),
        DECIMALS,
        "9999.99 -9999.99 10000 0.005 0.00005",
        "CAST({value} AS numeric) = CAST({value} AS numeric(6,2))",
    ),
    build_text_type("varchar(3)", FITS_VARCHAR),
    build_text_type("code", FITS_VARCHAR),
    ColumnType("size", pa.string(), quote_strings("small", "medium", "large"), quote_strings("", "SMALL")),
    *POSTGRES_EQUIVALENCE_TYPES,
)

SQLITE_EQUIVALENCE_TYPES = (build_text_type("text COLLATE NOCASE"), build_text_type("text COLLATE RTRIM"))
SQLITE_TYPES = (
    BIGINT,
    TEXT,
    BOOLEAN,
    build_number_type("real", pa.float64(), FLOATS, "-0.0 1e16 5e-324"),
    build_number_type(
        "numeric(6,2)",
        pa.decimal128(38, 8),
        DECIMALS,
        "9999.99 -9999.99 10000 0.005",
        "round({value}, 2) = {value} AND abs({value}) < 10000",
    ),
    *SQLITE_EQUIVALENCE_TYPES,
)

TYPES = {"postgres": POSTGRES_TYPES, "sqlite": SQLITE_TYPES}
EQUIVALENCE_TYPES = {"postgres": POSTGRES_EQUIVALENCE_TYPES, "sqlite": SQLITE_EQUIVALENCE_TYPES}
