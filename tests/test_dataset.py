import asyncio
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.slow_s3 import Latency, error
from s3stream import S3ImageDataset, S3StreamError, S3StreamWarning
from s3stream.errors import UsageError
from tests.conftest import wait_until
from tests.data import class_folders, dataset_of, numbered

MB = 1 << 20


@pytest.fixture
def numbers(s3):
    """Row n decodes to n."""
    return dataset_of(s3, numbered(40), decoder=int)


def values(samples):
    return [value for value, _ in samples]


def hold_back(s3, number, seconds, after=lambda: True):
    def intercept(request):
        if f"{number:05d}" not in request.key:
            return None
        return s3.changed(request, delay=seconds) if after() else error(500, "InternalError")

    s3.intercept = intercept


def test_any_kind_of_index(numbers):
    assert values(numbers.__getitems__([3, -1, np.int32(3), torch.tensor(5), 39, 3])) == [3, 39, 3, 5, 39, 3]
    assert values(numbers.__getitems__(torch.tensor([2, 1]))) == values(
        numbers.__getitems__(np.array([2, 1]))
    )
    assert numbers.__getitems__([]) == [] and numbers[torch.tensor(-40)] == (0, 0)
    assert (numbers + numbers)[np.int64(-39)] == (1, 0)


@pytest.mark.parametrize("index", [40, -41, 1.0, "a", slice(2)])
def test_a_wrong_index(numbers, index):
    for read in (
        lambda: numbers[index],
        lambda: numbers.__getitems__([0, index]),
        lambda: numbers.prefetch([index]),
    ):
        with pytest.raises(IndexError) as caught:
            read()
        assert isinstance(caught.value, S3StreamError)


def test_a_repeated_row_is_fetched_once_and_decoded_apart(s3):
    first, second = values(dataset_of(s3, numbered(2), decoder=bytearray).__getitems__([1, 1]))
    assert first == second and first is not second
    assert len(s3.requests) == 1


def test_a_batch_is_fetched_at_once(s3, numbers):
    s3.wait_for_a_crowd(40)
    numbers.__getitems__(range(40))
    assert s3.counts["most objects at once"] == 40


def test_decoding_goes_on_while_the_first_is_late_but_transforms_keep_their_order(s3):
    decoded, transformed = [], []
    dataset = dataset_of(
        s3, numbered(8), transformed.append, decoder=lambda b: decoded.append(int(b)) or int(b)
    )
    hold_back(s3, 0, 0, after=lambda: len(decoded) == 7)
    dataset.__getitems__(range(8))
    assert sorted(decoded) == transformed == list(range(8)) and decoded[-1] == 0


def test_decoded_images_that_wait_are_bounded(s3):
    decoded = []

    def huge(data):
        decoded.append(int(data))
        return np.broadcast_to(np.uint8(0), (50 * MB,))

    dataset = dataset_of(s3, numbered(20), len, decoder=huge)
    hold_back(s3, 0, 0.5, after=lambda: len(decoded) >= 3)
    dataset.__getitems__(range(20))
    assert decoded.index(0) == 3


def large(s3):
    """Twelve objects of 60 MB, of which four fit in a reader's window."""
    body = bytes(60 * MB)
    return dataset_of(s3, dict.fromkeys(numbered(12), body), decoder=len)


def test_bytes_that_wait_are_bounded(s3):
    dataset, requested = large(s3), []

    def note(_):
        wait_until(lambda: len({request.key for request in s3.requests}) >= 5)  # It may be sent late.
        requested.append(len({request.key for request in s3.requests}))

    dataset.transform = note
    hold_back(s3, 0, 1)
    dataset.__getitems__(range(12))
    assert requested[0] == 5 and requested[-1] == 12


def test_forgotten_prefetches_give_way_to_a_batch(s3):
    dataset = large(s3)
    dataset.prefetch(range(4))
    wait_until(lambda: dataset.stats().bytes == 240 * MB)
    s3.counts.clear()
    s3.wait_for_a_crowd(4)
    dataset.__getitems__(range(8, 12))
    assert s3.counts["most objects at once"] == 4


def test_forgotten_prefetches_give_way_to_later_ones(s3):
    dataset = large(s3)
    dataset.prefetch(range(6))
    dataset.prefetch(range(8, 12))
    dataset[8]
    wait_until(lambda: s3.gets("train/c/00011.bin"))
    assert not s3.gets("train/c/00005.bin")


