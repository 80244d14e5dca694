"""ZooKeeper, HBase and Kafka's own group tool, on loopback."""

import subprocess
from contextlib import contextmanager

from offsets.java import java_command
from offsets.testing.jars import fetch_jars, spark_home
from offsets.testing.kafka import KAFKA_VERSION
from offsets.testing.ports import free_port
from offsets.testing.processes import Child


@contextmanager
def zookeeper_server(folder):
    port = free_port()
    settings = f"dataDir={folder}\nclientPort={port}\nclientPortAddress=127.0.0.1\nadmin.enableServer=false\n"
    (folder / "zoo.cfg").write_text(settings)
    command = [java_command(), "-cp", spark_home() / "jars/*", "org.apache.zookeeper.server.ZooKeeperServerMain"]
    with Child([*command, folder / "zoo.cfg"], folder / "zookeeper.log"):
        yield f"127.0.0.1:{port}"


@contextmanager
def hbase_server(folder):
    port = free_port()
    settings = {
        "hbase.tmp.dir": folder,
        "hbase.unsafe.stream.capability.enforce": "false",
        "hbase.wal.provider": "filesystem",
        "hbase.zookeeper.property.clientPort": port,
        "hbase.zookeeper.property.clientPortAddress": "127.0.0.1",
        "hbase.master.hostname": "localhost",
        "hbase.unsafe.regionserver.hostname": "localhost",
    }
    for role in ("master", "regionserver"):
        settings |= {f"hbase.{role}.ipc.address": "127.0.0.1", f"hbase.{role}.port": 0, f"hbase.{role}.info.port": -1}
    properties = "".join(
        f"<property><name>{name}</name><value>{to}</value></property>" for name, to in settings.items()
    )
    (folder / "hbase-site.xml").write_text(f"<configuration>{properties}</configuration>")
    jars = fetch_jars("HBase", "org.apache.hbase:hbase-server:2.6.4-hadoop3", "org.slf4j:slf4j-simple:1.7.36")
    opens = [f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.nio", "sun.nio.ch", "java.lang")]
    # HBase's own Hadoop is too old for Java 25.
    classpath = ":".join(map(str, [folder, *spark_home().glob("jars/hadoop-client-*.jar"), jars / "*"]))
    command = [java_command(), *opens, "-cp", classpath, "org.apache.hadoop.hbase.master.HMaster", "start"]
    with Child(command, folder / "hbase.log", cwd=folder) as server:
        server.wait_for_output("Master has completed initialization")
        yield f"127.0.0.1:{port}"


def consumer_groups(kafka, group, *arguments):
    """The output of kafka-consumer-groups.sh."""
    jars = fetch_jars("Kafka-tools", f"org.apache.kafka:kafka-tools:{KAFKA_VERSION}", "org.slf4j:slf4j-nop:1.7.36")
    tool = [java_command(), "-cp", jars / "*", "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand"]
    command = [*tool, "--bootstrap-server", kafka.servers, "--group", group, *arguments]
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True).stdout


def described_offsets(kafka, group):
    rows = [line.split() for line in consumer_groups(kafka, group, "--describe").splitlines()]
    return [int(row[3]) for row in sorted(row for row in rows if row[:1] == [group])]
