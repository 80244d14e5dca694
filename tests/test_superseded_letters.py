"""A record has at most one live dead letter, which a rewind past the record supersedes."""

import json
import random
import shlex
import threading

import pyarrow as pa
import pytest

import offsets
from offsets.kafka.groups import Group
from offsets.model import Change, DeadLetter, Event, JobState, Origin, Partition, Range
from offsets.stores.letters import is_superseded
from offsets.testing import faults
from tests.support.job import SCHEMA
from tests.support.world import order, run_in_process


def dead_letter_invalid_json(batch):
    batch.json(SCHEMA, on_error="dead_letter")


def accept_all(batch):
    pass


def raise_interrupt():
    raise KeyboardInterrupt


def list_live_values(world, limit=None):
    return [letter["value"] for letter in world.jobs.dead_letters(world.job, limit) if not letter["replayed"]]


def replay_values(world):
    values = []
    world.stream().replay_dead_letters(lambda batch: values.extend(batch.records["value"].to_pylist()))
    return values


def reset_to(world, offset, **options):
    world.jobs.reset(world.job, to_offset=offset, all_topics=True, execute=True, **options)


def create_letters(world):
    """At the offsets 1 and 3."""
    world.send([order(0), b"a", order(2), b"b"])
    world.run(dead_letter_invalid_json)


def test_a_record_that_is_read_again_is_not_replayed(each_store):
    create_letters(each_store)
    reset_to(each_store, 2)
    each_store.run(accept_all)
    assert list_live_values(each_store) == list_live_values(each_store, limit=1) == [b"a"]
    assert replay_values(each_store) == [b"a"]
    assert replay_values(each_store) == list_live_values(each_store) == []


@pytest.mark.parametrize("method", ["reset", "import", "outside"])
def test_a_record_that_is_still_invalid_has_one_letter(grouped, method, tmp_path):
    create_letters(grouped)
    if method == "reset":
        reset_to(grouped, 0)
    elif method == "import":
        (offsets_file := tmp_path / "offsets.csv").write_text(f"{grouped.topic},0,0\n")
        grouped.jobs.import_(grouped.job, from_file=offsets_file, execute=True)
    else:
        Group(grouped.cluster.settings, grouped.job).commit({Partition(grouped.topic, 0): 0})
    assert replay_values(grouped) == []
    grouped.run(dead_letter_invalid_json)
    assert list_live_values(grouped) == replay_values(grouped) == [b"a", b"b"]


@pytest.mark.parametrize("replays_between", [False, True])
def test_a_forward_reset_makes_the_letters_of_unread_records_live_again(both_stores, replays_between):
    world = both_stores
    create_letters(world)
    reset_to(world, 0)
    world.run(accept_all, until={world.topic: {0: 2}})
    if replays_between:
        assert replay_values(world) == []
    reset_to(world, 4)
    assert list_live_values(world) == replay_values(world) == [b"b"]
    assert replay_values(world) == list_live_values(world) == []


def test_a_record_that_expires_after_the_rewind_keeps_its_letter(plain):
    create_letters(plain)
    reset_to(plain, 0)
    plain.expire(2)
    plain.run(accept_all, on_data_loss="skip")
    assert replay_values(plain) == [b"a"]


@pytest.mark.parametrize("method", ["skip", "reset"])
def test_the_letters_of_a_recreated_topic_stay_live(plain, method):
    create_letters(plain)
    plain.delete_topic()
    plain.create_topic()
    plain.send([order(0), b"c", order(2), order(3)])
    if method == "reset":
        reset_to(plain, 0)
    plain.run(dead_letter_invalid_json, on_data_loss="skip")
    plain.stream().replay_dead_letters(dead_letter_invalid_json)
    assert list_live_values(plain) == [b"a", b"b", b"c"]
    reset_to(plain, 0)
    plain.run(accept_all)
    assert replay_values(plain) == [b"a", b"b"]


@pytest.mark.parametrize("method", ["skip", "reset", "import"])
def test_the_letter_of_a_truncated_record_stays_live(plain, method, tmp_path):
    create_letters(plain)
    # As if the job had read 7 records, of which the log has kept 4.
    plain.sql("UPDATE offsets_positions SET next_offset = 7")
    plain.sql("""UPDATE offsets_dead_letters SET "offset" = 5 WHERE "offset" = 3""")
    if method == "skip":
        plain.run(accept_all, on_data_loss="skip")
    if method == "import":
        (offsets_file := tmp_path / "offsets.csv").write_text(f"{plain.topic},0,0\n")
        plain.jobs.import_(plain.job, from_file=offsets_file, execute=True)
    else:
        reset_to(plain, 0)
    plain.run(accept_all)
    plain.produce(4)
    plain.run(accept_all)
    assert replay_values(plain) == [b"b"]


def test_a_skipped_record_has_one_letter_after_a_rewind(plain):
    plain.create_topic()
    plain.run(accept_all)
    plain.send([b"a"])
    plain.jobs.skip(plain.job, f"{plain.topic}:0:0")
    plain.run(accept_all)
    reset_to(plain, 0)
    plain.run(accept_all)
    assert replay_values(plain) == [b"a"]


