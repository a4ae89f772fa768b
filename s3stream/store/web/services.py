"""Which service serves a URL."""

import fsspec.config

from s3stream.store.urls import scheme_of
from s3stream.store.web.azure import AzureBlobStorage
from s3stream.store.web.google import GoogleCloudStorage
from s3stream.store.web.hugging_face import HUB_DATASETS, HuggingFaceHub
from s3stream.store.web.plain import PlainWebServer
from s3stream.store.web.service import WebService

_SERVICES: dict[tuple[str, ...], type[WebService]] = {
    ("gs", "gcs"): GoogleCloudStorage,
    ("az", "abfs", "abfss"): AzureBlobStorage,
    ("hf",): HuggingFaceHub,
    ("http", "https"): PlainWebServer,
}


def service_for(source: str) -> type[WebService] | None:
    """Return the service for a source, or None if it is left to fsspec."""
    scheme = scheme_of(source)
    if scheme == "hf" and not source.startswith(HUB_DATASETS):
        return None
    for schemes, service in _SERVICES.items():
        # Settings in fsspec's own files and variables, such as a token, mean something only to its driver.
        if scheme in schemes and not any(map(fsspec.config.conf.get, schemes)):
            return service
    return None
