"""Memory under faults, stopped processes and slow links."""

import contextlib
import gc
import re
import socket
import sys
import threading
import time
import tracemalloc

import pytest
from fsspec.implementations.local import LocalFileSystem

from benchmarks.servers.slow_s3 import error, tls_context
from s3stream import S3Options
from s3stream.store import ObjectRef, StoreFactory
from tests.conftest import wait_until
from tests.support.data import open_store, ref
from tests.support.servers import ThreadedS3, tcp_server

SIZE = 1 << 20


@pytest.fixture
def held_bytes():
    """Turn the garbage collector off, and yield a function that returns the client's memory in use."""

    def measure():
        traces = tracemalloc.take_snapshot().statistics("filename")
        return sum(trace.size for trace in traces if not re.search("asyncio|slow_s3", str(trace)))

    gc.disable()
    tracemalloc.start()
    yield measure
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize(
    "changes",
    [
        {"fault": "cut"},
        {"fault": "cut", "headers": {"Content-Length": None}},
        {"fault": "flip"},
        {"body": b"x" * 2 * SIZE, "headers": {"Content-Length": None}},
        {
            "body": b"fffff\r\n" + b"x" * SIZE * 2,
            "headers": {"Content-Length": None, "Transfer-Encoding": "chunked"},
        },
        {"status": 500},
    ],
    ids=["cut", "cut without a length", "damaged", "too long", "broken framing", "long error"],
)
def test_the_bodies_of_failed_attempts_are_freed_at_once(s3, changes, held_bytes):
    s3.put({"a": (body := b"x" * SIZE)})
    held = []

    def intercept(request):
        held.append(held_bytes())
        return s3.changed(request, **changes) if len(held) < 6 else None

    s3.intercept = intercept
    with open_store(concurrency=1, verify_md5=True) as store:
        assert store.get(ref("a", body)).result() == body
    assert len(held) == 6 and held[-1] - held[0] < SIZE / 2


@pytest.mark.parametrize("fault", ["cut", "flip"])
def test_a_request_that_has_failed_for_good_holds_no_body(s3, fault, held_bytes):
    s3.put({"a": (body := b"x" * SIZE), "small": b"x"})

    def fail_requests(count):
        s3.faults = {fault: 1}
        futures = store.get_many([ref("a", body)] * count)
        assert all(future.exception() for future in futures)
        # A future fails inside a callback that still holds the body. This answer comes after it has returned.
        s3.faults = {}
        assert store.get(ref("small", b"x")).result() == b"x"
        return futures

    with open_store(concurrency=1, retry_for=0, verify_md5=True) as store:
        fail_requests(1)
        before = held_bytes()
        futures = fail_requests(6)
        assert held_bytes() - before < SIZE and len(futures) == 6


def test_short_reads_through_fsspec_are_freed_at_once(tmp_path, held_bytes):
    held = []

    class CuttingFileSystem(LocalFileSystem):
        def cat_file(self, path):
            held.append(held_bytes())
            return super().cat_file(path)[: SIZE - (len(held) < 6)]

    (tmp_path / "a").write_bytes(b"x" * SIZE)
    with StoreFactory(S3Options(), CuttingFileSystem()).opened(f"{tmp_path}/") as store:
        assert len(store.get(ObjectRef("a", SIZE, "")).result()) == SIZE
    assert len(held) == 6 and held[-1] - held[0] < 2.5 * SIZE


def test_the_time_for_which_a_process_is_stopped_counts_for_no_timeout(tmp_path, monkeypatch, clock):
    """One request has failed before, one is the first to its server, and one is still connecting."""
    context, has_woken, handshakes = tls_context(tmp_path / "ca.pem"), threading.Event(), []
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))

    def shake_hands_late(client):
        handshakes.append(client)
        has_woken.wait(60)
        with context.wrap_socket(client.dup(), server_side=True) as tls:
            tls.recv(65536)
            tls.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx")

    with contextlib.ExitStack() as stack:
        failing, new = stack.enter_context(ThreadedS3()), stack.enter_context(ThreadedS3())
        port = stack.enter_context(tcp_server(shake_hands_late))
        failing.put({"a": b"x"})
        new.put({"a": b"x"})
        failing.script(None, error(500, "InternalError"), error(500, "InternalError"))
        failing.hold_until(lambda: len(failing.requests) < 3 or has_woken.is_set())
        new.hold_until(has_woken.is_set)
        urls = failing.url, new.url, f"https://127.0.0.1:{port}"
        stores = [stack.enter_context(open_store(clock=clock, endpoint_url=url, retry_for=7)) for url in urls]
        stores[0].timed_get(ref("a", b"x")).result()
        futures = [store.timed_get(ref("a", b"x")) for store in stores]
        wait_until(lambda: len(failing.requests) == 3 and new.requests and handshakes)
        clock.stop_for(3600)
        has_woken.set()
        assert [future.result().body for future in futures] == [b"x"] * 3
    assert (len(failing.requests), len(new.requests), len(handshakes)) == (4, 1, 1)


