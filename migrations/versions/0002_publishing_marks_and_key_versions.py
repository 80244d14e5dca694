"""Marks of publishing batches, versions of deleted keys, and the source of each dead letter."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "offsets_key_versions",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("bucket", sa.BigInteger, primary_key=True),
        sa.Column("job", sa.Text, nullable=False),
        sa.Column("entries", sa.LargeBinary, nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_index("offsets_key_versions_job_at", "offsets_key_versions", ["job", "at"])
    op.create_table(
        "offsets_publishing_marks",
        sa.Column("job", sa.Text, primary_key=True),
        sa.Column("token", sa.Text, primary_key=True),
        sa.Column("run", sa.Integer, nullable=False),
        sa.Column("batch_id", sa.Text, nullable=False),
        sa.Column("excluded", sa.LargeBinary),
    )
    op.add_column("offsets_dead_letters", sa.Column("source_batch", sa.BigInteger))
    op.add_column("offsets_dead_letters", sa.Column("source_ranges", sa.JSON))
