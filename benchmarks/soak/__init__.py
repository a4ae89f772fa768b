"""The soak test: three jobs share one cache under injected faults, and each sample is checked."""
