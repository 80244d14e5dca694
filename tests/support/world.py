"""One test's topic, database and job, and the checker that judges them."""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

import psutil
from click.testing import CliRunner
from confluent_kafka import TopicPartition
from confluent_kafka.cimpl import NewPartitions
from sqlalchemy import NullPool, create_engine, make_url

import offsets
from offsets.cli import app
from offsets.engines.session import connector_package
from offsets.kafka.cluster import Cluster
from offsets.kafka.journal import Journal
from offsets.kafka.settings import KafkaSettings
from offsets.model import new_token
from offsets.testing import faults
from offsets.testing.clusters import spark_environment
from offsets.testing.forks import Fork
from offsets.testing.jars import spark_home
from offsets.testing.probes import Probes, record
from offsets.testing.processes import Child, wait_until
from tests.support.job import load
from tests.support.retries import forward_retries

ROOT = Path(__file__).parents[2]
JOB_SCRIPT = Path(__file__).with_name("job.py")


def unique(prefix):
    return f"{prefix}_{new_token()[:8]}"


def order(number):
    return json.dumps({"id": number}).encode()


def run_in_process(*arguments):
    """The command line without the cost of a new interpreter. An error of ours is raised."""
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)


def rows_of(frame, *columns):
    """Any engine's frame as a list of tuples."""
    rows = frame.to_pylist() if hasattr(frame, "to_pylist") else [row.asDict(True) for row in frame.collect()]
    return [tuple(row[name] for name in columns) for row in rows]


def through(url, port):
    return make_url(url).set(port=port).render_as_string(hide_password=False)


def engine_for(url, **options):
    return create_engine(url.replace("postgresql:", "postgresql+psycopg:"), **options)


