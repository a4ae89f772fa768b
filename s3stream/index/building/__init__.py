"""Building an index from a listing or an inventory."""
