"""A batch's way to the device: through reused pinned buffers, on a stream of its own."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from s3stream.errors import UsageError
from s3stream.stages import stage

_BUFFERS = 3
_ALIGNMENT = 256


class Staged(NamedTuple):
    batch: Any
    sent: list[torch.Tensor]
    copied: Any
    """The event that follows its copies, on CUDA."""


@dataclasses.dataclass
class _Buffer:
    memory: torch.Tensor
    copied: Any = None


def usable_device(device: object) -> torch.device:
    try:
        chosen = torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        raise UsageError(f'device must be like "cuda", "cuda:1", "mps" or "cpu", not {device!r}.') from None
    assert isinstance(chosen, torch.device)
    if chosen.type == "cpu":
        return chosen
    if chosen.type not in ("cuda", "mps"):
        raise UsageError(
            f"device must be cuda, mps or cpu, not {chosen}. Leave it out, and move batches yourself."
        )
    count = torch.cuda.device_count() if chosen.type == "cuda" else int(torch.backends.mps.is_available())
    if (chosen.index or 0) >= count:
        raise UsageError(
            f'device="{chosen}", but torch finds {count or "no"} such GPU{"s" * (count > 1)}. Pass '
            'device="cpu", or '
            "check the driver, torch's build and CUDA_VISIBLE_DEVICES."
        )
    return chosen


def numbered(device: torch.device) -> torch.device:
    """A bare "cuda" is the current GPU of the calling thread, and another thread's may differ."""
    is_bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_bare else device


class Stager:
    """Made on the training thread. `send` may then run on another, one call at a time.

    On `cpu` and `mps` the steps are the same, with no stream and no pinning.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self.device = device = numbered(device)
        # Of high priority, or its few short kernels would queue behind the model's.
        self._stream = torch.cuda.Stream(device, -1) if self._on_cuda else None  # type: ignore[no-untyped-call]
        self._buffers = deque(
            _Buffer(torch.empty(0, dtype=torch.uint8, device="cpu")) for _ in range(_BUFFERS)
        )

    def send(self, batch: Any) -> Staged:
        self._buffers.rotate()
        buffer, used = self._buffers[0], 0
        sent: list[torch.Tensor] = []
        if buffer.copied is not None:
            buffer.copied.synchronize()  # The device may still be reading it.

        def move(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal used
            if not _is_plain(tensor):
                return tensor  # `collect` moves it, on the stream that will use it.
            place = buffer.memory[used : used + tensor.nbytes].view(tensor.dtype)
            place = place.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
            used += _room_for(tensor)
            # Apple's GPU must be used from one thread alone, so its copy is left to `collect`.
            target = self.device if self._on_cuda else torch.device("cpu")
            sent.append(place.copy_(tensor).to(target, non_blocking=self._on_cuda, copy=True))
            return sent[-1]

        with self.aside():
            needed = sum(_room_for(tensor) for tensor in tensors_in(batch) if _is_plain(tensor))
            if needed > len(buffer.memory):
                with torch.inference_mode(False):  # It is written again outside of that mode.
                    buffer.memory = torch.empty(
                        needed, dtype=torch.uint8, device="cpu", pin_memory=self._on_cuda
                    )
            try:
                moved = map_tensors(move, batch)
            finally:
                buffer.copied = self._stream.record_event() if self._stream is not None else None
        return Staged(moved, sent, buffer.copied)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Work within the block goes to the side stream."""
        with contextlib.ExitStack() as stack:
            if self._on_cuda:
                stack.enter_context(torch.cuda.device(self.device))  # Or pinning would start up GPU 0.
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def collect(self, staged: Staged) -> Any:
        """On the training thread, whose stream then waits for the copies. The thread itself does not."""
        if self._on_cuda:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(staged.copied)
            for tensor in staged.sent:
                # Or the side stream could be given this memory again while the model still reads it.
                tensor.record_stream(stream)
        return map_tensors(lambda tensor: tensor.to(self.device), staged.batch)

    def close(self) -> None:
        self._buffers.clear()


def transformed(batch: Any, transform: Callable[[Any], Any]) -> Any:
    """Of a tuple or a list, such as (images, labels), the first item is transformed. Else the whole."""
    with stage("batch_transform"):
        if isinstance(batch, tuple | list) and batch:
            return _like(batch, [transform(batch[0]), *batch[1:]])
        return transform(batch)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return type(tensor) is torch.Tensor and tensor.is_cpu and is_dense and not tensor.requires_grad


def _room_for(tensor: torch.Tensor) -> int:
    return (tensor.nbytes // _ALIGNMENT + 1) * _ALIGNMENT


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        return PackedSequence(function(value.data), value.batch_sizes, *map_tensors(function, value[2:]))
    if isinstance(value, tuple | list):
        return _like(value, [map_tensors(function, each) for each in value])
    if isinstance(value, Mapping):
        items = {name: map_tensors(function, each) for name, each in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        twin = copy.copy(value)
        twin.update(items)
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(function, getattr(value, field.name)))
        return record
    return value


def _like(model: Any, items: list[Any]) -> Any:
    return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)
