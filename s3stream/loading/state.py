"""Saving and loading a loader's state as plain data. docs/resuming.md describes the format."""

import pickle
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from s3stream.dataset import DatasetView
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import ranks
from s3stream.loading.batches import OwnBatches, Position, Snapshot
from s3stream.loading.epoch import Counting
from s3stream.loading.order.grouped_order import GroupedOrder, Leg
from s3stream.loading.order.weighted_order import WeightedOrder
from s3stream.loading.user_batches import Batches, UserBatches

VERSION = 1
_FIELDS = {"dataset": str, "samples": int, "order": str, "seed": int, "epoch": int}
_CUSTOM_FIELDS = {"batches": int, "finished": bool, "world_size": int, "next_batch": str, "sampler": list}
_RESTART = "or start the epoch again with set_epoch"


class Identity(NamedTuple):
    """All that gives a position its meaning. The fields are named as in a saved state."""

    dataset: str
    samples: int
    order: str
    weights: str | None
    groups: str | None
    seed: int

    @classmethod
    def of(
        cls,
        dataset: Any,
        batches: Batches,
        weighted: WeightedOrder | None,
        grouped: GroupedOrder | None,
        seed: int,
    ) -> "Identity":
        if isinstance(batches, UserBatches):
            order = "custom"
        elif weighted:
            order = "weighted"
        elif batches.sampler.shuffle == "blocks":
            order = "blocks"
        else:
            order = "shuffled" if batches.sampler.shuffle else "sequential"
        if grouped:
            order += " groups"
        weights = weighted.digest if weighted else None
        groups = grouped.digest if grouped else None
        return cls(DatasetView(dataset).digest(), len(dataset), order, weights, groups, seed)


class State(NamedTuple):
    """What a loader saves."""

    identity: Identity
    position: Position
    counting: Counting


def save(state: State, batches: Batches) -> dict[str, Any]:
    identity, position, counting = state
    saved = {"version": VERSION, **identity._asdict(), "epoch": position.epoch}
    if identity.weights is None:
        del saved["weights"]
    if identity.groups is None:
        del saved["groups"]
    if position.cycle:
        saved["cycle"] = position.cycle
    if counting.requested not in (None, position.epoch):
        saved["requested"] = counting.requested
    if counting.is_cycling:
        saved["cycling"] = True
    if isinstance(batches, UserBatches):
        return saved | _user_progress(position)
    saved["done"] = position.done
    if position.done and position.nodes:
        saved["nodes"] = list(position.nodes)
    if position.legs:
        saved["legs"] = [list(map(int, leg)) for leg in position.legs]
    if position.is_finished:
        saved["finished"] = True
    if position.done and batches.unpadded_shard:
        saved["shard"] = batches.unpadded_shard
    return saved


