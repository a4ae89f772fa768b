"""`s3stream demo`, which indexes, loads, caches and trains against an S3 server on this machine."""
