"""The store for everything that fsspec can read: local folders, mounts, gs://, az:// and more."""
