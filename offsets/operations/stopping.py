"""Asks a running job to stop or pause, and waits for its answer."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from urllib.parse import quote, urlsplit, urlunsplit

from offsets.errors import ConfigError, OffsetsError, UnavailableError
from offsets.model import SILENCE_SECONDS, JobStatus
from offsets.operations.moves import who
from offsets.redaction import without_credentials
from offsets.stores import Store

Progress = Callable[[str], None]
_POLL_SECONDS = 0.1
_SECONDS_FOR_YARN = 60


def watch(store: Store, job: str, done: Callable[[JobStatus], object], timeout: float, progress: Progress) -> JobStatus:
    """The job's status once `done` holds, or at the timeout."""
    start = told = time.monotonic()
    while not done(status := store.status(job)) and time.monotonic() - start < timeout:
        if time.monotonic() - told > 2:
            told, batch = time.monotonic(), status.state.pending
            progress(f"Waited {told - start:.0f} s for {f'batch {batch.number}' if batch else 'an answer'}.")
        time.sleep(_POLL_SECONDS)
    return status


def stop_job(store: Store, job: str, timeout: float | None, yarn: str | None, progress: Progress) -> str:
    """Says how the run ended. With no `timeout` it only asks."""
    status = store.status(job)
    # A run that hangs may be silent too, and YARN can tell.
    if status.run is None or not (status.alive or (yarn and not status.run.clean)):
        return f"Job {job} is not running: it is {status.phase}."
    if yarn and not str(status.run.driver.get("application_id")).startswith("application_"):
        raise ConfigError(f"Job {job!r} does not run on YARN. Leave out --yarn.")
    store.post(job, stop_request=f"a stop request by {who()}")
    if timeout is None:
        return f"Job {job} was asked to stop."
    # On YARN a crash is followed by another attempt, which answers the request.
    status = watch(store, job, lambda now: (now.run and now.run.clean) or not (yarn or now.alive), timeout, progress)
    assert status.run is not None
    if status.run.clean:
        outcome = f"Job {job} has stopped, after batch {status.state.last_batch}."
    elif yarn:
        application = status.run.driver["application_id"]
        _kill_application(yarn, application)
        watch(store, job, lambda now: not now.alive, 2 * SILENCE_SECONDS, progress)
        outcome = f"Job {job} did not stop in {timeout:g} s, so {application} was killed. The next run ends its batch."
    elif status.alive:
        raise OffsetsError(
            f"Job {job!r} is still running after {timeout:g} s. The request stands; run stop again to wait on."
        )
    else:
        raise OffsetsError(
            f"Job {job!r} crashed before it answered: {status.run.reason}. The request stands, so its next run will "
            f"complete the batch and stop. To withdraw it: python -m offsets resume {job}"
        )
    store.post(job, stop_request=None)
    return outcome


def _kill_application(resource_manager: str, application: str) -> None:
    from urllib.request import Request, urlopen

    parts = urlsplit(resource_manager)
    if parts.scheme not in ("http", "https") or "@" in parts.netloc:
        raise ConfigError("--yarn takes the ResourceManager's web address, such as http://host:8088?user.name=me.")
    url = urlunsplit(
        parts._replace(path=f"{parts.path.rstrip('/')}/ws/v1/cluster/apps/{quote(application, safe='')}/state")
    )
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    deadline = time.monotonic() + _SECONDS_FOR_YARN
    try:
        while time.monotonic() < deadline:
            with urlopen(Request(url, b'{"state": "KILLED"}', headers, method="PUT"), timeout=10) as answer:
                if json.load(answer)["state"] in ("KILLED", "FINISHED", "FAILED"):
                    return
            time.sleep(_POLL_SECONDS)
        raise TimeoutError("it is still running")
    except (OSError, ValueError, KeyError) as error:
        raise UnavailableError(
            f"Could not kill {application} at {without_credentials(resource_manager)}: {error}. "
            f"The stop request stands. Run: yarn application -kill {application}"
        ) from None
