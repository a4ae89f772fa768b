"""Every use of another library's private names.

Each function has a test in tests/test_internals.py, which fails when a new version moves what it uses.
Nothing is imported at the top, because the command line loads this module and must start without torch.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any


def is_profiler_running() -> bool:
    """Return whether a `torch.profiler` trace is being recorded."""
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


def index_sampler(loader: Any) -> Any:
    """Return the sampler that torch's loader iterates: its batch sampler if it batches, else its sampler."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def set_worker_dataset(worker_info: Any, dataset: object) -> None:
    """Replace the dataset in torch's `WorkerInfo`, which is otherwise read-only."""
    object.__setattr__(worker_info, "dataset", dataset)


def worker_processes(iterator: Any) -> list[Any]:
    """Return the worker processes behind an iterator of torch's loader."""
    return getattr(iterator, "_workers", [])


def shut_down_workers(iterator: Any) -> None:
    """End the workers behind an iterator of torch's loader, if it has any."""
    if worker_processes(iterator):
        # torch's signal handler reports a killed worker once more while torch waits for it.
        with contextlib.suppress(RuntimeError):
            iterator._shutdown_workers()


def take_persistent_iterator(loader: Any) -> Any:
    """Remove and return the iterator that torch's loader keeps for its persistent workers, or None."""
    iterator, loader._iterator = loader._iterator, None
    return iterator


def wake_receiver(iterator: Any) -> None:
    """Wake a thread that waits for a dead worker's batch. torch would take five seconds to notice."""
    with contextlib.suppress(AttributeError, OSError):
        iterator._data_queue._writer.send_bytes(b"")


def flatten_tensors(tensors: list[Any]) -> Any:
    """Join tensors end to end. Unlike `cat` of flattened views, it makes no Python call for each."""
    return sys.modules["torch"]._utils._flatten_dense_tensors(tensors)


def set_mfa_prompt(session: Any, prompt: Callable[[str], str]) -> None:
    """Set the function with which a botocore session asks for an MFA code. It has no setting for this."""
    session.get_component("credential_provider").get_provider("assume-role")._prompter = prompt


def filesystem_options(filesystem_class: Any, url: str) -> dict[str, Any]:
    """Return the arguments that an fsspec driver reads from a URL, such as its host."""
    return dict(filesystem_class._get_kwargs_from_urls(url))


def filesystem_path(filesystem: Any, url: str) -> str:
    """Return the path by which an fsspec filesystem knows a URL."""
    return str(filesystem._strip_protocol(url))
