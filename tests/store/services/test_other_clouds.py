"""What is special to Google Cloud Storage, Azure, the Hugging Face Hub and plain web servers."""

import gzip
import logging
import os
import pickle
import sys
import time
from email.utils import formatdate

import fsspec
import pyarrow as pa
import pytest
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.pipeline.transport import HttpRequest
from azure.storage.blob._shared.authentication import SharedKeyCredentialPolicy

from benchmarks.servers.slow_clouds import DATASET
from benchmarks.servers.slow_s3 import Response, StoredObject, error, tls_context
from s3stream import Cache, Index, S3ImageDataset, S3Options, build_index, errors
from s3stream.store import StoreFactory
from s3stream.store.statuses import retry_after
from tests.support import clouds
from tests.support.archives import parquet_of, photo, tar_of
from tests.support.data import AWKWARD_KEYS, cli_here, open_store
from tests.support.servers import ThreadedS3, proxy_to

HUB = f"hf://datasets/{DATASET}/train/"
FILES = {f"{'ab'[number % 2]}/{number}.jpg": b"image %d" % number for number in range(7)}
pytestmark = pytest.mark.usefixtures("isolated")
MEMBERS = {f"c/{number:02d}.jpg": bytes([number]) * 40_000 for number in range(24)}


@pytest.fixture
def google(google):
    google.put(FILES)
    return google


@pytest.fixture
def azure(azure):
    azure.put(FILES)
    return azure


@pytest.fixture
def hub(hub):
    hub.put(FILES)
    return hub


@pytest.fixture(params=["google", "azure", "hub"])
def server(request):
    return request.getfixturevalue(request.param)


def first_of(index, **options):
    with S3ImageDataset(index, decoder=bytes, **options) as dataset:
        return dataset[0][0]


def index_of(source, key, size, etag):
    columns = {"source": [source], "key": [key], "size": [size], "etag": [etag]}
    with pytest.warns(errors.S3StreamWarning, match="no class list"):
        return Index.from_table(pa.table(columns | {"label": [0], "class_name": ["a"]}))


def test_a_listing_follows_its_pages_and_skips_folder_markers(server):
    server.page_size = 2
    server.put({"a/": b"", "": b""} if server.source != HUB else {})
    server.put({"old/x.jpg": b"x"}, prefix="train-")
    assert build_index(server.source).table["key"].to_pylist() == sorted(FILES)


def test_a_listing_fails_if_a_later_page_is_missing(server):
    server.page_size = 2
    later = ("cursor", "marker", "pageToken")
    server.intercept = lambda request: Response(404) if request.query.keys() & later else None
    with pytest.raises(errors.S3StreamError, match="Cannot list"):
        build_index(server.source)


def test_a_reply_from_another_kind_of_server_is_named(server):
    server.intercept = lambda request: Response(200, b"<html>Sign in to the hotel's network</html>")
    with pytest.raises(errors.UnreachableError, match="is no listing"):
        build_index(server.source, s3=S3Options(retry_for=0))


def test_a_pickle_holds_no_credentials(server):
    with S3ImageDataset(server.source, decoder=bytes) as dataset:
        dataset[0]
        pickled = pickle.dumps(dataset)
        with pickle.loads(pickled) as copy:
            assert copy[0][0] == FILES["a/0.jpg"]
    assert not any(
        text.encode() in pickled for text in (clouds.ACCOUNT_KEY, "dummy-token", "sig=", "Signature")
    )


@pytest.mark.parametrize(
    ("source", "module", "extra"),
    [
        ("gs://data/", "google.auth", "gcs"),
        ("abfs://data@account/", "azure.identity", "azure"),
        (HUB, "huggingface_hub.utils", "hf"),
    ],
)
def test_a_missing_extra_is_named(source, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.UsageError, match=rf"pip install 's3stream\[{extra}\]'"):
        build_index(source)


