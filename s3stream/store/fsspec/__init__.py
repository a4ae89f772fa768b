"""The store for what only fsspec can read: local folders, mounts, sftp:// and more."""
