"""Who runs, and how each is installed and launched. Their programs and tuning are in `jobs/`."""

from __future__ import annotations

import compileall
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import offsets
from benchmarks.install import output_of, program, python_with, version_in
from offsets.engines.session import connector_package
from offsets.java import cache_directory, java_command
from offsets.testing.jars import fetch_jars

JOBS = Path(__file__).parent / "jobs"
FLINK_VERSION = "2.2.1"
DELTA_VERSION = "4.5.0"
# Pathway and Quix Streams have no wheels for a later one.
PEERS_PYTHON = "3.14"
JDBC_DRIVER = "org.postgresql:postgresql:42.7.15"


@dataclass(frozen=True)
class Program:
    """`command` takes one more argument: the path of a JSON file that describes the job."""

    command: tuple[object, ...]
    version: str


@dataclass(frozen=True)
class Contender:
    name: str
    install: Callable[[], Program]
    options: Mapping[str, Any] = field(default_factory=dict)
    extra_columns: tuple[str, ...] = ()

    def having(self, **options: Any) -> Contender:
        return replace(self, options={**self.options, **options})


@cache
def _offsets() -> Program:
    # As pip does for every peer; an editable install has no bytecode.
    compileall.compile_dir(Path(offsets.__file__).parent, quiet=1)
    return Program((sys.executable, JOBS / "offsets_job.py"), version_in(sys.executable, "kafka-offsets"))


@cache
def _fetch_spark_connector() -> None:
    """Spark downloads it at its first launch, which must not be a timed one."""
    output_of(sys.executable, "-c", "import offsets; offsets.spark_session('fetch').stop()")


def _offsets_on_spark() -> Program:
    _fetch_spark_connector()
    return _offsets()


@cache
def _spark_jdbc() -> Program:
    _fetch_spark_connector()
    driver = fetch_jars("pgjdbc", JDBC_DRIVER) / "*"
    command = sys.executable, JOBS / "spark_jdbc_job.py", connector_package(), driver
    return Program(command, version_in(sys.executable, "pyspark"))


@cache
def _spark_streaming() -> Program:
    version = version_in(sys.executable, "pyspark")
    delta = f"io.delta:delta-spark_{version.rpartition('.')[0]}_2.13:{DELTA_VERSION}"
    # A table on a path needs no catalog client.
    excluded = (
        "io.unitycatalog:unitycatalog-client,io.unitycatalog:unitycatalog-hadoop,io.delta:delta-kernel-unitycatalog"
    )
    session = f"offsets.spark_session('fetch', packages=['{delta}'], config={{'spark.jars.excludes': '{excluded}'}})"
    output_of(sys.executable, "-c", f"import offsets; {session}.stop()")
    command = sys.executable, JOBS / "spark_sinks_job.py", connector_package(), delta, excluded
    return Program(command, f"{version}, Delta {DELTA_VERSION}")


@cache
def _flink() -> Program:
    modules = "streaming-java", "clients", "connector-base", "json"
    jars = fetch_jars(
        "Flink",
        *(f"org.apache.flink:flink-{module}:{FLINK_VERSION}" for module in modules),
        "org.apache.flink:flink-connector-kafka:5.0.0-2.2",
        "org.apache.flink:flink-connector-jdbc-postgres:4.1.0-2.2",
        "org.slf4j:slf4j-simple:1.7.36",
        JDBC_DRIVER,
    )
    classes = cache_directory() / "flink-job"
    output_of(program("javac"), "-proc:none", "-cp", jars / "*", "-d", classes, JOBS / "FlinkJob.java")
    quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    return Program((java_command(), quiet, "-cp", f"{classes}:{jars / '*'}", "FlinkJob"), FLINK_VERSION)


@cache
def _pathway() -> Program:
    python = python_with("pathway", "pathway==0.33.*", "opentelemetry-sdk<1.40", interpreter=PEERS_PYTHON)
    return Program((python, JOBS / "pathway_job.py"), version_in(python, "pathway"))


@cache
def _quix() -> Program:
    python = python_with("quix", "quixstreams[postgresql]==3.28.*", interpreter=PEERS_PYTHON)
    return Program((python, JOBS / "quix_job.py"), version_in(python, "quixstreams"))


@cache
def _ceiling() -> Program:
    return Program((sys.executable, JOBS / "copy_job.py"), version_in(sys.executable, "psycopg"))


ARROW = Contender("offsets-arrow", _offsets, {"engine": "arrow"})
SPARK = Contender("offsets-spark", _offsets_on_spark, {"engine": "spark"})
# Any reader option makes the executors read through Spark's Kafka connector, as on a cluster.
SPARK_CONNECTOR = replace(SPARK.having(reader_options={"minPartitions": 1}), name="offsets-spark-connector")
FLINK = Contender("flink", _flink, {"interval": 1.0})
SPARK_JDBC = Contender("spark-jdbc", _spark_jdbc, {"max_offsets": 500_000})
SPARK_STREAMING = Contender("spark-streaming", _spark_streaming, {"max_offsets": 500_000})
# Pathway drains a backlog faster with short commits. Its sink adds two columns to a table with no key.
PATHWAY = Contender("pathway", _pathway, {"interval": 0.1}, extra_columns=("time int8", "diff int2"))
QUIX = Contender("quix", _quix, {"interval": 1.0})
CEILING = Contender("ceiling", _ceiling)

STREAMS = (ARROW, SPARK, SPARK_CONNECTOR, FLINK, SPARK_JDBC, PATHWAY, QUIX)