@pytest.mark.parametrize(
    ("source", "problem"),
    [("gs:///a", "no bucket"), ("az://data/a", "no storage account"), ("hf://datasets/mnist", "owner/name")],
)
def test_an_incomplete_url_is_explained(source, problem):
    with pytest.raises(errors.UsageError, match=problem):
        build_index(source)


def test_a_filesystem_or_fsspecs_settings_keep_the_driver(monkeypatch):
    class Driver(type(fsspec.filesystem("memory"))):
        protocol = "gs"

        def ls(self, *_, **__):
            raise PermissionError("the driver was asked")

    with pytest.raises(errors.AccessError, match="the driver was asked"):
        build_index("gs://data/", filesystem=Driver())
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Driver)
    with pytest.raises(errors.AccessError, match="the driver was asked"):
        build_index("gs://data/")


def test_a_large_file_is_downloaded_in_parts(azure, tmp_path):
    body = bytes(range(251)) * 70_000
    azure.put({"large": body})
    with StoreFactory().file("az://data/train/large") as (store, key):
        store.download(key, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == body
    assert len({request.headers.get("range") for request in azure.requests} - {None}) == 2


def test_editing_a_google_objects_metadata_is_no_change(google, tmp_path):
    index = build_index(google.source, tmp_path / "index.parquet")
    google.objects["train/a/0.jpg"].headers["x-goog-metageneration"] = "2"
    assert build_index(google.source).table["etag"][0] != index.table["etag"][0]
    assert first_of(index) == FILES["a/0.jpg"]
    assert cli_here("check", tmp_path / "index.parquet").returncode == 0


def test_an_etag_that_gcsfs_recorded_names_its_generation(google):
    # Google's own pair of an ETag and a generation. The second ETag is what a metadata edit makes of it.
    headers = {"ETag": "COzr6/OhkJQDEAI=", "x-goog-generation": "1777369647609324"}
    google.intercept = lambda request: Response(200, b"x", headers)
    index = index_of("gcs://data/train/", "a.jpg", 1, "COzr6/OhkJQDEAE=")
    assert first_of(index) == b"x"
    headers["x-goog-generation"] = "1777369647609325"
    with pytest.raises(errors.ChangedObjectError, match="was 1777369647609324 and now is 1777369647609325"):
        first_of(index)


def test_a_gzipped_google_object_arrives_as_it_is_stored(google):
    packed = {
        "a/0.jpg": b"zero",
        "labels.csv": b"file,label\n" + "".join(f"{key},x\n" for key in FILES).encode(),
    }
    google.put(
        {k: StoredObject(gzip.compress(v), headers={"Content-Encoding": "gzip"}) for k, v in packed.items()}
    )
    assert first_of(build_index(google.source, labels="gs://data/train/labels.csv")) == b"zero"


def test_a_wrong_bucket_or_key_file_is_named(google, tmp_path):
    with pytest.raises(errors.BucketError, match="'absent' does not exist"):
        build_index("gs://absent/train")
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(tmp_path / "absent.json")
    with pytest.raises(errors.CredentialsError, match="GOOGLE_APPLICATION_CREDENTIALS names no usable file"):
        build_index(google.source)


@pytest.mark.parametrize(
    "source",
    [
        "abfs://data/train",
        "abfss://data@account.dfs.core.windows.net/train",
        "az://account.dfs.core.windows.net/data/train",
    ],
)
def test_each_form_of_an_azure_url(azure, source):
    assert first_of(build_index(source)) == FILES["a/0.jpg"]


@pytest.mark.parametrize("host", ["127.0.0.1:1", "127.0.0.1:1#.blob.core.windows.net"])
def test_a_url_cannot_send_azures_credentials_to_a_host_of_its_choice(host):
    os.environ["AZURE_STORAGE_SAS_TOKEN"] = "sig=secret"
    with pytest.raises(errors.UsageError, match=r"not one of Azure's hosts|signature"):
        build_index(f"abfs://data@{host}/train")


def test_azures_encoded_names_and_archive_tier(azure):
    index = build_index(azure.source)
    azure.objects["train/a/0.jpg"].storage_class = "Archive"
    azure.put({"a/0\uffff.jpg": b"odd"})
    with pytest.raises(errors.MissingObjectError, match="archived"):
        first_of(index)
    with pytest.warns(errors.S3StreamWarning):
        assert first_of(build_index(azure.source)) == b"odd"


def test_a_malformed_connection_string_is_not_quoted():
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = "secret"
    with pytest.raises(errors.UsageError, match="is malformed") as caught:
        build_index("az://data/train")
    assert "secret" not in str(caught.value)


def test_the_hub_is_read_at_the_commit_that_was_indexed(hub, tmp_path):
    cache = Cache(ram=0, disk="10MB", dir=tmp_path)
    index = build_index(HUB)
    assert index.table["source"][0].as_py() == f"hf://datasets/{DATASET}@{next(iter(hub.commits))}/train/"
    hub.put({"a/0.jpg": b"image X"})
    hub.clear_log()
    with S3ImageDataset(index, decoder=bytes, cache=cache) as dataset:
        assert [dataset[0][0], dataset[1][0]] == [FILES["a/0.jpg"], FILES["a/2.jpg"]]
    assert not [request for request in hub.requests if request.bucket == "api"]
    with S3ImageDataset(HUB, decoder=bytes, cache=cache) as dataset:
        assert [dataset[0][0], dataset[1][0]] == [b"image X", FILES["a/2.jpg"]]
        assert dataset.stats().disk_hits == 1


def test_partners_on_the_hub_are_pinned_with_their_images(hub):
    hub.put({f"masks/{number}.png": b"mask" for number in range(7)})
    table = build_index(HUB, pair={"mask": HUB + "masks/{stem}.png"}).table
    assert len(table) == 7 and table["mask_source"][0].as_py().startswith(table["source"][0].as_py())


def test_an_index_with_no_commit_is_checked_by_gits_ids(hub):
    # These ids are from `git hash-object`, of the text and of its Git LFS pointer.
    hub.put({"a.txt": b"hello\n", "b.jpg": b"hello\n"})
    ids = {
        "a.txt": "ce013625030ba8dba906f756967f9e9ca394464a",
        "b.jpg": "fa61e1ef71c9908c0926776a4aa3504b3a27f159",
    }
    for key, git_id in ids.items():
        assert first_of(index_of(HUB, key, 6, git_id)) == b"hello\n"
        hub.put({key: b"other\n"})
        with pytest.raises(errors.ChangedObjectError):
            first_of(index_of(HUB, key, 6, git_id))


def test_the_hubs_parquet_files_train_with_no_download(hub):
    images = [{"bytes": photo(number), "path": f"{number}.jpg"} for number in range(4)]
    table = pa.table({"image": images, "label": [0, 1, 0, 1]})
    hub.put({"train-00000.parquet": parquet_of(table, compression="none", use_dictionary=False)}, "data/")
    with S3ImageDataset(f"hf://datasets/{DATASET}/data/", decoder=bytes) as dataset:
        assert dataset[3] == (photo(3), 1)


def test_a_files_redirect_is_resolved_once_and_again_when_it_expires(hub, caplog):
    caplog.set_level(logging.DEBUG, "s3stream")
    hub.put({"shard.tar": tar_of(MEMBERS)})
    index, rows = build_index(f"{HUB}shard.tar"), range(0, 24, 2)
    with S3ImageDataset(index, decoder=bytes, s3=S3Options(retry_for=1)) as dataset:
        for round_number in (1, 2):
            hub.clear_log()
            hedges, hub.storage.signature = dataset.stats().hedges, f"secret-{round_number}"
            assert [body[0] for body, _ in dataset.__getitems__(rows)] == list(rows)
            assert 1 <= len(hub.requests) <= 1 + dataset.stats().hedges - hedges
        hub.storage.intercept = lambda request: Response(404, request.target.encode())
        with pytest.raises(errors.RefusedError, match="redirected, answered 404") as caught:
            dataset[1]
    assert all(request.headers["authorization"] == "Bearer dummy-token" for request in hub.requests)
    assert not any("authorization" in request.headers for request in hub.storage.requests)
    assert "answered 403" in caplog.text and "secret" not in caplog.text + str(caught.value)


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": "1"}])
def test_the_hubs_rate_limit_is_waited_out(hub, headers):
    index, refused_at = build_index(HUB), []

    def refuse_for_a_second(request):
        if not refused_at or time.monotonic() < refused_at[0] + 1:
            refused_at.append(time.monotonic())
            return Response(429, b"", headers)
        return None

    hub.intercept = refuse_for_a_second
    assert first_of(index) == FILES["a/0.jpg"]
    assert len(refused_at) == 1


def test_the_forms_of_a_wait():
    assert retry_after({"ratelimit": '"api";r=7;t=200'}) == retry_after({"retry-after": "soon"}) == 0
    assert 500 < retry_after({"retry-after": formatdate(time.time() + 1000, usegmt=True)}) <= 1000


def test_a_wrong_dataset_or_revision_is_named(hub):
    with pytest.raises(errors.BucketError, match=r"owner/other does not exist, or is private.*HF_TOKEN"):
        build_index("hf://datasets/owner/other")
    with pytest.raises(errors.BucketError, match="no branch, tag or commit 'refs/convert/parquet'"):
        build_index(f"hf://datasets/{DATASET}@refs/convert/parquet/train")
    assert "/refs%2Fconvert%2Fparquet?" in hub.requests[-1].target


def test_archives_and_an_index_on_a_web_server(tmp_path, s3):
    with ThreadedS3(tls_context(tmp_path / "ca.pem")) as web:
        folder = f"{web.url}/data/train/"
        web.put({f"my shard{number}.tar": tar_of(MEMBERS) for number in range(2)})
        with pytest.raises(errors.TlsError, match="REQUESTS_CA_BUNDLE"):
            build_index(f"{folder}my%20shard0.tar")
        os.environ["REQUESTS_CA_BUNDLE"] = str(tmp_path / "ca.pem")
        build_index(f"{folder}my%20shard{{0..1}}.tar", tmp_path / "index")
        web.put({"index.parquet": (tmp_path / "index").read_bytes()})
        assert first_of(f"{folder}index.parquet") == MEMBERS["c/00.jpg"]
        web.put({"my shard0.tar": tar_of(MEMBERS | {"c/00.jpg": b"x" * 40_000})})
        with pytest.raises(errors.ChangedObjectError):
            first_of(tmp_path / "index")
        for location, problem in ((s3.url, "from HTTPS to plain HTTP"), ("/again", "without end")):
            web.intercept = lambda request, location=location: Response(302, b"", {"Location": location})
            with pytest.raises(errors.RefusedError, match=problem):
                first_of(tmp_path / "index")
        with pytest.raises(errors.UsageError, match="cannot be listed"):
            build_index(folder)
    assert not s3.requests


def test_a_web_server_may_redirect_to_itself_serve_resolve_urls_and_have_percent_signs_in_keys(s3, tmp_path):
    s3.put({"resolve/a.tar": tar_of(MEMBERS), "c/a%20b.jpg": b"1", "c/a b.jpg": b"2"})
    folder, signature = f"{s3.url}/data/train/", ["first"]
    build_index("s3://data/train/c/", tmp_path / "index")
    copy = Index.open(tmp_path / "index", f"{folder}c")
    with S3ImageDataset(copy, decoder=bytes, target="key") as dataset:
        assert [dataset[0], dataset[1]] == [(b"2", "a b.jpg"), (b"1", "a%20b.jpg")]
    index = build_index(f"{folder}resolve/a.tar")
    assert first_of(index) == MEMBERS["c/00.jpg"]

    def sign(request):
        if "signature" not in request.query:
            return Response(302, b"", {"Location": f"/data/train/resolve/a.tar?signature={signature[0]}"})
        return None if request.query["signature"] == signature[0] else Response(403)

    s3.intercept = sign
    with S3ImageDataset(index, decoder=bytes) as dataset:
        assert dataset[0][0] == MEMBERS["c/00.jpg"]
        signature[0] = "second"
        assert dataset[5][0] == MEMBERS["c/05.jpg"]


def test_an_azure_key_goes_before_a_client_id_as_in_adlfs(azure, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    variables = {"ACCOUNT_NAME": "account", "ACCOUNT_KEY": clouds.ACCOUNT_KEY, "CLIENT_ID": "left-over"}
    for name, value in (variables | {"SERVICE_ENDPOINT": f"{azure.url}/account"}).items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    assert first_of(build_index(azure.source)) == FILES["a/0.jpg"]
    assert azure.requests[-1].headers["authorization"].startswith("SharedKey account:")


def test_an_azure_key_signs_each_request_as_azures_library_does_and_puts_nothing_in_the_url(azure):
    azure.page_size = 5
    azure.put(dict.fromkeys(AWKWARD_KEYS, b"x"), "train/a +é/")
    with open_store(f"{azure.source}a +é/") as store:
        refs = [store.stat(listed.key) for page in store.pages() for listed in page]
        assert {future.result() for future in store.get_many(refs)} == {b"x"}
    for request in azure.requests:
        assert request.query.keys() <= {"restype", "comp", "prefix", "marker"}
        # The library sends a range as x-ms-range, and knows the standard header by another name.
        headers = {name.replace("range", "byte_range"): value for name, value in request.headers.items()}
        theirs = HttpRequest("GET", azure.url + request.target, headers)
        SharedKeyCredentialPolicy(clouds.ACCOUNT, clouds.ACCOUNT_KEY).on_request(
            PipelineRequest(theirs, PipelineContext(None))
        )
        assert theirs.headers["Authorization"] == request.headers["authorization"]


def test_a_wrong_clock_is_corrected_by_azures_date(azure):
    tomorrow = formatdate(time.time() + 86400, usegmt=True)
    too_old = Response(403, b"", {"x-ms-error-code": "AuthenticationFailed", "Date": tomorrow})
    azure.intercept = lambda request: None if request.headers["x-ms-date"][:16] == tomorrow[:16] else too_old
    assert len(build_index(azure.source)) == len(FILES) and len(azure.requests) == 2


def test_a_customers_key_is_named(aws, google, azure):
    sse_c = "The object was stored using a form of Server Side Encryption. The correct parameters must..."
    for server, refusal in (
        (aws, error(400, "InvalidRequest", Message=sse_c)),
        (google, Response(400, b"The target object is encrypted by a customer-supplied encryption key.")),
        (azure, Response(409, b"", {"x-ms-error-code": "BlobUsesCustomerSpecifiedEncryption"})),
    ):
        server.script(refusal)
        with (
            open_store(server.source) as store,
            pytest.raises(errors.RefusedError, match="s3stream cannot send"),
        ):
            store.stat("a")


def test_all_proxy_is_obeyed_unless_another_variable_says_otherwise(server, monkeypatch):
    for name in ("http_proxy", "no_proxy"):
        monkeypatch.delenv(name)
    with proxy_to(server.port, "me:pass") as (port, asked):
        monkeypatch.setenv("ALL_PROXY", f"http://me:pass@127.0.0.1:{port}")
        with open_store(server.source) as store:
            assert any(store.pages()) and len(asked) == 1
        monkeypatch.setenv("ALL_PROXY", f"socks5://me:hunter2@127.0.0.1:{port}")
        with pytest.raises(errors.UsageError, match="Write ALL_PROXY as http://") as caught:
            build_index(server.source)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert len(build_index(server.source)) == len(FILES)
    assert len(asked) == 1 and "hunter2" not in str(caught.value)
