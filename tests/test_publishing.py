"""A batch that has begun to publish is finished or explicitly abandoned."""

import random
import re
import shlex

import pytest

import offsets
from offsets.kafka.groups import Group
from offsets.model import Change, Coordinates, Event, Partition, Range, new_token
from offsets.stores import open_store
from offsets.testing import faults
from tests.support.world import assert_exactly_once, run_in_process

DRIVER = {"host": "test"}


def open_world_store(world):
    store = world.enter_context(open_store(world.store))
    store.check(create=True)
    return store


def plan_batch(world, lease):
    world.create_topic()
    state = lease.load()
    lease.apply(state, Change(state.origin, (Event("start", "Started.", {Partition(world.topic, 0): 0}),)))
    lease.plan(plan := lease.load().next_plan((Range(world.topic, 0, 0, 10),)))
    return plan


def test_the_next_run_reads_the_excluded_records(each_store, monkeypatch):
    monkeypatch.setattr("offsets.stores.group.records.CHUNK_BYTES", 50_000)
    store = open_world_store(each_store)
    lease = store.claim(each_store.job, DRIVER)
    plan = plan_batch(each_store, lease)
    assert lease.get_excluded_records(plan) is None
    sampled_offsets = random.Random(1).sample(range(10**7), 100_000)
    excluded = {Coordinates("t", offset % 3, offset): f"reason {offset % 4}" for offset in sampled_offsets}
    lease.mark_publishing(plan, excluded)
    next_lease = store.claim(each_store.job, DRIVER)
    assert next_lease.load().is_publishing
    assert next_lease.get_excluded_records(plan) == excluded
    next_lease.mark_publishing(plan)
    assert next_lease.get_excluded_records(plan) == {}
    assert len(next_lease._read_marks()) == 1


def test_a_fenced_run_does_not_overwrite_the_mark_of_a_newer_run(each_store, monkeypatch):
    store = open_world_store(each_store)
    old_lease = store.claim(each_store.job, DRIVER)
    plan = plan_batch(each_store, old_lease)
    excluded, write_mark = {Coordinates("t", 0, 1): "new"}, old_lease._write_mark

    def write_after_takeover(*arguments):
        store.claim(each_store.job, DRIVER).mark_publishing(plan, excluded)
        write_mark(*arguments)

    monkeypatch.setattr(old_lease, "_write_mark", write_after_takeover)
    with pytest.raises(offsets.FencedError):
        old_lease.mark_publishing(plan, {Coordinates("t", 0, 2): "old"})
    assert store.claim(each_store.job, DRIVER).get_excluded_records(plan) == excluded


@pytest.mark.parametrize("is_old_format", [False, True])
def test_a_mark_does_not_apply_to_a_later_batch_of_the_same_number(each_store, is_old_format):
    store = open_world_store(each_store)
    lease = store.claim(each_store.job, DRIVER)
    plan = plan_batch(each_store, lease)
    if is_old_format:
        store.post(each_store.job, publishing=plan.number)
    else:
        lease.mark_publishing(plan)
    assert store.status(each_store.job).state.is_publishing
    state = lease.load()
    assert store.status(each_store.job).state.is_publishing
    assert lease.get_excluded_records(plan) == (None if is_old_format else {})
    lease.may_abandon_batch = True
    lease.apply(state, Change(state.origin, generation=new_token()))
    lease.plan(later_plan := lease.load().next_plan(plan.ranges))
    assert later_plan.number == plan.number
    assert not lease.load().is_publishing
    assert lease.get_excluded_records(later_plan) is None


def raise_interrupt():
    raise KeyboardInterrupt


def interrupt_after_publishing(world, handler, **options):
    with faults.at_step("published", raise_interrupt), pytest.raises(KeyboardInterrupt):
        world.run(handler, **options)


def recreate_topic(world, topic):
    world.delete_topic(topic)
    world.kafka.create_topic(topic, 1)


def assert_files_once(world, probes):
    assert_exactly_once(probes.read("files"), world.produced)
    assert world.jobs.verify(world.job) == {world.job: []}


@pytest.mark.parametrize("is_in_batch", [False, True])
def test_a_publishing_batch_is_finished_when_a_topic_was_recreated(both_stores, is_in_batch):
    world, probes, other_topic = both_stores, both_stores.probes("files"), both_stores.new_topic()
    topics = [world.topic, other_topic]
    world.produce(100)
    world.produce(5 * is_in_batch, topic=other_topic)
    interrupt_after_publishing(world, probes.handle, topics=topics)
    recreate_topic(world, other_topic)
    world.produce(7, topic=other_topic)
    with pytest.raises(offsets.DataLossError, match=r"recreated.*on_data_loss='skip'"):
        world.run(probes.handle, topics=topics)
    assert world.report()["last_batch"] == (0 if is_in_batch else 1)
    world.run(probes.handle, topics=topics, on_data_loss="skip")
    assert_files_once(world, probes)


