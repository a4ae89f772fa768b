"""The loader's state as plain data. docs/loading.md describes the format."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Mapping
from typing import Any

from s3stream.errors import UsageError
from s3stream.loading import ranks
from s3stream.loading.order import Order, OurOrder, Place, UsersOrder

VERSION = 1
_FIELDS = {"dataset": str, "samples": int, "order": str, "seed": int, "epoch": int, "done": int}


def save(place: Place, order: Order, seed: int, dataset: str, samples: int) -> dict[str, Any]:
    state = {"version": VERSION, "dataset": dataset, "samples": samples, "order": _kind(order), "seed": seed}
    state |= {"epoch": place.epoch, "done": place.done}
    if isinstance(order, UsersOrder):
        state["world_size"] = ranks.world_size()
        if place.sampler is not None:
            state |= {"sampler": pickle.loads(place.sampler), "replay": place.replay}
    elif place.nodes and place.done:
        state["nodes"] = list(place.nodes)
    return state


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
    place = Place(state["epoch"], state["done"])
    if isinstance(order, OurOrder):
        return place._replace(nodes=tuple(state.get("nodes", ()))), state["seed"]
    resumable = order.stateful is not None and "sampler" in state
    if place.done and state.get("world_size") != ranks.world_size():
        raise UsageError(
            f"The state is from {state.get('world_size')} ranks, and there are now {ranks.world_size()}. "
            "With your own sampler only the same number can resume: use shuffle=True or s3stream.Sampler, "
            f"{anew}."
        )
    if place.done and not resumable and place.done != _length(order):
        raise UsageError(
            "Your sampler has no state_dict and load_state_dict, so it cannot resume within an epoch. Give "
            f"it those, save between epochs, {anew}."
        )
    if resumable:
        order.stateful.load_state_dict(state["sampler"])
        place = place._replace(sampler=pickle.dumps(state["sampler"]), replay=bool(state.get("replay")))
    return place, state["seed"]


def _is_sound(state: Mapping[str, Any]) -> bool:
    nodes = state.get("nodes", [])
    return (
        all(isinstance(state.get(name), kind) for name, kind in _FIELDS.items())
        and state["done"] >= 0
        and isinstance(nodes, list | tuple)
        and all(isinstance(node, int) for node in nodes)
    )


def _kind(order: Order) -> str:
    if isinstance(order, UsersOrder):
        return "own sampler"
    return "shuffled" if order.sampler.shuffle else "sequential"


def _length(order: UsersOrder) -> int | None:
    with contextlib.suppress(TypeError):
        return len(order)
    return None
