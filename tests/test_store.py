"""One suite for every store."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import offsets
from offsets.kafka.cluster import Cluster
from offsets.model import Change, Event, Origin, Outcome, Partition, Range, new_token
from offsets.patience import patiently
from offsets.planning import ledger_faults
from offsets.stores import open_store

A, B = Partition("t", 0), Partition("t", 1)
DRIVER = {"host": "here", "pid": 1}
START = Change(Origin("b:1", None, {"t": "id"}, ("t",)), (Event("start", "Started.", {A: 0, B: 2**40}),))


@pytest.fixture
def store(each_store):
    with open_store(each_store.store) as opened:
        opened.migrate()
        opened.check()
        yield opened


def started(store, job="job"):
    lease = store.claim(job, DRIVER)
    lease.apply(lease.load(), START)
    return lease


def planned(lease, end):
    state = lease.load()
    plan = state.next_plan((Range(*A, state.positions[A], end),))
    lease.plan(plan)
    return plan


def complete(lease, plan):
    with closing(lease.begin(plan)) as transaction:
        transaction.complete(Outcome(3))


def test_positions_move_only_when_the_batch_completes(store):
    lease = started(store)
    plan = planned(lease, 5)
    assert (lease.load().positions, lease.load().pending) == ({A: 0, B: 2**40}, plan)
    complete(lease, plan)
    state = store.status("job").state
    assert (state.positions, state.pending, state.last_batch, state.origin) == ({A: 5, B: 2**40}, None, 1, START.origin)
    with store.history("job") as past:
        assert [(row.number, row.ranges, row.records) for row in past.batches] == [(1, plan.ranges, 3)]


def test_a_batch_completes_once(store):
    lease = started(store)
    complete(lease, plan := planned(lease, 5))
    with pytest.raises(offsets.OffsetsError):
        complete(lease, plan)


def test_a_claim_fences_every_write_and_inherits_the_plan(store):
    old = started(store)
    plan, state = planned(old, 5), old.load()
    new = store.claim("job", DRIVER)
    for write in (
        old.load,
        old.heartbeat,
        lambda: old.apply(state, START),
        lambda: old.plan(plan),
        lambda: complete(old, plan),
    ):
        with pytest.raises(offsets.FencedError):
            write()
    old.end(False, "fenced")
    assert (new.number, new.load().pending, store.status("job").phase) == (2, plan, "running")


def test_a_new_generation_drops_the_plan(store):
    lease = started(store)
    old = planned(lease, 5)
    lease.apply(lease.load(), Change(START.origin, generation="new"))
    assert lease.load().pending is None
    assert planned(lease, 5).id != old.id


@pytest.mark.parametrize("each_store", ["postgres", "sqlite"], indirect=True)
def test_jobs_are_apart_and_their_names_are_text(store):
    names = ["a", "A", "a'; DROP TABLE offsets_jobs --%s :x é/.."]
    leases = [started(store, name) for name in names]
    for end, lease in enumerate(leases, 1):
        complete(lease, planned(lease, end))
    assert {each.state.job: each.state.positions[A] for each in store.statuses()} == dict(
        zip(names, (1, 2, 3), strict=True)
    )


@pytest.mark.causes_retries
def test_of_claims_at_once_one_holds(store):
    def claim(_):
        with suppress(offsets.UnavailableError, offsets.FencedError):
            return store.claim("job", DRIVER)

    with ThreadPoolExecutor(4) as pool:
        leases = [lease for lease in pool.map(claim, range(4)) if lease]
    holding = []
    for lease in leases:
        with suppress(offsets.FencedError):
            # A rival may have ended the connection just as its claim committed.
            holding.append(patiently(5)(lease.load)())
    assert len(holding) == 1


def test_a_conditional_claim_loses_to_one_that_came_between(store):
    first = store.claim("job", DRIVER, after_run=0)
    with pytest.raises(offsets.FencedError, match="already running"):
        store.claim("job", DRIVER, after_run=0)
    assert first.load().job == "job"


def test_a_silent_run_counts_as_crashed(store, monkeypatch):
    started(store).heartbeat()
    monkeypatch.setattr("offsets.model.SILENCE_SECONDS", 0.5)
    assert store.last_run_once_idle("job") == 1
    assert store.status("job").phase == "crashed"


class Model(RuleBasedStateMachine):
    """A store against a few variables. Every lease ever given stays in play."""

    def __init__(self, store):
        super().__init__()
        self.store, self.leases = store, [started(store)]
        self.position, self.batches, self.pending = 0, 0, None

    @rule()
    def claim(self):
        self.leases.append(self.store.claim("job", DRIVER))

    @precondition(lambda self: not self.pending)
    @rule(size=st.integers(1, 2**40))
    def plan(self, size):
        self.pending = planned(self.leases[-1], self.position + size)

    @precondition(lambda self: self.pending)
    @rule()
    def complete(self):
        complete(self.leases[-1], self.pending)
        self.position, self.batches, self.pending = self.pending.ranges[0].end, self.batches + 1, None

    @precondition(lambda self: self.pending and len(self.leases) > 1)
    @rule(data=st.data())
    def a_stale_run_tries(self, data):
        with pytest.raises(offsets.OffsetsError):
            complete(data.draw(st.sampled_from(self.leases[:-1])), self.pending)

    @rule(to=st.integers(0, 2**40))
    def move(self, to):
        lease = self.leases[-1]
        lease.apply(lease.load(), Change(START.origin, (Event("reset", "Moved.", {A: to}),), new_token()))
        self.position, self.pending = to, None

    @invariant()
    def agrees(self):
        state = self.leases[-1].load()
        assert (state.positions[A], state.last_batch, state.pending) == (self.position, self.batches, self.pending)

    def teardown(self):
        with self.store.history("job") as past:
            assert list(ledger_faults(past)) == []


def test_against_a_model(each_store):
    def fresh():
        if each_store.store.startswith("kafka"):
            store = each_store.enter_context(open_store(each_store.store + new_token()))
        else:
            store = each_store.enter_context(open_store(each_store.store))
            store.check()
            store.claim("job", None).delete()
        store.check(create=True)
        return Model(store)

    run_state_machine_as_test(
        fresh, settings=settings(max_examples=3 if each_store.store != each_store.url else 15, stateful_step_count=20)
    )


@pytest.fixture
def uncommitted(grouped):
    """A group store whose batch is written but not yet visible, as just after Kafka has confirmed it."""
    grouped.create_topic(1)
    source = Partition(grouped.topic, 0)
    with open_store(grouped.store) as store, ExitStack() as transaction:
        store.migrate()
        lease = store.claim("job", DRIVER)
        lease.apply(lease.load(), Change(Origin("b:1"), (Event("start", "Started.", {source: 0}),)))
        plan = lease.load().next_plan((Range(*source, 0, 5),))
        lease.plan(plan)
        store._place.cluster.ensure_topic(letters := store._place.dead_letter_topic, 1, {})
        transaction.enter_context(lease._transactor.transaction())
        lease._transactor.send_json(letters, 0, "job", {})
        lease._record(START.events, 1)
        lease._finish(replace(lease._stored, state=lease._stored.state.completed(plan)), {source: 5})
        yield store, source, transaction.close


@pytest.fixture
def about_to_show(uncommitted, monkeypatch):
    """The commit shows just after a reader's first look."""
    store, source, commit = uncommitted
    monkeypatch.setattr("offsets.kafka.cluster.SETTLING_SECONDS", 60)
    monkeypatch.setattr("offsets.kafka.groups.SETTLING_SECONDS", 60)
    ends = Cluster.ends

    def commit_after_a_look(cluster, partitions, stable=True):
        found = ends(cluster, partitions, stable)
        if stable:
            commit()
        return found

    monkeypatch.setattr(Cluster, "ends", commit_after_a_look)
    return store, source


