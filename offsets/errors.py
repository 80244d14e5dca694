"""Every error this package raises. Each message names the cause and the next step."""

from __future__ import annotations

import shlex


class OffsetsError(Exception):
    """Base of all errors raised by offsets."""


class ConfigError(OffsetsError, ValueError):
    """An argument, setting or part of the environment is wrong. Trying again will not help."""


class UnavailableError(OffsetsError):
    """Kafka or the store did not answer. A running job retries these for a bounded time."""


class StoreError(OffsetsError):
    """The store refused an operation, or holds something unexpected."""


class FencedError(OffsetsError):
    """Another run owns the job, so this one may write nothing."""


class DataLossError(OffsetsError):
    """Records that the job has not read are gone, or the log is not the one it was reading."""


class BatchError(OffsetsError):
    """The batch cannot be committed. Nothing of it was written and no position moved."""


class BadRecordError(BatchError):
    """One record does not decode, or does not fit its destination."""

    job = "JOB"

    def __init__(self, reason: str, topic: str, partition: int, offset: int) -> None:
        super().__init__(reason, topic, partition, offset)
        self.reason, self.topic, self.partition, self.offset = reason, topic, partition, offset

    def __str__(self) -> str:
        return (
            f"The record at topic {self.topic}, partition {self.partition}, offset {self.offset} "
            f"{self.reason}. No position moved. Change the schema, the table or the handler so that "
            "it accepts or leaves out this record. Or set it aside: python -m offsets skip "
            f"{shlex.quote(self.job)} {self.topic}:{self.partition}:{self.offset}"
        )
