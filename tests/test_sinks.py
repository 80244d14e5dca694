"""Every store with every sink: crashes, rivals, and stores that have lost their memory."""

import shutil
import signal
from functools import partial

import pytest

import offsets
from offsets.testing import crash_at_every_step, faults
from offsets.testing.probes import OTHER_SINKS, SCHEMA, SQL_SINKS
from tests.support.world import assert_exactly_once

PAIRS = [
    *((store, (sink,)) for store in ("postgres", "sqlite") for sink in (*SQL_SINKS, *OTHER_SINKS)),
    *(("group", (sink,)) for sink in OTHER_SINKS),
    ("postgres", ("append", "produce", "files")),
    ("group", OTHER_SINKS),
]
each_pair = pytest.mark.parametrize(
    ("store", "sinks"), PAIRS, ids=lambda each: each if isinstance(each, str) else "+".join(each)
)


def steps_of(store, sinks):
    joined = {*SQL_SINKS, "produce"} if store == "group" else set(SQL_SINKS)
    return faults.STEPS if set(sinks) <= joined else faults.ALL_STEPS


def fill(world, count):
    """With one record among them that must become a dead letter."""
    world.produce(count // 2)
    world.send([b"garbage"])
    world.produce(count - count // 2)


def assert_all_once(world, probes, dead_letters):
    for sink in probes.sinks:
        assert_exactly_once(probes.read(sink), world.produced)
    assert [each["value"] for each in world.jobs.dead_letters(world.job)] == [b"garbage"] * dead_letters
    assert world.jobs.verify(world.job) == {world.job: []}


@each_pair
def test_a_crash_at_each_step(on_store, store, sinks):
    world = on_store(store)
    probes = world.probes(*sinks)
    fill(world, 10)
    world.run(probes.handle)
    fill(world, 10)
    make = partial(offsets.DirectStream, **world.arguments(max_offsets=8))
    assert tuple(crash_at_every_step(make, probes.handle)) == steps_of(store, sinks)
    assert_all_once(world, probes, 2)


@each_pair
@pytest.mark.causes_retries
def test_a_frozen_rival_at_each_step(on_store, store, sinks):
    world = on_store(store)
    probes, rivals = world.probes(*sinks), []
    fill(world, 60)
    # Each takes over from the last, which is frozen, and is then frozen itself.
    for step in steps_of(store, sinks):
        # A frozen writer keeps SQLite's one lock, so there the takeover fails instead.
        in_transaction = step == "moved" or (step in faults.ALL_STEPS[3:-1] and set(sinks) & set(SQL_SINKS))
        if store != "sqlite" or not in_transaction:
            rivals.append(world.fork_frozen(probes.handle, step, 1 if step == "claimed" else 2, max_offsets=3))
    world.run(probes.handle)
    for rival in rivals:
        rival.signal(signal.SIGCONT)
    for rival in rivals:
        assert (rival.wait(), "FencedError" in rival.output) == (1, True), rival.output
    assert_all_once(world, probes, 1)


@pytest.mark.parametrize("store", ["postgres", "group"])
@pytest.mark.causes_retries
def test_two_writes_to_each_destination(on_store, store):
    world = on_store(store)
    probes = world.probes(*OTHER_SINKS, *(SQL_SINKS if store == "postgres" else ()))

    def in_halves(batch):
        rows = batch.json(SCHEMA)
        probes.write(batch, rows[:3])
        probes.write(batch, rows[3:])

    world.produce(10)
    assert len(crash_at_every_step(partial(offsets.DirectStream, **world.arguments()), in_halves)) == 9
    world.produce(10)
    rival = world.fork_frozen(in_halves, "published")
    world.run(in_halves)
    rival.signal(signal.SIGCONT)
    assert rival.wait() == 1
    assert_all_once(world, probes, 0)


@pytest.mark.core
@pytest.mark.parametrize(("store", "engine"), [("postgres", "spark"), ("postgres", "connector"), ("group", "spark")])
def test_every_sink_on_spark_with_a_failure_at_each_step(on_store, store, engine):
    world = on_store(store, engine)
    probes = world.probes(*OTHER_SINKS, *(SQL_SINKS if store == "postgres" else ()))
    fill(world, 10)
    for step in ("handled", "publish_unconfirmed", "published", "moved"):
        with faults.at_step(step, partial(exec, "raise KeyboardInterrupt")), pytest.raises(KeyboardInterrupt):
            world.run(probes.handle)
    world.run(probes.handle)
    assert_all_once(world, probes, 1)


@pytest.mark.parametrize("sink", OTHER_SINKS)
def test_a_failed_handler_publishes_nothing(both_stores, sink):
    probes = both_stores.probes(sink)
    both_stores.produce(3)
    with pytest.raises(ZeroDivisionError):
        both_stores.run(lambda batch: (probes.handle(batch), 1 / 0))
    assert (probes.read(sink), both_stores.positions()) == ([], [0])


def test_a_job_that_is_deleted_and_recreated_skips_nothing(both_stores):
    world, probes = both_stores, both_stores.probes(*OTHER_SINKS)
    world.produce(6)
    world.run(probes.handle, max_offsets=2)
    world.jobs.delete(world.job, execute=True)
    world.produce(3)
    world.run(probes.handle, start={world.topic: {0: 6}})
    assert_all_once(world, probes, 0)


@pytest.mark.parametrize("sink", OTHER_SINKS)
@pytest.mark.parametrize("batches_lost", [1, 2])
def test_a_store_restored_from_a_backup_stops_the_job(on_store, sink, batches_lost):
    world = on_store("sqlite")
    probes, file = world.probes(sink), world.url.removeprefix("sqlite:///")
    world.produce(2)
    world.run(probes.handle)
    world.sql(f"VACUUM INTO '{file}.backup'")
    world.produce(2 * batches_lost)
    world.run(probes.handle, max_offsets=2)
    shutil.move(f"{file}.backup", file)
    held = len(world.produced)
    world.produce(3)
    with pytest.raises(offsets.DataLossError, match="fallen back"):
        world.run(probes.handle)
    world.jobs.reset(world.job, to_offset=held, all_topics=True, execute=True)
    world.run(probes.handle)
    assert_all_once(world, probes, 0)


def test_a_rewind_is_written_again(both_stores):
    world, probes = both_stores, both_stores.probes(*OTHER_SINKS)
    world.produce(3)
    world.run(probes.handle)
    world.jobs.reset(world.job, to_earliest=True, all_topics=True, execute=True)
    world.run(probes.handle)
    assert [sorted(probes.read(sink)) for sink in OTHER_SINKS] == [[0, 0, 1, 1, 2, 2]] * 3


def test_the_crash_test_needs_records_and_reports_a_failing_handler(plain):
    plain.create_topic()
    make = partial(offsets.DirectStream, **plain.arguments())
    with pytest.raises(AssertionError, match="Produce records first"):
        crash_at_every_step(make, print)
    plain.produce(1)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        crash_at_every_step(make, lambda _: 1 / 0)
