"""Indexes that grow: `--update`, `Index.concat`, and the loader states that carry over."""

import json

import pandas as pd
import pyarrow as pa
import pytest
import torch

from s3stream import (
    BadIndexError,
    DataLoader,
    Index,
    S3ImageDataset,
    S3StreamWarning,
    Sampler,
    UsageError,
    build_index,
)
from tests.support import clouds
from tests.support.archives import column, parquet_of, photo, tar_of, zip_of
from tests.support.data import SOURCE, cli_here, mentions, write
from tests.support.detection import coco_files, voc_files, yolo_files


def shard(*labels, **partners):
    files = {}
    for n, label in enumerate(labels):
        files |= {f"{n}.jpg": photo(n), f"{n}.cls": str(label).encode()}
        files |= {f"{n}.{extension}": body for extension, body in partners.items()}
    return tar_of(files)


def rows(index, *names):
    return list(zip(*(column(index, name) for name in names or ("key", "label")), strict=True))


def fetched(s3):
    return {request.key for request in s3.requests if request.key}


def test_adding_one_shard_to_a_thousand_scans_one_shard(s3, tmp_path):
    s3.put(dict.fromkeys((f"{n:04}.tar" for n in range(1, 1001)), tar_of({"0.jpg": b"x", "0.cls": b"3"})))
    old = build_index(SOURCE, tmp_path / "index.parquet")
    s3.put({"0000.tar": shard(7, 0)})
    s3.clear_log()
    done = cli_here("index", SOURCE, "--update", tmp_path / "index.parquet", "-o", tmp_path / "index.parquet")
    assert fetched(s3) == {"train/0000.tar"} and "1,000 rows are kept, and 2 are new" in done.stdout
    new = Index.open(tmp_path / "index.parquet")
    assert new.table.slice(0, 1000).to_pylist() == old.table.to_pylist()
    assert rows(new)[1000:] == [("0000.tar/0.jpg", 7), ("0000.tar/1.jpg", 0)]
    s3.clear_log()
    assert build_index(SOURCE, update=new).table.to_pylist() == new.table.to_pylist() and not fetched(s3)


def test_a_changed_shard_is_scanned_again_and_a_deleted_one_is_dropped(s3):
    s3.put({"a.tar": shard("owl"), "b.tar": shard("emu"), "c.tar": shard("dog")})
    old = build_index(SOURCE, sizes=True)
    s3.put({"a.tar": shard("cat", "owl")})
    del s3.objects["train/b.tar"]
    s3.clear_log()
    with pytest.warns(S3StreamWarning, match="2 rows of the earlier index"):
        new = build_index(SOURCE, update=old)
    assert fetched(s3) == {"train/a.tar"} and new.classes == ["dog", "emu", "owl", "cat"]
    assert rows(new, "key", "label", "width") == [
        ("c.tar/0.jpg", 0, 24),
        ("a.tar/0.jpg", 3, 24),
        ("a.tar/1.jpg", 2, 25),
    ]
    assert S3ImageDataset(new, decoder=bytes)[2] == (photo(1), 2)


def test_loose_rows_keep_their_order_their_columns_and_their_sizes(s3):
    s3.put({"dog/1.jpg": photo(1), "fox/1.jpg": photo(2)})
    old = build_index(SOURCE, sizes=True).select([1, 0])
    old = Index.from_table(old.table.append_column("score", pa.array([0.5, 0.25])))
    s3.put({"cat/1.jpg": photo(3), "dog/0.jpg": photo(4)})
    s3.clear_log()
    with pytest.warns(S3StreamWarning, match="The new rows have no score"):
        new = build_index(SOURCE, update=old)
    assert fetched(s3) == {"train/cat/1.jpg", "train/dog/0.jpg"}
    assert rows(new, "key", "label", "width", "score") == [
        ("fox/1.jpg", 1, 26, 0.5),
        ("dog/1.jpg", 0, 25, 0.25),
        ("cat/1.jpg", 2, 27, None),
        ("dog/0.jpg", 0, 28, None),
    ]


