"""Hypothesis strategies for tables, writes and records."""

from hypothesis import strategies as st

from tests.differential.column_types import BIGINT, BOOLEAN, EQUIVALENCE_TYPES, TYPES
from tests.differential.definitions import DELETED, KEY, PARENT, VERSION, Column, Constraint, Table, Write

MALFORMED_VALUES = (b"{", b"", None, b"[]", b"null", b"{}{}", b'{"k":"\xff"}')
METHODS = ("upsert", "loader", "append")
SECOND_KEY = "k2"
CONTROL_FIELDS = {VERSION: BIGINT, DELETED: BOOLEAN}
PERCENTILES = st.sampled_from(range(0, 100, 5))


def draw_chance(draw, percent):
    """True in about `percent` of the examples. It shrinks to False."""
    return draw(PERCENTILES) >= 100 - percent


@st.composite
def draw_field_types(draw, dialect):
    any_type = st.sampled_from(TYPES[dialect])
    summable_type = st.sampled_from([column_type for column_type in TYPES[dialect] if column_type.is_summable])
    field_types = {KEY: draw(st.one_of(st.sampled_from(EQUIVALENCE_TYPES[dialect]), any_type))}
    if draw_chance(draw, 10):
        field_types |= {KEY: BIGINT, PARENT: BIGINT}
    elif draw_chance(draw, 15):
        field_types[SECOND_KEY] = draw(any_type)
    field_types["amount"] = draw(summable_type)
    for name in ("a", "b")[: draw(st.integers(0, 2))]:
        field_types[name] = draw(any_type)
    return field_types | CONTROL_FIELDS


@st.composite
def draw_write(draw, method, key, value_columns):
    if method == "loader":
        return Write(method, key if draw_chance(draw, 75) else ())
    omitted_columns = tuple(column.name for column in value_columns if draw_chance(draw, 10))
    if method == "append":
        return Write(method, omitted_columns=omitted_columns)
    if draw_chance(draw, 10):
        return Write(method, key, on_match="ignore", omitted_columns=omitted_columns)
    merge = {}
    for column in value_columns:
        rules = [None, "coalesce", "keep", "min", "max", *["sum"] * 4 * column.type.is_summable]
        if column.name not in omitted_columns and (rule := draw(st.sampled_from(rules))):
            merge[column.name] = rule
    latest_by = VERSION if draw_chance(draw, 35) else None
    delete_when = DELETED if draw_chance(draw, 35) else None
    return Write(method, key, merge, latest_by, delete_when, omitted_columns=omitted_columns)


@st.composite
def draw_constraints(draw, dialect, columns):
    kinds = ["differs", "at_least", "at_most", "unique", "unique", "foreign_key"]
    kinds += ["rejecting_trigger", "counting_trigger"]
    # SQLite checks a deferred foreign key only at commit, which stops the job without naming a record.
    if dialect == "postgres":
        kinds.append("deferred_foreign_key")
    constraints = []
    for kind in draw(st.lists(st.sampled_from(kinds), max_size=2, unique=True)) if draw_chance(draw, 65) else ():
        column = draw(st.sampled_from(columns))
        constraints.append(Constraint(kind, column, draw(st.sampled_from(column.type.values))))
    return constraints


@st.composite
def draw_table(draw, dialect, field_types, methods=METHODS):
    key = tuple(name for name in (KEY, SECOND_KEY) if name in field_types)
    value_columns = [
        Column(
            name,
            column_type,
            default=draw(st.sampled_from(column_type.values)) if draw_chance(draw, 50) else None,
            is_required=draw_chance(draw, 15),
        )
        for name, column_type in field_types.items()
        if name not in (*key, *CONTROL_FIELDS)
    ]
    write = draw(draw_write(draw(st.sampled_from(methods)), key, value_columns))
    columns = [*(Column(name, field_types[name]) for name in key), *value_columns]
    if write.latest_by and draw_chance(draw, 65):
        columns.append(Column(VERSION, BIGINT))
    constraints = draw(draw_constraints(dialect, value_columns))
    key_index = draw(st.sampled_from(["primary", "primary", "plain", "none"]))
    if PARENT in field_types:
        key_index = "primary"
        constraints.append(Constraint("self_reference", value_columns[0], "null"))
    return Table(tuple(columns), key_index, tuple(constraints), write)


@st.composite
def draw_record(draw, field_types, edge_percent):
    """`edge_percent` is the chance of a boundary or invalid value in each field, and of a malformed record."""
    if draw_chance(draw, edge_percent // 2):
        return draw(st.sampled_from(MALFORMED_VALUES))
    record = {}
    for name, column_type in field_types.items():
        is_required = name in (KEY, SECOND_KEY, VERSION)
        if draw_chance(draw, edge_percent // 2 if is_required else 35):
            if draw_chance(draw, 40):
                record[name] = "null"
        else:
            is_edge = draw_chance(draw, edge_percent // 2 if name in CONTROL_FIELDS else edge_percent)
            record[name] = draw(st.sampled_from(column_type.edge_values if is_edge else column_type.values))
    return record


@st.composite
def draw_records(draw, field_types, max_count, min_count=1):
    records = draw_record(field_types, draw(st.sampled_from([0, 0, 10, 25])))
    # `lists` favors short lists, in which keys seldom repeat.
    min_size = draw(st.integers(min_count, max_count))
    return draw(st.lists(records, min_size=min_size, max_size=max_count))
