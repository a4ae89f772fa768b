"""Which modules are installed libraries, and which of those may be the user's own code."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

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


def source_digest(package: str, is_imported: bool) -> tuple[bytes, int]:
    """Return a hash of a package's Python files, wherever they lie, and the bytes that each call reads."""
    return (_hash_imported_files(package), 0) if is_imported else _hash_files(package)


@functools.cache  # A process goes on with the code that it has imported, even if that is installed anew.
def _hash_imported_files(package: str) -> bytes:
    return _hash_files(package)[0]


def _hash_files(package: str) -> tuple[bytes, int]:
    main_file, folders = _locate(package)
    files = [file for folder in dict.fromkeys(folders) for file in sorted(Path(folder).rglob("*.py"))]
    digest, size = xxhash.xxh3_128(), 0
    for file in files or [main_file]:
        with contextlib.suppress(OSError):  # Python could not import it either.
            digest.update(source := file.read_bytes())
            size += len(source)
    return digest.digest(), size


def _locate(package: str) -> tuple[Path, Iterable[str]]:
    """Return a package's own file and its folders, without importing it. It may lack either."""
    if package in sys.modules:
        module = sys.modules[package]
        return Path(getattr(module, "__file__", None) or ""), getattr(module, "__path__", ())
    if package and (spec := importlib.util.find_spec(package)):
        return Path(spec.origin or ""), spec.submodule_search_locations or ()
    return Path(), ()


def _is_ours_or_standard(package: str) -> bool:
    return package == "s3stream" or package in sys.stdlib_module_names