@pytest.mark.parametrize("pack", [dict, lambda files: {"a.tar": tar_of(files)}])
def test_a_corrected_label_file_corrects_the_old_rows(tmp_path, pack):
    write(tmp_path, pack({f"{name}.jpg": photo(0) for name in "abc"}))
    with pytest.warns(S3StreamWarning, match="no row"):
        old = build_index(tmp_path, labels=pd.DataFrame({"file": ["c", "b"], "label": ["dog", "fox"]}))
    labels = pd.DataFrame({"file": ["a", "b", "c"], "label": ["fox", "cat", "dog"]})
    new = build_index(tmp_path, labels=labels, update=old)
    assert (rows(new, "file", "label"), new.classes) == (
        [("c", 0), ("b", 2), ("a", 1)],
        ["dog", "fox", "cat"],
    )


def test_new_columns_reach_the_old_rows(tmp_path):
    write(tmp_path, {"a.tar": shard(1, json=b'{"score": 5}')})
    new = build_index(tmp_path, update=build_index(tmp_path), sizes=True, json_columns="score")
    assert rows(new, "width", "score") == [(24, 5)]


def test_a_small_new_shard_is_read_as_the_earlier_ones_were(tmp_path):
    def files(*stems):
        return tar_of({f"all/{stem}.{end}": photo(0) for stem in stems for end in ("jpg", "seg.png")})

    old = build_index(write(tmp_path, {"a.tar": files("cat/1", "cat/2", "dog/1")}))
    new = build_index(write(tmp_path, {"b.tar": files("dog/young/2")}), update=old)
    assert rows(new, "class_name", "seg.png_key")[3:] == [("dog", "b.tar/all/dog/young/2.seg.png")]


def test_a_new_archive_with_its_own_top_folder_does_not_make_that_a_class(tmp_path):
    def month(name):
        return {f"{name}.zip": zip_of({f"{name}/{kind}/1.jpg": photo(0) for kind in ("cat", "dog")})}

    old = build_index(write(tmp_path, month("jan")))
    write(tmp_path, month("feb"))
    with pytest.raises(UsageError, match=mentions("below jan/", "Index.concat")):
        build_index(tmp_path, update=old)
    with pytest.raises(UsageError, match="not labelled as"):
        build_index(tmp_path, update=old, sizes=True)
    joined = Index.concat([old, build_index(tmp_path / "feb.zip")])
    assert column(joined, "class_name") == ["cat", "dog"] * 2


def test_forgetting_the_label_file_is_refused_beside_a_pair_too(tmp_path):
    write(tmp_path, {"images/x/1.jpg": b"x", "images/y/2.jpg": b"x", "m/1.png": b"x", "m/2.png": b"x"})
    labels, pair = pd.DataFrame({"file": ["1", "2"], "label": ["cat", "dog"]}), {"mask": "m/{stem}.png"}
    old = build_index(tmp_path / "images", labels=labels, pair=pair)
    with pytest.raises(UsageError, match="not labelled as"):
        build_index(tmp_path / "images", pair=pair, update=old)


def test_an_index_of_one_archive_grows_into_one_of_its_folder(tmp_path):
    old = build_index(write(tmp_path, {"a.tar": shard(1, txt=b"x")}) / "a.tar")
    with pytest.warns(S3StreamWarning, match="The new rows have no txt"):
        new = build_index(write(tmp_path, {"b.tar": shard(0)}), update=old)
    assert rows(new, "key", "txt_key") == [("a.tar/0.jpg", "a.tar/0.txt"), ("b.tar/0.jpg", "")]


def test_rows_on_the_hub_move_to_the_new_commit(monkeypatch):
    with clouds.isolated_from_clouds(monkeypatch), clouds.running_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.put({"a.tar": shard(1)}, "data/")
        old = build_index("hf://datasets/owner/photos/data/")
        hub.put({"0.tar": shard(0)}, "data/")
        new = build_index("hf://datasets/owner/photos/data/", update=old)
    source = column(new, "source")[1]
    assert source != column(old, "source")[0]
    assert rows(new, "source", "key") == [(source, "a.tar/0.jpg"), (source, "0.tar/0.jpg")]


