"""The old location of `find_route`, which tests/test_cache_tiers.py imports."""

from s3stream.store.s3.route import find_route as find_route
