"""A rank downloads each byte of an archive once, however many workers it has, and no worker can hang."""

import json
import multiprocessing
import os
import random
import signal
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.servers.slow_s3 import Response
from s3stream import Cache, DataLoader, Index, Records, S3ImageDataset, Sampler, build_index
from s3stream.errors import MissingObjectError
from s3stream.reading.shelf import Part, Shelf
from s3stream.reading.shelf_folder import CLAIM_SECONDS, IDLE_SECONDS, ShelfFolder
from s3stream.store import LightFuture
from tests.conftest import wait_until
from tests.support.archives import parquet_of, tar_of, zip_of
from tests.support.caching import with_small_mount
from tests.support.data import SOURCE
from tests.support.loading import first_attempts, read_all

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def file_of(number, size):
    """Return bytes that do not compress, and that start with their number."""
    return b"%08d" % number + random.Random(number).randbytes(size - 8)


def number_in(data):
    assert data == file_of(int(data[:8]), len(data))
    return int(data[:8])


def row_groups(count, size, per_group):
    table = pa.table({"image": [file_of(number, size) for number in range(count)]})
    return parquet_of(table, row_group_size=per_group)


def shards_in(folder, name, body, count):
    """Index `count` links to one archive. Return the index, and the size of them all."""
    (folder / f"00{name}").write_bytes(body)
    for number in range(1, count):
        os.link(folder / f"00{name}", folder / f"{number:02d}{name}")
    return build_index(folder), count * len(body)


@pytest.fixture(scope="module", params=[".tar", ".parquet"])
def two_windows(request, tmp_path_factory):
    """An index of 150 MB, in which each file holds the number in its name."""
    if request.param == ".tar":
        body = tar_of({f"c/{number:03d}.jpg": file_of(number, 100_000) for number in range(100)})
    else:
        body = row_groups(100, 100_000, 50)
    return shards_in(tmp_path_factory.mktemp("shards"), request.param, body, 15)


def read_epoch(index, make, *arguments, **options):
    """Read an epoch, check that each row came once with its own file, and return the dataset."""
    dataset = S3ImageDataset(index, decoder=number_in, target="row")
    batches = list(make(dataset, *arguments, persistent_workers=False, **options))
    numbers, rows = (torch.cat(column) for column in zip(*batches, strict=True))
    assert sorted(rows.tolist()) == list(range(len(index)))
    assert numbers.tolist() == [int(Path(index.key(row)).stem) for row in rows.tolist()]
    return dataset


def test_blocks_cost_the_same_at_any_number_of_workers_and_batch_size(two_windows):
    index, size = two_windows
    requests = []
    for workers, batch_size in [(1, 64), (3, 96), (6, 50), (16, 64)]:
        dataset = read_epoch(index, DataLoader, batch_size, "blocks", num_workers=workers, seed=0)
        assert dataset.stats().bytes < 1.1 * size
        requests.append(first_attempts(dataset))
    assert max(requests) <= requests[0] + 20  # Each worker may read a Parquet file's footer.


def test_the_workers_of_torchs_loader_share_too(two_windows):
    index, size = two_windows

    def make(dataset, **options):
        sampler = Sampler(dataset, shuffle="blocks", seed=0)
        return torch.utils.data.DataLoader(dataset, 50, sampler=sampler, **options)

    assert read_epoch(index, make, num_workers=3).stats().bytes < 1.1 * size


@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader])
def test_row_groups_that_are_read_in_order_are_fetched_once(tmp_path, make):
    index, size = shards_in(tmp_path, ".parquet", row_groups(100, 20_000, 50), 3)
    assert read_epoch(index, make, 8, num_workers=3).stats().bytes < 1.1 * size


