"""`diagnose`: the user's own loader and step are timed, and the advice is a pure function of the figures."""

from s3stream.profiling.diagnosis.running import diagnose

__all__ = ["diagnose"]
