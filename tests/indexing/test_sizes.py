"""The sizes of images, the fields of their JSON partners, and their checksums."""

import json
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from s3stream import AccessError, Index, S3ImageDataset, S3StreamWarning, UsageError, build_index
from s3stream.index.sizes import image_shapes
from tests.support.archives import column, parquet_of, photo, tar_of, zip_of
from tests.support.data import SOURCE, WITHOUT_HEDGES, cli_here, encode, mentions, picture, write


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def sideways(format, image=None):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(image or picture(0, (40, 30)), format, exif=exif)


def with_exif_last(png):
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4], "big")
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


FILES = {
    "plain.jpg": encode(picture(0, (31, 20))),
    "progressive.jpg": encode(picture(0, (20, 33)), progressive=True),
    "long-header.jpg": encode(picture(0, (22, 21)), icc_profile=np.random.default_rng(0).bytes(200_000)),
    "sideways.jpg": sideways("JPEG"),
    "sideways.png": sideways("PNG"),
    "late-exif.png": with_exif_last(sideways("PNG", noise(300, 200))),
    "sideways.webp": sideways("WEBP"),
    "sideways.tif": sideways("TIFF"),
    "lossy.webp": encode(picture(0, (301, 17)), "WEBP"),
    "lossless.webp": encode(picture(0, (18, 302)), "WEBP", lossless=True),
    "alpha.webp": encode(Image.new("RGBA", (19, 303), (1, 2, 3, 4)), "WEBP"),
    "directory-last.tif": encode(noise(400, 100), "TIFF", compression="tiff_lzw"),
    "over-a-megabyte.bmp": encode(noise(700, 600), "BMP"),
}
ROWS = pa.table({"image": list(FILES.values())})
PACKINGS = {
    "loose": FILES,
    "tar": {"a.tar": tar_of({f"{n}/{name}": body for n, (name, body) in enumerate(FILES.items())})},
    "stored zip": {"a.zip": zip_of(FILES)},
    "deflated zip": {"a.zip": zip_of(FILES, zipfile.ZIP_DEFLATED)},
    "plain parquet": {"a.parquet": parquet_of(ROWS, compression="none")},
    "compressed parquet": {"a.parquet": parquet_of(ROWS)},
}


def downloads(s3):
    """Return the bytes that each GET of an object has asked for."""
    return [
        len(s3.answer(request).body) for request in s3.requests if request.key and request.method == "GET"
    ]


