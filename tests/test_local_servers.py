"""The processes and ports that tests, the demo and the campaign run on."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import offsets
from offsets.testing import LocalKafka
from offsets.testing.forks import Fork
from offsets.testing.ports import free_port


def test_no_port_is_given_to_two_processes(tmp_path):
    def choose(line):
        line.send([free_port() for _ in range(80)])
        line.recv()

    with ExitStack() as stack:
        forks = [stack.enter_context(Fork(choose, tmp_path / "log")) for _ in range(8)]
        assert len({port for fork in forks for port in fork.line.recv()}) == 8 * 80


def test_the_system_gives_no_chosen_port_away_before_its_server_listens():
    chosen = {free_port() for _ in range(20)}
    for _ in range(5000):
        with socket.socket() as stranger:
            stranger.bind(("127.0.0.1", 0))
            assert stranger.getsockname()[1] not in chosen


def test_a_broker_that_cannot_start_says_why(tmp_path):
    broker = LocalKafka(tmp_path)
    host, port = broker.servers.split(":")
    with socket.create_server((host, int(port))), pytest.raises(offsets.OffsetsError, match="already in use"):
        broker.__enter__()


def test_exit_codes_hold_while_other_threads_start_processes(tmp_path):
    def code_of(number):
        with Fork(lambda _: sys.exit(number), tmp_path / "log") as job:
            while job.code is None:
                pass
            return job.code

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(code_of, range(40))) == list(range(40))