def cli(*arguments, **options):
    command = [sys.executable, "-m", "offsets", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    forward_retries(result.stderr)
    assert "Traceback" not in result.stderr
    return result


def assert_exactly_once(landed, produced):
    lost, extra = Counter(produced) - Counter(landed), Counter(landed) - Counter(produced)
    assert not lost, f"lost: {sorted(lost)}"
    assert not extra, f"repeated or never committed: {sorted(extra)}"


class World(ExitStack):
    def __init__(self, kafka, url, engine, folder, migrate=True):
        super().__init__()
        self.kafka, self.url, self.engine, self.folder = kafka, url, engine, folder
        self.store = url
        self.topic, self.job = unique("topic"), unique("job")
        self.partitions, self.produced, self._next_id = 0, [], 0
        self.database = engine_for(url, poolclass=NullPool)
        if migrate:
            offsets.migrate(url)
        self.sql("CREATE TABLE IF NOT EXISTS sink (id bigint)")

    @property
    def jobs(self):
        return offsets.Jobs(self.store)

    def sql(self, statement):
        with self.database.begin() as connection:
            result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
            return [tuple(row) for row in result] if result.returns_rows else None

    def create_topic(self, partitions=1, config=None):
        self.kafka.create_topic(self.topic, partitions, config)
        self.partitions = partitions

    def add_partitions(self, total):
        self.kafka.admin.create_partitions([NewPartitions(self.topic, total)])[self.topic].result()
        self.kafka.wait_for_leaders(self.topic, total)
        self.partitions = total

    def delete_topic(self, topic=None):
        self.kafka.admin.delete_topics([topic := topic or self.topic])[topic].result()
        wait_until(lambda: topic not in self.kafka.admin.list_topics(timeout=10).topics, "the topic to go")

    def expire(self, offset, partition=0):
        for request in self.kafka.admin.delete_records([TopicPartition(self.topic, partition, offset)]).values():
            request.result()

    def new_ids(self, count):
        self._next_id += count
        return list(range(self._next_id - count, self._next_id))

    def send(self, values, partitions=None, topic=None):
        if not self.partitions and not topic:
            self.create_topic()
        self.kafka.produce(topic or self.topic, values, partitions or range(self.partitions or 1))

    def produce(self, count, partitions=None, topic=None):
        ids = self.new_ids(count)
        self.send(map(record, ids), partitions, topic)
        self.produced += ids
        return ids

    @contextmanager
    def transaction(self, count, commit=True):
        """Open inside the block."""
        producer, ids = self.kafka.producer({"transactional.id": unique("writer")}), self.new_ids(count)
        producer.init_transactions(30)
        producer.begin_transaction()
        for number in ids:
            producer.produce(self.topic, order(number), partition=number % self.partitions)
        producer.flush()
        yield
        (producer.commit_transaction if commit else producer.abort_transaction)(30)
        self.produced += ids if commit else []
        wait_until(self._nothing_is_open, "the transaction's markers")

    def transact(self, count, commit=True):
        with self.transaction(count, commit):
            pass

    def _nothing_is_open(self):
        ends = self.cluster.observe([self.topic]).ends
        return ends == self.cluster.ends(ends, stable=False)

    def arguments(self, **overrides):
        return {
            "job": self.job,
            "kafka": self.kafka.servers,
            "topics": [self.topic],
            "store": self.store,
            "engine": "arrow" if self.engine == "arrow" else "spark",
            "reader_options": {"minPartitions": 1} if self.engine == "connector" else {},
            "interval": 0.05,
        } | overrides

    def stream(self, **overrides):
        return offsets.DirectStream(**self.arguments(**overrides))

    def run(self, handler=load, until="caught_up", **overrides):
        return self.stream(**overrides).run(handler, until=until)

    def start(self, handler=load, until=None, **overrides):
        """Run on a thread. The stream's `outcome` is a future."""
        stream = self.stream(**overrides)
        stream.outcome = self.in_background(stream.run, handler, until=until)
        self.callback(stream.stop)
        return stream

    def in_background(self, work, *arguments, **options):
        return self.enter_context(ThreadPoolExecutor(1)).submit(work, *arguments, **options)

    def has_started(self):
        with suppress(offsets.OffsetsError):
            return self.report()

    def wait_for_a_batch_in_flight(self):
        wait_until(lambda: self.has_started() and self.report()["unfinished_batch"], "a batch in flight")

    def launch(self, submit=False, stream=None, **script):
        """Run as a process."""
        launcher = [sys.executable]
        if submit:
            launcher = [spark_home() / "bin/spark-submit", "--packages", connector_package()]
        command = [*launcher, JOB_SCRIPT, json.dumps({"stream": self.arguments(**(stream or {})), **script})]
        settings = spark_environment() | {"SPARK_LOCAL_DIRS": str(self.folder)}
        return self.enter_context(Child(command, self.folder / f"{unique('job')}.log", settings))

    def launch_frozen(self, step, occurrence=1, **options):
        job = self.launch(fault=["freeze", step, occurrence], **options)
        job.wait_for(lambda: psutil.Process(job.process.pid).status() == psutil.STATUS_STOPPED, "the job to freeze")
        return job

    def fork(self, handler=load, fault=None, until=None, **overrides):
        """Run as a process that starts at once. `fault` holds the arguments of `at_step`."""
        arguments = self.arguments(**overrides)

        def work(_):
            with faults.at_step(*fault) if fault else nullcontext():
                offsets.DirectStream(**arguments).run(handler, until=until)

        return self.in_a_fork(work)

    def in_a_fork(self, work):
        return self.enter_context(Fork(work, self.folder / f"{unique('job')}.log"))

    @cached_property
    def cluster(self):
        return Cluster(KafkaSettings(self.kafka.servers))

    def high_watermark(self, topic):
        return sum(self.cluster.ends(self.cluster.describe([topic])[1], stable=False).values())

    def fork_frozen(self, handler, step, occurrence=1, **overrides):
        job = self.fork(handler, (step, faults.freeze, occurrence), **overrides)
        wait_until(lambda: job.code or psutil.Process(job.pid).status() == psutil.STATUS_STOPPED, "the job to freeze")
        assert job.code is None, job.output
        return job

    def probes(self, *sinks):
        """Destinations for the records of `produce`."""
        probes = Probes(unique("out"), sinks, self.kafka.servers, self.url, self.folder)
        probes.create()
        return probes

    def new_topic(self, partitions=1, config=None):
        self.kafka.create_topic(name := unique("other"), partitions, config)
        return name

    def messages(self, topic, partition=0, kafka=None):
        """As a read_committed consumer sees them."""
        with Journal(Cluster(KafkaSettings((kafka or self.kafka).servers)), topic, partition) as journal:
            return list(journal.messages(journal.end(settled=True)))

    def cli(self, command, *arguments, **options):
        return cli(command, self.job, *arguments, "--store", self.store, **options)

    def landed(self):
        return [number for (number,) in self.sql("SELECT id FROM sink")]

    def wait_for_rows(self):
        wait_until(lambda: len(self.landed()) >= len(self.produced), "every row")

    def report(self):
        return self.jobs.show(self.job)[0]

    def positions(self):
        return [each["offset"] for each in self.report()["partitions"]]

    def history(self, kind):
        return [entry for entry in self.jobs.history(self.job, 10_000) if entry["kind"] == kind]

    def assert_exactly_once(self):
        assert_exactly_once(self.landed(), self.produced)
        assert self.jobs.verify(self.job) == {self.job: []}
