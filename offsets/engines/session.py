"""Spark sessions that can read Kafka."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offsets.errors import ConfigError
from offsets.java import cache_directory, java_command

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_one_start_at_a_time = threading.Lock()
# An idle JVM would wake twenty times a second, only to update the counters that jstat reads.
_CALM_JVM = "-XX:PerfDataSamplingInterval=1000"


def connector_package() -> str:
    """The Maven coordinates of the Kafka connector for the installed Spark."""
    from pyspark.find_spark_home import _find_spark_home

    scala, version = next(Path(_find_spark_home(), "jars").glob("spark-sql_*.jar")).stem.split("_")[1].split("-", 1)
    return f"org.apache.spark:spark-sql-kafka-0-10_{scala}:{version}"


@contextmanager
def _downloading_alone(settings: Mapping[str, Any]) -> Iterator[None]:
    """Ivy has no lock, so two processes that first fetch the same packages at once both fail."""
    from filelock import FileLock

    wanted = str([settings.get(f"spark.jars.{name}") for name in ("packages", "ivy")])
    fetched = cache_directory() / f"fetched-{hashlib.sha256(wanted.encode()).hexdigest()[:12]}"
    with ExitStack() as turn:
        # A home that cannot be written, or a frozen neighbour, must not keep Spark from starting.
        with suppress(OSError):
            if not fetched.exists():
                fetched.parent.mkdir(parents=True, exist_ok=True)
                turn.enter_context(FileLock(fetched.with_name("ivy.lock"), timeout=600))
        yield
        with suppress(OSError):
            fetched.touch()


def spark_session(name: str, *, packages: Sequence[str] = (), config: Mapping[str, Any] | None = None) -> SparkSession:
    """A Spark session with the Kafka connector that matches the installed Spark.

    `packages` are more Maven coordinates. Under `spark-submit` the JVM is already running,
    so packages come from its `--packages` or `--jars`.
    """
    from pyspark.sql import SparkSession

    settings = {"spark.ui.showConsoleProgress": "false", **(config or {})}
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        java_command()
        wanted = [connector_package(), *packages, *filter(None, [settings.get("spark.jars.packages")])]
        settings["spark.jars.packages"] = ",".join(wanted)
        # Larger results would reach the driver through a copy in the block manager.
        settings.setdefault("spark.task.maxDirectResultSize", "100m")
        # By the environment, since a Spark setting would replace the Java options of spark-defaults.conf.
        if _CALM_JVM not in (options := os.environ.get("SPARK_SUBMIT_OPTS", "")):
            os.environ["SPARK_SUBMIT_OPTS"] = f"{_CALM_JVM} {options}"
    try:
        with _downloading_alone(settings):
            return SparkSession.builder.appName(name).config(map=settings).getOrCreate()
    except RuntimeError as error:
        raise ConfigError(
            f"Spark did not start ({error}). Its own message is above. Usually Java is too old or too new "
            "for this Spark, or Maven Central cannot be reached to fetch the Kafka connector."
        ) from None


def session_for(engine: object, job: str) -> SparkSession:
    """The session that the `engine` argument stands for, checked for what a stream needs."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException
    from pyspark.sql import SparkSession

    with _one_start_at_a_time:
        spark = SparkSession.getActiveSession() or spark_session(job) if engine == "spark" else engine
    if not isinstance(spark, SparkSession) or type(spark).__module__.startswith("pyspark.sql.connect"):
        raise ConfigError("engine must be 'spark', 'arrow' or a classic SparkSession; Spark Connect is not.")
    try:
        spark.readStream.format("kafka").option("subscribe", "x").option("kafka.bootstrap.servers", "x").load()
    except (PySparkException, Py4JError):
        raise ConfigError(
            "This Spark session has no Kafka connector. Create it with offsets.spark_session(), "
            f"or launch with `spark-submit --packages {connector_package()}`."
        ) from None
    use_this_python(spark)
    return spark


def use_this_python(spark: SparkSession) -> None:
    """Spark would take python3 from PATH, which need not have this package."""
    if is_local(spark) and "PYSPARK_PYTHON" not in os.environ:
        spark.sparkContext.pythonExec = sys.executable


def is_local(spark: SparkSession) -> bool:
    return bool(spark.sparkContext._jsc.sc().isLocal())
