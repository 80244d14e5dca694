"""Example counts, seeds and the servers' state that the examples of one test share."""

from contextlib import closing

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis.internal.conjecture import engine

import offsets
from tests.differential.column_types import POSTGRES_SETUP
from tests.differential.databases import Postgres, Sqlite
from tests.differential.readers import OutputTopic
from tests.differential.source_topic import SourceTopic

MAX_SHRINKING_SECONDS = 30
# With --all each test runs once for each seed, so that xdist can distribute its examples.
SEED_COUNT = 5


def pytest_generate_tests(metafunc):
    if "run_examples" in metafunc.fixturenames:
        seeds = range(SEED_COUNT if metafunc.config.getoption("--all") else 1)
        metafunc.parametrize("random_seed", seeds, ids="seed{}".format)


@pytest.fixture
def run_examples(request, random_seed, monkeypatch):
    """Calls `check` with `default_count` examples of `strategy`, or under --all with `full_count` over all seeds."""
    monkeypatch.setattr(engine, "MAX_SHRINKING_SECONDS", MAX_SHRINKING_SECONDS)
    # Hypothesis would follow each example with about five near copies, which is too costly at a job run for each.
    monkeypatch.setattr(engine.ConjectureRunner, "generate_mutations_from", lambda runner, data: None)

    def run(strategy, check, *, default_count, full_count):
        @seed(f"{request.node.originalname} {request.node.callspec.id}")
        @settings(
            max_examples=full_count // SEED_COUNT if request.config.getoption("--all") else default_count,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
        )
        @given(strategy)
        def check_example(example):
            check(example)

        check_example()

    return run


@pytest.fixture
def source_topic(kafka):
    return SourceTopic(kafka)


@pytest.fixture
def output_topic(kafka):
    with closing(OutputTopic(kafka)) as topic:
        yield topic


@pytest.fixture
def postgres_database(postgres_url):
    offsets.migrate(postgres_url)
    with closing(Postgres(postgres_url)) as database:
        database.execute(POSTGRES_SETUP)
        yield database


@pytest.fixture
def sqlite_database(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    offsets.migrate(url)
    with closing(Sqlite(url)) as database:
        yield database
