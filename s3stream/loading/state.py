"""Saving and loading a loader's state as plain data. docs/resuming.md describes the format."""

import pickle
import warnings
from collections.abc import Mapping
from typing import Any

from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import ranks
from s3stream.loading.batches import BuiltinBatchSampler, LoaderPosition, SamplerStateSnapshot
from s3stream.loading.custom_batches import Batches, UserSamplerAdapter
from s3stream.loading.sampler import weights_digest

VERSION = 1
_FIELDS = {"dataset": str, "samples": int, "order": str, "seed": int, "epoch": int}
_CUSTOM_FIELDS = {"batches": int, "finished": bool, "world_size": int, "next_batch": str, "sampler": list}


def save(position: LoaderPosition, batches: Batches, seed: int, digest: str, samples: int) -> dict[str, Any]:
    state = {"version": VERSION, "dataset": digest, "samples": samples, "order": _order_name(batches)}
    state |= {"seed": seed, "epoch": position.epoch}
    if position.cycle:
        state["cycle"] = position.cycle
    if isinstance(batches, BuiltinBatchSampler):
        if weights := weights_digest(batches.sampler):
            state["weights"] = weights
        nodes = {"nodes": list(position.nodes)} if position.nodes and position.done else {}
        shard = {"shard": batches.unpadded_shard} if batches.unpadded_shard and position.done else {}
        return {**state, "done": position.done, **nodes, **shard}
    return state | {
        "batches": position.done,
        "finished": position.is_finished,
        "world_size": ranks.world_size(),
        "next_batch": position.next_batch,
        "sampler": [[snapshot.batches, pickle.loads(snapshot.state)] for snapshot in position.snapshots],
    }


def load(
    state: object, batches: Batches, given_seed: int | None, digest: str, samples: int
) -> tuple[LoaderPosition, int]:
    """Check a saved state, and return its position and its seed. If it raises, it has changed nothing."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"The loader's state has format version {version}, and this s3stream reads up to version "
            f"{VERSION}. Upgrade s3stream."
        )
    if not isinstance(state, Mapping) or version != VERSION or not _is_well_formed(state):
        raise UsageError(
            "This is not what an s3stream DataLoader's state_dict() returns. Pass that, unchanged."
        )
    restart = "or start the epoch again with set_epoch"
    if state["dataset"] != digest:
        raise UsageError(
            f"The state is from another index or subset: it had {state['samples']:,} samples, and this has "
            f"{samples:,}{', but other ones' * (samples == state['samples'])}. Use the index file and the "
            f"split that it was saved with, {restart}."
        )
    if given_seed not in (None, state["seed"]):
        raise UsageError(
            f"The state has the seed {state['seed']}, and the loader {given_seed}. Pass seed=None."
        )
    if state["order"] != _order_name(batches):
        raise UsageError(
            f"The state's order is {state['order']!r}, and this loader's is {_order_name(batches)!r}. Use "
            f"the same shuffle and sampler, {restart}."
        )
    cycle = state.get("cycle", 0)
    if isinstance(batches, BuiltinBatchSampler):
        if state.get("weights") != weights_digest(batches.sampler):
            raise UsageError(f"The state is from a sampler with other weights. Use the same ones, {restart}.")
        shard = [batches.sampler.rank, batches.sampler.num_replicas]
        if state["done"] and (saved := state.get("shard", shard)) != shard:
            raise UsageError(
                f"The state is from rank {saved[0]} of {saved[1]}, and this is rank {shard[0]} of "
                f"{shard[1]}. With Sampler(pad=False) the ranks can be at different steps, so rows could be "
                'lost. Give each rank its own state, or set the state\'s "done" to 0 to repeat the epoch.'
            )
        if state["done"] and batches.unpadded_shard and "shard" not in state:
            message = (
                "The state does not say which rank saved it. With Sampler(pad=False), rows are lost if that "
                'rank was ahead of this one. To repeat the epoch instead, set the state\'s "done" to 0.'
            )
            warnings.warn(message, S3StreamWarning, stacklevel=3)
        nodes = tuple(state.get("nodes", ()))
        return LoaderPosition(state["epoch"], state["done"], nodes, cycle=cycle), state["seed"]
    saved = state["sampler"] if batches.is_stateful else ()
    snapshots = tuple(
        SamplerStateSnapshot(count, pickle.dumps(sampler_state)) for count, sampler_state in saved
    )
    if state["batches"] and not state["finished"]:
        if state["world_size"] != ranks.world_size():
            raise UsageError(
                f"The state is from {state['world_size']} ranks, and there are now {ranks.world_size()}. "
                "With your own sampler, only the same number can resume within an epoch. Use shuffle=True, "
                f"{restart}."
            )
        if not snapshots:
            raise UsageError(
                "Your sampler has no state_dict and load_state_dict, so it cannot resume within an epoch. "
                'Add them, or save between epochs. To repeat this epoch, set the state\'s "batches" to 0.'
            )
    if snapshots:
        batches.restore(snapshots[0])
    position = LoaderPosition(
        state["epoch"], state["batches"], None, snapshots, state["next_batch"], state["finished"], cycle
    )
    return position, state["seed"]


def _is_well_formed(state: Mapping[str, Any]) -> bool:
    fields = _FIELDS | (_CUSTOM_FIELDS if state.get("order") == "custom" else {"done": int})
    nodes, shard = state.get("nodes", []), state.get("shard", [0, 1])
    return (
        all(isinstance(state.get(name), kind) for name, kind in fields.items())
        and all(state[name] >= 0 for name in fields.keys() & {"done", "batches"})
        and isinstance(nodes, list)
        and isinstance(shard, list)
        and len(shard) == 2
        and all(isinstance(number, int) for number in (*nodes, *shard, state.get("cycle", 0)))
    )


def _order_name(batches: Batches) -> str:
    if isinstance(batches, UserSamplerAdapter):
        return "custom"
    if weights_digest(batches.sampler):
        return "weighted"
    shuffle = batches.sampler.shuffle
    return "blocks" if shuffle == "blocks" else "shuffled" if shuffle else "sequential"
