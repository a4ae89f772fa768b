"""A text file that lists class names, for --classes-from."""

from s3stream.index import remote
from s3stream.index.remote import Location
from s3stream.store import StoreFactory

CLASS_LIST_EXTENSIONS = (".txt", ".names", ".csv", ".tsv", ".json")


def read_class_list(location: Location, stores: StoreFactory) -> list[str]:
    """Return the class names in a text file that has one on each line."""
    with remote.local_file(location, stores, f"The class list {remote.describe(location)}") as path:
        return [name for line in path.read_text(encoding="utf-8-sig").splitlines() if (name := line.strip())]
