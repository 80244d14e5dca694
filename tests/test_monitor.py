import json
import subprocess
import threading
import time
from email import message_from_bytes, policy
from pathlib import Path
from urllib.request import urlopen

import pytest
import redis as redis_py
from aiosmtpd.controller import Controller

import offsets
from offsets import monitor
from offsets.testing import Proxy, faults
from offsets.testing.ports import free_port
from offsets.testing.processes import wait_until
from tests.support.job import load
from tests.support.servers import described_offsets
from tests.support.world import ROOT, order, through, unique


class Recorder(monitor.Listener):
    def __init__(self):
        self.calls = []
        for name in (each for each in dir(monitor.Listener) if each.startswith("on_")):
            setattr(self, name, lambda event, name=name: self.calls.append((name[3:], event)))

    @property
    def names(self):
        return [name for name, _ in self.calls]


@pytest.fixture
def mail():
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

        @property
        def subjects(self):
            return [each["Subject"].split(" ", 2)[2] for each in self]

    inbox, port = Inbox(), free_port()
    inbox.port, inbox.url = port, f"mailto://127.0.0.1:{port}?from=job@example.org&to=team@example.org&format=text"
    server = Controller(inbox, hostname="127.0.0.1", port=port)
    server.start()
    yield inbox
    server.stop()


def test_events_come_in_order_with_their_figures(world):
    world.produce(3)
    world.run(listeners=[recorder := Recorder()])
    assert " ".join(recorder.names) == (
        "run_started batch_submitted batch_started output_started output_completed batch_completed run_stopped"
    )
    done = dict(recorder.calls)["batch_completed"]
    assert (done.records, done.ranges, done.lag, list(done.outputs)) == (
        3,
        ((world.topic, 0, 0, 3),),
        0,
        ["table sink"],
    )
    assert done.total_delay == pytest.approx(done.scheduling_delay + done.processing_delay, abs=1e-4)
    assert 0 < done.outputs["table sink"] <= done.processing_delay


def test_a_failed_output_is_told_and_no_completion(plain):
    plain.produce(1)
    plain.sql("DROP TABLE sink")
    with pytest.raises(offsets.ConfigError):
        plain.run(listeners=[recorder := Recorder()])
    assert recorder.names[-3:] == ["output_completed", "batch_failed", "run_stopped"]
    assert "no table 'sink'" in dict(recorder.calls)["output_completed"].error


@pytest.mark.causes_retries
def test_a_batch_whose_commit_reply_was_lost_is_told_once(plain, proxy):
    plain.produce(1)
    proxy.drop_reply_to(b"UPDATE public.offsets_batches", b"COMMIT")
    plain.run(store=through(plain.url, proxy.port), listeners=[recorder := Recorder()])
    assert recorder.names[-4:] == ["source_error", "batch_completed", "source_recovered", "run_stopped"]


def test_listeners_that_hang_fail_or_are_down_hold_no_batch_up(plain, redis, mail, monkeypatch, caplog):
    class Stuck(monitor.Listener):
        def on_run_started(self, event):
            over.wait()

    class Broken(monitor.Listener):
        def on_batch_completed(self, event):
            raise RuntimeError("broken")

    monkeypatch.setattr("offsets.monitor.reporter.QUEUE_LENGTH", 20)
    monkeypatch.setattr("offsets.monitor.reporter.FLUSH_SECONDS", 0.5)
    over, closed = threading.Event(), free_port()
    plain.callback(over.set)
    hanging = [plain.enter_context(Proxy(port)) for port in (redis.port, mail.port)]
    for each in hanging:
        each.freeze()
    listeners = [Stuck(), Broken(), mirror := monitor.GroupMirror(unique("mirror"))]
    mirror.on_run_started = listeners[0].on_run_started
    for port in (closed, hanging[0].port):
        listeners.append(monitor.RedisMetrics(f"redis://:hush@127.0.0.1:{port}"))
    for port in (closed, hanging[1].port):
        listeners.append(monitor.Alerts(mail.url.replace(str(mail.port), str(port)), latency=0))
    plain.produce(30)
    # Nothing thaws before the run has ended, so a batch that waited for any of them would never commit.
    assert plain.run(listeners=listeners, max_offsets=1).batches == 30
    plain.assert_exactly_once()
    assert "Stuck is too slow" in caplog.text
    assert caplog.text.count("Broken.on_batch_completed failed") == 1
    assert "hush" not in caplog.text


def test_redis_metrics(plain, redis):
    plain.produce(3)
    before = time.time() * 1000
    plain.run(listeners=[monitor.RedisMetrics(redis.url)])
    client = redis_py.from_url(redis.url)
    [key] = client.keys(f"StreamMonitor_{plain.job}_*")
    figures = json.loads(client.get(key))
    assert set(figures) == {"schedulingDelay", "numRecords", "batchTime", "outPutDuration"}
    assert before <= int(key.split(b"_")[-1]) <= figures["batchTime"] <= time.time() * 1000
    assert (figures["numRecords"], 3500 < client.ttl(key) <= 3600) == (3, True)


def test_kafkas_tool_sees_the_mirror(plain):
    plain.create_topic(2)
    plain.produce(5)
    plain.run(listeners=[monitor.GroupMirror(group := unique("mirror"))])
    assert described_offsets(plain.kafka, group) == [3, 2]


@pytest.mark.causes_retries
def test_an_outage_is_one_message_and_its_end_another(plain, proxy, mail):
    plain.produce(3)
    retries = iter(range(3))
    with faults.at_step("handled", lambda: next(retries, None) is None or proxy.cut(), None):
        plain.run(store=through(plain.url, proxy.port), listeners=[monitor.Alerts(mail.url)])
    assert mail.subjects == ["has a problem: source error", "has recovered: source error"]
    body = mail[0].get_content()
    for words in (plain.job, "Host: ", "Batch: 1", "unreachable", "Next: python -m offsets show"):
        assert words in body
    assert plain.database.url.password not in body


