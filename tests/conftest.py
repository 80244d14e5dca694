"""One broker, one Postgres and one Spark session serve the whole suite; each test has its own topic and database."""

import os
import time
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

import offsets
from offsets.testing import LocalKafka, LocalPostgres, Proxy
from offsets.testing.clusters import hadoop_cluster
from offsets.testing.jars import SHORT_LIVED_JVMS
from offsets.testing.redis import LocalRedis
from tests.support.retries import record_retries
from tests.support.secure import SecureListeners
from tests.support.world import World, unique

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Process, Spark and database each sit in a zone of their own, in every test.
os.environ["TZ"] = "America/St_Johns"
time.tzset()
SPARK_ZONE, DATABASE_ZONE = "Asia/Kathmandu", "Pacific/Auckland"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ.update(SHORT_LIVED_JVMS)
os.environ.pop("OFFSETS_STORE", None)
os.environ.pop("OFFSETS_STORE_FILE", None)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run clusters and long campaigns")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(autouse=True)
def fail_on_unexpected_retry(request):
    with record_retries() as messages:
        yield
    if messages and not request.node.get_closest_marker("causes_retries"):
        summary = "offsets retried, but the test is not marked causes_retries:"
        pytest.fail("\n".join([summary, *dict.fromkeys(messages)]), pytrace=False)


@pytest.fixture(scope="session")
def secure(tmp_path_factory):
    return SecureListeners(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def kafka(tmp_path_factory, secure):
    quick = {
        # Tests stamp records with old times.
        "log.retention.ms": -1,
        "log.cleaner.backoff.ms": 200,
        "log.cleaner.dedupe.buffer.size": 8 << 20,
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    }
    acls = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    folder = tmp_path_factory.mktemp("kafka")
    with LocalKafka(folder, listeners=secure.listeners, settings=secure.settings | quick | acls) as broker:
        secure.add_scram_user(broker)
        broker.wait_for_coordinators()
        yield broker


@pytest.fixture(scope="session")
def second_broker(tmp_path_factory):
    with LocalKafka(tmp_path_factory.mktemp("other-kafka")) as broker:
        yield broker


@pytest.fixture
def other_kafka(second_broker):
    """A second cluster. A test may kill it, and must then start it again."""
    second_broker.wait_for_coordinators()
    return second_broker


@pytest.fixture(scope="session")
def postgres():
    with LocalPostgres(timezone=DATABASE_ZONE, datestyle="ISO,DMY", max_connections=200, fsync="off") as server:
        yield server


@pytest.fixture(scope="session")
def spark():
    config = {
        "spark.master": "local[2]",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.session.timeZone": SPARK_ZONE,
    }
    return offsets.spark_session("tests", config=config)


@pytest.fixture(params=["arrow", "spark", "connector"])
def engine(request):
    """On Spark the driver reads; "connector" has the executors read, as on a cluster."""
    if request.param != "arrow":
        request.getfixturevalue("spark")
    return request.param


@pytest.fixture
def postgres_url(postgres):
    return postgres.create_database(unique("db"))


@pytest.fixture(params=["postgres", "sqlite"])
def database_url(request, tmp_path):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else f"sqlite:///{tmp_path}/a.db"


@pytest.fixture
def make_world(kafka, tmp_path):
    with ExitStack() as stack:

        def make(url, engine="arrow", broker=kafka, migrate=True):
            return stack.enter_context(World(broker, url, engine, tmp_path, migrate))

        yield make


@pytest.fixture
def world(make_world, postgres_url, engine):
    """Postgres, on every engine."""
    return make_world(postgres_url, engine)


@pytest.fixture
def plain(make_world, postgres_url):
    """Postgres and Arrow, for what no engine has a part in."""
    return make_world(postgres_url)


@pytest.fixture
def either(make_world, database_url):
    """Arrow, on each database."""
    return make_world(database_url)


@pytest.fixture
def on_store(make_world, request, tmp_path):
    """Makes a world on "postgres", "sqlite" or "group"."""

    def make(store, engine="arrow", migrate=True):
        if engine != "arrow":
            request.getfixturevalue("spark")
        url = (
            request.getfixturevalue("postgres_url") if store == "postgres" else f"sqlite:///{tmp_path}/{unique('a')}.db"
        )
        world = make_world(url, engine, migrate=migrate)
        if store == "group":
            world.store = f"kafka://{world.kafka.servers}/{world.job}"
        return world

    return make


@pytest.fixture(params=["postgres", "sqlite", "group"])
def each_store(on_store, request):
    return on_store(request.param)


@pytest.fixture(params=["postgres", "group"])
def both_stores(on_store, request):
    return on_store(request.param)


@pytest.fixture
def grouped(on_store):
    return on_store("group")


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with LocalRedis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def hadoop(tmp_path_factory):
    with hadoop_cluster(tmp_path_factory.mktemp("hadoop")) as cluster:
        yield cluster


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as running:
        yield running
