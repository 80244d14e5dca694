"""A signal finishes the batch in flight; the deadline ends the process."""

import signal

import psutil
import pytest

from offsets.gate.gate import DEADLINE_EXIT_CODE
from offsets.testing.processes import has_ended, name_of, wait_until
from tests.support.world import through

TERM, INT = signal.SIGTERM, signal.SIGINT


def held(world, hold="until_stopped", submit=False, **stream):
    world.produce(20)
    job = world.launch(submit, {"max_offsets": 10, **stream}, hold=hold)
    job.wait_for_output("holding")
    top = psutil.Process(job.process.pid)
    job.family = [top, *top.children(recursive=True)]
    job.jvm = next((each for each in job.family if name_of(each) == "java"), None)
    job.python = next(each for each in top.children() if name_of(each).startswith("python")) if submit else top
    return job


def assert_all_gone(job):
    wait_until(lambda: all(map(has_ended, job.family)), "every process to end")


def assert_drained(world, job, *reasons):
    assert job.wait() == 0, job.output
    assert "Traceback" not in job.output
    assert sorted(world.landed()) == list(range(10))
    last = world.stream().previous_run
    assert last.clean
    assert last.reason in reasons
    assert_all_gone(job)


def assert_next_run_completes(world):
    assert world.landed() == []
    world.run(engine="arrow")
    world.assert_exactly_once()


@pytest.fixture
def on_spark(make_world, postgres_url):
    return make_world(postgres_url, "spark")


@pytest.mark.parametrize("number", [TERM, INT])
def test_on_arrow(plain, number):
    job = held(plain)
    job.signal_group(number)
    assert_drained(plain, job, number.name)


@pytest.mark.parametrize(
    ("launcher", "target", "number"),
    [
        ("python", "python", TERM),
        pytest.param("python", "group", TERM, marks=pytest.mark.core),
        pytest.param("python", "group", INT, marks=pytest.mark.slow),
        pytest.param("spark-submit", "jvm", TERM, marks=pytest.mark.core),
        pytest.param("spark-submit", "jvm", INT, marks=pytest.mark.slow),
        ("spark-submit", "python", TERM),
        ("spark-submit", "group", TERM),
        pytest.param("spark-submit", "group", INT, marks=pytest.mark.slow),
    ],
)
def test_on_spark(on_spark, launcher, target, number):
    job = held(on_spark, submit=launcher == "spark-submit")
    job.signal_group(number) if target == "group" else getattr(job, target).send_signal(number)
    assert_drained(on_spark, job, number.name)


def test_repeated_signals_while_waiting_on_the_jvm(on_spark):
    job = held(on_spark, "jvm_briefly")
    for number in (INT, INT, TERM, TERM):
        job.python.send_signal(number)
    # Signals that are pending together arrive in any order.
    assert_drained(on_spark, job, "SIGINT", "SIGTERM")


@pytest.mark.parametrize("submit", [False, True])
def test_a_killed_jvm_ends_the_job_and_commits_nothing(on_spark, submit):
    job = held(on_spark, submit=submit)
    job.jvm.kill()
    assert job.wait() != 0
    assert_all_gone(job)
    assert "JVM has died" in on_spark.stream().previous_run.reason
    assert_next_run_completes(on_spark)


def test_the_deadline_holds_when_the_handler_hangs(plain):
    job = held(plain, "sleep", drain_timeout=0.5)
    job.process.terminate()
    assert job.wait() == DEADLINE_EXIT_CODE
    assert "did not finish within 0.5 s of SIGTERM" in plain.stream().previous_run.reason
    assert_next_run_completes(plain)


def test_the_deadline_holds_in_the_jvm(on_spark):
    job = held(on_spark, "jvm", drain_timeout=0.5)
    job.process.terminate()
    assert job.wait() == DEADLINE_EXIT_CODE
    assert_all_gone(job)
    assert_next_run_completes(on_spark)


def test_the_deadline_holds_in_c_code_that_keeps_the_interpreter(plain):
    job = held(plain, "c", drain_timeout=0.5)
    job.process.terminate()
    assert job.wait() != 0
    assert_next_run_completes(plain)


@pytest.mark.causes_retries
def test_the_deadline_holds_on_a_frozen_connection(plain, proxy):
    job = held(plain, drain_timeout=0.5, store=through(plain.url, proxy.port))
    proxy.freeze()
    job.process.terminate()
    assert job.wait() == DEADLINE_EXIT_CODE
    assert_next_run_completes(plain)


def test_the_programs_own_handlers_come_back(plain):
    plain.produce(1)
    before = signal.getsignal(TERM), signal.getsignal(INT)
    assert plain.run(lambda batch: signal.raise_signal(TERM), until=None).reason == "SIGTERM"
    assert (signal.getsignal(TERM), signal.getsignal(INT)) == before
