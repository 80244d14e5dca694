"""A retry that a test did not declare fails it."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import offsets
from offsets.patience import patiently
from offsets.testing import faults
from offsets.testing.forks import Fork
from offsets.testing.processes import Child
from tests.support.retries import record_retries
from tests.support.world import ROOT

pytestmark = pytest.mark.causes_retries


def fail_twice(_=None):
    operation = Mock(side_effect=[offsets.UnavailableError("Busy.")] * 2 + [None], __qualname__="operation")
    patiently(60)(operation)()


def retry_in_thread(_):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fail_twice).result()


def retry_in_fork(log):
    with Fork(fail_twice, log) as process:
        assert process.wait() == 0


def retry_in_child(log):
    with Child([sys.executable, "-c", f"import {__name__} as tests; tests.fail_twice()"], log, cwd=ROOT) as process:
        assert process.wait() == 0


@pytest.mark.parametrize("retry", [retry_in_thread, retry_in_fork, retry_in_child])
def test_a_retried_call_is_recorded(retry, tmp_path):
    with record_retries() as messages:
        retry(tmp_path / "process.log")
    assert set(messages) == {"Call operation will try again. Busy."}


def test_a_retry_of_a_run_is_recorded(plain):
    plain.produce(1)
    with record_retries() as messages, faults.at_step("handled", Mock(side_effect=offsets.UnavailableError("Busy."))):
        plain.run()
    assert messages == [f"Job {plain.job} will try again. Busy."]


def test_only_an_undeclared_retry_fails_the_test(tmp_path):
    (module := tmp_path / "test_sample.py").write_text(
        f"import pytest\nfrom {__name__} import fail_twice\n"
        "def test_undeclared(): fail_twice()\n"
        "@pytest.mark.causes_retries\ndef test_declared(): fail_twice()\n"
    )
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "tests.conftest", module]
    with Child(command, tmp_path / "pytest.log", cwd=ROOT) as session:
        assert session.wait() == pytest.ExitCode.TESTS_FAILED
    assert "ERROR at teardown of test_undeclared" in session.output
    assert "2 passed, 1 error" in session.output
