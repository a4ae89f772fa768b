"""Tests of which archives a source names, and of the indexing options on their members."""

import json

import fsspec
import pyarrow as pa
import pytest

from benchmarks.servers.slow_s3 import StoredObject, error
from s3stream import Index, S3Options, S3StreamWarning, build_index
from s3stream.errors import BadIndexError, ChangedObjectError, RefusedError, UsageError
from tests.support.archives import column, parquet_of, photo, plain_bytes, tar_of, zip_of
from tests.support.data import SOURCE, cli_here, mentions, write

PETS = {"cat/1.jpg": b"cat 1", "cat/2.jpg": b"cat 2", "dog/1.jpg": b"dog 1"}
SHARDS = ["08.tar", "09.tar", "10.tar", "old/08.tar", "[x].tar"]


@pytest.fixture(params=["s3", "local", "memory"])
def source_of(request, tmp_path):
    """Return a function that puts files in a store, and returns their folder's URL."""

    def put(files):
        if request.param == "s3":
            request.getfixturevalue("s3").put(files)
            return SOURCE
        if request.param == "local":
            return f"{write(tmp_path, files).as_posix()}/"
        fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{key}": body for key, body in files.items()})
        return f"memory://{tmp_path.name}/"

    return put


def test_a_source_may_be_a_folder_braces_a_glob_or_one_archive(source_of):
    source = source_of({name: tar_of({"1.jpg": b"x"}) for name in SHARDS})
    for pattern, expected in {
        "": sorted(SHARDS),
        "{08..10}.tar": SHARDS[:3],
        "{10,old/08,10}.tar": SHARDS[2:4],
        "0*.tar": SHARDS[:2],
        "*/*": ["old/08.tar"],
        "**/08.tar": ["08.tar", "old/08.tar"],
    }.items():
        index = build_index(source + pattern)
        assert column(index, "key") == [f"{name}/1.jpg" for name in expected], pattern
        assert set(column(index, "source")) == {source}
    for name in ("08.tar", "[x].tar"):
        row = build_index(source + name).table.to_pylist()[0]
        assert (row["source"], row["archive"], row["key"], row["archive_size"]) == (
            source,
            name,
            "1.jpg",
            10240,
        )
    for pattern, named in {"{08..11}.tar": "11.tar", "*.zip": "08.tar", "7.tar": "7.tar"}.items():
        with pytest.raises(BadIndexError, match=mentions(named)):
            build_index(source + pattern)


def test_a_folder_that_is_named_like_an_archive_or_a_pattern_stays_a_folder(source_of):
    names = ("pets.zip", "pets[1]", "{a,b}")
    source = source_of({f"{name}/{key}": body for name in names for key, body in PETS.items()})
    for name in names:
        assert column(build_index(source + name), "key") == list(PETS)


def test_braces_that_name_too_many_archives_are_refused(tmp_path):
    with pytest.raises(UsageError, match="braces"):
        build_index(tmp_path / "{0..9999}-{0..9999}.tar")


def test_named_archives_need_no_right_to_list(s3):
    s3.put({name: tar_of(PETS) for name in SHARDS})
    s3.intercept = lambda request: None if request.key else error(403, "AccessDenied")
    assert (len(build_index(f"{SOURCE}08.tar")), len(build_index(SOURCE + "{08..09}.tar"))) == (3, 6)


def test_a_stray_archive_beside_loose_images_changes_nothing(s3, tmp_path):
    s3.put(PETS)
    before = build_index(SOURCE).table
    s3.put({"backup.zip": zip_of({"emu/1.jpg": b"x"}), "cat/broken.tar": b"?", "old.tar.gz": b"?"})
    assert build_index(SOURCE).table.equals(before, check_metadata=True)
    assert b'"version": 1' in before.schema.metadata[b"s3stream"]
    assert "3 without an image extension" in cli_here("index", SOURCE, "-o", tmp_path / "i.parquet").stdout
    assert column(build_index(SOURCE, include="*.zip"), "key") == ["backup.zip"]
    assert not s3.counts["get"]


def test_a_stray_image_beside_large_archives_gives_a_warning(tmp_path):
    with pytest.warns(S3StreamWarning, match=mentions("0.tar", "--archives")):
        assert len(build_index(write(tmp_path, {"banner.png": b"x", "0.tar": bytes(11 << 20)}))) == 1


