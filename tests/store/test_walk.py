"""A listing takes about one request for each page, and finds every object once, at every service."""

import itertools
import random
import zipfile
from io import BytesIO

import pytest
from fsspec.implementations.local import LocalFileSystem

from benchmarks.servers.slow_s3 import Response, error
from s3stream import build_index, errors
from tests.support.archives import tar_of
from tests.support.data import open_store, write

pytestmark = pytest.mark.usefixtures("isolated")
listable = pytest.mark.parametrize("server", ["aws", "google", "azure", "hub"], indirect=True)
divisible = pytest.mark.parametrize("server", ["aws", "google", "azure"], indirect=True)


def listed(server, *arguments):
    with open_store(server.source) as store:
        return sorted(entry.key for page in store.pages(*arguments) for entry in page if entry.size)


def fill(server, keys, page_size):
    server.put(dict.fromkeys(keys, b"x"))
    server.page_size = page_size
    return sorted(keys)


@listable
def test_a_folder_for_each_sample_costs_no_request_of_its_own(server):
    keys = fill(server, [f"{number:04d}/image.png" for number in range(600)], page_size=40)
    assert listed(server) == keys
    assert len(server.requests) <= 2 * 15 + 1  # The Hub's pages also list the folders.


@divisible
def test_a_long_listing_has_several_requests_in_flight(server):
    keys = fill(server, [f"all/c{number % 20:02d}/{number}.png" for number in range(2000)], page_size=25)
    server.intercept = lambda request: server.changed(request, delay=0.005)
    assert listed(server) == keys
    assert server.counts["most at once"] >= 4 and len(server.requests) < 1.5 * 80


@divisible
@pytest.mark.parametrize("seed", range(4))
def test_any_keys_are_listed_once_whatever_is_left_out(server, seed):
    generator = random.Random(seed)
    names = ["a", "a-", "ab", "b", "é"]
    paths = [generator.choices(names, k=generator.randint(1, 3)) for _ in range(150)]
    keys = fill(server, {"/".join(path) + generator.choice([".x", ".y"]) for path in paths}, page_size=16)
    for starts, left_out in itertools.product([[""], ["a"], ["a/", "a/b", "b"]], ["", "a/", "ab/a/"]):
        found = listed(
            server, (lambda folder, left_out=left_out: folder != left_out) if left_out else None, starts
        )
        wanted = [key for key in keys if key.startswith(tuple(starts))]
        assert len(found) == len(set(found)) and set(found) <= set(wanted)
        assert {key for key in wanted if not (left_out and key.startswith(left_out))} <= set(found)


@listable
def test_only_the_keys_below_the_start_of_include_are_listed(server):
    fill(server, [f"day{day}/{number}.jpg" for day in range(10) for number in range(9)], page_size=10)
    with pytest.warns(errors.S3StreamWarning, match=r"No listed key matches absent/\*\. "):
        index = build_index(server.source, include=["day7/*", "day8/3.JPG", "absent/*"], exclude="day1/*")
    assert len(index) == 10 and index.classes == ["day7", "day8"]
    assert len(server.requests) <= 4  # The Hub is also asked for its commit.


@listable
def test_an_include_that_matches_nothing_is_named(server):
    fill(server, ["a/0.jpg"], page_size=10)
    with pytest.raises(errors.BadIndexError, match=r"No listed key matches b/\*"):
        build_index(server.source, include="b/*")


def test_an_exclude_that_matches_nothing_is_named(tmp_path):
    write(tmp_path, {"cat/0.jpg": b"0", "tmp/deep/0.jpg": b"0", "val/0.jpg": b"0"})
    with pytest.warns(errors.S3StreamWarning, match=r"^No listed key matches val\. "):
        assert build_index(tmp_path, exclude=["val", "tmp/*"]).classes == ["cat", "val"]


