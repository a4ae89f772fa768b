"""TLS, proxies and DNS."""

import socket
import ssl
import traceback

import pytest
import trustme

from s3stream import S3ImageDataset, S3Options, S3StreamError, build_index
from tests.data import SOURCE, numbered, python
from tests.servers import ThreadedS3, proxy_to


@pytest.fixture
def secure(tmp_path, monkeypatch):
    """An HTTPS server whose private CA is in AWS_CA_BUNDLE."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with ThreadedS3(tls=context) as server:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def reads_everything(server, **options):
    files = numbered(8, size=700_000)
    server.put(files)
    with S3ImageDataset(build_index(SOURCE, include="*"), decoder=bytes, s3=S3Options(**options)) as dataset:
        return [body for body, _ in dataset.__getitems__(range(8))] == list(files.values())


def test_a_private_ca_is_trusted_only_when_named(secure, monkeypatch):
    secure.script(None, {"fault": "cut"}, {"fault": "reset"})
    assert reads_everything(secure)
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(S3StreamError, match=r"certificate.*AWS_CA_BUNDLE"):
        build_index(SOURCE)
    monkeypatch.setenv("AWS_CA_BUNDLE", "nowhere.pem")
    with pytest.raises(S3StreamError, match=r"nowhere.pem cannot be read"):
        build_index(SOURCE)


def test_the_certificate_must_name_the_host(secure):
    with pytest.raises(S3StreamError, match=r"certificate.*localhost"):
        build_index(SOURCE, s3=S3Options(endpoint_url=f"https://localhost:{secure.port}"))


def test_https_goes_through_the_proxy_unless_no_proxy_says_otherwise(secure, monkeypatch):
    with proxy_to(secure.port, "me:p@ss") as (port, asked):
        monkeypatch.setenv("HTTPS_PROXY", f"me:p%40ss@127.0.0.1:{port}")
        assert reads_everything(secure)
        assert set(asked) == {f"CONNECT 127.0.0.1:{secure.port}"}
        assert not any("proxy-authorization" in request.headers for request in secure.requests)
        asked.clear()
        monkeypatch.setenv("NO_PROXY", "example.org,127.0.0.1")
        assert reads_everything(secure)
        assert not asked


def test_http_goes_through_the_proxy(s3, monkeypatch):
    s3.put({"a.jpg": b"x"})
    with proxy_to(s3.port, "me:pass") as (port, asked):
        monkeypatch.setenv("HTTP_PROXY", f"http://me:pass@127.0.0.1:{port}")
        assert len(build_index(SOURCE)) == 1
    assert asked[0].startswith(f"GET {s3.url}/data?")


@pytest.mark.parametrize(("address", "cause"), [("127.0.0.1:{}", "status 407"), ("127.0.0.1:x", "not a URL")])
def test_a_proxys_error_does_not_show_its_password(secure, monkeypatch, address, cause):
    with proxy_to(secure.port, "me:right") as (port, _):
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@{address.format(port)}")
        with pytest.raises(S3StreamError, match=f"{cause}.*HTTPS_PROXY") as caught:
            build_index(SOURCE)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_connections_spread_over_the_addresses_that_answer():
    try:
        socket.create_server(("127.0.0.2", 0)).close()
    except OSError:
        pytest.skip("this system has one loopback address")
    program = """
import socket, sys
from s3stream import S3Options, build_index
from tests.data import open_store, ref
real = socket.getaddrinfo
socket.getaddrinfo = lambda _, *rest, **more: [real(f"127.0.0.{n}", *rest, **more)[0] for n in (1, 2, 3)]
with open_store(endpoint_url=f"http://localhost:{sys.argv[1]}") as store:
    print({future.result() for future in [store.get(ref("a", b"x")) for _ in range(30)]})
"""
    with ThreadedS3(hosts=("127.0.0.1", "127.0.0.2")) as server:
        server.put({"a": b"x"})
        server.intercept = lambda request: server.changed(request, delay=0.1)
        assert python(program, server.port) == "{b'x'}\n"
        assert {request.local_address for request in server.requests} == {"127.0.0.1", "127.0.0.2"}