@pytest.mark.parametrize("packing", PACKINGS)
def test_sizes_are_those_of_the_decoded_images(s3, packing):
    s3.put(PACKINGS[packing])
    index = build_index(SOURCE, sizes=True, class_depth=0)
    assert len(index) == len(FILES)
    for exif_transpose in (False, True):
        dataset = S3ImageDataset(index, target=None, exif_transpose=exif_transpose)
        heights, widths = image_shapes(index.table, exif_transpose)
        assert list(zip(widths, heights, strict=True)) == [dataset[row].size for row in range(len(index))]
    assert list(zip(column(index, "height"), column(index, "width"), strict=True)).count((30, 40)) == 3


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
@pytest.mark.parametrize("method", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_usual_photo_costs_one_small_request(s3, format, method):
    files = dict.fromkeys(("a.jpg", "b.jpg"), encode(noise(600, 500), format, quality=95))
    s3.put(files if method is None else {"a.zip": zip_of(files, method)})
    build_index(SOURCE, s3=WITHOUT_HEDGES)
    without = downloads(s3)
    s3.clear_log()
    assert column(build_index(SOURCE, sizes=True, s3=WITHOUT_HEDGES), "width") == [600, 600]
    assert downloads(s3)[len(without) :] == [64 << 10] * 2


@pytest.mark.parametrize("name", ["a.tar", "a.parquet"])
def test_tar_and_parquet_cost_no_further_download(s3, name):
    photos = {f"{n}.jpg": photo(n) for n in range(20)}
    s3.put({name: tar_of(photos) if name == "a.tar" else parquet_of(pa.table({"image": [*photos.values()]}))})
    build_index(SOURCE, s3=WITHOUT_HEDGES)
    without = downloads(s3)
    s3.clear_log()
    index = build_index(SOURCE, sizes=True, s3=WITHOUT_HEDGES)
    assert column(index, "width") == [24 + n % 9 for n in range(20)]
    assert downloads(s3) == without


@pytest.mark.parametrize("pack", [dict, lambda f: {"a.tar": tar_of(f)}, lambda f: {"a.zip": zip_of(f, 8)}])
def test_an_unreadable_header_is_counted_and_left_empty(tmp_path, pack):
    write(tmp_path / "data", pack({"a.jpg": photo(0), "b.jpg": b"<html>", "c.jpg": photo(0)[:50]}))
    with pytest.warns(S3StreamWarning, match=mentions("2 images", "unreadable header", "b.jpg")):
        index = build_index(tmp_path / "data", tmp_path / "index.parquet", sizes=True)
    assert column(index, "width") == [24, None, None]
    edited = Index.from_table(index.table.to_pandas())
    assert image_shapes(edited.table)[1].tolist() == [24, 0, 0]
    lines = cli_here("info", tmp_path / "index.parquet").stdout
    assert (
        "width     min 24, p50 24" in lines and "aspect    min 1.2" in lines and "no size   2 rows" in lines
    )


def test_a_refused_request_is_no_unreadable_header(s3):
    s3.put({"a.jpg": photo(0)})
    s3.script(None, *[{"status": 403, "body": b"<Error><Code>AccessDenied</Code></Error>"}] * 5)
    with pytest.raises(AccessError):
        build_index(SOURCE, sizes=True)


def test_an_index_with_no_sizes_says_how_to_add_them(tmp_path):
    with pytest.raises(UsageError, match="--sizes"):
        image_shapes(build_index(write(tmp_path, {"a.jpg": photo(0)})).table)


def test_a_label_files_own_width_is_kept(tmp_path):
    write(tmp_path, {"a.jpg": photo(0), "labels.csv": b"file,label,width\na.jpg,cat,4000\n"})
    index = build_index(tmp_path, labels=tmp_path / "labels.csv", sizes=True)
    assert (column(index, "width"), column(index, "width_")) == ([24], [4000])


DESCRIBED = {f"{n}.jpg": photo(n) for n in range(3)} | {
    "0.json": json.dumps({"caption": "a \ud83d", "score": 1, "key": "000", "tags": ["x"]}).encode(),
    "1.json": json.dumps({"caption": "é", "score": 0.5, "key": 1, "kind": "owl"}).encode("utf-8-sig"),
    "2.json": b'{"score": NaN, "kind": "emu"}',
}


@pytest.mark.parametrize("packing", ["tar", "zip", "loose"])
def test_json_fields_become_columns(tmp_path, packing):
    files = {"tar": {"a.tar": tar_of(DESCRIBED)}, "zip": {"a.zip": zip_of(DESCRIBED)}, "loose": DESCRIBED}
    source, output = write(tmp_path / "data", files[packing]), tmp_path / "index.parquet"
    flags = [] if packing == "tar" else ["--pair", "json={path}.json"]
    assert not cli_here(
        "index", source, "-o", output, "--json-columns", "caption, score,key,tags", *flags
    ).stderr
    index = Index.open(output)
    assert column(index, "caption") == ["a ?", "é", None] and column(index, "score")[:2] == [1, 0.5]
    assert column(index, "key_") == ["000", "1", None] and column(index, "tags") == [["x"], None, None]


def test_a_json_field_can_be_the_label_and_costs_no_download(s3):
    s3.put({"a.tar": tar_of(DESCRIBED)})
    index = build_index(SOURCE, json_columns=["kind"], label_column="kind")
    assert column(index, "class_name") == [None, "owl", "emu"] and len(downloads(s3)) == 1


def test_mistakes_about_json_fields_are_explained(tmp_path):
    source = write(tmp_path / "tar", {"a.tar": tar_of(DESCRIBED | {"2.json": b"{cut"})})
    with pytest.raises(UsageError, match=mentions("'captoin'", "caption, key, kind, score, tags")):
        build_index(source, json_columns="captoin")
    with pytest.warns(S3StreamWarning, match=mentions("1 .json partners", "2.json")):
        assert column(build_index(source, json_columns="score"), "score") == [1, 0.5, None]
    with pytest.raises(UsageError, match="--pair json="):
        build_index(write(tmp_path / "loose", DESCRIBED), json_columns="score")


def test_one_group_by_finds_an_image_that_is_in_two_archives(tmp_path):
    files = {"a.tar": tar_of({"0.jpg": photo(0), "1.jpg": photo(1)})}
    files["b.parquet"] = parquet_of(pa.table({"image": [photo(2), photo(1)]}))
    table = build_index(write(tmp_path, files)).table
    groups = table.group_by(["size", "member_checksum"]).aggregate([("key", "list")])["key_list"].to_pylist()
    assert [sorted(keys) for keys in groups if len(keys) > 1] == [["a.tar/1.jpg", "b.parquet/1"]]
