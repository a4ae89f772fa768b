"""Redirects, at every service: signed URLs that expire, mirrors and gateways."""

import os
from urllib.parse import unquote

import pytest

from benchmarks.servers.slow_s3 import Response, error
from s3stream import errors
from s3stream.store.http.address import Address
from s3stream.store.http.redirects import Hop
from tests.support import clouds
from tests.support.data import open_store
from tests.support.servers import ThreadedS3

BODY = bytes(range(256)) * 40


@pytest.fixture
def cdn():
    """Yield a server that sends BODY for the URL in its `location`, and `refusal` for any earlier one."""
    with ThreadedS3() as cdn:
        cdn.put({"a": BODY})

        def expire(refusal):
            signature = f"secret-{len(cdn.requests)}"
            cdn.location = f"{cdn.url}/data/train/a?Signature={signature}"
            cdn.intercept = lambda request: None if request.query["Signature"] == signature else refusal

        cdn.expire = expire
        expire(None)
        yield cdn


def redirect_to(cdn, server):
    """Make `server` redirect to `cdn`, and return the file's ref."""
    server.intercept = lambda request: Response(302, b"", {"Location": cdn.location})
    with open_store(server.source) as store:
        ref = store.stat("a")
    server.clear_log()
    return ref


def test_a_redirect_is_followed_once_for_a_file_and_without_credentials(server, cdn):
    ref = redirect_to(cdn, server)
    with open_store(server.source, concurrency=1) as store:
        parts = store.get_many([ref._replace(byte_range=(start, 5)) for start in range(4)])
        assert [part.result() for part in parts] == [BODY[start : start + 5] for start in range(4)]
    assert len(server.requests) == 1
    sent = {name for request in cdn.requests for name in request.headers}
    assert sent == {"host", "range", "accept-encoding", "user-agent"}


@pytest.mark.parametrize("status", [400, 403, 404, 416, 502, 503, "a dead host"])
def test_a_signed_url_may_expire_in_any_way(server, cdn, status):
    ref = redirect_to(cdn, server)
    with open_store(server.source, concurrency=1) as store, ThreadedS3() as other:
        store.get(ref).result()
        if status == "a dead host":
            other.put({"a": BODY})
            cdn.location = f"{other.url}/data/train/a"
            cdn.stop_listening()
        else:
            cdn.expire(Response(status))
        assert store.get(ref).result() == BODY
    assert len(server.requests) == 2


@pytest.mark.parametrize("server", ["aws", "google", "azure", "hub"], indirect=True)
def test_only_the_service_can_say_that_a_file_is_gone(server, cdn):
    ref = redirect_to(cdn, server)
    cdn.intercept = lambda request: error(404, "NoSuchKey", Message=request.target)
    with open_store(server.source) as store, pytest.raises(errors.RefusedError, match="404") as caught:
        store.get(ref).result()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "rewrite",
    [str, unquote, lambda query: "&".join(reversed(query.split("&")))],
    ids=["as it is", "unescaped", "reordered"],
)
def test_a_signature_that_the_server_repeats_in_its_redirect_is_not_passed_on(azure, s3, rewrite):
    signature = f"SharedAccessSignature={clouds.azure_signature()}"
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = clouds.connection_string(azure.url, signature)
    s3.put({"a": BODY})
    azure.intercept = lambda request: Response(
        307, b"", {"Location": f"{s3.url}/data/train/a?own=1&{rewrite(request.target.partition('?')[2])}"}
    )
    with open_store(azure.source) as store:
        assert store.stat("a").size == len(BODY)
    assert "sig" in azure.requests[0].query and s3.requests[0].query == {"own": "1"}


def test_a_redirect_keeps_a_signature_of_its_own_whole():
    there = "https://cdn.example/a?sv=2023&sp=r&sig=theirs"
    hop = Hop(Address.parse("https://gateway.example/a")).follow(there, "", "sv=2023&sp=r&sig=ours")
    assert hop.address == Address.parse(there)


@pytest.mark.parametrize(("query", "is_signed"), [("b=1&a=2", True), ("X-Amz-Signature=1", False)])
def test_an_s3_gateway_may_redirect_to_itself(aws, query, is_signed):
    aws.put({"moved": BODY})
    aws.script(error(307, "TemporaryRedirect", {"Location": f"/data/train/moved?{query}"}))
    with open_store() as store:
        assert store.stat("a").size == len(BODY)
    assert ("authorization" in aws.requests[1].headers) == is_signed


def test_a_mirror_may_redirect_to_the_hub(hub):
    hub.put({"a": BODY})
    with ThreadedS3() as mirror:
        mirror.intercept = lambda request: Response(308, b"", {"Location": hub.url + request.target})
        os.environ["HF_ENDPOINT"] = mirror.url
        with open_store(hub.source, concurrency=1) as store:
            ref = store.stat("a")
            parts = store.get_many([ref._replace(byte_range=(start, 5)) for start in range(4)])
            assert [part.result()[0] for part in parts] == [0, 1, 2, 3] and len(hub.requests) == 1
            assert [listed.key for page in store.pages() for listed in page] == ["a"]
            with pytest.raises(errors.MissingObjectError):
                store.stat("b")
            hub.script(Response(401, b"", {"X-Error-Code": "GatedRepo"}))
            with pytest.raises(errors.AccessError, match="sent only to HF_ENDPOINT"):
                store.stat("b")
    assert not any("authorization" in request.headers for request in hub.requests)


def test_a_file_that_the_hub_sends_itself_does_not_spoil_the_redirects_of_others(hub):
    hub.put({"a": BODY})
    hub.intercept = lambda request: Response(200, b"small") if request.key.endswith("small") else None
    with open_store(hub.source, concurrency=1) as store:
        assert store.stat("small").size == 5
        hub.clear_log()
        ref = store.stat("a")
        assert store.get(ref._replace(byte_range=(7, 1))).result() == b"\7" and len(hub.requests) == 1
