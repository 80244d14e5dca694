"""An engine reads ranges into a frame. Importing this package loads none of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from offsets.model import Coordinates, Partition, Ranges
from offsets.sifting import Reason

if TYPE_CHECKING:
    import pyarrow as pa

    from offsets.decoding import JsonDecoder


# Takes a record that cannot be used, and why.
SetAside = Callable[[Coordinates, Reason], None]
# Records' values: bytes, or None for a tombstone.
Values = list[Any]
# The start of the name of a column that was decoded while reading ahead.
AHEAD = "ahead:"


class Records(ABC):
    """The records of one batch."""

    ranges: Ranges
    count: int
    # The earliest timestamp among them, in milliseconds.
    oldest: int | None = None
    # The Spark session in use, if any.
    spark: Any = None
    # Whether they are many and on other machines, so that executors should write them.
    is_spread_out = False

    @abstractmethod
    def frame(self) -> Any:
        """All of them, with Spark's Kafka columns."""

    @abstractmethod
    def arrow_schema(self, schema: Any) -> pa.Schema:
        """A schema, given in any form that this engine accepts."""

    @abstractmethod
    def decoded(self, decoder: JsonDecoder, set_aside: SetAside | None) -> Any: ...

    @abstractmethod
    def raw(self, wanted: Collection[Coordinates]) -> list[dict[str, Any]]:
        """Those of `wanted` that are among the records, as the reader gives them."""

    @abstractmethod
    def hide(self, unwanted: Collection[Coordinates]) -> None:
        """Leave these out of every frame."""

    def get_partitions(self) -> set[Partition]:
        """Those that the records can come from."""
        return {offset_range.source for offset_range in self.ranges}

    @abstractmethod
    def get_metadata(self) -> pa.Table | None:
        """Each record's topic, partition, offset, key and timestamp in milliseconds; None if they are unknown."""

    def explain(self, error: BaseException) -> BaseException:
        """The error of ours behind `error`, if the engine wrapped one; otherwise `error`."""
        return error

    def close(self) -> None:  # noqa: B027
        """Free what the frames hold."""


class Engine(ABC):
    # The Spark session in use, if any.
    spark: Any = None

    @abstractmethod
    def read(self, ranges: Ranges, may_shorten: bool) -> Records:
        """Read `ranges`. With `may_shorten`, read as much from their starts as fits the memory budget."""

    @abstractmethod
    def wrap(self, ranges: Ranges, raw: pa.Table) -> Records:
        """Records that the driver already has, as the reader gives them."""

    @abstractmethod
    def reset(self) -> None:
        """Forget whatever was read ahead."""

    @abstractmethod
    def close(self) -> None: ...
