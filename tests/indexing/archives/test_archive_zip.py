"""Tests of indexing zip files, which reads their central directory alone."""

import os
import struct
import zipfile
import zlib

import pytest
from torchvision.datasets import ImageFolder

from s3stream import S3ImageDataset, S3StreamWarning, build_index
from s3stream.errors import BadIndexError
from tests.support.archives import column, pack, photo, zip_of
from tests.support.data import AWKWARD_KEYS, SOURCE, WITHOUT_HEDGES, mentions, write

FILES = {f"{folder}/{name}": photo(n) for folder in ("cat", "cat-big") for n, name in enumerate(AWKWARD_KEYS)}


def unpack(index, body):
    """Return each row's file by key, from nothing but its range of the zip file `body`."""
    files = {}
    for row in index.table.to_pylist():
        data = body[row["offset"] : row["offset"] + row["length"]]
        magic, method, *lengths = struct.unpack_from("<4s4xH16xHH", data)
        data = data[30 + sum(lengths) :]
        files[row["key"]] = data = zlib.decompressobj(-15).decompress(data) if method else data[: row["size"]]
        assert (magic, row["packing"], row["crc32"], row["size"]) == (
            b"PK\3\4",
            "zip",
            zlib.crc32(data),
            len(data),
        )
    return files


@pytest.mark.parametrize(
    "command",
    ["zip -r ../a.zip .", "zip -r -0 ../a.zip .", "zip -r -fz ../a.zip .", "zip -q -r - . | cat > ../a.zip"],
    ids=["deflated", "stored", "zip64", "streamed"],
)
def test_the_zip_program_gives_what_image_folder_reads(tmp_path, command):
    pack(tmp_path / "files", FILES, "sh", "-c", command)
    index, expected = build_index(tmp_path / "a.zip"), ImageFolder(tmp_path / "files")
    assert [str(tmp_path / "files" / key) for key in column(index, "key")] == [p for p, _ in expected.samples]
    assert (index.classes, column(index, "label")) == (expected.classes, expected.targets)
    assert unpack(index, (tmp_path / "a.zip").read_bytes()) == FILES


def test_bytes_before_a_zip_and_a_comment_after_it_change_nothing(tmp_path):
    body = b"#!/bin/sh\n" * 100 + zip_of(FILES)[:-2] + b"\5\0hello"
    assert unpack(build_index(write(tmp_path, {"A.ZIP": body}) / "A.ZIP"), body) == FILES


def test_zips_from_windows_and_macos_give_the_same_keys(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("cat\\1.jpg", "dog\\1.jpg", "dog\\Thumbs.db", "__MACOSX/", "__MACOSX/cat/._1.jpg"):
            entry = zipfile.ZipInfo(name)
            entry.create_system = 0
            archive.writestr(entry, b"x")
    index = build_index(tmp_path / "a.zip")
    assert (column(index, "key"), index.classes) == (["cat/1.jpg", "dog/1.jpg"], ["cat", "dog"])


def test_a_link_is_not_taken_for_its_image(tmp_path):
    os.symlink("1.jpg", write(tmp_path / "files", {"1.jpg": photo(1)}) / "2.jpg")
    pack(tmp_path / "files", {}, "zip", "-r", "--symlinks", "../a.zip", ".")
    with pytest.warns(S3StreamWarning, match=mentions("links", "2.jpg")):
        assert column(build_index(tmp_path / "a.zip"), "key") == ["1.jpg"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["-P", "secret"], "encrypted"), (["-Z", "bzip2"], "bzip2"), (["-0", "-s", "64k"], "split")],
)
def test_a_zip_that_cannot_be_read_is_refused(tmp_path, flags, cause):
    pack(
        tmp_path / "files",
        {f"{n}.bmp": bytes(50_000) for n in range(3)},
        "zip",
        "-r",
        *flags,
        "../a.zip",
        ".",
    )
    with pytest.raises(BadIndexError, match=mentions("a.zip", cause)):
        build_index(tmp_path / "a.zip")


