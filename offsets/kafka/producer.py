"""The transactional producer. Creating one fences every older producer of its id."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from offsets.errors import BatchError, ConfigError, FencedError, OffsetsError, UnavailableError
from offsets.kafka.clients import DENIALS, create_client, translate
from offsets.kafka.settings import KafkaSettings

_TUNING = {
    # As Java and Spark place keys.
    "partitioner": "murmur2_random",
    "compression.type": "lz4",
    # Each transaction is first refused while the markers of the last are written.
    "retry.backoff.ms": 5,
    "queue.buffering.max.kbytes": 64 << 10,
    "queue.buffering.max.messages": 300_000,
    # For full requests. It delays nothing, since every write ends in a flush.
    "linger.ms": 50,
    "delivery.report.only.error": True,
}
_CALL_SECONDS = 15
# Once a group's coordinator has left the cluster, librdkafka waits to send it offsets, past any timeout. It looks
# for the new one only when some connection opens or closes.
_RECONNECT_WHEN_IDLE = {"connections.max.idle.ms": 1000 * _CALL_SECONDS}
_TIMEOUTS = (KafkaError._MSG_TIMED_OUT, KafkaError._TIMED_OUT, KafkaError._TIMED_OUT_QUEUE, KafkaError._TRANSPORT)
_FENCINGS = (
    KafkaError._FENCED,
    KafkaError.PRODUCER_FENCED,
    KafkaError.INVALID_PRODUCER_EPOCH,
    KafkaError.INVALID_TXN_STATE,
)
# Reported for the messages that were in a transaction or a request with the one that failed.
_CONSEQUENCES = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._INVALID_DIFFERENT_RECORD)


class Sender:
    """A producer whose failures are raised. On its own it uses no transactions."""

    def __init__(self, settings: KafkaSettings, defaults: dict[str, Any]) -> None:
        self._settings = settings
        failures: list[KafkaError] = []
        self._failures = failures

        def report(error: KafkaError, _: Message) -> None:
            if not failures or failures[0].code() in _CONSEQUENCES:
                failures[:] = [error]

        self.producer = create_client(Producer, settings, {**_TUNING, "on_delivery": report, **defaults})

    def send(self, *arguments: Any, **options: Any) -> None:
        """Like `Producer.produce`, but waits while the local queue is full."""
        while True:
            try:
                return self.producer.produce(*arguments, **options)
            except BufferError:
                self.producer.flush(0.002)

    def send_json(self, topic: str, partition: int, key: str, value: object) -> None:
        self.send(topic, None if value is None else msgspec.json.encode(value), key, partition)

    def flush(self) -> None:
        # With only errors reported, nothing wakes a long flush early.
        while self.producer.flush(0.001):
            pass
        failures, self._failures[:] = self._failures[:1], []
        if failures:
            raise KafkaException(failures[0])


class Transactor(Sender):
    def __init__(self, settings: KafkaSettings, transactional_id: str, own_topic: str) -> None:
        super().__init__(settings, {"transactional.id": transactional_id, **_RECONNECT_WHEN_IDLE})
        self._id = transactional_id
        config = settings.for_librdkafka()
        self._timeout_ms = int(config.get("transaction.timeout.ms", 60_000))
        self.max_message_bytes = int(config.get("message.max.bytes", 1_000_000))
        self._began_at = time.monotonic()
        # librdkafka wants a commit or an abort that timed out to be called again.
        self._unsettled: Callable[[float], object] | None = None
        try:
            # Unless a broker is connected, librdkafka waits half a second before it looks for the coordinator.
            # The first call only learns of the brokers.
            for _ in range(2):
                self.producer.list_topics(own_topic, _CALL_SECONDS)
            self.producer.init_transactions(_CALL_SECONDS)
        except KafkaException as error:
            raise self._translate(error.args[0]) from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits when the block ends. After `UnavailableError` only `settle` makes the outcome certain."""
        with self.abort_on_error():
            self.begin_transaction()
            yield
            self.commit_transaction()

    @contextmanager
    def open_trial_transaction(self) -> Iterator[None]:
        """Aborts when the block ends."""
        with self.abort_on_error():
            self.begin_transaction()
            yield
            self.settle()

    def begin_transaction(self) -> None:
        self.settle()
        self.producer.begin_transaction()
        self._unsettled, self._began_at = self.producer.abort_transaction, time.monotonic()

    def commit_transaction(self) -> None:
        self.flush()
        self._unsettled = self.producer.commit_transaction
        self.producer.commit_transaction(_CALL_SECONDS)
        self._unsettled = None

    def flush(self) -> None:
        try:
            super().flush()
        except KafkaException as error:
            if error.args[0].code() in _CONSEQUENCES and self._unsettled:
                # In a failed transaction this raises the cause, such as a denied topic, and changes nothing.
                self.producer.begin_transaction()
            raise

    @property
    def has_timed_out(self) -> bool:
        """Whether the last transaction began more than transaction.timeout.ms ago."""
        return (time.monotonic() - self._began_at) * 1000 >= self._timeout_ms

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """If the block raises, end the transaction, and translate a `KafkaException`."""
        try:
            yield
        except KafkaException as error:
            failure = self._translate(error.args[0])
            # A record's error is often only the echo of a fencing, which the abort brings out.
            with suppress(UnavailableError):
                self.settle()
            raise failure from None
        except BaseException:
            with suppress(OffsetsError):
                self.settle()
            raise

    def settle(self) -> None:
        """End the last transaction, one way or the other."""
        deadline = time.monotonic() + _CALL_SECONDS
        while self._unsettled:
            try:
                self._unsettled(_CALL_SECONDS)
                self._unsettled = None
            except KafkaException as error:
                if not error.args[0].txn_requires_abort() or time.monotonic() > deadline:
                    raise self._translate(error.args[0]) from None
                self._unsettled = self.producer.abort_transaction
        self._failures.clear()

    def _translate(self, error: KafkaError) -> OffsetsError:
        cause = self._settings.scrub(error.str())
        if error.code() == KafkaError.INVALID_TRANSACTION_TIMEOUT:
            return ConfigError(
                f"transaction.timeout.ms is {self._timeout_ms}, over the broker's transaction.max.timeout.ms. Lower it."
            )
        if error.code() in DENIALS or error.retriable() or error.code() in _TIMEOUTS:
            return translate(error, self._settings, f"write with the transactional id {self._id}")
        if error.fatal() or error.code() in (*_FENCINGS, KafkaError._FATAL):
            return FencedError(
                f"Kafka fenced the producer {self._id} ({cause}). Either a newer run has taken over, or a transaction "
                f"outlasted transaction.timeout.ms ({self._timeout_ms}). Its output was discarded. If no other "
                "run is alive, start the job again."
            )
        if error.txn_requires_abort():
            return UnavailableError(f"Kafka aborted a transaction of {self._id}: {cause}.")
        return BatchError(f"Kafka refused the batch's output: {cause}. No position moved. Check topic and partition.")
