"""Tests of reading COCO, YOLO and Pascal VOC annotations into an index."""

import json

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from s3stream import Index, S3StreamWarning, build_index
from s3stream.errors import BadIndexError, UsageError
from tests.support.archives import column, tar_of, zip_of
from tests.support.data import cli_here, encode, mentions, picture, write
from tests.support.detection import coco_dataset, coco_files, voc_files, voc_xml, yolo_files

YOLO = "../../labels/train/{path}.txt"
VOC = "Annotations/{stem}.xml"


def objects_of(index):
    names = [name for name in index.table.column_names if name.startswith(("object_", "boxes_", "image_"))]
    return index.table.select(names).to_pydict(), index.classes


def index_coco(folder, change=lambda document: None, text=json.dumps):
    files, document = coco_dataset()
    change(document)
    data = text(document)
    write(folder, files | {"a.json": data if isinstance(data, bytes) else data.encode()})
    return build_index(folder, boxes=folder / "a.json")


def index_yolo(folder, changes=None, **options):
    files = {key: body for key, body in (yolo_files() | (changes or {})).items() if body is not None}
    return build_index(write(folder, files) / "images/train", boxes=YOLO, **options)


def index_voc(folder, changes=None, **options):
    return build_index(write(folder, voc_files() | (changes or {})) / "JPEGImages", boxes=VOC, **options)


def test_coco_keeps_its_ids_and_its_images_with_no_objects(tmp_path):
    index = index_coco(tmp_path)
    assert column(index, "image_id") == [965, 972, 979, 986, 993, 1000]
    assert column(index, "key") == [f"00{number}.jpg" for number in (5, 4, 3, 2, 1, 0)]
    assert list(map(len, column(index, "object_boxes"))) == [2, 1, 4, 0, 2, 1]
    assert len(index.classes) == 19
    assert [index.classes[label] for label in (1, 2, 3, 18)] == ["person", "class_2", "car", "dog"]


def _as_text_ids(document):
    for annotation in document["annotations"]:
        annotation.update({name: str(annotation[name]) for name in ("image_id", "category_id")})
        annotation.update(iscrowd=bool(annotation["iscrowd"]), id=0)


@pytest.mark.parametrize(
    "options",
    [
        {"text": lambda document: json.dumps(document, indent=2).replace("\n", "\r\n").encode("utf-8-sig")},
        {"change": _as_text_ids},
        {"text": lambda document: json.dumps(document).replace('"iscrowd": 1', '"iscrowd": 1.0')},
        {
            "change": lambda doc: [
                image.update(file_name=f"D:\\x\\{image['file_name']}") for image in doc["images"]
            ]
        },
    ],
    ids=["from Notepad", "other types", "from pandas", "Windows paths"],
)
def test_coco_as_other_tools_write_it(tmp_path, options):
    assert objects_of(index_coco(tmp_path / "x", **options)) == objects_of(index_coco(tmp_path / "clean"))


def test_doubtful_coco_annotations_are_counted_with_examples(tmp_path):
    def change(document):
        plain = {"image_id": 1000, "category_id": 1, "bbox": [1, 1, 2, 2]}
        changes = [{"image_id": 5}] * 2 + [{"bbox": [4, 4, 0, 3]}] * 3 + [{"bbox": [60, 1, 9, 9]}] * 4
        changes += [{"category_id": 20}] * 5 + [{"segmentation": [[0, 0, 1e12, 0, 1, 1]]}] * 6
        document["annotations"] += [plain | each for each in changes]
        document["images"][1]["file_name"] = "gone.jpg"

    with pytest.warns(S3StreamWarning) as caught:
        index = index_coco(tmp_path, change)
    for text in (
        "2 annotations name no image in the file, such as the image_id '5'",
        "3 boxes have no area, such as (4, 4, 4, 7) in 000.jpg",
        "4 boxes reach outside their image, such as (60, 1, 69, 10) in 000.jpg",
        "5 objects have an unknown category, such as 20 in 000.jpg",
        "6 objects have a malformed segmentation, such as one in 000.jpg",
        "1 images of the COCO file that the source lacks, such as gone.jpg",
        "1 images that the annotations do not mention, such as 001.jpg",
    ):
        assert text in str(caught[0].message)
    assert list(map(len, column(index, "object_boxes"))) == [2, 1, 4, 0, 1 + 18]
    assert index.classes[20] == "class_20"


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"text": lambda _: '{\n"images": [\n{"id": 1,,'}, ["a.json", "line 3"]),
        ({"text": lambda doc: json.dumps(doc)[:-30]}, ["a.json", "truncated"]),
        ({"text": lambda doc: json.dumps(doc).encode("utf-16")}, ["UTF-8"]),
        ({"text": lambda _: '{"info":' + "[" * 100_000}, ["nested"]),
        ({"text": lambda _: '[{"data": {}, "annotations": [{"result": []}]}]'}, ["Label Studio", "COCO"]),
        ({"text": lambda doc: json.dumps(doc["annotations"])}, ["not a COCO file"]),
        (
            {"change": lambda doc: doc["annotations"][2].update(bbox=None, segmentation=[])},
            ["number 3", "bbox"],
        ),
        ({"change": lambda doc: doc["annotations"][0].update(category_id=-1)}, ["number 1", "category_id"]),
        ({"change": lambda doc: doc["images"][0].update(id=993)}, ["000.jpg", "001.jpg", "same id"]),
        ({"change": lambda doc: doc["images"][0].update(file_name="001.jpg")}, ["001.jpg", "993", "1000"]),
        ({"change": lambda doc: doc.update(categories=[{"id": 1, "name": n} for n in "ab"])}, ["'a'", "'b'"]),
        ({"change": lambda doc: doc.update(images=[{"id": 1, "file_name": "x.jpg"}])}, ["none", "x.jpg"]),
    ],
)
def test_a_bad_coco_file_is_explained(tmp_path, options, terms):
    with pytest.raises(BadIndexError, match=mentions(*terms)):
        index_coco(tmp_path, **options)


