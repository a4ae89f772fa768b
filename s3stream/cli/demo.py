"""s3stream demo"""

from importlib.util import find_spec
from pathlib import Path

import click

from s3stream.errors import UsageError


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
def demo(folder: Path | None) -> None:
    """Index and train from an S3 server on this machine.

    It uses generated images, or those in FOLDER. No AWS account is needed, and none is touched.
    """
    if not all(map(find_spec, ("moto", "flask", "flask_cors"))):
        raise UsageError("The demo needs the `demo` extra. In s3stream's folder, run: pip install '.[demo]'")
    from s3stream.demo.tour import run  # Here, since it imports torch.

    run(folder, click.echo)
