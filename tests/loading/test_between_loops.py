"""Each loop sees what was changed since the last one, and an unchanged dataset keeps its workers."""

import itertools
import multiprocessing
import os

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from s3stream import Cache, DataLoader, Sampler, UsageError
from s3stream.transforms import CenterCrop
from tests.support.data import class_folders, dataset_of, mentions
from tests.support.loading import first_attempts, numbers

OFFSET = 0


class Mapped(torch.utils.data.Dataset):
    def __init__(self, function=None):
        self.function = function
        self.offset = 0

    def __len__(self):
        return 6

    def __getitem__(self, row):
        return self.offset + (self.function(row) if self.function else row)


class Labelled(Mapped):
    targets = (0, 0, 0, 0, 0, 1)


def values(loader):
    return [value for batch in loader for value in batch.tolist()]


def workers_of(loader):
    return [worker.pid for worker in loader._runtime.pool.peek()._results._workers]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"device": "cpu", "crop": "device"}], ids=["cpu", "device"])
def test_a_transform_can_be_assigned_or_edited(s3, workers, options):
    dataset = dataset_of(s3, class_folders(4), CenterCrop(8))
    with DataLoader(dataset, 2, num_workers=workers, **options) as loader:
        assert {images.shape[-1] for images, _ in loader} == {8}
        dataset.transform = CenterCrop(16)
        assert next(iter(loader))[0].shape[-1] == 16
        dataset.transform.size = (12, 12)
        assert {images.shape[-1] for images, _ in loader} == {12}


@pytest.mark.parametrize("workers", [0, 1])
def test_the_variables_that_a_dataset_reads_can_change(monkeypatch, workers):
    local, shared = 0, multiprocessing.Value("i", 0)
    dataset = Mapped(lambda row: row + OFFSET + local + shared.value + int(os.environ.get("ADDED", 0)))
    with DataLoader(dataset, num_workers=workers) as loader:
        assert values(loader)[0] == 0
        monkeypatch.setitem(globals(), "OFFSET", 1)
        assert values(loader)[0] == 1
        local = 10
        assert values(loader)[0] == 11
        shared.value = 100
        assert values(loader)[0] == 111
        dataset.offset = 1000
        assert values(loader)[0] == 1111
        monkeypatch.setenv("ADDED", "10000")
        assert values(loader)[0] == 11111


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subset_can_be_changed(s3, workers):
    fold = Subset(numbers(s3, 12, None), list(range(6)))
    with DataLoader(fold, num_workers=workers, collate_fn=lambda samples: samples[0][0]) as loader:
        assert list(loader) == fold.indices
        fold.indices = list(range(6, 12))
        assert list(loader) == fold.indices
        fold.indices.reverse()
        assert list(loader) == fold.indices
        fold.indices = [3, 1]
        assert list(loader) == fold.indices
        fold.dataset = [(-number, 0) for number in range(12)]
        assert list(loader) == [-3, -1]


def test_spawned_workers_see_a_change():
    with DataLoader(fold := Subset(range(4), [0]), num_workers=1, multiprocessing_context="spawn") as loader:
        assert values(loader) == [0]
        fold.indices = [3]
        assert values(loader) == [3]


def test_an_unchanged_dataset_keeps_its_workers(s3):
    dataset = dataset_of(s3, class_folders(6), CenterCrop(8))
    with DataLoader(Subset(dataset, range(4)) + dataset, 2, shuffle=True, num_workers=1) as loader:
        list(loader)
        first = workers_of(loader)
        (
            dataset[0],
            dataset.classes,
            dataset.class_to_idx,
            dataset.stats(),
            loader.state_dict(),
            next(iter(loader)),
        )
        loader.seed, loader.batch_transform = 1, torch.neg
        assert len(list(loader)) == 5 and workers_of(loader) == first


