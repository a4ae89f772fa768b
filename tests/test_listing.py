"""Parallel listing gives what serial listing does, and inventories give the same with no LIST."""

import bisect
import csv
import gzip
import io
import json
from urllib.parse import quote_plus

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import orc

from benchmarks.catalogue import LAYOUTS
from benchmarks.slow_s3 import Response, Stored, error
from s3stream import S3Options, S3StreamError, S3StreamWarning, build_index
from s3stream.store import ListAgain
from s3stream.store.ranges import Range, Ranges
from tests.data import AWKWARD_KEYS, SOURCE, open_store, write

NAMES = st.text(
    st.sampled_from("ab/0129.-_ +%zZ~é猫🐈\t") | st.characters(exclude_categories=["Cs"]), max_size=7
)


def simulate(keys, page, listers=32, position=None):
    """Listers that move in step. Returns the keys, the requests and the rounds."""
    position = position or (lambda after: bisect.bisect_right(keys, after))
    ranges, asked, found, requests, rounds = Ranges(listers), [(Range(), 0)], [], 0, 0
    while asked:
        answered, asked, rounds = asked, [], rounds + 1
        for span, start in answered:
            requests += 1
            part = keys[start : start + page]
            own, wanted = ranges.arrived(span, part, start + page < len(keys))
            found += part[:own]
            asked += [(each, start + page if each is span else position(each.after)) for each in wanted]
    return found, requests, rounds


@settings(max_examples=300)
@given(st.sets(NAMES, max_size=150), st.integers(1, 5))
def test_ranges_cover_any_keys_once(keys, page):
    assert sorted(simulate(sorted(keys), page)[0]) == sorted(keys)


@settings(max_examples=200)
@given(st.sets(NAMES, max_size=100), st.integers(2, 4))
def test_a_server_with_another_order_is_found_out_or_does_no_harm(keys, page):
    """As one that walks a tree of folders has: cat/ before cat-big/."""
    order = sorted(keys, key=lambda key: key.split("/"))
    try:
        found = simulate(
            order, page, position=lambda after: sum(key.split("/") <= after.split("/") for key in order)
        )[0]
    except ListAgain:
        found = simulate(order, page, listers=1)[0]
    assert sorted(found) == sorted(keys)


@pytest.mark.parametrize(
    "layout",
    [
        *LAYOUTS.values(),
        lambda n, _: f"{'a-long-shared-beginning-' * 8}{n}.png",
        lambda n, _: f"{chr(0x4E00 + n // 100 * 17)}/{n}.jpg",
    ],
)
def test_any_layout_keeps_many_listers_busy_at_little_waste(layout):
    keys = sorted(layout(n, 100_000) for n in range(100_000))
    found, requests, rounds = simulate(keys, 100)
    assert sorted(found) == keys
    assert requests < 1.35 * 1000 and rounds < 1000 / 6


@settings(max_examples=25)
@given(st.sets(NAMES, min_size=10, max_size=80), st.randoms(use_true_random=True), st.integers(2, 5))
def test_parallel_listing_equals_serial_listing_with_short_pages_and_faults(s3, keys, chance, page):
    s3.objects.clear()
    s3.put({key: key.encode() for key in keys} | {"../trainers/x": b"x"})
    s3.objects["traio"] = s3.objects["train."] = Stored(b"outside")

    def shorten(request):
        s3.page_size = chance.randint(1, page)

    s3.intercept, s3.faults = shorten, {"error": 0.01, "reset": 0.04, "cut": 0.04}
    listed = []
    for concurrency in (64, 1):
        with open_store(concurrency=concurrency) as store:
            listed.append(sorted(each for page in store.pages() for each in page))
    assert listed[0] == listed[1]
    assert {each.key for each in listed[0]} == {*keys, "../trainers/x"}