def test_an_update_that_would_mix_things_up_is_refused(tmp_path):
    source = write(tmp_path / "a", {"x/1.jpg": b"x", "y/2.jpg": b"x"})
    old = build_index(source, labels=pd.DataFrame({"file": ["1", "2"], "label": ["cat", "dog"]}))
    for earlier in (old, build_index(source, class_depth=0)):
        with pytest.raises(UsageError, match="options that the earlier index was built with"):
            build_index(source, update=earlier)
    other = write(tmp_path / "b", {"train-0.tar": shard(0)})
    with pytest.raises(UsageError, match=mentions("Index.concat")):
        build_index(other, update=old)
    old = build_index(other)
    with pytest.raises(BadIndexError, match="different splits"):
        build_index(write(other, {"val-0.tar": shard(0)}), update=old)


@pytest.mark.parametrize(
    "files",
    [
        {"a.tar": shard("dog", "owl", txt=b"x"), "b.tar": shard("cat", "dog"), "c.tar": shard("ant")},
        {"a.tar": shard(2, 0), "b.tar": shard(11, 1)},
        {"a.zip": zip_of({"dog/1.jpg": b"x"}), "b.zip": zip_of({"cat/1.jpg": b"y", "emu/1.jpg": b"z"})},
        {
            f"{n}.parquet": parquet_of(pa.table({"image": [photo(n)], "label": [n], "x": [n / 2]}))
            for n in (1, 3)
        },
    ],
    ids=["names", "numbers", "folders", "parquet"],
)
def test_joined_parts_are_the_index_of_the_whole(tmp_path, files):
    whole = build_index(write(tmp_path, files))
    joined = Index.concat(build_index(tmp_path / name) for name in files)
    names = [name for name in whole.table.column_names if not name.startswith("skip_for_")]
    assert joined.classes == whole.classes and sorted(rows(joined, *names)) == sorted(rows(whole, *names))


def test_an_image_that_several_indexes_share_is_joined_once(tmp_path):
    write(tmp_path, {"a.tar": shard(0, 1, txt=b"x"), "b.tar": shard(2, txt=b"y"), "c.tar": shard(3)})
    whole = build_index(tmp_path)
    with pytest.warns(S3StreamWarning, match=mentions("3 rows", "a.tar/0.jpg")):
        joined = Index.concat(build_index(tmp_path / name) for name in ("a.tar", "{a,b}.tar", "{b,c}.tar"))
    assert rows(joined, "key", "label", "txt_key") == rows(whole, "key", "label", "txt_key")


def test_shared_images_are_known_by_their_urls_and_repeats_in_one_index_stay(tmp_path):
    write(tmp_path, {"x/0.jpg": b"x", "x/1.jpg": b"x", "y/0.jpg": b"x"})
    inner = build_index(tmp_path / "x").select([1, 1])
    with pytest.warns(S3StreamWarning, match=mentions("1 rows", "x/1.jpg")):
        joined = Index.concat([inner, build_index(tmp_path, class_depth=0)])
    assert column(joined, "key") == ["1.jpg", "1.jpg", "x/0.jpg", "y/0.jpg"]


def test_a_member_is_known_with_or_without_its_archive_in_its_key(tmp_path):
    write(tmp_path, {"a.tar": tar_of({"0.jpg": b"packed"}), "0.jpg": b"loose"})
    with pytest.warns(S3StreamWarning, match="1 rows"):
        joined = Index.concat(build_index(tmp_path / name) for name in ("a.tar", "*.tar", ""))
    assert column(joined, "archive") == ["a.tar", None]


def test_indexes_that_disagree_on_a_shared_image_are_refused(tmp_path):
    def part(**changes):
        values = {"file": ["0.jpg", "1.jpg"], "label": ["cat", "dog"], "score": [float("nan"), 1.0]}
        return build_index(tmp_path, labels=pa.table(values | changes))

    write(tmp_path, {"0.jpg": b"x", "1.jpg": b"x"})
    first = part()
    with pytest.warns(S3StreamWarning, match="2 rows"):
        assert len(Index.concat([first, first])) == 2
    for name, values in {"label": ["cat", "owl"], "score": [float("nan"), 2.0]}.items():
        with pytest.raises(UsageError, match=mentions("1.jpg", f"'{name}'")):
            Index.concat([first, part(**{name: values})])
    write(tmp_path, {"1.jpg": b"changed"})
    with pytest.raises(UsageError, match=mentions("1.jpg", "'size'")):
        Index.concat([first, part()])


