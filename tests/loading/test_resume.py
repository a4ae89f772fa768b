"""Tests of `state_dict` and `load_state_dict`, in one process and under torchrun."""

import contextlib
import itertools
import json
from collections import Counter

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, WeightedRandomSampler

from s3stream import DataLoader, Index, S3ImageDataset, S3StreamWarning, Sampler
from s3stream.errors import UsageError
from tests.conftest import wait_until
from tests.support import fork_server
from tests.support.data import ROOT, mentions
from tests.support.loading import (
    numbers,
    requested_rows,
    rows,
    run,
    save_numbers_index,
    torchrun,
    torchrun_command,
)


def saved_after(loader, steps):
    """Take `steps` batches, and return them with the loader's state after a round trip through JSON."""
    batches = run(itertools.islice(loader, steps))
    return batches, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (2, 1)])
def test_a_resumed_loader_gives_the_same_batches_and_fetches_no_skipped_row(s3, before, after):
    dataset = numbers(s3, 90)
    with DataLoader(dataset, 4, shuffle=True, num_workers=before, device="cpu") as loader:
        run(loader)
        done, state = saved_after(loader, 7)
        loader.set_epoch(1)
        this_epoch, next_epoch = run(loader), run(loader)
    assert len(json.dumps(state)) < 200
    s3.wait_until_idle()
    with DataLoader(dataset, 4, shuffle=True, num_workers=after) as resumed:
        resumed.load_state_dict(state)
        resumed.set_epoch(resumed.epoch)  # As a loop that counts its own epochs does.
        assert resumed.state_dict() == state and len(resumed) == 23
        s3.clear_log()
        assert done + run(resumed) == this_epoch
        assert requested_rows(s3) == set(rows(this_epoch[7:]))
        assert run(resumed) == next_epoch


def test_states_from_the_start_and_the_end_of_an_epoch():
    def fresh(state=None):
        loader = DataLoader(range(6), 2, shuffle=True, seed=3, num_workers=0)
        loader.load_state_dict(state or loader.state_dict())
        return loader

    def read(loader):
        return [batch.tolist() for batch in loader]

    loader = fresh()
    at_start, at_last_batch = loader.state_dict(), [loader.state_dict() for _ in loader][-1]
    after_the_loop, second = loader.state_dict(), read(loader)
    assert read(fresh(at_start)) == read(fresh()) != second == read(fresh(after_the_loop))
    resumed = fresh(at_last_batch)
    assert (resumed.epoch, read(resumed), resumed.epoch, read(resumed)) == (0, [], 1, second)
    resumed = fresh(at_last_batch)
    resumed.set_epoch(1)
    assert read(resumed) == second


@given(
    st.integers(1, 120),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 4)), min_size=1, max_size=3),
    st.sampled_from([None, "node"]),
)
def test_every_sample_comes_once_when_ranks_and_batch_size_change(monkeypatch, length, runs, locality):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    state, seen = None, []
    for world_size, batch_size, steps in [*runs, (3, 2, None)]:
        samplers = [Sampler(range(length), world_size, rank, locality=locality) for rank in range(world_size)]
        loaders = [DataLoader(range(length), batch_size, sampler=s, num_workers=0) for s in samplers]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        shards = [[batch.tolist() for batch in itertools.islice(loader, steps)] for loader in loaders]
        assert len({tuple(map(len, shard)) for shard in shards}) == 1
        seen += [row for shard in shards for batch in shard for row in batch]
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        if state["epoch"]:
            break
    assert set(seen) == set(range(length)) and len(seen) - length < 4


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(s3):
    dataset = numbers(s3, 10)
    options = {"batch_size": 2, "shuffle": True, "num_workers": 0}
    _, state = saved_after(DataLoader(Subset(dataset, range(8)), seed=1, **options), 2)
    reversed_rows = S3ImageDataset(Index.from_table(dataset.index.table[::-1]), decoder=int)
    subset = Subset(dataset, range(8))
    not_states = [{}, None, {"loader": state}, {**state, "done": "4"}]
    for data, changes, invalid, terms in [
        (dataset, {}, state, ["index", 8, 10]),
        (Subset(dataset, range(1, 9)), {}, state, ["index", "subset"]),
        (Subset(reversed_rows, range(8)), {}, state, ["index"]),
        (subset, {"seed": 2}, state, ["seed", 1, 2]),
        (subset, {"shuffle": False}, state, ["shuffled", "sequential"]),
        (subset, {}, {**state, "version": 2}, ["version 2", "upgrade"]),
        *((dataset, {}, value, ["state_dict"]) for value in not_states),
    ]:
        loader = DataLoader(data, **{**options, **changes})
        untouched = loader.state_dict()
        with pytest.raises(UsageError, match=mentions(*terms)):
            loader.load_state_dict(invalid)
        assert loader.state_dict() == untouched


class CountingSampler:
    """A user's sampler whose state is its position in the epoch."""

    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 30:
            self.next += 1
            yield 30 - self.next
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class TorchdataLikeSampler(CountingSampler):
    """A user's sampler whose position stays at the end until the next epoch begins, as in torchdata."""

    loaded = 0

    def __iter__(self):
        self.next, self.loaded = self.loaded, 0
        while self.next < 30:
            self.next += 1
            yield 30 - self.next

    def load_state_dict(self, state):
        self.loaded = state["next"]


