"""Positions from a job's former home."""

from __future__ import annotations

from offsets.checkpoint import Checkpoint, earliest
from offsets.errors import ConfigError
from offsets.filesystems import locate
from offsets.kafka.groups import Group
from offsets.kafka.settings import KafkaSettings
from offsets.model import Positions, listed
from offsets.redaction import without_credentials


def from_group(settings: KafkaSettings, name: str) -> tuple[Positions, list[str]]:
    group = Group(settings, name)
    group.refuse_members()
    if not (positions := group.offsets(stable=True)):
        raise ConfigError(f"The group {name} has no offsets on {settings.brokers}. Check the name.")
    return positions, []


def from_checkpoint(path: str, force: bool) -> tuple[Positions, list[str]]:
    """`offsets/N` is written before batch N runs, so only `commits/N` shows how far a query got."""
    name = without_credentials(path)
    try:
        checkpoint = Checkpoint(locate(path), name)
        checkpoint.query_id()
        following = max(checkpoint.batches("commits"), default=-1) + 1
        sources, planned = checkpoint.starts(following), checkpoint.batches("offsets")
    except OSError as error:
        raise ConfigError(f"Cannot read the checkpoint {name}: {without_credentials(error)}. Check the path.") from None
    if max(planned, default=0) > following:
        raise ConfigError(
            f"The checkpoint {name} has planned batch {max(planned)}, but its commits are missing. Restore them."
        )
    if not sources:
        raise ConfigError(f"The checkpoint {name} has no Kafka source, so it has no offsets to import.")
    positions = earliest(sources.values())
    if not all(sources.values()):
        raise ConfigError(f"A Kafka source in the checkpoint {name} lists no partition. Import from a file instead.")
    if split := sorted({at for source in sources.values() for at in source if source[at] != positions[at]}):
        raise ConfigError(
            f"Two sources in {name} stand at different offsets of {listed(split)}. Import from a file instead."
        )
    notes = []
    if following in planned:
        notes.append(
            f"Batch {following} was begun and not committed in {name}, so it may be partly written, and it would be "
            "read again. Let the old job finish it; or remove its output and add --force."
        )
    if checkpoint.has_state():
        notes.append(
            "The query has state (joins or aggregations), which is not carried over. "
            "Wrap it in StructuredStream instead; or add --force to start without the state."
        )
    if notes and not force:
        raise ConfigError(" ".join(notes))
    return positions, notes
