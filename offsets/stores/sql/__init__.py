"""The store on SQLAlchemy: Postgres, or SQLite for local work."""

from offsets.stores.sql.store import SqlStore

__all__ = ["SqlStore"]