def test_a_status_includes_a_commit_that_is_about_to_show(about_to_show):
    store, source = about_to_show
    state = store.status("job").state
    assert (state.positions, state.pending, state.last_batch) == ({source: 5}, None, 1)


def test_dead_letters_include_a_commit_that_is_about_to_show(about_to_show):
    store, _ = about_to_show
    assert store.dead_letter_span("job").size > 0


def test_a_groups_offsets_include_a_commit_that_is_about_to_show(uncommitted, monkeypatch):
    store, source, commit = uncommitted
    monkeypatch.setattr("offsets.kafka.groups.SETTLING_SECONDS", 60)
    with ThreadPoolExecutor(1) as reader:
        found = reader.submit(store._place.group.offsets, [source])
        assert not wait([found], timeout=1).done
        commit()
        assert found.result() == {source: 5}


def test_status_and_history_do_not_wait_for_a_transaction_that_stays_open(uncommitted):
    store, source, _ = uncommitted
    state = store.status("job").state
    assert (state.positions, state.pending.number, state.last_batch) == ({source: 0}, 1, 0)
    with store.history("job") as past:
        assert [event.positions for event in past.events] == [{source: 0}]


def test_a_broken_invariant_is_a_store_error(store):
    lease = started(store)
    complete(lease, first_plan := planned(lease, 5))
    complete(lease, planned(lease, 9))
    with pytest.raises(offsets.StoreError, match="verify"):
        complete(lease, first_plan)


@pytest.mark.parametrize("each_store", ["postgres", "sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("statement", "error_type"),
    [
        ("UPDATE offsets_positions SET next_offset = 1", offsets.StoreError),
        ("DELETE FROM offsets_batches WHERE number = 2", offsets.UnavailableError),
        ("UPDATE offsets_jobs SET last_batch = 0", offsets.UnavailableError),
    ],
)
def test_only_lost_writes_count_as_a_failover(each_store, store, statement, error_type):
    lease = started(store)
    complete(lease, planned(lease, 5))
    plan = planned(lease, 9)
    each_store.sql(statement)
    with pytest.raises(error_type):
        complete(lease, plan)


def insert_key_versions(world, *rows):
    for bucket, (job, year) in enumerate(rows):
        world.sql(f"INSERT INTO offsets_key_versions VALUES ('s', {bucket}, '{job}', '', '{year}-01-01 00:00:00')")


def read_buckets(world):
    return [bucket for (bucket,) in world.sql("SELECT bucket FROM offsets_key_versions ORDER BY 1")]


@pytest.mark.parametrize("each_store", ["postgres", "sqlite"], indirect=True)
def test_key_versions_are_pruned_and_deleted_with_their_job(each_store, store):
    insert_key_versions(each_store, ("job", 2000), ("job", 2999), ("other", 2000))
    started(store, "job.dead-letters").prune(timedelta(days=7))
    assert read_buckets(each_store) == [1, 2]
    started(store).delete()
    assert read_buckets(each_store) == [2]


@pytest.mark.parametrize("each_store", ["postgres"], indirect=True)
def test_pruning_skips_key_versions_that_another_batch_has_locked(each_store, store):
    insert_key_versions(each_store, ("job", 2000), ("job", 2000))
    with each_store.database.begin() as connection:
        connection.exec_driver_sql("UPDATE offsets_key_versions SET job = 'other' WHERE bucket = 0")
        started(store).prune(timedelta(days=7))
    assert read_buckets(each_store) == [0]
