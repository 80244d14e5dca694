"""A Spark standalone cluster, and HDFS with YARN, on loopback."""

from __future__ import annotations

import getpass
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from offsets.java import java_command
from offsets.testing.jars import fetch_jars, spark_home
from offsets.testing.ports import free_port
from offsets.testing.processes import Child

_HADOOP = (
    *(f"org.apache.hadoop:hadoop-client-{part}:3.5.0" for part in ("minicluster", "api", "runtime")),
    "org.junit.jupiter:junit-jupiter-api:5.13.4",
    "org.slf4j:slf4j-reload4j:1.7.36",
    "org.bouncycastle:bcpkix-jdk18on:1.87",
)


def spark_environment() -> dict[str, str]:
    return {"SPARK_HOME": str(spark_home()), "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}


def descendants(pid: int, word: str) -> list[psutil.Process]:
    """The live processes below `pid` that have `word` among their arguments."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (word in process.cmdline())
    return found


class Standalone(NamedTuple):
    url: str
    workers: list[Child]

    @property
    def config(self) -> dict[str, str]:
        """For a session that gets one small executor on each worker."""
        return {"spark.master": self.url, "spark.executor.memory": "600m", "spark.driver.host": "127.0.0.1"}

    def executors(self) -> list[psutil.Process]:
        main_class = "org.apache.spark.executor.CoarseGrainedExecutorBackend"
        return [each for worker in self.workers for each in descendants(worker.process.pid, main_class)]


@contextmanager
def standalone_cluster(folder: Path) -> Iterator[Standalone]:
    """A master and two workers of one core each."""
    with ExitStack() as stack:

        def start(name: str, main_class: str, *arguments: object) -> Child:
            command = [spark_home() / "bin/spark-class", f"org.apache.spark.deploy.{main_class}", "--host", "127.0.0.1"]
            settings = {**spark_environment(), "SPARK_LOCAL_DIRS": str(folder)}
            return stack.enter_context(
                Child([*command, "--webui-port", 0, *arguments], folder / f"{name}.log", settings)
            )

        url = f"spark://127.0.0.1:{(port := free_port())}"
        master = start("master", "master.Master", "--port", port)
        master.wait_for_output("ALIVE")
        workers = [start(name, "worker.Worker", "-c", 1, "-m", "1g", "-d", folder / name, url) for name in ("a", "b")]
        master.wait_for(lambda: master.output.count("Registering worker") >= 2, "both workers")
        yield Standalone(url, workers)


class Hadoop(NamedTuple):
    hdfs: str
    webhdfs: str
    resource_manager: str
    # For HADOOP_CONF_DIR.
    conf: Path


@contextmanager
def hadoop_cluster(folder: Path) -> Iterator[Hadoop]:
    """It needs a JDK, since its launcher is run from source."""
    java = Path(java_command()).resolve()
    command = [java, "-cp", fetch_jars("Hadoop", *_HADOOP) / "*", Path(__file__).with_name("MiniHadoop.java")]
    with Child(command, folder / "hadoop.log", {"JAVA_HOME": str(java.parents[1])}, cwd=folder) as server:
        ready = server.wait_for(lambda: re.search(r"READY (\S+) (\S+) (\S+)\n", server.output), "HDFS and YARN")
        try:
            yield Hadoop(ready[1], ready[2].replace("//", f"//{getpass.getuser()}@"), ready[3], folder / "conf")
        finally:
            # Containers have sessions of their own.
            for container in psutil.Process(server.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    container.kill()
