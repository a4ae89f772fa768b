"""A block shuffle that an earlier release saved goes on with the same batches, on any number of ranks.

`formats/block-states.json` holds that release's states of three ranks, and what it gave on resuming them.
It is never written again.
"""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pytest
import torch

from s3stream import DataLoader, Index, S3ImageDataset, Sampler
from s3stream.index import schema
from tests.support.data import ROOT

COUNT, SIZE = 3001, 300_000
DATASETS = {"tar": 1, "row groups": 40}
"""The rows that share an offset."""


class Rows(S3ImageDataset):
    """Gives each row with a random draw. Its archives are only listed, so it fetches nothing."""

    def prefetch(self, rows):
        pass

    def __getitems__(self, rows):
        # `torch.randint` draws numbers of this size otherwise in older versions.
        return [(int(row), torch.empty((), dtype=torch.int64).random_() % (1 << 30)) for row in rows]


def loader(name, ranks):
    archives, numbers = np.divmod(np.arange(COUNT), 500)
    is_tar = name == "tar"
    columns = {
        "source": ["memory://nothing/"] * COUNT,
        "key": np.arange(COUNT).astype(str),
        "size": [SIZE] * COUNT,
        "etag": ["e"] * COUNT,
        "label": [0] * COUNT,
        "class_name": ["c"] * COUNT,
        "archive": archives.astype(str),
        "archive_size": [1 << 40] * COUNT,
        "offset": numbers // DATASETS[name] * SIZE,
        "length": [SIZE] * COUNT,
        "packing": [schema.PLAIN if is_tar else schema.ROW_GROUP] * COUNT,
        "parquet_row": pa.nulls(COUNT, pa.int64()) if is_tar else numbers,
    }
    dataset = Rows(Index.from_table(schema.with_classes(pa.table(columns), ["c"])))
    return DataLoader(dataset, 50, sampler=Sampler(dataset, ranks, ranks - 1, "blocks", 1), num_workers=0)


def digest_of_rest(name, state, ranks):
    """Return a hash of the last rank's batches, from `state` to the end of its epoch."""
    with loader(name, ranks) as resumed:
        resumed.load_state_dict(state)
        batches = [[column.tolist() for column in batch] for batch in resumed]
    return hashlib.sha256(repr(batches).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", DATASETS)
def test_a_saved_state_finishes_its_epoch_with_the_same_batches(name):
    recorded = json.loads((ROOT / "tests/formats/block-states.json").read_text())[name]
    digests = {str(ranks): digest_of_rest(name, recorded["state"], ranks) for ranks in (1, 2, 3, 7)}
    assert digests == recorded["digests"]
