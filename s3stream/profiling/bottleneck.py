"""What the doctor and `diagnose` both say: the stages' names, which one is the limit, and shared advice."""

from collections.abc import Mapping

STAGE_DESCRIPTIONS = {
    "network": "waiting for S3 or for files",
    "cache": "reading and filling the cache",
    "disk": "reading and writing the cache's disk",
    "decode": "decoding and shrinking images",
    "transform": "the transforms and your dataset's own code",
    "collate": "joining the samples into a batch",
    "copy": "moving the batch to the loop and to any GPU",
    "startup": "starting and ending each epoch's workers",
    "contention": "the step runs slower beside the workers",
}
SHORT_SIDE_CAVEAT = "Crops are then cut from a smaller image, so leave short_side out if fine detail matters."


def find_limit(costs: Mapping[str, float]) -> str:
    """Return the stage that is the bottleneck, given the time that each stage costs."""
    return max(costs, key=costs.__getitem__)


def short_side_for(crop: int) -> int:
    """Return the length to resize an image's shorter side to before cropping: 256 for a `crop` of 224."""
    return round(crop / 0.875)
