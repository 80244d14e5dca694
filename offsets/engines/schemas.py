"""Schemas between Spark and Arrow."""

from __future__ import annotations

from functools import lru_cache
from inspect import signature
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql.pandas import types as conversions
from pyspark.sql.types import StructType, _parse_datatype_string

from offsets.errors import ConfigError

# Older versions of Spark take no zone, and use UTC.
_IN_UTC: Any = {"timezone": "UTC"} if "timezone" in signature(conversions.to_arrow_schema).parameters else {}


@lru_cache(maxsize=256)
def _parse_ddl(ddl: str) -> Any:
    return _parse_datatype_string(ddl)


def to_arrow_schema(schema: Any) -> pa.Schema:
    if isinstance(schema, pa.Schema):
        return schema
    try:
        struct = _parse_ddl(schema) if isinstance(schema, str) else schema
        if isinstance(struct, StructType):
            return conversions.to_arrow_schema(struct, **_IN_UTC)
    except PySparkException as error:
        raise ConfigError(f"The schema cannot be used: {error}") from None
    raise ConfigError("A schema is DDL such as 'id long, name string', a StructType or a pyarrow.Schema.")


def to_spark_schema(schema: pa.Schema) -> StructType:
    storage = [field.with_type(pa.string()) if field.type == pa.json_() else field for field in schema]
    try:
        return conversions.from_arrow_schema(pa.schema(storage), prefer_timestamp_ntz=True)
    except PySparkException as error:
        raise ConfigError(f"Spark has no type for a field of the schema; choose another. {error}") from None
