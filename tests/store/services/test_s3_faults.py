"""How the S3 store handles the faults of a long run. Every test uses a real server on loopback."""

import gzip
import hashlib
import sys
import threading
import time
from concurrent import futures
from email.utils import formatdate

import pytest
from torch.utils.data import DataLoader

from benchmarks.servers.slow_s3 import Response, StoredObject, error
from s3stream import S3ImageDataset, S3Options, S3StreamError, build_index
from s3stream.errors import AccessError, BadSampleError, ChangedObjectError, UnreachableError
from s3stream.store import ObjectRef
from s3stream.store.loop.clock import SYSTEM_CLOCK
from s3stream.store.loop.event_loop import acquire_loop_thread
from tests.conftest import wait_until
from tests.support.data import SOURCE, dataset_of, numbered, open_store, ref
from tests.support.servers import tcp_server

BODY = bytes(range(256)) * 40


def put_and_get(s3, stored=BODY, **options):
    """Store one object and read it. A concurrency of 1 leaves no slot for a hedge, so counts are exact."""
    s3.put({"a": stored})
    stored = s3.objects["train/a"]
    with open_store(concurrency=1, **options) as store:
        return store.get(ObjectRef("a", len(stored.body), stored.etag)).result()


def refs_of(files):
    return [ref(key, body) for key, body in files.items()]


@pytest.mark.parametrize(
    "step", [error(400, "RequestTimeout"), error(400, "KMS.ThrottlingException"), Response(404)]
)
def test_an_error_that_is_transient_despite_its_status_is_retried(s3, step):
    s3.script(step, step)
    assert put_and_get(s3) == BODY
    assert len(s3.requests) == 3


@pytest.mark.parametrize("step", [{"delay": 60}, {"fault": "hang"}])
def test_a_slow_request_is_hedged_and_the_loser_is_cancelled(s3, step):
    dataset = dataset_of(s3, numbered(2), decoder=bytes)
    dataset[0]
    s3.script(step)
    assert dataset[1][0] == b"%020d" % 1
    assert (dataset.stats().hedges, dataset.stats().retries) == (1, 0)
    wait_until(lambda: not s3.unanswered)


def test_a_hedge_that_fails_is_ignored_and_gives_its_slot_back(s3):
    s3.put(files := numbered(3))
    first, second, third = refs_of(files)
    with open_store(concurrency=2) as store:
        store.get(first).result()
        s3.script({"delay": 60}, error(403, "AccessDenied"))
        slow = store.get(second)
        wait_until(lambda: s3.gets(f"train/{second.key}") == 2)
        assert store.get(third).result() == files[third.key]
        assert not slow.done()


def test_cancelled_requests_stop_and_give_their_slots_back(s3):
    s3.put(files := numbered(4))
    s3.script({"delay": 60})
    with open_store(concurrency=1) as store:
        sent, queued, kept, _ = store.get_many(refs_of(files))
        wait_until(lambda: s3.requests)
        with pytest.raises(futures.TimeoutError):
            sent.result(timeout=0)
        called = []
        sent.add_done_callback(called.append)
        assert queued.cancel() and sent.cancel() and sent.cancelled() and called == [sent]
        assert kept.result() == files["c/00002.bin"] and not kept.cancel() and kept.exception() is None
        with pytest.raises(futures.CancelledError):
            sent.result()
    assert s3.gets("train/c/00001.bin") == 0


def test_closing_the_store_fails_its_requests(s3):
    s3.put(files := numbered(3))
    s3.intercept = lambda request: s3.changed(request, delay=60)
    with open_store(concurrency=1) as store:
        pending = store.get_many(refs_of(files))
        wait_until(lambda: s3.requests)
    assert all("the dataset was closed" in str(future.exception(20)) for future in pending)
    wait_until(lambda: not s3.connections)


def test_a_timed_get_reports_the_attempt_that_succeeded(s3):
    s3.put({"a": BODY})
    s3.script(error(500, "InternalError"), {"delay": 0.05})
    with open_store() as store:
        body, first_byte, whole = store.timed_get(ref("a", BODY)).result()
    assert body == BODY and 0.04 < first_byte <= whole


def test_connections_are_reused_and_reopened_when_s3_closes_them(s3):
    dataset = dataset_of(s3, numbered(30), decoder=bytes, s3=S3Options(retry_for=0, concurrency=1))
    s3.intercept = lambda request: s3.changed(request, close=len(s3.requests) % 10 == 0)
    assert [body for body, _ in dataset] == list(numbered(30).values())
    assert s3.counts["connections"] == 3


