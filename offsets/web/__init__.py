"""The web page: a thin face over `offsets.Jobs`."""

from __future__ import annotations

from collections.abc import Callable
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlsplit

from offsets.errors import ConfigError, OffsetsError
from offsets.jobs import Jobs
from offsets.serving import Address, HttpHandler, Server

_STATIC = {
    "/": ("index.html", "text/html"),
    "/app.js": ("app.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/style.css": ("style.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_BATCHES_CHARTED = 120
_PAYLOAD_SHOWN = 300


def _overview(jobs: Jobs, _: str) -> Any:
    return {"jobs": [report | {"partitions": len(report["partitions"])} for report in jobs.show()]}


def _detail(jobs: Jobs, job: str) -> Any:
    [report] = jobs.show(job)
    letters = [
        {name: letter[name] for name in ("at", "topic", "partition", "offset", "reason", "replayed")}
        | {"value": letter["value"] and letter["value"][:_PAYLOAD_SHOWN].decode(errors="backslashreplace")}
        for letter in jobs.dead_letters(job, limit=20)
    ]
    history = [entry | {"ranges": None, "positions": None} for entry in jobs.past(job, _BATCHES_CHARTED)]
    return report | {"history": history, "dead_letters": letters}


_ROUTES: dict[tuple[str, str], Callable[[Jobs, str], Any]] = {
    ("GET", "/api/jobs"): _overview,
    ("GET", "/api/job"): _detail,
    ("POST", "/api/stop"): lambda jobs, job: jobs.stop(job, timeout=None),
    ("POST", "/api/pause"): lambda jobs, job: jobs.pause(job, timeout=None),
    ("POST", "/api/resume"): lambda jobs, job: jobs.resume(job),
}


def serve(open_jobs: Callable[[], Jobs], address: Address) -> Server:
    """Each request opens the store for itself, so a slow one holds up no other."""

    class Handler(HttpHandler):
        def is_public(self, path: str) -> bool:
            return path in _STATIC

        def answer(self, method: str, path: str) -> None:
            if method == "GET" and path in _STATIC:
                name, kind = _STATIC[path]
                return self.send(200, f"{kind}; charset=utf-8", (files(__package__) / "static" / name).read_bytes())
            if (method, path) not in _ROUTES:
                return self.send_json(404, {"error": "There is no such page."})
            job = parse_qs(urlsplit(self.path).query).get("job", [""])[0]
            try:
                return self.send_json(200, _ROUTES[method, path](open_jobs(), job.replace("\0", "")))
            except OffsetsError as error:
                return self.send_json(404 if isinstance(error, ConfigError) else 503, {"error": str(error)})

    return Server(address, Handler)
