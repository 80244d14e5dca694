"""The input topic that the examples of one test share."""

import time

import offsets
from tests.support.world import unique

PARTITION_COUNT = 2


class SourceTopic:
    def __init__(self, kafka):
        self.kafka, self.name = kafka, unique("source")
        kafka.create_topic(self.name, PARTITION_COUNT)
        self.producer = kafka.producer({"linger.ms": 0})
        self.end_offsets = dict.fromkeys(range(PARTITION_COUNT), 0)
        self.timestamp = int(time.time() * 1000)

    def produce_values(self, values, partitions=None):
        """Write `values` with ascending timestamps. Returns the (partition, offset) of each."""
        coordinates, reports = [], []
        for value, partition in zip(values, partitions or [0] * len(values), strict=True):
            self.timestamp += 1
            self.producer.produce(
                self.name,
                value,
                partition=partition,
                timestamp=self.timestamp,
                on_delivery=lambda error, message: reports.append((message.partition(), message.offset())),
            )
            coordinates.append((partition, self.end_offsets[partition]))
            self.end_offsets[partition] += 1
        self.producer.flush()
        assert sorted(reports) == sorted(coordinates)
        return coordinates

    def get_end_offsets(self):
        return {self.name: dict(self.end_offsets)}

    def create_job(self, store):
        """A new job, which starts at the current end of the topic."""
        return Job(self, store)


class Job:
    def __init__(self, topic, store):
        self.topic, self.store, self.name = topic, store, unique("job")
        self.start_offsets = topic.get_end_offsets()

    def create_stream(self, max_offsets=None):
        return offsets.DirectStream(
            self.name,
            kafka=self.topic.kafka.servers,
            topics=[self.topic.name],
            store=self.store,
            engine="arrow",
            start=self.start_offsets,
            interval=0,
            max_offsets=max_offsets,
            max_dead_letters=1,
        )

    def run_to_end(self, handler, max_offsets=None):
        self.create_stream(max_offsets).run(handler, until="caught_up")

    def list_live_dead_letters(self):
        """The (partition, offset, value) of each dead letter that a replay would process."""
        letters = offsets.Jobs(self.store).dead_letters(self.name)
        live_letters = (letter for letter in letters if not letter["replayed"])
        return [(letter["partition"], letter["offset"], letter["value"]) for letter in live_letters]

    def get_positions(self):
        lines = offsets.Jobs(self.store).export(self.name, force=True).splitlines()
        return {int(partition): int(offset) for _, partition, offset in (line.split(",") for line in lines)}
