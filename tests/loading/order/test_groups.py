"""Tests of `batch_by` and `per_class`."""

import itertools
import json
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from s3stream import DataLoader, Index, S3ImageDataset, Sampler, UsageError, build_index
from tests.support.data import SOURCE, mentions
from tests.support.loading import augment, numbers, requested_rows, rows, run

group_sizes = st.lists(st.integers(1, 30), min_size=1, max_size=7)


class Labelled(torch.utils.data.Dataset):
    """Its item is its row."""

    def __init__(self, sizes):
        self.targets = np.random.default_rng(0).permutation(np.arange(len(sizes)).repeat(sizes))

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return row


def job(dataset, batch_size, ranks=1, state=None, shuffle=True, pad=True, **options):
    loaders = []
    for rank in range(ranks):
        sampler = Sampler(dataset, ranks, rank, shuffle, seed=5, pad=pad)
        loaders.append(DataLoader(dataset, batch_size, sampler=sampler, num_workers=0, **options))
        if state:
            loaders[-1].load_state_dict(json.loads(json.dumps(state)))
    return loaders


def batches_of(loaders, steps=None):
    """Return the batches of all ranks, step by step. The ranks must have equally many."""
    by_rank = [[batch.tolist() for batch in itertools.islice(loader, steps)] for loader in loaders]
    return [batch for step in zip(*by_rank, strict=True) for batch in step]


def flat(batches):
    return [row for batch in batches for row in batch]


