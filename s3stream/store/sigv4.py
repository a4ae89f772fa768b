"""Signature Version 4 for GETs, with the derived key kept from one request to the next."""

from __future__ import annotations

import functools
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import quote

_EMPTY_BODY = hashlib.sha256().hexdigest()


class Keys(Protocol):
    access_key: str
    secret_key: str
    token: str | None


def quote_key(key: str) -> str:
    """Quoted once and never normalised: `//` and `..` are ordinary characters in a key."""
    return quote(key, safe="/")


def quote_query(query: Mapping[str, str]) -> str:
    """The canonical form, which is also the one that is sent."""
    pairs = sorted((quote(name, safe=""), quote(value, safe="")) for name, value in query.items())
    return "&".join(f"{name}={value}" for name, value in pairs)


def sign(
    path: str, query: str, headers: Mapping[str, str], keys: Keys, region: str, now: float
) -> dict[str, str]:
    """`headers` (lower-case, with `host`) plus the signature. `path` and `query` are already quoted."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    signed = {**headers, "x-amz-content-sha256": _EMPTY_BODY, "x-amz-date": stamp}
    if keys.token:
        signed["x-amz-security-token"] = keys.token
    order = sorted(signed)
    names = ";".join(order)
    lines = "".join([f"{name}:{' '.join(signed[name].split())}\n" for name in order])
    request = hashlib.sha256(f"GET\n{path}\n{query}\n{lines}\n{names}\n{_EMPTY_BODY}".encode()).hexdigest()
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    statement = f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{request}".encode()
    mac = _keyed(keys.secret_key, scope).copy()
    mac.update(statement)
    signature = mac.hexdigest()
    signed["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, SignedHeaders={names}, Signature={signature}"
    )
    return signed


@functools.lru_cache(maxsize=8)
def _keyed(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