def test_the_loaders_own_attributes_can_be_assigned():
    with DataLoader(range(4), 2, num_workers=0) as loader:
        assert values(loader) == [0, 1, 2, 3]
        loader.num_workers, loader.collate_fn = 1, lambda _: os.getpid()
        assert os.getpid() not in list(loader)
        loader.collate_fn = sum
        assert list(loader) == [1, 5]
        loader.batch_sampler.batch_size, loader.device = 3, "cpu"
        assert list(loader) == [3, 3]
        loader.num_workers, loader.collate_fn = 0, lambda _: os.getpid()
        assert list(loader) == [os.getpid()] * 2
        loader.decode = "gpu"
        with pytest.raises(UsageError, match="decode"):
            iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_assigned_seed_takes_effect(workers):
    def make_loader(seed):
        return DataLoader(range(24), 2, shuffle=True, seed=seed, num_workers=workers)

    with make_loader(1) as first, make_loader(2) as second:
        assert values(first) != values(second)
        first.seed = 2
        assert values(first) == values(second) and vars(first)["seed"] == first.state_dict()["seed"] == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("distributed", False), ("shuffle", True), ("generator", torch.Generator()), ("in_order", False)],
)
def test_an_assignment_that_cannot_take_effect_raises(name, value):
    with pytest.raises(UsageError, match=mentions("no effect", f"{name}=")):
        setattr(DataLoader(range(4)), name, value)


def test_the_place_of_the_crop_is_chosen_for_each_loop_and_the_gpu_tier_is_kept(s3):
    dataset = dataset_of(s3, class_folders(4), CenterCrop(8), short_side=16, cache=Cache(gpu="1MB"))
    with DataLoader(part := Subset(dataset, range(4)), 2, num_workers=1, device="cpu") as loader:
        list(loader)
        dataset.transform = CenterCrop(12)
        assert {images.shape[-1] for images, _ in loader} == {12} and first_attempts(loader) == 4
        part.dataset = range(4)
        assert values(loader) == [0, 1, 2, 3]
        loader.crop = "device"
        with pytest.raises(UsageError, match="plain S3ImageDataset"):
            iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_can_be_edited(workers):
    sampler = Sampler(range(24), shuffle=False, seed=1)
    with DataLoader(range(24), 2, sampler=sampler, num_workers=workers) as loader:
        assert values(loader) == list(range(24))
        sampler.shuffle = True
        assert values(loader) == list(sampler) != list(range(24))
        sampler.weights = [1] + [0] * 23
        assert values(loader) == [0] * 24
        sampler.weights.reverse()
        assert values(loader) == [23] * 24
        sampler.epoch = 7
        assert loader.epoch == 7


def test_balanced_weights_and_shares_follow_a_subset():
    fold = Subset(Labelled(), [0, 1, 2, 5])
    loader = DataLoader(fold, sampler=Sampler(fold, weights="balanced"), num_workers=0)
    assert values(loader).count(5) == 2
    fold.indices = [5, 0, 1, 2]
    assert values(loader).count(5) == 2
    fold.indices = [0, 1, 2, 3, 4, 5]
    assert values(loader).count(5) == 3
    joined = Subset(range(9), [0, 1]) + Subset(range(9), [7, 8])
    loader = DataLoader(joined, sampler=Sampler(joined, weights=[0, 1]), num_workers=0)
    assert set(values(loader)) == {7, 8}
    joined.datasets[0].indices, joined.datasets[1].indices = [0, 1, 2], [6]
    joined.cumulative_sizes = ConcatDataset.cumsum(joined.datasets)
    assert values(loader) == [6] * 4


def test_a_state_names_the_dataset_that_its_position_is_in():
    def make_loader(indices):
        return DataLoader(Subset(range(12), indices), 2, shuffle=True, num_workers=0)

    loader = make_loader(range(6))
    list(itertools.islice(loader, 2))
    loader.dataset.indices = range(6, 12)
    within = loader.state_dict()
    make_loader(range(6)).load_state_dict(within)
    list(loader)
    loader.dataset.indices = range(3, 9)
    make_loader(range(3, 9)).load_state_dict(loader.state_dict())

    resumed = make_loader(range(6))
    resumed.load_state_dict(within)
    resumed.dataset.indices = range(6, 12)
    with pytest.raises(UsageError, match=mentions("another", "subset")):
        list(resumed)
    resumed.set_epoch(1)
    assert sorted(values(resumed)) == list(range(6, 12))
