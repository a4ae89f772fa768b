"""What the loader delivers, and when it fetches."""

import os
import pickle
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, WeightedRandomSampler, get_worker_info, random_split

from benchmarks.slow_s3 import Latency, error
from s3stream import Cache, DataLoader, S3ImageDataset, S3Options, Sampler
from s3stream.errors import UsageError
from s3stream.machine import usable_cores
from s3stream.transforms import Normalize, RandomResizedCrop
from tests.conftest import wait_until
from tests.data import class_folders, dataset_of
from tests.loading import augment, numbers, rows, run


def noisy(images):
    return images + torch.rand(()) + random.random()


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())


def test_the_same_seed_gives_the_same_batches_at_any_worker_count_cached_or_not(s3, tmp_path):
    dataset = numbers(s3, 70)
    cached = S3ImageDataset(dataset.index, augment, decoder=int, cache=Cache(disk="9MB", dir=tmp_path))

    def epochs(dataset, seed=1, **options):
        with DataLoader(dataset, 4, shuffle=True, seed=seed, batch_transform=noisy, **options) as loader:
            return [run(loader) for _ in range(3)]

    before, expected = generators(), epochs(dataset, num_workers=0)
    assert expected == epochs(dataset, num_workers=1) == epochs(cached, num_workers=2)
    assert expected == epochs(dataset, num_workers=2, persistent_workers=False, device="cpu")
    assert expected == epochs(cached, num_workers=1, multiprocessing_context="spawn")
    assert expected != epochs(dataset, seed=2, num_workers=0) and generators() == before
    draws = [draw for epoch in expected for batch in epoch for sample in batch for draw in sample[1:]]
    assert len(set(draws)) == 3 * 70 * 3


def test_a_samples_augmentation_goes_by_its_position_in_the_whole_job(s3):
    dataset = numbers(s3, 24)
    (whole,) = run(DataLoader(dataset, 24, shuffle=True, seed=5, num_workers=0))
    for rank in range(3):
        share = run(DataLoader(dataset, 2, sampler=Sampler(dataset, 3, rank), seed=5, num_workers=0))
        assert [sample for batch in share for sample in batch] == whole[rank::3]


def test_a_drawn_seed_is_new_for_each_loader_and_moves_no_generator():
    before = generators()
    orders = {
        tuple(next(iter(DataLoader(range(99), 99, shuffle=True, num_workers=0))).tolist()) for _ in range(3)
    }
    assert len(orders) == 3 and generators() == before
    seeded = [DataLoader(range(9), generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    assert seeded[0].state_dict() == seeded[1].state_dict()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [2, 30], ids=["long epochs", "short epochs"])
def test_the_epoch_advances_by_itself_and_can_be_set(s3, workers, batch_size):
    with DataLoader(numbers(s3, 40), batch_size, shuffle=True, num_workers=workers) as loader:
        epochs = [run(loader) for _ in range(4)]
        assert all(sorted(rows(each)) == list(range(40)) for each in epochs) and loader.epoch == 4
        assert len({tuple(rows(each)) for each in epochs}) == 4
        for setter, epoch in [(loader, 1), (loader.sampler, 1), (loader.sampler, 2), (loader, 0)]:
            setter.set_epoch(epoch)
            assert run(loader) == epochs[epoch]
        assert next(iter(loader))[0].tolist() == epochs[1][0] and run(loader) == epochs[2]
        batches = iter(loader)
        loader.set_epoch(0)
        assert run(batches) == epochs[0]


@pytest.mark.parametrize("count", [0, 3, 9])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"batch_size": None}, {"collate_fn": tuple}])
def test_it_batches_as_torchs_does(count, options):
    options, data = {"batch_size": 4, **options}, [(n, np.float32(n), str(n)) for n in range(count)]
    with DataLoader(data, num_workers=1, **options) as ours:
        theirs = torch.utils.data.DataLoader(data, **options)
        assert isinstance(ours, type(theirs)) and len(ours) == len(theirs)
        assert repr(list(ours)) == repr(list(ours)) == repr(list(theirs))


class Mirrored(S3ImageDataset):
    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        return (image.transpose_(1, 2) if row % 2 else image), label


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [S3ImageDataset, Mirrored])
def test_crops_that_are_written_into_the_batch_equal_stacked_ones(s3, workers, kind):
    dataset = kind(dataset_of(s3, class_folders(10)).index, RandomResizedCrop(16, flip=True))
    stacking = lambda samples: torch.utils.data.default_collate(samples)  # noqa: E731
    direct, stacked = (
        list(DataLoader(dataset, 4, seed=0, num_workers=workers, collate_fn=each))
        for each in (None, stacking)
    )
    torch.testing.assert_close(direct, stacked, rtol=0, atol=0)
    images, labels = next(
        iter(DataLoader(dataset, 4, seed=0, num_workers=workers, batch_transform=Normalize("imagenet")))
    )
    assert torch.equal(images, Normalize("imagenet")(direct[0][0])) and torch.equal(labels, direct[0][1])


