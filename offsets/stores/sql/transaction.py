"""The transaction that a handler shares with the move of the positions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, event, exc

from offsets.errors import BatchError, FencedError, StoreError, UnavailableError
from offsets.model import Outcome
from offsets.stores.contract import Transaction
from offsets.stores.sql.database import Database, first_line

if TYPE_CHECKING:
    from offsets.sinks.staging import Staging

_ENDED = (
    "The handler committed, rolled back or closed batch.connection, or went on after a failed statement, "
    "so nothing of this batch was written. Leave the transaction to offsets; "
    "to survive a failed statement, wrap it in batch.connection.begin_nested()."
)


class SqlTransaction(Transaction):
    def __init__(
        self,
        database: Database,
        job: str,
        run: int,
        check_run: Callable[[Connection], None],
        finish: Callable[[Connection, Outcome], None],
    ) -> None:
        self.database, self._job, self._check_run, self._finish = database, job, check_run, finish
        self._connection: Connection | None = None
        self._driver: Any = None
        self._run = run
        self._staging: Staging | None = None
        self._lift_guard: Callable[[], None] = lambda: None
        self._lent = self._ended = self._committed = False

    @property
    def connection(self) -> Connection:
        if self._ended:
            raise BatchError(_ENDED)
        if self._connection is None:
            self._ended = True
            with self.database.translating():
                connection = self._connection = self.database.connect(None)
                self._driver = connection.connection.driver_connection
                self.database.join(connection, self._job, brief=False)
                # A fenced run must not take row locks that the new one would wait for.
                self._check_run(connection)
                self._lift_guard = self.database.guard(connection)
            event.listen(connection, "commit", self._refuse)
            event.listen(connection, "rollback", self._note_end)
            event.listen(connection, "before_cursor_execute", self._refuse_if_ended)
            self._lent, self._ended = True, False
        return self._connection

    def check_deferred_constraints(self) -> Any:
        """The driver's error if one is violated, and otherwise None. The transaction stays usable either way."""
        if self._connection is None:
            return None
        connection = self.connection
        if self.database.engine.name != "postgresql":
            return None
        try:
            connection.exec_driver_sql("SAVEPOINT offsets_constraints")
        except exc.SQLAlchemyError:
            raise self.explain(BatchError(_ENDED)) from None
        with self.database.translating():
            try:
                connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE; RELEASE offsets_constraints")
            except exc.DBAPIError as error:
                if self.database.is_transient(error.orig or error):
                    raise
                connection.exec_driver_sql("ROLLBACK TO offsets_constraints")
                return error.orig
        return None

    def complete(self, outcome: Outcome) -> None:
        connection = self.connection
        self._lent = False
        try:
            if not self.database.in_transaction(self._driver):
                raise BatchError(_ENDED)
            self._lift_guard()
        except exc.SQLAlchemyError:
            raise self.explain(BatchError(_ENDED)) from None
        with self.database.translating():
            self._finish(connection.execution_options(**self.database.qualified), outcome)
        try:
            connection.commit()
        except exc.DBAPIError as error:
            if isinstance(failure := self.database.translate(error), StoreError):
                failure = BatchError(
                    f"The database refused to commit the batch: {first_line(error.orig or error)}. "
                    "No position moved. Correct the handler or the deferred constraint."
                )
            raise failure from None
        self._committed = True

    def explain(self, error: BaseException) -> BaseException:
        if self._driver is None or not isinstance(error, Exception):
            return error
        cause = getattr(error, "orig", None) or error
        # A handler's own connections fail in the same ways, so the state of this one decides.
        if self.database.is_lost(self._driver) or self.database.lost_a_conflict(self._driver, cause):
            return error if isinstance(error, UnavailableError | FencedError) else self.database.unavailable(cause)
        return error

    def staging(self) -> Staging | None:
        # A user's own engine may connect in ways that a URL cannot pass on to executors.
        if self.database.engine.name == "postgresql" and self.database.owned:
            from offsets.sinks.staging import Staging

            self._staging = Staging(self.database, self._job, self._run)
        return self._staging

    def close(self) -> None:
        self._lent, self._ended = False, True
        if self._connection is not None:
            with suppress(exc.SQLAlchemyError):
                # Dropping the connection also drops the guard and whatever state the handler left on it.
                if not self._committed and not self._connection.closed:
                    self._connection.invalidate()
            self._connection.close()
        if self._staging:
            self._staging.close()

    def _note_end(self, connection: Connection) -> None:
        self._ended = True
        if self._lent and not connection.invalidated:
            self.database.drop_guard(self._driver)

    def _refuse(self, *_: object) -> None:
        if self._lent:
            self._ended = True
            raise BatchError(_ENDED)

    def _refuse_if_ended(self, *_: object) -> None:
        if self._ended or not self.database.in_transaction(self._driver):
            self._refuse()