def test_a_prefetch_that_failed_is_made_again(s3, numbers):
    s3.script(error(403, "AccessDenied"))
    numbers.prefetch([1])
    wait_until(lambda: s3.requests)
    numbers[2]
    assert numbers[1] == (1, 0)


def test_joining_datasets_whose_labels_disagree_warns(s3):
    both = dataset_of(s3, class_folders(2, ("cat", "dog")))
    s3.objects.clear()
    dogs = dataset_of(s3, class_folders(1, ("dog",)))
    with pytest.warns(S3StreamWarning, match="label 0 is 'cat' in one and 'dog'"):
        both + both + dogs
    dogs.target_transform = lambda label: label + 1
    assert (both + dogs)[2][1] == 1


def test_prefetch_returns_at_once_and_saves_the_later_request(s3, numbers):
    release = threading.Event()
    s3.intercept = lambda request: release.wait(20) and None
    numbers.prefetch(range(10))
    assert numbers.stats().bytes == 0
    release.set()
    wait_until(lambda: numbers.stats().bytes == 200)
    assert values([*numbers.__getitems__(range(5)), numbers[9]]) == [0, 1, 2, 3, 4, 9]
    assert len(s3.requests) == 10


def test_a_subclass_is_honoured_and_stays_concurrent(s3, numbers):
    class Twice(S3ImageDataset):
        def __len__(self):
            return 2 * super().__len__()

        def __getitem__(self, index):
            return super().__getitem__(index % 40)[0], index

    s3.wait_for_a_crowd(3)
    assert Twice(numbers.index, decoder=int).__getitems__([1, 2, 3, 44]) == [(1, 1), (2, 2), (3, 3), (4, 44)]
    assert s3.counts["most objects at once"] == 3


def test_a_transforms_error_comes_through_and_ends_the_batchs_requests(s3, numbers):
    def fail(_):
        wait_until(lambda: len(s3.requests) == 10)
        raise ZeroDivisionError

    numbers.transform = fail
    s3.intercept = lambda request: s3.changed(request, delay=60 * ("00000" not in request.key))
    with pytest.raises(ZeroDivisionError):
        numbers.__getitems__(range(10))
    wait_until(lambda: not s3.unanswered, seconds=3)


def test_inside_a_running_event_loop(s3):
    async def notebook():
        return dataset_of(s3, numbered(3), decoder=int).__getitems__([2, 0])

    assert values(asyncio.run(notebook())) == [2, 0]


def test_from_many_threads(s3, numbers):
    s3.latency = Latency(2, stall_rate=0)
    batches = np.random.default_rng(0).integers(40, size=(60, 12)).tolist()
    with ThreadPoolExecutor(6) as pool:
        assert list(map(values, pool.map(numbers.__getitems__, batches))) == batches


def test_closing_wakes_a_reader_in_another_thread(s3, numbers):
    hold_back(s3, 0, 60)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(numbers.__getitems__, [0])
        wait_until(lambda: s3.requests)
        time.sleep(0.05)
        numbers.close()
        with pytest.raises(S3StreamError, match="closed"):
            reading.result(timeout=20)


def test_a_decoder_reads_arrays(s3):
    file = io.BytesIO()
    np.save(file, np.arange(3))
    dataset = dataset_of(
        s3, {"a/x.npy": file.getvalue()}, torch.from_numpy, decoder=lambda b: np.load(io.BytesIO(b))
    )
    assert dataset[0][0].tolist() == [0, 1, 2]


def test_making_a_dataset_contacts_nothing(s3):
    dataset = dataset_of(s3, class_folders(3))
    assert (len(dataset), dataset.stats().requests, s3.requests) == (3, 0, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "rgb"}, "mode"),
        ({"on_error": "skip"}, "on_error"),
        ({"max_bad": 5}, "fraction"),
        ({"transform": [abs]}, "Compose"),
        ({"decoder": bytes, "mode": "L"}, "decoder replaces"),
        ({"s3": {"region": "x"}}, "S3Options"),
    ],
)
def test_bad_arguments(numbers, options, message):
    with pytest.raises(UsageError, match=message):
        S3ImageDataset(numbers.index, **options)