@contextlib.contextmanager
def dripping_server(clock, size):
    """Yield a server's URL, its requests, and a function that lets seconds pass in which bytes trickle."""
    transfers = []

    def handle(client):
        while request := client.recv(65536):
            client.sendall(b"HTTP/1.1 200 OK\r\nETag: x\r\nContent-Length: %d\r\n\r\n" % size)
            transfers.append((request.split()[1].rpartition(b"/")[2].decode(), client))

    def drip(seconds, bytes_a_second):
        for _ in range(seconds):
            for key, client in transfers:
                with contextlib.suppress(OSError):
                    client.sendall(b"x" * bytes_a_second[key])
            clock.advance(1)

    with tcp_server(handle) as port:
        yield f"http://127.0.0.1:{port}", transfers, drip


def test_a_slow_transfer_is_never_cut_unless_it_has_all_but_stopped(clock):
    with (
        dripping_server(clock, 50_000) as (url, transfers, drip),
        open_store(clock=clock, endpoint_url=url) as store,
    ):
        slow, stuck = (store.timed_get(ObjectRef(key, 50_000, "")) for key in ("slow", "stuck"))
        wait_until(lambda: len(transfers) == 2)
        speeds = {"slow": 1000, "stuck": 1}
        drip(30, speeds)
        wait_until(lambda: len(transfers) == 3)  # The clock does not wait for this server to accept a retry.
        drip(20, speeds)
        assert len(slow.result(60).body) == 50_000 and not stuck.done()
    assert sorted(key for key, _ in transfers) == ["slow", "stuck", "stuck"]


def test_a_hedge_that_is_under_way_goes_on_when_the_first_attempt_breaks():
    requests, hedge_has_begun = [], threading.Event()

    def handle(client):
        requests.append(client.recv(65536))
        number = len(requests)
        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nx")
        if number == 1:
            hedge_has_begun.wait(60)
            time.sleep(0.3)
            return
        hedge_has_begun.set()
        time.sleep(1)
        client.sendall(b"x")

    with tcp_server(handle) as port, open_store(endpoint_url=f"http://127.0.0.1:{port}") as store:
        assert store.get(ObjectRef("a", 2, "")).result(60) == b"xx"
    assert len(requests) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says when the last packet arrived")
def test_a_tls_record_that_arrives_slowly_is_not_taken_for_silence(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with ThreadedS3(tls=tls_context(tmp_path / "ca.pem")) as server:
        server.put({"first": b"x", "a": (body := b"x" * 14_000)})

        def slow_link(client):
            def upload():
                with contextlib.suppress(OSError):
                    while data := client.recv(65536):
                        origin.sendall(data)

            with socket.create_connection(("127.0.0.1", server.port)) as origin:
                threading.Thread(target=upload, daemon=True).start()
                while data := origin.recv(1000):
                    time.sleep(0.45 if len(server.requests) > 1 else 0)
                    client.sendall(data)

        with tcp_server(slow_link) as port, open_store(endpoint_url=f"https://127.0.0.1:{port}") as store:
            # A first request has only 7 s in all, which the slow one would nearly use up.
            store.get(ref("first", b"x")).result(60)
            assert store.timed_get(ref("a", body)).result(60).body == body
    assert len(server.requests) == 2


def test_slow_transfers_lower_the_concurrency(clock):
    with (
        dripping_server(clock, 8) as (url, transfers, drip),
        open_store(clock=clock, endpoint_url=url, concurrency=24) as store,
    ):
        futures = [store.timed_get(ObjectRef("a", 8, "")) for _ in range(48)]
        wait_until(lambda: len(transfers) == 24)
        drip(7, {"a": 1})
        for _, client in transfers[:24]:
            client.sendall(b"x")
        assert not any(future.exception() for future in futures[:24])
        wait_until(lambda: len(transfers) >= 28)
        time.sleep(0.1)  # Any further requests would have been sent by now.
        assert len(transfers) < 24 + 16


def test_refusals_lower_the_concurrency(s3):
    """The first 16 objects are refused once. The others are never answered, so they show the new limit."""
    keys = [f"{number:02}" for number in range(48)]
    s3.put(dict.fromkeys(keys, b"x"))
    later = set()

    def intercept(request):
        if request.key >= "train/16":
            later.add(request.key)
            return s3.changed(request, delay=60)
        return error(503, "SlowDown") if s3.gets(request.key) == 1 else None

    s3.intercept = intercept
    with open_store(concurrency=16) as store:
        futures = store.get_many([ref(key, b"x") for key in keys])
        assert [future.result(60) for future in futures[:16]] == [b"x"] * 16
        wait_until(lambda: later)
        time.sleep(0.1)  # Any further requests would have been sent by now.
        assert len(later) <= 8


def test_the_concurrency_returns_while_requests_are_refused_at_random(s3):
    """The server refuses every other request, so backing off alone would soon leave one in flight."""
    s3.put({"a": b"x"})
    has_returned = threading.Event()

    def intercept(request):
        # Trials start at wall-clock times, so the concurrency may return before it is ever seen to be low.
        if len(s3.requests) > 200 and len(s3.unanswered) > 24:
            has_returned.set()
        response = error(503, "SlowDown") if len(s3.requests) % 2 else s3.answer(request)
        response.delay = 0.05
        return response

    s3.intercept = intercept
    with open_store(concurrency=62) as store:
        store.get_many([ref("a", b"x")] * 3000)
        assert has_returned.wait(60)
