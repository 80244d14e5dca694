"""Jobs, their positions, and the record of batches, runs and events."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

MOMENT = sa.DateTime(timezone=True)


def create(table: str, key: dict[str, Any], required: dict[str, Any], /, **optional: Any) -> None:
    columns = {"job": sa.Text, **key, **required, **optional}
    op.create_table(
        f"offsets_{table}",
        *(sa.Column(name, kind, nullable=name in optional) for name, kind in columns.items()),
        sa.PrimaryKeyConstraint("job", *key),
    )


def upgrade() -> None:
    text, small, large = sa.Text, sa.Integer, sa.BigInteger
    create(
        "jobs",
        {},
        {
            "generation": text,
            "run": small,
            "token": text,
            "last_batch": large,
            "pruned_through": large,
            "origin": sa.JSON,
        },
    )
    create("positions", {"topic": text, "partition": small}, {"next_offset": large})
    create(
        "batches",
        {"number": large},
        {"generation": text, "run": small, "ranges": sa.JSON, "planned_at": MOMENT},
        mark=text,
        records=large,
        lag=large,
        outputs=sa.JSON,
        completed_at=MOMENT,
    )
    create(
        "runs",
        {"number": small},
        {"token": text, "driver": sa.JSON, "started_at": MOMENT, "clean": sa.Boolean},
        ended_at=MOMENT,
        reason=text,
    )
    create(
        "events",
        {"number": large},
        {"after_batch": large, "kind": text, "message": text, "positions": sa.JSON, "at": MOMENT},
    )
    create(
        "dead_letters",
        {"number": large},
        {"batch": large, "reason": text, "at": MOMENT},
        topic=text,
        partition=small,
        offset=large,
        key=sa.LargeBinary,
        value=sa.LargeBinary,
        timestamp=large,
        timestamp_type=small,
        headers=sa.JSON,
    )
    create(
        "signals",
        {},
        {},
        heartbeat_at=MOMENT,
        phase=text,
        stop_request=text,
        paused=sa.Boolean,
        publishing=large,
        alerted=text,
    )
