"""The demo's S3 server: moto in its own process, with a delay like that of real S3."""

import contextlib
import logging
import math
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from s3stream.errors import S3StreamError

LATENCY_MS = 30


@contextlib.contextmanager
def isolated_from_aws() -> Iterator[None]:
    """Hide the user's credentials, endpoints and proxies from this process and its children."""
    saved = dict(os.environ)
    for name in saved:
        if name.upper().startswith(("AWS_", "BOTO_", "MOTO_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="demo",
        AWS_SECRET_ACCESS_KEY="demo",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="*",
    )
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


@contextlib.contextmanager
def running() -> Iterator[str]:
    """Run the demo's local S3 server in a subprocess until the block ends, and yield its URL."""
    command = [sys.executable, "-m", "s3stream.demo.server"]
    # A new session keeps Ctrl-C away from the server. If we die, its stdin closes, and it exits.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as server:
        try:
            port = server.stdout.readline().strip() if server.stdout else ""
            if not port.isdigit():
                raise S3StreamError("The demo's S3 server did not start. Install the `demo` extra again.")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _serve() -> None:
    # Only the server's process needs these, and they take a second to import.
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    moto = create_backend_app("s3")

    def delayed(environ: dict[str, Any], start_response: Any) -> Any:
        if environ["REQUEST_METHOD"] == "GET":
            time.sleep(random.lognormvariate(math.log(LATENCY_MS / 1000), 0.5))
        return moto(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
