"""Three jobs on one cache, for the stress test. They are forked from here, to start at once."""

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
    chance = random.Random(seed)
    store = chance.choice(["bytes", "pixels"])
    cache = Cache(ram=budget, disk=budget, dir=folder / "cache", store=store)
    # In either form an entry is the whole body, and each byte is checked after the cache.
    options = {"decoder": bytes, "preprocess_key": "same", "transform": number}
    with cached(folder / chance.choice("abc"), cache, **options) as dataset:
        while not finish.value:
            rows, before = chance.sample(range(len(dataset)), 16), dataset.stats()
            assert [value for value, _ in dataset.__getitems__(rows)] == rows
            after = dataset.stats()
            counts[READS] += len(rows)
            counts[HITS] += after.ram_hits + after.disk_hits - before.ram_hits - before.disk_hits


def main(folder, budget):
    chance, counts, finish = random.Random(0), FORK.RawArray("q", 2), FORK.RawValue("b")
    cached(folder / "a", None)[0]  # What loads on first use is then inherited.

    def start():
        process = FORK.Process(target=job, args=(folder, budget, chance.random(), counts, finish))
        process.start()
        return process

    jobs = [start() for _ in range(3)]
    for line in sys.stdin:
        assert all(each.is_alive() for each in jobs), "a job failed"
        if line == "replace one\n":
            time.sleep(chance.uniform(0, 0.15))
            victim = jobs.pop(chance.randrange(3))
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL
            for each in jobs:  # So that the space is counted at one instant.
                os.kill(each.pid, signal.SIGSTOP)
                os.waitpid(each.pid, os.WUNTRACED)
            print("killed", flush=True)
        elif line == "go on\n":
            for each in jobs:
                os.kill(each.pid, signal.SIGCONT)
            jobs.append(start())
            print("running", flush=True)
        else:
            finish.value = True
            for each in jobs:
                each.join(60)
            assert [each.exitcode for each in jobs] == [0, 0, 0], "a job failed, or hangs"
            print(*counts, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
