"""Label files in the forms that people save them in. The objects are in memory://, which lists quickly."""

import gzip
import itertools
import json

import pandas as pd
import polars as pl
import pytest

from s3stream import Index, S3StreamError, S3StreamWarning, build_index
from tests.indexing.label_files import KEYS, index_builder, rows, workbook  # noqa: F401
from tests.support.data import write

NAMES = ["pug", "collie", "pug", "shih tzu"]
ROWS = list(zip(["007", "7", "a b", "x1"], NAMES, strict=True))


def text(line_format="{},{}", header="id,breed", end="\n"):
    """Return ROWS as the text of a label file, with each line formatted by `line_format`."""
    return end.join([*filter(None, [header]), *(line_format.format(*row) for row in ROWS), ""])


FRAME = pd.DataFrame(ROWS, columns=["id", "breed"])
FILES = {
    "kaggle": text(),
    "no last line end": text()[:-1],
    "windows": "\ufeff" + text(end="\r\n"),
    "old mac": text(end="\r"),
    "semicolons": text("{};{}", "ID;Breed"),
    "excel's hint": "sep=;\n" + text("{};{}", "id;breed"),
    "tabs": text("{}\t{}", "id\tbreed"),
    "tabs after file names": text("{}.jpg\t{}\t3", "file\tlabel\tage"),
    "bars": text("{}|{}", "id|breed"),
    "quotes": text('"{}", "{}"', '"id", "breed"'),
    "padded": text(" {} ,  {} ", " id , breed"),
    "title": "Dogs, March\n\n" + text(),
    "padded title": "Dogs,\n,\n" + text() + ",\n\n",
    "preamble": "Exported,2024\nBy,the lab\n" + text(),
    "unknown names": text(header="Bild,Rasse"),
    "title and unknown names": "Hunde, alle\n" + text(header="Bild,Rasse"),
    "no header": text(header=""),
    "other way round": text("{1},{0}", "breed,id"),
    "spare separators": text("{},{},,", "id,breed,,"),
    "joined files": text() + "id,breed\n",
    "pandas' numbers": FRAME.to_csv(),
    "other columns": text("{},{},web", "image_id,label,origin"),
    "caffe": text("{}.jpg {}", ""),
    "backslashes": text("D:\\data\\train\\{}.jpg,{}", "path,label"),
    "dot": text("./{}.jpg,{}", "path,label"),
    "upper case": text("{}.JPG,{}", "FILE,CLASS"),
    "gzip": gzip.compress(text().encode()),
    "hugging face": text("{}.jpg,{}", "file_name,label"),
    "json lines": "\n\n".join(json.dumps({"file_name": f"{key}.jpg", "label": name}) for key, name in ROWS),
    "json": FRAME.to_json(orient="records", indent=2),
    "parquet": FRAME.set_axis([9, 3, 5, 1]).to_parquet(),
    "xlsx": workbook(
        [["Read me"]],
        [
            ["Dogs"],
            [],
            [None, "Id", "Breed"],
            *([None, 7 if key == "7" else key, name] for key, name in ROWS),
        ],
    ),
    "pandas": FRAME,
    "pandas by id": FRAME.astype({"breed": "category"}).set_index("id"),
    "polars": pl.DataFrame(ROWS, ["id", "breed"], orient="row"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_format_gives_the_same_index(index, name):
    built = index(FILES[name])
    assert rows(built) == list(zip(KEYS, NAMES, strict=True))
    assert built.classes == ["collie", "pug", "shih tzu"] and built.table["label"].to_pylist() == [1, 0, 1, 2]


@pytest.mark.parametrize(
    "labels", [["3", "0", "10", "3"], ["3.0", "0.0", "10.0", "03"], ["3,0", "0,0", "10,00", "3"]]
)
def test_whole_numbers_keep_their_values(index, labels):
    built = index("".join(f"{key};{label}\n" for key, label in zip(KEYS, labels, strict=True)))
    assert built.table["label"].to_pylist() == [3, 0, 10, 3] and built.classes == list(map(str, range(11)))


def test_numeric_labels_are_read_from_a_dataframe_and_from_a_caffe_list(index):
    expected = list(zip(KEYS, [3, 0, 10, 3], strict=True))
    assert rows(index(pd.DataFrame(expected).astype({1: float})), "label") == expected
    assert rows(index("".join(f"{key}  {label}\n" for key, label in expected)), "label") == expected


def test_a_list_of_keys_has_its_folders_as_classes(index):
    keys = ["apple pie/1005649.jpg", "waffles/22.jpg", "tart/3.jpg"]
    with pytest.warns(S3StreamWarning, match="1 objects with no row in the labels, such as tart/3.jpg"):
        built = index("waffles/22\napple pie/1005649\n", keys)
    assert rows(built, "label") == [(keys[1], 1), (keys[0], 0)]


def test_imagenets_validation_labels_give_their_first_word(index):
    built = index(
        "ImageId,PredictionString\nv_1,n02 1 2 3 4 n02 5 6 7 8\nv_2,n01 1 2 3 4 \n", ["v_1.JPEG", "v_2.JPEG"]
    )
    assert rows(built) == [("v_1.JPEG", "n02"), ("v_2.JPEG", "n01")]


def test_other_columns_are_kept_with_their_types(index):
    with pytest.warns(S3StreamWarning, match="yours is target='size_'"):
        built = index(
            "id;label;age;weight;zip;size\nx1;a;3;1,5;01234;big\n7;b;NA;2;99;\n", ["7.jpg", "x1.jpg"]
        )
    assert built.table.select(["id", "age", "weight", "zip", "size_", "size"]).to_pydict() == {
        "id": ["x1", "7"],
        "age": [3, None],
        "weight": [1.5, 2.0],
        "zip": ["01234", "99"],
        "size_": ["big", ""],
        "size": [1, 1],
    }


@pytest.mark.parametrize(
    ("labels", "separator"),
    [
        ("Image Index,Finding Labels,Age\n007.jpg,b|a,1\n7.jpg,,2\nx1.jpg,c | a|a,3\n", "|"),
        ('id,tags\n007,"b,a"\n7,\nx1,"c, a"\n', ","),
        (pd.DataFrame({"id": ["007", "7", "x1"], "labels": [["b", "a"], [], ["c", "a"]]}).to_csv(), ","),
        ("007.jpg b a\n7.jpg\nx1.jpg c  a\n", " "),
        (pd.DataFrame({"id": ["007", "7", "x1"], "labels": [["b", "a"], [], ["c", "a"]]}), None),
    ],
)
def test_a_row_can_have_several_labels(index, labels, separator):
    built = index(labels, ["007.jpg", "7.jpg", "x1.jpg"], label_separator=separator)
    assert built.classes == ["a", "b", "c"] and built.table["labels"].to_pylist() == [[0, 1], [], [0, 2]]


def test_classes_from_numbers_the_names(index):
    train = index(text())
    with pytest.warns(S3StreamWarning):
        assert rows(index("id,breed\nx1,shih tzu\n", classes_from=train), "label") == [("x1.jpg", 2)]
    with pytest.raises(S3StreamError, match="lacks: wolf"):
        index("id,breed\nx1,wolf\n", classes_from=train)


def test_ids_find_their_folder_unless_that_is_ambiguous(index):
    assert rows(index("id,y\n1,a\n2,b\n", ["a/1.png", "b/2.png"])) == [("a/1.png", "a"), ("b/2.png", "b")]
    with pytest.raises(S3StreamError, match=r"could be a/1.png or test/1.png.*--exclude"):
        index("id,y\n1,a\n2,b\n", ["test/1.png"])


def test_a_file_of_the_same_name_in_another_folder_does_not_match(index):
    with pytest.warns(
        S3StreamWarning, match=r"2 rows with no object, such as '2.jpg' \(line 3\), 'val/3.jpg'"
    ):
        built = index("id,y\n1.jpg,a\n2.jpg,b\nval/3.jpg,c\n", ["1.jpg", "thumbs/2.jpg", "3.jpg"])
    assert rows(built) == [("1.jpg", "a")]


@pytest.mark.parametrize(
    ("ids", "keys", "template"),
    [
        (["1", "23"], ["img_1.jpg", "img_23.jpg"], "img_{}.jpg"),
        (["1", "23"], ["0001.jpg", "0023.jpg"], "{:04}.jpg"),
        (["c/1", "d/2"], ["images/c/1.jpg", "images/d/2.jpg"], "images/{}.jpg"),
        (["old/a.png", "old/b.png"], ["a.jpg", "b.jpg"], "{stem}.jpg"),
    ],
)
def test_the_suggested_template_works(index, ids, keys, template):
    labels = f"id,label\n{ids[0]},p\n{ids[1]},q\n"
    with pytest.raises(S3StreamError) as caught:
        index(labels, keys)
    assert f"--key-template '{template}'" in str(caught.value)
    assert rows(index(labels, keys, key_template=template)) == list(zip(keys, "pq", strict=True))


@pytest.mark.parametrize(
    ("labels", "message", "count"),
    [
        (text() + "7,collie\n", r"1 rows that repeat an earlier key, such as '7' \(line 6\)", 4),
        (text().replace("collie", ""), r"1 rows with an empty label, such as '7' \(line 3\)", 3),
        ("id,y\n007,1\n7,NA\na b,2.0\nx1,0\n", r"1 rows with an empty label, such as '7' \(line 3\)", 3),
        (text() + "Total,4\n", r"1 rows with no object, such as 'Total' \(line 6\)", 4),
        (
            "id,label,age\n007,a,1\n7,a,#DIV/0!\na b,b,2.5\nx1,b,4\n",
            r"'age' stays text.*'#DIV/0!' \(line 3\)",
            4,
        ),
        ("id\tlabel\tage\n007\ta\t1\n7\ta\t1,5\na b\tb\t2,5\nx1\tb\t4,5\n", r"'age' stays text.*'1,5'", 4),
        ("id;label;age\n007;a;1.200\n7;a;1,5\na b;b;2\nx1;b;4\n", r"'age' stays text.*'1,5'", 4),
        ("id,y\n007,1\n7,13558\na b,2\nx1,0\n", "13,559 classes, most of them empty", 4),
    ],
)
def test_skipped_rows_and_likely_mistakes_are_reported(index, labels, message, count):
    with pytest.warns(S3StreamWarning, match=message):
        assert len(index(labels)) == count


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (text().replace("7,collie", "7,Pug"), r"'Pug' \(line 3\) and 'pug' \(line 2\) are spelt nearly"),
        (text().replace("7,collie", "7,ｐｕｇ."), "are spelt nearly alike"),
        ("id,breed\n007,1\n7,l\na b,2\nx1,0\n", r"numbers, except for 'l' \(line 3\)"),
        ("id,breed\n007,16 0\n7,5\na b,7 1\nx1,5\n", "--label-separator ' '"),
        (text().replace("collie", "collie|pug"), r"--label-separator '\|'"),
        (text().replace("collie", "collie;pug"), "--label-separator ';'"),
        (text().replace("collie", "NA"), r"'NA' \(line 3\) is treated as a class"),
    ],
)
def test_labels_that_would_likely_be_wrong_are_refused_unless_the_column_is_named(index, labels, message):
    with pytest.raises(S3StreamError, match=f"{message}.*--label-column 'breed'"):
        index(labels)
    with pytest.warns(S3StreamWarning, match=message):
        assert len(index(labels, label_column="breed")) == 4


