"""Tests of how `S3ImageDataset` reads single samples and batches, with no loader."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import s3stream
from benchmarks.servers.slow_s3 import Latency, StoredObject, error
from s3stream import S3ImageDataset, S3StreamError, S3StreamWarning
from s3stream.errors import UsageError
from tests.conftest import wait_until
from tests.support.data import class_folders, dataset_of, mentions, numbered
from tests.support.loading import first_attempts, requested_rows

MB = 1 << 20


@pytest.fixture
def numbers(s3):
    """Return a dataset in which row n decodes to n."""
    return dataset_of(s3, numbered(40), decoder=int)


def values(samples):
    return [value for value, _ in samples]


def delay_first_row(s3, seconds, after=lambda: True):
    """Fail the requests for row 0 until `after()` is true, and then answer them `seconds` late."""

    def intercept(request):
        if "00000" not in request.key:
            return None
        return s3.changed(request, delay=seconds) if after() else error(500, "InternalError")

    s3.intercept = intercept


def test_negative_numpy_and_tensor_indices_work(numbers):
    assert values(numbers.__getitems__([3, -1, np.int32(3), torch.tensor(5), 39, 3])) == [3, 39, 3, 5, 39, 3]
    assert values(numbers.__getitems__(torch.tensor([2, 1]))) == values(
        numbers.__getitems__(np.array([2, 1]))
    )
    assert numbers.__getitems__([]) == [] and numbers[torch.tensor(-40)] == (0, 0)
    assert (numbers + numbers)[np.int64(-39)] == (1, 0)


@pytest.mark.parametrize("index", [40, -41, 1.0, "a", slice(2)])
def test_an_invalid_index_raises_index_error(numbers, index):
    for read in (
        lambda: numbers[index],
        lambda: numbers.__getitems__([0, index]),
        lambda: numbers.prefetch([index]),
    ):
        with pytest.raises(IndexError) as caught:
            read()
        assert isinstance(caught.value, S3StreamError)


def test_a_repeated_row_is_fetched_once_and_decoded_twice(s3):
    dataset = dataset_of(s3, numbered(2), decoder=bytearray)
    first, second = values(dataset.__getitems__([1, 1]))
    assert first == second and first is not second
    assert first_attempts(dataset) == 1


def test_a_batch_is_fetched_concurrently(s3, numbers):
    s3.hold_until_in_flight(40)
    numbers.__getitems__(range(40))
    assert s3.counts["most objects at once"] == 40


def test_later_rows_are_decoded_while_the_first_is_late_but_transforms_run_in_order(s3):
    decoded, transformed = [], []
    dataset = dataset_of(
        s3, numbered(8), transformed.append, decoder=lambda b: decoded.append(int(b)) or int(b)
    )
    delay_first_row(s3, 0, after=lambda: len(decoded) == 7)
    dataset.__getitems__(range(8))
    assert sorted(decoded) == transformed == list(range(8)) and decoded[-1] == 0


def test_the_memory_of_images_decoded_ahead_is_bounded(s3):
    decoded = []

    def huge(data):
        decoded.append(int(data))
        return np.broadcast_to(np.uint8(0), (50 * MB,))

    dataset = dataset_of(s3, numbered(20), len, decoder=huge)
    delay_first_row(s3, 0.5, after=lambda: len(decoded) >= 3)
    dataset.__getitems__(range(20))
    assert decoded.index(0) == 3


@pytest.fixture
def large(s3):
    """Return a dataset of ten objects of 60 MB. Four of them fit in the 256 MB that may be fetched ahead."""
    return dataset_of(s3, dict.fromkeys(numbered(10), StoredObject(bytes(60 * MB), "an-etag")), decoder=len)


def test_the_memory_of_objects_fetched_ahead_is_bounded(s3, large):
    requested = []

    def count_requests(_):
        if not requested:
            wait_until(lambda: len(requested_rows(s3)) >= 4)
            s3.wait_until_idle()
        requested.append(len(requested_rows(s3)))

    large.transform = count_requests
    large.__getitems__(range(7))
    assert requested[0] <= 5 and requested[-1] == 7


def test_unused_prefetches_make_room_for_a_batch(s3, large):
    large.prefetch(range(4))
    wait_until(lambda: large.stats().bytes >= 240 * MB)
    s3.clear_log()
    s3.hold_until_in_flight(4)
    large.__getitems__(range(6, 10))
    assert s3.counts["most objects at once"] == 4


def test_unused_prefetches_make_room_for_later_prefetches(s3, large):
    s3.intercept = lambda request: None if "00006" in request.key else s3.changed(request, delay=1000)
    large.prefetch(range(6))
    large.prefetch(range(6, 10))
    large[6]
    wait_until(lambda: 9 in requested_rows(s3))
    assert 5 not in requested_rows(s3)


def test_a_failed_prefetch_is_fetched_again(s3, numbers):
    s3.script(error(403, "AccessDenied"))
    numbers.prefetch([1])
    wait_until(lambda: s3.requests and not s3.unanswered)
    numbers[2]  # Its reply comes after the refusal, so the client has seen the refusal too.
    assert numbers[1] == (1, 0)


def test_joining_datasets_whose_labels_disagree_raises(s3):
    both = dataset_of(s3, class_folders(2, ("cat", "dog")))
    s3.objects.clear()
    dogs = dataset_of(s3, class_folders(1, ("dog",)))
    with pytest.raises(UsageError, match=mentions("label 0", "'cat'", "'dog'")):
        both + both + dogs
    with pytest.raises(UsageError, match="label 0"):
        s3stream.DataLoader(torch.utils.data.ConcatDataset([both, dogs]))
    assert len(both + S3ImageDataset(dogs.index, target="key")) == 3
    with pytest.warns(S3StreamWarning, match="label 0"):
        both + S3ImageDataset(dogs.index, transforms=lambda image, label: (image, label + 1))
    dogs.target_transform = lambda label: label + 1
    assert (both + dogs)[2][1] == 1


def test_prefetch_returns_at_once_and_saves_the_later_request(s3, numbers):
    s3.hold_until(lambda: False)
    numbers.prefetch(range(10))
    assert numbers.stats().bytes == 0
    s3.hold_until(lambda: True)
    wait_until(lambda: numbers.stats().bytes >= 200)
    assert values([*numbers.__getitems__(range(5)), numbers[9]]) == [0, 1, 2, 3, 4, 9]
    assert first_attempts(numbers) == 10


def test_a_row_that_is_prefetched_twice_is_fetched_once(numbers):
    rows = [0, 1, 2, 3] * 8
    numbers.prefetch(rows)
    assert values([numbers[row] for row in rows]) == rows and first_attempts(numbers) == 4


def test_a_subclass_with_its_own_getitem_is_called_and_still_fetches_concurrently(s3, numbers):
    class Twice(S3ImageDataset):
        def __len__(self):
            return 2 * super().__len__()

        def __getitem__(self, index):
            return super().__getitem__(index % 40)[0], index

    s3.hold_until_in_flight(3)
    assert Twice(numbers.index, decoder=int).__getitems__([1, 2, 3, 44]) == [(1, 1), (2, 2), (3, 3), (4, 44)]
    assert s3.counts["most objects at once"] == 3


def test_an_error_in_a_transform_propagates_and_cancels_the_batchs_requests(s3, numbers):
    def fail(_):
        wait_until(lambda: len(requested_rows(s3)) == 10)
        raise ZeroDivisionError

    numbers.transform = fail
    s3.intercept = lambda request: s3.changed(request, delay=1000 * ("00000" not in request.key))
    with pytest.raises(ZeroDivisionError):
        numbers.__getitems__(range(10))
    s3.wait_until_idle()


def test_reading_works_inside_a_running_event_loop(s3):
    async def notebook():
        return dataset_of(s3, numbered(3), decoder=int).__getitems__([2, 0])

    assert values(asyncio.run(notebook())) == [2, 0]


def test_reading_works_from_many_threads(s3, numbers):
    s3.latency = Latency(2, stall_rate=0)
    batches = np.random.default_rng(0).integers(40, size=(60, 12)).tolist()
    with ThreadPoolExecutor(6) as pool:
        assert list(map(values, pool.map(numbers.__getitems__, batches))) == batches


def test_closing_wakes_a_reader_in_another_thread(s3, numbers):
    delay_first_row(s3, 1000)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(numbers.__getitems__, [0])
        wait_until(lambda: s3.requests)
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


def test_creating_a_dataset_sends_no_request(s3):
    dataset = dataset_of(s3, class_folders(3))
    assert (len(dataset), dataset.stats().requests, s3.requests) == (3, 0, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "rgb"}, "mode"),
        ({"on_error": "ignore"}, "on_error"),
        ({"max_bad": 5}, "max_bad"),
        ({"transform": [abs]}, mentions("transform", "Compose")),
        ({"decoder": bytes, "mode": "L"}, mentions("decoder", "mode")),
        ({"s3": {"region": "x"}}, "S3Options"),
    ],
)
def test_invalid_arguments_raise(numbers, options, message):
    with pytest.raises(UsageError, match=message):
        S3ImageDataset(numbers.index, **options)