def test_rows_that_lack_a_partner_or_a_label_are_left_out_where_it_is_the_target(tmp_path):
    write(tmp_path, {"a.tar": shard(1, txt=b"words"), "loose/0.jpg": photo(5)})
    joined = Index.concat([build_index(tmp_path / "loose"), build_index(tmp_path / "a.tar")])
    assert [S3ImageDataset(joined, decoder=bytes, target=None)[row] for row in (0, 1)] == [photo(5), photo(0)]
    for target, value in (("txt", "words"), ("label", 1)):
        with pytest.warns(S3StreamWarning, match=f"1 with no {target}"):
            assert [target for _, target in S3ImageDataset(joined, target=target)] == [value]


def test_lists_of_labels_are_renumbered(tmp_path):
    def part(name, labels):
        frame = pd.DataFrame({"file": ["0.jpg"], "labels": [labels]})
        return build_index(write(tmp_path / name, {"0.jpg": b"x"}), labels=frame)

    joined = Index.concat([part("a", ["dog", "owl"]), part("b", ["cat", "owl"])])
    assert (joined.classes, column(joined, "labels")) == (["cat", "dog", "owl"], [[1, 2], [0, 2]])


def test_boxes_of_every_format_keep_their_names_and_the_first_indexs_numbers(tmp_path):
    parts = [
        build_index(write(tmp_path / "c", coco_files()) / "images", boxes=tmp_path / "c/instances.json"),
        build_index(write(tmp_path / "y", yolo_files()), boxes="labels/train/{stem}.txt"),
        build_index(write(tmp_path / "v", voc_files()) / "JPEGImages", boxes="Annotations/{stem}.xml"),
    ]
    joined = Index.concat(parts)
    assert joined.classes[:19] == parts[0].classes

    def objects(index):
        targets = [target for _, target in S3ImageDataset(index, target="objects")]
        return [(t["boxes"].tolist(), [index.classes[label] for label in t["labels"]]) for t in targets]

    assert objects(joined) == [each for part in parts for each in objects(part)]


def test_indexes_that_do_not_fit_together_are_refused(tmp_path):
    plain = build_index(write(tmp_path, yolo_files()) / "images/train")
    with pytest.raises(UsageError, match=mentions("boxes", "one label")):
        Index.concat([plain, build_index(tmp_path, boxes="labels/train/{stem}.txt")])
    with pytest.raises(UsageError, match=mentions("columns differ", "age")):
        Index.concat(
            Index.from_table(plain.table.append_column("age", [[value] * 4])) for value in (1, "old")
        )
    for wrong in ([], ["a.parquet"], plain):
        with pytest.raises(UsageError, match="a list of indexes"):
            Index.concat(wrong)


@pytest.fixture
def grown(tmp_path):
    """An index, and the index that it grows into."""
    old = build_index(write(tmp_path, {"b.tar": shard(*[0, 1] * 4), "c.tar": shard(*[0, 1] * 4)}))
    return old, build_index(write(tmp_path, {"a.tar": shard(*[2, 1] * 4)}), update=old)


def keys_of(index):
    return S3ImageDataset(index, decoder=len, target="key")


def epoch(loader):
    return [key for _, keys in loader for key in keys]


@pytest.mark.parametrize(
    "make",
    [
        lambda index, _: DataLoader(keys_of(index), 4, shuffle=True, num_workers=0, seed=3),
        lambda index, _: DataLoader(keys_of(index), 4, shuffle="blocks", num_workers=0, seed=3),
        lambda index, _: DataLoader(keys_of(index), 4, True, num_workers=0, seed=3, batch_by="label"),
        lambda index, _: DataLoader(
            keys_of(index.split([0.6, 0.4], by="key")[0]), 4, True, num_workers=0, seed=3
        ),
        lambda index, old: DataLoader(keys_of(index) + keys_of(old), 4, True, num_workers=0, seed=3),
        lambda index, _: DataLoader(
            d := keys_of(index), 4, sampler=Sampler(d, weights="balanced", seed=3), num_workers=0
        ),
    ],
    ids=["shuffled", "blocks", "groups", "split", "joined", "weighted"],
)
def test_a_state_from_between_epochs_carries_over(grown, make):
    old, new = grown
    epoch(first := make(old, old))
    resumed, expected = make(new, old), make(new, old)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    expected.set_epoch(1)
    assert resumed.epoch == 1 and epoch(resumed) == epoch(expected)


