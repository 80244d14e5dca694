import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from offsets.testing.processes import Child, has_ended, name_of, wait_until
from tests.support.world import ROOT, cli


@pytest.fixture
def three_batches(either):
    either.create_topic(2)
    either.produce(6)
    either.run(max_offsets=2)
    either.produce(3)
    return either


def test_show(three_batches):
    world = three_batches
    [job] = json.loads(cli("show", "--json", env=os.environ | {"OFFSETS_STORE": world.url}).stdout)["jobs"]
    assert (job["job"], job["state"], job["total_lag"]) == (world.job, "stopped", 3)
    assert job["partitions"][0] == {
        "topic": world.topic,
        "partition": 0,
        "offset": 3,
        "log_start": 0,
        "log_end": 5,
        "lag": 2,
    }
    summary, header, first, _ = cli("show", world.job, "--store", world.url).stdout.splitlines()
    assert re.fullmatch(
        rf"{world.job}: stopped \(caught_up\), last batch 3, total lag 3 \(\d+ s\), health STOP", summary
    )
    assert " ".join(header.split()) == "JOB TOPIC PARTITION CURRENT-OFFSET LOG-START-OFFSET LOG-END-OFFSET LAG"
    assert first.split() == [world.job, world.topic, "0", "3", "0", "5", "2"]
    unknown = cli("show", "typo", "--store", world.url)
    assert unknown.returncode == 1
    assert f"its jobs are: {world.job}" in unknown.stderr


def test_show_with_the_broker_down_loads_neither_spark_nor_arrow(plain):
    plain.produce(1)
    plain.run()
    result = cli(
        "show",
        "--store",
        plain.url,
        "--bootstrap-server",
        "127.0.0.1:1",
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert result.returncode == 0
    assert result.stdout.splitlines()[2].split()[2:] == ["0", "1", "-", "-", "-"]
    assert "Warning: Could not" in result.stderr
    assert not {"pyspark", "pyarrow", "alembic"} & set(result.stderr.split())


def test_history(three_batches):
    arguments = "history", three_batches.job, "--store", three_batches.url
    entries = json.loads(cli(*arguments, "--json").stdout)["history"]
    assert [each["kind"] for each in entries] == ["run_started", "start", "batch", "batch", "batch", "run_ended"]
    assert entries[2]["ranges"][0] == {"topic": three_batches.topic, "partition": 0, "start": 0, "end": 1}
    _, batch, ending = cli(*arguments, "--limit", 2).stdout.splitlines()
    assert "Batch 3, 2 records" in batch
    assert "stopped: caught_up" in ending


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        ("DELETE FROM offsets_batches WHERE number = 2", "a gap"),
        ("UPDATE offsets_batches SET ranges = (SELECT ranges FROM offsets_batches WHERE number = 1)", "an overlap"),
        ("UPDATE offsets_positions SET next_offset = 4", "stands at 4, but the ledger ends at 3"),
        ("DELETE FROM offsets_positions", "stands at None"),
    ],
)
def test_verify(three_batches, damage, finding):
    assert three_batches.jobs.verify() == {three_batches.job: []}
    three_batches.sql(damage)
    result = cli("verify", "--store", three_batches.url)
    assert result.returncode == 1
    assert finding in result.stdout


def test_the_demo_from_an_installed_wheel(postgres_url, tmp_path):
    uv = ROOT / ".tools/bin/uv"
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    install = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, next(tmp_path.glob("*.whl"))], check=True)
    elsewhere = {"cwd": tmp_path / "site", "env": os.environ | {"OFFSETS_STORE": postgres_url}}
    assert (tmp_path / "site/offsets/migrations/env.py").exists()
    assert cli("migrate", **elsewhere).returncode == 0
    demo = cli("demo", **elsewhere)
    assert demo.returncode == 0, demo.stderr
    assert "The table has 10,000" in demo.stderr
    assert "landed    30,000 rows" in demo.stdout
    assert "stopped (SIGTERM), last batch 6" in cli("show", **elsewhere).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(tmp_path, number):
    with Child([sys.executable, "-m", "offsets", "demo"], tmp_path / "log", {"TMPDIR": str(tmp_path)}) as demo:

        def family_with_both_jvms():
            family = psutil.Process(demo.process.pid).children(recursive=True)
            return "2. Produced" in demo.output and list(map(name_of, family)).count("java") > 1 and family

        family = demo.wait_for(family_with_both_jvms, "Spark to start")
        demo.signal_group(number)
        assert demo.wait() != 0
        wait_until(lambda: all(map(has_ended, family)), "the end")
        assert "Traceback" not in demo.output


@pytest.mark.parametrize(
    ("typed", "offered"), [("offsets res", ["reset", "resume"]), ("offsets show --w", ["--watch"])]
)
def test_the_shell_completes_commands_and_options(typed, offered):
    asking = {"_OFFSETS_COMPLETE": "bash_complete", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert cli(env=os.environ | asking).stdout.split() == [f"plain,{word}" for word in offered]
