"""Why one attempt failed, and how much hope there is in another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from s3stream.errors import S3StreamError, UnreachableError, printable

CHECK_NETWORK = "Check the network, the endpoint URL and the region"


@dataclass(eq=False)
class Failure(Exception):
    """Stays inside the store. When retrying ends, it becomes an error of the type `error`."""

    cause: str
    remedy: str = CHECK_NETWORK
    error: type[S3StreamError] = UnreachableError
    tries: float = math.inf
    """How many attempts may fail in this way. 1 is final."""
    early_seconds: float = math.inf
    """How long to keep trying before first contact, when a mistake is likelier than an outage."""
    at_once: int = 0
    """How many retries need no pause."""
    signal: Literal["slow down", "stalled", "credentials", "clock", "region"] | None = None
    """What the client should put right before it tries again."""
    detail: str = ""
    """The server's date for "clock", the bucket's region for "region"."""

    def to_error(self, action: str, attempts: int, seconds: float) -> S3StreamError:
        effort = f" ({attempts} attempts in {seconds:.0f} s)" if attempts > 1 and self.tries > 9 else ""
        return self.error(printable(f"Cannot {action}: {self.cause}{effort}. {self.remedy}."))
