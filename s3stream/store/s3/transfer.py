"""Copying indexes, label files and inventories to and from S3. boto3 moves large files in parts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from s3stream.errors import AccessError, CredentialsError
from s3stream.store.failure import AttemptFailure
from s3stream.store.options import S3Options
from s3stream.store.s3.route import BucketEndpoint


def download(route: BucketEndpoint, options: S3Options, key: str, path: Path) -> None:
    # A download follows a `stat`, so the endpoint is right, and it is worth waiting minutes for an outage.
    with _boto3_client(route, options, f"read s3://{route.bucket}/{key}", attempts=15) as client:
        client.download_file(route.bucket, key, str(path), _extra_arguments(options))


def upload(route: BucketEndpoint, options: S3Options, key: str, path: Path) -> None:
    action = f"write s3://{route.bucket}/{key}"
    with _boto3_client(route, options, action, attempts=4) as client, open(path, "rb") as file:
        client.upload_fileobj(file, route.bucket, key, _extra_arguments(options))


def _extra_arguments(options: S3Options) -> dict[str, str]:
    return {"RequestPayer": "requester"} if options.request_payer else {}


@contextlib.contextmanager
def _boto3_client(route: BucketEndpoint, options: S3Options, action: str, attempts: int) -> Iterator[Any]:
    """Yield a boto3 client, and translate its errors into ours."""
    import boto3  # Few runs need it, and it is slow to import.

    config = Config(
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
    except ClientError as error:  # Only its code is quoted, because some servers echo credentials.
        cause = f"{route.origin} answered {str(error.response['Error'].get('Code'))[:60]}"
        failure = AttemptFailure(
            cause, "Check the bucket's name, and that these credentials may do that", AccessError
        )
        if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500:
            failure = AttemptFailure(cause, "Try later")
    except NoCredentialsError:
        failure = AttemptFailure("there are no AWS credentials", "Set some up", CredentialsError)
    except (BotoCoreError, boto3.exceptions.Boto3Error) as error:
        failure = AttemptFailure(f"{route.origin} failed ({type(error).__name__})")
    raise failure.to_error(action, attempts=1, seconds=0) from None
