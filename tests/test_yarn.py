import json
import os
import signal
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from offsets.testing.clusters import spark_environment
from offsets.testing.jars import SHORT_LIVED_JVMS, spark_home
from offsets.testing.processes import Child, wait_until
from tests.support.world import ROOT, unique

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_a_killed_driver_a_clean_stop_and_a_hung_job(on_store, hadoop, tmp_path):
    world, hold, inside = on_store("postgres"), tmp_path / "hold", tmp_path / "inside"
    arguments = {
        name: value for name, value in world.arguments(engine="spark", max_offsets=10).items() if name != "store"
    }
    (tmp_path / "job.json").write_text(json.dumps(arguments))

    def submit():
        settings = {
            "spark.yarn.jars": f"local:{spark_home()}/jars/*",
            "spark.executor.instances": 1,
            "spark.ui.enabled": False,
        }
        for name, value in {"SPARK_LOCAL_IP": "127.0.0.1", **SHORT_LIVED_JVMS}.items():
            settings |= {f"spark.yarn.appMasterEnv.{name}": value, f"spark.executorEnv.{name}": value}
        options = [f"--conf={name}={value}" for name, value in settings.items()]
        command = [ROOT / "examples/submit.sh", *options, ROOT / "tests/support/cluster_job.py", tmp_path]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = spark_environment() | {
            "HADOOP_CONF_DIR": str(hadoop.conf),
            "OFFSETS_STORE": world.url,
            "PATH": path,
        }
        return world.enter_context(Child(command, tmp_path / unique("submit"), environment))

    def held_driver(client):
        pid = client.wait_for(lambda: inside.exists() and inside.read_text(), "a batch", 400)
        inside.unlink()
        return int(pid)

    def as_yarn_sees_it():
        path = f"/ws/v1/cluster/apps/{world.report()['run']['driver']['application_id']}"
        app, attempts = (
            json.load(urlopen(Request(hadoop.resource_manager + each, headers={"Accept": "application/json"})))
            for each in (path, f"{path}/appattempts")
        )
        return app["app"]["finalStatus"], len(attempts["appAttempts"]["appAttempt"])

    def stop_inside_the_batch():
        assert "has stopped" in world.jobs.stop(
            world.job, yarn=hadoop.resource_manager, progress=lambda _: hold.unlink(True)
        )
        assert client.wait(300) == 0

    world.produce(30)
    hold.touch()
    held_driver(client := submit())
    stop_inside_the_batch()
    assert (as_yarn_sees_it(), sorted(world.landed())) == (("SUCCEEDED", 1), list(range(10)))

    hold.touch()
    held_driver(client := submit())
    killing = world.cli("stop", "--timeout", 2, "--yarn", hadoop.resource_manager)
    assert (killing.returncode, "was killed" in killing.stderr) == (0, True), killing.stderr
    assert (as_yarn_sees_it(), len(world.landed())) == (("KILLED", 1), 10)

    os.kill(held_driver(client := submit()), signal.SIGKILL)
    held_driver(client)
    assert world.report()["run"]["driver"]["attempt"] == 2
    hold.unlink()
    world.wait_for_rows()
    stop_inside_the_batch()
    assert wait_until(as_yarn_sees_it, "YARN") == ("SUCCEEDED", 2)
    world.assert_exactly_once()
