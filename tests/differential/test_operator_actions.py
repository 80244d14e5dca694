"""After any interruption and operator action, each delivery of a record is in the outputs or is one dead letter."""

import json
import re
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from hypothesis import note
from hypothesis import strategies as st

import offsets
from offsets.testing import faults
from tests.differential.delivery_model import DeliveryModel, Observation, Record
from tests.differential.pipeline import EXTERNAL_OUTPUTS, TABLE_OUTPUTS, Pipeline, encode_record
from tests.differential.source_topic import PARTITION_COUNT, SourceTopic
from tests.differential.stores import GroupStore, PostgresStore, SqliteStore
from tests.differential.strategies import draw_chance
from tests.support.world import unique

RECORD_KINDS = ["valid"] * 4 + ["rejected"] * 3 + ["malformed", "oversized"]
RESET_TARGETS = [{"to_earliest": True}] * 2 + [{"shift_by": -2}, {"to_offset": 1}, {"to_current": True}]
RESET_TARGETS += [{"to_latest": True}]
RESTORE_ADVICE = re.compile(r"offsets reset (\S+) --from-file .* The end offsets are (\{.*\})")


class Interruption(BaseException):
    """Ends a run at a step of the protocol. No `except Exception` of the product can handle it."""


def raise_interruption():
    raise Interruption


@dataclass
class Example:
    outputs: list[str]
    # Each is the name of a method of `Operator`, followed by its arguments.
    actions: list[tuple]


@st.composite
def draw_interruption(draw, steps=faults.ALL_STEPS):
    return (draw(st.sampled_from(steps)), draw(st.sampled_from([1, 1, 2]))) if draw_chance(draw, 50) else None


@st.composite
def draw_run(draw, steps=faults.ALL_STEPS):
    records = st.tuples(st.sampled_from(RECORD_KINDS), st.integers(0, PARTITION_COUNT - 1))
    new_records = draw(st.lists(records, min_size=draw(st.integers(0, 4)), max_size=5))
    return "run_job", new_records, draw(st.sampled_from([None, 3, 2])), draw(draw_interruption(steps))


@st.composite
def draw_example(draw, has_database):
    outputs = draw(st.lists(st.sampled_from(EXTERNAL_OUTPUTS), min_size=not has_database, max_size=2, unique=True))
    if has_database:
        outputs += draw(st.lists(st.sampled_from(TABLE_OUTPUTS), min_size=not outputs, max_size=2, unique=True))
    strategies = {
        "run": draw_run(),
        "reset": st.tuples(st.just("reset_job"), st.sampled_from(RESET_TARGETS), st.booleans()),
        "skip": st.tuples(st.just("skip_record"), st.integers(0, 4)),
        "replay": st.tuples(st.just("replay_dead_letters"), draw_interruption(), st.booleans()),
        "fix": st.just(("fix_handler",)),
    }
    names = st.sampled_from(["run", "run", "reset", "reset", "skip", "replay", "replay", "fix"])
    writer_names = st.sampled_from(["run", "replay"])
    # A job has no positions before the step "read" of its first run.
    actions = [draw(draw_run(faults.ALL_STEPS[1:]))]
    actions += [draw(strategies[name]) for name in draw(st.lists(names, min_size=draw(st.integers(1, 3)), max_size=4))]
    if has_database and draw_chance(draw, 35):
        # The restore loses at least one run or replay.
        lost_actions = [draw(strategies[name]) for name in (*draw(st.lists(names, max_size=2)), draw(writer_names))]
        index = draw(st.integers(1, len(actions)))
        actions[index:index] = [("create_backup",), *lost_actions, ("restore_backup",)]
    return Example(outputs, actions)


