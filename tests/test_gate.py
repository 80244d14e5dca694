"""Every way to stop: the batch in flight commits whole, no other starts, and the request is used up."""

import json
import re
import signal
import socket
import threading
import time
from collections import namedtuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import fsspec
import pytest
import redis as redis_py
from kazoo.client import KazooClient

import offsets
from offsets import gate
from offsets.filesystems import locate
from offsets.gate.hbase import CLIENT_PACKAGE
from offsets.testing import Proxy, faults
from offsets.testing.ports import free_port, is_listening
from offsets.testing.processes import wait_until
from tests.support.job import SMALL_SPARK, load
from tests.support.servers import hbase_server, zookeeper_server
from tests.support.world import unique

Way = namedtuple("Way", "source fire engine", defaults=["arrow"])


def say(port, line):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(line)
        return connection.recv(100)


def http(port, method, path, **headers):
    try:
        with urlopen(Request(f"http://127.0.0.1:{port}{path}", method=method, headers=headers)) as answer:
            return answer.status, json.load(answer)
    except HTTPError as error:
        return error.code, json.load(error)


@pytest.fixture(scope="module")
def zookeeper(tmp_path_factory):
    with zookeeper_server(tmp_path_factory.mktemp("zookeeper")) as hosts:
        client = KazooClient(hosts, connection_retry={"max_tries": -1, "max_delay": 0.2})
        client.start(60)
        yield hosts, client
        client.stop()


@pytest.fixture(
    params=[
        *(
            pytest.param(f"{place} {event}", marks=[pytest.mark.slow] * ("hdfs" in place))
            for place in ("local", "hdfs", "webhdfs", "fsspec")
            for event in ("appears", "disappears")
        ),
        *("socket", "http", "redis", "zookeeper"),
    ]
)
def way(request, tmp_path):
    name, port, need = unique("stop"), free_port(), request.getfixturevalue
    match request.param.split():
        case ["socket"]:
            return Way(gate.KillSocket(port), lambda: say(port, b"kill\n"))
        case ["http"]:
            return Way(gate.HttpEndpoint(port), lambda: http(port, "POST", "/stop"))
        case ["redis"]:
            return Way(
                gate.RedisKey(need("redis").url, name), lambda: redis_py.from_url(need("redis").url).set(name, 1)
            )
        case ["zookeeper"]:
            hosts, client = need("zookeeper")
            return Way(gate.ZooKeeperNode(hosts, f"/{name}"), lambda: client.create(f"/{name}"))
    place, event = request.param.split()
    root = {"local": tmp_path, "fsspec": "memory://markers"}.get(place) or getattr(need("hadoop"), place)
    url, on_spark = f"{root}/{name}", place == "hdfs"
    marker = locate(url, need("spark") if on_spark else None)
    source, fire = (gate.MarkerAppears, marker.touch) if event == "appears" else (gate.MarkerDisappears, marker.remove)
    return Way(source(url), fire, "spark" if on_spark else "arrow")


def test_each_way(way, on_store):
    world = on_store("postgres", way.engine)
    world.produce(20)
    stream = world.stream(stop_on=[way.source], max_offsets=10)
    result = stream.run(lambda batch: (way.fire(), faults.hold_until_stopped(stream), load(batch)))
    assert (result.reason, result.batches, sorted(world.landed())) == (way.source.name, 1, list(range(10)))
    assert "hush" not in result.reason

    idle = world.start(stop_on=[way.source], interval=600)
    world.wait_for_rows()
    assert not idle.outcome.done()
    way.fire()
    # Well below the interval, which is all that an idle job could be waiting for.
    assert idle.outcome.result(30).reason == way.source.name
    world.assert_exactly_once()


@pytest.mark.slow
def test_an_hbase_cell(plain, tmp_path):
    plain.produce(20)
    arguments = plain.arguments(engine="spark", max_offsets=10)

    def job(_):
        spark = offsets.spark_session("hbase", packages=[CLIENT_PACKAGE], config=SMALL_SPARK)
        hbase = spark._jvm.org.apache.hadoop.hbase
        settings = hbase.HBaseConfiguration.create()
        settings.set("hbase.zookeeper.quorum", quorum)
        connection, name = hbase.client.ConnectionFactory.createConnection(settings), hbase.TableName.valueOf("jobs")
        family = hbase.client.ColumnFamilyDescriptorBuilder.of("f")
        connection.getAdmin().createTable(
            hbase.client.TableDescriptorBuilder.newBuilder(name).setColumnFamily(family).build()
        )
        table = connection.getTable(name)

        def put(value):
            table.put(hbase.client.Put(b"orders").addColumn(b"f", b"stop", value))

        put(b"false")
        stream = offsets.DirectStream(**arguments, stop_on=[gate.HBaseCell(quorum, "jobs", "orders", "f:stop")])
        result = stream.run(lambda batch: (put(b"true"), faults.hold_until_stopped(stream), load(batch)))
        assert (result.reason, result.batches) == ("HBase cell jobs/orders/f:stop", 1)
        assert table.get(hbase.client.Get(b"orders")).isEmpty()

    with hbase_server(tmp_path) as quorum:
        process = plain.in_a_fork(job)
        assert process.wait() == 0, process.output[-3000:]
    assert sorted(plain.landed()) == list(range(10))


