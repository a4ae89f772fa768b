"""Tests of indexing Parquet files that hold images."""

import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from s3stream import S3StreamWarning, build_index
from s3stream.errors import BadIndexError, UsageError
from tests.support.archives import column, parquet_of, photo, plain_bytes
from tests.support.data import SOURCE, cli, cli_here, mentions, write

PHOTOS = [photo(n) for n in range(12)]
LABELS = [n % 3 for n in range(12)]


def hugging_face(path, names=("zebra", "ant", "moth", "unused"), **columns):
    """Write a file with the `datasets` package. Each further column is (feature, values)."""
    columns = {
        "image": (datasets.Image(), [{"bytes": body, "path": None} for body in PHOTOS]),
        "label": (datasets.ClassLabel(names=list(names)), LABELS),
        **columns,
    }
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    values = {name: values for name, (_, values) in columns.items()}
    datasets.Dataset.from_dict(values, features).to_parquet(path, batch_size=5)
    return path


@pytest.fixture
def index_of(tmp_path):
    def build(columns, writer=(), **options):
        body = parquet_of(pa.table(columns), **dict(writer))
        return build_index(write(tmp_path, {"a.parquet": body}) / "a.parquet", **options)

    return build


@pytest.mark.skipif(datasets.__version__.startswith("4.0."), reason="that version compresses its images")
def test_a_hugging_face_file_gives_plain_ranges_its_class_names_and_its_small_columns(tmp_path):
    masks, captions = [photo(n, "PNG") for n in range(12)], [f"caption {n}" for n in range(12)]
    hugging_face(
        tmp_path / "a.parquet",
        Mask=(datasets.Image(), [{"bytes": body, "path": None} for body in masks]),
        size=(datasets.Value("string"), captions),
        embedding=(
            datasets.List(datasets.Value("float64")),
            [[n + i / 7 for i in range(999)] for n in range(12)],
        ),
    )
    index = build_index(tmp_path)
    keys = [f"a.parquet/{n}" for n in range(12)]
    assert list(plain_bytes(index).items()) == list(zip(keys, PHOTOS, strict=True))
    assert list(plain_bytes(index, "Mask").values()) == masks
    assert (index.classes, column(index, "label")) == (["zebra", "ant", "moth", "unused"], LABELS)
    assert column(index, "size_") == captions
    summary = cli_here("index", tmp_path / "a.parquet", "-o", tmp_path / "index.parquet").stdout
    for part in ("column 'image'", "target='Mask'", "size as size_, embedding"):
        assert part in summary
    assert build_index(tmp_path).table.equals(index.table)  # The index file in the folder is passed over.


