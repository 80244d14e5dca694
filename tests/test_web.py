"""The page, in a real browser."""

import json
import os
import shutil
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

import offsets
from offsets.kafka.cluster import Cluster
from offsets.serving import Address
from offsets.testing import faults
from offsets.web import serve
from tests.support.job import SCHEMA, load
from tests.support.world import cli

expect.set_options(timeout=30_000)
HOSTILE = "<img src=x onerror=\"document.title='hit'\">"


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"), args=quiet
        )


@pytest.fixture
def site(plain):
    def start(token=None):
        server = serve(lambda: plain.jobs, Address(0, "127.0.0.1", token))
        plain.callback(server.stop)
        return f"http://127.0.0.1:{server.port}/"

    return start


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        errors = []
        opened.on("pageerror", lambda error: errors.append(error))
        opened.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url))
        opened.on("dialog", lambda dialog: dialog.accept())
        yield opened
    assert errors == []


def test_stop_pressed_during_a_batch(plain, site, page):
    page.goto(site())
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    plain.produce(20)
    stream = plain.start(lambda batch: (faults.hold_until_stopped(stream), load(batch)), max_offsets=10)
    plain.wait_for_a_batch_in_flight()
    page.get_by_role("link", name=plain.job).click()
    expect(page.locator(".state")).to_have_text("running")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".state")).to_have_text("stopped")
    expect(page.get_by_text("Batch 1, 10 records")).to_be_visible()
    assert (stream.outcome.result(30).batches, len(plain.landed())) == (1, 10)


def test_pause_and_resume_by_keyboard_on_a_phone_and_a_crash(plain, site, page):
    plain.produce(1)
    job = plain.fork()
    plain.wait_for_rows()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{site()}#job={plain.job}")
    page.get_by_role("button", name="Pause").press("Enter")
    expect(page.locator(".state")).to_have_text("paused")
    page.keyboard.press("Enter")
    expect(page.locator(".state")).to_have_text("running")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    job.kill()
    expect(page.locator(".state")).to_have_text("crashed")


def test_names_and_payloads_stay_text(plain, site, page):
    plain.job = HOSTILE
    plain.send([HOSTILE.encode()])
    plain.run(lambda batch: batch.json(SCHEMA, on_error="dead_letter"))
    page.goto(site())
    page.get_by_role("link", name=HOSTILE).click()
    expect(page.locator("td.code")).to_have_text(HOSTILE)
    assert page.locator("main img").count() == 0


def test_a_token(plain, site, page):
    page.goto(address := site("hush"))
    expect(page.get_by_text("needs its token")).to_be_visible()
    page.goto(f"{address}#token=hush")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert "hush" not in page.url
    assert "Give a token" in cli("ui", "--store", plain.url, "--host", "0.0.0.0").stderr


@pytest.mark.parametrize("headers", [{"Origin": "https://evil.example"}, {"Host": "evil.example"}])
def test_other_sites_cannot_act(plain, site, headers):
    plain.produce(1)
    plain.run()
    with pytest.raises(HTTPError, match="403"):
        urlopen(Request(f"{site()}api/pause?job={plain.job}", method="POST", headers=headers))
    assert not plain.report()["paused"]


def test_a_thousand_jobs_cost_as_many_broker_requests_as_one(plain, site, monkeypatch):
    plain.produce(1)
    plain.run()
    plain.produce(1)
    requests, answers, address = [], Cluster.answers, site()
    monkeypatch.setattr(Cluster, "answers", lambda *given, **more: requests.append(1) or answers(*given, **more))

    def jobs_and_requests():
        requests.clear()
        with urlopen(f"{address}api/jobs") as answer:
            return sum(job["total_lag"] for job in json.load(answer)["jobs"]), len(requests)

    _, for_one = jobs_and_requests()
    copies = "generate_series(2, 1000) AS n"
    plain.sql(f"INSERT INTO offsets_jobs SELECT n, generation, 0, token, 0, 0, origin FROM offsets_jobs, {copies}")
    plain.sql(f"INSERT INTO offsets_positions SELECT n, topic, partition, 1 FROM offsets_positions, {copies}")
    assert jobs_and_requests() == (1000, for_one)
    assert len(offsets.Jobs(plain.url).show()) == 1000
