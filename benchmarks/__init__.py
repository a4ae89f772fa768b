"""Speed and memory measurements. docs/benchmarks.md has the method and the figures."""