def many(s3):
    s3.put({f"c{n % 7}/{n:04d}.jpg": b"%d" % n for n in range(300)})
    s3.page_size = 10
    return build_index(SOURCE, s3=S3Options(concurrency=1)).table


def test_the_index_is_the_serial_one(s3):
    serial = many(s3)
    assert not any("start-after" in request.query for request in s3.requests)
    assert build_index(SOURCE).table.equals(serial)
    assert sum("start-after" in request.query for request in s3.requests) > 3


@pytest.mark.parametrize("server", ["ignores", "refuses"])
def test_a_server_without_start_after_gets_one_lister(s3, server):
    serial = many(s3)

    def intercept(request):
        if request.query.pop("start-after", None) and server == "refuses":
            return error(501, "NotImplemented")
        return None

    s3.intercept = intercept
    assert build_index(SOURCE).table.equals(serial)


def test_an_unordered_server_gets_one_lister(s3):
    keys = [f"c/{n * 7 % 30:02d}.jpg" for n in range(30)]

    def intercept(request):
        start = int(request.query.get("continuation-token", 0))
        rows = "".join(
            f"<Contents><Key>train/{key}</Key><Size>1</Size></Contents>" for key in keys[start : start + 10]
        )
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{start + 10}</NextContinuationToken>"
        return Response(200, f"<ListBucketResult>{rows}{more * (start < 20)}</ListBucketResult>".encode())

    s3.intercept = intercept
    assert build_index(SOURCE).table["key"].to_pylist() == sorted(keys)
    assert s3.counts["list"] == 3


def test_minio_lists_alike_in_ranges(minio):
    minio.create_bucket(Bucket="ranges")
    keys = sorted(f"{folder}/{key}" for folder in ("cat", "cat-big") for key in AWKWARD_KEYS)
    for key in keys:
        minio.put_object(Bucket="ranges", Key=f"p/{key}", Body=b"1")
    with open_store("s3://ranges/p/", endpoint_url=minio.meta.endpoint_url, region="eu-west-3") as store:
        session = store._open()
        for after in ("cat-", "cat-big/a+", "cat/1", "cat/я"):
            page = session.pool.submit(session, session.client.list_page, "p/", None, after).result()
            assert [each.key for each in page.objects] == [key for key in keys if key > after]


FIELDS = ["bucket", "key", "is_latest", "is_delete_marker", "size", "e_tag", "storage_class"]


def inventory(s3, format, fields=FIELDS):
    """Of what the server holds, in two unsorted files, with an old version and a delete marker."""
    rows = [
        ["data", key, True, False, len(each.body), each.etag, each.storage_class]
        for key, each in s3.objects.items()
    ]
    rows += [
        ["data", rows[0][1], False, False, 5, "old", "STANDARD"],
        ["data", "train/c/gone.jpg", True, True, None, None, None],
    ]
    files = {}
    for number in range(2):
        part, file = (
            [[row[FIELDS.index(name)] for name in fields] for row in rows[::-1][number::2]],
            io.BytesIO(),
        )
        if format == "CSV":
            text = io.StringIO()
            cells = [
                [
                    json.dumps(v) if isinstance(v, bool) else quote_plus(v) if isinstance(v, str) else v
                    for v in row
                ]
                for row in part
            ]
            csv.writer(text, quoting=csv.QUOTE_ALL).writerows(cells)
            file.write(gzip.compress(text.getvalue().encode()))
        else:
            write_table = pq.write_table if format == "Parquet" else orc.write_table
            write_table(pa.table(dict(zip(fields, zip(*part, strict=True), strict=True))), file)
        files[f"inventory/data/{number}.{format.lower()}"] = file.getvalue()
    manifest = {
        "sourceBucket": "data",
        "destinationBucket": "arn:aws:s3:::data",
        "fileFormat": format,
        "fileSchema": ", ".join(name.title().replace("_", "") for name in fields),
        "files": [{"key": key} for key in files],
    }
    return files | {"inventory/2026-01-01T01-00Z/manifest.json": json.dumps(manifest).encode()}


