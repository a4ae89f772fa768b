"""The soak test: two jobs share one cache under injected faults, and each sample is checked."""
