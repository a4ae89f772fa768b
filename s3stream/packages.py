"""Which modules are installed libraries, and which of those may be the user's own code."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterable
from inspect import getattr_static
from pathlib import Path

import psutil
import xxhash

# Any other installed package may be the user's own. These are too large to look into before each loop.
_COMMON_LIBRARIES = {
    *("torch", "torchvision", "torchaudio", "torchcodec", "timm", "kornia", "albumentations", "monai"),
    *("transformers", "tokenizers", "datasets", "accelerate", "lightning", "pytorch_lightning"),
    *("numpy", "scipy", "numba", "pandas", "polars", "pyarrow", "sklearn", "skimage", "PIL", "cv2"),
    *("boto3", "botocore", "fsspec", "s3fs", "pytest", "_pytest"),
}


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


@functools.lru_cache(maxsize=4096)
def is_library(module_name: str | None) -> bool:
    """Return whether a module is installed. It need not have been imported."""
    package = package_of(module_name)
    if package in ("", "__main__", "__mp_main__"):
        return False
    main_file, _ = _locate(package)
    # By name, as a .pth file or a cluster's modules may add the packages of another environment.
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(main_file.parts)
    return is_installed or _is_ours_or_standard(package)


def is_common_library(module_name: str | None) -> bool:
    """Return whether a module is known not to be edited or set up by the program that runs."""
    package = package_of(module_name)
    return (package in _COMMON_LIBRARIES or _is_ours_or_standard(package)) and is_library(module_name)


def source_digest(package: str) -> bytes:
    """Return a hash of a package's Python files, which is the same wherever they lie."""
    main_file, folders = _locate(package)
    files = [file for folder in dict.fromkeys(folders) for file in sorted(Path(folder).rglob("*.py"))]
    digest, changed_at = xxhash.xxh3_128(), 0.0
    for file in files or [main_file]:
        with contextlib.suppress(OSError):  # Python could not import it either.
            digest.update(file.read_bytes())
            changed_at = max(changed_at, file.stat().st_mtime)
    if changed_at > _started_at() and package in sys.modules:
        digest.update(repr(_started_at()).encode())  # We may run older code, so no later run may share this.
    return digest.digest()


@functools.cache  # A forked worker has its parent's code, and so keeps its time.
def _started_at() -> float:
    return float(psutil.Process().create_time()) + 2  # Linux tells it only to the second.


def _locate(package: str) -> tuple[Path, Iterable[str]]:
    """Return a package's own file and its folders, without running its code. It may lack either."""
    if package in sys.modules:
        file, folders = (getattr_static(sys.modules[package], name, "") for name in ("__file__", "__path__"))
        return Path(file or ""), folders or ()
    if package and (spec := importlib.util.find_spec(package)):
        return Path(spec.origin or ""), spec.submodule_search_locations or ()
    return Path(), ()


def _is_ours_or_standard(package: str) -> bool:
    return package == "s3stream" or package in sys.stdlib_module_names
