"""How fsspec's drivers are called: the requests for a read, their errors, threads and forks."""

import hashlib
import io
import pickle
import tarfile
import time
import types
import zipfile

import fsspec
import pyarrow.fs
import pytest
import s3fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from torch.utils.data import DataLoader

from benchmarks.servers.slow_s3 import StoredObject, error
from s3stream import (
    AccessError,
    ChangedObjectError,
    Index,
    S3ImageDataset,
    S3Options,
    UsageError,
    build_index,
)
from tests.store.test_other_stores import ScriptedFileSystem
from tests.support.data import SOURCE, numbered, python, write


def through_s3fs(s3, files):
    s3.put(files)
    filesystem = s3fs.S3FileSystem(endpoint_url=s3.url, skip_instance_cache=True)
    index = build_index(SOURCE, include="*", filesystem=filesystem)
    s3.clear_log()
    return S3ImageDataset(index, decoder=bytes, filesystem=filesystem, s3=S3Options(retry_for=5))


def read_in_worker(dataset):
    loader = DataLoader(dataset, len(dataset), num_workers=1, multiprocessing_context="fork", timeout=60)
    return list(next(iter(loader))[0])


@pytest.mark.parametrize(
    ("version", "requests"),
    [
        (lambda body: hashlib.md5(body).hexdigest(), 1),
        (lambda body: hashlib.sha256(body).hexdigest(), 1),
        (lambda body: hashlib.sha1(b"blob 4\0" + body).hexdigest(), 1),
        (lambda body: hashlib.md5(b"encrypted " + body).hexdigest(), 2),
        (lambda body: hashlib.md5(body).hexdigest() + "-3", 2),
    ],
    ids=["md5", "sha256", "git", "kms", "multipart"],
)
def test_a_read_is_one_request_if_the_bytes_prove_the_version(s3, version, requests):
    with through_s3fs(s3, {"c/0": StoredObject(b"same", version(b"same"))}) as dataset:
        assert dataset[0][0] == b"same" and len(s3.requests) == requests
        for body in (b"SAME", b"same and more", b"sam"):
            s3.put({"c/0": StoredObject(body, version(body))})
            with pytest.raises(ChangedObjectError):
                dataset[0]


def test_a_file_that_is_now_too_short_for_the_range_counts_as_changed(s3):
    with through_s3fs(s3, {"c/0": b"same"}) as dataset:
        s3.put({"c/0": b""})
        s3.intercept = lambda request: error(416, "InvalidRange") if "range" in request.headers else None
        with pytest.raises(ChangedObjectError):
            dataset[0]


class ListingCacheFileSystem(LocalFileSystem):
    """Like adlfs, it answers from cached listings, and forgets one only by its exact name."""

    cachable = False

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            self.dircache[path] = LocalFileSystem().ls(path, detail=True)
        return self.dircache[path]

    info = fsspec.AbstractFileSystem.info

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)


def test_a_drivers_cached_listing_hides_no_change(tmp_path):
    filesystem = ListingCacheFileSystem()
    with S3ImageDataset(
        write(tmp_path, {"c/0.jpg": b"old"}), decoder=bytes, filesystem=filesystem
    ) as dataset:
        assert dataset[0][0] == b"old"
        write(tmp_path, {"c/0.jpg": b"newer", "c/1.jpg": b"one"})
        with pytest.raises(ChangedObjectError):
            dataset[0]
    assert len(build_index(tmp_path, filesystem=filesystem)) == 2


def error_with(**attributes):
    failure = Exception("no")
    vars(failure).update(attributes)
    return failure


@pytest.mark.parametrize(
    ("failure", "attempts"),
    [
        (OSError("Forbidden: b/d/o/0.jpg\nThe caller has no storage.objects.get access"), 1),  # gcsfs
        (error_with(status=403), 1),  # aiohttp
        (error_with(status_code=403), 1),  # Azure
        (error_with(response=types.SimpleNamespace(status_code=403)), 1),  # requests and httpx
        (error_with(code=401), 5),  # gcsfs
    ],
)
def test_a_denial_is_not_taken_for_an_outage(failure, attempts):
    calls = []

    def deny():
        calls.append(1)
        raise failure

    filesystem = ScriptedFileSystem(1, deny)
    with S3ImageDataset("scripted://d/", filesystem=filesystem, s3=S3Options(retry_for=5)) as dataset:
        with pytest.raises(AccessError):
            dataset[0]
    assert len(calls) == attempts


def test_threads_do_not_mix_up_the_members_of_a_tar():
    class SlowToRead(io.BytesIO):
        def read(self, *size):
            time.sleep(0.001)  # Other threads run between a seek and its read, as with a real disk.
            return super().read(*size)

    files, file = numbered(32), SlowToRead()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for key, body in files.items():
            member = tarfile.TarInfo(f"d/{key}")
            member.size = len(body)
            tar.addfile(member, io.BytesIO(body))
    file.seek(0)
    filesystem = fsspec.filesystem("tar", fo=file)
    index = build_index("tar://d/", include="*", filesystem=filesystem)
    with S3ImageDataset(index, decoder=bytes, filesystem=filesystem) as dataset:
        assert [body for body, _ in dataset.__getitems__(range(32))] == list(files.values())


@pytest.mark.parametrize("library", ["s3fs", "pyarrow"])
def test_a_wrapped_filesystem_serves_forked_workers_over_their_own_connections(s3, library, tmp_path):
    s3.put(files := numbered(1))
    build_index(SOURCE, tmp_path / "index.parquet", include="*")
    if library == "s3fs":
        inner = s3fs.S3FileSystem(endpoint_url=s3.url)
    else:
        options = {"endpoint_override": s3.url, "region": "us-east-1", "anonymous": True}
        inner = ArrowFSWrapper(pyarrow.fs.S3FileSystem(**options))
    filesystem = DirFileSystem("data", inner)
    index = Index.open(tmp_path / "index.parquet", source="dir://train/")
    with S3ImageDataset(index, decoder=bytes, filesystem=filesystem) as dataset:
        assert [dataset[0][0]] == list(files.values())
        connections = s3.counts["connections"]
        assert read_in_worker(dataset) == list(files.values())
    assert s3.counts["connections"] > connections


def test_a_filesystem_on_an_open_file_is_refused_in_a_forked_worker(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/c/0.jpg", b"zero")
    by_path = fsspec.filesystem("zip", fo=str(tmp_path / "a.zip"))
    assert read_in_worker(S3ImageDataset("zip://d/", decoder=bytes, filesystem=by_path)) == [b"zero"]
    with open(tmp_path / "a.zip", "rb") as file:  # Workers would share its position.
        dataset = S3ImageDataset("zip://d/", decoder=bytes, filesystem=fsspec.filesystem("zip", fo=file))
        with pytest.raises(UsageError, match=r"open file.*spawn"):
            read_in_worker(dataset)


class ExtendedGcsFileSystem(LocalFileSystem):
    """A driver with the name of the one in gcsfs that starts gRPC."""


def test_a_driver_that_cannot_be_forked_says_to_spawn_and_then_works(tmp_path):
    write(tmp_path, {"c/0.jpg": b"zero"})
    with S3ImageDataset(tmp_path, decoder=bytes, filesystem=ExtendedGcsFileSystem()) as dataset:
        with pytest.raises(UsageError, match=r'gRPC.*multiprocessing_context="spawn"'):
            read_in_worker(dataset)
        (tmp_path / "pickled").write_bytes(pickle.dumps(dataset))  # This is what a spawned worker gets.
        program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0][0])"
        assert python(program, str(tmp_path / "pickled")) == "b'zero'\n"
