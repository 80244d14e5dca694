"""Keeps a job's positions in step with the log: new partitions, and every kind of loss."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from offsets.bounds import resolve_start
from offsets.errors import ConfigError, DataLossError, UnavailableError
from offsets.generations import create_next_generation
from offsets.kafka.cluster import Cluster
from offsets.kafka.epochs import cuts
from offsets.model import Change, Event, JobState, Log, Origin, Positions, Ranges, ends_of, listed
from offsets.planning import split_expired

Topics = str | Sequence[str] | re.Pattern[str]

_TOPIC_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")
# A broker that has just started may not know every topic yet.
_SECONDS_TO_DOUBT_ABSENCE = 3
_REWIND = "Or move the job: python -m offsets reset JOB --all-topics --to-datetime TIME --bootstrap-server BROKERS"


def checked_topics(topics: Topics) -> tuple[str, ...] | re.Pattern[str]:
    if isinstance(topics, re.Pattern):
        return topics
    names = (topics,) if isinstance(topics, str) else tuple(topics) if isinstance(topics, Collection) else ()
    if not names or not all(isinstance(name, str) and _TOPIC_NAME.fullmatch(name) for name in names):
        raise ConfigError(f"topics must be a list of topic names, or a pattern from re.compile(); not {topics!r}.")
    return tuple(sorted(set(names)))


def get_newest_epochs(known: Origin, log: Log) -> dict[str, int]:
    """A deposed leader may still answer with its old epoch; only a new topic starts again from zero."""
    replaced = {topic for topic, topic_id in log.topic_ids.items() if known.topic_ids.get(topic) != topic_id}
    kept = {name: epoch for name, epoch in known.epochs.items() if name.partition(":")[0] not in replaced}
    return kept | {str(at): max(epoch, kept.get(str(at), epoch)) for at, epoch in log.epochs.items()}


def require_topic_ids(log: Log, brokers: str) -> None:
    if without_id := sorted(topic for topic, topic_id in log.topic_ids.items() if topic_id is None):
        raise ConfigError(
            f"Kafka at {brokers} reports no topic id for {listed(without_id)}, so a recreated topic would be read "
            "from the old offsets and lose records. Use Kafka 2.8 or later, with inter.broker.protocol.version "
            "2.8 or later."
        )


def find_truncations(cluster: Cluster, known: Origin, log: Log, reach: Positions) -> Positions:
    """Where the log was cut below `reach`, or below the offsets that the job was rewound from."""
    rewound = {record.source: record.offset for record in known.rewound_from}
    reach = {at: max(offset, rewound.get(at, 0)) for at, offset in reach.items()}
    ends = cluster.ends((at for at, end in log.ends.items() if reach.get(at, 0) > end), stable=False)
    short = {at: end for at, end in ends.items() if reach[at] > end}
    epochs = {at: then for at, now in log.epochs.items() if (then := known.epochs.get(str(at), now)) < now}
    # Asked from the log's end, the broker still tells if the cut lies further back.
    elected = {at: offset for at in epochs if (offset := short.get(at, reach.get(at, 0))) > log.starts[at]}
    return short | cuts(cluster.settings, elected, epochs)


class _Loss(NamedTuple):
    # See `Change.lost_from`.
    lost_from: Positions
    # None if the job does not need the lost records.
    description: str | None = None
    remedy: str = ""
    positions: Positions | None = None


class Source:
    """`skip_losses` is None for a stream that has no `on_data_loss`."""

    def __init__(
        self,
        cluster: Cluster,
        topics: tuple[str, ...] | re.Pattern[str],
        start: str | datetime | Positions,
        skip_losses: bool | None,
    ) -> None:
        self.cluster, self._topics, self._start, self._skip_losses = cluster, topics, start, skip_losses
        self._last: Log | None = None

    def observe(self, state: JobState) -> Log:
        """The log of the job's topics, and of any that its unfinished batch still needs."""
        planned = {each.topic for each in state.pending.ranges} if state.pending else set()
        expected = planned | {topic for topic in state.origin.topics if self.subscribes(topic)}
        if isinstance(self._topics, re.Pattern):
            wanted, unseen = set(self.cluster.matching(self._topics)), set()
        else:
            wanted, unseen = set(self._topics), set(self._topics) - state.origin.topic_ids.keys()
        is_caught_up = self._last and not state.pending and self._last.ends.items() <= state.positions.items()
        consumed = self._last if is_caught_up else None
        deadline = time.monotonic() + _SECONDS_TO_DOUBT_ABSENCE
        while (expected | unseen) - (log := self.cluster.observe(wanted | expected, consumed)).topic_ids.keys():
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
        if unknown := sorted(unseen - log.topic_ids.keys()):
            raise ConfigError(
                f"Kafka at {self.cluster.settings.brokers} has no topic {listed(unknown)}. "
                "Create it, or correct the name."
            )
        require_topic_ids(log, self.cluster.settings.brokers)
        self._last = log
        return log

    def subscribes(self, topic: str) -> bool:
        return bool(self._topics.fullmatch(topic)) if isinstance(self._topics, re.Pattern) else topic in self._topics

    def reconcile(self, state: JobState, log: Log) -> Change | None:
        """What must be stored before the job reads from `log`. Raises if that would lose records.

        A publishing batch is finished first, whatever has happened to the log; see `split_publishing_batch`.
        """
        known = state.origin
        if known.cluster_id not in (None, log.cluster_id):
            raise DataLossError(
                f"Job {state.job!r} has its positions in Kafka cluster {known.cluster_id}, but "
                f"{self.cluster.settings.brokers} is another cluster, {log.cluster_id}, where offsets mean "
                f"other records. Point the job at the right brokers. {_REWIND}"
            )
        if state.is_publishing:
            return None
        losses = list(self._losses(state, log))
        lost_from = {at: offset for loss in losses for at, offset in loss.lost_from.items()}
        events = [self._loss(loss.description, loss.remedy, loss.positions) for loss in losses if loss.description]
        # The offsets of the unfinished batch may now mean other records.
        generation = create_next_generation(state.generation) if any(event.positions for event in events) else None
        if known.cluster_id is None and not state.positions:
            events.append(Event("start", "The job started.", resolve_start(self._start, self.cluster, log)))
        elif new := {source: log.starts[source] for source in log.starts.keys() - state.positions.keys()}:
            if known.cluster_id is None and (unread := {at.topic for at in state.positions} - log.topic_ids.keys()):
                raise ConfigError(
                    f"Job {state.job!r} has imported offsets for {listed(sorted(unread))}, which it does not read, and "
                    f"none for {listed(sorted(new))}. If a name was mistyped, records would repeat. Import these too."
                )
            events.append(Event("new_partitions", f"Now reading {listed(sorted(new))} too, from the start.", new))
        topics = tuple(sorted(filter(self.subscribes, log.topic_ids)))
        origin = replace(
            known,
            brokers=self.cluster.settings.brokers,
            cluster_id=log.cluster_id,
            topic_ids={**known.topic_ids, **log.topic_ids},
            topics=topics,
            checkpoint=None,
            epochs=get_newest_epochs(known, log),
        )
        return Change(origin, tuple(events), generation, lost_from) if events or losses or origin != known else None

    def split_publishing_batch(self, state: JobState, log: Log) -> tuple[Ranges, list[Event]]:
        """The parts of the unfinished batch that the log still has, and the loss of the rest."""
        assert state.pending is not None
        lost_from = {at: offset for loss in self._losses(state, log) for at, offset in loss.lost_from.items()}
        cut_at = {source: lost_from.get(source, end) for source, end in ends_of(state.pending.ranges).items()}
        lost, intact = split_expired(state.pending.ranges, cut_at)
        readable, expired = split_expired(intact, log.starts)
        events = self.accept_expired(expired)
        if lost:
            description = (
                f"The unfinished batch {state.pending.number} reads {listed(lost)}, whose topic was deleted, "
                "recreated or truncated. Those records may be in some of its outputs and not in others."
            )
            events.append(self._loss(description, "finish the batch without them"))
        return readable, events

    def accept_expired(self, expired: Ranges) -> list[Event]:
        if not expired:
            return []
        return [self._loss(f"Kafka deleted {listed(expired)} before the job read them.", "go on after the gap")]

    def confirm(self, log: Log, ranges: Ranges) -> None:
        """Raise if a topic was replaced while `ranges` were being read."""
        topics = {each.topic for each in ranges}
        if self.cluster.describe(topics)[0] != {topic: log.topic_ids[topic] for topic in topics}:
            raise UnavailableError(f"One of the topics {listed(sorted(topics))} changed while it was read.")

    def _losses(self, state: JobState, log: Log) -> Iterator[_Loss]:
        known, replaced = state.origin, set()
        for topic in known.topics:
            if self.subscribes(topic) and topic not in log.topic_ids:
                deleted = {at: 0 for at in state.positions if at.topic == topic}
                yield _Loss(
                    deleted, f"The topic {topic} was deleted, with any records not yet read.", "go on without it"
                )
        for topic, topic_id in log.topic_ids.items():
            if known.topic_ids.get(topic) not in (None, topic_id):
                replaced.add(topic)
                stood = listed(f"{at} at {offset}" for at, offset in state.positions.items() if at.topic == topic)
                ends = listed(f"{at} at {offset}" for at, offset in log.ends.items() if at.topic == topic)
                # Partitions that the new topic lacks would start at zero if they were added.
                restart = {at: log.starts.get(at, 0) for at in state.positions if at.topic == topic}
                yield _Loss(
                    dict.fromkeys(restart, 0),
                    f"The topic {topic} was deleted and recreated: its id was {known.topic_ids[topic]} and is "
                    f"{topic_id}. The job had {stood}; the new log ends {ends}.",
                    "read the new topic from its start",
                    restart,
                )
        kept = {at: offset for at, offset in state.positions.items() if at.topic in log.topic_ids.keys() - replaced}
        if missing := sorted(at for at in kept.keys() - log.ends.keys() if kept[at]):
            # A topic of the same id never loses partitions, so then the answer is stale.
            kind = UnavailableError if known.topic_ids.get(missing[0].topic) else ConfigError
            raise kind(f"Kafka does not list {listed(missing)}, where the job has positions. Check the brokers.")
        reach = kept | {
            at: end for at, end in ends_of(state.pending.ranges if state.pending else ()).items() if at in kept
        }
        truncations = find_truncations(self.cluster, known, log, reach)
        if cut := {at: end for at, end in truncations.items() if end < reach[at]}:
            where = listed(f"{at} was cut at {end}, and the job had reached {reach[at]}" for at, end in cut.items())
            positions = {at: min(kept[at], end) for at, end in cut.items()}
            yield _Loss(truncations, f"The log was truncated: {where}.", "go on from the cut", positions)
        elif truncations:
            yield _Loss(truncations)

    def _loss(self, what: str, remedy: str, positions: Positions | None = None) -> Event:
        if not self._skip_losses:
            skip_advice = f"To accept the loss and {remedy}, run with on_data_loss='skip'. "
            raise DataLossError(
                f"{what} No position moved. {'' if self._skip_losses is None else skip_advice}"
                "To choose where to go on, use `python -m offsets reset`."
            )
        return Event("data_loss", f"{what} Skipped, as on_data_loss allows.", positions or {})