@settings(max_examples=60)
@given(group_sizes, st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_batch_by_gives_each_row_once_in_equal_steps(sizes, batch_size, ranks, shuffle):
    dataset = Labelled(sizes)
    loaders = job(dataset, batch_size, ranks, shuffle=shuffle, batch_by=dataset.targets)
    batches = batches_of(loaders)
    assert len(batches) == ranks * len(loaders[0])
    assert all(len(set(dataset.targets[batch])) == 1 and len(batch) <= batch_size for batch in batches)
    assert set(flat(batches)) == set(range(len(dataset)))
    assert len(flat(batches)) == max(len(dataset), len(batches))  # Only single rows are ever repeated.
    assert 0 <= len(batches) - sum(-(-size // batch_size) for size in sizes) < ranks


@settings(max_examples=30)
@given(group_sizes, st.integers(1, 9), st.integers(1, 3))
def test_drop_last_leaves_only_whole_batches(sizes, batch_size, ranks):
    dataset = Labelled(sizes)
    loaders = job(dataset, batch_size, ranks, batch_by=dataset.targets, drop_last=True)
    batches = batches_of(loaders)
    assert len(batches) == ranks * len(loaders[0]) == sum(n // batch_size for n in sizes) // ranks * ranks
    assert len(set(flat(batches))) == len(batches) * batch_size


def test_without_padding_no_row_repeats_and_without_shuffling_rows_keep_their_order():
    assert batches_of(job(range(7), 2, shuffle=False, batch_by=list("abaabca"))) == [
        [0, 2],
        [1, 4],
        [3, 6],
        [5],
    ]
    loaders = job(range(5), 1, ranks=2, pad=False, batch_by=[0, 0, 1, 1, 1])
    assert list(map(len, loaders)) == [3, 2]
    assert sorted(int(row) for loader in loaders for row in loader) == [0, 1, 2, 3, 4]


@settings(max_examples=60)
@given(group_sizes, st.integers(1, 4), st.integers(1, 7), st.integers(1, 3))
def test_per_class_fills_batches_with_different_classes(sizes, per_class, classes, ranks):
    dataset, classes = Labelled(sizes), min(classes, len(sizes))
    loaders = job(dataset, per_class * classes, ranks, per_class=per_class)
    batches = batches_of(loaders)
    assert len(batches) == ranks * len(loaders[0])
    for batch in np.array(batches).reshape(len(batches), classes, per_class):
        labels = dataset.targets[batch]
        assert (labels == labels[:, :1]).all() and len(set(labels[:, 0])) == classes
        assert [len(set(part)) for part in batch] == [min(sizes[label], per_class) for label in labels[:, 0]]
    seen = Counter(dataset.targets[list(set(flat(batches)))].tolist())
    assert seen == {label: min(size, len(batches) * per_class) for label, size in enumerate(sizes)}


def test_epochs_mix_groups_and_partners():
    dataset = Labelled([40] * 50)
    [loader] = job(dataset, 8, batch_by=dataset.targets)
    first, second = batches_of([loader]), batches_of([loader])
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    assert len({dataset.targets[batch[0]] for batch in first[:50]}) > 25
    met = {frozenset(dataset.targets[batch]) for batch in batches_of(job(dataset, 20, per_class=4))}
    assert len(met) > 95


def test_the_orders_never_change():
    dataset = Labelled([5, 3, 4])
    assert batches_of(job(dataset, 3, 2, batch_by=dataset.targets)) == [
        [2, 4, 8],
        [1, 11, 7],
        [3, 6],
        [5, 0],
        [10],
        [9],
    ]
    assert batches_of(job(dataset, 4, per_class=2)) == [
        [1, 11, 2, 4],
        [7, 3, 5, 0],
        [6, 1, 8, 2],
        [11, 1, 10, 9],
    ]


@pytest.mark.parametrize("argument", ["batch_by", "per_class"])
@pytest.mark.parametrize("steps", [0, 1, 3, 100])
def test_resuming_gives_the_same_batches(argument, steps):
    dataset = Labelled([9, 17, 4, 11])
    options = {argument: dataset.targets if argument == "batch_by" else 2}
    whole = job(dataset, 4, 2, **options)
    this_epoch, next_epoch = batches_of(whole), batches_of(whole)
    loaders = job(dataset, 4, 2, **options)
    before = batches_of(loaders, min(steps, len(loaders[0])))
    resumed = job(dataset, 4, 2, loaders[1].state_dict(), **options)
    assert before + batches_of(resumed) == this_epoch
    assert batches_of(resumed) == next_epoch


@settings(max_examples=30)
@given(group_sizes, st.lists(st.tuples(st.integers(2, 6), st.integers(1, 3)), min_size=3, max_size=3))
def test_each_row_still_comes_once_after_other_batch_sizes_and_ranks(sizes, legs):
    dataset = Labelled([*sizes, 90])
    state, batches = None, []
    for (batch_size, ranks), steps in zip(legs, [2, 2, None], strict=True):
        loaders = job(dataset, batch_size, ranks, state, batch_by=dataset.targets)
        if steps is None:  # A resumed run can itself be resumed exactly.
            start = batches_of(again := job(dataset, batch_size, ranks, state, batch_by=dataset.targets), 2)
            rest = batches_of(
                job(dataset, batch_size, ranks, again[0].state_dict(), batch_by=dataset.targets)
            )
        batches += (last := batches_of(loaders, steps))
        state = loaders[0].state_dict()
    assert start + rest == last
    assert sorted(flat(batches)) == list(range(len(dataset)))
    assert all(len(set(dataset.targets[batch])) == 1 for batch in batches)


def test_unpadded_ranks_at_different_steps_resume_only_with_their_batch_size():
    dataset = Labelled([9, 17, 4, 11])

    def rank(number, batch_size, state=None):
        loader = job(dataset, batch_size, 2, pad=False, batch_by=dataset.targets)[number]
        loader.load_state_dict(state or loader.state_dict())
        return loader

    seen = []
    for number, steps in enumerate([2, 4]):
        seen += batches_of([loader := rank(number, 4)], steps)
        with pytest.raises(UsageError, match=mentions("pad=False", "batch size", 4)):
            rank(number, 3, loader.state_dict())
        seen += batches_of([rank(number, 4, loader.state_dict())])
    assert sorted(flat(seen)) == list(range(len(dataset)))

    for number in range(2):
        loader = rank(number, 5)  # Rank 0 has one batch more.
        at_last_batch = [loader.state_dict() for _ in loader][-1]
        assert batches_of([rank(number, 1, at_last_batch)]) == []


def test_looks_lose_no_row_and_a_loop_sees_changed_groups():
    groups = np.arange(40) % 4
    loader = DataLoader(range(40), 5, shuffle=True, batch_by=groups, num_workers=0)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(4)}) > 2
    assert sorted(flat(batches_of([loader]))) == list(range(40))
    groups[:] = np.arange(40) // 10
    assert all(len(set(groups[batch])) == 1 for batch in batches_of([loader]))


def test_a_state_with_other_groups_is_refused():
    loaders = job(range(12), 2, batch_by=np.arange(12) % 2)
    batches_of(loaders, 2)
    state = loaders[0].state_dict()
    with pytest.raises(UsageError, match=mentions("groups", "batch_by")):
        job(range(12), 2, state=state, batch_by=np.arange(12) % 3)
    with pytest.raises(UsageError, match=mentions("order", "groups")):
        job(range(12), 2, state=state)
    with pytest.raises(UsageError, match="state_dict"):
        job(range(12), 2, state=state | {"legs": [[0, 0, 1, 0]]}, batch_by=np.arange(12) % 2)


@pytest.fixture
def two_datasets(s3):
    """Their items are the numbers up to 60. They number their classes, and type their column, differently."""
    s3.put({f"{'abc'[n % 3]}/{n:05d}.bin": b"%d" % n for n in range(30)})
    s3.put({f"{'abc'[n % 3]}/{n:05d}.bin": b"%d" % n for n in range(30, 60) if n % 3}, "other/")
    datasets = []
    for source, dtype in ((SOURCE, pa.string()), ("s3://data/other/", pa.dictionary(pa.int8(), pa.string()))):
        table = build_index(source, include="*").table
        sites = [["x", "y", None, "z"][int(key[2:7]) % 4] for key in table["key"].to_pylist()]
        index = Index.from_table(table.append_column("site", pa.array(sites, dtype)))
        datasets.append(S3ImageDataset(index, augment, decoder=int))
    return datasets


def test_columns_and_classes_are_found_through_subsets_and_joins(two_datasets):
    first, second = two_datasets
    second.target_transform = lambda label: label + 1
    dataset = Subset(ConcatDataset([second, first]), range(49, 2, -1))
    expected = sorted(int(item[0][0]) for item in dataset)
    batches = [rows([batch]) for batch in run(DataLoader(dataset, 20, True, batch_by="site", num_workers=0))]
    assert sorted(flat(batches)) == expected
    assert sorted(tuple({n % 4 for n in batch}) for batch in batches) == [(0,), (1,), (2,), (3,)]
    for batch in run(DataLoader(dataset, 6, True, per_class=2, num_workers=0)):
        assert Counter(n % 3 for n in rows([batch])) == {0: 2, 1: 2, 2: 2}


def test_workers_resume_with_the_same_augmentation_and_fetch_no_skipped_row(s3, two_datasets):
    dataset = two_datasets[0]
    with DataLoader(dataset, 3, True, batch_by="site", seed=1, num_workers=0) as loader:
        whole = run(loader)
        loader.set_epoch(0)
        run(itertools.islice(loader, 4))
        state = loader.state_dict()
    assert len({sample[1] for batch in whole for sample in batch}) == 30
    s3.wait_until_idle()
    s3.clear_log()
    with DataLoader(dataset, 3, True, batch_by="site", num_workers=2) as resumed:
        resumed.load_state_dict(state)
        assert run(resumed) == whole[4:]
    assert requested_rows(s3) == set(rows(whole[4:]))


@pytest.mark.parametrize("form", [list, torch.tensor, pd.Series, pa.array, lambda v: [f"g{n}" for n in v]])
def test_any_kind_of_array_gives_the_same_batches(form):
    values = [7, 3, 7, 7, -1, 3, 7]
    assert batches_of(job(range(7), 2, batch_by=form(values))) == batches_of(
        job(range(7), 2, batch_by=np.array(values))
    )


def test_a_mistyped_column_names_the_others(two_datasets):
    with pytest.raises(UsageError, match=mentions("'sight'", "site", "class_name")):
        DataLoader(two_datasets[0], 2, batch_by="sight")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_by": "site"}, ["Labelled", "array"]),
        ({"batch_by": [1, 2]}, [2, 12]),
        ({"batch_by": len}, ["batch_by", "array"]),
        ({"batch_by": [[1]] * 12}, ["one number"]),
        ({"batch_by": [1] * 12, "per_class": 2}, ["batch_by", "per_class"]),
        ({"batch_by": [1] * 12, "shuffle": False, "sampler": [0]}, ["sampler"]),
        ({"batch_by": [1] * 12, "shuffle": "blocks"}, ["blocks"]),
        ({"per_class": 0}, ["whole number"]),
        ({"per_class": 3}, ["multiple"]),
        ({"per_class": 1}, ["4 classes", "has 3"]),
        ({"per_class": 2, "shuffle": False}, ["shuffle=True"]),
    ],
)
def test_arguments_that_cannot_work_are_refused(options, words):
    with pytest.raises(UsageError, match=mentions(*words)):
        DataLoader(Labelled([4, 4, 4]), 4, **{"shuffle": True, **options})


