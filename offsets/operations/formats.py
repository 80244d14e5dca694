"""Offsets, times and durations as people write them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec

from offsets.errors import ConfigError
from offsets.model import Coordinates, Partition, Positions, flatten, nest
from offsets.operations.offset_tables import TOPIC_NAME, parse_table


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    output = io.StringIO()
    safe = (
        [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) else cell for cell in row]
        for row in rows
    )
    csv.writer(output, lineterminator="\n").writerows(safe)
    return output.getvalue()


def format_positions(positions: Positions, form: str) -> str:
    """As Kafka's CSV, or as Spark's offsets JSON."""
    if form == "json":
        return json.dumps(nest(positions)) + "\n"
    return as_csv((*source, offset) for source, offset in sorted(positions.items()))


def parse_positions(text: str, name: str, groups: Sequence[str]) -> dict[Partition, int]:
    """Kafka's CSV, rpk's form, a table with a header, or Spark's JSON. Of several groups, one of `groups` counts."""
    if text.lstrip().startswith("{"):
        return _from_json(text, name)
    return parse_table(text, name, groups)


def _from_json(text: str, name: str) -> dict[Partition, int]:
    try:
        positions = flatten(msgspec.json.decode(text, type=dict[str, dict[int, int]]))
    except ValueError as error:
        raise ConfigError(f'{name} is not offsets JSON such as {{"orders": {{"0": 23}}}}: {error}.') from None
    json.loads(text, object_pairs_hook=partial(_refuse_repeated_keys, name))
    if not positions or not all(
        TOPIC_NAME.fullmatch(at.topic) and 0 <= at.partition < 2**31 and 0 <= to < 2**63 for at, to in positions.items()
    ):
        raise ConfigError(f"{name} must hold topic names with real offsets, zero or more. Correct it.")
    return positions


def _refuse_repeated_keys(name: str, pairs: list[tuple[str, object]]) -> None:
    """A JSON parser keeps only the last value of a repeated key."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ConfigError(f"{name} has the key {repeated[0]!r} twice in one object. Merge the two, or keep one.")


def parse_moment(text: str) -> tuple[datetime, bool]:
    """The moment, and whether the text gave a zone. None means UTC, as in Kafka."""
    from dateutil.parser import isoparse

    tidy = re.sub(r"(?<=:\d\d)\s*(UTC|GMT)$", "Z", text.strip().upper())
    tidy = re.sub(r"\s+(?=[+-]\d\d|Z$)|(?<=\d)\s*(?=UTC$)", "", tidy).replace("UTC", "Z")
    try:
        if not re.match(r"\d{4}-\d\d-\d\d($|[T ])", tidy):
            raise ValueError
        moment = isoparse(tidy)
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{text!r} is not a date and time. Write it year first: 2026-05-01T12:00:00, with Z or +02:00."
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC), bool(moment.tzinfo)


def parse_duration(text: str) -> timedelta:
    try:
        duration = msgspec.convert(text.strip().upper(), timedelta)
    except ValueError:
        duration = timedelta(-1)
    if not timedelta(0) <= duration < timedelta(days=36_500):
        raise ConfigError(f"{text!r} is not a duration. Write it as Kafka does: PT30M, PT2H or P1DT12H.")
    return duration


def parse_coordinates(text: str) -> Coordinates:
    if not (found := re.fullmatch(r"([^:]+):([0-9]{1,9}):([0-9]{1,19})", text.strip())):
        raise ConfigError(f"A record is named TOPIC:PARTITION:OFFSET, such as orders:0:42; not {text!r}.")
    return Coordinates(found[1], int(found[2]), int(found[3]))


def parse_scope(text: str) -> tuple[str, list[int] | None]:
    """A topic, and those of its partitions that are meant; None for all."""
    pattern = rf"({TOPIC_NAME.pattern})(?::([0-9]{{1,9}}(?:,[0-9]{{1,9}})*))?"
    if not (found := re.fullmatch(pattern, text.replace(" ", ""))):
        raise ConfigError(f"--topic takes a topic, or a topic and partitions such as orders:0,1; not {text!r}.")
    return found[1], [int(each) for each in found[2].split(",")] if found[2] else None
