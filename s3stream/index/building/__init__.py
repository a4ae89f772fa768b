"""The steps that build an index from a listing or an S3 Inventory."""