def test_yolo_keeps_backgrounds_and_finds_its_names(tmp_path):
    index = index_yolo(tmp_path)
    assert index.classes == ["cat", "no", "007", "emu"]
    assert column(index, "object_labels") == [[0, 2], [1], [], []]
    assert column(index, "object_boxes")[:2] == [
        [[0.25, 0.375, 0.75, 0.625], [0.1875, 0, 0.3125, 0.5]],
        [[0.25, 0.25, 0.75, 0.5]],
    ]


def test_other_sources_of_yolo_names(tmp_path):
    assert index_yolo(tmp_path / "1", {"data.yaml": None}).classes == ["class_0", "class_1", "class_2"]
    assert index_yolo(tmp_path / "2", {"labels/train/classes.txt": b"x\r\ny\r\nz\r\n"}).classes == [*"xyz"]
    named = index_yolo(tmp_path / "3", {"my.yml": b"names: [p, q, r]"}, classes_from=tmp_path / "3/my.yml")
    assert named.classes == [*"pqr"]


def test_a_yolo_label_means_the_class_with_that_number_in_a_list(tmp_path):
    changes = {"data.yaml": None, "names.txt": b"1 cat\n2 dog\n", "labels/train/a.txt": b"2 .5 .5 1 1"}
    index = index_yolo(tmp_path, changes, classes_from=tmp_path / "names.txt")
    assert column(index, "object_class_names")[:2] == [["dog"], ["cat"]]
    again = index_yolo(tmp_path, changes, classes_from=index)
    assert column(again, "object_class_names")[:2] == [["dog"], ["cat"]]


@pytest.mark.parametrize(
    ("settings", "names", "terms"),
    [
        (None, b"background\ncat\ndog\nemu", ["class 0", "background", "data.yaml"]),
        (b"names: [Cat, Dog, Emu]", b"emu\ndog\ncat", ["lacks", "Cat"]),
    ],
)
def test_a_list_does_not_give_yolos_objects_the_names_of_others(tmp_path, settings, names, terms):
    with pytest.raises(BadIndexError, match=mentions(*terms)):
        index_yolo(tmp_path, {"data.yaml": settings, "names.txt": names}, classes_from=tmp_path / "names.txt")


def test_yolo_keypoints_are_not_taken_for_a_polygon(tmp_path):
    changes = {
        "data.yaml": b"kpt_shape: [2, 2]\nnames: [a, b, c]",
        "labels/train/b.txt": b"0 .5 .5 1 1 0 0 0 0",
    }
    assert column(index_yolo(tmp_path, changes), "object_boxes")[1] == [[0, 0, 1, 1]]


def test_doubtful_yolo_labels_are_counted(tmp_path):
    changes = {"labels/train/d.txt": b"9 0.9 0.5 0.4 0.1", "labels/train/z.txt": b"0 .5 .5 1 1"}
    terms = ["1 annotation files with no image", "z.txt", "unknown category, such as 9 in d.jpg", "outside"]
    with pytest.warns(S3StreamWarning, match=mentions(*terms)):
        index_yolo(tmp_path, changes)


