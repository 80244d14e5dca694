"""What a handler sees. Sinks are imported at first use, so that importing offsets stays light."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from offsets.arguments import one_of
from offsets.dead_letters import DeadLetters
from offsets.engines import Records
from offsets.errors import BadRecordError, BatchError, ConfigError, FencedError, UnavailableError
from offsets.kafka.settings import KafkaArgument
from offsets.model import Plan, Ranges
from offsets.outputs import Outputs
from offsets.redaction import without_credentials
from offsets.stores import Transaction

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from offsets.sinks.database import DatabaseOutputs
    from offsets.sinks.table import Table

Names = str | Sequence[str]


class Batch:
    """One batch of a stream, usable until the handler returns.

    What is written through it appears exactly once. A call that fails dooms the whole batch, even if the
    handler catches the error. If a record that may be in an output becomes a dead letter, the handler is called
    again without it. A `frame` is a Spark DataFrame, or a pyarrow, Polars, pandas or DuckDB table.
    """

    def __init__(
        self,
        plan: Plan,
        records: Records,
        transaction: Transaction,
        outputs: Outputs,
        dead_letters: DeadLetters,
        timed: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self.number: int = plan.number
        # Unique to job, generation, number and ranges, and the same on a replay.
        self.id: str = plan.id
        self.ranges: Ranges = plan.ranges
        self._job, self._records, self._transaction = plan.job, records, transaction
        self._outputs, self._dead_letters, self._timed = outputs, dead_letters, timed
        self._failure: BaseException | None = None
        self._open = True
        self._one_at_a_time = threading.RLock()
        self._stages = count(1)
        self._database: DatabaseOutputs | None = None
        self._immediate_constraints: set[str] = set()

    @cached_property
    def records(self) -> Any:
        """A Spark DataFrame or a `pyarrow.Table`, with the columns of Spark's Kafka source."""
        with self._call():
            self._dead_letters.note_frame()
            return self._records.frame()

    @property
    def connection(self) -> Connection:
        """In the transaction that will move the positions. The handler cannot commit it."""
        with self._call():
            return self._open_database().lend_connection()

    def json(self, schema: Any, *, on_error: str = "fail", tombstones: str = "fail") -> Any:
        """The values decoded, plus `_topic`, `_partition`, `_offset` and `_key`.

        `schema` is a `pyarrow.Schema`, or under Spark also DDL or a `StructType`. A value that is malformed
        or of another type raises `BadRecordError`, or with `on_error="dead_letter"` is set aside. So does
        a tombstone, unless `tombstones` is "skip", or "keep", which adds the column `_deleted`.
        """
        from offsets.decoding import JsonDecoder

        with self._call():
            decoder = JsonDecoder(self._records.arrow_schema(schema), tombstones)
            self._dead_letters.note_frame()
            return self._records.decoded(decoder, self._dead_letters.add_record if _sets_aside(on_error) else None)

    def append(self, frame: Any, table: str, *, on_error: str = "fail") -> None:
        """Insert into a table of the store's database, matching columns by name."""
        with self._call(f"table {table}"):
            spare_columns = self._outputs.spare_columns.setdefault(str(table), set())
            self._open_database().append(frame, table, _sets_aside(on_error), spare_columns)

    def upsert(
        self,
        frame: Any,
        table: str,
        *,
        key: Names,
        merge: Mapping[str, str] | None = None,
        latest_by: Names = (),
        delete_when: str | None = None,
        on_match: str = "update",
        on_error: str = "fail",
    ) -> None:
        """Insert, update or delete by `key`. docs/tables.md has the rules."""
        from offsets.sinks.reducing import KeyedChanges, as_names

        with self._call(f"table {table}"):
            insert_only = one_of("on_match", on_match, "update", "ignore") == "ignore"
            changes = KeyedChanges(as_names(key), merge or {}, as_names(latest_by), delete_when, insert_only)
            self._open_database().upsert(frame, table, changes, _sets_aside(on_error))

    def stage(self, frame: Any) -> str:
        """The name of a temporary table that holds `frame`, for SQL on `connection`."""
        from offsets.sinks.frames import to_arrow
        from offsets.sinks.table import stage_rows

        with self._call():
            rows, name = to_arrow(frame), f"offsets_stage_{next(self._stages)}"
            stage_rows(self._open_database().lend_connection(), name, rows)
            return name

    def produce(self, frame: Any, topic: str | None = None, *, kafka: KafkaArgument | None = None) -> None:
        """Write to Kafka: `value`, and if present `key`, `headers`, `timestamp`, `topic` and `partition`."""
        from offsets.sinks.topic import as_messages

        with self._call(f"topic {topic}" if topic else "topics"):
            self._outputs.produce(as_messages(self._collect_output(frame), topic), kafka)

    def write_files(
        self, frame: Any, path: str | os.PathLike[str], *, format: str = "parquet", partition_by: Names = ()
    ) -> None:
        """Add Parquet, JSON or CSV files to a local or HDFS folder."""
        from offsets.sinks.files import FileOptions
        from offsets.sinks.frames import in_utc
        from offsets.sinks.reducing import as_names

        with self._call(without_credentials(path)):
            rows = in_utc(self._collect_output(frame))
            self._outputs.write_files(rows, os.fspath(path), FileOptions(format, as_names(partition_by)))

    def write_delta(
        self,
        frame: Any,
        path: str | os.PathLike[str],
        *,
        key: Names | None = None,
        delete_when: str | None = None,
        partition_by: Names = (),
        options: Mapping[str, str] | None = None,
    ) -> None:
        """Append to a Delta table, or merge on `key`. `options` are delta-rs storage options."""
        from offsets.sinks.delta import DeltaOptions
        from offsets.sinks.frames import in_utc
        from offsets.sinks.ordering import sort_by_arrival
        from offsets.sinks.reducing import KeyedChanges, as_names

        with self._call(without_credentials(path)):
            keyed = key is not None or delete_when
            changes = KeyedChanges(as_names(key), delete_when=delete_when) if keyed else None
            settings = DeltaOptions(changes, as_names(partition_by), options or {})
            rows = in_utc(self._collect_output(frame))
            rows = sort_by_arrival(rows, changes, self._records) if changes else rows
            self._outputs.write_delta(rows, os.fspath(path), settings)

    def dead_letter(self, frame: Any, reason: str) -> None:
        """Set aside the records behind the rows of `frame`. They commit with the batch."""
        from offsets.sinks.frames import to_arrow

        with self._call():
            if not isinstance(reason, str) or not reason:
                raise ConfigError("dead_letter needs a reason, as text.")
            self._dead_letters.add_rows(to_arrow(frame), reason)

    def _collect_output(self, frame: Any) -> Any:
        from offsets.sinks.frames import to_arrow

        rows = to_arrow(frame)
        self._dead_letters.note_output(rows)
        return rows

    def _open_database(self) -> DatabaseOutputs:
        from offsets.sinks.database import DatabaseOutputs

        if self._database is None:
            self._database = DatabaseOutputs(
                self._job, self._records, self._transaction, self._dead_letters, self._immediate_constraints
            )
        return self._database

    def _open_table(self, name: str) -> Table:
        with self._call():
            return self._open_database().open_table(name)

    @contextmanager
    def _call(self, output: str | None = None) -> Iterator[None]:
        with self._one_at_a_time:
            if not self._open:
                raise BatchError(f"Batch {self.number} is over. Use a batch only until its handler returns.")
            if self._failure:
                raise self._failure
            with self._timed(output) if output else nullcontext():
                try:
                    yield
                except BaseException as error:
                    self._failure = self._explain(error)
                    if self._failure is error:
                        raise
                    raise self._failure from None

    def _explain(self, error: BaseException) -> BaseException:
        explained = self._transaction.explain(self._records.explain(error))
        if isinstance(explained, BadRecordError):
            explained.job = self._job
        return explained

    def _attempt(self, handler: Handler, immediate_constraints: set[str]) -> bool:
        """False if the writes must be rolled back, and the handler called again."""
        self._immediate_constraints = immediate_constraints
        dead_letters = self._dead_letters
        dead_letters.begin_attempt()
        try:
            self._handle(handler)
            # A row may have conflicted with one that a deferred constraint refuses.
            needs_check = self._database and (dead_letters.has_conflicts() or not dead_letters.must_repeat())
            if self._database and needs_check and not self._database.check_deferred_constraints():
                return False
        except (UnavailableError, FencedError):
            raise
        except Exception as error:
            # A record that is rejected anyway may be the cause.
            is_suspect = dead_letters.has_refusals() or isinstance(error, BadRecordError)
            if is_suspect and dead_letters.exclude_rejected(has_failed=True):
                return False
            if isinstance(error, BadRecordError):
                error.job = self._job
            raise
        return not dead_letters.exclude_rejected()

    def _handle(self, handler: Handler) -> None:
        """Returns only if the handler returned and each of its calls succeeded."""
        try:
            returned = handler(self)
            if inspect.isawaitable(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
                getattr(returned, "close", lambda: None)()
                raise BatchError("The handler is async or a generator, so it did not run. Make it a plain function.")
        except Exception as error:
            if (explained := self._explain(error)) is error:
                raise
            raise explained from None
        finally:
            # Waits for a call that another thread is still making.
            with self._one_at_a_time:
                self._open = False
        if self._failure:
            raise self._failure


@contextmanager
def call_handler(handler: Handler, create_batch: Callable[[], Batch]) -> Iterator[Batch]:
    """Call `handler` until its outputs hold no rejected record. The last batch's transaction is open in the block."""
    immediate_constraints: set[str] = set()
    while True:
        batch = create_batch()
        with closing(batch._transaction):
            if batch._attempt(handler, immediate_constraints):
                yield batch
                return


def _sets_aside(on_error: str) -> bool:
    return one_of("on_error", on_error, "fail", "dead_letter") == "dead_letter"


Handler = Callable[[Batch], object]
