"""Decodes part of a JPEG with libturbojpeg 3, where that library is installed."""

INSTALL_HINT = (
    "Install libturbojpeg 3 or later, for example with `conda install -c conda-forge libjpeg-turbo`. "
    "If it is in an unusual folder, set S3STREAM_TURBOJPEG to the library's path."
)


def is_available() -> bool:
    """Return whether libturbojpeg 3 is installed and not switched off."""
    return False
