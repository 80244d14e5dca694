"""What is sent and where it lands. Postgres generates the rows, so one definition serves the check too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Field:
    """`kind` is "long", "string", or a dict or one-item list of kinds. `value` is SQL over the number `n`."""

    name: str
    kind: Any
    value: str

    @property
    def sql_type(self) -> str:
        return {"long": "int8", "string": "text"}[self.kind] if isinstance(self.kind, str) else "jsonb"


@dataclass(frozen=True)
class Workload:
    """Every workload has `id`, which counts from 0, and `cents`, which is above 0."""

    fields: tuple[Field, ...]
    partitions: int = 8
    tables: tuple[str, ...] = ("orders",)

    @property
    def columns(self) -> str:
        return ", ".join(f'"{field.name}"' for field in self.fields)

    @property
    def kinds(self) -> Mapping[str, Any]:
        return {field.name: field.kind for field in self.fields}

    def rows(self, count: int) -> str:
        """A query for the first `count` rows."""
        values = ", ".join(f'({field.value})::{field.sql_type} AS "{field.name}"' for field in self.fields)
        return f"SELECT {values} FROM (SELECT generate_series(0, {count - 1}::int8) AS n) AS numbers"


def _scattered(limit: int, seed: int) -> str:
    """From 1 to `limit`, with no pattern for compression to find."""
    return f"1 + abs(hashint8extended(n, {seed}) % {limit})"


def _sku(seed: int) -> str:
    return f"'SKU-' || lpad(({_scattered(50_000, seed)})::text, 7, '0')"


_ID = Field("id", "long", "n")
_CENTS = Field("cents", "long", _scattered(99_999, 1))

ORDERS = Workload(
    (
        _ID,
        Field("user", "long", _scattered(99_999, 2)),
        _CENTS,
        Field("sku", "string", _sku(3)),
        Field("qty", "long", _scattered(9, 4)),
        Field("ts", "long", "1700000000000 + n"),
    )
)

TWO_TABLES = replace(ORDERS, tables=("orders", "orders_copy"))

NESTED = Workload(
    (
        _ID,
        _CENTS,
        Field(
            "customer",
            {"id": "long", "address": {"city": "string", "zip": "long"}},
            f"jsonb_build_object('id', {_scattered(99_999, 2)}, 'address', "
            f"jsonb_build_object('city', 'city-' || n % 500, 'zip', {_scattered(99_999, 3)}))",
        ),
        Field(
            "items",
            [{"sku": "string", "qty": "long"}],
            f"SELECT jsonb_agg(jsonb_build_object('sku', {_sku(4)}, 'qty', item)) "
            "FROM generate_series(1, 1 + n % 4) AS item",
        ),
    )
)

WIDE = Workload(
    (
        _ID,
        _CENTS,
        *(Field(f"number{seed}", "long", _scattered(99_999, seed)) for seed in range(2, 51)),
        *(Field(f"text{seed}", "string", _sku(seed)) for seed in range(51, 100)),
    )
)


def large_values(size: int) -> Workload:
    """Values of about `size` bytes."""
    body = f"SELECT string_agg(md5(n || '-' || part), '') FROM generate_series(1, {size // 32}) AS part"
    return Workload((_ID, _CENTS, Field("body", "string", body)))