@pytest.mark.parametrize(
    "damage",
    [
        lambda body: body[: len(body) // 2],
        lambda body: body[100:],
        lambda body: body[:-200] + body[-100:],
        lambda _: b"",
    ],
)
def test_a_damaged_zip_is_named(tmp_path, damage):
    with pytest.raises(BadIndexError, match=mentions("a.zip", "damaged")):
        build_index(write(tmp_path, {"a.zip": damage(zip_of(FILES))}))


def test_a_zip_of_zips_is_explained(tmp_path):
    with pytest.raises(BadIndexError, match=mentions("train.zip", "inside an archive")):
        build_index(write(tmp_path, {"a.zip": zip_of({"train.zip": zip_of(FILES)})}))


def test_only_the_directory_is_downloaded(s3):
    body = zip_of({f"{n % 10}/{n}.jpg": bytes(3000) for n in range(3000)})
    s3.put({"a.zip": body})
    assert len(build_index(SOURCE, s3=WITHOUT_HEDGES)) == 3000
    ranges = [request.headers["range"][6:].split("-") for request in s3.requests if request.key]
    assert sum(int(last) + 1 - int(first) for first, last in ranges) < 0.03 * len(body)


def by_hand(entries, system=3, is_wide=False):
    """Return a stored zip. An entry is its name's bytes, its data and its extra field."""
    body, directory = b"", b""
    for name, data, extra in entries:
        offset, size, crc, disk = len(body), len(data), zlib.crc32(data), 0
        body += (
            struct.pack("<4s5H3I2H", b"PK\3\4", 20, 0, 0, 0, 33, crc, size, size, len(name), 0) + name + data
        )
        if is_wide:  # Zip64 has the real numbers in the extra field.
            extra += struct.pack("<2H3QI", 1, 28, size, size, offset, 0)
            size, offset, disk = 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFF
        fields = (45, system, 45, 0, 0, 0, 33, crc, size, size, len(name), len(extra), 0, disk, 0, 0, offset)
        directory += struct.pack("<4s2B5H3I5H2I", b"PK\1\2", *fields) + name + extra
    count = len(entries)
    return (
        body
        + directory
        + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, len(directory), len(body), 0)
    )


def test_zip64_entries_with_their_disk_in_the_extra_field_are_no_split_zip(tmp_path):
    write(tmp_path, {"a.zip": by_hand([(b"cat/1.jpg", photo(0), b"")], is_wide=True)})
    assert S3ImageDataset(tmp_path / "a.zip", decoder=bytes)[0] == (photo(0), 0)


def test_a_unicode_path_field_gives_the_name_unless_it_is_out_of_date(tmp_path):
    def entry(name, stored):
        field = struct.pack("<BI", 1, zlib.crc32(name.encode("gbk"))) + name.encode()
        return stored.encode("gbk"), b"x", struct.pack("<2H", 0x7075, len(field)) + field

    write(tmp_path, {"a.zip": by_hand([entry("猫/1.jpg", "猫/1.jpg"), entry("狗/1.jpg", "dog/1.jpg")], 0)})
    assert build_index(tmp_path / "a.zip").classes == ["dog", "猫"]


@pytest.mark.parametrize(("folder", "system"), [("data\\", 0), ("données/", 3)])
def test_a_label_file_has_the_name_that_the_index_gives_its_neighbours(tmp_path, folder, system):
    files = {"1.jpg": b"x", "labels.csv": b"file,label\n1.jpg,cat\n"}
    write(tmp_path, {"a.zip": by_hand([(f"{folder}{n}".encode(), b, b"") for n, b in files.items()], system)})
    assert build_index(
        tmp_path / "a.zip", labels=tmp_path / "a.zip" / folder[:-1] / "labels.csv"
    ).classes == ["cat"]
