"""What the SQL store needs of a database, and the one place where driver errors become ours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Table, exc

from offsets.errors import OffsetsError, StoreError, UnavailableError
from offsets.model import Board
from offsets.stores.sql.rows import as_board
from offsets.stores.sql.schema import signals


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class Database(ABC):
    location: str
    # For the handler's transaction, if the engine would autocommit, and for ours.
    isolation: str
    # What a new database needs before the migrations.
    preamble = ""

    def __init__(self, engine: Engine, owned: bool) -> None:
        self.engine, self.owned = engine, owned
        # Execution options that name our tables in full, whatever a handler does to the search path.
        self.qualified: dict[str, Any] = {}
        self._posts: dict[tuple[object, ...], Any] = {}

    @abstractmethod
    def now(self) -> ColumnElement[datetime]: ...

    @abstractmethod
    def insert(self, table: Table) -> Any:
        """An INSERT that offers ON CONFLICT."""

    @abstractmethod
    def revision(self) -> str | None:
        """The last migration applied. Creates nothing."""

    @abstractmethod
    def is_new_file(self) -> bool: ...

    @abstractmethod
    def migrating(self) -> AbstractContextManager[Connection]:
        """A transaction that excludes other migrations."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Connection]:
        """A consistent view that blocks nobody."""

    @abstractmethod
    def signals(self, writing: bool) -> AbstractContextManager[Connection | None]:
        """Autocommit access to the signals table; None if it is only to be read and does not exist."""

    @abstractmethod
    def join(self, connection: Connection, job: str, brief: bool) -> None:
        """Begin a transaction of `job`. A `brief` one runs no user code, so it may be ended if it idles."""

    @abstractmethod
    def take_over(self, connection: Connection, job: str, only_if: ColumnElement[bool]) -> None:
        """Begin a brief transaction. While `only_if` holds, end all others of `job` and keep new ones out."""

    @abstractmethod
    def guard(self, connection: Connection) -> Callable[[], None]:
        """Make any commit fail, until the returned function is called."""

    @abstractmethod
    def in_transaction(self, driver: Any) -> bool: ...

    def drop_guard(self, driver: Any) -> None:  # noqa: B027
        """Called before a rollback, if the guard would outlive it."""

    def is_lost(self, driver: Any) -> bool:
        return False

    def lost_a_conflict(self, driver: Any, error: BaseException) -> bool:
        """Whether `error` aborted this connection's transaction in favour of another."""
        return False

    @abstractmethod
    def is_transient(self, error: BaseException) -> bool:
        """Whether a driver's error says nothing against trying again."""

    def connect(self, isolation: str | None) -> Connection:
        connection = self.engine.connect()
        return connection.execution_options(isolation_level=isolation) if isolation else connection

    @contextmanager
    def reading(self, isolation: str | None = None) -> Iterator[Connection]:
        with self.translating(), self.connect(isolation or self.isolation) as connection:
            yield connection.execution_options(**self.qualified)

    @contextmanager
    def transaction(self, job: str, alone_if: ColumnElement[bool] | None = None) -> Iterator[Connection]:
        with self.reading() as connection:
            if alone_if is None:
                self.join(connection, job, brief=True)
            else:
                self.take_over(connection, job, alone_if)
            yield connection
            connection.commit()

    def post(self, job: str, changes: dict[str, Any], is_heartbeat: bool = False) -> Board:
        # Building the statement would be a third of an idle job's work.
        if (shape := (is_heartbeat, *changes)) not in self._posts:
            insert = self.insert(signals).values({"heartbeat_at": self.now()} if is_heartbeat else {})
            new = {name: insert.excluded[name] for name in [*changes, *["heartbeat_at"] * is_heartbeat]}
            self._posts[shape] = insert.on_conflict_do_update(index_elements=["job"], set_=new).returning(signals)
        with self.signals(writing=True) as connection:
            assert connection is not None
            return as_board(connection.execute(self._posts[shape], {"job": job, **changes}).all()[0])

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except (exc.DBAPIError, exc.TimeoutError, self.engine.dialect.loaded_dbapi.Error) as error:
            raise self.translate(error) from None

    def translate(self, error: BaseException) -> OffsetsError:
        cause = getattr(error, "orig", None) or error
        if isinstance(error, exc.TimeoutError) or self.is_transient(cause):
            return self.unavailable(cause)
        return StoreError(
            f"The store {self.location} refused: {first_line(cause)}. Check the URL, the password and the "
            "user's rights on the tables."
        )

    def unavailable(self, cause: BaseException) -> UnavailableError:
        return UnavailableError(
            f"The store {self.location} is unreachable or busy: {first_line(cause)}. "
            "Check the address, that the database is up, and that nothing holds its locks."
        )

    def close(self) -> None:
        if self.owned:
            self.engine.dispose()