def test_rows_without_a_class_are_refused():
    dataset = Labelled([4, 4])
    dataset.targets[5] = -1
    with pytest.raises(UsageError, match=mentions("label", "row 5")):
        DataLoader(dataset, 4, True, per_class=2)


def test_accelerate_cannot_drop_the_groups():
    accelerate = pytest.importorskip("accelerate")
    with pytest.raises(UsageError, match=mentions("per_class", "prepare")):
        accelerate.Accelerator(cpu=True).prepare(DataLoader(Labelled([4, 4]), 4, True, per_class=2))
    [loader] = job(Labelled([9, 7]), 2, batch_by=np.arange(16) % 3)
    whole = batches_of([loader])
    loader.set_epoch(0)
    assert batches_of([accelerate.skip_first_batches(loader, 4)]) == whole[4:]


@pytest.mark.filterwarnings("ignore::s3stream.S3StreamWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_substitute_is_from_the_group_of_its_batch(s3, workers):
    dataset = numbers(s3, 24, None, on_error="replace", max_bad=1)
    for row in (0, 7, 14):
        del s3.objects[f"train/{dataset.index.key(row)}"]
    groups = np.arange(24) // 4
    with DataLoader(dataset, 4, True, batch_by=groups, num_workers=workers) as loader:
        batches = [groups[images].tolist() for images, _ in loader]
    assert sorted(batches) == [[group] * 4 for group in range(6)]
