"""Orders from Kafka into a table, exactly once. Usage: OFFSETS_STORE=URL python orders.py BROKERS TOPIC"""

import sys

import offsets


def load(batch: offsets.Batch) -> None:
    orders = batch.json("id long, cents long")
    batch.append(orders.where("cents > 0"), "orders")


if __name__ == "__main__":
    brokers, topic = sys.argv[1:]
    offsets.DirectStream("orders", kafka=brokers, topics=[topic]).run(load)