@pytest.mark.parametrize(
    ("engine", "message"), [("arrow", "needs the Spark engine"), ("spark", "no HBase client")], indirect=["engine"]
)
def test_hbase_says_what_it_needs(world, message):
    world.produce(1)
    with pytest.raises(offsets.ConfigError, match=message):
        world.run(stop_on=[gate.HBaseCell("127.0.0.1:1", "t", "r", "f:q")])


def test_sources_that_are_down_or_hang_are_logged_and_stop_nothing(plain, redis, caplog):
    class Stuck(gate.StopSource):
        name = "stuck"

        def requested(self):
            return not over.wait()

    over, closed = threading.Event(), free_port()
    plain.callback(over.set)
    frozen = plain.enter_context(Proxy(redis.port))
    frozen.freeze()
    sources = [
        Stuck(),
        gate.RedisKey(f"redis://:hush@127.0.0.1:{frozen.port}", "k"),
        gate.ZooKeeperNode(f"127.0.0.1:{closed}", "/k"),
        gate.MarkerDisappears(f"webhdfs://127.0.0.1:{closed}/k"),
    ]
    plain.produce(20)
    assert plain.run(stop_on=sources, max_offsets=2) == offsets.RunResult("caught_up", 10, 20)
    wait_until(lambda: caplog.text.count("so the job goes on") == 3, "the warnings")
    assert "hush" not in caplog.text


@pytest.mark.parametrize("kind", ["appears", "disappears", "socket"])
def test_a_request_that_a_crashed_run_never_answered_stops_the_next(plain, tmp_path, kind):
    marker, port = tmp_path / "marker", free_port()
    source, fire = {
        "appears": (lambda: gate.MarkerAppears(marker), marker.touch),
        "disappears": (lambda: gate.MarkerDisappears(marker), marker.unlink),
        "socket": (lambda: gate.KillSocket(port), lambda: say(port, b"kill\n")),
    }[kind]
    plain.produce(20)
    arguments = plain.arguments(max_offsets=10)
    job = plain.in_a_fork(
        lambda _: offsets.DirectStream(**arguments, stop_on=[source()]).run(lambda _: time.sleep(600))
    )
    wait_until(lambda: any(each["unfinished_batch"] for each in plain.jobs.show()), "the batch")
    fire()
    wait_until(lambda: plain.report()["state"] == "stopping", "the run to notice")
    job.kill()
    result = plain.run(stop_on=[source()], max_offsets=10, until=None)
    assert (result.reason, sorted(plain.landed())) == (source().name, list(range(10)))
    assert plain.run(stop_on=[source()]).reason == "caught_up"
    plain.assert_exactly_once()


def test_a_web_page_cannot_stop_a_job_and_a_token_is_demanded(plain):
    ports = [free_port() for _ in range(4)]
    sources = gate.KillSocket(ports[0]), gate.HttpEndpoint(ports[1])
    sources += gate.KillSocket(ports[2], token="hush"), gate.HttpEndpoint(ports[3], token="hush")
    plain.create_topic()
    stream = plain.start(stop_on=sources)
    wait_until(lambda: all(map(is_listening, ports)), "the ports")
    assert say(ports[0], b"POST / HTTP/1.1\r\n\r\nkill\n").startswith(b"refused")
    assert say(ports[2], b"kill\n").startswith(b"refused")
    assert http(ports[1], "GET", "/stop")[0] == 404
    assert http(ports[1], "POST", "/stop", Origin="https://evil.example")[0] == 403
    assert http(ports[1], "POST", "/stop", Origin="null")[0] == 403
    assert http(ports[1], "POST", "/stop", Host=f"evil.example:{ports[1]}")[0] == 403
    assert http(ports[3], "POST", "/stop", Authorization="Bearer wrong")[0] == 401
    assert http(ports[3], "GET", "/health") == (200, {"job": plain.job, "state": "running"})
    assert http(ports[3], "POST", "/stop", Authorization="Bearer hush")[0] == 202
    assert stream.outcome.result(30).reason == sources[3].name


