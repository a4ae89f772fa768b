"""The store for S3 and for services with the same API."""
