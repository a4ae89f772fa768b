"""Where a bucket's requests go, by the AWS SDK's own configuration and endpoint rules."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, urlsplit

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ConfigParseError, ProfileNotFound
from botocore.httpsession import get_cert_path
from botocore.loaders import create_loader

from s3stream.errors import UsageError, printable
from s3stream.store.options import S3Options, check_endpoint

_DIRECTORY_BUCKET = ("--x-s3", "--xa-s3")
_OUTPOST_ALIAS = "--op-s3"

# Parsing S3's model is most of the cost of a route, so a process does it once.
_shared_loader = functools.cache(create_loader)


@dataclass(frozen=True)
class Route:
    """Plain data with no secret in it. It is worked out once and handed to workers, because loading
    the SDK's S3 model would cost each of them a fifth of a second in every epoch."""

    bucket: str
    region: str
    scheme: str
    host: str
    path: str
    """Quoted, with no closing slash. Empty where the bucket is part of the host."""
    ca_bundle: str

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.host}"

    @property
    def service(self) -> str:
        """Within which a bucket's name is unique, whatever the region and the style of addressing."""
        if self.host.endswith(".amazonaws.com.cn"):
            return "aws-cn"
        if self.host.endswith(".amazonaws.com"):
            return "aws-us-gov" if "us-gov-" in self.host.removeprefix(self.bucket) else "aws"
        if self.path.endswith(f"/{self.bucket}"):
            return self.host + self.path.removesuffix(f"/{self.bucket}")
        return self.host.removeprefix(f"{self.bucket}.") + self.path

    @property
    def is_directory_bucket(self) -> bool:
        return self.bucket.endswith(_DIRECTORY_BUCKET)

    @property
    def needs_sdk_signing(self) -> bool:
        return self.bucket.startswith("arn:") or self.bucket.endswith((*_DIRECTORY_BUCKET, _OUTPOST_ALIAS))


class _Addressed(Exception):
    """Carries a request's URL out of the SDK before anything is signed or sent."""


def find_route(bucket: str, options: S3Options, region: str | None = None) -> Route:
    """Needs neither the network nor credentials. `region` is S3's correction of the configured one."""

    def stop(params: dict[str, Any], **_: object) -> None:
        raise _Addressed(params["url"])

    try:
        session = botocore.session.Session(profile=options.profile)
        session.register_component("data_loader", _shared_loader(session.get_config_variable("data_path")))
        # The AWS CLI reads AWS_REGION; botocore knows only AWS_DEFAULT_REGION.
        region = region or options.region or os.environ.get("AWS_REGION")
        region = region or session.get_config_variable("region") or "us-east-1"
        ca_bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        client = session.create_client(
            "s3", region, endpoint_url=options.endpoint_url, config=Config(signature_version=UNSIGNED)
        )
        check_endpoint(client.meta.endpoint_url)
        if urlsplit(client.meta.endpoint_url).path.strip("/") == bucket:
            raise UsageError(f"The endpoint URL ends in the bucket's name, '{bucket}'. Leave that out of it.")
        client.meta.events.register("before-call.s3.ListObjectsV2", stop)
        client.list_objects_v2(Bucket=bucket)
    except _Addressed as addressed:
        url = urlsplit(addressed.args[0])
    except UsageError:
        raise
    except ProfileNotFound as error:
        raise UsageError(f"{printable(str(error))}. `aws configure list-profiles` shows yours.") from None
    except ConfigParseError as error:
        # Not chained: the parser quotes the line, which may hold a secret.
        raise UsageError(f"{printable(str(error))}. Mend that file's syntax.") from None
    except (BotoCoreError, ValueError) as error:
        if str(error).startswith("Invalid endpoint: "):
            check_endpoint(str(error).removeprefix("Invalid endpoint: "))
        raise UsageError(
            f"Cannot address the bucket '{printable(bucket)}': {printable(str(error).rstrip('.'))}. "
            "Check its name, the region and the endpoint."
        ) from None
    return Route(
        bucket, str(region), url.scheme, host_of(url), url.path.rstrip("/"), ca_bundle or get_cert_path(True)
    )


def host_of(url: SplitResult) -> str:
    """The Host header, as it is signed."""
    return url.netloc.lower().removesuffix(":443" if url.scheme == "https" else ":80")
