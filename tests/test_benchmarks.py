"""The benchmark leans on the library's inner parts, so a change there can break it. No time is judged here."""

import json
import subprocess
import sys

import pytest

from tests.support.world import ROOT


@pytest.mark.slow
def test_the_benchmark_fills_and_checks_every_sink(tmp_path):
    results = tmp_path / "results.json"
    options = ["--only", "offsets-arrow", "--records", "3000", "--results", results]
    command = [sys.executable, "-m", "benchmarks", "sinks", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    measured = {name: list(report["rows"]) for name, report in json.loads(results.read_text()).items()}
    assert measured == {f"sink: {sink}": ["offsets-arrow"] for sink in ("upsert", "kafka", "files", "delta")}