class Operator:
    """Performs actions on one job, follows the advice of its errors, and checks the model after each action."""

    def __init__(self, kafka, store, pipeline):
        self.topic, self.store, self.pipeline = SourceTopic(kafka), store, pipeline
        self.job = self.topic.create_job(store.create_job_store())
        self.jobs = offsets.Jobs(self.job.store)
        self.model = DeliveryModel(pipeline.outputs, dict(self.topic.end_offsets))
        self.skipped_ids, self.is_restored, self.was_reset = set(), False, False
        self.observation = None

    def observe_state(self):
        ids = {(record.partition, record.offset): record.id for record in self.model.records}
        return Observation(
            self.job.get_positions(),
            {output: self.pipeline.count_records(output) for output in self.pipeline.outputs},
            Counter(ids[letter[:2]] for letter in self.job.list_live_dead_letters()),
        )

    def check_state(self):
        self.observation = self.observe_state()
        self.model.advance_positions(self.observation.positions)
        self.model.check_observation(self.observation)
        for record in self.model.records:
            if record.kind == "valid" and record.id not in self.skipped_ids:
                assert not self.observation.live_letter_counts[record.id], f"{record} is a dead letter."
            if record.kind == "malformed" or (record.kind == "rejected" and not self.pipeline.is_fixed):
                assert not any(counts[record.id] for counts in self.observation.copy_counts.values()), record

    def run_with_interruption(self, name, run, interruption):
        """Call `run` until it ends or is interrupted. `name` is "job" or "replay"."""
        with faults.at_step(interruption[0], raise_interruption, interruption[1]) if interruption else nullcontext():
            # Each error removes at least one record or one restored position from the way.
            for _ in range(len(self.model.records) + 2):
                try:
                    run()
                except Interruption:
                    self.model.state.interrupted.add(name)
                except (offsets.BadRecordError, offsets.DataLossError) as error:
                    note(f"The {name} raised: {error}")
                    self.check_state()
                    self.follow_advice(name, error)
                    continue
                else:
                    self.model.state.interrupted.discard(name)
                self.check_state()
                return
        pytest.fail(f"The {name} still fails after its errors' advice was followed.")

    def follow_advice(self, name, error):
        if isinstance(error, offsets.DataLossError):
            assert self.is_restored, error
            self.reset_after_restore(name, *RESTORE_ADVICE.search(str(error)).groups())
            return
        coordinates = error.partition, error.offset
        (record,) = (record for record in self.model.records if (record.partition, record.offset) == coordinates)
        assert record.kind == "oversized", error
        if name == "replay":
            self.fix_handler()
        else:
            self.jobs.skip(error.job, f"{error.topic}:{error.partition}:{error.offset}")

    def reset_after_restore(self, name, job_name, end_offsets):
        path = self.pipeline.directory / "offsets.json"
        path.write_text(end_offsets)
        before = self.observation
        self.jobs.reset(job_name, from_file=path, force=True, execute=True)
        self.observation = after = self.observe_state()
        if name == "replay":
            # Not checked: the advised reset of a replay passes over every letter in the published range, including
            # one that the lost replay had omitted or had made a dead letter again.
            self.model.state.interrupted.discard(name)
            self.model.restart_counts(before, after)
            return
        assert after.positions == {int(key): value for key, value in json.loads(end_offsets)[self.topic.name].items()}
        published_ids = set().union(*(after.copy_counts.get(output, ()) for output in EXTERNAL_OUTPUTS))
        # Without an earlier reset, the advised offsets separate the published records from the others.
        for record in () if self.was_reset else self.model.records:
            if record.kind == "valid" and record.id not in self.skipped_ids:
                assert (record.id in published_ids) == record.is_before(after.positions), record
        self.model.apply_reset(before, after)

    def run_job(self, new_records=(), max_offsets=None, interruption=None):
        for kind, partition in new_records:
            self.produce_record(kind, partition)
        handler = self.pipeline.handle_batch
        self.run_with_interruption("job", lambda: self.job.run_to_end(handler, max_offsets), interruption)

    def replay_dead_letters(self, interruption=None, with_fix=False):
        self.pipeline.is_fixed |= with_fix
        handler = self.pipeline.handle_batch
        self.run_with_interruption(
            "replay", lambda: self.job.create_stream().replay_dead_letters(handler), interruption
        )

    def fix_handler(self):
        self.pipeline.is_fixed = True

    def complete_interrupted_runs(self, error):
        """An action may be refused only while a batch is unfinished, and the advice is to run it."""
        note(f"The action was refused: {error}")
        assert self.model.state.interrupted, error
        if "replay" in self.model.state.interrupted:
            self.replay_dead_letters()
        if "job" in self.model.state.interrupted:
            self.run_job()

    def reset_job(self, target, force):
        try:
            self.jobs.reset(self.job.name, **target, all_topics=True, force=force, execute=True)
        except offsets.ConfigError as error:
            self.complete_interrupted_runs(error)
            self.jobs.reset(self.job.name, **target, all_topics=True, execute=True)
        before, self.observation = self.observation, self.observe_state()
        self.model.apply_reset(before, self.observation)
        self.was_reset = True

    def skip_record(self, index):
        """Skip an unread record, which is a new one if the job has read all."""
        unread = [record for record in self.model.records if not record.is_before(self.observation.positions)]
        record = unread[index % len(unread)] if unread else self.produce_record("valid", index % PARTITION_COUNT)
        try:
            self.jobs.skip(self.job.name, f"{self.topic.name}:{record.partition}:{record.offset}")
        except offsets.ConfigError as error:
            self.complete_interrupted_runs(error)
        else:
            self.skipped_ids.add(record.id)

    def produce_record(self, kind, partition):
        record_id = len(self.model.records)
        (coordinates,) = self.topic.produce_values([encode_record(record_id, kind)], [partition])
        self.model.records.append(Record(record_id, kind, *coordinates))
        return self.model.records[-1]

    def create_backup(self):
        self.store.create_backup()
        self.model.create_backup()

    def restore_backup(self):
        self.store.restore_backup()
        self.model.restore_backup(self.observation)
        self.is_restored = True
        self.check_state()

    def finish_processing(self):
        """With the fixed handler, only malformed records remain dead letters."""
        self.run_job()
        self.fix_handler()
        # What an interrupted replay had excluded waits for one more.
        for _ in range(1 + ("replay" in self.model.state.interrupted)):
            self.replay_dead_letters()
        assert self.observation.positions == self.topic.end_offsets
        assert {self.model.records[index].kind for index in self.observation.live_letter_counts} <= {"malformed"}
        assert self.jobs.verify(self.job.name) == {self.job.name: []}


@pytest.mark.parametrize("store_kind", ["postgres", "sqlite", "group"])
def test_each_delivery_is_in_the_outputs_or_one_dead_letter(
    request, kafka, output_topic, run_examples, tmp_path, store_kind
):
    store, default_count, full_count = {
        "postgres": lambda: (PostgresStore(request.getfixturevalue("postgres")), 6, 60),
        "sqlite": lambda: (SqliteStore(tmp_path), 10, 100),
        "group": lambda: (GroupStore(kafka), 2, 15),
    }[store_kind]()

    def check_example(example):
        operator = Operator(kafka, store, Pipeline(example.outputs, store, tmp_path / unique("outputs"), output_topic))
        for name, *arguments in example.actions:
            getattr(operator, name)(*arguments)
        operator.finish_processing()

    strategy = draw_example(has_database=store_kind != "group")
    run_examples(strategy, check_example, default_count=default_count, full_count=full_count)
