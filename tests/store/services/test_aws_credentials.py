"""Finding and refreshing AWS credentials, and keeping them out of files, logs and messages."""

import json
import logging
import pickle
import sys
import traceback
from datetime import datetime, timedelta, timezone

import pytest
from torch.utils.data import DataLoader

from benchmarks.servers.slow_s3 import Response, error
from s3stream import S3ImageDataset, S3Options, S3StreamError, build_index
from s3stream.errors import AccessError
from tests.conftest import ACCESS_KEY, SECRET_KEY, wait_until
from tests.support.data import SOURCE, dataset_of, numbered
from tests.support.servers import ThreadedS3


def access_key_of(request):
    return request.headers["authorization"].partition("Credential=")[2].partition("/")[0]


def in_minutes(minutes):
    return (datetime.now(timezone.utc) + timedelta(minutes=minutes)).strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.fixture
def dataset(s3, monkeypatch):
    """Return a dataset that was indexed with the dummy keys, and remove those keys from the environment."""
    dataset = dataset_of(s3, numbered(40), decoder=bytes, s3=S3Options(retry_for=10))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return dataset


def use_credential_process(tmp_path, monkeypatch, code):
    (tmp_path / "keys.py").write_text(code)
    (tmp_path / "config").write_text(
        f'[default]\ncredential_process="{sys.executable}" -S "{tmp_path / "keys.py"}"'
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))


@pytest.mark.parametrize(
    "refusal", [error(400, "ExpiredToken"), error(403, "InvalidAccessKeyId"), error(401, "Unauthorized")]
)
def test_the_chain_is_read_again_when_keys_stop_working(s3, dataset, tmp_path, monkeypatch, refusal):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    file.write_text("[default]\naws_access_key_id=OLD\naws_secret_access_key=s")
    dataset[0]
    file.write_text("[default]\naws_access_key_id=NEW\naws_secret_access_key=s\naws_session_token=t")
    s3.intercept = lambda request: refusal if access_key_of(request) == "OLD" else None
    assert len(dataset.__getitems__(range(40))) == 40
    assert s3.requests[-1].headers["x-amz-security-token"] == "t"


def test_credentials_are_refreshed_before_they_expire(s3, dataset, tmp_path, monkeypatch):
    issued = tmp_path / "issued"
    use_credential_process(tmp_path, monkeypatch, f"print(open({str(issued)!r}).read())")
    keys = {"Version": 1, "SecretAccessKey": "s", "SessionToken": "t"}
    issued.write_text(json.dumps({**keys, "AccessKeyId": "OLD", "Expiration": in_minutes(0.1)}))
    dataset[0]
    issued.write_text(json.dumps({**keys, "AccessKeyId": "NEW", "Expiration": in_minutes(60)}))
    wait_until(lambda: dataset[1] and access_key_of(s3.requests[-1]) == "NEW")
    assert access_key_of(s3.requests[0]) == "OLD" and dataset.stats().retries == 0


def test_a_slow_refresh_runs_once_and_does_not_block_requests(s3, dataset, tmp_path, monkeypatch):
    runs = tmp_path / "runs"
    program = f"""
import json, os, time
first = not os.path.exists({str(runs)!r})
open({str(runs)!r}, "a").write("x")
time.sleep(0 if first else 0.5)
key, until = ("OLD", {in_minutes(14)!r}) if first else ("NEW", {in_minutes(60)!r})
print(json.dumps(dict(Version=1, AccessKeyId=key, SecretAccessKey="s", Expiration=until)))
"""
    use_credential_process(tmp_path, monkeypatch, program)
    wait_until(lambda: dataset.__getitems__(range(40)) and access_key_of(s3.requests[-1]) == "NEW")
    assert runs.read_text() == "xx"


def test_a_profile_that_would_prompt_for_mfa_is_refused(dataset, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nrole_arn=arn:aws:iam::123456789012:role/r\nmfa_serial=serial-1234\nsource_profile=keys\n"
        "[profile keys]\naws_access_key_id=a\naws_secret_access_key=b\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(AccessError, match=r"MFA.*export-credentials"):
        dataset[0]


def test_a_throttled_metadata_service_is_asked_again_and_no_request_is_sent_unsigned(
    s3, dataset, monkeypatch
):
    keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "s", "Token": "t", "Expiration": in_minutes(60)}

    def metadata(request):
        if len(metadata_server.requests) <= 4:
            return Response(429)
        return Response(200, json.dumps(keys).encode() if request.key.endswith("/role") else b"role")

    with ThreadedS3() as metadata_server:  # A stand-in for the metadata service, on loopback.
        metadata_server.intercept = metadata
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata_server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        assert len(dataset.__getitems__(range(40))) == 40
        assert 4 < len(metadata_server.requests) < 20
    assert {access_key_of(request) for request in s3.requests} == {"ROLE"}