class SeededSampler(CountingSampler):
    """A user's sampler whose state is the seed of its order, which changes when an epoch begins."""

    def __iter__(self):
        self.next += 1
        return iter(torch.randperm(30, generator=torch.Generator().manual_seed(self.next)).tolist())


@pytest.mark.parametrize("steps", [1, 3, 8])
@pytest.mark.parametrize("sampler_type", [CountingSampler, TorchdataLikeSampler, SeededSampler])
def test_the_users_sampler_resumes_through_its_state_dict(s3, sampler_type, steps):
    dataset = numbers(s3, 30)
    uninterrupted, stopped, resumed, again = (
        DataLoader(dataset, 4, sampler=sampler_type(), seed=0, num_workers=0) for _ in range(4)
    )
    _, second, third = (run(uninterrupted) for _ in range(3))
    run(stopped)
    done, state = saved_after(stopped, steps)
    resumed.load_state_dict(state)
    more, later_state = saved_after(resumed, 2 if steps < 8 else 0)
    again.load_state_dict(later_state)
    assert done + more + run(again) == second
    # The state of torchdata's samplers is the same at the end of an epoch and at the start of the next.
    if sampler_type is not TorchdataLikeSampler or steps < 8:
        assert run(again) == third
    if steps < 8:
        with pytest.raises(UsageError, match=mentions("2 ranks", 1)):
            resumed.load_state_dict({**state, "world_size": 2})
    else:
        resumed.load_state_dict({**state, "world_size": 2})


def test_a_sampler_whose_state_does_not_repeat_its_order_raises():
    class UnseededSampler(CountingSampler):
        def __iter__(self):
            return iter(torch.randperm(30).tolist())

    for steps in (1, 3):
        loader = DataLoader(range(30), 6, sampler=UnseededSampler(), num_workers=0)
        loader.load_state_dict(saved_after(loader, steps)[1])
        with pytest.raises(UsageError, match=mentions("sampler", "repeat")):
            list(loader)


def test_the_digest_distinguishes_concatenations_and_wrappers_but_not_mirrors(s3):
    class MultiWrapper(torch.utils.data.Dataset):
        def __init__(self, *parts):
            self.parts, self.itself = list(parts), self

        def __len__(self):
            return 1

    table = numbers(s3, 4).index.table
    a, b = (S3ImageDataset(Index.from_table(part), decoder=int) for part in (table[:2], table[2:]))
    copy = S3ImageDataset(
        Index.from_table(table[:2].set_column(0, "source", [["s3://mirror/"] * 2])), decoder=int
    )
    *different, mirrored = (
        DataLoader(dataset).state_dict()["dataset"]
        for dataset in (a, a + b + a, a + b + b, MultiWrapper(a), MultiWrapper(b), copy)
    )
    assert len(set(different)) == 5 and mirrored == different[0]


def test_a_sampler_with_no_state_resumes_only_between_epochs():
    loader = DataLoader(range(8), 2, sampler=WeightedRandomSampler(torch.ones(8), 8), num_workers=0)
    with pytest.warns(S3StreamWarning, match=mentions("sampler", "state_dict")):
        *within, at_last_batch = [loader.state_dict() for _ in loader]
    loader.load_state_dict(at_last_batch)
    assert [len(list(loader)), len(list(loader))] == [0, 4]
    with pytest.raises(UsageError, match=mentions("sampler", "state_dict")):
        loader.load_state_dict(within[0])
    loader.load_state_dict({**within[0], "batches": 0})
    assert len(list(loader)) == 4


def test_a_state_in_format_1_still_resumes():
    state = json.loads((ROOT / "tests" / "formats" / "loader-v1.json").read_text())
    data = Subset(S3ImageDataset(ROOT / "tests" / "formats" / "index-v1.parquet"), [1, 0])
    DataLoader(data, shuffle=True).load_state_dict(state["of an index"])
    loader = DataLoader(range(12), 4, shuffle=True, num_workers=0)
    loader.load_state_dict(state["of a range"])
    assert [batch.tolist() for batch in loader] == state["the rest"]


def test_a_torchrun_job_is_killed_and_resumed(s3, tmp_path):
    save_numbers_index(s3, 101, tmp_path)

    def log(name):
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{name}-?.json"))]

    # These ranks are new interpreters, so nothing that they agree on can come from a common parent.
    with fork_server.start(
        torchrun_command(2, "-m", "tests.support.rank", tmp_path, "first")[1:], cwd=ROOT
    ) as job:
        try:
            wait_until(lambda: (tmp_path / "kill me").exists() or job.poll() is not None, seconds=200)
        finally:
            assert job.poll() is None, "the job failed"
            for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    torchrun(2, ROOT / "tests/support/rank.py", tmp_path, "same")
    torchrun(3, ROOT / "tests/support/rank.py", tmp_path, "more")
    whole, killed, same, more = map(log, ("whole", "killed", "same", "more"))

    assert [len(batches) for batches in (*whole, *killed, *more)] == [13, 13, 5, 5, 6, 6, 6]
    assert [before + after for before, after in zip(killed, same, strict=True)] == whole
    seen = Counter(row for batches in (*killed, *more) for row in rows(batches))
    assert sorted(seen) == list(range(101)) and seen.total() == 103
    assert sorted(row for batches in log("val") for row in rows(batches)) == list(range(101))
    assert (tmp_path / "checked").exists()