def test_archives_beside_loose_images_are_indexed_on_request(tmp_path):
    more = tar_of({"ant/1.jpg": b"x", "dog/0.jpg": b"y"})
    source = write(tmp_path / "data", {**PETS, "packed/more.tar": more, "other.zip": b"?"})
    assert cli_here("index", source, "--archives", "*.tar", "-o", tmp_path / "i.parquet").returncode == 0
    index = Index.open(tmp_path / "i.parquet")
    assert index.classes == ["ant", "cat", "dog"]
    assert list(zip(column(index, "key"), column(index, "label"), column(index, "offset"), strict=True)) == [
        ("packed/more.tar/ant/1.jpg", 0, 512),
        ("cat/1.jpg", 1, None),
        ("cat/2.jpg", 1, None),
        ("packed/more.tar/dog/0.jpg", 2, 1536),
        ("dog/1.jpg", 2, None),
    ]
    with pytest.warns(S3StreamWarning, match="No object matches --archives"):
        build_index(source, archives="*.parquet")


def test_an_archive_without_folders_takes_the_class_of_the_loose_images_beside_it(tmp_path):
    write(tmp_path, {**PETS, "dog/more.zip": zip_of({"2.jpg": b"x"})})
    index = build_index(tmp_path, archives="*.zip")
    assert (index.key(3), column(index, "label")) == ("dog/more.zip/2.jpg", [0, 0, 1, 1])


def test_the_files_that_img2dataset_writes_beside_its_shards_are_not_read(s3):
    s3.put({"0.tar": tar_of({"1.jpg": b"x", "1.txt": b"y"}), "0.parquet": b"?", "0_stats.json": b"{}"})
    assert column(build_index(SOURCE), "txt_key") == ["0.tar/1.txt"]


def test_excluded_and_frozen_archives_are_not_read(s3):
    s3.put({"a.tar": tar_of(PETS), "b.tar": b"?", "c.tar": StoredObject(b"?", storage_class="GLACIER")})
    with pytest.warns(S3StreamWarning, match=mentions("GLACIER", "c.tar")):
        assert build_index(SOURCE, exclude=["b.tar", "*/dog/*"]).classes == ["cat"]
    assert column(build_index(SOURCE, include="a.tar/dog/*"), "key") == ["a.tar/dog/1.jpg"]
    with pytest.raises(BadIndexError, match=mentions("--exclude")):
        build_index(SOURCE, exclude="*.tar")


def test_class_depth_and_classes_from_apply_to_members(tmp_path):
    path = write(tmp_path, {"a.zip": zip_of({f"pets/{key}": body for key, body in PETS.items()})}) / "a.zip"
    assert (build_index(path).classes, build_index(path, class_depth=1).classes) == (["cat", "dog"], ["pets"])
    assert build_index(path, class_depth=0).classes == []
    train = build_index(path, class_depth=2)
    assert train.classes == ["pets/cat", "pets/dog"]
    assert column(build_index(path, class_depth=2, include="pets/dog/*", classes_from=train), "label") == [1]


def test_archives_without_folders_keep_their_order_and_may_name_the_classes(tmp_path):
    write(tmp_path, {name: tar_of({"b.jpg": b"x", "a.jpg": b"y"}) for name in ("cat.tar", "dog.tar")})
    index = build_index(tmp_path)
    assert (index.classes, column(index, "key")[:2]) == ([], ["cat.tar/b.jpg", "cat.tar/a.jpg"])
    assert column(build_index(tmp_path, class_depth=1), "class_name") == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize("spelling", ["a.tar/{}.jpg", "{}.jpg", "./{}.jpg", "{}"])
def test_a_label_file_names_members_by_key_or_as_if_unpacked(tmp_path, spelling):
    rows = zip(("dog/1", "cat/2", "cat/1"), ("pug", "manx", "tabby"), (7, 8, 9), strict=True)
    text = "file,breed,offset\n" + "".join(f"{spelling.format(key)},{b},{n}\n" for key, b, n in rows)
    write(tmp_path, {"a.tar": tar_of(PETS), "labels.csv": text.encode()})
    with pytest.warns(S3StreamWarning, match="target='offset_'"):
        index = build_index(tmp_path, labels=tmp_path / "labels.csv")
    assert list(plain_bytes(index).values()) == [b"dog 1", b"cat 2", b"cat 1"]
    assert (column(index, "class_name"), column(index, "offset_")) == (["pug", "manx", "tabby"], [7, 8, 9])
    assert index.key(0) == "a.tar/dog/1.jpg"