class Announcing(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def prefetch(self, rows):
        self.inner.prefetch(rows)

    def __getitems__(self, rows):
        return self.inner.__getitems__(rows)


class Transforming(torch.utils.data.Dataset):
    def __init__(self, inner, step=1):
        self.inner, self.step = inner, step

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        return self.inner[row * self.step]


def test_a_wrapper_that_reads_other_rows_wastes_few_requests(s3):
    loader = DataLoader(Transforming(numbers(s3, 400), step=-1), 8, num_workers=0, persistent_workers=False)
    assert rows(run(loader)) == [0, *range(399, 0, -1)] and s3.counts["get"] < 460


WRAPPINGS = {
    "a wrapped split": lambda data: (Transforming(random_split(data, [0.9, 0.1])[0]), {}),
    "plain": lambda data: (data, {}),
    "split": lambda data: (random_split(data, [0.9, 0.1])[0], {}),
    "concat": lambda data: (ConcatDataset([Subset(data, range(30)), Subset(data + data, range(30, 60))]), {}),
    "weighted": lambda data: (
        data,
        {"sampler": WeightedRandomSampler(torch.ones(60), 50, replacement=False)},
    ),
    "wrapper": lambda data: (Announcing(data), {"collate_fn": list}),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_coming_batches_are_fetched_while_this_one_is_awaited(s3, workers, wrap):
    dataset, options = wrap(numbers(s3, 60))
    s3.wait_for_a_crowd(30)
    with DataLoader(dataset, 2, num_workers=workers, persistent_workers=False, **options) as loader:
        assert len(list(loader)) == len(loader) and s3.counts["most objects at once"] >= 30
        assert loader.stats().bytes >= 2 * len(loader) * 20


def test_it_looks_further_ahead_only_where_latency_makes_it_wait(s3):
    def most_at_once(latency_ms, work_seconds):
        dataset = numbers(s3, 300, lambda n: time.sleep(work_seconds) or n, s3=S3Options(concurrency=500))
        s3.latency = Latency(latency_ms, sigma=0, stall_rate=0)
        ahead = 0
        for done, _ in enumerate(DataLoader(dataset, 4, num_workers=0)):
            ahead = max(ahead, s3.counts["get"] - 4 * done)
        return ahead

    assert max(most_at_once(1, 0.008), 100) < most_at_once(300, 0)


@pytest.mark.parametrize("batch_size", [2, 16], ids=["long epochs", "short epochs"])
def test_the_next_epochs_first_batches_are_ready(s3, batch_size):
    with DataLoader(numbers(s3, 48), batch_size, shuffle=True, num_workers=2) as loader:
        run(loader)
        wait_until(lambda: loader.stats().bytes >= (48 + 2 * batch_size) * 20 and not s3.unanswered)
        time.sleep(0.5)
        assert s3.counts["get"] <= 48 + min(6 * batch_size, 48) + loader.stats().hedges
        s3.intercept = lambda request: error(403, "AccessDenied")
        assert len(next(iter(loader))[0]) == batch_size


def test_an_outage_between_epochs_is_forgotten_once_it_is_over(s3):
    dataset = numbers(s3, 8, s3=S3Options(retry_for=0))
    with DataLoader(dataset, 4, num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(lambda: loader.stats().bytes == 8 * 20)
        s3.intercept = lambda request: error(500, "InternalError")
        next(batches)
        wait_until(lambda: s3.counts["get"] >= 12)
        time.sleep(1)
        s3.script()
        assert rows(run(loader)) == list(range(8))


def test_the_users_sampler_keeps_its_randomness_and_its_epoch(s3):
    dataset = numbers(s3, 20)
    weighted = WeightedRandomSampler(torch.arange(20.0), 30)
    torch.manual_seed(0)
    expected = [list(weighted), list(weighted)]
    torch.manual_seed(0)
    with DataLoader(dataset, 4, sampler=weighted, num_workers=2) as loader:
        assert [rows(run(loader)), rows(run(loader))] == expected
    theirs = torch.utils.data.DistributedSampler(dataset, 2, 1)
    loader = DataLoader(dataset, batch_sampler=torch.utils.data.BatchSampler(theirs, 4, False), num_workers=0)
    for asked, epoch in [(None, 0), (0, 0), (7, 7), (None, 7)]:
        if asked is not None:
            theirs.set_epoch(asked)
        assert rows(run(loader)) == list(theirs) and theirs.epoch == epoch


def _mark(number):
    assert isinstance(get_worker_info().dataset, S3ImageDataset)
    get_worker_info().dataset.transform = lambda _: (os.getpid(), number)


def test_workers_persist_and_see_the_users_dataset(s3):
    dataset = numbers(s3, 8)
    with DataLoader(dataset, 2, num_workers=2, worker_init_fn=_mark, collate_fn=list) as loader:
        first, second = ({mark for batch in loader for mark, _ in batch} for _ in range(2))
        assert first == second and {number for _, number in first} == {0, 1} and loader.dataset is dataset


def test_auto_is_this_ranks_share_of_the_cores(monkeypatch):
    cores = min(usable_cores(), 32)
    assert DataLoader(range(9)).num_workers == cores
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert DataLoader(range(9)).num_workers == min(max(usable_cores() // 2, 1), 32)
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert DataLoader(range(9)).num_workers == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_wait_fraction_tells_a_slow_loader_from_a_slow_model(s3):
    def fraction(loading, training):
        loader = DataLoader(numbers(s3, 6, lambda n: time.sleep(loading) or n), num_workers=0)
        assert loader.stats().wait_fraction == 0
        for _ in loader:
            time.sleep(training)
        return loader.stats().wait_fraction

    assert fraction(0, 0.2) < 0.5 < fraction(0.2, 0)


def test_a_loader_pickles_with_its_place(s3):
    with DataLoader(numbers(s3, 8), 2, shuffle=True, num_workers=1) as loader:
        run(loader)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert run(copy) == run(loader)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"shuffle": True, "sampler": [0]}, "each set the order"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "mutually exclusive"),
        ({"batch_size": 0}, "batch_size"),
        ({"num_workers": "all"}, "num_workers"),
        ({"num_workers": 0, "persistent_workers": True}, "persistent_workers"),
        ({"num_workers": 0, "timeout": 5}, "timeout"),
        ({"seed": 1, "generator": torch.Generator()}, "each set the seed"),
        ({"seed": 1, "sampler": Sampler(range(4), seed=2)}, "different seeds"),
        ({"seed": "1"}, "seed must"),
        ({"sampler": Sampler(range(5))}, "another dataset"),
        ({"sampler": Sampler(range(4)), "distributed": False}, "Sampler shards"),
        ({"distributed": "yes"}, "distributed must"),
        ({"in_order": False}, "in_order"),
        ({"batch_transform": [abs]}, "one callable"),
        ({"device": "gpu"}, "device must"),
        (
            {"device": f"cuda:{torch.cuda.device_count()}" if torch.cuda.is_available() else "cuda"},
            "torch finds",
        ),
        ({"dataset": iter(range(4))}, "map-style"),
    ],
)
def test_what_cannot_work_is_refused_at_once(wrong, said):
    with pytest.raises(UsageError, match=said):
        DataLoader(**{"dataset": range(4), **wrong})


def test_distributed_true_insists_on_a_process_group():
    with pytest.raises(UsageError, match="init_process_group"):
        iter(DataLoader(range(4), distributed=True))


def test_a_dataset_that_grows_between_epochs_is_read_whole():
    part = Subset(range(12), list(range(6)))
    loader = DataLoader(part, 2, num_workers=0)
    assert len(list(loader)) == 3
    part.indices = list(range(12))
    assert len(list(loader)) == 6 and loader.state_dict()["samples"] == 12


def test_a_workers_own_seed_follows_the_loaders():
    def seed_of_worker(seed):
        with DataLoader(
            range(1), seed=seed, num_workers=1, collate_fn=lambda _: get_worker_info().seed
        ) as loader:
            return next(iter(loader))

    assert seed_of_worker(1) == seed_of_worker(1) != seed_of_worker(2)


@pytest.mark.parametrize("workers", [0, 1])
def test_channels_last_views_make_the_batch_that_torch_collates(s3, workers):
    def as_view(image):
        return torch.from_numpy(np.array(image.resize((9, 7)))).permute(2, 0, 1)

    dataset = dataset_of(s3, class_folders(6), as_view)
    with DataLoader(dataset, 4, num_workers=workers) as loader:
        for ours, theirs in zip(loader, torch.utils.data.DataLoader(dataset, 4), strict=True):
            assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1])
