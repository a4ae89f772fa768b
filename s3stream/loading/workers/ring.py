"""The ring: shared memory that a worker writes batches into, and uses again once nobody holds them.

Each slot starts with a state byte, which the worker sets to lent when it sends a tensor.
The training process sets it back when the last tensor, view or numpy array of that memory is gone.
"""

import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.loading.tensors import is_plain_tensor, map_tensors, tensors_in
from s3stream.loading.workers.shared_block import SharedMemoryBlock

MIN_SLOT_BYTES = 32 << 10
"""A smaller tensor travels inside the message, so a user who keeps the labels holds no slot."""
_HEADER_BYTES = 64
_FREE, _LENT, _RETIRED = range(3)

_receivers: "weakref.WeakValueDictionary[int, MappedRingBlocks]" = weakref.WeakValueDictionary()
_receiver_ids = itertools.count()
_leases: dict[int, object] = {}
"""A weak reference to the array of each lent slot, whose callback frees the slot."""
_forks = 0


@dataclass(eq=False)
class _RingBufferSlot:
    """One block of shared memory in a worker's `WorkerRingBuffer`, and whether it is in use."""

    block: SharedMemoryBlock
    array: Callable[[], object] = lambda: None
    """A weak reference to the array behind the worker's own tensors of this slot."""
    batch_number: int | None = None
    """The last batch that was sent in this slot. It is None until the training process has the block."""

    @property
    def capacity(self) -> int:
        return len(self.block.memory) - _HEADER_BYTES

    @property
    def is_idle(self) -> bool:
        return self.array() is None and self.block.memory[0] != _LENT


class WorkerRingBuffer:
    """One worker's pool of reusable shared-memory blocks, in which it sends batches to the training process.

    It makes a new block only if no idle one is large enough. Once the training process holds
    `max_lent_batches` batches, it copies further ones out and frees their blocks at once. So the pool stays
    small even if the user keeps every batch.
    """

    def __init__(self, receiver_id: int, max_lent_batches: int) -> None:
        self._receiver_id = receiver_id
        self._max_lent_batches = max_lent_batches
        self._slots: list[_RingBufferSlot] = []
        self._batch_number = 0

    def allocate(self, size: int) -> torch.Tensor:
        """Return an uninitialised uint8 tensor, which `export` can send without a copy."""
        if size < MIN_SLOT_BYTES:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        idle = [slot for slot in self._slots if slot.is_idle]
        usable = [slot for slot in idle if slot.capacity >= size and slot.block.memory[0] == _FREE]
        if usable:
            slot = min(usable, key=lambda slot: slot.capacity)
        else:
            slot = _RingBufferSlot(SharedMemoryBlock.create(_HEADER_BYTES + size))
            if idle:  # The new slot replaces one that is too small or retired.
                self._slots[self._slots.index(idle[0])] = slot
            else:
                self._slots.append(slot)
        array = np.frombuffer(slot.block.memory, np.uint8, size, _HEADER_BYTES)
        slot.array = weakref.ref(array)
        return torch.from_numpy(array)

    def export(self, batch: Any) -> Any:
        """Return `batch` with small shared-memory handles in place of tensors. They unpickle as tensors."""
        self._batch_number += 1
        lent = {slot.batch_number for slot in self._slots if slot.block.memory[0] == _LENT}
        must_copy = len(lent) >= self._max_lent_batches
        packed = self._export_together(tensors_in(batch), must_copy)

        def export(tensor: torch.Tensor) -> Any:
            return packed.get(id(tensor)) or self._export_tensor(tensor, must_copy)

        return map_tensors(export, batch, exact_types=True)

    def _export_together(self, tensors: list[torch.Tensor], must_copy: bool) -> dict[int, Any]:
        """Copy the large tensors that have no slot into one, and return their handles by their ids.

        They are such as the images of a list. torch would make a shared file for each, and run out of those.
        """
        large = (t for t in tensors if is_plain_tensor(t) and t.nbytes >= MIN_SLOT_BYTES)
        in_slots = {slot.block.address + _HEADER_BYTES for slot in self._slots}
        loose = {id(tensor): tensor for tensor in large if tensor.data_ptr() not in in_slots}
        if len(loose) < 2:
            return {}
        sizes = (tensor.nbytes + -tensor.nbytes % _HEADER_BYTES for tensor in loose.values())
        *starts, total = itertools.accumulate(sizes, initial=0)
        memory = self.allocate(total)
        whole = self._export_tensor(memory, must_copy)  # A pickle holds it once, and so it is received once.
        handles = {}
        for start, (key, tensor) in zip(starts, loose.items(), strict=True):
            strides = torch.empty_like(tensor, device="meta").stride()  # Channels stay last if they are.
            place = start, tensor.nbytes, tensor.dtype, tuple(tensor.shape), strides
            part = memory[start : start + tensor.nbytes].view(tensor.dtype)
            part.as_strided(tensor.shape, strides).copy_(tensor)
            handles[key] = _SharedTensorHandle(_part_of, (whole, *place))
        return handles

    def _export_tensor(self, tensor: torch.Tensor, must_copy: bool) -> Any:
        if not (is_plain_tensor(tensor) and tensor.is_contiguous()):
            return tensor
        address = tensor.data_ptr()
        layout = tensor.nbytes, tensor.dtype, tuple(tensor.shape)
        for number, slot in enumerate(self._slots):
            if address == slot.block.address + _HEADER_BYTES and slot.batch_number != self._batch_number:
                new_block = slot.block if slot.batch_number is None else None
                slot.batch_number = self._batch_number
                slot.block.memory[0] = _LENT
                key = os.getpid(), number
                return _SharedTensorHandle(_receive, (self._receiver_id, key, new_block, must_copy, *layout))
        if tensor.nbytes < MIN_SLOT_BYTES:
            # `reshape` would keep the odd stride that a tensor of no or one element may have.
            flat = tensor.resolve_conj().resolve_neg().as_strided((tensor.numel(),), (1,))
            data = flat.view(torch.uint8).numpy().tobytes()
            return _SharedTensorHandle(_from_bytes, (data, *layout[1:]))
        return tensor