def test_concurrency_bounds_the_whole_process(s3):
    options = S3Options(concurrency=5)
    both = dataset_of(s3, numbered(40), decoder=bytes, s3=options) + S3ImageDataset(
        build_index(SOURCE, include="*"), decoder=bytes, s3=options
    )
    s3.intercept = lambda request: s3.changed(request, delay=0.03)
    s3.hold_until_in_flight_and_linger(5)
    both.__getitems__(range(0, 80, 2))
    assert s3.counts["most at once"] == 5


def test_replacing_bad_samples_hides_no_outage(s3):
    dataset = dataset_of(s3, numbered(2), decoder=bytes, on_error="replace", s3=S3Options(retry_for=0.2))
    dataset[0]
    s3.intercept = lambda request: error(500, "InternalError")
    with pytest.raises(UnreachableError, match=r"c/00001.bin.*500 InternalError \(\d+ attempts.*retry_for"):
        dataset[1]


@pytest.mark.parametrize("status", [301, 307, 400])
def test_a_wrong_region_is_corrected_and_remembered(s3, status):
    dataset = dataset_of(s3, numbered(3), decoder=bytes, s3=S3Options(concurrency=1))
    moved = error(status, "PermanentRedirect", {"x-amz-bucket-region": "eu-north-1"})
    s3.intercept = lambda request: None if "/eu-north-1/s3/" in request.headers["authorization"] else moved
    assert len(list(dataset)) == 3
    assert len(s3.requests) == 4
    assert len(list(DataLoader(dataset, batch_size=3, num_workers=1))) == 1
    assert len(s3.requests) == 7


def test_a_wrong_clock_is_corrected_by_the_servers_date(s3):
    tomorrow = time.time() + 86400
    stamp = time.strftime("%Y%m%d", time.gmtime(tomorrow))
    skewed = error(403, "RequestTimeTooSkewed", {"Date": formatdate(tomorrow, usegmt=True)})
    s3.intercept = lambda request: None if request.headers["x-amz-date"] >= stamp else skewed
    assert put_and_get(s3) == BODY
    assert len(s3.requests) == 2


def test_a_request_is_signed_when_it_gets_its_slot(s3):
    dataset = dataset_of(s3, numbered(2), decoder=bytes, s3=S3Options(concurrency=1))
    s3.script({"delay": 1.1})
    dataset.__getitems__([0, 1])
    first, second = (request.headers["x-amz-date"] for request in s3.requests)
    assert first < second


def test_anonymous_and_request_payer_set_the_right_headers(s3):
    put_and_get(s3, anonymous=True)
    put_and_get(s3, request_payer=True)
    unsigned, paying = (request.headers for request in s3.requests)
    assert "authorization" not in unsigned and "x-amz-request-payer" not in unsigned
    assert paying["x-amz-request-payer"] == "requester" and "x-amz-request-payer" in paying["authorization"]


def test_verify_md5_retries_a_flipped_byte(s3):
    s3.script({"fault": "flip"}, {"fault": "flip"})
    assert put_and_get(s3) != BODY
    assert put_and_get(s3, verify_md5=True) == BODY


@pytest.mark.parametrize(
    "stored",
    [
        StoredObject(BODY, "0" * 32 + "-2"),
        StoredObject(BODY, "0" * 32, {"x-amz-server-side-encryption": "aws:kms"}),
        StoredObject(BODY, "0" * 32, {"x-amz-server-side-encryption": "aws:kms:dsse"}),
        StoredObject(BODY, "0" * 32, {"x-amz-server-side-encryption-customer-algorithm": "AES256"}),
    ],
)
def test_verify_md5_skips_etags_that_are_not_md5s(s3, stored):
    assert put_and_get(s3, stored, verify_md5=True, retry_for=0) == BODY


def test_verify_md5_gives_up_on_an_object_that_is_always_wrong(s3):
    with pytest.raises(S3StreamError, match="MD5 does not match"):
        put_and_get(
            s3,
            StoredObject(BODY, "0" * 32, {"x-amz-server-side-encryption": "AES256"}),
            verify_md5=True,
            retry_for=0.2,
        )


@pytest.mark.parametrize(
    "compressed", [gzip.compress(BODY), gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), BODY]
)
def test_gzip_encoding_is_decompressed_after_the_checks(s3, compressed):
    assert (
        put_and_get(s3, StoredObject(compressed, headers={"Content-Encoding": "gzip"}), verify_md5=True)
        == BODY
    )


def test_a_gz_file_without_that_header_stays_compressed(s3):
    compressed = gzip.compress(BODY)
    assert put_and_get(s3, compressed) == compressed


