"""One suite of faults, for every service. Time is skipped, so that tests need not wait for timeouts."""

import contextlib
import logging
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.servers.slow_s3 import Response, error
from s3stream import S3Options, errors
from s3stream.stats import SharedCounters
from s3stream.store import ObjectRef, StoreFactory
from tests.conftest import wait_until
from tests.support.clock import SkippingClock
from tests.support.data import open_store
from tests.support.servers import ThreadedS3

BODY = bytes(range(256)) * 40


@pytest.fixture
def ref(server):
    server.put({"a": BODY})
    with open_store(server.source) as store:
        ref = store.stat("a")
    server.clear_log()
    return ref


@pytest.fixture
def store(server, ref, clock):
    """Yield a store that has answered once. It has no slot for a hedge, so counts are exact."""
    with open_store(server.source, clock, concurrency=1) as store:
        assert store.get(ref).result() == BODY
        yield store


def holder(server):
    """Return the server that sends a file's bytes."""
    return getattr(server, "storage", server)


def always(server, response):
    server.intercept = holder(server).intercept = lambda request: response


@pytest.mark.parametrize(
    "step",
    [
        *map(Response, (408, 429, 500, 503, 504)),
        Response(502, b"<html>Bad gateway"),
        {"fault": "reset"},
        {"fault": "cut"},
        {"fault": "cut", "headers": {"Content-Length": None}},
    ],
    ids=lambda step: str(getattr(step, "status", step)),
)
def test_a_transient_fault_is_retried(server, ref, store, step):
    holder(server).clear_log()
    holder(server).script(step, step)
    assert store.get(ref).result() == BODY
    assert len(holder(server).requests) == 3


@pytest.mark.parametrize("step", [{"delay": 60}, {"fault": "hang"}], ids=["silence", "a stalled body"])
def test_an_attempt_that_stalls_is_ended(server, ref, store, clock, step):
    holder(server).clear_log()
    holder(server).script(step)
    future = store.get(ref)
    wait_until(lambda: holder(server).requests)
    assert clock.advance_until(lambda: len(holder(server).requests) > 1, 60) > 4
    assert future.result() == BODY


def test_a_stalled_body_is_ended_by_the_read_timeout(s3, caplog):
    """This takes 5 s. The kernel tells when the last packet came, and its time cannot be skipped."""
    s3.put({"a": BODY})
    s3.script({"fault": "hang"})
    with caplog.at_level(logging.DEBUG, "s3stream"), open_store(concurrency=1) as store:
        assert store.get(ObjectRef("a", len(BODY), "")).result() == BODY
    assert "was silent for too long" in caplog.text


def test_an_outage_is_waited_out_for_retry_for_and_no_longer(server, ref, store, clock):
    always(server, Response(500))
    future = store.get(ref)
    assert 295 < clock.advance_until(future.done) < 330
    assert isinstance(future.exception(), errors.UnreachableError) and "retry_for" in str(future.exception())


def test_a_server_that_goes_away_and_returns_loses_nothing(server, ref, store, clock):
    holder(server).stop_listening()
    future = store.get(ref)
    clock.advance(60)
    holder(server).listen()
    clock.advance_until(future.done)
    assert future.result() == BODY


def test_a_store_that_has_never_answered_fails_within_ten_seconds(server, ref, clock):
    always(server, Response(500))
    with open_store(server.source, clock) as store:
        future = store.get(ref)
        assert clock.advance_until(future.done) < 10
    assert isinstance(future.exception(), errors.UnreachableError)


def test_a_first_download_that_breaks_off_late_is_retried(server, ref, clock, tmp_path):
    """An index is the first thing that a job reads, and on a slow link that takes a while."""
    holder(server).script({"fault": "hang"})
    with ThreadPoolExecutor(1) as thread, open_store(server.source, clock) as store:
        download = thread.submit(store.download, "a", tmp_path / "a")
        clock.advance_until(download.done)
        download.result()
    assert (tmp_path / "a").read_bytes() == BODY


def read_through_an_outage(store, ref, clock, has_waited):
    """The clock cannot wait for a server in another process, so it skips far less than `retry_for`."""
    future = store.get(ref)
    clock.advance(30)
    has_waited.set()
    clock.advance(60)
    sys.exit(future.result() != BODY)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("is_pickled", [False, True], ids=["forked", "pickled"])