def test_a_letter_without_coordinates_is_superseded_with_its_whole_batch(both_stores):
    world = both_stores
    world.produce(2)
    world.run(lambda batch: batch.dead_letter(pa.table({"total": [2]}), "is an aggregate"))
    world.stream().replay_dead_letters(
        lambda batch: batch.dead_letter(batch.json(pa.schema([("total", pa.int8())])), "x")
    )
    world.stream().replay_dead_letters(lambda batch: batch.dead_letter(pa.table({"total": [3]}), "is an aggregate"))
    reset_to(world, 1)
    assert [json.loads(value) for value in list_live_values(world)] == [{"total": 3}]
    reset_to(world, 0)
    assert replay_values(world) == []


def test_a_pending_replay_batch_omits_letters_that_were_superseded_since(both_stores):
    create_letters(both_stores)
    with faults.at_step("handled", raise_interrupt), pytest.raises(KeyboardInterrupt):
        replay_values(both_stores)
    reset_to(both_stores, 2)
    assert replay_values(both_stores) == [b"a"]


def test_a_rewind_under_a_publishing_replay_needs_force_and_the_batch_keeps_its_letters(both_stores, tmp_path):
    world = both_stores
    create_letters(world)
    with faults.at_step("published", raise_interrupt), pytest.raises(KeyboardInterrupt):
        world.stream().replay_dead_letters(
            lambda batch: batch.write_files(batch.records.select(["value"]), tmp_path / "out")
        )
    with pytest.raises(offsets.ConfigError, match="Replay the dead letters once"):
        reset_to(world, 0)
    reset_to(world, 0, force=True)
    assert replay_values(world) == [b"a", b"b"]


def test_a_rewind_is_refused_while_a_replay_runs(plain):
    create_letters(plain)
    started, released = threading.Event(), threading.Event()
    replay = plain.in_background(plain.stream().replay_dead_letters, lambda _: (started.set(), released.wait(60)))
    plain.callback(released.set)
    assert started.wait(60)
    with pytest.raises(offsets.FencedError, match=r"dead-letters' is already running"):
        reset_to(plain, 0)
    released.set()
    assert replay.result(60).records == 2


def downgrade_letters(world):
    """Remove what schema 0001 did not record."""
    [(origin,)] = world.sql(f"SELECT CAST(origin AS text) FROM offsets_jobs WHERE job = '{world.job}'")
    new_fields = "spans", "omitted_letters", "letter_upgrade"
    old_origin = {name: value for name, value in json.loads(origin).items() if name not in new_fields}
    world.sql(f"UPDATE offsets_jobs SET origin = '{json.dumps(old_origin)}' WHERE job = '{world.job}'")
    world.sql("UPDATE offsets_dead_letters SET source_batch = NULL, source_ranges = NULL")


def test_old_duplicates_are_found_without_the_history(either):
    create_letters(either)
    reset_to(either, 0)
    either.run(dead_letter_invalid_json)
    downgrade_letters(either)
    either.sql("DELETE FROM offsets_events")
    assert list_live_values(either) == replay_values(either) == [b"a", b"b"]
    either.run(accept_all)
    assert replay_values(either) == []


def test_an_old_rewind_is_rebuilt_from_a_pruned_ledger(plain):
    create_letters(plain)
    reset_to(plain, 0)
    plain.run(accept_all, until={plain.topic: {0: 2}})
    downgrade_letters(plain)
    plain.sql("DELETE FROM offsets_batches WHERE number = 1; UPDATE offsets_jobs SET pruned_through = 1")
    assert list_live_values(plain) == []
    reset_to(plain, 4)
    assert replay_values(plain) == [b"b"]


def test_an_old_letter_that_a_replay_rejected_after_a_rewind_stays_live(plain):
    create_letters(plain)
    reset_to(plain, 0)
    plain.run(dead_letter_invalid_json)
    plain.stream().replay_dead_letters(dead_letter_invalid_json)
    downgrade_letters(plain)
    plain.stream().replay_dead_letters(dead_letter_invalid_json)
    assert list_live_values(plain) == [b"a", b"b"]
    reset_to(plain, 2)
    assert replay_values(plain) == [b"a"]


def test_the_skip_command_in_the_error_of_a_replay_works(both_stores):
    world, ids = both_stores, []
    world.send([order(0), b"a", order(2)])
    world.run(lambda batch: batch.dead_letter(batch.records, "is held back"), max_dead_letters=1)

    def decode(batch):
        ids.extend(batch.json(SCHEMA)["id"].to_pylist())

    with pytest.raises(offsets.BadRecordError) as caught:
        world.stream().replay_dead_letters(decode)
    command = shlex.split(str(caught.value).partition("python -m offsets ")[2])
    assert run_in_process(*command, "--store", world.store).exit_code == 0
    world.stream().replay_dead_letters(decode)
    assert ids == [0, 2]
    assert list_live_values(world) == replay_values(world) == [b"a"]


def test_supersession_matches_a_model_of_reads_and_moves():
    generator, source = random.Random(0), Partition("t", 0)
    for _ in range(300):
        state, letters, reread = JobState("job", "g", Origin(), {source: 0}), [], set()
        for _ in range(12):
            position = state.positions[source]
            if generator.random() < 0.4:
                state = state.changed(Change(state.origin, (Event("reset", "", {source: generator.randrange(8)}),)))
                continue
            reread |= {index for index, letter in enumerate(letters) if letter.offset == position}
            state = state.completed(state.next_plan((Range(*source, position, position + 1),)))
            letters.append(DeadLetter("", *source, position, source_batch=state.last_batch))
        for index, letter in enumerate(letters):
            assert is_superseded(letter, state) == (index in reread or letter.offset >= state.positions[source])
