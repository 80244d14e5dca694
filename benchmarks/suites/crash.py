"""Rows repeated and rows lost after three kill -9, each followed by a restart from the job's own state."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from benchmarks.contenders import STREAMS, Contender
from benchmarks.database import Database
from benchmarks.lab import Lab
from benchmarks.report import Column, Report, Row
from benchmarks.workloads import ORDERS
from offsets import OffsetsError
from offsets.testing.processes import wait_until

(_TABLE,) = ORDERS.tables
_FEED_SECONDS = 5
# Long enough for every contender to have saved its position at least once.
_UNDISTURBED_SECONDS = 2.3
_PATIENCE_SECONDS = 20
_COLUMNS = Column("duplicates", "duplicates"), Column("lost", "lost")

Moment = Callable[[Database], Callable[[], bool]]


def _just_after_a_commit(database: Database) -> Callable[[], bool]:
    def count() -> int:
        return int(database.value(f"SELECT count(*) FROM {_TABLE}"))

    before = count()
    return lambda: count() > before


def _during_a_write(database: Database) -> Callable[[], bool]:
    return lambda: database.is_being_written(_TABLE)


def _by_the_clock(database: Database) -> Callable[[], bool]:
    return lambda: True


_MOMENTS: tuple[Moment, ...] = (_just_after_a_commit, _during_a_write, _by_the_clock)


def run(lab: Lab) -> Iterator[Report]:
    share = max(5000, lab.records // 60)
    report = Report("crash", {"records": share * (len(_MOMENTS) + 1), "kills": len(_MOMENTS)}, _COLUMNS)
    for contender in lab.chosen(*STREAMS):
        with lab.attempt(f"crash: {contender.name}"):
            report.rows[contender.name] = _measure(lab, contender, share)
    report.notes.append(
        "Killed while records arrive: just after a commit, during a write, and by the clock. "
        "A zero shows that these kills did no harm, not that none could."
    )
    yield report


def _measure(lab: Lab, contender: Contender, share: int) -> Row:
    database = lab.database
    with lab.topic(ORDERS, share * (len(_MOMENTS) + 1)) as topic:
        values, job = list(topic.values()), lab.job(contender, topic)
        for life, moment in enumerate([*_MOMENTS, None]):
            first = life * share
            # A row of these shows that the job is up and has caught up.
            flowing = first + ORDERS.partitions
            topic.send(values[first:flowing])
            with ThreadPoolExecutor(1) as feeder, job.launch() as child:
                job.wait_for_id(child, first)
                feed = feeder.submit(topic.send_steadily, values[flowing : first + share], share / _FEED_SECONDS)
                if moment:
                    time.sleep(_UNDISTURBED_SECONDS)
                    has_come = moment(database)
                    while not (has_come() or feed.done()):
                        time.sleep(0.002)
                else:
                    feed.result()
                    job.wait_for_id(child, topic.count - ORDERS.partitions)
                    _wait_for_stragglers(database, topic.count)
            feed.result()
        found = database.contents(ORDERS, _TABLE)
        # A row that arrived changed is neither a duplicate nor a loss, but must not pass.
        changed = f"SELECT {ORDERS.columns} FROM {_TABLE} EXCEPT {ORDERS.rows(topic.count)}"
        if database.value(f"SELECT EXISTS ({changed})"):
            raise OffsetsError("The table holds rows that were never produced.")
        return {"duplicates": found.rows - found.distinct_ids, "lost": topic.count - found.distinct_ids}


def _wait_for_stragglers(database: Database, count: int) -> None:
    def complete() -> bool:
        time.sleep(0.5)
        return bool(database.value(f"SELECT count(DISTINCT id) FROM {_TABLE}") >= count)

    # What is still missing then is reported as lost.
    with suppress(OffsetsError):
        wait_until(complete, "every row", _PATIENCE_SECONDS)
