"""The flags that all commands use to connect to S3. They have the same names as in the AWS CLI."""

import functools
from collections.abc import Callable
from typing import Any

import click

from s3stream.store import S3Options

_FLAGS = [
    click.option("--endpoint-url", metavar="URL", help="The address of MinIO, R2 or another S3 service."),
    click.option("--region", help="The bucket's region."),
    click.option("--profile", help="A profile from the AWS configuration."),
    click.option("--no-sign-request", "anonymous", is_flag=True, help="Send no credentials."),
    click.option(
        "--request-payer",
        type=click.Choice(["requester"]),
        is_flag=False,
        flag_value="requester",
        help="Accept the charges of a Requester Pays bucket.",
    ),
]
_OPTION_NAMES = ("endpoint_url", "region", "profile", "anonymous", "request_payer")


def s3_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the S3 flags to a command, which receives them as one `S3Options` argument named `s3`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        s3 = S3Options(**{name: arguments.pop(name) for name in _OPTION_NAMES})
        command(s3=s3, **arguments)

    decorated: Callable[..., None] = wrapper
    for flag in reversed(_FLAGS):
        decorated = flag(decorated)
    return decorated