def test_a_state_carries_over_several_updates_even_if_rows_have_gone(grown, tmp_path):
    old, new = grown
    loader = DataLoader(keys_of(old), 4, True, num_workers=0)
    states = [loader.state_dict() for _ in loader]
    (tmp_path / "b.tar").unlink()
    with pytest.warns(S3StreamWarning, match="8 rows"):
        build_index(tmp_path, tmp_path / "index.bin", update=new)
    resumed = DataLoader(keys_of(Index.open(tmp_path / "index.bin")), 4, True, num_workers=0)
    with pytest.raises(UsageError, match="between epochs"):
        resumed.load_state_dict(states[1])
    resumed.load_state_dict(states[-1])
    assert (len(epoch(resumed)), resumed.epoch, len(epoch(resumed))) == (0, 1, 16)


def test_a_state_from_the_last_batch_carries_over_although_rows_were_dropped(grown):
    loader, resumed = (DataLoader(keys_of(index), 5, True, num_workers=0, drop_last=True) for index in grown)
    states = [loader.state_dict() for _ in loader]
    with pytest.raises(UsageError, match="between epochs"):
        resumed.load_state_dict(states[-2])
    resumed.load_state_dict(states[-1])
    assert (len(epoch(resumed)), resumed.epoch, len(epoch(resumed))) == (0, 1, 20)


@pytest.mark.parametrize(
    ("sharding", "options"),
    [
        ({}, {"batch_by": "label"}),
        ({}, {"batch_by": "label", "drop_last": True}),
        ({}, {"per_class": 3}),
        ({"num_replicas": 2, "rank": 1, "pad": False}, {"batch_by": "label"}),
        ({"num_replicas": 5, "rank": 4, "pad": False}, {}),
    ],
)
def test_a_state_from_the_last_batch_carries_over_with_groups_or_without_padding(grown, sharding, options):
    def make(index):
        sampler = Sampler(dataset := keys_of(index), seed=3, **sharding)
        return DataLoader(dataset, 3, sampler=sampler, num_workers=0, **options)

    loader, resumed, expected = make(grown[0]), make(grown[1]), make(grown[1])
    *within, at_last_batch = [loader.state_dict() for _ in loader]
    for state in within:
        with pytest.raises(UsageError, match="between epochs"):
            resumed.load_state_dict(state)
    resumed.load_state_dict(at_last_batch)
    resumed.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    expected.set_epoch(1)
    assert epoch(resumed) == [] and epoch(resumed) == epoch(expected)


def test_a_state_carries_over_with_torchs_sampler_but_not_to_another_index(grown, tmp_path):
    def make(index):
        dataset = keys_of(index)
        return DataLoader(dataset, 4, sampler=torch.utils.data.RandomSampler(dataset), num_workers=0)

    epoch(first := make(grown[0]))
    (resumed := make(grown[1])).load_state_dict(first.state_dict())
    assert (resumed.epoch, len(epoch(resumed))) == (1, 24)
    with pytest.raises(UsageError, match="another index"):
        make(build_index(tmp_path)).load_state_dict(first.state_dict())


def test_an_update_adds_versions_or_keeps_them(moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.meta.endpoint_url)
    moto.create_bucket(Bucket="growing")
    moto.put_bucket_versioning(Bucket="growing", VersioningConfiguration={"Status": "Enabled"})
    moto.put_object(Bucket="growing", Key="b.tar", Body=shard(1))
    versioned = build_index("s3://growing/", update=build_index("s3://growing/"), versions=True)
    moto.put_object(Bucket="growing", Key="a.tar", Body=shard(0))
    new = build_index("s3://growing/", update=versioned)
    assert rows(new, "key", "etag") == rows(build_index("s3://growing/", versions=True), "key", "etag")[::-1]