class MappedRingBlocks:
    """Keeps the shared-memory blocks of all workers' `WorkerRingBuffer`s mapped in the training process.

    `on_new_block` is called once for each block, before any tensor in it is delivered.
    """

    def __init__(self, on_new_block: Callable[[SharedMemoryBlock], None] | None) -> None:
        self.id = next(_receiver_ids)
        self.on_new_block = on_new_block
        self.blocks: dict[tuple[int, int], SharedMemoryBlock] = {}
        _receivers[self.id] = self


@dataclass
class _SharedTensorHandle:
    """Stands in for a tensor in a worker's message. Unpickling it calls `rebuild(*arguments)`."""

    rebuild: Callable[..., torch.Tensor | None]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.rebuild, self.arguments


def _receive(
    receiver_id: int,
    key: tuple[int, int],
    new_block: SharedMemoryBlock | None,
    must_copy: bool,
    size: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
) -> torch.Tensor | None:
    """Rebuild a worker's tensor from its shared-memory block. Return None if the loader has been closed.

    Unpickling calls this, so even a discarded batch frees its block.
    """
    if (receiver := _receivers.get(receiver_id)) is None:
        return None  # The loader has been closed, and nobody will read this batch.
    if new_block is not None:
        receiver.blocks[key] = new_block
        if receiver.on_new_block:
            receiver.on_new_block(new_block)
    block = receiver.blocks[key]
    array = np.frombuffer(block.memory, np.uint8, size, _HEADER_BYTES)
    # `weakref.finalize` would not do: at exit it fails if another thread adds to its registry.
    _leases[id(array)] = weakref.ref(array, partial(_release, id(array), block, os.getpid(), _forks))
    return _as_tensor(array.copy() if must_copy else array, dtype, shape)


def _part_of(
    whole: torch.Tensor | None,
    start: int,
    size: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor | None:
    """Return a tensor in a part of `whole`. With a storage of its own, saving it saves nothing else."""
    if whole is None:
        return None
    return _as_tensor(whole.numpy()[start : start + size], dtype, (-1,)).as_strided(shape, strides)


def _release(key: int, block: SharedMemoryBlock, owner: int, forks_before: int, _reference: object) -> None:
    del _leases[key]
    if owner == os.getpid():
        # A child that was forked meanwhile may still read the batch, so that slot is never written again.
        block.memory[0] = _FREE if _forks == forks_before else _RETIRED


def _from_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return _as_tensor(np.frombuffer(data, np.uint8).copy(), dtype, shape)


def _as_tensor(array: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    # Every view and numpy array of the tensor keeps its storage alive. The storage must keep `array` even
    # if `share_memory_` moves its data, because older numpy arrays still point into it.
    tensor.untyped_storage().original_memory = array  # type: ignore[attr-defined]
    return tensor.view(dtype).view(shape)


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
