"""Datasets in the forms in which people publish them."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, features

from s3stream import (
    BadIndexError,
    BadSampleError,
    S3ImageDataset,
    S3StreamWarning,
    Sampler,
    UsageError,
    build_index,
)
from tests.support.archives import column, parquet_of, tar_of, zip_of
from tests.support.data import encode, mentions, picture, write
from tests.support.detection import voc_xml

PHOTO = encode(picture(0, (100, 100)))
YOLO = "../../labels/train/{path}.txt"
BOX = [[[40, 40, 60, 60]]]


@pytest.fixture
def publish(tmp_path):
    """A function that writes files to a folder, a "tar" or a "zip", and returns its path."""

    def write_files(files, packing=None):
        texts = {name: json.dumps(body) if isinstance(body, dict) else body for name, body in files.items()}
        bodies = {name: body.encode() if isinstance(body, str) else body for name, body in texts.items()}
        if packing is None:
            return write(tmp_path / "data", bodies)
        archive = {"tar": tar_of, "zip": zip_of}[packing](bodies)
        return write(tmp_path, {f"data.{packing}": archive}) / f"data.{packing}"

    return write_files


def targets(index, target="label", **options):
    dataset = S3ImageDataset(index, target=target, **options)
    return [dataset[row][1] for row in range(len(dataset))]


def boxes(index):
    return [objects["boxes"].round().int().tolist() for objects in targets(index, "objects")]


def coco(file_name="a.jpg", categories=((1, "kettle"),), image=(), **changes):
    annotation = {"image_id": 1, "category_id": 1, "bbox": [40, 40, 20, 20]} | changes
    return {
        "images": [{"id": 1, "file_name": file_name, "width": 100, "height": 100, **dict(image)}],
        "categories": [{"id": number, "name": name} for number, name in categories],
        "annotations": [{name: value for name, value in annotation.items() if value is not None}],
    }


def index_coco(publish, document, **options):
    root = publish({"images/a.jpg": PHOTO, "coco.json": document})
    return build_index(root / "images", boxes=root / "coco.json", **options)


def index_yolo(publish, line, more=(), **options):
    root = publish({"images/train/a.jpg": PHOTO, "labels/train/a.txt": line, **dict(more)})
    return build_index(root / "images/train", boxes=YOLO, **options)


def two_splits():
    files = {f"{split}/{n}.jpg": PHOTO for split in ("train", "test") for n in range(2)}
    for split in ("train", "test"):
        files[f"{split}/metadata.csv"] = f"file_name,label\n0.jpg,{split} 0\n./1.jpg,{split} 1\n"
    return files


@pytest.mark.parametrize("packing", [None, "zip", "tar"])
def test_paths_are_relative_to_the_file_that_holds_them(publish, packing):
    root = publish(two_splits(), packing)
    with pytest.warns(S3StreamWarning, match="2 objects with no row") as caught:
        index = build_index(root, labels=root / "train/metadata.csv")
    assert "--key-template" not in str(caught[0].message)
    assert targets(index, ["key", "class_name"]) == [("train/0.jpg", "train 0"), ("train/1.jpg", "train 1")]
    both = build_index(root, labels=[root / split / "metadata.csv" for split in ("train", "test")])
    assert column(both, "class_name") == [key[:-4].replace("/", " ") for key in column(both, "key")]


@pytest.mark.parametrize("packing", [None, "zip"])
def test_one_splits_file_never_labels_the_others_images(publish, packing):
    root = publish(two_splits(), packing)
    source, options = (root, {"include": "train/*"}) if packing else (root / "train", {})
    with pytest.raises(BadIndexError, match="names no object"):
        build_index(source, labels=root / "test/metadata.csv", **options)


def test_a_path_may_lead_up_from_its_file(publish):
    files = {
        "a/1.jpg": PHOTO,
        "b/1.jpg": PHOTO,
        "meta/lists/all.csv": "../../a/1.jpg,x\n..\\..\\b\\1.jpg,y\n",
    }
    root = publish(files)
    assert column(build_index(root, labels=root / "meta/lists/all.csv"), "class_name") == ["x", "y"]


@pytest.mark.parametrize("start", ["..\\..\\studio\\upload\\2\\", "/mnt/7/", "C:\\me\\", "https://host/x/"])
def test_a_path_with_a_foreign_start_is_found_by_its_ending(publish, start):
    assert boxes(index_coco(publish, coco(f"{start}a.jpg"))) == BOX
    root = publish({"all.csv": f"file,label\n{start}a.jpg,cat\n"})
    assert column(build_index(root, labels=root / "all.csv"), "key") == ["images/a.jpg"]


@pytest.mark.parametrize("rows", ["/x/cat/1.jpg,a\n/x/dog/1.jpg,b", "/x/val/1.jpg,a", "cat/1.jpg,a"])
def test_an_ending_that_may_be_another_images_matches_nothing(publish, rows):
    root = publish({"train/1.jpg": PHOTO, "all.csv": f"file,label\n{rows}\n"})
    with pytest.raises(BadIndexError, match="names no object"):
        build_index(root / "train", labels=root / "all.csv")


def test_no_template_is_advised_that_would_lose_more_than_it_finds(publish):
    files = {f"{n}.jpg": PHOTO for n in range(5)} | {"img_9.jpg": PHOTO}
    root = publish(files | {"all.csv": "id,label\n" + "".join(f"{n},cat\n" for n in (0, 1, 2, 3, 4, 9))})
    with pytest.warns(S3StreamWarning, match="1 rows with no object") as caught:
        build_index(root, labels=root / "all.csv")
    assert "--key-template" not in str(caught[0].message)


@pytest.mark.parametrize("packing", ["zip", "tar"])
@pytest.mark.parametrize(
    ("images", "labels", "template"),
    [("train/images", "train/labels", "../labels/{path}.txt"), ("images/train", "labels/train", YOLO)],
)
def test_a_template_works_in_an_archive_as_it_does_unpacked(s3, packing, images, labels, template):
    files = {f"{images}/a.jpg": PHOTO, f"{labels}/a.txt": b"0 0.5 0.5 0.2 0.2", "data.yaml": b"names: [moth]"}
    s3.put({f"a.{packing}": {"zip": zip_of, "tar": tar_of}[packing](files)}, "")
    index = build_index(f"s3://data/a.{packing}", include=f"{images}/*", boxes=template)
    assert (boxes(index), index.classes) == (BOX, ["moth"])


@pytest.mark.parametrize("packing", [None, "zip"])
def test_an_empty_caption_is_an_empty_string(publish, packing):
    root = publish({"0.jpg": PHOTO, "0.txt": "text", "1.jpg": PHOTO, "1.txt": ""}, packing)
    assert targets(build_index(root, pair={"caption": "{path}.txt"}), "caption") == ["text", ""]


def test_images_of_one_name_do_not_get_each_others_mask(publish):
    root = publish(dict.fromkeys(["images/a/1.jpg", "images/b/1.jpg", "masks/1.png"], PHOTO))
    with pytest.raises(BadIndexError, match=mentions("a/1.jpg", "b/1.jpg", "{path}")):
        build_index(root / "images", pair="mask=masks/{stem}.png")


def labelled_samples(stems, image="jpg", label="cls"):
    pairs = ({f"{stem}.{image}": PHOTO, f"{stem}.{label}": str(n % 2)} for n, stem in enumerate(stems))
    return {name: body for pair in pairs for name, body in pair.items()}


@pytest.mark.parametrize(
    "files",
    [
        labelled_samples("abcd", "input.jpg", "output.cls"),
        labelled_samples(["10.5", "11.6", "12.7", "13.8"]),
        labelled_samples(["cat.1", "dog.1", "cat.2", "dog.2"]),
        labelled_samples(["a", "b.5", "c", "d_jpg.rf.0a1"]),
    ],
    ids=["input and output", "coordinates", "numbered photos", "some with dots"],
)
def test_a_cls_member_is_the_label_whatever_dots_the_names_have(publish, files):
    assert targets(build_index(publish(files, "tar"))) == [0, 1, 0, 1]


def test_labels_that_are_not_used_are_pointed_out(publish, tmp_path):
    shard = publish(
        labelled_samples("ab", label="fine.cls") | {"a.coarse.cls": "1", "b.coarse.cls": "1"}, "tar"
    )
    with pytest.warns(S3StreamWarning, match=mentions("Every label is -1", "--label-column fine.cls")):
        build_index(shard)
    assert targets(build_index(shard, label_column="fine.cls")) == [0, 1]
    with pytest.warns(S3StreamWarning, match="target='label.txt'"):
        build_index(publish(labelled_samples("ab", label="label.txt"), "tar"))
    write(tmp_path, {"a.parquet": parquet_of(pa.table({"image": [PHOTO] * 2, "labels": [[0], [0, 1]]}))})
    with pytest.warns(S3StreamWarning, match="--label-column labels"):
        build_index(tmp_path / "a.parquet")
    assert column(build_index(tmp_path / "a.parquet", label_column="labels"), "labels") == [[0], [0, 1]]


def test_a_column_in_which_every_value_differs_is_no_label(publish):
    keys = [f"{n}.jpg" for n in range(30)]
    root = publish(
        dict.fromkeys(keys, PHOTO) | {"l.csv": "asset,file\n" + "".join(f"r{k[:-4]},{k}\n" for k in keys)}
    )
    with pytest.raises(BadIndexError, match=mentions("--label-column none", "--label-column 'asset'")):
        build_index(root, labels=root / "l.csv")
    assert len(build_index(root, labels=root / "l.csv", label_column="asset").classes) == 30


def test_folders_of_a_partitioned_parquet_dataset_are_columns(tmp_path):
    table = pa.table({"image": [PHOTO] * 2, "label": [3, 7], "place": ["a b/c", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "place"])
    assert targets(build_index(tmp_path), ["label", "place"]) == [(3, "a b/c"), (7, "")]


def test_any_parquet_column_can_be_a_target(publish):
    texts = [f"caption {n} " + "many words " * 150 for n in range(3)]
    vectors, arrays = np.random.default_rng(0).random((3, 512)), []
    for vector in vectors:
        np.save(file := io.BytesIO(), vector)
        arrays.append(file.getvalue())
    table = pa.table({"image": [PHOTO] * 3, "text": texts, "vector": list(vectors), "npy": arrays})
    index = build_index(publish({"a.parquet": parquet_of(table)}))
    assert targets(index, "text") == texts
    for name in ("vector", "npy"):
        assert [target.tolist() for target in targets(index, name)] == vectors.tolist()


def test_a_column_with_images_deep_inside_is_named(publish):
    table = pa.table({"pictures": [[{"turn": {"bytes": PHOTO}}]]})
    with pytest.raises(BadIndexError, match=mentions("nested", "'pictures'")):
        build_index(publish({"a.parquet": parquet_of(table)}))


def test_outside_class_folders_an_image_is_whatever_pillow_opens(publish, monkeypatch):
    Image.init()
    monkeypatch.setitem(Image.EXTENSION, ".plugin", "PNG")  # This is what `register_extension` does.
    formats = {"jpg": "JPEG", "gif": "GIF", "jfif": "JPEG", "plugin": "PNG"}
    formats |= {"avif": "AVIF"} if "avif" in features.get_supported_modules() else {}
    images = {f"cat/{name}.{name}": encode(picture(), format) for name, format in formats.items()}
    root = publish(images | {"cat/weights.h5": b"x", "cat/paper.pdf": b"x"})
    assert targets(build_index(root, class_depth=0), "key") == sorted(images)
    assert column(build_index(root), "key") == ["cat/jpg.jpg"]
    assert column(build_index(root, include="*.gif"), "class_name") == ["cat"]
    with pytest.raises(BadIndexError, match=mentions("ImageFolder", "--include")):
        build_index(root, exclude="*.jpg")
    captioned = {f"{n}.{end}": body for n, (key, photo) in enumerate(images.items())
                 for end, body in [(key.rpartition(".")[2], photo), ("txt", "text")]}  # fmt: skip
    assert targets(build_index(publish(captioned, "tar")), "txt") == ["text"] * len(images)


def test_a_preview_beside_the_data_changes_nothing(publish):
    files = {"preview.gif": b"x", "all/cat/1.jpg": PHOTO, "all/dog/1.jpg": PHOTO}
    assert build_index(publish({"a.zip": zip_of(files), "favicon.ico": b"x"})).classes == ["cat", "dog"]


def test_inference_takes_the_images_with_no_caption_too(publish):
    shard = publish({f"{n}.jpg": PHOTO for n in range(5)} | {f"{n}.txt": "text" for n in range(3)}, "tar")
    assert len(S3ImageDataset(shard, target="key", class_depth=0)) == 5


@pytest.mark.parametrize(
    "document",
    [
        coco(bbox=None, segmentation=[[40, 40, 60, 40, 50, 50], [45, 55, 50, 60, 55, 55]]),
        coco(bbox=[], segmentation=[[40, 40, 60, 40, 60, 60]]),
        coco(image={"license": float("nan")}, area=float("nan")),
        coco(attributes={"rotation": 0.0, "occluded": False}),
    ],
    ids=["polygons alone", "an empty bbox", "NaN", "not turned"],
)
def test_coco_as_tools_export_it(publish, document):
    assert boxes(index_coco(publish, document)) == BOX


@pytest.mark.parametrize(("degrees", "box"), [(90, [45, 20, 55, 80]), (-30, [22, 31, 78, 69])])
def test_a_box_that_cvat_has_turned_encloses_its_object(publish, degrees, box):
    assert boxes(index_coco(publish, coco(bbox=[20, 45, 60, 10], attributes={"rotation": degrees}))) == [
        [box]
    ]


@pytest.mark.parametrize(
    ("document", "terms"),
    [
        (coco(category_id=None, bbox=None, segments_info=[{"id": 5}]), ["panoptic"]),
        (coco(category_id=None, bbox=None, caption="a kettle"), ["--labels", "--label-column none"]),
        (coco(segmentation=[[-999_999, 0, 999_999, 1, 0, 2]]), ["a.jpg", "outline", "limit"]),
    ],
)
def test_a_coco_file_that_is_not_read_is_named_for_what_it_is(publish, document, terms):
    with pytest.raises(BadIndexError, match=mentions(*terms)) as caught:
        index_coco(publish, document)
    assert "malformed" not in str(caught.value)


def test_cocos_captions_are_read_as_the_error_advises(publish):
    root = publish({"a.jpg": PHOTO, "c.json": coco(category_id=None, bbox=None, caption="a kettle")})
    assert targets(build_index(root, labels=root / "c.json", label_column="none"), "caption") == ["a kettle"]


def test_a_malformed_mask_is_a_bad_sample_and_not_an_empty_mask(publish):
    with pytest.warns(S3StreamWarning, match="malformed segmentation"):
        index = index_coco(publish, coco(segmentation=[40, 40, 60, 40, 60, 60]))
    assert boxes(index) == BOX
    with pytest.raises(BadSampleError, match="cannot be drawn"):
        targets(index, "objects", masks=True)


def test_a_category_0_is_pointed_out_and_can_be_moved(publish):
    document = coco(categories=[(0, "kettle")], category_id=0)
    with pytest.warns(S3StreamWarning, match=mentions("background", "--classes-from")):
        index_coco(publish, document)
    names = publish({"names.txt": "background\nkettle\n"}) / "names.txt"
    assert column(index_coco(publish, document, classes_from=names), "object_labels") == [[1]]


def test_classes_from_renumbers_the_boxes_of_every_format(publish):
    train = index_coco(publish, coco(categories=[(1, "kettle"), (2, "mug")]))
    swapped = coco(categories=[(1, "mug"), (2, "kettle")], category_id=2)
    root = publish({"xml/a.xml": voc_xml([("kettle", (1, 1, 9, 9))])})
    for index in (
        build_index(root / "images", boxes="../xml/{stem}.xml", classes_from=train),
        index_coco(publish, swapped, classes_from=train),
    ):
        assert (column(index, "object_labels"), index.classes) == ([[1]], train.classes)
    index = index_yolo(
        publish, "2 .5 .5 .2 .2", {"data.yaml": "names: [mug, pan, kettle]"}, classes_from=train
    )
    assert (column(index, "object_labels"), index.classes) == ([[1]], train.classes)
    with pytest.raises(BadIndexError, match=mentions("lacks", "pan")):
        index_yolo(publish, "1 .5 .5 .2 .2", classes_from=train)


def test_a_pose_row_gives_its_own_box_or_is_refused(publish):
    flat = "0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.55"
    assert boxes(index_yolo(publish, "0 0.5 0.5 0.2 0.2 0.45 0.45 2 0 0 0")) == BOX
    with pytest.raises(BadIndexError, match=mentions("keypoints", "--classes-from")):
        index_yolo(publish, flat)
    named = index_yolo(
        publish, flat, {"args.yaml": "lr: 1", "moths.yaml": "names: [moth]\nkpt_shape: [2, 2]"}
    )
    assert (boxes(named), named.classes) == (BOX, ["moth"])
    assert boxes(index_yolo(publish, flat, {"moths.yaml": "names: [moth]"})) == [[[20, 20, 55, 55]]]


def test_a_data_yaml_may_only_count_its_classes(publish):
    index = index_yolo(publish, "1 0.5 0.5 0.2 0.2", {"data.yaml": "nc: 3"})
    assert (boxes(index), len(index.classes)) == (BOX, 3)


def test_predictions_and_other_encodings_are_named(publish):
    with pytest.raises(BadIndexError, match="confidence"):
        index_yolo(publish, "0 0.5 0.5 0.2 0.2 0.9")
    root = publish({"xml/a.xml": voc_xml([("杯", (1, 1, 9, 9))]).decode().encode("gbk")})
    with pytest.raises(BadIndexError, match=mentions("a.xml", "UTF-8")):
        build_index(root / "images", boxes="../xml/{stem}.xml")


def test_a_label_of_scores_is_the_target_and_not_minus_one(publish):
    index = build_index(
        publish({"a.parquet": parquet_of(pa.table({"image": [PHOTO] * 2, "label": [0.5, 2.25]}))})
    )
    assert targets(index) == [0.5, 2.25]


def test_vocs_difficult_reaches_the_target_and_boxes_are_no_labels_to_balance(publish):
    root = publish({"images/a.jpg": PHOTO, "xml/a.xml": voc_xml([("cat", (1, 1, 9, 9))] * 2, (100, 100))})
    dataset = S3ImageDataset(build_index(root / "images", boxes="../xml/{stem}.xml"), target="objects")
    assert dataset[0][1]["difficult"].tolist() == [0, 1]
    with pytest.raises(UsageError, match="cannot use boxes"):
        Sampler(dataset, weights="balanced")


def test_a_dictionary_offset_of_zero_means_no_dictionary(publish):
    options = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
    data = parquet_of(pa.table({"image": [PHOTO]}), **options)
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    # In Thrift's compact form, this puts field 11 with a 0 between the fields 9 and 13.
    footer = data[start:-8].replace(b"\x26\x08\x49", b"\x26\x08\x26\x00\x29")
    root = publish({"a.parquet": data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"})
    assert pq.read_metadata(root / "a.parquet").row_group(0).column(0).dictionary_page_offset == 0
    assert S3ImageDataset(root, decoder=bytes)[0][0] == PHOTO


@pytest.mark.parametrize(
    ("source", "keys", "paths"),
    [
        ("day", ["day/a.jpg", "day/b.jpg"], ["../night/a.jpg", "../night/b.jpg"]),
        ("pets", ["pets/cat/1.jpg", "pets/dog/2.jpg"], ["/d/dog/1.jpg", "/d/cat/2.jpg"]),
    ],
)
def test_a_path_into_another_folder_does_not_label_its_namesake(tmp_path, source, keys, paths):
    rows = f"file,label\n{paths[0]},x\n{paths[1]},y\n".encode()
    write(tmp_path, dict.fromkeys(keys, b"image") | {f"{source}/labels.csv": rows})
    with pytest.raises(BadIndexError):
        build_index(tmp_path / source, labels=tmp_path / source / "labels.csv")
