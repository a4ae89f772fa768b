"""A parallel listing and an S3 Inventory both give the same objects as a serial listing."""

import bisect
import csv
import gzip
import io
import json
import random
from urllib.parse import quote_plus

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from benchmarks.servers.listing_server import LAYOUTS
from benchmarks.servers.slow_s3 import Response, StoredObject, error
from s3stream import S3Options, S3StreamError, S3StreamWarning, build_index
from s3stream.store import RestartListing
from s3stream.store.listing.key_ranges import KeyRangeSplitter, ListingKeyRange
from s3stream.store.listing.pages import PageQuery
from tests.support.data import AWKWARD_KEYS, SOURCE, open_store, write

# The characters at the edges of ASCII, of the surrogates and of Unicode, and some ordinary ones.
CHARACTERS = "ab/0129.-_ +%zZ~\t\x01\x7f\x80éя猫\ud7ff\ue000🐈\U0010ffff"


def random_keys(seed, at_most):
    """Return sorted keys from a few characters, so that they share prefixes."""
    generator = random.Random(seed)
    alphabet = generator.sample(CHARACTERS, generator.randint(1, 12)) + ["/"] * (seed % 2)
    count = generator.randint(0, at_most)
    return sorted({"".join(generator.choices(alphabet, k=generator.randint(0, 7))) for _ in range(count)})


def simulate(keys, page_size, listers=32, position_after=None):
    """List `keys` with listers that move in lockstep. Return the keys, and the requests and rounds needed."""
    position_after = position_after or (lambda after: bisect.bisect_right(keys, after))
    splitter, requested, found, requests, rounds = (
        KeyRangeSplitter(listers),
        [(ListingKeyRange(), 0)],
        [],
        0,
        0,
    )
    while requested:
        answered, requested = requested, []
        requests, rounds = requests + len(answered), rounds + 1
        for key_range, start in answered:
            end = start + page_size
            in_range, next_ranges = splitter.add_page(key_range, keys[start:end], end < len(keys))
            found += keys[start : start + in_range]
            for next_range in next_ranges:
                requested.append(
                    (next_range, end if next_range is key_range else position_after(next_range.after))
                )
    return found, requests, rounds


def test_the_ranges_cover_any_keys_exactly_once():
    for seed in range(40):
        keys = random_keys(seed, 100)
        assert sorted(simulate(keys, page_size=1 + seed % 5)[0]) == keys, seed


def test_a_server_with_another_order_is_detected_or_does_no_harm():
    """A server that walks a tree of folders lists cat/ before cat-big/."""
    detected = 0
    for seed in range(60):
        keys = random_keys(seed, 100)
        order = sorted(keys, key=lambda key: key.split("/"))

        def position_after(after, order=order):
            return sum(key.split("/") <= after.split("/") for key in order)

        try:
            found = simulate(order, 2 + seed % 3, position_after=position_after)[0]
        except RestartListing:
            found, detected = simulate(order, 2 + seed % 3, listers=1)[0], detected + 1
        assert sorted(found) == keys, seed
    assert detected


@pytest.mark.parametrize(
    "layout",
    [
        *LAYOUTS.values(),
        lambda n, _: f"{'a-long-shared-beginning-' * 8}{n}.png",
        lambda n, _: f"{chr(0x4E00 + n // 100 * 17)}/{n}.jpg",
    ],
)
def test_any_layout_keeps_many_listers_busy_with_few_extra_requests(layout):
    keys = sorted(layout(n, 100_000) for n in range(100_000))
    found, requests, rounds = simulate(keys, 100)
    assert sorted(found) == keys
    assert requests < 1.35 * 1000 and rounds < 1000 / 6


@pytest.mark.parametrize("seed", range(5))
def test_parallel_listing_equals_serial_listing_with_short_pages_and_faults(s3, seed):
    keys, generator = random_keys(seed, 80), random.Random(seed)
    s3.put({key: key.encode() for key in keys} | {"../trainers/x": b"x"})
    s3.objects["traio"] = s3.objects["train."] = StoredObject(b"outside")
    faults = {2: error(500, "InternalError"), 5: {"fault": "reset"}, 9: {"fault": "cut"}}

    def intercept(request):
        s3.page_size = generator.randint(1, 2 + seed)
        fault = faults.get(len(s3.requests) % 25)
        return s3.changed(request, **fault) if isinstance(fault, dict) else fault

    s3.intercept, listings = intercept, []
    for concurrency in (64, 1):
        with open_store(concurrency=concurrency) as store:
            listings.append(sorted(listed for page in store.pages() for listed in page))
    assert listings[0] == listings[1]
    assert [listed.key for listed in listings[0]] == sorted([*keys, "../trainers/x"])


