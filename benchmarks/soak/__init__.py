"""Two jobs on one cache, through every fault that we know how to stage. Each sample is checked."""