def test_a_new_worker_waits_out_an_outage_if_another_has_had_an_answer(server, ref, is_pickled):
    """The parent sends no request, as under a DataLoader."""
    context = multiprocessing.get_context("fork")
    parts = StoreFactory(clock=(clock := SkippingClock())).store(server.source, SharedCounters()), clock

    def start(work):
        store, clock = pickle.loads(pickle.dumps(parts)) if is_pickled else parts
        (worker := context.Process(target=work, args=(store, clock))).start()
        return worker

    start(lambda store, _: store.get(ref).result()).join()
    always(server, Response(503))
    has_waited = context.Event()
    worker = start(lambda store, clock: read_through_an_outage(store, ref, clock, has_waited))
    assert has_waited.wait(60)
    always(server, None)
    worker.join()
    assert worker.exitcode == 0


def test_a_wait_that_the_server_asks_for_does_not_use_up_retry_for(server, ref, clock):
    with open_store(server.source, clock, concurrency=1, retry_for=20) as store:
        server.script(*[Response(429, b"", {"Retry-After": "30"})] * 3)
        future = store.get(ref)
        wait_until(lambda: server.requests)
        assert clock.advance_until(future.done) > 89
        assert future.result() == BODY and len(server.requests) == 4


def test_a_wait_of_more_than_an_hour_is_an_error_at_once(server, ref):
    server.script(Response(429, b"", {"Retry-After": "86400"}))
    with open_store(server.source) as store, pytest.raises(errors.UnreachableError, match="86,400 s"):
        store.get(ref).result(60)


def test_denied_access_is_not_retried(server, ref):
    server.script(error(403, "AccessDenied"))
    with open_store(server.source) as store, pytest.raises(errors.AccessError, match="access was denied"):
        store.get(ref).result()
    assert len(server.requests) == 1


def test_a_deleted_object_is_missing(server, ref):
    del server.objects["train/a"]
    with open_store(server.source) as store, pytest.raises(errors.MissingObjectError, match="train/a"):
        store.get(ref).result()


@pytest.mark.parametrize("body", [BODY[::-1], BODY + b"x", BODY[:5]], ids=["other", "longer", "shorter"])
@pytest.mark.parametrize("byte_range", [None, (100, 10)])
def test_a_changed_object_is_refused(server, ref, body, byte_range):
    server.put({"a": body})
    with open_store(server.source) as store, pytest.raises(errors.ChangedObjectError, match="train/a"):
        store.get(ref._replace(byte_range=byte_range)).result()


def test_a_server_that_ignores_a_range_gives_an_error_and_not_the_wrong_bytes(server, ref):
    holder(server).intercept = lambda request: request.headers.pop("range", None) and None
    with open_store(server.source) as store, pytest.raises(errors.RefusedError, match="ignored the Range"):
        store.get(ref._replace(byte_range=(3, 4))).result()


def test_a_login_page_is_not_taken_for_a_changed_object(server, ref):
    always(server, Response(200, b"<html>Sign in to the hotel's network</html>"))
    with open_store(server.source, retry_for=0) as store, pytest.raises(errors.UnreachableError):
        store.get(ref).result()


def test_a_size_is_asked_for_with_a_range(server, ref):
    holder(server).intercept = lambda request: None if "range" in request.headers else Response(400)
    with open_store(server.source) as store:
        assert store.stat("a") == ref and ref.size == len(BODY)


def test_a_throttled_store_does_not_hold_up_another(server, ref):
    """The throttled one holds all the requests and all the bytes that a process may have in flight."""
    with ThreadedS3() as throttled, contextlib.ExitStack() as stack:
        throttled.intercept = lambda request: error(503, "SlowDown", {"Retry-After": "100"})
        factory = StoreFactory(S3Options(endpoint_url=throttled.url))
        stack.enter_context(factory.opened("s3://data/")).get_many([ref._replace(size=4 << 20)] * 100)
        wait_until(lambda: throttled.requests)
        store = stack.enter_context(open_store(server.source))
        store.get(ref).result(60)
        holder(server).hold_until(lambda: holder(server).counts["most at once"] >= 40)
        futures = store.get_many([ref] * 40)
        assert all(future.result(60) == BODY for future in futures)
