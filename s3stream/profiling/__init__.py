"""Finding what limits loading: the doctor for a machine and a bucket, and `diagnose` for a training loop."""