@pytest.mark.parametrize("loss", ["expired", "deleted", "recreated"])
def test_a_publishing_batch_is_finished_when_all_its_records_are_gone(both_stores, loss, monkeypatch):
    monkeypatch.setattr("offsets.source._SECONDS_TO_DOUBT_ABSENCE", 0)
    world, probes = both_stores, both_stores.probes("files")
    world.produce(4)
    interrupt_after_publishing(world, probes.handle)
    world.expire(4) if loss == "expired" else world.delete_topic()
    if loss == "recreated":
        world.create_topic()
    if loss != "deleted":
        world.produce(6)
    world.run(probes.handle, topics=re.compile(world.topic), on_data_loss="skip")
    assert_files_once(world, probes)
    assert "[0, 4)" in world.history("data_loss")[0]["message"]
    assert not world.report()["unfinished_batch"]


def test_every_operator_action_on_a_publishing_batch_needs_force(each_store, tmp_path):
    world, probes, jobs = each_store, each_store.probes("files"), each_store.jobs
    world.produce(3)
    interrupt_after_publishing(world, probes.handle)
    (offsets_file := tmp_path / "offsets.csv").write_text(f"{world.topic},0,0\n")
    for action in (
        lambda: jobs.reset(world.job, to_current=True, all_topics=True, execute=True),
        lambda: jobs.import_(world.job, from_file=offsets_file, execute=True),
        lambda: jobs.delete(world.job, execute=True),
        lambda: jobs.skip(world.job, f"{world.topic}:0:1"),
        lambda: jobs.export(world.job),
        # A mark that was written between an operator's preview and its claim.
        lambda: open_world_store(world).claim(world.job, None).delete(),
    ):
        with pytest.raises(offsets.ConfigError, match=r"Batch 1 .* may already be in.*--force"):
            action()
    jobs.skip(world.job, f"{world.topic}:0:3")
    world.run(probes.handle)
    assert_files_once(world, probes)


def test_the_lease_refuses_a_new_generation_for_a_batch_marked_since_its_state_was_loaded(each_store):
    lease = open_world_store(each_store).claim(each_store.job, DRIVER)
    plan, state = plan_batch(each_store, lease), lease.load()
    lease.mark_publishing(plan)
    with pytest.raises(offsets.ConfigError, match="--force"):
        lease.apply(state, Change(state.origin, generation=new_token()))
    assert lease.load().pending == plan


def test_a_forced_reset_records_the_abandoned_batch(both_stores):
    world, probes = both_stores, both_stores.probes("files")
    world.produce(3)
    interrupt_after_publishing(world, probes.handle)
    world.jobs.reset(world.job, to_latest=True, all_topics=True, force=True, execute=True)
    world.produce(2)
    world.run(probes.handle)
    assert_files_once(world, probes)
    assert "Batch 1 was abandoned" in world.history("abandoned_batch")[0]["message"]


def test_a_forced_skip_still_finishes_the_batch(plain):
    probes = plain.probes("files", "append")
    plain.produce(3)
    interrupt_after_publishing(plain, probes.handle)
    assert run_in_process("skip", plain.job, f"{plain.topic}:0:1", "--force", "--store", plain.store).exit_code == 0
    plain.run(probes.handle)
    assert (probes.read("files"), probes.read("append")) == ([0, 1, 2], [0, 2])


@pytest.mark.parametrize(
    ("target_offset", "expected_ids"),
    [(3, [0, 1, 2, 3, 4, 5, 6, 7]), (7, [0, 1, 2, 3, 4, 7]), (1, [0, 1, 2, 3, 4, 1, 2, 3, 4, 5, 6, 7])],
)
def test_an_outside_reset_takes_effect_after_the_publishing_batch(grouped, target_offset, expected_ids):
    probes = grouped.probes("files")
    grouped.produce(2)
    grouped.run(probes.handle)
    grouped.produce(3)
    interrupt_after_publishing(grouped, probes.handle)
    grouped.produce(3)
    Group(grouped.cluster.settings, grouped.job).commit({Partition(grouped.topic, 0): target_offset})
    grouped.run(probes.handle)
    assert_exactly_once(probes.read("files"), expected_ids)


def test_the_advice_for_expired_group_offsets_repeats_no_publishing_batch(grouped):
    probes = grouped.probes("files")
    grouped.produce(3)
    interrupt_after_publishing(grouped, probes.handle)
    Group(grouped.cluster.settings, grouped.job).delete()
    grouped.produce(2)
    with pytest.raises(offsets.DataLossError, match="expired or were deleted") as caught:
        grouped.run(probes.handle)
    command = shlex.split(str(caught.value).rpartition("python -m offsets ")[2])
    assert run_in_process(*command, "--store", grouped.store).exit_code == 0
    grouped.run(probes.handle)
    assert_files_once(grouped, probes)
