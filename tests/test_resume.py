"""`state_dict` and `load_state_dict`, in one process and under torchrun."""

import itertools
import json
import os
import signal
import subprocess
from collections import Counter

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, WeightedRandomSampler

from s3stream import DataLoader, Index, S3ImageDataset, S3StreamWarning, Sampler, build_index
from s3stream.errors import UsageError
from tests.conftest import wait_until
from tests.data import ROOT, SOURCE, numbered
from tests.loading import numbers, rows, run, torchrun, torchrun_command


def saved_after(loader, steps):
    batches = run(itertools.islice(loader, steps))
    return batches, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (2, 1)])
def test_a_resumed_loader_gives_the_very_batches_and_fetches_nothing_that_is_skipped(s3, before, after):
    dataset = numbers(s3, 90)
    with DataLoader(dataset, 4, shuffle=True, num_workers=before, device="cpu") as loader:
        run(loader)
        done, state = saved_after(loader, 7)
        loader.set_epoch(1)
        this_epoch, next_epoch = run(loader), run(loader)
    assert len(json.dumps(state)) < 200
    wait_until(lambda: not s3.unanswered)
    with DataLoader(dataset, 4, shuffle=True, num_workers=after) as resumed:
        resumed.load_state_dict(state)
        resumed.set_epoch(resumed.epoch)  # As a loop that counts its own epochs does.
        assert resumed.state_dict() == state and len(resumed) == 23
        s3.requests.clear()
        assert done + run(resumed) == this_epoch
        assert {int(request.key[8:13]) for request in s3.requests} == set(rows(this_epoch[7:]))
        assert run(resumed) == next_epoch


def test_states_at_an_epochs_ends():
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
def test_every_sample_comes_once_however_often_the_job_changes_shape(monkeypatch, length, legs, locality):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    state, seen = None, []
    for world, batch_size, steps in [*legs, (3, 2, None)]:
        samplers = [Sampler(range(length), world, rank, locality=locality) for rank in range(world)]
        loaders = [DataLoader(range(length), batch_size, sampler=each, num_workers=0) for each in samplers]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        shares = [[batch.tolist() for batch in itertools.islice(loader, steps)] for loader in loaders]
        assert len({tuple(map(len, share)) for share in shares}) == 1
        seen += [row for share in shares for batch in share for row in batch]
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
    for data, changes, wrong, said in [
        (dataset, {}, state, "another index.* 8 samples, and this has 10"),
        (Subset(dataset, range(1, 9)), {}, state, "another index.*other ones"),
        (Subset(reversed_rows, range(8)), {}, state, "another index"),
        (Subset(dataset, range(8)), {"seed": 2}, state, "seed 1, and the loader 2"),
        (Subset(dataset, range(8)), {"shuffle": False}, state, "'shuffled'.*'sequential'"),
        (Subset(dataset, range(8)), {}, {**state, "version": 2}, "version 2.*Upgrade"),
        *((dataset, {}, junk, "not what") for junk in ({}, None, {"loader": state}, {**state, "done": "4"})),
    ]:
        loader = DataLoader(data, **{**options, **changes})
        untouched = loader.state_dict()
        with pytest.raises(UsageError, match=said):
            loader.load_state_dict(wrong)
        assert loader.state_dict() == untouched


class Counting:
    """Its state is its place."""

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


class Lingering(Counting):
    """Its counter stays at the end until the next epoch begins, as torchdata's do."""

    loaded = 0

    def __iter__(self):
        self.next, self.loaded = self.loaded, 0
        while self.next < 30:
            self.next += 1
            yield 30 - self.next

    def load_state_dict(self, state):
        self.loaded = state["next"]


class Seeded(Counting):
    """Its state picks the order, and moves on as an epoch begins."""

    def __iter__(self):
        self.next += 1
        return iter(torch.randperm(30, generator=torch.Generator().manual_seed(self.next)).tolist())


@pytest.mark.parametrize("steps", [1, 3, 8])
@pytest.mark.parametrize("kind", [Counting, Lingering, Seeded])
def test_the_users_sampler_resumes_through_its_state_dict(s3, kind, steps):
    dataset = numbers(s3, 30)
    steady, stopped, resumed, again = (
        DataLoader(dataset, 4, sampler=kind(), seed=0, num_workers=0) for _ in range(4)
    )
    _, second, third = (run(steady) for _ in range(3))
    run(stopped)
    done, state = saved_after(stopped, steps)
    resumed.load_state_dict(state)
    more, later_state = saved_after(resumed, 2 if steps < 8 else 0)
    again.load_state_dict(later_state)
    assert done + more + run(again) == second
    if kind is not Lingering or steps < 8:  # Its own state cannot tell a finished epoch from the next.
        assert run(again) == third
    if steps < 8:
        with pytest.raises(UsageError, match=r"from 2 ranks.*now 1"):
            resumed.load_state_dict({**state, "world_size": 2})
    else:
        resumed.load_state_dict({**state, "world_size": 2})


def test_a_sampler_whose_state_does_not_repeat_its_order_is_found_out():
    class Forgetful(Counting):
        def __iter__(self):
            return iter(torch.randperm(30).tolist())

    for steps in (1, 3):
        loader = DataLoader(range(30), 6, sampler=Forgetful(), num_workers=0)
        loader.load_state_dict(saved_after(loader, steps)[1])
        with pytest.raises(UsageError, match="does not repeat"):
            list(loader)


def test_the_digest_tells_joins_and_wrappers_apart_but_not_copies(s3):
    class Several(torch.utils.data.Dataset):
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
        DataLoader(each).state_dict()["dataset"]
        for each in (a, a + b + a, a + b + b, Several(a), Several(b), copy)
    )
    assert len(set(different)) == 5 and mirrored == different[0]


def test_a_sampler_with_no_state_resumes_only_between_epochs():
    loader = DataLoader(range(8), 2, sampler=WeightedRandomSampler(torch.ones(8), 8), num_workers=0)
    with pytest.warns(S3StreamWarning, match="will be refused"):
        *within, at_last_batch = [loader.state_dict() for _ in loader]
    loader.load_state_dict(at_last_batch)
    assert [len(list(loader)), len(list(loader))] == [0, 4]
    with pytest.raises(UsageError, match="no state_dict"):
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


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_a_torchrun_job_is_killed_and_resumed(s3, tmp_path):
    s3.put(numbered(101))
    build_index(SOURCE, tmp_path / "index", include="*")

    def log(name):
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{name}-?.json"))]

    with subprocess.Popen(torchrun_command(2, "-m", "tests.rank", tmp_path, "first"), cwd=ROOT) as job:
        wait_until(lambda: (tmp_path / "kill me").exists() or job.poll() is not None, seconds=200)
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            os.kill(process.pid, signal.SIGKILL)
    torchrun(2, "-m", "tests.rank", tmp_path, "same")
    torchrun(3, "-m", "tests.rank", tmp_path, "more")
    whole, killed, same, more = map(log, ("whole", "killed", "same", "more"))

    assert [len(batches) for batches in (*whole, *killed, *more)] == [13, 13, 5, 5, 6, 6, 6]
    assert [before + after for before, after in zip(killed, same, strict=True)] == whole
    seen = Counter(row for batches in (*killed, *more) for row in rows(batches))
    assert sorted(seen) == list(range(101)) and seen.total() == 103
    assert sorted(row for batches in log("val") for row in rows(batches)) == list(range(101))
    assert (tmp_path / "checked").exists()