def test_a_name_that_two_archives_have_gets_no_label_by_chance(tmp_path):
    write(tmp_path, {"a.tar": tar_of({"1.jpg": b"x"}), "b.tar": tar_of({"1.jpg": b"y"})})
    with pytest.raises(BadIndexError, match=mentions("a.tar/1.jpg", "b.tar/1.jpg")):
        build_index(tmp_path, labels=pa.table({"file": ["1.jpg"], "label": ["cat"]}))


def files(folder, kind, extension):
    return {f"{folder}{n}.{extension}": f"{kind} {n}".encode() for n in range(2)}


IMAGES, MASKS = files("images/", "image", "jpg"), files("masks/", "mask", "png")
FLAT_IMAGES, FLAT_MASKS = tar_of(files("", "image", "jpg")), tar_of(files("", "mask", "png"))


@pytest.mark.parametrize(
    ("objects", "source", "template"),
    [
        ({"a.tar": tar_of(IMAGES | MASKS)}, "a.tar", "masks/{stem}.png"),
        ({"a.tar": tar_of(IMAGES | MASKS)}, "", "masks/{stem}.png"),
        ({"a.tar": tar_of(IMAGES), "b.tar": tar_of(MASKS)}, "", "masks/{stem}.png"),
        ({"a.tar": FLAT_IMAGES, "masks.tar": FLAT_MASKS}, "", "masks.tar/{path}.png"),
        ({"a.tar": FLAT_IMAGES, "masks.tar": FLAT_MASKS}, "a.tar", "masks.tar/{stem}.png"),
        ({**IMAGES, "b.tar": tar_of(MASKS)}, "images", "b.tar/masks/{stem}.png"),
        ({"a.tar": tar_of(files("", "image", "jpg") | files("", "mask", "png"))}, "", "{path}.png"),
    ],
)
def test_a_pair_finds_partners_in_archives(tmp_path, objects, source, template):
    index = build_index(write(tmp_path, objects) / source, pair={"mask": template})
    assert [(key[-5:], mask) for key, mask in plain_bytes(index, "mask").items()] == [
        ("0.jpg", b"mask 0"),
        ("1.jpg", b"mask 1"),
    ]


def test_members_may_have_loose_partners(tmp_path):
    index = build_index(
        write(tmp_path, {"a.tar": FLAT_IMAGES, **MASKS}) / "a.tar", pair="mask=masks/{stem}.png"
    )
    assert (column(index, "mask_key"), "mask_offset" in index.table.column_names) == (
        ["0.png", "1.png"],
        False,
    )


def test_namesakes_in_two_archives_do_not_share_a_loose_partner(tmp_path):
    source = write(tmp_path, {"shards/a.tar": FLAT_IMAGES, "shards/b.tar": FLAT_IMAGES, **MASKS}) / "shards"
    with pytest.raises(BadIndexError, match=mentions("No image has a partner", "masks/a.tar/0.png")):
        build_index(source, pair="mask=masks/{path}.png")
    write(tmp_path, files("masks/a.tar/", "a", "png") | files("masks/b.tar/", "b", "png"))
    index = build_index(source, pair="mask=masks/{path}.png")
    assert column(index, "mask_key") == ["a.tar/0.png", "a.tar/1.png", "b.tar/0.png", "b.tar/1.png"]


def test_an_image_never_gets_the_partner_of_its_namesake_in_another_archive(tmp_path):
    write(tmp_path, {"a.tar": tar_of(IMAGES | MASKS), "b.tar": tar_of(IMAGES)})
    with pytest.warns(S3StreamWarning, match="2 with no partner"):
        assert set(column(build_index(tmp_path, pair="mask=masks/{stem}.png"), "archive")) == {"a.tar"}
    with pytest.raises(BadIndexError, match="No image has a partner"):
        build_index(tmp_path, pair="mask=maks/{stem}.png")
    with pytest.raises(UsageError, match="Rename the pair"):
        build_index(tmp_path, pair="archive=masks/{stem}.png")


