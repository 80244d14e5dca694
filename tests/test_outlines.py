"""On a backlog, a handler that only decodes gets no raw values read for it. Asking for them later must still work."""

import time

import pyarrow as pa
import pytest

import offsets
from offsets.kafka import intake, reader
from offsets.testing.probes import record
from tests.support.job import load
from tests.support.world import rows_of

IDS = pa.schema([("id", pa.int64())])
RECORDS = 12_000
STAMP = int(time.time() - 100) * 1000


@pytest.fixture
def outlined(monkeypatch):
    """The offsets that were read as outlines."""
    found, as_columns = set(), intake.as_columns

    def watched(messages, values, *rest):
        found.update(each.offset() for each in messages if values is None)
        return as_columns(messages, values, *rest)

    monkeypatch.setattr(intake, "as_columns", watched)
    monkeypatch.setattr(reader, "_RECORDS_PER_PULL", 100)
    for module in ("arrow", "spark"):
        monkeypatch.setattr(f"offsets.engines.{module}.BATCH_BYTES", 200_000)
    return found


def fill(world):
    world.create_topic()
    producer = world.kafka.producer()
    world.produced += world.new_ids(RECORDS)
    for number in world.produced:
        producer.produce(world.topic, record(number), b"%d" % number, timestamp=STAMP + number)
    assert not producer.flush(60)


def run_and_once(world, outlined, unusual):
    """`unusual` is called for the first batch that holds outlines."""
    calls = []

    def handler(batch):
        [span] = batch.ranges
        load(batch)
        if not calls and span.start in outlined:
            calls.append(span)
            unusual(batch, range(span.start, span.end))

    world.run(handler)
    [span] = calls
    return span


@pytest.mark.parametrize("engine", ["arrow", "spark"], indirect=True)
def test_raw_records_are_whole_when_a_handler_first_asks_for_them(world, outlined):
    def check(batch, numbers):
        found = rows_of(batch.records, "value", "timestamp", "timestampType")
        assert [(value, round(at.timestamp() * 1000), kind) for value, at, kind in found] == [
            (record(number), STAMP + number, 0) for number in numbers
        ]

    fill(world)
    run_and_once(world, outlined, check)
    world.assert_exactly_once()


def test_another_schema_is_decoded_from_the_real_values(plain, outlined):
    def check(batch, numbers):
        assert batch.json(pa.schema([("value", pa.string())]))["value"].to_pylist() == [str(each) for each in numbers]

    fill(plain)
    run_and_once(plain, outlined, check)
    plain.assert_exactly_once()


def test_a_dead_letter_keeps_the_raw_record(plain, outlined):
    fill(plain)
    span = run_and_once(plain, outlined, lambda batch, _: batch.dead_letter(batch.json(IDS)[:1], "odd"))
    [letter] = plain.jobs.dead_letters(plain.job)
    assert (letter["value"], letter["timestamp"]) == (record(span.start), STAMP + span.start)


def test_bad_values_and_tombstones_among_outlines_get_their_verdicts(plain, outlined):
    plain.create_topic()
    for _ in range(6):
        plain.produce(2000)
        plain.send([None, b"", b"{"])
    plain.run(lambda batch: batch.append(batch.json(IDS, on_error="dead_letter", tombstones="skip"), "sink"))
    plain.assert_exactly_once()
    assert outlined
    assert [each["value"] for each in plain.jobs.dead_letters(plain.job)] == [b"", b"{"] * 6


def test_a_handler_that_reads_raw_records_never_gets_outlines(plain, outlined):
    fill(plain)
    assert plain.run(lambda batch: (load(batch), batch.records)).batches > 6
    assert not outlined


@pytest.mark.causes_retries
def test_a_topic_replaced_before_the_second_read_stops_the_job(plain, outlined):
    def replace_topic(batch, _):
        plain.delete_topic()
        plain.create_topic()
        plain.send(map(record, range(RECORDS)))
        pytest.fail(f"the handler was given {len(batch.records)} records of another topic")

    fill(plain)
    with pytest.raises(offsets.DataLossError, match="recreated"):
        run_and_once(plain, outlined, replace_topic)
    assert plain.landed() == list(range(plain.positions()[0]))
