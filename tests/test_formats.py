"""Files and values as people have them."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import offsets
from offsets.checkpoint import Checkpoint
from offsets.filesystems import locate
from offsets.kafka.settings import KafkaSettings
from offsets.model import Partition
from offsets.operations import files, formats

CLEAN = {Partition("orders", 0): 12, Partition("a.b-c", 10): 0}
POSITIONS = st.dictionaries(
    st.builds(Partition, st.from_regex(r"[A-Za-z0-9._-]{1,12}", fullmatch=True), st.integers(0, 2**31 - 1)),
    st.integers(0, 2**63 - 1),
    min_size=1,
)


def parsed(tmp_path, text):
    (file := tmp_path / "offsets.csv").write_bytes(text.encode())
    return formats.parse_positions(files.read_text(file), file.name, ["job"])


@pytest.mark.parametrize(
    "text",
    [
        "orders,0,12\na.b-c,10,0",
        "\ufefftopic,partition,offset\r\n\r\norders,0,12\r\n,,\r\na.b-c,10,0\r\n",
        "Offsets for May\nTopic;Partition;Offset\norders;0;12\na.b-c;10;0\n",
        '"orders","0","12"\n"a.b-c", "10", "0"\n',
        "orders 0 12\na.b-c 10 0\n",
        "OFFSET\tTOPIC\tPARTITION\n12.0\torders\t0\n0\ta.b-c\t10\n",
        "other,orders,0,99\njob,orders,0,12\njob,a.b-c,10,0\n",
        "GROUP  TOPIC   PARTITION  CURRENT-OFFSET  LAG\ng  orders  0  12  3\ng  a.b-c  10  0  4\n",
        '{"orders": {"0": 12}, "a.b-c": {"10": 0}}',
        *(f"orders,0,12{end}\na.b-c,10,0\n" for end in ("\t", ";", "|", " ;\t", "\xa0")),
        "orders 0 12\t\na.b-c 10 0\n",
        "Offsets for May,,\norders,0,12\na.b-c,10,0\n",
        "sep=;\norders;0;12\na.b-c;10;0\n",
        "Exported on May 1, 2026\nDate,2026-05-01\nReport 2026\ntopic,partition,offset\norders,0,12\na.b-c,10,0\n",
        "# topic offset partition\n# orders 5 1\norders 12 0\na.b-c 0 10\n",
        "#,topic,partition,offset\n1,orders,0,12\n2,a.b-c,10,0\n",
        "Consumer group,topic,partition,offset\nother,orders,0,9\njob,orders,0,12\njob,a.b-c,10,0\n",
    ],
)
def test_offsets_files(tmp_path, text):
    assert parsed(tmp_path, text) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no offsets"),
        ("orders,0,12\norders,1,x\n", "line 2"),
        ("orders,0,x\norders,1,1\n", "line 1"),
        ("orders,0,-2\n", "line 1"),
        ("orders,0,1,234\n", "thousands separator"),
        ("orders;0;1.000\n", "thousands separator"),
        ("orders,0,1.23E+11\n", "exponent"),
        ("orders,0,1\norders,0,2\n", "already has the offset 1"),
        ("a,orders,0,1\nb,orders,0,2\n", "groups a, b"),
        ('{"orders": {"0": -1}}', "real offsets"),
        ("x" * (files.MOST_BYTES + 1), "limit of 8 MiB"),
    ],
    ids=range(11),
)
def test_offsets_files_that_are_refused(tmp_path, text, message):
    with pytest.raises(offsets.ConfigError, match=message):
        parsed(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("orders,0\t12\norders,1,30", 1),
        ("orders:0:12\norders,1,30", 1),
        ('"orders,0,12"\norders,1,30', 1),
        ("orders,,\norders,1,30", 1),
        ("orders,O,l2\norders,1,30", 1),
        ("topic,position,part\norders,30,1", 1),
        ("topic,partition,offset,offset\norders,1,30,31", 1),
        ("orders,0,x\ntopic,partition,offset\norders,1,30", 1),
        ("orders 0 1e3\ntopic partition offset\norders 1 30", 1),
        ("12,orders,0\noffset,topic,partition\n30,orders,1", 1),
        ("Week 12 2026\ntopic,partition,offset\norders,1,30", 1),
        ("orders,0,12\n#NAME?,0,30", 2),
        ("job,orders,0,12\norders,1,30", 2),
        ("job,orders,0,12\n,orders,1,30", 2),
        ("job,orders,0,12\nJob.,payments,0,30", 2),
        ("jbo,orders,0,12\njob,orders,1,30", 1),
        ("orders,0,12\norders,1,30\nTotal,1,42", 3),
        ("orders,0,12\norders,1,30\nTotal,,42", 3),
        ("orders,0,12\norders,1,30\nAverage,0,21", 3),
        ("orders,0,12\norders,1,30\nYhteensa,2,42", 3),
        ("orders,0,12\ntotal,0,12", 2),
        ("TOTAL,2,42\norders,0,12\norders,1,30", 1),
        ("a,0,5\nSubtotal,0,5\nb,0,1\nb,1,2\nSubtotal,1,3", 2),
        ("orders 0 12\norders 1 30\nGrand Total 1 42", 3),
    ],
)
def test_an_ambiguous_line_is_refused_by_its_number(tmp_path, text, line_number):
    with pytest.raises(offsets.ConfigError, match=f"offsets.csv, line {line_number}:"):
        parsed(tmp_path, text)


@pytest.mark.parametrize(("cell", "offset"), [("totals", 7), ("payments", 42), ("'Total", 42)])
def test_a_topic_that_resembles_a_summary_row_is_imported(tmp_path, cell, offset):
    assert parsed(tmp_path, f"orders,0,12\norders,1,30\n{cell},0,{offset}") == {
        Partition("orders", 0): 12,
        Partition("orders", 1): 30,
        Partition(cell.lstrip("'"), 0): offset,
    }


@pytest.mark.parametrize("text", ['{"a": {"0": 1}, "a": {"1": 2}}', '{"a": {"0": 1, "0": 2}}'])
def test_a_repeated_json_key_is_refused(tmp_path, text):
    with pytest.raises(offsets.ConfigError, match="twice"):
        parsed(tmp_path, text)


@given(st.text(' \t;|,"\xa0:', max_size=2), st.lists(st.text(' \t;|,"\xa0:', min_size=1), min_size=3, max_size=3))
def test_no_separator_makes_the_first_row_a_title(prefix, separators):
    row = prefix + "orders{}0{}12{}".format(*separators)
    for header in ("", "topic,partition,offset\n"):
        with suppress(offsets.ConfigError):
            assert formats.parse_positions(f"{row}\n{header}a.b-c,10,0", "file", []) == CLEAN


@given(POSITIONS, st.sampled_from(["csv", "json"]))
def test_an_export_reads_back(positions, form):
    text = formats.format_positions(positions, form)
    try:
        imported = formats.parse_positions(text, "file", [])
    except offsets.ConfigError as error:
        # An ambiguous export is covered by the tests of summary rows.
        assume("summary row" not in str(error))
        raise
    assert imported == positions
    assert not any(line.startswith("-") for line in text.splitlines())


@given(st.text() | st.text('0129-+:.,;TZP \n"{}tS'))
def test_any_text_is_parsed_or_refused_by_name(text):
    for parse in (formats.parse_moment, formats.parse_duration, formats.parse_coordinates, formats.parse_scope):
        with suppress(offsets.ConfigError):
            assert parse(text) is not None
    with suppress(offsets.ConfigError):
        assert min(formats.parse_positions(text, "file", []).values()) >= 0


@given(st.datetimes(datetime(1971, 1, 1), datetime(2200, 1, 1)), st.integers(-48, 56), st.sampled_from("T "))  # noqa: DTZ001
def test_any_moment_reads_back(moment, quarters, separator):
    zoned = moment.replace(tzinfo=timezone(timedelta(minutes=15 * quarters)))
    assert formats.parse_moment(zoned.isoformat(separator)) == (zoned, True)
    assert formats.parse_moment(moment.isoformat(separator)) == (moment.replace(tzinfo=UTC), False)


@pytest.mark.parametrize(
    "text", ["2026-05-01T12:00:00.000Z", "2026-05-01 12:00 utc", "2026-05-01t14:00:00 +0200", "2026-05-01T12:00"]
)
def test_moments(text):
    assert formats.parse_moment(text)[0] == datetime(2026, 5, 1, 12, tzinfo=UTC)


@given(st.lists(POSITIONS, min_size=1, max_size=3), st.sampled_from([1, 2]))
def test_any_offset_log_reads_back(tmp_path_factory, sources, version):
    folder = tmp_path_factory.mktemp("checkpoint")
    lines = [f"{n}:" * (version - 1) + formats.format_positions(each, "json").strip() for n, each in enumerate(sources)]
    (folder / "offsets").mkdir()
    (folder / "offsets/0").write_text("\n".join([f"v{version}", "{}", *lines]))
    assert list(Checkpoint(locate(folder), "it").ends(0).values()) == sources


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_password_survives_both_clients_spellings(password):
    given = {"bootstrap.servers": "b:1", "sasl.mechanism": "PLAIN", "sasl.username": "u", "sasl.password": password}
    assert KafkaSettings(KafkaSettings(given).for_spark()).for_librdkafka()["sasl.password"] == password


def test_java_properties(tmp_path):
    (file := tmp_path / "client.properties").write_bytes(
        b"\xef\xbb\xbf# note\r\n! too\r\nclient.id : caf\\u00e9 \r\n"
        b'sasl.jaas.config=x.PlainLoginModule required \\\r\n   username="a" \\\r\n   password="p\\\\\\\\w\\=";\r\n'
    )
    settings = KafkaSettings({"bootstrap.servers": "b:1", **files.read_properties(file)}).for_librdkafka()
    assert [settings[name] for name in ("client.id", "sasl.username", "sasl.password")] == ["café", "a", "p\\w="]
