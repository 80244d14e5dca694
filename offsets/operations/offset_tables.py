"""Parses a table of offsets. A line is skipped only if it cannot be a data row; an ambiguous line is an error."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offsets.errors import ConfigError
from offsets.model import Partition, listed

TOPIC_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")
# A spreadsheet may add ".0". Three zeros could be thousands.
_INTEGER = re.compile(r"([0-9]{1,19})(?:[.,]00?)?")
_SEPARATORS = "\t;|,"
_OFFSET_HEADINGS = ("newoffset", "currentoffset", "nextoffset", "offset")
_GROUP_HEADINGS = ("group", "job", "groupid", "consumergroup")
_KNOWN_HEADINGS = {*_OFFSET_HEADINGS, *_GROUP_HEADINGS, "topic", "partition", ""}
# Not a spreadsheet's error value, such as #N/A or #NAME?, in the first cell of a row.
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
_TIMESTAMP = re.compile(r"\d+[-/.]\d+[-/.]\d+([ T,]+\d+:[\d:]+)?")
_SUMMARY_LABEL = re.compile(
    r"(grand|sub)?[._-]?(totals?|sum|summary|count|average|avg|mean|min|max|all|overall"
    r"|(gesamt|zwischen)?(summe|ergebnis)|gesamt|insgesamt|totale|totaal|totalt|somme|suma|soma|summa|razem)",
    re.IGNORECASE,
)


class _Layout(NamedTuple):
    """The index of each column."""

    group: int | None
    topic: int
    partition: int
    offset: int
    column_count: int


class _Row(NamedTuple):
    line_number: int
    group: str
    source: Partition
    offset: int
    # An apostrophe in front of the topic says that it is one, whatever it looks like.
    is_escaped: bool


def parse_table(text: str, file_name: str, groups: Sequence[str]) -> dict[Partition, int]:
    """The offsets in `text`. If it has several groups, those of the first of `groups` that it has."""
    if not (all_rows := list(_parse_rows(text, file_name))):
        raise ConfigError(f"{file_name} holds no offsets. Write one line of topic,partition,offset for each partition.")
    rows = _select_group(all_rows, groups, file_name)
    if summary := next(_find_summary_rows(rows), None):
        topic = summary.source.topic
        problem = f"{topic} looks like a summary row. Delete the line, or write '{topic} if it is a topic."
        raise _build_error(file_name, summary.line_number, problem)
    positions: dict[Partition, int] = {}
    for row in rows:
        if positions.setdefault(row.source, row.offset) != row.offset:
            problem = f"{row.source} already has the offset {positions[row.source]}. Keep one."
            raise _build_error(file_name, row.line_number, problem)
    return positions


def _build_error(file_name: str, line_number: int, problem: str) -> ConfigError:
    return ConfigError(f"{file_name}, line {line_number}: {problem} Nothing was changed.")


def _select_group(rows: Sequence[_Row], groups: Sequence[str], file_name: str) -> list[_Row]:
    """Refuses to leave out a row whose group may be a misspelling of the selected one."""
    found = dict.fromkeys(row.group for row in rows)
    group = rows[0].group if len(found) == 1 else next((name for name in (*groups, "") if name in found), None)
    if group is None:
        raise ConfigError(f"{file_name} has offsets of the groups {listed(found)}. Keep the lines of one.")
    selected = [row for row in rows if row.group == group]
    sources, topics = {row.source for row in selected}, {row.source.topic for row in selected}
    for row in (row for row in rows if row.group != group):
        is_similar = not group or _normalize_group(row.group) in ("", _normalize_group(group))
        if is_similar or (row.source.topic in topics and row.source not in sources):
            problem = (
                f"this row for {row.source} has the group {row.group!r}, but may belong to {group!r}. "
                "Give each row its group, or delete this one."
            )
            raise _build_error(file_name, row.line_number, problem)
    return selected


def _normalize_group(group: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", group).casefold()))


def _find_summary_rows(rows: Sequence[_Row]) -> Iterator[_Row]:
    """Rows such as "Total,3,250", told by their label or, in any language, by holding the sum of the others."""
    partitions: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        partitions[row.source.topic].add(row.source.partition)
    total, nonzero_count = sum(row.offset for row in rows), sum(row.offset > 0 for row in rows)
    for row in (row for row in rows if not row.is_escaped):
        topic = row.source.topic
        is_label = bool(_SUMMARY_LABEL.fullmatch(topic))
        is_sum = 2 * row.offset == total > 0 and len(partitions[topic]) == 1
        is_conventional_topic = topic == topic.lower() and 0 in partitions[topic]
        # Two equal offsets are too common to count as a sum without a label.
        is_suspect = is_label or (is_sum and nonzero_count > 2)
        if (is_label and is_sum) or (is_suspect and not is_conventional_topic):
            yield row


def _parse_rows(text: str, file_name: str) -> Iterator[_Row]:
    lines = list(_split_lines(text, file_name))
    first_layout = next(filter(None, (_parse_header(cells) for _, _, cells in lines)), None)
    layout, has_rows = None, False
    for line_number, line, cells in lines:
        if header := _parse_header(cells):
            layout = header
        elif first_layout and not layout:
            if _starts_like_row(line) or _parse_row(line_number, cells, first_layout):
                problem = f"{line[:80]!r} looks like a row above the header. Move it below, or delete it."
                raise _build_error(file_name, line_number, problem)
        elif row := _parse_row(line_number, cells, layout):
            has_rows = True
            yield row
        elif layout or has_rows or not _is_plain_title(line):
            problem = (
                f"{line[:80]!r} is not a topic, a partition and an offset, nor a header that names each once. "
                "A topic has only letters, digits, '.', '_' and '-'. A number is whole, with no sign, exponent or "
                "thousands separator."
            )
            raise _build_error(file_name, line_number, problem)


def _starts_like_row(line: str) -> bool:
    """Whether a number follows one or two names, as a partition does. "Report 2026" is a title."""
    words = re.findall(rf"[^\s{_SEPARATORS}:\"']+", _TIMESTAMP.sub("date", line))
    has_cells = any(separator in line for separator in _SEPARATORS)
    return any(_INTEGER.fullmatch(word) for word in (words if has_cells else words[:-1])[1:3])


def _is_plain_title(line: str) -> bool:
    """With no header below it, a title must be neither a damaged row nor a header with unknown headings."""
    has_cells = re.search(rf"[\d{_SEPARATORS}]|^\W*topic\b", line, re.IGNORECASE)
    return not has_cells and not TOPIC_NAME.fullmatch(line.strip('"'))


def _split_lines(text: str, file_name: str) -> Iterator[tuple[int, str, list[str]]]:
    """The number, text and cells of each line that is neither empty nor a comment."""
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        # A trailing separator may differ from the one between the cells.
        line = raw_line.rstrip(f"{_SEPARATORS} \xa0").lstrip(" ")
        try:
            cells = _split_cells(line.removeprefix("# "))
        except csv.Error as error:
            raise _build_error(file_name, line_number, f"{error}. Is it the right file?") from None
        # A header that is commented out still gives the order of the columns.
        is_header = _parse_header(cells) and _KNOWN_HEADINGS.issuperset(_normalize_headings(cells))
        if cells and (is_header or not _COMMENT.match(line)):
            yield line_number, line, cells


def _split_cells(line: str) -> list[str]:
    separator = next((character for character in _SEPARATORS if character in line), " ")
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _normalize_headings(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[^a-z]", "", cell.lower()) for cell in cells]


def _parse_header(cells: Sequence[str]) -> _Layout | None:
    names = _normalize_headings(cells)
    offset = next((heading for heading in _OFFSET_HEADINGS if heading in names), "offset")
    if any(names.count(heading) != 1 for heading in ("topic", "partition", offset)):
        return None
    group = next((names.index(heading) for heading in _GROUP_HEADINGS if heading in names), None)
    return _Layout(group, names.index("topic"), names.index("partition"), names.index(offset), len(names))


def _parse_row(line_number: int, cells: Sequence[str], layout: _Layout | None) -> _Row | None:
    if layout is None:
        # "orders,0,1,234" is an offset with a comma, not a group "orders" with a topic "0".
        has_group = len(cells) == 4 and not _INTEGER.fullmatch(cells[1])
        layout = _Layout(0, 1, 2, 3, 4) if has_group else _Layout(None, 0, 1, 2, 3)
    if not max(layout.group or 0, layout.topic, layout.partition, layout.offset) < len(cells) <= layout.column_count:
        return None
    topic = cells[layout.topic].removeprefix("'")
    partition, offset = _INTEGER.fullmatch(cells[layout.partition]), _INTEGER.fullmatch(cells[layout.offset])
    if not (TOPIC_NAME.fullmatch(topic) and partition and offset):
        return None
    if int(partition[1]) >= 2**31 or int(offset[1]) >= 2**63:
        return None
    group = "" if layout.group is None else cells[layout.group].removeprefix("'")
    return _Row(line_number, group, Partition(topic, int(partition[1])), int(offset[1]), topic != cells[layout.topic])
