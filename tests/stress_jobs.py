"""Three jobs that share one cache. The stress test kills and replaces them through commands on stdin."""

import multiprocessing
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

from s3stream import Cache, S3StreamWarning
from tests.caching import cached, number

FORK = multiprocessing.get_context("fork")
READS, HITS = 0, 1


def job(folder, budget, seed, counts, finish):
    warnings.simplefilter("ignore", S3StreamWarning)
    rng = random.Random(seed)
    store = rng.choice(["bytes", "pixels"])
    cache = Cache(ram=budget, disk=budget, dir=folder / "cache", store=store)
    # In either form an entry is the whole body, and process byte is checked after the cache.
    options = {"decoder": bytes, "preprocess_key": "same", "transform": number}
    with cached(folder / rng.choice("abc"), cache, **options) as dataset:
        while not finish.value:
            rows, before = rng.sample(range(len(dataset)), 16), dataset.stats()
            assert [value for value, _ in dataset.__getitems__(rows)] == rows
            after = dataset.stats()
            counts[READS] += len(rows)
            counts[HITS] += after.ram_hits + after.disk_hits - before.ram_hits - before.disk_hits


def main(folder, budget):
    rng, counts, finish = random.Random(0), FORK.RawArray("q", 2), FORK.RawValue("b")
    cached(folder / "a", None)[0]  # The forked jobs inherit the modules that a first read imports.

    def start():
        process = FORK.Process(target=job, args=(folder, budget, rng.random(), counts, finish))
        process.start()
        return process

    jobs = [start() for _ in range(3)]
    for line in sys.stdin:
        assert all(process.is_alive() for process in jobs), "a job failed"
        if line == "replace one\n":
            time.sleep(rng.uniform(0, 0.15))
            victim = jobs.pop(rng.randrange(3))
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL
            for process in jobs:  # Stop the others, so that the test can measure the cache's size.
                os.kill(process.pid, signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
            print("killed", flush=True)
        elif line == "go on\n":
            for process in jobs:
                os.kill(process.pid, signal.SIGCONT)
            jobs.append(start())
            print("running", flush=True)
        else:
            finish.value = True
            for process in jobs:
                process.join(60)
            assert [process.exitcode for process in jobs] == [0, 0, 0], "a job failed, or hangs"
            print(*counts, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
