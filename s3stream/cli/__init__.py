"""The `s3stream` command line. Each command has its own module, and none imports torch at start-up."""

import sys

import click

from s3stream.cli.cache import cache
from s3stream.cli.check import check
from s3stream.cli.demo import demo
from s3stream.cli.display import plain_warnings
from s3stream.cli.doctor import doctor
from s3stream.cli.index import index
from s3stream.cli.info import info
from s3stream.errors import S3StreamError


@click.group(
    commands=[index, info, check, doctor, cache, demo],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="s3stream")
def commands() -> None:
    """Train PyTorch models on images where they lie in S3."""


def main() -> None:
    try:
        with plain_warnings():
            commands(prog_name="s3stream", windows_expand_args=False)  # Globs match keys, not files.
    except S3StreamError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
