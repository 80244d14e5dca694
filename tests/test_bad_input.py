"""Each error names the cause and the next step, and moves no position."""

import os
import subprocess
import sys
import traceback
from datetime import datetime
from functools import partial

import pytest

import offsets
from offsets.kafka.cluster import Cluster
from offsets.testing.ports import free_port
from tests.support.world import cli, through

GOOD = {"job": "j", "kafka": "127.0.0.1:1", "topics": ["t"], "store": "sqlite:///never.db"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"job": ""}, "name"),
        ({"job": "a\nb"}, "name"),
        ({"kafka": {}}, "bootstrap.servers"),
        ({"kafka": None}, "bootstrap.servers"),
        ({"kafka": {"bootstrap.servers": "b", "enable.auto.commit": True}}, "enable.auto.commit.*set it to false"),
        ({"kafka": {"bootstrap.servers": "b", "kafka.isolation.level": "read_uncommitted"}}, "read_committed"),
        ({"kafka": {"bootstrap.servers": "b", "key.deserializer": "x"}}, "key.deserializer"),
        ({"client_options": {"auto.offset.reset": "latest"}}, "auto.offset.reset"),
        ({"client_options": {"topic.auto.offset.reset": "latest"}}, "auto.offset.reset"),
        ({"client_options": {"bootstrap.servers": "elsewhere"}}, "bootstrap.servers"),
        ({"reader_options": {"FAILONDATALOSS": False}}, "set it to true"),
        ({"reader_options": {"startingOffsets": "latest"}}, "start="),
        ({"reader_options": {"kafka.isolation.level": "read_uncommitted"}}, "read_committed"),
        ({"topics": []}, "topics"),
        ({"topics": "a,b"}, "list of topic names"),
        ({"topics": ["orders.*"]}, "re.compile"),
        ({"store": None}, "OFFSETS_STORE"),
        ({"store": "offsets.db"}, "not a valid URL"),
        ({"store": "sqlite://"}, "plain file"),
        ({"store": "mysql://x/y"}, "psycopg"),
        ({"engine": "flink"}, "engine"),
        ({"start": datetime.fromisoformat("2024-01-01")}, "no time zone"),
        ({"start": "beginning"}, "'earliest'"),
        ({"start": {"t": {0: -1}}}, "zero or more"),
        ({"interval": -1}, "seconds"),
        ({"drain_timeout": float("nan")}, "seconds"),
        ({"max_offsets": 0}, "1 or more"),
        ({"on_data_loss": "ignore"}, "'skip'"),
        ({"if_running": "wait"}, "'take_over'"),
    ],
    ids=str,
)
def test_refused_at_construction(arguments, message):
    with pytest.raises(offsets.ConfigError, match=message):
        offsets.DirectStream(**GOOD | arguments)


def test_refused_at_launch(plain, monkeypatch):
    monkeypatch.setattr("offsets.stream.Cluster", partial(Cluster, timeout=1))
    plain.produce(1)
    for arguments, message in [
        ({"kafka": f"127.0.0.1:{free_port()}"}, "Connection refused.*brokers are up"),
        ({"client_options": {"fetch.maxx.bytes": 1}}, "fetch.maxx.bytes"),
        ({"start": {plain.topic: {0: 5}}}, "from 0 to 1"),
        ({"start": {plain.topic: {3: 0}}}, f"{plain.topic}:3"),
        ({"until": {"other": {0: 1}}}, "other:0"),
        ({"until": datetime.fromisoformat("2024-01-01")}, "no time zone"),
        ({"engine": object()}, "SparkSession"),
        ({"handler": None}, "function"),
    ]:
        with pytest.raises(offsets.OffsetsError, match=message):
            plain.run(**arguments)
    assert plain.jobs.show() == []


def test_a_bad_store_is_named_without_its_password(plain, postgres):
    secret = postgres.password
    for url, message in [
        (through(plain.url, free_port()), "unreachable"),
        (plain.url.replace(secret, f"{secret}x"), "password authentication failed"),
        (plain.url.replace(secret, f"a@{secret}"), "%40"),
        (plain.url.replace(secret, f"a@b:{secret}"), "%40|not a valid URL"),
        (plain.url.replace(f":{secret}", "") + f"?password={secret}x", "password authentication failed"),
        (plain.url.replace("://", ":"), "not a valid URL"),
        (f"{plain.url}_missing", "does not exist"),
        (postgres.url(), "python -m offsets migrate"),
    ]:
        with pytest.raises(offsets.OffsetsError, match=message) as raised:
            plain.run(store=url)
        result = cli("show", "--store", url)
        assert (result.returncode, result.stdout) == (1, "")
        assert secret not in "".join(traceback.format_exception(raised.value)) + result.stderr


def last_words(plain, setup, **environment):
    plain.produce(1)
    script = f"import offsets\n{setup}\noffsets.DirectStream(**{plain.arguments(engine='spark')}).run(print)"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment
    )
    assert plain.jobs.show() == []
    return result.stderr


def test_no_java(plain, tmp_path):
    assert "Install Java" in last_words(plain, "", JAVA_HOME=str(tmp_path))
    assert "Install Java" in cli("demo", env=os.environ | {"JAVA_HOME": "", "PATH": ""}).stderr


@pytest.mark.core
def test_no_connector_jar(plain):
    setup = "from pyspark.sql import SparkSession; spark = SparkSession.builder.master('local[1]').getOrCreate()"
    assert "spark-submit --packages org.apache.spark:spark-sql-kafka-0-10_2.1" in last_words(plain, setup)


@pytest.mark.slow
def test_two_first_launches_at_once_both_get_the_connector(plain, tmp_path):
    config = {"spark.master": "local", "spark.ui.enabled": "false", "spark.jars.ivy": str(tmp_path / "ivy")}
    both = [plain.in_a_fork(lambda _: offsets.spark_session("first", config=config).stop()) for _ in range(2)]
    assert [each.wait() for each in both] == [0, 0]