def load(saved: object, dataset: Any, batches: Batches, present: Identity, is_seed_given: bool) -> State:
    """Check a saved state against the loader's identity, and return it. If it raises, nothing has changed."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"The loader's state has format version {version}, and this s3stream reads up to version "
            f"{VERSION}. Upgrade s3stream."
        )
    if not isinstance(saved, Mapping) or version != VERSION or not _is_well_formed(saved):
        raise UsageError(
            "This is not what an s3stream DataLoader's state_dict() returns. Pass that, unchanged."
        )
    if saved["dataset"] != present.dataset and _is_between_epochs(saved, batches):
        saved = _carried_over(saved, DatasetView(dataset), present)
    identity = Identity(
        saved["dataset"],
        saved["samples"],
        saved["order"],
        saved.get("weights"),
        saved.get("groups"),
        saved["seed"],
    )
    check_same(identity, present if is_seed_given else present._replace(seed=identity.seed))
    if isinstance(batches, OwnBatches):
        position = _load_own_progress(saved, batches)
    else:
        position = _load_user_progress(saved, batches)
    is_cycling = bool(saved.get("cycling"))
    counting = Counting(saved.get("requested", position.epoch if is_cycling else None), is_cycling)
    return State(identity, position._replace(cycle=saved.get("cycle", 0)), counting)


def _is_between_epochs(saved: Mapping[str, Any], batches: Batches) -> bool:
    if saved["order"] == "custom":
        return bool(saved["finished"] or not saved["batches"])
    if not saved["done"] or saved.get("finished"):
        return True
    if "groups" in saved or not isinstance(batches, OwnBatches):
        return False
    return not batches.makes_a_step(saved["samples"] - saved["done"])


def _carried_over(saved: Mapping[str, Any], view: DatasetView, present: Identity) -> Mapping[str, Any]:
    """Return the state as it would be on this dataset, if that has grown from the saved one."""
    if not view.has_grown_from(saved["dataset"], saved["samples"]):
        return saved
    grown = {name: getattr(present, name) for name in ("dataset", "samples", "weights", "groups")}
    return {**saved, **grown, "done": present.samples if saved.get("done") else 0}


def check_same(saved: Identity, present: Identity) -> None:
    """Raise if a position of `saved` would mean other samples now."""
    if saved.dataset != present.dataset:
        but = ", but other ones" if saved.samples == present.samples else ""
        raise UsageError(
            f"The state is from another index or subset: it had {saved.samples:,} samples, and this has "
            f"{present.samples:,}{but}. Use the index file and the split that it was saved with, {_RESTART}. "
            "A state carries over only from between epochs, and only to an index made with --update."
        )
    if saved.seed != present.seed:
        raise UsageError(
            f"The state has the seed {saved.seed}, and the loader {present.seed}. Pass seed=None."
        )
    if saved.order != present.order:
        raise UsageError(
            f"The state's order is {saved.order!r}, and this loader's is {present.order!r}. Use the same "
            f"shuffle and sampler, {_RESTART}."
        )
    if saved.weights != present.weights:
        raise UsageError(f"The state is from a sampler with other weights. Use the same ones, {_RESTART}.")
    if saved.groups != present.groups:
        raise UsageError(
            f"The state has other groups. Use the same batch_by, per_class and buckets, {_RESTART}."
        )


def _user_progress(position: Position) -> dict[str, Any]:
    if position.done and not position.is_finished and not position.snapshots:
        warnings.warn(
            "Your sampler has no state_dict and load_state_dict, so this state, from within an epoch, will "
            "be refused when it is loaded. Give it those, or save between epochs.",
            S3StreamWarning,
            stacklevel=1,
        )
    return {
        "batches": position.done,
        "finished": position.is_finished,
        "world_size": ranks.world_size(),
        "next_batch": position.next_batch,
        "sampler": [[snapshot.batches, pickle.loads(snapshot.state)] for snapshot in position.snapshots],
    }


def _load_own_progress(saved: Mapping[str, Any], batches: OwnBatches) -> Position:
    here = [batches.sampler.rank, batches.sampler.num_replicas]
    if saved["done"] and (there := saved.get("shard", here)) != here:
        raise UsageError(
            f"The state is from rank {there[0]} of {there[1]}, and this is rank {here[0]} of {here[1]}. "
            "With Sampler(pad=False) the ranks can be at different steps, so rows could be lost. Give each "
            'rank its own state, or set the state\'s "done" to 0 to repeat the epoch.'
        )
    if saved["done"] and batches.unpadded_shard and "shard" not in saved:
        message = (
            "The state does not say which rank saved it. With Sampler(pad=False), rows are lost if that "
            'rank was ahead of this one. To repeat the epoch instead, set the state\'s "done" to 0.'
        )
        warnings.warn(message, S3StreamWarning, stacklevel=5)
    position = Position(saved["epoch"], saved["done"], tuple(saved.get("nodes", ())))
    if not saved["done"] or "legs" not in saved:
        return position
    legs = tuple(map(Leg._make, saved["legs"]))
    is_finished = bool(saved.get("finished"))
    if "shard" in saved and not is_finished and not batches.is_batched_as(legs[-1]):
        raise UsageError(
            "With Sampler(pad=False) the ranks can be at different steps, so regrouping the rest of the "
            f"epoch would lose rows. Keep the batch size of {legs[-1].batch_size}, pad and drop_last, or set "
            'the state\'s "done" to 0 to repeat the epoch.'
        )
    return position._replace(legs=legs, is_finished=is_finished)


def _load_user_progress(saved: Mapping[str, Any], batches: UserBatches) -> Position:
    states = saved["sampler"] if batches.is_stateful else ()
    snapshots = tuple(Snapshot(count, pickle.dumps(state)) for count, state in states)
    if saved["batches"] and not saved["finished"]:
        if saved["world_size"] != ranks.world_size():
            raise UsageError(
                f"The state is from {saved['world_size']} ranks, and there are now {ranks.world_size()}. "
                "With your own sampler, only the same number can resume within an epoch. Use shuffle=True, "
                f"{_RESTART}."
            )
        if not snapshots:
            raise UsageError(
                "Your sampler has no state_dict and load_state_dict, so it cannot resume within an epoch. "
                'Add them, or save between epochs. To repeat this epoch, set the state\'s "batches" to 0.'
            )
    if snapshots:
        batches.restore(snapshots[0])
    return Position(
        saved["epoch"],
        saved["batches"],
        snapshots=snapshots,
        next_batch=saved["next_batch"],
        is_finished=saved["finished"],
    )


def _is_well_formed(state: Mapping[str, Any]) -> bool:
    fields = _FIELDS | (_CUSTOM_FIELDS if state.get("order") == "custom" else {"done": int})
    nodes = state.get("nodes", [])
    shard = state.get("shard", [0, 1])
    counts = state.get("cycle", 0), state.get("requested", 0)
    needs_legs = state.get("done") and ("groups" in state or "legs" in state)
    return (
        all(isinstance(state.get(name), kind) for name, kind in fields.items())
        and all(state[name] >= 0 for name in fields.keys() & {"done", "batches"})
        and isinstance(nodes, list)
        and isinstance(shard, list)
        and len(shard) == 2
        and all(isinstance(number, int) for number in (*nodes, *shard, *counts))
        and (not needs_legs or _are_legs(state.get("legs")))
    )


def _are_legs(legs: object) -> bool:
    if not isinstance(legs, list) or not legs:
        return False
    are_numbers = all(isinstance(leg, list) and list(map(type, leg)) == [int] * 4 for leg in legs)
    return are_numbers and all(leg.batch_size > 0 and leg.ranks > 0 for leg in map(Leg._make, legs))
