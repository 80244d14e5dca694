"""Nothing grows over many batches. `benchmarks/suites/soak.py` has the long run, with its batch times."""

import gc

import psutil

from tests.support.job import load


def test_threads_handles_and_objects_stay_flat(world):
    batches, readings, me = 300 if world.engine == "arrow" else 24, [], psutil.Process()

    def handler(batch):
        load(batch)
        if batch.number in (batches // 3, batches):
            gc.collect()
            readings.append((me.num_threads(), me.num_fds(), len(gc.get_objects())))

    world.produce(batches)
    world.run(handler, max_offsets=1)
    threads, handles, objects = (after - before for before, after in zip(*readings, strict=True))
    assert (threads <= 2, handles <= 4, objects < 500) == (True, True, True), readings