def test_a_long_footer_is_shared(tmp_path):
    body = row_groups(100, 3000, 2)  # Its statistics repeat every file.
    index, size = shards_in(tmp_path, ".parquet", body, 1)
    assert int.from_bytes(body[-8:-4], "little") > size / 3
    assert read_epoch(index, DataLoader, 2, num_workers=3).stats().bytes < 1.2 * size


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_blocks_bring_partners_along_and_survive_faults(s3, name):
    images = {f"{n:03d}.jpg": file_of(n, 2000) for n in range(300)}
    texts = {f"{n:03d}.txt": b"%d" % n for n in range(300)}
    files = dict(sorted((images | texts).items()))
    s3.put({name: tar_of(files) if name == "a.tar" else zip_of(files)})
    index = build_index(SOURCE + name, **({} if name == "a.tar" else {"pair": {"txt": "{stem}.txt"}}))
    dataset = S3ImageDataset(index, decoder={"image": number_in}, target="txt")
    s3.script({"fault": "cut"}, Response(503))
    batches = list(DataLoader(dataset, 7, "blocks", num_workers=3, persistent_workers=False))
    found = [pair for numbers, texts in batches for pair in zip(numbers.tolist(), texts, strict=True)]
    assert sorted(found) == [(n, str(n)) for n in range(300)]
    assert first_attempts(dataset) == 1


def test_blocks_of_records_are_shared(s3):
    s3.put({"a.tar": tar_of({f"c/{n:03d}.jpg": file_of(n, 2000) for n in range(200)})})
    images = S3ImageDataset(build_index(SOURCE + "a.tar"), decoder=number_in)
    table = pa.table({"images": [[f"c/{n:03d}.jpg", f"c/{n + 1:03d}.jpg"] for n in range(0, 200, 2)]})
    batches = DataLoader(Records(images, table), 7, "blocks", num_workers=3, persistent_workers=False)
    assert sorted(n for batch in batches for pair in batch["images"] for n in pair) == list(range(200))
    assert first_attempts(images) == 1


@pytest.mark.parametrize("name", ["a.tar", "a.parquet"])
def test_an_archive_that_is_gone_raises_in_workers_that_wait_for_each_other(s3, name):
    files = {f"c/{n:03d}.jpg": file_of(n, 100) for n in range(100)}
    s3.put({name: tar_of(files) if name == "a.tar" else row_groups(100, 100, 100)})
    dataset = S3ImageDataset(build_index(SOURCE), decoder=len)
    s3.objects.clear()
    with DataLoader(dataset, 5, "blocks", num_workers=3) as loader, pytest.raises(MissingObjectError):
        read_all(loader)


def test_workers_leave_no_files_behind(tmp_path):
    index, _ = shards_in(tmp_path, ".parquet", row_groups(100, 1000, 50), 4)
    dataset = S3ImageDataset(index, decoder=len)
    folder = dataset.__sample_reader__().counters.bulk_folder()
    with DataLoader(dataset, 2, "blocks", num_workers=2) as loader:
        next(iter(loader))
        assert list(folder.glob("shelf-*/*"))
    assert not list(folder.glob("shelf-*"))


def test_a_small_shared_memory_and_a_full_temporary_folder(tmp_path):
    (tmp_path / "shards").mkdir()
    index, size = shards_in(tmp_path / "shards", ".parquet", row_groups(100, 20_000, 50), 2)
    index.save(tmp_path / "index")
    program = """
import sys, tempfile, s3stream
for tempfile.tempdir in (None, "/dev/shm"):
    dataset = s3stream.S3ImageDataset(sys.argv[1], decoder=len)
    loader = s3stream.DataLoader(dataset, 8, "blocks", num_workers=2, persistent_workers=False)
    print(sum(int(sizes.sum()) for sizes, _ in loader), dataset.stats().bytes)
"""
    stdout, stderr = with_small_mount("/dev/shm", "size=64m", program, tmp_path / "index")
    delivered, shared, delivered_alone, alone = map(int, stdout.split())
    assert delivered == delivered_alone == 200 * 20_000
    assert shared < 1.1 * size < alone < 2.2 * size
    assert "may each download the same bytes" in stderr