@pytest.mark.parametrize(
    "line",
    ["0 .5 .5 .5", "0 .5 .5 .5 .5 0.93", "cat .5 .5 .5 .5", "0 0,5 0,5 0,5 0,5", "0 32 24 10 10",
     "-1 0 0 1 1", "0.5 0 0 1 1", "0 nan 0 1 1", "1e99 0 0 1 1"],
)  # fmt: skip
def test_a_malformed_yolo_line_is_named(tmp_path, line):
    with pytest.raises(BadIndexError, match=mentions("Line 3", "d.txt", line)):
        index_yolo(tmp_path, {"labels/train/d.txt": f"0 .5 .5 1 1\n\n{line}\n".encode()})


@pytest.mark.parametrize("text", [b"names: [a, b", b"nc: many", b"", b"names: {x: a}"])
def test_a_bad_data_yaml_is_named(tmp_path, text):
    with pytest.raises(BadIndexError, match=mentions("data.yaml")):
        index_yolo(tmp_path, {"data.yaml": text})


def test_an_empty_class_list_does_not_hide_the_data_yaml(tmp_path):
    with pytest.raises(BadIndexError, match=mentions("classes.txt", "empty")):
        index_yolo(tmp_path, {"labels/train/classes.txt": b""})


def test_two_images_never_get_one_label_file(tmp_path):
    with pytest.raises(BadIndexError, match=mentions("a.jpg", "a.png")):
        index_yolo(tmp_path, {"images/train/a.png": encode(picture(), "PNG")})


def test_voc_numbers_its_classes(tmp_path):
    index = index_voc(tmp_path)
    assert (column(index, "object_labels"), len(index.classes)) == ([[12, 15], [20]], 21)
    assert column(index, "object_difficult") == [[False, True], [False]]
    custom = index_voc(tmp_path, {"Annotations/b.xml": voc_xml([("éland", (1.5, 2, 3, 4))])})
    assert custom.classes == ["__background__", "dog", "person", "éland"]
    val = index_voc(tmp_path, {"Annotations/b.xml": voc_xml([])}, classes_from=custom)
    assert (val.classes, column(val, "object_labels")) == (custom.classes, [[1, 2], []])
    with pytest.raises(BadIndexError, match="tvmonitor"):
        index_voc(tmp_path, classes_from=custom)


def test_a_list_chooses_a_split(tmp_path):
    with pytest.warns(S3StreamWarning, match=mentions("no row", "a.jpg")):
        index = index_voc(tmp_path, labels=tmp_path / "ImageSets/Main/val.txt")
    assert column(index, "object_class_names") == [["tvmonitor"]]


def test_a_voc_image_with_no_file_is_left_out(tmp_path):
    with pytest.warns(S3StreamWarning, match=mentions("do not mention", "0.jpg")):
        index = index_voc(tmp_path, {"JPEGImages/0.jpg": encode(picture())})
    assert objects_of(index) == objects_of(index_voc(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        (b'<!DOCTYPE a [<!ENTITY e "dog">]>' + voc_xml([("&e;", (1, 1, 2, 2))]), ["entities"]),
        (b"<annotation>\n\n<object></annotation>", ["line 3"]),
        (voc_xml([("dog", (1, "1,5", 2, 2))]), ["ymin", "1,5"]),
        (voc_xml([("", (1, 1, 2, 2))]), ["name"]),
        (b"<annotations><version>1.1</version></annotations>", ["CVAT", "COCO 1.0"]),
    ],
)
def test_a_bad_voc_file_is_named(tmp_path, text, terms):
    with pytest.raises(BadIndexError, match=mentions("b.xml", *terms)):
        index_voc(tmp_path, {"Annotations/b.xml": text})


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"boxes": "annotations.xml"}, ["CVAT"]),
        ({"boxes": "labels/"}, ["template"]),
        ({"boxes": "{stem}.json"}, ["template"]),
        ({"boxes": "{file}.txt"}, ["--boxes", "{file}"]),
        ({"boxes": "nowhere/{stem}.txt"}, ["No image", "nowhere/"]),
        ({"boxes": "nothing.json"}, ["nothing.json", "does not exist"]),
        ({"boxes": "a.json", "output": "a.json"}, ["overwrite"]),
        ({"boxes": VOC, "class_depth": 1}, ["--class-depth"]),
    ],
)
def test_a_wrong_option_is_explained(tmp_path, monkeypatch, options, terms):
    monkeypatch.chdir(write(tmp_path, voc_files()))
    with pytest.raises((UsageError, BadIndexError), match=mentions(*terms)):
        build_index("JPEGImages", **options)


@pytest.mark.parametrize("packing", ["loose", "tar", "zip"])
@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_buckets_and_archives_give_the_same_objects(s3, tmp_path, format, packing):
    files = {"coco": coco_files, "yolo": yolo_files, "voc": voc_files}[format]()

    def index(root):
        boxes = {"coco": f"{root}/instances.json", "yolo": "labels/train/{stem}.txt", "voc": VOC}[format]
        return build_index(root, boxes=boxes)

    name = "all" if packing == "loose" else f"all.{packing}"
    if packing == "loose":
        s3.put(files, "all/")
    else:
        s3.put({name: (tar_of if packing == "tar" else zip_of)(files)}, "")
    assert objects_of(index(f"s3://data/{name}")) == objects_of(index(write(tmp_path, files)))


