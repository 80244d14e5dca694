"""Alembic's entry point. `python -m offsets migrate` supplies the connection, already locked."""

from alembic import context

from offsets.stores.sql.schema import VERSION_TABLE

context.configure(version_table=VERSION_TABLE, transactional_ddl=True, **context.config.attributes)
with context.begin_transaction():
    context.run_migrations()