def test_output_failure_and_data_loss(plain, mail):
    plain.produce(3)
    with pytest.raises(offsets.ConfigError):
        plain.run(lambda batch: batch.append(batch.records, "absent"), listeners=[monitor.Alerts(mail.url)])
    plain.expire(2)
    with pytest.raises(offsets.DataLossError):
        plain.run(listeners=[monitor.Alerts(mail.url)])
    assert mail.subjects == ["has a problem: output failure", "has a problem: data loss"]
    assert "Writing table absent failed" in mail[0].get_content()


def test_congestion_but_not_while_a_backlog_shrinks(plain, mail):
    plain.produce(3)
    plain.run(max_offsets=1, listeners=[monitor.Alerts(mail.url, congestion=0)])
    assert mail == []
    plain.produce(1)
    stream = plain.stream(listeners=[monitor.Alerts(mail.url, congestion=20)])

    def handler(batch):
        # Slow twice, while more arrives than is read; then quick until the alarm clears.
        time.sleep(1.1 if batch.number < 6 else 0)
        plain.produce(2) if len(mail) < 2 else stream.stop()

    stream.run(handler)
    assert mail.subjects[:2] == ["has a problem: congestion", "has recovered: congestion"]


def test_a_missed_latency_target(plain, mail):
    plain.create_topic()
    producer = plain.kafka.producer()
    for age in (3000, 2000, 0):
        producer.produce(plain.topic, order(age), timestamp=int((time.time() - age) * 1000))
    producer.flush()
    plain.run(max_offsets=1, listeners=[monitor.Alerts(mail.url, latency=600)])
    assert mail.subjects == ["has a problem: missed latency target", "has recovered: missed latency target"]


def test_prometheus_and_its_alert_rules(plain):
    exporter = monitor.Prometheus(0)
    plain.callback(exporter.close)
    plain.produce(5)
    stream = plain.stream(max_offsets=3, listeners=[exporter])
    stream.run(lambda batch: (load(batch), stream.stop()))
    with urlopen(f"http://127.0.0.1:{exporter.port}/metrics") as answer:
        text = answer.read().decode()
    for name, value in {"records_total": 3, "lag_offsets": 2, "running": 0, "batch_duration_seconds_count": 1}.items():
        assert f'offsets_{name}{{stream="{plain.job}"}} {value}.0' in text
    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alert_rules.yml")], check=True)
    named = {
        word
        for word in (ROOT / "examples/alerts.yml").read_text().replace("(", " ").replace("[", " ").split()
        if word.startswith("offsets_")
    }
    assert named
    assert all(f"\n{name}{{" in text for name in named)


def health(world):
    return world.report()["health"]


def test_markers_and_an_open_transaction_are_no_alarm(plain):
    plain.create_topic()
    plain.transact(3)
    plain.run()
    plain.transact(3, commit=False)
    with plain.transaction(2):
        assert (health(plain), plain.report()["lag_seconds"]) == ("OK", 0)
    assert (health(plain), plain.report()["lag_seconds"] > 0) == ("STOP", True)


def test_a_stall_a_growing_lag_and_a_rewind(plain, monkeypatch):
    plain.produce(2)
    go_on = threading.Event()
    plain.callback(go_on.set)
    stream = plain.start(lambda batch: plain.produce(2) if batch.number <= 10 else go_on.wait(), max_offsets=1)
    wait_until(lambda: any(each["unfinished_batch"] == 11 for each in plain.jobs.show()), "ten batches")
    assert (health(plain), "lag has grown" in plain.report()["cause"]) == ("WARN", True)
    with monkeypatch.context() as patched:
        patched.setattr("offsets.operations.health.STALL_SECONDS", 0)
        wait_until(lambda: health(plain) == "STALL", "the stall")
    stream.stop()
    go_on.set()
    stream.outcome.result(30)
    plain.jobs.reset(plain.job, to_earliest=True, all_topics=True, execute=True)
    plain.jobs.pause(plain.job)
    plain.start()
    wait_until(lambda: health(plain) == "REWIND", "the rewind")
    plain.jobs.resume(plain.job)
    wait_until(lambda: health(plain) == "OK", "the job to pass where it stood")


def test_a_warning_before_retention_reaches_the_position(plain):
    plain.create_topic(config={"retention.ms": "3600000"})
    stream = plain.start()
    wait_until(lambda: plain.jobs.show() and plain.positions(), "the start")
    plain.jobs.pause(plain.job)
    producer = plain.kafka.producer()
    producer.produce(plain.topic, order(1), timestamp=int((time.time() - 3000) * 1000))
    producer.flush()
    report = plain.report()
    assert (report["health"], "Retention is about" in report["cause"], round(report["lag_seconds"], -2)) == (
        "WARN",
        True,
        3000,
    )
    assert not stream.outcome.done()


def test_a_killed_job_fails_the_check_and_cron_tells_once(both_stores, mail):
    world = both_stores
    world.produce(1)
    job = world.fork(lambda _: None)
    wait_until(lambda: world.has_started() and world.positions() == [1], "the job")
    assert world.cli("show", "--check").returncode == 0
    job.kill()
    wait_until(lambda: world.report()["state"] == "crashed", "the silence to be noticed")
    for _ in range(2):
        result = world.cli("show", "--check", "--alert", mail.url)
        assert (result.returncode, "crashed" in result.stdout) == (1, True)
    world.run(lambda _: None)
    assert world.cli("show", "--check", "--alert", mail.url).returncode == 0
    assert mail.subjects == ["is STOP (crashed)", "is OK (stopped)"]
