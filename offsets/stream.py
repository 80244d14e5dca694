"""The direct stream: a loop of bounded reads with explicit offsets."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from offsets.arguments import one_of
from offsets.batch import Handler
from offsets.bounds import Bound, Until, checked_bound
from offsets.commit import process_batch
from offsets.engines import Engine
from offsets.errors import ConfigError
from offsets.gate import StopSource
from offsets.kafka.cluster import Cluster
from offsets.kafka.settings import KafkaArgument, KafkaSettings
from offsets.launch import Prepared
from offsets.model import Change, JobState, Log, Ranges, ends_of, size_of
from offsets.monitor.listener import Listener
from offsets.planning import backlog, capped, rejoined, split_expired
from offsets.replay import KafkaStream
from offsets.run import Run
from offsets.source import Source, Topics, checked_topics
from offsets.stores import StoreArgument

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


# With interval=0 an idle job must still not spin.
_SHORTEST_POLL = 0.01


class DirectStream(KafkaStream):
    """A Kafka stream whose output and positions commit together. docs/api.md has each argument."""

    def __init__(
        self,
        job: str,
        *,
        kafka: KafkaArgument,
        topics: Topics,
        store: StoreArgument = None,
        engine: str | SparkSession = "spark",
        start: Bound = "earliest",
        interval: float = 1.0,
        max_offsets: int | None = None,
        headers: bool = False,
        on_data_loss: str = "fail",
        if_running: str = "take_over",
        stop_on: Sequence[StopSource] = (),
        drain_timeout: float = 1200,
        listeners: Sequence[Listener] = (),
        max_dead_letters: float = 0.5,
        reader_options: Mapping[str, Any] | None = None,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            job,
            KafkaSettings(kafka, client_options, reader_options),
            store,
            interval=interval,
            if_running=if_running,
            stop_on=stop_on,
            drain_timeout=drain_timeout,
            listeners=listeners,
            max_dead_letters=max_dead_letters,
        )
        if max_offsets is not None and (type(max_offsets) is not int or max_offsets < 1):
            raise ConfigError(f"max_offsets must be a whole number, 1 or more; not {max_offsets!r}.")
        self._topics = checked_topics(topics)
        self._engine = one_of("engine", engine, "spark", "arrow") if isinstance(engine, str) else engine
        self._start = checked_bound("start", start, ("earliest", "latest"))
        self._max_offsets, self._headers = max_offsets, bool(headers)
        self._skip_losses = one_of("on_data_loss", on_data_loss, "fail", "skip") == "skip"

    @contextmanager
    def _prepare(self, state: JobState, handler: Handler, until: Bound | None) -> Iterator[Prepared]:
        limit = Until(until)
        source = Source(Cluster(self._settings), self._topics, self._start, self._skip_losses)
        log = source.observe(state)
        limit.at_launch(log)
        # The wrong cluster, or a bad start, is refused here.
        source.reconcile(state, log)
        with closing(self._open_engine()) as engine:

            def work(run: Run) -> str:
                if run.retrying(lambda: run.state.origin.cluster_id) is None:
                    # "latest" means at launch, not once Spark is up.
                    run.retrying(partial(self._follow, run, source, engine, log))
                return run.loop(partial(self._step, run, source, engine, handler, limit), on_retry=engine.reset)

            yield engine.spark, work

    def _step(self, run: Run, source: Source, engine: Engine, handler: Handler, until: Until) -> str | None:
        """Process one batch, or wait for one. Returns why the run is over, if it is."""
        if reason := run.pass_gate():
            return reason
        run.reporter.looking()
        next_start, observed_at = time.monotonic() + self._interval, datetime.now(UTC)
        log = source.observe(run.state)
        state = self._follow(run, source, engine, log)
        if state.pending and state.is_publishing:
            readable, losses = source.split_publishing_batch(state, log)
            with closing(engine.read(readable, may_shorten=False)) as records:
                source.confirm(log, records.ranges)
                process_batch(run, state.pending, records, handler, losses)
            return None
        ends = {
            at: end for at, end in until.ends(source.cluster, log, observed_at).items() if source.subscribes(at.topic)
        }

        if wanted := state.pending.ranges if state.pending else backlog(state.positions, ends):
            readable, expired = split_expired(wanted, log.starts)
            losses = source.accept_expired(expired)
            self._record_gaps(run, expired)
            cap = None if state.pending else self._max_offsets
            records = engine.read(capped(readable, cap), may_shorten=not (state.pending or cap))
            with closing(records):
                source.confirm(log, records.ranges)
                if reason := run.pass_gate():
                    return reason
                plan = state.pending or state.next_plan(rejoined(expired, records.ranges))
                lag = size_of(backlog({**state.positions, **ends_of(plan.ranges)}, ends))
                process_batch(run, plan, records, handler, losses, lag)

        if until.is_reached(run.state.positions, log):
            return until.reason
        if not backlog(run.state.positions, ends):
            run.gate.wait(max(next_start - time.monotonic(), 0 if wanted else _SHORTEST_POLL))
        return None

    def _record_gaps(self, run: Run, expired: Ranges) -> None:
        """After a rewind, the dead letters of `expired` records are live again, since the job cannot reread them."""
        state = run.state
        if expired and state.origin.spans:
            after = {**state.positions, **ends_of(expired)}
            run.apply(Change(state.origin.record_moves(state.positions, after, {}, state.last_batch)))

    def _follow(self, run: Run, source: Source, engine: Engine, log: Log) -> JobState:
        if change := source.reconcile(run.state, log):
            run.apply(change)
            # After a loss or an election, what was read ahead may no longer be in the log.
            engine.reset()
        return run.state

    def _open_engine(self) -> Engine:
        if self._engine == "arrow":
            from offsets.engines.arrow import ArrowEngine

            return ArrowEngine(self._settings, self._headers)
        from offsets.engines.session import session_for
        from offsets.engines.spark import SparkEngine

        return SparkEngine(session_for(self._engine, self.job), self._settings, self._headers)
