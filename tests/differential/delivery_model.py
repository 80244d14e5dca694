"""The oracle of the operator test. It imports nothing from `offsets`.

Each time a job's position passes a record, the record is delivered once: it gains one copy in every output, or
one live dead letter. A replay turns a dead letter into a copy, and a rewind past a dead letter supersedes it.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

from tests.differential.pipeline import EXTERNAL_OUTPUTS


@dataclass(frozen=True)
class Record:
    id: int
    kind: str
    partition: int
    offset: int

    def is_before(self, positions):
        return self.offset < positions[self.partition]


@dataclass
class Observation:
    positions: dict[int, int]
    # By output, then by record id.
    copy_counts: dict[str, Counter]
    live_letter_counts: Counter


@dataclass
class StoreState:
    """The part of the model that a restore takes back."""

    positions: dict[int, int]
    # By output, then by record id: copies plus live dead letters.
    delivery_counts: dict[str, Counter]
    # "job" and "replay", if interrupted: an external output may then hold a batch that is not committed.
    interrupted: set[str] = field(default_factory=set)


class DeliveryModel:
    def __init__(self, outputs, positions):
        self.records = []
        self.state = StoreState(positions, {output: Counter() for output in outputs})
        # The copies that external outputs held at the last restore. Delivering these again must add nothing.
        self.retained_counts = {}
        self.backup = None

    def advance_positions(self, positions):
        assert all(offset >= self.state.positions[partition] for partition, offset in positions.items())
        for record in self.records:
            if record.is_before(positions) and not record.is_before(self.state.positions):
                for counts in self.state.delivery_counts.values():
                    counts[record.id] += 1
        self.state.positions = positions

    def apply_reset(self, before, after):
        """A reset changes no output, and keeps exactly the dead letters that lie before its positions."""
        passed_ids = {record.id for record in self.records if record.is_before(after.positions)}
        assert passed_ids & set(before.live_letter_counts) <= set(after.live_letter_counts), "A dead letter is lost."
        assert set(after.live_letter_counts) <= passed_ids, "A dead letter is live although the job will read it again."
        assert after.copy_counts == before.copy_counts
        self.state.interrupted.discard("job")
        self.restart_counts(before, after)

    def restart_counts(self, before, after):
        """After a reset, every later delivery adds a copy to those that the outputs hold."""
        self.state.positions = after.positions
        for record in self.records:
            # A letter that stays live may have a copy from an interrupted replay, or from one that a restore undid.
            if before.live_letter_counts[record.id] and after.live_letter_counts[record.id]:
                continue
            for output, counts in after.copy_counts.items():
                self.state.delivery_counts[output][record.id] = counts[record.id] + after.live_letter_counts[record.id]
                self.retained_counts.get(output, {}).pop(record.id, None)

    def create_backup(self):
        self.backup = deepcopy(self.state)

    def restore_backup(self, before):
        self.state = deepcopy(self.backup)
        self.retained_counts = {output: dict(before.copy_counts.get(output, {})) for output in EXTERNAL_OUTPUTS}

    def check_observation(self, observation):
        assert observation.positions == self.state.positions
        for record in self.records:
            letter_count = observation.live_letter_counts[record.id]
            assert letter_count <= 1, f"{record} has {letter_count} live dead letters."
            for output, counts in observation.copy_counts.items():
                allowed_counts = self.compute_allowed_counts(output, record, letter_count)
                assert counts[record.id] in allowed_counts, (
                    f"{output} has {counts[record.id]} copies of {record}, which has {letter_count} live dead letters; "
                    f"expected {allowed_counts}."
                )

    def compute_allowed_counts(self, output, record, letter_count):
        committed_count = self.state.delivery_counts[output][record.id] - letter_count
        counts = {committed_count}
        is_in_flight = ("job" in self.state.interrupted and not record.is_before(self.state.positions)) or (
            "replay" in self.state.interrupted and letter_count
        )
        if is_in_flight and output in EXTERNAL_OUTPUTS:
            counts.add(committed_count + 1)
        if retained_count := self.retained_counts.get(output, {}).get(record.id):
            counts = {max(count, retained_count) for count in counts}
        return {min(count, 1) for count in counts} if output == "keyed_delta" else counts
