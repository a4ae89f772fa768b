"""The loader's state as plain data. docs/loading.md describes the format."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

from s3stream.errors import UsageError
from s3stream.loading import ranks
from s3stream.loading.order import Order, OurOrder, Place, Snapshot, UsersOrder

VERSION = 1
_FIELDS = {"dataset": str, "samples": int, "order": str, "seed": int, "epoch": int}
_CUSTOM_FIELDS = {"batches": int, "finished": bool, "world_size": int, "next_batch": str, "sampler": list}


def save(place: Place, order: Order, seed: int, dataset: str, samples: int) -> dict[str, Any]:
    state: dict[str, Any] = {
        "version": VERSION,
        "dataset": dataset,
        "samples": samples,
        "order": _kind(order),
        "seed": seed,
    }
    state["epoch"] = place.epoch
    if isinstance(order, OurOrder):
        return (
            state
            | {"done": place.done}
            | ({"nodes": list(place.nodes)} if place.nodes and place.done else {})
        )
    return state | {
        "batches": place.done,
        "finished": place.is_finished,
        "world_size": ranks.world_size(),
        "next_batch": place.next_batch,
        "sampler": [[each.batches, pickle.loads(each.state)] for each in place.snapshots],
    }


def load(
    state: object, order: Order, given_seed: int | None, dataset: str, samples: int
) -> tuple[Place, int]:
    """The place and the seed. Nothing has been changed if it raises."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"The loader's state has format version {version}, and this s3stream reads up to version "
            f"{VERSION}. Upgrade s3stream."
        )
    if not isinstance(state, Mapping) or version != VERSION or not _is_sound(state):
        raise UsageError(
            "This is not what an s3stream DataLoader's state_dict() returns. Pass that, unchanged."
        )
    anew = "or start the epoch anew with set_epoch instead"
    if state["dataset"] != dataset:
        raise UsageError(
            f"The state is from another index or subset: it had {state['samples']:,} samples, and this has "
            f"{samples:,}{', but other ones' * (samples == state['samples'])}. Use the index file and the "
            f"split that it was saved with, {anew}."
        )
    if given_seed not in (None, state["seed"]):
        raise UsageError(
            f"The state has the seed {state['seed']}, and the loader {given_seed}. Pass seed=None."
        )
    if state["order"] != _kind(order):
        raise UsageError(
            f"The state's order is {state['order']!r}, and this loader's is {_kind(order)!r}. Use the same "
            f"shuffle and sampler, {anew}."
        )
    if isinstance(order, OurOrder):
        return Place(state["epoch"], state["done"], tuple(state.get("nodes", ()))), state["seed"]
    saved = state["sampler"] if order.stateful is not None else ()
    snapshots = tuple(Snapshot(batches, pickle.dumps(each)) for batches, each in saved)
    if state["batches"] and not state["finished"]:
        if state["world_size"] != ranks.world_size():
            raise UsageError(
                f"The state is from {state['world_size']} ranks, and there are now {ranks.world_size()}. "
                "With your own sampler only the same number can resume within an epoch: use shuffle=True, "
                f"{anew}."
            )
        if not snapshots:
            raise UsageError(
                "Your sampler has no state_dict and load_state_dict, so it cannot resume within an epoch. "
                "Give "
                'it those, or save between epochs. To repeat this epoch, set the state\'s "batches" to 0.'
            )
    if snapshots:
        order.restore(snapshots[0])
    return Place(
        state["epoch"], state["batches"], None, snapshots, state["next_batch"], state["finished"]
    ), state["seed"]


def _is_sound(state: Mapping[str, Any]) -> bool:
    fields = _FIELDS | (_CUSTOM_FIELDS if state.get("order") == "custom" else {"done": int})
    nodes = state.get("nodes", [])
    return (
        all(isinstance(state.get(name), kind) for name, kind in fields.items())
        and all(state[name] >= 0 for name in fields.keys() & {"done", "batches"})
        and isinstance(nodes, list)
        and all(isinstance(node, int) for node in nodes)
    )


def _kind(order: Order) -> str:
    if isinstance(order, UsersOrder):
        return "custom"
    return "shuffled" if order.sampler.shuffle else "sequential"