@pytest.mark.parametrize("kind", [gate.KillSocket, gate.HttpEndpoint])
def test_any_address_but_loopback_needs_a_token(kind):
    with pytest.raises(offsets.ConfigError, match="Give a token"):
        kind(9000, host="0.0.0.0")


def test_a_marker_that_is_a_full_folder_is_not_emptied(plain):
    fsspec.filesystem("memory").pipe(f"/{plain.job}/data", b"precious")
    plain.create_topic()
    assert "appearing" in plain.run(until=None, stop_on=[gate.MarkerAppears(f"memory://{plain.job}")]).reason
    assert fsspec.filesystem("memory").exists(f"/{plain.job}/data")


def test_the_stop_command_waits_for_the_batch(each_store, tmp_path):
    world, probes = each_store, each_store.probes("files", *["append"] * (each_store.store == each_store.url))
    world.produce(20)
    job = world.fork(
        lambda batch: (probes.handle(batch), wait_until((tmp_path / "go").exists, "the test")), max_offsets=10
    )
    world.wait_for_a_batch_in_flight()
    impatient = world.cli("stop", "--timeout", 5)
    assert (impatient.returncode, world.report()["state"]) == (1, "stopping")
    assert re.search(r"Waited \d s for batch 1", impatient.stderr)
    assert "still running" in impatient.stderr
    assert "has stopped, after batch 1" in world.jobs.stop(world.job, progress=lambda _: (tmp_path / "go").touch())
    assert (job.wait(), probes.read("files")) == (0, list(range(10)))
    assert (world.report()["state"], world.report()["run"]["reason"][:17]) == ("stopped", "a stop request by")
    assert "not running" in world.jobs.stop(world.job)
    assert world.run(probes.handle).records == 10


def test_a_pause_is_kept_across_restarts(each_store):
    world, seen = each_store, []
    world.produce(1)
    first = world.start(seen.append)
    wait_until(lambda: seen, "a batch")
    world.jobs.pause(world.job)
    world.produce(1)
    assert world.report()["state"] == "paused"
    first.stop()
    first.outcome.result(30)
    second = world.start(seen.append, until="caught_up")
    wait_until(lambda: world.report()["state"] == "paused", "the next run to hold")
    assert len(seen) == 1
    assert world.cli("resume").returncode == 0
    assert second.outcome.result(30).records == 1


def test_stop_fails_if_the_run_crashes_first_and_resume_withdraws_it(plain, monkeypatch):
    monkeypatch.setattr("offsets.model.SILENCE_SECONDS", 3)
    plain.produce(2)
    job = plain.fork(lambda _: time.sleep(600))
    plain.wait_for_a_batch_in_flight()
    with pytest.raises(offsets.OffsetsError, match="crashed before it answered"):
        plain.jobs.stop(plain.job, progress=lambda _: job.signal(signal.SIGKILL))
    plain.jobs.resume(plain.job)
    plain.produce(2)
    assert plain.run().records == 4


def test_streams_that_run_together_stop_together(on_store, engine):
    worlds, both_inside = [on_store("postgres", engine) for _ in range(2)], threading.Barrier(2, timeout=60)
    for world in worlds:
        world.produce(20)
    streams = [world.stream(max_offsets=10) for world in worlds]

    def handler(batch):
        both_inside.wait()
        streams[0].stop()
        faults.hold_until_stopped(streams[1])
        load(batch)

    assert offsets.run_together(*((stream, handler) for stream in streams)) == [offsets.RunResult("stop()", 1, 10)] * 2
    assert [world.positions() for world in worlds] == [[10], [10]]


def test_a_failure_drains_the_others_and_is_raised(on_store):
    worlds, both_inside = [on_store("sqlite") for _ in range(2)], threading.Barrier(2, timeout=60)
    for world in worlds:
        world.produce(20)
    healthy, failing = (world.stream(max_offsets=10) for world in worlds)
    with pytest.raises(ZeroDivisionError):
        offsets.run_together(
            (healthy, lambda batch: (both_inside.wait(), faults.hold_until_stopped(healthy), load(batch))),
            (failing, lambda _: (both_inside.wait(), 1 / 0)),
        )
    assert [(world.positions(), world.report()["state"]) for world in worlds] == [([10], "stopped"), ([0], "crashed")]


def test_the_arrow_engine_loads_no_spark(plain):
    plain.produce(1)
    job = plain.launch(until="caught_up")
    assert (job.wait(), "pyspark is loaded" in job.output, plain.landed()) == (0, False, [0])
