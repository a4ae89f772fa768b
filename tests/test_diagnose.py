"""`diagnose`. The staged causes sleep, and far longer than all else takes, so that no speed is judged."""

import random
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, RandomSampler, Subset, get_worker_info

from benchmarks.slow_s3 import Latency
from s3stream import Cache, DataLoader, GPUPrefetcher, S3StreamError, diagnose
from s3stream.profiling.diagnosis.advice import Setup, Timings, conclude
from s3stream.transforms import RandomResizedCrop
from tests.data import class_folders, dataset_of, numbered
from tests.loading import numbers, run, torchrun

LOADERS = pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch's"])


def slowly(work, seconds=0.05):
    return lambda value: (time.sleep(seconds), work(value))[1]


def nothing(_):
    pass


def diagnosed(is_right, loader, step=None, batches=4):
    """A pause of the machine is a real wait, and can outweigh the staged one, but not three times running."""
    turns = []
    while not turns or not is_right(turns[-1]):
        assert len(turns) < 3, turns
        turns.append(diagnose(loader, step, batches=batches))
    return turns[-1]


def limited_by(cause):
    return lambda found: found.limit == cause


@LOADERS
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cause", ["decode", "transform", "collate", "model"])
def test_the_limit_is_found(s3, kind, workers, cause):
    def part(name, work, seconds=0.05):
        return slowly(work, seconds) if name == cause else work

    dataset = dataset_of(s3, numbered(200), part("transform", int), decoder=part("decode", int))
    collate = part("collate", torch.utils.data.default_collate, 0.2)
    found = diagnosed(
        lambda it: it.limit == cause and (it.speedup < 1.5 if cause == "model" else it.speedup > 5),
        kind(dataset, 4, num_workers=workers, collate_fn=collate),
        part("model", nothing, 0.4),
    )
    assert f"The limit is: {cause}." in repr(found) and f"The limit is: {cause}." in found._repr_html_()


@LOADERS
def test_a_far_bucket(s3, kind):
    # With a cache to recommend as well, three other changes can gain more than the network's.
    dataset = numbers(s3, 2000, cache=Cache(ram="16MB"))
    s3.latency = Latency(600, sigma=0, stall_rate=0)
    found = diagnose(kind(dataset, 64, num_workers=1), batches=4)
    assert (found.limit, found.speedup) == ("network", None) and "with no step" in str(found)
    assert ("concurrency" if kind is DataLoader else "s3stream.DataLoader") in " ".join(found.changes)


class Foreign(torch.utils.data.Dataset):
    def __init__(self, read, transform):
        self.read, self.transform = read, transform

    def __len__(self):
        return 200

    def __getitem__(self, row):
        return self.transform(self.read(row))


def spinning(value):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    return value


@LOADERS
@pytest.mark.parametrize(
    ("read", "transform", "cause"),
    [(slowly(int), int, "network"), (spinning, int, "decode"), (int, slowly(int), "transform")],
)
def test_another_dataset_is_seen_through_and_left_as_it_was(kind, read, transform, cause):
    dataset = Foreign(read, transform)
    found = diagnosed(limited_by(cause), kind(Subset(dataset, range(100)), 2, num_workers=0), nothing)
    assert found.limit == cause and dataset.transform is transform


class SlowToArrive:
    def __reduce__(self):
        return time.sleep, (0.2,)


def test_the_way_from_the_worker():
    loader = torch.utils.data.DataLoader(range(99), num_workers=1, collate_fn=lambda _: SlowToArrive())
    assert diagnosed(limited_by("copy"), loader).limit == "copy"


def test_workers_that_start_anew_in_each_short_epoch():
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, worker_init_fn=slowly(nothing, 0.3))
    found = diagnosed(limited_by("startup"), loader, nothing)
    assert found.limit == "startup" and "persistent_workers=True" in found.advice


@pytest.mark.parametrize("wrap", [False, True], ids=["batch_transform", "GPUPrefetcher"])
def test_the_step_gets_real_batches_and_a_batch_transform_counts(s3, wrap):
    dataset, shapes = dataset_of(s3, class_folders(60), RandomResizedCrop(8)), set()
    change = slowly(lambda images: images[:, :1], 0.2)
    if wrap:
        loader = GPUPrefetcher(torch.utils.data.DataLoader(dataset, 3), "cpu", change)
    else:
        loader = DataLoader(dataset, 3, num_workers=1, device="cpu", batch_transform=change)
    found = diagnosed(
        limited_by("transform"), loader, lambda batch: shapes.add((batch[0].shape, batch[1].shape)), 3
    )
    assert found.limit == "transform" and shapes == {((3, 1, 8, 8), (3,))}


