"""What stores share, so that many sources cost no more than one, and what they must not share."""

import contextlib
import json
import logging
import sys
import threading

import pytest

from benchmarks.servers.slow_s3 import tls_context
from s3stream import S3ImageDataset, S3Options, S3StreamError, build_index
from s3stream.stats import SharedCounters
from s3stream.store import StoreFactory
from tests.conftest import wait_until
from tests.support.data import SOURCE, numbered, open_store, python, ref, write
from tests.support.servers import ThreadedS3, proxy_to

A = ref("a", b"x")


@contextlib.contextmanager
def stores_of_one_dataset(sources, **options):
    factory, counters = StoreFactory(S3Options(**options)), SharedCounters()
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(factory.store(url, counters))) for url in sources]


def read_at_once(server, store, count):
    """Read `count` objects, each over a connection of its own."""
    server.put(files := numbered(count))
    server.hold_until_in_flight(count)
    assert not any(future.exception() for future in store.get_many([ref(*item) for item in files.items()]))


def test_datasets_share_their_connections_until_the_last_is_closed(s3):
    s3.put(numbered(4))
    index = build_index(SOURCE, include="*")
    s3.clear_log()
    s3.hold_until_in_flight(4)
    datasets = [S3ImageDataset(index, decoder=int, s3=S3Options(concurrency=4)) for _ in range(6)]
    for dataset in datasets:
        assert [number for number, _ in dataset.__getitems__(range(4))] == [0, 1, 2, 3]
    for dataset in datasets[1:]:
        dataset.close()
    assert datasets[0][1][0] == 1
    assert s3.counts["connections"] <= 4 + sum(dataset.stats().hedges for dataset in datasets)
    datasets[0].close()
    wait_until(lambda: not s3.connections)


def test_the_sources_of_a_dataset_read_the_credentials_once(s3, tmp_path, monkeypatch):
    keys = json.dumps({"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "secret"})
    (tmp_path / "keys.py").write_text(f"open({str(tmp_path / 'calls')!r}, 'a').write('.'); print({keys!r})")
    (tmp_path / "config").write_text(f"[profile p]\ncredential_process = {sys.executable} {tmp_path}/keys.py")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    s3.put({f"{n}/a": b"x" for n in range(20)})
    with stores_of_one_dataset([f"{SOURCE}{n}/" for n in range(20)], profile="p", concurrency=1) as stores:
        assert {store.get(A).result() for store in stores} == {b"x"}
    assert (tmp_path / "calls").read_text() == "." and s3.counts["connections"] == 1


def test_closing_one_source_leaves_the_requests_of_another_running(s3):
    s3.put({"a": b"x"})
    with stores_of_one_dataset([SOURCE, SOURCE]) as (closed, other):
        closed.get(A).result()
        s3.is_holding = lambda: True
        pending = other.get(A)
        closed.close()
        s3.is_holding = lambda: False
        assert pending.result() == b"x"


def test_the_sdk_finds_an_endpoint_once_unless_the_configuration_changes(s3, tmp_path, monkeypatch, caplog):
    def region():
        with open_store() as store:
            return store.service.region

    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "config").write_text("[default]\nregion = eu-west-1")
    with caplog.at_level(logging.DEBUG, "botocore"):
        assert region() == "eu-west-1" and caplog.records
        caplog.clear()
        assert region() == "eu-west-1" and not caplog.records
    (tmp_path / "config").write_text("[default]\nregion = eu-west-2")
    assert region() == "eu-west-2"
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    assert region() == "eu-west-3"


def test_stores_that_share_a_connection_keep_their_own_credentials(s3, tmp_path, monkeypatch):
    profiles = (
        f"[{name}]\naws_access_key_id = {name}\naws_secret_access_key = s\n" for name in ("ann", "bob")
    )
    (tmp_path / "credentials").write_text("".join(profiles))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    s3.put({"a": b"x"})
    with (
        open_store(profile="ann") as ann,
        open_store(profile="bob") as bob,
        open_store(anonymous=True) as nobody,
    ):
        for store in (ann, bob, nobody, ann):
            store.timed_get(A).result()
    signers = [request.headers.get("authorization", "").partition("=")[2][:3] for request in s3.requests]
    assert signers == ["ann", "bob", "", "ann"] and s3.counts["connections"] == 1


def test_a_store_that_trusts_other_certificates_gets_no_open_connection(tmp_path, monkeypatch):
    tls_context(tmp_path / "other.pem")
    with ThreadedS3(tls=tls_context(tmp_path / "ca.pem")) as server:
        server.put({"a": b"x"})
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        with open_store(endpoint_url=server.url) as trusting:
            assert trusting.get(A).result() == b"x"
            monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "other.pem"))
            with (
                open_store(endpoint_url=server.url) as other,
                pytest.raises(S3StreamError, match="certificate"),
            ):
                other.get(A).result()


def test_a_store_with_another_proxy_or_login_gets_no_open_connection(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ThreadedS3(tls=tls_context(tmp_path / "ca.pem")))
        port, asked = stack.enter_context(proxy_to(server.port, "me:right"))
        server.put({"a": b"x"})

        def read():
            return stack.enter_context(open_store(endpoint_url=server.url)).timed_get(A).result()

        read()
        monkeypatch.setenv("HTTPS_PROXY", f"me:right@127.0.0.1:{port}")
        read()
        assert len(asked) == 1
        monkeypatch.setenv("HTTPS_PROXY", f"me:wrong@127.0.0.1:{port}")
        with pytest.raises(S3StreamError, match="407"):
            read()


def test_idle_connections_are_bounded_over_all_endpoints_and_closed_in_the_end(clock):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(ThreadedS3()) for _ in range(5)]
        for server in servers:
            read_at_once(
                server,
                stack.enter_context(open_store(clock=clock, endpoint_url=server.url, concurrency=63)),
                63,
            )
        wait_until(lambda: sum(len(server.connections) for server in servers) <= 192)
        assert sum(len(server.connections) for server in servers) >= 63
        clock.advance(16)
        wait_until(lambda: not any(server.connections for server in servers))


def test_sources_that_are_read_through_fsspec_share_their_threads(tmp_path):
    write(tmp_path, {f"{n}/a": b"x" for n in range(30)})
    before = set(threading.enumerate())
    with stores_of_one_dataset([f"{tmp_path}/{n}/" for n in range(30)]) as stores:
        assert {store.get(A._replace(etag="")).result() for store in stores} == {b"x"}
        assert len(set(threading.enumerate()) - before) < 15


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on open files")
def test_running_out_of_open_files_is_an_error_that_names_the_limit(s3):
    s3.put({"a": b"x"})
    s3.script({"close": True, "headers": {"Connection": "close"}})
    program = """
import contextlib, resource
from tests.support.data import open_store, ref
with open_store(concurrency=1) as store:
    store.get(ref("a", b"x")).result()
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    print(store.get(ref("a", b"x")).exception(60))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
"""
    assert "ulimit -n" in python(program)
