"""The docs' examples run, against the test servers."""

import inspect
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml

import offsets
from offsets.launch import Stream
from offsets.testing import run_batch
from tests.support.world import ROOT, run_in_process, unique

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TABLES = (
    "CREATE TABLE orders (id bigint, cents bigint); CREATE TABLE totals (customer text, cents bigint);"
    "CREATE TABLE counts (partition int, count bigint)"
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [each for each in PAGES if blocks(each, language)], ids=lambda each: each.name
    )


@pytest.fixture
def shop(plain, monkeypatch, tmp_path):
    """A topic and tables as the docs name them. Streams end once they have caught up."""
    run = Stream.run
    monkeypatch.setattr(Stream, "run", lambda self, handler, until=None: run(self, handler, until="caught_up"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OFFSETS_STORE", plain.url)
    for topic in ("orders", "order-copies"):
        plain.cluster.ensure_topic(topic, 1, {})
    if not plain.high_watermark("orders"):
        plain.send([json.dumps({"id": n, "customer": "c", "cents": 5}).encode() for n in range(3)], topic="orders")
    plain.sql(TABLES)
    plain.here = lambda text: text.replace("postgresql://shop:shop@localhost/shop", plain.url).replace(
        "localhost:9092", plain.kafka.servers
    )
    return plain


@pages_with("python")
def test_python(page, shop, spark, tmp_path):
    names = {}
    for code in blocks(page, "python"):
        exec(shop.here(code), names)
        if code.startswith("def load"):
            assert shop.run(names["load"], job=unique("docs"), topics=["orders"], engine="spark").records == 3
    for test in (value for name, value in names.items() if name.startswith("test_")):
        test(tmp_path)
    assert all(job["total_lag"] == 0 for job in shop.jobs.show())
    if page.name in ("README.md", "api.md"):
        assert shop.sql("SELECT sum(cents) FROM orders") == [(15,)]


@pages_with("sh")
def test_commands(page, shop):
    if page.name != "operations.md":
        shop.run(print, job="orders", topics=["orders"])
    for line in "".join(blocks(page, "sh")).splitlines():
        command, _, output = shop.here(line).partition(" > ")
        _, *words = shlex.split(command, comments=True)
        # These never end, so only their options are checked.
        result = run_in_process(*words, *["--help"] * bool({"ui", "--watch"} & set(words)))
        assert result.exit_code == 0, line
        Path(output or "output").write_text(result.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda each: each.name)
def test_links(page):
    targets = [each.partition("#")[0] for each in re.findall(r"\]\(([^)]+)\)", page.read_text())]
    assert [each for each in targets if not (page.parent / each).exists()] == []


def test_every_argument_of_a_stream_is_described():
    described = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(inspect.signature(offsets.DirectStream).parameters) - set(described) == {"job"}


def test_the_manifests_command_loads_orders(shop, spark, monkeypatch):
    pod = yaml.safe_load((ROOT / "examples/kubernetes.yml").read_text())["spec"]["template"]["spec"]
    _, script, _, topic = pod["containers"][0]["command"]
    monkeypatch.setattr("sys.argv", [script, shop.kafka.servers, topic])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert shop.sql("SELECT sum(cents) FROM orders") == [(15,)]
    assert (
        pod["terminationGracePeriodSeconds"]
        > inspect.signature(offsets.DirectStream).parameters["drain_timeout"].default
    )


def test_debezium(spark, database_url):
    def change(op, before, after):
        return {
            "op": op,
            **{name: row and {"id": row[0], "email": row[1]} for name, row in (("before", before), ("after", after))},
        }

    example = runpy.run_path(str(ROOT / "examples/debezium.py"))
    changes = [change("r", None, (1, "a")), change("c", None, (2, "b")), change("u", (1, "a"), (1, "c"))]
    changes += [change("d", (2, "b"), None), None, change("d", (1, "c"), None), None, change("c", None, (1, "d"))]
    written = run_batch(example["mirror"], changes, engine=spark, setup=example["TABLE"], store=database_url)
    assert written.tables == {"customers": [{"id": 1, "email": "d"}]}


def test_totals(database_url):
    example = runpy.run_path(str(ROOT / "examples/totals.py"))
    orders = [{"customer": "a", "cents": cents} for cents in (3, 9, 4)]
    written = run_batch(example["add_up"], orders, setup=example["TABLE"], store=database_url)
    assert written.tables == {"totals": [{"customer": "a", "cents": 16, "largest": 9}]}