def test_no_credentials_is_an_error_even_with_replace(s3, dataset):
    with pytest.raises(AccessError, match=r"no AWS credentials.*aws configure.*anonymous=True"):
        S3ImageDataset(dataset.index, decoder=bytes, on_error="replace", max_bad=1)[0]
    assert not s3.requests


def test_a_failing_credential_process_is_not_quoted(dataset, tmp_path, monkeypatch):
    use_credential_process(tmp_path, monkeypatch, "raise SystemExit('hunter' + '2')")
    with pytest.raises(AccessError, match="custom-process") as caught:
        dataset[0]
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_credentials_reach_no_file_pickle_log_or_message(s3, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    caplog.set_level(logging.DEBUG, "s3stream")
    s3.put(numbered(2))
    build_index(SOURCE, tmp_path / "index", include="*")
    dataset = S3ImageDataset(tmp_path / "index", decoder=bytes)
    s3.script(error(500, "InternalError"))
    dataset[0]
    s3.intercept = lambda request: error(403, "AccessDenied", Message=str(request.headers))
    with pytest.raises(AccessError) as caught:
        dataset[1]
    assert "Still trying" in caplog.text
    written = [(tmp_path / "index").read_bytes(), pickle.dumps(dataset), dataset.index.table.to_pydict()]
    text = f"{written}{caplog.text}{dataset!r}{traceback.format_exception(caught.value)}"
    assert not [secret for secret in (ACCESS_KEY, SECRET_KEY, "dummy-session-token") if secret in text]


@pytest.mark.parametrize(
    ("source", "endpoint"),
    [
        (SOURCE, "http://me:hunter2@127.0.0.1:1"),
        (SOURCE, "me:hunter2@127.0.0.1"),
        ("s3://me:hunter2@data/train", "http://127.0.0.1:1"),
        ("https://127.0.0.1/data?X-Amz-Signature=hunter2", "http://127.0.0.1:1"),
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_quoted(source, endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with pytest.raises(S3StreamError) as caught:
        build_index(source)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("failing_run", [1, 2], ids=["loading", "refreshing"])
def test_a_failing_source_is_not_quoted_in_the_log(dataset, tmp_path, monkeypatch, caplog, failing_run):
    """The SDK refreshes keys that expire this soon right after it has loaded them."""
    keys = json.dumps({"Version": 1, "AccessKeyId": "K", "SecretAccessKey": "s", "Expiration": in_minutes(5)})
    runs = tmp_path / "runs"
    code = f"""
with open({str(runs)!r}, "a") as runs:
    runs.write(".")
    if runs.tell() == {failing_run}:
        raise SystemExit("hunter" + "2")
print({keys!r})
"""
    use_credential_process(tmp_path, monkeypatch, code)
    with caplog.at_level(logging.DEBUG, "s3stream"):
        assert dataset[0]
    assert "'custom-process' failed" in caplog.text and "hunter2" not in caplog.text


def test_sts_is_asked_in_the_configured_region_and_not_in_the_buckets(s3, dataset, tmp_path, monkeypatch):
    keys = "<AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
    result = f"<Credentials>{keys}<Expiration>{in_minutes(60)}</Expiration></Credentials>"
    xml = f"<AssumeRoleResponse><AssumeRoleResult>{result}</AssumeRoleResult></AssumeRoleResponse>"
    moved = error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"})
    s3.intercept = lambda request: None if "/eu-west-1/" in request.headers["authorization"] else moved
    (tmp_path / "config").write_text(
        "[default]\nrole_arn=arn:aws:iam::123456789012:role/r\nsource_profile=keys\n"
        "[profile keys]\naws_access_key_id=a\naws_secret_access_key=b\n"
    )
    with ThreadedS3() as sts:
        sts.intercept = lambda request: Response(200, xml.encode())
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-2")
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        dataset[0]
        assert len(list(DataLoader(dataset, 20, num_workers=2, multiprocessing_context="fork"))) == 2
    assert ["/us-east-2/sts/" in request.headers["authorization"] for request in sts.requests] == [True]
