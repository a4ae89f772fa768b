"""Every use of another library's private names, apart from those in `integrations`.

Each function has a test in tests/test_internals.py, which fails when a new version moves what it uses.
Nothing is imported at the top, because the command line loads this module and must start without torch.
"""

import contextlib
import importlib
import inspect
import multiprocessing
import queue
import sys
import threading
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


def is_profiler_running() -> bool:
    """Return whether a `torch.profiler` trace is being recorded."""
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


def index_sampler(loader: "DataLoader[Any]") -> Any:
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


def take_persistent_iterator(loader: "DataLoader[Any]") -> Any:
    """Remove and return the iterator that torch's loader keeps for its persistent workers, or None."""
    iterator, loader._iterator = loader._iterator, None
    return iterator


def wake_receiver(iterator: Any) -> None:
    """Wake a thread that waits for a dead worker's batch. torch would take five seconds to notice."""
    with contextlib.suppress(AttributeError, OSError):
        iterator._data_queue._writer.send_bytes(b"")


def watch_index_queue(on_batch: Callable[[list[Any]], None]) -> bool:
    """In a worker of torch's loader, call `on_batch` with each batch's indices as they reach its queue.

    A thread moves every message from torch's queue to a local one, which the worker then reads instead.
    Return False, and change nothing, if this process does not run the worker loop that we know.
    """
    process = multiprocessing.current_process()
    worker_loop: Any = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_loop", None)
    if getattr(process, "_target", None) is not worker_loop or not callable(worker_loop):
        return False
    arguments = dict(
        zip(inspect.signature(worker_loop).parameters, getattr(process, "_args", ()), strict=False)
    )
    if "index_queue" not in arguments:
        return False
    receive = arguments["index_queue"].get
    moved: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def move_messages() -> None:
        try:
            while (message := receive()) is not None:  # None tells the worker to end.
                if type(message) is tuple and len(message) == 2 and isinstance(message[1], list):
                    on_batch(message[1])
                moved.put((message, None))
            moved.put((None, None))
        except Exception as error:
            moved.put((None, error))

    def get(block: bool = True, timeout: float | None = None) -> Any:
        message, error = moved.get(block, timeout)
        if error is not None:
            raise error
        return message

    threading.Thread(target=move_messages, name="s3stream-indices", daemon=True).start()
    arguments["index_queue"].get = get
    return True


def collate_with(samples: Any, stack: Callable[[list[Any]], Any]) -> Any:
    """Collate like torch's `default_collate`, but stack tensors with `stack` unless it returns None."""
    module, tensor_type = sys.modules["torch.utils.data._utils.collate"], sys.modules["torch"].Tensor
    functions = dict(module.default_collate_fn_map)
    default = functions[tensor_type]

    def collate_tensors(tensors: list[Any], **options: Any) -> Any:
        # A user may have registered a function of their own for tensors.
        stacked = stack(tensors) if default is module.collate_tensor_fn else None
        return default(tensors, **options) if stacked is None else stacked

    functions[tensor_type] = collate_tensors
    return collate_by(samples, functions)


def collate_by(samples: Any, functions: dict[type, Any]) -> Any:
    """Collate like torch's `default_collate`, with this function for each type."""
    return sys.modules["torch.utils.data._utils.collate"].collate(samples, collate_fn_map=functions)


def register_collation(kind: type, function: Callable[..., Any]) -> None:
    """Tell torch's `default_collate` how to collate values of this type."""
    importlib.import_module("torch.utils.data._utils.collate").default_collate_fn_map[kind] = function


def has_registered_collation(value: object) -> bool:
    """Return whether the user has told torch's `default_collate` how to collate values of this type."""
    module = sys.modules["torch.utils.data._utils.collate"]
    return any(
        isinstance(value, kind) and getattr(function, "__module__", None) != module.__name__
        for kind, function in module.default_collate_fn_map.items()
    )


def process_group_store() -> Any:
    """Return the key-value store through which the ranks of torch's default process group met."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def flatten_tensors(tensors: list[Any]) -> Any:
    """Join tensors end to end. Unlike `cat` of flattened views, it makes no Python call for each."""
    return sys.modules["torch"]._utils._flatten_dense_tensors(tensors)


def plain_image(image: Any) -> Any:
    """Return a `PIL.Image.Image` that shares the pixels of a loaded file, as a `copy` that costs nothing."""
    return image._new(image.im)


def has_hooks(step: object) -> bool:
    """Return whether calling a step runs hooks, which only torch's modules have."""
    own = getattr(step, "_forward_hooks", None)
    if own is None:
        return False
    module = sys.modules["torch.nn.modules.module"]
    earlier = getattr(step, "_forward_pre_hooks", None)
    return bool(own or earlier or module._global_forward_hooks or module._global_forward_pre_hooks)


def draw_step(step: Any, image: Any) -> dict[str, Any]:
    """Draw a `v2` step's parameters for an image. The method is public from torchvision 0.21 on."""
    drawn: dict[str, Any] = (getattr(step, "make_params", None) or step._get_params)([image])
    return drawn


def apply_step(step: Any, value: Any, drawn: dict[str, Any]) -> Any:
    """Apply a `v2` step with what it has drawn. The method is public from torchvision 0.21 on."""
    return (getattr(step, "transform", None) or step._transform)(value, drawn)


def classification_preset() -> type | None:
    """Return the class of `weights.transforms()` for torchvision's classifiers, if it has been imported."""
    return getattr(sys.modules.get("torchvision.transforms._presets"), "ImageClassification", None)


def augmentation_space(transform: Any) -> dict[str, tuple[Callable[[int, int, int], Any], bool]]:
    """Return the operations of a transform like RandAugment: a function for its magnitudes, and if signed."""
    return dict(transform._AUGMENTATION_SPACE)


def auto_augment_policies(transform: Any) -> list[tuple[tuple[str, float, int | None], ...]]:
    """Return AutoAugment's policies. Each step of one is an operation, its probability and its level."""
    return list(transform._policies)


def set_mfa_prompt(session: Any, prompt: Callable[[str], str]) -> None:
    """Set the function with which a botocore session asks for an MFA code. It has no setting for this."""
    session.get_component("credential_provider").get_provider("assume-role")._prompter = prompt


def expiry_of(credentials: Any) -> datetime | None:
    """Return when botocore's credentials expire, if they do. It tells only whether that is soon."""
    expiry: datetime | None = getattr(credentials, "_expiry_time", None)
    return expiry


def filesystem_options(filesystem_class: Any, url: str) -> dict[str, Any]:
    """Return the arguments that an fsspec driver reads from a URL, such as its host."""
    return dict(filesystem_class._get_kwargs_from_urls(url))


def filesystem_path(filesystem: Any, url: str) -> str:
    """Return the path by which an fsspec filesystem knows a URL."""
    return str(filesystem._strip_protocol(url))
