"""Where each flag of `reset` leads. The rules are those of kafka-consumer-groups.sh."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from offsets.bounds import checked_bound
from offsets.errors import ConfigError
from offsets.kafka.cluster import Cluster
from offsets.model import REPLAY_SUFFIX, Event, JobState, Log, Partition, Positions, ends_of, listed, starts_of
from offsets.operations.files import read_text
from offsets.operations.formats import parse_duration, parse_moment, parse_positions, parse_scope
from offsets.operations.moves import Move
from offsets.planning import history_order, in_order
from offsets.source import find_truncations, get_newest_epochs, require_topic_ids
from offsets.stores import Store

# These need the log to be the one that the job read.
_RELATIVE = ("to_current", "shift_by", "to_batch")


def plan_replay_reset(store: Store, from_file: str | os.PathLike[str] | None, state: JobState) -> Move:
    """The log of a replay is the list of dead letters, whose offsets are their numbers."""
    span = store.dead_letter_span(state.job.removesuffix(REPLAY_SUFFIX))
    positions = parse_positions(read_text(Path(from_file)), str(from_file), [state.job]) if from_file else {}
    if positions.keys() != {span.source}:
        raise ConfigError(
            f"Job {state.job!r} is a replay. Reset it with --from-file and the one line "
            f"{span.topic},{span.partition},NUMBER, where NUMBER is that of the next dead letter to process."
        )
    return Move({span.source: min(positions[span.source], span.end)}, state.origin)


class Reset:
    def __init__(
        self, store: Store, cluster: Cluster, flag: str, value: Any, topics: Sequence[str], all_topics: bool
    ) -> None:
        if flag != "from_file" and bool(topics) == all_topics:
            raise ConfigError("Say which partitions to reset: either --all-topics, or --topic once or more.")
        self._store, self._cluster, self._flag, self._value = store, cluster, flag, value
        self._scopes = [parse_scope(each) for each in topics]

    def plan(self, state: JobState) -> Move:
        known, self._notes = state.origin, list[str]()
        own = {at.topic for at in state.positions}
        if self._flag == "from_file":
            groups = [state.job, getattr(self._store, "group", "")]
            self._listed = parse_positions(read_text(Path(self._value)), str(self._value), groups)
        named = {topic for topic, _ in self._scopes} | {at.topic for at in getattr(self, "_listed", ())}
        if foreign := sorted(named - own):
            raise ConfigError(
                f"Job {state.job!r} does not read {listed(foreign)}; it has positions in {listed(sorted(own))}."
            )
        log = self._cluster.observe(named or set(known.topics) or own)
        require_topic_ids(log, self._cluster.settings.brokers)
        # Kafka's tool goes by the high watermark.
        log = replace(log, ends=self._cluster.ends(log.ends, stable=False))
        scope = self._scope(log)
        moved = known.cluster_id not in (None, log.cluster_id)
        replaced = {
            name for name, found in log.topic_ids.items() if moved or known.topic_ids.get(name) not in (None, found)
        }
        whole = scope >= {at for at in log.ends if at.topic in replaced} and not (
            moved and named and set(known.topics) - named
        )
        if replaced and (self._flag in _RELATIVE or not whole):
            raise ConfigError(
                f"The log of {listed(sorted(replaced))} is not the one that the job read; its positions mean nothing "
                "there. Reset all its partitions, with --to-datetime, --to-earliest, --to-latest or --from-file."
            )
        wanted = self._wanted(state, log, scope)
        positions = {
            at: wanted[at] if self._flag == "to_current" else self._clamped(at, wanted[at], log) for at in sorted(scope)
        }
        positions |= {at: 0 for at in state.positions if at.topic in replaced and at not in log.ends}
        intact = {at: state.positions[at] for at in scope & state.positions.keys() if at.topic not in replaced}
        lost_from = {
            **find_truncations(self._cluster, known, log, intact),
            **{at: 0 for at in state.positions if at.topic in replaced},
        }
        # A partition outside the scope keeps its epoch, so that the next launch still sees a truncation there.
        scoped_log = replace(log, epochs={at: epoch for at, epoch in log.epochs.items() if at in scope})
        origin = replace(
            known,
            brokers=self._cluster.settings.brokers,
            cluster_id=log.cluster_id,
            topic_ids={**known.topic_ids, **log.topic_ids},
            topics=(known.topics or tuple(sorted(own))) if named else tuple(sorted(log.topic_ids)),
            epochs=get_newest_epochs(replace(known, epochs={}) if moved else known, scoped_log),
        )
        return Move(positions, origin, self._notes, frozenset(replaced), lost_from)

    def _scope(self, log: Log) -> set[Partition]:
        scope = set(getattr(self, "_listed", log.ends))
        if self._scopes:
            asked = {
                Partition(topic, number)
                for topic, numbers in self._scopes
                for number in numbers or [at.partition for at in scope if at.topic == topic] or [0]
            }
            scope = scope & asked if self._flag == "from_file" else asked
        if unknown := sorted(scope - log.ends.keys()):
            raise ConfigError(
                f"Kafka at {self._cluster.settings.brokers} has no partition {listed(unknown)}. Check it."
            )
        if not scope:
            raise ConfigError("No partition is left to reset. Check --topic, and that the job's topics still exist.")
        return scope

    def _wanted(self, state: JobState, log: Log, scope: set[Partition]) -> Positions:
        # A partition that the job has not met yet would be read from its start.
        current, value = {**log.starts, **state.positions}, self._value
        match self._flag:
            case "to_earliest":
                return log.starts
            case "to_latest":
                return log.ends
            case "to_current":
                return current
            case "to_offset":
                return dict.fromkeys(scope, value)
            case "shift_by":
                return {at: current[at] + value for at in scope}
            case "from_file":
                return self._listed
            case "to_batch":
                return {**current, **self._before_batch(state, value)}
        return self._cluster.offsets_at(self._moment(), log)

    def _moment(self) -> datetime:
        value = self._value
        if self._flag == "by_duration":
            moment = datetime.now(UTC) - (value if isinstance(value, timedelta) else parse_duration(value))
        elif isinstance(value, datetime):
            checked_bound("to_datetime", moment := value, ())
        else:
            moment, has_zone = parse_moment(value)
            self._notes += [] if has_zone else [f"{value} has no time zone, so it is taken as UTC."]
        self._notes.append(f"Going to the first records from {moment.astimezone(UTC).isoformat(' ', 'milliseconds')}.")
        return moment

    def _before_batch(self, state: JobState, number: int) -> Positions:
        before: dict[Partition, int] = {}
        after: dict[Partition, int] = {}
        found = False
        with self._store.history(state.job, max(0, state.last_batch - number) + 1000) as past:
            for entry in in_order(past):
                is_earlier = history_order(entry) < (number, 0)
                if not isinstance(entry, Event):
                    found |= entry.number == number
                    before |= ends_of(entry.ranges) if is_earlier else {}
                    after = after if is_earlier else starts_of(entry.ranges) | after
                elif not is_earlier and entry.kind in ("relocation", "data_loss") and entry.positions:
                    raise ConfigError(f"Batch {number} read a log that has since been replaced. Use --to-datetime.")
                elif is_earlier and (before or entry.after_batch == number - 1):
                    before |= entry.positions
        if not found:
            raise ConfigError(
                f"The ledger has no batch {number}. `python -m offsets history` lists those that it keeps."
            )
        return after | before

    def _clamped(self, source: Partition, wanted: int, log: Log) -> int:
        offset = min(max(wanted, log.starts[source]), log.ends[source])
        if offset != wanted:
            edge = "starts" if offset > wanted else "ends"
            self._notes.append(f"{source} goes to {offset}, where its log {edge}, instead of {wanted}.")
        return offset
