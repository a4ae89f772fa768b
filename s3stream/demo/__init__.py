"""`s3stream demo`: the whole job against an S3 server on this machine."""
