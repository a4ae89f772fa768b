"""Whole files to and from S3: indexes, label files and inventories. boto3 moves large ones in parts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from s3stream.errors import AccessError, CredentialsError, UnreachableError, printable
from s3stream.store.failure import CHECK_NETWORK
from s3stream.store.options import S3Options
from s3stream.store.route import Route


@contextlib.contextmanager
def sdk_client(
    route: Route, options: S3Options, action: str, attempts: int
) -> Iterator[tuple[Any, dict[str, str]]]:
    """A client, and the arguments that each of its calls needs. Its errors become ours."""
    import boto3  # Here, as few runs need it.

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
            yield client, {"RequestPayer": "requester"} if options.request_payer else {}
    except ClientError as error:  # Only its code, as some servers echo credentials.
        code = str(error.response["Error"].get("Code"))[:60]
        if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500:
            raise UnreachableError(
                printable(f"Cannot {action}: {route.origin} answered {code}. Try later.")
            ) from None
        remedy = "Check the bucket's name, and that these credentials may do that"
        raise AccessError(printable(f"Cannot {action}: {route.origin} answered {code}. {remedy}.")) from None
    except NoCredentialsError:
        raise CredentialsError(
            printable(f"Cannot {action}: there are no AWS credentials. Set some up.")
        ) from None
    except (BotoCoreError, boto3.exceptions.Boto3Error) as error:
        cause = f"{route.origin} failed ({type(error).__name__})"
        raise UnreachableError(printable(f"Cannot {action}: {cause}. {CHECK_NETWORK}.")) from None