@pytest.mark.parametrize(
    ("format", "is_local"), [("CSV", False), ("Parquet", False), ("ORC", False), ("CSV", True)]
)
def test_an_inventory_gives_the_listed_index_with_no_list(s3, tmp_path, format, is_local):
    s3.put(
        {f"c/{key}": key.encode() for key in AWKWARD_KEYS}
        | {"c/cold.jpg": Stored(b"1", storage_class="GLACIER")}
    )
    s3.put({"c/other.jpg": b"1"}, prefix="train-old/")
    with pytest.warns(S3StreamWarning, match="1 archived"):
        listed = build_index(SOURCE)
    files = inventory(s3, format)
    write(tmp_path, files) if is_local else s3.put(files, prefix="")
    s3.counts.clear()
    with pytest.warns(S3StreamWarning, match="1 archived"):
        index = build_index(SOURCE, inventory=f"{tmp_path if is_local else 's3://data'}/{[*files][-1]}")
    assert index.table.equals(listed.table) and len(index) == len(AWKWARD_KEYS)
    assert not s3.counts["list"]


def test_what_is_wrong_with_an_inventory_is_named(s3, tmp_path):
    s3.put({"c/a.jpg": b"1"})
    manifest = tmp_path / "inventory/2026-01-01T01-00Z/manifest.json"
    write(tmp_path, inventory(s3, "CSV", FIELDS[:4]))
    with pytest.raises(S3StreamError, match="no Size field"):
        build_index(SOURCE, inventory=manifest)
    with pytest.raises(S3StreamError, match="is of the bucket data"):
        build_index("s3://other/train", inventory=manifest)
    write(tmp_path, inventory(s3, "CSV", FIELDS[:5]))
    with pytest.warns(S3StreamWarning, match="no ETag"):
        build_index(SOURCE, inventory=manifest)
    part = tmp_path / "inventory/data/1.csv"
    part.write_bytes(part.read_bytes()[:-12])
    with pytest.raises(S3StreamError, match=r"1\.csv is damaged"):
        build_index(SOURCE, inventory=manifest)
    with pytest.raises(S3StreamError, match="is no manifest"):
        build_index(SOURCE, inventory=part)
    part.unlink()
    with pytest.raises(S3StreamError, match=r"1\.csv does not exist"):
        build_index(SOURCE, inventory=manifest)


@pytest.mark.parametrize(
    "entry",
    [
        "<Key>p/a%26b</Key><ETag>&quot;e&quot;</ETag><Size>3</Size><StorageClass>GLACIER</StorageClass>",
        "<StorageClass>GLACIER</StorageClass><Size>3</Size><ETag>&#34;e&#34;</ETag><Key>p/a&amp;b</Key>",
        "<Key><![CDATA[p/a&b]]></Key><ETag>e</ETag><Size> 3 </Size><StorageClass>GLACIER</StorageClass>",
    ],
)
def test_a_page_reads_alike_however_it_is_spelt(s3, entry):
    other = "<Key>p/z+z</Key><ETag>f</ETag><Size>1</Size><StorageClass>STANDARD</StorageClass>"
    contents = "".join(f"<Contents>{each}</Contents>" for each in (entry, other))
    page = f"<ListBucketResult>{contents}<EncodingType>url</EncodingType></ListBucketResult>"
    s3.script(Response(200, page.encode()[:-9]), Response(200, page.encode()))
    with open_store("s3://data/p/") as store:
        assert list(store.pages()) == [[("a&b", 3, "e", True), ("z z", 1, "f", False)]]


def test_classes_of_several_pages_keep_the_listers_busy():
    _, requests, rounds = simulate([LAYOUTS["classes"](n, 50_000) for n in range(50_000)], 5)
    assert requests < 1.35 * 10_000 and rounds < 10_000 / 16