def test_the_repeated_batch_survives_a_step_that_takes_things_out():
    loader = torch.utils.data.DataLoader([{"x": n, "labels": n} for n in range(9)], 2)
    assert diagnose(loader, lambda batch: batch.pop("labels")).speedup >= 1
    seen = []
    diagnose(loader, lambda batch: seen.append(int(batch["x"].add_(100).max())), batches=9)
    assert len(seen) > 9 and max(seen) < 200


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda data: DataLoader(data, 4, shuffle=True, seed=1, num_workers=2),
        lambda data: DataLoader(data, 4, shuffle=True, seed=1, num_workers=0),
        lambda data: DataLoader(
            data, 4, sampler=RandomSampler(data, generator=torch.Generator()), seed=1, num_workers=1
        ),
        lambda data: torch.utils.data.DataLoader(data, 4, shuffle=True),
        lambda data: torch.utils.data.DataLoader(
            data, 4, shuffle=True, num_workers=2, persistent_workers=True, generator=torch.Generator()
        ),
    ],
)
def test_the_loaders_place_stays_before_and_within_a_loop(s3, make):
    dataset = numbers(s3, 40)

    def two_epochs(interrupt):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        loader, seen = make(dataset), []
        interrupt(loader)
        for number, batch in enumerate(loader):
            seen.append(batch[0].tolist())
            if number == 2:
                interrupt(loader)
        return seen + run(loader), generators()

    assert two_epochs(lambda loader: diagnose(loader, lambda _: torch.rand(9), batches=12)) == two_epochs(
        nothing
    )


@LOADERS
def test_a_failing_step_leaves_no_worker(s3, kind):
    def check_own_dataset(_):
        assert get_worker_info().dataset.classes == ["c"]

    before = psutil.Process().children()
    with pytest.raises(ZeroDivisionError):
        diagnose(kind(numbers(s3, 40), 4, num_workers=2, worker_init_fn=check_own_dataset), lambda _: 1 / 0)
    assert set(psutil.Process().children()) <= set(before)


RANKS = """
import torch, s3stream
torch.distributed.init_process_group("gloo")
loader = s3stream.DataLoader(range(500), 2, shuffle=True, num_workers=torch.distributed.get_rank())
s3stream.diagnose(loader, lambda _: torch.distributed.all_reduce(torch.ones(1)))
print(f"<{sum(map(len, loader))}>")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_under_torchrun_all_ranks_take_as_many_steps(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    assert torchrun(2, tmp_path / "ranks.py").count("<250>") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_copy_within_the_step_counts_as_data():
    batch = torch.zeros(1 << 28, dtype=torch.uint8)
    loader = torch.utils.data.DataLoader(range(99), collate_fn=lambda _: batch)
    assert diagnose(loader, lambda each: each.cuda(), batches=6).limit == "copy"


class Endless(IterableDataset):
    def __iter__(self):
        return iter(int, 1)


class Locked(RandomSampler):
    def __init__(self):
        super().__init__(range(4))
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([1, 2],), "not a list"),
        ((torch.utils.data.DataLoader(Endless()),), "map-style"),
        ((torch.utils.data.DataLoader(range(4), sampler=Locked()),), "copy of the sampler"),
        ((torch.utils.data.DataLoader(range(3), 4, drop_last=True),), "gives no batch"),
        ((torch.utils.data.DataLoader(range(3)), 5), "step must be a function"),
        ((torch.utils.data.DataLoader(range(3)), lambda images, labels: 0), "lambda batch"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(S3StreamError, match=words):
        diagnose(*arguments)


@pytest.mark.parametrize(
    ("waits", "setup", "words"),
    [
        ({"decode": 5, "transform": 3}, Setup(2, 16), "num_workers=16"),
        ({"decode": 5, "transform": 3}, Setup(0, 16), "num_workers=16"),
        ({"decode": 7, "transform": 1}, Setup(8, 8), "short_side=256"),
        ({"decode": 7, "transform": 1}, Setup(8, 8, has_gpu=True, room_for_pixels=0.1), 'decode="cuda"'),
        ({"decode": 1, "transform": 7}, Setup(8, 8), "transform cheaper"),
        ({"network": 8}, Setup(8, 8, room_for_bytes=0.1, room_for_pixels=0.1), "s3stream.DataLoader"),
        ({"network": 8}, Setup(8, 8, is_our_dataset=False), "S3ImageDataset"),
        ({"network": 8}, Setup(8, 8, is_our_loader=True, is_serial=True), "prefetch(rows)"),
        ({"network": 7, "decode": 1}, Setup(8, 8, is_serial=True), "__getitems__"),
        ({"copy": 8}, Setup(8, 8, sends_floats=True), "uint8"),
        ({"decode": 8}, Setup(8, 8, has_pixel_cache=True, is_fused=True), "No setting"),
    ],
)
def test_the_advice(waits, setup, words):
    found = conclude(Timings(seconds=10, waits=waits, alone=2), setup)
    assert (
        words in found.advice and found.speedup == 5 and all(1 < gain <= 5 for gain in found.changes.values())
    )
    assert sum(found.waiting.values()) == pytest.approx(0.8)


def test_waiting_that_a_gpu_works_through_is_no_loss_and_a_slowed_step_is():
    assert conclude(Timings(seconds=10, waits={"decode": 8}, alone=9.8), Setup(8, 8)).limit == "model"
    assert conclude(Timings(seconds=10, waits={}, alone=4), Setup(8, 8)).limit == "contention"