def test_compressed_values_get_their_row_group(index_of, tmp_path):
    index = index_of({"id": range(12), "jpg": PHOTOS, "label": LABELS}, {"row_group_size": 5})
    footer = pq.read_metadata(tmp_path / "a.parquet")
    chunks = [footer.row_group(n // 5).column(1) for n in range(12)]
    assert set(column(index, "packing")) == {"row_group"}
    assert column(index, "offset") == [chunk.dictionary_page_offset for chunk in chunks]
    assert column(index, "length") == [chunk.total_compressed_size for chunk in chunks]
    assert column(index, "parquet_row") == column(index, "id") == list(range(12))
    assert (column(index, "size"), column(index, "label")) == (list(map(len, PHOTOS)), LABELS)


@pytest.mark.parametrize(
    "writer",
    [
        {},
        {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 2, "row_group_size": 7},
        {"dictionary_pagesize_limit": 2000, "write_batch_size": 2, "data_page_version": "2.0"},
        {"use_dictionary": False, "column_encoding": {"picture": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
)
def test_uncompressed_values_get_their_own_range_even_if_repeated(index_of, writer):
    values = [*PHOTOS[:3], None, *PHOTOS, b"", PHOTOS[0][:300], PHOTOS[5]]
    with pytest.warns(S3StreamWarning, match="2 Parquet rows with no image"):
        index = index_of({"id": range(len(values)), "picture": values}, {"compression": "none", **writer})
    assert plain_bytes(index) == {str(row): value for row, value in enumerate(values) if value}
    assert column(index, "key") == list(map(str, column(index, "id")))


def test_the_label_column_can_be_chosen_or_turned_off(index_of):
    columns = {
        "hash": [b"\1\2"] * 3,
        "image": PHOTOS[:3],
        "label": [2, 0, 1],
        "animal": ["emu", "cat", "emu"],
    }
    assert column(index_of(columns), "label") == [2, 0, 1]
    chosen = index_of(columns, label_column="animal")
    assert (chosen.classes, column(chosen, "label"), column(chosen, "label_")) == (
        ["cat", "emu"],
        [1, 0, 1],
        [2, 0, 1],
    )
    assert column(index_of(columns, label_column="none"), "label") == [-1] * 3
    with pytest.raises(UsageError, match=mentions("breed", "animal")):
        index_of(columns, label_column="breed")


def test_class_labels_may_be_lists_hidden_or_renumbered(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["a", "b"])), [[], [0, 1], [1]] * 4
    hidden = datasets.ClassLabel(names=["a", "b"]), [-1] * 12
    path = hugging_face(tmp_path / "a.parquet", tags=tags, hidden=hidden)
    assert column(build_index(path, label_column="tags"), "class_names")[:3] == [[], ["a", "b"], ["b"]]
    assert column(build_index(path, label_column="hidden"), "label") == [-1] * 12
    (tmp_path / "classes.txt").write_text("ant\nmoth\nzebra\n")
    assert column(build_index(path, classes_from=tmp_path / "classes.txt"), "label")[:3] == [2, 0, 1]


def test_files_of_other_datasets_or_splits_are_not_mixed_in_silence(tmp_path):
    for name in ("train-0", "test-0"):
        hugging_face(tmp_path / f"{name}.parquet")
    with pytest.raises(BadIndexError, match=mentions("splits", "train-*", "'**'")):
        build_index(tmp_path)
    with pytest.warns(S3StreamWarning, match="all in this index"):
        assert len(build_index(tmp_path / "**")) == 24
    assert len(build_index(tmp_path / "train-*")) == 12
    hugging_face(tmp_path / "train-1.parquet", names="abc")
    with pytest.raises(BadIndexError, match=mentions("train-1.parquet", "other classes")):
        build_index(tmp_path / "train-*")


def test_a_file_without_images_is_an_error(index_of):
    with pytest.raises(BadIndexError, match="no column of images"):
        index_of({"url": ["a.jpg"], "hash": [b"\1"]})


def test_a_column_whose_repeats_unpack_to_much_is_not_copied(index_of):
    notes = pa.DictionaryArray.from_arrays([0] * 300, ["x" * 4_000_000])
    index = index_of({"image": PHOTOS[:1] * 300, "notes": notes, "id": range(300)}, {"store_schema": False})
    assert {"notes", "id"} & set(index.table.column_names) == {"id"}


def test_a_damaged_description_of_a_column_does_not_abort_the_process(tmp_path):
    body = parquet_of(pa.table({"image": PHOTOS, "label": LABELS}), store_schema=False)
    optional, required = b"%\x02\x18\x05label", b"%\x00\x18\x05label"
    write(tmp_path, {"a.parquet": body.replace(optional, required)})
    done = cli("index", tmp_path, "-o", tmp_path / "index.parquet")
    assert (done.returncode, "a.parquet is cut short or damaged" in done.stderr) == (1, True)


def test_the_index_is_never_saved_over_the_images(s3, tmp_path):
    files = {"train.parquet": parquet_of(pa.table({"image": PHOTOS}))}
    s3.put(files)
    for folder in (f"{write(tmp_path, files)}/", SOURCE):
        for source in (folder, f"{folder}train.parquet"):
            with pytest.raises(UsageError, match="overwrite"):
                build_index(source, f"{folder}train.parquet")
            with pytest.raises(UsageError, match="overwrite"):
                build_index(source, f"{folder}train.parquet", update=build_index(source))
    assert (tmp_path / "train.parquet").read_bytes() == files["train.parquet"]
    for _ in range(2):
        assert len(build_index(tmp_path, tmp_path / "index.parquet")) == 12


def test_a_cut_file_is_named(tmp_path):
    with pytest.raises(BadIndexError, match=mentions("a.parquet", "cut short")):
        build_index(write(tmp_path, {"a.parquet": parquet_of(pa.table({"image": PHOTOS}))[:-100]}))


@pytest.mark.parametrize("names", [("image/encoded", "image/mask"), ("photo", "Segmentation")])
@pytest.mark.parametrize("step", [1, -1])
def test_a_column_of_masks_is_a_pair_whatever_its_name_and_place(index_of, names, step):
    images, masks = PHOTOS[:3], [photo(n, "PNG") for n in range(3)]
    columns = dict([*zip(names, (images, masks), strict=True)][::step])
    index = index_of(columns, {"compression": "none", "use_dictionary": False})
    assert (list(plain_bytes(index).values()), list(plain_bytes(index, names[1]).values())) == (images, masks)


@pytest.mark.parametrize("empty", [0, 1])
def test_the_masks_of_a_file_without_images_do_not_become_samples(tmp_path, empty):
    for number in range(2):
        photos = pa.array([None if number == empty else PHOTOS[0]], pa.binary())
        pq.write_table(pa.table({"photo": photos, "mask": [photo(0, "PNG")]}), tmp_path / f"{number}.parquet")
    with pytest.raises(BadIndexError, match=mentions("1.parquet", "'mask'", "--exclude")):
        build_index(tmp_path)


def test_a_column_named_label_goes_before_another_class_label(tmp_path):
    split = datasets.ClassLabel(names=["train", "test"]), [0] * 12
    path = hugging_face(tmp_path / "a.parquet", label=(datasets.Value("int64"), LABELS), split=split)
    assert column(build_index(path), "label") == LABELS


def test_a_row_group_that_unpacks_past_the_limit_is_refused_at_indexing(index_of):
    repeats = pa.DictionaryArray.from_arrays([0] * 2100, [bytes(1 << 20)])
    with pytest.raises(BadIndexError, match=mentions("2 GiB", "row_group_size")):
        index_of({"image": repeats}, {"store_schema": False})


def test_large_images_are_held_a_few_at_a_time(tmp_path):
    images = pa.chunked_array([[bytes([n]) * (2 << 20)] for n in range(32)])
    options = {"write_batch_size": 1, "use_dictionary": False, "compression": "zstd"}
    pq.write_table(pa.table({"image": images}), tmp_path / "a.parquet", **options)
    tracemalloc.start()
    try:
        assert len(build_index(tmp_path)) == 32
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