ARCHIVES = {
    "a.tar": lambda: tar_of({f"{n}.jpg": bytes(50_000) for n in range(60)}),
    "a.zip": lambda: zip_of({f"{n}.jpg": bytes(1000) for n in range(2000)}),
    "a.parquet": lambda: parquet_of(
        pa.table({"image": [photo(0) + bytes(50_000 + n) for n in range(60)]}), compression="none"
    ),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_every_read_is_tied_to_the_listed_version_and_range(s3, name):
    s3.put({name: ARCHIVES[name]()})
    expected, count = build_index(SOURCE).table, len(s3.requests)
    assert count > 2
    s3.script(None, error(503, "SlowDown"), {"fault": "cut"}, None, {"fault": "reset"})
    assert build_index(SOURCE).table.equals(expected)

    def replace_after_two_requests(request):
        if len(s3.requests) == 3:
            s3.objects[request.key].etag = "another"

    s3.clear_log()
    s3.intercept = replace_after_two_requests
    with pytest.raises(ChangedObjectError, match=name):
        build_index(SOURCE, s3=S3Options(concurrency=1))
    s3.intercept = lambda request: request.headers.pop("range", None) and None
    with pytest.raises(RefusedError, match="Range"):
        build_index(SOURCE)


def test_archives_are_read_side_by_side(s3):
    s3.put({f"{n}.tar": tar_of(PETS) for n in range(8)})
    s3.intercept = lambda request: s3.hold_until_in_flight(8) if request.key else None
    assert (len(build_index(SOURCE)), s3.counts["most objects at once"]) == (24, 8)


def test_large_members_of_a_tar_are_not_downloaded(s3):
    body = tar_of({f"{n}.jpg": bytes(2 << 20) for n in range(8)})
    s3.put({"a.tar": body})
    assert len(build_index(SOURCE)) == 8
    ranges = [request.headers["range"][6:].split("-") for request in s3.requests if request.key]
    assert sum(int(last) + 1 - int(first) for first, last in ranges) < 0.2 * len(body)


KAGGLE = {f"data/train/{key}": body for key, body in PETS.items()} | {"data/val/dog/7.jpg": b"dog 7"}


def test_the_folders_around_the_classes_in_an_archive_are_passed_over(source_of, tmp_path):
    archive = source_of({"pets.zip": zip_of(KAGGLE)}).rstrip("/") + "/pets.zip"
    with pytest.raises(BadIndexError, match=mentions("splits", "--include")):
        build_index(archive)
    with pytest.raises(UsageError, match=mentions("inside an archive", "--include 'data/val/*'")):
        build_index(f"{archive}/data/val")
    train = build_index(archive, include="data/train/*")
    assert (train.classes, column(train, "label")) == (["cat", "dog"], [0, 0, 1])
    assert column(build_index(archive, include="data/val/*", classes_from=train), "label") == [1]


def test_a_folder_that_is_named_like_an_archive_is_a_folder(source_of):
    source = source_of({f"pets.zip/{key}": body for key, body in KAGGLE.items()})
    assert build_index(source.rstrip("/") + "/pets.zip/data/train").classes == ["cat", "dog"]


@pytest.mark.parametrize(("name", "pack"), [("pets.zip", zip_of), ("pets.tar", tar_of)])
def test_the_label_file_can_lie_in_the_archive(source_of, name, pack):
    files = {"1.jpg": b"1", "2.jpg": b"2", "meta/labels.csv": b"id,breed\n2,pug\n1,collie\n"}
    archive = source_of({name: pack(files)}).rstrip("/") + f"/{name}"
    assert column(build_index(archive, labels=f"{archive}/meta/labels.csv"), "class_name") == [
        "pug",
        "collie",
    ]
    for missing in (f"{archive}/labels.csv", f"{archive}.zip/labels.csv"):
        with pytest.raises(BadIndexError, match="does not exist"):
            build_index(archive, labels=missing)


def test_errors_name_an_archive_by_its_url_and_the_summary_names_compressed_pages(s3, tmp_path):
    s3.put({"cut.tar": tar_of(PETS)[:1100], "a.parquet": parquet_of(pa.table({"image": [photo(0)]}))})
    with pytest.raises(BadIndexError, match=mentions(f"{SOURCE}cut.tar")):
        build_index(f"{SOURCE}cut.tar")
    assert "are compressed" in cli_here("index", f"{SOURCE}a.parquet", "-o", tmp_path / "index").stdout


def test_info_counts_one_get_for_a_sample_and_the_partners_beside_it(s3, tmp_path):
    files = {"0.jpg": b"x", "0.txt": b"near", "1.jpg": b"x", "notes": bytes(40_000), "1.txt": b"far"}
    s3.put({"a.tar": tar_of(files)})
    build_index(SOURCE, tmp_path / "index")
    assert json.loads(cli_here("info", tmp_path / "index", "--json").stdout)["epoch"]["s3_requests"] == 3
