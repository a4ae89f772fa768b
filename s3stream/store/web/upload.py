"""Uploading an index. Our own client sends only GETs, so the standard library's does this."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from s3stream.errors import AccessError
from s3stream.store.failure import AttemptFailure
from s3stream.store.http.tls import load_certificates
from s3stream.store.web.credentials import Authorization
from s3stream.store.web.responses import CHECK_NETWORK
from s3stream.store.web.web_address import ca_bundle

_SILENT_SECONDS = 60


def send_file(
    method: str,
    origin: str,
    target: str,
    headers: Mapping[str, str],
    path: Path,
    authorization: Authorization,
) -> None:
    """Send a file as a request's body."""
    sizes = {"content-length": str(path.stat().st_size), "content-type": "application/octet-stream"}
    try:
        tls = load_certificates(ca_bundle())
        opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=tls), _NoRedirects)
        with open(path, "rb") as file:
            all_headers = {**sizes, **headers, **authorization.headers}
            url = origin + authorization.sign(target)
            opener.open(
                urllib.request.Request(url, file, all_headers, method=method), None, _SILENT_SECONDS
            ).close()
    except urllib.error.HTTPError as error:
        error.close()
        raise refusal(origin, error.code) from None
    except (OSError, http.client.HTTPException) as error:
        raise AttemptFailure(f"{origin} failed ({type(error).__name__})", CHECK_NETWORK) from None


def refusal(origin: str, status: int) -> AttemptFailure:
    cause = f"{origin} answered {status}"
    if status in (408, 429) or status >= 500:
        return AttemptFailure(cause, "Try later")
    remedy = "Check the name, and that these credentials may write there"
    return AttemptFailure(cause, remedy, AccessError, max_attempts=1)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Treats a redirect as an error, because urllib would take the token along."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