def test_each_split_of_one_file_gets_the_same_numbers(index):
    with pytest.warns(S3StreamWarning, match="rows with no object"):
        built = index(text() + "Total,4\n", ["007.jpg", "x1.jpg"])
    assert (built.classes, built.table["label"].to_pylist()) == (["collie", "pug", "shih tzu"], [1, 2])


@pytest.mark.parametrize(
    ("labels", "separator"),
    [
        ("id,tags\n007,b|d\n7,a|c\nx1,d\n", "|"),
        (pd.DataFrame({"id": ["007", "7", "x1"], "tags": [["b", "d"], ["a", "c"], ["d"]]}), None),
    ],
)
def test_each_split_gets_the_same_numbers_for_lists_of_labels(index, labels, separator):
    with pytest.warns(S3StreamWarning, match="rows with no object"):
        built = index(labels, ["007.jpg", "x1.jpg"], label_separator=separator)
    assert (built.classes, built.table["labels"].to_pylist()) == ([*"abcd"], [[1, 3], [3]])


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (text() + "7,pug\n", {}, r"'7' \(line 3\) another label in line 6"),
        (text(), {"label_column": "race"}, "no column 'race'. It has id, breed.*--label-column"),
        (text("{},{},1", "id,colour,age"), {}, "id, colour, age.*--label-column"),
        (text("{0},{0},{1}", "left,right,label"), {}, "--key-column. The candidates are left, right"),
        (text("{},1,2", "image,x,y"), {}, "--label-column"),
        ("id,image,label\n7,IMG_1.jpg,a\n", {}, "column 'image' has"),
        ("image_id,label\nimg_1,7\n", {}, "column 'image_id' has"),
        ("id,label\ntest/7.png,a\n", {}, "Check SOURCE"),
        (text() + "x2,pug,small\n", {}, "line 6 has 3 cells"),
        (text().replace("collie", '"collie'), {}, "quote in line 3"),
        ("id,y\n007,0.5\n", {}, r"'0.5' \(line 2\).*--label-column none"),
        ("id,label\n007,0.5\n", {}, "target='label'"),
        ('{"id": "7", "y": [0, 0, 1]}', {}, "vectors of 0 and 1"),
        ("".join(f'{{"{n}.jpg": 1}}\n' for n in range(1001)), {}, "more than 1,000 fields"),
        ("id;y\n007;1.000\n", {}, "'1.000'"),
        (text().encode("utf-16"), {}, "not UTF-8"),
        (text().replace("pug", "möps").encode("cp1252"), {}, "not UTF-8"),
        ("\n\n", {}, "is empty"),
        ("id,breed\n", {}, "has no rows"),
        ('{"id": "7", "y": 1}\n{"id": ', {}, "line 2 is not a complete JSON"),
        (workbook([["id", "y"], [7, 1]], [["id", "y"], [7, 2]]), {}, "several sheets: sheet 0, sheet 1"),
        (b"PK\x03\x04 cut short", {}, "not a readable workbook"),
        (b"PAR1 cut short", {}, "is damaged"),
        (text(), {"key_template": "{nope}.jpg"}, "unknown field {nope}"),
        (None, {"key_column": "id"}, "--labels"),
        ([("7", "a")], {}, "not a list"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_unusable_labels_are_refused_with_the_cause(index, labels, options, message):
    with pytest.raises(S3StreamError, match=message):
        index(labels, **options)


def test_columns_are_named_in_any_case_or_by_number(index):
    labels = text("{},{},1", "Image Id,Colour,Age")
    assert rows(index(labels, key_column="image_id", label_column="COLOUR")) == rows(
        index(labels, label_column=2)
    )
    bare = index(labels, label_column="none")
    assert bare.classes == [] and rows(bare, "Age") == [(key, 1) for key in KEYS]


def test_a_bad_label_file_fails_before_the_listing_and_a_remote_one_is_read(s3):
    s3.put(dict.fromkeys(KEYS, b"1") | {"labels.csv": text().encode()})
    with pytest.raises(S3StreamError, match="no column 'race'"):
        build_index("s3://data/train", labels="s3://data/train/labels.csv", label_column="race")
    with pytest.raises(S3StreamError, match=r"nope\.csv does not exist"):
        build_index("s3://data/train", labels="s3://data/nope.csv")
    assert not s3.counts["list"]
    assert len(build_index("s3://data/train", labels="s3://data/train/labels.csv")) == 4


def test_a_row_with_a_value_that_looks_like_a_column_name_is_not_the_header(index):
    built = index("patient,smoker,tumour\nP1,N,N\nP2,Y,Y\n", ["P1.jpg", "P2.jpg"], label_column="tumour")
    assert rows(built) == [("P1.jpg", "N"), ("P2.jpg", "Y")]


def test_numeric_labels_follow_class_folders_with_numeric_names(index):
    folders = index(None, ["0/a.jpg", "10/b.jpg", "2/c.jpg"])
    with pytest.warns(S3StreamWarning, match="empty label"):
        built = index("id,y\na,2.0\nb,NA\nc,10\n", [], classes_from=folders)
    assert rows(built) == [("0/a.jpg", "2"), ("2/c.jpg", "10")]


def test_the_rows_of_another_split_match_no_object(s3):
    s3.put({"images/1.jpg": b"1"}, prefix="val/")
    both = pd.DataFrame({"path": ["train/images/1.jpg", "val/images/1.jpg"], "label": [1, 2]})
    with pytest.warns(S3StreamWarning, match="1 rows with no object"):
        assert rows(build_index("s3://data/val/images", labels=both), "label") == [("1.jpg", 2)]
    with pytest.raises(S3StreamError, match="names no object"):
        build_index("s3://data/val/images", labels=both[:1])


@pytest.mark.parametrize("header", ["Bald Smiling Young", "image_id Bald Smiling Young"])
def test_celebas_attribute_file_is_read(index, header):
    built = index(f"2\n{header}\n007.jpg -1  1 1\n7.jpg  1 -1 1\n", KEYS[:2], label_column="none")
    assert rows(built, "Smiling") == [("007.jpg", 1), ("7.jpg", -1)]


def test_a_boolean_column_selects_rows_but_ones_and_zeros_are_refused(index):
    built = index("id,label,is_valid,fold\n007,a,False,0\n7,a,TRUE,1\na b,b,false,0\nx1,b,True,1\n")
    assert rows(built.select(built.table["is_valid"])) == [("7.jpg", "a"), ("x1.jpg", "b")]
    with pytest.raises(S3StreamError, match="row numbers"):
        built.select(built.table["fold"])


def test_the_label_file_is_not_overwritten(index, tmp_path):
    with pytest.raises(S3StreamError, match="would overwrite"):
        index(text(), output=tmp_path / "labels")


def test_a_class_named_none_keeps_its_number_in_a_split_that_lacks_it(index):
    with pytest.warns(S3StreamWarning, match="rows with no object"):
        built = index("id,label\n007,dent\n7,none\nx1,rust\n", ["007.jpg", "x1.jpg"])
    assert (built.classes, built.table["label"].to_pylist()) == (["dent", "none", "rust"], [0, 2])


@pytest.mark.filterwarnings("ignore::s3stream.S3StreamWarning")
@pytest.mark.parametrize("footer", ["", "Total,6\n", "Count,6\nSource,the lab\n"])
@pytest.mark.parametrize(
    ("labels", "numbers"),
    [
        ("cat dog ant", [1, 2, 0]),
        ("1 2 A B", [0, 1, 2, 3]),
        ("+ 1 0 x", [0, 2, 1, 3]),
        ("5 99999999999 7", [0, 2, 1]),
        ("EU SA NA ?", [0, 1, 3, 2]),
        ("3 10 2", [3, 10, 2]),
    ],
)
def test_a_label_has_one_number_whichever_rows_a_split_has(tmp_path, labels, numbers, footer):
    lines = [f"{row}.jpg,{label}\n" for row, label in enumerate(labels.split())]
    (tmp_path / "labels.csv").write_text("".join(["id,label\n", *lines, footer]))
    for size in range(1, len(lines) + 1):
        for split in itertools.combinations(range(len(lines)), size):
            write(folder := tmp_path / "".join(map(str, split)), {f"{row}.jpg": b"x" for row in split})
            built = build_index(folder, labels=tmp_path / "labels.csv", label_column="label")
            assert built.table["label"].to_pylist() == [numbers[row] for row in split]


@pytest.mark.filterwarnings("ignore:.*rows with no object")
def test_a_word_among_numbers_is_refused_only_in_the_split_that_has_it(index):
    labels = "id,label\n007,10\n7,2\na b,unknown\n"
    assert index(labels, ["007.jpg", "7.jpg"]).table["label"].to_pylist() == [10, 2]
    with pytest.raises(S3StreamError, match="numbers, except for 'unknown'"):
        index(labels, ["7.jpg", "a b.jpg"])


def test_a_split_that_is_all_na_among_numbers_gets_no_class_for_it(index):
    with pytest.raises(S3StreamError, match=r"empty for these images.*--label-column none"):
        index("id,label\n007,1\n7,2\nx1,NA\n", ["x1.jpg"], label_column="label")


def test_a_split_without_the_class_na_is_told_how_to_get_it(index):
    with pytest.warns(S3StreamWarning, match=r"NA is taken for no label.*--classes-from"):
        index("id,label\n007,EU\n7,NA\n", ["007.jpg"], label_column="label")


@pytest.mark.filterwarnings("ignore:.*(rows with no object|treated as a class)")
@pytest.mark.parametrize("separator", [None, "|"])
@pytest.mark.parametrize(
    ("key", "label_column", "number"),
    [("007", None, 0), ("x1", None, 1), ("x1", "label", 1), ("a b", "label", 2), ("7", "label", 3)],
)
def test_a_class_that_looks_like_no_label_shifts_no_split(index, key, label_column, number, separator):
    labels = "id,label\n007,EU\n7,NA\na b,?\nx1,SA\nx2,\n"
    built = index(labels, [f"{key}.jpg"], label_column=label_column, label_separator=separator)
    assert built.table["labels" if separator else "label"].to_pylist() == [[number] if separator else number]
    assert built.classes == (["EU", "SA"] if number < 2 else ["EU", "SA", "?", "NA"])


@pytest.mark.parametrize("ids", [(1, 2, 3), (0, 2, 1), (2, 1, 90)])
def test_an_index_remembers_what_the_numbers_of_its_class_list_mean(index, tmp_path, ids):
    (tmp_path / "classes.txt").write_text("{} wren\n{} crow\n{} owl\n".format(*ids))
    labels = "id,label\n007,{}\nx1,{}\n".format(*ids)
    (tmp_path / "labels.csv").write_text(labels)
    keys = ["007.jpg", "x1.jpg"]
    index(labels, keys, classes_from=tmp_path / "classes.txt").save(tmp_path / "train.parquet")
    train = Index.open(tmp_path / "train.parquet")
    parts = train.select([0]), train.select([1])
    updated = build_index(f"memory://{tmp_path.name}/train", labels=tmp_path / "labels.csv", update=train)
    for earlier in (train, parts[0], Index.concat(parts), updated):
        assert index(labels, keys, classes_from=earlier).table["class_name"].to_pylist() == ["wren", "crow"]
    assert updated.table["class_name"].to_pylist() == ["wren", "crow"]