def upload_and_index_serially(s3):
    s3.put({f"c{n % 7}/{n:04d}.jpg": b"%d" % n for n in range(300)})
    s3.page_size = 10
    return build_index(SOURCE, s3=S3Options(concurrency=1)).table


def test_a_parallel_listing_builds_the_same_index(s3):
    serial = upload_and_index_serially(s3)
    assert not any("start-after" in request.query for request in s3.requests)
    assert build_index(SOURCE).table.equals(serial)
    assert sum("start-after" in request.query for request in s3.requests) > 3


@pytest.mark.parametrize("server", ["ignores", "refuses"])
def test_a_server_without_start_after_gets_one_lister(s3, server):
    serial = upload_and_index_serially(s3)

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


def test_minio_lists_from_after_a_key(minio):
    minio.create_bucket(Bucket="ranges")
    keys = sorted(f"{folder}/{key}" for folder in ("cat", "cat-big") for key in AWKWARD_KEYS)
    for key in keys:
        minio.put_object(Bucket="ranges", Key=f"p/{key}", Body=b"1")
    with open_store("s3://ranges/p/", endpoint_url=minio.meta.endpoint_url, region="eu-west-3") as store:
        for after in ("cat-", "cat-big/a+", "cat/1", "cat/я"):
            page = store.list_page(PageQuery(after=after)).result()
            assert [listed.key for listed in page.objects] == [key for key in keys if key > after]


FIELDS = ["bucket", "key", "is_latest", "is_delete_marker", "size", "e_tag", "storage_class"]


def inventory(s3, format, fields=FIELDS):
    """Return the files of an inventory of the server: two unsorted parts, an old version, a delete marker."""
    rows = [
        ["data", key, True, False, len(stored.body), stored.etag, stored.storage_class]
        for key, stored in s3.objects.items()
    ]
    rows += [
        ["data", rows[0][1], False, False, 5, "old", "STANDARD"],
        ["data", "train/c/gone.jpg", True, True, None, None, None],
    ]
    files = {}
    for number in range(2):
        part = [[row[FIELDS.index(name)] for name in fields] for row in rows[::-1][number::2]]
        file = io.BytesIO()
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
def test_an_inventory_gives_the_same_index_without_a_list_request(s3, tmp_path, format, is_local):
    s3.put(
        {f"c/{key}": key.encode() for key in AWKWARD_KEYS}
        | {"c/cold.jpg": StoredObject(b"1", storage_class="GLACIER")}
    )
    s3.put({"c/other.jpg": b"1"}, prefix="train-old/")
    with pytest.warns(S3StreamWarning, match="1 archived"):
        listed = build_index(SOURCE)
    files = inventory(s3, format)
    write(tmp_path, files) if is_local else s3.put(files, prefix="")
    s3.clear_log()
    with pytest.warns(S3StreamWarning, match="1 archived"):
        index = build_index(SOURCE, inventory=f"{tmp_path if is_local else 's3://data'}/{[*files][-1]}")
    assert index.table.equals(listed.table) and len(index) == len(AWKWARD_KEYS)
    assert not s3.counts["list"]


def test_a_bad_inventory_is_refused_with_the_reason(s3, tmp_path):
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
    with pytest.raises(S3StreamError, match="is not the manifest"):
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
def test_equivalent_xml_gives_the_same_page(s3, entry):
    other = "<Key>p/z+z</Key><ETag>f</ETag><Size>1</Size><StorageClass>STANDARD</StorageClass>"
    contents = "".join(f"<Contents>{fields}</Contents>" for fields in (entry, other))
    page = f"<ListBucketResult>{contents}<EncodingType>url</EncodingType></ListBucketResult>"
    s3.script(Response(200, page.encode()[:-9]), *[Response(200, page.encode())] * 2)
    with open_store("s3://data/p/") as store:
        assert list(store.pages()) == [[("a&b", 3, "e", True), ("z z", 1, "f", False)]]


def test_classes_that_span_several_pages_keep_the_listers_busy():
    _, requests, rounds = simulate([LAYOUTS["classes"](n, 50_000) for n in range(50_000)], 5)
    assert requests < 1.35 * 10_000 and rounds < 10_000 / 16