def test_a_glob_is_not_doubted_for_archives_that_an_update_does_not_read(aws):
    aws.put({"x.tar": tar_of({"a/0.jpg": b"0", "b/1.jpg": b"1"})})
    index = build_index(aws.source, exclude="*/b/*")
    assert len(build_index(aws.source, exclude="*/b/*", update=index)) == 1


def test_an_update_applies_new_globs_to_unchanged_archives(aws):
    aws.put({f"{name}.tar": tar_of({"a/0.jpg": b"0", f"b/{name}.jpg": b"1"}) for name in "xy"})
    index = build_index(aws.source)
    with pytest.warns(errors.S3StreamWarning, match="left out, so later rows have moved up"):
        keys = build_index(aws.source, exclude="*/x.jpg", update=index).table["key"].to_pylist()
    assert keys == ["x.tar/a/0.jpg", "y.tar/a/0.jpg", "y.tar/b/y.jpg"]
    with pytest.raises(errors.BadIndexError, match=r"No listed key matches \*\.jgp"):
        build_index(aws.source, include="*.jgp", update=index)
    with pytest.warns(errors.S3StreamWarning, match=r"No listed key matches \*\.pgn\. "):
        assert len(build_index(aws.source, include=["*.jpg", "*.pgn"], update=index)) == 4


def test_an_include_may_reach_into_an_archive(aws):
    aws.put({f"{name}.tar": tar_of({"a/0.jpg": b"0", "b/1.jpg": b"1"}) for name in "xy"})
    assert build_index(aws.source, include="x.tar/b/*").table["key"].to_pylist() == ["x.tar/b/1.jpg"]


@divisible
def test_a_large_folder_that_is_excluded_is_not_listed(server):
    fill(server, ["a/0.jpg", *(f"b/{number}.jpg" for number in range(300)), "c/0.jpg"], page_size=10)
    assert build_index(server.source, exclude="b/*").table["key"].to_pylist() == ["a/0.jpg", "c/0.jpg"]
    assert len(server.requests) == 4


def test_a_filesystem_is_entered_only_on_the_way_to_the_start_of_include(tmp_path):
    folders = []

    class Recording(LocalFileSystem):
        def ls(self, path, **options):
            folders.append(path.removeprefix(tmp_path.as_posix()))
            return super().ls(path, **options)

    write(tmp_path, {f"{a}/{b}/0.jpg": b"x" for a in "ab" for b in "xy"})
    assert len(build_index(tmp_path, include="b/x/*", filesystem=Recording(), class_depth=0)) == 1
    assert folders == ["/", "/b/", "/b/x/"]


def test_an_empty_folder_of_data_lake_storage_is_a_class(azure):
    def blob(name, size, kind):
        facts = f"<Content-Length>{size}</Content-Length><ResourceType>{kind}</ResourceType>"
        return f"<Blob><Name>train/{name}</Name><Properties>{facts}</Properties></Blob>"

    blobs = blob("a", 0, "directory") + blob("b", 0, "directory") + blob("b/0.jpg", 1, "file")
    azure.script(Response(200, f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>".encode()))
    with pytest.warns(errors.S3StreamWarning, match="folders with no image: a"):
        assert build_index(azure.source).classes == ["a", "b"]


@pytest.mark.parametrize("server", ["aws", "web"], indirect=True)
def test_a_label_file_in_an_archive_is_found_in_a_bucket_that_cannot_be_listed(server):
    """Such a bucket answers 403 for a key that does not exist."""
    with zipfile.ZipFile(file := BytesIO(), "w") as archive:
        archive.writestr("0.png", b"0")
        archive.writestr("labels.csv", "image,label\n0.png,dog\n")
    server.put({"dogs.zip": file.getvalue()})
    server.intercept = lambda request: None if request.key in server.objects else error(403, "AccessDenied")
    assert build_index(f"{server.source}dogs.zip", labels=f"{server.source}dogs.zip/labels.csv").classes == [
        "dog"
    ]
    for name in ("labels.csv", "cats.zip/labels.csv"):
        with pytest.raises(errors.AccessError):
            build_index(f"{server.source}dogs.zip", labels=server.source + name)
