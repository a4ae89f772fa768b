"""The soak's S3: all of the server's faults, an outage of three kinds, and keys that expire."""

from __future__ import annotations

import json
import re
import time
from datetime import datetime, timezone
from pathlib import Path

from benchmarks import slow_s3
from benchmarks.slow_s3 import Latency, Request, Response

FAULT_RATES = {"slowdown": 0.004, "error": 0.004, "reset": 0.004, "cut": 0.004, "hang": 0.001, "flip": 0.004}


class Weather(slow_s3.Threaded):
    """A key's name says when it expires. It is handed out in a file, and as by a container's agent."""

    def __init__(self, key_seconds: float, keys_file: Path) -> None:
        super().__init__()
        self.latency, self.faults, self.intercept = Latency(30), FAULT_RATES, self._intercept
        self._key_seconds, self.keys_file = key_seconds, keys_file
        self._spell = ""
        self.renew_keys()

    def renew_keys(self) -> None:
        draft = self.keys_file.with_suffix(".new")
        draft.write_text(f"[default]\naws_access_key_id={self._new_key()[0]}\naws_secret_access_key=soak\n")
        draft.replace(self.keys_file)

    def outage(self, seconds: float) -> None:
        """Connections are refused, then never answered, then answered with 503."""
        self.stop_listening()
        time.sleep(seconds / 3)
        self._spell = "silence"
        self.listen()
        time.sleep(seconds / 3)
        self._spell = "503"
        time.sleep(seconds / 3)
        self._spell = ""

    def _new_key(self) -> tuple[str, float]:
        expiry = time.time() + self._key_seconds
        return f"UNTIL{expiry * 1000:.0f}", expiry

    def _intercept(self, request: Request) -> Response | None:
        if self._spell:
            return (
                Response(200, delay=600)
                if self._spell == "silence"
                else slow_s3.error(503, "ServiceUnavailable")
            )
        if request.bucket == "_keys":
            key, expiry = self._new_key()
            until = datetime.fromtimestamp(expiry, timezone.utc).isoformat()
            keys = {"AccessKeyId": key, "SecretAccessKey": "soak", "Token": "soak", "Expiration": until}
            return Response(200, json.dumps(keys).encode())
        if (key := re.search(r"UNTIL(\d+)", request.headers["authorization"])) and int(
            key[1]
        ) < time.time() * 1000:
            self.counts["expired"] += 1
            return slow_s3.error(400, "ExpiredToken")
        return None
