"""Copying indexes, label files and inventories to and from S3. boto3 moves large files in parts."""

import base64
import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from s3stream.errors import AccessError, BucketError, CredentialsError, RefusedError
from s3stream.store.failure import AttemptFailure
from s3stream.store.options import S3Options
from s3stream.store.s3 import responses
from s3stream.store.s3.route import BucketEndpoint

_CHECKSUM_OPTION = "request_checksum_calculation"


class _GunzippedByServer(Exception):
    """Raised from a boto3 hook if the server unpacks a gzipped object, which then has no size or ranges."""


def download(route: BucketEndpoint, options: S3Options, key: str, path: Path) -> None:
    # A download follows a `stat`, so the endpoint is right, and it is worth waiting minutes for an outage.
    with _boto3_client(route, options, f"read s3://{route.bucket}/{key}", attempts=15) as client:
        client.meta.events.register("after-call.s3", _check_is_sent_as_stored)
        try:
            client.download_file(route.bucket, key, str(path), _extra_arguments(options))
        except _GunzippedByServer:
            client.meta.events.unregister("after-call.s3", _check_is_sent_as_stored)
            body = client.get_object(Bucket=route.bucket, Key=key, **_extra_arguments(options))["Body"]
            with contextlib.closing(body), open(path, "wb") as file:
                shutil.copyfileobj(body, file)


def upload(route: BucketEndpoint, options: S3Options, key: str, path: Path) -> None:
    action = f"write s3://{route.bucket}/{key}"
    with _boto3_client(route, options, action, attempts=4) as client, open(path, "rb") as file:
        if not route.is_aws and not route.is_directory_bucket:
            for operation in ("PutObject", "UploadPart"):
                client.meta.events.register(f"before-parameter-build.s3.{operation}", _add_md5)
        client.upload_fileobj(file, route.bucket, key, _extra_arguments(options))


def _check_is_sent_as_stored(http_response: Any, parsed: dict[str, Any], **_: object) -> None:
    is_unpacked = "ContentLength" not in parsed or responses.shows_transcoding(http_response.headers)
    if http_response.status_code == 200 and is_unpacked:
        raise _GunzippedByServer


def _add_md5(params: dict[str, Any], **_: object) -> None:
    """Add the one checksum that every server accepts. A bucket with Object Lock demands a checksum."""
    digest = hashlib.md5(params["Body"].read(), usedforsecurity=False).digest()
    params["Body"].seek(0)
    params["ContentMD5"] = base64.b64encode(digest).decode()


def _extra_arguments(options: S3Options) -> dict[str, str]:
    return {"RequestPayer": "requester"} if options.request_payer else {}


@contextlib.contextmanager
def _boto3_client(route: BucketEndpoint, options: S3Options, action: str, attempts: int) -> Iterator[Any]:
    """Yield a boto3 client, and translate its errors into ours."""
    import boto3  # Few runs need it, and it is slow to import.

    # From 1.36 on, boto3 adds CRC32 headers and trailers, which Google and many other servers refuse.
    omits_crc32 = not route.is_aws and _CHECKSUM_OPTION in Config.OPTION_DEFAULTS
    config = Config(
        **({_CHECKSUM_OPTION: "when_required"} if omits_crc32 else {}),
        connect_timeout=3,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": attempts},
        signature_version=UNSIGNED if options.anonymous else None,
    )
    try:
        session = boto3.Session(profile_name=options.profile)
        client = session.client("s3", route.region, endpoint_url=options.endpoint_url, config=config)
        with contextlib.closing(client):
            yield client
        return
    except ClientError as error:
        failure = _failure_for(error, route)
    except NoCredentialsError:
        failure = AttemptFailure("there are no AWS credentials", "Set some up", CredentialsError)
    except (BotoCoreError, boto3.exceptions.Boto3Error) as error:
        failure = AttemptFailure(f"{route.origin} failed ({type(error).__name__})")
    raise failure.to_error(action, attempts=1, seconds=0) from None


def _failure_for(error: ClientError, route: BucketEndpoint) -> AttemptFailure:
    # Only the error's code is quoted, because some servers echo credentials.
    code = str(error.response["Error"].get("Code"))[:60]
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    cause = f"{route.origin} answered {code}"
    if status == 404:
        return AttemptFailure(cause, "Check the bucket's name, the key and the endpoint URL", BucketError)
    if code in responses.WRONG_KEYS | responses.EXPIRED:
        return AttemptFailure(cause, "Check or renew the access key and the secret key", CredentialsError)
    if status in (401, 403):
        return AttemptFailure(cause, "Check that these credentials may do that", AccessError)
    if status in (408, 429) or (status >= 500 and status != 501):
        return AttemptFailure(cause, "Try later")
    remedy = "The server does not accept this request. Copy the file with the service's own tool"
    return AttemptFailure(cause, remedy, RefusedError)
