"""Exactly-once output, positions and the gate for an existing streaming DataFrame."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from offsets.arguments import one_of
from offsets.batch import Handler
from offsets.checkpoint import Checkpoint
from offsets.commit import process_batch
from offsets.engines import Engine
from offsets.errors import BatchError, ConfigError, OffsetsError
from offsets.filesystems import locate
from offsets.following import BatchBoundaryError, QueryFollower
from offsets.gate import StopSource
from offsets.kafka.settings import KafkaArgument
from offsets.launch import Prepared
from offsets.model import JobState
from offsets.monitor.listener import Listener
from offsets.redaction import without_credentials
from offsets.replay import KafkaStream
from offsets.run import Run
from offsets.stores import StoreArgument

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class StructuredStream(KafkaStream):
    """Runs a streaming DataFrame that reads Kafka. `batch.records` is the query's output.

    `kafka` is needed only where librdkafka cannot use the options of the frame's own source.
    """

    def __init__(
        self,
        job: str,
        frame: DataFrame,
        *,
        checkpoint: str | os.PathLike[str],
        store: StoreArgument = None,
        output_mode: str = "append",
        interval: float = 1.0,
        kafka: KafkaArgument | None = None,
        if_running: str = "take_over",
        stop_on: Sequence[StopSource] = (),
        drain_timeout: float = 1200,
        listeners: Sequence[Listener] = (),
        max_dead_letters: float = 0.5,
    ) -> None:
        from offsets.engines.queries import source_settings

        if not getattr(frame, "isStreaming", False) or "_jdf" not in vars(frame):
            raise ConfigError("frame must be a streaming DataFrame from spark.readStream, on a classic session.")
        super().__init__(
            job,
            source_settings(frame, kafka),
            store,
            interval=interval,
            if_running=if_running,
            stop_on=stop_on,
            drain_timeout=drain_timeout,
            listeners=listeners,
            max_dead_letters=max_dead_letters,
        )
        self._frame, self._checkpoint = frame, os.fspath(checkpoint)
        self._output_mode = one_of("output_mode", output_mode, "append", "update", "complete")

    def _open_engine(self) -> Engine:
        from offsets.engines.spark import SparkEngine

        return SparkEngine(self._frame.sparkSession, self._settings, headers=False)

    @contextmanager
    def _prepare(self, state: JobState, handler: Handler, until: Any) -> Iterator[Prepared]:
        if until not in (None, "caught_up"):
            raise ConfigError("A StructuredStream runs until it is stopped, or with until='caught_up'.")
        spark = self._frame.sparkSession
        location = locate(self._checkpoint, spark)
        # The JVM may have another working folder.
        path = (
            os.path.abspath(self._checkpoint) if location.is_local and ":" not in self._checkpoint else self._checkpoint
        )
        checkpoint = Checkpoint(location, without_credentials(path))
        follower = QueryFollower(checkpoint, self._settings)
        follower.check_at_launch(state)
        trigger: dict[str, Any] = {"processingTime": f"{round(self._interval * 1000)} milliseconds"}
        writer = self._frame.writeStream.outputMode(self._output_mode).option("checkpointLocation", path)
        writer = writer.trigger(**({"availableNow": True} if until else trigger))

        def run_query(run: Run) -> str:
            try:
                return _Query(run, handler, follower).drive(writer)
            except BatchBoundaryError as error:
                # On a restart, Spark runs a batch that is planned but not committed with the offsets in its log.
                _overwrite_file(spark, f"{path}/offsets/{error.batch_id}", error.offsets_text)
            return _Query(run, handler, follower).drive(writer)

        yield spark, run_query


def _overwrite_file(spark: Any, path: str, text: str) -> None:
    """Through Hadoop, which also rewrites the file's checksum."""
    from py4j.protocol import Py4JError

    try:
        file = spark._jvm.org.apache.hadoop.fs.Path(path)
        file_system = file.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
        with closing(file_system.create(file, True)) as output:
            output.write(text.encode())
    except Py4JError as error:
        cause = " ".join(without_credentials(error).splitlines()[:2])
        raise BatchError(
            f"Could not write {without_credentials(path)}: {cause}. No position moved. Delete that file, check the "
            "user's rights on the checkpoint, and start the job again."
        ) from None


class _Query:
    """Spark calls `_on_batch` on a thread of its own, while `drive` waits for the moment to stop."""

    def __init__(self, run: Run, handler: Handler, follower: QueryFollower) -> None:
        self._run, self._handler, self._follower = run, handler, follower
        self._in_batch = threading.Lock()
        self._stopped = threading.Event()
        self._failure: BaseException | None = None
        self._last_batch: int | None = None

    def drive(self, writer: Any) -> str:
        run = self._run
        # Stopping interrupts Spark, so it happens only while no batch can be inside the handler.
        if reason := run.retrying(run.pass_gate):
            return reason
        query = writer.foreachBatch(self._on_batch).start()
        try:
            while query.isActive and not self._failure:
                if not self._in_batch.acquire(timeout=0.1):
                    continue
                try:
                    if reason := run.retrying(run.pass_gate):
                        self._let_spark_commit(query)
                        self._stopped.set()
                        return reason
                finally:
                    self._in_batch.release()
                run.gate.wait(0.1)
                time.sleep(0.005)
            if self._failure:
                raise self._failure
            query.awaitTermination()
            return "caught_up"
        finally:
            self._stopped.set()
            with suppress(Exception):
                query.stop()

    def _on_batch(self, frame: DataFrame, batch_id: int) -> None:
        with self._in_batch:
            try:
                if not self._stopped.is_set() and not self._run.retrying(self._run.pass_gate):
                    self._run.retrying(partial(self._process, frame, batch_id))
                    self._last_batch = batch_id
                    return
            except BaseException as error:
                self._failure = error
        # Returning would tell Spark that the batch is done.
        self._stopped.wait()
        # The stop's interrupt ends this with the one error that Spark does not log as a failure.
        frame.sparkSession._jvm.Thread.sleep(2000)  # type: ignore[union-attr]
        raise OffsetsError("The job is stopping; the next run will process this batch.")

    def _process(self, frame: DataFrame, batch_id: int) -> None:
        from offsets.engines.queries import QueryOutput

        run = self._run
        run.reporter.looking()
        plan, change = self._follower.plan(run.state, batch_id)
        if plan is None:
            # Committed before a crash. Unless the frame is consumed, Spark's state misses this batch.
            return frame.write.format("noop").mode("overwrite").save()
        if change:
            run.apply(change)
            plan = replace(plan, generation=run.state.generation)
        with closing(QueryOutput(plan.ranges, frame)) as output:
            if plan.ranges or output.count or run.state.pending:
                process_batch(run, plan, output, self._handler)
        return None

    def _let_spark_commit(self, query: Any) -> None:
        """Not needed for safety; it spares the next run from computing the last batch again."""
        deadline = time.monotonic() + 5
        while self._last_batch is not None and query.isActive and time.monotonic() < deadline:
            if self._follower.checkpoint.is_committed(self._last_batch):
                return
            time.sleep(0.02)