def test_shards_keep_their_images_with_no_label_file(s3):
    photo, line = encode(picture()), b"1 .5 .5 1 1"
    shards = {
        "0.tar": {"a.jpg": photo, "a.txt": line, "b.jpg": photo},
        "1.tar": {"b.jpg": photo, "b.txt": line},
    }
    s3.put({name: tar_of(files) for name, files in shards.items()} | {"data.yaml": b"names: [x, y]"})
    index = build_index("s3://data/train/", boxes="{path}.txt")
    assert column(index, "object_class_names") == [["y"], [], ["y"]]


@pytest.mark.parametrize("tool", ["pandas", "polars", "duckdb"])
@pytest.mark.parametrize("make", [index_coco, index_yolo, index_voc])
def test_the_objects_survive_other_tools(tmp_path, make, tool):
    index, before, after = make(tmp_path), tmp_path / "before.parquet", tmp_path / "after.parquet"
    index.save(before)
    if tool == "pandas":
        pd.read_parquet(before)[::-1].to_parquet(after, index=False)
    elif tool == "polars":
        pl.read_parquet(before).reverse().write_parquet(after)
    else:
        duckdb.sql(f"from '{before}' order by row_number() over () desc").write_parquet(str(after))
    with pytest.warns(S3StreamWarning, match="class list"):
        columns, classes = objects_of(Index.open(after))
    assert columns == objects_of(index.select(slice(None, None, -1)))[0]
    labels = [label for labels in columns["object_labels"] for label in labels]
    assert [classes[label] for label in labels] == [index.classes[label] for label in labels]


@pytest.mark.parametrize(
    ("name", "values", "terms"),
    [
        ("object_labels", [[12], [20]], ["row 0", "different numbers"]),
        ("object_labels", [[12, -1], [20]], ["out of range"]),
        ("object_labels", [[12, 12], [20]], ["dog", "person"]),
        ("object_boxes", [[[1, 2, 3]] * 2, [[1, 2, 3]]], ["object_boxes"]),
        ("object_boxes", [[[1, 2, 3, None]] * 2, [[1, 2, 3, 4]]], ["object_boxes"]),
        ("object_boxes", [None, [[1, 2, 3, 4]]], ["row 0", "object_boxes"]),
    ],
)
def test_a_wrong_edit_is_refused(tmp_path, name, values, terms):
    table = index_voc(tmp_path).table
    with pytest.raises(BadIndexError, match=mentions(*terms)):
        Index.from_table(table.set_column(table.column_names.index(name), name, pa.array(values)))


def test_the_commands_count_objects_by_class(tmp_path):
    root, output = write(tmp_path, yolo_files()), tmp_path / "index.parquet"
    (root / "labels/train/d.txt").write_text("2 .5 .5 1 1\n2 .5 .5 .5 .5")
    built = cli_here("index", root / "images/train", "--boxes", YOLO, "-o", output)
    assert "5 objects; 1 images have none" in built.stdout
    statistics = json.loads(cli_here("info", output, "--json").stdout)
    assert statistics["boxes"] == {"objects": 5, "empty_rows": 1}
    assert [(each["objects"], each["rows"]) for each in statistics["classes"]] == [
        (1, 1),
        (1, 1),
        (3, 2),
        (0, 0),
    ]
    assert "007 3 ####" in cli_here("info", output).stdout


def test_keypoints_are_no_polygon_wherever_the_names_come_from(tmp_path):
    pose = {"data.yaml": b"names: [a]\nkpt_shape: [2, 2]", "labels/train/b.txt": None}
    pose["labels/train/a.txt"] = b"0 0.5 0.5 0.5 0.5 0.4 0.4 0.6 0.6"
    first = index_yolo(tmp_path, pose)
    again = index_yolo(tmp_path, pose, classes_from=first)
    for index in (first, again, index_yolo(tmp_path, pose | {"labels/train/classes.txt": b"a"})):
        assert column(index, "object_boxes")[0] == [[0.25, 0.25, 0.75, 0.75]]


def test_a_voc_class_list_with_no_background_gives_a_warning(tmp_path):
    write(tmp_path, {"names.txt": b"dog\nperson\ntvmonitor\n"})
    with pytest.warns(S3StreamWarning, match="label 0"):
        index_voc(tmp_path, classes_from=tmp_path / "names.txt")
