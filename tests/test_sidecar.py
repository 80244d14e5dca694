"""A second process helps to decode a large backlog. Whatever becomes of it, the rows are the same."""

import json
import signal
import subprocess
import sys

import psutil
import pyarrow as pa
import pytest

from offsets import sidecar
from offsets.decoding import JsonDecoder
from offsets.kafka import intake
from offsets.sidecar import Sidecar
from offsets.testing.processes import has_ended, wait_until
from tests.support.job import load

IDS = pa.schema([("id", pa.int64())])


class Watched(Sidecar):
    """Up from the start, so that a short backlog meets it."""

    def __init__(self, decode):
        before = set(psutil.Process().children())
        super().__init__(decode)
        [self.process] = set(psutil.Process().children()) - before
        assert self._connection.poll(60)
        self.taken = 0

    def offer(self, decode, values):
        self.taken += (accepted := super().offer(decode, values))
        return accepted


@pytest.fixture(scope="module")
def helper():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sidecar, "_SOCKET_BYTES", 100_000)
        started = Watched(JsonDecoder(IDS).ahead)
    yield started
    started.close()


@pytest.fixture
def sidecars(monkeypatch):
    """Those that jobs start."""
    started = []
    monkeypatch.setattr(intake, "Sidecar", lambda decode: started.append(Watched(decode)) or started[-1])
    monkeypatch.setattr(pa, "cpu_count", lambda: 2)
    monkeypatch.setattr("offsets.kafka.reader._RECORDS_PER_PULL", 100)
    monkeypatch.setattr("offsets.engines.arrow.BATCH_BYTES", 200_000)
    return started


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pa.string(), "é", 1),
        (pa.timestamp("us", "UTC"), "2024-05-01T14:00:00+02:00", "soon"),
        (pa.decimal128(5, 2), "1.5", "1.234"),
        (pa.struct([("raw", pa.json_()), pa.field("x", pa.int8(), False)]), {"raw": [1], "x": 1}, {}),
        (pa.map_(pa.field("k", pa.int32(), False), pa.field("v", pa.int8(), False)), {"1": 2}, {"1": None}),
        (pa.list_(pa.field("x", pa.int8(), False), 2), [1, 2], [1, None]),
    ],
    ids=str,
)
def test_its_columns_and_verdicts_are_the_jobs_own(helper, kind, good, bad):
    decode = JsonDecoder(pa.schema([("v", kind)])).ahead
    fine, faulty = ([json.dumps({"v": each}).encode(), None, b"{}"] for each in (good, bad))
    assert helper.offer(decode, fine)
    assert helper.offer(decode, faulty)
    theirs, ours = helper.answer(), decode(fine)
    assert theirs == ours != {}
    assert len(pa.Table.from_batches([pa.record_batch(theirs), pa.record_batch(ours)])) == 2 * len(fine)
    assert helper.answer() == decode(faulty) == {}


def test_answers_larger_than_the_socket_block_nobody_and_keep_their_order(helper):
    decode = JsonDecoder(pa.schema([(f"n{index}", pa.int64()) for index in range(100)])).ahead
    requests = [[b'{"n0": %d}' % number] * 3000 for number in range(12)]
    taken = [values for values in requests if helper.offer(decode, values)]
    assert 1 < len(taken) < len(requests)
    assert [helper.answer() for _ in taken] == [decode(values) for values in taken]


def test_it_outlasts_a_signal_to_the_whole_job(helper):
    decode = JsonDecoder(IDS).ahead
    for number in signal.SIGINT, signal.SIGTERM:
        helper.process.send_signal(number)
    assert helper.offer(decode, [b"{}"])
    assert helper.answer() == decode([b"{}"])


def test_it_does_not_outlive_a_killed_job():
    script = "import offsets.sidecar as module; held = module.Sidecar(dict); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        [orphan] = psutil.Process(job.pid).children()
        job.kill()
    wait_until(lambda: has_ended(orphan), "the sidecar to end")


@pytest.mark.parametrize("fault", [None, signal.SIGKILL, signal.SIGSTOP], ids=["sound", "killed", "frozen"])
def test_a_backlog_lands_once(plain, sidecars, monkeypatch, caplog, fault):
    monkeypatch.setattr(sidecar, "_STALL_SECONDS", 1 if fault == signal.SIGSTOP else 60)
    plain.create_topic(3)
    plain.produce(30_000)
    faults = [fault] if fault else []

    def handler(batch):
        load(batch)
        if faults and sidecars and sidecars[0].taken:
            sidecars[0].process.send_signal(faults.pop())

    plain.run(handler)
    plain.assert_exactly_once()
    assert sidecars[0].taken
    assert ("died or hung" in caplog.text) == bool(fault)
    assert not any(each.process.is_running() for each in sidecars)


def test_bad_values_that_it_finds_become_whole_dead_letters(plain, sidecars):
    plain.create_topic()
    for _ in range(3):
        plain.produce(8000)
        plain.send([b"{"])
    plain.run(lambda batch: batch.append(batch.json(IDS, on_error="dead_letter"), "sink"))
    plain.assert_exactly_once()
    assert sidecars[0].taken
    assert [each["value"] for each in plain.jobs.dead_letters(plain.job)] == [b"{"] * 3


def test_it_ends_once_the_job_has_caught_up(plain, sidecars):
    plain.create_topic()
    plain.produce(20_000)
    running = []
    plain.run(lambda batch: (load(batch), running.append(any(each.process.is_running() for each in sidecars))))
    assert (any(running), running[-1]) == (True, False)


def test_a_small_backlog_starts_none(plain, sidecars):
    plain.produce(3000)
    assert plain.run(load).batches > 1
    assert not sidecars


def test_one_that_cannot_be_launched_takes_no_work(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    assert not Sidecar(dict).offer(dict, [])
    assert "FileNotFoundError" in caplog.text