def test_broken_gzip_is_a_bad_sample(s3):
    with pytest.raises(BadSampleError, match="gzip"):
        put_and_get(s3, StoredObject(gzip.compress(BODY)[:-20], headers={"Content-Encoding": "gzip"}))


@pytest.mark.parametrize(("now", "difference"), [(BODY[::-1], "ETag"), (BODY + b"x", "10,241")])
def test_a_changed_object_is_refused(s3, now, difference):
    s3.put({"a": now})
    with open_store() as store, pytest.raises(ChangedObjectError, match=f"train/a.*{difference}.*index"):
        store.get(ref("a", BODY)).result()
    assert len(s3.requests) == 1


def test_a_403_names_both_causes(s3):
    s3.script(error(403, "AccessDenied"))
    with pytest.raises(AccessError, match=r"denied.*no longer exists.*s3:GetObject"):
        put_and_get(s3)


def test_objects_over_the_size_limit_are_refused_without_a_request(s3):
    with open_store() as store:
        errors = [future.exception() for future in store.get_many([ObjectRef("a", 2**30 + 1, "")] * 2)]
    assert all(isinstance(error, BadSampleError) and "limit is 1 GiB" in str(error) for error in errors)
    assert not s3.requests


ETAG = f'ETag: "{hashlib.md5(b"hello").hexdigest()}"\r\n'.encode()


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 200 OK\r\n" + ETAG + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n" + ETAG + b"\r\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n" + ETAG + b"content-length: 5\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\n" + ETAG.replace(b' "', b' W/"') + b"Content-Length: 5\r\n\r\nhello",
    ],
)
def test_every_framing_of_a_reply_is_read_even_byte_by_byte(reply):
    def handle(client):
        client.recv(65536)
        for byte in reply:
            client.sendall(bytes([byte]))
            time.sleep(0.0005)

    with tcp_server(handle) as port, open_store(endpoint_url=f"http://127.0.0.1:{port}") as store:
        assert store.get(ref("a", b"hello")).result() == b"hello"


def test_a_surplus_reply_is_never_taken_for_the_next_object():
    def handle(client):
        while request := client.recv(65536):
            body = b"aaaaa" if b"/a " in request else b"bbbbb"
            client.sendall(2 * (b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n" + body))

    with tcp_server(handle) as port, open_store(endpoint_url=f"http://127.0.0.1:{port}") as store:
        assert [store.get(ObjectRef(key, 5, "")).result() for key in "aba"] == [b"aaaaa", b"bbbbb", b"aaaaa"]


def listed_keys():
    with open_store() as store:
        return [listed.key for page in store.pages() for listed in page]


def listing_response(contents):
    return Response(200, f"<ListBucketResult>{contents}</ListBucketResult>".encode())


def test_listing_follows_the_token_through_short_empty_and_broken_pages(s3):
    s3.put(numbered(7))
    s3.page_size = 2
    token = b"train/c/00001.bin".hex()
    empty = listing_response(
        f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}00</NextContinuationToken>"
    )
    s3.script(None, empty, Response(200, b"<ListBucketResult><Contents><Key>tr"), {"fault": "cut"})
    assert listed_keys() == list(numbered(7))


def test_keys_are_decoded_only_where_the_server_encoded_them(s3):
    s3.script(listing_response("<Contents><Key>train/a+b%20.jpg</Key><Size>1</Size></Contents>"))
    assert listed_keys() == ["a+b%20.jpg"]


@pytest.mark.parametrize("token", ["", "<NextContinuationToken>same</NextContinuationToken>"])
def test_a_listing_that_cannot_reach_its_end_is_an_error(s3, token):
    s3.intercept = lambda request: listing_response(f"<IsTruncated>true</IsTruncated>{token}")
    with pytest.raises(UnreachableError, match="ListObjectsV2"):
        listed_keys()


def test_when_the_event_loop_dies_requests_get_its_error_and_the_next_read_works(s3):
    class IdleUser:
        async def shut_down(self, reason):
            pass

    s3.put({"a": BODY})
    s3.script({"delay": 60})
    with open_store(concurrency=1) as store:
        waiting = store.get(ref("a", BODY))
        wait_until(lambda: s3.requests)
        acquire_loop_thread(IdleUser(), SYSTEM_CLOCK).call(sys.exit, "on purpose")
        with pytest.raises(S3StreamError, match="thread died of SystemExit"):
            waiting.result(timeout=20)
        assert store.get(ref("a", BODY)).result() == BODY
    wait_until(lambda: sum(thread.name == "s3stream" for thread in threading.enumerate()) <= 1)