@pytest.mark.parametrize(("before", "after", "most"), [(8, 7, 7), (8, 4, 1), (2, 4, 2), (9, 1, 2)])
def test_row_groups_after_a_resume_on_another_number_of_ranks(tmp_path, before, after, most):
    index, size = shards_in(tmp_path, ".parquet", row_groups(100, 100_000, 25), 32 if after == 7 else 9)

    def loader(ranks):
        dataset = S3ImageDataset(index, decoder=number_in, target="row")
        sampler = Sampler(dataset, ranks, 0, "blocks", seed=0)
        return DataLoader(dataset, 4, sampler=sampler, num_workers=0)

    with loader(before) as first:
        next(iter(first))
        state = json.loads(json.dumps(first.state_dict()))
    with loader(after) as resumed:
        resumed.load_state_dict(state)
        assert all(torch.equal(numbers, rows % 100) for numbers, rows in resumed)
        assert resumed.stats().bytes < 1.3 * most * size / after


def test_caching_a_row_group_takes_no_more_memory_among_many_shards(tmp_path):
    (tmp_path / "0.parquet").write_bytes(row_groups(200, 100, 200))
    os.link(tmp_path / "0.parquet", tmp_path / "1.parquet")
    one = build_index(tmp_path).table.slice(0, 200)

    def measure(shards, step, repeat):
        table = one.take(np.tile(np.arange(200), shards))
        names = pa.array([f"{number}.parquet" for number in range(shards)]).take(np.arange(len(table)) // 200)
        table = table.set_column(table.column_names.index("archive"), "archive", names)
        cache = Cache(ram=0, disk="20MB", dir=tmp_path / f"cache-{shards}-{step}-{repeat}")
        with S3ImageDataset(Index.from_table(table[::step]), decoder=number_in, cache=cache) as dataset:
            assert dataset[0][0] == 0
            tracemalloc.start()
            try:
                assert dataset[300 // step][0] == 100
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            assert dataset[398 // step][0] == 198 and dataset.stats().disk_hits == 1
            return peak

    def peak(shards, step):
        """All of the process is traced, so one reading can hold megabytes that are not ours."""
        return min(measure(shards, step, repeat) for repeat in range(2))

    few = peak(2, 1)
    assert peak(1000, 1) < 2 * few
    assert peak(1000, 2) < 2 * few + (8 << 20)  # A filtered index is searched, but only as arrays.


def test_rows_that_wait_do_not_keep_their_groups_unpacked(tmp_path):
    table = pa.table({"image": [b"small", bytes(40 << 20)]})
    index, _ = shards_in(tmp_path, ".parquet", parquet_of(table, compression="zstd"), 16)
    with S3ImageDataset(index, decoder=len, target=None) as dataset:
        tracemalloc.start()
        try:
            dataset.prefetch(range(0, 32, 2))
            assert [dataset[row] for row in range(30, -1, -2)] == [5] * 16
            assert tracemalloc.get_traced_memory()[1] < 400 << 20
        finally:
            tracemalloc.stop()


class Greeting:
    """A piece whose download the test completes."""

    name, size, is_shared = "greeting", 5, True

    def __init__(self, uses=2):
        self.uses, self.downloads = uses, []

    def download(self):
        self.downloads.append(LightFuture())
        return self.downloads[-1]

    def write(self, data, file):
        file.write(data)
        return self.uses


def take(shelf, piece):
    part = Part(lambda read_at: read_at(1, 3))
    shelf.take(piece, [part])
    return part


@pytest.fixture
def folder(tmp_path):
    return ShelfFolder(tmp_path / "s3stream-test", "loader")


@pytest.fixture
def shelves(folder):
    shelves = [Shelf(folder, 2), Shelf(folder, 2)]
    yield shelves
    for shelf in shelves:
        shelf.close()


def test_a_piece_is_deleted_by_its_last_taker(folder, shelves):
    piece = Greeting(uses=3)
    parts = [take(shelf, piece) for shelf in shelves]
    piece.downloads[0].complete(b"hello", None)
    assert [part.result(30) for part in parts] == [b"ell", b"ell"]
    assert os.listdir(folder.path) == ["greeting"]
    assert take(shelves[1], piece).result(30) == b"ell"
    assert len(piece.downloads) == 1 and not os.listdir(folder.path)


@pytest.mark.parametrize("error", [None, OSError("no route")])
def test_a_worker_fetches_what_another_gave_up(shelves, error):
    piece = Greeting()
    first, second = (take(shelf, piece) for shelf in shelves)
    if error:
        piece.downloads[0].complete(None, error)
        assert first.exception(30) is error
    else:
        assert first.cancel() and piece.downloads[0].cancelled()
    wait_until(lambda: len(piece.downloads) == 2)
    piece.downloads[1].complete(b"hello", None)
    assert second.result(30) == b"ell"


def claim_and_wait(folder):
    take(Shelf(folder, 2), Greeting())
    signal.pause()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_claim_lasts_only_while_its_worker_runs(folder, shelves, ending):
    def make_old():
        os.utime(claim, (time.time() - CLAIM_SECONDS - 1,) * 2)

    claim, piece = folder.path / "greeting.claim", Greeting()
    worker = multiprocessing.get_context("fork").Process(target=claim_and_wait, args=(folder,))
    worker.start()
    try:
        wait_until(claim.exists)
        make_old()
        wait_until(lambda: time.time() - claim.stat().st_mtime < CLAIM_SECONDS)
        part = take(shelves[0], piece)
        assert not piece.downloads
        os.kill(worker.pid, ending)
        make_old()
        wait_until(lambda: piece.downloads)
    finally:
        worker.kill()
        worker.join()
    piece.downloads[0].complete(b"hello", None)
    assert part.result(30) == b"ell"


def test_pieces_that_nobody_finishes_are_dropped_by_age_and_size(folder):
    for name, age in {"idle": IDLE_SECONDS + 1, "old": 20, "new": 10}.items():
        folder.publish(name, partial(Greeting().write, bytes(1000)))
        os.utime(folder.path / name, (time.time() - age,) * 2)
    folder.trim(5000)
    assert sorted(os.listdir(folder.path)) == ["new", "old"]
    with folder.taking("old", 1):
        pass
    folder.trim(1500)
    assert os.listdir(folder.path) == ["old"]


def test_the_next_job_removes_what_a_killed_one_left(tmp_path, folder):
    folder.publish("left", partial(Greeting().write, b"hello"))
    ShelfFolder(tmp_path / "s3stream-next", "loader")
    assert folder.path.exists()
    os.utime(folder.path, (0, 0))
    ShelfFolder(tmp_path / "s3stream-next", "loader")
    assert not folder.path.exists()


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    folder.publish("greeting", partial(Greeting().write, b"wrong"))
    folder.path.parent.chmod(0o777)
    shelf, piece = Shelf(ShelfFolder(folder.path.parent, "loader"), 2), Greeting()
    part = take(shelf, piece)
    piece.downloads[0].complete(b"hello", None)
    assert part.result(30) == b"ell"
    shelf.close()


FILL_A_SHELF = """
import shutil, sys
from pathlib import Path
from s3stream.reading.shelf import Part, Shelf
from s3stream.reading.shelf_folder import ShelfFolder
from s3stream.store import LightFuture

mount, count, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
free = []

class Packed:
    size, is_shared = 5, True

    def download(self):
        future = LightFuture()
        future.complete(b"hello", None)
        return future

    def write(self, data, file):
        try:
            file.write(data.ljust(size))
        finally:
            free.append(shutil.disk_usage(mount).free)
        return 2

shelf = Shelf(ShelfFolder(mount / "s3stream-test", "loader"), workers=16)
for number in range(count):
    piece, part = Packed(), Part(lambda read_at: read_at(1, 3))
    piece.name = str(number)
    shelf.take(piece, [part])
    assert part.result(60) == b"ell"
print(min(free))
"""


def least_free_mib(mount, mount_mib, pieces, piece_mib):
    """Shelve tiny downloads that unpack to `piece_mib` and are never used up. Return the least room left."""
    stdout, _ = with_small_mount(
        mount, f"size={mount_mib}m", FILL_A_SHELF, mount, str(pieces), str(piece_mib << 20)
    )
    return int(stdout) >> 20


def test_a_piece_that_unpacks_beyond_the_free_room_leaves_torch_its_share(tmp_path):
    assert least_free_mib(tmp_path, mount_mib=1040, pieces=1, piece_mib=64) > 1010


def test_pieces_that_no_plan_needs_take_only_a_part_of_the_free_room(tmp_path):
    assert least_free_mib(tmp_path, mount_mib=1536, pieces=128, piece_mib=4) > 1100
