"""Credentials reach only the cluster that they are for, and no documented command exposes a secret."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest

import offsets
from offsets.cli import app
from offsets.kafka.settings import KafkaSettings
from offsets.testing.ports import free_port
from offsets.testing.processes import Child
from tests.support.world import ROOT
from tests.test_security import librdkafka_login

PASSWORD_IN_URL = re.compile(r"://[^\s/:@]+:[^\s/@]+@")


@pytest.fixture
def credentials(kafka, secure):
    settings = librdkafka_login(kafka, secure, "PLAIN")
    del settings["bootstrap.servers"]
    return settings


@pytest.fixture
def secured(plain, credentials):
    """A job on the listener that demands a login."""
    plain.produce(2)
    plain.brokers = plain.kafka.addresses["LOGIN"]
    plain.run(kafka={"bootstrap.servers": plain.brokers, **credentials})
    return plain


@pytest.fixture
def other(make_world, secured, other_kafka):
    """A job on another cluster, in the same store."""
    world = make_world(secured.url, broker=other_kafka)
    world.produce(1)
    world.run()
    return world


@pytest.fixture
def password_recipients(other, monkeypatch):
    """The brokers of each client that is created with a password from now on."""
    recipients, build_config = set(), KafkaSettings.for_librdkafka

    def record_recipient(settings, defaults=None):
        config = build_config(settings, defaults)
        if defaults and "sasl.password" in config:
            recipients.add(config["bootstrap.servers"])
        return config

    monkeypatch.setattr(KafkaSettings, "for_librdkafka", record_recipient)
    return recipients


def test_credentials_with_no_brokers_serve_the_only_cluster(secured, credentials):
    jobs = offsets.Jobs(secured.store, kafka=credentials)
    assert [report["total_lag"] for report in jobs.show()] == [0]
    assert jobs.reset(secured.job, to_earliest=True, all_topics=True, execute=True)["executed"]


@pytest.mark.parametrize("setting", ["bootstrap.servers", "kafka.bootstrap.servers", "metadata.broker.list"])
def test_credentials_go_only_to_the_brokers_that_they_name(secured, other, credentials, password_recipients, setting):
    reports = offsets.Jobs(secured.store, kafka={setting: secured.brokers, **credentials}).show()
    assert password_recipients == {secured.brokers}
    assert {report["job"]: report["total_lag"] for report in reports} == {secured.job: 0, other.job: None}


def test_credentials_with_no_brokers_go_to_neither_of_two_clusters(other, credentials, password_recipients):
    jobs = offsets.Jobs(other.store, kafka=credentials)
    reports = [*jobs.show(), *jobs.show(other.job)]
    assert ["Add bootstrap.servers" in report["warnings"][0] for report in reports] == [True] * 3
    with pytest.raises(offsets.ConfigError, match="were not sent"):
        jobs.reset(other.job, to_earliest=True, all_topics=True)
    with pytest.raises(offsets.ConfigError, match="were not sent"):
        jobs.import_(other.job, from_group="group")
    assert password_recipients == set()


def test_settings_with_no_credentials_serve_every_cluster(other):
    assert offsets.Jobs(other.store, kafka={"client.id": "operator"}).show(other.job)[0]["total_lag"] == 0


def test_a_group_store_on_other_brokers_gets_no_credentials(secured, other, credentials, password_recipients):
    store, kafka = f"kafka://{other.kafka.servers}/group", {"bootstrap.servers": secured.brokers, **credentials}
    with pytest.raises(offsets.ConfigError, match="were not sent"):
        offsets.Jobs(store, kafka=kafka).show()
    with pytest.raises(offsets.ConfigError, match="were not sent"):
        secured.run(store=store, kafka=kafka)
    assert password_recipients == set()


def test_the_web_page_withholds_credentials_from_two_clusters(other, tmp_path):
    (file := tmp_path / "client.properties").write_text("sasl.username=shop\nsasl.password=secret\n")
    port = free_port()
    command = [sys.executable, "-m", "offsets", "ui", "--port", port, "--command-config", file]
    with Child(command, tmp_path / "ui.log", {"OFFSETS_STORE": other.store}) as server:
        server.wait_for_output("The page is at")
        with urlopen(f"http://127.0.0.1:{port}/api/job?job={other.job}") as response:
            assert "were not sent" in json.load(response)["warnings"][0]


def test_no_documented_command_has_a_secret_in_its_arguments():
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    texts = [code for language, code in re.findall(r"```(\w*)\n(.*?)```", pages, re.DOTALL) if language != "python"]
    texts += [command.epilog for command in app.commands.values()]
    texts += [script.read_text() for script in ROOT.glob("examples/*.sh")]
    # A shell runs an assignment, a comment or printf without starting a process.
    commands = [
        line for text in texts for line in text.splitlines() if not re.match(r"(export )?\w+=\S+$|#|printf", line)
    ]
    secret = re.compile(rf"{PASSWORD_IN_URL.pattern}|\$\{{?OFFSETS_(STORE|ALERT|UI_TOKEN)\b|--token")
    assert list(filter(secret.search, commands)) == []


def test_submit_passes_the_store_url_only_in_a_private_file(tmp_path):
    url = "postgresql://shop:hunter2%25@db/shop"
    (fake := tmp_path / "spark-submit").write_text(
        f"#!{sys.executable}\n"
        "import json, os, sys\n"
        "[path] = [text.partition('file://')[2] for text in sys.argv if 'dist.files' in text]\n"
        "mode = os.stat(os.path.dirname(path)).st_mode & 0o777\n"
        "print(json.dumps([[*sys.argv, *os.environ.values()], path, open(path).read(), mode]))\n"
    )
    fake.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OFFSETS_STORE": url, "PYSPARK_PYTHON": sys.executable}
    output = subprocess.check_output([ROOT / "examples/submit.sh", "job.py"], env=os.environ | variables)
    visible, path, content, directory_mode = json.loads(output)
    assert [text for text in visible if "hunter2" in text] == []
    assert (content, directory_mode, Path(path).exists()) == (url, 0o700, False)


def test_the_store_url_is_read_from_a_file(plain, tmp_path, monkeypatch):
    plain.produce(1)
    monkeypatch.setenv("OFFSETS_STORE_FILE", str(file := tmp_path / "offsets-store"))
    with pytest.raises(offsets.ConfigError, match="OFFSETS_STORE_FILE"):
        plain.run(store=None)
    file.write_text(f"{plain.url}\n")
    plain.run(store=None)
    plain.assert_exactly_once()
